"""The file of events that `--events` writes: JSON Lines, or a table."""

import codecs
import csv
import logging
from collections.abc import Generator, Iterable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import msgspec

from sgg.formats.spreadsheet import csv_cell
from sgg.io.atomic import atomic_path
from sgg.io.text import gzipped_if_named, suffix_of
from sgg.structures.events import Event, EventFinder
from sgg.structures.graph import SceneGraph

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_KEYS = [*(field.name for field in fields(Event)), "text", "format_version"]
_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def writing_events(graphs: Iterable[SceneGraph], path: Path) -> Generator[SceneGraph, None, None]:
    """Yield tracked graphs, and write their events as they end. The file appears after the last."""
    finder, count, delimiter = EventFinder(), 0, _DELIMITERS.get(suffix_of(path))
    with (
        atomic_path(path) as partial,
        partial.open("wb") as plain,
        gzipped_if_named(path, plain) as file,
    ):
        text = codecs.getwriter("utf-8")(file, "backslashreplace")
        table = csv.writer(text, delimiter=delimiter, lineterminator="\n") if delimiter else None

        def write(events: list[Event]) -> int:
            for record in map(_record, events):
                if table:
                    table.writerow(map(csv_cell, record.values()))
                else:
                    file.write(msgspec.json.encode(record) + b"\n")
            return len(events)

        if table:
            table.writerow(_KEYS)
        for graph in graphs:
            count += write(finder.add(graph))
            yield graph
        count += write(finder.running())
    logger.info("%s holds %d events.", path, count)


def _record(event: Event) -> dict[str, Any]:
    more = {"score": float(f"{event.score:.4g}"), "text": str(event)}
    return asdict(event) | more | {"format_version": FORMAT_VERSION}
