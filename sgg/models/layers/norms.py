"""Normalisation layers."""

import math
from typing import Self

import torch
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

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, so that the training step does not track these constants."""
        return super().train(False)

    def scale_and_shift(self, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return what a convolution with this `bias` multiplies by and adds instead."""
        # No epsilon: the published weights were trained without one, and the usual 1e-5,
        # compounded over a hundred layers, changes their answers.
        scale = self.weight * self.running_var.rsqrt()
        shift = self.bias - self.running_mean * scale
        return scale, shift if bias is None else shift + scale * bias


def with_epsilon(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with torch's epsilon in each variance, as `FrozenBatchNorm` adds none."""
    return {name: t + 1e-5 if name.endswith("running_var") else t for name, t in tensors.items()}


def group_norm(channels: int, groups: int, epsilon: float) -> nn.GroupNorm:
    """Return a group norm with at most `groups` groups, so that narrow networks work too."""
    return nn.GroupNorm(math.gcd(channels, groups), channels, eps=epsilon)


class BatchNorm(nn.modules.batchnorm._BatchNorm):
    """Batch norm over (N, C, ...) that takes batches of no row or one row in training too."""

    momentum: float
    running_mean: Tensor
    running_var: Tensor

    def forward(self, rows: Tensor) -> Tensor:
        from_batch = self.training and rows.numel() > self.num_features
        statistics = (self.running_mean, self.running_var)
        return F.batch_norm(
            rows, *statistics, self.weight, self.bias, from_batch, self.momentum, self.eps
        )
