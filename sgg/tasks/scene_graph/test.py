"""A test run's files and report."""

import csv
import json
import logging
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sgg.engine.datasets import Dataset, Datasets
from sgg.engine.distributed import DistContext
from sgg.engine.monitor import log_file_only
from sgg.engine.testing import EvalLoop
from sgg.evaluation.coco_summary import coco_summary
from sgg.evaluation.plugin_options import plugin_arguments
from sgg.evaluation.report import notes, original_report
from sgg.evaluation.scores import Scores
from sgg.formats.graph_file import encode_line
from sgg.formats.reading import read, write
from sgg.formats.vocabulary_file import write_vocabulary
from sgg.io.atomic import atomic_path, write_text
from sgg.models.relation.model import RelationModel
from sgg.structures.errors import OutputError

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
    lines = [f"{name}: {value:.4f}" for name, value in scores.plugin_figures.items()]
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


@contextmanager
def joined_by_rank(path: Path, world: DistContext) -> Iterator[BinaryIO]:
    """Yield a file for this process's lines; when all are done, `path` holds them by rank."""
    if world.size == 1:
        with atomic_path(path) as partial, partial.open("wb") as file:
            yield file
        return
    parts = [path.with_name(f".{path.name}.{rank}") for rank in range(world.size)]
    with joined_by_rank(parts[world.rank], DistContext()) as own:
        yield own
    world.barrier()
    if world.is_main:
        if not all(part.is_file() for part in parts):
            raise OutputError(
                f"{path.parent}: is not shared by all machines. Use a folder that is."
            )
        with joined_by_rank(path, DistContext()) as whole:
            for part in parts:
                with part.open("rb") as lines:
                    shutil.copyfileobj(lines, whole)
        for part in parts:
            part.unlink()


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
