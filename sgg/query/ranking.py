"""Ranking an index's graphs for a query.

An exact hit scores from 0.5 to 1, by the mean score of its matches. The postings give a bound on
that, since they do not say which man holds the racket, so only the graphs with the best bounds are
read. Any other graph scores under 0.5, from the postings alone.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import filterfalse
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sgg.query.index import NO_NAME, Index, Postings
from sgg.query.matching import exact_matches
from sgg.query.names import EXACT, Constraint, Pattern
from sgg.query.parser import Query

RELATION_WEIGHT = 2  # relative to an equally rare object or attribute
BEST_PARTIAL = 0.49
_ROUNDING = 1e-6  # postings hold float32

Scores = NDArray[np.float32]


class Ranked(NamedTuple):
    """A graph's number and score, and the test of whether another graph matches as it does."""

    number: int
    score: float
    exact: bool
    is_alike: Callable[[int], bool]


def ranked(index: Index, pattern: Pattern, *, exact_only: bool = False) -> Iterator[Ranked]:
    """Yield the graphs that match, the best first. The work is done as they are asked for."""
    exact, given = _ExactHits(index, pattern.exact()), []
    for number, score in exact.best_first():
        given.append(number)
        yield Ranked(number, score, True, exact.has)
    if exact_only:
        return
    values = _partial_scores(index, pattern)
    values[given] = 0

    @cache
    def constraints_met() -> list[NDArray[np.bool_]]:
        best = np.empty_like(values)
        return [
            best > 0
            for constraint in pattern.constraints
            if _keep_best(best, _postings(index, pattern, constraint))
        ]

    def is_alike(number: int, other: int) -> bool:
        return values[other] > 0 and all(has[other] == has[number] for has in constraints_met())

    for number in _best_first(values):
        yield Ranked(number, float(values[number]), False, partial(is_alike, number))


def scores(index: Index, query: Query) -> NDArray[np.float64]:
    """Return each graph's score for a query, as `ranked` gives it, or 0 for no match."""
    if not query.objects:
        return np.zeros(len(index))
    pattern = index.names.pattern(query)
    values = _partial_scores(index, pattern).astype(np.float64)
    for number, score in _ExactHits(index, pattern.exact()).best_first():
        values[number] = score
    return values


class _ExactHits:
    """The graphs that meet all constraints of a pattern with one assignment of objects."""

    def __init__(self, index: Index, pattern: Pattern) -> None:
        self._index, self._pattern = index, pattern
        # With one constraint, the postings give the exact score.
        self._is_settled = len(pattern.constraints) == 1 and max(pattern.counts) == 1
        self._means: dict[int, float | None] = {}
        first, *others = postings = [
            [*_postings(index, pattern, constraint)] for constraint in pattern.constraints
        ]
        self._bounds = np.empty(len(index) if all(postings) else 0, np.float32)
        if all(postings):
            _keep_best(self._bounds, first)
            best = np.empty_like(self._bounds)
            for each in others:
                _keep_best(best, each)
                has_all = (best > 0) & (self._bounds > 0)
                self._bounds += best
                self._bounds *= has_all
            self._bounds /= len(postings)

    def has(self, number: int) -> bool:
        return self._bounds[number] > 0 and self._mean_score(number) is not None

    def best_first(self) -> Iterator[tuple[int, float]]:
        waiting: list[tuple[float, int]] = []
        for number in _best_first(self._bounds):
            while waiting and -waiting[0][0] >= float(self._bounds[number]):
                yield _scored(*heapq.heappop(waiting))
            if (score := self._mean_score(number)) is not None:
                heapq.heappush(waiting, (-score, number))
        yield from (_scored(*each) for each in sorted(waiting))

    def _mean_score(self, number: int) -> float | None:
        bound = float(self._bounds[number])
        if self._is_settled:
            return bound
        if number not in self._means:
            matches = exact_matches(self._index.graph(number), self._pattern)
            mean = sum(match.score for match in matches) / len(matches) if matches else None
            is_bound = mean is not None and mean > bound * (1 - _ROUNDING)
            self._means[number] = bound if is_bound else mean
        return self._means[number]


def _scored(negated_mean: float, number: int) -> tuple[int, float]:
    return number, (1 + min(-negated_mean, 1)) / 2


def _partial_scores(index: Index, pattern: Pattern) -> Scores:
    """Return each graph's partial-match score, with constraints weighted by their rarity (IDF)."""
    total, best = np.full(len(index), 0, np.float32), np.empty(len(index), np.float32)
    weights = []

    def add(constraint: Constraint, weight: float) -> None:
        count = _keep_best(best, _postings(index, pattern, constraint))
        weights.append(weight * math.log(2 + len(index) / (1 + count)))
        if count:
            np.add(total, np.multiply(np.sqrt(best, best), weights[-1], best), total)

    exact = pattern.exact()
    for constraint in filter(_is_relation, pattern.constraints):
        add(constraint, RELATION_WEIGHT)
    # The graphs that have none of the relations, and one of them the wrong way round.
    opposite = [
        each.graphs[total[each.graphs] == 0]
        for constraint in filter(_is_relation, exact.constraints)
        for each in _postings(index, exact, replace(constraint, rows=constraint.rows[::-1]))
    ]
    for constraint in filterfalse(_is_relation, pattern.constraints):
        add(constraint, 1)
    for graphs in opposite:
        total[graphs] = 0
    total *= BEST_PARTIAL / sum(weights)
    return total


def _is_relation(constraint: Constraint) -> bool:
    return len(constraint.rows) == 2


def _postings(index: Index, pattern: Pattern, constraint: Constraint) -> Iterator[Postings]:
    first, last = pattern.labels[constraint.rows[0]], pattern.labels[constraint.rows[-1]]
    if _is_relation(constraint):
        yield from index.postings(first, constraint.names, last)
        yield from index.postings(last, constraint.swapped, first)
    else:
        yield from index.postings(
            first, NO_NAME if constraint.is_object else constraint.names, NO_NAME
        )


def _keep_best(best: Scores, postings: Iterable[Postings]) -> int:
    """Fill `best` with each graph's best score × closeness², and return the number of postings.

    The caller's array is filled, since allocating a new one would take most of the time.
    """
    best.fill(0)
    count = 0
    for closeness, graphs, values in postings:
        np.maximum.at(best, graphs, values if closeness == EXACT else values * closeness**2)
        count += len(graphs)
    return count


def _best_first(values: NDArray[np.floating]) -> Iterator[int]:
    """Yield the indices of the positive values, the greatest first and equal ones in order."""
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
