"""External objects: checking them, mapping their labels, and making `Objects`."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from sgg.formats.records import clean_name
from sgg.models.detectors.faster_rcnn.targets import Matcher
from sgg.models.outputs import Objects
from sgg.structures.batch import Annotation, Batch
from sgg.structures.boxes import clip, is_empty
from sgg.structures.errors import DataError, list_some, suggest
from sgg.structures.graph import SceneGraph, names
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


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


UNLABELLED = "__unlabelled__"  # stands for a label that the model is to predict


def read_detections(found: Any, blank: SceneGraph, detector: str) -> SceneGraph:
    """Return `blank` with what a user's detector gave for it."""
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
    """Refuse boxes that are plainly written in another way."""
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
        # `tolist` also serves tensors on a GPU, or with a gradient.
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


_MAX_CONFIDENCE = 0.99  # so that every class keeps a finite logit


class _Found(NamedTuple):
    boxes: Tensor
    labels: Tensor  # 0 for a name that the vocabulary lacks
    scores: Tensor


@dataclass(frozen=True)
class ExternalDetections:
    """The rules that turn an external detector's output into `Objects`.

    Classes are matched by name, and a detection of another class is left out. With `relabel` the
    head classifies every detection instead, and the detector's label is only a hint.
    """

    vocabulary: Vocabulary
    label_map: LabelMap
    relabel: bool
    min_score: float
    max_count: int  # detections in an image; 0 or less is no limit
    match_threshold: float  # the IoU from which a detection stands for a ground-truth box
    add_true_boxes: bool  # in training

    def check_labels(self, labels: Collection[str], source: str) -> None:
        """Refuse a detector all of whose classes would be left out, and warn if some are."""
        if labels and not self.relabel and not any(self.label_map.ids(labels, self.vocabulary)):
            raise DataError(
                f"{source}: none of its classes ({list_some([*labels])}) is among the model's "
                f"({list_some(self.vocabulary.objects)}). {self.label_map.hint}"
            )
        self.report_unknown(labels, source)

    def report_unknown(self, labels: Iterable[str], source: str) -> None:
        if not self.relabel:
            self.label_map.report_unknown(labels, self.vocabulary, source)

    def objects(self, graphs: Sequence[SceneGraph], batch: Batch, *, training: bool) -> Objects:
        """Return the objects, given each image's detections in pixels of the resized image."""
        images = zip(self._kept(graphs, batch), batch.annotations, strict=True)
        return Objects.concatenate([self._image(*each, training) for each in images], batch.sizes)

    def hints(self, graphs: Sequence[SceneGraph], batch: Batch) -> Tensor:
        """Return (N, C) logits for the annotated boxes, from the detections that lie on them."""
        images = zip(self._kept(graphs, batch), batch.annotations, strict=True)
        return torch.cat([self._hints_at(truth.boxes, found) for found, truth in images])

    def match(self, boxes: Tensor, truth: Annotation) -> tuple[Tensor, Tensor]:
        """Return the label of the ground-truth box that each matches, or 0, and that box's row."""
        return Matcher(self.match_threshold, self.match_threshold)(boxes, truth)

    def _image(self, found: _Found, truth: Annotation, training: bool) -> dict[str, Tensor]:
        (boxes, labels, scores), hints = found, self._logits(found.labels, found.scores)
        if training and self.add_true_boxes:
            boxes, labels = torch.cat([boxes, truth.boxes]), torch.cat([labels, truth.labels])
            scores = F.pad(scores, (0, len(truth.boxes)), value=1)
            hints = torch.cat([hints, self._hints_at(truth.boxes, found)])
        columns = {"logits": hints} if self.relabel else {"labels": labels}
        if training:
            targets = self.match(boxes, truth)[0]
            columns["targets"] = targets if self.relabel else labels * (targets == labels)
        return columns | {"boxes": boxes, "scores": scores}

    def _kept(self, graphs: Sequence[SceneGraph], batch: Batch) -> Iterator[_Found]:
        """Yield each image's usable detections, best first."""
        for graph, size, truth in zip(graphs, batch.sizes, batch.annotations, strict=True):
            boxes, given = clip(graph.boxes, *size), graph.object_scores
            labels = np.array(self.label_map.ids(graph.labels, self.vocabulary), np.int64)
            scores = np.ones(len(boxes), np.float32) if given is None else given
            usable = (scores >= self.min_score) & ~is_empty(boxes) & ((labels > 0) | self.relabel)
            order = np.argsort(-scores, kind="stable")
            rows = order[usable[order]][: self.max_count if self.max_count > 0 else None]
            columns = (torch.from_numpy(column[rows]) for column in (boxes, labels, scores))
            yield _Found(*(column.to(truth.boxes.device) for column in columns))

    def _hints_at(self, boxes: Tensor, found: _Found) -> Tensor:
        labels, rows = self.match(boxes, Annotation(found.boxes, found.labels, found.labels[:0]))
        return self._logits(labels, F.pad(found.scores, (0, 1))[rows])

    def _logits(self, labels: Tensor, scores: Tensor) -> Tensor:
        """Return logits that give a detection's score to its class, and the rest to all alike."""
        classes = self.vocabulary.num_classes
        sure = (scores.clamp(max=_MAX_CONFIDENCE) * (labels > 0))[:, None]
        named = labels[:, None] == torch.arange(classes, device=labels.device)
        return (sure * named + (1 - sure) / classes).log()
