"""Predicting on the frames of videos, with tracks."""

import logging
import math
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, Self

from PIL import Image
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from sgg.inference.inputs import Input, PathLike
from sgg.inference.pipeline import Pipeline
from sgg.inference.postprocess import PostprocessOptions
from sgg.inference.writers.graphs import without_non_utf8_path
from sgg.inference.writers.tracks import Progress, TrackWriter
from sgg.io.hashing import file_digest
from sgg.io.images import PhotoLike, as_photo
from sgg.io.video import Video
from sgg.structures.errors import ConfigError, DamagedVideo
from sgg.structures.graph import Integers, SceneGraph
from sgg.tracking.tracker import LOOK_AHEAD, WEAK_SHARE, Embedder, Tracker

logger = logging.getLogger(__name__)

_LOWEST_SHARE = 0.6  # of a model's threshold, to which it can fall for a video
_SPARE_TRIPLETS = 4  # times as many as are written, from which the smoothing chooses
_SECONDS_BETWEEN_BARS_IN_A_LOG = 60


@dataclass(frozen=True)
class VideoPipeline:
    """A pipeline whose thresholds act after tracking, so the tracker sees what is below them."""

    pipeline: Pipeline[Any]
    options: PostprocessOptions
    is_threshold_given: bool = False  # by the user, for objects
    embedder: Embedder | None = None
    embedder_digest: str = ""

    @classmethod
    def of(
        cls, pipeline: Pipeline[Any], options: Mapping[str, Any], embedder: PathLike | None
    ) -> Self:
        """Return the pipeline for the user's options, and their re-identification run, if any."""
        chosen = pipeline.thresholds.selection(options, detected=True)
        is_given = options.get("min_object_score") is not None
        if embedder is None:
            return cls(pipeline, chosen, is_given)
        from sgg.checkpoints.embedder import load_embedder  # which imports torch

        loaded = load_embedder(Path(embedder), pipeline.device)
        return cls(pipeline, chosen, is_given, loaded, file_digest(loaded.path))

    @cached_property
    def threshold(self) -> float:
        """The score from which a detection can start a track."""
        if self.options.min_object_score is not None:
            return self.options.min_object_score
        return self.pipeline.default_min_score

    def new_tracker(self, look_ahead: float = LOOK_AHEAD) -> Tracker:
        lowest = None if self.is_threshold_given else _LOWEST_SHARE * self.threshold
        # A detector with a high threshold is as sure of small objects as of large ones.
        return Tracker(self.threshold, lowest if self.threshold < 0.5 else None, look_ahead)

    def add(self, tracker: Tracker, blank: SceneGraph, photo: Image.Image) -> None:
        """Predict on one frame, whose id and place `blank` gives, and hand it to the tracker."""
        (result,) = self.pipeline.run([Input(blank, pixels=photo)], self._lenient, embeddings=True)
        graph = replace(result.graph, **blank.columns("image"))
        tracker.add(graph, photo, result.embeddings, self.embedder)

    def ready(self, tracker: Tracker, *, ended: bool = False) -> Iterator[SceneGraph]:
        return tracker.ready(self._choose, ended=ended)

    def graphs(
        self, video: Video, tracker: Tracker | None = None
    ) -> Generator[list[SceneGraph], None, None]:
        """Yield the graphs that each frame makes ready. A used `tracker` resumes where it stopped.

        Raises:
            DamagedVideo: after the graphs of the frames before the damage.
        """
        tracker = tracker or self.new_tracker()
        try:
            with closing(video.frames()) as frames:
                for step, frame in enumerate(frames):
                    if step < tracker.given:
                        continue
                    blank = without_non_utf8_path(SceneGraph.empty(frame.id, frame.path))
                    blank = replace(blank, video=video.name, frame=frame.number, time=frame.time)
                    if step < tracker.taken:  # its folder may have moved since the run stopped
                        tracker.set_image(step, blank.image)
                    else:
                        self.add(tracker, blank, frame.open())
                        yield list(self.ready(tracker))
        except DamagedVideo:
            yield list(self.ready(tracker, ended=True))
            raise
        yield list(self.ready(tracker, ended=True))

    @cached_property
    def _lenient(self) -> PostprocessOptions:
        options = self.options
        return replace(
            options,
            min_object_score=WEAK_SHARE * self.threshold,
            min_score=WEAK_SHARE * options.min_score,
            top=options.top and _SPARE_TRIPLETS * max(options.top, 25),
            max_repeats=None,
            max_parts=None,
            one_subject=(),
            keep_mirrored=True,
        )

    def _choose(self, graph: SceneGraph) -> Integers:
        return self.options.relations(graph, detected=True, parts=self.pipeline.thresholds.parts)


class LiveTracker:
    """A tracker that answers each of a camera's frames at once. `Predictor.tracker` makes one."""

    def __init__(self, pipeline: VideoPipeline, video: str, fps: float) -> None:
        self._pipeline, self._video, self._fps = pipeline, video, fps
        self._tracker = pipeline.new_tracker(look_ahead=0)

    def update(self, frame: PhotoLike, time: float | None = None) -> SceneGraph:
        """Return the graph of the next frame.

        Args:
            frame: a path, a PIL image, or an RGB array of (height, width, 3).
            time: its seconds on any clock. The default is 1 / `fps` after the last frame.

        Raises:
            SggError: if the frame cannot be read, or its time is before the last one's.
        """
        number, last = self._tracker.taken, self._tracker.linker.time
        if time is None:
            time = round(last + 1 / self._fps, 9) if number else 0.0
        elif not (isinstance(time, Real) and math.isfinite(time)) or (number and time < last):
            raise ConfigError(
                f"frame {number}: its time is {time!r}. Give seconds that never run backwards."
            )
        blank = SceneGraph.empty(f"{self._video}/{number:06}")
        blank = replace(blank, video=self._video, frame=number, time=time)
        self._pipeline.add(self._tracker, blank, as_photo(frame))
        (graph,) = self._pipeline.ready(self._tracker)
        return graph


@dataclass(frozen=True)
class VideoRun:
    """A prediction over videos, with its progress bar. A damaged one is reported and left."""

    pipeline: VideoPipeline
    videos: Sequence[Video]
    damaged: list[str] = field(default_factory=list, init=False)  # the message of each

    def stream(self) -> Generator[SceneGraph, None, None]:
        """Yield the graphs. Such a run cannot resume."""
        with closing(self._steps(Progress())) as steps:
            for graphs in steps:
                yield from graphs

    def into(self, path: Path, *, overwrite: bool) -> None:
        """Write or resume the graph file."""
        pipeline, writer = self.pipeline.pipeline, TrackWriter(path)
        parts = asdict(self.pipeline.options) | {
            "detector": pipeline.detector and pipeline.detector.run_identity(),
            "rename": sorted(pipeline.validator.label_map.renames.items()),
            "min_object_score": (self.pipeline.threshold, self.pipeline.is_threshold_given),
            "embedder": self.pipeline.embedder_digest,
            "video or fps": [video.stamp() for video in self.videos],
        }
        identity = pipeline.identity() | {k: str(v) for k, v in parts.items()}
        with writer.locked():
            progress = writer.resume(identity, overwrite=overwrite)
            with closing(self._steps(progress)) as steps:
                for graphs in steps:
                    writer.extend(graphs, progress)
            writer.close(progress)
        logger.info("%s holds %d graphs.", path, progress.lines)

    def _steps(self, progress: Progress) -> Generator[list[SceneGraph], None, None]:
        """Yield each frame's new graphs, with `progress` as it must be saved after them."""
        for message in progress.damaged:
            logger.error("%s", message)
        for video in self.videos[progress.video :]:
            tracker = progress.tracker = progress.tracker or self.pipeline.new_tracker()
            bar = tqdm(
                desc=video.name,
                total=video.count(),
                initial=tracker.taken,
                unit=" frames",
                mininterval=0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_BARS_IN_A_LOG,
            )
            with bar, logging_redirect_tqdm([logging.getLogger("sgg")]):
                try:
                    with closing(self.pipeline.graphs(video, tracker)) as steps:
                        for graphs in steps:
                            bar.update(tracker.taken - bar.n)
                            yield graphs
                except DamagedVideo as error:
                    logger.error("%s", error)
                    progress.damaged.append(str(error).encode(errors="backslashreplace").decode())
            if tracker.taken and not tracker.named:
                logger.warning(
                    "%s: no object kept a score of %g. Lower that with --min-object-score.",
                    *(video.path, tracker.strong_from),
                )
            progress.video, progress.tracker = progress.video + 1, None
        self.damaged.extend(progress.damaged)
