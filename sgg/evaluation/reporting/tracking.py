"""The tables and notes that show tracking scores."""

from collections.abc import Sequence

from sgg.evaluation.evaluator import Scores
from sgg.evaluation.reporting.render import Cell, Table
from sgg.evaluation.reporting.score_tables import chosen_keys

_MEANINGS = {
    "HOTA": "geometric mean of DetA and AssA",
    "DetA": "detection accuracy",
    "AssA": "association accuracy",
    "IDF1": "F1 of boxes, with one predicted track for each true one",
    "MOTA": "1 - (FN + FP + IDSW) / true boxes",
    "IDSW": "identity switches",
    "FN": "missed boxes",
    "FP": "false boxes",
    "DetRe": "detection recall",
    "DetPr": "detection precision",
    "AssRe": "association recall, which split tracks lower",
    "AssPr": "association precision, which merged tracks lower",
    "LocA": "mean IoU of HOTA's matches",
    "IDR": "identity recall",
    "IDP": "identity precision",
    "MOTP": "mean IoU of MOTA's matches",
    "event_mAP": "AP of events, mean over predicates",
    "event_recall": "true events found",
    "event_precision": "predicted events that are right",
    "event_tIoU": "mean overlap in time of the events found",
}
_HEADLINE = ("HOTA", "DetA", "AssA", "IDF1", "MOTA", "IDSW", "event_mAP")


def _keys(scores: Scores, wanted: Sequence[str]) -> list[str]:
    return chosen_keys((key for key in _MEANINGS if key in scores), wanted)


def _table(scores: Scores, title: str, header: list[str], rows: list[list[Cell]]) -> Table:
    return Table(title, header, rows, scores["protocol"], scores["rules"])


def overview(scores: Scores, wanted: Sequence[str] = ()) -> Table:
    """Return a row for each metric."""
    rows = [[key, scores[key], _MEANINGS[key]] for key in _keys(scores, wanted)]
    return _table(scores, "Scores", ["metric", "value", "meaning"], rows)


def one_row(scores: Scores, model: str, wanted: Sequence[str] = ()) -> Table:
    """Return a column for each metric, as papers print it."""
    keys = _keys(scores, wanted)
    return _table(scores, "Scores", ["model", *keys], [[model, *map(scores.__getitem__, keys)]])


def videos(scores: Scores, wanted: Sequence[str] = ()) -> Table:
    """Return a row for each video, by default with the headline metrics."""
    keys = _keys(scores, wanted or [key for key in _HEADLINE if key in scores])
    rows = [[name, *(own.get(key, "") for key in keys)] for name, own in scores["videos"].items()]
    return _table(scores, "By video", ["video", *keys], rows)


def predicates(scores: Scores) -> Table:
    """Return each predicate's number of true events, and its AP."""
    precisions = scores["per_predicate"]["event_mAP"]
    rows = [[name, count, precisions[name]] for name, count in scores["true_events"].items()]
    return _table(scores, "Events by predicate", ["predicate", "true", "AP"], rows)


def notes(scores: Scores) -> list[str]:
    """Return sentences on the rules, and on what was and was not scored."""
    frames = scores["frames"]
    lines = [
        f"Rules: MOTChallenge's, with the IoU threshold {scores.setup.iou_threshold:g} outside "
        "HOTA. Boxes match whatever their labels.",
        f"Videos: {len(scores['videos']):,}. Frames: {frames['scored']:,} scored.",
    ]
    if frames["without_prediction"]:
        count = frames["without_prediction"]
        lines.append(f"Frames with no prediction, which count as empty: {count:,}.")
    if frames["without_truth"]:
        lines.append(f"Frames left out for having no annotation: {frames['without_truth']:,}.")
    if "true_events" not in scores:
        return [*lines, "Events are not scored: the ground truth has no relations."]
    return [*lines, f"Events: {sum(scores['true_events'].values()):,} in the ground truth."]
