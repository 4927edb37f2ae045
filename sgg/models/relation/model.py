"""The one relation model: a detector, which is usually frozen, features and a head."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sgg.models.base import Model
from sgg.models.detectors.base import Detector
from sgg.models.features.pooling import BoxFeatures
from sgg.models.features.union import UnionFeatures
from sgg.models.layers.common import mean_cross_entropy
from sgg.models.outputs import Objects, Prediction, best_foreground
from sgg.models.relation.debias import Debiasing
from sgg.models.relation.head import Encoding, Feature, Pairs, PairScores, RelationHead
from sgg.models.relation.nms import relation_nms
from sgg.models.relation.pair_pruning import PairPruner, score_with_pruning
from sgg.models.relation.pairs import PairSampler, TrainingImage, candidate_pairs
from sgg.models.relation.predicate_map import PredicateMap
from sgg.ops.permutation import seeded
from sgg.ops.roi_align import prepare_maps
from sgg.structures.batch import Batch
from sgg.structures.protocol import Protocol

_EXTRACTOR_LAYERS = ("object_features.mlp.", "union_features.mlp.", "union_features.reduce.")


@dataclass(frozen=True)
class RelationRules:
    """How a relation model samples, scores and suppresses pairs. None of it has weights."""

    sampler: PairSampler
    label_smoothing: float
    test_overlapping_only: bool  # for detections; given boxes are always all paired
    pairs_per_chunk: int  # at test time
    nms_threshold: float = 0.0  # of relation NMS; 0 is off


@dataclass(frozen=True, eq=False)
class EncodedBatch:
    """A batch, as far as the model gets before it looks at pairs."""

    protocol: Protocol
    objects: Objects
    maps: list[Tensor]
    encoding: Encoding


class RelationModel(Model):
    """A detector, feature extractors and a relation head.

    `protocol` differs from the head's own where the labels of detections are final.
    """

    protocol: Protocol

    def __init__(
        self,
        detector: Detector,
        object_features: BoxFeatures | None,
        union_features: UnionFeatures | None,
        head: RelationHead[Any],
        rules: RelationRules,
        debiasing: Debiasing,
        protocol: Protocol | None = None,
    ) -> None:
        super().__init__(detector, head.setup.vocabulary, protocol or head.setup.protocol)
        if not detector.trains_with_head:
            detector.requires_grad_(False)
        self.detect = detector.detect  # a run may put its cache here
        self.object_features = object_features
        self.union_features = union_features
        self.head = head
        self.rules = rules
        self.debiasing = debiasing
        self.predicate_map: PredicateMap | None = None
        # A layer that training never runs must not count as trainable, or DDP waits for it.
        extractors = {Feature.APPEARANCE: object_features, Feature.UNION: union_features}
        for feature, extractor in extractors.items():
            if extractor is not None and feature not in head.needs(training=True):
                extractor.requires_grad_(False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        encoded = self.encode_objects(batch, self.protocol)
        objects, images = encoded.objects, self._training_images(encoded.objects, batch)
        drawn = zip(map(self.debiasing.trained.sample_pairs, images), objects.spans, strict=True)
        sampled = torch.cat([rows + rows.new_tensor([own.start] * 2 + [0]) for rows, own in drawn])
        # All pairs go through at once, because the batch norms of their features must see them all.
        pairs = replace(self.pair_features(encoded, sampled[:, :2]), targets=sampled[:, 2])
        if Feature.RELATED in self._needs:
            pairs = replace(pairs, related=tuple(image.related() for image in images))
        scores = self.head(objects, encoded.encoding, pairs)

        losses = {"loss_rel": self.debiasing.trained.loss(scores.logits.float(), sampled[:, 2])}
        logits = _first_given(scores.object_logits, encoded.encoding.object_logits)
        if logits is not None and objects.targets is not None:
            losses["loss_refine_obj"] = mean_cross_entropy(
                logits, objects.targets, self.rules.label_smoothing
            )
        return {**losses, **scores.losses, **objects.losses}

    def predict(self, batch: Batch, *, pruner: PairPruner | None = None) -> list[Prediction]:
        return self.predict_relations(self.encode_objects(batch, self.protocol), pruner)

    def encode_objects(self, batch: Batch, protocol: Protocol) -> EncodedBatch:
        """Return a batch's objects with their encoding, ready for `predict_relations`.

        `protocol` lets a model be given more than it was trained with, such as boxes.
        """
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.detector.trains_with_head):
            objects, maps = self.detect(batch, protocol)
        return self.encode(objects, maps, protocol)

    def encode(self, objects: Objects, maps: list[Tensor], protocol: Protocol) -> EncodedBatch:
        """Return a detector's objects and maps with the head's encoding."""
        maps = prepare_maps(maps) if Feature.UNION in self._needs else maps
        appearance = None
        if self.object_features is not None and Feature.APPEARANCE in self._needs:
            appearance = self.object_features(maps, objects.boxes, objects.images)
        encoding = self.head.encode(objects, appearance)
        if encoding.features is None:
            encoding = replace(encoding, features=appearance)
        return EncodedBatch(protocol, objects, maps, encoding)

    def predict_relations(
        self, encoded: EncodedBatch, pruner: PairPruner | None = None
    ) -> list[Prediction]:
        """Return each image's prediction, on the CPU. It may lack pairs that `pruner` drops."""
        threshold, images = self.rules.nms_threshold, range(len(encoded.objects.counts))
        # Relation NMS lets a pair of any rank take a predicate from another.
        found = [self._relate(encoded, i, None if threshold else pruner).cpu() for i in images]
        if not threshold:
            return found
        return [relation_nms(each, threshold, encoded.protocol, pruner) for each in found]

    def pair_outputs(self, encoded: EncodedBatch, pairs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return (M, K) probabilities, "no relation" first, and the head's features, if any."""
        rows: Tensor | slice = slice(None)
        if self.head.pairs_interact:
            spans = encoded.objects.spans
            every = torch.cat([self.candidates(encoded, span) + span.start for span in spans])
            parts = [self._score_together(encoded, every)]
            strides = pairs.new_tensor([len(encoded.objects.boxes), 1])
            rows = torch.searchsorted((every * strides).sum(1), (pairs * strides).sum(1))
        else:
            parts = [self._score(encoded, each) for each in pairs.split(self.rules.pairs_per_chunk)]
        probabilities = torch.cat([self.probabilities(part) for part in parts])
        features = _joined(part.features for part in parts)
        return probabilities[rows], None if features is None else features[rows]

    def use_predicates(self, predicates: Sequence[str]) -> Mapping[str, str]:
        """Predict only these predicates, which the head need not have been trained on.

        Returns:
            For each that it knows only by its meaning, the nearest one that it was trained on.
        """
        device = next(self.parameters()).device
        trained = self.head.setup.vocabulary.predicates
        self.predicate_map = PredicateMap(trained, predicates).to(device)
        self.vocabulary = replace(self.vocabulary, predicates=tuple(predicates))
        return self.predicate_map.by_meaning

    def extend_vocabulary(self, labels: Iterable[str]) -> list[str]:
        new = super().extend_vocabulary(labels)
        if not new or self.detector.has_fixed_classes or not self.head.takes_any_label:
            return new
        self.detector.add_labels(new)
        self.head.add_labels(new)
        self.vocabulary = replace(self.vocabulary, objects=(*self.vocabulary.objects, *new))
        return []

    def notes(self) -> list[str]:
        return self.head.notes()

    def lr_factor(self, parameter: str) -> float:
        if parameter.startswith("detector."):
            return self.detector.lr_factor(parameter)
        return self.head.feature_lr_factor if parameter.startswith(_EXTRACTOR_LAYERS) else 1.0

    def _training_images(self, objects: Objects, batch: Batch) -> list[TrainingImage]:
        detected, images = not self.protocol.gives_boxes, []
        for span, truth, seed in zip(objects.spans, batch.annotations, batch.seeds, strict=True):
            boxes, labels = truth.boxes, truth.labels
            if detected:
                assert objects.targets is not None
                boxes, labels = objects.boxes[span], objects.targets[span]
            images.append(
                TrainingImage(boxes, labels, truth, detected, seeded(seed), self.rules.sampler)
            )
        return images

    def _relate(self, encoded: EncodedBatch, image: int, pruner: PairPruner | None) -> Prediction:
        span, objects = encoded.objects.spans[image], encoded.objects.of_image(image)
        pairs, encoding = self.candidates(encoded, span), encoded.encoding
        together, logits = None, encoding.object_logits
        if self.head.pairs_interact:
            # As in the original, a lone object is labelled after exchanging messages with itself.
            edges = pairs.new_zeros(1, 2) if len(objects.boxes) == 1 else pairs
            together = self._score_together(encoded, edges + span.start)
            logits = _first_given(together.object_logits, logits)
        logits = None if logits is None else logits[span]
        found = self.final_objects(objects, logits)

        def probabilities_of(chunk: Tensor) -> Tensor:
            return self.probabilities(self._score(encoded, chunk + span.start, mirrored=True))

        def rank(found: Prediction, pruner: PairPruner | None) -> Prediction:
            if together is not None:
                return found.with_pairs(pairs, self.probabilities(together)[: len(pairs)])
            # Pairs without pooled features are so cheap on a GPU that launching ops dominates.
            is_cheap = pairs.is_cuda and not self._needs & (Feature.UNION | Feature.LAYOUT)
            chunk = self.rules.pairs_per_chunk * (16 if is_cheap else 1)
            return score_with_pruning(found, pairs, probabilities_of, pruner, chunk)

        if (own_scores := self.ranking_scores(encoded.protocol, logits)) is not None:
            ranked = rank(replace(found, scores=own_scores), None)
            choices = best_foreground(ranked.probabilities)
            ranked = replace(ranked, scores=found.scores, choices=choices)
        else:
            ranked = rank(found, pruner)
        if encoding.attribute_logits is None:
            return replace(ranked, attributes=objects.attributes)
        return replace(ranked, attributes=encoding.attribute_logits[span].float().sigmoid())

    def ranking_scores(self, protocol: Protocol, logits: Tensor | None) -> Tensor | None:
        """Return the object scores that order the pairs, where they are not those reported."""
        if self.head.ranks_by_own_labels and protocol.gives_labels and logits is not None:
            return logits.float().softmax(1)[:, 1:].amax(1)
        return None

    def probabilities(self, scores: PairScores) -> Tensor:
        """Return (M, K) probabilities of the wanted predicates, after any debiasing."""
        probabilities = self.debiasing.adjust(scores.logits).softmax(1)
        return probabilities if self.predicate_map is None else self.predicate_map(probabilities)

    def candidates(self, encoded: EncodedBatch, span: slice) -> Tensor:
        """Return the (m, 2) pairs to score among one image's objects, row by row."""
        overlapping = self.rules.test_overlapping_only and not encoded.protocol.gives_boxes
        return candidate_pairs(encoded.objects.boxes[span], overlapping=overlapping)

    def _score(self, encoded: EncodedBatch, rows: Tensor, *, mirrored: bool = False) -> PairScores:
        return self.head(
            encoded.objects, encoded.encoding, self.pair_features(encoded, rows, mirrored)
        )

    def _score_together(self, encoded: EncodedBatch, rows: Tensor) -> PairScores:
        """Return the scores of all candidates from one call, with their features made in chunks."""
        order = (rows.amin(1) * len(encoded.objects.boxes) + rows.amax(1)).argsort(stable=True)
        size = self.rules.pairs_per_chunk + self.rules.pairs_per_chunk % 2
        chunks = [
            self.pair_features(encoded, chunk, mirrored=True) for chunk in rows[order].split(size)
        ]
        joined = _joined(c.union for c in chunks), _joined(c.layout for c in chunks)
        union, layout = (None if each is None else each[order.argsort()] for each in joined)
        return self.head(encoded.objects, encoded.encoding, Pairs(rows, union, layout))

    def pair_features(self, encoded: EncodedBatch, rows: Tensor, mirrored: bool = False) -> Pairs:
        """Return pairs with the features that the head needs. `mirrored` is as for unions."""
        union = layout = None
        if self.union_features is not None:
            if Feature.UNION in self._needs:
                union = self.union_features(encoded.maps, encoded.objects, rows, mirrored=mirrored)
            if Feature.LAYOUT in self._needs:
                layout = self.union_features.layout(encoded.objects, rows)
        return Pairs(rows, union, layout)

    def final_objects(self, objects: Objects, logits: Tensor | None) -> Prediction:
        """Return one image's boxes, labels and scores, given the head's `logits` if it has any."""
        scores = objects.boxes.new_ones(objects.boxes.shape[0])
        scores = scores if objects.scores is None else objects.scores
        if objects.labels is not None:
            return Prediction.of_objects(objects.boxes, objects.labels, scores)
        logits = _first_given(logits, objects.logits)
        assert logits is not None
        labels = objects.decide_labels(logits, self.head.setup.late_nms_threshold)
        rows = torch.arange(labels.shape[0], device=labels.device)
        per_class = objects.boxes_per_class
        boxes = objects.boxes if per_class is None else per_class[rows, labels]
        confidence = logits.float().softmax(1)[rows, labels]
        return Prediction.of_objects(boxes, labels, confidence * scores)

    @property
    def _needs(self) -> Feature:
        return self.head.needs(self.training)


def _first_given(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first


def _joined(parts: Iterable[Tensor | None]) -> Tensor | None:
    found = [part for part in parts if part is not None]
    return torch.cat(found) if found else None
