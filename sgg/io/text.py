"""Reading text and JSON files, which may be gzipped, and writing gzipped ones."""

import codecs
import gzip
import operator
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO

import msgspec

from sgg.io.diagnosis import explain_content, require_accessible
from sgg.io.guard import note_input
from sgg.structures.errors import DataError, hint_for

UTF8 = "utf-8-sig"
MAX_BYTES = 2**32  # of a file that is read whole; Visual Genome's largest has 0.74 × 2³⁰
MAX_GZIP_RATIO = 200  # deflate reaches 1,000, but not on records that each have an id
_SMALL = 2**28  # bytes that a gzip file may unpack to at any ratio
_BLOCK = 2**20
_READ_AHEAD = 2**17  # bytes that gzip may have taken from the file and not yet unpacked
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_DAMAGE = (gzip.BadGzipFile, EOFError, zlib.error)
# As Python's json module writes them.
_NOT_FINITE = re.compile(r"[:,\[] ?-?(NaN|Infinity)\s*[,\]}]")


def stem_of(path: Path) -> str:
    """Return a file's name without its suffix: "train" for train.jsonl and train.jsonl.gz."""
    return Path(path.name.removesuffix(".gz")).stem


def suffix_of(path: Path) -> str:
    """Return a file's suffix in lower case: ".csv" for train.CSV and train.csv.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def gzipped_if_named(path: Path, file: IO[bytes]) -> Any:
    """Return `file`, wrapped in a gzip writer if `path` ends in .gz.

    The header holds no name and no time, so equal content gives equal bytes.
    """
    if path.suffix.lower() != ".gz":
        return file
    return gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=file, mtime=0)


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
    zipped = read_start(path, 2) == _GZIP_MAGIC
    opener: Any = gzip.open if zipped else open
    with _explained(path, encoding), opener(path, "rt", encoding=_codec(encoding)) as stream:
        if zipped:
            _unpacked_size(path, whole=False)
        yield stream


def read_text(path: Path, encoding: str = UTF8) -> str:
    """Return a whole text file, gzipped or not."""
    with open_text(path, encoding) as stream:
        if path.stat().st_size <= MAX_BYTES:
            if not isinstance(stream.buffer, gzip.GzipFile):
                return stream.read()
            # Only a large text is unpacked twice: first to measure it, keeping nothing.
            blocks = iter(lambda: stream.read(_BLOCK), "")
            start = list(islice(blocks, _SMALL // 2 // _BLOCK))
            if sum(map(len, start)) < _SMALL // 2 or _unpacked_size(path, whole=True) <= MAX_BYTES:
                return "".join([*start, *blocks])
    raise DataError(f"{path}: holds over the limit of {MAX_BYTES:,} bytes of text. Split it.")


def _unpacked_size(path: Path, *, whole: bool) -> int:
    """Return how far a gzip file unpacks, up to `MAX_BYTES`, and refuse a gzip bomb.

    Without `whole`, this stops as soon as the file looks ordinary.
    """
    size = 0
    # Damage is reported when the text is read, after what comes before it.
    with path.open("rb") as packed, gzip.open(packed) as stream, suppress(*_GZIP_DAMAGE):
        while size <= MAX_BYTES and (block := stream.read(_BLOCK)):
            size += len(block)
            if size > max(_SMALL, MAX_GZIP_RATIO * packed.tell()):
                raise DataError(
                    f"{path}: unpacks to over {MAX_GZIP_RATIO} times its size, which is past the "
                    "limit. If it does hold annotations, unpack it first."
                )
            if not whole and size < MAX_GZIP_RATIO * (packed.tell() - _READ_AHEAD):
                break
    return size


class Key:
    """A JSON key that equals no other, so that decoding keeps both entries of a repeated key."""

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
    except _GZIP_DAMAGE as error:
        raise DataError(f"{path}: is a damaged gzip file ({error}). Copy it again.") from error
    except OSError as error:
        require_accessible(path, DataError)
        hint = hint_for(error, "Check the path.")
        raise DataError(f"{path}: cannot be read ({error.strerror}). {hint}") from error
