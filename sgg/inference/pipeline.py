"""The prediction pipeline: decode an image, get its objects, relate them, and post-process."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from sgg.data.samples import Sample, SampleMaker, collate
from sgg.formats.given_objects import UNLABELLED
from sgg.inference.inputs import Input, ObjectValidator
from sgg.inference.postprocess import PostprocessOptions, Thresholds
from sgg.inference.verification import PAIRS, Verifier
from sgg.io.prefetch import work_ahead
from sgg.models.detectors.base import Detector
from sgg.models.detectors.open_vocab import OpenVocabDetector
from sgg.models.outputs import Prediction, require_finite
from sgg.models.relation.model import EncodedBatch, RelationModel
from sgg.models.relation.pair_pruning import PairPruner
from sgg.runtime.devices import Precision, friendly_oom
from sgg.structures.errors import ConfigError, PhotoError
from sgg.structures.graph import SceneGraph, names
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary, named_attributes

OnError = Callable[[str, PhotoError], object]  # takes the id of an image that cannot be read

_MEMORY_HINT = "Lower TEST.RELATION.PAIRS_PER_CHUNK or INPUT.MIN_SIZE_TEST with --set."


@dataclass(frozen=True, eq=False)
class Features:
    """Feature vectors: a row for each object and each relation of a graph, in its order."""

    objects: NDArray[np.float32]
    relations: NDArray[np.float32]
    embeddings: NDArray[np.float32] | None = None  # the detector's own, of the objects


@dataclass(frozen=True, eq=False)
class ImageResult:
    """The pipeline's output for one image."""

    graph: SceneGraph
    features: Features | None = None
    emptied_by: str | None = None  # the threshold of `PostprocessOptions` that left it no relation
    embeddings: NDArray[np.float32] | None = None  # each object's appearance, if the model has it


@dataclass(eq=False)
class _ImageState:
    """One image on its way through the pipeline. The later stages fill in the last fields."""

    input: Input
    options: PostprocessOptions
    sample: Sample  # resized, and without objects
    photo: Image.Image | None  # at full size, for the verifier
    find: Callable[[], SceneGraph] | None  # runs the external detector
    encoded: EncodedBatch = field(init=False)  # by the last forward pass
    rows: NDArray[np.int64] = field(init=False)  # of the graph's objects in `encoded`
    emptied_by: str | None = None

    def to_graph(self, prediction: Prediction, vocabulary: Vocabulary) -> SceneGraph:
        """Return every scored pair with its best predicate, in the image's own pixels."""
        image_id, plain = self.input.graph.id, replace(prediction, attributes=None).cpu()
        require_finite(plain, image_id)
        graph = plain.to_graph(image_id, vocabulary, top=0, also_pairs=plain.pairs.numpy())
        return self.sample.restore(graph, boxes_given=False)


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A loaded model with all that turns inputs into graphs.

    Each image goes through the model alone. In a batch, padding and the order of sums would let
    the other images change its graph.
    """

    model: RelationModel
    maker: SampleMaker
    precision: Precision
    validator: ObjectValidator
    load_detector: Callable[[], Detector] | None  # None leaves detection to the model
    identity: Callable[[], dict[str, str]]  # of the weights and settings
    thresholds: Thresholds
    has_attributes: bool  # whether a trained layer predicts them
    spelling: Mapping[str, str]  # the user's, by the model's label
    verifier: Verifier | None

    @cached_property
    def detector(self) -> Detector | None:
        """The external detector. It loads on first use, so that given boxes need no download."""
        if self.load_detector is not None:
            detector = self.load_detector()
            self.validator.check_detector(detector)
            return detector
        own = self.model.detector
        if Protocol.SGDET not in self.validator.protocols:
            file = own.setup.precomputed
            source = f" on the detections of {file.setup.name}" if file else ""
            raise ConfigError(
                f"This model was trained for {self.model.protocol}{source}, and finds no objects "
                "itself. Give it --boxes or --detector (in Python, boxes= or detector=)."
            )
        if isinstance(own, OpenVocabDetector):
            own.load()
        return None

    def run(
        self,
        inputs: Iterable[Input],
        options: PostprocessOptions,
        *,
        features: bool = False,
        embeddings: bool = False,
        on_error: OnError | None = None,
    ) -> Generator[ImageResult, None, None]:
        """Yield the result of each input, in order, while other threads decode the next ones.

        Args:
            inputs: the images, with or without boxes.
            options: which objects and triplets to keep.
            features: whether to compute `ImageResult.features`.
            embeddings: whether to fill in `ImageResult.embeddings`, which costs no further pass.
            on_error: is called for an image that cannot be read, which is then skipped.

        Raises:
            PhotoError: if an image cannot be read, and there is no `on_error`.
            DataError: if the model cannot take the given or detected objects.
            ConfigError: if the model lacks the detector, attributes or features that are needed.
        """
        if options.attributes and not self.has_attributes:
            raise ConfigError(
                "Attributes are asked for, but this model was not trained to predict any. Use one "
                "that was, such as by `sgg fit --attributes`, or do not ask for them."
            )
        ahead = work_ahead(
            lambda task: self._decode(*task, options, keep_photo=self.verifier is not None),
            ((each, None if each.has_boxes else self.detector) for each in inputs),
            may_wait=lambda task: task[0].pixels is None,
        )
        with closing(ahead):
            for (given, _), decoding in ahead:
                try:
                    image = decoding.result()
                except PhotoError as error:
                    if on_error is None:
                        raise
                    on_error(given.graph.id, error)
                else:
                    with torch.no_grad(), friendly_oom(_MEMORY_HINT):
                        result = self._infer(image, features)
                    yield replace(result, embeddings=self._looks(image)) if embeddings else result

    @torch.no_grad()
    def predicate_scores(self, given: Input, pair: tuple[int, int]) -> dict[str, float]:
        """Return every predicate's probability for one pair of the given boxes, best first."""
        image = self._decode(given, None, PostprocessOptions(), keep_photo=False)
        self._relate_boxes(image, given.graph)
        (scores,), _ = self._pair_outputs(image, np.array([pair], np.int64))
        named = zip(self.model.vocabulary.predicates, scores.tolist(), strict=True)
        return dict(sorted(named, key=lambda item: -item[1]))

    def _decode(
        self, given: Input, detector: Detector | None, options: PostprocessOptions, keep_photo: bool
    ) -> _ImageState:
        """Open and resize the image, as far as it is needed. This runs in another thread."""
        maker = self.maker
        are_labelled = (given.has_boxes or detector) and UNLABELLED not in given.graph.labels
        if are_labelled and self.model.detector.classifies_boxes:
            # That spares an open-vocabulary detector's forward pass, and its download.
            maker = replace(maker, needs_pixels=bool(options.attributes))
        blank, photo = given.open(needs_photo=bool(maker.needs_pixels or detector or keep_photo))
        sample = maker.for_test(blank, photo)
        find = detector.prepare_find(photo, blank) if detector and photo else None
        return _ImageState(given, options, sample, photo if keep_photo else None, find)

    def _infer(self, image: _ImageState, features: bool) -> ImageResult:
        options, detected = image.options, not image.input.has_boxes
        graph = self._detect(image) if detected else self._relate_boxes(image, image.input.graph)
        if self.verifier and image.photo and len(graph.pairs):
            rows, predicates = graph.best_first(PAIRS), self.model.vocabulary.predicates
            probabilities, _ = self._pair_outputs(image, graph.pairs[rows])
            graph = self.verifier(graph, rows, probabilities, predicates, image.photo)
        rows = options.relations(graph, detected=detected, parts=self.thresholds.parts)
        graph = graph.select_relations(rows)
        if options.min_score and options.top != 0 and len(graph.boxes) > 1 and not len(rows):
            image.emptied_by = "min_score"
        vectors = self._features(image, graph) if features else None
        return ImageResult(graph, vectors, image.emptied_by)

    def _detect(self, image: _ImageState) -> SceneGraph:
        """Return the detections that the options keep, with their relations."""
        if image.find:
            found = image.find()
        else:
            # The verifier may raise a pair's score, so it needs them all.
            pruner = None if self.verifier else _PostprocessPruner(self, image)
            found = self._forward(image, image.sample.graph, Protocol.SGDET, pruner)
        detector = self.detector or self.model.detector
        rows = image.options.objects(found, detector.default_min_score)
        if image.options.leaves_no_pair(found, rows):
            image.emptied_by = "min_object_score"
        kept = found.select_objects(rows)
        if self.detector:
            return self._relate_boxes(image, self.validator.usable(kept, detector))
        image.rows = rows
        return replace(kept, labels=self._respelled(kept))

    def _relate_boxes(self, image: _ImageState, given: SceneGraph) -> SceneGraph:
        """Return the given objects, under their own labels, with their relations.

        A missing label is predicted, and its confidence enters the object's score.
        """
        self.validator.check(given)
        objects = replace(given, labels=names(self.validator.label_map(given.labels)))
        missing, scores = given.labels == UNLABELLED, given.object_scores
        if missing.any() and not self.model.detector.classifies_boxes:
            graph = self._forward(image, objects, Protocol.SGCLS)
            assert graph.object_scores is not None
            confidence = np.where(missing, graph.object_scores, np.float32(1))
            scores = confidence if scores is None else confidence * scores
            if not missing.all():  # the relations must follow the labels that are given
                labels = np.where(missing, graph.labels, objects.labels)
                graph = self._forward(image, replace(objects, labels=labels), Protocol.PREDCLS)
        else:
            graph = self._forward(image, objects, Protocol.PREDCLS)
            scores = graph.object_scores if missing.any() else scores
        return replace(
            graph,
            boxes=given.boxes,
            labels=np.where(missing, self._respelled(graph), given.labels),
            object_scores=scores,
            object_ids=given.object_ids,
            extras=given.select_relations([]).extras,
            **given.columns("image") | graph.columns("image"),
            # The model ranked without these scores. With one predicate a pair, the product can.
            ranks=graph.ranks if given.object_scores is None else None,
        )

    def _forward(
        self,
        image: _ImageState,
        objects: SceneGraph,
        protocol: Protocol,
        pruner: PairPruner | None = None,
    ) -> SceneGraph:
        """Run the model once, and return every scored pair with its best predicate."""
        vocabulary = self.model.vocabulary  # it grows, where the head takes any label
        maker, blank = replace(self.maker, vocabulary=vocabulary), image.sample
        sample = maker.of_pixels(objects, blank.full_size, blank.size, blank.pixels, blank.photo)
        annotation = sample.annotation
        if self.has_attributes:  # they are predicted, even where the given boxes list some
            annotation = replace(annotation, attributes=None)
        if objects.object_scores is not None and self.model.detector.classifies_boxes:
            annotation = replace(annotation, scores=torch.from_numpy(objects.object_scores))
        batch = collate([replace(sample, annotation=annotation)], maker.preprocessing)
        with self.precision.autocast():
            image.encoded = self.model.encode_objects(batch.to(self.precision.device), protocol)
            (prediction,) = self.model.predict_relations(image.encoded, pruner)
        graph, options = image.to_graph(prediction, vocabulary), image.options
        image.rows = np.arange(len(graph.boxes))
        if not self.has_attributes or options.attributes is False:
            return graph
        limits = (options.min_attribute_score, options.max_attributes)
        return replace(graph, **named_attributes(prediction.attributes, vocabulary, *limits))

    def _pair_outputs(
        self, image: _ImageState, pairs: NDArray[np.int64]
    ) -> tuple[NDArray[np.float32], Tensor | None]:
        """Return the probability of each predicate for these pairs of a graph, and their features.

        The pairs are scored again, so that asking for this cannot change the graph.
        """
        rows = torch.from_numpy(image.rows[pairs]).to(self.precision.device)
        with self.precision.autocast():
            probabilities, features = self.model.pair_outputs(image.encoded, rows)
        return _to_numpy(probabilities[:, 1:]), features

    def _features(self, image: _ImageState, graph: SceneGraph) -> Features:
        _, relations = self._pair_outputs(image, graph.pairs)
        objects, embeddings = image.encoded.encoding.features, image.encoded.objects.embeddings
        if objects is None or relations is None:
            raise ConfigError(
                "This model's head computes no features. Use another, or ask for none."
            )
        own = None if embeddings is None else _to_numpy(embeddings)[image.rows]
        return Features(_to_numpy(objects)[image.rows], _to_numpy(relations), own)

    def _looks(self, image: _ImageState) -> NDArray[np.float32] | None:
        vectors = image.encoded.objects.embeddings
        if vectors is None and self.model.needs_pixels:
            vectors = image.encoded.encoding.features
        return None if vectors is None else _to_numpy(vectors)[image.rows]

    def _respelled(self, graph: SceneGraph) -> NDArray[np.object_]:
        return names(self.spelling.get(label, label) for label in graph.labels)


@dataclass(frozen=True)
class _PostprocessPruner(PairPruner):
    """A pruner of the pairs of the model's own detections that post-processing would drop."""

    pipeline: Pipeline
    image: _ImageState

    def objects(self, found: Prediction) -> Tensor:
        model = self.pipeline.model
        graph = self.image.to_graph(found, model.vocabulary)
        rows = self.image.options.objects(graph, model.detector.default_min_score)
        return torch.from_numpy(np.isin(np.arange(len(found.boxes)), rows))

    def min_score(self, scored: Prediction) -> float:
        graph = self.image.to_graph(scored, self.pipeline.model.vocabulary)
        options = self.image.options
        rows = options.relations(graph, detected=True, parts=self.pipeline.thresholds.parts)
        if len(rows) and len(rows) == options.top:
            return float(graph.triplet_scores()[rows[-1]])
        return options.min_score


def _to_numpy(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.float().cpu().numpy()
