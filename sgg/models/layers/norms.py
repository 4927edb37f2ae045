"""Normalisation layers."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


class FrozenBatchNorm(nn.Module):
    """A fixed scale and shift, which the convolution before it folds into its own weights."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.ones(channels))
        self.register_buffer("bias", torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def scale_and_shift(self, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return what a convolution with this `bias` multiplies by and adds instead."""
        # No epsilon: the published weights were trained without one, and the usual 1e-5,
        # compounded over a hundred layers, changes their answers.
        scale = self.weight * self.running_var.rsqrt()
        shift = self.bias - self.running_mean * scale
        return scale, shift if bias is None else shift + scale * bias


def group_norm(channels: int, groups: int, epsilon: float) -> nn.GroupNorm:
    """Group norm with at most `groups` groups, so that narrow networks work too."""
    return nn.GroupNorm(math.gcd(channels, groups), channels, eps=epsilon)


class BatchNorm(nn.modules.batchnorm._BatchNorm):
    """Batch norm over (N, C, ...) that takes batches of no row or one row in training too.

    With `synchronised` set, statistics are those of all processes' rows together.
    """

    synchronised = False
    momentum: float
    running_mean: Tensor
    running_var: Tensor

    def forward(self, rows: Tensor) -> Tensor:
        if self.training and self.synchronised:
            return self._normalise_across_processes(rows)
        from_batch = self.training and rows.numel() > self.num_features
        statistics = (self.running_mean, self.running_var)
        return F.batch_norm(
            rows, *statistics, self.weight, self.bias, from_batch, self.momentum, self.eps
        )

    # torch's own SyncBatchNorm refuses CPU tensors.
    def _normalise_across_processes(self, rows: Tensor) -> Tensor:
        values = rows.float().movedim(1, -1)
        flat = values.flatten(0, -2)
        count = _SumOverProcesses.apply(flat.new_tensor(len(flat)))
        if count < 2:
            mean, variance = self.running_mean, self.running_var
        else:
            mean = _SumOverProcesses.apply(flat.sum(0)) / count
            variance = _SumOverProcesses.apply((flat - mean).square().sum(0)) / count
            with torch.no_grad():
                self.running_mean.lerp_(mean, self.momentum)
                self.running_var.lerp_(variance * count / (count - 1), self.momentum)
        normalised = (values - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias
        return normalised.movedim(-1, 1).to(rows.dtype)


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(_context: object, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: object, gradient: Tensor) -> Tensor:
        return _SumOverProcesses.forward(context, gradient)
