"""The region proposal network (RPN): its anchors, its head, and the selection of proposals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.detectors.faster_rcnn.balanced_sampler import BalancedSampler
from sgg.models.detectors.faster_rcnn.targets import IGNORED, BoxCoder, Matcher
from sgg.models.layers.common import Conv2d, normal_init
from sgg.models.outputs import image_indices
from sgg.ops.boxes import clip, sides
from sgg.ops.nms import batched_nms
from sgg.structures.batch import Batch, Size, constant


def cell_anchors(stride: int, sizes: Sequence[float], ratios: Sequence[float]) -> Tensor:
    """Return the (ratios × sizes, 4) anchors of the top left cell. A ratio is height over width."""
    centre = (stride - 1) / 2
    anchors = []
    for ratio in ratios:
        # Rounding at the scale of the stride distorts the fine levels, but trained weights fit it.
        width = round(math.sqrt(stride**2 / ratio))
        height = round(width * ratio)
        for size in sizes:
            x, y = ((side * size / stride - 1) / 2 for side in (width, height))
            anchors.append([centre - x, centre - y, centre + x, centre + y])
    return torch.from_numpy(np.array(anchors, np.float32))


class Anchors(nn.Module):
    """The anchor generator. `sizes` has an entry for each pyramid level.

    The cell anchors are saved with the weights.
    """

    def __init__(
        self, strides: Sequence[int], sizes: Sequence[Sequence[float]], ratios: Sequence[float]
    ) -> None:
        super().__init__()
        self.strides = tuple(strides)
        self.per_cell = len(sizes[0]) * len(ratios)
        for level, (stride, level_sizes) in enumerate(zip(strides, sizes, strict=True)):
            self.register_buffer(f"cell_{level}", cell_anchors(stride, level_sizes, ratios))

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """Return each level's anchors, by row, then column, then shape."""
        levels = []
        for stride, cell, level in zip(self.strides, self.buffers(), maps, strict=True):
            ends = (stride * side for side in level.shape[2:])
            rows, columns = (torch.arange(0, end, stride, device=cell.device) for end in ends)
            y, x = torch.meshgrid(rows, columns, indexing="ij")
            levels.append((torch.stack([x, y, x, y], -1)[:, :, None] + cell).reshape(-1, 4))
        return levels


@dataclass(frozen=True, eq=False)
class ScoredAnchors:
    """The RPN's output, with an entry for each pyramid level."""

    anchors: list[Tensor]  # (A, 4)
    logits: list[Tensor]  # (B, A)
    deltas: list[Tensor]  # (B, A, 4)


@dataclass(frozen=True)
class ProposalSelector:
    """The top-k and NMS that turn scored anchors into each image's proposals."""

    before_nms: int  # for each level
    after_nms: int  # for each level
    total: int  # for each image or, with `per_batch`, for all images together
    nms_threshold: float
    min_size: float = 0
    per_batch: bool = False

    @torch.no_grad()
    def __call__(self, scored: ScoredAnchors, sizes: Sequence[Size]) -> list[Tensor]:
        boxes, scores, widths = self._best_of_each_level(scored)
        boxes = clip(boxes, constant(sizes, boxes)[:, None])
        kept = self._suppress(boxes, scores, widths)
        scores = scores.masked_fill(~kept, -1)
        if self.per_batch:
            cut = scores.flatten().argsort(descending=True, stable=True)[self.total :]
            kept.view(-1)[cut] = False
            return [candidates[keep] for candidates, keep in zip(boxes, kept, strict=True)]
        order = scores.argsort(dim=1, descending=True, stable=True)
        counts = kept.sum(1).clamp(max=self.total).tolist()
        return [boxes[image, order[image, :count]] for image, count in enumerate(counts)]

    def _best_of_each_level(self, scored: ScoredAnchors) -> tuple[Tensor, Tensor, list[int]]:
        scores, offsets, references = [], [], []
        levels = torch.cat(scored.logits, 1).float().sigmoid().split([*map(len, scored.anchors)], 1)
        for anchors, level, deltas in zip(scored.anchors, levels, scored.deltas, strict=True):
            best, rows = level.topk(min(self.before_nms, len(anchors)), dim=1)
            scores.append(best)
            offsets.append(deltas.gather(1, rows[..., None].expand(-1, -1, 4)))
            references.append(anchors[rows])
        boxes = BoxCoder().decode(torch.cat(offsets, 1), torch.cat(references, 1))
        return boxes, torch.cat(scores, 1), [level.shape[1] for level in scores]

    def _suppress(self, boxes: Tensor, scores: Tensor, widths: list[int]) -> Tensor:
        levels = image_indices(widths * len(boxes), boxes.device).view_as(scores)
        large = (sides(boxes) >= self.min_size).all(-1)
        # Small boxes get groups of their own: leaving them out would wait for the device.
        groups = torch.where(large, levels, ~levels).flatten()
        kept = batched_nms(
            boxes.flatten(0, 1), scores.flatten(), groups, self.nms_threshold, self.after_nms
        )
        return kept.view_as(large) & large


class RPN(nn.Module):
    """The region proposal network, which scores and regresses every anchor."""

    def __init__(self, anchors: Anchors, channels: int, width: int) -> None:
        super().__init__()
        self.anchors = anchors
        self.conv = normal_init(Conv2d(channels, width, 3, padding=1), std=0.01)
        self.objectness = normal_init(Conv2d(width, anchors.per_cell, 1), std=0.01)
        self.regress = normal_init(Conv2d(width, 4 * anchors.per_cell, 1), std=0.01)

    def forward(self, maps: Sequence[Tensor]) -> ScoredAnchors:
        logits, deltas = [], []
        for level in maps:
            hidden = self.conv(level, relu=True)
            logits.append(self.objectness(hidden).permute(0, 2, 3, 1).flatten(1))
            deltas.append(self.regress(hidden).permute(0, 2, 3, 1).reshape(level.shape[0], -1, 4))
        return ScoredAnchors(self.anchors(maps), logits, deltas)


@dataclass(frozen=True)
class RPNLoss:
    """The RPN's objectness and regression losses, on sampled anchors.

    Anchors that reach more than `straddle` pixels out of the image are ignored; -1 keeps all.
    """

    matcher: Matcher
    sampler: BalancedSampler
    straddle: float = 0

    def __call__(
        self, scored: ScoredAnchors, batch: Batch, generators: Sequence[torch.Generator]
    ) -> dict[str, Tensor]:
        anchors = torch.cat(scored.anchors)
        positives, negatives, targets = [], [], []
        for image, truth in enumerate(batch.annotations):
            labels, rows = self.matcher(anchors, truth)
            if self.straddle >= 0:
                labels = labels.masked_fill(self._outside(anchors, batch.sizes[image]), IGNORED)
            positive, negative = self.sampler(labels, generators[image])
            targets.append(BoxCoder().encode(truth.boxes[rows[positive]], anchors[positive]))
            positives.append(positive + image * len(anchors))
            negatives.append(negative + image * len(anchors))

        positive, sampled = torch.cat(positives), torch.cat(positives + negatives)
        logits = torch.cat(scored.logits, 1).flatten().index_select(0, sampled).float()
        deltas = torch.cat(scored.deltas, 1).flatten(0, 1).index_select(0, positive).float()
        is_object = (torch.arange(len(sampled), device=logits.device) < len(positive)).float()
        objectness = F.binary_cross_entropy_with_logits(logits, is_object, reduction="sum")
        regression = F.smooth_l1_loss(deltas, torch.cat(targets), beta=1 / 9, reduction="sum")
        count = max(len(sampled), 1)
        return {"loss_objectness": objectness / count, "loss_rpn_box_reg": regression / count}

    def _outside(self, anchors: Tensor, size: Size) -> Tensor:
        before = anchors[:, :2] < -self.straddle
        return (before | (anchors[:, 2:] >= constant(size, anchors) + self.straddle)).any(1)
