"""Reference versions of ROIAlign, NMS and late NMS: each kernel's test oracle and fallback."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from sgg.ops.boxes import iou_matrix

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
    """Return which boxes torchvision can take: it checks no index and no box's size."""
    batch, _, height, width = features.shape
    return (
        (images >= 0)
        & (images < batch)
        & (cells >= -MAX_OVERHANG).all(dim=1)
        & (cells[:, 0::2] <= width + MAX_OVERHANG).all(dim=1)
        & (cells[:, 1::2] <= height + MAX_OVERHANG).all(dim=1)
    )


# Beyond this, float32 cannot tell one pixel from the next.
_MAX_COORDINATE = 2.0**24
# torchvision's CUDA op keeps a bit for every two boxes of a call, of one group or not.
_BOXES_PER_CALL = 8192
_SURVIVORS_PER_MATRIX = 256


def batched_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, limit: int = 0
) -> Tensor:
    """See `sgg.ops.nms.batched_nms`. Equal to the kernel up to rounding at the threshold."""
    order, numbers = sort_by_group(scores, groups)
    boxes = boxes.detach()[order].float()
    keep = torch.zeros(len(boxes), dtype=torch.bool, device=boxes.device)
    for group_start, start, end in _runs(numbers):
        rows = torch.arange(start, end, device=boxes.device)
        if group_start < start:  # the group's better boxes were in earlier runs
            better = boxes[group_start:start][keep[group_start:start]]
            for some in better.split(_SURVIVORS_PER_MATRIX):
                rows = rows[~(iou_matrix(some, boxes[rows]) > threshold).any(0)]
        if len(rows):
            keep.index_fill_(0, rows[_survivors(boxes[rows], numbers[rows], threshold)], True)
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
        if end + size - start > _BOXES_PER_CALL:
            yield start, start, end
            start = end
        end += size
        if size > _BOXES_PER_CALL:
            for part in range(start, end, _BOXES_PER_CALL):
                yield start, part, min(part + _BOXES_PER_CALL, end)
            start = end
    yield start, start, end


def _survivors(boxes: Tensor, numbers: Tensor, threshold: float) -> Tensor:
    """Return the rows that survive among boxes that `sort_by_group` has ordered."""
    # Importing torchvision takes about a second, which the native path need not pay.
    from torchvision.ops import nms

    # Distinct scores, because torchvision promises no order among equal ones.
    ranks = torch.arange(len(boxes), 0, -1, dtype=torch.float64, device=boxes.device)
    with torch.autocast(boxes.device.type, enabled=False):
        return nms(_separate_groups(boxes, numbers), ranks, _rounding_boundary(threshold))


def _separate_groups(boxes: Tensor, numbers: Tensor) -> Tensor:
    """Return float64 exclusive corners, with each group moved to a place of its own."""
    usable = (boxes.abs() <= _MAX_COORDINATE).all(dim=1, keepdim=True)
    corners = boxes.double()
    corners = torch.cat([corners[:, :2], corners[:, 2:] + 1], dim=1)
    # An empty box overlaps nothing, and does not spoil the span as NaN would.
    corners = corners.masked_fill(~usable, 0)
    span = (corners.max() - corners.min()).ceil() + 1
    return corners + (numbers - numbers[0])[:, None] * span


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
