"""ResNet and ResNeXt bodies, and the feature pyramid (FPN) over them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.layers.common import Conv2d, uniform_init
from sgg.models.layers.norms import FrozenBatchNorm
from sgg.ops.cpu_fast import memory
from sgg.ops.cpu_fast.convolution import finish

MakeNorm = Callable[[int], nn.Module]

# Depth to blocks per stage. Below 50, blocks have two 3x3 convolutions and no bottleneck.
STAGE_BLOCKS = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


@dataclass(frozen=True)
class ResNetShape:
    """The depth and widths of a ResNet. The widths are the first stage's, and then double."""

    depth: int
    stem_channels: int = 64
    out_channels: int = 256
    groups: int = 1
    width_per_group: int = 64
    stride_in_1x1: bool = True


class ConvNorm(nn.Module):
    """A convolution and its norm, with an optional residual and ReLU."""

    def __init__(
        self, inputs: int, outputs: int, size: int, norm: MakeNorm, stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        self.conv = uniform_init(
            Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        )
        self.norm = norm(outputs)

    def forward(self, maps: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
        if isinstance(self.norm, FrozenBatchNorm):
            return self.conv(maps, norm=self.norm, residual=residual, relu=relu)
        return finish(self.norm(self.conv(maps)), residual, relu)


class ResidualBlock(nn.Module):
    """A basic or bottleneck block."""

    def __init__(
        self, shape: ResNetShape, stage: int, inputs: int, stride: int, norm: MakeNorm
    ) -> None:
        super().__init__()
        outputs = shape.out_channels << stage
        inner = (shape.groups * shape.width_per_group) << stage
        if shape.depth < 50:
            convs = [
                ConvNorm(inputs, outputs, 3, norm, stride),
                ConvNorm(outputs, outputs, 3, norm),
            ]
        else:
            first, second = (stride, 1) if shape.stride_in_1x1 else (1, stride)
            convs = [
                ConvNorm(inputs, inner, 1, norm, first),
                ConvNorm(inner, inner, 3, norm, second, shape.groups),
                ConvNorm(inner, outputs, 1, norm),
            ]
        self.convs = nn.ModuleList(convs)
        reshapes = inputs != outputs or stride != 1
        self.shortcut = ConvNorm(inputs, outputs, 1, norm, stride) if reshapes else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        """Return the output. Without a gradient or a shortcut layer, this overwrites `maps`."""
        *early, last = self.convs
        hidden = maps
        for conv in early:
            hidden = conv(hidden, relu=True)
        return last(hidden, residual=self.shortcut(maps), relu=True)


class ResNet(nn.Module):
    """A ResNet body, which gives maps of stride 4, 8, 16 and 32.

    `frozen` counts the stem and the stages after it.
    """

    def __init__(self, shape: ResNetShape, norm: MakeNorm = FrozenBatchNorm, frozen: int = 0):
        super().__init__()
        self.stem = ConvNorm(3, shape.stem_channels, 7, norm, stride=2)
        self.channels = tuple(shape.out_channels << stage for stage in range(4))
        self.stages = nn.ModuleList()
        inputs = shape.stem_channels
        for stage, count in enumerate(STAGE_BLOCKS[shape.depth]):
            blocks = [ResidualBlock(shape, stage, inputs, 2 if stage else 1, norm)]
            inputs = self.channels[stage]
            blocks += [ResidualBlock(shape, stage, inputs, 1, norm) for _ in range(count - 1)]
            self.stages.append(nn.Sequential(*blocks))
        for part in [self.stem, *self.stages][: max(frozen, 0)]:
            part.requires_grad_(False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = F.max_pool2d(self.stem(pixels, relu=True), 3, stride=2, padding=1)
        outputs = []
        for stage in self.stages:
            maps = stage(maps)
            outputs.append(maps)
        return outputs


def torchvision_name(name: str) -> str:
    """Return the name that torchvision and timm give to a tensor of `ResNet.state_dict()`."""
    *place, layer, tensor = name.split(".")
    kind = "conv" if layer == "conv" else "bn"
    if place == ["stem"]:
        return f"{kind}1.{tensor}"
    _, stage, block, part, *index = place
    own = f"{kind}{int(index[0]) + 1}" if part == "convs" else f"downsample.{int(kind == 'bn')}"
    return f"layer{int(stage) + 1}.{block}.{own}.{tensor}"


class PyramidBackbone(nn.Module):
    """A feature pyramid over a ResNet: five maps of `channels` channels each, finest first."""

    strides = (4, 8, 16, 32, 64)

    def __init__(self, body: ResNet, channels: int, *, relu: bool = False) -> None:
        super().__init__()
        self.body = body
        self.channels = channels
        self.lateral = nn.ModuleList(
            uniform_init(Conv2d(inputs, channels, 1)) for inputs in body.channels
        )
        self.output = nn.ModuleList(
            uniform_init(Conv2d(channels, channels, 3, padding=1)) for _ in body.channels
        )
        self.relu = relu

    def forward(self, pixels: Tensor) -> list[Tensor]:
        stages = self.body(pixels.contiguous(memory_format=torch.channels_last))
        pyramid: list[Tensor] = []
        above = None
        for lateral, output in zip(reversed(self.lateral), reversed(self.output), strict=True):
            stage = stages.pop()
            if above is not None:
                above = F.interpolate(above, size=stage.shape[2:], mode="nearest")
            if above is not None and self.relu:
                above = above + lateral(stage, relu=True)
            else:
                above = lateral(stage, residual=above, relu=self.relu)
            # ROIAlign reads float32, many times over.
            pyramid.insert(0, memory.as_maps(output(above, relu=self.relu), torch.float32))
        return [*pyramid, pyramid[-1][:, :, ::2, ::2]]
