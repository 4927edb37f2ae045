"""Model outputs: a batch's detected `Objects`, and the `Prediction` for one image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgg.ops.nms import late_nms
from sgg.structures.batch import Batch, Size, TensorFields, constant, to_device
from sgg.structures.errors import CheckpointError
from sgg.structures.graph import SceneGraph, names
from sgg.structures.vocabulary import Vocabulary, named_attributes


@dataclass(frozen=True, eq=False)
class Objects(TensorFields):
    """The N objects of B images, image after image. Either `labels` or `logits` is set."""

    boxes: Tensor  # (N, 4) in pixels of the resized image
    counts: tuple[int, ...]  # (B,)
    sizes: tuple[Size, ...]  # (B,) of the resized images
    labels: Tensor | None = None  # (N,) labels that are given, and that no head may change
    scores: Tensor | None = None  # (N,) confidence in the given labels; None means 1
    logits: Tensor | None = None  # (N, C) a detector's logits, background first
    boxes_per_class: Tensor | None = None  # (N, C, 4) a detection, regressed for every class
    targets: Tensor | None = None  # (N,) ground-truth labels, in training only; 0 is background
    # With MODEL.ATTRIBUTE_ON. Column 0 is the background, which no object has.
    attributes: Tensor | None = None  # (N, A) 0 or 1 where given, else a detector's scores
    attribute_logits: Tensor | None = None  # (N, A) a detector's; None where they are given
    attribute_targets: Tensor | None = None  # (N, A) 0 or 1, in training only
    embeddings: Tensor | None = None  # (N, D) a detector's own vector for each object
    losses: Mapping[str, Tensor] = field(default_factory=dict)  # of a detector that is training

    @classmethod
    def given(cls, batch: Batch) -> Self:
        """Return the annotated boxes of a batch, with their labels.

        Args:
            batch: the images.

        Returns:
            The objects, in the order of the annotations.
        """
        images = [{"boxes": each.boxes, "labels": each.labels} for each in batch.annotations]
        return cls.concatenate(images, batch.sizes)

    @classmethod
    def concatenate(cls, images: Sequence[Mapping[str, Tensor]], sizes: tuple[Size, ...]) -> Self:
        """Return a batch's objects, given each image's tensor fields by name and its size."""
        columns: dict[str, Any] = {n: torch.cat([each[n] for each in images]) for n in images[0]}
        counts = tuple(each["boxes"].shape[0] for each in images)
        return cls(counts=counts, sizes=sizes, **columns)

    @cached_property
    def images(self) -> Tensor:
        """(N,) each object's position in the batch."""
        return image_indices(self.counts, self.boxes.device)

    @cached_property
    def image_sizes(self) -> Tensor:
        """(N, 2) width and height of each object's image."""
        return constant(self.sizes, self.boxes)[self.images]

    @cached_property
    def spans(self) -> list[slice]:
        """The rows of each image."""
        return [slice(*ends) for ends in pairwise(accumulate(self.counts, initial=0))]

    def of_image(self, image: int) -> Self:
        """Return the objects of one image of the batch."""
        own = self.map_tensors(lambda column: column[self.spans[image]])
        return replace(own, counts=(self.counts[image],), sizes=(self.sizes[image],))

    def class_shares(self, classes: int) -> Tensor:
        """Return (N, classes): the detector's probabilities, or 1 at each given label."""
        if self.logits is not None:
            return self.logits.float().softmax(1)
        assert self.labels is not None
        return (self.labels[:, None] == torch.arange(classes, device=self.labels.device)).float()

    def best_labels(self, nms_threshold: float) -> Tensor:
        """Return the given labels, or else the detector's.

        Args:
            nms_threshold: the IoU from which two detections get different classes in a test.

        Returns:
            (N,) foreground class ids.
        """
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
    if len(counts) == 1:
        return torch.zeros(counts[0], dtype=torch.int64, device=device)
    repeats = to_device(torch.tensor(counts, device="cpu"), device)
    return torch.repeat_interleave(repeats, output_size=sum(counts))


def best_foreground(scores: Tensor) -> Tensor:
    """Return the id of the best class, other than the background, along the last axis."""
    return scores[..., 1:].argmax(-1) + 1


@dataclass(frozen=True, eq=False)
class Prediction(TensorFields):
    """One image's objects and scored pairs, as tensors."""

    boxes: Tensor  # (n, 4) in pixels of the resized image
    labels: Tensor  # (n,) from 1
    scores: Tensor  # (n,)
    pairs: Tensor  # (m, 2) best triplet first
    probabilities: Tensor  # (m, K) "no relation" first
    attributes: Tensor | None = None  # (n, A) scores from 0 to 1, "no attribute" first
    # (m,) each pair's predicate, 0 for none, where the model's own decoding departs from the
    # product of the scores. The order of `pairs` is then its own too, and the graph carries ranks.
    choices: Tensor | None = None

    @classmethod
    def of_objects(
        cls, boxes: Tensor, labels: Tensor, scores: Tensor, attributes: Tensor | None = None
    ) -> Self:
        """Return these objects, without pairs."""
        pairs, probabilities = labels.new_zeros(0, 2), scores.new_zeros(0, 2)
        return cls(boxes, labels, scores, pairs, probabilities, attributes)

    @classmethod
    def of_batch(cls, objects: Objects) -> list[Self]:
        """Return each image's detections, which have labels and scores, without pairs."""
        assert objects.labels is not None and objects.scores is not None
        columns = [objects.boxes, objects.labels, objects.scores, objects.attributes]
        images = zip(*(c.split(objects.counts) for c in columns if c is not None), strict=True)
        return [cls.of_objects(*image) for image in images]

    def with_pairs(self, pairs: Tensor, probabilities: Tensor) -> Self:
        """Return these objects with the scored `pairs`, best triplet first."""
        best = probabilities[:, 1:].amax(1) * self.scores[pairs[:, 0]] * self.scores[pairs[:, 1]]
        # A frequency table gives many pairs one score; a stable sort ranks them alike everywhere.
        order = best.argsort(descending=True, stable=True)
        return replace(self, pairs=pairs[order], probabilities=probabilities[order])

    def cpu(self) -> Self:
        return self.to(torch.device("cpu"))

    def is_finite(self) -> bool:
        return all(torch.isfinite(t).all() for t in (self.boxes, self.scores, self.probabilities))

    def to_graph(
        self,
        image_id: str,
        vocabulary: Vocabulary,
        *,
        top: int,
        also_pairs: NDArray[np.int64] | None = None,
    ) -> SceneGraph:
        """Return every object, still in the resized frame, and the triplets that scoring reads.

        Those are the best `top` with one predicate a pair, the best `top` with any number, and
        the best predicate of each of `also_pairs`.
        """
        pairs, scores = self.pairs.numpy(), self.scores.numpy()
        probabilities = self.probabilities.numpy()[:, 1:]
        chosen = np.zeros(probabilities.shape, bool)
        wanted = np.arange(len(pairs)) < top
        if also_pairs is not None:
            wanted |= np.isin(_pair_keys(pairs), _pair_keys(also_pairs))
        best = probabilities.argmax(1) if self.choices is None else self.choices.numpy() - 1
        wanted &= best >= 0
        chosen[wanted, best[wanted]] = True

        triplets = probabilities * scores[pairs[:, :1]] * scores[pairs[:, 1:]]
        # A pair outside the best `top` has `top` triplets ahead of all of its own.
        leading = np.sort(np.argsort(-triplets.max(1), kind="stable")[:top])
        places = np.argsort(-triplets[leading], axis=None, kind="stable")[:top]
        at, columns = np.unravel_index(places, chosen.shape)
        chosen[leading[at], columns] = True

        rows, predicates = chosen.nonzero()
        order = np.argsort(-triplets[rows, predicates], kind="stable")
        rows, predicates = rows[order], predicates[order]
        ranks = np.where(wanted[rows] & (predicates == best[rows]), rows, -1)
        graph = SceneGraph(
            id=image_id,
            boxes=self.boxes.numpy(),
            labels=names(vocabulary.objects[label - 1] for label in self.labels.tolist()),
            object_scores=scores,
            pairs=pairs[rows],
            predicates=names(vocabulary.predicates[predicate] for predicate in predicates),
            relation_scores=probabilities[rows, predicates],
            ranks=None if self.choices is None else ranks,
            **named_attributes(self.attributes, vocabulary),
        )
        return graph if graph.ranks is None else graph.select_relations(graph.best_first())


def _pair_keys(pairs: NDArray[np.int64]) -> NDArray[np.int64]:
    return pairs[:, 0] << 32 | pairs[:, 1]


def require_finite(prediction: Prediction, image_id: str) -> None:
    """Raise a `CheckpointError` if a prediction holds a NaN or an infinity."""
    if not prediction.is_finite():
        raise CheckpointError(
            f"Image {image_id}: the model's output is not finite. Its weights have "
            "diverged, or overflow in half precision. Use an earlier checkpoint, or DTYPE float32."
        )
