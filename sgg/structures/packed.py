"""Many graphs in a few flat arrays, as the scorer takes them, and conversion to and from graphs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sgg.structures.graph import SceneGraph, names
from sgg.structures.vocabulary import Vocabulary

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

_OF_OBJECTS = ("boxes", "labels", "object_scores")
_OF_RELATIONS = ("predicates", "relation_scores", "ranks")


def starts_of(counts: ArrayLike) -> Indices:
    """Return where each run of `counts` rows starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def owners_of(starts: Indices) -> Indices:
    """Return the run that each row is in."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def _runs(starts: Indices, chosen: Indices) -> tuple[Indices, Indices]:
    """Return the rows of the chosen runs, and where each run starts among them."""
    counts = starts[chosen + 1] - starts[chosen]
    new_starts = starts_of(counts)
    rows = np.arange(new_starts[-1]) + np.repeat(starts[chosen] - new_starts[:-1], counts)
    return rows, new_starts


@dataclass(frozen=True, eq=False, kw_only=True)
class PackedGraphs:
    """The N objects and E relations of B images, one image after another. Names are numbers."""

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
        return len(self.object_starts) - 1

    @cached_property
    def object_images(self) -> Indices:
        return owners_of(self.object_starts)

    @cached_property
    def relation_images(self) -> Indices:
        return owners_of(self.relation_starts)

    @cached_property
    def triplet_scores(self) -> NDArray[np.float32]:
        subjects, objects = self.object_scores.take(self.pairs).T
        return self.relation_scores * subjects * objects

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the images of one part or more, in order."""
        firsts = starts_of([len(part.boxes) for part in parts])
        return cls(
            object_starts=starts_of(np.concatenate([np.diff(p.object_starts) for p in parts])),
            relation_starts=starts_of(np.concatenate([np.diff(p.relation_starts) for p in parts])),
            pairs=np.concatenate([part.pairs + firsts[n] for n, part in enumerate(parts)]),
            **{
                name: np.concatenate([getattr(part, name) for part in parts])
                for name in _OF_OBJECTS + _OF_RELATIONS
            },
        )

    def take(self, images: Indices) -> Self:
        """Return these images, in this order."""
        objects, object_starts = _runs(self.object_starts, images)
        relations, relation_starts = _runs(self.relation_starts, images)
        shifts = object_starts[:-1] - self.object_starts[images]
        return type(self)(
            object_starts=object_starts,
            relation_starts=relation_starts,
            pairs=self.pairs[relations] + np.repeat(shifts, np.diff(relation_starts))[:, None],
            **{name: getattr(self, name)[objects] for name in _OF_OBJECTS},
            **{name: getattr(self, name)[relations] for name in _OF_RELATIONS},
        )

    def with_relations(self, rows: Indices) -> Self:
        """Return the same objects with only these relations, which must be in image order."""
        return replace(
            self,
            relation_starts=np.searchsorted(self.relation_images[rows], np.arange(len(self) + 1)),
            pairs=self.pairs[rows],
            **{name: getattr(self, name)[rows] for name in _OF_RELATIONS},
        )


# Images wait until they have this many rows, which spreads the cost of each NumPy call.
BATCH_ROWS = 50_000

NOTHING = SceneGraph.empty("")  # stands for a prediction that is missing


def rows_of(graph: SceneGraph) -> int:
    """What a graph adds to a batch. An empty one still takes some room."""
    return 10 + len(graph.boxes) + len(graph.pairs)


class Numbering(dict[str, int]):
    """Names to numbers from 0. A name outside the known ones gets the next free number."""

    def __init__(self, known: Iterable[str]) -> None:
        super().__init__((name, number) for number, name in enumerate(known))

    def __missing__(self, name: str) -> int:
        self[name] = len(self)
        return self[name]

    def numbers(self, spelled: Iterable[str]) -> Indices:
        return np.fromiter(map(self.__getitem__, spelled), np.int64)


class NameIndex:
    """The numbers that a truth and its predictions share. The vocabulary's names come first."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.labels = Numbering(vocabulary.objects)
        self.predicates = Numbering(vocabulary.predicates)


class Header(NamedTuple):
    """What is known of an image besides its graph."""

    id: str
    width: int | None
    height: int | None
    photo: Path | None
    line: int | None = None


@dataclass(frozen=True, eq=False)
class Chunk:
    """Some images of one source."""

    source: str
    headers: Sequence[Header]
    graphs: PackedGraphs
    codebook: NameIndex

    @classmethod
    def of(cls, graphs: Sequence[SceneGraph], source: str, codebook: NameIndex) -> Self:
        """Pack one graph or more."""
        headers = [Header(graph.id, graph.width, graph.height, graph.image) for graph in graphs]
        return cls(source, headers, _packed(graphs, codebook), codebook)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Join one chunk or more of the same source."""
        headers = [header for part in parts for header in part.headers]
        graphs = PackedGraphs.joined([part.graphs for part in parts])
        return replace(parts[0], headers=headers, graphs=graphs)

    def where(self, image: int) -> str:
        """Return the start of a message about this image."""
        header = self.headers[image]
        line = "" if header.line is None else f"line {header.line}, "
        return f"{self.source}: {line}image {header.id}"

    def take(self, images: Sequence[int]) -> Self:
        headers = [self.headers[image] for image in images]
        return replace(self, headers=headers, graphs=self.graphs.take(np.asarray(images)))

    def graph(self, image: int) -> SceneGraph:
        header, one = self.headers[image], self.graphs.take(np.array([image]))
        return SceneGraph(
            id=header.id,
            image=header.photo,
            width=header.width,
            height=header.height,
            boxes=one.boxes,
            labels=names(self.codebook.labels)[one.labels],
            object_scores=one.object_scores,
            pairs=one.pairs,
            predicates=names(self.codebook.predicates)[one.predicates],
            relation_scores=one.relation_scores,
            ranks=one.ranks,
        )


def _packed(graphs: Sequence[SceneGraph], codebook: NameIndex) -> PackedGraphs:
    objects = [len(graph.boxes) for graph in graphs]
    relations = [len(graph.pairs) for graph in graphs]
    object_starts = starts_of(objects)
    pairs = np.concatenate([graph.pairs for graph in graphs], dtype=np.int64)
    return PackedGraphs(
        object_starts=object_starts,
        relation_starts=starts_of(relations),
        boxes=np.concatenate([graph.boxes for graph in graphs], dtype=np.float32),
        labels=codebook.labels.numbers(np.concatenate([g.labels for g in graphs]).tolist()),
        object_scores=_joined([g.object_scores for g in graphs], objects, np.float32(1)),
        pairs=pairs + np.repeat(object_starts[:-1], relations)[:, None],
        predicates=codebook.predicates.numbers(
            np.concatenate([g.predicates for g in graphs]).tolist()
        ),
        relation_scores=_joined([g.relation_scores for g in graphs], relations, np.float32(1)),
        ranks=_joined([graph.ranks for graph in graphs], relations, np.int64(-1)),
    )


def _joined(
    columns: Sequence[NDArray[Any] | None], counts: Sequence[int], default: np.generic
) -> NDArray[Any]:
    if all(column is None for column in columns):
        return np.full(sum(counts), default)
    filled = [np.full(n, default) if c is None else c for c, n in zip(columns, counts, strict=True)]
    return np.concatenate(filled, dtype=default.dtype)
