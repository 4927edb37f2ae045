"""The HTML report on a model's scores and its mistakes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sgg.evaluation.evaluator import Scores
from sgg.evaluation.metrics.misses import Outcome
from sgg.evaluation.reporting import score_tables
from sgg.evaluation.reporting.mistakes import Mistakes, WorstImage
from sgg.evaluation.reporting.text import notes
from sgg.io.atomic import write_text
from sgg.structures.graph import SceneGraph
from sgg.visualize.drawing import Drawing
from sgg.visualize.pages import LARGE_PHOTO, page_record, small_copy, template
from sgg.visualize.svg import jpeg_link

TRIPLETS_DRAWN = 10

_MEANINGS = {
    Outcome.FOUND: "one of the image's best {k} triplets has its predicate, its two labels, and "
    "boxes that overlap its two by an IoU of {iou:g}.",
    Outcome.NO_PREDICTION: "the predictions lack the image.",
    Outcome.SUBJECT_NOT_FOUND: "no predicted box, of any label, overlaps the subject.",
    Outcome.OBJECT_NOT_FOUND: "the subject has a predicted box, and the object has none.",
    Outcome.WRONG_LABEL: "both ends have a predicted box, but at one end or both, no such box has "
    "the right label.",
    Outcome.PAIR_NOT_PREDICTED: "both ends were detected and named, but no triplet joins them in "
    "this direction. In a file cut to its best triplets, a low rank also looks like this.",
    Outcome.WRONG_PREDICATE: "a triplet joins the right subject to the right object, with another "
    "predicate.",
    Outcome.CREDIT_TAKEN: "a triplet fits, but these rules gave it, or one of its boxes, to "
    "another annotation.",
    Outcome.RANKED_TOO_LOW: "a triplet fits, but it is not among the image's best {k}.",
}


def write_report(
    path: Path, scores: Scores, mistakes: Mistakes, *, truth: str, predictions: str
) -> None:
    """Write the self-contained page. `truth` and `predictions` are the names that it shows."""
    setup, outcomes = scores.setup, scores["outcomes"]
    tables = {name: build(scores) for name, build in score_tables.DETAILS.items()}
    tables["confusions"] = score_tables.confusions(scores, mark_unknown=True)
    listed = [row[0] for row in tables["misses"].rows]
    worst = [_missed_first(image) for image in mistakes.worst]
    page = template("report.html").render(
        scores=scores,
        truth=truth,
        predictions=predictions,
        ks=setup.ks,
        k=setup.ks[-1],
        overview=score_tables.overview(scores),
        notes=notes(scores),
        tables=tables,
        wrong_labels=score_tables.wrong_labels(scores, mistakes.wrong_labels),
        meanings=[
            (name, _MEANINGS[outcome].format(k=setup.ks[-1], iou=setup.iou_threshold))
            for outcome, name in score_tables.OUTCOMES.items()
            if name in listed
        ],
        found_share=outcomes[Outcome.FOUND.key] / sum(outcomes.values()),
        counted_in="the ground truth (--train gives the training counts)"
        if setup.train_counts is None
        else "training",
        worst=[_card(image) for image in worst],
        data={"top": TRIPLETS_DRAWN, "points": _points(scores), "worst": [*map(_pictures, worst)]},
    )
    write_text(path, page)


def _points(scores: Scores) -> list[dict[str, Any]]:
    true, trained = scores["true_relations"], scores.setup.train_counts
    recalls = scores["per_predicate"][f"mR@{scores.setup.ks[-1]}"]
    counts = true if trained is None else trained
    return [
        {"name": name, "group": group, "count": counts.get(name, 0), "recall": 100 * recalls[name]}
        for group, members in scores.groups.items()
        for name in members["predicates"]
        if true[name]
    ]


def _missed_first(image: WorstImage) -> WorstImage:
    ranks = np.full(len(image.outcomes), -1)
    ranks[image.missed] = np.arange(len(image.missed))
    return replace(image, truth=replace(image.truth, ranks=ranks))


def _card(image: WorstImage) -> dict[str, Any]:
    shown = image.missed[:TRIPLETS_DRAWN]
    lines = image.truth.to_text(len(shown)).split("\n")
    return {
        "id": image.truth.id,
        "found": image.found,
        "true": len(image.outcomes),
        "missed": [(line, _cause(image, row)) for line, row in zip(lines, shown, strict=True)],
        "best": image.prediction.to_text(TRIPLETS_DRAWN).splitlines(),
    }


def _cause(image: WorstImage, row: int) -> str:
    outcome = score_tables.OUTCOMES[image.outcomes[row]]
    if image.outcomes[row] is Outcome.WRONG_PREDICATE:
        return f"{outcome}: the model said “{image.prediction.predicates[image.said[row]]}”"
    if image.outcomes[row] is not Outcome.WRONG_LABEL:
        return outcome
    ends = zip(("subject", "object"), image.mistaken_for[row], strict=True)
    calls = (f"the {end} “{image.prediction.labels[own]}”" for end, own in ends if own >= 0)
    return f"{outcome}: the model called {' and '.join(calls)}"


def _pictures(image: WorstImage) -> dict[str, Any]:
    mistaken = image.mistaken_for[image.missed[:TRIPLETS_DRAWN]]
    return {
        "truth": _side(image.truth, []),
        "prediction": _side(image.prediction, np.unique(mistaken[mistaken >= 0]).tolist()),
        "missed": len(image.missed),
    }


def _side(graph: SceneGraph, also_named: list[int]) -> dict[str, Any]:
    if graph.image and not graph.image.is_file():  # scoring needs no photos, so this is no error
        graph = replace(graph, image=None)
    graph = graph.select_relations(graph.best_first(TRIPLETS_DRAWN))
    drawing = Drawing(graph, top=TRIPLETS_DRAWN)
    return page_record(graph, TRIPLETS_DRAWN, drawing.photo) | {
        "photo": drawing.photo and jpeg_link(small_copy(drawing.photo, *LARGE_PHOTO)),
        "note": drawing.photo_error,
        "diagram": drawing.diagram(),
        "alsoNamed": also_named,
    }
