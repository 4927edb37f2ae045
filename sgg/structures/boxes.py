"""Box arithmetic on arrays. Corners are inclusive pixels, so a side is x2 - x1 + 1."""

import numpy as np
from numpy.typing import NDArray

Boxes = NDArray[np.float32]  # (..., 4) x1 y1 x2 y2


@np.errstate(all="ignore")
def iou(
    first: NDArray[np.floating], second: NDArray[np.floating], pad: int = 1
) -> NDArray[np.floating]:
    """Return the IoU of boxes that broadcast, a side being x2 - x1 + `pad`; 0 with no overlap."""
    low = np.maximum(first[..., :2], second[..., :2])
    high = np.minimum(first[..., 2:], second[..., 2:])
    shared = np.maximum(high - low + pad, 0).prod(-1)
    areas = [(boxes[..., 2:] - boxes[..., :2] + pad).prod(-1) for boxes in (first, second)]
    ratios = shared / (areas[0] + areas[1] - shared)
    return np.where((shared > 0) & (ratios > 0), ratios, 0)


def clip(boxes: Boxes, width: int, height: int) -> Boxes:
    """Return the boxes clipped to an image of this size."""
    return np.clip(boxes, 0, np.array([width - 1, height - 1] * 2, boxes.dtype))


def scale_boxes(boxes: Boxes, old: tuple[int, int], new: tuple[int, int]) -> Boxes:
    """Return boxes of an image of size `old`, scaled to the size `new`."""
    return boxes * np.array([new[0] / old[0], new[1] / old[1]] * 2, np.float32)


def is_empty(boxes: Boxes) -> NDArray[np.bool_]:
    """Return which boxes have no area. As in the original, a side here is x2 - x1."""
    return (boxes[..., 2] <= boxes[..., 0]) | (boxes[..., 3] <= boxes[..., 1])


def resized_size(size: tuple[int, int], short_side: int, longest_side: int) -> tuple[int, int]:
    """Return the width and height to which the original resizes an image for its models."""
    width, height = size
    low, high = sorted(size)
    short = short_side
    if high / low * short > longest_side:
        short = round(longest_side * low / high)
    # A strip so thin that its short side rounds to nothing keeps one row.
    short, long = (short, int(short * high / low)) if short else (1, longest_side)
    return (short, long) if width < height else (long, short)
