"""A whole test run: evaluating a trained model, or running it on custom images."""

import logging
from pathlib import Path

from sgg.checkpoints.file import Checkpoint
from sgg.checkpoints.resolve import (
    FINAL,
    POINTER,
    pointed_checkpoint,
    resolve_checkpoint,
    where_published,
)
from sgg.compat.custom_prediction import custom_record, write_custom_files
from sgg.compat.imagenet import is_imagenet_source
from sgg.config.build.heads import protocol_of
from sgg.config.load import Config
from sgg.config.schema import HEAD
from sgg.engine.task import Report
from sgg.io.image_paths import find_photos
from sgg.io.images import photo_size
from sgg.io.text import read_json
from sgg.runtime.devices import resolve_device
from sgg.runtime.world import join_world, joined_by_rank
from sgg.structures.errors import CheckpointError, ConfigError, PhotoError, list_some
from sgg.structures.graph import SceneGraph
from sgg.structures.protocol import Protocol
from sgg.tasks.scene_graph.eval_loop import EvalLoop
from sgg.tasks.scene_graph.task import implied_task

logger = logging.getLogger(__name__)


def run_test(config: Config, checkpoint: Checkpoint | None = None) -> list[Report]:
    """Test a model on the data sets of `config`, or run it on the images of `TEST.CUSTUM_PATH`.

    Args:
        config: the settings.
        checkpoint: the weights. The default is those that `config` names.

    Returns:
        A report for each data set. The results are also written to OUTPUT_DIR.

    Raises:
        SggError: if the settings, the data or the weights are unusable.
    """
    task, which = implied_task(config)(config), config.DATASETS.TO_TEST or "test"
    device = resolve_device(config.MODEL.DEVICE)
    images, tested, reports = [], [], []
    if config.TEST.CUSTUM_EVAL:
        images = _custom_images(config.TEST.CUSTUM_PATH, protocol_of(config))
    elif not (tested := getattr(task.datasets, which)):
        key = f"DATASETS.{which.upper()}"
        raise ConfigError(f"{key} names no data. Add, for example: {key} my/graphs.jsonl")

    with join_world(device) as task.world:
        eval_loop = task.load_for_test(checkpoint or trained_weights(config))
        del checkpoint
        if images:
            _predict_custom_images(eval_loop, images)
        for dataset in tested:
            eval_loop.check(dataset)
        for dataset in tested:
            if "MODEL.DETECTOR.OPTIONS.names" not in config.overrides:
                eval_loop.use_names_of(dataset)
            reports.append(task.test_on(dataset))
    return reports


def _custom_images(source: str, protocol: Protocol | None) -> list[str]:
    """Return the images of a folder or JSON list, having checked that each one opens."""
    if protocol is not Protocol.SGDET:
        raise ConfigError(
            "TEST.CUSTUM_EVAL has no boxes to give, so it needs SGDet. Set MODEL.RELATION_ON True, "
            f"and {HEAD}.USE_GT_BOX and USE_GT_OBJECT_LABEL False."
        )
    if Path(source).suffix.lower() == ".json":
        images: list[str] = read_json(Path(source), list[str])
    else:
        found = find_photos([source])
        # As in the original, an image's path starts with the folder as it was typed.
        below = found.photos if Path(source).is_dir() else [""]
        images = [str(Path(source, name)) for name in below]
        if found.strays:
            logger.warning("%s: skipped %d files that are not images.", source, len(found.strays))
    errors = []
    for image in images:
        try:
            photo_size(Path(image))
        except PhotoError as error:
            errors.append(error)
    if errors or not images:
        raise PhotoError(list_some(errors, 20, "\n") or f"{source}: has no images. Check the path.")
    return images


def _predict_custom_images(eval_loop: EvalLoop, images: list[str]) -> None:
    """Write the original's `custom_prediction.json` and `custom_data_info.json`."""
    folder = Path(eval_loop.config.DETECTED_SGG_DIR)
    graphs = [SceneGraph.empty(image, Path(image).absolute()) for image in images]
    lines = folder / ".custom_prediction.jsonl"
    with joined_by_rank(lines, eval_loop.world) as file:
        # Readers of these files open the images as stored, so EXIF rotation is not applied.
        for sample, prediction in eval_loop.predict(graphs, as_original=True):
            file.write(f"{custom_record(prediction, sample.size, sample.full_size)}\n".encode())
    if eval_loop.world.is_main:
        with lines.open(encoding="utf-8") as records:
            path = write_custom_files(
                folder, images, map(str.strip, records), eval_loop.model.vocabulary
            )
        lines.unlink()
        logger.info("Wrote the graphs of %d images to %s.", len(images), path)


def trained_weights(config: Config) -> Path:
    """Return the checkpoint to test.

    A config file's MODEL.WEIGHT is usually where training began, so the run folder comes first.
    """
    model, run = config.MODEL, Path(config.OUTPUT_DIR)
    named = "" if is_imagenet_source(model.WEIGHT) else model.WEIGHT
    if named and "MODEL.WEIGHT" in config.overrides:
        return resolve_checkpoint(named)
    if pointed_checkpoint(run) or (run / FINAL).is_file():
        return resolve_checkpoint(run)
    if source := named or model.PRETRAINED_DETECTOR_CKPT:
        return resolve_checkpoint(source)
    raise CheckpointError(
        f"There are no trained weights to test: {run} holds no {POINTER}, and MODEL.WEIGHT names "
        "no checkpoint. Give a run folder as OUTPUT_DIR, or a checkpoint as MODEL.WEIGHT."
        + where_published(run)
    )
