"""Loading a checkpoint as a model that is ready to test, with the settings that it stores."""

import logging
from pathlib import Path
from typing import NamedTuple

import torch

from sgg.checkpoints.file import DETECTION, Checkpoint, open_checkpoint
from sgg.checkpoints.remap import vocabulary_of
from sgg.checkpoints.state_dict import load_weights
from sgg.config.build.debias import debiases_at_test_time
from sgg.config.build.detector import DETECTOR, head_protocol
from sgg.config.build.model import build_model
from sgg.config.load import Config, make_config, merge_settings, read_config_file
from sgg.config.roles import FIXED_BY_WEIGHTS, LOCAL, only, select_keys, without
from sgg.config.schema import DEFAULTS, HEAD, PREDICTOR, Settings
from sgg.models.base import Model
from sgg.models.optimize import optimize_for_cpu
from sgg.models.relation.model import RelationModel
from sgg.runtime.devices import Precision, friendly_oom, resolve_device
from sgg.structures.errors import CheckpointError, ConfigError
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# A config file that changes one of these from its default counts as an override.
_REQUESTS = ("MODEL.DETECTOR.NAME", "MODEL.ATTRIBUTE_ON")


class LoadedModel(NamedTuple):
    """A model in eval mode on its device, with the config and the precision that it runs with."""

    config: Config
    model: Model
    precision: Precision


def load_model(source: str | Path | Checkpoint, config: Config | None = None) -> LoadedModel:
    """Build a model and load all of a checkpoint's weights into it.

    Args:
        source: a checkpoint, or anything that `resolve_checkpoint` takes.
        config: the settings, with the user's overrides. The default is the checkpoint's own.
            The keys that the detector's weights depend on always come from the checkpoint.

    Returns:
        The model in eval mode on its device, with its config and precision.

    Raises:
        CheckpointError: if the checkpoint cannot be read, or does not fit the config.
        ConfigError: if an override contradicts the weights.
    """
    checkpoint = source if isinstance(source, Checkpoint) else open_checkpoint(source)
    config = config or make_config(stored_settings(checkpoint))
    config = merge_checkpoint_config(config, checkpoint.settings, checkpoint.path)
    precision = Precision.resolve(config.DTYPE, resolve_device(config.MODEL.DEVICE))
    _check_task(config, checkpoint)
    check_attributes(config, checkpoint)
    vocabulary = vocabulary_of(checkpoint, config)
    model = build_model(
        config,
        vocabulary,
        on_meta=True,
        predicate_counts=_predicate_counts(checkpoint, config, vocabulary),
        trained_with=checkpoint.settings or {},
    )
    load_weights(model, config, checkpoint, ignore_head=model.protocol is None)
    if isinstance(model, RelationModel):
        model.head.check_ready()
    logger.info("Loaded %s: all %d tensors are in place.", checkpoint.path, len(checkpoint.tensors))
    for note in model.notes():
        logger.info("%s", note)
    optimize_for_cpu(model)
    return LoadedModel(config, to_device(model, precision.device).eval(), precision)


def stored_settings(checkpoint: Checkpoint, config_file: str | Path | None = None) -> Settings:
    """Return `own_settings`, or raise a `CheckpointError` if they are not a scene-graph model's."""
    settings = own_settings(checkpoint, config_file)
    _require_scene_graph_task(settings, checkpoint.path)
    return settings


def own_settings(checkpoint: Checkpoint, config_file: str | Path | None = None) -> Settings:
    """Return a checkpoint's own settings, without its device and paths.

    The original's checkpoints hold none, so theirs come from `config_file`, or from the
    `config.yml` beside them.
    """
    if config_file is not None:
        settings = merge_settings(checkpoint.settings or {}, read_config_file(config_file))
    elif (saved := checkpoint.saved_settings()) is not None:
        settings = saved
    else:
        raise CheckpointError(
            f"{checkpoint.path}: holds no config, and there is no config.yml beside it. "
            "Give its config with --config-file."
        )
    return without(settings, LOCAL)


def _require_scene_graph_task(stored: Settings, source: object) -> None:
    if task := stored.get("TASK"):
        raise CheckpointError(
            f"{source}: was trained for the task {task}, and holds no scene-graph model. Give the "
            "checkpoint of a detector or a relation model."
        )


def merge_checkpoint_config(config: Config, stored: Settings | None, source: object) -> Config:
    """Return `config` with the detector and the pixel normalisation that some weights expect.

    Args:
        config: what the user asked for.
        stored: the settings that the weights were trained with, if they are known.
        source: names the weights in messages.

    Raises:
        ConfigError: if the user set one of those keys to another value.
    """
    current, stored = config.settings, stored or {}
    _require_scene_graph_task(stored, source)
    fixed = only(stored, FIXED_BY_WEIGHTS)
    changes = {key: value for key, value in fixed.items() if value != current[key]}
    requests = {key for key in _REQUESTS if current[key] != DEFAULTS[key]}
    for key in changes.keys() & (config.overrides | requests):
        raise ConfigError(
            f"{key} is set to {current[key]}, but {source} was trained with {changes[key]}. "
            "Leave that setting out."
        )
    if changes:
        listed = ", ".join(f"{key} {value}" for key, value in changes.items())
        logger.info("Using the settings that %s was trained with: %s.", source, listed)
    options = only(stored, select_keys(f"{DETECTOR}.OPTIONS"))
    return Config(merge_settings(options, current, changes), config.overrides)


def to_device(model: Model, device: torch.device) -> Model:
    """Move a model to `device`, with its trainable convolutions in channels-last order."""
    with friendly_oom(f"The weights alone do not fit on {device}. Free it, or use another."):
        model.to(device)
        # A frozen convolution prepares its own weights, so a copy of those would only take memory.
        for tensor in model.parameters():
            if tensor.requires_grad and tensor.ndim == 4:
                tensor.data = tensor.data.contiguous(memory_format=torch.channels_last)
    return model


def check_attributes(config: Config, checkpoint: Checkpoint) -> None:
    """Raise unless MODEL.ATTRIBUTE_ON suits a checkpoint of the original, which has no config."""
    has_them = checkpoint.has_attributes
    if checkpoint.is_original and has_them != config.MODEL.ATTRIBUTE_ON:
        raise CheckpointError(
            f"{checkpoint.path}: was trained {'with' if has_them else 'without'} attributes. "
            f"Set MODEL.ATTRIBUTE_ON {has_them}."
        )


def _predicate_counts(
    checkpoint: Checkpoint, config: Config, vocabulary: Vocabulary
) -> tuple[float, ...] | None:
    """Return a checkpoint's counts or, if it has none and a method needs them, its data's."""
    if checkpoint.predicate_counts or not debiases_at_test_time(config):
        return checkpoint.predicate_counts
    from sgg.config.build.datasets import Datasets  # slow to import, and seldom needed

    if not (datasets := Datasets(config)).has_training_files:
        return checkpoint.predicate_counts
    logger.info(
        "%s holds no predicate counts, so debiasing takes those of %s.",
        *(checkpoint.path, ", ".join(config.DATASETS.TRAIN)),
    )
    return datasets.predicate_counts(vocabulary)


def _check_task(config: Config, checkpoint: Checkpoint) -> None:
    """Raise unless the checkpoint has the config's head, and was trained for its protocol."""
    protocol, path = head_protocol(config), checkpoint.path
    if protocol and all(map(checkpoint.is_detector_tensor, checkpoint.tensors)):
        raise CheckpointError(
            f"{path}: holds a detector and no relation head. Give the checkpoint of a relation "
            "run, or test the detector alone with MODEL.RELATION_ON False."
        )
    settings, keys = config.settings, [PREDICTOR, f"{HEAD}.PREDICT_USE_VISION"]
    if settings[PREDICTOR] == "CausalAnalysisPredictor":
        keys.append(f"{HEAD}.CAUSAL.CONTEXT_LAYER")
    for key in keys if protocol else ():
        asked = settings[key]
        if (trained := (checkpoint.settings or {}).get(key, asked)) != asked:
            raise CheckpointError(
                f"{path}: was trained with {key} {trained}, not {asked}. Set it so."
            )
    if (task := protocol or DETECTION) not in checkpoint.tasks:
        raise CheckpointError(
            f"{path}: was trained for {', '.join(checkpoint.tasks)}, and {task} needs layers that "
            f"it never trained. Test it on one of those, or train a model for {task}."
        )
