"""`sgg track`: link any model's detections into tracks."""

import argparse
import logging
from pathlib import Path

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from sgg.cli.options import (
    add_reading_arguments,
    open_input,
    output_path,
    positive,
)
from sgg.cli.video_options import add_video_arguments, check_side_outputs, side_outputs
from sgg.formats.api import format_of_suffix, write
from sgg.io.video import Video, checked_fps, is_video
from sgg.structures.errors import ConfigError
from sgg.tracking.detections import Detections
from sgg.visualize.text import LISTED

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="GRAPHS", help="the detections of each frame, in any known format")
    add("--out", type=output_path, required=True, metavar="TRACKED", help="the output graph file")
    add("--video", type=Path, help="the video or folder of frames that the detections are from")
    add(
        "--min-object-score",
        type=float,
        metavar="X",
        help="the minimum score that starts a track (default: chosen from the file's scores)",
    )
    add_video_arguments(parser, "the frame rate, for frames that have no time")
    add(
        "--device",
        default="auto",
        metavar="D",
        help="the embedder's device (default: CUDA if there is one)",
    )
    add(
        "--draw",
        type=output_path,
        metavar="FILE.mp4",
        help="write an annotated video; a folder for several",
    )
    add(
        "--draw-top",
        type=positive,
        default=LISTED,
        metavar="K",
        help="triplets drawn on each frame",
    )
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if is_video(args.data):
        raise ConfigError(f"{args.data}: is a video, not detections. Give it to `sgg predict`.")
    if args.min_object_score is not None and not 0 <= args.min_object_score <= 1:
        raise ConfigError(f"--min-object-score is {args.min_object_score}. Give 0 to 1.")
    fps, source = checked_fps(args.fps), open_input(args)
    video = args.video and Video(args.video, fps if args.video.is_dir() else None)
    detections = Detections(source, video)
    embedder = None
    if args.embedder:
        # Only these need torch.
        from sgg.checkpoints.embedder import load_embedder
        from sgg.runtime.devices import resolve_device

        embedder = load_embedder(args.embedder, resolve_device(args.device))
    check_side_outputs(args, detections.names)
    tracked = detections.tracked(fps, args.min_object_score, embedder)
    with (
        side_outputs(args, tracked, detections.videos) as graphs,
        logging_redirect_tqdm([logging.getLogger("sgg")]),
        tqdm(graphs, unit=" frames", disable=None) as bar,
    ):
        write(args.out, iter(bar), to=format_of_suffix(args.out))
    logger.info("%s holds %d tracks.", args.out, detections.tracks)
    return 1 if detections.is_damaged else 0
