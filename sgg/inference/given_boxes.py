"""Reading the user's boxes: any known format, or a graph file in which labels may be missing."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from sgg.formats.api import GraphSource
from sgg.formats.base import Source, raise_faults
from sgg.formats.builtin.graph_file import decode_record, photo_of, record_texts
from sgg.formats.image_files import PhotoFinder
from sgg.formats.records import to_graph
from sgg.formats.table import GraphTable
from sgg.io.text import open_text
from sgg.models.detectors.external import UNLABELLED
from sgg.structures.graph import SceneGraph


def read_boxes(file: GraphSource) -> GraphTable:
    if file.format_name != "graphs":
        return file.table()
    source = Source(file.path, file.options)
    table = GraphTable.of_graphs(_graphs(source))
    raise_faults(source.faults)
    return table


def _graphs(source: Source) -> Iterator[SceneGraph]:
    photos, seen = PhotoFinder(source), set()
    with open_text(source.path, source.options.encoding) as stream:
        for line, text in record_texts(stream, source.path):
            for record, extras in decode_record(_labelled(text), source, f"line {line}"):
                photo = photo_of(record, photos, source)
                graph = to_graph(record, source, photo=photo, place=f"line {line}", extras=extras)
                if graph.id in seen:
                    source.fault("duplicate-id", f"line {line}", f"repeats the id {graph.id}.")
                seen.add(graph.id)
                yield graph


def _labelled(text: str) -> str:
    """Return a record in which every object has a label. `decode_record` reports any fault."""
    with suppress(msgspec.DecodeError, RecursionError, AttributeError, TypeError):
        value: Any = msgspec.json.decode(text)
        for record in value if isinstance(value, list) else [value]:
            for entry in record.get("objects") or ():
                keys = [key for key in entry if key.strip().lower() == "label"] or ["label"]
                if entry.get(keys[0]) in (None, ""):
                    entry[keys[0]] = UNLABELLED
        return msgspec.json.encode(value).decode()
    return text
