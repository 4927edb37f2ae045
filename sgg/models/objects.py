"""The objects of a batch, as detectors hand them to relation heads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor

from sgg.ops.late_nms import late_nms
from sgg.structures.batch import Batch, Size


@dataclass(frozen=True, eq=False)
class Objects:
    """The N objects of B images, image after image. Either `labels` or `logits` is set."""

    boxes: Tensor  # (N, 4) in pixels of the resized photo
    counts: tuple[int, ...]  # (B,)
    sizes: tuple[Size, ...]  # (B,) of the resized photos
    labels: Tensor | None = None  # (N,) labels that are given, and that no head may change
    scores: Tensor | None = None  # (N,) confidence in the given labels; None means 1
    logits: Tensor | None = None  # (N, C) a detector's opinion, background first
    boxes_per_class: Tensor | None = None  # (N, C, 4) a detection, regressed for every class
    targets: Tensor | None = None  # (N,) true labels, in training only; 0 is background
    # With MODEL.ATTRIBUTE_ON. Column 0 is the background, which no object has.
    attributes: Tensor | None = None  # (N, A) 0 or 1 where given, else a detector's scores
    attribute_logits: Tensor | None = None  # (N, A) a detector's; None where they are given
    attribute_targets: Tensor | None = None  # (N, A) 0 or 1, in training only
    embeddings: Tensor | None = None  # (N, D) a detector's own vector for each object
    losses: Mapping[str, Tensor] = field(default_factory=dict)  # of a detector that is training

    @classmethod
    def given(cls, batch: Batch) -> Self:
        """Return the annotated boxes with their labels."""
        return cls(
            boxes=torch.cat([annotation.boxes for annotation in batch.annotations]),
            counts=tuple(len(annotation.boxes) for annotation in batch.annotations),
            sizes=batch.sizes,
            labels=torch.cat([annotation.labels for annotation in batch.annotations]),
        )

    @cached_property
    def images(self) -> Tensor:
        """(N,) each object's position in the batch."""
        return image_indices(self.counts, self.boxes.device)

    @cached_property
    def image_sizes(self) -> Tensor:
        """(N, 2) width and height of each object's image."""
        return self.boxes.new_tensor(self.sizes)[self.images]

    @cached_property
    def spans(self) -> list[slice]:
        """The rows of each image."""
        return [slice(*ends) for ends in pairwise(accumulate(self.counts, initial=0))]

    def of_image(self, image: int) -> Self:
        rows = self.spans[image]
        columns = {each.name: getattr(self, each.name) for each in fields(self)}
        own: dict[str, Any] = {n: c[rows] for n, c in columns.items() if isinstance(c, Tensor)}
        return replace(self, counts=(self.counts[image],), sizes=(self.sizes[image],), **own)

    def class_shares(self, classes: int) -> Tensor:
        """Return (N, classes): the detector's probabilities, or 1 at each given label."""
        if self.logits is not None:
            return self.logits.float().softmax(1)
        assert self.labels is not None
        return (self.labels[:, None] == torch.arange(classes, device=self.labels.device)).float()

    def best_labels(self, nms_threshold: float) -> Tensor:
        """Return the given labels, or else the detector's."""
        if self.labels is not None:
            return self.labels
        assert self.logits is not None
        return self.decide_labels(self.logits, nms_threshold)

    def decide_labels(self, logits: Tensor, nms_threshold: float) -> Tensor:
        """Return each object's best foreground class.

        In a test, detections that overlap are given different classes, instead of being removed.
        """
        if self.boxes_per_class is None or self.targets is not None:
            return best_foreground(logits)
        probabilities = logits.float().softmax(1).split(self.counts)
        per_image = zip(probabilities, self.boxes_per_class.split(self.counts), strict=True)
        return torch.cat([late_nms(scores, boxes, nms_threshold) for scores, boxes in per_image])


def image_indices(counts: Sequence[int], device: torch.device) -> Tensor:
    """Return 0 `counts[0]` times, then 1 `counts[1]` times, and so on."""
    return torch.repeat_interleave(torch.tensor(counts, device=device), output_size=sum(counts))


def best_foreground(scores: Tensor) -> Tensor:
    return scores[..., 1:].argmax(-1) + 1
