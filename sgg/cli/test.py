"""`sgg test`"""

import argparse

from sgg.checkpoints.file import read_checkpoint
from sgg.checkpoints.load_model import stored_settings
from sgg.checkpoints.resolve import locate_checkpoint
from sgg.cli.config_options import add_config_arguments, data_settings, file_settings
from sgg.config.load import make_config, read_overrides
from sgg.structures.errors import ConfigError
from sgg.tasks.scene_graph.test import run_test


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--model", help="open-vocab, starter, a checkpoint, a run folder or a hub id"
    )
    parser.add_argument("--out", metavar="DIR", help="with --model: the only folder written to")


def run(args: argparse.Namespace) -> int:
    overrides = data_settings(args) | read_overrides(args.settings)
    if bool(args.model) != bool(args.out) or not (args.model or args.config_file):
        raise ConfigError("Give --model MODEL with --out DIR, or --config-file YAML.")
    if not args.model:
        run_test(make_config(file_settings(args, overrides), overrides), overrides)
        return 0
    checkpoint = read_checkpoint(locate_checkpoint(args.model))
    checkpoint.require_plugins()
    outputs = {"OUTPUT_DIR": args.out, "DETECTED_SGG_DIR": args.out}
    config = make_config(stored_settings(checkpoint, args.config_file), overrides, outputs)
    run_test(config, overrides, checkpoint)
    return 0
