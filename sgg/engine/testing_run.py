"""A whole test run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from sgg.compat.imagenet import is_imagenet_source
from sgg.config.debias import validate_debias
from sgg.config.detector import validate_detector
from sgg.config.heads import protocol_of, validate_head
from sgg.engine.checkpoint import Checkpoint, read_checkpoint
from sgg.engine.custom_images import custom_photos, predict_custom_photos
from sgg.engine.datasets import Datasets
from sgg.engine.devices import Precision, resolve_device
from sgg.engine.distributed import join_world
from sgg.engine.loading import load_model, merge_checkpoint_config
from sgg.engine.locating import FINAL, POINTER, locate_checkpoint, pointed_checkpoint
from sgg.engine.results import score_and_report
from sgg.engine.testing import EvalLoop
from sgg.evaluation.scores import Scores
from sgg.structures.errors import CheckpointError, ConfigError

_NAMES = "MODEL.DETECTOR.OPTIONS.names"


def run_test(
    config: CfgNode, overrides: Mapping[str, Any], checkpoint: Checkpoint | None = None
) -> list[Scores]:
    """`overrides` holds the settings of the command line, which outrank a run folder's."""
    validate_head(config)
    validate_debias(config)
    validate_detector(config)
    precision = Precision.resolve(config.DTYPE, resolve_device(config.MODEL.DEVICE))
    datasets, which = Datasets(config), config.DATASETS.TO_TEST or "test"
    photos, tested = [], []
    if config.TEST.CUSTUM_EVAL:
        photos = custom_photos(config.TEST.CUSTUM_PATH, protocol_of(config))
    elif not (tested := getattr(datasets, which)):
        key = f"DATASETS.{which.upper()}"
        raise ConfigError(f"{key} names no data. Add, for example: {key} my/graphs.jsonl")

    checkpoint = checkpoint or read_checkpoint(_trained_weights(config, overrides))
    checkpoint.require_plugins()
    config = merge_checkpoint_config(config, checkpoint.settings, checkpoint.path, overrides)
    model = load_model(config, checkpoint, precision.device)
    del checkpoint
    with join_world(precision.device) as world:
        eval_loop = EvalLoop(config, model, precision, world)
        if photos:
            predict_custom_photos(eval_loop, photos)
        for dataset in tested:
            eval_loop.check(dataset)
        scores = []
        for dataset in tested:
            if _NAMES not in overrides:
                eval_loop.use_names_of(dataset)
            scores.append(score_and_report(eval_loop, dataset, datasets))
        return scores


def _trained_weights(config: CfgNode, overrides: Mapping[str, Any]) -> Path:
    """A config file's MODEL.WEIGHT is usually where training began, so the run outranks it."""
    model, run = config.MODEL, Path(config.OUTPUT_DIR)
    named = "" if is_imagenet_source(model.WEIGHT) else model.WEIGHT
    if named and "MODEL.WEIGHT" in overrides:
        return locate_checkpoint(named)
    if pointed_checkpoint(run) or (run / FINAL).is_file():
        return locate_checkpoint(run)
    if source := named or model.PRETRAINED_DETECTOR_CKPT:
        return locate_checkpoint(source)
    raise CheckpointError(
        f"There are no trained weights to test: {run} holds no {POINTER}, and MODEL.WEIGHT names "
        "no checkpoint. Give a run folder as OUTPUT_DIR, or a checkpoint as MODEL.WEIGHT."
    )
