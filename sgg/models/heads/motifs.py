"""MOTIFS (Zellers et al., 2018), with attributes where the vocabulary has them."""

from dataclasses import dataclass, replace
from typing import Annotated

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor

from sgg.models.contexts.motifs import AttributeMotifsContext, MotifsContext
from sgg.models.contexts.recurrent import ContextOptions
from sgg.models.heads.contextual import ContextEncoding, ContextualHead, PairOptions
from sgg.models.outputs import Objects
from sgg.models.relation.head import HEADS, HeadSetup, Pairs, PairScores


@dataclass(frozen=True)
class MotifsOptions(PairOptions, ContextOptions):
    # How many absent attributes count in the loss for each present one; null is all.
    attribute_negatives: Annotated[float, Meta(ge=0)] | None = 3.0


@HEADS.register("MotifPredictor")
class MotifsHead(ContextualHead):
    """The MOTIFS head, with an attribute loss where the vocabulary has attributes."""

    Options = MotifsOptions
    options: MotifsOptions
    predicts_attributes = True
    exportable = True

    def __init__(self, setup: HeadSetup, options: MotifsOptions) -> None:
        context = AttributeMotifsContext if setup.vocabulary.attributes else MotifsContext
        super().__init__(setup, options, context(setup, options))

    def forward(self, objects: Objects, encoding: ContextEncoding, pairs: Pairs) -> PairScores:
        scores = super().forward(objects, encoding, pairs)
        logits, targets = encoding.attribute_logits, objects.attribute_targets
        if logits is None or targets is None:
            return scores
        loss = attribute_loss(logits, targets, self.options.attribute_negatives)
        return replace(scores, losses={"loss_refine_att": loss})


def attribute_loss(logits: Tensor, targets: Tensor, negatives_each: float | None) -> Tensor:
    """Return the binary cross-entropy of the objects that have an attribute, or else the first.

    The original samples its negatives. This is that loss's expectation, which needs no draw.
    """
    described = targets.any(1)
    is_first = torch.arange(len(targets), device=targets.device) == 0
    negatives = (1 - targets) * (described | (is_first & ~described.any()))[:, None]
    errors = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    present, absent = targets.sum(), negatives.sum()
    if negatives_each is None:
        mean = (errors * (targets + negatives)).sum() / (present + absent).clamp(min=1)
        return mean * targets.shape[1] / 20
    drawn = (negatives_each * present).floor().clamp(min=1).minimum(absent)
    weights = targets + negatives * (drawn / absent.clamp(min=1))
    return (errors * weights).sum() / (present + drawn).clamp(min=1)
