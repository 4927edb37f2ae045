"""The exemplar memory (Zhong et al., 2019), which trains on crops that have no identity."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sgg.models.reid.sharded_rows import ShardedRows, gather_rows
from sgg.runtime.world import DistContext

_MAX_MOMENTUM = 0.6  # where the paper's 60 epochs end; at 1, a row would never change again


class ExemplarMemory(ShardedRows):
    """A running embedding of each exemplar, among which a crop has to pick out its own.

    Args:
        exemplars: the number of rows. An exemplar is a crop, or all crops of a track.
        width: the width of an embedding.
        world: the processes, each of which holds a block of the rows.
        temperature: divides the cosines.
        momentum_per_epoch: the momentum of the row updates is this times the epoch.
        neighbours: how many nearest rows are targets too, each weighted 1 / `neighbours`.
        neighbours_from: the first epoch that uses neighbours, counted from 0.
    """

    rows: Tensor

    def __init__(
        self,
        exemplars: int,
        width: int,
        world: DistContext,
        *,
        temperature: float,
        momentum_per_epoch: float,
        neighbours: int,
        neighbours_from: int,
    ) -> None:
        super().__init__(exemplars, world)
        self._temperature, self._momentum_per_epoch = temperature, momentum_per_epoch
        self._neighbours, self._neighbours_from = min(neighbours, exemplars), neighbours_from
        self.register_buffer("rows", torch.zeros(len(self.ids), width))

    def forward(self, embeddings: Tensor, exemplars: Tensor, epoch: int) -> Tensor:
        """Return the mean loss, and update the rows. Every process gives the whole batch."""
        embeddings, (samples, columns) = F.normalize(embeddings), self.locate(exemplars)
        logits = embeddings @ self.rows.T / self._temperature
        totals, own = self.softmax_terms(logits, samples, columns)
        losses = totals - own
        if self._neighbours and epoch >= self._neighbours_from:
            nearest = self._highest(logits)
            # A crop's own row has the weight 1, whether or not it is among them.
            of_others = (totals - nearest).sum(0) - losses * (own >= nearest[-1])
            losses = losses + of_others / self._neighbours
        self._update(embeddings.detach()[samples], columns, epoch)
        return losses.mean()

    def _highest(self, logits: Tensor) -> Tensor:
        """Return the (neighbours, B) highest logits of all processes, in descending order."""
        count = self._neighbours
        padded = F.pad(logits, (0, max(count - logits.shape[1], 0)), value=-math.inf)
        return gather_rows(padded.topk(count).values.T, self.world).topk(count, dim=0).values

    def _update(self, embeddings: Tensor, rows: Tensor, epoch: int) -> None:
        rows, slots = rows.unique(return_inverse=True)  # a batch may hold several crops of a track
        sums = embeddings.new_zeros(len(rows), embeddings.shape[1]).index_add_(0, slots, embeddings)
        momentum = min(self._momentum_per_epoch * epoch, _MAX_MOMENTUM)
        updated = F.normalize(F.normalize(sums).lerp(self.rows[rows], momentum))
        self.rows = self.rows.index_copy(0, rows, updated)  # the backward pass reads the old rows
