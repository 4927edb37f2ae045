"""The appearance and layout of pairs. This is most of a relation model's arithmetic."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.features.geometry import box_masks
from sgg.models.features.pooling import BlockMLP, Pooler
from sgg.models.layers.common import Conv2d, normal_init
from sgg.models.layers.norms import BatchNorm
from sgg.models.outputs import Objects
from sgg.ops.boxes import enclose

_PAIRS_IN_CACHE = 32  # whose first layer of masks fits a CPU's cache


class MaskLayout(nn.Module):
    """Convolutions that turn a pair's two boxes, drawn as masks, into a (channels, r, r) block."""

    def __init__(self, channels: int, resolution: int) -> None:
        super().__init__()
        self.side = 4 * resolution - 1
        self.conv1 = nn.Conv2d(2, channels // 2, 7, stride=2, padding=3)
        self.norm1 = BatchNorm(channels // 2, momentum=0.01)
        self.conv2 = Conv2d(channels // 2, channels, 3, padding=1)
        self.norm2 = BatchNorm(channels, momentum=0.01)

    def forward(self, objects: Objects, pairs: Tensor) -> Tensor:
        # A mask does not depend on its partner, so each role's filter runs once an object.
        masks = box_masks(objects, self.side)[:, None]
        for_subject, for_object = self.conv1.weight.split(1, dim=1)
        as_subject = self._filter(masks, for_subject, self.conv1.bias)
        as_object = self._filter(masks, for_object, None)

        def pooled(part: Tensor) -> Tensor:
            hidden = as_subject.index_select(0, part[:, 0])
            hidden = hidden.add_(as_object.index_select(0, part[:, 1])).relu_()
            return F.max_pool2d(self.norm1(hidden.permute(0, 3, 1, 2)), 3, stride=2, padding=1)

        if self.training or not pairs.is_cpu or torch.compiler.is_exporting():
            hidden = pooled(pairs)
        else:
            hidden = torch.cat([pooled(part) for part in pairs.split(_PAIRS_IN_CACHE)])
        return self.norm2(self.conv2(hidden, relu=True))

    def _filter(self, masks: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return (N, H, W, C). Writing in place to a permuted view would slow the gradient."""
        filtered = F.conv2d(masks, weight, bias, self.conv1.stride, self.conv1.padding)
        return filtered.permute(0, 2, 3, 1).contiguous()


class UnionFeatures(nn.Module):
    """The appearance of each pair's union box, with the layout of its two boxes.

    With `separate_layout`, the layout is a feature of its own. With `twin`, half the width comes
    from a second set of layers, for attributes.
    """

    def __init__(
        self,
        pooler: Pooler,
        channels: int,
        width: int,
        *,
        all_levels: bool,
        separate_layout: bool,
        twin: bool = False,
    ) -> None:
        super().__init__()
        self.pooler = pooler
        levels = len(pooler.scales) if all_levels else 1
        block, outputs = channels * pooler.resolution**2, width // 2 if twin else width
        self.reduce = _reduction(levels, channels)
        self.mlp = BlockMLP(block, width, outputs)
        self.attribute_reduce = _reduction(levels, channels) if twin else None
        self.attribute_mlp = BlockMLP(block, width, outputs) if twin else None
        self.masks = MaskLayout(channels, pooler.resolution)
        self.layout_mlp = BlockMLP(block, width // 2, width) if separate_layout else None

    def forward(
        self, maps: Sequence[Tensor], objects: Objects, pairs: Tensor, *, mirrored: bool = False
    ) -> Tensor:
        """Return (M, width) features. `mirrored` says that each pair is followed by its reverse."""
        pooled, rows = self._pool(maps, objects, pairs, mirrored)
        masks = self.masks(objects, pairs) if self.layout_mlp is None else None

        def through(reduce: Conv2d | None, mlp: BlockMLP) -> Tensor:
            blocks = _select_blocks(pooled if reduce is None else reduce(pooled, relu=True), rows)
            return mlp(blocks if masks is None else blocks + masks)

        features = through(self.reduce, self.mlp)
        if self.attribute_mlp is None:
            return features
        return torch.cat([features, through(self.attribute_reduce, self.attribute_mlp)], 1)

    def layout(self, objects: Objects, pairs: Tensor) -> Tensor | None:
        return None if self.layout_mlp is None else self.layout_mlp(self.masks(objects, pairs))

    def _pool(
        self, maps: Sequence[Tensor], objects: Objects, pairs: Tensor, mirrored: bool
    ) -> tuple[Tensor, Tensor]:
        # Both directions of a pair have one union box, which is pooled once.
        if mirrored:  # `unique` would make the host wait for the device at every chunk
            first, second = pairs[::2].unbind(1)
            rows = torch.arange(pairs.shape[0], device=pairs.device) // 2
        else:
            stride = max(len(objects.boxes), 1)
            keys, rows = (pairs.amin(1) * stride + pairs.amax(1)).unique(return_inverse=True)
            first, second = keys // stride, keys % stride
        boxes, images = enclose(objects.boxes[first], objects.boxes[second]), objects.images[first]
        return self.pooler(maps, boxes, images, all_levels=self.reduce is not None), rows


def _reduction(levels: int, channels: int) -> Conv2d | None:
    if levels == 1:
        return None
    reduce = Conv2d(levels * channels, channels, 3, padding=1)
    return normal_init(reduce, std=math.sqrt(2 / (9 * channels)))


def _select_blocks(blocks: Tensor, rows: Tensor) -> Tensor:
    """Return `blocks[rows]`, in channels-last memory."""
    return torch.index_select(blocks.permute(0, 2, 3, 1).contiguous(), 0, rows).permute(0, 3, 1, 2)
