"""Ranking an index's graphs for a query.

An exact hit scores from 0.5 to 1, by the mean score of its matches. The postings give a bound on
that, since they do not say which man holds the racket, so only the graphs with the best bounds are
read. Any other graph scores under 0.5, from the postings alone.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sgg.query.index import NO_NAME, Index, Postings
from sgg.query.matching import exact_matches
from sgg.query.names import Part, Pattern
from sgg.query.parser import Query

RELATION_WEIGHT = 2  # beside an object or an attribute that is as rare
BEST_PARTIAL = 0.49
_ROUNDING = 1e-7  # postings hold float32

Scores = NDArray[np.float32]


class Ranked(NamedTuple):
    """A graph's number and score, and the test of whether another graph matches as it does."""

    number: int
    score: float
    exact: bool
    is_alike: Callable[[int], bool]


def ranked(index: Index, pattern: Pattern, *, exact_only: bool = False) -> Iterator[Ranked]:
    """Yield the graphs that match, the best first. The work is done as they are asked for."""
    exact = _ExactHits(index, pattern.exact())
    for number, score in exact.best_first():
        yield Ranked(number, score, True, exact.has)
    if exact_only:
        return
    values, found = _partial_scores(index, pattern)
    values[exact.candidates[[*map(exact.has, exact.candidates.tolist())]]] = 0

    def alike(number: int) -> Callable[[int], bool]:
        return lambda other: values[other] > 0 and all(f[other] == f[number] for f in found)

    for number in _best_first(values):
        yield Ranked(number, float(values[number]), False, alike(number))


def scores(index: Index, query: Query) -> NDArray[np.float64]:
    """Return each graph's score for a query, as `ranked` gives it, or 0 for no match."""
    if not query.objects:
        return np.zeros(len(index))
    pattern = index.names.pattern(query)
    values = _partial_scores(index, pattern)[0].astype(np.float64)
    for number, score in _ExactHits(index, pattern.exact()).best_first():
        values[number] = score
    return values


class _ExactHits:
    """The graphs that have every part of a pattern, as one whole."""

    def __init__(self, index: Index, pattern: Pattern) -> None:
        self._index, self._pattern = index, pattern
        self._is_settled = len(pattern.parts) == 1 and max(pattern.counts) == 1  # by the postings
        self.candidates, self._bounds = np.zeros(0, np.int64), np.zeros(0)
        postings = [_postings(index, pattern, part) for part in pattern.parts]
        for place, each in enumerate(postings if all(postings) else ()):
            best = _best_scores(index, each)
            if place == 0:
                self.candidates = np.flatnonzero(best > 0)
                self._bounds = np.zeros(len(self.candidates))
            kept = (values := best[self.candidates]) > 0
            self.candidates, self._bounds = self.candidates[kept], (self._bounds + values)[kept]
        self._bounds /= len(pattern.parts)
        self._read: dict[int, float | None] = {}

    def has(self, number: int) -> bool:
        place = int(self.candidates.searchsorted(number))
        is_candidate = place < len(self.candidates) and self.candidates[place] == number
        return is_candidate and self._mean_score(place) is not None

    def best_first(self) -> Iterator[tuple[int, float]]:
        waiting: list[tuple[float, int]] = []
        for place in _best_first(self._bounds):
            while waiting and -waiting[0][0] >= self._bounds[place]:
                yield self._scored(*heapq.heappop(waiting))
            if (score := self._mean_score(place)) is not None:
                heapq.heappush(waiting, (-score, place))
        yield from (self._scored(*each) for each in sorted(waiting))

    def _scored(self, negated: float, place: int) -> tuple[int, float]:
        return int(self.candidates[place]), (1 + min(-negated, 1)) / 2

    def _mean_score(self, place: int) -> float | None:
        bound = float(self._bounds[place])
        if self._is_settled:
            return bound
        if place not in self._read:
            matches = exact_matches(self._index.graph(int(self.candidates[place])), self._pattern)
            mean = sum(match.score for match in matches) / len(matches) if matches else None
            self._read[place] = bound if mean is not None and mean > bound - _ROUNDING else mean
        return self._read[place]


def _partial_scores(index: Index, pattern: Pattern) -> tuple[Scores, list[NDArray[np.bool_]]]:
    """Return how much of the pattern each graph has anywhere, and which graphs have each part.

    A rare part weighs more. A graph that has a relation only the wrong way round scores 0.
    """
    total, weights, found = np.zeros(len(index), np.float32), 0.0, []
    for part in pattern.parts:
        postings = _postings(index, pattern, part)
        weight = math.log(2 + len(index) / (1 + sum(len(each.graphs) for each in postings)))
        weight *= RELATION_WEIGHT if len(part.rows) == 2 else 1
        weights += weight
        if postings:
            best = _best_scores(
                index, postings, lambda p, w=weight: w * p.closeness * p.scores**0.5
            )
            total += best
            found.append((part, best > 0))
    total *= BEST_PARTIAL / weights

    exact = pattern.exact()
    for part in exact.parts:
        opposite = replace(part, rows=part.rows[::-1])
        for graphs in _postings(index, exact, opposite) if len(part.rows) == 2 else ():
            related = [has[graphs.graphs] for each, has in found if len(each.rows) == 2]
            total[graphs.graphs] *= np.any(related, axis=0)
    return total, [has for _, has in found]


def _postings(index: Index, pattern: Pattern, part: Part) -> list[Postings]:
    first, last = pattern.labels[part.rows[0]], pattern.labels[part.rows[-1]]
    if len(part.rows) == 1:
        return index.postings(first, NO_NAME if part.is_object else part.names, NO_NAME)
    return index.postings(first, part.names, last) + index.postings(last, part.swapped, first)


def _best_scores(
    index: Index,
    postings: list[Postings],
    values_of: Callable[[Postings], Scores] = lambda postings: postings.scores,
) -> Scores:
    """Return each graph's best value among the postings, or 0."""
    best = np.zeros(len(index), np.float32)
    for each in postings:
        np.maximum.at(best, each.graphs, values_of(each))
    return best


def _best_first(values: NDArray[np.floating]) -> Iterator[int]:
    """Yield the places of the positive values, the greatest first and equal ones in order."""
    count, above = 64, np.inf
    while above > 0 and len(values):
        # A sample's k-th greatest value is a floor that about `count` values reach.
        sample = values[:: (step := max(1, count // 8))]
        rank = len(sample) - count // step
        floor = max(np.partition(sample, rank)[rank], 0) if rank > 0 else 0
        places = np.flatnonzero((values > floor) & (values < above))
        yield from places[np.argsort(-values[places], kind="stable")].tolist()
        if 0 < floor < above:
            yield from map(int, np.flatnonzero(values == floor))
        count, above = count * 8, floor
