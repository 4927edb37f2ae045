"""Turning a file's bytes into text, and JSON text into typed values."""

import codecs
import gzip
import operator
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import msgspec

from sgg.io.diagnosis import explain_content, require_accessible
from sgg.io.guard import note_input
from sgg.structures.errors import DataError, cure_for

UTF8 = "utf-8-sig"
MAX_CHARACTERS = 2**32  # of a file that is read whole; Visual Genome's largest has 0.74 × 2³⁰
_BLOCK = 2**20  # characters
_GZIP_MAGIC = b"\x1f\x8b"
# As Python's json module writes them.
_NOT_FINITE = re.compile(r"[:,\[] ?-?(NaN|Infinity)\s*[,\]}]")


def read_start(path: Path, count: int) -> bytes:
    """Return the first bytes of the file as it is stored."""
    note_input(path)
    with _explained(path, UTF8):
        if path.is_fifo():
            raise DataError(f"{path}: is a pipe, which can be read only once. Save it as a file.")
        with path.open("rb") as stream:
            return stream.read(count)


@contextmanager
def open_text(path: Path, encoding: str = UTF8) -> Iterator[TextIO]:
    """Open a text file, gzipped or not. Whatever goes wrong in reading it is a DataError."""
    opener: Any = gzip.open if read_start(path, 2) == _GZIP_MAGIC else open
    with _explained(path, encoding), opener(path, "rt", encoding=_codec(encoding)) as stream:
        yield stream


def read_text(path: Path, encoding: str = UTF8) -> str:
    """Return a whole text file, gzipped or not."""
    with open_text(path, encoding) as stream:
        if path.stat().st_size <= MAX_CHARACTERS:
            # One read of the whole limit would ask the system for that much memory.
            coming = iter(lambda: stream.read(_BLOCK), "")
            blocks = list(islice(coming, MAX_CHARACTERS // _BLOCK + 1))
            if sum(map(len, blocks)) <= MAX_CHARACTERS:
                return "".join(blocks)
    raise DataError(f"{path}: is over the limit of {MAX_CHARACTERS:,} characters. Split it.")


class Key:
    """A JSON object's key that equals no other, so that decoding keeps both entries of a repeat."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


def decode_json(text: str | msgspec.Raw, cls: Any) -> Any:
    """Return JSON text decoded as the type `cls`. Numbers may be in quotes."""
    return msgspec.json.decode(text, type=cls, strict=False, dec_hook=operator.call)


def read_json(path: Path, cls: Any = Any, encoding: str = UTF8) -> Any:
    """Return a JSON file decoded as the type `cls`, or raise a `DataError` that says why not."""
    text = read_text(path, encoding)
    with _json_explained(path, text):
        return decode_json(text, cls)


def read_records(path: Path, encoding: str = UTF8) -> list[msgspec.Raw]:
    """Return the undecoded entries of a JSON list, or the values of a file without a list."""
    text = read_text(path, encoding)
    with _json_explained(path, text):
        if re.match(r"\s*\{", text):
            return msgspec.json.Decoder(msgspec.Raw).decode_lines(text)
        return decode_json(text, list[msgspec.Raw])


@contextmanager
def _json_explained(path: Path, text: str) -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise DataError(f"{path}: {error}. Correct that entry.") from error
    except (msgspec.DecodeError, RecursionError) as error:
        cause = explain_content(path, annotations=True) or explain_bad_json(error, text)
        raise DataError(f"{path}: {cause}") from error


def explain_bad_json(error: Exception, text: str = "") -> str:
    """Return the cause and a hint for an error from the JSON parser."""
    if isinstance(error, RecursionError):
        return "is nested hundreds of levels deep, which is past the limit. Flatten it."
    if found := _NOT_FINITE.search(text):
        return (
            f"is not valid JSON ({error}): it holds {found[1]}. Give finite numbers. "
            "If a model wrote them, it may have diverged."
        )
    if "invalid character" in str(error):
        return f"is not valid JSON ({error}). Look for a NaN, a comment or a single quote there."
    return f"is not valid JSON ({error}). Correct it, or copy it again if it was cut short."


def _codec(encoding: str) -> str:
    try:
        "".encode(encoding)  # refuses codecs that are not for text
    except (LookupError, ValueError):
        raise DataError(
            f"There is no encoding named {encoding!r}. Try utf-8, utf-16 or cp1252."
        ) from None
    return UTF8 if codecs.lookup(encoding).name == "utf-8" else encoding


@contextmanager
def _explained(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        if cause := explain_content(path, annotations=True):
            raise DataError(f"{path}: {cause}") from error
        raise DataError(
            f"{path}: is not {'UTF-8' if encoding == UTF8 else encoding} text. Save it as UTF-8, "
            "or name its encoding with --encoding, such as cp1252 or utf-16."
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path}: is a damaged gzip file ({error}). Copy it again.") from error
    except OSError as error:
        require_accessible(path, DataError)
        cure = cure_for(error, "Check the path.")
        raise DataError(f"{path}: cannot be read ({error.strerror}). {cure}") from error
