"""The arguments of the commands that read a config. Importing this loads torch."""

import argparse
import logging
import os

import torch

from sgg.cli.options import DECIMAL_HELP, ENCODING_HELP, IMAGES_HELP, output_path
from sgg.config.load import Config, check_settings, make_config, read_config_file, read_overrides
from sgg.config.schema import Settings

logger = logging.getLogger(__name__)


# The readers' errors name these flags, so they work here too.
_DATA_FLAGS = {
    "images": ("DIR", IMAGES_HELP),
    "encoding": ("NAME", ENCODING_HELP),
    "decimal": ("MARK", DECIMAL_HELP),
}


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the reading flags that have a key below DATASETS."""
    for flag, (value, meaning) in _DATA_FLAGS.items():
        parser.add_argument(f"--{flag}", metavar=value, help=meaning)


def add_set_argument(parser: argparse.ArgumentParser, meaning: str) -> None:
    """Add `--set KEY VALUE`, for a command whose positional arguments are not overrides."""
    parser.add_argument(
        "--set",
        nargs=2,
        action="extend",
        default=[],
        dest="settings",
        metavar=("KEY", "VALUE"),
        help=meaning,
    )


def overrides_of(args: argparse.Namespace) -> Settings:
    """Return the settings that the data flags and the KEY VALUE pairs give."""
    given = {f"DATASETS.{flag.upper()}": getattr(args, flag) for flag in _DATA_FLAGS}
    flags = {key: value for key, value in given.items() if value}
    overrides = check_settings(flags, "The command line") | read_overrides(args.settings)
    for key in overrides.keys() & {"OUTPUT_DIR", "DETECTED_SGG_DIR"}:
        output_path(overrides[key])
    return overrides


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `config_of` reads."""
    add_data_arguments(parser)
    parser.add_argument("--config-file", metavar="YAML", help="a file, or a shipped config's name")
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument(
        "settings", nargs="*", action="extend", metavar="KEY VALUE", help="config overrides"
    )
    add_set_argument(parser, "override a config key; unlike KEY VALUE, it can go anywhere")


def config_of(args: argparse.Namespace) -> Config:
    """Return the config of `--config-file` with the command line's overrides, for this machine."""
    if args.local_rank is not None:  # how older launchers give it
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    overrides = overrides_of(args)
    settings = read_config_file(args.config_file) if args.config_file else {}
    # Every config.yml that the original saved says cuda, chosen or not.
    if settings.get("MODEL.DEVICE") == "cuda" and not torch.cuda.is_available():
        if "MODEL.DEVICE" not in overrides:
            logger.warning("%s names a GPU, and there is none. Using the CPU.", args.config_file)
        del settings["MODEL.DEVICE"]
    return make_config(settings, overrides=overrides)
