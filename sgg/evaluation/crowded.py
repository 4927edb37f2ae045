"""Running the matching kernels on crowded images, in less than quadratic time.

A kernel compares all of an image's ground truth with all of its predictions. So a crowded image is
first cut into blocks, by names and then by place, in such a way that no match is cut apart. The
kernel takes each block for an image, and its results are the same.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from sgg.evaluation import reference_kernels
from sgg.native import library, triplets
from sgg.native.triplets import MISSED, Assignment
from sgg.structures.packed import Indices, Mask, PackedGraphs, starts_of

BLOCK = 2**15  # comparisons, which cost about as much as a cut
_MIN_ROWS = 32  # ground-truth rows that are worth cutting in two
_ROUNDING = 0.99  # of the threshold, as the kernels work in 32 bits
_FIRST_STRIDE = 16  # a first pass tries one in so many predicted objects


def kernels() -> ModuleType:
    """Return the module of matching kernels: the native ones if they are built."""
    return triplets if library.available() else reference_kernels


def is_crowded(true_starts: Indices, starts: Indices) -> bool:
    """Return whether any image needs more than `BLOCK` comparisons."""
    return bool((np.diff(true_starts) * np.diff(starts) > BLOCK).any())


def overlapping(
    truth: PackedGraphs,
    predicted: PackedGraphs,
    threshold: float,
    pad: int,
    *,
    same_label: bool,
    true_rows: Mask | None = None,
    rows: Mask | None = None,
) -> Indices:
    """Return (n, 2) rows of a predicted and a ground-truth object that overlap, in ascending order.

    `same_label` keeps those whose labels agree. The masks choose the objects that are compared.
    """
    if is_crowded(truth.object_starts, predicted.object_starts):
        true, own = (
            _Side.of(graphs.object_starts, graphs.labels * same_label, graphs.boxes[:, None], pad)
            for graphs in (truth, predicted)
        )
        blocks = _blocks(true.where(true_rows), own.where(rows), threshold)
        couples = _couples(truth, predicted, blocks, threshold, pad)
    else:
        couples = kernels().overlapping_objects(truth, predicted, threshold, pad)
        for side, mask in enumerate((rows, true_rows)):
            couples = couples if mask is None else couples[mask[couples[:, side]]]
    return with_same_label(truth, predicted, couples) if same_label else couples


def with_same_label(truth: PackedGraphs, predicted: PackedGraphs, couples: Indices) -> Indices:
    """Return the rows of `couples`, (predicted, ground-truth) objects, whose labels agree."""
    return couples[predicted.labels[couples[:, 0]] == truth.labels[couples[:, 1]]]


def found_objects(
    truth: PackedGraphs,
    predicted: PackedGraphs,
    threshold: float,
    pad: int,
    *,
    same_label: bool,
    asked: Mask | None = None,
) -> Mask:
    """Return which ground-truth objects, of those `asked` for, are in `overlapping`."""
    found = np.zeros(len(truth.boxes), bool)
    # Where boxes pile up, a few of them settle most, and listing all couples would take long.
    crowded = is_crowded(truth.object_starts, predicted.object_starts)
    for step in (_FIRST_STRIDE, 1) if crowded else (1,):
        couples = overlapping(
            *(truth, predicted, threshold, pad),
            same_label=same_label,
            true_rows=~found if asked is None else asked & ~found,
            rows=np.arange(len(predicted.boxes)) % step == 0,
        )
        found[couples[:, 1]] = True
    return found


def match_triplets(
    truth: PackedGraphs,
    predicted: PackedGraphs,
    rows: Indices,
    starts: Indices,
    threshold: float,
    assignment: Assignment,
    phrases: bool,
) -> Indices:
    """Return what `reference_kernels.match_triplets` does."""
    rules = threshold, assignment, phrases
    if not is_crowded(truth.relation_starts, starts):
        return kernels().match_triplets(truth, predicted, rows, starts, *rules)
    pairs = predicted.pairs[rows]
    true_keys, keys = np.split(
        _numbered(
            np.r_[truth.labels[truth.pairs], predicted.labels[pairs]],
            np.r_[truth.predicates, predicted.predicates[rows]],
        ),
        [len(truth.pairs)],
    )
    true = _Side.of(truth.relation_starts, true_keys, truth.boxes[truth.pairs], 1)
    own = _Side.of(starts, keys, predicted.boxes[pairs], 1)
    # Relations that compete for a triplet must stay together, and a phrase's ends may differ.
    by_place = assignment is Assignment.EVERY and not phrases
    (true_rows, true_starts), (ranked, block_starts) = _blocks(true, own, threshold * by_place)
    blocks = replace(
        truth,
        images=[truth.images[0]] * (len(true_starts) - 1),
        relation_starts=true_starts,
        pairs=truth.pairs[true_rows],
        predicates=truth.predicates[true_rows],
    )
    found = kernels().match_triplets(blocks, predicted, rows[ranked], block_starts, *rules)
    hit = found != MISSED
    places, matched = np.full(len(truth.pairs), MISSED), true_rows[hit]
    first = ranked[block_starts[blocks.relation_images[hit]] + found[hit]]
    places[matched] = first - starts[truth.relation_images[matched]]
    return places


def _numbered(ends: Indices, predicates: Indices) -> Indices:
    """Return a number for each triplet, which is the same where all three names are."""
    pairs = np.unique(ends[:, 0] << 32 | ends[:, 1], return_inverse=True)[1]
    return pairs << 32 | predicates + 1  # a relation that may not be matched has the predicate -1


@dataclass(frozen=True)
class _Side:
    """The objects or relations of the ground truth, or of the predictions."""

    images: list[Indices]  # each one's rows
    keys: Indices  # equal for rows that may match
    corners: NDArray[np.float64]  # (4, ends, n), such that a side is x2 - x1; a relation has 2 ends
    areas: NDArray[np.float64]  # (ends, n)

    @classmethod
    def of(cls, starts: Indices, keys: Indices, boxes: NDArray[np.float32], pad: int) -> "_Side":
        corners = np.ascontiguousarray((boxes + np.array([0.0, 0.0, pad, pad])).T)
        images = [np.arange(first, last) for first, last in pairwise(starts)]
        return cls(images, keys, corners, _area(corners[:2], corners[2:]))

    def where(self, keep: Mask | None) -> "_Side":
        return self if keep is None else replace(self, images=[r[keep[r]] for r in self.images])


_Runs = tuple[Indices, Indices]  # the rows of all blocks, and where each block starts


def _blocks(true: _Side, own: _Side, threshold: float) -> tuple[_Runs, _Runs]:
    """Return the blocks of both sides. A ground-truth row is in one; predicted rows keep order."""
    images = zip(true.images, own.images, strict=True)
    blocks = [block for rows in images for block in _cut(true, own, *rows, threshold)]
    first, second = (
        (np.concatenate(parts), starts_of([*map(len, parts)]))
        for parts in zip(*blocks, strict=True)
    )
    return first, second


def _cut(
    true: _Side, own: _Side, true_rows: Indices, rows: Indices, threshold: float
) -> Iterator[tuple[Indices, Indices]]:
    """Halve the ground-truth rows again and again, each half with the predicted rows it needs."""
    if len(true_rows) * len(rows) <= BLOCK or len(true_rows) < _MIN_ROWS:
        yield true_rows, rows
    elif len(names := np.unique(true.keys[true_rows])) > 1:
        for half in np.array_split(names, 2):
            low, high = half[0], half[-1]
            kept = (_between(true, true_rows, low, high), _between(own, rows, low, high))
            yield from _cut(true, own, *kept, threshold)
    elif threshold <= 0:
        yield true_rows, _between(own, rows, names[0], names[0])
    else:
        rows = _between(own, rows, names[0], names[0])
        corners = true.corners.take(true_rows, -1).reshape(-1, len(true_rows))
        order = corners[np.ptp(corners, axis=1).argmax()].argsort()
        for half in np.array_split(true_rows[order], 2):
            yield from _cut(true, own, half, _in_reach(true, own, half, rows, threshold), threshold)


def _between(side: _Side, rows: Indices, low: int, high: int) -> Indices:
    keys = side.keys[rows]
    return rows[(low <= keys) & (keys <= high)]


def _in_reach(
    true: _Side, own: _Side, true_rows: Indices, rows: Indices, threshold: float
) -> Indices:
    """Return the predicted rows whose IoU with one of `true_rows` could reach the threshold."""
    corners, boxes = true.corners.take(true_rows, -1), own.corners.take(rows, -1)
    low, high = corners[:2].min(-1, keepdims=True), corners[2:].max(-1, keepdims=True)
    shared = _area(np.maximum(low, boxes[:2]), np.minimum(high, boxes[2:]))
    areas = true.areas.take(true_rows, -1)
    shared = np.minimum(shared, areas.max(-1, keepdims=True))
    union = own.areas.take(rows, -1) + np.maximum(areas.min(-1, keepdims=True) - shared, 0)
    return rows[(shared >= _ROUNDING * threshold * union).all(0)]


def _area(low: NDArray[np.float64], high: NDArray[np.float64]) -> NDArray[np.float64]:
    width, height = np.maximum(high - low, 0)
    return width * height


def _couples(
    truth: PackedGraphs,
    predicted: PackedGraphs,
    blocks: tuple[_Runs, _Runs],
    threshold: float,
    pad: int,
) -> Indices:
    """Return the predicted and ground-truth rows that overlap within a block, ascending."""
    sides = (
        replace(
            g, images=[g.images[0]] * (len(starts) - 1), object_starts=starts, boxes=g.boxes[rows]
        )
        for g, (rows, starts) in zip((truth, predicted), blocks, strict=True)
    )
    own, true = kernels().overlapping_objects(*sides, threshold, pad).T
    (true_rows, _), (rows, _) = blocks
    keys = np.sort(rows[own] << 32 | true_rows[true])
    return np.c_[keys >> 32, keys & 0xFFFFFFFF]
