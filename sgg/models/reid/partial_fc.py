"""Partial-FC (An et al., 2021): a margin classifier that is sharded and sampled."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.reid.sharded_rows import ShardedRows
from sgg.ops.permutation import derive_seed, seeded, take_at_random
from sgg.runtime.world import DistContext

_INIT_BLOCK = 4096  # centres that are initialised from one seed


class PartialFC(ShardedRows):
    """A centre for each identity, and the CosFace or ArcFace loss over a sample of them.

    Args:
        identities: the number of classes.
        width: the width of an embedding.
        world: the processes, each of which holds a block of the centres.
        seed: seeds the initial centres, which are the same on any number of processes.
        sample_rate: the share of its centres that a process uses in a step. Those of the batch's
            identities are always among them.
        scale: multiplies the cosines.
        margin: subtracted from the target centre's cosine (CosFace).
        angular: add the margin to the angle instead (ArcFace).
    """

    def __init__(
        self,
        identities: int,
        width: int,
        world: DistContext,
        *,
        seed: int,
        sample_rate: float,
        scale: float,
        margin: float,
        angular: bool,
    ) -> None:
        super().__init__(identities, world)
        self._rate, self._scale, self._margin, self._angular = sample_rate, scale, margin, angular
        self.centres = nn.Parameter(torch.empty(len(self.ids), width))
        for first in range(self.start - self.start % _INIT_BLOCK, self.stop, _INIT_BLOCK):
            drawn = torch.randn(_INIT_BLOCK, width, generator=seeded(derive_seed(seed, first)))
            own = drawn[max(self.start - first, 0) : self.stop - first]
            self.centres.data[max(first - self.start, 0) :][: len(own)] = 0.01 * own

    def forward(self, embeddings: Tensor, identities: Tensor) -> Tensor:
        """Return the mean loss. Every process gives the whole batch, and gets the same loss."""
        samples, columns = self.locate(identities)
        centres: Tensor = self.centres
        if self._rate < 1:
            chosen = self._sample(columns.unique())
            centres = F.embedding(chosen, centres, sparse=True)
            columns = torch.searchsorted(chosen, columns)
        # Dividing the products spares a normalised copy of the centres.
        cosines = F.normalize(embeddings) @ centres.T / centres.norm(dim=1).clamp(min=1e-12)
        cosines[samples, columns] = self._with_margin(cosines[samples, columns])
        totals, targets = self.softmax_terms(self._scale * cosines, samples, columns)
        return (totals - targets).mean()

    def _sample(self, present: Tensor) -> Tensor:
        """Return the sorted rows of this step. The trainer seeds torch by step and process."""
        is_other = torch.ones_like(self.ids, dtype=torch.bool).index_fill_(0, present, False)
        wanted = max(int(self._rate * len(self.ids)) - len(present), 0)
        others = take_at_random(is_other.nonzero()[:, 0], wanted, torch.default_generator)
        return torch.cat([present, others]).sort().values

    def _with_margin(self, cosines: Tensor) -> Tensor:
        if not self._angular:
            return cosines - self._margin
        angles = cosines.clamp(-1 + 1e-6, 1 - 1e-6).acos() + self._margin
        # Past half a turn the cosine rises again, and would reward moving away from the centre.
        return torch.where(angles < math.pi, angles.cos(), cosines + math.cos(self._margin) - 1)

    def update_sampled_only(self, optimizer: torch.optim.Optimizer) -> None:
        """Make `optimizer` update only a step's centres and their moments, by its usual rule."""
        if self._rate < 1:
            update = _RowUpdate(self.centres)
            optimizer.register_step_pre_hook(update.take_rows)
            optimizer.register_step_post_hook(update.write_back)


class _RowUpdate:
    """For one step, gives an optimizer the rows that have a gradient in place of a whole table."""

    def __init__(self, table: nn.Parameter) -> None:
        self._table = table

    def take_rows(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        assert self._table.grad is not None
        gradient, self._table.grad = self._table.grad.coalesce(), None
        self._rows = gradient.indices()[0]
        self._slice = self._table.detach()[self._rows]
        self._slice.grad = gradient.values()
        optimizer.state[self._slice] = {
            name: value[self._rows] if value.ndim else value
            for name, value in optimizer.state[self._table].items()
        }
        _replace_parameter(optimizer, self._table, self._slice)

    def write_back(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        _replace_parameter(optimizer, self._slice, self._table)
        self._table.data[self._rows] = self._slice
        state = optimizer.state[self._table]
        for name, value in optimizer.state.pop(self._slice).items():
            if not value.ndim:
                state[name] = value
                continue
            if name not in state:
                state[name] = torch.zeros_like(self._table)
            state[name][self._rows] = value
        del self._slice


def _replace_parameter(optimizer: torch.optim.Optimizer, old: Tensor, new: Tensor) -> None:
    for group in optimizer.param_groups:
        group["params"] = [new if tensor is old else tensor for tensor in group["params"]]
