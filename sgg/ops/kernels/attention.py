"""The op `sgg::attention`: multi-head attention among float32 tokens on the CPU."""

import ctypes

import torch
from torch import Tensor

from sgg.ops.kernels.launch import define_op, fields, launch

_ROWS = 8  # as in csrc/cpu/attention.cpp


class _AttentionProblem(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "queries", "keys", "values", "bias", "result"),
        *fields(ctypes.c_int64, "tokens", "heads", "depth"),
    )


def takes(queries: Tensor) -> bool:
    """Return whether the kernel supports these as its (T, heads, depth) queries."""
    return queries.ndim == 3 and 0 not in queries.shape[1:] and queries.shape[2] % _ROWS == 0


@define_op("cpu")
def attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """Return the attended (T, heads, depth) values. A (T,) `bias` is added to each key's logits."""
    bias = queries.new_zeros(len(queries)) if bias is None else bias
    are_alike = queries.shape == keys.shape == values.shape and bias.shape == queries.shape[:1]
    if not takes(queries) or not are_alike:
        raise ValueError(
            f"Queries, keys and values need one shape (T, heads, depth), with a depth that is a "
            f"multiple of {_ROWS}, and the bias needs the shape (T,)."
        )
    result = queries.new_empty(queries.shape, dtype=torch.float32)
    operands = [each.float().contiguous() for each in (queries, keys, values, bias)]
    addresses = (each.data_ptr() for each in (*operands, result))
    launch("sgg_attention", _AttentionProblem(*addresses, *queries.shape), queries.device)
    return result
