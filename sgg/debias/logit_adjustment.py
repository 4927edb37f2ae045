"""Logit adjustment after training (Menon et al., 2021)."""

from dataclasses import dataclass
from typing import Annotated

import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor

from sgg.models.relation.debias import DEBIAS_METHODS, Debias, DebiasSetup


@DEBIAS_METHODS.register("logit_adjustment")
class LogitAdjustment(Debias):
    """A test-time method that subtracts `tau` times its log frequency from a predicate's logit."""

    @dataclass(frozen=True)
    class Options:
        tau: Annotated[float, Meta(ge=0, le=10)] = 0.3  # more trades recall for mean recall

    acts_in_training = False
    offsets: Tensor

    def __init__(self, setup: DebiasSetup, options: Options) -> None:
        super().__init__(setup, options)
        counts = setup.predicate_counts[1:].clamp(min=1)
        # "No relation" is left alone, so every predicate rises against it.
        self.register_buffer("offsets", F.pad(-options.tau * (counts / counts.sum()).log(), (1, 0)))

    def adjust(self, logits: Tensor) -> Tensor:
        return logits + self.offsets
