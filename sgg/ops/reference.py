"""Multi-level ROIAlign on top of torchvision's single-level one."""

from collections.abc import Sequence

import torch
from torch import Tensor

# In cells of the map; equal to kMaxOverhang in csrc/roi_align.h.
MAX_OVERHANG = 1024


def roi_align(
    maps: Sequence[Tensor],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor | None,
    *,
    scales: Sequence[float],
    resolution: int,
    sampling_ratio: int,
) -> Tensor:
    """See `sgg.ops.roi_align.roi_align`."""
    # Importing torchvision takes about a second, which the native path need not pay.
    from torchvision.ops import roi_align as pool_one_level

    dtype = torch.promote_types(maps[0].dtype, torch.float32)
    boxes = boxes.detach().to(dtype)
    shape = (len(boxes), maps[0].shape[1], resolution, resolution)
    parts = []
    for level, (features, scale) in enumerate(zip(maps, scales, strict=True)):
        chosen = _is_poolable(boxes * scale, images, features)
        if levels is not None:
            chosen &= levels == level
        rows = chosen.nonzero().squeeze(1)
        regions = torch.cat([images[rows, None].to(dtype), boxes[rows]], dim=1)
        pooled = pool_one_level(
            features.to(dtype), regions, resolution, scale, sampling_ratio, aligned=False
        )
        parts.append(pooled.new_zeros(shape).index_copy(0, rows, pooled))
    with torch.autocast(boxes.device.type, enabled=False):
        joined = torch.cat(parts, dim=1) if levels is None else sum(parts[1:], parts[0])
    return joined.to(maps[0].dtype).contiguous(memory_format=torch.channels_last)


def _is_poolable(cells: Tensor, images: Tensor, features: Tensor) -> Tensor:
    """Which boxes torchvision can take: it checks no index, and loops over a box of any size."""
    batch, _, height, width = features.shape
    return (
        (images >= 0)
        & (images < batch)
        & (cells >= -MAX_OVERHANG).all(dim=1)
        & (cells[:, 0::2] <= width + MAX_OVERHANG).all(dim=1)
        & (cells[:, 1::2] <= height + MAX_OVERHANG).all(dim=1)
    )
