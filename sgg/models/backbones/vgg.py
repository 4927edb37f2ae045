"""The convolutions of VGG-16."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.layers.common import Conv2d

# Each stage's layers, and its share of the width. Max pooling comes between the stages.
_STAGES = {(0, 2): 1 / 8, (5, 7): 1 / 4, (10, 12, 14): 1 / 2, (17, 19, 21): 1, (24, 26, 28): 1}


class VGGBackbone(nn.Module):
    """VGG-16's one map. Each layer is named by its position in torchvision's `features`."""

    strides = (16,)

    def __init__(self, channels: int = 512) -> None:
        super().__init__()
        self.channels = channels
        self.body = nn.ModuleDict()
        inputs = 3
        for layers, share in _STAGES.items():
            for position in layers:
                conv = Conv2d(inputs, max(round(channels * share), 1), 3, padding=1)
                nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
                self.body[str(position)] = conv
                inputs = conv.out_channels

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = pixels.contiguous(memory_format=torch.channels_last)
        for stage, layers in enumerate(_STAGES):
            if stage:
                # A strip of under 16 pixels keeps one row.
                maps = F.max_pool2d(maps, 2, ceil_mode=any(side < 2 for side in maps.shape[2:]))
            for position in layers:
                maps = self.body[str(position)](maps, relu=True)
        return [maps.float()]
