"""Modules in distributed training: sharded ones, and synchronised batch norm."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sgg.structures.errors import CheckpointError


class ShardedModule(nn.Module):
    """A module of which each process holds a different part, such as a huge classifier's rows.

    It stays outside DDP, and each process saves its own part with its optimizer state. Exchange
    tensors by differentiable collectives, such as `sum_over_processes`: the gradient is then that
    of the sum of all processes' losses, which the training step divides by their number.
    """

    def reshard(self, shards: Iterable[dict[str, Any]]) -> dict[str, Any]:
        """Return this process's shard, from those that another number of processes saved.

        Args:
            shards: By rank, read one at a time. Each holds the module's `state_dict`, and the
                optimizer's state under keys such as `weight/exp_avg` and `weight/step`.

        Returns:
            A shard with the same keys.

        Raises:
            CheckpointError: Unless a subclass implements it.
        """
        raise CheckpointError(
            f"The checkpoint has a {type(self).__name__} in {sum(1 for _ in shards)} shards, which "
            "cannot be split anew. Resume with that number of processes."
        )


def sharded_modules(model: nn.Module) -> dict[str, ShardedModule]:
    """Return the sharded modules of `model`, by the prefix of their keys in its `state_dict`."""
    return {f"{name}.": m for name, m in model.named_modules() if isinstance(m, ShardedModule)}


def sharded_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the entries of `model.state_dict()` that belong to sharded modules."""
    prefixes = tuple(sharded_modules(model))
    return {name: t for name, t in model.state_dict().items() if name.startswith(prefixes)}


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(_context: object, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: object, gradient: Tensor) -> Tensor:
        return _SumOverProcesses.forward(context, gradient)


def sum_over_processes(values: Tensor) -> Tensor:
    """Return the sum of every process's `values`, differentiably."""
    return _SumOverProcesses.apply(values) if dist.is_initialized() else values


def synchronise_batch_norms(model: nn.Module) -> None:
    """Make every batch norm of `model` train on the rows of all processes together.

    Torch's `SyncBatchNorm` refuses CPU tensors, and converting to it drops what a subclass adds to
    `forward`. So each module keeps its `forward`, in which `F.batch_norm` is replaced.
    """
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.forward = partial(_synchronised_forward, module)  # type: ignore[method-assign]


def _synchronised_forward(module: nn.Module, *inputs: Tensor) -> Tensor:
    with _SynchronisedMode() if module.training else nullcontext():
        return type(module).forward(module, *inputs)


class _SynchronisedMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


def _batch_norm(
    rows: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **options: Any
) -> Tensor:
    """Return `F.batch_norm` in training mode, with the statistics of all processes' rows."""
    values = rows.float().movedim(1, -1)
    flat = values.flatten(0, -2)
    count = sum_over_processes(flat.new_tensor(len(flat)))
    mean = sum_over_processes(flat.sum(0)) / count.clamp(min=1)
    variance = sum_over_processes((flat - mean).square().sum(0)) / count.clamp(min=1)
    if running_mean is not None and running_var is not None:
        if count < 2:
            mean, variance = running_mean, running_var
        else:
            running_mean.lerp_(mean.detach(), options["momentum"])
            running_var.lerp_(variance.detach() * count / (count - 1), options["momentum"])
    values = (values - mean) * (variance + options["eps"]).rsqrt()
    if options["weight"] is not None:
        values = values * options["weight"]
    if options["bias"] is not None:
        values = values + options["bias"]
    return values.movedim(-1, 1).to(rows.dtype)
