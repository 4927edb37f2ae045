"""Finding keys that are written twice in one JSON object. A parser keeps only the last value."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sgg.formats.base import Fault, Source
from sgg.formats.builtin.graph_file import record_texts
from sgg.io.text import open_text, read_text
from sgg.structures.errors import DataError

_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.I)
_ID_KEYS = ("id", "image_id", "object_id", "image-name")


def repeated_keys(reading: Source) -> Iterator[Fault]:
    """Yield a fault for each repeated key in the JSON files that a finished `reading` used.

    This parses them again, and more slowly, so only `sgg data check` does it.
    """
    named = (path for path in reading.watched if _JSON_NAME.search(path))
    own = [str(reading.folder / reading.path.name)] if reading.head.startswith(("{", "[")) else []
    for path in filter(Path.is_file, map(Path, dict.fromkeys([*own, *named]))):
        with suppress(ValueError, RecursionError, DataError):  # the reader has reported these
            for place, text in _documents(path, reading.options.encoding):
                for entry, key in _repeats(text):
                    message = f"has the key {key!r} twice. Merge the two, as one may be lost."
                    record = ", ".join(filter(None, (place, entry)))
                    yield Fault("repeated-key", str(path), record, message)


def _documents(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """Yield each JSON value in a file, with its line unless it is too long for a record."""
    with open_text(path, encoding) as stream:
        texts = record_texts(stream, path)
        try:
            first = next(texts, None)
        except DataError:
            yield "", read_text(path, encoding)
            return
        if first and (second := next(texts, None)):
            yield from (
                (f"line {n}", text) for part in ([first, second], texts) for n, text in part
            )
        elif first:
            yield "", first[1]


def _repeats(text: str) -> list[tuple[str, str]]:
    """Return each repeated key, after words that tell which JSON object has it."""
    found: list[tuple[str, str]] = []

    def inspect(pairs: list[tuple[str, Any]]) -> None:
        if len(entry := dict(pairs)) < len(pairs):
            ids = (f"the entry with {key} {entry[key]}" for key in _ID_KEYS if key in entry)
            name = next(ids, f"the entry that begins with {pairs[0][0]!r}")
            counts = Counter(key for key, _ in pairs)
            found.extend((name, key) for key, count in counts.items() if count > 1)

    with suppress(ValueError):  # the reader has reported it
        json.loads(text, object_pairs_hook=inspect)
    return found
