"""From feature maps and boxes to one vector a box."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sgg.models.layers.common import uniform_init
from sgg.ops.boxes import area
from sgg.ops.cpu_fast import memory
from sgg.ops.cpu_fast.dense import compute_dtype
from sgg.ops.roi_align import roi_align

# A box of this side is pooled from the pyramid's level 4, whose stride is 16.
_CANONICAL_SIDE = 224
_CANONICAL_LEVEL = 4


@dataclass(frozen=True)
class Pooler:
    """ROIAlign over the levels of a feature pyramid."""

    scales: tuple[float, ...]
    resolution: int
    sampling_ratio: int

    def __call__(
        self, maps: Sequence[Tensor], boxes: Tensor, images: Tensor, *, all_levels: bool = False
    ) -> Tensor:
        """Return (R, C, r, r), each box from the map that suits its size, or (R, L × C, r, r)."""
        return roi_align(
            maps[: len(self.scales)],
            boxes,
            images,
            None if all_levels else self._levels(boxes),
            scales=self.scales,
            resolution=self.resolution,
            sampling_ratio=self.sampling_ratio,
        )

    def _levels(self, boxes: Tensor) -> Tensor:
        finest = round(-math.log2(self.scales[0]))
        side = area(boxes).clamp(min=0).sqrt()
        level = torch.floor(_CANONICAL_LEVEL + torch.log2(side / _CANONICAL_SIDE + 1e-6))
        return (level.nan_to_num() - finest).clamp(0, len(self.scales) - 1).long()


class BlockMLP(nn.Module):
    """Two layers over a pooled (C, r, r) block."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.fc6 = uniform_init(nn.Linear(inputs, hidden))
        self.fc7 = uniform_init(nn.Linear(hidden, outputs))

    def forward(self, blocks: Tensor) -> Tensor:
        # Pooled blocks are channels-last, so flattening copies them; the cast rides along.
        rows = memory.as_rows(blocks, compute_dtype(blocks))
        return self.fc7(self.fc6(rows).relu_()).relu_()


class BoxFeatures(nn.Module):
    """The appearance of boxes.

    A model with attributes gives half the width to them: its detector's heads are each
    `half_width`, and its relation head has a `twin`, which holds both halves.
    """

    def __init__(
        self,
        pooler: Pooler,
        channels: int,
        width: int,
        *,
        half_width: bool = False,
        twin: bool = False,
    ) -> None:
        super().__init__()
        self.pooler = pooler
        self.width = width // 2 if half_width else width
        block, outputs = channels * pooler.resolution**2, width // 2 if twin else self.width
        self.mlp = BlockMLP(block, width, outputs)
        self.attribute_mlp = BlockMLP(block, width, outputs) if twin else None

    def forward(self, maps: Sequence[Tensor], boxes: Tensor, images: Tensor) -> Tensor:
        blocks = self.pooler(maps, boxes, images)
        if self.attribute_mlp is None:
            return self.mlp(blocks)
        return torch.cat([self.mlp(blocks), self.attribute_mlp(blocks)], 1)
