"""The inputs of a prediction: listing and opening the images, and validating their objects."""

import logging
import os
import typing
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from sgg.formats.given_objects import UNLABELLED, LabelMap, check_corners
from sgg.formats.joins import ImageIndex, JoinCheck
from sgg.formats.table import GraphTable
from sgg.io.image_paths import absolute, common_folder, find_photos, id_below
from sgg.io.images import PhotoLike, as_photo, photo_size
from sgg.structures.errors import DataError, PhotoError, list_some, suggest
from sgg.structures.graph import SceneGraph, names
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary

if TYPE_CHECKING:
    from sgg.models.detectors.base import Detector

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

MAX_BOXES = 500  # in one image; every pair of them is scored


@dataclass(frozen=True, eq=False)
class Input:
    """One image to predict on."""

    graph: SceneGraph  # the id, the image's path, any recorded size, and any given objects
    has_boxes: bool = False
    pixels: PhotoLike | None = None  # an image that is not a file

    def open(self, *, needs_photo: bool) -> tuple[SceneGraph, Image.Image | None]:
        """Return a graph with the image's size and no objects, and the image if it is needed.

        A recorded size is kept, as the frame of the boxes. Otherwise the size is the image's.
        """
        graph, photo = _without_objects(self.graph), None
        if needs_photo or self.pixels is not None:
            source = graph.image if self.pixels is None else self.pixels
            if source is None:
                raise PhotoError(f"image {graph.id}: has no file. Give its path under 'image'.")
            photo = as_photo(source)
        if graph.width and graph.height:
            return graph, photo
        if photo is not None:
            width, height = photo.size
        elif graph.image is not None:
            width, height = photo_size(graph.image)
        else:
            raise PhotoError(f"image {graph.id}: has no size. Give its 'width' and 'height'.")
        return replace(graph, width=width, height=height), photo


@dataclass(frozen=True, eq=False)
class InputList:
    """Inputs that are known in advance. Each is built when it is asked for, to spare memory."""

    photos: Mapping[str, Path | None]  # by id, in the order of the output
    boxes: GraphTable | None = None  # one graph for each image
    dataset: GraphTable | None = None  # likewise, if the images come from one; it gives their sizes

    def select(self, ids: Collection[str]) -> Iterator[Input]:
        """Yield the inputs with these ids, in the list's order."""
        for row, (image_id, photo) in enumerate(self.photos.items()):
            if image_id not in ids:
                continue
            if self.boxes is not None:
                yield Input(replace(self.boxes[row], id=image_id, image=photo), has_boxes=True)
            elif self.dataset is not None:
                yield Input(_without_objects(self.dataset[row]))
            else:
                yield Input(SceneGraph.empty(image_id, photo))


def photos_under(paths: Sequence[PathLike]) -> dict[str, Path]:
    """Return the images that these files and folders name, by id."""
    found = find_photos(paths)
    if found.strays:
        strays = list_some([stray.name for stray in found.strays], 3)
        logger.info("Files passed over, as not images: %d (%s).", len(found.strays), strays)
    return found.photos


def boxes_of(photos: Mapping[str, Path | None], boxes: GraphTable) -> GraphTable:
    """Return each image's graph, found by its id, its file, or its id without the suffix."""
    index = ImageIndex(boxes.ids, boxes.photos())
    check = JoinCheck(index, "the boxes", "the images")
    rows, missing = [], []
    for image_id, photo in photos.items():
        named = image_id if index.with_id(image_id) else image_id.rpartition(".")[0]
        if found := index.find(named, photo):
            rows.append(found[0])
            check.photos(image_id, found[0], photo)
        else:
            missing.append(image_id)
    if missing:
        raise DataError(
            f"The boxes have no entry for these images: {list_some(missing)}."
            f"{suggest(missing[0], boxes.ids)} Add a line for each, or name no images, to take "
            "those that the boxes name."
        )
    check.warn()
    return boxes.select(rows)


def inputs_of(photos: Any) -> Iterator[Input]:
    """Yield an input for each path, image, array or graph. A folder stands for its images.

    A file that is named again gets the id "name#2", and so on, as a graph file holds each id once.
    """
    items: Iterable[Any] = [photos] if _is_one(photos) else photos
    paths = [*filter(_is_path, items)] if isinstance(items, Collection) else []
    root = common_folder(paths) if paths else None
    seen: Counter[str] = Counter()
    for position, item in enumerate(items):
        if isinstance(item, SceneGraph):
            yield Input(_without_objects(item))
        elif _is_path(item):
            path = absolute(item)
            root = root or common_folder([path])  # an iterator's later paths are yet to come
            for photo in photos_under([path]).values() if path.is_dir() else [path]:
                seen[name := id_below(root, photo)] += 1
                image_id = name if seen[name] == 1 else f"{name}#{seen[name]}"
                yield Input(SceneGraph.empty(image_id, photo))
        else:
            yield Input(SceneGraph.empty(str(position)), pixels=item)


def input_of(photo: Any) -> Input:
    """Return the input for one path, image, array or graph."""
    if _is_path(photo) and Path(photo).is_dir():
        raise PhotoError(f"{photo}: is a folder. Name one image, or use `predict_many`.")
    return next(inputs_of([photo]))


def frames_of(video: Any) -> Iterable[PhotoLike]:
    """Return an iterable of frames as it is, and refuse anything else."""
    if _is_one(video) or not isinstance(video, Iterable):
        raise PhotoError(
            f"The video is one {type(video).__name__}. Give a path or an iterable of frames, or "
            "pass frames one at a time to `tracker().update`."
        )
    return video


def _without_objects(graph: SceneGraph) -> SceneGraph:
    return replace(SceneGraph.empty(graph.id, graph.image), width=graph.width, height=graph.height)


def _is_one(photos: Any) -> bool:
    """Return whether this is one image. The rows of an array would each pass for a grey one."""
    shape = tuple(getattr(photos, "shape", ()))
    is_array = len(shape) == 2 or shape[2:] in ((1,), (3,), (4,))
    return (
        is_array
        or _is_path(photos)
        or isinstance(photos, Image.Image | SceneGraph | bytes | bytearray)
    )


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


class Labelled(typing.Protocol):
    """What the validator needs of a model."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    def extend_vocabulary(self, labels: Iterable[str]) -> list[str]:
        """Take in those of `labels` that the model can, and return those that stay unknown."""


class ObjectValidator:
    """The validator of given and detected objects, which also maps their labels to the model's.

    Args:
        model: knows the labels.
        protocols: those that the model's trained layers support.
        renames: the model's label for some of the user's.
        relabels: whether the model's head classifies an external detector's boxes.
        other_way: how to get a model that knows a label, for messages.
    """

    def __init__(
        self,
        model: Labelled,
        protocols: Collection[Protocol],
        renames: Mapping[str, str],
        *,
        relabels: bool = False,
        other_way: str = "use `open-vocab`, which takes any",
    ) -> None:
        self._model, self._other_way = model, other_way
        self.protocols = protocols
        self.label_map = LabelMap(renames, "To keep them, use --rename OLD NEW.")
        # A head that was trained to classify one external detector's boxes classifies any other's.
        self._relabels = relabels and Protocol.SGCLS in protocols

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
                "not trained to classify boxes. Label every box, or use an SGCls or SGDet model."
            )
        self._require_known(self.label_map(graph.labels[~unlabelled]), f"image {graph.id}")

    def check_detector(self, detector: "Detector") -> None:
        """Refuse a label that the user chose and the model lacks, or a detector of no use."""
        labels = list(dict.fromkeys(self.label_map(detector.labels)))
        if self._relabels and detector.has_fixed_classes:
            return
        if not detector.has_fixed_classes or self._model.extend_vocabulary(labels) == labels:
            self._require_known(labels, detector.setup.name)

    def usable(self, found: SceneGraph, detector: "Detector") -> SceneGraph:
        """Return the detections that the model can take, and warn once of each other label."""
        if self._relabels and detector.has_fixed_classes:
            return replace(found, labels=names([UNLABELLED] * len(found.labels)))
        if not detector.has_fixed_classes:
            return found
        self._model.extend_vocabulary(self.label_map(found.labels))
        vocabulary = self._model.vocabulary
        self.label_map.report_unknown(found.labels, vocabulary, detector.setup.name)
        return found.select_objects(np.flatnonzero(self.label_map.ids(found.labels, vocabulary)))

    def _require_known(self, labels: Iterable[str], place: str) -> None:
        if unknown := self._model.extend_vocabulary(labels):
            known = self._model.vocabulary.objects
            raise DataError(
                f"{place}: the model does not know {list_some([repr(n) for n in unknown], 10)}."
                f"{suggest(unknown[0], known)} Its {len(known)} labels are {list_some(known)}. "
                f"Map yours to them with --rename OLD NEW, or {self._other_way}."
            )
