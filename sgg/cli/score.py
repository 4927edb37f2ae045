"""`sgg score`: the metrics of saved predictions or tracks, and a breakdown of the misses."""

import argparse
import json
import logging

from sgg.cli.options import output_path, read_renames, warn_of_unused_options
from sgg.cli.scoring_options import (
    DATA_HELP,
    add_scoring_arguments,
    open_ground_truth,
    open_predictions,
    open_scorer,
    print_notes,
)
from sgg.evaluation.api import score
from sgg.evaluation.evaluator import Scores
from sgg.evaluation.inputs import as_predictions
from sgg.evaluation.reporting import score_tables, tracking
from sgg.evaluation.reporting.mistakes import Mistakes
from sgg.evaluation.reporting.render import STYLES, Table
from sgg.evaluation.reporting.text import notes, original_report
from sgg.evaluation.rules import DEFAULT_KS, DETECTION, TRACKING, Rules, UnknownNames
from sgg.structures.errors import ConfigError

logger = logging.getLogger(__name__)

WORST_IMAGES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "predictions",
        metavar="PRED",
        help="a graph file, eval_results.pytorch, custom_prediction.json or MOTChallenge's text",
    )
    add_scoring_arguments(parser, [*STYLES, "original"], tracking=True)
    details = parser.add_argument_group("details")
    details.add_argument(
        "--table", choices=["scores", *score_tables.DETAILS, "videos"], help="print only this table"
    )
    details.add_argument(
        "--report",
        type=output_path,
        metavar="FILE.html",
        help="also write a self-contained HTML report",
    )


def run(args: argparse.Namespace) -> int:
    _check(args)
    if args.protocol == TRACKING:
        return _score_tracks(args)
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


def _score_tracks(args: argparse.Namespace) -> int:
    truth, predictions = open_ground_truth(args), open_predictions(args, args.predictions)
    with as_predictions():
        _ = predictions.format_name  # an unreadable file is refused before the long work
    warn_of_unused_options(args, truth, predictions)
    options = {"iou_threshold": args.iou, "labels": args.labels, "rename": read_renames(args)}
    scores = score(truth, predictions, TRACKING, **options)
    if args.json:
        print(json.dumps(scores.to_dict(), indent=1))
    else:
        print("\n\n".join(map(STYLES[args.format], _tracking_tables(args, scores))))
    print_notes(args, tracking.notes(scores))
    return 0


def _tracking_tables(args: argparse.Namespace, scores: Scores) -> list[Table]:
    if args.table == "predicates":
        if "true_events" not in scores:
            raise ConfigError(f"{args.data}: has no relations to list. Leave --table out.")
        return [tracking.predicates(scores)]
    if args.table == "videos":
        return [tracking.videos(scores, args.metrics)]
    if args.format != "text":
        return [tracking.one_row(scores, args.predictions, args.metrics)]
    tables = [tracking.overview(scores, args.metrics)]
    if args.table is None and len(scores["videos"]) > 1:
        tables.append(tracking.videos(scores, args.metrics))
    return tables


def _check_tracking(args: argparse.Namespace) -> None:
    """Refuse an option that is only for tracking, or only for the other protocols."""
    if args.protocol != TRACKING:
        given = {"--labels": args.labels, "--table videos": args.table == "videos"}
    else:
        given = {
            "--rules": args.rules != Rules.VG150,
            "--k": args.k != [DEFAULT_KS],
            "--train": args.train,
            "--zero-shot": args.zero_shot,
            "--unknown-names": args.unknown_names != UnknownNames.ERROR,
            "--no-map": args.no_map,
            "--report": args.report,
            "--format original": args.format == "original",
            f"--table {args.table}": args.table not in (None, "scores", "predicates", "videos"),
        }
    for flag in filter(given.get, given):
        raise ConfigError(f"{flag} does not apply to --protocol {args.protocol}. Leave it out.")


def _check(args: argparse.Namespace) -> None:
    _check_tracking(args)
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
