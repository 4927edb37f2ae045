"""The prediction pipeline: from decoded images, through objects and relations, to graphs."""

from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgg.data.samples import Sample, SampleMaker, collate
from sgg.inference.inputs import Decoded, Input, decode
from sgg.inference.postprocess import PostprocessOptions, Thresholds
from sgg.inference.verification import PAIRS, Verifier
from sgg.io.prefetch import work_ahead
from sgg.models.base import Model
from sgg.models.detectors.base import Detector
from sgg.models.detectors.external import UNLABELLED, LabelMap, check_corners, only_objects
from sgg.models.detectors.open_vocab import OpenVocabDetector
from sgg.models.outputs import Prediction, require_finite
from sgg.models.relation.model import EncodedBatch, RelationModel
from sgg.models.relation.pair_pruning import PairPruner
from sgg.runtime.devices import Precision, friendly_oom
from sgg.structures.errors import ConfigError, DataError, PhotoError, list_some, suggest
from sgg.structures.graph import SceneGraph, names
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary, named_attributes

MAX_BOXES = 500  # in one photo; every pair of them is scored


class ObjectValidator:
    """`protocols` are those that the model's trained layers can serve."""

    def __init__(
        self, model: Model, protocols: Collection[Protocol], renames: Mapping[str, str]
    ) -> None:
        self._model = model
        self.protocols = protocols
        own = model.detector.setup.intake.label_map.renames
        self.label_map = LabelMap({**own, **renames}, "To keep them, use --rename OLD NEW.")
        # A head that was trained to name an outside detector's boxes names any other's too.
        self._relabels = model.detector.setup.intake.relabel and Protocol.SGCLS in protocols

    def renamed(self, graph: SceneGraph) -> SceneGraph:
        """Return the objects under the model's names for them."""
        return replace(graph, labels=names(self.label_map(graph.labels)))

    def check(self, graph: SceneGraph) -> None:
        """Refuse objects unless the model can take every one of them."""
        if len(graph.boxes) > MAX_BOXES:
            raise DataError(
                f"image {graph.id}: has {len(graph.boxes)} boxes, and the limit is {MAX_BOXES}. "
                "Give fewer."
            )
        check_corners(graph)
        unlabelled = graph.labels == UNLABELLED
        if unlabelled.any() and Protocol.SGCLS not in self.protocols:
            raise DataError(
                f"image {graph.id}, object {unlabelled.argmax()}: has no label, and this model was "
                "not trained to name boxes. Label every box, or use an SGCls or SGDet model."
            )
        self._require_known(self.label_map(graph.labels[~unlabelled]), f"image {graph.id}")

    def check_detector(self, detector: Detector) -> None:
        """Refuse a label that the user chose and the model lacks, or a detector of no use."""
        labels = list(dict.fromkeys(self.label_map(detector.labels)))
        if self._relabels and detector.has_fixed_classes:
            return
        if not detector.has_fixed_classes or self._model.extend_vocabulary(labels) == labels:
            self._require_known(labels, detector.setup.name)

    def usable(self, found: SceneGraph, detector: Detector) -> SceneGraph:
        """Return the detections that the model can take, and warn once of each other label."""
        if self._relabels and detector.has_fixed_classes:
            return replace(found, labels=names([UNLABELLED] * len(found.labels)))
        if not detector.has_fixed_classes:
            return found
        self._model.extend_vocabulary(self.label_map(found.labels))
        vocabulary = self._model.vocabulary
        self.label_map.report_unknown(found.labels, vocabulary, detector.setup.name)
        return only_objects(found, np.flatnonzero(self.label_map.ids(found.labels, vocabulary)))

    def _require_known(self, labels: Iterable[str], place: str) -> None:
        if unknown := self._model.extend_vocabulary(labels):
            known = self._model.vocabulary.objects
            raise DataError(
                f"{place}: the model does not know {list_some([repr(n) for n in unknown], 10)}."
                f"{suggest(unknown[0], known)} Its {len(known)} labels are {list_some(known)}. "
                "Map yours to them with --rename OLD NEW, or use `open-vocab`, which takes any."
            )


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
        require_finite(prediction, sample.graph.id)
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
        require_finite(prediction, self.photo.graph.id)
        graph = _every_pair(prediction, self.photo.graph.id, self.model.vocabulary)
        return self.photo.restore(graph, boxes_given=False)


def _every_pair(prediction: Prediction, image_id: str, vocabulary: Vocabulary) -> SceneGraph:
    plain = replace(prediction, attributes=None)
    return plain.to_graph(image_id, vocabulary, top=0, also_pairs=plain.pairs.numpy())


OnError = Callable[[str, PhotoError], object]  # takes the id of a photo that cannot be read

_MEMORY_CURE = "Lower TEST.RELATION.PAIRS_PER_CHUNK or INPUT.MIN_SIZE_TEST with --set."


@dataclass(frozen=True, eq=False)
class Result:
    graph: SceneGraph
    features: Features | None = None
    emptied_by: str | None = None  # the threshold of `PostprocessOptions` that left it no relation


@dataclass(frozen=True, eq=False)
class Pipeline:
    relater: Relater
    admission: ObjectValidator
    load_detector: Callable[[], Detector] | None  # None leaves it to the model
    identity: Callable[[], dict[str, str]]  # of the weights and settings
    thresholds: Thresholds
    spelling: Mapping[str, str] = field(default_factory=dict)  # the user's, by the model's label
    verifier: Verifier | None = None

    @cached_property
    def detector(self) -> Detector | None:
        """It loads when it is first needed, so that given boxes need no download."""
        if self.load_detector is not None:
            detector = self.load_detector()
            self.admission.check_detector(detector)
            return detector
        if Protocol.SGDET not in self.admission.protocols:
            model = self.relater.model
            listed = model.detector.setup.listed
            raise ConfigError(
                f"This model was trained for {model.protocol}"
                f"{f' on the detections of {listed.setup.name}' if listed else ''}, and finds no "
                "objects itself. Give it --boxes or --detector (in Python, boxes= or detector=)."
            )
        if isinstance(own := self.relater.model.detector, OpenVocabDetector):
            own.load()
        return None

    def run(
        self,
        jobs: Iterable[Input],
        selection: PostprocessOptions,
        *,
        features: bool = False,
        on_error: OnError | None = None,
    ) -> Generator[Result, None, None]:
        if selection.attributes and not self.relater.has_attributes:
            raise ConfigError(
                "Attributes are asked for, but this model was not trained to predict any. Use one "
                "that was, such as by `sgg fit --attributes`, or do not ask for them."
            )
        tasks = ((job, None if job.has_boxes else self.detector) for job in jobs)
        ahead = work_ahead(
            lambda task: self._decode(*task, selection),
            tasks,
            may_wait=lambda task: task[0].pixels is None,
        )
        with closing(ahead):
            for (job, _), decoding in ahead:
                try:
                    decoded = decoding.result()
                except PhotoError as error:
                    if on_error is None:
                        raise
                    on_error(job.graph.id, error)
                else:
                    yield self._infer(job, decoded, selection, features)

    @torch.no_grad()
    def predicate_scores(self, job: Input, pair: tuple[int, int]) -> dict[str, float]:
        """Return every predicate's probability for one pair of the job's boxes, best first."""
        selection = PostprocessOptions()
        draft = self._relate(
            self._decode(job, None, selection, verifies=False), job.graph, selection
        )
        (scores,) = self.relater.probabilities(draft, np.array([pair], np.int64)).tolist()
        named = zip(self.relater.model.vocabulary.predicates, scores, strict=True)
        return dict(sorted(named, key=lambda item: -item[1]))

    def _decode(
        self,
        job: Input,
        detector: Detector | None,
        selection: PostprocessOptions,
        *,
        verifies: bool = True,
    ) -> Decoded:
        """Objects that have their labels spare an open-vocabulary detector's pass and download."""
        maker = self.relater.maker
        are_labelled = (job.has_boxes or detector) and UNLABELLED not in job.graph.labels
        if are_labelled and self.relater.model.detector.classifies_boxes:
            maker = replace(maker, needs_pixels=bool(selection.attributes))
        return decode(job, maker, detector, keep_photo=verifies and self.verifier is not None)

    @torch.no_grad()
    def _infer(
        self, job: Input, decoded: Decoded, selection: PostprocessOptions, features: bool
    ) -> Result:
        with friendly_oom(_MEMORY_CURE):
            if job.has_boxes:
                draft = self._relate(decoded, job.graph, selection)
            elif self.detector is None:
                draft = self.relater.detect(decoded.sample, selection, prune=not self.verifier)
                draft = replace(draft, graph=self._respelled(draft.graph))
            else:
                draft = self._detect(self.detector, decoded, selection)
            graph = self._verified(draft, decoded)
            rows = selection.relations(graph, detected=not job.has_boxes, parts=self.relater.parts)
            graph = graph.with_relations(rows)
            emptied_by = "min_object_score" if draft.starved else None
            if (
                selection.min_score
                and selection.top != 0
                and len(graph.boxes) > 1
                and not len(rows)
            ):
                emptied_by = "min_score"
            computed = self.relater.features(draft, graph.pairs) if features else None
            return Result(graph, computed, emptied_by)

    def _relate(
        self, decoded: Decoded, objects: SceneGraph, selection: PostprocessOptions
    ) -> Draft:
        """The objects keep their own labels, whatever the model calls them."""
        self.admission.check(objects)
        draft = self.relater.relate(decoded.sample, self.admission.renamed(objects), selection)
        predicted = self._respelled(draft.graph).labels
        labels = np.where(objects.labels == UNLABELLED, predicted, objects.labels)
        return replace(draft, graph=replace(draft.graph, labels=labels))

    def _respelled(self, graph: SceneGraph) -> SceneGraph:
        return replace(graph, labels=names(self.spelling.get(n, n) for n in graph.labels))

    def _verified(self, draft: Draft, decoded: Decoded) -> SceneGraph:
        graph = draft.graph
        if self.verifier is None or not len(graph.pairs):
            return graph
        assert decoded.photo is not None
        rows, predicates = graph.best_first(PAIRS), self.relater.model.vocabulary.predicates
        probabilities = self.relater.probabilities(draft, graph.pairs[rows])
        return self.verifier(graph, rows, probabilities, predicates, decoded.photo)

    def _detect(self, detector: Detector, decoded: Decoded, selection: PostprocessOptions) -> Draft:
        assert decoded.find is not None
        found = decoded.find()
        rows = selection.objects(found, detector.default_min_score)
        usable = self.admission.usable(only_objects(found, rows), detector)
        draft = self._relate(decoded, usable, selection)
        return replace(draft, starved=selection.leaves_no_pair(found, rows))
