"""Checking that a resumed run has the detector and the detections that it began with."""

import logging
from pathlib import Path

from sgg.checkpoints.file import Checkpoint
from sgg.checkpoints.resolve import resolve_checkpoint
from sgg.engine.resume import changed_data_error
from sgg.io.hashing import file_digest
from sgg.structures.errors import CheckpointError

logger = logging.getLogger(__name__)


def detector_digest(source: str) -> str | None:
    """Return a digest of the frozen detector's file, or None if that is not on this machine."""
    if not source or not Path(source).exists():
        return None
    try:
        path = resolve_checkpoint(source)
    except CheckpointError:
        return None  # a resumed run does not need it, and a new one reports it itself
    return file_digest(path)


def is_moved_detector(checkpoint: Checkpoint, source: str) -> bool:
    """Return whether `source` is the detector that the run began with, at another path."""
    if checkpoint.is_original:  # it has no digest, and its path is most likely another machine's
        return True
    stored = checkpoint.training.get("detector")
    return bool(stored) and detector_digest(source) == stored


def check_same_detector(checkpoint: Checkpoint, source: str) -> None:
    """Warn if the frozen detector's file has changed. The checkpoint holds the old weights."""
    stored = checkpoint.training.get("detector")
    if stored and detector_digest(source) not in (None, stored):
        logger.warning(
            "%s has changed since this run began. The run keeps the detector that it began with; "
            "to use the new one, choose another OUTPUT_DIR.",
            source,
        )


def check_same_detections(checkpoint: Checkpoint, digest: str) -> None:
    """Raise a `DataError` unless the training images have the detections that the run began with.

    `digest` is empty for a run that reads none. Older checkpoints hold no digest, and pass.
    """
    if checkpoint.training.get("detections", digest) != digest:
        what = "detections than DATASETS.DETECTIONS now gives its training images"
        raise changed_data_error(checkpoint, what)
