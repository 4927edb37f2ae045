"""From one decoded photo, with or without its objects, to the graph that is shown."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgg.data.samples import Sample, SampleMaker, collate
from sgg.engine.devices import Precision
from sgg.engine.testing import require_finite
from sgg.inference.selection import PostprocessOptions
from sgg.models.detectors.outside import UNLABELLED, only_objects
from sgg.models.prediction import Prediction
from sgg.models.relation.model import EncodedBatch, RelationModel
from sgg.models.relation.search import PairPruner
from sgg.structures.attributes import named_attributes
from sgg.structures.errors import ConfigError
from sgg.structures.graph import SceneGraph
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class Features:
    """A row for each object and each relation of a graph, in its order."""

    objects: NDArray[np.float32]
    relations: NDArray[np.float32]
    embeddings: NDArray[np.float32] | None = None  # the detector's own, of the objects


@dataclass(frozen=True, eq=False)
class Draft:
    """Every pair of the objects, each with its best predicate."""

    graph: SceneGraph
    scenes: EncodedBatch
    rows: NDArray[np.int64]  # of the graph's objects in `scenes`
    starved: bool = False  # whether the objects' threshold left fewer than two


@dataclass(frozen=True)
class Relater:
    """Each photo goes through the model alone.

    In a batch, padding and the order of sums would let its neighbours change its graph.
    """

    model: RelationModel
    maker: SampleMaker
    precision: Precision
    has_attributes: bool = False  # whether a trained layer predicts them
    parts: Collection[str] = ()  # as in `PostprocessOptions.relations`

    def detect(self, photo: Sample, selection: PostprocessOptions, *, prune: bool = True) -> Draft:
        """Relate what the model's own detector finds. `prune` skips pairs that cannot be kept."""
        pruner = _PostprocessPruner(photo, selection, self.model, self.parts) if prune else None
        draft = self._run(photo, photo.graph, Protocol.SGDET, selection, pruner)
        graph = photo.restore(draft.graph, boxes_given=False)
        rows = selection.objects(graph, self.model.detector.default_min_score)
        return Draft(
            only_objects(graph, rows), draft.scenes, rows, selection.leaves_no_pair(graph, rows)
        )

    def relate(self, photo: Sample, given: SceneGraph, selection: PostprocessOptions) -> Draft:
        """Relate these objects. A label that is predicted brings its confidence into the score."""
        missing, labels, scores = given.labels == UNLABELLED, given.labels, given.object_scores
        in_one_pass = self.model.detector.classifies_boxes
        if in_one_pass:
            draft = self._run(photo, given, Protocol.PREDCLS, selection)
            scores = draft.graph.object_scores if missing.any() else scores
        elif missing.any():
            draft = self._run(photo, given, Protocol.SGCLS, selection)
            assert draft.graph.object_scores is not None
            labels = np.where(missing, draft.graph.labels, labels)
            confidence = np.where(missing, draft.graph.object_scores, np.float32(1))
            scores = confidence if scores is None else confidence * scores
        if not in_one_pass and (not missing.any() or not missing.all()):
            draft = self._run(photo, replace(given, labels=labels), Protocol.PREDCLS, selection)
        graph = replace(
            photo.restore(draft.graph, boxes_given=False),
            boxes=given.boxes,
            object_scores=scores,
            object_ids=given.object_ids,
            extras=given.extras,
            # The model ranked without these scores. With one predicate a pair, the product can.
            ranks=draft.graph.ranks if given.object_scores is None else None,
        )
        return replace(draft, graph=graph)

    def features(self, draft: Draft, pairs: NDArray[np.int64]) -> Features:
        """The pairs are scored once more, so that asking for this cannot change a graph."""
        device = self.precision.device
        with self.precision.autocast():
            chosen = torch.from_numpy(draft.rows[pairs]).to(device)
            relations = self.model.pair_features(draft.scenes, chosen)
        objects = draft.scenes.encoding.features
        if objects is None or relations is None:
            raise ConfigError(
                "This model's head computes no features. Use another, or ask for none."
            )
        embeddings = draft.scenes.objects.embeddings
        return Features(
            objects.float().cpu().numpy()[draft.rows],
            relations.float().cpu().numpy(),
            None if embeddings is None else embeddings.float().cpu().numpy()[draft.rows],
        )

    def probabilities(self, draft: Draft, pairs: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return (M, K) the probability of each of the model's predicates, for each pair."""
        chosen = torch.from_numpy(draft.rows[pairs]).to(self.precision.device)
        with self.precision.autocast():
            return self.model.pair_probabilities(draft.scenes, chosen)[:, 1:].cpu().numpy()

    def _run(
        self,
        photo: Sample,
        objects: SceneGraph,
        protocol: Protocol,
        selection: PostprocessOptions,
        pruner: PairPruner | None = None,
    ) -> Draft:
        vocabulary = self.model.vocabulary  # it grows, where the head takes any label
        maker = replace(self.maker, vocabulary=vocabulary)
        sample = maker.of_pixels(objects, photo.full_size, photo.size, photo.pixels, photo.photo)
        if self.has_attributes:  # they are predicted, even where the given boxes list some
            sample = replace(sample, annotation=replace(sample.annotation, attributes=None))
        if objects.object_scores is not None and self.model.detector.classifies_boxes:
            scores = torch.from_numpy(objects.object_scores)
            sample = replace(sample, annotation=replace(sample.annotation, scores=scores))
        batch = collate([sample], maker.preprocessing).to(self.precision.device)
        with self.precision.autocast():
            scenes = self.model.encode_objects(batch, protocol)
            (prediction,) = self.model.predict_relations(scenes, pruner)
        require_finite(prediction, sample)
        graph = _every_pair(prediction, objects.id, vocabulary)
        if self.has_attributes and selection.attributes is not False:
            limits = (selection.min_attribute_score, selection.max_attributes)
            graph = replace(graph, **named_attributes(prediction.attributes, vocabulary, *limits))
        return Draft(graph, scenes, np.arange(len(graph.boxes)))


@dataclass(frozen=True)
class _PostprocessPruner(PairPruner):
    """What `selection` keeps of the model's own detections, so that no other pair is scored."""

    photo: Sample
    selection: PostprocessOptions
    model: RelationModel
    parts: Collection[str]

    def objects(self, found: Prediction) -> Tensor:
        rows = self.selection.objects(self._graph(found), self.model.detector.default_min_score)
        return torch.from_numpy(np.isin(np.arange(len(found.boxes)), rows))

    def min_score(self, scored: Prediction) -> float:
        graph = self._graph(scored)
        rows = self.selection.relations(graph, detected=True, parts=self.parts)
        if len(rows) and len(rows) == self.selection.top:
            return float(graph.triplet_scores()[rows[-1]])
        return self.selection.min_score

    def _graph(self, prediction: Prediction) -> SceneGraph:
        prediction = prediction.cpu()
        require_finite(prediction, self.photo)
        graph = _every_pair(prediction, self.photo.graph.id, self.model.vocabulary)
        return self.photo.restore(graph, boxes_given=False)


def _every_pair(prediction: Prediction, image_id: str, vocabulary: Vocabulary) -> SceneGraph:
    plain = replace(prediction, attributes=None)
    return plain.to_graph(image_id, vocabulary, top=0, also_pairs=plain.pairs.numpy())
