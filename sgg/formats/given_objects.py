"""Objects that a user or an external detector gives: checking them, and renaming their labels."""

import logging
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sgg.formats.records import clean_name
from sgg.structures.errors import DataError, list_some, suggest
from sgg.structures.graph import SceneGraph, names
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

UNLABELLED = "__unlabelled__"  # stands for a label that the model is to predict


@dataclass(frozen=True)
class LabelMap:
    """A renaming of labels, which also reports those that a model lacks."""

    renames: Mapping[str, str]
    hint: str  # how the user renames one
    _reported: set[str] = field(default_factory=set, init=False)

    def __call__(self, labels: Iterable[str]) -> list[str]:
        return [self.renames.get(label, label) for label in labels]

    def ids(self, labels: Iterable[str], vocabulary: Vocabulary) -> list[int]:
        """Return each label's class id, or 0 for one that the vocabulary lacks."""
        return [vocabulary.object_ids.get(label, 0) for label in self(labels)]

    def report_unknown(self, labels: Iterable[str], vocabulary: Vocabulary, source: str) -> None:
        """Warn, once for each, of the classes whose detections are left out."""
        unknown = {*self(labels)} - vocabulary.object_ids.keys()
        if new := sorted(unknown - self._reported):
            self._reported.update(new)
            logger.warning(
                "%s: the model lacks %d of its classes, whose detections are left out: %s.%s %s",
                *(source, len(new), list_some(new, 10), suggest(new[0], vocabulary.objects)),
                self.hint,
            )


def read_detections(found: Any, blank: SceneGraph, detector: str) -> SceneGraph:
    """Return the empty graph `blank` with the objects that a user's detector returned."""
    if isinstance(found, Mapping):
        found = [found.get(key) for key in ("boxes", "labels", "scores")]
    if (
        not isinstance(found, Sequence)
        or len(found) not in (2, 3)
        or any(column is None for column in found[:2])
    ):
        raise DataError(
            f"image {blank.id}: the detector {detector} gave no boxes with labels. Return "
            "(boxes, labels), (boxes, labels, scores), or a dict with those keys."
        )
    graph = with_objects(blank, *found)
    check_corners(graph)
    return graph


def with_objects(
    graph: SceneGraph,
    boxes: ArrayLike,
    labels: Sequence[str | None] | None = None,
    scores: ArrayLike | None = None,
    object_ids: Sequence[object] | None = None,
) -> SceneGraph:
    """Return `graph` with these objects, having checked each column."""
    corners = _numbers(graph, "boxes", boxes)
    if corners.size and (corners.ndim != 2 or corners.shape[1] != 4):
        raise DataError(
            f"image {graph.id}: boxes has shape {corners.shape}. Give [x1, y1, x2, y2] for each."
        )
    corners = corners.reshape(-1, 4)
    confidence = None if scores is None else _numbers(graph, "scores", scores).reshape(-1)
    if confidence is not None and ((confidence < 0) | (confidence > 1)).any():
        raise DataError(f"image {graph.id}: a score is outside 0 to 1. Scale the scores.")
    for name, column in (("labels", labels), ("scores", confidence), ("object_ids", object_ids)):
        is_list = isinstance(column, Sized) and not isinstance(column, str)
        if column is not None and not (is_list and len(column) == len(corners)):
            raise DataError(
                f"image {graph.id}: there are {len(corners)} boxes, and {name} is not a list of "
                "that length. Give one for each box."
            )
    ids = None if object_ids is None else tuple(i if i is None else str(i) for i in object_ids)
    given = [None] * len(corners) if labels is None else labels
    return replace(
        graph,
        boxes=corners,
        labels=names(_label(graph, label) for label in given),
        object_scores=confidence,
        object_ids=ids,
    )


def check_corners(graph: SceneGraph) -> None:
    """Refuse boxes that are clearly not x1, y1, x2, y2 in pixels."""
    boxes = graph.boxes
    if (abs(boxes) <= 1).all() and (boxes % 1).any():
        raise DataError(f"image {graph.id}: the boxes look like fractions. Give them in pixels.")
    for row in np.flatnonzero((boxes[:, 2:] < boxes[:, :2]).any(1)):
        raise DataError(
            f"image {graph.id}, object {row}: the box {boxes[row].tolist()} is inverted. "
            "Give x1, y1, x2, y2 with the top left first, not a width and height."
        )


def _numbers(graph: SceneGraph, name: str, values: Any) -> NDArray[np.float32]:
    try:
        # `tolist` also takes tensors on a GPU, or with a gradient.
        array = np.array(values.tolist() if hasattr(values, "tolist") else values, np.float32)
    except (TypeError, ValueError) as error:
        raise DataError(f"image {graph.id}: {name} is not an array of numbers.") from error
    if not np.isfinite(array).all():
        raise DataError(f"image {graph.id}: {name} holds a value that is not finite. Remove it.")
    return array


def _label(graph: SceneGraph, label: object) -> str:
    if label is None:
        return UNLABELLED
    if not isinstance(label, str) or not label.strip():
        raise DataError(f"image {graph.id}: the label {label!r} is not a name. Give class names.")
    return clean_name(label)
