"""Matrix products, through oneDNN on x86, where torch's own are up to twice as slow."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sgg.ops.cpu_fast import onednn
from sgg.ops.cpu_fast.memory import FRESH_BYTES

_MIN_PRODUCT = 1 << 23  # multiply-adds; below it, setting oneDNN up costs more than it saves
_CACHED_BYTES = 1 << 24
_spare_gradients = WeakIdKeyDictionary()


def compute_dtype(values: Tensor) -> torch.dtype:
    """Return the type in which a dense layer works on `values`, under autocast or not."""
    device_type = values.device.type
    casts = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    keeps = not casts or values.dtype is torch.float64
    return values.dtype if keeps else torch.get_autocast_dtype(device_type)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear`, through oneDNN where that is faster."""
    # With any other strides, oneDNN takes a kernel that is hundreds of times slower.
    suits = weight.is_contiguous() and compute_dtype(rows) is torch.float32
    if suits and onednn.can_run(rows, torch.float32) and rows.numel() * len(weight) >= _MIN_PRODUCT:
        outputs = _Linear.apply(rows.reshape(-1, rows.shape[-1]), weight, bias)
        return outputs if rows.ndim == 2 else outputs.view(*rows.shape[:-1], -1)
    return F.linear(rows, weight, bias)


@dataclass(frozen=True, eq=False)
class FixedLinear:
    """A linear layer that takes no gradient, with its weights as the fastest kernel wants them."""

    weight: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> "FixedLinear":
        cast = weight.to(dtype)
        # Packing gains a few percent, which is worth a copy only where the cast makes one anyway.
        if cast is not weight and onednn.can_run(cast, dtype):
            cast = onednn.ops._reorder_linear_weight(cast)
        return cls(cast, None if bias is None else bias.to(dtype))

    def __call__(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.weight.dtype)
        if not self.weight.is_mkldnn:
            return linear(rows, self.weight, self.bias)
        if not rows.numel():
            return rows.new_zeros(*rows.shape[:-1], self.weight.shape[0])
        return _product(rows, self.weight, self.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        return _product(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = context.saved_tensors
        for_rows, for_weight, for_bias = context.needs_input_grad
        if torch.is_grad_enabled():  # for a gradient of a gradient, which oneDNN's op does not have
            return gradient @ weight, gradient.t() @ rows, gradient.sum(0) if for_bias else None
        return (
            _product(gradient, weight.t(), None) if for_rows else None,
            _weight_gradient(gradient, rows.contiguous(), weight) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def _weight_gradient(gradient: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    if weight.nbytes < FRESH_BYTES:
        return _product(gradient.t(), rows.t(), None)
    # The last step's gradient is written over, once nothing holds it any more.
    spare = _spare_gradients.setdefault(weight, [])
    memory = spare.pop() if spare else np.empty(weight.shape, np.float32)
    lent = memory.view()
    weakref.finalize(lent, spare.append, memory)
    result = torch.from_numpy(lent)
    step = max(1, _CACHED_BYTES // weight[0].nbytes)
    for part, slot in zip(gradient.t().split(step), result.split(step), strict=True):
        slot.copy_(_product(part, rows.t(), None))
    return result


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return onednn.ops._linear_pointwise(rows, weight, bias, "none", [], "")
