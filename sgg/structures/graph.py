"""`SceneGraph`, which holds both ground truth and predictions, and its form as a plain record."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sgg.structures.errors import DataError

if TYPE_CHECKING:
    import networkx

Names = NDArray[np.object_]
Triplet = tuple[str, str, str]  # subject label, predicate, object label

OBJECT_COLUMNS = (
    "boxes",
    "labels",
    "object_scores",
    "attributes",
    "attribute_scores",
    "object_ids",
)
RELATION_COLUMNS = ("pairs", "predicates", "relation_scores", "ranks")


def names(items: Iterable[str]) -> Names:
    """Return an array of Python strings."""
    return np.fromiter(items, dtype=object)


@dataclass(frozen=True)
class Extras:
    """A file's keys that `sgg` does not know, by the row that they belong to. Read-only."""

    graph: Mapping[str, Any] = field(default_factory=dict)
    objects: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    relations: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, kw_only=True)
class SceneGraph:
    """The N objects and E relations of one image. A score array that is None means all 1."""

    id: str
    boxes: NDArray[np.float32]  # (N, 4) x1 y1 x2 y2 in pixels of the upright photo at full size
    labels: Names  # (N,)
    pairs: NDArray[np.int64]  # (E, 2) subject then object, rows of `boxes`
    predicates: Names  # (E,)
    image: Path | None = None  # absolute
    width: int | None = None
    height: int | None = None
    object_scores: NDArray[np.float32] | None = None  # (N,)
    relation_scores: NDArray[np.float32] | None = None  # (E,)
    ranks: NDArray[np.int64] | None = None  # (E,) a model's own order from 0; -1 for no rank
    attributes: tuple[tuple[str, ...], ...] | None = None  # (N,)
    attribute_scores: tuple[tuple[float, ...], ...] | None = None  # one for each of `attributes`
    object_ids: tuple[str | None, ...] | None = None  # (N,) the user's own
    extras: Extras | None = None

    def __post_init__(self) -> None:
        for name, columns in (("boxes", 4), ("pairs", 2)):
            shape = getattr(self, name).shape
            if shape[1:] != (columns,):
                raise ValueError(f"image {self.id}: {name} has shape {shape}, not (n, {columns})")
        self._check_rows(*OBJECT_COLUMNS)
        self._check_rows(*RELATION_COLUMNS)
        scores = self.attribute_scores
        if scores is not None and [*map(len, scores)] != [*map(len, self.attributes or ())]:
            raise ValueError(f"image {self.id}: attribute_scores has not one for each attribute")
        if len(self.pairs) and not 0 <= self.pairs.min() <= self.pairs.max() < len(self.boxes):
            raise ValueError(f"image {self.id}: pairs point outside its {len(self.boxes)} objects")

    @classmethod
    def empty(cls, image_id: str, image: Path | None = None) -> "SceneGraph":
        """Return the graph of a photo of which nothing is known."""
        boxes, pairs = np.empty((0, 4), np.float32), np.empty((0, 2), np.int64)
        nothing = names([])
        return cls(
            id=image_id, image=image, boxes=boxes, labels=nothing, pairs=pairs, predicates=nothing
        )

    def _check_rows(self, leader: str, *followers: str) -> None:
        rows = len(getattr(self, leader))
        for name in followers:
            column = getattr(self, name)
            if column is not None and len(column) != rows:
                raise ValueError(f"image {self.id}: {rows} {leader} but {len(column)} {name}")

    def triplet_scores(self) -> NDArray[np.float32]:
        """Return (E,) relation score × subject score × object score, which ranks triplets."""
        scores = self.relation_scores
        if scores is None:
            scores = np.ones(len(self.pairs), np.float32)
        if self.object_scores is None:
            return scores
        return scores * self.object_scores[self.pairs[:, 0]] * self.object_scores[self.pairs[:, 1]]

    def best_first(self, top: int | None = None) -> NDArray[np.int64]:
        """Return the rows of the best relations: those with a rank by it, then others by score."""
        if top is not None and top < 0:
            raise ValueError(f"top is {top}, but must be 0 or more")
        order = np.argsort(-self.triplet_scores(), kind="stable")
        if self.ranks is not None:
            ranks = self.ranks[order]
            order = order[np.lexsort((ranks, ranks < 0))]
        return order[:top]

    def with_relations(self, rows: NDArray[np.int64]) -> "SceneGraph":
        """Return the graph with only these relations, in this order, less their unknown keys."""
        columns = {name: getattr(self, name) for name in RELATION_COLUMNS}
        chosen = {name: column[rows] for name, column in columns.items() if column is not None}
        return replace(self, extras=self.extras and replace(self.extras, relations={}), **chosen)

    def without_predicates(self, predicates: Collection[str]) -> "SceneGraph":
        return self.with_relations(np.flatnonzero([p not in predicates for p in self.predicates]))

    def object_names(self) -> list[str]:
        """Return "man#1", "horse#2", ...: each object's label and its position from 1."""
        return [f"{label}#{position}" for position, label in enumerate(self.labels, start=1)]

    def triplets(self, top: int | None = None) -> list[Triplet]:
        """Return (subject label, predicate, object label), best first."""
        return self._spelled(self.labels.tolist(), top)

    def to_text(self, top: int | None = None) -> str:
        """Return a line such as "man#1 riding horse#2" for each triplet, best first."""
        triplets = self._spelled(self.object_names(), top)
        return "\n".join(" ".join(" ".join(triplet).split()) for triplet in triplets)

    def to_dict(self) -> dict[str, Any]:
        """Return the graph file's record, in plain Python types."""
        return to_record(self, self.image.as_posix() if self.image else None)

    def to_networkx(self) -> "networkx.MultiDiGraph":
        """Return a node for each object and an edge for each relation, keyed by their rows.

        They hold the keys of `to_dict`, and each node also its `name`, such as "man#1".
        """
        import networkx

        record = self.to_dict()
        network = networkx.MultiDiGraph()
        objects = zip(self.object_names(), record.pop("objects"), strict=True)
        network.add_nodes_from(enumerate({"name": name, **keys} for name, keys in objects))
        for row, keys in enumerate(record.pop("relations")):
            network.add_edges_from([(keys.pop("subject"), keys.pop("object"), row, keys)])
        network.graph.update(record)
        return network

    def __repr__(self) -> str:
        best = "; ".join(self.to_text(3).splitlines()) + ("; ..." if len(self.pairs) > 3 else "")
        counts = f"objects={len(self.boxes)} relations={len(self.pairs)}"
        return f"<SceneGraph {self.id!r} {counts}{': ' if best else ''}{best}>"

    def _repr_svg_(self) -> str:
        """What a notebook shows."""
        from sgg.visualize.drawing import draw_svg

        return draw_svg(self)

    def _spelled(self, objects: list[str], top: int | None) -> list[Triplet]:
        return [
            (objects[self.pairs[row, 0]], self.predicates[row], objects[self.pairs[row, 1]])
            for row in self.best_first(top)
        ]


def to_record(graph: "SceneGraph", image: str | None) -> dict[str, Any]:
    """Return the record of `graph`, in which its photo is called `image`."""
    extras = graph.extras
    objects = {
        "id": graph.object_ids,
        "label": graph.labels.tolist(),
        "box": shortest_floats(graph.boxes, graph.id),
        "score": shortest_floats(graph.object_scores, graph.id),
        "attributes": None if graph.attributes is None else map(list, graph.attributes),
        "attribute_scores": graph.attribute_scores and map(list, graph.attribute_scores),
    }
    ranks = None if graph.ranks is None else [None if r < 0 else r for r in graph.ranks.tolist()]
    relations = {
        "subject": graph.pairs[:, 0].tolist(),
        "predicate": graph.predicates.tolist(),
        "object": graph.pairs[:, 1].tolist(),
        "score": shortest_floats(graph.relation_scores, graph.id),
        "rank": ranks,
    }
    record = {
        "id": graph.id,
        "image": image,
        "width": graph.width and int(graph.width),
        "height": graph.height and int(graph.height),
        "objects": _rows(objects, extras.objects if extras else {}),
        "relations": _rows(relations, extras.relations if extras else {}),
    }
    present = {key: value for key, value in record.items() if value is not None}
    return {**present, **extras.graph} if extras else present


def shortest_floats(values: NDArray[np.float32] | None, image_id: str) -> Any:
    """Return nested lists of the floats with the fewest digits that read back as `values`."""
    if values is None:
        return None
    values = values.astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        raise DataError(f"image {image_id}: a box or score is not finite, so it is not written.")
    short = values.astype(str).astype(np.float64)
    # Read by way of float64, a very few short forms round to the neighbouring float32.
    return np.where(short.astype(np.float32) == values, short, values).tolist()


def _rows(
    columns: Mapping[str, Iterable[Any] | None], extras: Mapping[int, Mapping[str, Any]]
) -> list[dict[str, Any]]:
    given = {key: column for key, column in columns.items() if column is not None}
    rows = [
        {key: value for key, value in zip(given, row, strict=True) if value is not None}
        for row in zip(*given.values(), strict=True)
    ]
    for position, unknown in extras.items():
        rows[position].update(unknown)
    return rows
