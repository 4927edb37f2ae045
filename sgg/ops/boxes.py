"""Box arithmetic on tensors. Corners are inclusive pixels, so a side is x2 - x1 + 1."""

import torch
from torch import Tensor


def sides(boxes: Tensor) -> Tensor:
    """Return (..., 2) width and height."""
    return boxes[..., 2:] - boxes[..., :2] + 1


def centres(boxes: Tensor) -> Tensor:
    """Return (..., 2) x and y of each box's centre."""
    return boxes[..., :2] + 0.5 * sides(boxes)


def area(boxes: Tensor) -> Tensor:
    """Return each box's area in pixels."""
    width, height = sides(boxes).unbind(-1)
    return width * height


def iou_matrix(first: Tensor, second: Tensor) -> Tensor:
    """Return the (len(first), len(second)) IoU of every two boxes."""
    ax1, ay1, ax2, ay2 = first.t()[:, :, None]
    bx1, by1, bx2, by2 = second.t().contiguous()
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1) + 1).clamp_(min=0)
    height = (torch.minimum(ay2, by2) - torch.maximum(ay1, by1) + 1).clamp_(min=0)
    shared = width * height
    return shared / (area(first)[:, None] + area(second) - shared)


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip to images whose (..., 2) width and height broadcast against the boxes."""
    return torch.minimum(boxes.clamp(min=0), torch.cat([sizes, sizes], -1) - 1)


def enclose(first: Tensor, second: Tensor) -> Tensor:
    """Return the smallest box around each two boxes."""
    low = torch.minimum(first[..., :2], second[..., :2])
    return torch.cat([low, torch.maximum(first[..., 2:], second[..., 2:])], -1)


def intersect(first: Tensor, second: Tensor) -> Tensor:
    """Return the shared box, whose corners are inverted where there is none."""
    low = torch.maximum(first[..., :2], second[..., :2])
    return torch.cat([low, torch.minimum(first[..., 2:], second[..., 2:])], -1)
