"""The box head, which classifies and refines proposals, and the selection of detections."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.detectors.faster_rcnn.balanced_sampler import BalancedSampler
from sgg.models.detectors.faster_rcnn.targets import BoxCoder, Matcher
from sgg.models.features.pooling import BoxFeatures
from sgg.models.layers.common import PerClassLinear, mean_cross_entropy, normal_init
from sgg.models.outputs import image_indices
from sgg.ops.nms import batched_nms
from sgg.structures.batch import Annotation


class BoxHead(nn.Module):
    """The classifier and box regressor of proposals."""

    def __init__(
        self, features: BoxFeatures, classes: int, coder: BoxCoder, *, class_agnostic: bool = False
    ) -> None:
        super().__init__()
        self.features = features
        self.coder = coder
        self.class_agnostic = class_agnostic
        width = features.width
        self.classify = normal_init(PerClassLinear(width, classes, "objects"), std=0.01)
        # Class-agnostic checkpoints hold a box for background too, which is never read.
        regress = (
            nn.Linear(width, 8) if class_agnostic else PerClassLinear(width, classes, "objects", 4)
        )
        self.regress = normal_init(regress, std=0.001)

    def forward(self, maps: Sequence[Tensor], proposals: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return (R, C) logits and (R, C, 4) deltas for the proposals of all images."""
        boxes = torch.cat(list(proposals))
        images = image_indices([len(each) for each in proposals], boxes.device)
        features = self.features(maps, boxes, images)
        logits = self.classify(features).float()
        deltas = self.regress(features).float().unflatten(1, (-1, 4))
        if self.class_agnostic:
            deltas = deltas[:, 1:].expand(-1, logits.shape[1], -1)
        return logits, deltas


@dataclass(frozen=True)
class BoxHeadLoss:
    """The box head's classification and regression losses, on sampled proposals."""

    matcher: Matcher
    sampler: BalancedSampler

    def __call__(
        self,
        head: BoxHead,
        maps: Sequence[Tensor],
        proposals: Sequence[Tensor],
        annotations: Sequence[Annotation],
        generators: Sequence[torch.Generator],
    ) -> dict[str, Tensor]:
        sampled, sampled_labels, targets = [], [], []
        for boxes, truth, generator in zip(proposals, annotations, generators, strict=True):
            labels, rows = self.matcher(boxes, truth)
            positive, negative = self.sampler(labels, generator)
            chosen = torch.cat([positive, negative])
            sampled.append(boxes[chosen])
            sampled_labels.append(labels[chosen])
            targets.append(head.coder.encode(truth.boxes[rows[positive]], boxes[positive]))

        logits, deltas = head(maps, sampled)
        labels = torch.cat(sampled_labels)
        positive = labels.nonzero()[:, 0]
        predicted = deltas[positive, labels[positive]]
        regression = F.smooth_l1_loss(predicted, torch.cat(targets), reduction="sum")
        return {
            "loss_classifier": mean_cross_entropy(logits, labels),
            "loss_box_reg": regression / max(len(labels), 1),
        }


@dataclass(frozen=True)
class DetectionSelector:
    """The threshold, per-class NMS and limits that turn scored proposals into detections.

    A limit of 0 or less is no limit. With `one_per_proposal`, only the best class stays.
    """

    score_threshold: float
    nms_threshold: float
    per_class: int
    per_image: int
    one_per_proposal: bool

    def __call__(self, scores: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return each detection's row and class, given (R, C) probabilities and (R, C, 4) boxes.

        Detections are not sorted by score: relation heads were trained on this order.
        """
        scores = scores.where(self._survivors(scores, boxes), -1)
        if self.one_per_proposal:
            best, labels = scores.max(1)
            rows = self._is_wanted(best).nonzero()[:, 0]
            return rows, labels[rows]
        labels, rows = self._is_wanted(scores).t().nonzero().unbind(1)
        return rows, labels

    def _is_wanted(self, scores: Tensor) -> Tensor:
        """Return which scores are the image's best, ties included. A suppressed box has -1."""
        if not 0 < self.per_image < scores.numel():
            return scores >= 0
        return scores >= scores.flatten().topk(self.per_image).values[-1].clamp(min=0)

    def _survivors(self, scores: Tensor, boxes: Tensor) -> Tensor:
        rows, labels = (scores[:, 1:] > self.score_threshold).nonzero().unbind(1)
        labels = labels + 1
        survives = torch.zeros_like(scores, dtype=torch.bool)
        survives[rows, labels] = batched_nms(
            boxes[rows, labels], scores[rows, labels], labels, self.nms_threshold
        )
        if self.per_class > 0:
            survives &= survives.cumsum(0) <= self.per_class
        return survives
