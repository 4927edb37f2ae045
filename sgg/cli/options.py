"""The options for reading data and for scoring, which several commands share.

A reader's errors name the reading options.
"""

import argparse
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sgg.evaluation.api import DETECTION, Scorer, UnknownNames
from sgg.evaluation.inputs import as_predictions
from sgg.evaluation.rules import DEFAULT_KS, TRACKING, Rules
from sgg.formats import catalog
from sgg.formats.api import GraphSource, read
from sgg.formats.base import SPLITS, TEST_SIZE, VG_VAL_IMAGES
from sgg.formats.records import clean_name
from sgg.formats.vocabulary_file import read_vocabulary, vg150
from sgg.io.text import UTF8, read_json
from sgg.structures.errors import ConfigError, OutputError
from sgg.structures.graph import MAX_SIDE
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def add_reading_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("reading")
    add = group.add_argument
    add("--split", choices=SPLITS, help="one split of a DATA that holds several")
    add("--images", metavar="DIR", help="the folder of the images")
    add("--encoding", default=UTF8, help="of text files, such as cp1252 (default: UTF-8)")
    add(
        "--decimal",
        choices=(".", ","),
        metavar="MARK",
        help=". or , where a CSV's 1,234 may mean either",
    )
    add(
        "--val-images",
        type=int,
        default=VG_VAL_IMAGES,
        metavar="N",
        help="how many images of VG150 files are for validation (default: %(default)s)",
    )
    add(
        "--assume-size",
        type=positive,
        nargs=2,
        metavar=("W", "H"),
        help="read Open Images, or boxes in a frame, as if all images had this size",
    )
    add(
        "--box-frame",
        type=positive,
        metavar="N",
        help="a vision-language model's boxes run from 0 to N on both axes, often 1000",
    )
    add(
        "--ids-from",
        metavar="FILE",
        help="the annotations whose ids COCO's results or SGBench's predictions use",
    )
    add(
        "--test-size",
        type=int,
        nargs=2,
        default=TEST_SIZE,
        metavar=("MIN", "MAX"),
        help="how custom_prediction.json's images were resized (default: 600 1000; none: 0 0)",
    )
    add(
        "--vocabulary",
        metavar="FILE",
        help="all of the data's labels and predicates, or the word vg150 (default: its own)",
    )
    return group


def open_data(
    args: argparse.Namespace, data: str, split: str | None, **options: Any
) -> GraphSource:
    """Open a data set with the reading options of the command line."""
    return read(
        data,
        split=split,
        images=args.images,
        decimal=args.decimal,
        val_images=args.val_images,
        assumed_size=args.assume_size and tuple(args.assume_size),
        test_size=tuple(args.test_size),
        ids_from=args.ids_from,
        **{
            "encoding": args.encoding,
            "vocabulary": named_vocabulary(args.vocabulary, args.encoding),
            "box_frame": args.box_frame,
        }
        | options,
    )


def warn_of_unused_options(args: argparse.Namespace, *sources: GraphSource) -> None:
    """Warn of each reading option that is given, and means nothing to any of the sources."""
    for flag, is_given, *readers in (
        ("--test-size", tuple(args.test_size) != TEST_SIZE, "custom-prediction"),
        ("--val-images", args.val_images != VG_VAL_IMAGES, "vg150"),
        ("--box-frame", args.box_frame, "vlm"),
        ("--ids-from", args.ids_from, "coco-results", "sgbench"),
    ):
        if is_given and all(source.format_name not in readers for source in sources):
            reader = " or ".join(readers)
            logger.warning("%s has no effect: it is for files in the format %s.", flag, reader)
    if args.split and not any(source.splits for source in sources):
        logger.warning("--split leaves no image out, since no file that is read holds splits.")


def read_renames(args: argparse.Namespace) -> dict[str, str]:
    """Return the new names that each `--rename` gives, as OLD=NEW or in a JSON file."""
    pairs: list[tuple[str, str]] = []
    for entry in args.rename:
        if "=" in entry and not os.path.isfile(entry):  # noqa: PTH113
            pairs.append(entry.partition("=")[::2])
        elif not os.path.exists(entry):  # noqa: PTH110
            raise ConfigError(
                f"--rename {entry}: is neither OLD=NEW nor a file. Give one of those."
            )
        else:
            pairs += read_json(Path(entry), dict[str, str], args.encoding).items()
    renames: dict[str, str] = {}
    for old, new in ((clean_name(old), clean_name(new)) for old, new in pairs):
        if not new or renames.setdefault(old, new) != new:
            raise ConfigError(f"--rename gives {old!r} no name, or two. Give it one.")
    return renames


def output_path(text: str) -> Path:
    if text in ("", "-"):
        raise OutputError(
            f"An output is named {text!r}, which is no file or folder, and does not mean standard "
            "output here. Give a name."
        )
    return Path(os.path.expanduser(text))  # noqa: PTH111, as Path's raises on a stray ~


def positive(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= MAX_SIDE):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_SIDE:,}")
    return int(text)


DATA_HELP = "the ground truth: a file in any known format, or a catalog name"


def add_scoring_arguments(
    parser: argparse.ArgumentParser, formats: Sequence[str], *, tracking: bool = False
) -> None:
    add = parser.add_argument_group("what is measured").add_argument
    add(
        "--protocol",
        required=True,
        type=str.lower,
        choices=[*map(str, Protocol), DETECTION, *[TRACKING] * tracking],
        help=f"what the model was given; {DETECTION} scores objects alone"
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
        help="how many triplets count (default: 20 50 100)",
    )
    add("--iou", type=float, default=0.5, metavar="T", help="minimum IoU of a match (default: 0.5)")
    add(
        "--train",
        metavar="DATA",
        help="the training set, which gives the seen triplets and the predicates' frequency",
    )
    add("--zero-shot", type=Path, metavar="FILE", help="a fixed list of zero-shot triplets instead")
    add(
        "--rename",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="DATA's name for a predicted class; or a JSON file of {old: new}. Repeatable",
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
        "--pred-encoding", metavar="ENCODING", help="of the predictions (default: --encoding)"
    )

    output = parser.add_argument_group("output")
    style = output.add_mutually_exclusive_group()
    style.add_argument("--json", action="store_true", help="print one JSON object of fractions")
    style.add_argument("--format", choices=formats, default="text", help="of the printed tables")
    output.add_argument(
        "--metrics",
        nargs="+",
        default=[],
        metavar="NAME",
        help="the metrics to tabulate, such as R mR@100 (default: all)",
    )


def open_truth(args: argparse.Namespace) -> GraphSource:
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
    truth = open_truth(args)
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
    """Print the notes on some scores below a text table, or log them beside any other format."""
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


def named_vocabulary(name: str | None, encoding: str) -> Vocabulary | None:
    """Return the vocabulary of a file, or of the word vg150."""
    if name == "vg150":
        return vg150()
    return read_vocabulary(name, encoding) if name else None


def _whole_numbers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.strip(",").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None
