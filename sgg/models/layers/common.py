"""Small layers and initialisers that several models share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sgg.models.layers.norms import FrozenBatchNorm
from sgg.ops.cpu_fast.convolution import finish, scaled
from sgg.structures.registry import WithOptions

Layer = TypeVar("Layer", bound=nn.Linear | nn.Conv2d)
NameKind = Literal["objects", "predicates", "attributes"]  # the lists of a `Vocabulary`
# For options.
Width = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, le=1)]


class Configurable(nn.Module):
    """Base of the parts that a config builds: detectors, heads and debiasing methods.

    Args:
        setup: what the model tells this kind of part.
        options: an instance of the part's `Options`.
    """

    NoOptions = WithOptions.NoOptions
    Options: ClassVar[type[Any]] = NoOptions  # a frozen dataclass, filled from the config

    def __init__(self, setup: Any, options: Any) -> None:
        super().__init__()
        self.setup = setup
        self.options = options


@contextmanager
def without_weights() -> Iterator[None]:
    """Build layers on the meta device inside the block, for weights that will be loaded."""
    with torch.device("meta"), _SkipNormalInit():
        yield


class _SkipNormalInit(TorchFunctionMode):
    """On the meta device `normal_` does nothing, but imports torch._dynamo and sympy to do it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.init.normal_, Tensor.normal_):
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return func(*args, **(kwargs or {}))


def uniform_init(layer: Layer) -> Layer:
    """Return the layer with Kaiming-uniform weights and a zero bias."""
    nn.init.kaiming_uniform_(layer.weight, a=1)
    return _zero_bias(layer)


def normal_init(layer: Layer, std: float) -> Layer:
    """Return the layer with normal weights and a zero bias."""
    nn.init.normal_(layer.weight, std=std)
    return _zero_bias(layer)


def xavier_init(layer: Layer) -> Layer:
    """Return the layer with Xavier-normal weights and a zero bias."""
    nn.init.xavier_normal_(layer.weight)
    return _zero_bias(layer)


def _zero_bias(layer: Layer) -> Layer:
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def widening(inputs: int, outputs: int) -> nn.Module:
    """Return a linear layer, or none if the widths agree."""
    return nn.Identity() if inputs == outputs else xavier_init(nn.Linear(inputs, outputs))


def highway_state(memory: Tensor, output_gate: Tensor, highway: Tensor, bypass: Tensor) -> Tensor:
    """Return an LSTM's output, mixed with a `bypass` of its input. The gates are logits."""
    highway = highway.sigmoid()
    return highway * (output_gate.sigmoid() * memory.tanh()) + (1 - highway) * bypass


class Conv2d(nn.Conv2d):
    """A convolution that is called with the norm, residual and ReLU that follow it.

    That lets `optimize_for_cpu` fuse them. It has no dilation, and pads with zeros.
    """

    def forward(
        self,
        maps: Tensor,
        *,
        norm: FrozenBatchNorm | None = None,
        residual: Tensor | None = None,
        relu: bool = False,
    ) -> Tensor:
        """Return relu(norm(conv(maps)) + residual). The caller must not read `residual` again."""
        scale, bias = (None, self.bias) if norm is None else norm.scale_and_shift(self.bias)
        return finish(self._conv_forward(maps, scaled(self.weight, scale), bias), residual, relu)


class PerClassLinear(nn.Linear):
    """A linear layer whose outputs are classes, so that fine-tuning matches its rows by name.

    Args:
        width: the size of each input.
        classes: the number of classes, with the background, which comes first.
        kind: which names they have: "objects", "predicates" or "attributes".
        rows: the outputs for each class.
        bias: whether it has a bias.
    """

    def __init__(
        self, width: int, classes: int, kind: NameKind, rows: int = 1, *, bias: bool = True
    ) -> None:
        super().__init__(width, classes * rows, bias)
        self.kind = kind


def linear_terms(layer: nn.Linear, *parts: Tensor) -> list[Tensor]:
    """Return a term for each part. Their sum is `layer` on the parts laid side by side.

    The parts may differ in their rows, so a term is computed once however often it is added.
    """
    widths = [part.shape[-1] for part in parts]
    for_first, *for_others = layer.weight.split(widths, dim=1)
    # The layer's own kernel is so much faster than one on a slice that a few zeros cost less.
    if widths[0] >= 0.9 * layer.in_features:
        first = layer(F.pad(parts[0], (0, sum(widths[1:]))))
    else:
        first = F.linear(parts[0], for_first, layer.bias)
    return [first, *map(F.linear, parts[1:], for_others)]


class PairLinear(nn.Linear):
    """A linear layer on [subject; object], computed once an object instead of once a pair."""

    def ends(self, roles: Tensor) -> Tensor:
        """Map (N, in) [as subject; as object] to the (2, N, out) terms that `join` adds up."""
        return torch.stack(linear_terms(self, *roles.chunk(2, dim=1)))

    @staticmethod
    def join(ends: Tensor, pairs: Tensor) -> Tensor:
        return ends[0].index_select(0, pairs[:, 0]).add_(ends[1].index_select(0, pairs[:, 1]))


class RunningMean(nn.Module):
    """An exponential average of the rows seen in training."""

    DECAY = 0.9995
    CONVERGED = 1_000_000  # an update count at which the correction is exactly 1
    total: Tensor
    updates: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(width))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    @torch.no_grad()
    def update(self, rows: Tensor) -> None:
        # With no rows the mean stands in for itself, so that every process counts the same updates.
        observed = rows.float().mean(0) if len(rows) else self.mean
        self.total.mul_(self.DECAY).add_(observed, alpha=1 - self.DECAY)
        self.updates += 1

    @property
    def mean(self) -> Tensor:
        # The total starts at zero, so after 200 updates it holds only a tenth of the mean.
        weight = -torch.expm1(self.updates.clamp(min=1) * math.log(self.DECAY))
        return self.total / weight


class OriginalMark(nn.Module):
    """A saved flag: reproduce a bug of the original's that these weights were trained with.

    It outlasts fine-tuning. `forced` overrides what is loaded, and the test report prints `note`
    while the flag is set.
    """

    flag: Tensor

    def __init__(self, forced: bool | None = None, note: str = "") -> None:
        super().__init__()
        self.note = note
        self.forced = forced
        self.is_set = bool(forced)  # a copy on the host, where reading it costs no wait
        self.register_buffer("flag", torch.tensor(int(self.is_set)))
        self.register_load_state_dict_post_hook(OriginalMark._settle)

    def _settle(self, _unmatched_keys: object) -> None:
        self.is_set = bool(self.flag) if self.forced is None else self.forced
        self.flag = torch.full_like(self.flag, self.is_set)


def mean_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return the mean cross-entropy of the rows; 0, and still differentiable, if there is none."""
    total = F.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=smoothing)
    return total / max(len(labels), 1)
