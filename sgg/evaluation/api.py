"""`score` and `Scorer`: scoring a stream of predictions against ground truth held in memory."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from sgg.evaluation.evaluator import Evaluator, Scores
from sgg.evaluation.input_checks import SanityChecker
from sgg.evaluation.inputs import (
    Graphs,
    as_predictions,
    load_truth,
    name_of,
    opened,
    prediction_batches,
    renamed,
    repeated_id,
)
from sgg.evaluation.matching import OPEN_IMAGES_TRIPLETS, Matches
from sgg.evaluation.rules import DEFAULT_KS, DETECTION, TRACKING, Rules, UnknownNames
from sgg.evaluation.zero_shot import ZeroShot, read_zero_shot
from sgg.formats.api import GraphSource
from sgg.formats.base import ReadOptions
from sgg.formats.joins import JoinCheck
from sgg.formats.records import clean_name
from sgg.formats.table import GraphTable
from sgg.formats.vocabulary_file import read_vocabulary
from sgg.io.text import UTF8
from sgg.structures.errors import ConfigError, DataError, suggest
from sgg.structures.graph import SceneGraph
from sgg.structures.packed import NOTHING, PackedGraphs
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

Watcher = Callable[[Matches], None]  # is called with each batch of images
Choice = TypeVar("Choice", bound=StrEnum)


def score(truth: Graphs, predictions: Graphs, protocol: str, **options: Any) -> Scores:
    """Evaluate predictions against the ground truth.

    Images are joined by id. The protocol "tracking" joins them by video and frame, and takes only
    the options `iou_threshold`, `labels`, `rename` and `pred_encoding`.

    Args:
        truth: the ground truth: a path, the result of `sgg.read`, or any iterable of graphs.
        predictions: the predictions, in any of those forms. They may come in any order, and are
            iterated once.
        protocol: "predcls", "sgcls", "sgdet", "detection" for objects alone, or "tracking".

    Keyword Args:
        rules (str): the matching rules: "vg150" (the default), "strict", "vrd" or "openimages".
        ks (Iterable[int]): the values of K in R@K. The default is 20, 50 and 100.
        train (str | Path | Iterable[SceneGraph]): the training set. It defines the zero-shot
            triplets, and which predicates are head, body and tail.
        zero_shot (str | Path): a file of zero-shot triplets, to use in place of those from `train`.
        vocabulary (Vocabulary | str | Path): the class names, or their file. The default is the
            names that the ground truth declares, or else those that it uses.
        iou_threshold (float): the minimum IoU of a match. The default is 0.5.
        without (Iterable[str]): the registered names of metrics to skip, such as "mAP50".
        test_size (tuple[int, int]): the shorter side and the maximum side to which the images of
            a custom_prediction.json were resized. The default is 600 and 1000.
        rename (Mapping[str, str]): maps predicted labels and predicates to the ground truth's.
        unknown_names (str): whether a predicted name outside a declared vocabulary is an "error"
            (the default), or counts as "wrong".
        pred_encoding (str): the text encoding of the predictions' file.
        labels (Iterable[str]): for "tracking", the only labels to score.

    Returns:
        A mapping from names to metrics as fractions, such as `scores["R@50"]`, and to tables of
            details, such as `scores["per_predicate"]`.

    Raises:
        ConfigError: the protocol or an option is invalid.
        DataError: a file is malformed, an id is unknown or repeated, a name is outside a declared
            vocabulary, or the ground truth has no relations.
    """
    if protocol == TRACKING:
        from sgg.evaluation.tracking.api import score_tracks  # SciPy is slow to import

        return score_tracks(truth, predictions, **options)
    return Scorer(truth, protocol, **options).run(predictions).compute()


class Scorer:
    """Scores any number of models against one ground truth. `score` explains the arguments."""

    def __init__(
        self,
        truth: Graphs,
        protocol: str,
        *,
        rules: str = Rules.VG150,
        ks: Iterable[int] = DEFAULT_KS,
        train: Graphs | None = None,
        zero_shot: ZeroShot | str | Path | None = None,
        vocabulary: Vocabulary | str | Path | None = None,
        iou_threshold: float = 0.5,
        without: Iterable[str] = (),
        test_size: tuple[int, int] | None = None,
        rename: Mapping[str, str] | None = None,
        unknown_names: str = UnknownNames.ERROR,
        pred_encoding: str | None = None,
    ) -> None:
        others = DETECTION, TRACKING
        self._protocol = None if protocol == DETECTION else _chosen(Protocol, protocol, *others)
        self._reading = {"test_size": test_size, "encoding": pred_encoding}
        self._renames = {clean_name(old): clean_name(new) for old, new in (rename or {}).items()}
        self._refuses_names = _chosen(UnknownNames, unknown_names) is UnknownNames.ERROR
        self._options: dict[str, Any] = {
            "rules": _chosen(Rules, rules),
            "ks": tuple(ks),
            "iou_threshold": iou_threshold,
            "without": (without,) if isinstance(without, str) else tuple(without),
        }
        if test_size is not None:
            ReadOptions(test_size=test_size)  # refuses a bad one before the ground truth is read
        if isinstance(vocabulary, str | Path):
            vocabulary = read_vocabulary(vocabulary)
        truth = opened(truth)
        self.truth = load_truth(truth, vocabulary)
        self._trained_names: frozenset[str] = frozenset()
        if train is not None:
            self._read_training_set(opened(train))
        if isinstance(zero_shot, str | Path):
            encoding = truth.options.encoding if isinstance(truth, GraphSource) else UTF8
            zero_shot = read_zero_shot(
                zero_shot, self.truth.vocabulary, closed=self.truth.is_closed, encoding=encoding
            )
        if zero_shot is not None:
            self._options["zero_shot"] = zero_shot
        self.setup = self.evaluator().setup
        if self._protocol is not None and not len(self.truth.graphs.pairs):
            raise DataError(
                f"{self.truth.graphs.source}: has no relations, so there is no recall to measure. "
                f"Name the ground truth first, or score objects alone with --protocol {DETECTION}."
            )

    def run(self, predictions: Graphs, watchers: Sequence[Watcher] = ()) -> Evaluator:
        """Return an evaluator that has seen every image. A missing prediction scores zero."""
        evaluator = self.evaluator()
        closed = self.truth.is_closed
        checker = SanityChecker(
            self.setup, closed=closed, harmless=self._trained_names, refuses=self._refuses_names
        )
        try:
            for truth, predicted, answered in self._joined(opened(predictions, **self._reading)):
                matches = evaluator.update_many(truth, predicted, np.full(len(truth), not answered))
                if answered:
                    checker.watch(truth, predicted)
                for watcher in watchers:
                    watcher(matches)
        finally:
            checker.warn()
        return evaluator

    def evaluator(self) -> Evaluator:
        """Return an empty evaluator with these settings."""
        return Evaluator(self.truth.vocabulary, self._protocol, **self._options)

    def _read_training_set(self, train: Iterable[SceneGraph]) -> None:
        """Take the seen triplets and the predicates' counts from the training set."""
        table = train.table() if isinstance(train, GraphSource) else train
        table = table if isinstance(table, GraphTable) else GraphTable.of_graphs(table)
        name, names = name_of(train, "the training set"), table.vocabulary
        if not (triplets := table.triplets()):
            raise DataError(
                f"{name}: has no relations, so it cannot say what was seen in training."
            )
        known = self.truth.vocabulary
        if not any(
            {s, o} <= known.object_ids.keys() and p in known.predicate_ids for s, p, o in triplets
        ):
            logger.warning(
                "%s: none of its triplets is made of the ground truth's names, so every relation "
                "is zero-shot. Check that it is the right file, and its spelling and letter case.",
                name,
            )
        self._options["train_counts"] = dict(table.name_counts("predicates"))
        self._options["zero_shot"] = ZeroShot.unseen_in(triplets, name)
        if not self.truth.is_closed:
            self._trained_names = frozenset(names.objects + names.predicates)

    def _joined(
        self, predictions: Iterable[SceneGraph]
    ) -> Iterator[tuple[PackedGraphs, PackedGraphs, bool]]:
        """Yield batches of ground truth with their predictions, then the images that have none."""
        keep = self.setup.ks[-1]
        if self.setup.rules is Rules.OPENIMAGES:
            # Its triplets are among the predicates of as many pairs.
            keep = OPEN_IMAGES_TRIPLETS * len(self.truth.vocabulary.predicates)
        lines: dict[int, int | None] = {}
        name = name_of(predictions, "the predictions")
        check = JoinCheck(self.truth.index, self.truth.graphs.source, name)
        with as_predictions():
            batches = prediction_batches(predictions, self.truth, keep=keep)
            for batch in renamed(batches, self._renames, name) if self._renames else batches:
                rows = self.truth.rows_of(batch)
                for image, (row, info) in enumerate(zip(rows, batch.images, strict=True)):
                    if row in lines:
                        raise repeated_id(batch, image, lines[row])
                    lines[row] = info.line
                    check.photos(info.id, row, info.image)
                yield self.truth.graphs.select(rows), batch, True
        check.warn()
        if rows := [row for row in range(len(self.truth)) if row not in lines]:
            truth = self.truth.graphs.select(rows)
            logger.warning(
                "%s: has no prediction for %s of the %s images, the first being %s. All that is "
                "in them counts as missed.",
                name,
                f"{len(rows):,}",
                f"{len(self.truth):,}",
                truth.images[0].id,
            )
            yield truth, PackedGraphs.of_graphs([NOTHING] * len(rows), "", truth.name_index), False


def _chosen(cls: type[Choice], name: str, *others: str) -> Choice:
    choices = [*map(str, cls), *others]
    if name not in choices:
        noun = re.sub(r"\B(?=[A-Z])", " ", cls.__name__).lower().removesuffix("s")
        raise ConfigError(
            f"{name!r} is not among the {noun} choices."
            f"{suggest(str(name), choices)} Choose {', '.join(choices)}."
        )
    return cls(name)
