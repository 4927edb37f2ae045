"""The balanced sampler of anchors and proposals."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sgg.ops.permutation import take_at_random


@dataclass(frozen=True)
class BalancedSampler:
    """A sampler of at most `size` candidates, at most `positive_fraction` of `size` positive."""

    size: int
    positive_fraction: float

    def __call__(self, labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return sampled rows with a label above 0, and sampled rows with label 0."""
        return self.draw((labels > 0).nonzero()[:, 0], (labels == 0).nonzero()[:, 0], generator)

    def draw(
        self, positives: Tensor, negatives: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        positives = take_at_random(positives, int(self.size * self.positive_fraction), generator)
        return positives, take_at_random(negatives, self.size - len(positives), generator)
