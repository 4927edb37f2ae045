"""Which pairs of an image's objects are scored, and which are trained on."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sgg.models.detectors.faster_rcnn.balanced_sampler import BalancedSampler
from sgg.ops.boxes import iou_matrix
from sgg.ops.permutation import permutation
from sgg.structures.batch import Annotation

IGNORED = -1  # in place of a predicate: the pair is trained on neither as related nor as unrelated


def candidate_pairs(boxes: Tensor, *, overlapping: bool) -> Tensor:
    """Return (m, 2) ordered pairs of different objects, row by row."""
    allowed = _distinct(boxes)
    if overlapping:
        allowed &= iou_matrix(boxes, boxes) > 0
    elif boxes.is_cuda and len(boxes) > 1:  # a known size spares a wait for the GPU
        return allowed.nonzero_static(size=len(boxes) * (len(boxes) - 1))
    return allowed.nonzero()


@dataclass(frozen=True)
class PairSampler:
    """The sampler of training pairs.

    Its `of_` methods return (m, 3) subject, object and predicate, with 0 for no relation.
    """

    sampler: BalancedSampler
    per_relation: int  # how many pairs of detections may stand for one ground-truth relation
    match_threshold: float
    overlapping_negatives: bool

    def of_true_boxes(self, truth: Annotation, generator: torch.Generator) -> Tensor:
        return self._balance(truth.relations, truth.relations, _distinct(truth.boxes), generator)

    def of_detections(
        self, boxes: Tensor, labels: Tensor, truth: Annotation, generator: torch.Generator
    ) -> Tensor:
        fit = self.fit(boxes, labels, truth)
        subjects, objects, predicates = truth.relations.unbind(1)
        weights = fit[subjects, :, None] * fit[objects, None, :] * _distinct(boxes)
        relation, first, second = weights.nonzero().unbind(1)
        candidates = torch.stack([first, second, predicates[relation]], 1)

        drawn = permutation(
            len(relation), generator, boxes.device, weights[relation, first, second]
        )
        drawn = drawn[relation[drawn].argsort(stable=True)]
        place = torch.arange(len(drawn), device=boxes.device) - torch.searchsorted(
            relation.contiguous(), relation.contiguous()
        )
        positives = candidates[drawn[place < self.per_relation]]

        allowed = _distinct(boxes) & (labels > 0)[:, None] & (labels > 0)
        if self.overlapping_negatives:
            between = iou_matrix(boxes, boxes)
            allowed &= (between > 0) & (between < 1)
        return self._balance(positives, candidates, allowed, generator)

    def fit(self, boxes: Tensor, labels: Tensor, truth: Annotation) -> Tensor:
        """Return (ground-truth objects, detections): their IoU where they match, else 0."""
        overlaps = iou_matrix(truth.boxes, boxes)
        return overlaps * ((overlaps > self.match_threshold) & (truth.labels[:, None] == labels))

    def _balance(
        self, positives: Tensor, related: Tensor, allowed: Tensor, generator: torch.Generator
    ) -> Tensor:
        allowed[related[:, 0], related[:, 1]] = allowed.new_zeros(())
        negatives = torch.nn.functional.pad(allowed.nonzero(), (0, 1))
        positives = positives[positives[:, 2] != IGNORED]
        return torch.cat(self.sampler.draw(positives, negatives, generator))


@dataclass(frozen=True, eq=False)
class TrainingImage:
    """One image's objects, from which the pairs to train on are drawn."""

    boxes: Tensor  # (n, 4) the ground-truth boxes, or detections
    labels: Tensor  # (n,) their ground-truth labels; 0 for a detection that matches no object
    truth: Annotation
    detected: bool  # if not, the rows of `boxes` are those of `truth`
    generator: torch.Generator  # on the CPU, seeded by the run, the step and the image
    _sampler: PairSampler

    def usual_pairs(self, relations: Tensor) -> Tensor:
        """Return pairs that are sampled as the config says.

        Args:
            relations: (r, 3) relations in place of the ground truth's. One with the predicate -1
                is trained on neither as related nor as unrelated.

        Returns:
            (m, 3) subject, object and predicate, with 0 for no relation.
        """
        truth = replace(self.truth, relations=relations)
        if self.detected:
            return self._sampler.of_detections(self.boxes, self.labels, truth, self.generator)
        return self._sampler.of_true_boxes(truth, self.generator)

    def related(self) -> Tensor:
        """Return (n, n): whether the ground truth relates two objects, in either direction."""
        if self.detected:
            matches = (self._sampler.fit(self.boxes, self.labels, self.truth) > 0).float()
        else:
            matches = torch.eye(len(self.boxes), device=self.boxes.device)
        subjects, objects = self.truth.relations[:, :2].unbind(1)
        joined = matches[subjects].t() @ matches[objects]
        return (joined + joined.t()) > 0


def _distinct(boxes: Tensor) -> Tensor:
    return ~torch.eye(boxes.shape[0], dtype=torch.bool, device=boxes.device)
