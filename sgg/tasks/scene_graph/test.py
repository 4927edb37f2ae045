"""A whole test run: evaluating a model or running it on custom images, and writing results."""

import csv
import json
import logging
import shlex
from pathlib import Path

from sgg.checkpoints.file import Checkpoint
from sgg.checkpoints.load_model import load_model
from sgg.checkpoints.resolve import FINAL, POINTER, pointed_checkpoint, resolve_checkpoint
from sgg.compat.custom_prediction import custom_record, write_custom_files
from sgg.compat.imagenet import is_imagenet_source
from sgg.config.build.datasets import Dataset, Datasets
from sgg.config.build.heads import protocol_of
from sgg.config.build.model import validate_config
from sgg.config.load import Config
from sgg.config.schema import HEAD
from sgg.engine.logger import log_file_only
from sgg.evaluation.evaluator import Scores
from sgg.evaluation.plugin_options import plugin_arguments
from sgg.evaluation.reporting.coco_summary import coco_summary
from sgg.evaluation.reporting.text import notes, original_report
from sgg.formats.api import read, write
from sgg.formats.builtin.graph_file import encode_line
from sgg.formats.vocabulary_file import write_vocabulary
from sgg.io.atomic import atomic_path, write_text
from sgg.io.image_paths import find_photos
from sgg.io.images import photo_size
from sgg.io.text import read_json
from sgg.models.relation.model import RelationModel
from sgg.runtime.devices import resolve_device
from sgg.runtime.distributed import join_world, joined_by_rank
from sgg.structures.errors import CheckpointError, ConfigError, PhotoError, list_some
from sgg.structures.graph import SceneGraph
from sgg.structures.protocol import Protocol
from sgg.tasks.scene_graph.eval_loop import EvalLoop

logger = logging.getLogger(__name__)


def predictions_file(eval_loop: EvalLoop, dataset: Dataset) -> Path:
    """Return where a test writes its graphs: a hidden file, if they are not to be saved."""
    name = "predictions.jsonl" if eval_loop.config.TEST.SAVE_PREDICTIONS else ".predictions.jsonl"
    return Path(eval_loop.config.OUTPUT_DIR) / "inference" / dataset.name / name


def score_and_report(
    eval_loop: EvalLoop, dataset: Dataset, datasets: Datasets, *, needs_graphs: bool = False
) -> Scores:
    """Test on a data set. A caller that `needs_graphs` finds them in `predictions_file`."""
    predictions, saves = (
        predictions_file(eval_loop, dataset),
        eval_loop.config.TEST.SAVE_PREDICTIONS,
    )
    folder = predictions.parent
    zero_shot = datasets.zero_shot(dataset, eval_loop.model.vocabulary)
    logger.info("Testing on %s (%d images).", dataset.source, len(dataset.table))
    if saves or needs_graphs:
        with joined_by_rank(predictions, eval_loop.world) as file:
            scores = eval_loop.score(
                dataset, zero_shot, keep=lambda graph: file.write(encode_line(graph, folder))
            )
    else:
        scores = eval_loop.score(dataset, zero_shot)
    assert scores is not None
    if not eval_loop.world.is_main:
        return scores

    write_text(folder / "metrics.json", json.dumps(scores.to_dict(), indent=1) + "\n")
    lines = [f"{name}: {value:.4f}" for name, value in scores.plugin_metrics.items()]
    lines += [_truth(dataset), *_method(eval_loop), *caveats(eval_loop), *notes(scores)]
    report = original_report(scores) + "\n".join(lines)
    if saves and eval_loop.model.protocol is None:
        report = coco_summary(dataset.table, read(predictions)) + report
    print(report, flush=True)
    log_file_only.info("%s", report)
    if saves:
        command = _rescoring_command(folder, dataset, scores)
        logger.info("Wrote %s. To make it again:\n%s", folder / "metrics.json", command)
    else:
        # An earlier test's would pass for this one's.
        (folder / "predictions.jsonl").unlink(missing_ok=True)
        logger.info("Wrote %s.", folder / "metrics.json")
    return scores


def caveats(eval_loop: EvalLoop) -> list[str]:
    """Return what keeps this model's scores from being compared with just any other's."""
    model, lines = eval_loop.model, [*eval_loop.model.notes()]
    if model.protocol is not None and (nms := eval_loop.config.TEST.RELATION.NMS):
        lines.append(f"Relation NMS at IoU {nms:g}: compare only with figures that use it too.")
    if model.detector.setup.detects and model.detector.outside_source:
        lines.append(f"Outside detections were used: {model.detector.outside_source}.")
    return lines


def _truth(dataset: Dataset) -> str:
    is_held_out = dataset.name.endswith("_held_out")
    return f"Truth: {'the held-out share of ' * is_held_out}{dataset.source}."


def _method(eval_loop: EvalLoop) -> list[str]:
    if not isinstance(eval_loop.model, RelationModel):
        return []
    head = eval_loop.config.MODEL.ROI_RELATION_HEAD
    context = head.CAUSAL.CONTEXT_LAYER
    shown = head.PREDICTOR == "CausalAnalysisPredictor" and context != "motifs"
    return [
        f"Model: {head.PREDICTOR}{f' ({context})' * shown}, effect {head.CAUSAL.EFFECT_TYPE}.",
        f"Debiasing: {eval_loop.model.debiasing.describe()}.",
    ]


def _rescoring_command(folder: Path, dataset: Dataset, scores: Scores) -> str:
    """Write what `sgg score` needs beside the predictions, so that it needs no data set."""
    setup = scores.setup
    write(folder / "truth.jsonl", dataset.table)
    write_vocabulary(folder / "vocabulary.json", setup.vocabulary)
    words = ["sgg", "score", folder / "truth.jsonl", folder / "predictions.jsonl"]
    words += ["--protocol", scores["protocol"], "--vocabulary", folder / "vocabulary.json"]
    if setup.zero_shot is not None:
        unseen = sorted(each for each in dataset.table.triplets() if each in setup.zero_shot)
        path = folder / "zero_shot.csv"
        with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("subject", "predicate", "object"), *unseen])
        words += ["--zero-shot", path]
    if setup.iou_threshold != 0.5:
        words += ["--iou", setup.iou_threshold]
    return shlex.join([*map(str, words), *plugin_arguments(), "--json"])


def custom_photos(source: str, protocol: Protocol | None) -> list[str]:
    """Return the photos of a folder or JSON list, having checked that each one opens."""
    if protocol is not Protocol.SGDET:
        raise ConfigError(
            "TEST.CUSTUM_EVAL has no boxes to give, so it needs SGDet. Set MODEL.RELATION_ON True, "
            f"and {HEAD}.USE_GT_BOX and USE_GT_OBJECT_LABEL False."
        )
    if Path(source).suffix.lower() == ".json":
        photos: list[str] = read_json(Path(source), list[str])
    else:
        found = find_photos([source])
        # As in the original, a photo's path starts with the folder as it was typed.
        below = found.photos if Path(source).is_dir() else [""]
        photos = [str(Path(source, name)) for name in below]
        if found.strays:
            logger.warning(
                "%s: passed over %d files that are not photos.", source, len(found.strays)
            )
    faults = []
    for photo in photos:
        try:
            photo_size(Path(photo))
        except PhotoError as error:
            faults.append(error)
    if faults or not photos:
        raise PhotoError(list_some(faults, 20, "\n") or f"{source}: has no photos. Check the path.")
    return photos


def predict_custom_photos(eval_loop: EvalLoop, photos: list[str]) -> None:
    folder = Path(eval_loop.config.DETECTED_SGG_DIR)
    graphs = [SceneGraph.empty(photo, Path(photo).absolute()) for photo in photos]
    lines = folder / ".custom_prediction.jsonl"
    with joined_by_rank(lines, eval_loop.world) as file:
        # Readers of these files open the photos as stored, so EXIF rotation is not applied.
        for sample, prediction in eval_loop.predict(graphs, as_original=True):
            file.write(f"{custom_record(prediction, sample.size, sample.full_size)}\n".encode())
    if eval_loop.world.is_main:
        with lines.open(encoding="utf-8") as records:
            path = write_custom_files(
                folder, photos, map(str.strip, records), eval_loop.model.vocabulary
            )
        lines.unlink()
        logger.info("Wrote the graphs of %d photos to %s.", len(photos), path)


_NAMES = "MODEL.DETECTOR.OPTIONS.names"


def run_test(config: Config, checkpoint: Checkpoint | None = None) -> list[Scores]:
    """Test `checkpoint`, or else the weights that `config` names."""
    validate_config(config)
    resolve_device(config.MODEL.DEVICE)  # a missing one is reported before any data is read
    datasets, which = Datasets(config), config.DATASETS.TO_TEST or "test"
    photos, tested = [], []
    if config.TEST.CUSTUM_EVAL:
        photos = custom_photos(config.TEST.CUSTUM_PATH, protocol_of(config))
    elif not (tested := getattr(datasets, which)):
        key = f"DATASETS.{which.upper()}"
        raise ConfigError(f"{key} names no data. Add, for example: {key} my/graphs.jsonl")

    config, model, precision = load_model(checkpoint or _trained_weights(config), config)
    del checkpoint
    with join_world(precision.device) as world:
        eval_loop = EvalLoop(config, model, precision, world)
        if photos:
            predict_custom_photos(eval_loop, photos)
        for dataset in tested:
            eval_loop.check(dataset)
        scores = []
        for dataset in tested:
            if _NAMES not in config.overrides:
                eval_loop.use_names_of(dataset)
            scores.append(score_and_report(eval_loop, dataset, datasets))
        return scores


def _trained_weights(config: Config) -> Path:
    """A config file's MODEL.WEIGHT is usually where training began, so the run outranks it."""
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
    )
