"""Training targets: matching candidates to ground-truth boxes, and coding boxes as offsets."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sgg.ops.boxes import centres, iou_matrix, sides
from sgg.structures.batch import Annotation, constant

BACKGROUND = 0
IGNORED = -1


@dataclass(frozen=True)
class Matcher:
    """The assignment of candidates to ground-truth boxes by IoU.

    From `high` up is a match, below `low` is background, and between is ignored. With `rescue`,
    the candidates that fit a ground-truth box best are matched whatever their IoU.
    """

    high: float
    low: float
    rescue: bool = False

    def __call__(self, candidates: Tensor, truth: Annotation) -> tuple[Tensor, Tensor]:
        """Return each candidate's label (or BACKGROUND or IGNORED), and its ground truth's row."""
        if not len(truth.boxes) or not len(candidates):
            nothing = truth.labels.new_zeros(len(candidates))
            return nothing, nothing.clone()
        overlaps = iou_matrix(truth.boxes, candidates)
        best, rows = overlaps.max(0)
        matched = best >= self.high
        if self.rescue:
            peaks = overlaps.amax(1, keepdim=True)
            # A box that nothing touches must not rescue every candidate with its IoU of 0.
            matched |= ((overlaps == peaks) & (peaks > 0)).any(0)
        unmatched = torch.full_like(rows, IGNORED).masked_fill_(best < self.low, BACKGROUND)
        return torch.where(matched, truth.labels[rows], unmatched), rows


_MAX_LOG_SCALE = math.log(1000 / 16)


@dataclass(frozen=True)
class BoxCoder:
    """The coding of boxes as weighted offsets from reference boxes."""

    weights: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        shift = (centres(boxes) - centres(references)) / sides(references)
        growth = torch.log(sides(boxes) / sides(references))
        return torch.cat([shift, growth], -1) * constant(self.weights, boxes)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        """Return the boxes, in float32: half precision steps by half a pixel past 512."""
        deltas, size = deltas.float() / constant(self.weights, references), sides(references)
        centre = deltas[..., :2] * size + (references[..., :2] + 0.5 * size)
        half = 0.5 * (deltas[..., 2:].clamp(max=_MAX_LOG_SCALE).exp() * size)
        return torch.cat([centre - half, centre + half - 1], -1)
