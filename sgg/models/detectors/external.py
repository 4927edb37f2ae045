"""Turning an external detector's output into `Objects`."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sgg.formats.given_objects import LabelMap
from sgg.models.detectors.faster_rcnn.targets import Matcher
from sgg.models.outputs import Objects
from sgg.ops.boxes import clip, iou_matrix
from sgg.structures.batch import Annotation, Batch, Size
from sgg.structures.errors import DataError, list_some
from sgg.structures.graph import SceneGraph
from sgg.structures.vocabulary import Vocabulary

_MAX_CONFIDENCE = 0.99  # so that every class keeps a finite logit


class Found(NamedTuple):
    """An external detector's output for one image."""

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
        columns = [self.columns(found, truth if training else None) for found, truth in images]
        return Objects.concatenate(columns, batch.sizes)

    def hints(self, graphs: Sequence[SceneGraph], batch: Batch) -> Tensor:
        """Return (N, C) logits for the annotated boxes, from the detections that lie on them."""
        images = zip(self._kept(graphs, batch), batch.annotations, strict=True)
        return torch.cat([self.hints_at(truth.boxes, found) for found, truth in images])

    def match(self, boxes: Tensor, truth: Annotation) -> tuple[Tensor, Tensor]:
        """Return the label of the ground-truth box that each matches, or 0, and that box's row."""
        return Matcher(self.match_threshold, self.match_threshold)(boxes, truth)

    def usable(self, found: Found, size: Size) -> Found:
        """Return the detections that the rules keep, best first and clipped to the image."""
        boxes = clip(found.boxes, torch.tensor(size, dtype=torch.float32, device="cpu"))
        is_usable = (found.scores >= self.min_score) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        if not self.relabel:
            is_usable &= found.labels > 0
        order = found.scores.argsort(descending=True, stable=True)
        is_usable = is_usable[order]
        if self.max_count > 0:
            is_usable &= is_usable.cumsum(0) <= self.max_count
        rows = order[is_usable.nonzero()[:, 0]]
        return Found(boxes[rows], found.labels[rows], found.scores[rows])

    def hints_at(self, boxes: Tensor, found: Found) -> Tensor:
        """Return (n, C) logits for the boxes, each from the detection that matches it, if any."""
        # The last column stands for no detection.
        best, rows = F.pad(iou_matrix(boxes, found.boxes), (0, 1)).max(1)
        labels, scores = (F.pad(column, (0, 1))[rows] for column in found[1:])
        return self._logits(labels * (best >= self.match_threshold), scores)

    def columns(self, found: Found, truth: Annotation | None = None) -> dict[str, Tensor]:
        """Return the fields of one image's `Objects`. The ground truth is for training."""
        (boxes, labels, scores), hints = found, self._logits(found.labels, found.scores)
        if truth is not None and self.add_true_boxes:
            boxes, labels = torch.cat([boxes, truth.boxes]), torch.cat([labels, truth.labels])
            scores = F.pad(scores, (0, len(truth.boxes)), value=1)
            hints = torch.cat([hints, self.hints_at(truth.boxes, found)])
        columns = {"logits": hints} if self.relabel else {"labels": labels}
        if truth is not None:
            targets = self.match(boxes, truth)[0]
            columns["targets"] = targets if self.relabel else labels * (targets == labels)
        return columns | {"boxes": boxes, "scores": scores}

    def _kept(self, graphs: Sequence[SceneGraph], batch: Batch) -> Iterator[Found]:
        """Yield each image's usable detections, best first."""
        for graph, size, truth in zip(graphs, batch.sizes, batch.annotations, strict=True):
            labels = self.label_map.ids(graph.labels, self.vocabulary)
            scores = np.ones(len(labels)) if graph.object_scores is None else graph.object_scores
            found = Found(
                torch.tensor(graph.boxes, device="cpu"),
                torch.tensor(labels, dtype=torch.int64, device="cpu"),
                torch.tensor(scores, dtype=torch.float32, device="cpu"),
            )
            yield Found(*(column.to(truth.boxes.device) for column in self.usable(found, size)))

    def _logits(self, labels: Tensor, scores: Tensor) -> Tensor:
        """Return logits that give a detection's score to its class, and the rest to all alike."""
        classes = self.vocabulary.num_classes
        sure = (scores.clamp(max=_MAX_CONFIDENCE) * (labels > 0))[:, None]
        named = labels[:, None] == torch.arange(classes, device=labels.device)
        return (sure * named + (1 - sure) / classes).log()
