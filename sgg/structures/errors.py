"""Errors that a user can fix. The commands print them without a traceback."""

import difflib
import errno
from collections.abc import Iterable, Sequence


class SggError(Exception):
    """The base class of all errors that bad input or usage causes.

    The message names the file, the record, the cause and the fix.
    """


class ConfigError(SggError):
    """A setting is unknown, mistyped, or conflicts with another."""


class DataError(SggError):
    """Annotations or predictions are missing or malformed."""


class PhotoError(SggError):
    """A photo cannot be read."""


class DamagedVideo(PhotoError):
    """A video cannot be read past some frame."""


class CheckpointError(SggError):
    """Weights are missing, damaged, or made for another model."""


class OutputError(SggError):
    """A result cannot be written."""


class TrainingError(SggError):
    """A training run cannot continue."""


class ResourceError(SggError):
    """The machine has run out of memory, or a process of the job is lost."""


class Stopped(Exception):
    """A run was stopped by a signal, and has saved its state."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_status = 128 + signal_number


_FREE_SPACE = "Free some space, or choose another place."
_HINTS = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EFBIG: _FREE_SPACE,
    errno.EACCES: "Change the permissions of it or its folder, or choose another place.",
    errno.EROFS: "Choose a place that can be written.",
    errno.ELOOP: "Remove the link that leads back to itself.",
    errno.ENAMETOOLONG: "Give a shorter name.",
    errno.EMFILE: "Raise the limit with `ulimit -n`.",
}
# Python and pathlib report these without an error number.
_BAD_PATHS = {
    "Symlink loop": _HINTS[errno.ELOOP],
    "embedded null": "No file name can hold a NUL character. Remove it.",
    "Could not determine home": "Write the path without ~.",
}


def hint_for(error: OSError, otherwise: str) -> str:
    """Return a hint on fixing an `OSError`, chosen by its errno, or else `otherwise`."""
    if "No usable temporary directory" in str(error):
        return "Free some space there, or name another folder in TMPDIR."
    return _HINTS.get(error.errno or 0, otherwise)


def explain_failure(error: BaseException, path: object = None) -> str | None:
    """Return the message for an error that the user or the machine caused, or None for a bug."""
    if isinstance(error, SggError):
        return str(error)
    if isinstance(error, MemoryError):
        return "The machine has run out of memory. Free some, or give a smaller input."
    if isinstance(error, OSError) and error.errno:
        hint = hint_for(error, "Check the path and the disk.")
        if name := path or error.filename:
            return f"{name}: {error.strerror}. {hint}"
        if hint == _FREE_SPACE:
            return f"The output cannot be written ({error.strerror}). {hint}"
        return f"{error.strerror}. {hint}"
    for words, hint in _BAD_PATHS.items() if isinstance(error, ValueError | RuntimeError) else ():
        if words in str(error):
            place = repr(str(path)) if path else "A path"
            return f"{place}: cannot be used ({str(error).rstrip('.')}). {hint}"
    return None


def suggest(name: str, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the choice nearest to `name`, or "" if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def list_some(items: Sequence[object], max_count: int = 5, separator: str = ", ") -> str:
    """Join the first few items, and count the rest."""
    shown = separator.join(str(item) for item in items[:max_count])
    more = len(items) - max_count
    return f"{shown}{separator}and {more} more" if more > 0 else shown
