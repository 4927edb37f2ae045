"""The op `sgg::winograd`: a padded 3 x 3 convolution of float32 maps on the CPU."""

import math
from ctypes import Structure, c_int64, c_void_p

import torch
from torch import Tensor

from sgg.ops.cpu_fast import memory
from sgg.ops.kernels.launch import define_op, fields, launch

_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)  # and infinity, as in csrc/cpu/winograd.cpp
_PANEL = 16
_GROUP_STEP = 2 * _PANEL


class _WinogradProblem(Structure):
    _fields_ = (
        *fields(c_void_p, "maps", "weights", "bias", "result"),
        *fields(c_int64, "images", "height", "width", "inputs", "outputs", "groups", "relu"),
    )


def takes(weight: Tensor, groups: int) -> bool:
    """Return whether the kernel supports a convolution with this weight."""
    outputs, depth, *window = weight.shape
    joined = _groups_joined(depth)
    fits = groups % joined == 0 and outputs // groups * joined % _GROUP_STEP == 0
    return window == [3, 3] and fits


def weights_at_points(weight: Tensor, groups: int) -> Tensor:
    """Return the transformed weights, (36, outputs / 16, depth, 16).

    Groups that are too narrow for the kernel are joined.
    """
    outputs, depth, *_ = weight.shape
    joined = _groups_joined(depth)
    rows = [
        [point**power / math.prod(point - p for p in _POINTS if p != point) for power in range(3)]
        for point in _POINTS
    ]
    transform = torch.tensor([*rows, [0, 0, 1]], dtype=torch.float64, device=weight.device)
    every = torch.arange(outputs, device=weight.device)
    taps = weight.new_zeros(outputs, joined, depth, 9)
    taps[every, every // (outputs // groups) % joined] = weight.flatten(2)
    panels = taps.view(-1, _PANEL, joined * depth, 9).permute(3, 0, 2, 1)
    with torch.autocast("cpu", enabled=False):
        return torch.tensordot(torch.kron(transform, transform).float(), panels, 1)


@define_op("cpu")
def winograd(maps: Tensor, weights: Tensor, bias: Tensor, groups: int, relu: bool) -> Tensor:
    """Return the convolution of `maps`.

    `weights` come from `weights_at_points`, and `groups` counts the joined ones.
    """
    images, inputs, height, width = maps.shape
    if weights.shape != (36, len(bias) / _PANEL, inputs / groups, _PANEL):
        raise ValueError(f"Maps of {inputs} channels do not suit these weights.")
    cells = maps.permute(0, 2, 3, 1)
    operands = [each.float().contiguous() for each in (cells, weights, bias)]
    result = _empty_result(maps, weights, bias)
    addresses = (each.data_ptr() for each in (*operands, result))
    problem = _WinogradProblem(*addresses, images, height, width, inputs, len(bias), groups, relu)
    launch("sgg_winograd", problem, maps.device)
    return result


def _groups_joined(depth: int) -> int:
    return _GROUP_STEP // math.gcd(depth, _GROUP_STEP)


def _empty_result(maps: Tensor, weights: Tensor, bias: Tensor, *_: object) -> Tensor:
    return memory.empty_maps((len(maps), len(bias), *maps.shape[2:]), torch.float32, maps.device)


torch.library.register_fake(winograd, _empty_result)
