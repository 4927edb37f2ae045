"""One update of the weights, which all processes take or skip together."""

import inspect
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sgg.models.base import Model
from sgg.models.layers.common import RunningMean
from sgg.models.layers.norms import BatchNorm
from sgg.runtime.devices import Precision
from sgg.runtime.distributed import DistContext
from sgg.structures.batch import Batch

_GRADIENT = "the gradient"


@dataclass(frozen=True)
class Outcome:
    losses: dict[str, float]  # averaged over the processes
    gradient_norm: float  # before clipping
    stop: bool  # whether any process was asked to stop

    @property
    def non_finite(self) -> list[str]:
        """What made this step be skipped; empty if it was taken."""
        names = [name for name, value in self.losses.items() if not math.isfinite(value)]
        return names or ([] if math.isfinite(self.gradient_norm) else [_GRADIENT])

    @property
    def only_gradient_failed(self) -> bool:
        return self.non_finite == [_GRADIENT]


class TrainStep:
    def __init__(
        self,
        model: Model,
        optimizer: torch.optim.Optimizer,
        precision: Precision,
        world: DistContext,
        clip: float,
    ) -> None:
        self.optimizer = optimizer
        self.scaler = precision.scaler()
        self._precision, self._world, self._clip = precision, world, clip
        self._model = model if world.size == 1 else _data_parallel(model, precision.device, world)
        self._trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
        self._statistics = [
            buffer
            for module in model.modules()
            if isinstance(module, BatchNorm | RunningMean)
            for buffer in module.buffers()
        ]

    def __call__(self, parts: Sequence[Batch], rate: float, *, stop: bool = False) -> Outcome:
        before = [buffer.clone() for buffer in self._statistics]
        losses = self._backward(parts)
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([t.grad for t in self._trained if t.grad is not None])
        *values, norm_value, stops = self._share([*losses.values(), norm, norm.new_tensor(stop)])
        outcome = Outcome(dict(zip(losses, values, strict=True)), norm_value, stops > 0)

        if outcome.non_finite:
            # The forward pass has already fed its NaNs to the running statistics.
            for buffer, value in zip(self._statistics, before, strict=True):
                buffer.copy_(value)
        else:
            if self._clip:
                nn.utils.clip_grads_with_norm_(self._trained, self._clip, norm)
            for group in self.optimizer.param_groups:
                group["lr"] = rate * group["rate_factor"]
            self.optimizer.step()
        self.scaler.update()
        self.optimizer.zero_grad()
        return outcome

    def _backward(self, parts: Sequence[Batch]) -> dict[str, Tensor]:
        means: dict[str, Tensor] = {}
        for part in parts:
            waits = isinstance(self._model, DistributedDataParallel) and part is not parts[-1]
            with self._model.no_sync() if waits else nullcontext():  # type: ignore[operator]
                with self._precision.autocast():
                    losses = self._model(part)
                total = torch.stack(list(losses.values())).sum() / len(parts)
                self.scaler.scale(total).backward()
            for name, loss in losses.items():
                means[name] = means.get(name, 0) + loss.detach() / len(parts)
        return means

    def _share(self, scalars: list[Tensor]) -> list[float]:
        """Average `scalars` over the processes and, in the same message, the running statistics."""
        if self._world.size == 1:
            return torch.stack(scalars).tolist()
        statistics = [buffer for buffer in self._statistics if buffer.is_floating_point()]
        message = self._world.average_(torch.cat([torch.stack(scalars), *statistics]))
        values, *averages = message.split([len(scalars), *map(len, statistics)])
        for buffer, average in zip(statistics, averages, strict=True):
            buffer.copy_(average)
        return values.tolist()


def _data_parallel(
    model: Model, device: torch.device, world: DistContext
) -> DistributedDataParallel:
    # `TrainStep` averages the buffers itself. The switch was renamed between torch 2.11 and 2.14.
    known = inspect.signature(DistributedDataParallel).parameters
    switch = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
    options: dict[str, Any] = {switch: False}
    parallel = DistributedDataParallel(model, **options)
    if device.type == "cpu" and world.size > 2:
        parallel.register_comm_hook(world, _average_by_rank)
    return parallel


def _average_by_rank(world: DistContext, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """An all-reduce adds in an order set by DDP's buckets, which are laid anew after a resume."""
    own = bucket.buffer()
    shares = [torch.empty_like(own) for _ in range(world.size)]
    gathered = dist.all_gather(shares, own, async_op=True).get_future()
    return gathered.then(lambda _: reduce(torch.add, shares) / world.size)
