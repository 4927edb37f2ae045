"""`optimize_for_cpu`, which gives a model's plain torch layers faster kernels."""

import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from sgg.models.backbones.resnet import ResNet, ResNetShape, torchvision_name
from sgg.models.layers.common import Conv2d
from sgg.models.layers.norms import FrozenBatchNorm, with_epsilon
from sgg.ops.cpu_fast.convolution import fixed_conv
from sgg.ops.cpu_fast.dense import FixedLinear, compute_dtype, linear

logger = logging.getLogger(__name__)


def optimize_for_cpu(model: nn.Module, *, frozen: Iterable[nn.Module] | None = None) -> None:
    """Give the linear, convolutional and LSTM layers of `model` faster kernels, in place.

    Types, parameters and `state_dict` keys stay as they are, and results differ only by rounding.
    A layer whose class has its own `forward` is left alone. Under `torch.compile` and
    `torch.export`, every layer runs its plain `forward`.

    A frozen layer packs its weights at its first call without a gradient, and on a GPU keeps them
    folded and cast. It notices `load_state_dict`, `to` and in-place operations, but not a write
    through `.data`. After such a write, call this function again.

    Args:
        model: any module.
        frozen: the submodules whose weights no longer change. The default is the whole model.
            The other layers keep no copy of their weights, so they can be trained in any way.
    """
    parts = [model] if frozen is None else frozen
    frozen_layers = {layer for part in parts for layer in part.modules()}
    for layer in model.modules():
        cls = _FAST_FORWARDS.get(type(layer).forward)
        if cls and isinstance(vars(layer).get("forward"), _FastForward | None):
            layer.forward = cls(layer, layer in frozen_layers)


@contextmanager
def frozen_weights(model: nn.Module) -> Iterator[None]:
    """Treat every optimised layer of `model` as frozen inside the block, as validation may."""
    forwards = (layer.forward for layer in model.modules())
    trained = [each for each in forwards if isinstance(each, _FastForward) and not each.frozen]
    for forward in trained:
        forward.frozen = True
    try:
        yield
    finally:
        for forward in trained:
            forward.frozen, forward.packed = False, None


class _FastForward:
    """Base of the replacements for one layer's `forward`."""

    def __init__(self, layer: nn.Module, frozen: bool) -> None:
        self._layer: Any = weakref.ref(layer)  # a cycle would keep a dropped model in memory
        self.frozen = frozen
        self.packed: tuple[object, Any] | None = None  # a key, and the kernel that was made for it

    def __reduce__(self) -> tuple[Any, ...]:
        # Packed weights can be neither copied nor pickled.
        return type(self), (self._layer(), self.frozen)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer, result = self._layer(), None
        if len(args) == 1 and not torch.compiler.is_compiling():
            result = self._run(layer, *args, **kwargs)
        return type(layer).forward(layer, *args, **kwargs) if result is None else result

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        """Return the layer's output, or None to leave this call to its plain `forward`."""
        raise NotImplementedError

    def _kernel(self, inputs: Tensor, make: Callable[[], Any], *buffers: Tensor) -> Any:
        """Return the cached result of `make`, or None if the layer cannot use packed weights."""
        layer, needs_grad = self._layer(), torch.is_grad_enabled()
        sources = [tensor for tensor in (layer.weight, layer.bias) if tensor is not None]
        # Weight norm and pruning compute the weight anew at each call.
        if not self.frozen or not all(isinstance(tensor, nn.Parameter) for tensor in sources):
            return None
        if (needs_grad or layer.training) and any(tensor.requires_grad for tensor in sources):
            self.packed = None  # a fused optimizer's step does not show in the versions
            return None
        if needs_grad and inputs.requires_grad:
            return None
        state = [
            (t.data_ptr(), 0 if t.is_inference() else t._version) for t in (*sources, *buffers)
        ]
        key = (compute_dtype(inputs), inputs.device, state)
        if (packed := self.packed) is None or packed[0] != key:
            with torch.inference_mode(False), torch.no_grad():
                packed = self.packed = (key, make())
        return packed[1]


class _FastLinear(_FastForward):
    def _run(self, layer: nn.Linear, rows: Tensor) -> Tensor:
        weights = (layer.weight, layer.bias)
        kernel = self._kernel(rows, lambda: FixedLinear.of(*weights, compute_dtype(rows)))
        return kernel(rows) if kernel else linear(rows, *weights)


class _FastConv2d(_FastForward):
    def _run(
        self,
        layer: Any,
        maps: Tensor,
        norm: FrozenBatchNorm | None = None,
        residual: Tensor | None = None,
        relu: bool = False,
    ) -> Tensor | None:
        def make() -> Callable[..., Tensor]:
            scale, bias = (None, layer.bias) if norm is None else norm.scale_and_shift(layer.bias)
            return fixed_conv(layer, scale, bias, maps)

        if residual is not None and residual.requires_grad:
            return None
        kernel = self._kernel(maps, make, *(norm.buffers() if norm else ()))
        return kernel(maps, residual, relu) if kernel else None


class _FastTorchConv2d(_FastConv2d):
    def _run(self, layer: Any, maps: Tensor, *_: Any, **__: Any) -> Tensor | None:
        # The kernels give channels-last maps, which the caller expects only for such an input.
        suits = maps.is_contiguous(memory_format=torch.channels_last) and not maps.is_contiguous()
        suits &= layer.dilation == (1, 1) and layer.padding_mode == "zeros"
        return super()._run(layer, maps) if suits and isinstance(layer.padding, tuple) else None


class _FastLSTM(_FastForward):
    """An LSTM `forward` for a few wide rows.

    The CPU kernel rearranges its input weights at every call, which then dominates. So it gets
    one-hot rows, with each row's product as their weights.
    """

    def _run(self, layer: Any, packed: Any, hx: object = None) -> Any:
        if not isinstance(packed, PackedSequence) or hx is not None or layer.proj_size:
            return None
        rows, weights = packed.data, layer.all_weights
        if not rows.is_cpu or 4 * len(rows) > layer.input_size or torch.is_autocast_enabled("cpu"):
            return None
        for first_layer in weights[: 1 + layer.bidirectional]:
            first_layer[0] = linear(rows, first_layer[0]).t().contiguous()
        zeros = rows.new_zeros(len(weights), int(packed.batch_sizes[0]), layer.hidden_size)
        states, *last = torch.lstm(
            torch.eye(len(rows), dtype=rows.dtype, device=rows.device),
            packed.batch_sizes,
            (zeros, zeros),
            [tensor for own in weights for tensor in own],
            *(layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional),
        )
        return packed._replace(data=states), layer.permute_hidden((*last,), packed.unsorted_indices)


_FAST_FORWARDS: dict[object, type[_FastForward]] = {
    nn.Linear.forward: _FastLinear,
    nn.Conv2d.forward: _FastTorchConv2d,
    Conv2d.forward: _FastConv2d,
    nn.LSTM.forward: _FastLSTM,
}

_DEPTHS = {"resnet50": 50, "resnet101": 101}


def optimize_hub_detector(model: Any, dtype: torch.dtype) -> None:
    """Apply `optimize_for_cpu` to a `transformers` detector, giving DETR our ResNet first.

    Only that backbone computes in `dtype`: in DETR's transformer, half precision moves boxes.
    """
    config = getattr(model.config, "backbone_config", None)
    depth = _DEPTHS.get(getattr(config, "backbone", ""))
    if model.config.model_type == "detr" and depth and _gives_plain_stages(config):
        encoder = model.model.backbone
        encoder.model = _DetrBackbone(encoder.model.state_dict(), depth, dtype)
    elif dtype is not torch.float32:
        logger.warning("Only DETR supports half precision. This hub detector runs in float32.")
    optimize_for_cpu(model)


def _gives_plain_stages(config: Any) -> bool:
    return config.output_stride is None and list(config.out_indices) == [1, 2, 3, 4]


class _DetrBackbone(nn.Module):
    def __init__(self, tensors: dict[str, Tensor], depth: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        with torch.device("meta"):
            self.body = ResNet(ResNetShape(depth, stride_in_1x1=False))
        ours = {torchvision_name(name): name for name in self.body.state_dict()}
        renamed = {ours.get(name, name): tensor for name, tensor in with_epsilon(tensors).items()}
        self.body.load_state_dict(renamed, assign=True)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        is_half = self._dtype is not torch.float32
        with torch.autocast(pixels.device.type, self._dtype if is_half else None, is_half):
            return [self.body(pixels)[-1].float()]  # DETR reads the last stage alone
