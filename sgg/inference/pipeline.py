"""The prediction pipeline: decode an image, get its objects, relate them, and post-process.

This is what every runtime shares. `TorchPipeline` and `OnnxPipeline` run the model.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from sgg.formats.given_objects import UNLABELLED
from sgg.inference.inputs import Input, ObjectValidator
from sgg.inference.postprocess import PostprocessOptions, Thresholds
from sgg.io.prefetch import work_ahead
from sgg.structures.errors import ConfigError, PhotoError
from sgg.structures.graph import SceneGraph, names
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary

if TYPE_CHECKING:
    from sgg.models.detectors.base import Detector

OnError = Callable[[str, PhotoError], object]  # takes the id of an image that cannot be read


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
class ImageState:
    """One image on its way through the pipeline. A runtime adds its pixels and its outputs."""

    input: Input
    options: PostprocessOptions
    rows: NDArray[np.int64] = field(init=False)  # of the graph's objects in the model's outputs
    emptied_by: str | None = field(default=None, init=False)


State = TypeVar("State", bound=ImageState)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pipeline(ABC, Generic[State]):
    """A loaded model with all that turns inputs into graphs.

    Each image goes through the model alone. In a batch, padding and the order of sums would let
    the other images change its graph.
    """

    device: str
    validator: ObjectValidator
    identity: Callable[[], dict[str, str]]  # of the weights and settings
    thresholds: Thresholds
    has_attributes: bool  # whether a trained layer predicts them
    classifies_boxes: bool  # whether PredCls takes boxes without a label, and the boxes' scores
    spelling: Mapping[str, str]  # the user's, by the model's label

    @property
    @abstractmethod
    def vocabulary(self) -> Vocabulary:
        """The model's labels, predicates and attributes."""

    @property
    @abstractmethod
    def detector(self) -> "Detector | None":
        """The external detector, or None for the model's own. With neither, it raises an error."""

    @property
    @abstractmethod
    def default_min_score(self) -> float:
        """The detector's own threshold for objects."""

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
            lambda task: self._decode(*task, options),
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
                    yield self._infer(image, features=features, embeddings=embeddings)

    def predicate_scores(self, given: Input, pair: tuple[int, int]) -> dict[str, float]:
        """Return every predicate's probability for one pair of the given boxes, best first."""
        image = self._decode(given, None, PostprocessOptions())
        self._relate_boxes(image, given.graph)
        (scores,) = self._probabilities(image, np.array([pair], np.int64))
        named = zip(self.vocabulary.predicates, scores.tolist(), strict=True)
        return dict(sorted(named, key=lambda item: -item[1]))

    @abstractmethod
    def _decode(
        self, given: Input, detector: "Detector | None", options: PostprocessOptions
    ) -> State:
        """Open and resize the image, as far as it is needed. This runs in another thread."""

    @abstractmethod
    def _find(self, image: State) -> SceneGraph:
        """Return the detections in the image's own pixels, with any pairs that were scored."""

    @abstractmethod
    def _forward(self, image: State, objects: SceneGraph, protocol: Protocol) -> SceneGraph:
        """Run the model once, and return every scored pair with its best predicate."""

    @abstractmethod
    def _probabilities(self, image: State, pairs: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the probability of each predicate for these pairs of the image's graph."""

    @abstractmethod
    def _features(self, image: State, graph: SceneGraph) -> Features:
        """Return the feature vectors of the image's graph."""

    @abstractmethod
    def _embeddings(self, image: State) -> NDArray[np.float32] | None:
        """Return the appearance of the objects of the image's graph, if the model has it."""

    def _verified(self, image: State, graph: SceneGraph) -> SceneGraph:
        """Return the graph after any second model has looked at its predicates."""
        return graph

    def _infer(self, image: State, *, features: bool, embeddings: bool) -> ImageResult:
        options, detected = image.options, not image.input.has_boxes
        graph = self._detect(image) if detected else self._relate_boxes(image, image.input.graph)
        graph = self._verified(image, graph)
        rows = options.relations(graph, detected=detected, parts=self.thresholds.parts)
        graph = graph.select_relations(rows)
        if options.min_score and options.top != 0 and len(graph.boxes) > 1 and not len(rows):
            image.emptied_by = "min_score"
        return ImageResult(
            graph,
            self._features(image, graph) if features else None,
            image.emptied_by,
            self._embeddings(image) if embeddings else None,
        )

    def _detect(self, image: State) -> SceneGraph:
        """Return the detections that the options keep, with their relations."""
        found = self._find(image)
        rows = image.options.objects(found, self.default_min_score)
        if image.options.leaves_no_pair(found, rows):
            image.emptied_by = "min_object_score"
        kept = found.select_objects(rows)
        if self.detector:
            return self._relate_boxes(image, self.validator.usable(kept, self.detector))
        image.rows = rows
        return replace(kept, labels=self._respelled(kept))

    def _relate_boxes(self, image: State, given: SceneGraph) -> SceneGraph:
        """Return the given objects, under their own labels, with their relations.

        A missing label is predicted, and its confidence enters the object's score.
        """
        self.validator.check(given)
        objects = replace(given, labels=names(self.validator.label_map(given.labels)))
        missing, scores = given.labels == UNLABELLED, given.object_scores
        if missing.any() and not self.classifies_boxes:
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

    def _respelled(self, graph: SceneGraph) -> NDArray[np.object_]:
        return names(self.spelling.get(label, label) for label in graph.labels)
