"""A whole training run: check everything, start or resume, train, then test."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from sgg.checkpoints.file import Checkpoint
from sgg.checkpoints.finetune import initialise, resolve_init_weights
from sgg.checkpoints.load_model import merge_checkpoint_config, to_device
from sgg.checkpoints.remap import vocabulary_of
from sgg.checkpoints.resolve import FINAL, newest_checkpoint
from sgg.checkpoints.state_dict import load_weights
from sgg.config.build.datasets import Dataset, Datasets, require_known_names
from sgg.config.build.detector import needs_detector
from sgg.config.build.model import build_model, validate_config
from sgg.config.load import Config
from sgg.engine.checkpointer import keep_originals, save_as_newest
from sgg.engine.resume import (
    check_same_data,
    check_same_detector,
    check_same_settings,
    detector_digest,
)
from sgg.engine.run_folder import lock_run_folder, write_records
from sgg.engine.solver import peak_lr
from sgg.engine.trainer import Trainer
from sgg.evaluation.evaluator import Scores
from sgg.formats.catalog import is_catalog_name
from sgg.models.base import Model
from sgg.models.layers.norms import BatchNorm
from sgg.models.optimize import optimize_for_cpu
from sgg.ops.dispatch import use_native
from sgg.runtime.devices import Precision, resolve_device
from sgg.runtime.distributed import DistContext, join_world
from sgg.structures.errors import OutputError
from sgg.tasks.scene_graph.eval_loop import EvalLoop
from sgg.tasks.scene_graph.test import predictions_file, score_and_report
from sgg.tasks.scene_graph.train_loader import check_batch_size

logger = logging.getLogger(__name__)

# Gets the config, the data and each test set's file of predictions.
Conclusion = Callable[[Config, Datasets, Sequence[Path]], None]

_START_KEYS = (
    "MODEL.WEIGHT",
    "MODEL.PRETRAINED_DETECTOR_CKPT",
    "GLOVE_DIR",
    "TEST.ZERO_SHOT_TRIPLETS",
)


def run_training(
    config: Config,
    *,
    test: bool = True,
    tested_later: bool = False,
    watch: bool = False,
    conclude: Conclusion | None = None,
) -> list[Scores]:
    """Train, or resume the run in OUTPUT_DIR, and then test.

    A model that is `tested_later` knows the test set's names, as one that is tested here does.
    `watch` is as in `Trainer`. The first process calls `conclude` after the test.
    """
    validate_config(config)
    config = _with_absolute_data_paths(config)
    device, folder = resolve_device(config.MODEL.DEVICE), Path(config.OUTPUT_DIR)
    with ExitStack() as stack:
        timeout = timedelta(minutes=config.SOLVER.TIMEOUT_MINUTES)
        world = stack.enter_context(join_world(device, timeout))
        check_batch_size(config.SOLVER, world.size)
        if world.is_main:
            stack.enter_context(lock_run_folder(folder))
        stack.enter_context(_repeatable(device))
        world.barrier()

        resumed = newest_checkpoint(folder)
        if len(set(world.gather(resumed and resumed.path.name))) > 1:
            raise OutputError(f"{folder}: is not the same on all machines. Use a shared folder.")
        if resumed is not None:
            check_same_settings(resumed, config.settings)
        precision = Precision.resolve(config.DTYPE, device)
        datasets = Datasets(config)
        checked = [
            *(datasets.val if config.SOLVER.TO_VAL else []),
            *(datasets.test if test or tested_later else []),
        ]
        for dataset in datasets.train:
            dataset.check(need_photos=needs_detector(config))

        config, model, template = _prepare(config, datasets, checked, resumed)
        optimize_for_cpu(model, frozen=model.detector.frozen_modules())
        eval_loop = EvalLoop(config, to_device(model, device), precision, world)
        for dataset in checked:
            eval_loop.check(dataset)
        if resumed is not None and resumed.is_original and world.is_main:
            keep_originals(folder)
        _describe(eval_loop, datasets, template)
        world.barrier()  # every process has chosen its checkpoint before the folder changes
        _train(eval_loop, datasets, template, resumed, watch=watch)
        return _test(eval_loop, datasets, conclude) if test else []


def _prepare(
    config: Config,
    datasets: Datasets,
    tested: list[Dataset],
    resumed: Checkpoint | None,
) -> tuple[Config, Model, Checkpoint]:
    """Return the config as it will be used, the model, and what its checkpoints have in common."""
    digests = {dataset.name: dataset.table.digest() for dataset in datasets.train}
    detector = config.MODEL.PRETRAINED_DETECTOR_CKPT if config.MODEL.RELATION_ON else ""
    common: dict[str, Any] = {"asked": config.settings, "data": digests}
    torch.manual_seed(config.SEED)
    if resumed is None:
        described = bool(datasets.vocabulary().attributes)
        start = resolve_init_weights(
            config, needs_detector=needs_detector(config), has_attributes=described
        )
        config, tasks = start.config, start.tasks()
        vocabulary = datasets.vocabulary(*tested)
        counts = datasets.predicate_counts(vocabulary)
        model = build_model(config, vocabulary, predicate_counts=counts)
        initialise(model, start, datasets)
        common["detector"] = detector_digest(detector)
    else:
        check_same_data(resumed, digests)
        check_same_detector(resumed, detector)
        common["detector"] = resumed.training.get("detector")
        config, tasks = (
            merge_checkpoint_config(config, resumed.settings, resumed.path),
            resumed.tasks,
        )
        vocabulary = vocabulary_of(resumed, config)
        for dataset in datasets.train:
            require_known_names(dataset, vocabulary, owner=str(resumed.path))
        counts = datasets.predicate_counts(vocabulary)
        model = build_model(config, vocabulary, predicate_counts=counts)
        load_weights(model, config, resumed)
    config = _with_absolute_starts(config)
    template = Checkpoint(Path(), {}, config.settings, model.vocabulary, tasks, common, counts)
    return config, model, template


def _train(
    eval_loop: EvalLoop,
    datasets: Datasets,
    template: Checkpoint,
    resumed: Checkpoint | None,
    *,
    watch: bool,
) -> None:
    config, model, world = eval_loop.config, eval_loop.model, eval_loop.world
    if not any(tensor.requires_grad for tensor in model.parameters()):
        logger.info("This model is counted from the data, and has nothing to train.")
        if world.is_main:
            final = Path(config.OUTPUT_DIR) / FINAL
            save_as_newest(replace(template, path=final, tensors=dict(model.state_dict())))
        return
    _synchronise_norms(model, config, world)
    trainer = Trainer(eval_loop, datasets, template, watch=watch)
    if resumed is not None:
        trainer.resume(resumed)
    trainer.run()


def _test(eval_loop: EvalLoop, datasets: Datasets, conclude: Conclusion | None) -> list[Scores]:
    scores = [
        score_and_report(eval_loop, each, datasets, needs_graphs=conclude is not None)
        for each in datasets.test
    ]
    if conclude is not None and eval_loop.world.is_main:
        files = [predictions_file(eval_loop, each) for each in datasets.test]
        try:
            conclude(eval_loop.config, datasets, files)
        finally:
            for path in [] if eval_loop.config.TEST.SAVE_PREDICTIONS else files:
                path.unlink()
    return scores


def _describe(eval_loop: EvalLoop, datasets: Datasets, template: Checkpoint) -> None:
    config, model, world = eval_loop.config, eval_loop.model, eval_loop.world
    solver, device = config.SOLVER, eval_loop.precision.device
    logger.info(
        "Training %s on %d images: %d object classes, %d predicates. %d x %s in %s; kernels: %s.",
        model.protocol or "a detector",
        sum(len(dataset.table) for dataset in datasets.train),
        *(len(model.vocabulary.objects), len(model.vocabulary.predicates), world.size, device),
        str(eval_loop.precision.dtype).removeprefix("torch."),
        "native" if use_native(device) else "plain",
    )
    logger.info(
        "The learning rate is %g: SOLVER.BASE_LR %g times the batch of %d images.",
        *(peak_lr(solver), solver.BASE_LR, solver.IMS_PER_BATCH),
    )
    if solver.SCHEDULE.TYPE == "WarmupReduceLROnPlateau" and not (solver.TO_VAL and datasets.val):
        logger.warning("With no validation, the plateau schedule never lowers the learning rate.")
    if world.is_main:
        facts = {"device": str(device), "processes": world.size, "data": template.training["data"]}
        write_records(Path(config.OUTPUT_DIR), config, model.vocabulary, facts)


def _synchronise_norms(model: Model, config: Config, world: DistContext) -> None:
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.synchronised = config.MODEL.SYNC_BATCH_NORM and world.size > 1


def _with_absolute_data_paths(config: Config) -> Config:
    """So that the saved config finds its data from any working directory."""

    def absolute(source: str) -> str:
        return (
            source
            if not source or is_catalog_name(source)
            else str(Path(source).expanduser().absolute())
        )

    named = config.DATASETS
    lists = {
        f"DATASETS.{key}": tuple(map(absolute, named[key]))
        for key in ("TRAIN", "VAL", "TEST", "DETECTIONS")
    }
    paths = {f"DATASETS.{key}": absolute(named[key]) for key in ("IMAGES", "VOCABULARY")}
    return config.updated(lists, paths)


def _with_absolute_starts(config: Config) -> Config:
    """So that the saved config repeats the run from any working directory."""
    settings = config.settings
    local = (key for key in _START_KEYS if settings[key] and Path(settings[key]).exists())
    return config.updated({key: str(Path(settings[key]).absolute()) for key in local})


@contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """On the CPU, make every sum run in a fixed order. Some GPU kernels have no such version."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(before or device.type == "cpu")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
