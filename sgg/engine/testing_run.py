"""A whole test run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from sgg.compat.imagenet import is_imagenet_source
from sgg.config.debias import check_debias
from sgg.config.detector import check_detector
from sgg.config.heads import check_head, protocol_of
from sgg.engine.checkpoint import Checkpoint, read_checkpoint
from sgg.engine.custom_images import custom_photos, predict_custom_photos
from sgg.engine.datasets import Datasets
from sgg.engine.devices import Precision, resolve_device
from sgg.engine.distributed import join_world
from sgg.engine.loading import adopt_backbone, load_model
from sgg.engine.locating import FINAL, POINTER, locate_checkpoint, pointed_checkpoint
from sgg.engine.results import score_and_report
from sgg.engine.testing import Tester
from sgg.evaluation.scores import Scores
from sgg.structures.errors import CheckpointError, ConfigError

_NAMES = "MODEL.DETECTOR.OPTIONS.names"


def run_test(
    config: CfgNode, typed: Mapping[str, Any], checkpoint: Checkpoint | None = None
) -> list[Scores]:
    """`typed` holds the settings of the command line, which outrank a run folder's."""
    check_head(config)
    check_debias(config)
    check_detector(config)
    precision = Precision.resolve(config.DTYPE, resolve_device(config.MODEL.DEVICE))
    datasets, which = Datasets(config), config.DATASETS.TO_TEST or "test"
    photos, tested = [], []
    if config.TEST.CUSTUM_EVAL:
        photos = custom_photos(config.TEST.CUSTUM_PATH, protocol_of(config))
    elif not (tested := getattr(datasets, which)):
        key = f"DATASETS.{which.upper()}"
        raise ConfigError(f"{key} names no data. Add, for example: {key} my/graphs.jsonl")

    checkpoint = checkpoint or read_checkpoint(_trained_weights(config, typed))
    checkpoint.require_plugins()
    config = adopt_backbone(config, checkpoint.settings, checkpoint.path, typed)
    model = load_model(config, checkpoint, precision.device)
    del checkpoint
    with join_world(precision.device) as world:
        tester = Tester(config, model, precision, world)
        if photos:
            predict_custom_photos(tester, photos)
        for dataset in tested:
            tester.check(dataset)
        scores = []
        for dataset in tested:
            if _NAMES not in typed:
                tester.use_names_of(dataset)
            scores.append(score_and_report(tester, dataset, datasets))
        return scores


def _trained_weights(config: CfgNode, typed: Mapping[str, Any]) -> Path:
    """A config file's MODEL.WEIGHT is usually where training began, so the run outranks it."""
    model, run = config.MODEL, Path(config.OUTPUT_DIR)
    named = "" if is_imagenet_source(model.WEIGHT) else model.WEIGHT
    if named and "MODEL.WEIGHT" in typed:
        return locate_checkpoint(named)
    if pointed_checkpoint(run) or (run / FINAL).is_file():
        return locate_checkpoint(run)
    if source := named or model.PRETRAINED_DETECTOR_CKPT:
        return locate_checkpoint(source)
    raise CheckpointError(
        f"There are no trained weights to test: {run} holds no {POINTER}, and MODEL.WEIGHT names "
        "no checkpoint. Give a run folder as OUTPUT_DIR, or a checkpoint as MODEL.WEIGHT."
    )
