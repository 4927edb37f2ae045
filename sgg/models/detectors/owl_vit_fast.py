"""OWL-ViT's image tower in the fast setting: fewer tokens in the later layers, and 8-bit products.

tools/calibrate_fast.py makes the `Calibration` that both need.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.io.atomic import atomic_path
from sgg.io.torch_files import check_sums, load_torch_file
from sgg.models.detectors.owl_vit_towers import Block, ImageTower
from sgg.ops.kernels import int8_linear as int8
from sgg.ops.kernels.launch import has_wide_vectors
from sgg.structures.errors import CheckpointError

FORMAT, FORMAT_VERSION = "sgg-fast-setting", 1
FILE_NAME = "fast_setting.pth"  # in the package, and in the folder of any other OWL-ViT
SHIPPED = Path(__file__).parents[1] / FILE_NAME

_NEARNESS = 0.5  # the cosine that two tokens lose by lying a photo's side apart
_SHARPNESS = 50.0  # of the softmax that shares a token out among those it merges into


@dataclass(frozen=True)
class Stage:
    """The tokens that remain from one layer on."""

    layer: int
    candidates: int  # those likeliest to become a detection, which stay as they are
    merged: int  # all the others become this many


@dataclass(frozen=True, eq=False)
class Calibration:
    """What the fast setting has learned about one OWL-ViT."""

    digest: str  # the SHA-256 of that network's weights
    stages: tuple[Stage, ...]
    scorers: dict[int, dict[str, Tensor]]  # the weights of a `TokenScorer`, by its layer
    smoothing: dict[str, Tensor]  # the (2, inputs) centre and gain of each 8-bit layer, by name

    @classmethod
    def read(cls, path: Path) -> Self:
        content = load_torch_file(path)
        with suppress(KeyError, msgspec.ValidationError):
            if isinstance(content, dict) and content["format"] == FORMAT:
                check_sums(path)
                if (version := content["format_version"]) > FORMAT_VERSION:
                    raise CheckpointError(
                        f"{path}: has format version {version}, and this sgg reads up to "
                        f"{FORMAT_VERSION}. Upgrade sgg."
                    )
                stages = msgspec.convert(content["stages"], tuple[Stage, ...])
                return cls(content["digest"], stages, content["scorers"], content["smoothing"])
        raise CheckpointError(
            f"{path}: is not a calibration of the fast setting. Make one with "
            "tools/calibrate_fast.py."
        )

    def write(self, path: Path) -> None:
        with atomic_path(path) as partial, partial.open("wb") as file:
            torch.save({"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}, file)


class TokenScorer(nn.Module):
    """Predicts, from a layer's input, which tokens will end as detections of any name."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.hidden, self.score = nn.Linear(width, hidden), nn.Linear(hidden, 1, bias=False)

    @classmethod
    def of(cls, weights: dict[str, Tensor]) -> Self:
        with torch.device("meta"):
            scorer = cls(*weights["hidden.weight"].shape[::-1])
        scorer.load_state_dict({name: each.float() for name, each in weights.items()}, assign=True)
        return scorer

    def forward(self, tokens: Tensor) -> Tensor:
        return self.score(F.gelu(self.hidden(F.layer_norm(tokens, tokens.shape[-1:]))))[..., 0]


class Int8Linear(nn.Module):
    """A frozen linear layer that computes in 8 bits on a CPU, and as before on other devices.

    Each input channel is centred and rescaled first, as in SmoothQuant (Xiao et al., 2023).
    Otherwise a few large channels would take up the whole range of a token's bytes.
    """

    def __init__(self, plain: nn.Linear, smoothing: Tensor) -> None:
        super().__init__()
        self.plain, self._smoothing = plain, smoothing.float().unbind()

    def forward(self, rows: Tensor) -> Tensor:
        if not rows.is_cpu or torch.compiler.is_compiling():
            return self.plain(rows)
        return int8.int8_linear(rows, *self._packed, *self._smoothing)

    @cached_property
    def _packed(self) -> tuple[Tensor, Tensor]:
        return int8.int8_pack(self.plain.weight, self.plain.bias, *self._smoothing)


class FastImageTower(nn.Module):
    """An `ImageTower` that merges the tokens which are unlikely to become detections.

    Args:
        tower: its linear layers are replaced in place.
        calibration: that of the tower's weights.
        low_precision: whether to compute in 8 bits on an x86 CPU, and in float16 on a GPU.
    """

    def __init__(self, tower: ImageTower, calibration: Calibration, *, low_precision: bool) -> None:
        super().__init__()
        self.tower, self.side, self.low_precision = tower, tower.side, low_precision
        self._stages = {stage.layer: stage for stage in calibration.stages}
        self.scorers = nn.ModuleDict(
            {str(layer): TokenScorer.of(calibration.scorers[layer]) for layer in self._stages}
        )
        self._is_int8 = low_precision and bool(calibration.smoothing) and has_wide_vectors()
        for name, smoothing in calibration.smoothing.items() if self._is_int8 else ():
            tower.set_submodule(name, Int8Linear(tower.get_submodule(name), smoothing))  # type: ignore[arg-type]

    def forward(self, square: Tensor) -> Tensor:
        """Return the rows of `ImageTower.forward` for the tokens that remain."""
        with self._autocast(square.device.type):
            tokens, prior = self.tower.embed(square), self.tower.box_prior
            sizes, bias = tokens.new_ones(len(prior)), None
            for number, layer in enumerate(self.tower.layers):
                if number in self._stages:
                    assert isinstance(layer, Block)
                    patches, sizes, prior = self._reduce(number, layer, tokens[1:], sizes, prior)
                    tokens = torch.cat([tokens[:1], patches])
                    # A token draws the attention of all that it stands for (Bolya et al., 2023).
                    bias = F.pad(sizes.log(), (1, 0))
                tokens = layer(tokens, bias=bias)
            return self.tower.predict(tokens, prior)

    def _autocast(self, device: str) -> torch.autocast:
        """Return the context of the layers. A half precision that the caller chose stays."""
        if device == "cpu" and self._is_int8:
            return torch.autocast(device, enabled=False)
        if torch.is_autocast_enabled(device):
            return torch.autocast(device, torch.get_autocast_dtype(device))
        return torch.autocast(device, torch.float16, self.low_precision and device != "cpu")

    def _reduce(
        self, number: int, layer: Block, patches: Tensor, sizes: Tensor, prior: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the remaining tokens, the number of patches in each, and their box priors.

        The candidates come first. Merging into them as well would blur their boxes and labels.
        """
        stage = self._stages[number]
        earlier = [each.candidates for each in self._stages.values() if each.layer < number]
        count = min(earlier, default=len(patches))
        with torch.autocast(patches.device.type, enabled=False):
            ranked = self.scorers[str(number)](patches[:count]).topk(count).indices
            order = torch.cat([ranked, torch.arange(count, len(patches), device=ranked.device)])
            kept, others = order[: stage.candidates], order[stage.candidates :]
            keys = layer.k_proj(layer.layer_norm1(patches[others]))
            anchors, shares = merge(keys, prior[others, :2].sigmoid(), stage.merged)
            weights = shares * sizes[others]
            merged_sizes = weights.sum(1)
            merged = weights @ patches[others] / merged_sizes[:, None]
        return (
            torch.cat([patches[kept], merged]),
            torch.cat([sizes[kept], merged_sizes]),
            prior[torch.cat([kept, others[anchors]])],
        )


def merge(keys: Tensor, centres: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `count` of T tokens as anchors, and the (count, T) share of each token in each anchor.

    The anchors are the tokens least like any earlier one, by their attention `keys` and their
    `centres` in the photo. The shares are soft, so that rounding cannot move a whole token.
    """
    directions = F.normalize(keys - keys.mean(0), dim=1)
    distances = (centres[:, None] - centres).square().sum(2).sqrt()
    likeness = directions @ directions.t() - _NEARNESS * distances
    rows = torch.arange(len(keys), device=keys.device)
    redundancy = likeness.masked_fill(rows[:, None] <= rows, -2).amax(1)
    anchors = redundancy.topk(count, largest=False).indices
    # The floor keeps out denormal numbers, on which a CPU is slow.
    shares = (_SHARPNESS * likeness[anchors]).softmax(0).clamp(min=1e-20)
    is_anchor = anchors[:, None] == rows
    return anchors, torch.where(is_anchor.any(0), is_anchor.float(), shares)


def int8_layers(tower: ImageTower) -> Iterator[tuple[str, nn.Linear]]:
    """Yield the layers that can compute in 8 bits, by name. The heads stay in float32."""
    for name, layer in tower.named_modules():
        is_wanted = name.startswith(("patch_embedding", "layers."))
        if is_wanted and isinstance(layer, nn.Linear) and int8.takes(layer.weight):
            yield name, layer
