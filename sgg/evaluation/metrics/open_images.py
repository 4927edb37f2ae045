"""Open Images' average precisions of relations and phrases, and its weighted score."""

from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from sgg.evaluation.matching import Matches
from sgg.evaluation.metrics.average_precision import ScoredPredictions
from sgg.evaluation.metrics.base import METRICS, Metric
from sgg.evaluation.rules import OPEN_IMAGES_K, Rules, Setup

Value = TypeVar("Value", float, NDArray[np.float64])


def weighted_score(recall: Value, relations: Value, phrases: Value) -> Value:
    """Return Open Images' score from R@50 and the two weighted mean average precisions."""
    return 0.2 * recall + 0.4 * relations + 0.4 * phrases


@METRICS.register("wmAP")
class RelationAP(Metric):
    """The plain and weighted mean average precision of relations and of phrases."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.scored = {
            kind: ScoredPredictions(len(setup.vocabulary.predicates)) for kind in ("rel", "phr")
        }
        self._found = self._true = 0

    @classmethod
    def applies(cls, setup: Setup) -> bool:
        return setup.protocol is not None and setup.rules is Rules.OPENIMAGES

    def update(self, matches: Matches) -> None:
        truth, predicted, rows = matches.truth, matches.predicted, matches.ranking.rows
        self._found += int((matches.places < OPEN_IMAGES_K).sum())
        self._true += len(truth.pairs)
        for kind, scored in self.scored.items():
            scored.add(
                matches.ids,
                (truth.relation_images, truth.predicates),
                (predicted.relation_images[rows], predicted.predicates[rows]),
                predicted.triplet_scores[rows],
                matches.correct_triplets(phrases=kind == "phr"),
            )

    def merge(self, other: Self) -> None:
        self._found += other._found
        self._true += other._true
        for kind, scored in self.scored.items():
            scored.merge(other.scored[kind])

    def compute(self) -> dict[str, Any]:
        if not self._true:
            return {}
        predicates = self.setup.vocabulary.predicates
        metrics, per_predicate = {}, {}
        for kind, scored in self.scored.items():
            areas, precisions = np.zeros((2, len(predicates)))
            for number, curve in scored.curves():
                areas[number] = curve.precisions().sum()
                precisions[number] = areas[number] / len(curve.true_images)
            metrics[f"wmAP_{kind}"] = float(areas.sum() / self._true)
            metrics[f"mAP_{kind}"] = float(precisions.mean())
            per_predicate[f"mAP_{kind}"] = dict(zip(predicates, precisions.tolist(), strict=True))
        recall = self._found / self._true
        metrics["score_wtd"] = weighted_score(recall, metrics["wmAP_rel"], metrics["wmAP_phr"])
        return {**metrics, "per_predicate": per_predicate}
