"""Checking that a command may resume from the checkpoint in its folder."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sgg.checkpoints.file import Checkpoint
from sgg.checkpoints.resolve import resolve_checkpoint
from sgg.config.roles import NEW_SOLVER, resumable_keys, without
from sgg.config.schema import DEFAULTS, Settings
from sgg.io.hashing import file_digest
from sgg.structures.errors import CheckpointError, ConfigError, DataError

logger = logging.getLogger(__name__)

_DETECTOR = "MODEL.PRETRAINED_DETECTOR_CKPT"


def check_same_settings(checkpoint: Checkpoint, asked: Settings) -> None:
    """Log each setting that has changed since the checkpoint.

    Raises:
        ConfigError: if a change would make it another run.
    """
    settings, allowed = checkpoint.saved_settings(), resumable_keys(asked)
    if settings is None:
        logger.warning("%s has no config.yml to check the settings against.", checkpoint.path)
        return
    if checkpoint.is_original:
        allowed |= {_DETECTOR}  # most likely a path on another machine
    # The first command may have taken its backbone's settings from the weights that it began with.
    used, first_asked = DEFAULTS | settings, checkpoint.training.get("asked", {})
    changes = {
        key: f"{key} was {used.get(key)!r}, and is now {asked.get(key)!r}"
        for key in sorted(asked.keys() | used.keys())
        if asked.get(key) not in (used.get(key), first_asked.get(key, used.get(key)))
    }
    began_with = checkpoint.training.get("detector")
    if _DETECTOR in changes and began_with and detector_digest(asked[_DETECTOR]) == began_with:
        allowed |= {_DETECTOR}  # the file has only moved
    if refused := without(changes, allowed):
        raise ConfigError(
            f"{checkpoint.path} is from a run with other settings:"
            + "".join(f"\n  {changes[key]}" for key in refused)
            + "\nRestore them to resume, or choose another OUTPUT_DIR for a new run. To resume "
            f"with new SOLVER settings, add {NEW_SOLVER} True."
        )
    for change in changes.values():
        logger.warning("%s.", change)


def check_same_data(checkpoint: Checkpoint, digests: Mapping[str, Any]) -> None:
    """Raise a `DataError` unless the training sets have the digests that the run began with."""
    stored = checkpoint.training.get("data")
    if stored is not None and list(stored.values()) != list(digests.values()):
        raise _other_data(checkpoint, f"annotations than those now in {', '.join(digests)}")


def check_same_detections(checkpoint: Checkpoint, digest: str) -> None:
    """Raise a `DataError` unless the training images have the detections that the run began with.

    `digest` is empty for a run that reads none. Older checkpoints hold no digest, and pass.
    """
    if checkpoint.training.get("detections", digest) != digest:
        what = "detections than DATASETS.DETECTIONS now gives its training images"
        raise _other_data(checkpoint, what)


def _other_data(checkpoint: Checkpoint, what: str) -> DataError:
    return DataError(
        f"{checkpoint.path} was trained on other {what}. Restore them to resume, or choose another "
        "OUTPUT_DIR and give that checkpoint as MODEL.WEIGHT."
    )


def detector_digest(source: str) -> str | None:
    """Return a digest of the frozen detector's file, or None if that is not on this machine."""
    if not source or not Path(source).exists():
        return None
    try:
        path = resolve_checkpoint(source)
    except CheckpointError:
        return None  # a resumed run does not need it, and a new one reports it itself
    return file_digest(path)


def check_same_detector(checkpoint: Checkpoint, source: str) -> None:
    """Warn if the frozen detector's file has changed. The checkpoint holds the old weights."""
    stored = checkpoint.training.get("detector")
    if stored and detector_digest(source) not in (None, stored):
        logger.warning(
            "%s has changed since this run began. The run keeps the detector that it began with; "
            "to use the new one, choose another OUTPUT_DIR.",
            source,
        )
