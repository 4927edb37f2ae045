"""Ranking a batch of predictions, and matching them to the ground truth under a rule set."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sgg.evaluation import crowded
from sgg.evaluation.crowded import kernels
from sgg.evaluation.rules import Rules, Setup
from sgg.native.triplets import MISSED, Assignment
from sgg.structures.boxes import iou
from sgg.structures.packed import Indices, Mask, PackedGraphs, runs_of
from sgg.structures.protocol import Protocol

OPEN_IMAGES_PREDICATES_PER_PAIR = 2
OPEN_IMAGES_TRIPLETS = 100
OPEN_IMAGES_MIN_SCORE = np.float32(1e-5)


@dataclass(frozen=True)
class Ranking:
    """Image i's triplets, best first, are the predicted relations `rows[starts[i]:starts[i+1]]`."""

    rows: Indices
    starts: Indices

    def where(self, keep: Mask) -> Self:
        """Return the ranking with only the triplets of this mask."""
        kept = np.flatnonzero(keep)
        return type(self)(self.rows[kept], np.searchsorted(kept, self.starts))

    def places(self) -> Indices:
        """Return each triplet's place in its image's ranking, from 0."""
        return np.arange(len(self.rows)) - self.starts[runs_of(self.starts)]


class Matches:
    """A batch of ground truth and predictions and how they match, as `Metric.update` gets it.

    Each property is computed on first use, and is shared by all metrics.

    Attributes:
        setup: the settings of the evaluation.
        ids: the images' ids.
        truth: the ground truth of all images, in flat arrays. `boxes`, `labels`, `object_scores`
            and `object_images` have a row for each object. `pairs`, `predicates`,
            `relation_scores` and `relation_images` have a row for each relation. Labels and
            predicates are indices into the vocabulary's lists.
        predicted: the predictions, in the same form.
        is_unanswered: a mask of the images that have no prediction.
    """

    def __init__(
        self, setup: Setup, truth: PackedGraphs, predicted: PackedGraphs, is_unanswered: Mask
    ) -> None:
        self.setup = setup
        self.ids = [info.id for info in truth.images]
        self.is_unanswered = is_unanswered
        self.truth = _without_repeats(truth) if setup.rules is Rules.STRICT else truth
        self.predicted = predicted
        if setup.protocol is Protocol.PREDCLS:
            self.predicted = _on_true_objects(predicted, truth)

    @cached_property
    def _sorted(self) -> tuple[Ranking, Indices]:
        order, choices = kernels().rank_triplets(self.predicted)
        return Ranking(order, self.predicted.relation_starts), choices

    @cached_property
    def unconstrained(self) -> Ranking:
        """The ranking without the graph constraint: every predicate of every pair."""
        everything, choices = self._sorted
        return everything.where(choices >= 0)

    @cached_property
    def ranking(self) -> Ranking:
        """The rule set's main ranking: one predicate per pair, or two for Open Images."""
        everything, choices = self._sorted
        if self.setup.rules is Rules.OPENIMAGES:
            best = everything.where((choices >= 0) & (choices < OPEN_IMAGES_PREDICATES_PER_PAIR))
            likely = self.predicted.triplet_scores[best.rows] > OPEN_IMAGES_MIN_SCORE
            return best.where(likely & (best.places() < OPEN_IMAGES_TRIPLETS))
        by_score = everything.where(choices == 0)
        if self.predicted.ranks.max(initial=-1) < 0:
            return by_score
        return _with_own_ranks(by_score, self.predicted)

    @cached_property
    def on_true_pairs(self) -> Ranking:
        """The main ranking's triplets on annotated pairs. For `vrd`, once for each annotation."""
        truth, rows = self.truth, self.ranking.rows
        objects = self.predicted.pairs[rows]
        images = self.predicted.relation_images[rows]
        ends = objects + (truth.object_starts - self.predicted.object_starts)[images, None]
        keys = np.where((ends < truth.object_starts[images + 1, None]).all(1), _keys(ends), -1)
        annotated = np.sort(_keys(truth.pairs))
        times = np.searchsorted(annotated, keys, "right") - np.searchsorted(annotated, keys)
        if self.setup.rules is not Rules.VRD:
            return self.ranking.where(times > 0)
        asked = np.repeat(np.arange(len(rows)), times)
        return Ranking(rows[asked], np.searchsorted(asked, self.ranking.starts))

    @cached_property
    def places(self) -> Indices:
        """The rank from 0 of each ground-truth relation's first match in `ranking`.

        A relation with no match gets a number above every K, so `places < k` is its hit at K.
        """
        return self.hits(self.ranking)

    @cached_property
    def unconstrained_places(self) -> Indices:
        """As `places`, without the graph constraint."""
        return self.hits(self.unconstrained)

    @cached_property
    def is_zero_shot(self) -> Mask:
        """A mask of the zero-shot ground-truth relations. It needs `setup.zero_shot`."""
        assert self.setup.zero_shot is not None
        objects, predicates = self.setup.vocabulary.objects, self.setup.vocabulary.predicates
        ends, middles = self.truth.labels[self.truth.pairs].tolist(), self.truth.predicates.tolist()
        named = (
            (objects[s], predicates[p], objects[o]) for (s, o), p in zip(ends, middles, strict=True)
        )
        return np.fromiter(map(self.setup.zero_shot.__contains__, named), bool, len(middles))

    def hits(self, ranking: Ranking, *, phrases: bool = False, only: Mask | None = None) -> Indices:
        """Return `places` for any ranking.

        Args:
            ranking: the predicted triplets, such as `unconstrained`.
            phrases: whether to compare union boxes, in place of the subject's and the object's.
            only: a mask of the ground-truth relations that may be matched.
        """
        truth, predicted, threshold = self._compared
        if only is not None:
            truth = replace(truth, predicates=np.where(only, truth.predicates, -1))
        assignment = Assignment.BEST_FREE if self.setup.rules is Rules.VRD else Assignment.EVERY
        return crowded.match_triplets(
            truth, predicted, ranking.rows, ranking.starts, threshold, assignment, phrases
        )

    @cached_property
    def shared_places(self) -> Indices:
        """As `places`, if a triplet could match any number of ground-truth relations."""
        if self.setup.rules in (Rules.VG150, Rules.OPENIMAGES):
            return self.places
        return self._loose_hits(self.truth, self.predicted)

    @cached_property
    def pair_places(self) -> Indices:
        """As `shared_places`, whatever the predicate."""
        both = self.truth, self.predicted
        return self._loose_hits(*(replace(g, predicates=np.zeros_like(g.predicates)) for g in both))

    def _loose_hits(self, truth: PackedGraphs, predicted: PackedGraphs) -> Indices:
        rows, starts, threshold = self.ranking.rows, self.ranking.starts, self.setup.iou_threshold
        return crowded.match_triplets(
            truth, predicted, rows, starts, threshold, Assignment.EVERY, False
        )

    def correct_triplets(self, *, phrases: bool) -> Mask:
        """Return which of the main ranking's triplets are true positives in average precision."""
        rows, starts = self.ranking.rows, self.ranking.starts
        threshold = _just_above(self.setup.iou_threshold)
        places = crowded.match_triplets(
            self.truth, self.predicted, rows, starts, threshold, Assignment.BEST, phrases
        )
        found = places != MISSED
        correct = np.zeros(len(rows), bool)
        correct[starts[self.truth.relation_images[found]] + places[found]] = True
        return correct

    @cached_property
    def overlapping(self) -> Indices:
        """(n, 2) rows of a predicted and a ground-truth object that overlap, of any labels."""
        return crowded.overlapping(
            self.truth, self.predicted, *self._overlap_rule, same_label=False
        )

    def same_label(self, couples: Indices) -> Indices:
        """Return the rows of `couples`, (predicted, ground-truth) objects, whose labels agree."""
        return crowded.with_same_label(self.truth, self.predicted, couples)

    @cached_property
    def found_ends(self) -> tuple[Mask, Mask]:
        """Two (E, 2) masks of the ground-truth relations' subjects and objects.

        The first says which have an overlapping predicted box, and the second which have one
        with the right label.
        """
        truth, predicted = self.truth, self.predicted
        boxed, labelled, is_end = np.zeros((3, len(truth.boxes)), bool)
        if crowded.is_crowded(truth.object_starts, predicted.object_starts):
            is_end[truth.pairs] = True
            search = partial(crowded.found_objects, truth, predicted, *self._overlap_rule)
            labelled = search(same_label=True, asked=is_end)
            boxed = labelled | search(same_label=False, asked=is_end & ~labelled)
        else:
            boxed[self.overlapping[:, 1]] = True
            labelled[self.same_label(self.overlapping)[:, 1]] = True
        return boxed[truth.pairs], labelled[truth.pairs]

    def mistaken_ends(self, relations: Mask) -> Indices:
        """Return (E, 2) the predicted object that best covers each wrongly labelled end, or -1.

        Only the ground-truth relations of the mask are looked at.
        """
        truth, predicted = self.truth, self.predicted
        is_wrong = relations[:, None] & ~self.found_ends[1]
        asked = np.zeros(len(truth.boxes), bool)
        asked[truth.pairs[is_wrong]] = True
        threshold, pad = self._overlap_rule
        own, true = crowded.overlapping(
            truth, predicted, threshold, pad, same_label=False, true_rows=asked
        ).T
        best = _best_of_each(true, iou(predicted.boxes[own], truth.boxes[true], pad))
        covering = np.full(len(truth.boxes), -1)
        covering[true[best]] = own[best]
        return np.where(is_wrong, covering[truth.pairs], -1)

    @property
    def _overlap_rule(self) -> tuple[float, int]:
        """The minimum IoU of two objects, and what is added to a side."""
        threshold = self.setup.iou_threshold
        return (_just_above(threshold), 0) if self.setup.rules is Rules.STRICT else (threshold, 1)

    @cached_property
    def _compared(self) -> tuple[PackedGraphs, PackedGraphs, float]:
        """The ground truth, the predictions and the minimum IoU, as triplets are matched."""
        if self.setup.rules is not Rules.STRICT:
            return self.truth, self.predicted, self.setup.iou_threshold
        # Each object is labelled with the ground-truth object assigned to it, so boxes are ignored.
        own = np.arange(len(self.truth.boxes))
        mapped = own if self.setup.protocol is Protocol.PREDCLS else self._one_to_one()
        return replace(self.truth, labels=own), replace(self.predicted, labels=mapped), 0.0

    def _one_to_one(self) -> Indices:
        """Return the ground-truth object that each predicted one is assigned to, or -1."""
        both = self.truth, self.predicted
        if crowded.is_crowded(*(graphs.object_starts for graphs in both)):
            predicted, true = crowded.overlapping(*both, *self._overlap_rule, same_label=True).T
        else:  # `found_ends` needs all couples anyway
            predicted, true = self.same_label(self.overlapping).T
        overlaps = iou(self.predicted.boxes[predicted], self.truth.boxes[true], 0)
        picks = _best_of_each(predicted, overlaps)
        kept = picks[_best_of_each(true[picks], overlaps[picks])]
        mapped = np.full(len(self.predicted.boxes), -1)
        mapped[predicted[kept]] = true[kept]
        return mapped


def _best_of_each(groups: Indices, values: NDArray[np.floating]) -> Indices:
    """Return the row of each group's highest value, the first on a tie."""
    order = np.argsort(-values, kind="stable")
    return order[np.unique(groups[order], return_index=True)[1]]


def _just_above(threshold: float) -> float:
    return float(np.nextafter(np.float32(threshold), np.float32(2)))


def _keys(pairs: Indices) -> Indices:
    return pairs[:, 0] << 32 | pairs[:, 1]


def _without_repeats(truth: PackedGraphs) -> PackedGraphs:
    _, rows = np.unique(np.c_[truth.pairs, truth.predicates], axis=0, return_index=True)
    return truth.select_relations(np.sort(rows))


def _on_true_objects(predicted: PackedGraphs, truth: PackedGraphs) -> PackedGraphs:
    """Return PredCls predictions with the ground truth's objects in place of their own."""
    shift = (truth.object_starts - predicted.object_starts)[predicted.relation_images]
    return replace(
        predicted,
        object_starts=truth.object_starts,
        boxes=truth.boxes,
        labels=truth.labels,
        object_scores=np.ones(len(truth.boxes), np.float32),
        pairs=predicted.pairs + shift[:, None],
    )


def _with_own_ranks(by_score: Ranking, predicted: PackedGraphs) -> Ranking:
    """Return the ranking in which an image that has ranks is ordered by those alone."""
    images, keys = predicted.relation_images, _keys(predicted.pairs)
    ranked = np.flatnonzero(predicted.ranks >= 0)
    ranked = ranked[
        np.lexsort((predicted.predicates[ranked], keys[ranked], predicted.ranks[ranked]))
    ]
    ranked = ranked[np.sort(np.unique(keys[ranked], return_index=True)[1])]
    rows = np.concatenate([ranked, by_score.rows[~np.isin(images[by_score.rows], images[ranked])]])
    rows = rows[np.argsort(images[rows], kind="stable")]
    return Ranking(rows, np.searchsorted(images[rows], np.arange(len(predicted) + 1)))
