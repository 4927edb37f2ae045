"""Format detection, and finding the annotation files in a folder."""

import re
from itertools import product
from pathlib import Path

from sgg.formats.base import FORMATS, SPLITS, ReadOptions, Source
from sgg.formats.catalog import CATALOG_NAMES
from sgg.io.diagnosis import explain_content, require_accessible
from sgg.io.text import explain_bad_json
from sgg.structures.errors import DataError, list_some, suggest

# How folders name the file of each split.
_SPLIT_FILES = (
    "{}.jsonl",
    "{}.jsonl.gz",
    "{}.csv",
    "annotations_{}.json",
    "{}_sceneGraphs.json",
    "{}/_annotations.coco.json",
)
_SPELLINGS = {"val": ("val", "valid", "validation")}


def detect(source: Source) -> str:
    """Return the name of the first format that recognises the file, or raise a `DataError`."""
    for name in _by_priority():
        if FORMATS[name]().recognises(source):
            return name
    if not (source.head or source.is_binary):
        raise DataError(f"{source.path}: is empty. Export or copy it again.")
    if cause := explain_content(source.path):
        raise DataError(f"{source.path}: {cause}")
    if source.outline.error:
        raise DataError(f"{source.path}: {explain_bad_json(source.outline.error)}")
    raise DataError(
        f"{source.path}: is in none of the known formats ({', '.join(sorted(FORMATS))}), which "
        f"docs/formats.md shows. It {_explain_unknown(source)}"
    )


def _explain_unknown(source: Source) -> str:
    """Return what the file is instead, with a hint."""
    if cause := explain_content(source.path, annotations=True):
        return cause
    head, outline = source.head, source.outline
    if head.startswith(("{", "[")):
        keys = list_some([repr(key[:30]) for key in sorted(outline.keys or outline.item_keys)])
        return (
            f"is JSON{f' with the keys {keys}' if keys else ''}. Rewrite it as a graph file, "
            "whose records have 'id', 'objects' and 'relations'."
        )
    begins = f"begins with {(head or source.magic)[:30]!r}."
    if "\0" in head:
        return f"{begins} If it is text in UTF-16, say so with --encoding utf-16-le."
    if re.match(r"(//|/\*|#|```).*?^\s*[{\[]", head, re.S | re.M):
        return f"{begins} Remove the lines above the JSON."
    if re.search(r"[,;\t]", head.partition("\n")[0]):
        return f"{begins} If it is a table, name its columns as the triplet CSV does."
    return f"{begins} Name a file of annotations or predictions."


def _by_priority() -> list[str]:
    """Return the formats' names, highest priority first. Ties go by name, not by import order."""
    return sorted(FORMATS, key=lambda name: (-FORMATS[name].priority, name))


def locate(path: Path, options: ReadOptions) -> Path:
    """Return what is to be read for `path`: a file, or a folder whose files are one data set."""
    require_accessible(path, DataError)
    if not path.exists():
        hint = suggest(str(path), CATALOG_NAMES)
        if re.fullmatch(r"[\w-]+", path.name) and path.absolute().parent == Path.cwd():
            hint += " The original's paths_catalog.py is not read: give the annotations' path."
        raise DataError(f"{path}: there is no such file, and it is not a catalog name.{hint}")
    if path.is_file():
        return path
    if not path.is_dir():
        raise DataError(f"{path}: is a pipe or a device, which can be read only once. Save it.")
    if split_files(path) or any(FORMATS[n]().spans_folder(Source(path, options)) for n in FORMATS):
        return path.resolve()
    for name in _by_priority():
        for pattern in FORMATS[name].usual_names:
            found = sorted(path.glob(pattern))
            if len(found) > 1:
                listed = ", ".join(file.name for file in found)
                raise DataError(f"{path}: holds several data sets ({listed}). Name one file.")
            if found:
                return found[0]
    raise DataError(f"{path}: is a folder with no annotations that we know by name. Name the file.")


def split_files(folder: Path) -> dict[str, Path]:
    """Return the file of each split that a folder holds."""
    found: dict[str, Path] = {}
    for split, pattern in product(SPLITS, _SPLIT_FILES):
        for spelling in _SPELLINGS.get(split, (split,)):
            if (path := folder / pattern.format(spelling)).is_file():
                found.setdefault(split, path)
    return found
