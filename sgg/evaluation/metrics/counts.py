"""Counts of the images and relations that were scored."""

from collections import Counter
from typing import Any, Self

import numpy as np

from sgg.evaluation.matching import Matches
from sgg.evaluation.metrics.base import METRICS, Metric
from sgg.evaluation.rules import Setup

_IMAGE_COUNTS = ("scored", "without_prediction", "with_empty_prediction", "without_relations")


@METRICS.register("census")
class ImageCounts(Metric):
    """Counts the images by how they were scored, and the ground-truth relations by predicate."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._images = np.zeros(len(_IMAGE_COUNTS), np.int64)
        self._relations: Counter[int] = Counter()

    @classmethod
    def applies(cls, setup: Setup) -> bool:
        return True

    def update(self, matches: Matches) -> None:
        if self.setup.protocol is None:
            scored = np.ones(len(matches.ids), bool)
            empty = np.diff(matches.predicted.object_starts) == 0
        else:
            scored = np.diff(matches.truth.relation_starts) > 0
            empty = np.diff(matches.predicted.relation_starts) == 0
        unanswered = scored & matches.is_unanswered
        self._images += np.sum([scored, unanswered, scored & empty & ~unanswered, ~scored], 1)
        self._relations.update(matches.truth.predicates.tolist())

    def merge(self, other: Self) -> None:
        self._images += other._images
        self._relations.update(other._relations)

    def compute(self) -> dict[str, Any]:
        counts = {"images": dict(zip(_IMAGE_COUNTS, self._images.tolist(), strict=True))}
        if self.setup.protocol is not None:
            predicates = enumerate(self.setup.vocabulary.predicates)
            counts["true_relations"] = {name: self._relations[n] for n, name in predicates}
        return counts
