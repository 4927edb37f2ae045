"""Error analysis: why ground-truth relations were missed."""

from collections import Counter
from enum import IntEnum
from typing import Any, Self

import numpy as np

from sgg.evaluation.matching import Matches
from sgg.evaluation.metrics.base import METRICS, Metric
from sgg.evaluation.rules import Setup
from sgg.native.triplets import MISSED
from sgg.structures.packed import Indices

CONFUSIONS_KEPT = 20


class Outcome(IntEnum):
    """What became of a ground-truth relation: the first of these that applies."""

    FOUND = 0
    RANKED_TOO_LOW = 1
    NO_PREDICTION = 2
    SUBJECT_NOT_FOUND = 3
    OBJECT_NOT_FOUND = 4
    WRONG_LABEL = 5
    CREDIT_TAKEN = 6
    WRONG_PREDICATE = 7
    PAIR_NOT_PREDICTED = 8

    @property
    def key(self) -> str:
        return self.name.lower()


def outcomes(matches: Matches) -> Indices:
    """Return each ground-truth relation's Outcome at the largest K."""
    truth = matches.truth
    boxed, labelled = matches.found_ends
    tests: dict[Outcome, Any] = {
        Outcome.FOUND: matches.places < matches.setup.ks[-1],
        Outcome.RANKED_TOO_LOW: matches.places != MISSED,
        Outcome.NO_PREDICTION: matches.is_unanswered[truth.relation_images],
        Outcome.SUBJECT_NOT_FOUND: ~boxed[:, 0],
        Outcome.OBJECT_NOT_FOUND: ~boxed[:, 1],
        Outcome.WRONG_LABEL: ~labelled.all(1),
        Outcome.CREDIT_TAKEN: matches.shared_places != MISSED,
        Outcome.WRONG_PREDICATE: matches.pair_places != MISSED,
    }
    return np.select(list(tests.values()), list(tests), Outcome.PAIR_NOT_PREDICTED)


@METRICS.register("misses")
class Misses(Metric):
    """Counts each Outcome, and which predicates were confused."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._outcomes: Counter[int] = Counter()
        self._confusions: Counter[tuple[int, str]] = Counter()

    def update(self, matches: Matches) -> None:
        results = outcomes(matches)
        self._outcomes.update(results.tolist())
        wrong, ranking = results == Outcome.WRONG_PREDICATE, matches.ranking
        at = ranking.starts[matches.truth.relation_images[wrong]] + matches.pair_places[wrong]
        # By name, as each batch has its own numbers for those outside the vocabulary.
        names = list(matches.predicted.name_index["predicates"])
        guess = map(names.__getitem__, matches.predicted.predicates[ranking.rows[at]].tolist())
        self._confusions.update(zip(matches.truth.predicates[wrong].tolist(), guess, strict=True))

    def merge(self, other: Self) -> None:
        self._outcomes.update(other._outcomes)
        self._confusions.update(other._confusions)

    def compute(self) -> dict[str, Any]:
        if not self._outcomes:
            return {}
        names, numbers = self.setup.vocabulary.predicates, self.setup.vocabulary.predicate_ids
        commonest = sorted(
            (-count, true, numbers.get(guess, len(names)), guess)
            for (true, guess), count in self._confusions.items()
        )
        return {
            "outcomes": {outcome.key: self._outcomes[outcome] for outcome in Outcome},
            "confusions": [
                {"true": names[true], "predicted": guess, "count": -count}
                for count, true, _, guess in commonest[:CONFUSIONS_KEPT]
            ],
        }
