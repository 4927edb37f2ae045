"""`sgg compare`: the differences between models, each with a confidence interval."""

import argparse
import json
from collections import Counter
from collections.abc import Sequence

from sgg.cli.scoring_options import (
    DATA_HELP,
    add_scoring_arguments,
    open_predictions,
    open_scorer,
    print_notes,
)
from sgg.evaluation.reporting import score_tables
from sgg.evaluation.reporting.render import STYLES
from sgg.evaluation.reporting.text import notes
from sgg.evaluation.statistics.bootstrap import RESAMPLES, Bootstrap, Comparison, compare
from sgg.structures.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument("baseline", metavar="PRED", help="the first model's predictions")
    parser.add_argument(
        "others",
        metavar="PRED",
        nargs="+",
        help="the other models' predictions; all pairs are compared",
    )
    add_scoring_arguments(parser, list(STYLES))
    add = parser.add_argument_group("comparison").add_argument
    add("--names", nargs="+", metavar="NAME", help="the models' names (default: their paths)")
    add(
        "--table",
        choices=["differences", "scores"],
        default="differences",
        help="the table to print",
    )
    add(
        "--resamples",
        type=int,
        default=RESAMPLES,
        metavar="N",
        help="bootstrap resamples (default: %(default)s)",
    )
    add(
        "--confidence",
        type=float,
        default=0.95,
        metavar="C",
        help="the confidence level (default: %(default)s)",
    )
    add("--seed", type=int, default=0, help="the bootstrap's seed (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    bootstrap = Bootstrap(args.resamples, args.confidence, args.seed)
    if args.json and args.metrics:
        raise ConfigError("--metrics cannot be used with --json. Try --format csv.")
    paths = [args.baseline, *args.others]
    if args.names and len(args.names) != len(paths):
        raise ConfigError(
            f"--names gives {len(args.names)} for {len(paths)} models. Name each one."
        )
    files = [open_predictions(args, path) for path in paths]
    models = dict(zip(_distinct(args.names or paths), files, strict=True))
    comparison = compare(open_scorer(args, *files), models, bootstrap)
    if args.json:
        print(json.dumps(comparison.to_dict(), indent=1))
    elif args.table == "scores":
        print(STYLES[args.format](score_tables.models(comparison.scores, args.metrics)))
    else:
        print(STYLES[args.format](score_tables.differences(comparison, args.metrics)))
    print_notes(args, _notes(comparison))
    return 0


def _distinct(names: Sequence[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} #{n}" for n, name in enumerate(names, start=1)]


def _notes(comparison: Comparison) -> list[str]:
    each = {name: notes(scores) for name, scores in comparison.scores.items()}
    first, *others = each.values()
    shared = [line for line in first if all(line in lines for lines in others)]
    own = [
        f"{name}: {line}" for name, lines in each.items() for line in lines if line not in shared
    ]
    bootstrap = comparison.bootstrap
    method = (
        f"Intervals: a paired bootstrap over images, {bootstrap.resamples:,} resamples, seed "
        f"{bootstrap.seed}. They cover the sampling of the test images, not the training seed."
    )
    if added := next(iter(comparison.scores.values())).plugin_metrics:
        method += f" A plug-in's metrics ({', '.join(added)}) have none; --table scores shows them."
    return [*shared, *own, method]
