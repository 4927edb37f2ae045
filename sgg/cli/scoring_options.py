"""The options that `sgg score` and `sgg compare` share."""

import argparse
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sgg.cli.options import (
    add_reading_arguments,
    named_vocabulary,
    open_data,
    read_renames,
    warn_of_unused_options,
)
from sgg.evaluation.api import Scorer
from sgg.evaluation.inputs import as_predictions
from sgg.evaluation.rules import DEFAULT_KS, DETECTION, TRACKING, Rules, UnknownNames
from sgg.formats import catalog
from sgg.formats.api import GraphSource
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol

logger = logging.getLogger(__name__)

DATA_HELP = "the ground truth: a file in any known format, or a catalog name"


def add_scoring_arguments(
    parser: argparse.ArgumentParser, formats: Sequence[str], *, tracking: bool = False
) -> None:
    """Add the options that `open_scorer` reads, and those that choose among `formats`."""
    add = parser.add_argument_group("what is measured").add_argument
    add(
        "--protocol",
        required=True,
        type=str.lower,
        choices=[*map(str, Protocol), DETECTION, *[TRACKING] * tracking],
        help=f"the evaluation protocol; {DETECTION} scores objects alone"
        + f", and {TRACKING} a video's tracks and events" * tracking,
    )
    add(
        "--rules",
        default="vg150",
        type=str.lower,
        choices=list(map(str, Rules)),
        help="the rule set (default: vg150, which published results use)",
    )
    add(
        "--k",
        "-k",
        type=_whole_numbers,
        nargs="+",
        default=[DEFAULT_KS],
        metavar="K",
        help="the K of R@K and mR@K (default: 20 50 100)",
    )
    add("--iou", type=float, default=0.5, metavar="T", help="minimum IoU of a match (default: 0.5)")
    add(
        "--train",
        metavar="DATA",
        help="the training set, which gives the seen triplets and the predicates' frequency",
    )
    add(
        "--zero-shot",
        type=Path,
        metavar="FILE",
        help="a list of zero-shot triplets, in place of --train",
    )
    add(
        "--rename",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="rename a predicted class to DATA's name; or a JSON file of {old: new}. Repeatable",
    )
    add(
        "--unknown-names",
        choices=list(map(str, UnknownNames)),
        default="error",
        help="what a predicted name outside the vocabulary counts as (default: error)",
    )
    add("--no-map", action="store_true", help="leave out the objects' mAP50")
    if tracking:
        add("--labels", nargs="+", metavar="NAME", help=f"in {TRACKING}, score only these labels")

    add_reading_arguments(parser).add_argument(
        "--pred-encoding",
        metavar="ENCODING",
        help="the predictions' encoding (default: --encoding)",
    )

    output = parser.add_argument_group("output")
    style = output.add_mutually_exclusive_group()
    style.add_argument("--json", action="store_true", help="print JSON, with metrics from 0 to 1")
    style.add_argument("--format", choices=formats, default="text", help="the format of the tables")
    output.add_argument(
        "--metrics",
        nargs="+",
        default=[],
        metavar="NAME",
        help="the metrics to tabulate, such as R mR@100 (default: all)",
    )


def open_ground_truth(args: argparse.Namespace) -> GraphSource:
    """Open the ground truth DATA, or its one chosen split."""
    # The ground truth is in pixels, whatever frame the predictions are in.
    truth = _open_graphs(args, args.data, args.split, box_frame=None)
    if truth.splits and truth.options.split is None and len(truth.splits) > 1:
        raise ConfigError(
            f"{args.data} holds the splits {', '.join(truth.splits)}. Choose one with --split."
        )
    return truth


def open_scorer(args: argparse.Namespace, *predictions: GraphSource) -> Scorer:
    """Return a scorer of the ground truth DATA, with the scoring options of the command line."""
    if args.no_map and args.protocol == DETECTION:
        raise ConfigError(f"--protocol {DETECTION} measures only mAP50. Leave --no-map out.")
    truth = open_ground_truth(args)
    train, zero_shot = None, args.zero_shot
    if args.train:
        train = _open_graphs(args, args.train, None, box_frame=None)
        if "train" in train.splits and train.options.split is None:
            train = _open_graphs(args, args.train, "train", box_frame=None)
    elif zero_shot is None and args.protocol != DETECTION:
        zero_shot = catalog.zero_shot_file(args.data)
    with as_predictions():
        for source in predictions:
            _ = source.format_name  # an unreadable file is refused before the long work
    warn_of_unused_options(args, truth, *predictions, *filter(None, [train]))
    return Scorer(
        truth,
        args.protocol,
        rules=args.rules,
        ks=[k for numbers in args.k for k in numbers],
        train=train,
        zero_shot=zero_shot,
        vocabulary=named_vocabulary(args.vocabulary, args.encoding),
        iou_threshold=args.iou,
        without=["mAP50"] if args.no_map else [],
        rename=read_renames(args),
        unknown_names=args.unknown_names,
    )


def print_notes(args: argparse.Namespace, notes: Iterable[str]) -> None:
    """Print the notes on the scores below a text table, or log them beside any other format."""
    lines = [f"Ground truth: {args.data}{f', split {args.split}' if args.split else ''}.", *notes]
    if args.format == "text" and not args.json:
        print("", *lines, sep="\n")
    else:
        logger.info("%s", "\n".join(lines))


def open_predictions(args: argparse.Namespace, name: str) -> GraphSource:
    """Open predictions for scoring."""
    options = {"encoding": args.pred_encoding or args.encoding}
    if args.rename or args.unknown_names == UnknownNames.WRONG:
        options["vocabulary"] = None  # or the reader would refuse the names before the scorer
    return _open_graphs(args, name, args.split, **options)


def _open_graphs(
    args: argparse.Namespace, name: str, split: str | None, **options: Any
) -> GraphSource:
    relations = args.protocol != DETECTION  # a detector is tested on images without relations too
    return open_data(args, name, split, relations=relations, **options)


def _whole_numbers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.strip(",").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None
