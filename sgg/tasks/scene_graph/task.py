"""The two scene-graph tasks: training and testing a detector, and a relation model."""

import json
import logging
import math
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from sgg.checkpoints.file import Checkpoint
from sgg.checkpoints.finetune import initialise, resolve_init_weights
from sgg.checkpoints.load_model import load_model, merge_checkpoint_config, to_device
from sgg.checkpoints.remap import vocabulary_of
from sgg.checkpoints.state_dict import load_weights
from sgg.config.build.datasets import Dataset, Datasets, require_known_names
from sgg.config.build.detector import DETECTOR_CKPT, needs_detector
from sgg.config.build.model import build_model, validate_config
from sgg.config.build.unused import warn_of_unused_settings
from sgg.config.load import Config
from sgg.engine.logger import Heartbeat, log_file_only
from sgg.engine.solver import build_optimizer, weight_copies
from sgg.engine.task import TASKS, Report, StepInput, Task
from sgg.evaluation.reporting.coco_summary import coco_summary
from sgg.evaluation.reporting.text import notes, original_report
from sgg.formats.api import read
from sgg.io.atomic import remove, write_text
from sgg.io.guard import is_input
from sgg.models.base import Model
from sgg.models.detectors.precomputed import PrecomputedDetections
from sgg.models.optimize import optimize_for_cpu
from sgg.models.relation.model import RelationModel
from sgg.ops.dispatch import use_native
from sgg.runtime.devices import resolve_device
from sgg.runtime.memory import build_to_fit
from sgg.structures.batch import Batch
from sgg.structures.errors import DataError
from sgg.structures.vocabulary import BACKGROUND, Vocabulary
from sgg.tasks.scene_graph.detector_cache import check_cached_training
from sgg.tasks.scene_graph.eval_loop import EvalLoop, write_rescoring_files
from sgg.tasks.scene_graph.resume import (
    check_same_detections,
    check_same_detector,
    detector_digest,
    is_moved_detector,
)
from sgg.tasks.scene_graph.train_loader import TrainLoader

logger = logging.getLogger(__name__)

_MAX_MONITORED_IMAGES = 500  # of a test set
_BRIEF_METRICS = ("R@20", "R@50", "mAP50")


def build_trainable(
    config: Config, vocabulary: Vocabulary, predicate_counts: Sequence[float] | None
) -> Model:
    """Return a model with new weights, or raise a `ResourceError` if it is too large to train."""
    return build_to_fit(
        partial(build_model, config, vocabulary, predicate_counts=predicate_counts),
        resolve_device(config.MODEL.DEVICE),
        copies=weight_copies(config.SOLVER),
        hint=f"The data has {len(vocabulary.objects):,} labels and {len(vocabulary.predicates):,} "
        "predicates. Keep fewer with `sgg data convert --top-objects N --top-predicates N`, or "
        "make the layers narrower, as with MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM.",
    )


class SceneGraphTask(Task[Batch]):
    """What detector and relation training share: the data, the evaluation loop and the reports.

    Args:
        config: the settings.
        test: whether the test follows training.
        tested_later: whether the model learns the test set's class names even without `test`.
        monitor: log each validation in one line. With no validation set, use the test set.
        after_test: called in the first process with the config, the data and each test set's
            file of predictions. The text that it returns is the last report.
    """

    memory_hint = (
        "Raise SOLVER.ACCUMULATION_STEPS, which keeps the batch size, or lower "
        "SOLVER.IMS_PER_BATCH, INPUT.MIN_SIZE_TRAIN or the BATCH_SIZE_PER_IMAGE of the head. On a "
        "GPU, set DTYPE float16."
    )
    scored: tuple[str, str]  # what `best_metric` needs ground truth of, and its table column
    eval_loop: EvalLoop  # holds the model, once that is built or loaded

    def __init__(
        self,
        config: Config,
        *,
        test: bool = True,
        tested_later: bool = False,
        monitor: bool = False,
        after_test: Callable[[Config, Datasets, Sequence[Path]], str] | None = None,
    ) -> None:
        validate_config(config)
        warn_of_unused_settings(config)
        super().__init__(config, test=test)
        self.datasets = Datasets(config)
        self._uses_test_set, self._monitor, self._after_test = (
            test or tested_later,
            monitor,
            after_test,
        )

    @property
    def detector_source(self) -> str:
        """The checkpoint of the frozen detector, if there is one."""
        return ""

    def data_digests(self) -> dict[str, str]:
        return {dataset.name: dataset.table.digest() for dataset in self.datasets.train}

    def build_model(self) -> Model:
        evaluated, datasets = self._open_data(), self.datasets
        has_attributes = bool(datasets.vocabulary().attributes)
        start = resolve_init_weights(self.config, has_attributes=has_attributes)
        self.config, vocabulary = start.config, datasets.vocabulary(*evaluated)
        counts = datasets.predicate_counts(vocabulary)
        model = build_trainable(self.config, vocabulary, counts)
        initialise(model, start, datasets)
        detector, detections = detector_digest(self.detector_source), self._detections_digest(model)
        digests = {"detector": detector, "detections": detections}
        self._stored = {"tasks": start.tasks(), "predicate_counts": counts, "training": digests}
        return self._attach(model, evaluated)

    def harmless_changes(self, checkpoint: Checkpoint, changed: Collection[str]) -> set[str]:
        source = self.config.MODEL.PRETRAINED_DETECTOR_CKPT
        has_moved = DETECTOR_CKPT in changed and is_moved_detector(checkpoint, source)
        return {DETECTOR_CKPT} if has_moved else set()

    def restore_model(self, checkpoint: Checkpoint) -> Model:
        evaluated = self._open_data()
        check_same_detector(checkpoint, self.detector_source)
        self.config = merge_checkpoint_config(self.config, checkpoint.settings, checkpoint.path)
        vocabulary = vocabulary_of(checkpoint, self.config)
        for dataset in self.datasets.train:
            require_known_names(dataset, vocabulary, owner=str(checkpoint.path))
        counts = self.datasets.predicate_counts(vocabulary)
        model = build_trainable(self.config, vocabulary, counts)
        load_weights(model, self.config, checkpoint)
        check_same_detections(checkpoint, detections := self._detections_digest(model))
        digests = {"detector": checkpoint.training.get("detector"), "detections": detections}
        self._stored = {"tasks": checkpoint.tasks, "predicate_counts": counts, "training": digests}
        return self._attach(model, evaluated)

    def load_for_test(self, source: Checkpoint | Path) -> EvalLoop:
        """Load a trained model, and return the loop that evaluates it."""
        self.config, model, precision = load_model(source, self.config)
        self.eval_loop = EvalLoop(self.config, model, precision, self.world)
        return self.eval_loop

    def _detections_digest(self, model: Model) -> str:
        """Return a digest of the precomputed detections that training reads, or "" for none."""
        precomputed = model.detector.setup.precomputed
        if not isinstance(precomputed, PrecomputedDetections) or model.protocol is None:
            return ""
        return precomputed.digest(each.table for each in self.datasets.train)

    def _open_data(self) -> list[Dataset]:
        """Check the training sets, choose the validation sets, and return all that are scored."""
        datasets, validates = self.datasets, self.config.SOLVER.TO_VAL
        self._val = datasets.val if validates else []
        evaluated = [*self._val, *(datasets.test if self._uses_test_set else [])]
        for dataset in datasets.train:
            dataset.check(need_photos=needs_detector(self.config))
        self.validates_on_test_set = self._monitor and validates and not self._val
        if self.validates_on_test_set:
            self._val = [replace(d, table=d.table[:_MAX_MONITORED_IMAGES]) for d in datasets.test]
        self.val_images = sum(len(dataset.table) for dataset in self._val)
        return evaluated

    def _attach(self, model: Model, evaluated: Sequence[Dataset]) -> Model:
        """Move the model to the device, and check the data on which it will be scored."""
        optimize_for_cpu(model, frozen=model.detector.frozen_modules())
        model = to_device(model, self.precision.device)
        self.eval_loop = EvalLoop(self.config, model, self.precision, self.world)
        for dataset in evaluated:
            self.eval_loop.check(dataset)
        if any(tensor.requires_grad for tensor in model.parameters()):
            self._prepare_training(model)
        return model

    def _prepare_training(self, model: Model) -> None:
        """Refuse what would make the training steps useless."""
        what, column = self.scored
        is_scored = any(dataset.table.counts(column).any() for dataset in self._val)
        if self._val and not is_scored and not self.validates_on_test_set:
            raise DataError(
                f"{', '.join(dataset.source for dataset in self._val)}: has no {what}, so "
                f"validation would have no {self.best_metric} to pick the best checkpoint by. "
                "Annotate some, name another DATASETS.VAL, or set SOLVER.TO_VAL False."
            )

    def build_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(model, self.config.SOLVER, self.eval_loop.model.lr_factor)

    def metadata(self) -> dict[str, Any]:
        return {"vocabulary": self.eval_loop.model.vocabulary, **self._stored}

    def describe(self) -> None:
        model, device = self.eval_loop.model, self.precision.device
        objects, predicates = model.vocabulary.objects, model.vocabulary.predicates
        logger.info(
            "Training %s on %d images: %d object classes, %d predicates. %d x %s in %s; "
            "kernels: %s.",
            model.protocol or "a detector",
            sum(len(dataset.table) for dataset in self.datasets.train),
            *(len(objects), len(predicates), self.world.size, device),
            str(self.precision.dtype).removeprefix("torch."),
            "native" if use_native(device) else "reference",
        )
        path = Path(self.config.OUTPUT_DIR, "labels.json")
        if self.world.is_main and not is_input(path):  # the checkpoints hold the names too
            write_text(path, json.dumps(dict(enumerate((BACKGROUND, *objects))), indent=2))

    def batches(self, done: int) -> Generator[StepInput[Batch], None, None]:
        loader = TrainLoader(self.config, self.datasets.train, self.eval_loop.model, self.world)
        return loader.steps(done, self.config.SOLVER.MAX_ITER)

    def validate(
        self, step: int, should_stop: Callable[[], bool], heartbeat: Heartbeat
    ) -> dict[str, float] | None:
        """Return the mean of each metric over the validation sets that have it."""
        metrics: dict[str, list[float]] = {}
        for dataset in self._val:
            zero_shot = self.datasets.zero_shot(dataset, self.eval_loop.model.vocabulary)
            scores = self.eval_loop.score(
                dataset, zero_shot, should_stop=should_stop, heartbeat=heartbeat
            )
            if scores is None:
                return None
            if not self.validates_on_test_set:
                (log_file_only if self._monitor else logger).info(
                    "Validation on %s after step %d:%s",
                    *(dataset.source, step, original_report(scores)),
                )
            if self._monitor:
                shown = ", ".join(f"{k} {scores[k]:.1%}" for k in _BRIEF_METRICS if k in scores)
                logger.info(
                    "Validation at step %d/%d on %s: %s.",
                    *(step, self.config.SOLVER.MAX_ITER, dataset.name, shown or "nothing to score"),
                )
            for name, value in scores.metrics.items():
                metrics.setdefault(name, []).append(value)
        return {name: fmean(values) for name, values in metrics.items()}

    def test(self) -> list[Report]:
        reports = [self.test_on(dataset) for dataset in self.datasets.test]
        if self._after_test is not None and self.world.is_main:
            files = [self._predictions_file(dataset) for dataset in self.datasets.test]
            try:
                reports.append(Report({}, self._after_test(self.config, self.datasets, files)))
            finally:
                for path in [] if self.config.TEST.SAVE_PREDICTIONS else files:
                    path.unlink()
        return reports

    def test_on(self, dataset: Dataset) -> Report:
        """Score the model on one data set, and write the results to `inference/<its name>`."""
        saves, predictions = self.config.TEST.SAVE_PREDICTIONS, self._predictions_file(dataset)
        folder, out = predictions.parent, predictions if saves or self._after_test else None
        zero_shot = self.datasets.zero_shot(dataset, self.eval_loop.model.vocabulary)
        logger.info("Testing on %s (%d images).", dataset.source, len(dataset.table))
        scores = self.eval_loop.score(dataset, zero_shot, out=out)
        assert scores is not None  # nothing stops a test
        if not self.world.is_main:
            return Report(scores, "")

        write_text(folder / "metrics.json", json.dumps(scores.to_dict(), indent=1) + "\n")
        lines = [f"{name}: {value:.4f}" for name, value in scores.plugin_metrics.items()]
        share = "the held-out share of " if dataset.is_held_out else ""
        lines += [f"Ground truth: {share}{dataset.source}.", *self._method()]
        text = self._preamble(dataset, predictions) if saves else ""
        text += original_report(scores) + "\n".join([*lines, *self.caveats(), *notes(scores)])
        log_file_only.info("%s", text)
        if saves:
            command = write_rescoring_files(folder, dataset, scores)
            logger.info("Wrote %s. To make it again:\n%s", folder / "metrics.json", command)
        else:
            if not is_input(earlier := folder / "predictions.jsonl"):
                remove(earlier)  # it would be taken for this test's
            logger.info("Wrote %s.", folder / "metrics.json")
        return Report(scores, text)

    def caveats(self) -> list[str]:
        """Return notes on what limits a comparison of this model's scores with others'."""
        model = self.eval_loop.model
        source = model.detector.setup.detects and model.detector.external_source
        return [*model.notes(), *([f"External detections were used: {source}."] if source else [])]

    def _predictions_file(self, dataset: Dataset) -> Path:
        """Return where a test writes its graphs: a hidden file, if they are not to be saved."""
        name = "predictions.jsonl" if self.config.TEST.SAVE_PREDICTIONS else ".predictions.jsonl"
        return Path(self.config.OUTPUT_DIR, "inference", dataset.name, name)

    def _preamble(self, dataset: Dataset, predictions: Path) -> str:
        """Return the text that comes before the metrics in a report."""
        return ""

    def _method(self) -> list[str]:
        """Return the lines of a report that name the model."""
        return []


@TASKS.register("detection")
class DetectionTask(SceneGraphTask):
    """A detector by itself."""

    best_metric, scored, schedule_lag = "mAP50", ("objects", "boxes"), 0

    @property
    def grad_clip(self) -> float:
        return self.config.SOLVER.DETECTOR_GRAD_NORM_CLIP

    def _preamble(self, dataset: Dataset, predictions: Path) -> str:
        return coco_summary(dataset.table, read(predictions))


@TASKS.register("relation")
class RelationTask(SceneGraphTask):
    """A relation head on a detector, in PredCls, SGCls or SGDet."""

    best_metric, scored = "R@100", ("relations", "pairs")

    @property
    def detector_source(self) -> str:
        return self.config.MODEL.PRETRAINED_DETECTOR_CKPT

    def _prepare_training(self, model: Model) -> None:
        super()._prepare_training(model)
        check_cached_training(self.config, model.protocol)
        if self.config.CACHE.DIR and model.needs_pixels:
            images = sum(len(dataset.table) for dataset in self.datasets.train)
            self.cache_filling_steps = math.ceil(images / self.config.SOLVER.IMS_PER_BATCH)

    def caveats(self) -> list[str]:
        nms = self.config.TEST.RELATION.NMS
        line = f"Relation NMS at IoU {nms:g}: compare only with results that use it too."
        return [*super().caveats(), *([line] if nms else [])]

    def _method(self) -> list[str]:
        model, head = self.eval_loop.model, self.config.MODEL.ROI_RELATION_HEAD
        assert isinstance(model, RelationModel)
        context = head.CAUSAL.CONTEXT_LAYER
        shown = head.PREDICTOR == "CausalAnalysisPredictor" and context != "motifs"
        return [
            f"Model: {head.PREDICTOR}{f' ({context})' * shown}, effect {head.CAUSAL.EFFECT_TYPE}.",
            f"Debiasing: {model.debiasing.describe()}.",
        ]


def implied_task(config: Config) -> type[SceneGraphTask]:
    """Return the task that `MODEL.RELATION_ON` implies."""
    return RelationTask if config.MODEL.RELATION_ON else DetectionTask
