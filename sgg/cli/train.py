"""`sgg train`"""

import argparse

from sgg.cli.config_options import add_config_arguments, data_settings, file_settings
from sgg.config.load import make_config, read_overrides
from sgg.engine.train import run_training


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--skip-test", action="store_true", help="do not test after training")


def run(args: argparse.Namespace) -> int:
    overrides = data_settings(args) | read_overrides(args.settings)
    run_training(
        make_config(file_settings(args, overrides), overrides), overrides, test=not args.skip_test
    )
    return 0
