"""From an outside detector's boxes, class names and scores to the objects that heads take."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sgg.models.detectors.faster_rcnn.matcher import Matcher
from sgg.models.detectors.labels import LabelMap
from sgg.models.objects import Objects
from sgg.structures.batch import Annotation, Batch, Size
from sgg.structures.boxes import clip, is_empty
from sgg.structures.errors import DataError, list_some
from sgg.structures.graph import SceneGraph
from sgg.structures.vocabulary import Vocabulary

_MOST_CERTAIN = 0.99  # so that every class keeps a finite logit


@dataclass(frozen=True, eq=False)
class _Found:
    boxes: Tensor
    labels: Tensor  # 0 for a name that the vocabulary lacks
    scores: Tensor


@dataclass(frozen=True)
class ExternalDetections:
    """Classes are matched by name. A detection of another class is left out, unless `relabel`.

    With `relabel` the head names every detection, and the detector's name is only a hint.
    """

    vocabulary: Vocabulary
    label_map: LabelMap
    relabel: bool
    min_score: float
    most: int  # detections in an image; 0 or less is no limit
    match_threshold: float  # the IoU from which a detection stands for a true box
    add_true_boxes: bool  # in training

    def check_labels(self, labels: Collection[str], source: str) -> None:
        """Refuse a detector all of whose classes would be left out, and warn if some are."""
        if labels and not self.relabel and not any(self.label_map.ids(labels, self.vocabulary)):
            raise DataError(
                f"{source}: none of its classes ({list_some([*labels])}) is among the model's "
                f"({list_some(self.vocabulary.objects)}). {self.label_map.cure}"
            )
        self.report_unknown(labels, source)

    def report_unknown(self, labels: Iterable[str], source: str) -> None:
        if not self.relabel:
            self.label_map.report_unknown(labels, self.vocabulary, source)

    def objects(self, graphs: Sequence[SceneGraph], batch: Batch, *, training: bool) -> Objects:
        """`graphs` hold each image's detections, in pixels of the resized photo."""
        images = zip(graphs, batch.annotations, batch.sizes, strict=True)
        columns = zip(*(self._image(*image, training) for image in images), strict=True)
        boxes, labels, scores, hints, targets = columns
        return Objects(
            boxes=torch.cat(boxes),
            counts=tuple(map(len, boxes)),
            sizes=batch.sizes,
            labels=None if self.relabel else torch.cat(labels),
            scores=torch.cat(scores),
            logits=torch.cat(hints) if self.relabel else None,
            targets=torch.cat(targets) if training else None,
        )

    def hints(self, graphs: Sequence[SceneGraph], batch: Batch) -> Tensor:
        """Return (N, C) logits for the annotated boxes, from the detections that lie on them."""
        images = zip(graphs, batch.annotations, batch.sizes, strict=True)
        return torch.cat(
            [
                self._hints_at(truth.boxes, self._kept(graph, size, truth.boxes.device))
                for graph, truth, size in images
            ]
        )

    def match(self, boxes: Tensor, truth: Annotation) -> tuple[Tensor, Tensor]:
        """Return the label of the true box that each stands for, or 0, and that box's row."""
        return Matcher(self.match_threshold, self.match_threshold)(boxes, truth)

    def _image(
        self, graph: SceneGraph, truth: Annotation, size: Size, training: bool
    ) -> tuple[Tensor, ...]:
        found = self._kept(graph, size, truth.boxes.device)
        boxes, labels, scores = found.boxes, found.labels, found.scores
        hints = self._logits(labels, scores)
        if training and self.add_true_boxes:
            boxes, labels = torch.cat([boxes, truth.boxes]), torch.cat([labels, truth.labels])
            scores = F.pad(scores, (0, len(truth.boxes)), value=1)
            hints = torch.cat([hints, self._hints_at(truth.boxes, found)])
        targets = self.match(boxes, truth)[0]
        return (
            boxes,
            labels,
            scores,
            hints,
            targets if self.relabel else labels * (targets == labels),
        )

    def _kept(self, graph: SceneGraph, size: Size, device: torch.device) -> _Found:
        boxes = clip(graph.boxes, *size)
        labels = np.array(self.label_map.ids(graph.labels, self.vocabulary), np.int64)
        given = graph.object_scores
        scores = np.ones(len(boxes), np.float32) if given is None else given
        usable = (scores >= self.min_score) & ~is_empty(boxes) & ((labels > 0) | self.relabel)
        order = np.argsort(-scores, kind="stable")
        rows = order[usable[order]][: self.most if self.most > 0 else None]
        return _Found(*(torch.from_numpy(c[rows]).to(device) for c in (boxes, labels, scores)))

    def _hints_at(self, boxes: Tensor, found: _Found) -> Tensor:
        labels, rows = self.match(boxes, Annotation(found.boxes, found.labels, found.labels[:0]))
        return self._logits(labels, F.pad(found.scores, (0, 1))[rows])

    def _logits(self, labels: Tensor, scores: Tensor) -> Tensor:
        """A detection's score goes to its class, and the rest to all classes alike."""
        classes = self.vocabulary.num_classes
        sure = (scores.clamp(max=_MOST_CERTAIN) * (labels > 0))[:, None]
        named = labels[:, None] == torch.arange(classes, device=labels.device)
        return (sure * named + (1 - sure) / classes).log()
