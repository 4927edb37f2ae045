"""The report of `sgg fit` (verdict.txt): the model against its baselines, with intervals."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sgg.config.build.datasets import Datasets
from sgg.config.load import Config
from sgg.data.statistics import unrelated_pairs
from sgg.engine.logger import log_file_only
from sgg.evaluation.api import DETECTION, Scorer
from sgg.evaluation.evaluator import Scores
from sgg.evaluation.inputs import Graphs, opened
from sgg.evaluation.metrics import METRICS
from sgg.evaluation.metrics.misses import Outcome
from sgg.evaluation.reporting.render import Cell, FormattedCell, Table, as_text
from sgg.evaluation.statistics.bootstrap import FEW_IMAGES, Bootstrap, compare
from sgg.evaluation.statistics.influence import RARE_BELOW
from sgg.formats.table import GraphTable
from sgg.io.atomic import write_text
from sgg.structures.graph import SceneGraph, names
from sgg.structures.registry import is_plugged_in
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# Gives the untuned model's graphs for a test set, with its ids and in its images' pixels.
Untuned = Callable[[GraphTable], Iterable[SceneGraph]]

MODEL, UNTUNED, FREQUENCY = "this model", "untuned model", "frequency table"
_NOTHING = "nothing"
_KS = (20, 50)
_METRICS = ("R@20", "R@50", "mR@50", "mAP50")
_SMOOTHING = 20.0  # as in the frequency bias of the recipes
_UNDETECTED = (Outcome.SUBJECT_NOT_FOUND, Outcome.OBJECT_NOT_FOUND, Outcome.WRONG_LABEL)
_BETTER, _UNPROVEN, _WORSE = "better than", "not shown to be better than", "worse than"


class FrequencyTable:
    """The frequency baseline: P(predicate | subject label, object label), from training counts.

    It is smoothed as `log_prior` smooths, but stores only the pairs of labels that occur.
    """

    def __init__(self, train: Sequence[GraphTable]) -> None:
        vocabulary = reduce(Vocabulary.union, (table.vocabulary for table in train))
        self._vocabulary, classes = vocabulary, vocabulary.num_classes
        self._unrelated: Counter[int] = Counter()  # by subject × classes + object
        self._related: dict[int, Counter[int]] = defaultdict(Counter)
        by_end = np.zeros((2, classes, vocabulary.num_predicates))
        for graph in (graph for table in train for graph in table):
            labels = self._ids(graph.labels)
            self._unrelated.update(self._keys(labels)[unrelated_pairs(graph)].tolist())
            for (first, second), name in zip(labels[graph.pairs], graph.predicates, strict=True):
                predicate = vocabulary.predicate_ids[name]
                self._related[int(first * classes + second)][predicate] += 1
                by_end[[0, 1], [first, second], predicate] += 1
        for end, labels in enumerate(np.divmod(np.fromiter(self._unrelated, np.int64), classes)):
            by_end[end, :, 0] = np.bincount(labels, [*self._unrelated.values()], classes)
        overall = _shares(by_end[0].sum(0) + 1e-9)
        self._as_subject, self._as_object = _shares(by_end + _SMOOTHING * overall)

    def probabilities(self, labels: Iterable[str]) -> NDArray[np.float64]:
        """Return (N, N, K) for each subject and object, with "no relation" first."""
        ids = self._ids(labels)
        counts = _SMOOTHING / 2 * (self._as_subject[ids, None] + self._as_object[ids])
        for (first, second), key in np.ndenumerate(self._keys(ids)):
            counts[first, second, 0] += self._unrelated[int(key)]
            for predicate, count in self._related.get(int(key), {}).items():
                counts[first, second, predicate] += count
        return _shares(counts)

    def predict_relations(self, graph: SceneGraph) -> SceneGraph:
        """Return the graph's objects with the table's best triplets in place of its own."""
        pairs = np.argwhere(~np.eye(len(graph.boxes), dtype=bool))
        shares = self.probabilities(graph.labels)[pairs[:, 0], pairs[:, 1], 1:]
        related = replace(
            graph,
            pairs=pairs,
            predicates=names(self._vocabulary.predicates)[shares.argmax(1)],
            relation_scores=shares.max(1).astype(np.float32),
            ranks=None,
            extras=None,
        )
        return related.select_relations(related.best_first(max(_KS)))

    def _ids(self, labels: Iterable[str]) -> NDArray[np.int64]:
        """Return the labels' ids. One that training lacks gets the background's, with no counts."""
        return np.array([self._vocabulary.object_ids.get(name, 0) for name in labels], np.int64)

    def _keys(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        return ids[:, None] * self._vocabulary.num_classes + ids


def _shares(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    return counts / counts.sum(-1, keepdims=True)


@dataclass(frozen=True)
class Estimate:
    """A metric or a difference, with its 95% interval if there are images enough for one."""

    value: float
    low: float | None = None
    high: float | None = None


Rows = dict[str, dict[str, Estimate]]  # by model, then by metric


@dataclass(frozen=True)
class Verdict:
    """The metrics of a model and its baselines on one test set, and what they show."""

    photos: int  # the number of test images; verdict.json has this key
    sentences: list[str]
    scores: Rows = field(default_factory=dict)
    differences: Rows = field(default_factory=dict)  # this model minus each baseline

    def to_text(self, source: str) -> str:
        if not self.scores:
            return " ".join(self.sentences)
        rows = [[name, *_cells(row, "")] for name, row in self.scores.items()]
        rows += [[f"gain over {name}", *_cells(row, "+")] for name, row in self.differences.items()]
        title = f"{_images(self.photos)} of {source}"
        if any(each.low is not None for each in self.scores[MODEL].values()):
            title += ", with 95% intervals"
        protocol = "sgdet" if self.differences else DETECTION
        table = Table(title, ["", *self.scores[MODEL]], rows, protocol, "vg150")
        # The test's own report counts the predicates that these images lack, as 0.
        notes = ["mR@50 is the mean over the predicates of these images."] * bool(self.differences)
        return "\n".join([as_text(table), *notes, "", *self.sentences])


def write_verdict(
    config: Config, datasets: Datasets, predictions: Sequence[Path], untuned: Untuned | None = None
) -> str:
    """Save the verdict on each test set's `predictions` in the run folder, and return its text."""
    texts, records = [], {}
    for dataset, path in zip(datasets.test, predictions, strict=True):
        logger.info("Comparing the model with its baselines on %s.", dataset.name)
        train, iou = [each.table for each in datasets.train], config.TEST.RELATION.IOU_THRESHOLD
        verdict = compare_with_baselines(dataset.table, train, path, untuned, iou_threshold=iou)
        texts.append(verdict.to_text(dataset.name))
        records[dataset.name] = asdict(verdict)
    text = "\n\n".join(texts) or (
        "No image was held out, so there is no verdict. For one, fit into another folder with "
        "--hold-out 0.2."
    )
    log_file_only.info("\n%s", text)
    folder = Path(config.OUTPUT_DIR)
    write_text(folder / "verdict.txt", text + "\n")
    record = {"format_version": 1, "test_sets": records}
    write_text(folder / "verdict.json", json.dumps(record, indent=1) + "\n")
    return f"\n{text}"


def compare_with_baselines(
    truth: GraphTable,
    train: Sequence[GraphTable],
    predictions: Graphs,
    untuned: Untuned | None = None,
    *,
    iou_threshold: float = 0.5,
) -> Verdict:
    """Return the verdict on SGDet `predictions`. They are read twice, so give no iterator."""
    related = int(np.count_nonzero(truth.counts("pairs")))
    images = related or int(np.count_nonzero(truth.counts("boxes")))
    if not images:
        return Verdict(0, ["No test image has an object, so there is no verdict. Label them."])
    models: dict[str, Graphs] = {}
    if related:
        models[FREQUENCY] = map(FrequencyTable(train).predict_relations, opened(predictions))
        if untuned is not None:
            models[UNTUNED] = list(untuned(truth))
    models[MODEL] = predictions
    scorer = Scorer(
        iter(truth),  # without its vocabulary, so that mR is over the predicates that occur
        "sgdet" if related else DETECTION,
        ks=_KS,
        iou_threshold=iou_threshold,
        without=[name for name in METRICS if is_plugged_in(METRICS[name])],
    )
    with _without_scoring_warnings():
        scores, gains = _gains(scorer, models, has_intervals=images > 1)
    rows = {name: gains[name, _NOTHING] for name in reversed(models)}
    differences = {name: gains[MODEL, name] for name in rows if name != MODEL}
    if related:
        sentences = [_finding(differences, images), _advice(differences, images, scores[MODEL])]
    else:
        sentences = ["No test image has a relation, so there is no verdict. Label some."]
    return Verdict(images, sentences, rows, differences)


def _gains(
    scorer: Scorer, models: Mapping[str, Graphs], *, has_intervals: bool
) -> tuple[Mapping[str, Scores], dict[tuple[str, str], dict[str, Estimate]]]:
    """Return the scores, and by (model, baseline) the differences in each metric.

    A model's own interval is that of its gain over one that predicts nothing.
    """
    models = {_NOTHING: map(SceneGraph.empty, scorer.truth.ids), **models}
    ends = {}
    if has_intervals:
        comparison = compare(scorer, models, Bootstrap())
        scores = comparison.scores
        for each in comparison.differences:
            low = max(each.low, 0.0) if each.baseline == _NOTHING else each.low
            ends[each.model, each.baseline, each.metric] = low, each.high
    else:
        scores = {name: scorer.run(graphs).compute() for name, graphs in models.items()}
    return scores, {
        (model, baseline): {
            key: Estimate(own[key] - other[key], *ends.get((model, baseline, key), ()))
            for key in _METRICS
            if key in own
        }
        for model, own in scores.items()
        for baseline, other in scores.items()
    }


@contextmanager
def _without_scoring_warnings() -> Iterator[None]:
    """Silence the scorer's warnings, which are about external files."""
    scoring = logging.getLogger("sgg.evaluation")
    level = scoring.level
    scoring.setLevel(logging.ERROR)
    try:
        yield
    finally:
        scoring.setLevel(level)


def _standing(gain: Estimate, images: int) -> str:
    # A handful of images can agree by chance, which leaves an interval of no width.
    if images < RARE_BELOW or gain.low is None or gain.high is None:
        return _UNPROVEN
    return _BETTER if gain.low > 0 else _WORSE if gain.high < 0 else _UNPROVEN


def _finding(differences: Rows, images: int) -> str:
    plain, mean = (
        ", and ".join(
            f"{_standing(row[key], images)} the {name}" for name, row in differences.items()
        )
        for key in ("R@50", "mR@50")
    )
    if plain == mean:
        return f"By R@50 and mR@50, this model is {plain}."
    return f"By R@50, this model is {plain}; by mR@50, it is {mean}."


def _advice(differences: Rows, images: int, scores: Scores) -> str:
    outcomes = scores["outcomes"]
    total = sum(outcomes.values())
    found = total - sum(outcomes[each.key] for each in _UNDETECTED)
    standings = {_standing(row["R@50"], images) for row in differences.values()}
    steps = []
    if found < total / 2:
        steps.append(
            f"the detector finds both objects in {found:,} of the {total:,} ground-truth "
            "relations, so label more boxes or try another detector"
        )
    if images < FEW_IMAGES:
        steps.append(
            f"with relations in only {_images(images)}, the result is less sure than it looks, so "
            f"label more until {FEW_IMAGES} are tested"
        )
    if not steps and standings != {_BETTER}:
        steps.append("label more relations, or fit into another folder with more --epochs")
    advice = "; ".join(steps) or "try it on new images, and label those that it gets wrong"
    return f"{advice[0].upper()}{advice[1:]}."


def _images(count: int) -> str:
    return f"{count:,} test image{'s' * (count != 1)}"


def _cells(row: Mapping[str, Estimate], sign: str) -> Iterator[Cell]:
    for each in row.values():
        text = f"{100 * each.value:{sign}.1f}"
        if each.low is not None and each.high is not None:
            text += f" [{100 * each.low:.1f}, {100 * each.high:.1f}]"
        yield FormattedCell(text, each.value, in_percent=True)
