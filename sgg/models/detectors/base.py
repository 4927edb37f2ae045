"""The `Detector` interface and its registry, with the detectors for a function and given boxes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from PIL import Image
from torch import Tensor, nn

from sgg.formats.given_objects import read_detections
from sgg.models.detectors.external import ExternalDetections
from sgg.models.layers.common import Configurable
from sgg.models.outputs import Objects, Prediction
from sgg.structures.batch import Annotation, Batch, constant
from sgg.structures.boxes import scale_boxes
from sgg.structures.errors import ConfigError
from sgg.structures.graph import SceneGraph
from sgg.structures.protocol import Protocol
from sgg.structures.registry import Registry
from sgg.structures.vocabulary import Vocabulary


@dataclass(frozen=True)
class PixelFormat:
    """How the config's INPUT section normalises a batch's pixels."""

    bgr255: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def rgb(self, batch: Batch) -> list[Tensor]:
        """Return a batch's images without normalisation or padding.

        Args:
            batch: the images, with `pixels`.

        Returns:
            A (3, height, width) RGB tensor from 0 to 1 for each resized image.
        """
        assert batch.pixels is not None
        values = batch.pixels
        if any(self.mean) or {*self.std} != {1}:  # two slow passes, as the channels are last
            mean, std = constant([self.mean, self.std], values)[..., None, None]
            values = values * std + mean
        values = values.flip(1) / 255 if self.bgr255 else values
        photos = zip(values.clamp(0, 1), batch.sizes, strict=True)
        return [photo[:, :height, :width] for photo, (width, height) in photos]

    def photos(self, batch: Batch) -> list[Image.Image]:
        """Return `rgb(batch)` as PIL images."""
        arrays = ((rgb * 255).round().byte().permute(1, 2, 0).cpu() for rgb in self.rgb(batch))
        return [Image.fromarray(array.numpy()) for array in arrays]


@dataclass(frozen=True)
class DetectorSetup:
    """What a detector is told of its model, such as the `vocabulary` and the `pixel_format`."""

    name: str  # the registered one, a hub id, a function's or a file's
    vocabulary: Vocabulary
    pixel_format: PixelFormat
    external: ExternalDetections
    precomputed: "Detector | None" = None  # a file of detections that replace its own in SGDet
    needs_maps: bool = True  # False under a head that reads no appearance
    detects: bool = True  # False where the boxes are given

    def for_finder(self, name: str) -> Self:
        """Return the setup of a detector that only finds objects, for the same model."""
        return replace(self, name=name, precomputed=None, needs_maps=False)


class Detector(Configurable):
    """Base of the object detectors, which are usually frozen under a relation head.

    A new one implements `feature_maps`, `find` or both; or `detect`, to do all in one pass.

    Args:
        setup: a `DetectorSetup`.
        options: an instance of the class's `Options`.
    """

    setup: DetectorSetup
    # An external detector brings its own weights, and tells classes by name.
    is_external: ClassVar[bool] = True
    needs_pixels: ClassVar[bool] = True
    needs_photos: bool = False  # if so, `Batch.photos` holds the images without normalisation
    has_fixed_classes: bool = True  # if not, the model may call `add_labels`
    classifies_boxes: ClassVar[bool] = False  # it labels given boxes itself, and no head has to
    # If so, its parameters train together with the relation head, by `Objects.losses`.
    trains_with_head: bool = False
    default_min_score: float = 0.1  # of an object in a prediction; it differs among families
    former_min_score: float | None = None  # its default in sgg 0.1.0, if that was another
    sees_padding: ClassVar[bool] = True  # whether the padding of a batch changes an image's maps
    channels: int = 0  # of its feature maps; 0 if it has none
    strides: tuple[int, ...] = ()  # of its feature maps; each is twice the one before
    labels: tuple[str, ...] = ()  # all that `find` can give, where that is known

    def feature_maps(self, batch: Batch) -> list[Tensor]:
        """Return the maps that appearance is pooled from.

        Args:
            batch: B images, whose `pixels` are (B, 3, H, W), normalised and padded.

        Returns:
            A (B, channels, H / stride, W / stride) map for each of `strides`, finest first.
        """
        return []

    def find(self, photo: Image.Image) -> Any:
        """Return the objects of one image.

        Args:
            photo: the resized RGB image.

        Returns:
            (boxes, class names, scores), with the boxes as x1 y1 x2 y2 in its pixels.
        """
        raise NotImplementedError

    def prepare_find(self, photo: Image.Image, blank: SceneGraph) -> Callable[[], SceneGraph]:
        """Return a call that gives `blank` with the image's detections, checked.

        The boxes are in the frame of `blank`'s size, if it has one.
        A prediction runs this ahead of the call, in other threads, so preprocessing belongs here.
        """
        frame = (blank.width or photo.width, blank.height or photo.height)

        def find() -> SceneGraph:
            found = read_detections(self.find(photo), blank, self.setup.name)
            return replace(found, boxes=scale_boxes(found.boxes, photo.size, frame))

        return find

    def find_in_batch(self, batch: Batch) -> list[SceneGraph]:
        """Return each image's detections, in pixels of the resized image."""
        if not self.finds_objects:
            raise finds_nothing(self.setup.name)
        photos = batch.photos or self.setup.pixel_format.photos(batch)
        ids = [origin.id for origin in batch.origins] or map(str, range(len(photos)))
        blanks = map(SceneGraph.empty, ids)
        return [self.prepare_find(*image)() for image in zip(photos, blanks, strict=True)]

    def add_labels(self, labels: Sequence[str]) -> None:
        """Give the next class ids to new labels. An override calls this too.

        Args:
            labels: names that the vocabulary lacks.
        """
        known = self.setup.vocabulary
        vocabulary = replace(known, objects=(*known.objects, *labels))
        external = replace(self.setup.external, vocabulary=vocabulary)
        self.setup = replace(self.setup, vocabulary=vocabulary, external=external)

    def look_for(self, labels: Sequence[str]) -> None:
        """Detect only these labels of the vocabulary. This is for an open-vocabulary detector."""
        raise NotImplementedError

    def lr_factor(self, parameter: str) -> float:
        """Return the factor on the learning rate of a named parameter."""
        return 1.0

    def frozen_modules(self) -> list[nn.Module]:
        """Return the modules whose weights never change in training, for `optimize_for_cpu`.

        The default is the whole detector if it has nothing to train, and otherwise no module:
        weights without a gradient may still change, as a momentum encoder's do.
        """
        return [self] if is_frozen(self) else []

    def run_identity(self) -> str:
        """Return a text that changes when the detections would, for a run that resumes."""
        return self.setup.name

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the losses of training the detector alone.

        Args:
            batch: the images, with their annotations.

        Returns:
            Scalars by name.

        Raises:
            ConfigError: unless a subclass overrides this.
        """
        raise ConfigError(
            f"The detector {self.setup.name} is frozen, and cannot be trained. To train a relation "
            "head on it, set MODEL.RELATION_ON True."
        )

    @property
    def finds_objects(self) -> bool:
        return type(self).find is not Detector.find or type(self).detect is not Detector.detect

    @property
    def takes_names(self) -> bool:
        return type(self).look_for is not Detector.look_for

    @property
    def predicts_attributes(self) -> bool:
        return False

    @property
    def external_source(self) -> str | None:
        """Where the objects of SGDet come from, unless that is a detector trained here."""
        if self.setup.precomputed is not None:
            return self.setup.precomputed.setup.name
        return self.setup.name if self.is_external else None

    def check_images(self, image_ids: Collection[str]) -> None:
        """Refuse, before any long work, images on which `detect` would fail."""
        if self.setup.precomputed is not None:
            self.setup.precomputed.check_images(image_ids)
        elif self.external_source and self.setup.detects:
            self.setup.external.check_labels(self.labels, self.external_source)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. A frozen detector's dropout and batch norms stay in eval mode."""
        super().train(mode and not is_frozen(self))
        self.training = mode
        return self

    def detect(self, batch: Batch, protocol: Protocol) -> tuple[Objects, list[Tensor]]:
        """Return a batch's objects and feature maps. This default calls `feature_maps` and `find`.

        Args:
            batch: the images, with their annotations.
            protocol: what is given. Given boxes must come back unchanged and in order.

        Returns:
            The objects, with `targets` in training and any `embeddings`, and the maps.

        Raises:
            SggError: if the objects must be found and cannot be, or `find` returns bad ones.
        """
        maps = self.feature_maps(batch) if self.setup.needs_maps else []
        if protocol.gives_boxes:
            objects = self.given_objects(batch, maps, protocol)
        elif source := self.external_source:
            objects = self._external_objects(batch, source)
        else:
            objects = self.own_objects(batch, maps)
        if self.setup.vocabulary.attributes and objects.attributes is None:
            objects = self.with_attributes(objects, maps)
        return objects, maps

    def predict(self, batch: Batch) -> list[Prediction]:
        """Return the detections of each image, for a test of the detector alone."""
        return Prediction.of_batch(self.detect(batch, Protocol.SGDET)[0])

    def own_objects(self, batch: Batch, maps: list[Tensor]) -> Objects:
        """Return the objects of SGDet. This is for a detector that is not `is_external`."""
        raise NotImplementedError

    def classify(self, batch: Batch, maps: list[Tensor], objects: Objects) -> Tensor:
        """Return (N, C) logits for the given boxes of SGCls."""
        if self.finds_objects and type(self).find is not Detector.find:
            return self.setup.external.hints(self.find_in_batch(batch), batch)
        return objects.boxes.new_zeros(objects.boxes.shape[0], self.setup.vocabulary.num_classes)

    def with_attributes(self, objects: Objects, maps: list[Tensor]) -> Objects:
        """Return the objects with attribute logits. This default makes all equally likely."""
        shape = (objects.boxes.shape[0], self.setup.vocabulary.num_attributes)
        return replace(objects, attribute_logits=objects.boxes.new_zeros(shape))

    def attribute_targets(self, boxes: Sequence[Tensor], batch: Batch) -> Tensor | None:
        """Return, in training, the ground-truth attributes that each image's boxes match."""
        if not self.training or not self.setup.vocabulary.attributes:
            return None
        images = zip(boxes, batch.annotations, strict=True)
        match = self.setup.external.match
        return torch.cat([true_attributes(truth, *match(own, truth)) for own, truth in images])

    def given_objects(self, batch: Batch, maps: list[Tensor], protocol: Protocol) -> Objects:
        """Return the objects of PredCls or SGCls."""
        objects = Objects.given(batch)
        known = [truth.attributes for truth in batch.annotations if truth.attributes is not None]
        attributes = torch.cat(known) if known else None
        if self.training:
            objects = replace(objects, targets=objects.labels, attribute_targets=attributes)
        if protocol.gives_labels:
            return replace(objects, attributes=attributes)
        return replace(objects, labels=None, logits=self.classify(batch, maps, objects))

    def _external_objects(self, batch: Batch, source: str) -> Objects:
        external, found = self.setup.external, (self.setup.precomputed or self).find_in_batch(batch)
        external.report_unknown((label for graph in found for label in graph.labels), source)
        objects = external.objects(found, batch, training=self.training)
        targets = self.attribute_targets(objects.boxes.split(objects.counts), batch)
        return replace(objects, attribute_targets=targets)


class FunctionDetector(Detector):
    """A function from an upright RGB image to (boxes, labels[, scores]), or to a dict of them."""

    has_fixed_classes = False
    default_min_score = 0.0

    def __init__(self, setup: DetectorSetup, function: Callable[[Image.Image], Any]) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        super().__init__(setup.for_finder(name), self.NoOptions())
        self._function = function

    def find(self, photo: Image.Image) -> Any:
        return self._function(photo)


def is_frozen(module: nn.Module) -> bool:
    """Return whether none of the module's parameters takes a gradient."""
    return not any(tensor.requires_grad for tensor in module.parameters())


def true_attributes(truth: Annotation, labels: Tensor, rows: Tensor) -> Tensor:
    """Return (n, A) ground-truth attributes for a `Matcher`'s results; none where unmatched."""
    assert truth.attributes is not None
    padded = nn.functional.pad(truth.attributes, (0, 0, 0, 1))  # an image may have no box
    return padded[rows] * (labels > 0)[:, None]


def finds_nothing(name: str) -> ConfigError:
    """Return the error for a detector that is asked for objects and has no `find`."""
    return ConfigError(
        f"The detector {name} finds no objects as it is set up. Name a file of detections as "
        "DATASETS.DETECTIONS, or use a detector that does, or give the boxes (PredCls or SGCls)."
    )


DETECTORS: Registry[type[Detector]] = Registry("detector")


class GivenBoxes(Detector):
    """The detector of a model that reads no pixels: its objects are given, or precomputed."""

    needs_pixels = False
    has_fixed_classes = False
    finds_objects = False

    def add_labels(self, labels: Sequence[str]) -> None:
        """Do nothing: precomputed detections keep to the trained classes."""

    def detect(self, batch: Batch, protocol: Protocol) -> tuple[Objects, list[Tensor]]:
        is_precomputed = protocol is Protocol.SGDET and self.setup.precomputed is not None
        if not protocol.gives_labels and not is_precomputed:
            raise ConfigError(
                f"This model has no detector, so it cannot run {protocol}. "
                "Give it boxes with their labels."
            )
        return super().detect(batch, protocol)
