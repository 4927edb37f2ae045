"""Checking that a command may resume from the checkpoint in its folder."""

import logging
from collections.abc import Mapping
from typing import Any

from sgg.checkpoints.file import Checkpoint
from sgg.config.roles import NEW_SOLVER, resumable_keys, without
from sgg.config.schema import DEFAULTS
from sgg.engine.task import Task
from sgg.structures.errors import ConfigError, DataError

logger = logging.getLogger(__name__)


def check_same_settings(checkpoint: Checkpoint, task: Task[Any]) -> None:
    """Log each setting that has changed since the checkpoint.

    Raises:
        ConfigError: if a change would make it another run.
    """
    settings, asked = checkpoint.saved_settings(), task.config.settings
    if settings is None:
        logger.warning("%s has no config.yml to check the settings against.", checkpoint.path)
        return
    # The first command may have taken its backbone's settings from the weights that it began with.
    used, first_asked = DEFAULTS | settings, checkpoint.training.get("asked", {})
    changes = {
        key: f"{key} was {used.get(key)!r}, and is now {asked.get(key)!r}"
        for key in sorted(asked.keys() | used.keys())
        if asked.get(key) not in (used.get(key), first_asked.get(key, used.get(key)))
    }
    allowed = resumable_keys(asked) | task.harmless_changes(checkpoint, changes.keys())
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
        raise changed_data_error(checkpoint, f"annotations than those now in {', '.join(digests)}")


def changed_data_error(checkpoint: Checkpoint, what: str) -> DataError:
    """Return the error for a run whose training data has changed. `what` follows "other"."""
    return DataError(
        f"{checkpoint.path} was trained on other {what}. Restore them to resume, or choose another "
        "OUTPUT_DIR and give that checkpoint as MODEL.WEIGHT."
    )
