"""From a data set to an SGDet model: a detector, new or borrowed, then a relation head."""

import logging
import math
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from sgg.config.detector import DETECTOR, check_detector, is_outside
from sgg.config.heads import check_head
from sgg.config.loading import make_config, read_config_file
from sgg.config.schema import Settings
from sgg.engine.datasets import Datasets
from sgg.engine.locating import pointed_checkpoint
from sgg.engine.training_run import run_training
from sgg.engine.verdict import Untuned, report_verdict
from sgg.formats.reading import read
from sgg.io.hub import STARTER_DETECTOR
from sgg.models.detectors.base import DETECTORS

logger = logging.getLogger(__name__)

_PASSES = 24
_LEAST_STEPS = 300
_MOST_STEPS = 30_000
_CACHE_GB = 4.0
_VALIDATIONS = 4  # in each stage


def scaled_schedule(images: int, batch: int, passes: int | None = None) -> Settings:
    """By default, a tiny data set still gets enough steps, and a huge one no more than a day's."""
    steps = math.ceil(images * (passes or _PASSES) / batch)
    if passes is None:
        steps = min(max(steps, _LEAST_STEPS), _MOST_STEPS)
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


def fit(data: str, out: Path, typed: Settings, passes: int | None) -> None:
    """`typed` outranks all that is worked out here, in both stages."""
    logger.info("Reading %s.", data)
    splits = read(data, encoding=make_config(typed).DATASETS.ENCODING).splits
    named = {"DATASETS.TRAIN": (data,)}
    named |= {f"DATASETS.{split.upper()}": (data,) for split in ("val", "test") if split in splits}
    base = _recipe(typed) | named | typed
    config = make_config(base)
    check_head(config)
    check_detector(config)
    datasets = Datasets(config)
    datasets.vocabulary()  # refuses data with no relations before an hour goes into its detector
    for dataset in datasets.train:
        dataset.require_images()
    photos = np.concatenate([dataset.table.sizes for dataset in datasets.train])
    if not any("_SIZE_" in key for key in typed if key.startswith("INPUT.")):
        base |= scaled_sizes(config.INPUT, photos)
    base |= scaled_schedule(len(photos), config.SOLVER.IMS_PER_BATCH, passes) | typed
    if "SOLVER.VAL_PERIOD" not in typed:  # the length may be the user's
        base["SOLVER.VAL_PERIOD"] = _val_period(make_config(base).SOLVER.MAX_ITER)

    if is_outside(config):
        _fit_head(base, out, typed)
    else:
        _fit_both(base, out, typed)
    hint = " --boxes DETECTIONS" if config.DATASETS.DETECTIONS else ""
    logger.info("Done. To use it: sgg predict PHOTOS --model %s%s", out, hint)


def _recipe(typed: Settings) -> Settings:
    is_listed = bool(typed.get("DATASETS.DETECTIONS"))
    has_options = any(key.startswith(f"{DETECTOR}.OPTIONS.") for key in typed)
    name = typed.get(f"{DETECTOR}.NAME", "Hub" if is_listed or has_options else "FasterRCNN")
    if not DETECTORS[name].is_outside:
        return read_config_file("fit_small.yaml")
    recipe = read_config_file("fit_hub.yaml")
    if name != "Hub":
        recipe = {k: v for k, v in recipe.items() if not k.startswith(f"{DETECTOR}.")}
    elif is_listed:
        # The user's own detector knows the user's names. Only the head can learn attributes.
        recipe[f"{DETECTOR}.RELABEL"] = bool(typed.get("MODEL.ATTRIBUTE_ON"))
    elif typed.get(f"{DETECTOR}.OPTIONS.detector", STARTER_DETECTOR) != STARTER_DETECTOR:
        del recipe[f"{DETECTOR}.OPTIONS.size"]  # not every detector takes another size
    return recipe


def _fit_head(base: Settings, out: Path, typed: Settings, untuned: Untuned | None = None) -> None:
    """The frozen networks are most of a step, so their outputs are kept until the run ends."""
    cache = out / ".detector-cache"
    cached = {} if "CACHE.DIR" in typed else {"CACHE.DIR": str(cache), "CACHE.MAPS_GB": _CACHE_GB}
    logger.info("Loading the frozen networks, to train for %d steps.", base["SOLVER.MAX_ITER"])
    config = make_config(cached, base, {"OUTPUT_DIR": str(out)})
    run_training(config, typed, watch=True, conclude=partial(report_verdict, untuned=untuned))
    shutil.rmtree(cache, ignore_errors=True)


def _fit_both(base: Settings, out: Path, typed: Settings) -> None:
    detector = str(out / "detector")
    if pointed_checkpoint(out):
        logger.info("[1/2] The relation head has begun, so its detector stays as it is.")
    else:
        logger.info(
            "[1/2] Training the detector for %d steps. The time left is that of this stage.",
            base["SOLVER.MAX_ITER"],
        )
        config = make_config(base, {"MODEL.RELATION_ON": False, "OUTPUT_DIR": detector})
        run_training(config, typed, watch=True)
    logger.info("[2/2] Training the relation head on its detections.")
    on_detector = {"MODEL.WEIGHT": "", "MODEL.PRETRAINED_DETECTOR_CKPT": detector}
    config = make_config(base, on_detector, {"OUTPUT_DIR": str(out)})
    run_training(config, typed, watch=True, conclude=report_verdict)
