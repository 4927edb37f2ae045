"""The crops of a graph file, in which an object's id is its track and so its identity."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from sgg.data.crops import Crop, Crops
from sgg.data.transforms import cut_crop
from sgg.formats.api import GraphSource
from sgg.io.atomic import atomic_path
from sgg.io.cache import cache_folder
from sgg.io.hashing import json_digest
from sgg.io.images import VIDEO_SUFFIXES, photo_size
from sgg.io.video import Video
from sgg.structures.batch import Size
from sgg.structures.boxes import Boxes, clip, is_empty, scale_boxes
from sgg.structures.errors import DataError
from sgg.structures.graph import SceneGraph
from sgg.tracking.detections import with_photos

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of the cached crops; it is part of their folder's name


def read_track_crops(source: GraphSource, size: Size, window: float) -> Crops:
    """Return a crop for each object. One without an id has no identity.

    Args:
        source: the graphs of frames. A frame that names no photo is taken from its video.
        size: the width and height at which crops from a video are kept in the cache folder.
        window: frames less than this many seconds apart count as one camera; with 0, none do.

    Raises:
        SggError: if a frame has no pixels, or no time for `window`.
    """
    graphs = list(source)
    folders, crops = _cut_from_videos(graphs, source, size), list[Crop]()
    for position, graph in enumerate(graphs):
        if window and graph.time is None:
            raise DataError(
                f"{source.path}: image {graph.id} has no `time`. Add it, or set REID.TIME_WINDOW 0."
            )
        camera = (graph.time or 0) / window if window else position
        crops += _crops_of(graph, camera, folders.get(str(graph.video)))
    if empty := sum(len(graph.boxes) for graph in graphs) - len(crops):
        logger.warning("%s: left out %d boxes that are empty in their frames.", source.path, empty)
    if any(crop.name for crop in crops) and all(g.video is g.frame is None for g in graphs):
        logger.warning(
            "%s: its images have no `video` and no `frame`. Objects with the same id are taken "
            "for the same one in all of them.",
            source.path,
        )
    return Crops.of(crops)


def _crops_of(graph: SceneGraph, camera: float, folder: Path | None) -> Iterator[Crop]:
    size = photo_size(graph.image) if graph.image else _stated_size(graph)
    boxes = _boxes_in(graph, size) if size else graph.boxes
    for row in np.flatnonzero(~is_empty(boxes)).tolist():
        track = graph.object_ids and graph.object_ids[row]
        name = "" if not track else track if graph.video is None else f"{graph.video}/{track}"
        box = tuple(boxes[row].tolist())
        if graph.image:
            yield Crop(f"{graph.id}#{row}", str(graph.image), box, name, camera)
        elif folder:
            file = str(_crop_file(folder, graph, row))
            yield Crop(f"{graph.id}#{row}", file, box, name, camera, is_cut=True)


def _stated_size(graph: SceneGraph) -> Size | None:
    return (graph.width, graph.height) if graph.width and graph.height else None


def _boxes_in(graph: SceneGraph, size: Size) -> Boxes:
    """Return the boxes in a frame of `size`, which may be a scaled copy of the annotated one."""
    return clip(scale_boxes(graph.boxes, _stated_size(graph) or size, size), *size)


def _crop_file(folder: Path, graph: SceneGraph, row: int) -> Path:
    return folder / f"{graph.frame}_{row}.png"


def _cut_from_videos(graphs: list[SceneGraph], source: GraphSource, size: Size) -> dict[str, Path]:
    """Cut each video's crops to files, which allow random access, and return their folders."""
    frames_of: dict[str, dict[int, SceneGraph]] = defaultdict(dict)
    for graph in (graph for graph in graphs if not graph.image and len(graph.boxes)):
        if graph.video is None or graph.frame is None:
            raise DataError(
                f"{source.path}: image {graph.id} names no photo. Give its path as `image`, or "
                "its `video` and `frame`."
            )
        if frames_of[str(graph.video)].setdefault(graph.frame, graph) is not graph:
            raise DataError(
                f"{source.path}: image {graph.id} repeats frame {graph.frame} of {graph.video}. "
                "Give each frame one graph."
            )
    folders = {}
    for name, frames in frames_of.items():
        video = Video(_find_video(name, source))
        boxes = [(number, _stated_size(g), g.boxes.tolist()) for number, g in frames.items()]
        key = json_digest([FORMAT_VERSION, video.stamp(), size, boxes])
        folders[name] = cache_folder() / "crops" / key
        _cut(video, frames, folders[name], size)
    return folders


def _find_video(name: str, source: GraphSource) -> Path:
    folder = source.options.images or source.path.parent
    # A MOTChallenge file lends its video its own name, as in "campus.gt".
    stem = name.removesuffix(".gt")
    for file in (name, *(f"{stem}{suffix}" for suffix in sorted(VIDEO_SUFFIXES))):
        if (path := folder / file).exists():
            return path
    raise DataError(
        f"{source.path}: its frames name no photos, and the video {name} is not in {folder}. "
        "Give the video's folder with --images."
    )


def _cut(video: Video, frames: dict[int, SceneGraph], folder: Path, size: Size) -> None:
    """Write the crops of the frames whose last crop `folder` lacks."""
    left = [
        replace(graph, video=video.name)
        for _, graph in sorted(frames.items())
        if not _crop_file(folder, graph, len(graph.boxes) - 1).exists()
    ]
    if left:
        logger.info("Cutting the crops of %d frames of %s into %s.", len(left), video.path, folder)
    for graph, photo in with_photos(left, {video.name: video}):
        assert photo is not None
        for row, box in enumerate(_boxes_in(graph, photo.size)):
            with atomic_path(_crop_file(folder, graph, row), scratch=True) as partial:
                cut_crop(photo, box, size).save(partial, "PNG", compress_level=1)
