"""A training run's folder: its lock, log and records."""

import json
import logging
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sgg.config.load import Config
from sgg.engine.logger import log_file_only
from sgg.io.atomic import output_errors, write_text
from sgg.structures.errors import OutputError


@contextmanager
def lock_run_folder(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`, and copy the log to its `log.txt`."""
    with ExitStack() as stack:
        with output_errors(folder, "Choose another OUTPUT_DIR."):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                # A killed run's loader workers need a moment to let go of it.
                stack.enter_context(FileLock(folder / ".lock", timeout=2))
            except Timeout:
                raise OutputError(
                    f"{folder}: another run is writing here. Stop it, or choose another OUTPUT_DIR."
                ) from None
            handler = logging.FileHandler(folder / "log.txt", encoding="utf-8")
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


def write_records(folder: Path, config: Config, facts: Mapping[str, Any]) -> None:
    """Write `config.yml`, and `run.json` with the command, the versions and these `facts`."""
    write_text(folder / "config.yml", config.dump())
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
            output = subprocess.check_output(command, cwd=root, stderr=subprocess.DEVNULL)
            return output.decode().strip()
    return None
