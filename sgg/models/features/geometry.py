"""Geometric features of boxes, of pairs of boxes, and of a pair among its neighbours."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from sgg.models.outputs import Objects
from sgg.ops.boxes import area, centres, enclose, intersect, sides
from sgg.structures.batch import constant

BOX_CODE_WIDTH = 9
PAIR_CODE_WIDTH = 32
OVERLAP_CODE_WIDTH = 6
_OVERLAP_UNIT = 1024**2  # pixels


def box_code(objects: Objects) -> Tensor:
    """Return (N, 9): sides, centre, corners and area, as shares of the image."""
    boxes, sizes = objects.boxes, objects.image_sizes
    lengths = torch.cat([sides(boxes), centres(boxes), boxes], 1) / sizes.repeat(1, 4)
    return torch.cat([lengths, (area(boxes) / sizes.prod(1))[:, None]], 1)


def pair_code(objects: Objects, pairs: Tensor) -> Tensor:
    """Return the geometry of each pair's boxes.

    Args:
        objects: a batch's objects.
        pairs: (M, 2) subject and object, as rows of `objects`.

    Returns:
        (M, PAIR_CODE_WIDTH): subject, object, their union and their intersection, 8 numbers each.
    """
    scaled = _extended(objects.boxes) / objects.image_sizes.amax(1, keepdim=True).clamp(min=100)
    first, second = scaled[pairs[:, 0]], scaled[pairs[:, 1]]
    # These two get the +1 of pixel boxes after scaling, as the published weights expect.
    union = _extended(enclose(first[:, :4], second[:, :4]))
    shared = intersect(first[:, :4], second[:, :4])
    touches = (shared[:, 2:] >= shared[:, :2]).all(1, keepdim=True)
    return torch.cat([first, second, union, _extended(shared) * touches], 1)


def overlap_code(objects: Objects) -> Tensor:
    """Return (N, 6): the boxes that each overlaps, itself included, how much, and its area."""
    sums = []
    for boxes in objects.boxes.split(objects.counts):
        shared = sides(intersect(boxes[:, None], boxes)).clamp(min=0).prod(2)
        ratios = shared / (area(boxes)[:, None] + area(boxes) - shared + 1e-9)
        sums.append(torch.stack([(shared > 0).float(), shared / _OVERLAP_UNIT, ratios], 2).sum(1))
    totals = torch.cat(sums)
    own = (sides(objects.boxes) - 1).prod(1, keepdim=True) / _OVERLAP_UNIT
    return torch.cat([totals, totals[:, 1:] / (totals[:, :1] + 1e-9), own], 1)


def box_masks(objects: Objects, side: int) -> Tensor:
    """Return (N, side, side): each box drawn on a grid over its whole image, rounded outwards."""
    # `side / sizes` would multiply by a reciprocal, whose rounding moves edges by a whole cell.
    ratios = torch.full_like(objects.image_sizes, side) / objects.image_sizes
    scaled = (objects.boxes * ratios.repeat(1, 2))[:, :, None]
    cells = torch.arange(side, device=scaled.device)
    columns, rows = ((cells >= scaled[:, :2].floor()) & (cells <= scaled[:, 2:].ceil())).unbind(1)
    return (rows[:, :, None] & columns[:, None, :]).float()


def _extended(boxes: Tensor) -> Tensor:
    return torch.cat([boxes, centres(boxes), sides(boxes)], 1)


ARRANGEMENT_WIDTH = 23
RIVALRY_WIDTH = 4


def arrangement(objects: Objects, pairs: Tensor) -> Tensor:
    """Return (M, 23): each box in the frame of the other, their overlap, and the gap."""
    boxes = objects.boxes
    first, second = boxes[pairs[:, 0]], boxes[pairs[:, 1]]
    shared = _shared_area(first, second)
    overlaps = [shared / area(first), shared / area(second)]
    overlaps.append(shared / (area(first) + area(second) - shared))
    scale = objects.image_sizes[pairs[:, 0]].amax(1, keepdim=True)
    gap = -sides(intersect(first, second))
    columns = [
        _seen_from(first, second),
        _seen_from(second, first),
        (sides(first) / sides(second)).log(),
        4 * torch.stack(overlaps, 1) - 1,
        4 * (centres(first) - centres(second)) / scale,
        8 * gap / scale,
        (gap / torch.minimum(sides(first), sides(second))).asinh(),
    ]
    return torch.cat(columns, 1)


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Each of N objects against the K others of its image; 0 for itself and for padding."""

    likeness: Tensor  # (N, K) of the labels
    inside: Tensor  # (N, K) the share of the object that lies in the other
    around: Tensor  # (N, K) the share of the other that lies in the object

    @classmethod
    def of(cls, objects: Objects, words: Tensor, min_score: float = 0.0) -> Self:
        """Return the neighbours with at least `min_score`. `words` has each label's unit vector."""
        boxes, images = objects.boxes, objects.images
        starts = constant([0, *accumulate(objects.counts)], images)
        others = starts[images, None] + torch.arange(max(1, *objects.counts), device=boxes.device)
        own = torch.arange(boxes.shape[0], device=boxes.device)[:, None]
        real = (others < starts[images + 1, None]) & (others != own)
        others = torch.where(real, others, own)
        if min_score and objects.scores is not None:
            real &= objects.scores[others] >= min_score
        shared = _shared_area(boxes[:, None], boxes[others]) * real
        likeness = (words @ words.t()).gather(1, others).clamp(min=0).square() * real
        return cls(likeness, shared / area(boxes)[:, None], shared / area(boxes)[others])

    def rivalry(self, pairs: Tensor) -> Tensor:
        """Return (M, 4): how well another object of its kind would fit in the place of each end.

        A shirt that lies within two men is worn by only one of them.
        """
        rivals = [
            (self.likeness[end] * overlap[other]).amax(1)
            for end, other in (pairs.t(), pairs.t().flip(0))
            for overlap in (self.inside, self.around)
        ]
        return 4 * torch.stack(rivals, 1)


def _shared_area(first: Tensor, second: Tensor) -> Tensor:
    return sides(intersect(first, second)).clamp(min=0).prod(-1)


def _seen_from(boxes: Tensor, frames: Tensor) -> Tensor:
    """Return the corners and the centre, with a frame's own edges at -1 and 1."""
    points = torch.cat([boxes, centres(boxes)], 1)
    return (2 * (points - centres(frames).repeat(1, 3)) / sides(frames).repeat(1, 3)).asinh()
