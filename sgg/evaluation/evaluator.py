"""The `Evaluator` behind both training and `sgg score`, and the `Scores` that it returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from statistics import fmean
from typing import Any, Self

import numpy as np

from sgg.evaluation import input_checks
from sgg.evaluation.matching import Matches
from sgg.evaluation.metrics import METRICS
from sgg.evaluation.rules import DEFAULT_KS, DETECTION, OPEN_IMAGES_K, Rules, Setup
from sgg.evaluation.zero_shot import ZeroShot
from sgg.structures.errors import ConfigError
from sgg.structures.graph import SceneGraph
from sgg.structures.packed import BATCH_ROWS, NOTHING, Mask, NameIndex, PackedGraphs, batch_rows
from sgg.structures.protocol import Protocol
from sgg.structures.registry import is_plugged_in
from sgg.structures.vocabulary import Vocabulary

GROUPS = ("head", "body", "tail")


class Scores(Mapping[str, Any]):
    """The result of `sgg.score`: a read-only mapping with the keys of `sgg score --json`.

    Metrics are fractions, such as `scores["R@50"]`. Tables are dicts, such as
    `scores["per_predicate"]`.
    """

    def __init__(
        self, setup: Setup, results: Mapping[str, Any], plugged_in: Sequence[str] = ()
    ) -> None:
        self.setup = setup
        self._plugged_in = plugged_in
        self._results = dict(results)

    def __getitem__(self, key: str) -> Any:
        return self._results[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        metrics = ", ".join(f"{name}={value:.4f}" for name, value in self.metrics.items())
        return f"Scores({self.setup.protocol or DETECTION}, {self.setup.rules} rules: {metrics})"

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics alone, as fractions, without counts and tables."""
        return {key: value for key, value in self.items() if isinstance(value, float)}

    @property
    def plugin_metrics(self) -> dict[str, float]:
        """The `metrics` that plug-ins computed."""
        return {key: value for key, value in self.metrics.items() if key in self._plugged_in}

    @property
    def groups(self) -> dict[str, dict[str, Any]]:
        """The mean recalls of "head", "body" and "tail" predicates, as `groups["tail"]["mR@50"]`.

        Each group is a third of the predicates, which its key "predicates" lists. They are ranked
        by their frequency in the training set, or else in the ground truth. Ties follow the order
        of the vocabulary.
        """
        if "per_predicate" not in self or "true_relations" not in self:
            return {}
        counts = self.setup.train_counts
        counts = self["true_relations"] if counts is None else counts
        ranked = sorted(self["true_relations"], key=lambda name: -counts.get(name, 0))
        members: dict[str, list[str]] = {}
        for place, name in enumerate(ranked):
            members.setdefault(GROUPS[len(GROUPS) * place // len(ranked)], []).append(name)
        recalls = self["per_predicate"].items()
        return {
            group: {"predicates": names} | {key: fmean(map(row.get, names)) for key, row in recalls}
            for group, names in members.items()
        }

    @property
    def group_metrics(self) -> dict[str, float]:
        """Each group's mean recall, under a name such as "tail@50"."""
        return {
            f"{group}@{k}": members[f"mR@{k}"]
            for group, members in self.groups.items()
            for k in self.setup.ks
        }

    def to_dict(self) -> dict[str, Any]:
        """Return a copy of the results as a dict, which is what `sgg score --json` prints."""
        return deepcopy(self._results)


class Evaluator:
    """Accumulates metrics image by image. It pickles, and partial evaluators merge exactly.

    Args:
        vocabulary: the class names.
        protocol: what the model was given; None scores a detector alone.
        zero_shot: which triplets are zero-shot; without it, there is no zR.
        iou_threshold: the minimum IoU of a match.
        rules: the matching rules.
        ks: the values of K in R@K.
        train_counts: each predicate's training relations, which define head, body and tail.
        without: the registered names of metrics to leave out.

    Raises:
        ConfigError: a K, the threshold or a metric's name is invalid.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        protocol: Protocol | None,
        *,
        zero_shot: ZeroShot | None = None,
        iou_threshold: float = 0.5,
        rules: Rules = Rules.VG150,
        ks: Iterable[int] = DEFAULT_KS,
        train_counts: Mapping[str, int] | None = None,
        without: Iterable[str] = (),
    ) -> None:
        ks = tuple(sorted({*ks, OPEN_IMAGES_K} if rules is Rules.OPENIMAGES else {*ks}))
        self.setup = Setup(vocabulary, protocol, rules, ks, iou_threshold, zero_shot, train_counts)
        left_out = {METRICS[name] for name in without}
        self.metrics = {
            name: METRICS[name](self.setup)
            for name in METRICS
            if METRICS[name].applies(self.setup) and METRICS[name] not in left_out
        }
        self._pending: list[tuple[SceneGraph, SceneGraph]] = []
        self._pending_rows = 0

    def update(self, truth: SceneGraph, prediction: SceneGraph | None) -> None:
        """Add an image. With no prediction, all that is in it counts as missed."""
        self._pending.append((truth, NOTHING if prediction is None else prediction))
        self._pending_rows += sum(map(batch_rows, self._pending[-1]))
        if self._pending_rows >= BATCH_ROWS:
            self._flush()

    def update_many(
        self, truth: PackedGraphs, predicted: PackedGraphs, unanswered: Mask
    ) -> Matches:
        """Add a batch of packed images, in the same order on both sides, and return its matches."""
        for unknown in input_checks.unknown_names(truth, self.setup.vocabulary):
            raise unknown.error()
        input_checks.check_numbers(truth)
        input_checks.check_numbers(predicted)
        if self.setup.protocol is Protocol.PREDCLS:
            input_checks.check_predcls_indices(predicted, truth)
        matches = Matches(self.setup, truth, predicted, unanswered)
        for metric in self.metrics.values():
            metric.update(matches)
        return matches

    def merge(self, other: Self) -> None:
        """Add the images that `other` has seen."""
        if other.setup != self.setup or other.metrics.keys() != self.metrics.keys():
            raise ValueError("evaluators with different settings cannot be merged")
        other._flush()
        for name, metric in self.metrics.items():
            metric.merge(other.metrics[name])

    def compute(self) -> Scores:
        """Return the scores of the images so far."""
        self._flush()
        setup = self.setup
        about = {"protocol": str(setup.protocol or DETECTION), "rules": str(setup.rules)}
        metrics: dict[str, Any] = {}
        tables: dict[str, Any] = {}
        plugged_in = []
        for name, metric in self.metrics.items():
            for key, value in metric.compute().items():
                if is_plugged_in(type(metric)):
                    if key in about | metrics | tables:
                        raise ConfigError(
                            f"The metric {name!r} gives {key!r}, as another does. Rename it."
                        )
                    plugged_in.append(key)
                value = value.item() if isinstance(value, np.generic) else value
                if isinstance(value, dict):
                    tables.setdefault(key, {}).update(value)
                else:
                    (metrics if isinstance(value, float) else tables)[key] = value
        return Scores(setup, about | metrics | tables, plugged_in)

    def __getstate__(self) -> dict[str, Any]:
        self._flush()
        return self.__dict__

    def _flush(self) -> None:
        if not self._pending:
            return
        truths, predictions = zip(*self._pending, strict=True)
        self._pending, self._pending_rows = [], 0
        name_index = NameIndex(self.setup.vocabulary)
        self.update_many(
            PackedGraphs.of_graphs(truths, "the ground truth", name_index),
            PackedGraphs.of_graphs(predictions, "the predictions", name_index),
            np.array([prediction is NOTHING for prediction in predictions]),
        )
