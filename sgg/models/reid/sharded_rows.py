"""A table whose rows are split among the processes, and the softmax that spans them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sgg.runtime.distributed import ShardedModule, sum_over_processes
from sgg.runtime.world import DistContext


def gather_rows(rows: Tensor, world: DistContext) -> Tensor:
    """Return the rows of all processes by rank, differentiably. Each gives the same number."""
    if world.size == 1:
        return rows
    before, after = world.rank * len(rows), (world.size - 1 - world.rank) * len(rows)
    return sum_over_processes(F.pad(rows, (0, 0, before, after)))


class ShardedRows(ShardedModule):
    """Base of the tables of `count` rows, of which each process holds one contiguous block.

    The buffer `ids` numbers the block's rows in the whole table, and is saved with them.
    """

    ids: Tensor

    def __init__(self, count: int, world: DistContext) -> None:
        super().__init__()
        size, spare = divmod(count, world.size)
        self.world, self.start = world, world.rank * size + min(world.rank, spare)
        self.stop = self.start + size + (world.rank < spare)
        self.register_buffer("ids", torch.arange(self.start, self.stop))

    def reshard(self, shards: Iterable[dict[str, Any]]) -> dict[str, Any]:
        pieces, scalars = defaultdict(list), {}
        for shard in shards:
            own = (shard["ids"] >= self.start) & (shard["ids"] < self.stop)
            for key, value in shard.items():
                if value.ndim:
                    pieces[key].append(value[own])
                else:
                    scalars[key] = value
        return scalars | {key: torch.cat(rows) for key, rows in pieces.items()}

    def locate(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the positions of the targets that this process holds, and their rows here."""
        samples = ((targets >= self.start) & (targets < self.stop)).nonzero()[:, 0]
        return samples, targets[samples] - self.start

    def softmax_terms(
        self, logits: Tensor, samples: Tensor, columns: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each sample's log-sum-exp over all processes, and the logit of its target.

        Args:
            logits: (B, rows) the whole batch against this process's rows.
            samples, columns: the positions in `logits` of the targets that this process holds.
        """
        totals = gather_rows(logits.logsumexp(1)[None], self.world).logsumexp(0)
        own = logits.new_zeros(len(logits)).index_put((samples,), logits[samples, columns])
        return totals, sum_over_processes(own)
