"""The options and side outputs that `sgg predict` and `sgg track` share for video."""

import argparse
import itertools
import logging
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from sgg.cli.options import output_path
from sgg.formats.event_file import writing_events
from sgg.io.guard import require_writable
from sgg.io.video import Video, container_of, is_video, require_pyav, video_writer
from sgg.structures.errors import ConfigError
from sgg.structures.events import USUAL_FPS
from sgg.structures.graph import Id, SceneGraph
from sgg.tracking.detections import with_photos
from sgg.visualize.frames import FramePainter
from sgg.visualize.gallery import picture_name
from sgg.visualize.text import above_score

logger = logging.getLogger(__name__)


def add_video_arguments(group: Any, fps_help: str) -> None:
    add = group.add_argument
    add("--fps", type=float, metavar="N", help=fps_help)
    add(
        "--events",
        type=output_path,
        metavar="FILE",
        help="each relation between two tracks as a span of time, in JSON Lines or .csv",
    )
    add("--embedder", metavar="RUN", help="a re-identification model, for the tracks' appearance")


def check_side_outputs(args: argparse.Namespace, videos: Iterable[Id]) -> None:
    """Refuse, before the long work, an output that could not be written."""
    drawn = [_drawn_path(args.draw, name) for name in videos] if args.draw else []
    if args.draw:
        require_pyav()
    if len(drawn) > 1 and is_video(args.draw):
        raise ConfigError(f"--draw {args.draw}: is one file, for several videos. Name a folder.")
    taken: set[Path] = set()
    for path in filter(None, (args.out, args.events, *drawn)):
        if (target := require_writable(path).resolve()) in taken:
            raise ConfigError(f"{path}: is named for two outputs. Rename one.")
        taken.add(target)
    for path in drawn:
        container_of(path)


@contextmanager
def side_outputs(
    args: argparse.Namespace,
    graphs: Iterable[SceneGraph],
    videos: Mapping[Id, Video],
    show_from: float = 0.0,
) -> Iterator[Iterable[SceneGraph]]:
    """Yield the tracked graphs. Going through them writes any events and annotated videos."""
    with ExitStack() as stack:
        if args.events:
            graphs = stack.enter_context(closing(writing_events(graphs, args.events)))
        if args.draw:
            graphs = stack.enter_context(closing(_drawing(args, graphs, videos, show_from)))
        yield graphs


def _drawing(
    args: argparse.Namespace, graphs: Iterable[SceneGraph], videos: Mapping[Id, Video], least: float
) -> Generator[SceneGraph, None, None]:
    for name, shots in itertools.groupby(with_photos(graphs, videos), lambda shot: shot[0].video):
        path, paint, start = _drawn_path(args.draw, name), FramePainter(args.draw_top), None
        with video_writer(path) as add:
            for graph, photo in shots:
                time = (graph.frame or 0) / USUAL_FPS if graph.time is None else graph.time
                start = time if start is None else start
                add(paint(above_score(graph, least), photo), time - start)
                yield graph
        logger.info("The annotated video is %s", path)


def _drawn_path(draw: Path, video: Id | None) -> Path:
    return draw if is_video(draw) else draw / picture_name(str(video), "mp4")
