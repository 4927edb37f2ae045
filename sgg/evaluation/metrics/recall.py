"""The recalls: each is the share of ground-truth relations that a ranking matches in its top K."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from sgg.evaluation.matching import Matches, Ranking
from sgg.evaluation.metrics.base import METRICS, Metric
from sgg.evaluation.rules import Rules, Setup
from sgg.structures.packed import Indices, Mask
from sgg.structures.protocol import Protocol


@dataclass(frozen=True)
class RecallKind:
    """The definition of one recall, such as R or mR."""

    name: str
    places: Callable[[Matches], Indices]  # where each ground-truth relation is first hit
    pooled: bool
    zero_shot: bool = False
    by_predicate: bool = False

    def tally(self, matches: Matches) -> "Tally":
        truth, places = matches.truth, self.places(matches)
        images = truth.relation_images
        groups = truth.predicates if self.by_predicate else np.zeros_like(images)
        if self.zero_shot:
            images, groups, places = (a[matches.is_zero_shot] for a in (images, groups, places))
        cells, cell, true = np.unique(
            images << 32 | groups, return_inverse=True, return_counts=True
        )
        found = [np.bincount(cell[places < k], minlength=len(cells)) for k in matches.setup.ks]
        return Tally(cells >> 32, cells & 0xFFFFFFFF, true, np.stack(found, 1))


class Tally(NamedTuple):
    """Counts for each image and group (a predicate, or 0 for all) that has ground truth."""

    images: Indices
    groups: Indices
    true: Indices
    found: Indices  # a column for each K


def recall_kinds(setup: Setup) -> list[RecallKind]:
    """Return the recalls that a rule set and protocol define."""
    if setup.protocol is None:
        return []
    pooled = setup.rules.pooled
    kinds = [
        RecallKind("R", lambda m: m.places, pooled),
        RecallKind("mR", lambda m: m.places, pooled, by_predicate=True),
        RecallKind("zR", lambda m: m.hits(m.ranking, only=m.is_zero_shot), pooled, zero_shot=True),
    ]
    if setup.rules is Rules.VRD:
        kinds += _vrd_kinds("phr", lambda m: m.ranking, phrases=True)
        if setup.protocol is Protocol.PREDCLS:
            kinds += _vrd_kinds("pred", lambda m: m.on_true_pairs, phrases=False)
    elif not pooled:
        kinds += [
            RecallKind("ngR", lambda m: m.unconstrained_places, False),
            RecallKind("ngmR", lambda m: m.unconstrained_places, False, by_predicate=True),
            RecallKind("ngzR", lambda m: m.unconstrained_places, False, zero_shot=True),
        ]
        if setup.gives_boxes:
            kinds.append(RecallKind("A", lambda m: m.hits(m.on_true_pairs), True))
    return [kind for kind in kinds if setup.zero_shot is not None or not kind.zero_shot]


def _vrd_kinds(
    prefix: str, ranking: Callable[[Matches], Ranking], *, phrases: bool
) -> list[RecallKind]:
    """Return one of Lu et al.'s recalls, and its zero-shot form."""

    def places(matches: Matches, only: Mask | None = None) -> Indices:
        return matches.hits(ranking(matches), phrases=phrases, only=only)

    return [
        RecallKind(f"{prefix}R", places, True),
        RecallKind(f"{prefix}zR", lambda m: places(m, m.is_zero_shot), True, zero_shot=True),
    ]


@METRICS.register("recall")
class Recall(Metric):
    """R, mR, zR, their unconstrained forms, A, F, and Lu et al.'s phrase and predicate recall.

    Images with equally many ground-truth relations share a counter, so the state is integers: it
    adds up exactly in any order, and does not grow with the number of images.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # (kind, group, relations in an image) -> such images, then their matches at each K
        self._sums: dict[tuple[str, int, int], Indices] = {}

    def update(self, matches: Matches) -> None:
        for kind in recall_kinds(self.setup):
            tally = kind.tally(matches)
            keys, rows = np.unique(tally.groups << 32 | tally.true, return_inverse=True)
            sums = np.zeros((len(keys), 1 + len(self.setup.ks)), np.int64)
            np.add.at(sums, rows, np.c_[np.ones_like(rows), tally.found])
            for key, row in zip(keys.tolist(), sums, strict=True):
                self._add((kind.name, key >> 32, key & 0xFFFFFFFF), row)

    def merge(self, other: Self) -> None:
        for key, row in other._sums.items():
            self._add(key, row)

    def _add(self, key: tuple[str, int, int], row: Indices) -> None:
        self._sums[key] = row + self._sums.get(key, 0)

    def compute(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        per_predicate = {}
        predicates = self.setup.vocabulary.predicates
        for kind in recall_kinds(self.setup):
            for column, k in enumerate(self.setup.ks, start=1):
                if recalls := self._recalls(kind, column):
                    key = f"{kind.name}@{k}"
                    metrics[key] = float(
                        sum(recalls.values()) / (len(predicates) if kind.by_predicate else 1)
                    )
                    if kind.by_predicate:
                        per_predicate[key] = {
                            p: float(recalls.get(n, 0)) for n, p in enumerate(predicates)
                        }
        if not metrics:
            return {}
        for k in self.setup.ks:
            plain, mean = metrics[f"R@{k}"], metrics[f"mR@{k}"]
            metrics[f"F@{k}"] = 2 * plain * mean / (plain + mean or 1)
        return {**metrics, "per_predicate": per_predicate}

    def _recalls(self, kind: RecallKind, column: int) -> dict[int, Fraction]:
        found: dict[int, Fraction] = {}
        weight: Counter[int] = Counter()
        for (name, group, true), sums in self._sums.items():
            if name == kind.name:
                share = Fraction(int(sums[column]), 1 if kind.pooled else true)
                found[group] = found.get(group, 0) + share
                weight[group] += int(sums[0]) * (true if kind.pooled else 1)
        return {group: found[group] / weight[group] for group in found}
