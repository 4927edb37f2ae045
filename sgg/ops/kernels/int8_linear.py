"""The ops `sgg::int8_pack` and `sgg::int8_linear`: a linear layer in 8-bit integers with AVX2."""

import ctypes

import torch
from torch import Tensor

from sgg.ops.kernels.launch import define_op, fields, launch

_BLOCK, _SLAB = 16, 64  # as in csrc/cpu/int8_linear.cpp


class _Int8PackProblem(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "weight", "centre", "gain", "packed", "terms"),
        *fields(ctypes.c_int64, "inputs", "outputs"),
    )


class _Int8LinearProblem(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "rows", "centre", "gain", "packed", "terms", "result"),
        *fields(ctypes.c_int64, "count", "inputs", "outputs"),
    )


def takes(weight: Tensor) -> bool:
    """Return whether the kernels support a layer with this weight."""
    outputs, inputs = weight.shape
    return inputs > 0 and inputs % _BLOCK == outputs % _SLAB == 0


@define_op("cpu")
def int8_pack(
    weight: Tensor, bias: Tensor | None, centre: Tensor, gain: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the integers of a layer in the kernel's order, and (3, outputs) terms of its results.

    What will be rounded is (row - `centre`) × `gain`. Those two change only the rounding error.
    """
    outputs, inputs = _checked_shape(weight, centre, gain)
    packed = weight.new_empty(outputs, inputs, dtype=torch.int8)
    terms = weight.new_empty(3, outputs, dtype=torch.float32)
    operands = [each.float().contiguous() for each in (weight, centre, gain)]
    addresses = (each.data_ptr() for each in (*operands, packed, terms))
    launch("sgg_int8_pack", _Int8PackProblem(*addresses, inputs, outputs), weight.device)
    if bias is not None:
        terms[2] += bias
    return packed, terms


@define_op("cpu")
def int8_linear(
    rows: Tensor, packed: Tensor, terms: Tensor, centre: Tensor, gain: Tensor
) -> Tensor:
    """Return the float32 outputs of a layer from `int8_pack`, for (T, inputs) rows."""
    outputs, inputs = _checked_shape(packed, centre, gain)
    if packed.dtype is not torch.int8 or terms.shape != (3, outputs):
        raise ValueError("The weights must be those that int8_pack returned.")
    if rows.shape[1:] != (inputs,):
        raise ValueError(f"Rows of the shape {tuple(rows.shape)} do not suit {inputs} inputs.")
    result = rows.new_empty(len(rows), outputs, dtype=torch.float32)
    rows, centre, gain, terms = (each.float().contiguous() for each in (rows, centre, gain, terms))
    operands = (rows, centre, gain, packed.contiguous(), terms, result)
    addresses = (each.data_ptr() for each in operands)
    launch("sgg_int8_linear", _Int8LinearProblem(*addresses, *rows.shape, outputs), rows.device)
    return result


def _checked_shape(weight: Tensor, centre: Tensor, gain: Tensor) -> torch.Size:
    if not takes(weight) or not centre.shape == gain.shape == weight.shape[1:]:
        raise ValueError(
            f"A weight of the shape {tuple(weight.shape)} needs a multiple of {_SLAB} outputs, a "
            f"multiple of {_BLOCK} inputs, and a centre and a gain for each input."
        )
    return weight.shape
