"""Compares a device's kernels with the reference versions on the CPU, on a small fixed input."""

import torch
from torch import Tensor

from sgg.native import KernelError
from sgg.ops import reference
from sgg.ops.kernels.nms import batched_nms
from sgg.ops.kernels.roi_align import roi_align, roi_align_backward

_CPU = torch.device("cpu")
_SCALES = (0.25, 0.125)
_RESOLUTION = 3


def check_kernels(device: torch.device) -> None:
    """Raise KernelError if a kernel cannot be launched or gives another result."""
    # A generator of its own: a check must not shift the random numbers of a run.
    generator = torch.Generator(_CPU).manual_seed(0)
    _check_roi_align(device, generator, one_level=True, sampling_ratio=2)
    _check_roi_align(device, generator, one_level=False, sampling_ratio=0)
    _check_nms(device, generator)


def _check_roi_align(
    device: torch.device, generator: torch.Generator, *, one_level: bool, sampling_ratio: int
) -> None:
    maps = [_integers(-8, 9, (2, 6, side, side + 3), generator).float() for side in (24, 12)]
    boxes = _boxes(20, generator)
    images, own_levels = _integers(0, 2, (2, len(boxes)), generator)
    levels, grid = own_levels if one_level else None, (_SCALES, _RESOLUTION, sampling_ratio)
    expected = reference.roi_align(maps, boxes, images, levels, *grid)
    regions = [None if each is None else each.to(device) for each in (boxes, images, levels)]
    pooled = roi_align([features.to(device) for features in maps], *regions, *grid)
    if not torch.allclose(pooled.cpu(), expected, rtol=0, atol=1e-3):
        raise KernelError("ROIAlign differs from its reference version")

    # Pooling is linear, so <pool(maps), g> = <maps, backward(g)>. That needs no autograd, which
    # the caller may have switched off.
    shapes = [size for features in maps for size in features.shape]
    gradients = roi_align_backward(expected.to(device), shapes, *regions, _SCALES, sampling_ratio)
    product = sum(_dot(m, g.cpu()) for m, g in zip(maps, gradients, strict=True))
    if not abs(product / _dot(expected, expected) - 1) < 1e-5:
        raise KernelError("the gradient of ROIAlign differs from that of its reference version")


def _check_nms(device: torch.device, generator: torch.Generator) -> None:
    # Each group has more boxes than a CUDA block has threads.
    boxes = _boxes(2500, generator)
    scores = _integers(0, 500, (len(boxes),), generator).float()
    groups = _integers(0, 2, (len(boxes),), generator)
    for limit in (0, 100):
        keep = batched_nms(boxes.to(device), scores.to(device), groups.to(device), 0.5, limit)
        if not torch.equal(keep.cpu(), reference.batched_nms(boxes, scores, groups, 0.5, limit)):
            raise KernelError("NMS differs from its reference version")


def _boxes(count: int, generator: torch.Generator) -> Tensor:
    """Return boxes of whole pixels, so that IoU is exact. Some leave the maps."""
    corners = _integers(-10, 90, (count, 2), generator)
    return torch.cat([corners, corners + _integers(0, 50, (count, 2), generator)], dim=1).float()


def _integers(low: int, high: int, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randint(low, high, shape, generator=generator, device=_CPU)


def _dot(a: Tensor, b: Tensor) -> float:
    return float((a.double() * b.double()).sum())
