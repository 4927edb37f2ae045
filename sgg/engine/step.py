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

from sgg.runtime.devices import Precision, using_device
from sgg.runtime.distributed import sharded_modules
from sgg.runtime.world import DistContext

_GRADIENT = "the gradient"


@dataclass(frozen=True)
class StepResult:
    """What one training step measured. It is the same in every process."""

    losses: dict[str, float]  # averaged over the processes
    gradient_norm: float  # before clipping
    stop: bool  # whether any process was asked to stop

    @property
    def non_finite(self) -> list[str]:
        """The names of what was not finite. If there are any, the step was skipped."""
        names = [name for name, value in self.losses.items() if not math.isfinite(value)]
        return names or ([] if math.isfinite(self.gradient_norm) else [_GRADIENT])


class TrainStep:
    """Forward pass, backward pass, gradient clipping and the optimizer's update.

    Any saved buffer of a module in training mode may be a running statistic. All are restored
    after a skipped step, and those outside sharded modules are averaged over the processes.

    Args:
        model: returns named losses for a batch. Their sum is minimised.
        optimizer: a parameter group's `lr_factor`, if it has one, multiplies its learning rate.
        precision: the device, and the type for autocast.
        world: the processes.
        clip: the largest gradient norm; 0 is no limit.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        precision: Precision,
        world: DistContext,
        clip: float,
    ) -> None:
        self.model, self.optimizer, self.scaler = model, optimizer, precision.scaler()
        self._precision, self._world, self._clip = precision, world, clip
        self._parallel = model if world.size == 1 else _data_parallel(model, precision, world)
        prefixes, saved = tuple(sharded_modules(model)), model.state_dict().keys()
        trained = [(name, t) for name, t in model.named_parameters() if t.requires_grad]
        self._replicated = [tensor for name, tensor in trained if not name.startswith(prefixes)]
        self._sharded = [tensor for name, tensor in trained if name.startswith(prefixes)]
        # By owner and name, since a module may assign a new tensor to its buffer.
        self._buffers = [
            (model.get_submodule(owner), name, key.startswith(prefixes))
            for key, _ in model.named_buffers()
            if key in saved
            for owner, _, name in [key.rpartition(".")]
        ]

    def __call__(
        self, micro_batches: Sequence[Any], lr: float, *, stop: bool = False
    ) -> StepResult:
        """Take one step on the summed gradients, unless a loss or a gradient is not finite."""
        live = [(m, name, m.get_buffer(name)) for m, name, _ in self._buffers if m.training]
        before = [buffer.clone() for _, _, buffer in live]
        losses = self._backward(micro_batches)
        norm = self._unscale_gradients()
        *values, norm_value, stops = self._average([*losses.values(), norm, norm.new_tensor(stop)])
        result = StepResult(dict(zip(losses, values, strict=True)), norm_value, stops > 0)

        if result.non_finite:
            # The forward pass has already fed its NaNs to the running statistics.
            for (module, name, buffer), value in zip(live, before, strict=True):
                setattr(module, name, buffer.detach().copy_(value))
        else:
            if self._clip:
                nn.utils.clip_grads_with_norm_(self._replicated + self._sharded, self._clip, norm)
            for group in self.optimizer.param_groups:
                group["lr"] = lr * group.get("lr_factor", 1.0)
            self.optimizer.step()
        self.scaler.update()
        self.optimizer.zero_grad()
        return result

    def is_scaler_overflow(self, result: StepResult) -> bool:
        """Return whether a step was skipped only because the loss scaler is finding its scale."""
        can_shrink = self.scaler.is_enabled() and self.scaler.get_scale() >= 1
        return can_shrink and result.non_finite == [_GRADIENT]

    def _backward(self, micro_batches: Sequence[Any]) -> dict[str, Tensor]:
        means: dict[str, Tensor] = {}
        for number, batch in enumerate(micro_batches, start=1):
            accumulates = self._world.size > 1 and number < len(micro_batches)
            with self._parallel.no_sync() if accumulates else nullcontext():  # type: ignore[operator]
                with self._precision.autocast():
                    losses = self._parallel(batch)
                total = torch.stack(list(losses.values())).sum() / len(micro_batches)
                with using_device(self._precision.device):
                    self.scaler.scale(total).backward()
            for name, loss in losses.items():
                means[name] = means.get(name, 0) + loss.detach() / len(micro_batches)
        return means

    def _unscale_gradients(self) -> Tensor:
        """Turn the gradients into those of the mean loss, and return the whole model's norm."""
        replicated, sharded = (
            [tensor.grad for tensor in tensors if tensor.grad is not None]
            for tensors in (self._replicated, self._sharded)
        )
        if not self._sharded:
            self.scaler.unscale_(self.optimizer)
            return nn.utils.get_total_norm(replicated)
        for gradient in sharded:
            gradient.div_(self._world.size)  # as DDP does for the others
        own = nn.utils.get_total_norm(
            [g.coalesce().values() if g.is_sparse else g for g in sharded]
        )
        squared = self._world.sum_(own.to(self._precision.device).square())
        if not squared.isfinite():
            # Every process's scaler must see one shard's overflow, or their scales would differ.
            for gradient in replicated + sharded:
                gradient.mul_(math.nan)
        self.scaler.unscale_(self.optimizer)
        return nn.utils.get_total_norm(replicated).hypot(squared.sqrt() / self.scaler.get_scale())

    @torch.no_grad()
    def _average(self, scalars: list[Tensor]) -> list[float]:
        """Average `scalars` over the processes and, in the same message, the replicated buffers."""
        if self._world.size == 1:
            return torch.stack(scalars).tolist()
        buffers = [m.get_buffer(n) for m, n, sharded in self._buffers if m.training and not sharded]
        # In float64, the mean of equal values is exact, so a constant stays what it is.
        pieces = [tensor.flatten().double() for tensor in (torch.stack(scalars), *buffers)]
        message = self._world.sum_(torch.cat(pieces)) / self._world.size
        values, *averages = message.split([len(piece) for piece in pieces])
        for buffer, average in zip(buffers, averages, strict=True):
            buffer.copy_(average.view(buffer.shape))
        return values.tolist()


def _data_parallel(model: nn.Module, precision: Precision, world: DistContext) -> nn.Module:
    prefixes = tuple(sharded_modules(model))
    tensors = [*model.named_parameters(), *model.named_buffers()]
    sharded = [name for name, _ in tensors if name.startswith(prefixes)]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sharded)
    # `TrainStep` averages the buffers itself. The switch was renamed between torch 2.11 and 2.14.
    known = inspect.signature(DistributedDataParallel).parameters
    switch = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
    options: dict[str, Any] = {switch: False}
    parallel = DistributedDataParallel(model, **options)
    if precision.device.type == "cpu" and world.size > 2:
        parallel.register_comm_hook(world, _average_by_rank)
    return parallel


def _average_by_rank(world: DistContext, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average in rank order. An all-reduce follows DDP's buckets, which a resume changes."""
    own = bucket.buffer()
    shares = [torch.empty_like(own) for _ in range(world.size)]
    gathered = dist.all_gather(shares, own, async_op=True).get_future()
    return gathered.then(lambda _: reduce(torch.add, shares) / world.size)
