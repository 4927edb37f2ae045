"""The op `sgg::pointwise`: a 1 x 1 convolution of float32 maps on the CPU."""

import ctypes

import torch
from torch import Tensor

from sgg.ops.kernels.launch import define_op, fields, launch

_LINE, _WIDEST_PANEL = 16, 64  # as in csrc/cpu/pointwise.cpp


class _PointwiseProblem(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "maps", "weight", "scale", "bias", "result"),
        *fields(ctypes.c_int64, "cells", "inputs", "outputs", "adds", "relu"),
    )


def takes(weight: Tensor) -> bool:
    """Return whether the kernel supports a convolution with this weight."""
    outputs, inputs, *window = weight.shape
    return window == [1, 1] and inputs > 0 and inputs % _LINE == outputs % _WIDEST_PANEL == 0


@define_op("cpu", mutates=["result"])
def pointwise(
    result: Tensor,
    maps: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    adds: bool,
    relu: bool,
) -> None:
    """Write scale × conv(maps) + bias to a channels-last `result`, or add it to that."""
    images, inputs, height, width = maps.shape
    outputs = len(weight)
    if not takes(weight) or weight.shape[1] != inputs or not len(scale) == len(bias) == outputs:
        raise ValueError(f"Maps of {inputs} channels do not suit these weights.")
    is_dense = result.dtype is torch.float32 and result.permute(0, 2, 3, 1).is_contiguous()
    if not is_dense or result.shape != (images, outputs, height, width):
        raise ValueError(f"The result must be channels-last float32, of {outputs} channels.")
    cells = maps.permute(0, 2, 3, 1)
    operands = [each.float().contiguous() for each in (cells, weight, scale, bias)]
    addresses = (each.data_ptr() for each in (*operands, result))
    problem = _PointwiseProblem(*addresses, images * height * width, inputs, outputs, adds, relu)
    launch("sgg_pointwise", problem, maps.device)
