"""`sgg score`: the recall metrics of saved predictions, and a breakdown of the misses."""

import argparse
import json
import logging

from sgg.cli.options import (
    DATA_HELP,
    add_scoring_arguments,
    open_predictions,
    open_scorer,
    output_path,
    print_notes,
)
from sgg.evaluation.api import DETECTION
from sgg.evaluation.evaluator import Scores
from sgg.evaluation.reporting import score_tables
from sgg.evaluation.reporting.mistakes import Mistakes
from sgg.evaluation.reporting.render import STYLES, Table
from sgg.evaluation.reporting.text import notes, original_report
from sgg.evaluation.rules import Rules
from sgg.structures.errors import ConfigError

logger = logging.getLogger(__name__)

WORST_IMAGES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "predictions",
        metavar="PRED",
        help="a graph file, eval_results.pytorch or custom_prediction.json",
    )
    add_scoring_arguments(parser, [*STYLES, "original"])
    details = parser.add_argument_group("details")
    details.add_argument(
        "--table", choices=["scores", *score_tables.DETAILS], help="print only this table"
    )
    details.add_argument(
        "--report", type=output_path, metavar="FILE.html", help="also write one self-contained page"
    )


def run(args: argparse.Namespace) -> int:
    _check(args)
    predictions = open_predictions(args, args.predictions)
    mistakes = Mistakes(WORST_IMAGES)
    scorer = open_scorer(args, predictions)
    scores = scorer.run(predictions, [mistakes.watch] if args.report else []).compute()
    try:
        _print(args, scores)
    finally:  # also if standard output is closed or full
        if args.report:
            # Drawing takes longer to import than a small file takes to score.
            from sgg.visualize.report import write_report

            write_report(
                args.report, scores, mistakes, truth=args.data, predictions=args.predictions
            )
            logger.info("Wrote %s", args.report)
    return 0


def _print(args: argparse.Namespace, scores: Scores) -> None:
    if args.json:
        print(json.dumps(scores.to_dict(), indent=1))
    elif args.format == "original":
        print(original_report(scores), end="")
    else:
        print("\n\n".join(map(STYLES[args.format], _tables(args, scores))))
    print_notes(args, notes(scores))


def _check(args: argparse.Namespace) -> None:
    if args.protocol == DETECTION and (args.report or args.table in score_tables.DETAILS):
        raise ConfigError(
            f"--report and --table describe relations, which --protocol {DETECTION} ignores. "
            "Name another protocol."
        )
    if (args.json or args.format == "original") and (args.table or args.metrics):
        raise ConfigError(
            "--table and --metrics cannot be used with --json or --format original. "
            "Try --format csv."
        )
    if args.format == "original" and args.rules != Rules.VG150:
        raise ConfigError(
            "--format original would present these as the original's metrics. "
            "Use --rules vg150, or another format."
        )
    if args.report and args.report.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"{args.report}: the report is a web page. End its name in .html.")


def _tables(args: argparse.Namespace, scores: Scores) -> list[Table]:
    if args.table in score_tables.DETAILS:
        return [score_tables.DETAILS[args.table](scores)]
    if args.format != "text":
        return [score_tables.models({args.predictions: scores}, args.metrics)]
    tables = [score_tables.overview(scores, args.metrics)]
    if args.table is None and args.protocol != DETECTION:
        tables += [score_tables.groups(scores), score_tables.misses(scores)]
    return tables
