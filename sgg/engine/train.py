"""A whole training run of any task: check everything, start or resume, train, then test."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sgg.checkpoints.file import Checkpoint, write_checkpoint
from sgg.checkpoints.resolve import FINAL, POINTER
from sgg.config.load import Config
from sgg.config.roles import INIT_WEIGHTS
from sgg.engine.checkpointer import (
    BEST,
    back_up_original_files,
    claim_checkpoints,
    mark_newest,
    newest_checkpoint,
)
from sgg.engine.logger import METRICS, PLOT
from sgg.engine.resume import check_same_data, check_same_settings
from sgg.engine.run_folder import claim_records, lock_run_folder, write_records
from sgg.engine.solver import peak_lr
from sgg.engine.task import Report, Task
from sgg.engine.trainer import Trainer
from sgg.io.cache import files_named
from sgg.io.guard import note_input, reading_outputs, require_writable
from sgg.runtime.devices import resolve_device
from sgg.runtime.world import join_world
from sgg.structures.errors import ConfigError, OutputError

logger = logging.getLogger(__name__)

_PATH_KEYS = (*INIT_WEIGHTS, "GLOVE_DIR", "TEST.ZERO_SHOT_TRIPLETS")


def train(task: Task[Any]) -> list[Report]:
    """Train `task`, or resume its run in OUTPUT_DIR.

    Returns:
        The reports of the task's test, if it runs one.

    Raises:
        SggError: if the settings, the data or the run folder are unusable, or training diverges.
        Stopped: on SIGTERM or Ctrl-C, after saving.
    """
    config = task.config
    device, folder = resolve_device(config.MODEL.DEVICE), Path(config.OUTPUT_DIR)
    with ExitStack() as stack:
        timeout = timedelta(minutes=config.SOLVER.TIMEOUT_MINUTES)
        task.world = world = stack.enter_context(join_world(device, timeout))
        _check_batch_size(task)
        for source in files_named(list(config.DATASETS.values())):  # the log opens before they do
            note_input(source)
        if world.is_main:
            stack.enter_context(lock_run_folder(folder))
        stack.enter_context(_deterministic(device))
        world.barrier()

        with reading_outputs():
            resumed = newest_checkpoint(folder)
        if len(set(world.gather(resumed and resumed.path.name))) > 1:
            raise OutputError(f"{folder}: is not the same on all machines. Use a shared folder.")
        model, template = _prepare(task, resumed)
        if world.is_main:
            _claim_outputs(folder, resumed)
        _describe(task, template)
        world.barrier()  # every process has chosen its checkpoint before the folder changes
        if any(tensor.requires_grad for tensor in model.parameters()):
            Trainer(task, model, template, resumed).run()
        else:
            logger.info("This model has no trainable parameters; it is computed from the data.")
            if world.is_main:
                write_checkpoint(replace(template, tensors=dict(model.state_dict())))
                mark_newest(template.path)
        return task.test() if task.runs_test else []


def _check_batch_size(task: Task[Any]) -> None:
    solver, processes = task.config.SOLVER, task.world.size
    if task.loss_spans_batch and solver.ACCUMULATION_STEPS > 1:
        raise ConfigError(
            f"SOLVER.ACCUMULATION_STEPS is {solver.ACCUMULATION_STEPS}, but this task's loss "
            "compares the samples of a batch, so micro-batches would give another loss. "
            "Set it to 1."
        )
    if solver.IMS_PER_BATCH % (processes * solver.ACCUMULATION_STEPS):
        raise ConfigError(
            f"SOLVER.IMS_PER_BATCH is {solver.IMS_PER_BATCH}, which does not divide among "
            f"{processes} processes of {solver.ACCUMULATION_STEPS} SOLVER.ACCUMULATION_STEPS each. "
            f"Make it a multiple of {processes * solver.ACCUMULATION_STEPS}."
        )


def _prepare(task: Task[Any], resumed: Checkpoint | None) -> tuple[nn.Module, Checkpoint]:
    """Return the model, and its final checkpoint without the weights and the training state."""
    asked = task.config.settings  # building may add the settings that some weights expect
    if resumed is not None:
        with reading_outputs():
            check_same_settings(resumed, task)
    digests = task.data_digests()
    torch.manual_seed(task.config.SEED)
    if resumed is None:
        model = task.build_model()
    else:
        check_same_data(resumed, digests)
        model = task.restore_model(resumed)
    # With absolute paths, the saved config repeats the run from any working directory.
    settings = task.config.settings
    local = [key for key in _PATH_KEYS if settings[key] and Path(settings[key]).exists()]
    settings |= {key: str(Path(settings[key]).absolute()) for key in local}
    template = Checkpoint(Path(task.config.OUTPUT_DIR, FINAL), {}, settings, **task.metadata())
    template.training.update(asked=asked, data=digests)
    return model, template


def _claim_outputs(folder: Path, resumed: Checkpoint | None) -> None:
    """Check before training that the outputs may be written, and claim a resumed run's files."""
    for name in (FINAL, BEST, POINTER, METRICS, PLOT):
        require_writable(folder / name)
    if resumed is None:
        return
    if resumed.is_original:
        back_up_original_files(folder)
    claim_checkpoints(folder)
    claim_records(folder, resumed.settings)


def _describe(task: Task[Any], template: Checkpoint) -> None:
    solver = task.config.SOLVER
    task.describe()
    logger.info(
        "The learning rate is %g: SOLVER.BASE_LR %g times the batch of %d images.",
        *(peak_lr(solver), solver.BASE_LR, solver.IMS_PER_BATCH),
    )
    is_validated = task.val_images and not task.validates_on_test_set
    if solver.SCHEDULE.TYPE == "WarmupReduceLROnPlateau" and not is_validated:
        logger.warning("With no validation, the plateau schedule never lowers the learning rate.")
    if task.world.is_main:
        facts = {"device": str(task.precision.device), "processes": task.world.size}
        facts["data"] = template.training["data"]
        write_records(template.path.parent, Config(template.settings or {}), facts)


@contextmanager
def _deterministic(device: torch.device) -> Iterator[None]:
    """On the CPU, make every sum run in a fixed order. Some GPU kernels have no such version."""
    before = torch.get_deterministic_debug_mode()
    if device.type == "cpu":
        torch.set_deterministic_debug_mode("error")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
