"""The HTML report on a model's scores and its mistakes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sgg.evaluation.evaluator import Scores
from sgg.evaluation.metrics.misses import Outcome
from sgg.evaluation.reporting import score_tables
from sgg.evaluation.reporting.text import notes
from sgg.evaluation.reporting.worst_images import WorstImage
from sgg.io.atomic import write_text
from sgg.visualize.drawing import draw_svg
from sgg.visualize.gallery import TEMPLATES
from sgg.visualize.plots import recall_plot

TRIPLETS_DRAWN = 10


def write_report(
    path: Path, scores: Scores, worst: Sequence[WorstImage], *, truth: str, predictions: str
) -> None:
    """Write the self-contained page. `truth` and `predictions` are the names that it shows."""
    page = TEMPLATES.get_template("report.html").render(
        scores=scores,
        truth=truth,
        predictions=predictions,
        k=scores.setup.ks[-1],
        overview=score_tables.overview(scores),
        notes=notes(scores),
        tables={name: build(scores) for name, build in score_tables.DETAILS.items()},
        plot=_plot(scores),
        worst=[_card(image) for image in worst],
    )
    write_text(path, page)


def _plot(scores: Scores) -> str:
    k, true, trained = scores.setup.ks[-1], scores["true_relations"], scores.setup.train_counts
    recalls, counts = scores["per_predicate"][f"mR@{k}"], true if trained is None else trained
    points = {
        group: [(p, counts.get(p, 0), 100 * recalls[p]) for p in members["predicates"] if true[p]]
        for group, members in scores.groups.items()
    }
    counted_in = (
        "the ground truth (--train gives the training counts)" if trained is None else "training"
    )
    return recall_plot(points, f"relations in {counted_in}", f"recall at K={k}, %")


def _card(image: WorstImage) -> dict[str, Any]:
    truth, prediction = image.truth, image.prediction
    if truth.image and not truth.image.is_file():  # scoring needs no photos, so this is no error
        truth, prediction = replace(truth, image=None), replace(prediction, image=None)
    missed = [row for row, outcome in enumerate(image.outcomes) if outcome is not Outcome.FOUND]
    ranks = np.full(len(truth.pairs), -1)
    ranks[missed] = np.arange(len(missed))
    truth = replace(truth, ranks=ranks)
    lines = truth.to_text(min(len(missed), TRIPLETS_DRAWN)).split("\n")
    return {
        "id": truth.id,
        "found": image.found,
        "true": len(truth.pairs),
        "missed": [
            (line, score_tables.OUTCOMES[image.outcomes[row]])
            for line, row in zip(lines, missed, strict=False)
        ],
        "truth": draw_svg(truth, top=TRIPLETS_DRAWN),
        "prediction": draw_svg(prediction, top=TRIPLETS_DRAWN),
    }
