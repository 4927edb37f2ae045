"""The matching kernels in NumPy: the oracle of the native ones, and their fallback."""

from itertools import pairwise

import numpy as np

from sgg.native.triplets import MISSED, Assignment
from sgg.structures.boxes import Boxes, iou
from sgg.structures.packed import Indices, PackedGraphs


def rank_triplets(graphs: PackedGraphs) -> tuple[Indices, Indices]:
    """Return the relations' rows, each image's best first, and each one's place within its pair.

    A row that repeats a better one's pair and predicate has the place -1. Ties go to the lower
    subject, object and predicate, so that the order of a file's rows decides nothing.
    """
    subjects, objects = graphs.pairs.T
    within_pair = (graphs.predicates, -graphs.relation_scores)
    order = np.lexsort(
        (*within_pair, objects, subjects, -graphs.triplet_scores, graphs.relation_images)
    )
    pairs = (subjects * len(graphs.boxes) + objects)[order]
    _, fresh = np.unique(np.c_[pairs, graphs.predicates[order]], axis=0, return_index=True)
    by_pair = fresh[np.lexsort((fresh, pairs[fresh]))]
    choices = np.full(len(order), -1)
    choices[by_pair] = np.arange(len(by_pair)) - np.searchsorted(pairs[by_pair], pairs[by_pair])
    return order, choices


def match_triplets(
    truth: PackedGraphs,
    predicted: PackedGraphs,
    rows: Indices,
    starts: Indices,
    threshold: float,
    assignment: Assignment,
    phrases: bool,
) -> Indices:
    """Return the place in its image's ranking of each ground-truth relation's first match.

    That is MISSED for none. Image i's ranking is `rows[starts[i]:starts[i + 1]]`. A match needs the
    same three labels and an overlap of at least `threshold`: the lesser IoU of the two ends, or
    with `phrases` the IoU of the union boxes.
    """
    places = np.full(len(truth.pairs), MISSED)
    true_names, names = _names(truth), _names(predicted)
    true_boxes, boxes = _boxes(truth, phrases), _boxes(predicted, phrases)
    for image, (first, last) in enumerate(pairwise(truth.relation_starts)):
        ranking = rows[starts[image] : starts[image + 1]]
        candidates, true = np.nonzero((names[ranking, None] == true_names[first:last]).all(-1))
        overlaps = np.full((len(ranking), last - first), -1, np.float32)
        overlaps[candidates, true] = iou(
            boxes[ranking[candidates]], true_boxes[first + true], 1
        ).min(-1)
        hits = overlaps >= np.float32(threshold)
        found = places[first:last]
        for place in np.flatnonzero(hits.any(1)):
            free = found == MISSED
            taken = hits[place] & free if assignment is Assignment.BEST_FREE else hits[place]
            if assignment is not Assignment.EVERY:
                best = np.where(taken, overlaps[place], -1).argmax()
                taken = taken & (np.arange(len(taken)) == best)
            found[taken & free] = place
    return places


def overlapping_objects(
    truth: PackedGraphs, predicted: PackedGraphs, threshold: float, pad: int
) -> Indices:
    """Return (n, 2) rows of a predicted and a ground-truth object with IoU >= `threshold`."""
    found = [np.empty((0, 2), np.int64)]
    for (first, last), (true_first, true_last) in zip(
        pairwise(predicted.object_starts), pairwise(truth.object_starts), strict=True
    ):
        overlaps = iou(predicted.boxes[first:last, None], truth.boxes[true_first:true_last], pad)
        found.append(np.argwhere(overlaps >= np.float32(threshold)) + np.array([first, true_first]))
    return np.concatenate(found)


def _names(graphs: PackedGraphs) -> Indices:
    return np.c_[graphs.labels[graphs.pairs], graphs.predicates]


def _boxes(graphs: PackedGraphs, phrases: bool) -> Boxes:
    ends = graphs.boxes[graphs.pairs]
    return np.c_[ends[..., :2].min(1), ends[..., 2:].max(1)][:, None] if phrases else ends
