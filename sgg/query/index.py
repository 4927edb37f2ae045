"""The search index: an SQLite database of the graphs, with an inverted index of their terms.

A term is (label, "", ""), (label, attribute, "") or (label, predicate, label). Its postings are
the numbers of the graphs that have it, each with its best score there. Terms are the graphs' own
names, so the index does not depend on the English word lists.
"""

import logging
import math
import os
import sqlite3
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from sgg.formats.api import GraphSource, read
from sgg.formats.base import Fault
from sgg.formats.table_cache import MIN_BYTES, reader_versions
from sgg.io.atomic import atomic_path
from sgg.io.cache import cache_folder
from sgg.io.guard import note_input
from sgg.io.hashing import Stamp, stamp, text_digest
from sgg.query.matching import object_scores, scored_attributes, scored_edges
from sgg.query.names import Candidates, NameLookup
from sgg.query.tagger import Tagger
from sgg.structures.errors import DataError, OutputError
from sgg.structures.graph import COLUMNS, SceneGraph

logger = logging.getLogger(__name__)

VERSION = 1
# Postings are written out whenever either count is reached, which bounds the memory.
MAX_BUFFERED_POSTINGS, MAX_BUFFERED_TERMS = 20_000_000, 500_000
MIN_SCORE = 1e-30  # stands for a score of 0, since 0 means "not found"
NO_NAME = {"": 1.0}

_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE graphs (number INTEGER PRIMARY KEY, columns BLOB);
CREATE TABLE terms (first TEXT, middle TEXT, last TEXT, graphs BLOB, scores BLOB);
CREATE TABLE notes (name TEXT PRIMARY KEY, value BLOB);
"""
# A + makes SQLite filter by a list, where seeking each of its many names would take longer.
_POSTINGS = """
SELECT * FROM terms WHERE first IN (SELECT value FROM json_each(?))
AND +middle IN (SELECT value FROM json_each(?)) AND {}last IN (SELECT value FROM json_each(?))
"""
_FRAME = np.dtype([("video", "i8"), ("frame", "f8"), ("time", "f8"), ("graph", "i8")])
_Term = tuple[str, str, str]


class Postings(NamedTuple):
    """The graphs that have one term, with its best score in each."""

    closeness: float
    graphs: NDArray[np.uint32]
    scores: NDArray[np.float32]


class _Provenance(msgspec.Struct):
    """What a stored index was made from, and by which code."""

    version: str
    watched: dict[str, Stamp]
    warnings: list[Fault]


class Index:
    """An open index of graphs, which are numbered from 0 in their order. See `open_index`."""

    def __init__(self, database: sqlite3.Connection, path: Path | None = None) -> None:
        self._database, self._path = database, path
        weakref.finalize(self, database.close)
        self._count: int = self._metadata("count")
        self.names = NameLookup(*(names := self._metadata("names")))
        self.tagger = Tagger(*names)

    def __len__(self) -> int:
        return self._count

    def graph(self, number: int) -> SceneGraph:
        """Return a graph, without its file's unknown keys."""
        with self._reading():
            select = "SELECT columns FROM graphs WHERE number = ?"
            return _unpacked(self._database.execute(select, (number,)).fetchone()[0])

    def postings(
        self, first: Candidates, middle: Candidates, last: Candidates
    ) -> Iterator[Postings]:
        """Yield the postings of each term that is made of these names."""
        if not (first and middle and last):
            return
        lists = [msgspec.json.encode([*names]).decode() for names in (first, middle, last)]
        select = _POSTINGS.format("+" if len(last) > 200 else "")
        with self._reading():
            for a, b, c, graphs, scores in self._database.execute(select, lists):
                arrays = np.frombuffer(graphs, np.uint32), np.frombuffer(scores, np.float32)
                yield Postings(first[a] * middle[b] * last[c], *arrays)

    @cached_property
    def frames(self) -> NDArray[Any]:
        """The video's number, frame, time and graph of each frame, in order. NaN is unknown."""
        return np.frombuffer(self._metadata("frames"), _FRAME)

    @cached_property
    def frame_rows(self) -> NDArray[np.int64]:
        """Each graph's row of `frames`, or -1 for a photo."""
        rows = np.full(len(self), -1)
        rows[self.frames["graph"]] = np.arange(len(self.frames))
        return rows

    def _metadata(self, name: str) -> Any:
        with self._reading():
            return _metadata(self._database, name)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, ValueError, TypeError) as error:
            raise DataError(
                f"{self._path}: this search index is damaged ({error}). Delete it, and the next "
                "search makes a new one."
            ) from error


def open_index(graphs: str | os.PathLike[str] | Iterable[SceneGraph]) -> Index:
    """Build or load a search index, which `sgg.search` can query any number of times.

    The index of a file of 1 MB or more is kept in the cache folder, and is rebuilt when the file
    has changed. An open index does not see later changes to the file.

    Args:
        graphs: a path, a catalog name, the result of `sgg.read`, or any iterable of graphs.

    Returns:
        The index, to pass to `sgg.search` in place of the graphs.

    Raises:
        DataError: the file is missing or malformed.
    """
    if isinstance(graphs, str | os.PathLike):
        graphs = read(os.fspath(graphs))
    if isinstance(graphs, GraphSource):
        key = ascii((graphs.path.parent.resolve() / graphs.path.name, graphs.options))
        path = cache_folder() / "search" / f"{text_digest(key)[:20]}.sqlite"
        if index := _stored(path):
            return index
        if _size(graphs) >= MIN_BYTES:
            try:
                return _store(path, graphs)
            except OutputError as error:
                hint = "set SGG_CACHE_DIR to move it"
                logger.warning("%s: its index is not kept (%s): %s", graphs.path, hint, error)
    database = _connect("")  # in memory, and in a temporary file if it grows
    try:
        _fill(database, graphs)
    except sqlite3.OperationalError as error:
        raise OutputError(
            f"A temporary search index cannot be written ({error}). Free some space in TMPDIR."
        ) from error
    return Index(database)


def _size(source: GraphSource) -> int:
    paths = source.path.iterdir() if source.path.is_dir() else [source.path]
    return sum(found[0] for found in map(stamp, paths) if found)


def _version() -> str:
    return text_digest(repr((VERSION, [*COLUMNS], reader_versions())))


def _connect(address: str | Path) -> sqlite3.Connection:
    return sqlite3.connect(address, uri=isinstance(address, str), check_same_thread=False)


def _open(path: Path) -> sqlite3.Connection:
    # The file is replaced but never changed, so it needs no locks.
    database = _connect(f"{path.as_uri()}?mode=ro&immutable=1")
    database.execute(f"PRAGMA mmap_size = {2**40}")
    return database


def _stored(path: Path) -> Index | None:
    """Return the stored index, or None if it is absent, stale or damaged."""
    with suppress(sqlite3.DatabaseError, DataError, ValueError, TypeError):
        with closing(_open(path)) as database:
            origin = msgspec.convert(_metadata(database, "origin"), _Provenance)
        is_changed = any(stamp(file) != then for file, then in origin.watched.items())
        if origin.version == _version() and not is_changed:
            index = Index(_open(path), path)
            for file in origin.watched:
                note_input(file)
            for warning in origin.warnings:
                logger.warning("%s", warning)
            return index
    return None


def _store(path: Path, source: GraphSource) -> Index:
    logger.info("Indexing %s. Later searches reuse the index.", source.path)
    with atomic_path(path, scratch=True) as partial, closing(_connect(partial)) as database:
        try:
            _fill(database, tqdm(iter(source), unit=" graphs", disable=None, leave=False, delay=1))
            origin = _Provenance(_version(), source.watched, source.warnings)
            _write_metadata(database, {"origin": origin})
        except (sqlite3.OperationalError, UnicodeError) as error:
            raise OutputError(f"{path}: cannot be written ({error}).") from error
    return Index(_open(path), path)


def _fill(database: sqlite3.Connection, graphs: Iterable[SceneGraph]) -> None:
    database.executescript(_SCHEMA)
    buffer: dict[_Term, tuple[array[int], array[float]]] = {}
    names: tuple[set[str], ...] = set(), set(), set()  # labels, predicates, attributes
    videos: dict[object, int] = {}
    frames, count, buffered = array("d"), 0, 0

    def write_postings() -> None:
        for first, middle, last in buffer:
            names[1 if last else 2 if middle else 0].add(middle or first)
        rows = ((*term, *postings) for term, postings in buffer.items())
        database.executemany("INSERT INTO terms VALUES (?, ?, ?, ?, ?)", rows)
        buffer.clear()

    for graph in graphs:
        database.execute("INSERT INTO graphs VALUES (?, ?)", (count, _packed(graph)))
        for term, score in (terms := _terms(graph)).items():
            numbers, scores = buffer.get(term) or buffer.setdefault(term, (array("I"), array("f")))
            numbers.append(count)
            scores.append(score)
        if graph.video is not None:
            moment = (math.nan if value is None else value for value in (graph.frame, graph.time))
            frames.extend((videos.setdefault(graph.video, len(videos)), *moment, count))
        count, buffered = count + 1, buffered + len(terms)
        if buffered >= MAX_BUFFERED_POSTINGS or len(buffer) >= MAX_BUFFERED_TERMS:
            write_postings()
            buffered = 0
    write_postings()
    database.execute("CREATE INDEX by_names ON terms (first, last, middle)")
    columns = np.array(frames).reshape(-1, 4).T
    ordered = np.rec.fromarrays([*columns[:, np.lexsort(columns[::-1])]], _FRAME).tobytes()
    _write_metadata(database, {"count": count, "names": [*map(sorted, names)], "frames": ordered})


def _terms(graph: SceneGraph) -> dict[_Term, float]:
    """Return a graph's terms, each with its best score."""
    labels = graph.labels.tolist()
    scored = [((a, "", ""), score) for a, score in zip(labels, object_scores(graph), strict=True)]
    scored += [((labels[row], b, ""), score) for row, b, score in scored_attributes(graph)]
    scored += [((labels[s], b, labels[o]), v) for (s, o), b, v in scored_edges(graph) if s != o]
    best: dict[_Term, float] = {}
    for term, score in scored:
        if score >= best.setdefault(term, MIN_SCORE):
            best[term] = score
    return best


def _packed(graph: SceneGraph) -> bytes:
    columns = vars(graph) | {
        "id": graph.id.encode(errors="surrogatepass"),
        "image": graph.image and os.fsencode(graph.image),
        "boxes": graph.boxes.astype(np.float32, copy=False).tobytes(),
    }
    return msgspec.msgpack.encode([columns[name] for name in COLUMNS], enc_hook=_listed)


def _listed(array: Any) -> Any:
    return array.tolist()


def _unpacked(packed: bytes) -> SceneGraph:
    columns = dict(zip(COLUMNS, msgspec.msgpack.decode(packed), strict=True))
    columns["id"] = columns["id"].decode(errors="surrogatepass")
    columns["image"] = columns["image"] and os.fsdecode(columns["image"])
    columns["boxes"] = np.frombuffer(columns["boxes"], np.float32).reshape(-1, 4)
    for name in ("labels", "predicates"):
        columns[name] = np.array(columns[name], object)
    columns["pairs"] = np.array(columns["pairs"], np.int64)
    return SceneGraph(**columns)


def _write_metadata(database: sqlite3.Connection, notes: Mapping[str, object]) -> None:
    rows = [(name, msgspec.msgpack.encode(value)) for name, value in notes.items()]
    database.executemany("INSERT INTO notes VALUES (?, ?)", rows)
    database.commit()


def _metadata(database: sqlite3.Connection, name: str) -> Any:
    (value,) = database.execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
    return msgspec.msgpack.decode(value)
