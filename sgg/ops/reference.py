"""Reference versions of ROIAlign, NMS and late NMS: each kernel's test oracle and fallback."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from sgg.ops.boxes import iou_matrix
from sgg.structures.batch import constant, to_device

# In cells of the map; equal to kMaxOverhang in csrc/roi_align.h.
MAX_OVERHANG = 1024


def roi_align(
    maps: Sequence[Tensor],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor | None,
    scales: Sequence[float],
    resolution: int,
    sampling_ratio: int,
) -> Tensor:
    """See `sgg.ops.roi_align.roi_align`."""
    # Importing torchvision takes about a second, which the native path need not pay.
    from torchvision.ops import roi_align as pool_one_level

    dtype = torch.promote_types(maps[0].dtype, torch.float32)
    boxes = boxes.detach().to(dtype)
    chosen = _is_poolable(boxes, images, maps, scales)
    if levels is not None:
        chosen &= levels == torch.arange(len(maps), device=levels.device)[:, None]
    chosen = chosen.cpu()  # the one wait for a GPU, whatever the number of maps
    level, rows = chosen.nonzero().unbind(1)
    blocks = len(maps) if levels is None else 1  # for each box
    rows, slots = to_device(torch.stack([rows, rows * blocks + level % blocks]), boxes.device)
    with torch.autocast(boxes.device.type, enabled=False):
        regions = torch.cat([images[:, None], boxes], dim=1)[rows].split(chosen.sum(1).tolist())
        parts = [
            pool_one_level(features.to(dtype), own, resolution, scale, sampling_ratio)
            for features, own, scale in zip(maps, regions, scales, strict=True)
        ]
        pooled = boxes.new_zeros(len(boxes) * blocks, *parts[0].shape[1:])
        pooled = pooled.index_copy(0, slots, torch.cat(parts))
    joined = pooled.unflatten(0, (len(boxes), blocks)).flatten(1, 2)
    return joined.to(maps[0].dtype).contiguous(memory_format=torch.channels_last)


def _is_poolable(
    boxes: Tensor, images: Tensor, maps: Sequence[Tensor], scales: Sequence[float]
) -> Tensor:
    """Return (L, R): which boxes torchvision can take, as it checks no index and no box's size."""
    ends = [[side + MAX_OVERHANG for side in each.shape[:1:-1]] * 2 for each in maps]
    cells = boxes * constant(scales, boxes)[:, None, None]
    is_near = (cells >= -MAX_OVERHANG) & (cells <= constant(ends, boxes)[:, None])
    return is_near.all(dim=2) & (images >= 0) & (images < len(maps[0]))


# Beyond this, float32 cannot tell one pixel from the next.
_MAX_COORDINATE = 2.0**24
# torchvision's CUDA op keeps a bit for every two boxes of a call, of one group or not.
_BOXES_PER_CALL = 10_000
_SURVIVORS_PER_MATRIX = 256


def batched_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, limit: int = 0
) -> Tensor:
    """See `sgg.ops.nms.batched_nms`. Equal to the kernel up to rounding at the threshold."""
    # Importing torchvision takes about a second, which the native path need not pay.
    from torchvision.ops import nms

    keep = torch.zeros(len(boxes), dtype=torch.bool, device=boxes.device)
    if not len(boxes):
        return keep
    order, numbers = sort_by_group(scores, groups)
    boxes = boxes.detach()[order].float()
    separated = _separate_groups(boxes, numbers)
    # Distinct scores, because torchvision promises no order among equal ones.
    ranks = torch.arange(len(boxes), 0, -1, dtype=torch.float64, device=boxes.device)
    for group_start, start, end in _runs(numbers):
        if group_start < start:  # the group's better boxes were in earlier runs
            better = boxes[group_start:start][keep[group_start:start]]
            beaten = _are_suppressed(boxes[start:end], better, threshold)
            separated[start:end].masked_fill_(beaten[:, None], 0)  # so that they suppress nothing
        with torch.autocast(boxes.device.type, enabled=False):
            survivors = nms(separated[start:end], ranks[start:end], _rounding_boundary(threshold))
        keep[start:end].index_fill_(0, survivors, True)
        if group_start < start:
            keep[start:end] &= ~beaten
    if limit > 0:
        before = keep.cumsum(0) - keep.long()
        keep &= before - before[torch.searchsorted(numbers, numbers)] < limit
    return torch.empty_like(keep).scatter_(0, order, keep)


def sort_by_group(scores: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return the order by group and then by falling score, and those groups numbered from 0."""
    by_score = scores.argsort(descending=True, stable=True)
    sorted_groups, by_group = groups[by_score].sort(stable=True)
    # Unlike `unique`, this numbers the groups without making the host wait for the device.
    return by_score[by_group], (sorted_groups.diff(prepend=sorted_groups[:1]) != 0).cumsum(dim=0)


def _runs(numbers: Tensor) -> Iterator[tuple[int, int, int]]:
    """Cut sorted boxes into runs of whole groups, and a group that is too large into parts.

    Yields:
        Where the group of a run's first box starts, where the run starts, and where it ends.
    """
    if len(numbers) <= _BOXES_PER_CALL:
        yield 0, 0, len(numbers)
        return
    start = end = 0
    for size in np.bincount(numbers.cpu().numpy()).tolist():
        if start < end and end + size - start > _BOXES_PER_CALL:
            yield start, start, end
            start = end
        end += size
        if size > _BOXES_PER_CALL:
            for part in range(start, end, _BOXES_PER_CALL):
                yield start, part, min(part + _BOXES_PER_CALL, end)
            start = end
    if start < end:
        yield start, start, end


def _are_suppressed(boxes: Tensor, better: Tensor, threshold: float) -> Tensor:
    """Return which of `boxes` one of the `better` ones suppresses."""
    parts = better.split(_SURVIVORS_PER_MATRIX)
    return torch.stack([(iou_matrix(part, boxes) > threshold).any(0) for part in parts]).any(0)


def _separate_groups(boxes: Tensor, numbers: Tensor) -> Tensor:
    """Return float64 exclusive corners, with each group moved to a place of its own."""
    usable = (boxes.abs() <= _MAX_COORDINATE).all(dim=1, keepdim=True)
    corners = boxes.double()
    corners = torch.cat([corners[:, :2], corners[:, 2:] + 1], dim=1)
    # An empty box overlaps nothing, and does not spoil the span as NaN would.
    corners = corners.masked_fill(~usable, 0)
    low, high = corners.aminmax()
    span = (high - low).ceil() + 1
    return corners + numbers[:, None] * span


def _rounding_boundary(threshold: float) -> float:
    """Return the float64 IoU above which its float32 rounding exceeds the float32 threshold."""
    rounded = np.float32(threshold)
    return (float(rounded) + float(np.nextafter(rounded, np.float32(np.inf)))) / 2


_FINISHED = -1.0


def late_nms(probabilities: Tensor, boxes_per_class: Tensor, threshold: float) -> Tensor:
    """See `sgg.ops.nms.late_nms`."""
    foreground = probabilities.detach()[:, 1:].float()
    remaining = foreground.masked_fill(~(foreground > 0), 0)
    boxes = boxes_per_class.detach()[:, 1:].float()
    labels = torch.zeros(len(remaining), dtype=torch.int64, device=remaining.device)
    for _ in range(len(labels)):
        row, column = divmod(int(remaining.argmax()), remaining.shape[1])
        labels[row] = column + 1
        overlapping = iou_matrix(boxes[row, column, None], boxes[:, column])[0] >= threshold
        remaining[:, column].masked_fill_(overlapping & (labels == 0), 0)
        remaining[row].fill_(_FINISHED)
    return labels
