"""The one training loop, for detectors and relation models alike."""

import logging
import math
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch

from sgg.checkpoints.file import Checkpoint
from sgg.config.build.datasets import Dataset, Datasets
from sgg.engine.checkpointer import Checkpointer
from sgg.engine.logger import TimeLeft, TrainLogger, log_file_only
from sgg.engine.solver import Schedule, build_optimizer
from sgg.engine.step import Outcome, TrainStep
from sgg.evaluation.evaluator import Scores
from sgg.evaluation.reporting.text import original_report
from sgg.ops.permutation import derive_seed
from sgg.runtime.cuda_prefetch import uploading
from sgg.runtime.devices import friendly_oom
from sgg.runtime.signals import StopRequest, deferring_signals
from sgg.structures.errors import CheckpointError, PhotoError, Stopped, TrainingError
from sgg.tasks.scene_graph.detector_cache import check_cached_training
from sgg.tasks.scene_graph.eval_loop import EvalLoop
from sgg.tasks.scene_graph.train_loader import StepInput, TrainLoader

logger = logging.getLogger(__name__)

MOST_BAD_STEPS = 10
_MOST_BAD_LAST_STEPS = 3
_MOST_WATCHED = 500  # images of a test set
_BRIEF_METRICS = ("R@20", "R@50", "mAP50")
_MEMORY_CURE = (
    "Raise SOLVER.ACCUMULATION_STEPS, which keeps the batch size, or lower SOLVER.IMS_PER_BATCH, "
    "INPUT.MIN_SIZE_TRAIN or the BATCH_SIZE_PER_IMAGE of the head. On a GPU, set DTYPE float16."
)


class Trainer:
    """The training loop, with its validations and checkpoints.

    With `watch`, a validation is one line, and the test set stands in for a missing validation
    set. Its scores are only shown: they reach neither the schedule nor the best checkpoint.
    """

    def __init__(
        self, eval_loop: EvalLoop, datasets: Datasets, template: Checkpoint, *, watch: bool = False
    ) -> None:
        self._eval_loop, self._datasets = eval_loop, datasets
        config, model = eval_loop.config, eval_loop.model
        check_cached_training(config, model.protocol)
        self._solver, self._world = config.SOLVER, eval_loop.world
        self._is_brief = watch
        self._val = datasets.val if config.SOLVER.TO_VAL else []
        self._only_watches = watch and config.SOLVER.TO_VAL and not self._val
        if self._only_watches:
            self._val = [replace(each, table=each.table[:_MOST_WATCHED]) for each in datasets.test]
        relations = model.protocol is not None
        self._score_name = "R@100" if relations else "mAP50"
        self._schedule = Schedule(config.SOLVER, lag=int(relations))
        self._train_step = TrainStep(
            model,
            build_optimizer(model, config.SOLVER),
            eval_loop.precision,
            eval_loop.world,
            clip=config.SOLVER["GRAD_NORM_CLIP" if relations else "DETECTOR_GRAD_NORM_CLIP"],
        )
        self._checkpointer = Checkpointer(eval_loop, template, self._schedule, self._train_step)

    def resume(self, checkpoint: Checkpoint) -> None:
        self._checkpointer.resume(checkpoint)

    def run(self) -> None:
        solver, progress = self._solver, self._checkpointer.progress
        folder = Path(self._eval_loop.config.OUTPUT_DIR) if self._world.is_main else None
        monitor = TrainLogger(folder, progress.step, self._time_left(), solver.LOG_PERIOD)
        if self._only_watches and progress.step >= solver.MAX_ITER:
            self._val = []  # all that is left is the test, on the same images
        if self._only_watches and self._val:
            logger.info(
                "There is no validation split, so validation watches %d test images. It decides "
                "nothing: not the learning rate, when to stop, or which checkpoint is kept.",
                sum(len(dataset.table) for dataset in self._val),
            )
        with monitor.running(progress.validated):
            if self._val and solver.PRE_VAL and progress.step == 0:
                self._validate(monitor, StopRequest())
            with deferring_signals() as request:
                with friendly_oom(_MEMORY_CURE):
                    self._train(monitor, request)
                if progress.bad_in_a_row >= _MOST_BAD_LAST_STEPS:
                    raise self._diverged(f"the last {progress.bad_in_a_row} steps were skipped.")
                self._checkpointer.save_final()
                if any(self._world.gather(request())):
                    raise self._stopped(request)
            monitor.plot()

    def _time_left(self) -> TimeLeft:
        solver, model = self._solver, self._eval_loop.model
        epoch, validation = (
            sum(len(dataset.table) for dataset in datasets) / solver.IMS_PER_BATCH
            for datasets in (self._datasets.train, self._val)
        )
        caches = self._eval_loop.config.CACHE.DIR and model.protocol and model.needs_pixels
        filled = math.ceil(epoch) if caches else 0
        return TimeLeft(solver.MAX_ITER, filled, solver.VAL_PERIOD, validation)

    def _train(self, monitor: TrainLogger, request: StopRequest) -> None:
        eval_loop, progress = self._eval_loop, self._checkpointer.progress
        train_loader = TrainLoader(
            eval_loop.config, self._datasets.train, eval_loop.model, self._world
        )
        self._between_steps(monitor, request, stop=False)
        with closing(train_loader.steps(progress.step, self._solver.MAX_ITER)) as loaded:
            inputs = uploading(((s.image_ids, s.parts) for s in loaded), eval_loop.precision.device)
            while progress.step < self._solver.MAX_ITER and not self._schedule.is_exhausted:
                asked = time.monotonic()
                with self._saving_on_failure():
                    image_ids, parts = next(inputs)
                waited, rate = time.monotonic() - asked, self._schedule.rate(progress.step + 1)
                outcome = self._step(StepInput(parts, image_ids), rate, stop=request())
                monitor.step(progress.step, outcome, rate, waited, progress.skipped)
                self._between_steps(monitor, request, stop=outcome.stop)
        if self._schedule.is_exhausted:
            logger.info("Stopping at step %d: validation no longer improves.", progress.step)

    def _step(self, given: StepInput, rate: float, *, stop: bool) -> Outcome:
        progress, scaler = self._checkpointer.progress, self._train_step.scaler
        torch.manual_seed(
            derive_seed(self._eval_loop.config.SEED, progress.step + 1, self._world.rank)
        )
        self._eval_loop.model.train()
        outcome = self._train_step(given.parts, rate, stop=stop)
        progress.step += 1
        if not outcome.non_finite:
            self._checkpointer.note_good_step()
            return outcome

        progress.skipped += 1
        # A scaler finds its scale by overflowing, which is no sign of divergence.
        if not (outcome.only_gradient_failed and scaler.is_enabled() and scaler.get_scale() >= 1):
            progress.bad_in_a_row += 1
        fault = f"{', '.join(outcome.non_finite)} not finite on images {', '.join(given.image_ids)}"
        if progress.bad_in_a_row >= MOST_BAD_STEPS:
            raise self._diverged(
                f"{MOST_BAD_STEPS} steps in a row were skipped. Step {progress.step}: {fault}."
            )
        logger.warning("Skipped step %d: %s.", progress.step, fault)
        return outcome

    def _between_steps(self, monitor: TrainLogger, request: StopRequest, *, stop: bool) -> None:
        """Saving comes first, so a failed validation loses no step; resuming repeats it."""
        solver, progress = self._solver, self._checkpointer.progress
        if self._is_due(self._checkpointer.saved_step, solver.CHECKPOINT_PERIOD):
            self._checkpointer.save_numbered()
        if self._val and self._is_due(progress.validated, solver.VAL_PERIOD) and not stop:
            try:
                with self._saving_on_failure():
                    score = self._validate(monitor, request)
            except CheckpointError as error:
                raise self._diverged(str(error)) from error
            if score is None:
                stop = True
            elif self._only_watches:
                progress.validated = progress.step
            else:
                self._schedule.observe(score)
                self._checkpointer.note_score(score)
        if stop:
            self._checkpointer.save_numbered()
            raise self._stopped(request)

    def _is_due(self, last: int, period: int) -> bool:
        """Work that falls on a skipped step waits for the next good one."""
        return (
            self._checkpointer.progress.step // period > last // period
            and not self._checkpointer.progress.bad_in_a_row
        )

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (PhotoError, TrainingError):
            if self._world.size == 1:  # otherwise the others are elsewhere, and cannot join in
                self._checkpointer.save_numbered()
            raise

    def _stopped(self, request: StopRequest) -> Stopped:
        step = self._checkpointer.progress.step
        logger.warning("Stopped after step %d. The same command goes on from there.", step)
        return Stopped(request.signal_number or signal.SIGTERM)

    def _validate(self, monitor: TrainLogger, request: StopRequest) -> float | None:
        """Return the mean score over the validation sets, or None if asked to stop meanwhile."""
        figures: list[dict[str, float]] = []
        for dataset in self._val:
            zero_shot = self._datasets.zero_shot(dataset, self._eval_loop.model.vocabulary)
            scores = self._eval_loop.score(
                dataset, zero_shot, interrupted=request, heartbeat=monitor.heartbeat
            )
            if scores is None:
                return None
            self._log_validation(dataset, scores)
            figures.append(scores.metrics)
        means = _means(figures)
        monitor.validation(self._checkpointer.progress.step, means)
        return means.get(self._score_name, 0.0)

    def _log_validation(self, dataset: Dataset, scores: Scores) -> None:
        step = self._checkpointer.progress.step
        if not self._only_watches:
            (log_file_only if self._is_brief else logger).info(
                "Validation on %s after step %d:%s", dataset.source, step, original_report(scores)
            )
        if self._is_brief:
            shown = [f"{key} {100 * scores[key]:.1f}%" for key in _BRIEF_METRICS if key in scores]
            logger.info(
                "Validation at step %d/%d on %s: %s.",
                *(
                    step,
                    self._solver.MAX_ITER,
                    dataset.name,
                    ", ".join(shown) or "nothing to score",
                ),
            )

    def _diverged(self, how: str) -> TrainingError:
        kept = self._checkpointer.fall_back()
        return TrainingError(
            f"Training has diverged: {how} "
            + (f"The last good checkpoint is {kept}. " if kept else "")
            + "Lower SOLVER.BASE_LR (with SOLVER.UPDATE_SCHEDULE_DURING_LOAD True to go on), or "
            "check those images."
        )


def _means(figures: Sequence[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for each in figures for name in each)
    return {name: fmean(each[name] for each in figures if name in each) for name in names}
