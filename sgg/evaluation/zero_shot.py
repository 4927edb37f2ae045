"""Which ground-truth relations count as zero-shot."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from sgg.formats.base import ReadOptions, Source, raise_faults
from sgg.formats.records import clean_name
from sgg.formats.spreadsheet import CsvHeader, find_header, rows_below
from sgg.io.text import UTF8
from sgg.io.torch_files import load_torch_file
from sgg.structures.errors import DataError, suggest
from sgg.structures.graph import Triplet
from sgg.structures.vocabulary import Vocabulary

_COLUMNS = ("subject", "predicate", "object")


@dataclass(frozen=True)
class ZeroShot:
    """The zero-shot triplets: a fixed list, or all that training lacks. Test one with `in`."""

    triplets: frozenset[Triplet]
    are_seen: bool  # whether `triplets` are the training set's, and all others zero-shot
    source: str

    @classmethod
    def unseen_in(cls, train_triplets: Iterable[Triplet], source: str) -> Self:
        return cls(frozenset(train_triplets), True, source)

    @classmethod
    def listed(cls, triplets: Iterable[Triplet], source: str) -> Self:
        return cls(frozenset(triplets), False, source)

    def __contains__(self, triplet: Triplet) -> bool:
        return (triplet in self.triplets) != self.are_seen

    def describe(self) -> str:
        if self.are_seen:
            return f"derived, as those that never occur in {self.source}"
        return f"the fixed list of {len(self.triplets):,} in {self.source}"


def read_zero_shot(
    path: Path | str, vocabulary: Vocabulary, *, closed: bool = True, encoding: str = UTF8
) -> ZeroShot:
    """Return the zero-shot list in the original's tensor, a JSON list of its rows, or a CSV.

    The original's rows are subject, object and predicate, numbered from 1. They need a `closed`
    vocabulary: one that was given, not gathered from the ground truth. A CSV holds names.
    """
    path = Path(path)
    source = Source(path, ReadOptions(encoding=encoding))
    if source.magic.startswith((b"PK\x03\x04", b"\x80")):
        rows = _tensor_rows(path)
    elif source.head.startswith("["):
        rows = source.json(list[tuple[int, int, int]])
    else:
        return ZeroShot.listed(_from_csv(source, vocabulary, closed), str(path))
    if not closed:
        raise DataError(f"{path}: holds numbers only. Give their names with --vocabulary.")
    return ZeroShot.listed(_named(rows, path, vocabulary), str(path))


def _tensor_rows(path: Path) -> list[tuple[int, int, int]]:
    tensor = load_torch_file(path)
    try:
        rows = tensor.tolist() if hasattr(tensor, "tolist") else tensor
        return msgspec.convert(rows, list[tuple[int, int, int]], strict=False)
    except msgspec.ValidationError as error:
        raise DataError(
            f"{path}: is not rows of three whole numbers ({error}). Give a zero-shot list."
        ) from error


def _named(
    rows: list[tuple[int, int, int]], path: Path, vocabulary: Vocabulary
) -> Iterator[Triplet]:
    objects, predicates = vocabulary.objects, vocabulary.predicates
    for row, (subject, other, predicate) in enumerate(rows):
        if min(rows[row]) < 1 or max(subject, other) > len(objects) or predicate > len(predicates):
            raise DataError(
                f"{path}: row {row} is {list(rows[row])}, but the vocabulary has {len(objects)} "
                f"objects and {len(predicates)} predicates. A row is subject, object and "
                "predicate, numbered from 1, and the list must be made for this vocabulary."
            )
        yield objects[subject - 1], predicates[predicate - 1], objects[other - 1]


def _from_csv(source: Source, vocabulary: Vocabulary, closed: bool) -> Iterator[Triplet]:
    header = find_header(source, set(_COLUMNS).issubset) or CsvHeader(0, ",", list(_COLUMNS))
    columns = {name: header.keys.index(name) for name in _COLUMNS}
    known = vocabulary.object_ids, vocabulary.predicate_ids, vocabulary.object_ids
    hint = f"Correct it, and check that the first row names the columns: {','.join(_COLUMNS)}."
    for place, cells in rows_below(header, columns, source):
        subject, predicate, other = triplet = list(map(clean_name, cells.values()))
        if not all(triplet):
            source.fault("malformed", place, f"lacks one of its three names. {hint}")
        for name, names in zip(triplet, known, strict=True):
            if name and name not in names and (closed or name.casefold() in names):
                cause = f"{name!r} is not in the vocabulary.{suggest(name, names)}"
                source.fault("undeclared-name", place, f"{cause} {hint}")
        raise_faults(source.faults)
        yield subject, predicate, other
    raise_faults(source.faults)
