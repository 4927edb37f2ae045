"""The class names that a model or data set knows, and naming attributes from probabilities."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sgg.structures.errors import DataError, list_some
from sgg.structures.graph import SceneGraph

BACKGROUND = "__background__"
NAME_COLUMNS = ("labels", "predicates")  # the columns of a graph that hold a vocabulary's names


@dataclass(frozen=True)
class Vocabulary:
    """The class names of a model or a data set.

    The lists have no background entry. A name's id is its index plus 1, and 0 is the background.

    Args:
        objects: the object labels.
        predicates: the predicates.
        attributes: the attributes, if there are any.

    Raises:
        DataError: a list has a name twice.
    """

    objects: tuple[str, ...]
    predicates: tuple[str, ...]
    attributes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for kind in ("objects", "predicates", "attributes"):
            object.__setattr__(self, kind, tuple(getattr(self, kind)))  # a caller may give a list
            repeated = [repr(name) for name, n in Counter(getattr(self, kind)).items() if n > 1]
            if repeated:
                raise DataError(
                    f"The vocabulary lists these {kind} more than once: {list_some(repeated)}. "
                    "Keep one of each."
                )

    @classmethod
    def of_graphs(cls, graphs: Iterable[SceneGraph]) -> Self:
        """Return the names that occur in `graphs`, sorted."""
        objects: set[str] = set()
        predicates: set[str] = set()
        attributes: set[str] = set()
        for graph in graphs:
            objects.update(graph.labels)
            predicates.update(graph.predicates)
            attributes.update(*graph.attributes or ())
        return cls(tuple(sorted(objects)), tuple(sorted(predicates)), tuple(sorted(attributes)))

    def union(self, other: "Vocabulary") -> Self:
        """Return these names, with their ids unchanged, followed by the new ones of `other`."""
        return type(self)(
            tuple(dict.fromkeys(self.objects + other.objects)),
            tuple(dict.fromkeys(self.predicates + other.predicates)),
            tuple(dict.fromkeys(self.attributes + other.attributes)),
        )

    def names_of(self, column: str) -> tuple[str, ...]:
        """Return the names that a graph's "labels" or "predicates" may hold."""
        return self.objects if column == "labels" else self.predicates

    def unknown_labels(self, labels: Iterable[str]) -> list[str]:
        """Return those of `labels` that are not among the objects, once each and in order."""
        return [label for label in dict.fromkeys(labels) if label not in self.object_ids]

    def multi_hot_attributes(self, graph: SceneGraph) -> NDArray[np.float32]:
        """Return the (N, A) attributes of a graph's objects. Unknown names are left out."""
        ids = self.attribute_ids
        marks = np.zeros((len(graph.boxes), self.num_attributes), np.float32)
        for row, listed in enumerate(graph.attributes or ()):
            marks[row, [ids[name] for name in listed if name in ids]] = 1
        return marks

    @cached_property
    def object_ids(self) -> Mapping[str, int]:
        """Each object label's id, from 1."""
        return {name: position for position, name in enumerate(self.objects, start=1)}

    @cached_property
    def predicate_ids(self) -> Mapping[str, int]:
        """Each predicate's id, from 1."""
        return {name: position for position, name in enumerate(self.predicates, start=1)}

    @cached_property
    def attribute_ids(self) -> Mapping[str, int]:
        """Each attribute's id, from 1."""
        return {name: position for position, name in enumerate(self.attributes, start=1)}

    @property
    def num_classes(self) -> int:
        """The number of object classes, background included."""
        return len(self.objects) + 1

    @property
    def num_predicates(self) -> int:
        """The number of predicate classes, "no relation" included."""
        return len(self.predicates) + 1

    @property
    def num_attributes(self) -> int:
        """The number of attribute classes, "no attribute" included."""
        return len(self.attributes) + 1


MIN_ATTRIBUTE_SCORE = 0.5
MAX_ATTRIBUTES = 10  # of one object, as in Visual Genome's files


class AttributeColumns(TypedDict, total=False):
    """The attribute fields of a `SceneGraph`."""

    attributes: tuple[tuple[str, ...], ...]
    attribute_scores: tuple[tuple[float, ...], ...]


def named_attributes(
    probabilities: ArrayLike | None,
    vocabulary: Vocabulary,
    min_score: float = MIN_ATTRIBUTE_SCORE,
    max_count: int | None = MAX_ATTRIBUTES,
) -> AttributeColumns:
    """Return each object's best attributes above `min_score`, from (n, A) probabilities."""
    if probabilities is None:
        return {}
    scores = np.asarray(probabilities)[:, 1:]
    best = np.argsort(-scores, axis=1, kind="stable")[:, :max_count].tolist()
    rows = [
        {vocabulary.attributes[i]: round(row[i], 4) for i in columns if row[i] > min_score}
        for row, columns in zip(scores.tolist(), best, strict=True)
    ]
    return {
        "attributes": tuple(tuple(row) for row in rows),
        "attribute_scores": tuple(tuple(row.values()) for row in rows),
    }
