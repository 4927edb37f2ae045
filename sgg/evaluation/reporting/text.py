"""Scores as text: the original's log lines, and notes on how the metrics were computed."""

import math

from sgg.evaluation.evaluator import Scores
from sgg.structures.errors import list_some

_RULE = "=" * 100
# Our key, the original's name for it, and its "type".
_ORIGINAL_LINES = (
    ("R", "R", "Recall(Main)"),
    ("ngR", "ng-R", "No Graph Constraint Recall(Main)"),
    ("zR", "zR", "Zero Shot Recall"),
    ("ngzR", "ng-zR", "No Graph Constraint Zero Shot Recall"),
    ("mR", "mR", "Mean Recall"),
    ("ngmR", "ng-mR", "No Graph Constraint Mean Recall"),
    ("A", "A", "TopK Accuracy"),
)


def original_report(scores: Scores) -> str:
    """Return the original's log message character for character, since scripts parse it."""
    lines = ["", _RULE, f"Detection evaluation mAp={scores.get('mAP50', math.nan):.4f}", _RULE]
    setup = scores.setup
    if setup.protocol is not None:
        for key, name, kind in _ORIGINAL_LINES:
            if key == "A" and not setup.gives_boxes:
                continue
            values = "".join(
                f"{name:>5} @ {k}: {scores.get(f'{key}@{k}', math.nan):.4f}; " for k in setup.ks
            )
            lines.append(f"SGG eval: {values} for mode={setup.protocol}, type={kind}.")
            if key.endswith("mR"):
                lines += _details(scores.get("per_predicate", {}).get(f"{key}@{setup.ks[-1]}", {}))
        lines.append(_RULE)
    return "\n".join(lines) + "\n"


def _details(recalls: dict[str, float]) -> list[str]:
    listed = "".join(f"({name}:{recall:.4f}) " for name, recall in recalls.items())
    return [f"{'-' * 23} Details {'-' * 24}", listed, "-" * 56]


def notes(scores: Scores) -> list[str]:
    """Return sentences on the rules, and on what was and was not scored."""
    setup = scores.setup
    if setup.protocol is None:
        return ["Rules: detection alone, as COCO scores it at IoU 0.5.", *_on_images(scores)]
    rules = f"Rules: {setup.rules} ({setup.rules.summary}), IoU threshold {setup.iou_threshold:g}."
    return [rules, *_on_images(scores), *_on_predicates(scores), _on_zero_shot(scores)]


def _on_images(scores: Scores) -> list[str]:
    images = scores["images"]
    line = f"Images: {images['scored']:,} scored"
    if images["without_relations"]:
        line += f", {images['without_relations']:,} left out of the recalls for having no relation"
    lines = [f"{line}."]
    scored = "relation" if scores.setup.protocol else "object"
    lacks = {"without_prediction": "prediction", "with_empty_prediction": f"predicted {scored}"}
    for key, what in lacks.items():
        if images[key]:
            lines.append(f"Images with no {what}, which count as zero: {images[key]:,}.")
    return lines


def _on_predicates(scores: Scores) -> list[str]:
    counts = scores["true_relations"]
    line = f"Predicates: mR is the mean over {len(counts):,}"
    if absent := [name for name, count in counts.items() if not count]:
        line += (
            f", with 0 for the {len(absent):,} absent from the ground truth ({list_some(absent)})"
        )
    return [f"{line}."]


def _on_zero_shot(scores: Scores) -> str:
    zero_shot = scores.setup.zero_shot
    if zero_shot is None:
        return "Zero-shot recall is not available: it needs a training set or a list of triplets."
    line = f"Zero-shot triplets: {zero_shot.describe()}."
    if f"zR@{scores.setup.ks[0]}" not in scores:
        line += " The ground truth has none of them, so zero-shot recall is not available."
    return line
