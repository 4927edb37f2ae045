"""Detection mAP at IoU 0.5, as pycocotools computes it."""

from typing import Any, Self

import numpy as np

from sgg.evaluation.crowded import overlapping
from sgg.evaluation.matching import Matches
from sgg.evaluation.metrics.average_precision import PrecisionCurve, ScoredPredictions
from sgg.evaluation.metrics.base import METRICS, Metric
from sgg.evaluation.rules import Setup
from sgg.structures.boxes import iou
from sgg.structures.packed import Indices, Mask, PackedGraphs

IOU_THRESHOLD = 0.5
DETECTIONS_PER_LABEL = 100
RECALL_LEVELS = np.arange(101) * 0.01  # not / 100, which differs from pycocotools in the last bit


@METRICS.register("mAP50")
class DetectionAP(Metric):
    """The mean over object classes of the 101-point average precision."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.scored = ScoredPredictions(len(setup.vocabulary.objects))

    @classmethod
    def applies(cls, setup: Setup) -> bool:
        return True

    def update(self, matches: Matches) -> None:
        truth, predicted = matches.truth, matches.predicted
        rows = _best_detections(predicted)
        correct = _correct(matches, rows)
        rows = rows[(correct | ~_within_crowds(matches))[rows]]
        self.scored.add(
            matches.ids,
            (truth.object_images, truth.labels),
            (predicted.object_images[rows], predicted.labels[rows]),
            predicted.object_scores[rows],
            correct[rows],
        )

    def merge(self, other: Self) -> None:
        self.scored.merge(other.scored)

    def compute(self) -> dict[str, Any]:
        precisions = [_average_precision(curve) for _, curve in self.scored.curves()]
        return {"mAP50": float(np.mean(precisions))} if precisions else {}


def _best_detections(predicted: PackedGraphs) -> Indices:
    """Return the rows that pycocotools keeps. Equal scores stay in their order."""
    if np.diff(predicted.object_starts).max() <= DETECTIONS_PER_LABEL:
        return np.arange(len(predicted.boxes))
    groups = predicted.object_images << 32 | predicted.labels
    order = np.lexsort((-predicted.object_scores, groups))
    places = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return order[places < DETECTIONS_PER_LABEL]


def _correct(matches: Matches, kept: Indices) -> Mask:
    """Return which detections are true positives, if only the rows `kept` compete.

    Best first, each takes the free ground-truth box that it overlaps most, the later on a tie.
    """
    truth, predicted = matches.truth, matches.predicted
    competes = np.zeros(len(predicted.boxes), bool)
    competes[kept] = True
    # pycocotools works in 64 bits, so the 32-bit kernel only finds the candidates.
    near = overlapping(truth, predicted, IOU_THRESHOLD - 0.01, 1, same_label=True, rows=competes)
    rows, true_rows = near.T
    overlaps = iou(predicted.boxes[rows].astype(float), truth.boxes[true_rows].astype(float), 1)
    order = np.lexsort((-true_rows, -overlaps, rows, -predicted.object_scores[rows]))
    order = order[overlaps[order] >= IOU_THRESHOLD]
    takers: set[int] = set()
    taken: set[int] = set()
    for row, true_row in zip(rows[order].tolist(), true_rows[order].tolist(), strict=True):
        if row not in takers and true_row not in taken:
            takers.add(row)
            taken.add(true_row)
    correct = np.zeros(len(predicted.boxes), bool)
    correct[list(takers)] = True
    return correct


@np.errstate(all="ignore")
def _within_crowds(matches: Matches) -> Mask:
    """Return which detections lie mostly inside a crowd region of their class.

    Such a detection is not a false positive. The overlap is a share of the detection's own area.
    """
    predicted, ids = matches.predicted, matches.setup.vocabulary.object_ids
    within = np.zeros(len(predicted.boxes), bool)
    for image, info in enumerate(matches.truth.images):
        for crowd in info.crowds or ():
            rows = slice(*predicted.object_starts[image : image + 2])
            boxes, region = predicted.boxes[rows].astype(float), np.array(crowd["box"], float)
            sides = np.minimum(boxes[:, 2:], region[2:]) - np.maximum(boxes[:, :2], region[:2]) + 1
            shares = np.maximum(sides, 0).prod(1) / (boxes[:, 2:] - boxes[:, :2] + 1).prod(1)
            alike = predicted.labels[rows] + 1 == ids.get(crowd["label"])
            within[rows] |= alike & (shares >= IOU_THRESHOLD)
    return within


def _average_precision(curve: PrecisionCurve) -> float:
    precisions = curve.precisions()
    recalls = np.arange(1, len(precisions) + 1) / len(curve.true_images)
    return float(np.append(precisions, 0)[np.searchsorted(recalls, RECALL_LEVELS)].mean())
