"""Scoring no more of an image's pairs than can reach the triplets that are wanted.

A predicate's probability is at most 1, so a triplet scores at most its subject's score times its
object's. Pairs are scored by falling bound, until the bound is below every wanted triplet.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sgg.models.outputs import Prediction
from sgg.structures.batch import to_device

# Each round makes the host wait for the device once, so their number is fixed.
_ROUNDS = 5
_ROUNDING = 1 + 1e-6  # callers may multiply a triplet's three scores in any order


class PairPruner:
    """A rule for which triplets of an image its caller will read. This base keeps them all."""

    def objects(self, found: Prediction) -> Tensor | None:
        """Return (n,) whether each of the objects that were `found` may be related; None is all."""
        return None

    def min_score(self, scored: Prediction) -> float:
        """Return a score under which no triplet is wanted, whatever else joins those `scored`."""
        return 0.0


@dataclass(frozen=True)
class TopKPruner(PairPruner):
    """A pruner that keeps the best `top` triplets, with and without the graph constraint."""

    top: int

    def min_score(self, scored: Prediction) -> float:
        if len(scored.pairs) < self.top:
            return 0.0
        ends = scored.scores[scored.pairs[self.top - 1]]
        return float(scored.probabilities[self.top - 1, 1:].max() * ends[0] * ends[1])


def score_with_pruning(
    found: Prediction,
    pairs: Tensor,
    probabilities_of: Callable[[Tensor], Tensor],
    pruner: PairPruner | None,
    chunk: int,
) -> Prediction:
    """Return the objects that were `found` with those of `pairs` that are worth scoring, ranked.

    `pairs` holds the reverse of each of its pairs. `probabilities_of` gets about `chunk` at a time,
    each followed by its reverse. They are the same chunks however early the search stops, so
    stopping changes no bit of any score.
    """
    shown = pruner.objects(found) if pruner else None
    if shown is not None:
        pairs = pairs[to_device(shown, pairs.device)[pairs].all(1)]
    count, bounds = len(found.boxes), found.scores[pairs].prod(1)
    order = (pairs.amin(1) * count + pairs.amax(1)).argsort(stable=True)
    order = order[bounds[order].argsort(descending=True, stable=True)]
    chunks = order.split(chunk + chunk % 2)
    scored: list[Tensor] = []

    def score(chunks_more: int) -> Prediction:
        scored.extend(probabilities_of(pairs[rows]) for rows in chunks[len(scored) :][:chunks_more])
        probabilities = torch.cat(scored)
        rows, back = order[: len(probabilities)].sort()  # ties rank in the order of `pairs`
        return found.with_pairs(pairs[rows], probabilities[back])

    if pruner is None or len(chunks) == 1:
        return score(len(chunks))
    highest = (bounds[order[:: chunk + chunk % 2]] * _ROUNDING).tolist()
    prediction = score(1)
    for rounds_left in range(_ROUNDS, 0, -1):
        min_score = pruner.min_score(prediction)
        left = sum(not bound < min_score for bound in highest[len(scored) :])
        # The minimum rises fastest at first, so the early rounds are the short ones.
        prediction = score(math.ceil(left / 2 ** (rounds_left - 1))) if left else prediction
    return prediction
