"""The convolutions of VGG-16."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.layers.common import Conv2d

_STAGES = ((2, 1 / 8), (2, 1 / 4), (3, 1 / 2), (3, 1), (3, 1))  # layers, and share of the width


class VGGBackbone(nn.Module):
    """Gives one map. Each layer is named by its position in torchvision's `vgg16().features`."""

    strides = (16,)

    def __init__(self, channels: int = 512) -> None:
        super().__init__()
        self.channels = channels
        self.body = nn.ModuleDict()
        self._after_a_pool = set()
        inputs, position = 3, 0
        for layers, share in _STAGES:
            if position:
                position += 1
                self._after_a_pool.add(str(position))
            for _ in range(layers):
                conv = Conv2d(inputs, max(round(channels * share), 1), 3, padding=1)
                nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
                self.body[str(position)] = conv
                inputs, position = conv.out_channels, position + 2

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = pixels.contiguous(memory_format=torch.channels_last)
        for name, conv in self.body.items():
            if name in self._after_a_pool:
                # A strip of under 16 pixels keeps one row.
                maps = F.max_pool2d(maps, 2, ceil_mode=min(maps.shape[2:]) < 2)
            maps = conv(maps, relu=True)
        return [maps.float()]
