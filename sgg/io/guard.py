"""Protecting the user's files from being overwritten. Every write goes through this guard.

A file that the running command has read is never written. Any other file that sgg did not write
is renamed to NAME.bak before it is replaced. A log in the cache folder records which files sgg
wrote, by name, size and time, so a file that was edited since is the user's. Losing the log
costs a needless backup at worst.
"""

import filecmp
import itertools
import logging
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from sgg.io.cache import cache_folder
from sgg.io.hashing import text_digest
from sgg.structures.errors import OutputError, explain_failure, hint_for

logger = logging.getLogger(__name__)

_LOG_FOLDER = Path("written", "v1")  # a file for each first byte of an entry
_ANY_WRITE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH

# Whether each file that the running command has opened is an input. Threads share it.
_is_input: dict[int, bool] | None = None
_is_noting = ContextVar("is_noting", default=True)
_unsaved: set[str] = set()  # the entries that could not be written to the log


@contextmanager
def guarded_command() -> Iterator[None]:
    """Treat the block as one command: until it ends, no file that it reads can be written."""
    global _is_input
    before, _is_input = _is_input, {}
    try:
        yield
    finally:
        _is_input = before


def note_input(path: Path | str) -> None:
    """Tell the guard that the command reads `path`. Its own outputs stay outputs."""
    if _is_input is not None and _is_noting.get() and (status := _status(path)):
        _is_input.setdefault(_identity(status), True)


@contextmanager
def reading_outputs() -> Iterator[None]:
    """Let the block read outputs, to resume or to compare them, without making them inputs."""
    token = _is_noting.set(False)
    try:
        yield
    finally:
        _is_noting.reset(token)


def is_input(path: Path) -> bool:
    """Return whether the running command reads this file, under any name."""
    status = _status(path)
    return bool(status and _is_input and _is_input.get(_identity(status)))


def require_named(path: Path) -> None:
    """Refuse `-` as an output path, since other programs take it for standard output."""
    if path.parts[:1] == ("-",):
        raise OutputError("-: this output cannot go to standard output. Name a file or a folder.")


def require_writable(path: Path) -> Path:
    """Return the file that writing `path` creates or replaces: for a symbolic link, its target.

    Raises:
        OutputError: it is an input, is read-only, or is not a regular file.
    """
    require_named(path)
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        mode = stat.S_IFREG | _ANY_WRITE
    except OSError as error:
        hint = hint_for(error, "Choose another place.")
        raise OutputError(f"{path}: cannot be written ({error.strerror}). {hint}") from error
    except ValueError as error:
        raise OutputError(explain_failure(error, path)) from error
    if not stat.S_ISREG(mode):
        kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
        raise OutputError(f"{path}: is not a file, but {kind}. Name a plain file.")
    if is_input(path):
        raise OutputError(f"{path}: is part of the input. Choose another place to write to.")
    if not mode & _ANY_WRITE:
        raise OutputError(f"{path}: is read-only. Make it writable, or choose another place.")
    return path.resolve() if path.is_symlink() else path


def claim(path: Path, content: Path | None = None) -> None:
    """Record that sgg wrote `path`. `content` is a temporary file that will be renamed to it."""
    if not (status := _status(content or path)):
        return
    if _is_input is not None:
        _is_input.setdefault(_identity(status), False)
    entry = _entry(path, status)
    try:
        (log := _log_file(entry)).parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            file.write(f"{entry}\n".encode())
    except OSError:
        _unsaved.add(entry)


def back_up(path: Path, content: Path | None = None) -> None:
    """Rename a user's file to NAME.bak, unless it is empty or equal to the file `content`."""
    status = _status(path)
    if not status or not status.st_size or is_claimed(path):
        return
    with suppress(OSError):  # what cannot be read is kept too
        filecmp.clear_cache()
        if content and filecmp.cmp(path, content, shallow=False):
            return
    names = (f"{path.name}.bak{number if number > 1 else ''}" for number in itertools.count(1))
    backup = next(each for each in map(path.with_name, names) if not os.path.lexists(each))
    path.rename(backup)
    logger.warning("%s: is not known as an output of sgg's, so it is kept as %s.", path, backup)


def is_claimed(path: Path) -> bool:
    """Return whether sgg wrote the file, and it has not changed since."""
    with suppress(OSError):
        entry = _entry(path, path.stat())
        return entry in _unsaved or entry.encode() in _log_file(entry).read_bytes()
    return False


def _status(path: Path | str) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116 - for speed, as every image comes by
    except (OSError, ValueError):
        return None


def _identity(status: os.stat_result) -> int:
    # With the size and the time, since a deleted file's inode number is reused.
    return hash((status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns))


def _entry(path: Path, status: os.stat_result) -> str:
    # Without the folder, which may be moved.
    return text_digest(ascii((path.name, status.st_size, status.st_mtime_ns)))[:16]


def _log_file(entry: str) -> Path:
    return cache_folder() / _LOG_FOLDER / entry[:2]
