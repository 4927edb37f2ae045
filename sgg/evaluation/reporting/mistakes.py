"""The images on which a model does worst, and the labels that it gets wrong."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from sgg.evaluation.matching import Matches
from sgg.evaluation.metrics.average_precision import id_order
from sgg.evaluation.metrics.misses import Outcome, outcomes
from sgg.structures.graph import SceneGraph
from sgg.structures.packed import Indices


@dataclass(frozen=True)
class WorstImage:
    """An image with low recall, and what became of each of its E ground-truth relations."""

    truth: SceneGraph
    prediction: SceneGraph  # as it was scored: the main ranking, on the ground truth's photo
    outcomes: list[Outcome]
    mistaken_for: Indices  # (E, 2) for an end with a wrong label, the predicted object; else -1
    said: Indices  # (E,) for a wrong predicate, the predicted relation

    @property
    def found(self) -> int:
        return self.outcomes.count(Outcome.FOUND)

    @property
    def missed(self) -> list[int]:
        return [row for row, outcome in enumerate(self.outcomes) if outcome is not Outcome.FOUND]


class Mistakes:
    """Collects what the report shows of a model's mistakes, while the model is scored.

    Attributes:
        worst: the images of lowest recall at the largest K. On a tie, the one with more
            ground-truth relations is worse. Images without a prediction are left out.
        wrong_labels: the number of relations that were missed for each (true label, predicted
            label, end), the end being 0 for the subject and 1 for the object.
    """

    def __init__(self, images: int) -> None:
        self._count = images
        self.worst: list[WorstImage] = []
        self.wrong_labels: Counter[tuple[str, str, int]] = Counter()

    def watch(self, matches: Matches) -> None:
        results = outcomes(matches)
        mistaken = matches.mistaken_ends(results == Outcome.WRONG_LABEL)
        self._count_labels(matches, mistaken)
        self._keep_worst(matches, results, mistaken)

    def _count_labels(self, matches: Matches, mistaken: Indices) -> None:
        truth, predicted = matches.truth, matches.predicted
        rows, ends = np.nonzero(mistaken >= 0)
        known, names = matches.setup.vocabulary.objects, list(predicted.name_index["labels"])
        true = (known[label] for label in truth.labels[truth.pairs[rows, ends]].tolist())
        said = (names[label] for label in predicted.labels[mistaken[rows, ends]].tolist())
        self.wrong_labels.update(zip(true, said, ends.tolist(), strict=True))

    def _keep_worst(self, matches: Matches, results: Indices, mistaken: Indices) -> None:
        starts = matches.truth.relation_starts
        true = np.diff(starts)
        found = np.bincount(matches.truth.relation_images, results == Outcome.FOUND, len(true))
        failing = np.flatnonzero((found < true) & ~matches.is_unanswered).tolist()
        badness = list(map(_badness, found, np.maximum(true, 1), matches.ids))
        failing.sort(key=badness.__getitem__)
        ranked = matches.predicted.select_relations(matches.ranking.rows)
        ranked = replace(ranked, images=matches.truth.images, ranks=matches.ranking.places())
        for image in failing[: self._count]:
            rows = slice(starts[image], starts[image + 1])
            own = [Outcome(result) for result in results[rows]]
            objects = np.maximum(mistaken[rows] - ranked.object_starts[image], -1)
            both = matches.truth.graph(image), ranked.graph(image)
            self.worst.append(WorstImage(*both, own, objects, matches.pair_places[rows]))
        self.worst.sort(key=lambda kept: _badness(kept.found, len(kept.outcomes), kept.truth.id))
        del self.worst[self._count :]


def _badness(found: int, true: int, image_id: str) -> tuple[float, int, tuple[int, str]]:
    return found / true, -true, id_order(image_id)
