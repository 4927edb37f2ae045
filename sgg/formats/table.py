"""`GraphTable`: a data set in a few flat arrays, which processes share through a mapped file."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, overload

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from sgg.io.hashing import bytes_digest
from sgg.structures.errors import DataError, list_some
from sgg.structures.graph import (
    COLUMNS,
    COLUMNS_OF,
    Extras,
    Names,
    SceneGraph,
    Triplet,
    file_keys,
    keys_to_columns,
    names,
)
from sgg.structures.packed import Indices, NameIndex, runs_of, select_runs, starts_of
from sgg.structures.vocabulary import NAME_COLUMNS, Vocabulary

Arrays = Mapping[str, NDArray[Any]]

# Stored digests cover this layout, so it is fixed. These arrays have any number of rows for an
# image, each of this shape and type.
_RAGGED: Mapping[str, tuple[tuple[int, ...], type]] = {
    "boxes": ((4,), np.float32),
    "labels": ((), np.int32),
    "pairs": ((2,), np.int32),
    "predicates": ((), np.int32),
    "id": ((), np.uint8),
    "image": ((), np.uint8),
    "rest": ((), np.uint8),
}
# "rest" is a JSON list of these fields, which most data sets lack.
_REST = (
    *("attributes", "object_ids", "object_scores", "relation_scores", "ranks"),
    *("extras", "attribute_scores"),
)
# Every other column is stored among the unknown keys. So it adds no byte where it is absent, and
# a file that had its key before the column existed keeps its digest.
_AS_KEYS = [name for name in COLUMNS if name not in (*_RAGGED, *_REST, "width", "height")]


class GraphTable(Sequence[SceneGraph]):
    """A read-only sequence of graphs, stored compactly. Each graph is built on access.

    Attributes:
        vocabulary: the declared names, or else those that occur, sorted.
        is_declared: whether the source declared its names.
    """

    def __init__(
        self, arrays: Arrays, vocabulary: Vocabulary, is_declared: bool, rows: Indices | None = None
    ) -> None:
        self.arrays = arrays
        self.vocabulary = vocabulary
        self.is_declared = is_declared
        self._selected = rows

    @classmethod
    def of_graphs(cls, graphs: Iterable[SceneGraph], vocabulary: Vocabulary | None = None) -> Self:
        """Return a table of `graphs`, which are iterated once.

        Args:
            graphs: the images, in order.
            vocabulary: the declared names. Without one, they are those that occur, sorted.

        Raises:
            DataError: a label or a predicate is not in `vocabulary`.
        """
        index, sizes, attributes = NameIndex(vocabulary), [], set[str]()
        data = {column: bytearray() for column in _RAGGED}
        counts: dict[str, list[int]] = {column: [] for column in _RAGGED}
        for graph in graphs:
            for column, cell in _cells(graph, index).items():
                data[column] += cell if isinstance(cell, bytes) else cell.tobytes()
                counts[column].append(len(cell))
            sizes.append((graph.width or 0, graph.height or 0))
            attributes.update(*graph.attributes or ())
        arrays: dict[str, NDArray[Any]] = {"sizes": np.array(sizes, np.int64).reshape(-1, 2)}
        for column, (shape, dtype) in _RAGGED.items():
            arrays[column] = np.frombuffer(data[column], dtype).reshape(-1, *shape)
            arrays[f"{column}_starts"] = starts_of(counts[column])
        if vocabulary is None:
            found, renumbered = index.sort(arrays)
            found = replace(found, attributes=tuple(sorted(attributes)))
            return cls(arrays | renumbered, found, is_declared=False)
        for column, used in index.items():
            if unlisted := [*map(repr, used)][len(vocabulary.names_of(column)) :]:
                raise DataError(f"The vocabulary lacks {list_some(unlisted)}. Add them to it.")
        return cls(arrays, vocabulary, is_declared=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.arrays, self.vocabulary, self.is_declared, self._selected)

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
        return type(self)(self.arrays, self.vocabulary, self.is_declared, rows)

    @cached_property
    def ids(self) -> list[str]:
        """The images' ids."""
        return [self._text("id", row) for row in self._rows.tolist()]

    def photos(self) -> Iterator[Path | None]:
        """Yield each graph's `image`, without building the graph."""
        return map(self._photo, self._rows.tolist())

    @property
    def sizes(self) -> Indices:
        """(n, 2) width and height; 0 where unknown."""
        return self.arrays["sizes"][self._rows]

    def counts(self, column: str) -> Indices:
        """Return (n,) how many "boxes" or "pairs" each image has."""
        return np.diff(self.arrays[f"{column}_starts"])[self._rows]

    def images_of(self, column: str) -> Indices:
        """Return the position of the image that each of the "boxes" or "pairs" belongs to."""
        return runs_of(starts_of(self.counts(column)))

    def column(self, column: str) -> NDArray[Any]:
        """Return all "boxes", "labels", "pairs" or "predicates", image after image.

        Labels and predicates are 0-based positions in the vocabulary's lists.
        """
        if self._selected is None:
            return self.arrays[column]
        return self.arrays[column][select_runs(self.arrays[f"{column}_starts"], self._rows)[0]]

    def name_counts(self, column: str) -> Counter[str]:
        """Return how often each of the "labels" or "predicates" occurs, if it does."""
        counts = enumerate(np.bincount(self.column(column)).tolist())
        return Counter({self._names[column][number]: count for number, count in counts if count})

    def triplet_positions(self) -> Indices:
        """Return (relations, 3) subject label, predicate and object label, as in `column`."""
        first_boxes = starts_of(self.counts("boxes"))[self.images_of("pairs")]
        ends = self.column("labels")[self.column("pairs") + first_boxes[:, None]]
        return np.stack([ends[:, 0], self.column("predicates"), ends[:, 1]], 1).astype(np.int64)

    def triplets(self) -> set[Triplet]:
        """Return the distinct (subject label, predicate, object label)."""
        subjects, middles, objects = self.triplet_positions().T
        labels, predicates = self._names.values()
        return set(zip(labels[subjects], predicates[middles], labels[objects], strict=True))

    def digest(self) -> str:
        """Return a hash of the annotations, which does not depend on the files' paths."""
        chunks = [msgspec.json.encode(astuple(self.vocabulary)), self.sizes.tobytes()]
        for column in _RAGGED:
            if column != "image":
                chunks += [self.counts(column).tobytes(), self.column(column).tobytes()]
        return bytes_digest(chunks)

    @cached_property
    def _rows(self) -> Indices:
        return np.arange(len(self.arrays["sizes"])) if self._selected is None else self._selected

    @cached_property
    def _names(self) -> dict[str, Names]:
        return {column: names(self.vocabulary.names_of(column)) for column in NAME_COLUMNS}

    def _cell(self, column: str, row: int) -> NDArray[Any]:
        starts = self.arrays[f"{column}_starts"]
        return self.arrays[column][starts[row] : starts[row + 1]]

    def _text(self, column: str, row: int) -> str:
        return self._cell(column, row).tobytes().decode(errors="surrogateescape")

    def _photo(self, row: int) -> Path | None:
        return Path(text) if (text := self._text("image", row)) else None

    def _graph(self, row: int) -> SceneGraph:
        rest = self._cell("rest", row).tobytes() or b"[]"
        fields = dict(zip(_REST, msgspec.json.decode(rest), strict=False))
        if fields.get("extras"):
            fields["extras"] = msgspec.convert(fields["extras"], Extras, str_keys=True)
        fields |= {name: known[self._cell(name, row)] for name, known in self._names.items()}
        width, height = self.arrays["sizes"][row].tolist()
        graph = SceneGraph(
            id=self._text("id", row),
            image=self._photo(row),
            width=width or None,
            height=height or None,
            boxes=self._cell("boxes", row).copy(),
            pairs=self._cell("pairs", row).astype(np.int64),
            **fields,
        )
        return keys_to_columns(graph, _AS_KEYS)


def declared_vocabulary(graphs: Iterable[SceneGraph]) -> Vocabulary | None:
    """Return the names that the source of a reader or a table declares; None for other graphs."""
    return getattr(graphs, "vocabulary", None) if getattr(graphs, "is_declared", True) else None


def _cells(graph: SceneGraph, index: NameIndex) -> dict[str, NDArray[Any] | bytes]:
    """Return an image's rows in each of the ragged arrays."""
    rest = [_unknown_keys(graph) if name == "extras" else getattr(graph, name) for name in _REST]
    has_rest = any(value is not None for value in rest)
    return {
        "boxes": graph.boxes.astype(np.float32, copy=False),
        "pairs": graph.pairs.astype(np.int32),
        **{name: index[name].numbers(getattr(graph, name)).astype(np.int32) for name in index},
        "id": graph.id.encode(errors="surrogateescape"),
        "image": os.fspath(graph.image or "").encode(errors="surrogateescape"),
        "rest": msgspec.json.encode(rest, enc_hook=np.ndarray.tolist) if has_rest else b"",
    }


def _unknown_keys(graph: SceneGraph) -> dict[str, Any] | None:
    """Return the stored form of the graph's `extras` and of its columns that go among them."""
    if graph.extras is None and all(getattr(graph, name) is None for name in _AS_KEYS):
        return None
    (keys,), *rows = (file_keys(graph, axis, _AS_KEYS) for axis in COLUMNS_OF)
    order = [key for key in graph.extras.key_order if key in keys] if graph.extras else []
    objects, relations = ({n: row for n, row in enumerate(each) if row} for each in rows)
    return {"graph": dict.fromkeys(order) | keys, "objects": objects, "relations": relations}
