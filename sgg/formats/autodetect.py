"""Format detection, and finding the annotation files in a folder."""

import os
from itertools import product
from pathlib import Path

from sgg.formats.base import FORMATS, SPLITS, ReadOptions, Source
from sgg.formats.catalog import CATALOG_NAMES
from sgg.io.text import explain_bad_json
from sgg.structures.errors import DataError, suggest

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
    if source.outline.error:
        raise DataError(f"{source.path}: {explain_bad_json(source.outline.error)}")
    raise DataError(
        f"{source.path}: begins with {(source.head or source.magic)[:30]!r}, and is in none of the "
        f"known formats ({', '.join(sorted(FORMATS))}). Remove any comment above the JSON; "
        "docs/formats.md shows each of them. If it is not UTF-8 text, give --encoding."
    )


def _by_priority() -> list[str]:
    """Return the formats' names, highest priority first. Ties go by name, not by import order."""
    return sorted(FORMATS, key=lambda name: (-FORMATS[name].priority, name))


def locate(path: Path, options: ReadOptions) -> Path:
    """Return what is to be read for `path`: a file, or a folder whose files are one data set."""
    if not os.path.exists(path):  # noqa: PTH110 - pathlib raises on a long name
        hint = suggest(str(path), CATALOG_NAMES)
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
