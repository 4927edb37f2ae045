"""The layers that hold the arithmetic. They prepare their weights once, while those stay fixed."""

from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from sgg.models.layers.norms import FrozenBatchNorm
from sgg.ops.cpu_fast.convolution import fixed_conv, scaled
from sgg.ops.cpu_fast.dense import FixedLinear, compute_dtype, finish, linear

Fixed = TypeVar("Fixed")

# Kept beside the layers, because packed weights can be neither copied nor pickled.
_prepared: WeakKeyDictionary[nn.Module, tuple[object, Any]] = WeakKeyDictionary()


class _Preparing(nn.Module):
    weight: Tensor

    def train(self, mode: bool = True) -> Self:
        if mode:
            _prepared.pop(self, None)
        return super().train(mode)

    def _is_fixed(self, inputs: Tensor) -> bool:
        learns = self.weight.requires_grad
        if torch.is_grad_enabled() and (learns or inputs.requires_grad):
            return False
        return not (learns and self.training) and not torch.compiler.is_compiling()

    def _prepare(
        self, inputs: Tensor, sources: Iterable[Tensor], make: Callable[[], Fixed]
    ) -> Fixed:
        state = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in sources]
        key = (compute_dtype(inputs), inputs.device, state)
        known = _prepared.get(self)
        if known is None or known[0] != key:
            with torch.inference_mode(False), torch.no_grad():
                known = _prepared[self] = (key, make())
        return known[1]


class Linear(_Preparing, nn.Linear):
    def forward(self, rows: Tensor, *, relu: bool = False) -> Tensor:
        if not self._is_fixed(rows):
            return finish(linear(rows, self.weight, self.bias), None, relu)
        fixed = self._prepare(
            rows,
            self.parameters(),
            lambda: FixedLinear.of(self.weight, self.bias, compute_dtype(rows)),
        )
        return fixed(rows, relu=relu)


class Conv2d(_Preparing, nn.Conv2d):
    """Without dilation, and padded with zeros."""

    padding: tuple[int, ...]

    def forward(
        self,
        maps: Tensor,
        *,
        norm: FrozenBatchNorm | None = None,
        onto: Tensor | None = None,
        relu: bool = False,
    ) -> Tensor:
        """Return relu(norm(conv(maps)) + onto). The caller must not read `onto` again."""
        geometry = (self.stride, self.padding)
        if not self._is_fixed(maps) or (onto is not None and onto.requires_grad):
            scale, bias = self._folded(norm)
            outputs = F.conv2d(maps, scaled(self.weight, scale), bias, *geometry, 1, self.groups)
            return finish(outputs, onto, relu)

        def make() -> Callable[..., Tensor]:
            return fixed_conv(self.weight, *self._folded(norm), maps, *geometry, self.groups)

        sources = [*self.parameters(), *(norm.buffers() if norm else ())]
        return self._prepare(maps, sources, make)(maps, onto=onto, relu=relu)

    def _folded(self, norm: FrozenBatchNorm | None) -> tuple[Tensor | None, Tensor | None]:
        if norm is None:
            return None, self.bias
        scale, shift = norm.scale_and_shift()
        return scale, shift if self.bias is None else shift + scale * self.bias


class LSTM(nn.LSTM):
    """Without projections, and starting from zeros."""

    def states(self, packed: PackedSequence) -> PackedSequence:
        rows = packed.data
        if not rows.is_cpu or 4 * len(rows) > self.input_size:
            return self(packed)[0]
        # The CPU kernel rearranges its input weights at every call, which for a few wide rows takes
        # most of its time. So it gets one-hot rows, with each row's product as their weights.
        directions = 1 + self.bidirectional
        weights: list[list[Tensor]] = self.all_weights  # type: ignore[assignment]
        for first_layer in weights[:directions]:
            first_layer[0] = linear(rows, first_layer[0]).t().contiguous()
        zeros = rows.new_zeros(len(weights), int(packed.batch_sizes[0]), self.hidden_size)
        states, *_ = torch.lstm(
            torch.eye(len(rows), dtype=rows.dtype, device=rows.device),
            packed.batch_sizes,
            (zeros, zeros),
            [tensor for layer in weights for tensor in layer],
            *(self.bias, self.num_layers, self.dropout, self.training, self.bidirectional),
        )
        return packed._replace(data=states)
