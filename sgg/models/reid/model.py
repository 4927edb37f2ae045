"""The re-identification model in training: an embedder with its losses."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.reid.embedder import Embedder
from sgg.models.reid.memory import ExemplarMemory
from sgg.models.reid.sharded_rows import gather_rows
from sgg.runtime.world import DistContext
from sgg.structures.batch import TensorFields


@dataclass(frozen=True, eq=False)
class CropBatch(TensorFields):
    """One process's crops, and the targets of all processes' crops. The labelled come first."""

    crops: Tensor  # (B / processes, H, W, 3) RGB bytes
    identities: Tensor  # (L,)
    exemplars: Tensor  # (B - L,) rows of the memory
    epoch: int  # of the unlabelled crops, from 0


class LinearClassifier(nn.Linear):
    """A linear layer over all identities, with a smoothed cross-entropy."""

    def __init__(self, identities: int, width: int, *, smoothing: float) -> None:
        super().__init__(width, identities, bias=False)
        nn.init.normal_(self.weight, std=0.001)
        self._smoothing = smoothing

    def forward(self, embeddings: Tensor, identities: Tensor) -> Tensor:  # type: ignore[override]
        logits = super().forward(embeddings)
        return F.cross_entropy(logits, identities, label_smoothing=self._smoothing)


def batch_hard_triplet_loss(features: Tensor, identities: Tensor, margin: float) -> Tensor:
    """Return the mean of max(0, margin + farthest positive - nearest negative) over the rows."""
    distances = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist")
    is_same = identities[:, None] == identities
    farthest = distances.masked_fill(~is_same, 0).amax(1)
    nearest = distances.masked_fill(is_same, math.inf).amin(1)
    return F.relu(margin + farthest - nearest).mean()


class ReidModel(nn.Module):
    """Embeds this process's crops, and gives the losses of the whole batch.

    Args:
        embedder: the only module that is used after training.
        classifier: gives the identity loss. It is None if no crop has an identity.
        memory: gives the loss of the crops with no identity. It is None if there are none.
        world: the processes.
        triplet_margin, triplet_weight: the triplet loss's margin and weight. 0 turns it off.
        triplet_normalised: whether that loss compares unit embeddings, which cannot lower it by
            shrinking, or the features before the last norm.
        memory_weight: the memory's share of the loss, where there are both kinds of crop.
    """

    def __init__(
        self,
        embedder: Embedder,
        classifier: nn.Module | None,
        memory: ExemplarMemory | None,
        world: DistContext,
        *,
        triplet_margin: float,
        triplet_weight: float,
        triplet_normalised: bool,
        memory_weight: float,
    ) -> None:
        super().__init__()
        self.embedder, self.classifier, self.memory = embedder, classifier, memory
        self._world, self._margin, self._triplet_weight = world, triplet_margin, triplet_weight
        self._triplet_normalised = triplet_normalised
        self._memory_weight = 0 if memory is None else 1 if classifier is None else memory_weight

    def forward(self, batch: CropBatch) -> dict[str, Tensor]:
        both = gather_rows(torch.cat(self.embedder(batch.crops), 1), self._world)
        features, embeddings = both.chunk(2, 1)
        labelled, share, losses = len(batch.identities), 1 - self._memory_weight, {}
        # The cosines are scaled by 20 or more, which is too coarse in half precision.
        with torch.autocast(both.device.type, enabled=False):
            if self.classifier is not None:
                losses["loss_id"] = share * self.classifier(embeddings[:labelled], batch.identities)
            if self.classifier is not None and self._triplet_weight:
                points = F.normalize(embeddings) if self._triplet_normalised else features
                loss = batch_hard_triplet_loss(points[:labelled], batch.identities, self._margin)
                losses["loss_triplet"] = share * self._triplet_weight * loss
            if self.memory is not None:
                loss = self.memory(embeddings[labelled:], batch.exemplars, batch.epoch)
                losses["loss_memory"] = self._memory_weight * loss
        return losses
