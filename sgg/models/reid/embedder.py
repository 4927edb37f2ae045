"""The network that embeds a crop. Crops of one identity get similar embeddings."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.backbones.resnet import ResNet, ResNetShape
from sgg.models.layers.norms import BatchNorm
from sgg.runtime.devices import using_device
from sgg.structures.batch import to_device


class Embedder(nn.Module):
    """A ResNet, average pooling, an optional linear layer, and a batch norm with no shift.

    Args:
        shape: the ResNet's depth and widths.
        last_stride: the stride of its last stage. 1 keeps the detail that small crops would lose.
        projection: the width of the linear layer, or 0 for none.
        mean, std: the normalisation of each channel.
        bgr255: whether `mean` and `std` are for BGR from 0 to 255, and not RGB from 0 to 1.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        shape: ResNetShape,
        *,
        last_stride: int,
        projection: int,
        mean: Sequence[float],
        std: Sequence[float],
        bgr255: bool,
    ) -> None:
        super().__init__()
        self.body = ResNet(shape, nn.BatchNorm2d)
        for layer in self.body.stages[-1].modules():
            if isinstance(layer, nn.Conv2d) and layer.stride != (1, 1):
                layer.stride = (last_stride, last_stride)
        pooled = self.body.channels[-1]
        self.width, self._bgr255 = projection or pooled, bgr255
        self.project = nn.Linear(pooled, projection, bias=False) if projection else nn.Identity()
        self.neck = BatchNorm(self.width)
        self.neck.bias.requires_grad_(False)  # so that the embeddings stay centred on the origin
        self.register_buffer("mean", torch.tensor(mean), persistent=False)
        self.register_buffer("std", torch.tensor(std), persistent=False)
        self.body.to(memory_format=torch.channels_last)

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, width) features before and after the norm, for (B, H, W, 3) RGB bytes."""
        values = crops.flip(3).float() if self._bgr255 else crops / 255
        maps = self.body(((values - self.mean) / self.std).permute(0, 3, 1, 2))[-1]
        features = self.project(maps.mean((2, 3), dtype=torch.float32)).float()
        return features, self.neck(features)

    @torch.no_grad()
    def embed(self, crops: Tensor) -> Tensor:
        """Return unit vectors on the CPU, whose cosine compares two crops."""
        with using_device(self.mean.device):
            return F.normalize(self(to_device(crops, self.mean.device))[1]).cpu()
