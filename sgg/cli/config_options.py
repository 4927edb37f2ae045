"""The arguments that the training and test commands share."""

import argparse
import logging
import os

import torch

from sgg.config.load import check_settings, read_config_file
from sgg.config.schema import Settings

logger = logging.getLogger(__name__)


# The readers' errors name these flags, so they work here too.
_DATA_FLAGS = {
    "images": ("DIR", "the folder of the photos"),
    "encoding": ("NAME", "of text files, such as cp1252 (default: UTF-8)"),
    "decimal": ("MARK", ". or , where a CSV's 1,234 may mean either"),
}


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, (value, meaning) in _DATA_FLAGS.items():
        parser.add_argument(f"--{flag}", metavar=value, help=meaning)


def data_settings(args: argparse.Namespace) -> Settings:
    given = {f"DATASETS.{flag.upper()}": getattr(args, flag) for flag in _DATA_FLAGS}
    return check_settings({key: value for key, value in given.items() if value}, "The command line")


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--config-file", metavar="YAML", help="a file, or a shipped config's name")
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("settings", nargs="*", metavar="KEY VALUE", help="settings to override")


def file_settings(args: argparse.Namespace, overrides: Settings) -> Settings:
    """Return the settings of `--config-file`, for this machine."""
    if args.local_rank is not None:  # how older launchers give it
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    settings = read_config_file(args.config_file) if args.config_file else {}
    # Every config.yml that the original saved says cuda, chosen or not.
    if settings.get("MODEL.DEVICE") == "cuda" and not torch.cuda.is_available():
        if "MODEL.DEVICE" not in overrides:
            logger.warning("%s names a GPU, and there is none. Using the CPU.", args.config_file)
        del settings["MODEL.DEVICE"]
    return settings
