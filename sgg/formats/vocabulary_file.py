"""Lists of class names: our vocabulary file, and the original's VG-SGG-dicts*.json."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import msgspec

from sgg.formats.base import Source
from sgg.formats.records import clean_name
from sgg.io.atomic import write_text
from sgg.io.text import UTF8, read_json, stem_of
from sgg.structures.errors import DataError
from sgg.structures.vocabulary import BACKGROUND, Vocabulary


class _VocabularyFile(msgspec.Struct):
    objects: list[str] | None = None
    predicates: list[str] | None = None
    attributes: list[str] | None = None
    label_to_idx: dict[str, int] | None = None
    predicate_to_idx: dict[str, int] | None = None
    attribute_to_idx: dict[str, int] | None = None


def read_vocabulary(path: Path | str, encoding: str = UTF8) -> Vocabulary:
    """Return the names in a vocabulary file or a VG-SGG-dicts file, or raise a `DataError`."""
    path = Path(path)
    file: _VocabularyFile = read_json(path, _VocabularyFile, encoding)
    if file.objects is not None and file.predicates is not None:
        lists = [file.objects, file.predicates, file.attributes or []]
    elif file.label_to_idx is not None and file.predicate_to_idx is not None:
        tables = (file.label_to_idx, file.predicate_to_idx, file.attribute_to_idx or {})
        lists = [_in_order(table, path) for table in tables]
    else:
        raise DataError(
            f'{path}: is not a vocabulary. Give {{"objects": [names], "predicates": [names]}}, '
            "or a VG-SGG-dicts file with 'label_to_idx' and 'predicate_to_idx'."
        )
    try:
        return Vocabulary(*map(without_background, lists))
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def vocabulary_path(path: Path) -> Path:
    """Return NAME.vocabulary.json, which declares the names of the file NAME.SUFFIX."""
    return path.with_name(f"{stem_of(path)}.vocabulary.json")


def vocabulary_beside(source: Source) -> Vocabulary | None:
    """Return the names that the file's NAME.vocabulary.json declares, if it has one."""
    # No vocabulary has the default label.
    closed = source.options.default_label is None
    declared = source.beside(vocabulary_path(source.path).name) if closed else None
    return read_vocabulary(declared, source.options.encoding) if declared else None


def without_background(listed: Iterable[str]) -> tuple[str, ...]:
    """Return the names, cleaned, without the background entry."""
    return tuple(name for name in map(clean_name, listed) if name != BACKGROUND)


def _in_order(numbers: Mapping[str, int], path: Path) -> list[str]:
    ordered = sorted((n, name) for name, n in numbers.items() if (n, name) != (0, BACKGROUND))
    for expected, (number, name) in enumerate(ordered, start=1):
        if number != expected:
            raise DataError(
                f"{path}: {name!r} has the number {number}, but should have {expected}. "
                "Number the names from 1, without gaps or repeats: 0 is the background."
            )
    return [name for _, name in ordered]


def write_vocabulary(path: Path, vocabulary: Vocabulary) -> None:
    write_text(path, encode_vocabulary(vocabulary).decode())


def encode_vocabulary(vocabulary: Vocabulary) -> bytes:
    lists = {"objects": vocabulary.objects, "predicates": vocabulary.predicates}
    if vocabulary.attributes:
        lists["attributes"] = vocabulary.attributes
    return msgspec.json.format(msgspec.json.encode(lists), indent=1) + b"\n"


@cache
def vg150() -> Vocabulary:
    """Return the names of the standard Visual Genome benchmark, in the original's order."""
    return read_vocabulary(Path(__file__).with_name("vg150_names.json"))
