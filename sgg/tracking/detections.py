"""Tracking detections that are already in a file."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from operator import attrgetter

from PIL import Image

from sgg.formats.api import GraphSource
from sgg.io.guard import note_input
from sgg.io.images import open_photo
from sgg.io.video import Video, natural_key
from sgg.structures.errors import DamagedVideo, DataError, PhotoError
from sgg.structures.events import USUAL_FPS
from sgg.structures.graph import Id, SceneGraph
from sgg.tracking.tracker import SHARE_OF_BEST, Embedder, Tracker

logger = logging.getLogger(__name__)

GraphAndImage = tuple[
    SceneGraph, Image.Image | None
]  # a frame's graph, and its pixels if there are any


@dataclass
class _ScoreStatistics:
    """The best scores of one video's frames, from which the default threshold follows."""

    scored: int = 0  # frames with a score
    best_scores: float = 0.0  # the sum of each one's highest

    def add(self, graph: SceneGraph) -> None:
        if graph.object_scores is not None and len(graph.boxes):
            self.scored += 1
            self.best_scores += float(graph.object_scores.max())

    @property
    def threshold(self) -> float:
        return SHARE_OF_BEST * self.best_scores / max(self.scored, 1)


class Detections:
    """The frames of a file, video after video, each in order.

    Args:
        source: the detections. Graphs without a `frame` or a `time` are in their ids' order.
        video: the video that they came from, for its pixels and times.

    Attributes:
        names: the videos' names. Graphs without one get the name of `video`, or of the file.
        videos: `video` by its name.
        is_damaged: whether `tracked` stopped early, at damage in `video`.
        tracks: the number of tracks found so far.

    Raises:
        DataError: the frames have no clear order, or are of several videos and `video` is given.
    """

    def __init__(self, source: GraphSource, video: Video | None = None) -> None:
        self._path, (self._graphs, self._statistics) = source.path, _in_order(source)
        unnamed = video.name if video else source.name
        self.names = [unnamed if name is None else name for name in self._statistics]
        if video and len(self.names) > 1:
            raise DataError(
                f"{source.path}: has the frames of {len(self.names)} videos, and --video is one. "
                "Track each from a file of its own."
            )
        self.videos = {self.names[0]: video} if video else {}
        self.is_damaged, self.tracks = False, 0

    def tracked(
        self,
        fps: float | None = None,
        threshold: float | None = None,
        embedder: Embedder | None = None,
    ) -> Iterator[SceneGraph]:
        """Yield the graphs with tracks.

        Args:
            fps: the rate of frames that have no time.
            threshold: the score from which a detection can start a track. By default it follows
                from each video's scores, whatever their scale.
            embedder: a re-identification model.
        """
        videos = itertools.groupby(self._graphs, attrgetter("video"))
        for name, (own_name, graphs) in zip(self.names, videos, strict=True):
            scores, timeless = self._statistics[own_name], set[str]()
            tracker = Tracker(scores.threshold if threshold is None else threshold)
            if scores.scored:
                logger.info("%s: a track starts from a score of %.3g.", name, tracker.threshold)
            numbered = (
                replace(graph, video=name, frame=place if graph.frame is None else graph.frame)
                for place, graph in enumerate(graphs)
            )
            try:
                for graph, photo in with_photos(numbered, self.videos):
                    if graph.time is None:
                        timeless |= set() if fps else {graph.id}
                        time = round((graph.frame or 0) / (fps or USUAL_FPS), 6)
                        graph = replace(graph, time=time)
                    self._check(graph, tracker, lacks_pixels=bool(embedder) and photo is None)
                    tracker.add(graph, photo, embedder=embedder)
                    yield from _without_times(tracker.ready(), timeless)
            except DamagedVideo as error:
                logger.error("%s", error)
                self.is_damaged = True
            yield from _without_times(tracker.ready(ended=True), timeless)
            self.tracks += tracker.named

    def _check(self, graph: SceneGraph, tracker: Tracker, *, lacks_pixels: bool) -> None:
        if lacks_pixels:
            raise DataError(
                f"{self._path}: image {graph.id}: has no pixels for --embedder to look at. "
                "Add --video, or name the frames' folder with --images."
            )
        if tracker.taken and (graph.time or 0) < tracker.linker.time:
            raise DataError(
                f"{self._path}: image {graph.id}: its time of {graph.time:g} s is earlier than the "
                f"frame before, at {tracker.linker.time:g} s. Correct one of them."
            )


def _without_times(graphs: Iterable[SceneGraph], ids: set[str]) -> Iterator[SceneGraph]:
    """Yield the graphs, without the assumed `time` of those that have one of these ids."""
    for graph in graphs:
        is_assumed = graph.id in ids
        ids.discard(graph.id)
        yield replace(graph, time=None) if is_assumed else graph


def with_photos(
    graphs: Iterable[SceneGraph], videos: Mapping[Id, Video]
) -> Iterator[GraphAndImage]:
    """Yield each graph with its frame of its video, or else its own image, if it has either.

    A video also gives the time and the size that a graph lacks.
    """
    for name, of_video in itertools.groupby(graphs, attrgetter("video")):
        if name not in videos:
            yield from _with_own_images(of_video)
            continue
        with closing(videos[name].frames()) as frames:
            for graph in of_video:
                frame = next((each for each in frames if each.number == graph.frame), None)
                if frame is None:
                    raise DataError(
                        f"{videos[name].path}: has no frame {graph.frame}, which image {graph.id} "
                        "is of. Name the video that the graphs came from. Frames count from 0."
                    )
                photo = frame.open()
                filled = replace(graph, time=frame.time, width=photo.width, height=photo.height)
                yield replace(filled, **graph.columns("image")), photo


def _with_own_images(graphs: Iterable[SceneGraph]) -> Iterator[GraphAndImage]:
    has_warned = False
    for graph in graphs:
        photo = None
        try:
            photo = open_photo(graph.image) if graph.image else None
        except PhotoError as error:
            if not has_warned:
                logger.warning(
                    "Frames without pixels are tracked by boxes alone. The first: %s", error
                )
            has_warned = True
        yield graph, photo


def _in_order(
    source: GraphSource,
) -> tuple[Iterable[SceneGraph], dict[Id | None, _ScoreStatistics]]:
    """Return the graphs in order, and each video's statistics. A sorted file is streamed."""
    statistics: dict[Id | None, _ScoreStatistics] = {}
    is_sorted, last, has_ids = True, None, False
    for graph in source:
        is_same = last is not None and last.video == graph.video
        if last and is_same and (last.frame is None) != (graph.frame is None):
            raise DataError(
                f"{source.path}: of the images {last.id} and {graph.id}, only one has a `frame`. "
                "Give every frame of a video its number, as an integer."
            )
        is_sorted &= (
            _sort_key(last) < _sort_key(graph)
            if last and is_same
            else graph.video not in statistics
        )
        statistics.setdefault(graph.video, _ScoreStatistics()).add(graph)
        if graph.image:
            note_input(graph.image)  # the outputs open before the images do
        last, has_ids = graph, has_ids or any(graph.object_ids or ())
    if not statistics:
        raise DataError(f"{source.path}: has no frames. Name a file of detections.")
    if has_ids:
        logger.warning("%s: its objects have ids, which the new tracks replace.", source.path)
    if is_sorted:
        return source, statistics
    table, videos = source.table(), {name: number for number, name in enumerate(statistics)}
    keys = sorted((videos[graph.video], _sort_key(graph), row) for row, graph in enumerate(table))
    for first, second in itertools.pairwise(keys):
        if first[:2] == second[:2]:
            raise DataError(
                f"{source.path}: the images {table.ids[first[2]]} and {table.ids[second[2]]} are "
                "the same frame. Merge them, or give each video its own name under `video`."
            )
    return table.select([row for _, _, row in keys]), statistics


def _sort_key(graph: SceneGraph) -> tuple[object, ...]:
    if graph.frame is not None:
        return 0, graph.frame
    return 1, graph.time or 0, natural_key(graph.id)
