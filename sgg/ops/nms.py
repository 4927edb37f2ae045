"""Non-maximum suppression: greedy within groups, and late per-class NMS, which labels boxes."""

import torch
from torch import Tensor

from sgg.ops import reference
from sgg.ops.dispatch import check_tensor, check_threshold, use_native
from sgg.ops.kernels import nms as kernel
from sgg.ops.replaceable import replaceable
from sgg.structures.batch import to_device


@replaceable
def batched_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, limit: int = 0
) -> Tensor:
    """Return the (N,) bool mask of the boxes that survive.

    A box is suppressed by a surviving box of its group with a higher score, or an equal score
    and a lower index, if their IoU is above `threshold`. IoU counts inclusive pixels (+1), in
    float32. An empty or non-finite box overlaps nothing, and a NaN score ranks first.

    Args:
        boxes: (N, 4) x1 y1 x2 y2.
        scores: (N,).
        groups: (N,) int64 ids, of any value and in any order.
        threshold: from 0 to 1.
        limit: if above 0, only so many of each group's survivors are kept, the best ones.
    """
    check_tensor("boxes", boxes, (None, 4), boxes.device)
    check_tensor("scores", scores, boxes.shape[:1], boxes.device)
    check_tensor("groups", groups, boxes.shape[:1], boxes.device, torch.int64)
    check_threshold(threshold)
    if boxes.device.type == "mps":  # it has no float64, which the reference version needs
        keep = batched_nms(boxes.cpu(), scores.cpu(), groups.cpu(), threshold, limit)
        return keep.to(boxes.device)
    version = kernel if use_native(boxes.device) else reference
    return version.batched_nms(boxes.detach().float(), scores.detach(), groups, threshold, limit)


@replaceable
def late_nms(probabilities: Tensor, boxes_per_class: Tensor, threshold: float) -> Tensor:
    """Return (n,) int64 foreground labels, on the device of the inputs.

    Until every box has a label: take the largest foreground probability of an unlabelled box,
    the first in row-major order among equals. Give the box that class, and zero that class's
    probability for each box whose own box for the class has an IoU (+1) of at least `threshold`
    with it. A NaN probability counts as 0.

    Args:
        probabilities: (n, C), the background in column 0.
        boxes_per_class: (n, C, 4) x1 y1 x2 y2.
        threshold: from 0 to 1.
    """
    device = probabilities.device
    check_tensor("probabilities", probabilities, (None, None), device)
    check_tensor("boxes_per_class", boxes_per_class, (*probabilities.shape, 4), device)
    check_threshold(threshold)
    if probabilities.shape[1] < 2:
        raise ValueError("probabilities must have a foreground class beside the background")
    table, boxes = _on_host(probabilities.detach().float(), boxes_per_class.detach().float())
    version = kernel if use_native(table.device) else reference
    return to_device(version.late_nms(table, boxes, threshold), device)


def _on_host(table: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return both on the CPU, where the tiny serial steps cost less than a launch for each."""
    if table.is_cpu:
        return table, boxes
    packed = torch.cat([table[..., None], boxes], dim=2).cpu()
    return packed[..., 0], packed[..., 1:]
