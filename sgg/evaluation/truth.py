"""A whole truth, held in flat arrays, and found by id."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import PurePosixPath

from sgg.evaluation.checks import unknown_names
from sgg.evaluation.packing import Chunk, NameIndex
from sgg.structures.errors import DataError, suggest
from sgg.structures.vocabulary import Vocabulary

_IDS_SEARCHED = 2_000  # for the nearest to an unknown one


class Truth:
    """Without a `declared` vocabulary, its own is the names that occur in it, sorted."""

    def __init__(self, chunks: Iterable[Chunk], source: str, declared: Vocabulary | None) -> None:
        parts = list(chunks)
        if not parts:
            raise DataError(f"{source}: has no images. Give the annotations to score against.")
        self.images = Chunk.joined(parts)
        self.is_closed = declared is not None
        self.vocabulary = declared or self._sort_names()
        for unknown in unknown_names(self.images, self.vocabulary):
            raise unknown.error()
        self.rows: dict[str, int] = {}
        for row, header in enumerate(self.images.headers):
            if (first := self.rows.setdefault(header.id, row)) != row:
                raise repeated_id(self.images, row, self.images.headers[first].line)

    def __len__(self) -> int:
        return len(self.rows)

    def rows_of(self, predicted: Chunk) -> list[int]:
        """Return the truth's image for each of these."""
        for image, header in enumerate(predicted.headers):
            if header.id not in self.rows:
                raise self.unknown_id(predicted.where(image), header.id)
        return [self.rows[header.id] for header in predicted.headers]

    def row_of_photo(self, photo: str) -> int | None:
        """Return the one image whose id or photo goes by this path or its file name."""
        path = PurePosixPath(photo)
        for image_id in (photo, photo.removesuffix(path.suffix)):
            if image_id in self.rows:
                return self.rows[image_id]
        rows = self._by_file_name.get(path.name) or self._by_file_name.get(path.stem, [])
        return rows[0] if len(rows) == 1 else None

    def unknown_id(self, where: str, image_id: str) -> DataError:
        return DataError(
            f"{where}: {self.images.source} has no image with this id.{self._hint(image_id)} "
            "Use the truth's ids, and check that both files are of the same split."
        )

    @cached_property
    def _by_file_name(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row, header in enumerate(self.images.headers):
            for name in {PurePosixPath(header.id).name, header.photo.name if header.photo else ""}:
                rows.setdefault(name, []).append(row)
        return rows

    def _hint(self, image_id: str) -> str:
        if (row := self.row_of_photo(image_id)) is not None:
            return f" Did you mean {self.images.headers[row].id!r}?"
        ids = list(self.rows)[:_IDS_SEARCHED]
        near = "" if image_id.isdecimal() and ids[0].isdecimal() else suggest(image_id, ids)
        return near or f" Its first is {ids[0]!r}."

    def _sort_names(self) -> Vocabulary:
        """Number the names in sorted order, so that the order of the lines decides no tie."""
        graphs, met = self.images.graphs, self.images.codebook
        vocabulary = Vocabulary(tuple(sorted(met.labels)), tuple(sorted(met.predicates)))
        book = NameIndex(vocabulary)
        graphs = replace(
            graphs,
            labels=book.labels.numbers(met.labels)[graphs.labels],
            predicates=book.predicates.numbers(met.predicates)[graphs.predicates],
        )
        self.images = replace(self.images, graphs=graphs, codebook=book)
        return vocabulary


def repeated_id(chunk: Chunk, image: int, first_line: int | None) -> DataError:
    earlier = "an earlier image" if first_line is None else f"line {first_line}"
    return DataError(
        f"{chunk.where(image)}: the id is repeated: {earlier} has the same id. "
        "Merge the two, or give each its own."
    )
