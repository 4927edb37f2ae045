"""Convolutions that take no gradient, fused with the ReLU and the residual sum that follow."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.ops.cpu_fast import memory, onednn
from sgg.ops.cpu_fast.dense import compute_dtype
from sgg.ops.kernels import pointwise, winograd
from sgg.ops.kernels.launch import has_wide_vectors

# A smaller convolution gains too little, and a larger one's fourfold weights outgrow the caches.
_WINOGRAD_WEIGHTS = range(9 << 11, (9 << 18) + 1)


Kernel = Callable[[Tensor, Tensor | None, bool], Tensor]  # takes maps, a residual and `relu`


def finish(outputs: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """Return `outputs` plus `residual`, through a ReLU if asked for, all in place."""
    if residual is not None:
        outputs = outputs.add_(residual)
    return outputs.relu_() if relu else outputs


def scaled(weight: Tensor, scale: Tensor | None) -> Tensor:
    return weight if scale is None else weight * scale[:, None, None, None]


def fixed_conv(conv: nn.Conv2d, scale: Tensor | None, bias: Tensor | None, like: Tensor) -> Kernel:
    """Return the fastest kernel for scale × `conv` + bias, which takes no gradient.

    The kernel may overwrite its residual. `like` is a first input, whose size chooses nothing
    that could change a later input's result.
    """
    weight, groups, dtype = conv.weight.detach(), conv.groups, compute_dtype(like)
    fast = onednn.can_run(weight, dtype)
    if fast and dtype is torch.float32 and has_wide_vectors():
        shift = weight.new_zeros(len(weight)) if bias is None else bias.detach()
        if groups == 1 and conv.padding == (0, 0) and pointwise.takes(weight):
            scale = torch.ones_like(shift) if scale is None else scale
            return partial(_pointwise, (weight, scale, shift), conv.stride)
        suits = conv.stride == conv.padding == (1, 1) and weight.numel() in _WINOGRAD_WEIGHTS
        if suits and winograd.takes(weight, groups):
            weights = winograd.weights_at_points(scaled(weight, scale), groups)
            return partial(_winograd, (weights, shift, conv.in_channels // weights.shape[2]))
    weight = scaled(weight, scale).to(dtype, memory_format=torch.channels_last)
    geometry = (conv.padding, conv.stride, (1, 1), groups)
    if fast:
        weight = onednn.ops._reorder_convolution_weight(weight, *geometry, (1, *like.shape[1:]))
    return partial(_direct, (weight, None if bias is None else bias.to(dtype), *geometry))


def _direct(packed: Any, maps: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    weight, bias, padding, stride, _, groups = packed
    dtype, last = weight.dtype, "relu" if relu else None
    maps = maps.to(dtype, memory_format=torch.channels_last)
    if not len(maps):
        weight = maps.new_empty(weight.shape)  # oneDNN refuses an empty batch
    if not weight.is_mkldnn:
        return finish(F.conv2d(maps, weight, bias, stride, padding, 1, groups), residual, relu)
    if residual is None:
        spans = zip(maps.shape[2:], weight.shape[2:], stride, padding, strict=True)
        sides = [(side + 2 * pad - window) // step + 1 for side, window, step, pad in spans]
        shape = (len(maps), weight.shape[0], *sides)
        if math.prod(shape) * dtype.itemsize < memory.FRESH_BYTES:
            return onednn.ops._convolution_pointwise(maps, *packed, last or "none", [], "")
        residual = memory.empty_maps(shape, dtype, maps.device).zero_()
    residual = residual.to(dtype, memory_format=torch.channels_last)
    in_place = onednn.ops._convolution_pointwise_.binary
    return in_place(residual, maps, *packed, "add", 1.0, last, [], None)


def _pointwise(
    packed: Any, stride: tuple[int, ...], maps: Tensor, residual: Tensor | None, relu: bool
) -> Tensor:
    maps = memory.as_maps(maps[:, :, :: stride[0], :: stride[1]], torch.float32)
    if residual is None:
        shape = (len(maps), len(packed[0]), *maps.shape[2:])
        result = memory.empty_maps(shape, torch.float32, maps.device)
    else:
        result = memory.as_maps(residual, torch.float32)
    pointwise.pointwise(result, maps, *packed, residual is not None, relu)
    return result


def _winograd(packed: Any, maps: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    if residual is None:
        return winograd.winograd(maps, *packed, relu)
    return finish(winograd.winograd(maps, *packed, False), residual, relu)
