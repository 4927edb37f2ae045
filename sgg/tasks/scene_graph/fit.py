"""From a data set to an SGDet model: by fine-tuning `open-vocab`, or a detector and then a head."""

import logging
import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sgg.checkpoints.file import Checkpoint, named_parts, open_checkpoint
from sgg.checkpoints.load_model import load_model, stored_settings
from sgg.checkpoints.resolve import OPEN_VOCAB, pointed_checkpoint
from sgg.config.build.datasets import Dataset, Datasets
from sgg.config.build.detector import DETECTOR, is_external
from sgg.config.build.model import validate_config
from sgg.config.load import Config, Section, make_config, read_shipped_config
from sgg.config.roles import only, select_keys, without
from sgg.config.schema import Settings
from sgg.engine.task import Report
from sgg.formats.api import read
from sgg.formats.table import GraphTable
from sgg.formats.vocabulary_file import write_vocabulary
from sgg.io.hub import STARTER_DETECTOR
from sgg.models.detectors.base import DETECTORS
from sgg.models.detectors.open_vocab import OpenVocabDetector
from sgg.models.relation.model import RelationModel
from sgg.models.relation.predicate_map import known_wordings
from sgg.runtime.world import DistContext
from sgg.structures.errors import ConfigError, DataError
from sgg.structures.graph import SceneGraph
from sgg.structures.vocabulary import Vocabulary
from sgg.tasks import run_training
from sgg.tasks.scene_graph.eval_loop import EvalLoop
from sgg.tasks.scene_graph.fit_report import Untuned, write_verdict
from sgg.tasks.scene_graph.task import build_trainable

logger = logging.getLogger(__name__)

_FROM_SCRATCH, _FINE_TUNING = (24, 300), (12, 200)  # epochs, and the fewest steps
_MAX_STEPS = 30_000
_CACHE, _CACHE_GB = ".detector-cache", 4.0
_NEW_PREDICATE_LR_FACTOR = 50
_VALIDATIONS = 4  # in each stage


def scaled_schedule(
    images: int, batch: int, epochs: int | None = None, default: tuple[int, int] = _FROM_SCRATCH
) -> Settings:
    """Return the length and the periods of a stage.

    Without `epochs`, a tiny data set still gets enough steps, and a huge one at most 30,000.
    """
    default_epochs, min_steps = default
    steps = math.ceil(images * (epochs or default_epochs) / batch)
    if epochs is None:
        steps = min(max(steps, min_steps), _MAX_STEPS)
    return {
        "SOLVER.MAX_ITER": steps,
        "SOLVER.VAL_PERIOD": _val_period(steps),
        "SOLVER.CHECKPOINT_PERIOD": min(math.ceil(steps / 4), 2000),
    }


def _val_period(steps: int) -> int:
    return max(1, math.ceil(steps / _VALIDATIONS))


def scaled_sizes(sizes: Section, photos: NDArray[np.int64]) -> Settings:
    """Return input sizes that do not enlarge the median of these (n, 2) image sizes."""
    scale = min(1.0, float(np.median(photos.min(1))) / sizes.MIN_SIZE_TEST)
    single = ("MIN_SIZE_TEST", "MAX_SIZE_TEST", "MAX_SIZE_TRAIN")
    return {f"INPUT.{key}": math.ceil(sizes[key] * scale) for key in single} | {
        "INPUT.MIN_SIZE_TRAIN": tuple(math.ceil(side * scale) for side in sizes.MIN_SIZE_TRAIN)
    }


def fit(
    data: str, out: Path, overrides: Settings, epochs: int | None, model: str | None = None
) -> Iterator[Report]:
    """Train an SGDet model on a data set, with settings that suit its size.

    Args:
        data: annotations in any known format.
        out: the run folder.
        overrides: the user's settings, which win over those chosen here, in both stages.
        epochs: the length of each stage. The default depends on the size of the data.
        model: an open-vocabulary model to fine-tune, in place of training a new one.

    Yields:
        Each stage's reports, as the stage ends. Nothing runs until they are asked for.

    Raises:
        SggError: if the settings, the data or the model are unusable, or training diverges.
    """
    start = _open_vocab_checkpoint(model) if model else None
    logger.info("Reading %s.", data)
    recipe = _fine_tuning_recipe(start) if start else _recipe(overrides)
    validate_config(make_config(recipe | overrides))
    base = recipe | _own_splits(data, make_config(recipe | overrides)) | overrides
    config = make_config(base)
    datasets = Datasets(config)
    _check_training_data(datasets)
    photos = np.concatenate([dataset.table.sizes for dataset in datasets.train])
    if not start and not any("_SIZE_" in key for key in overrides if key.startswith("INPUT.")):
        base |= scaled_sizes(config.INPUT, photos)
    default = _FINE_TUNING if start else _FROM_SCRATCH
    base |= scaled_schedule(len(photos), config.SOLVER.IMS_PER_BATCH, epochs, default) | overrides
    if "SOLVER.VAL_PERIOD" not in overrides:  # the length may be the user's
        base["SOLVER.VAL_PERIOD"] = _val_period(make_config(base).SOLVER.MAX_ITER)

    config = make_config(base, overrides=overrides)
    if start:
        yield from _fine_tune(start, config, datasets, out)
    elif is_external(config):
        yield from _fit_head(config, out)
    else:
        yield from _fit_both(config, datasets, out)
    if config.DATASETS.DETECTIONS:
        logger.info("Done. To use it: sgg predict PHOTOS --model %s --boxes DETECTIONS", out)
    else:
        logger.info("Done. To use it: sgg predict PHOTOS --model %s", out)


def _check_training_data(datasets: Datasets) -> None:
    """Refuse data with nothing to learn, before an hour goes into its detector."""
    datasets.vocabulary()
    for dataset in datasets.train:
        dataset.require_images()
    # A vocabulary file, or the held-out images, can name predicates that no training image has.
    if not any(dataset.table.counts("pairs").any() for dataset in datasets.train):
        raise DataError(
            f"{datasets.train[0].source}: its training images have no relations to learn. "
            "Annotate some."
        )


def _own_splits(data: str, config: Config) -> Settings:
    """Return the settings that name the data's splits, except those with no images of their own."""
    splits = read(data, encoding=config.DATASETS.ENCODING).splits
    named: Settings = {"DATASETS.TRAIN": (data,)}
    named |= {f"DATASETS.{split.upper()}": (data,) for split in ("val", "test") if split in splits}
    if len(named) > 1:
        datasets = Datasets(config.updated(named, {"DATASETS.HOLD_OUT": 0.0}))
        trained = {*datasets.train[0].table.ids}
        for key, found in (("DATASETS.VAL", datasets.val), ("DATASETS.TEST", datasets.test)):
            for each in found if key in named else ():
                # VG150 files that are too small to spare any validate on the training images.
                if not each.table or (each.as_original and trained <= {*each.table.ids}):
                    del named[key]
    return named


def _recipe(overrides: Settings) -> Settings:
    has_detections = bool(overrides.get("DATASETS.DETECTIONS"))
    has_options = any(key.startswith(f"{DETECTOR}.OPTIONS.") for key in overrides)
    name = overrides.get(
        f"{DETECTOR}.NAME", "Hub" if has_detections or has_options else "FasterRCNN"
    )
    if not DETECTORS[name].is_external:
        return read_shipped_config("fit_small.yaml")
    recipe = read_shipped_config("fit_hub.yaml")
    if name != "Hub":
        recipe = {k: v for k, v in recipe.items() if not k.startswith(f"{DETECTOR}.")}
    elif has_detections:
        # The user's own detector knows the user's names. Only the head can learn attributes.
        recipe[f"{DETECTOR}.RELABEL"] = bool(overrides.get("MODEL.ATTRIBUTE_ON"))
    elif overrides.get(f"{DETECTOR}.OPTIONS.detector", STARTER_DETECTOR) != STARTER_DETECTOR:
        del recipe[f"{DETECTOR}.OPTIONS.size"]  # not every detector takes another size
    return recipe


def _open_vocab_checkpoint(model: str) -> Checkpoint:
    checkpoint = open_checkpoint(model)
    if named_parts(checkpoint.settings or {}).get(f"{DETECTOR}.NAME") is not OpenVocabDetector:
        raise ConfigError(
            f"--model is {model}, and takes {OPEN_VOCAB} or a model that was fine-tuned from it. "
            "To start from other weights, use --set MODEL.WEIGHT in its place."
        )
    return checkpoint


def _fine_tuning_recipe(start: Checkpoint) -> Settings:
    own = without(stored_settings(start), select_keys("data", "SOLVER.*"))
    return own | read_shipped_config("fit_open_vocab.yaml")


def _fine_tune(start: Checkpoint, config: Config, datasets: Datasets, out: Path) -> list[Report]:
    """Fine-tune `start`. It keeps its attributes, and gains the data's only on request."""
    assert start.vocabulary is not None
    vocabulary = datasets.vocabulary(*datasets.val, *datasets.test)
    is_asked = "MODEL.ATTRIBUTE_ON" in config.overrides and config.MODEL.ATTRIBUTE_ON
    more = vocabulary.attributes if is_asked else ()
    attributes = tuple(dict.fromkeys((*start.vocabulary.attributes, *more)))
    if "DATASETS.VOCABULARY" not in config.overrides:
        names = out / "fit_vocabulary.json"
        if not pointed_checkpoint(out):
            write_vocabulary(names, replace(vocabulary, attributes=attributes))
        config = config.updated({"DATASETS.VOCABULARY": str(names)})
    counts = dict(
        zip(vocabulary.predicates, datasets.predicate_counts(vocabulary) or (), strict=True)
    )
    known = known_wordings(start.vocabulary.predicates, vocabulary.predicates)
    new_share = sum(n for name, n in counts.items() if name not in known) / sum(counts.values())
    config = config.updated(_head_learning_rate(config, new_share))
    untuned = partial(_untuned_graphs, start, vocabulary, _with_cache(config, out))
    return _fit_head(config.updated({"MODEL.WEIGHT": str(start.path)}), out, untuned)


def _head_learning_rate(config: Config, new_share: float) -> Settings:
    """Return the learning rates, given the share of relations whose predicate is new to the head.

    New predicates need a high learning rate, at which the head would overfit the known ones. The
    detector's learning rates stay as they are.
    """
    if "SOLVER.BASE_LR" in config.overrides:
        return {}
    scale = max(1.0, new_share * _NEW_PREDICATE_LR_FACTOR)
    factors = (f"{DETECTOR}.OPTIONS.{name}" for name in ("lr_factor", "query_lr_factor"))
    scaled = {key: config.settings[key] / scale for key in factors if key not in config.overrides}
    return scaled | {"SOLVER.BASE_LR": config.SOLVER.BASE_LR * scale}


def _untuned_graphs(
    start: Checkpoint, vocabulary: Vocabulary, tuned: Config, truth: GraphTable
) -> list[SceneGraph]:
    """Return what the model predicted before fine-tuning, given the same labels and predicates."""
    shared = only(tuned.settings, select_keys("CACHE.*", "DTYPE", "MODEL.DEVICE", "INPUT.*"))
    config, model, precision = load_model(start, make_config(stored_settings(start), shared))
    assert isinstance(model, RelationModel)
    model.extend_vocabulary(vocabulary.objects)
    model.detector.look_for(vocabulary.objects)
    model.use_predicates(vocabulary.predicates)
    eval_loop = EvalLoop(config, model, precision, DistContext())
    return [graph for _, graph in eval_loop.predict_graphs(Dataset("", "", truth, False))]


def _with_cache(config: Config, out: Path) -> Config:
    cache = {"CACHE.DIR": str(out / _CACHE), "CACHE.MAPS_GB": _CACHE_GB}
    is_users = config.CACHE.DIR or "CACHE.DIR" in config.overrides
    return config if is_users else config.updated(without(cache, config.overrides))


def _fit_head(config: Config, out: Path, untuned: Untuned | None = None) -> list[Report]:
    """Train on frozen networks. They are most of a step, so their outputs are cached meanwhile."""
    logger.info("Loading the frozen networks, to train for %d steps.", config.SOLVER.MAX_ITER)
    config = _with_cache(config, out).updated({"OUTPUT_DIR": str(out)})
    reports = run_training(config, monitor=True, after_test=partial(write_verdict, untuned=untuned))
    shutil.rmtree(out / _CACHE, ignore_errors=True)
    return reports


def _fit_both(config: Config, datasets: Datasets, out: Path) -> Iterator[Report]:
    """Train a detector, and then a relation head on it."""
    detector = str(out / "detector")
    if pointed_checkpoint(out):
        logger.info("[1/2] The relation head has begun, so its detector stays as it is.")
    else:
        # A head that cannot be built or held is refused before an hour goes into its detector.
        vocabulary = datasets.vocabulary(*datasets.val, *datasets.test)
        build_trainable(config, vocabulary, datasets.predicate_counts(vocabulary))
        logger.info(
            "[1/2] Training the detector for %d steps. The time left is that of this stage.",
            config.SOLVER.MAX_ITER,
        )
        yield from run_training(
            config.updated({"MODEL.RELATION_ON": False, "OUTPUT_DIR": detector}), monitor=True
        )
    logger.info("[2/2] Training the relation head on its detections.")
    on_detector = {"MODEL.WEIGHT": "", "MODEL.PRETRAINED_DETECTOR_CKPT": detector}
    config = config.updated(on_detector, {"OUTPUT_DIR": str(out)})
    yield from run_training(config, monitor=True, after_test=write_verdict)
