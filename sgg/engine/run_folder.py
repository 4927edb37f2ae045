"""A training run's folder: its lock, log and records."""

import json
import logging
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sgg.config.load import Config
from sgg.config.schema import Settings
from sgg.engine.logger import log_file_only
from sgg.io.atomic import lock_path, output_errors, remove_partials, write_text
from sgg.io.guard import back_up, claim, is_input, reading_outputs, require_named, require_writable
from sgg.io.text import read_json
from sgg.structures.errors import DataError, OutputError

logger = logging.getLogger(__name__)

_USED_CONFIG = "config.used.yml"  # in place of a config.yml that the command reads
_LOG_START = re.compile(rb"[\d-]{10} [\d:,]{12} (sgg|maskrcnn_benchmark)")
_SILENT = logging.CRITICAL + 1


@contextmanager
def lock_run_folder(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`, and copy the log to its `log.txt`."""
    require_named(folder)
    with ExitStack() as stack:
        with output_errors(folder, "Choose another OUTPUT_DIR."):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                # A killed run's loader workers need a moment to let go of it.
                stack.enter_context(FileLock(lock_path(folder / ".lock"), timeout=2))
            except Timeout:
                raise OutputError(
                    f"{folder}: another run is writing here. Stop it, or choose another OUTPUT_DIR."
                ) from None
            handler = _LogFile(folder / "log.txt")
        stack.callback(_close_quietly, handler)
        handler.setFormatter(logging.Formatter("%(asctime)s sgg %(levelname)s: %(message)s"))
        for each in (logging.getLogger("sgg"), log_file_only):
            each.addHandler(handler)
            stack.callback(each.removeHandler, handler)
        remove_partials(folder, seconds=0)  # the lock says that no run is making them
        yield


class _LogFile(logging.FileHandler):
    """Appends to a run's log, ours or the original's. Any other file of that name is kept."""

    def __init__(self, path: Path) -> None:
        if require_writable(path).exists():
            with path.open("rb") as file:
                start = file.read(80)
            if not _LOG_START.match(start):
                back_up(path)
        super().__init__(path, encoding="utf-8", errors="backslashreplace")

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(error := sys.exception(), OSError):
            super().handleError(record)
        elif self.level != _SILENT:
            self.setLevel(_SILENT)
            logger.warning("%s: ends here (%s).", self.baseFilename, error.strerror)


def _close_quietly(handler: logging.Handler) -> None:
    with suppress(OSError):  # on a full disk, the error that matters is already on its way
        handler.close()


def claim_records(folder: Path, settings: Settings | None) -> None:
    """Tell the guard which records are those of a run with `settings`, as after copying it."""
    with suppress(OSError):
        for path in filter(Path.is_file, (folder / "config.yml", folder / _USED_CONFIG)):
            if settings and path.read_bytes() == Config(settings).dump().encode():
                claim(path)
    with suppress(DataError), reading_outputs():
        if {"command", "versions"} <= read_json(folder / "run.json", dict).keys():
            claim(folder / "run.json")


def write_records(folder: Path, config: Config, facts: Mapping[str, Any]) -> None:
    """Write `config.yml`, and `run.json` with the command, the versions and these `facts`."""
    saved, text = folder / "config.yml", config.dump()
    if not is_input(saved):
        write_text(saved, text)
    elif saved.read_bytes() != text.encode():
        write_text(folder / _USED_CONFIG, text)
        logger.info("%s stays as it is. All settings of this run are in %s.", saved, _USED_CONFIG)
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
