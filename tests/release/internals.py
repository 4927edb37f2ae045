"""Every import of a private module in these tests. When a module moves, only this file changes."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import msgspec

import sgg
from sgg.checkpoints.embedder import load_embedder
from sgg.cli.main import main
from sgg.config.legacy_keys import FIXED, IGNORED
from sgg.config.schema import DEFAULTS, OPEN_NODES
from sgg.evaluation.evaluator import Scores
from sgg.experiments.run_ids import settings_digest
from sgg.formats import table_cache
from sgg.formats.api import GraphSource
from sgg.formats.base import ReadOptions, Source
from sgg.inference.predictor import Predictor
from sgg.inference.video import LiveTracker
from sgg.io.download import download
from sgg.io.hashing import stamp
from sgg.query import index as search_index
from sgg.structures.events import Event
from sgg.structures.registry import Registry
from sgg.structures.vocabulary import Vocabulary
from sgg.tasks.retrieval import model as retrieval_model

__all__ = ["DEFAULTS", "OTHER_KEYS", "download", "load_embedder", "main", "settings_digest"]

OTHER_KEYS = (*FIXED, *IGNORED, *OPEN_NODES)  # accepted, though they have no default
# The classes that the API returns, by their names in the manual. Users do not import them.
RETURNED = {
    "Event": Event,
    "GraphSource": GraphSource,
    "LiveTracker": LiveTracker,
    "Predictor": Predictor,
    "Registry": Registry,
    "Scores": Scores,
    "Vocabulary": Vocabulary,
}


def run(command: str) -> int:
    """Run an `sgg` command in this process, and return its exit status."""
    return main(command.split())


def adopt_parsed(stored: Path, path: Path) -> None:
    """File the parsed-annotation cache entry in `stored` as that of the graph file `path`.

    An entry is keyed by absolute paths and change times, which no copy can keep.
    """
    (old_index,), (old_arrays,) = stored.glob("*.json"), stored.glob("*.npy")
    watched = {str(path): stamp(path)}
    entry = json.loads(old_index.read_bytes()) | {"watched": watched}
    index = table_cache._index_path(Source(path, ReadOptions()), "sized=False")
    index.parent.mkdir(parents=True, exist_ok=True)
    index.write_text(json.dumps(entry), "utf-8")
    old_arrays.rename(index.with_name(f"{index.stem}-{table_cache._hash(watched)}.npy"))


@contextmanager
def same_installation() -> Iterator[None]:
    """Leave out of a search index's version the stamps of sgg's files, which no clone keeps."""
    with mock.patch.object(search_index, "reader_versions", lambda: ()):
        yield


def adopt_index(stored: Path, path: Path) -> Path:
    """Put a stored search index in the place of the graph file's own, and return that place."""
    sgg.open_index(path)
    (own,) = (search_index.cache_folder() / "search").iterdir()
    with closing(sqlite3.connect(stored)) as database, database:
        (origin,) = database.execute("SELECT value FROM notes WHERE name = 'origin'").fetchone()
        origin = msgspec.msgpack.decode(origin) | {"watched": {str(path): stamp(path)}}
        update = "UPDATE notes SET value = ? WHERE name = 'origin'"
        database.execute(update, [msgspec.msgpack.encode(origin)])
    return stored.replace(own)


@contextmanager
def no_retrieval_dropout() -> Iterator[None]:
    """No config key turns it off, and its random numbers differ between builds of torch."""
    with mock.patch.object(retrieval_model, "_DROPOUT", 0.0):
        yield
