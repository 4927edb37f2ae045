"""Turning an annotated graph and its photo into a model's input, and collating batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sgg.data.transforms import Augmentation, Preprocessing, rgb_bytes
from sgg.io.images import open_photo, resize, warn_of_other_size
from sgg.structures.batch import Annotation, Batch, Origin, Size
from sgg.structures.boxes import Boxes, clip, is_empty, scale_boxes
from sgg.structures.errors import DataError
from sgg.structures.graph import Integers, SceneGraph
from sgg.structures.vocabulary import Vocabulary

_FLIPS = (Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM)


@dataclass(frozen=True, eq=False)
class Sample:
    """One image as a model takes it, with what is needed to map a prediction back."""

    graph: SceneGraph
    full_size: Size  # the frame of the graph's boxes
    size: Size  # after resizing
    pixels: Tensor | None  # (H, W, 3) RGB bytes
    annotation: Annotation
    kept: Integers  # the graph's objects that the annotation holds
    seed: int = 0
    flipped: tuple[bool, bool] = (False, False)
    photo: Image.Image | None = None  # `pixels` as a photo, where that is asked for

    @property
    def origin(self) -> Origin:
        return Origin(self.graph.id, self.full_size, self.flipped, self.graph.image)

    def copy(self) -> "Sample":
        """Return the sample with tensors of its own."""
        pixels = None if self.pixels is None else self.pixels.clone()
        return replace(self, pixels=pixels, annotation=self.annotation.map_tensors(torch.clone))

    def restore(self, prediction: SceneGraph, *, boxes_given: bool) -> SceneGraph:
        """Return a prediction for this sample in the photo's own pixels."""
        columns = self.graph.columns("image")
        columns.pop("crowds", None)  # they are ground truth
        columns["width"], columns["height"] = self.full_size
        if boxes_given:
            given = self.graph.select_objects(self.kept)
            return replace(prediction, boxes=given.boxes, object_ids=given.object_ids, **columns)
        boxes = scale_boxes(prediction.boxes, self.size, self.full_size)
        return replace(prediction, boxes=boxes, **columns)


@dataclass(frozen=True)
class SampleMaker:
    """Makes training and test samples from graphs.

    Args:
        vocabulary: gives the names their ids.
        preprocessing: the resizing and normalisation.
        needs_pixels: whether the model reads the photo.
        as_original: reproduces two quirks on which the published Visual Genome metrics rest. EXIF
            rotation is ignored, and at test time the model is not given empty boxes.
        needs_photos: whether a sample also holds its pixels as a photo.
    """

    vocabulary: Vocabulary
    preprocessing: Preprocessing
    needs_pixels: bool = True
    as_original: bool = False
    needs_photos: bool = False

    def for_test(self, graph: SceneGraph, photo: Image.Image | None = None) -> Sample:
        """Return a test sample, without relations. `photo` replaces the graph's image file."""
        photo, full_size = self._open(graph, photo)
        size = self.preprocessing.resized(photo.size if photo else full_size)
        return self.of_pixels(graph, full_size, size, *self._resized(photo, size))

    def of_pixels(
        self,
        graph: SceneGraph,
        full_size: Size,
        size: Size,
        pixels: Tensor | None,
        photo: Image.Image | None = None,
    ) -> Sample:
        """Return a test sample for a photo that has been resized already."""
        boxes = clip(graph.boxes, *full_size)
        kept = np.flatnonzero(~is_empty(boxes)) if self.as_original else np.arange(len(boxes))
        boxes = scale_boxes(boxes[kept], full_size, size)
        annotation = self._annotation(graph.select_objects(kept), boxes, np.zeros((0, 3), np.int64))
        return Sample(graph, full_size, size, pixels, annotation, kept, photo=photo)

    def for_training(self, graph: SceneGraph, augmentation: Augmentation, seed: int) -> Sample:
        """Return an augmented sample. A box empty after clipping is dropped with its relations."""
        random = np.random.default_rng(seed)
        photo, full_size = self._open(graph, None)
        short_side = int(random.choice(self.preprocessing.short_sides))
        size = self.preprocessing.resized(photo.size if photo else full_size, short_side)
        kept = np.flatnonzero(~is_empty(clip(graph.boxes, *full_size)))
        photo = augmentation.jitter(photo, random) if photo else None
        flipped = augmentation.flips(random)
        pixels, photo = self._resized(photo, size, flipped)
        usable = graph.select_objects(kept)
        boxes = Origin(graph.id, full_size, flipped).place(usable.boxes, size)
        annotation = self._annotation(usable, boxes, self._one_predicate_a_pair(usable, random))
        return Sample(graph, full_size, size, pixels, annotation, kept, seed, flipped, photo)

    def _resized(
        self, photo: Image.Image | None, size: Size, flipped: tuple[bool, bool] = (False, False)
    ) -> tuple[Tensor | None, Image.Image | None]:
        """Return the RGB bytes, and the same as a photo if that is needed."""
        if photo is None:
            return None, None
        photo = resize(photo, size)
        for flip in compress(_FLIPS, flipped):
            photo = photo.transpose(flip)
        return rgb_bytes(photo), photo if self.needs_photos else None

    def _open(
        self, graph: SceneGraph, photo: Image.Image | None
    ) -> tuple[Image.Image | None, Size]:
        recorded = (graph.width, graph.height) if graph.width and graph.height else None
        if recorded and not self.needs_pixels:
            return None, recorded
        if photo is None:
            if graph.image is None:
                raise DataError(f"Image {graph.id} names no photo. Give its path under 'image'.")
            photo = open_photo(graph.image, upright=not self.as_original)
        if recorded and recorded != photo.size:
            warn_of_other_size(graph.id, recorded, photo.size)
        return photo if self.needs_pixels else None, recorded or photo.size

    def _one_predicate_a_pair(self, graph: SceneGraph, random: np.random.Generator) -> Integers:
        """Return (r, 3) relations, with one predicate sampled for each pair."""
        ids = self.vocabulary.predicate_ids
        predicates = np.array([ids[name] for name in graph.predicates], np.int64)
        relations = random.permutation(np.column_stack([graph.pairs, predicates]))
        keys = relations[:, 0] * len(graph.boxes) + relations[:, 1]
        return relations[np.unique(keys, return_index=True)[1]]

    def _annotation(self, graph: SceneGraph, boxes: Boxes, relations: Integers) -> Annotation:
        ids = [self.vocabulary.object_ids.get(name, 0) for name in graph.labels]
        columns = [boxes, np.array(ids, np.int64), relations]
        if self.vocabulary.attributes:
            columns.append(self.vocabulary.multi_hot_attributes(graph))
        return Annotation(*map(torch.from_numpy, columns))


@dataclass(frozen=True, eq=False)
class ByteBatch(Batch):
    """A batch whose `pixels` are still RGB bytes, which are a quarter as much to copy."""

    preprocessing: Preprocessing = field(kw_only=True)

    def to(self, device: torch.device) -> Batch:  # type: ignore[override]
        """Return the batch that a model takes, normalised on `device`."""
        columns = vars(super().to(device))
        del columns["preprocessing"]
        if columns["pixels"] is not None:
            pixels = self.preprocessing.normalise(columns["pixels"].permute(0, 2, 3, 1))
            for slot, (width, height) in zip(pixels, self.sizes, strict=True):
                slot[height:].zero_()
                slot[:, width:].zero_()
            columns["pixels"] = pixels.permute(0, 3, 1, 2)
        return Batch(**columns)


def collate(samples: Sequence[Sample], preprocessing: Preprocessing) -> Batch:
    """Return a normalised batch of the samples. Each is at the top left, padded with zeros."""
    return collate_bytes(samples, preprocessing).to(torch.device("cpu"))


def collate_bytes(samples: Sequence[Sample], preprocessing: Preprocessing) -> ByteBatch:
    """Return a batch that becomes `collate`'s when it is moved to the model's device."""
    sizes = tuple(sample.size for sample in samples)
    pixels = None
    if samples[0].pixels is not None:
        width, height = preprocessing.padded((max(w for w, _ in sizes), max(h for _, h in sizes)))
        pixels = samples[0].pixels.new_zeros(len(samples), height, width, 3)
        for slot, sample in zip(pixels, samples, strict=True):
            slot[: sample.size[1], : sample.size[0]] = sample.pixels
        pixels = pixels.permute(0, 3, 1, 2)
    annotations = tuple(sample.annotation for sample in samples)
    seeds = tuple(sample.seed for sample in samples)
    origins = tuple(sample.origin for sample in samples)
    photos = tuple(sample.photo for sample in samples if sample.photo)
    return ByteBatch(
        pixels, sizes, annotations, seeds, origins, photos=photos, preprocessing=preprocessing
    )
