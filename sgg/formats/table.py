"""Many graphs in a few flat arrays, which processes can share through a mapped file."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple
from functools import cached_property
from pathlib import Path
from typing import Any, Self, overload

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from sgg.io.arrays import Arrays
from sgg.io.hashing import bytes_digest
from sgg.structures.errors import DataError, list_some
from sgg.structures.graph import Extras, Names, SceneGraph, Triplet, names
from sgg.structures.vocabulary import Vocabulary

# Columns with any number of rows for an image, each with the shape and type of a row.
_RAGGED: Mapping[str, tuple[tuple[int, ...], type]] = {
    "boxes": ((4,), np.float32),
    "labels": ((), np.int32),
    "pairs": ((2,), np.int32),
    "predicates": ((), np.int32),
    "id": ((), np.uint8),
    "image": ((), np.uint8),
    "rest": ((), np.uint8),
}


class _Rest(msgspec.Struct, array_like=True):
    """The fields that most data sets lack, kept as JSON."""

    attributes: tuple[tuple[str, ...], ...] | None
    object_ids: tuple[str | None, ...] | None
    object_scores: list[float] | None
    relation_scores: list[float] | None
    ranks: list[int] | None
    extras: Extras | None
    attribute_scores: tuple[tuple[float, ...], ...] | None


_REST_DECODER = msgspec.json.Decoder(_Rest)


class GraphTable(Sequence[SceneGraph]):
    """A read-only sequence of graphs. Each is built when it is asked for."""

    def __init__(
        self, arrays: Arrays, vocabulary: Vocabulary, rows: NDArray[np.int64] | None = None
    ) -> None:
        self.arrays = arrays
        self.vocabulary = vocabulary
        self._selected = rows

    @classmethod
    def of_graphs(cls, graphs: Iterable[SceneGraph], vocabulary: Vocabulary | None = None) -> Self:
        """Without a `vocabulary`, the table's is the names that occur, sorted."""
        builder = _Builder()
        for graph in graphs:
            builder.add(graph)
        return cls(*builder.finish(vocabulary))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.arrays, self.vocabulary, self._selected)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[SceneGraph]:
        return map(self._graph, self._rows.tolist())

    @overload
    def __getitem__(self, index: int) -> SceneGraph: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> SceneGraph | Self:
        if isinstance(index, slice):
            return self.select(np.arange(len(self))[index])
        return self._graph(int(self._rows[index]))

    def select(self, indices: ArrayLike) -> Self:
        """Return these images, by position or by mask, with the same vocabulary."""
        chosen = np.asarray(indices)
        rows = self._rows[chosen if chosen.dtype == bool else chosen.astype(np.int64)]
        return type(self)(self.arrays, self.vocabulary, rows)

    @cached_property
    def ids(self) -> list[str]:
        return [self._text("id", row) for row in self._rows.tolist()]

    def photos(self) -> Iterator[Path | None]:
        return map(self._photo, self._rows.tolist())

    @property
    def sizes(self) -> NDArray[np.int64]:
        """(n, 2) width and height; 0 where unknown."""
        return self.arrays["sizes"][self._rows]

    def counts(self, column: str) -> NDArray[np.int64]:
        """Return (n,) how many "boxes" or "pairs" each image has."""
        starts = self.arrays[f"{column}_starts"]
        return starts[self._rows + 1] - starts[self._rows]

    def owners(self, column: str) -> NDArray[np.int64]:
        """Return the position of the image that each of the "boxes" or "pairs" belongs to."""
        return np.repeat(np.arange(len(self)), self.counts(column))

    def column(self, column: str) -> NDArray[Any]:
        """Return all "boxes", "labels", "pairs" or "predicates", image after image.

        Labels and predicates are 0-based positions in the vocabulary's lists.
        """
        if self._selected is None:
            return self.arrays[column]
        counts = self.counts(column)
        shifts = self.arrays[f"{column}_starts"][self._rows] - (counts.cumsum() - counts)
        return self.arrays[column][np.repeat(shifts, counts) + np.arange(counts.sum())]

    def triplet_positions(self) -> NDArray[np.int64]:
        """Return (relations, 3) subject label, predicate and object label, as in `column`."""
        boxes = self.counts("boxes")
        first_boxes = np.repeat(boxes.cumsum() - boxes, self.counts("pairs"))
        ends = self.column("labels")[self.column("pairs") + first_boxes[:, None]]
        return np.stack([ends[:, 0], self.column("predicates"), ends[:, 1]], 1).astype(np.int64)

    def triplets(self) -> set[Triplet]:
        subjects, predicates, objects = self.triplet_positions().T
        labels = self._labels
        return set(
            zip(labels[subjects], self._predicates[predicates], labels[objects], strict=True)
        )

    def digest(self) -> str:
        """Return a hash of the annotations, which is the same wherever the files lie."""
        chunks = [msgspec.json.encode(astuple(self.vocabulary)), self.sizes.tobytes()]
        for column in _RAGGED:
            if column != "image":
                chunks += [self.counts(column).tobytes(), self.column(column).tobytes()]
        return bytes_digest(chunks)

    @cached_property
    def _rows(self) -> NDArray[np.int64]:
        return np.arange(len(self.arrays["sizes"])) if self._selected is None else self._selected

    @cached_property
    def _labels(self) -> Names:
        return names(self.vocabulary.objects)

    @cached_property
    def _predicates(self) -> Names:
        return names(self.vocabulary.predicates)

    def _cell(self, column: str, row: int) -> NDArray[Any]:
        starts = self.arrays[f"{column}_starts"]
        return self.arrays[column][starts[row] : starts[row + 1]]

    def _text(self, column: str, row: int) -> str:
        return self._cell(column, row).tobytes().decode(errors="surrogateescape")

    def _photo(self, row: int) -> Path | None:
        return Path(text) if (text := self._text("image", row)) else None

    def _graph(self, row: int) -> SceneGraph:
        rest = _REST_DECODER.decode(self._cell("rest", row).tobytes() or b"[%b]" % _NO_REST)
        width, height = self.arrays["sizes"][row].tolist()
        return SceneGraph(
            id=self._text("id", row),
            image=self._photo(row),
            width=width or None,
            height=height or None,
            boxes=self._cell("boxes", row).copy(),
            labels=self._labels[self._cell("labels", row)],
            pairs=self._cell("pairs", row).astype(np.int64),
            predicates=self._predicates[self._cell("predicates", row)],
            attributes=rest.attributes,
            attribute_scores=rest.attribute_scores,
            object_ids=rest.object_ids,
            object_scores=_as_array(rest.object_scores, np.float32),
            relation_scores=_as_array(rest.relation_scores, np.float32),
            ranks=_as_array(rest.ranks, np.int64),
            extras=rest.extras,
        )


_NO_REST = b",".join([b"null"] * len(_Rest.__struct_fields__))


def _as_array(values: Sequence[float] | None, dtype: type) -> Any:
    return None if values is None else np.array(values, dtype)


class _Numbering(dict[str, int]):
    """Numbers names in order of first use."""

    def __missing__(self, name: str) -> int:
        self[name] = len(self)
        return self[name]

    def encode(self, used: Names) -> bytes:
        return np.fromiter(map(self.__getitem__, used), np.int32, len(used)).tobytes()

    def positions_in(self, listed: Sequence[str]) -> NDArray[np.int32]:
        positions = {name: position for position, name in enumerate(listed)}
        if unlisted := [repr(name) for name in self if name not in positions]:
            raise DataError(f"The vocabulary lacks {list_some(unlisted)}. Add them to it.")
        return np.array([positions[name] for name in self], np.int32)


class _Builder:
    def __init__(self) -> None:
        self._bytes = {column: bytearray() for column in _RAGGED}
        self._ends = {column: [0] for column in _RAGGED}
        self._sizes: list[tuple[int, int]] = []
        self._labels, self._predicates = _Numbering(), _Numbering()
        self._attributes: set[str] = set()

    def add(self, graph: SceneGraph) -> None:
        numbers = (graph.object_scores, graph.relation_scores, graph.ranks)
        lists = (None if array is None else array.tolist() for array in numbers)
        rest = (graph.attributes, graph.object_ids, *lists, graph.extras, graph.attribute_scores)
        cells = {
            "boxes": graph.boxes.astype(np.float32, copy=False).tobytes(),
            "labels": self._labels.encode(graph.labels),
            "pairs": graph.pairs.astype(np.int32).tobytes(),
            "predicates": self._predicates.encode(graph.predicates),
            "id": graph.id.encode(errors="surrogateescape"),
            "image": os.fspath(graph.image or "").encode(errors="surrogateescape"),
            "rest": b"" if rest.count(None) == len(rest) else msgspec.json.encode(rest),
        }
        for column, cell in cells.items():
            self._bytes[column] += cell
            self._ends[column].append(len(self._bytes[column]))
        self._sizes.append((graph.width or 0, graph.height or 0))
        self._attributes.update(*graph.attributes or ())

    def finish(self, vocabulary: Vocabulary | None) -> tuple[Arrays, Vocabulary]:
        used = (self._labels, self._predicates, self._attributes)
        vocabulary = vocabulary or Vocabulary(*(tuple(sorted(found)) for found in used))
        arrays: dict[str, NDArray[Any]] = {"sizes": np.array(self._sizes, np.int64).reshape(-1, 2)}
        for column, (shape, dtype) in _RAGGED.items():
            arrays[column] = np.frombuffer(self._bytes[column], dtype).reshape(-1, *shape)
            row_bytes = np.zeros(shape, dtype).nbytes
            arrays[f"{column}_starts"] = np.array(self._ends[column], np.int64) // row_bytes
        arrays["labels"] = self._labels.positions_in(vocabulary.objects)[arrays["labels"]]
        predicates = self._predicates.positions_in(vocabulary.predicates)
        arrays["predicates"] = predicates[arrays["predicates"]]
        return arrays, vocabulary
