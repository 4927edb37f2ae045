"""The one scorer, behind both the training tools and `sgg score`."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from sgg.evaluation import checks
from sgg.evaluation.matching import Matches
from sgg.evaluation.metrics import METRICS
from sgg.evaluation.packing import BATCH_ROWS, NOTHING, Chunk, NameIndex, rows_of
from sgg.evaluation.rules import DEFAULT_KS, OPEN_IMAGES_K, Rules, Setup
from sgg.evaluation.scores import Scores
from sgg.evaluation.zero_shot import ZeroShot
from sgg.structures.errors import ConfigError
from sgg.structures.graph import SceneGraph
from sgg.structures.packed import Mask
from sgg.structures.plugins import is_plugged_in
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary


class Evaluator:
    """Scores images one by one. It pickles, and partial evaluators merge into exactly one pass.

    A `protocol` of None scores a detector alone. `train_counts` gives each predicate's number of
    training relations, which divides them into head, body and tail. `without` names registered
    metrics to leave out.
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
        self._waiting: list[tuple[SceneGraph, SceneGraph]] = []
        self._waiting_rows = 0

    def update(self, truth: SceneGraph, prediction: SceneGraph | None) -> None:
        """Add an image. With no prediction, all that is in it counts as missed."""
        self._waiting.append((truth, NOTHING if prediction is None else prediction))
        self._waiting_rows += sum(map(rows_of, self._waiting[-1]))
        if self._waiting_rows >= BATCH_ROWS:
            self._flush()

    def update_many(self, truth: Chunk, predicted: Chunk, unanswered: Mask) -> Matches:
        """Add images that are packed already, the same ones in the same order."""
        for unknown in checks.unknown_names(truth, self.setup.vocabulary):
            raise unknown.error()
        checks.check_numbers(truth)
        checks.check_numbers(predicted)
        if self.setup.protocol is Protocol.PREDCLS:
            checks.check_true_indices(predicted, truth)
        ids = [header.id for header in truth.headers]
        matches = Matches(self.setup, ids, truth.graphs, predicted.graphs, unanswered)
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
        self._flush()
        setup = self.setup
        about = {"protocol": str(setup.protocol or "detection"), "rules": str(setup.rules)}
        figures: dict[str, Any] = {}
        tables: dict[str, Any] = {}
        plugged_in = []
        for name, metric in self.metrics.items():
            for key, value in metric.compute().items():
                if is_plugged_in(type(metric)):
                    if key in about | figures | tables:
                        raise ConfigError(
                            f"The metric {name!r} gives {key!r}, as another does. Rename it."
                        )
                    plugged_in.append(key)
                value = value.item() if isinstance(value, np.generic) else value
                if isinstance(value, dict):
                    tables.setdefault(key, {}).update(value)
                else:
                    (figures if isinstance(value, float) else tables)[key] = value
        return Scores(setup, about | figures | tables, plugged_in)

    def __getstate__(self) -> dict[str, Any]:
        self._flush()
        return self.__dict__

    def _flush(self) -> None:
        if not self._waiting:
            return
        truths, predictions = zip(*self._waiting, strict=True)
        self._waiting, self._waiting_rows = [], 0
        codebook = NameIndex(self.setup.vocabulary)
        self.update_many(
            Chunk.of(truths, "the truth", codebook),
            Chunk.of(predictions, "the predictions", codebook),
            np.array([prediction is NOTHING for prediction in predictions]),
        )
