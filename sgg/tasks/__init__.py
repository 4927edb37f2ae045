"""The tasks that the engine trains, one package for each, and the entry points that run them."""

from pathlib import Path
from typing import Any

from sgg.checkpoints.file import Checkpoint, read_checkpoint
from sgg.config.load import Config
from sgg.engine.task import TASKS, Report
from sgg.engine.train import train
from sgg.formats.catalog import is_catalog_name
from sgg.runtime.devices import resolve_device
from sgg.runtime.world import join_world
from sgg.structures.errors import CheckpointError
from sgg.tasks.reid import task as _reid  # noqa: F401 - which registers it
from sgg.tasks.retrieval import task as _retrieval  # noqa: F401 - which registers it
from sgg.tasks.scene_graph import test as scene_graph
from sgg.tasks.scene_graph.task import implied_task


def run_training(config: Config, **options: Any) -> list[Report]:
    """Train the task that `config` names, or resume its run in OUTPUT_DIR, and then test it.

    Args:
        config: the settings. Without a `TASK`, `MODEL.RELATION_ON` chooses.
        options: arguments of the task's constructor, such as `test=False`.

    Returns:
        The test's reports.

    Raises:
        SggError: if the settings, the data or the run folder are unusable, or training diverges.
        Stopped: on SIGTERM or Ctrl-C, after saving.
    """
    cls = TASKS[config.TASK] if config.TASK else implied_task(config)
    # With absolute paths, the saved config finds its data from any working directory.
    named, lists = config.DATASETS, ("TRAIN", "VAL", "TEST", "DETECTIONS", "UNLABELLED")
    config = config.updated(
        {f"DATASETS.{key}": tuple(map(_absolute, named[key])) for key in lists},
        {f"DATASETS.{key}": _absolute(named[key]) for key in ("IMAGES", "VOCABULARY", "CAPTIONS")},
    )
    return train(cls(config, **options))


def run_test(config: Config, checkpoint: Checkpoint | None = None) -> list[Report]:
    """Test a model of the task that `config` names. By default, `config` names the weights too.

    Raises:
        SggError: if the settings, the data or the weights are unusable.
    """
    if not config.TASK:
        return scene_graph.run_test(config, checkpoint)
    task = TASKS[config.TASK](config)
    if not task.needs_checkpoint:
        checkpoint = None
    else:
        checkpoint = checkpoint or read_checkpoint(scene_graph.trained_weights(task.config))
        if config.TASK not in checkpoint.tasks:
            raise CheckpointError(
                f"{checkpoint.path}: was not trained for the task {config.TASK}. Give a checkpoint "
                "that was, or another config."
            )
    with join_world(resolve_device(config.MODEL.DEVICE)) as task.world:
        return task.test_checkpoint(checkpoint) if checkpoint else task.test()


def _absolute(source: str) -> str:
    is_path = source and not is_catalog_name(source)
    return str(Path(source).expanduser().absolute()) if is_path else source
