"""The prediction pipeline of a checkpoint, on PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from sgg.data.samples import Sample, SampleMaker, collate_bytes
from sgg.formats.given_objects import UNLABELLED
from sgg.inference.inputs import Input
from sgg.inference.pipeline import Features, ImageState, Pipeline
from sgg.inference.postprocess import PostprocessOptions
from sgg.inference.verification import PAIRS, Verifier
from sgg.models.detectors.base import Detector
from sgg.models.detectors.open_vocab import OpenVocabDetector
from sgg.models.outputs import Prediction, require_finite
from sgg.models.relation.model import EncodedBatch, RelationModel
from sgg.models.relation.pair_pruning import PairPruner
from sgg.runtime.devices import Precision, friendly_oom, using_device
from sgg.structures.errors import ConfigError
from sgg.structures.graph import SceneGraph
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary, named_attributes

_MEMORY_HINT = "Lower TEST.RELATION.PAIRS_PER_CHUNK or INPUT.MIN_SIZE_TEST with --set."


@dataclass(eq=False)
class _TorchImage(ImageState):
    sample: Sample  # resized, and without objects
    photo: Image.Image | None  # at full size, for the verifier
    find: Callable[[], SceneGraph] | None  # runs the external detector
    encoded: EncodedBatch = field(init=False)  # by the last forward pass

    def to_graph(self, prediction: Prediction, vocabulary: Vocabulary) -> SceneGraph:
        """Return every scored pair with its best predicate, in the image's own pixels."""
        image_id, plain = self.input.graph.id, replace(prediction, attributes=None).cpu()
        require_finite(plain, image_id)
        graph = plain.to_graph(image_id, vocabulary, top=0, also_pairs=plain.pairs.numpy())
        return self.sample.restore(graph, boxes_given=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class TorchPipeline(Pipeline[_TorchImage]):
    """The pipeline of a `RelationModel`, with any external detector and verifier."""

    model: RelationModel
    maker: SampleMaker
    precision: Precision
    load_detector: Callable[[], Detector] | None  # None leaves detection to the model
    verifier: Verifier | None

    @property
    def vocabulary(self) -> Vocabulary:
        return self.model.vocabulary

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

    @property
    def default_min_score(self) -> float:
        return (self.detector or self.model.detector).default_min_score

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with torch.no_grad(), friendly_oom(_MEMORY_HINT), self.precision.autocast():
            yield

    def _decode(
        self, given: Input, detector: Detector | None, options: PostprocessOptions
    ) -> _TorchImage:
        maker, keep_photo = self.maker, self.verifier is not None
        are_labelled = (given.has_boxes or detector) and UNLABELLED not in given.graph.labels
        if are_labelled and self.classifies_boxes:
            # That spares an open-vocabulary detector's forward pass, and its download.
            maker = replace(maker, needs_pixels=bool(options.attributes))
        blank, photo = given.open(needs_photo=bool(maker.needs_pixels or detector or keep_photo))
        sample = maker.for_test(blank, photo)
        find = detector.prepare_find(photo, blank) if detector and photo else None
        return _TorchImage(given, options, sample, photo if keep_photo else None, find)

    def _find(self, image: _TorchImage) -> SceneGraph:
        if image.find:
            with torch.no_grad(), friendly_oom(_MEMORY_HINT):
                return image.find()
        # The verifier may raise a pair's score, so it needs them all.
        pruner = None if self.verifier else _PostprocessPruner(self, image)
        return self._forward(image, image.sample.graph, Protocol.SGDET, pruner)

    def _forward(
        self,
        image: _TorchImage,
        objects: SceneGraph,
        protocol: Protocol,
        pruner: PairPruner | None = None,
    ) -> SceneGraph:
        vocabulary = self.model.vocabulary  # it grows, where the head takes any label
        maker, blank = replace(self.maker, vocabulary=vocabulary), image.sample
        sample = maker.of_pixels(objects, blank.full_size, blank.size, blank.pixels, blank.photo)
        annotation = sample.annotation
        if self.has_attributes:  # they are predicted, even where the given boxes list some
            annotation = replace(annotation, attributes=None)
        if objects.object_scores is not None and self.classifies_boxes:
            annotation = replace(annotation, scores=torch.from_numpy(objects.object_scores))
        batch = collate_bytes([replace(sample, annotation=annotation)], maker.preprocessing)
        with self._computing():
            image.encoded = self.model.encode_objects(batch.to(self.precision.device), protocol)
            (prediction,) = self.model.predict_relations(image.encoded, pruner)
        graph, options = image.to_graph(prediction, vocabulary), image.options
        image.rows = np.arange(len(graph.boxes))
        if not self.has_attributes or options.attributes is False:
            return graph
        limits = (options.min_attribute_score, options.max_attributes)
        return replace(graph, **named_attributes(prediction.attributes, vocabulary, *limits))

    def _verified(self, image: _TorchImage, graph: SceneGraph) -> SceneGraph:
        if not (self.verifier and image.photo and len(graph.pairs)):
            return graph
        rows = graph.best_first(PAIRS)
        probabilities = self._probabilities(image, graph.pairs[rows])
        with torch.no_grad(), friendly_oom(_MEMORY_HINT), using_device(self.precision.device):
            return self.verifier(
                graph, rows, probabilities, self.vocabulary.predicates, image.photo
            )

    def _probabilities(self, image: _TorchImage, pairs: NDArray[np.int64]) -> NDArray[np.float32]:
        return self._pair_outputs(image, pairs)[0]

    def _pair_outputs(
        self, image: _TorchImage, pairs: NDArray[np.int64]
    ) -> tuple[NDArray[np.float32], Tensor | None]:
        """Return the probability of each predicate for these pairs of a graph, and their features.

        The pairs are scored again, so that asking for this cannot change the graph.
        """
        rows = torch.from_numpy(image.rows[pairs]).to(self.precision.device)
        with self._computing():
            probabilities, features = self.model.pair_outputs(image.encoded, rows)
        return _to_numpy(probabilities[:, 1:]), features

    def _features(self, image: _TorchImage, graph: SceneGraph) -> Features:
        _, relations = self._pair_outputs(image, graph.pairs)
        objects, embeddings = image.encoded.encoding.features, image.encoded.objects.embeddings
        if objects is None or relations is None:
            raise ConfigError(
                "This model's head computes no features. Use another, or ask for none."
            )
        own = None if embeddings is None else _to_numpy(embeddings)[image.rows]
        return Features(_to_numpy(objects)[image.rows], _to_numpy(relations), own)

    def _embeddings(self, image: _TorchImage) -> NDArray[np.float32] | None:
        vectors = image.encoded.objects.embeddings
        if vectors is None and self.model.needs_pixels:
            vectors = image.encoded.encoding.features
        return None if vectors is None else _to_numpy(vectors)[image.rows]


@dataclass(frozen=True)
class _PostprocessPruner(PairPruner):
    """A pruner of the pairs of the model's own detections that post-processing would drop."""

    pipeline: TorchPipeline
    image: _TorchImage

    def objects(self, found: Prediction) -> Tensor:
        graph = self.image.to_graph(found, self.pipeline.vocabulary)
        rows = self.image.options.objects(graph, self.pipeline.default_min_score)
        return torch.from_numpy(np.isin(np.arange(len(found.boxes)), rows))

    def min_score(self, scored: Prediction) -> float:
        graph = self.image.to_graph(scored, self.pipeline.vocabulary)
        options = self.image.options
        rows = options.relations(graph, detected=True, parts=self.pipeline.thresholds.parts)
        if len(rows) and len(rows) == options.top:
            return float(graph.triplet_scores()[rows[-1]])
        return options.min_score


def _to_numpy(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.float().cpu().numpy()
