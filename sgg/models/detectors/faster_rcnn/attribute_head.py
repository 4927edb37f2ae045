"""A second head beside the box head, which tells each box's attributes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.features.pooling import BoxFeatures
from sgg.models.layers.common import PerClassLinear, normal_init
from sgg.ops.permutation import take_at_random


@dataclass(frozen=True)
class AttributeLoss:
    """The attribute head's loss, and its sampling of boxes."""

    weight: float
    binary: bool  # each attribute is a question of its own; otherwise they share one softmax
    positive_weight: float  # in the binary loss, of the attributes that a box has
    negative_ratio: int | None  # boxes without attributes for each box with some; None takes all

    def sample(self, targets: Tensor, generator: torch.Generator) -> Tensor:
        """Return the rows of (n, A) `targets` that the loss is taken over."""
        marked = targets.bool().any(1)
        positives, negatives = marked.nonzero()[:, 0], (~marked).nonzero()[:, 0]
        if self.negative_ratio is not None:
            max_count = self.negative_ratio * len(positives) if len(positives) else 1
            negatives = take_at_random(negatives, max_count, generator)
        return torch.cat([positives, negatives])

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.binary:
            weights = logits.new_full((1,), self.positive_weight)
            entries = F.binary_cross_entropy_with_logits(
                logits, targets, pos_weight=weights, reduction="none"
            )
            total = entries.mean(1).sum()
        else:
            unmarked = 1 - targets.amax(1, keepdim=True)
            wanted = torch.cat([unmarked, targets[:, 1:]], 1)
            total = F.cross_entropy(logits, wanted / wanted.sum(1, keepdim=True), reduction="sum")
        return self.weight * total / max(len(logits), 1)


class ROIAttributeHead(nn.Module):
    """A classifier of each box's attributes."""

    def __init__(self, features: BoxFeatures, attributes: int, loss: AttributeLoss) -> None:
        super().__init__()
        self.features = features
        self.classify = normal_init(PerClassLinear(features.width, attributes, "attributes"), 0.01)
        self.loss = loss

    def forward(self, maps: Sequence[Tensor], boxes: Tensor, images: Tensor) -> Tensor:
        """Return (R, A) logits."""
        return self.classify(self.features(maps, boxes, images)).float()

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.loss.binary else logits.softmax(1)
