"""Each image's influence on each metric, from which the bootstrap is computed.

Sampling image i `w[i]` times in place of once moves a metric by `(w - 1) @ influence`. That is
exact for a mean over images, and a first-order approximation for the other metrics. Images are
numbered in `id_order`, so that the order of no file matters.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sgg.evaluation.api import Scorer
from sgg.evaluation.evaluator import Evaluator, Scores
from sgg.evaluation.matching import Matches
from sgg.evaluation.metrics.average_precision import PrecisionCurve, id_order
from sgg.evaluation.metrics.detection import DetectionAP
from sgg.evaluation.metrics.open_images import RelationAP, weighted_score
from sgg.evaluation.metrics.recall import RecallKind, Tally, recall_kinds
from sgg.evaluation.rules import OPEN_IMAGES_K

Influence = NDArray[np.float64]  # (images,)

# So few images of a class show too little of its spread, and one shows none. Their values are left
# uncentred, so that the whole difference between two models on them counts as chance.
RARE_BELOW = 5


class Influences:
    """Collects the images' influences while one model is scored."""

    def __init__(self, scorer: Scorer) -> None:
        self._setup = scorer.setup
        self._numbers = {name: n for n, name in enumerate(sorted(scorer.truth.ids, key=id_order))}
        self._tallies: dict[str, list[Tally]] = defaultdict(list)

    def watch(self, matches: Matches) -> None:
        numbers = np.array([self._numbers[image_id] for image_id in matches.ids])
        for kind in recall_kinds(self._setup):
            tally = kind.tally(matches)
            self._tallies[kind.name].append(tally._replace(images=numbers[tally.images]))

    def of_metrics(self, evaluator: Evaluator, scores: Scores) -> dict[str, Influence]:
        """Return the influences on each built-in metric of `scores`."""
        found: dict[str, Influence] = {}
        for kind in recall_kinds(self._setup):
            found |= self._of_recall(kind)
        for k in self._setup.ks if found else ():
            plain, mean = scores[f"R@{k}"], scores[f"mR@{k}"]
            slopes = 2 * (np.array([mean, plain]) / (plain + mean or 1)) ** 2
            found[f"F@{k}"] = slopes[0] * found[f"R@{k}"] + slopes[1] * found[f"mR@{k}"]
        if isinstance(detection := evaluator.metrics.get("mAP50"), DetectionAP):
            found["mAP50"] = self._of_precision(detection.scored.curves())[0]
        if isinstance(relations := evaluator.metrics.get("wmAP"), RelationAP):
            for name, scored in relations.scored.items():
                curves, classes = scored.curves(), len(self._setup.vocabulary.predicates)
                found[f"mAP_{name}"], found[f"wmAP_{name}"] = self._of_precision(curves, classes)
            parts = f"R@{OPEN_IMAGES_K}", "wmAP_rel", "wmAP_phr"
            found["score_wtd"] = weighted_score(*(found[part] for part in parts))
        return {key: found[key] for key in scores.metrics if key in found}

    def of_groups(self, scores: Scores) -> dict[str, Influence]:
        """Return the influences on `scores.group_metrics`."""
        (kind,) = (kind for kind in recall_kinds(self._setup) if kind.name == "mR")
        return {
            key.replace(kind.name, group): influence
            for group, members in scores.groups.items()
            for key, influence in self._of_recall(kind, members["predicates"]).items()
        }

    def _of_recall(self, kind: RecallKind, among: Sequence[str] = ()) -> dict[str, Influence]:
        """Return the influences on a recall at each K. `among` limits a mean to some predicates."""
        tally = Tally(*map(np.concatenate, zip(*self._tallies[kind.name], strict=True)))
        order = np.lexsort((tally.groups, tally.images))
        images, groups, true, found = (column[order] for column in tally)
        weights = true if kind.pooled else np.ones_like(true)
        counts, totals = np.bincount(groups)[groups], np.bincount(groups, weights)[groups]
        scale = weights / totals * _widening(counts)
        if kind.by_predicate:
            predicates, chosen = self._setup.vocabulary.predicates, set(among)
            counted = np.array([not chosen or name in chosen for name in predicates])
            scale *= counted[groups] / counted.sum()
        influences = {}
        for k, shares in zip(self._setup.ks, found.T / true, strict=True):
            means = np.bincount(groups, shares * weights)[groups] / totals
            influence = scale * (shares - np.where(counts >= RARE_BELOW, means, 0))
            influences[f"{kind.name}@{k}"] = self._by_image(images, influence)
        return influences

    def _of_precision(
        self, curves: Iterable[tuple[int, PrecisionCurve]], classes: int = 0
    ) -> tuple[Influence, Influence]:
        """Return the influences on the plain and the weighted mean AP.

        The plain mean is over `classes`, or by default over the curves.
        """
        plain, areas, true = np.zeros((3, len(self._numbers)))
        total_area, seen = 0.0, 0
        for _, curve in curves:
            # Only the images that have the class, as most lack a rare one.
            touched, rows = np.unique(np.r_[curve.images, curve.true_images], return_inverse=True)
            area, by_prediction = _of_area(curve)
            influence = np.bincount(rows[: len(curve.images)], by_prediction, len(touched))
            own = np.bincount(rows[len(curve.images) :], minlength=len(touched))
            count, images = own.sum(), np.count_nonzero(own)
            centre = area / count if images >= RARE_BELOW else 0
            plain[touched] += (influence - centre * own) / count * _widening(images)
            areas[touched] += influence
            true[touched] += own
            total_area += area
            seen += 1
        return plain / (classes or seen), (areas - total_area / true.sum() * true) / true.sum()

    def _by_image(self, images: NDArray[np.int64], values: Influence) -> Influence:
        return np.bincount(images, values, len(self._numbers)).astype(float)


def _of_area(curve: PrecisionCurve) -> tuple[float, NDArray[np.float64]]:
    """Return the sum of the true positives' precisions, and each prediction's influence on it."""
    places, precisions = np.flatnonzero(curve.correct), curve.precisions()
    # Each precision is that of one place, true positives so far over all predictions so far.
    peaks = places[np.arange(1, len(places) + 1) / (places + 1) == precisions]
    taken_at = peaks[np.searchsorted(peaks, places)]
    by_right, by_any = (
        np.bincount(taken_at, top / (taken_at + 1), len(curve.correct))[::-1].cumsum()[::-1]
        for top in (1, precisions)
    )
    influence = np.where(curve.correct, by_right, 0.0) - by_any
    influence[places] += precisions
    return float(precisions.sum()), influence


def _widening(images: Any) -> Any:
    """Return Bessel's correction: resampling n centred values shows (n - 1) / n of the variance."""
    return np.sqrt(images / (images - (images >= RARE_BELOW)))
