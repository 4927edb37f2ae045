"""A data set's statistics, and how much of it can be predicted from the labels alone."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sgg.data.statistics import unrelated_pairs
from sgg.data.tools.splitting import hold_out
from sgg.evaluation.evaluator import Evaluator
from sgg.evaluation.rules import DEFAULT_KS
from sgg.formats.table import GraphTable
from sgg.structures.graph import SceneGraph, names
from sgg.structures.protocol import Protocol

HELD_OUT = 0.2  # of a data set with no test split of its own


def summarise(splits: Mapping[str, GraphTable], seed: int) -> dict[str, Any]:
    """Return a data set's counts, its zero-shot share and the recall of a frequency baseline.

    `splits` has either a "train" and others, or one entry of any name.
    """
    counts = {split: _counts(table) for split, table in splits.items()}
    totals = {
        key: sum(split[key] for split in counts.values()) for key in next(iter(counts.values()))
    }
    return totals | {
        "splits": counts,
        "label_counts": _commonest_first(splits, "labels"),
        "predicate_counts": _commonest_first(splits, "predicates"),
        **_difficulty(splits, seed),
    }


def _counts(table: GraphTable) -> dict[str, int]:
    return {
        "images": len(table),
        "objects": int(table.counts("boxes").sum()),
        "relations": int(table.counts("pairs").sum()),
        "images_without_relations": int((table.counts("pairs") == 0).sum()),
    }


def _commonest_first(splits: Mapping[str, GraphTable], column: str) -> dict[str, int]:
    counts = sum((table.name_counts(column) for table in splits.values()), Counter[str]())
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _difficulty(splits: Mapping[str, GraphTable], seed: int) -> dict[str, Any]:
    first, *others = splits
    if others:
        train, test, tested_on = splits[first], splits[others[-1]], f"the {others[-1]} split"
    else:
        train, test = hold_out(splits[first], HELD_OUT, seed)
        tested_on = f"{len(test):,} images held out with seed {seed}"
    relations = int(test.counts("pairs").sum())
    if not (relations and train.counts("pairs").any()):
        return {}
    seen, unseen = train.triplets(), 0
    table = _FrequencyBaseline(train)
    vocabulary = train.vocabulary.union(test.vocabulary)
    evaluator = Evaluator(vocabulary, Protocol.PREDCLS, without=["mAP50"])
    for graph in test:
        subjects, objects = graph.labels[graph.pairs.T]
        unseen += sum(t not in seen for t in zip(subjects, graph.predicates, objects, strict=True))
        evaluator.update(graph, table.predict(graph))
    scores = evaluator.compute()
    keys = (f"{metric}@{k}" for metric in ("R", "mR") for k in DEFAULT_KS)
    return {
        "tested_on": tested_on,
        "zero_shot_share": unseen / relations,
        "frequency_baseline": {key: scores[key] for key in keys},
    }


class _FrequencyBaseline:
    """Predicts each pair of classes' commonest predicate. Sparse: raw data has 80,000 labels."""

    def __init__(self, train: GraphTable) -> None:
        self._vocabulary = train.vocabulary
        subjects, predicates, objects = train.triplet_positions().T
        rows = np.column_stack([self._key(subjects + 1, objects + 1), predicates])
        rows, counts = np.unique(rows, axis=0, return_counts=True)
        order = np.lexsort((-counts, rows[:, 0]))
        self._keys, first = np.unique(rows[order, 0], return_index=True)
        self._best = names(self._vocabulary.predicates)[rows[order[first], 1]]
        totals = np.add.reduceat(counts[order], first) + 1
        for graph in train:
            slots, known = self._slots(graph)
            np.add.at(totals, slots[known & unrelated_pairs(graph)], 1)
        self._scores = (counts[order[first]] / totals).astype(np.float32)

    def predict(self, graph: SceneGraph) -> SceneGraph:
        slots, known = self._slots(graph)
        pairs = np.argwhere(known & ~np.eye(len(known), dtype=bool))
        chosen = slots[pairs[:, 0], pairs[:, 1]]
        return replace(
            graph,
            pairs=pairs,
            predicates=self._best[chosen],
            relation_scores=self._scores[chosen],
            object_scores=None,
            ranks=None,
            extras=None,
        )

    def _key(self, subjects: NDArray[np.int64], objects: NDArray[np.int64]) -> NDArray[np.int64]:
        return subjects * self._vocabulary.num_classes + objects

    def _slots(self, graph: SceneGraph) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return (N, N) each pair's place in the table, and whether it has one."""
        ids = np.array([self._vocabulary.object_ids.get(name, 0) for name in graph.labels], int)
        keys = self._key(ids[:, None], ids)
        slots = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        return slots, self._keys[slots] == keys
