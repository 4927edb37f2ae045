"""Class-balanced re-weighting of the predicate loss (Cui et al., 2019)."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor

from sgg.models.relation.debias import DEBIAS_METHODS, Debias, DebiasSetup


@DEBIAS_METHODS.register("reweighting")
class Reweighting(Debias):
    """The mean of the pairs' cross-entropies, each weighted by its ground-truth predicate."""

    @dataclass(frozen=True)
    class Options:
        scheme: Literal["effective_number", "median_frequency"] = "effective_number"
        beta: Annotated[float, Meta(ge=0, lt=1)] = 0.9999  # of the effective number
        background: Annotated[float, Meta(ge=0, le=1e6)] = 1.0  # the weight of "no relation"

    weights: Tensor

    def __init__(self, setup: DebiasSetup, options: Options) -> None:
        super().__init__(setup, options)
        counts = setup.predicate_counts[1:].double().clamp(min=1)
        if options.scheme == "median_frequency":
            weights = counts.quantile(0.5) / counts
        else:
            weights = (1 - options.beta) / (1 - options.beta**counts)
            weights /= weights.mean()
        self.register_buffer("weights", F.pad(weights, (1, 0), value=options.background).float())

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        smoothing, weights = self.setup.label_smoothing, self.weights[targets]
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        total = weights.sum()
        return (weights * losses).sum() / torch.where(total > 0, total, 1)
