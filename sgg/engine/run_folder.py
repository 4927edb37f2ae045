"""A training run's folder: its lock, log, records and checkpoints."""

import json
import logging
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from yacs.config import CfgNode

from sgg.config.loading import dump
from sgg.engine.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from sgg.engine.locating import FINAL, POINTER, numbered_checkpoints, pointed_checkpoint
from sgg.engine.results import log_file_only
from sgg.io.atomic import atomic_path, write_text
from sgg.structures.errors import CheckpointError, OutputError
from sgg.structures.vocabulary import BACKGROUND, Vocabulary

logger = logging.getLogger(__name__)

BEST = "model_best.pth"


@contextmanager
def lock_run_folder(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`, and copy the log to its `log.txt`."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # A killed run's loader workers need a moment to let go of it.
            stack.enter_context(FileLock(folder / ".lock", timeout=2))
            handler = logging.FileHandler(folder / "log.txt", encoding="utf-8")
        except Timeout:
            raise OutputError(
                f"{folder}: another run is writing here. Stop it, or choose another OUTPUT_DIR."
            ) from None
        except OSError as error:
            raise OutputError(
                f"{folder}: cannot be written ({error.strerror}). Choose another OUTPUT_DIR."
            ) from error
        stack.callback(_close_quietly, handler)
        handler.setFormatter(logging.Formatter("%(asctime)s sgg %(levelname)s: %(message)s"))
        for each in (logging.getLogger("sgg"), log_file_only):
            each.addHandler(handler)
            stack.callback(each.removeHandler, handler)
        for leftover in folder.glob(".model_*.partial"):
            leftover.unlink()
        yield


def _close_quietly(handler: logging.Handler) -> None:
    with suppress(OSError):  # on a full disk, the error that matters is already on its way
        handler.close()


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    """Return the newest checkpoint that can be read, or None if the run has yet to begin."""
    others = [
        path for path in (*numbered_checkpoints(folder)[::-1], folder / FINAL) if path.exists()
    ]
    pointed = pointed_checkpoint(folder)
    candidates = list(dict.fromkeys([pointed, *others] if pointed else others))
    for path in candidates:
        try:
            return read_checkpoint(path)
        except CheckpointError as error:
            if path == candidates[-1]:
                raise CheckpointError(
                    f"{error}\nThere is no earlier checkpoint to go on from. To start again, "
                    "choose another OUTPUT_DIR."
                ) from error
            logger.warning("%s Going back to the checkpoint before it.", error)
    return None


def save_as_newest(checkpoint: Checkpoint) -> None:
    write_checkpoint(checkpoint)
    _point_at(checkpoint.path)
    logger.info("Saved %s.", checkpoint.path)


def keep_originals(folder: Path) -> None:
    """Copy the two files of the original's run that going on with it will replace."""
    for path in (folder / "config.yml", folder / FINAL):
        copy = path.with_suffix(f".original{path.suffix}")
        if path.is_file() and not copy.exists():
            with atomic_path(copy) as partial:
                shutil.copyfile(path, partial)


def prune(folder: Path, steps: range, keep: int) -> None:
    """Of the numbered checkpoints within `steps`, keep the last `keep`; 0 keeps all."""
    within = [path for path in numbered_checkpoints(folder) if _step_of(path) in steps]
    for path in within[:-keep] if keep else []:
        path.unlink()


def roll_back(folder: Path, step: int) -> Path | None:
    """Set aside the numbered checkpoints after `step`, and return the one to go on from."""
    for path in numbered_checkpoints(folder):
        if _step_of(path) > step:
            path.replace(path.with_suffix(".diverged"))
    pointed = pointed_checkpoint(folder)
    for candidate in (pointed, *numbered_checkpoints(folder)[::-1], folder / FINAL):
        if candidate is not None and candidate.is_file():
            _point_at(candidate)
            return candidate
    (folder / POINTER).unlink(missing_ok=True)
    return None


def _point_at(path: Path) -> None:
    write_text(path.with_name(POINTER), str(path.absolute()))


def _step_of(path: Path) -> int:
    return int(path.stem.removeprefix("model_"))


def write_records(
    folder: Path, config: CfgNode, vocabulary: Vocabulary, facts: Mapping[str, Any]
) -> None:
    write_text(folder / "config.yml", dump(config))
    labels = dict(enumerate((BACKGROUND, *vocabulary.objects)))
    write_text(folder / "labels.json", json.dumps(labels, indent=2))
    packages = ("sgg", "torch", "torchvision", "numpy", "pillow")
    record = {
        "format_version": 1,
        "command": sys.argv,
        "seed": config.SEED,
        "commit": _commit(),
        "versions": {"python": platform.python_version(), **{p: version(p) for p in packages}},
        **facts,
    }
    write_text(folder / "run.json", json.dumps(record, indent=1) + "\n")


def _commit() -> str | None:
    """Return the commit of sgg's own checkout, or None for an installed package."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40"]
            return subprocess.check_output(
                command, cwd=root, stderr=subprocess.DEVNULL, text=True
            ).strip()
    return None
