"""`sgg predict`: predict the scene graphs of images or videos."""

import argparse
import dataclasses
import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from sgg.checkpoints.resolve import STARTER
from sgg.cli.options import (
    add_reading_arguments,
    open_data,
    output_path,
    positive,
    warn_of_unused_options,
)
from sgg.cli.video_options import add_video_arguments, check_side_outputs, side_outputs
from sgg.config.load import make_config, read_overrides, read_shipped_config
from sgg.formats.api import FORMATS, GraphSource, format_of_suffix
from sgg.formats.base import Source
from sgg.formats.builtin.graph_file import GraphFile
from sgg.formats.catalog import is_catalog_name
from sgg.formats.given_objects import UNLABELLED
from sgg.formats.table import GraphTable
from sgg.inference.bulk import BulkRun, Pictures, model_begun_with
from sgg.inference.export_folder import NO_FEATURES, find_export
from sgg.inference.inputs import InputList, boxes_of, photos_under
from sgg.inference.postprocess import VERIFY_BUDGET, PostprocessOptions, Thresholds
from sgg.inference.predictor import load
from sgg.inference.video import VideoPipeline, VideoRun
from sgg.inference.word_lists import read_words
from sgg.inference.writers.graphs import without_non_utf8_path
from sgg.io.image_paths import PHOTO_SUFFIXES
from sgg.io.video import Video, find_videos
from sgg.runtime.world import join_world
from sgg.structures.errors import ConfigError, PhotoError, SggError
from sgg.structures.garbage import paused_gc
from sgg.structures.graph import Id, SceneGraph
from sgg.structures.vocabulary import MIN_ATTRIBUTE_SCORE
from sgg.visualize.drawing import MAX_TRIPLETS
from sgg.visualize.gallery import PAGE_NAME
from sgg.visualize.text import LISTED, listing

logger = logging.getLogger(__name__)

_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".gz", ".h5", ".csv", ".tsv")
_DETECTOR_THRESHOLDS = (
    "0.1 for Faster R-CNN, 0.8 for DETR, 0.08 for OWL-ViT, 0.1 for OWLv2, 0.25 for Grounding DINO "
    "and 0.5 for other hub detectors"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="images, videos, folders, or a graph file"
    )
    _add_model_arguments(parser.add_argument_group("the model"))
    _add_object_arguments(parser.add_argument_group("your own boxes or detector"))
    _add_output_arguments(parser.add_argument_group("output"))
    _add_postprocess_arguments(parser.add_argument_group("what is kept; a count may be `all`"))
    add_video_arguments(
        parser.add_argument_group("video"),
        "take at most N frames a second (default: all); a folder is then frames at that rate",
    )
    add_reading_arguments(parser)


def _add_model_arguments(group: Any) -> None:
    add = group.add_argument
    add(
        "--model",
        help="open-vocab (the default), starter, a checkpoint, a run folder, a hub id or an export",
    )
    add_model_options(group)
    add("--verify", action="store_true", help="have SigLIP look at pairs whose verb is in doubt")
    add(
        "--verify-budget",
        type=positive,
        metavar="K",
        help=f"how many pairs of an image it may look at (default: {VERIFY_BUDGET})",
    )
    add("--device", metavar="D", help="cpu, cuda, cuda:1 or mps (default: CUDA if there is one)")


def add_model_options(group: Any) -> None:
    """Add the options that change a model as it loads, which `sgg export` takes too."""
    add = group.add_argument
    words: dict[str, Any] = {"nargs": "+", "metavar": "WORD"}
    add("--names", **words, help="the only labels to look for; @FILE has one a line")
    add("--predicates", **words, help="the only predicates to write, in any wording; or @FILE")
    add("--fast", action="store_true", help="trade a little of open-vocab's recall for speed")
    add("--config-file", metavar="YAML", help="for a checkpoint with no config in or beside it")
    add("--set", **_pairs("KEY", "VALUE"), help="override a config key")


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `sgg.load` for the options of `add_model_options`."""
    return {
        "names": read_words(args.names, "names", args.encoding) if args.names else (),
        "predicates": args.predicates and read_words(args.predicates, "predicates", args.encoding),
        "fast": args.fast,
        "config_file": args.config_file,
        "settings": read_overrides([word for pair in args.set for word in pair]),
    }


def _add_object_arguments(group: Any) -> None:
    add = group.add_argument
    add("--boxes", metavar="GRAPHS", help="take the objects, with labels or without, from here")
    add("--detector", metavar="HUB_ID", help="an object detector of the hub, or its folder")
    add("--detector-size", type=int, metavar="PIXELS", help="the shorter side that it sees")
    add("--rename", **_pairs("OLD", "NEW"), help="the model's name for one of your labels")


def _add_output_arguments(group: Any) -> None:
    add = group.add_argument
    add(
        "--out",
        type=output_path,
        metavar="GRAPHS",
        help="the graph file; a stopped run resumes in it",
    )
    add("--overwrite", action="store_true", help="start again, whatever the files hold")
    add("--features", type=output_path, metavar="FILE.h5", help="object and relation features")
    add(
        "--draw",
        type=output_path,
        metavar="DIR",
        help=f"for pictures, and {PAGE_NAME} to browse them; or for annotated videos",
    )
    add("--draw-format", type=str.lower, choices=("png", "svg"), default="png")
    add("--draw-top", type=int, default=LISTED, metavar="K", help="triplets per picture")
    add(
        "--show-from",
        type=float,
        metavar="X",
        help="the minimum score that is listed or drawn (default: 0; "
        f"{read_shipped_config('starter.yaml')['PREDICT.SHOW_FROM']} for starter with DETR)",
    )


def _add_postprocess_arguments(group: Any) -> None:
    usual = Thresholds.of(make_config(read_shipped_config("open_vocab.yaml")).PREDICT)

    def default_of(name: str, otherwise: object) -> str:
        return f"(default: {getattr(usual, name)} for open-vocab; {otherwise})"

    top = default_of("top", f"{PostprocessOptions.top} with --min-score, --boxes or another model")
    of_triplets = default_of("min_score", "0 with --boxes, --detector or another model")
    parts = default_of("max_parts", "all with --min-score 0 or another model")
    of_objects = default_of("min_object_score", _DETECTOR_THRESHOLDS)
    of_attributes = default_of("min_attribute_score", f"{MIN_ATTRIBUTE_SCORE} for other models")
    for name, cls, summary in (
        ("top", _count, f"triplets per image {top}"),
        ("min_score", float, f"minimum score of a triplet {of_triplets}"),
        ("max_parts", _count, f"triplets such as 'leg of elephant' {parts}"),
        ("max_repeats", _count, "triplets of detections with the same three names"),
        ("min_object_score", float, f"minimum score of a detection {of_objects}"),
        ("max_objects", _count, "detections per image"),
        ("same_label_iou", float, "detections that overlap by more are one"),
        ("any_label_iou", float, "likewise, whatever their labels"),
        ("min_attribute_score", float, f"minimum score of an attribute {of_attributes}"),
        ("max_attributes", _count, "attributes per object"),
    ):
        default = getattr(PostprocessOptions, name)
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=cls,
            default=argparse.SUPPRESS,
            metavar="X" if cls is float else "K",
            help=summary if "(default" in summary else f"{summary} (default: {default})",
        )
    group.add_argument(
        "--keep-mirrored", action="store_true", help="keep both directions of a pair"
    )
    group.add_argument(
        "--attributes",
        action=argparse.BooleanOptionalAction,
        help="insist on attributes, or leave them out (default: write those that the model has)",
    )


def _pairs(*metavar: str) -> dict[str, Any]:
    return {"nargs": 2, "action": "append", "default": [], "metavar": metavar}


def _count(text: str) -> int | None:
    if text.lower() != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor `all`")
    return int(text) if text.isdecimal() else None


def run(args: argparse.Namespace) -> int:
    _check_arguments(args)
    given, known = vars(args), dataclasses.fields(PostprocessOptions)
    chosen = {field.name: given[field.name] for field in known if field.name in given}
    PostprocessOptions.of(chosen)  # a bad value is refused before the model loads
    of_model = model_options(args)
    videos = _videos(args)
    inputs = InputList({}) if videos else _inputs(args)
    with paused_gc():
        pipeline = load(
            args.model or _earlier_model(args),
            device=args.device,
            detector=args.detector,
            verify=args.verify or args.verify_budget is not None,
            verify_budget=args.verify_budget or VERIFY_BUDGET,
            detector_size=args.detector_size,
            rename=dict(args.rename),
            **of_model,
        ).pipeline
    options = pipeline.thresholds.selection(chosen, detected=not args.boxes)
    cutoff = _min_shown_score(args, pipeline.thresholds.show_from)
    listed = partial(_list, top=getattr(args, "top", LISTED), min_score=cutoff)
    show = listed if sys.stdout.isatty() else _write_line
    if videos:
        run = VideoRun(VideoPipeline.of(pipeline, chosen, args.embedder), videos)
        return _run_on_videos(args, run, show, cutoff)
    pictures = Pictures(args.draw, args.draw_format, args.draw_top, cutoff) if args.draw else None
    is_shown = pictures or (not args.out and sys.stdout.isatty())
    show_from = cutoff if is_shown else 0
    job = BulkRun(pipeline, inputs, options, pictures, args.features, args.overwrite, show_from)
    with join_world(pipeline.device) as world:
        if args.out:
            failures = job.into(args.out, world)
        elif world.size > 1:
            raise ConfigError("Several processes cannot share standard output. Add --out GRAPHS.")
        else:
            failures = job.stream(show)
    if pictures:
        logger.info("To browse the pictures, open %s", pictures.folder / PAGE_NAME)
    if failures:
        logger.warning("Skipped %d of %d images.", len(failures), len(inputs.photos))
    return 1 if failures else 0


def _run_on_videos(
    args: argparse.Namespace, run: VideoRun, show: Callable[[SceneGraph], None], cutoff: float
) -> int:
    videos: dict[Id, Video] = {video.name: video for video in run.videos}
    check_side_outputs(args, videos)
    with ExitStack() as stack:
        if args.out:
            run.into(args.out, overwrite=args.overwrite)
            # Read back, since an earlier run may have made some of them.
            graphs = GraphFile().read(Source(args.out)).graphs if args.draw or args.events else ()
        else:
            graphs = stack.enter_context(closing(run.stream()))
        unshown = None
        for graph in stack.enter_context(side_outputs(args, graphs, videos, cutoff)):
            try:
                if not (args.out or unshown):
                    show(graph)
            except BrokenPipeError as error:
                if not (args.draw or args.events):
                    raise
                unshown = error  # the files are still wanted
    if unshown:
        raise unshown
    return 1 if run.damaged else 0


def _videos(args: argparse.Namespace) -> list[Video]:
    """Return the videos and folders of frames that are named; none if the paths are of photos."""
    videos = find_videos(args.paths, args.fps)
    for flag, is_given, suits_video, cure in (
        ("--fps", args.fps is not None, True, ""),
        ("--events", args.events, True, ""),
        ("--embedder", args.embedder, True, ""),
        ("--boxes", args.boxes, False, "To link your own boxes, use `sgg track`."),
        ("--features", args.features, False, "Leave it out, or name the frames as images."),
        ("--draw-format", args.draw_format != "png", False, "Leave it out."),
        ("torchrun", int(os.environ.get("WORLD_SIZE", 1)) > 1, False, "Start one process."),
    ):
        if is_given and suits_video != bool(videos):
            cure = cure or "Name a video, or a folder of frames with its rate as --fps."
            raise ConfigError(f"{flag} is {'' if suits_video else 'not '}for video. {cure}")
    for video in videos:
        video.count()  # a file with no video stream is refused before the model loads
    return videos


def _earlier_model(args: argparse.Namespace) -> str | None:
    """Return the model that a stopped run began with. It resumes with it, whatever the default."""
    if args.overwrite or args.names or args.detector or args.fast:
        return None
    model = model_begun_with(args.out, args.features)
    if model == STARTER:
        logger.info(
            "This run did not begin with open-vocab. Add --overwrite to start again with it."
        )
    return model


def _min_shown_score(args: argparse.Namespace, default: float) -> float:
    if args.show_from is not None:
        return args.show_from
    return 0.0 if args.boxes or "min_score" in args else default


def _check_arguments(args: argparse.Namespace) -> None:
    if not args.paths and not args.boxes:
        raise ConfigError("Name an image, a video, a folder or a graph file, or give --boxes.")
    if args.boxes and args.detector:
        raise ConfigError("--boxes and --detector both give the objects. Leave one out.")
    if args.features and args.model and find_export(args.model):
        raise ConfigError(f"{args.model}: {NO_FEATURES}")
    if not 1 <= args.draw_top <= MAX_TRIPLETS:
        raise ConfigError(f"--draw-top is {args.draw_top}. Give 1 to {MAX_TRIPLETS}.")
    if args.out and (named := format_of_suffix(args.out)) != "graphs":
        cure = "End the name in .jsonl; `sgg data convert` makes other formats of that."
        if named:
            raise ConfigError(f"{args.out}: predictions are JSON Lines, and not {named}. {cure}")
        logger.warning("%s: will hold JSON Lines, whatever its name says. %s", args.out, cure)
    taken = {Path(name).resolve() for name in (*args.paths, args.boxes, args.model) if name}
    for output in filter(None, (args.out, args.features)):
        if output.resolve() in taken:
            raise ConfigError(
                f"{output}: is an output, and is also named for another use. Rename it."
            )
        taken.add(output.resolve())


def _inputs(args: argparse.Namespace) -> InputList:
    def read_table(data: str) -> GraphTable:
        sources.append(open_data(args, data, args.split, default_label=UNLABELLED))
        return sources[-1].table()

    sources: list[GraphSource] = []
    boxes = read_table(args.boxes) if args.boxes else None
    if args.paths and not _is_data(args.paths):
        photos: Any = photos_under(args.paths)
        table = None
    else:
        table = read_table(args.paths[0]) if args.paths else boxes
        assert table is not None
        photos = dict(zip(table.ids, table.photos(), strict=True))
    warn_of_unused_options(args, *sources)
    if not photos:
        named = ", ".join(args.paths) or args.boxes
        raise PhotoError(
            f"{named}: has no images. Name JPEG, PNG, WebP, TIFF or BMP files, or each video."
        )
    boxes = boxes_of(photos, boxes) if args.paths and boxes is not None else boxes
    return InputList(photos, boxes, table)


def _is_data(paths: list[str]) -> bool:
    are_data = [is_catalog_name(path) or _is_data_file(Path(path)) for path in paths]
    if len(paths) > 1 and all(are_data):
        raise ConfigError(f"{paths[1]}: is a second data file. Name one at a time.")
    return all(are_data)


def _is_data_file(path: Path) -> bool:
    if (suffix := path.suffix.lower()) in _DATA_SUFFIXES:
        return not path.is_dir()
    formats = FORMATS.plugged_in().values() if suffix not in PHOTO_SUFFIXES else ()
    with suppress(SggError):  # as from a format that is shown an image with an odd name
        return any(path.is_file() and cls().recognises(Source(path)) for cls in formats)
    return False


def _list(graph: SceneGraph, top: int | None, min_score: float) -> None:
    tqdm.write(listing(graph, top, min_score))


def _write_line(graph: SceneGraph) -> None:
    """Write a graph to standard output, with an absolute image path, as its folder is unknown."""
    sys.stdout.buffer.write(msgspec.json.encode(without_non_utf8_path(graph).to_dict()) + b"\n")
    sys.stdout.buffer.flush()
