"""Errors that a user can fix. The commands print them without a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class SggError(Exception):
    """Bad input or usage. The message names the file, the record, the cause and the fix."""


class ConfigError(SggError):
    """A setting is unknown, mistyped, or at odds with another."""


class DataError(SggError):
    """Annotations or predictions are missing or malformed."""


class PhotoError(SggError):
    """A photo cannot be read."""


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
