"""The on-disk cache of big files' tables, valid until a file that they were read from changes."""

import logging
import math
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from sgg.formats.base import FORMATS, Fault, Source
from sgg.formats.table import Arrays, GraphTable
from sgg.io.atomic import atomic_path, write_text
from sgg.io.cache import cache_folder
from sgg.io.guard import note_input
from sgg.io.hashing import Stamp, code_digest, stamp, text_digest
from sgg.structures.errors import OutputError
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

MIN_BYTES = 2**20  # a smaller file is parsed too quickly to be worth caching


class CacheEntry(msgspec.Struct):
    """What is known about a cached table without opening it."""

    format_name: str
    vocabulary: Vocabulary
    declared: bool
    counts: dict[str, int]
    watched: dict[str, Stamp]
    warnings: list[Fault] = []
    checksum: int | None = None  # of the arrays' file; the first release stored none


class Cached(NamedTuple):
    table: GraphTable
    entry: CacheEntry


def load(source: Source, variant: str) -> Cached | None:
    """Return the source's cached table, or None if it is absent, stale or damaged."""
    index = _index_path(source, variant)
    try:
        entry = msgspec.json.decode(index.read_bytes(), type=CacheEntry)
        if any(stamp(path) != then for path, then in entry.watched.items()):
            return None
        if entry.checksum is not None and entry.checksum != _checksum(_arrays_path(index, entry)):
            logger.warning("%s: its cached table is damaged, so it is read again.", source.path)
            index.unlink()
            return None
        for path in entry.watched:
            note_input(path)
        return _mapped(index, entry)
    except (OSError, ValueError, EOFError, msgspec.DecodeError):
        return None  # absent or damaged, so it is made again


def store(source: Source, variant: str, table: GraphTable, entry: CacheEntry) -> Cached:
    """Return the same table, mapped from the cache if the file is worth caching."""
    if sum(size for size, _, _ in filter(None, entry.watched.values())) < MIN_BYTES:
        return Cached(table, entry)
    index = _index_path(source, variant)
    try:
        arrays = _arrays_path(index, entry)
        _save_arrays(arrays, table.arrays)
        entry.checksum = _checksum(arrays)
        write_text(index, msgspec.json.encode(entry).decode(), scratch=True)
    except (OutputError, UnicodeError) as error:
        logger.warning("%s is not cached (set SGG_CACHE_DIR to move it): %s", source.path, error)
        return Cached(table, entry)
    _remove_outdated(index, arrays)
    return _mapped(index, entry)


def _checksum(path: Path) -> int:
    """Return a file's CRC-32. It is checked at every start, for which SHA-256 is too slow."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _mapped(index: Path, entry: CacheEntry) -> Cached:
    arrays = _MappedArrays(_arrays_path(index, entry))
    return Cached(GraphTable(arrays, entry.vocabulary, entry.declared), entry)


def _remove_outdated(index: Path, current: Path) -> None:
    # The previous version stays, since the workers of a running job open it by name.
    with suppress(OSError):
        others = set(index.parent.glob(f"{index.stem}-*.npy")) - {current}
        for path in sorted(others, key=lambda path: path.stat().st_mtime)[:-1]:
            path.unlink()


def reader_versions() -> tuple[object, object]:
    """Return a value that changes with any reader's code or options, to invalidate caches."""
    readers = [stamp(path) for path in sorted(Path(__file__).parent.rglob("*.py"))]
    plugged = [(code_digest(cls), cls().options) for cls in FORMATS.plugged_in().values()]
    return readers, plugged


def _index_path(source: Source, variant: str) -> Path:
    key = (source.folder / source.path.name, source.options, variant, *reader_versions())
    return cache_folder() / "tables" / f"{_hash(key)}.json"


def _arrays_path(index: Path, entry: CacheEntry) -> Path:
    return index.with_name(f"{index.stem}-{_hash(entry.watched)}.npy")


def _hash(value: object) -> str:
    return text_digest(repr(value))[:20]


def _save_arrays(path: Path, arrays: Arrays) -> None:
    """Write the arrays in .npy form, one after another. Each has one field, which names it."""
    with atomic_path(path, scratch=True) as partial, partial.open("wb") as stream:
        for name, array in arrays.items():
            named = np.ascontiguousarray(array).view([(name, array.dtype)])
            npy.write_array(stream, named, (1, 0), allow_pickle=False)
            stream.write(bytes(-stream.tell() % npy.ARRAY_ALIGN))


class _MappedArrays(dict[str, NDArray[Any]]):
    """The arrays of a file from `_save_arrays`. Its pickle is the path alone."""

    def __init__(self, path: Path) -> None:
        mapped = np.asarray(np.memmap(path, mode="r"))
        with path.open("rb") as stream:
            while stream.tell() < len(mapped):
                npy.read_magic(stream)
                shape, _, dtype = npy.read_array_header_1_0(stream)
                block = np.frombuffer(mapped, dtype, math.prod(shape), stream.tell()).reshape(shape)
                stream.seek(block.nbytes + -block.nbytes % npy.ARRAY_ALIGN, os.SEEK_CUR)
                # Older files hold one record, with a field for each array. That ends at 2 GB.
                names = dtype.names or ()
                self.update({name: block[name][0] if names[1:] else block[name] for name in names})
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._path,)
