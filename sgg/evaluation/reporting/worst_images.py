"""The images on which a model does worst."""

from dataclasses import dataclass, replace

import numpy as np

from sgg.evaluation.matching import Matches
from sgg.evaluation.metrics.average_precision import id_order
from sgg.evaluation.metrics.misses import Outcome, outcomes
from sgg.structures.graph import SceneGraph


@dataclass(frozen=True)
class WorstImage:
    """An image with low recall, and what became of each of its relations."""

    truth: SceneGraph
    prediction: SceneGraph  # as it was scored: the main ranking, on the ground truth's photo
    outcomes: list[Outcome]  # of each ground-truth relation

    @property
    def found(self) -> int:
        return self.outcomes.count(Outcome.FOUND)


class WorstImages:
    """Collects the images of lowest recall at the largest K, while a model is scored.

    On a tie, the image with more ground-truth relations is worse. Images without a prediction are
    left out.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self.images: list[WorstImage] = []

    def watch(self, matches: Matches) -> None:
        starts, results = matches.truth.relation_starts, outcomes(matches)
        true = np.diff(starts)
        found = np.bincount(matches.truth.relation_images, results == Outcome.FOUND, len(true))
        failing = np.flatnonzero((found < true) & ~matches.is_unanswered).tolist()
        badness = list(map(_badness, found, np.maximum(true, 1), matches.ids))
        failing.sort(key=badness.__getitem__)
        ranked = matches.predicted.select_relations(matches.ranking.rows)
        ranked = replace(ranked, images=matches.truth.images, ranks=matches.ranking.places())
        for image in failing[: self._count]:
            own = [Outcome(result) for result in results[starts[image] : starts[image + 1]]]
            self.images.append(WorstImage(matches.truth.graph(image), ranked.graph(image), own))
        self.images.sort(key=lambda kept: _badness(kept.found, len(kept.outcomes), kept.truth.id))
        del self.images[self._count :]


def _badness(found: int, true: int, image_id: str) -> tuple[float, int, tuple[int, str]]:
    return found / true, -true, id_order(image_id)
