"""Late per-class NMS, which labels every box and removes none."""

import torch
from torch import Tensor

from sgg.ops.arguments import check_tensor, check_threshold
from sgg.ops.dispatch import use_native
from sgg.ops.kernels import late_nms as kernel
from sgg.ops.plain import late_nms as plain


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
    version = kernel if use_native(table.device) else plain
    return version.late_nms(table, boxes, threshold).to(device)


def _on_host(table: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The steps are serial and tiny, so one copy costs less than a launch for each."""
    if table.is_cpu:
        return table, boxes
    packed = torch.cat([table[..., None], boxes], dim=2).cpu()
    return packed[..., 0], packed[..., 1:]
