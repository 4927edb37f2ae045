"""A frozen image network from the Hugging Face hub: one of timm's, or of `transformers`."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.io.hub import hub_file
from sgg.models.pretrained import (
    HubWeights,
    hub_config,
    load_pretrained,
    mapped_weights,
    quiet_transformers,
)
from sgg.ops.permutation import seeded
from sgg.structures.batch import constant
from sgg.structures.errors import CheckpointError, list_some

_STRIDE = 16
_MULTIPLE = 32  # the stride of a convolutional network's last stage
_STAGES = 3  # of such a network, the last ones: strides 8, 16 and 32


@dataclass(frozen=True, eq=False)
class _Network:
    """A loaded network. It is not a module, so it is neither saved nor put into training mode."""

    module: nn.Module
    maps_of: Callable[[Tensor], Sequence[Tensor]]
    patch: int  # the side of a transformer's patch
    mean: Sequence[float]
    std: Sequence[float]


class HubBackbone(nn.Module):
    """A frozen hub network that gives one map, with its last stages side by side."""

    strides = (_STRIDE,)
    projection: Tensor | None

    def __init__(self, repo: str, max_channels: int) -> None:
        super().__init__()
        self.weights = HubWeights(repo)
        card = hub_config(repo)
        # Loading may draw random numbers, and how many must not change a seeded run.
        with torch.random.fork_rng(devices=[]):
            self._network = _timm(repo, card) if "architecture" in card else _transformers(repo)
        self._network.module.eval().requires_grad_(False)
        with _as_backbone(repo):
            width = self._stages(torch.zeros(3, 2 * _MULTIPLE, 3 * _MULTIPLE)).shape[2]
        self.channels = min(width, max_channels)
        projection = None
        if width > self.channels:
            # A random orthogonal one nearly keeps the angles between features, and needs no data.
            empty = torch.empty(self.channels, width)
            projection = nn.init.orthogonal_(empty, generator=seeded(0)).contiguous()
        self.register_buffer("projection", projection)

    @property
    def network(self) -> nn.Module:
        return self._network.module

    def forward(self, photos: Sequence[Tensor]) -> Tensor:
        """Return the padded maps of (3, h, w) RGB images from 0 to 1.

        Each goes through alone, because a transformer would attend to the batch's padding.
        """
        if next(self.network.parameters()).device != photos[0].device:
            self.network.to(photos[0].device)
        each = [self._stages(photo) for photo in photos]
        if self.projection is not None:
            each = [F.linear(features, self.projection) for features in each]
        rows, columns = (max(features.shape[axis] for features in each) for axis in (0, 1))
        padded = [F.pad(m, (0, 0, 0, columns - m.shape[1], 0, rows - m.shape[0])) for m in each]
        return torch.stack(padded).float().permute(0, 3, 1, 2)

    def _stages(self, photo: Tensor) -> Tensor:
        """Return the (rows, columns, width) features of one image."""
        network = self._network
        mean, std = constant([network.mean, network.std], photo)[..., None, None]
        below, beside = ((n + _MULTIPLE - 1) // _MULTIPLE * _MULTIPLE - n for n in photo.shape[1:])
        pixels = F.pad((photo - mean) / std, (0, beside, 0, below))[None]
        grid = [side // _STRIDE for side in pixels.shape[2:]]
        # Whatever its size, a patch then covers one cell of the map.
        pixels = _resized(pixels, [cells * network.patch for cells in grid])
        stages = [
            _resized(each.float(), grid)[0].permute(1, 2, 0) for each in network.maps_of(pixels)
        ]
        return torch.cat([F.layer_norm(stage, stage.shape[2:]) for stage in stages], 2)


def _resized(maps: Tensor, size: list[int]) -> Tensor:
    return maps if list(maps.shape[2:]) == size else F.interpolate(maps, size, mode="bilinear")


def _timm(repo: str, card: dict[str, Any]) -> _Network:
    import timm

    tensors = mapped_weights(repo)
    with _as_backbone(repo):
        arguments = {"num_classes": card.get("num_classes"), **card.get("model_args", {})}
        model: Any = timm.create_model(card["architecture"], **arguments)
        is_staged = len({stage["reduction"] for stage in model.feature_info}) > 1
        if not is_staged:
            model = timm.create_model(card["architecture"], **arguments, dynamic_img_size=True)
        model.load_state_dict(tensors)
        stages = model.feature_info[-_STAGES if is_staged else -1 :]
        options = {"indices": len(stages), "norm": True, "intermediates_only": True}
        maps_of, colours = partial(model.forward_intermediates, **options), card["pretrained_cfg"]
        patch = _STRIDE if is_staged else stages[0]["reduction"]
        return _Network(model, maps_of, patch, colours["mean"], colours["std"])


def _transformers(repo: str) -> _Network:
    import transformers

    config = load_pretrained("AutoConfig", repo)
    colours = hub_file(repo, "preprocessor_config.json")
    with _as_backbone(repo), quiet_transformers():
        if type(config) not in transformers.MODEL_FOR_BACKBONE_MAPPING:
            raise ValueError(f"transformers offers no {config.model_type} as one")
        is_staged = hasattr(config, "depths")
        config.out_features = config.stage_names[-_STAGES if is_staged else -1 :]
        model, report = transformers.MODEL_FOR_BACKBONE_MAPPING[type(config)].from_pretrained(
            repo, config=config, output_loading_info=True, dtype=torch.float32
        )
        # A backbone adds a norm to each stage that it gives out, which starts as a plain one.
        if missing := sorted(k for k in report["missing_keys"] if "hidden_states_norms" not in k):
            raise ValueError(f"it has no weights for {list_some(missing)}")
        processing = json.loads(colours.read_bytes())
        return _Network(
            model,
            lambda pixels: model(pixels).feature_maps,
            _STRIDE if is_staged else config.patch_size,
            processing["image_mean"],
            processing["image_std"],
        )


@contextmanager
def _as_backbone(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each family of networks has its own way to refuse
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise CheckpointError(
            f"{repo}: cannot serve as a backbone ({cause}). Name one that takes images of any "
            "size, such as facebook/dinov2-small or timm/resnet50.a1_in1k."
        ) from error
