"""`sgg train`: train the model of any task, or resume a run."""

import argparse
from collections.abc import Iterable

from sgg.cli.config_options import add_config_arguments, config_of
from sgg.engine.task import Report
from sgg.tasks import run_training


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--skip-test", action="store_true", help="do not test after training")


def run(args: argparse.Namespace) -> int:
    print_reports(run_training(config_of(args), test=not args.skip_test))
    return 0


def print_reports(reports: Iterable[Report]) -> None:
    """Print the reports' texts. Only the first process has any."""
    failure = None
    for report in reports:
        try:
            if report.text:
                print(report.text, flush=True)
        except OSError as error:  # the later stages still run
            failure = error
    if failure:
        raise failure
