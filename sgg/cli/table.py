"""`sgg table`: run an experiment's unfinished trials, and write its tables."""

import argparse
import logging
import os
from pathlib import Path

from sgg.cli.config_options import add_data_arguments, add_set_argument, overrides_of
from sgg.cli.options import output_path
from sgg.config.schema import flatten
from sgg.experiments.aggregate import Aggregator
from sgg.experiments.grid import Plan
from sgg.experiments.runner import Runner, locked, open_benchmark
from sgg.experiments.spec import read_experiment, resolve_relative
from sgg.experiments.tables import write_tables

logger = logging.getLogger(__name__)

_PROGRESS = (__name__, "sgg.experiments", "sgg.engine.logger")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("experiment", metavar="EXPERIMENT.yaml", help="a file, or a shipped experiment's name")
    add(
        "--out",
        type=output_path,
        metavar="DIR",
        help="the output folder (default: output/EXPERIMENT)",
    )
    add("--data", metavar="DATA", help="data to use instead of the experiment's")
    add("--detector", metavar="MODEL", help="a trained detector to use instead of the experiment's")
    add_set_argument(parser, "override a config key in all rows")
    add("--no-run", action="store_true", help="check the file, and tabulate only what is finished")
    add_data_arguments(parser)
    parser.set_defaults(plugin_options={})


def run(args: argparse.Namespace) -> int:
    # Under torchrun each process takes whole runs, on the GPU of its LOCAL_RANK.
    os.environ.pop("WORLD_SIZE", None)
    _shorten_console()
    file, experiment = read_experiment(args.experiment)
    for key in ("data", "detector"):
        if given := getattr(args, key):
            setattr(experiment, key, resolve_relative(Path(file.name), given))
    experiment.plugin_options = dict(flatten(experiment.plugin_options)) | args.plugin_options
    out = (args.out or Path("output", file.stem)).expanduser().absolute()
    plan = Plan(file, experiment, out, overrides_of(args))
    benchmark = open_benchmark(plan)
    aggregator, runner = Aggregator(plan, benchmark), Runner(plan, benchmark)
    for note in runner.code_changes():
        logger.warning("%s", note)
    if not args.no_run:
        runner.run()
    if os.environ.get("RANK", "0") != "0":
        return 0
    rows = aggregator.rows(runner.results())
    with locked(out):
        print(write_tables(aggregator, rows, runner.code_changes()))
    logger.info("Wrote %s, with the LaTeX, the CSV files and the plot beside it.", out / "table.md")
    return int(any(each.failure for own in rows.values() for row in own for each in row.results))


def _shorten_console() -> None:
    """Show only progress, and each warning once. Each run's folder has its whole log."""
    warned = set()

    def is_shown(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return record.levelno > logging.WARNING or record.name.startswith(_PROGRESS)
        is_new = record.getMessage() not in warned
        warned.add(record.getMessage())
        return is_new

    everything = logging.getLogger("sgg")
    everything.setLevel(logging.INFO)  # whatever the rank
    for console in everything.handlers:
        console.addFilter(is_shown)
