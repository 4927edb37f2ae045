"""`sgg test`: evaluate a trained model on a data set."""

import argparse

from sgg.checkpoints.file import open_checkpoint
from sgg.checkpoints.load_model import own_settings
from sgg.cli.config_options import add_config_arguments, config_of, overrides_of
from sgg.cli.options import output_path
from sgg.cli.train import print_reports
from sgg.config.load import make_config
from sgg.structures.errors import ConfigError
from sgg.tasks import run_test


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--model", help="open-vocab, starter, a checkpoint, a run folder or a hub id"
    )
    parser.add_argument(
        "--out",
        type=output_path,
        metavar="DIR",
        help="the folder for the results; required with --model",
    )


def run(args: argparse.Namespace) -> int:
    if bool(args.model) != bool(args.out) or not (args.model or args.config_file):
        raise ConfigError("Give --model MODEL with --out DIR, or --config-file YAML.")
    if not args.model:
        print_reports(run_test(config_of(args)))
        return 0
    overrides, checkpoint = overrides_of(args), open_checkpoint(args.model)
    config = make_config(own_settings(checkpoint, args.config_file), overrides=overrides)
    outputs = {"OUTPUT_DIR": str(args.out), "DETECTED_SGG_DIR": str(args.out)}
    print_reports(run_test(config.updated(outputs), checkpoint))
    return 0
