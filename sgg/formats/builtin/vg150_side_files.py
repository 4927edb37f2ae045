"""Finding the dictionary, the image index and the photos that belong to a VG150 HDF5 file."""

import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from sgg.formats.base import Source
from sgg.formats.catalog import dictionary_name
from sgg.formats.image_files import PhotoFinder
from sgg.formats.vocabulary_file import read_vocabulary
from sgg.io.guard import reading_outputs
from sgg.structures.errors import DataError
from sgg.structures.graph import Id, Side
from sgg.structures.vocabulary import Vocabulary

IMAGE_INDEX = "image_data.json"
PHOTO_FOLDERS = ("VG_100K", "VG_100K_2")

_CORRUPTED = frozenset({"1592", "1722", "4616", "4617"})  # in the index, but without a row
_DICTIONARY_START = re.compile(r'\{.*?"((label|predicate)_to_idx|idx_to_(label|predicate))"', re.S)
_INDEX_START = re.compile(r'\[\s*\{(?=[^{}]*"image_id")(?=[^{}]*"width")(?=[^{}]*"height")')


class IndexEntry(msgspec.Struct):
    image_id: Id
    width: Side
    height: Side


def find_vocabulary(source: Source) -> Vocabulary:
    """Return the names in a dictionary with a usual name, those given, or the folder's only one."""
    stem, given, encoding = source.path.stem, source.options.vocabulary, source.options.encoding
    usual = dictionary_name(source.path.name)
    own = [f"{stem}-dicts.json"]
    if "VG-SGG" in stem:
        own.append(f"{stem.replace('VG-SGG', 'VG-SGG-dicts')}.json")
    if path := source.beside(usual, *own, "VG-SGG-dicts-with-attri.json", "VG-SGG-dicts.json"):
        return read_vocabulary(path, encoding)
    found = _json_files(source, _DICTIONARY_START)
    if given and len(found) == 1 and read_vocabulary(found[0], encoding) != given:
        cause = f"are those of the given vocabulary, though {found[0].name} numbers them otherwise"
        source.warn("other-names", "class names", f"{cause}. If that is its dictionary, give it.")
    if given:
        return given
    if len(found) != 1:
        cause = f"several dictionaries ({_listed(found)})" if found else "no dictionary"
        raise DataError(
            f"{source.path}: holds no class names, and its folder has {cause}. Put its own "
            f"beside it as {usual}."
        )
    source.count(f"dictionaries found by their content ({found[0].name})")
    return read_vocabulary(found[0], encoding)


def find_index(source: Source, rows: int) -> list[IndexEntry]:
    """Return the entries of image_data.json, or of the folder's only index of `rows` images."""
    usual = source.beside(IMAGE_INDEX)
    entries = _entries(source, usual, rows) if usual else []
    if usual and len(entries) == rows:
        return entries
    others = {path: _entries(source, path, rows) for path in _json_files(source, _INDEX_START)}
    fitting = [path for path, listed in others.items() if len(listed) == rows]
    if len(fitting) == 1:
        source.count(f"image lists found by their content ({fitting[0].name})")
        return others[fitting[0]]
    if (usual or others) and not fitting:
        path = usual or next(iter(others))
        raise DataError(
            f"{path}: lists {len(others.get(path, entries)):,} images, but {source.path.name} has "
            f"{rows:,} rows. Entry k belongs to row k, so use two files that were made together."
        )
    cause = f", and several image lists fit it ({_listed(fitting)})" if fitting else ""
    raise DataError(
        f"{source.path}: holds no ids or sizes{cause}. Put its {IMAGE_INDEX} beside it."
    )


def find_photos(source: Source, first_id: Id) -> PhotoFinder:
    """Return a finder in the usual folders, or else in the only one that has the first photo."""
    known = [source.folder / name for name in (*PHOTO_FOLDERS, "images")]
    usual = PhotoFinder(source, *(folder.name for folder in known))
    name = f"{str(first_id).strip()}.jpg"
    if source.options.images or source.beside(name) or any(map(os.path.isdir, known)):
        return usual
    folders = [path for path in _beside(source, "*") if os.path.isfile(path / name)]  # noqa: PTH113
    if len(folders) != 1:
        return usual
    source.count(f"photo folders found by their content ({folders[0].name})")
    return PhotoFinder(source, folders[0].name)


def _entries(source: Source, path: Path, rows: int) -> list[IndexEntry]:
    entries: list[IndexEntry] = source.json(list[IndexEntry], path)
    if len(entries) == rows:  # in a user's own data, those four ids are ordinary
        return entries
    return [entry for entry in entries if str(entry.image_id) not in _CORRUPTED]


def _json_files(source: Source, start: re.Pattern[str]) -> list[Path]:
    """Return the JSON files beside the source whose text begins with `start`."""
    found = []
    for path in _beside(source, "*.json"):
        with suppress(DataError), reading_outputs():  # it may be any file, an output too
            if start.match(Source(path, source.options).head):
                found.append(path)
    for path in found:
        source.watch(path)
    return found


def _beside(source: Source, pattern: str) -> list[Path]:
    source.watch(source.folder)
    return sorted(source.folder.glob(pattern))


def _listed(paths: list[Path]) -> str:
    return ", ".join(path.name for path in paths)
