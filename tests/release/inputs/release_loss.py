"""A debiasing plug-in."""

from dataclasses import dataclass

import torch.nn.functional as F

from sgg.plugins import DEBIAS_METHODS, Debias


@DEBIAS_METHODS.register("release_loss")
class ReleaseLoss(Debias):
    @dataclass(frozen=True)
    class Options:
        power: float = 1.0

    def __init__(self, setup, options):
        super().__init__(setup, options)
        counts = setup.predicate_counts[1:].clamp(min=1)
        weights = (counts.mean() / counts) ** options.power
        self.register_buffer("weights", F.pad(weights, (1, 0), value=1.0))

    def loss(self, logits, targets):
        losses = self.weights[targets] * F.cross_entropy(logits, targets, reduction="none")
        return losses.sum() / max(len(targets), 1)
