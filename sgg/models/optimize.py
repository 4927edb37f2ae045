"""Runs a hub detector on this package's layers, which compute the same and are faster."""

import logging
import re
from typing import Any

import torch
from torch import Tensor, nn

from sgg.models.backbones.resnet import ResNet, ResNetShape
from sgg.models.layers.fused import Linear

logger = logging.getLogger(__name__)

_DEPTHS = {"resnet50": 50, "resnet101": 101}
_EPSILON = 1e-5  # of the frozen batch norms of `transformers`; ours have none
_RENAMED = {
    r"^conv1": "stem.conv",
    r"^bn1": "stem.norm",
    r"^layer(\d)": lambda found: f"stages.{int(found[1]) - 1}",
    r"conv(\d)": lambda found: f"convs.{int(found[1]) - 1}.conv",
    r"bn(\d)": lambda found: f"convs.{int(found[1]) - 1}.norm",
    r"downsample\.0": "shortcut.conv",
    r"downsample\.1": "shortcut.norm",
}


def tune(model: Any, dtype: torch.dtype) -> None:
    """Only a backbone computes in `dtype`: in DETR's transformer, half precision moves boxes."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
    config = getattr(model.config, "backbone_config", None)
    depth = _DEPTHS.get(getattr(config, "backbone", ""))
    if model.config.model_type == "detr" and depth and _gives_plain_stages(config):
        encoder = model.model.backbone
        encoder.model = _Backbone(encoder.model.state_dict(), depth, dtype)
    elif dtype is not torch.float32:
        logger.warning("Of the hub's detectors only DETR is halved. This one runs in float32.")


def _gives_plain_stages(config: Any) -> bool:
    return config.output_stride is None and list(config.out_indices) == [1, 2, 3, 4]


class _Backbone(nn.Module):
    def __init__(self, tensors: dict[str, Tensor], depth: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        with torch.device("meta"):
            self.body = ResNet(ResNetShape(depth, stride_in_1x1=False))
        self.body.load_state_dict(
            {
                _our_name(name): tensor + _EPSILON if name.endswith("running_var") else tensor
                for name, tensor in tensors.items()
            },
            assign=True,
        )

    def forward(self, pixels: Tensor) -> list[Tensor]:
        half_precision = self._dtype is not torch.float32
        with torch.autocast(
            pixels.device.type, self._dtype if half_precision else None, half_precision
        ):
            return [self.body(pixels)[-1].float()]  # DETR reads the last stage alone


def _our_name(name: str) -> str:
    for pattern, ours in _RENAMED.items():
        name = re.sub(pattern, ours, name)  # type: ignore[call-overload]
    return name
