"""The training loop, which is the same for every task."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn

from sgg.checkpoints.file import Checkpoint
from sgg.engine.checkpointer import Checkpointer
from sgg.engine.logger import TimeLeft, TrainLogger
from sgg.engine.solver import Schedule
from sgg.engine.step import StepResult, TrainStep
from sgg.engine.task import Task
from sgg.ops.permutation import derive_seed
from sgg.runtime.devices import friendly_oom, prefetch_to_device
from sgg.runtime.distributed import synchronise_batch_norms
from sgg.structures.errors import CheckpointError, PhotoError, ResourceError, Stopped, TrainingError

logger = logging.getLogger(__name__)

_MAX_SKIPPED_STEPS = 10
_MAX_SKIPPED_LAST_STEPS = 3


class Trainer:
    """Trains a task's model up to SOLVER.MAX_ITER, validating and saving on the way.

    Args:
        task: gives the batches, the validation and the `SOLVER` settings.
        model: the task's model, on its device.
        template: the final checkpoint, without the weights and the training state.
        resumed: the checkpoint to resume from, if any.
    """

    def __init__(
        self, task: Task[Any], model: nn.Module, template: Checkpoint, resumed: Checkpoint | None
    ) -> None:
        solver, world, folder = task.solver, task.world, template.path.parent
        self.task, self._solver, self._world = task, solver, world
        if task.config.MODEL.SYNC_BATCH_NORM and world.size > 1:
            synchronise_batch_norms(model)
        optimizer = task.build_optimizer(model)
        self.schedule = Schedule(solver, lag=task.schedule_lag)
        self.train_step = TrainStep(model, optimizer, task.precision, world, task.grad_clip)
        self.checkpointer = Checkpointer(
            folder, template, self.train_step, self.schedule, world, solver.KEEP_CHECKPOINTS
        )
        if resumed is not None:
            self.checkpointer.resume(resumed)
        self._progress, self._signal = self.checkpointer.progress, 0
        done, val_steps = self._progress.step, task.val_images / solver.IMS_PER_BATCH
        left = TimeLeft(solver.MAX_ITER, task.cache_filling_steps, solver.VAL_PERIOD, val_steps)
        self._log = TrainLogger(folder if world.is_main else None, done, left, solver.LOG_PERIOD)
        # A finished run would only validate on the images that it is about to test on.
        is_useful = done < solver.MAX_ITER or not task.validates_on_test_set
        self._validates = task.val_images > 0 and is_useful

    def run(self) -> None:
        """Train, and save the final checkpoint.

        Raises:
            Stopped: on SIGTERM or Ctrl-C, after saving.
            TrainingError: if training diverges, or validation lacks the task's `best_metric`.
        """
        progress = self._progress
        if self._validates and self.task.validates_on_test_set:
            logger.info(
                "There is no validation split, so validation watches %d test images. It decides "
                "nothing: not the learning rate, when to stop, or which checkpoint is kept.",
                self.task.val_images,
            )
        with self._log.running(progress.validated):
            if self._validates and self._solver.PRE_VAL and progress.step == 0:
                self._validate()
            with self._deferring_signals():
                with friendly_oom(self.task.memory_hint):
                    self._train()
                if progress.bad_in_a_row >= _MAX_SKIPPED_LAST_STEPS:
                    raise self._diverged(f"the last {progress.bad_in_a_row} steps were skipped.")
                self.checkpointer.save_final()
                if any(self._world.gather(self._signal)):
                    raise self._stopped()
            self._log.plot()

    def _train(self) -> None:
        progress = self._progress
        self._between_steps(stop=False)
        with closing(self.task.batches(progress.step)) as batches:
            inputs = prefetch_to_device(batches, self.task.precision.device)
            while progress.step < self._solver.MAX_ITER and not self.schedule.is_exhausted:
                started = time.monotonic()
                with self._saving_on_failure():
                    image_ids, micro_batches = next(inputs)
                waited, lr = time.monotonic() - started, self.schedule.lr(progress.step + 1)
                result = self._step(image_ids, micro_batches, lr)
                self._log.step(progress.step, result, lr, waited, progress.skipped)
                self._between_steps(stop=result.stop)
        if self.schedule.is_exhausted:
            logger.info("Stopping at step %d: validation no longer improves.", progress.step)

    def _step(self, image_ids: list[str], micro_batches: list[Any], lr: float) -> StepResult:
        progress = self._progress
        torch.manual_seed(derive_seed(self.task.config.SEED, progress.step + 1, self._world.rank))
        self.train_step.model.train()
        result = self.train_step(micro_batches, lr, stop=bool(self._signal))
        progress.step += 1
        if not result.non_finite:
            self.checkpointer.note_good_step()
            return result

        progress.skipped += 1
        if not self.train_step.is_scaler_overflow(result):
            progress.bad_in_a_row += 1
        cause = f"{', '.join(result.non_finite)} not finite on images {', '.join(image_ids)}"
        if progress.bad_in_a_row >= _MAX_SKIPPED_STEPS:
            raise self._diverged(
                f"{_MAX_SKIPPED_STEPS} steps in a row were skipped. Step {progress.step}: {cause}."
            )
        logger.warning("Skipped step %d: %s.", progress.step, cause)
        return result

    def _between_steps(self, *, stop: bool) -> None:
        """Save, validate and stop, as due. A failed validation loses no step, and is repeated."""
        progress = self._progress
        if self._is_due(self.checkpointer.saved_step, self._solver.CHECKPOINT_PERIOD):
            self.checkpointer.save_numbered()
        if (
            self._validates
            and self._is_due(progress.validated, self._solver.VAL_PERIOD)
            and not stop
        ):
            try:
                with self._saving_on_failure():
                    metrics = self._validate()
            except CheckpointError as error:
                raise self._diverged(str(error)) from error
            if metrics is None:
                stop = True
            else:
                progress.validated = progress.step
                if not self.task.validates_on_test_set:
                    self.schedule.observe(metrics[self.task.best_metric])
                    self.checkpointer.save_if_best(metrics[self.task.best_metric])
        if stop:
            self.checkpointer.save_numbered()
            raise self._stopped()

    def _is_due(self, last: int, period: int) -> bool:
        """Return whether periodic work is due. After a skipped step, it waits for a good one."""
        return self._progress.step // period > last // period and not self._progress.bad_in_a_row

    def _validate(self) -> dict[str, float] | None:
        """Return the task's metrics, or None if a signal came meanwhile."""
        task, step = self.task, self._progress.step
        metrics = task.validate(step, lambda: bool(self._signal), self._log.heartbeat)
        if metrics is None:
            return None
        if math.isnan(metrics.get(task.best_metric, math.nan)) and not task.validates_on_test_set:
            raise TrainingError(
                f"Validation after step {step} gave no {task.best_metric}, which picks the best "
                "checkpoint and drives the schedule. Name a DATASETS.VAL that has ground truth "
                "for it, or set SOLVER.TO_VAL False."
            )
        self._log.validation(step, metrics)
        return metrics

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (PhotoError, ResourceError, TrainingError):
            if self._world.size == 1:  # saving is collective, and the others have not failed
                self.checkpointer.save_numbered()
            raise

    @contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """Record SIGTERM and Ctrl-C, so that the run saves before it stops."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            yield

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if self._signal == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self._signal = number

    def _stopped(self) -> Stopped:
        step = self._progress.step
        logger.warning("Stopped after step %d. Run the same command to resume.", step)
        return Stopped(self._signal or signal.SIGTERM)

    def _diverged(self, cause: str) -> TrainingError:
        kept = self.checkpointer.roll_back()
        return TrainingError(
            f"Training has diverged: {cause} "
            + (f"The last good checkpoint is {kept}. " if kept else "")
            + "Lower SOLVER.BASE_LR (with SOLVER.UPDATE_SCHEDULE_DURING_LOAD True to resume), or "
            "check those images."
        )
