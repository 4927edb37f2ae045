"""Atomic writes: a file appears whole or not at all, and only where the guard allows."""

import os
import platform
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from sgg.io.guard import back_up, claim, require_writable
from sgg.io.hashing import text_digest
from sgg.structures.errors import OutputError, hint_for

_HOST = text_digest(ascii(platform.node()))[:8]
_PARTIAL = re.compile(r"\..*\.(?P<process>\d{1,9})(-(?P<host>[0-9a-f]{8}))?\.partial", re.S)
_DAY_SECONDS = 24 * 3600


@contextmanager
def output_errors(path: Path | str, hint: str = "Choose another place.") -> Iterator[None]:
    """Turn an `OSError` into an `OutputError` that names `path`.

    `hint` ends the message if the error's number suggests no better one.
    """
    try:
        yield
    except OSError as error:
        message = f"{path}: cannot be written ({error.strerror or error}). {hint_for(error, hint)}"
        raise OutputError(message) from error


@contextmanager
def atomic_path(path: Path, *, scratch: bool = False) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` if the block succeeds.

    Args:
        path: the file. If it is a symbolic link, its target is replaced.
        scratch: whether it is in a folder that only sgg writes to, such as a cache. The checks
            of `sgg.io.guard` are then skipped.

    Raises:
        OutputError: the file cannot be written, or the guard refuses it.
    """
    target = path if scratch else require_writable(path)
    with output_errors(path):
        partial = partial_path(target)
        try:
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            if not scratch:
                require_writable(path)  # a lazy reader may have opened it meanwhile
                with suppress(OSError):
                    shutil.copymode(target, partial)
                back_up(target, partial)
                claim(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, scratch: bool = False) -> None:
    """Write a UTF-8 text file atomically. `scratch` is as in `atomic_path`."""
    with atomic_path(path, scratch=scratch) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def remove(path: Path) -> None:
    """Remove an outdated output, if it is there. The guard treats this as a write."""
    target = require_writable(path)
    with output_errors(path):
        back_up(target)
        target.unlink(missing_ok=True)


@contextmanager
def foreign_writer(paths: Iterable[Path]) -> Iterator[None]:
    """Apply the guard to files that the block writes without `atomic_path`, as a plug-in may."""
    targets = [require_writable(path) for path in paths if not path.is_dir()]
    for target in targets:
        with output_errors(target):
            back_up(target)
    try:
        yield
    finally:
        for target in targets:
            claim(target)


def lock_path(path: Path) -> Path:
    """Return `path` for use by a `FileLock`, which truncates it. A user's file is backed up."""
    with output_errors(path):
        require_writable(path)
        # On a file system without locks, a held lock file begins with a process id.
        with suppress(FileNotFoundError):
            if not re.match(rb"\d+\n|$", path.read_bytes()):
                back_up(path)
    return path


def partial_path(path: Path) -> Path:
    """Make the folder of `path`, and return this process's hidden temporary name for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_partials_once(path.parent.absolute())
    name = path.name if len(os.fsencode(path.name)) < 200 else text_digest(ascii(path.name))
    return path.with_name(f".{name}.{os.getpid()}-{_HOST}.partial")


def remove_partials(folder: Path, seconds: float = _DAY_SECONDS) -> None:
    """Remove what killed runs left: partial files whose process is gone, or that are this old."""
    with suppress(OSError):
        for path in folder.glob(".*.partial"):
            if not (found := _PARTIAL.fullmatch(path.name)):
                continue
            with suppress(OSError):  # another process was first
                is_dead = found["host"] in (None, _HOST) and _has_ended(int(found["process"]))
                if is_dead or time.time() - path.lstat().st_mtime > seconds:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


_remove_partials_once = lru_cache(maxsize=256)(remove_partials)  # a folder may be large


def _has_ended(process: int) -> bool:
    if os.name == "nt":  # where the signal 0 is Ctrl-C
        return False
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
