"""Open Images' average precisions of relations and phrases, and its weighted score."""

from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from sgg.evaluation.matching import Matches
from sgg.evaluation.metrics.average_precision import Guesses
from sgg.evaluation.metrics.base import METRICS, Metric
from sgg.evaluation.rules import OPEN_IMAGES_K, Rules, Setup

Figure = TypeVar("Figure", float, NDArray[np.float64])


def weighted_score(recall: Figure, relations: Figure, phrases: Figure) -> Figure:
    return 0.2 * recall + 0.4 * relations + 0.4 * phrases


@METRICS.register("wmAP")
class RelationAP(Metric):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.guesses = {kind: Guesses(len(setup.vocabulary.predicates)) for kind in ("rel", "phr")}
        self._found = self._true = 0

    @classmethod
    def applies(cls, setup: Setup) -> bool:
        return setup.protocol is not None and setup.rules is Rules.OPENIMAGES

    def update(self, matches: Matches) -> None:
        truth, predicted, rows = matches.truth, matches.predicted, matches.ranking.rows
        self._found += int((matches.places < OPEN_IMAGES_K).sum())
        self._true += len(truth.pairs)
        for kind, guesses in self.guesses.items():
            guesses.add(
                matches.ids,
                (truth.relation_images, truth.predicates),
                (predicted.relation_images[rows], predicted.predicates[rows]),
                predicted.triplet_scores[rows],
                matches.correct_triplets(phrases=kind == "phr"),
            )

    def merge(self, other: Self) -> None:
        self._found += other._found
        self._true += other._true
        for kind, guesses in self.guesses.items():
            guesses.merge(other.guesses[kind])

    def compute(self) -> dict[str, Any]:
        if not self._true:
            return {}
        predicates = self.setup.vocabulary.predicates
        figures, per_predicate = {}, {}
        for kind, guesses in self.guesses.items():
            areas, precisions = np.zeros((2, len(predicates)))
            for number, curve in guesses.curves():
                areas[number] = curve.precisions().sum()
                precisions[number] = areas[number] / len(curve.true_images)
            figures[f"wmAP_{kind}"] = float(areas.sum() / self._true)
            figures[f"mAP_{kind}"] = float(precisions.mean())
            per_predicate[f"mAP_{kind}"] = dict(zip(predicates, precisions.tolist(), strict=True))
        recall = self._found / self._true
        figures["score_wtd"] = weighted_score(recall, figures["wmAP_rel"], figures["wmAP_phr"])
        return {**figures, "per_predicate": per_predicate}
