"""Which of a model's objects and triplets are worth showing."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sgg.structures.attributes import MIN_ATTRIBUTE_SCORE
from sgg.structures.boxes import iou, is_empty
from sgg.structures.errors import ConfigError, suggest
from sgg.structures.graph import SceneGraph

_COUNTS = ("top", "max_objects", "max_repeats", "max_attributes")
_SWITCHES = ("keep_mirrored", "attributes")


@dataclass(frozen=True, kw_only=True)
class Selection:
    """On given boxes act only `top`, `min_score` and what concerns attributes."""

    top: int | None = 100  # triplets; None is all
    min_score: float = 0.0  # of a triplet
    max_repeats: int | None = 3  # triplets with the same three names
    keep_mirrored: bool = False  # "horse under man" after "man riding horse"
    min_object_score: float | None = None  # None leaves it to the kind of detector
    max_objects: int | None = 50
    same_label_iou: float = 0.6  # boxes that overlap by more are one object
    any_label_iou: float = 0.85  # likewise, whatever their labels
    attributes: bool | None = None  # True refuses a model that has none; False leaves them out
    min_attribute_score: float = MIN_ATTRIBUTE_SCORE
    max_attributes: int | None = 3  # of one object

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        for name in sorted(options.keys() - set(known)):
            raise ConfigError(
                f"There is no option {name!r}.{suggest(name, known)} There are {', '.join(known)}."
            )
        return cls(**options)

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.name not in _SWITCHES):
            value = getattr(self, name)
            if name in _COUNTS:
                if value is not None and not (isinstance(value, Integral) and int(value) >= 0):
                    raise ConfigError(f"{name} is {value!r}. Give a whole number of 0 or more.")
            elif (value, name) != (None, "min_object_score") and not _is_share(value):
                raise ConfigError(f"{name} is {value!r}. Give a number from 0 to 1.")

    def objects(self, found: SceneGraph, usual_min_score: float) -> NDArray[np.int64]:
        """Return the rows of the detections to keep, best first."""
        least = usual_min_score if self.min_object_score is None else self.min_object_score
        boxes, labels = found.boxes, found.labels
        scores = np.ones(len(boxes)) if found.object_scores is None else found.object_scores
        order = np.argsort(-scores, kind="stable")
        kept: list[int] = []
        for row in order[((scores >= least) & ~is_empty(boxes))[order]]:
            if len(kept) == self.max_objects:
                break
            limits = np.where(labels[kept] == labels[row], self.same_label_iou, self.any_label_iou)
            if (iou(boxes[kept], boxes[row]) <= limits).all():
                kept.append(row)
        return np.array(kept, np.int64)

    def leaves_no_pair(self, found: SceneGraph, kept: NDArray[np.int64]) -> bool:
        """Whether the objects' threshold is why `objects` kept fewer than two."""
        if len(kept) >= 2 or self.max_objects in (0, 1):
            return False
        return len(replace(self, min_object_score=0, max_objects=2).objects(found, 0)) == 2

    def relations(self, graph: SceneGraph, *, detected: bool) -> NDArray[np.int64]:
        """Return the rows of the triplets to keep, best first."""
        order = graph.best_first()
        kept: list[int] = []
        shown: set[tuple[int, int]] = set()
        repeats: Counter[tuple[str, str, str]] = Counter()
        for row in order[graph.triplet_scores()[order] >= self.min_score]:
            if len(kept) == self.top:
                break
            (subject, target), predicate = graph.pairs[row].tolist(), graph.predicates[row]
            spelled = (graph.labels[subject], predicate, graph.labels[target])
            mirrored = not self.keep_mirrored and (target, subject) in shown
            if not detected or not (mirrored or repeats[spelled] == self.max_repeats):
                kept.append(row)
                shown.add((subject, target))
                repeats[spelled] += 1
        return np.array(kept, np.int64)


@dataclass(frozen=True)
class Thresholds:
    """A model's default thresholds for detections, from the PREDICT section of its config."""

    min_score: float = 0.0
    min_object_score: float | None = None
    show_from: float = 0.0

    def selection(self, options: Mapping[str, Any], *, detected: bool) -> Selection:
        """Return the user's `options`, laid over these defaults unless the boxes are given."""
        chosen = dict(options)
        if detected:
            chosen.setdefault("min_score", self.min_score)
            if chosen.get("min_object_score") is None:
                chosen["min_object_score"] = self.min_object_score
        return Selection.of(chosen)


def _is_share(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) <= 1
