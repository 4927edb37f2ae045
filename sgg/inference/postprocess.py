"""Which of a model's objects and triplets are worth showing."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sgg.query.predicates import is_verb, stems
from sgg.structures.boxes import iou, is_empty
from sgg.structures.errors import ConfigError, suggest
from sgg.structures.graph import SceneGraph, Triplet
from sgg.structures.vocabulary import MIN_ATTRIBUTE_SCORE

VERIFY_BUDGET = 6  # the pairs of an image that `--verify` looks at, by default

_COUNTS = ("top", "max_objects", "max_repeats", "max_parts", "max_attributes")
_NOT_NUMBERS = ("keep_mirrored", "attributes", "one_subject")


@dataclass(frozen=True, kw_only=True)
class PostprocessOptions:
    """Which objects, triplets and attributes to keep.

    With given boxes, only `top`, `min_score` and the attribute options apply.
    """

    top: int | None = 100  # triplets; None is all
    min_score: float = 0.0  # of a triplet
    max_repeats: int | None = 3  # triplets with the same three names
    max_parts: int | None = None  # triplets that only name a part, as "leg of elephant" does
    one_subject: tuple[str, ...] = ()  # verbs that only an object's best subject does to it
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
        """Return the options, or raise a `ConfigError` for an unknown name or a bad value."""
        known = [field.name for field in fields(cls)]
        for name in sorted(options.keys() - set(known)):
            raise ConfigError(
                f"There is no option {name!r}.{suggest(name, known)} There are {', '.join(known)}."
            )
        return cls(**options)

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.name not in _NOT_NUMBERS):
            value = getattr(self, name)
            if name in _COUNTS:
                if value is not None and not (isinstance(value, Integral) and int(value) >= 0):
                    raise ConfigError(f"{name} is {value!r}. Give a whole number of 0 or more.")
            elif (value, name) != (None, "min_object_score") and not _is_share(value):
                raise ConfigError(f"{name} is {value!r}. Give a number from 0 to 1.")

    def objects(self, found: SceneGraph, default_min_score: float) -> NDArray[np.int64]:
        """Return the rows of the detections to keep, best first."""
        min_score = default_min_score if self.min_object_score is None else self.min_object_score
        boxes, labels = found.boxes, found.labels
        scores = np.ones(len(boxes)) if found.object_scores is None else found.object_scores
        order = np.argsort(-scores, kind="stable")
        kept: list[int] = []
        for row in order[((scores >= min_score) & ~is_empty(boxes))[order]]:
            if len(kept) == self.max_objects:
                break
            limits = np.where(labels[kept] == labels[row], self.same_label_iou, self.any_label_iou)
            if (iou(boxes[kept], boxes[row]) <= limits).all():
                kept.append(row)
        return np.array(kept, np.int64)

    def leaves_no_pair(self, found: SceneGraph, kept: NDArray[np.int64]) -> bool:
        """Return whether the objects' threshold is why `objects` kept fewer than two."""
        if len(kept) >= 2 or self.max_objects in (0, 1):
            return False
        return len(replace(self, min_object_score=0, max_objects=2).objects(found, 0)) == 2

    def relations(
        self, graph: SceneGraph, *, detected: bool, parts: Collection[str] = ()
    ) -> NDArray[np.int64]:
        """Return the rows of the triplets to keep, best first. `parts` is as in `names_a_part`."""
        order = graph.best_first()
        kept: list[int] = []
        shown: set[tuple[int, int]] = set()
        repeats: Counter[tuple[str, str, str]] = Counter()
        parts_shown = 0
        exclusive, taken = {*map(stems, self.one_subject)}, set[int]()
        for row in order[graph.triplet_scores()[order] >= self.min_score]:
            if len(kept) == self.top:
                break
            (subject, target), predicate = graph.pairs[row].tolist(), graph.predicates[row]
            spelled = (graph.labels[subject], predicate, graph.labels[target])
            mirrored = not self.keep_mirrored and (target, subject) in shown
            is_part = self.max_parts is not None and names_a_part(spelled, parts)
            is_spare = repeats[spelled] == self.max_repeats or (
                is_part and parts_shown == self.max_parts
            )
            takes = bool(exclusive) and stems(predicate) in exclusive
            if not detected or not (mirrored or is_spare or (takes and target in taken)):
                taken |= {target} if takes else set()
                parts_shown += is_part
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
    min_attribute_score: float = MIN_ATTRIBUTE_SCORE
    top: int = 100
    max_parts: int | None = None
    parts: tuple[str, ...] = ()
    one_subject: tuple[str, ...] = ()

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> Self:
        return cls(**{field.name: section[field.name.upper()] for field in fields(cls)})

    def selection(self, options: Mapping[str, Any], *, detected: bool) -> PostprocessOptions:
        """Return the user's `options`, laid over these defaults unless the boxes are given."""
        chosen = {"min_attribute_score": self.min_attribute_score, **options}
        if detected:
            # The limits for reading give way to a user who chooses by score, or wants everything.
            if "min_score" not in options:
                chosen = {"min_score": self.min_score, "top": self.top} | chosen
            if options.get("min_score") != 0:
                chosen = {"max_parts": self.max_parts, "one_subject": self.one_subject} | chosen
            elif self.min_score:
                chosen = {"max_repeats": None, "max_objects": None} | chosen
            if chosen.get("min_object_score") is None:
                chosen["min_object_score"] = self.min_object_score
        return PostprocessOptions.of(chosen)


def names_a_part(triplet: Triplet, parts: Collection[str]) -> bool:
    """Return whether a triplet says no more than that one thing is a part of another.

    It does if its predicate is among `parts`, or if a label is and the predicate is no verb.
    """
    subject, predicate, target = (word.casefold().replace("_", " ") for word in triplet)
    labels = (subject, target, subject.removesuffix("s"), target.removesuffix("s"))
    return predicate in parts or (
        any(label in parts for label in labels) and not is_verb(predicate)
    )


def _is_share(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) <= 1
