"""Many graphs in flat arrays: ragged rows, numbered class names, and `PackedGraphs`.

`PackedGraphs` is what the scorer computes on. `GraphTable`, which stores every column of a data
set in a mapped file, is built from the same helpers.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sgg.structures.graph import COLUMNS, Crowd, SceneGraph, names
from sgg.structures.vocabulary import NAME_COLUMNS, Vocabulary

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

# Images are batched up to this many rows, which spreads the cost of each NumPy call.
BATCH_ROWS = 50_000
NOTHING = SceneGraph.empty("")  # stands for a prediction that is missing

# The columns that scoring reads.
DTYPES: dict[str, type] = {
    "boxes": np.float32,
    "labels": np.int64,
    "object_scores": np.float32,
    "pairs": np.int64,
    "predicates": np.int64,
    "relation_scores": np.float32,
    "ranks": np.int64,
}


def starts_of(counts: ArrayLike) -> Indices:
    """Return where each run of `counts` rows starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def runs_of(starts: Indices) -> Indices:
    """Return the run that each row is in."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def select_runs(starts: Indices, chosen: Indices) -> tuple[Indices, Indices]:
    """Return the rows of the chosen runs, and where each run starts among them."""
    counts = starts[chosen + 1] - starts[chosen]
    new_starts = starts_of(counts)
    rows = np.arange(new_starts[-1]) + np.repeat(starts[chosen] - new_starts[:-1], counts)
    return rows, new_starts


def batch_rows(graph: SceneGraph) -> int:
    """Return what a graph counts towards `BATCH_ROWS`. An empty graph still has a cost."""
    return 10 + len(graph.boxes) + len(graph.pairs)


class Numbering(dict[str, int]):
    """A map from names to numbers from 0, in which a new name gets the next free number."""

    def __missing__(self, name: str) -> int:
        self[name] = len(self)
        return self[name]

    def numbers(self, used: Iterable[str]) -> Indices:
        """Return the number of each name."""
        return np.fromiter(map(self.__getitem__, used), np.int64)


class NameIndex(dict[str, Numbering]):
    """The numberings of "labels" and "predicates". The vocabulary's names come first."""

    def __init__(self, vocabulary: Vocabulary | None = None) -> None:
        for column in NAME_COLUMNS:
            known = vocabulary.names_of(column) if vocabulary else ()
            self[column] = Numbering((name, number) for number, name in enumerate(known))

    def sort(self, arrays: Mapping[str, Any]) -> tuple[Vocabulary, dict[str, Any]]:
        """Return the names sorted, and the two columns of `arrays` renumbered in that order."""
        vocabulary = Vocabulary(*(tuple(sorted(found)) for found in self.values()))
        return vocabulary, {
            column: new.numbers(self[column]).astype(arrays[column].dtype)[arrays[column]]
            for column, new in NameIndex(vocabulary).items()
        }


class ImageInfo(NamedTuple):
    """What the scorer knows of an image besides its objects and relations."""

    id: str
    width: int | None
    height: int | None
    image: Path | str | None  # text is cheaper, where it is only compared
    line: int | None = None  # in a graph file
    crowds: list[Crowd] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class PackedGraphs:
    """The N objects and E relations of B images, one image after another. Names are numbers."""

    source: str  # what messages call the file
    images: Sequence[ImageInfo]  # (B,)
    name_index: NameIndex
    object_starts: Indices  # (B + 1,)
    relation_starts: Indices  # (B + 1,)
    boxes: NDArray[np.float32]  # (N, 4)
    labels: Indices  # (N,)
    object_scores: NDArray[np.float32]  # (N,)
    pairs: Indices  # (E, 2) rows of `boxes`, counted from the first image's
    predicates: Indices  # (E,)
    relation_scores: NDArray[np.float32]  # (E,)
    ranks: Indices  # (E,) -1 for no rank

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def object_images(self) -> Indices:
        return runs_of(self.object_starts)

    @cached_property
    def relation_images(self) -> Indices:
        return runs_of(self.relation_starts)

    @cached_property
    def triplet_scores(self) -> NDArray[np.float32]:
        subjects, objects = self.object_scores.take(self.pairs).T
        return self.relation_scores * subjects * objects

    @property
    def sizes(self) -> NDArray[np.float64]:
        """(B, 2) width and height; NaN where unknown."""
        return np.array([(info.width, info.height) for info in self.images], float)

    @classmethod
    def of_graphs(cls, graphs: Sequence[SceneGraph], source: str, name_index: NameIndex) -> Self:
        """Pack one graph or more. Names that `name_index` lacks are added to it."""
        counts = {
            "objects": [len(graph.boxes) for graph in graphs],
            "relations": [len(graph.pairs) for graph in graphs],
        }
        arrays: dict[str, Any] = {}
        for name, dtype in DTYPES.items():
            values, column = [getattr(graph, name) for graph in graphs], COLUMNS[name]
            if name in name_index:
                arrays[name] = name_index[name].numbers(np.concatenate(values).tolist())
            else:
                arrays[name] = _joined(values, counts[column.axis], column.type.missing, dtype)
        object_starts = starts_of(counts["objects"])
        arrays["pairs"] += np.repeat(object_starts[:-1], counts["relations"])[:, None]
        return cls(
            source=source,
            images=[ImageInfo(g.id, g.width, g.height, g.image, None, g.crowds) for g in graphs],
            name_index=name_index,
            object_starts=object_starts,
            relation_starts=starts_of(counts["relations"]),
            **arrays,
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Concatenate one or more batches from the same source."""
        arrays: dict[str, Any] = {name: [getattr(part, name) for part in parts] for name in DTYPES}
        firsts = starts_of([len(part.boxes) for part in parts])
        arrays["pairs"] = [part.pairs + firsts[n] for n, part in enumerate(parts)]
        arrays = {name: np.concatenate(values) for name, values in arrays.items()}
        return replace(
            parts[0],
            images=[info for part in parts for info in part.images],
            object_starts=starts_of(np.concatenate([np.diff(p.object_starts) for p in parts])),
            relation_starts=starts_of(np.concatenate([np.diff(p.relation_starts) for p in parts])),
            **arrays,
        )

    def select(self, images: Sequence[int]) -> Self:
        """Return these images, in this order."""
        chosen = np.asarray(images)
        objects, object_starts = select_runs(self.object_starts, chosen)
        relations, relation_starts = select_runs(self.relation_starts, chosen)
        arrays = self._rows("objects", objects) | self._rows("relations", relations)
        shifts = object_starts[:-1] - self.object_starts[chosen]
        arrays["pairs"] += np.repeat(shifts, np.diff(relation_starts))[:, None]
        return replace(
            self,
            images=[self.images[image] for image in images],
            object_starts=object_starts,
            relation_starts=relation_starts,
            **arrays,
        )

    def select_relations(self, rows: Indices) -> Self:
        """Return the same objects with only these relations, which must be in image order."""
        starts = np.searchsorted(self.relation_images[rows], np.arange(len(self) + 1))
        return replace(self, relation_starts=starts, **self._rows("relations", rows))

    def graph(self, image: int) -> SceneGraph:
        """Return one image as a `SceneGraph`."""
        one, info = self.select([image]), self.images[image]
        arrays = {name: getattr(one, name) for name in DTYPES}
        arrays |= {name: names(known)[arrays[name]] for name, known in self.name_index.items()}
        photo = Path(info.image) if info.image else None
        return SceneGraph(id=info.id, image=photo, width=info.width, height=info.height, **arrays)

    def where(self, image: int) -> str:
        """Return the start of a message about an image: its file, line and id."""
        info = self.images[image]
        line = "" if info.line is None else f"line {info.line}, "
        return f"{self.source}: {line}image {info.id}"

    def where_row(self, column: str, row: np.integer) -> str:
        """Return the start of a message about the object or relation in a row of `column`."""
        noun = COLUMNS[column].axis.removesuffix("s")
        starts = getattr(self, f"{noun}_starts")
        image = int(np.searchsorted(starts, row, "right")) - 1
        return f"{self.where(image)}, {noun} {row - starts[image]}"

    def _rows(self, axis: str, rows: Indices) -> dict[str, Any]:
        return {name: getattr(self, name)[rows] for name in DTYPES if COLUMNS[name].axis == axis}


def _joined(
    values: Sequence[NDArray[Any] | None], counts: Sequence[int], missing: Any, dtype: type
) -> NDArray[Any]:
    if all(value is None for value in values):
        return np.full(sum(counts), missing, dtype)
    filled = [np.full(n, missing) if v is None else v for v, n in zip(values, counts, strict=True)]
    return np.concatenate(filled, dtype=dtype)
