"""From a data set to an SGDet model: by fine-tuning `open-vocab`, or a detector and then a head."""

import logging
import math
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from sgg.checkpoints.file import Checkpoint, read_checkpoint
from sgg.checkpoints.load_model import key_matches, load_model, stored_settings
from sgg.checkpoints.resolve import OPEN_VOCAB, locate_checkpoint, pointed_checkpoint
from sgg.config.build.datasets import Dataset, Datasets
from sgg.config.build.detector import DETECTOR, is_outside, validate_detector
from sgg.config.build.heads import validate_head
from sgg.config.load import make_config, read_config_file, read_shipped_config
from sgg.config.schema import Settings
from sgg.engine.train import run_training
from sgg.formats.api import read
from sgg.formats.table import GraphTable
from sgg.formats.vocabulary_file import write_vocabulary
from sgg.io.hub import STARTER_DETECTOR
from sgg.models.detectors.base import DETECTORS
from sgg.models.detectors.open_vocab import OpenVocabDetector
from sgg.models.relation.model import RelationModel
from sgg.runtime.devices import Precision, resolve_device
from sgg.runtime.distributed import DistContext
from sgg.structures.errors import ConfigError
from sgg.structures.graph import SceneGraph
from sgg.structures.vocabulary import Vocabulary
from sgg.tasks.scene_graph.eval_loop import EvalLoop
from sgg.tasks.scene_graph.fit_report import Untuned, report_verdict

logger = logging.getLogger(__name__)

_FROM_SCRATCH, _FINE_TUNING = (24, 300), (12, 200)  # epochs, and the fewest steps
_MOST_STEPS = 30_000
_CACHE, _CACHE_GB = ".detector-cache", 4.0
_VALIDATIONS = 4  # in each stage


def scaled_schedule(
    images: int, batch: int, passes: int | None = None, usual: tuple[int, int] = _FROM_SCRATCH
) -> Settings:
    """By default, a tiny data set still gets enough steps, and a huge one no more than a day's."""
    usual_passes, least_steps = usual
    steps = math.ceil(images * (passes or usual_passes) / batch)
    if passes is None:
        steps = min(max(steps, least_steps), _MOST_STEPS)
    return {
        "SOLVER.MAX_ITER": steps,
        "SOLVER.VAL_PERIOD": _val_period(steps),
        "SOLVER.CHECKPOINT_PERIOD": min(math.ceil(steps / 4), 2000),
    }


def _val_period(steps: int) -> int:
    return max(1, math.ceil(steps / _VALIDATIONS))


def scaled_sizes(sizes: CfgNode, photos: NDArray[np.int64]) -> Settings:
    """Enlarging photos, of these (n, 2) sizes, would cost time and show nothing more."""
    scale = min(1.0, float(np.median(photos.min(1))) / sizes.MIN_SIZE_TEST)
    single = ("MIN_SIZE_TEST", "MAX_SIZE_TEST", "MAX_SIZE_TRAIN")
    return {f"INPUT.{key}": math.ceil(sizes[key] * scale) for key in single} | {
        "INPUT.MIN_SIZE_TRAIN": tuple(math.ceil(side * scale) for side in sizes.MIN_SIZE_TRAIN)
    }


def fit(
    data: str, out: Path, overrides: Settings, passes: int | None, model: str | None = None
) -> None:
    """Train a new model, or fine-tune an open-vocabulary `model`.

    `overrides` outranks all that is worked out here, in both stages.
    """
    start = _open_vocab_checkpoint(model) if model else None
    logger.info("Reading %s.", data)
    splits = read(data, encoding=make_config(overrides).DATASETS.ENCODING).splits
    named = {"DATASETS.TRAIN": (data,)}
    named |= {f"DATASETS.{split.upper()}": (data,) for split in ("val", "test") if split in splits}
    base = (_fine_tuning_recipe(start) if start else _recipe(overrides)) | named | overrides
    config = make_config(base)
    validate_head(config)
    validate_detector(config)
    datasets = Datasets(config)
    datasets.vocabulary()  # refuses data with no relations before an hour goes into its detector
    for dataset in datasets.train:
        dataset.require_images()
    photos = np.concatenate([dataset.table.sizes for dataset in datasets.train])
    if not start and not any("_SIZE_" in key for key in overrides if key.startswith("INPUT.")):
        base |= scaled_sizes(config.INPUT, photos)
    usual = _FINE_TUNING if start else _FROM_SCRATCH
    base |= scaled_schedule(len(photos), config.SOLVER.IMS_PER_BATCH, passes, usual) | overrides
    if "SOLVER.VAL_PERIOD" not in overrides:  # the length may be the user's
        base["SOLVER.VAL_PERIOD"] = _val_period(make_config(base).SOLVER.MAX_ITER)

    if start:
        _fine_tune(start, base, datasets, out, overrides)
    elif is_outside(config):
        _fit_head(base, out, overrides)
    else:
        _fit_both(base, out, overrides)
    hint = " --boxes DETECTIONS" if config.DATASETS.DETECTIONS else ""
    logger.info("Done. To use it: sgg predict PHOTOS --model %s%s", out, hint)


def _recipe(overrides: Settings) -> Settings:
    is_listed = bool(overrides.get("DATASETS.DETECTIONS"))
    has_options = any(key.startswith(f"{DETECTOR}.OPTIONS.") for key in overrides)
    name = overrides.get(f"{DETECTOR}.NAME", "Hub" if is_listed or has_options else "FasterRCNN")
    if not DETECTORS[name].is_outside:
        return read_config_file("fit_small.yaml")
    recipe = read_config_file("fit_hub.yaml")
    if name != "Hub":
        recipe = {k: v for k, v in recipe.items() if not k.startswith(f"{DETECTOR}.")}
    elif is_listed:
        # The user's own detector knows the user's names. Only the head can learn attributes.
        recipe[f"{DETECTOR}.RELABEL"] = bool(overrides.get("MODEL.ATTRIBUTE_ON"))
    elif overrides.get(f"{DETECTOR}.OPTIONS.detector", STARTER_DETECTOR) != STARTER_DETECTOR:
        del recipe[f"{DETECTOR}.OPTIONS.size"]  # not every detector takes another size
    return recipe


def _open_vocab_checkpoint(model: str) -> Checkpoint:
    checkpoint = read_checkpoint(locate_checkpoint(model))
    checkpoint.require_plugins()
    if (
        DETECTORS[make_config(checkpoint.settings or {}).MODEL.DETECTOR.NAME]
        is not OpenVocabDetector
    ):
        raise ConfigError(
            f"--model is {model}, and takes {OPEN_VOCAB} or a model that was fitted from it. To "
            "start from other weights, use --set MODEL.WEIGHT in its place."
        )
    return checkpoint


def _fine_tuning_recipe(start: Checkpoint) -> Settings:
    stored = stored_settings(start).items()
    own = {key: value for key, value in stored if not key_matches(key, "DATASETS.* SOLVER.*")}
    return own | read_shipped_config("fit_open_vocab.yaml")


def _fine_tune(
    start: Checkpoint, base: Settings, datasets: Datasets, out: Path, overrides: Settings
) -> None:
    """The model keeps its attributes, and gains the data's only if they are asked for."""
    assert start.vocabulary is not None
    vocabulary = datasets.vocabulary(*datasets.val, *datasets.test)
    more = vocabulary.attributes if overrides.get("MODEL.ATTRIBUTE_ON") else ()
    attributes = tuple(dict.fromkeys((*start.vocabulary.attributes, *more)))
    if "DATASETS.VOCABULARY" not in overrides:
        names = out / "fit_vocabulary.json"
        if not pointed_checkpoint(out):
            write_vocabulary(names, replace(vocabulary, attributes=attributes))
        base = base | {"DATASETS.VOCABULARY": str(names)}
    untuned = partial(_untuned_graphs, start, vocabulary, _with_cache(base, out))
    _fit_head({**base, "MODEL.WEIGHT": str(start.path)}, out, overrides, untuned)


def _untuned_graphs(
    start: Checkpoint, vocabulary: Vocabulary, settings: Settings, truth: GraphTable
) -> list[SceneGraph]:
    """Return what the model predicted before fine-tuning, given the same labels and predicates."""
    machine = {
        k: v for k, v in settings.items() if key_matches(k, "CACHE.* DTYPE *.DEVICE INPUT.*")
    }
    config = make_config(stored_settings(start), machine)
    precision = Precision.resolve(config.DTYPE, resolve_device(config.MODEL.DEVICE))
    model = load_model(config, start, precision.device)
    assert isinstance(model, RelationModel)
    model.extend_vocabulary(vocabulary.objects)
    model.detector.look_for(vocabulary.objects)
    model.use_predicates(vocabulary.predicates)
    graphs: list[SceneGraph] = []
    eval_loop = EvalLoop(config, model, precision, DistContext())
    eval_loop.score(Dataset("", "", truth, as_original=False), None, keep=graphs.append)
    return graphs


def _with_cache(base: Settings, out: Path) -> Settings:
    cache = {"CACHE.DIR": str(out / _CACHE), "CACHE.MAPS_GB": _CACHE_GB}
    return base if "CACHE.DIR" in base else cache | base


def _fit_head(
    base: Settings, out: Path, overrides: Settings, untuned: Untuned | None = None
) -> None:
    """The frozen networks are most of a step, so their outputs are kept until the run ends."""
    logger.info("Loading the frozen networks, to train for %d steps.", base["SOLVER.MAX_ITER"])
    config = make_config(_with_cache(base, out), {"OUTPUT_DIR": str(out)})
    run_training(config, overrides, watch=True, conclude=partial(report_verdict, untuned=untuned))
    shutil.rmtree(out / _CACHE, ignore_errors=True)


def _fit_both(base: Settings, out: Path, overrides: Settings) -> None:
    detector = str(out / "detector")
    if pointed_checkpoint(out):
        logger.info("[1/2] The relation head has begun, so its detector stays as it is.")
    else:
        logger.info(
            "[1/2] Training the detector for %d steps. The time left is that of this stage.",
            base["SOLVER.MAX_ITER"],
        )
        config = make_config(base, {"MODEL.RELATION_ON": False, "OUTPUT_DIR": detector})
        run_training(config, overrides, watch=True)
    logger.info("[2/2] Training the relation head on its detections.")
    on_detector = {"MODEL.WEIGHT": "", "MODEL.PRETRAINED_DETECTOR_CKPT": detector}
    config = make_config(base, on_detector, {"OUTPUT_DIR": str(out)})
    run_training(config, overrides, watch=True, conclude=report_verdict)
