"""Multi-level ROIAlign."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sgg.ops import reference
from sgg.ops.dispatch import check_tensor, use_native
from sgg.ops.kernels import roi_align as kernel
from sgg.ops.replaceable import replaceable


@replaceable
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
    """Pool each box from its map, in the legacy form (torchvision's `aligned=False`).

    Args:
        maps: L tensors (B, C, H, W), finest first. Channels-last float32 ones are not copied.
        boxes: (R, 4) x1 y1 x2 y2 in pixels.
        images: (R,) int64, each box's place in the batch.
        levels: (R,) int64, each box's place in `maps`; or None to pool every box from every
            map, with the results side by side on channels.
        scales: cells per pixel of each map.
        resolution: bins along each side.
        sampling_ratio: samples along each side of a bin, or 0 for about one a cell.

    Returns:
        (R, C, resolution, resolution), or L * C channels without `levels`. It is channels-last,
        has the maps' dtype, is computed in at least float32, and is differentiable in the maps.
        A box pools to zeros if its image or level is out of range, or if a corner is not finite
        or lies over 1,024 cells outside the map.
    """
    _check_maps(maps, scales)
    check_tensor("boxes", boxes, (None, 4), maps[0].device)
    check_tensor("images", images, boxes.shape[:1], boxes.device, torch.int64)
    if levels is not None:
        check_tensor("levels", levels, boxes.shape[:1], boxes.device, torch.int64)
    if resolution < 1 or sampling_ratio < 0:
        raise ValueError(
            "resolution must be at least 1 and sampling_ratio at least 0, "
            f"not {resolution} and {sampling_ratio}"
        )
    grid = (list(scales), resolution, sampling_ratio)
    if not _kernel_suits(maps):
        return reference.roi_align(maps, boxes, images, levels, *grid)
    widened = [features.float() for features in maps]
    pooled = kernel.roi_align(widened, boxes.detach().float(), images, levels, *grid)
    return pooled.to(maps[0].dtype)


def prepare_maps(maps: Sequence[Tensor]) -> list[Tensor]:
    """Return maps that will be pooled many times, laid out so that no call copies them.

    torchvision's op, the fallback, reads only planar maps.
    """
    return list(maps) if not maps or _kernel_suits(maps) else [each.contiguous() for each in maps]


def _check_maps(maps: Sequence[Tensor], scales: Sequence[float]) -> None:
    if not 1 <= len(maps) <= kernel.MAX_LEVELS or len(scales) != len(maps):
        raise ValueError(
            f"ROIAlign takes 1 to {kernel.MAX_LEVELS} maps and a scale for each, "
            f"not {len(maps)} maps and {len(scales)} scales"
        )
    for level, features in enumerate(maps):
        check_tensor(f"maps[{level}]", features, (*maps[0].shape[:2], None, None), maps[0].device)
        if 0 in features.shape[1:]:
            raise ValueError(f"maps[{level}] has no cells: its shape is {tuple(features.shape)}")


def _kernel_suits(maps: Sequence[Tensor]) -> bool:
    if maps[0].dtype == torch.float64:
        return False
    # The CUDA backward adds atomically, in no fixed order. torchvision's has a mode that does not.
    trained_on_cuda = maps[0].is_cuda and any(features.requires_grad for features in maps)
    if trained_on_cuda and torch.are_deterministic_algorithms_enabled():
        return False
    return use_native(maps[0].device)
