"""Convolutions that take no gradient, fused with the ReLU and the residual sum that follow."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sgg import native
from sgg.ops.cpu_fast import memory, onednn
from sgg.ops.cpu_fast.dense import compute_dtype
from sgg.ops.kernels import pointwise, winograd

# A smaller convolution gains too little, and a larger one's fourfold weights outgrow the caches.
_WINOGRAD_WEIGHTS = range(9 << 11, (9 << 18) + 1)


@dataclass(frozen=True, eq=False)
class _DirectConv:
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    groups: int

    def __call__(self, maps: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        weight, dtype = self.weight, self.weight.dtype
        maps = maps.to(dtype, memory_format=torch.channels_last)
        if not len(maps):
            weight = maps.new_empty(weight.shape)  # oneDNN refuses an empty batch
        if not weight.is_mkldnn:
            outputs = F.conv2d(maps, weight, self.bias, self.stride, self.padding, 1, self.groups)
            return finish(outputs, residual, relu)
        operands = (maps, weight, self.bias, self.padding, self.stride, (1, 1), self.groups)
        last = "relu" if relu else None
        if residual is None:
            spans = zip(maps.shape[2:], weight.shape[2:], self.stride, self.padding, strict=True)
            sides = [(side + 2 * pad - window) // step + 1 for side, window, step, pad in spans]
            shape = (len(maps), weight.shape[0], *sides)
            if math.prod(shape) * dtype.itemsize < memory.FRESH_BYTES:
                return onednn.ops._convolution_pointwise(*operands, last or "none", [], "")
            residual = memory.empty_maps(shape, dtype, maps.device).zero_()
        residual = residual.to(dtype, memory_format=torch.channels_last)
        return onednn.ops._convolution_pointwise_.binary(
            residual, *operands, "add", 1.0, last, [], None
        )


@dataclass(frozen=True, eq=False)
class _PointwiseConv:
    weight: Tensor
    scale: Tensor
    bias: Tensor
    stride: tuple[int, ...]

    def __call__(self, maps: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        maps = memory.as_maps(maps[:, :, :: self.stride[0], :: self.stride[1]], torch.float32)
        if residual is None:
            shape = (len(maps), len(self.weight), *maps.shape[2:])
            result = memory.empty_maps(shape, torch.float32, maps.device)
        else:
            result = memory.as_maps(residual, torch.float32)
        operands = (maps, self.weight, self.scale, self.bias)
        pointwise.pointwise(result, *operands, residual is not None, relu)
        return result


@dataclass(frozen=True, eq=False)
class _WinogradConv:
    weights: Tensor
    bias: Tensor
    groups: int

    def __call__(self, maps: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        operands = (maps, self.weights, self.bias, self.groups)
        if residual is None:
            return winograd.winograd(*operands, relu)
        return finish(winograd.winograd(*operands, False), residual, relu)


def finish(outputs: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """Return `outputs` plus `residual`, through a ReLU if asked for, all in place."""
    if residual is not None:
        outputs = outputs.add_(residual)
    return outputs.relu_() if relu else outputs


def scaled(weight: Tensor, scale: Tensor | None) -> Tensor:
    return weight if scale is None else weight * scale[:, None, None, None]


def fixed_conv(
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    like: Tensor,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    groups: int,
) -> _DirectConv | _PointwiseConv | _WinogradConv:
    """Return a kernel for scale × conv + bias, without a gradient. It may overwrite its residual.

    `like` is a first input. Its size chooses nothing that could change a later input's result.
    """
    dtype = compute_dtype(like)
    fast = onednn.serves(weight, dtype)
    if fast and dtype is torch.float32 and _kernels_have_wide_vectors():
        shift = weight.new_zeros(len(weight)) if bias is None else bias.detach()
        if groups == 1 and padding == (0, 0) and pointwise.takes(weight):
            scale = torch.ones_like(shift) if scale is None else scale
            return _PointwiseConv(weight.detach(), scale, shift, stride)
        suits = stride == padding == (1, 1) and weight.numel() in _WINOGRAD_WEIGHTS
        if suits and winograd.takes(weight, groups):
            weights = winograd.weights_at_points(scaled(weight, scale), groups)
            return _WinogradConv(weights, shift, weight.shape[1] * groups // weights.shape[2])
    weight = scaled(weight, scale).to(dtype, memory_format=torch.channels_last)
    if fast:
        weight = onednn.ops._reorder_convolution_weight(
            weight, padding, stride, (1, 1), groups, (1, *like.shape[1:])
        )
    return _DirectConv(weight, None if bias is None else bias.to(dtype), stride, padding, groups)


def _kernels_have_wide_vectors() -> bool:
    """They match oneDNN only with vectors as wide as that one's."""
    return native.available() and native.status().instructions in ("AVX2", "AVX-512")
