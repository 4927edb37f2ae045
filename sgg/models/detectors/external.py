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
from sgg.structures.batch import Annotation, Batch
from sgg.structures.boxes import clip, is_empty
from sgg.structures.errors import DataError, list_some
from sgg.structures.graph import SceneGraph
from sgg.structures.vocabulary import Vocabulary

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
