"""The options for reading data, and the argument types, that several commands share."""

import argparse
import logging
import os
from pathlib import Path
from typing import Any

from sgg.formats.api import GraphSource, read
from sgg.formats.base import SPLITS, TEST_SIZE, VG_VAL_IMAGES
from sgg.formats.records import clean_name
from sgg.formats.vocabulary_file import read_vocabulary, vg150
from sgg.io.text import UTF8, read_json
from sgg.structures.errors import ConfigError, OutputError
from sgg.structures.graph import MAX_SIDE
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

IMAGES_HELP = "the folder of the images"
ENCODING_HELP = "the encoding of text files, such as cp1252 (default: UTF-8)"
DECIMAL_HELP = "the decimal mark of a CSV file (. or ,), if a number such as 1,234 is ambiguous"


def add_reading_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Add the options that `open_data` reads, and return their group."""
    group = parser.add_argument_group("reading")
    add = group.add_argument
    add("--split", choices=SPLITS, help="the split to read, if the data has several")
    add("--images", metavar="DIR", help=IMAGES_HELP)
    add("--encoding", default=UTF8, help=ENCODING_HELP)
    add(
        "--decimal",
        choices=(".", ","),
        metavar="MARK",
        help=DECIMAL_HELP,
    )
    add(
        "--val-images",
        type=int,
        default=VG_VAL_IMAGES,
        metavar="N",
        help="the number of validation images in VG150 files (default: %(default)s)",
    )
    add(
        "--assume-size",
        type=positive,
        nargs=2,
        metavar=("W", "H"),
        help="the size to assume for all images, with Open Images files or --box-frame",
    )
    add(
        "--box-frame",
        type=positive,
        metavar="N",
        help="a vision-language model's box coordinates run from 0 to N (often 1000)",
    )
    add(
        "--ids-from",
        metavar="FILE",
        help="the annotation file that defines the ids in COCO results or SGBench predictions",
    )
    add(
        "--test-size",
        type=int,
        nargs=2,
        default=TEST_SIZE,
        metavar=("MIN", "MAX"),
        help="the resizing behind custom_prediction.json (default: 600 1000; 0 0 is none)",
    )
    add(
        "--vocabulary",
        metavar="FILE",
        help="a file of all labels and predicates, or vg150 (default: the data's own)",
    )
    return group


def open_data(
    args: argparse.Namespace, data: str, split: str | None, **options: Any
) -> GraphSource:
    """Open one of a command's data sets with the reading options of the command line.

    Once all are open, pass them to `warn_of_unused_options`.
    """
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


def open_input(args: argparse.Namespace, **options: Any) -> GraphSource:
    """Open DATA, the only data set of a command, and warn of the options that do not affect it."""
    source = open_data(args, args.data, args.split, **options)
    warn_of_unused_options(args, source)
    return source


def named_vocabulary(name: str | None, encoding: str) -> Vocabulary | None:
    """Return the vocabulary of a file, or of the word vg150."""
    if name == "vg150":
        return vg150()
    return read_vocabulary(name, encoding) if name else None


def warn_of_unused_options(args: argparse.Namespace, *sources: GraphSource) -> None:
    """Warn of each reading option that is given but affects none of the sources."""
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
    """Return the path of an output argument. It is an argparse `type`."""
    if text in ("", "-"):
        raise OutputError(
            f"An output is named {text!r}, which is no file or folder, and does not mean standard "
            "output here. Give a name."
        )
    return Path(os.path.expanduser(text))  # noqa: PTH111, as Path's raises on a stray ~


def positive(text: str) -> int:
    """Return a positive whole number. It is an argparse `type`."""
    if not (text.isdecimal() and 0 < int(text) <= MAX_SIDE):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_SIDE:,}")
    return int(text)
