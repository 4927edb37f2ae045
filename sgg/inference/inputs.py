"""The inputs of a prediction: listing the images that a user names, and decoding them.

Decoding may run in another thread.
"""

import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from sgg.data.samples import Sample, SampleMaker
from sgg.formats.table import GraphTable
from sgg.io.image_paths import absolute, common_folder, find_photos, id_below
from sgg.io.images import PhotoLike, as_photo, photo_size
from sgg.models.detectors.base import Detector
from sgg.structures.errors import DataError, PhotoError, list_some, suggest
from sgg.structures.graph import SceneGraph

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Input:
    graph: SceneGraph  # the id, the photo's path, and any given objects
    has_boxes: bool = False
    pixels: PhotoLike | None = None  # a photo that is not a file


@dataclass(frozen=True, eq=False)
class JobList:
    """Jobs that are known in advance. Each is built when it is asked for, to spare memory."""

    photos: Mapping[str, Path | None]  # by id, in the order of the output
    boxes: GraphTable | None = None  # one for each photo

    def jobs(self, wanted: Collection[str] | None = None) -> Iterator[Input]:
        for row, (image_id, photo) in enumerate(self.photos.items()):
            if wanted is not None and image_id not in wanted:
                continue
            if self.boxes is None:
                yield Input(SceneGraph.empty(image_id, photo))
            else:
                yield Input(replace(self.boxes[row], id=image_id, image=photo), has_boxes=True)


def photos_under(paths: Sequence[PathLike]) -> dict[str, Path]:
    found = find_photos(paths)
    if found.strays:
        strays = list_some([stray.name for stray in found.strays], 3)
        logger.info("Files passed over, as not photos: %d (%s).", len(found.strays), strays)
    return found.photos


def boxes_of(photos: Mapping[str, Path | None], boxes: GraphTable) -> GraphTable:
    """Return each photo's graph, found by its id, its file, or its id without the suffix."""
    by_id = {image_id: row for row, image_id in enumerate(boxes.ids)}
    files = [file and os.path.realpath(file) for file in boxes.photos()]
    by_file = {file: row for row, file in enumerate(files) if file}
    rows, missing = [], []
    for image_id, photo in photos.items():
        file = photo and os.path.realpath(photo)
        row = by_id.get(image_id, by_id.get(image_id.rpartition(".")[0]))
        if file in by_file and (row is None or files[row] != file):
            row = by_file[file]
        if row is None:
            missing.append(image_id)
        else:
            rows.append(row)
    if missing:
        raise DataError(
            f"The boxes have no image for these photos: {list_some(missing)}."
            f"{suggest(missing[0], by_id)} Add a line for each, or name no photos, to take those "
            "that the boxes name."
        )
    return boxes.select(rows)


def jobs_of(photos: Any) -> Iterator[Input]:
    """Yield a job for each path, image, array or graph. A folder stands for its photos.

    A file that is named again gets the id "name#2", and so on, as a graph file holds each id once.
    """
    items: Iterable[Any] = [photos] if _is_one(photos) else photos
    paths = [*filter(_is_path, items)] if isinstance(items, Collection) else []
    root = common_folder(paths) if paths else None
    seen: Counter[str] = Counter()
    for position, item in enumerate(items):
        if isinstance(item, SceneGraph):
            yield Input(SceneGraph.empty(item.id, item.image))
        elif _is_path(item):
            path = absolute(item)
            root = root or common_folder([path])  # an iterator's later paths are yet to come
            for photo in photos_under([path]).values() if path.is_dir() else [path]:
                seen[name := id_below(root, photo)] += 1
                image_id = name if seen[name] == 1 else f"{name}#{seen[name]}"
                yield Input(SceneGraph.empty(image_id, photo))
        else:
            yield Input(SceneGraph.empty(str(position)), pixels=item)


def job_of(photo: Any) -> Input:
    if _is_path(photo) and Path(photo).is_dir():
        raise PhotoError(f"{photo}: is a folder. Name one photo, or use `predict_many`.")
    return next(jobs_of([photo]))


def _is_one(photos: Any) -> bool:
    """The rows of one array would otherwise each pass for a grey photo."""
    shape = tuple(getattr(photos, "shape", ()))
    is_array = len(shape) == 2 or shape[2:] in ((1,), (3,), (4,))
    return is_array or _is_path(photos) or isinstance(photos, Image.Image | SceneGraph)


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


@dataclass(frozen=True, eq=False)
class Decoded:
    sample: Sample  # whose graph has a size, and no objects yet
    find: Callable[[], SceneGraph] | None = None  # runs the detector that was given
    photo: Image.Image | None = None  # at full size, if it was asked for


def decode(
    job: Input, maker: SampleMaker, detector: Detector | None, *, keep_photo: bool = False
) -> Decoded:
    """A model that needs no pixels reads at most a file's header, for a size that is not given."""
    graph = job.graph
    opens = maker.needs_pixels or detector or keep_photo or job.pixels is not None
    photo = _photo(job) if opens else None
    if graph.width and graph.height:
        width, height = graph.width, graph.height
    elif photo is not None:
        width, height = photo.size
    elif graph.image is not None:
        width, height = photo_size(graph.image)
    else:
        raise PhotoError(f"image {graph.id}: has no size. Give its 'width' and 'height'.")
    blank = replace(SceneGraph.empty(graph.id, graph.image), width=width, height=height)
    sample = maker.for_test(blank, photo)
    find = detector.prepare_find(photo, blank) if detector and photo else None
    return Decoded(sample, find, photo if keep_photo else None)


def _photo(job: Input) -> Image.Image:
    source = job.graph.image if job.pixels is None else job.pixels
    if source is None:
        raise PhotoError(f"image {job.graph.id}: names no photo. Give its path under 'image'.")
    return as_photo(source)
