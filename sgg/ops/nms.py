"""Greedy non-maximum suppression within groups."""

import torch
from torch import Tensor

from sgg.ops.arguments import check_tensor, check_threshold
from sgg.ops.dispatch import use_native
from sgg.ops.kernels import nms as kernel
from sgg.ops.plain import nms as plain


def batched_nms(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Return the (N,) bool mask of the boxes that survive.

    A box is suppressed by a surviving box of its group with a higher score, or an equal score
    and a lower index, if their IoU is above `threshold`. IoU counts inclusive pixels (+1), in
    float32. An empty or non-finite box overlaps nothing, and a NaN score ranks first.

    Args:
        boxes: (N, 4) x1 y1 x2 y2.
        scores: (N,).
        groups: (N,) int64 ids, of any value and in any order.
        threshold: from 0 to 1.
    """
    check_tensor("boxes", boxes, (None, 4), boxes.device)
    check_tensor("scores", scores, boxes.shape[:1], boxes.device)
    check_tensor("groups", groups, boxes.shape[:1], boxes.device, torch.int64)
    check_threshold(threshold)
    if boxes.device.type == "mps":  # it has no float64, which the plain version needs
        return batched_nms(boxes.cpu(), scores.cpu(), groups.cpu(), threshold).to(boxes.device)
    version = kernel if use_native(boxes.device) else plain
    return version.batched_nms(boxes.detach().float(), scores.detach(), groups, threshold)
