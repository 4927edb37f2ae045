"""A graph file straight into flat arrays. A SceneGraph for each line would double the time."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sgg.formats.api import GraphSource
from sgg.formats.base import Source
from sgg.formats.builtin.graph_file import decode_record, photo_of, record_texts
from sgg.formats.image_files import PhotoFinder
from sgg.formats.records import MAX_OBJECTS, ImageRecord, clean_name
from sgg.io.text import open_text
from sgg.structures.packed import (
    BATCH_ROWS,
    Chunk,
    Header,
    NameIndex,
    Numbering,
    PackedGraphs,
    starts_of,
)


def graph_file_chunks(file: GraphSource, codebook: NameIndex, *, photos: bool) -> Iterator[Chunk]:
    """Yield the file's images, some at a time. A faulty file fails as it does in `sgg.read`."""
    try:
        yield from _chunks(Source(file.path, file.options), codebook, photos)
    except _Faulty:
        for _ in file:  # the ordinary reader finds the fault again, and all others, and words them
            pass
        raise


class _Faulty(Exception):
    pass


def _chunks(source: Source, codebook: NameIndex, photos: bool) -> Iterator[Chunk]:
    finder = PhotoFinder(source)
    names = _AsWritten(codebook.labels), _AsWritten(codebook.predicates)
    columns, headers = _Columns(*names), []
    for line, record in _records(source):
        photo = photo_of(record, finder, source) if photos else None
        size = record.width or None, record.height or None
        headers.append(Header(str(record.id).strip(), *size, photo, line))
        if not headers[-1].id or len(record.objects) > MAX_OBJECTS:
            raise _Faulty
        columns.add(record)
        if columns.rows >= BATCH_ROWS:
            yield Chunk(str(source.path), headers, columns.finish(), codebook)
            columns, headers = _Columns(*names), []
    if headers:
        yield Chunk(str(source.path), headers, columns.finish(), codebook)


def _records(source: Source) -> Iterator[tuple[int, ImageRecord]]:
    with open_text(source.path, source.options.encoding) as stream:
        for line, text in record_texts(stream, source.path):
            for record, _ in decode_record(text, source, ""):
                yield line, record
            if source.faults:
                raise _Faulty


class _AsWritten(dict[str | int, int]):
    """The numbers of names as a file spells them."""

    def __init__(self, numbering: Numbering) -> None:
        self._numbering = numbering

    def __missing__(self, written: str | int) -> int:
        if not (name := clean_name(written)):
            raise _Faulty
        self[written] = self._numbering[name]
        return self[written]


class _Columns:
    """Copies each record out while it is in the processor's cache, and then lets it go."""

    def __init__(self, labels: _AsWritten, predicates: _AsWritten) -> None:
        self._label_of, self._predicate_of = labels.__getitem__, predicates.__getitem__
        self._bytes: dict[str, bytearray] = defaultdict(bytearray)
        self._counts: list[tuple[int, int]] = []
        self.rows = 0

    def add(self, record: ImageRecord) -> None:
        objects, relations = record.objects, record.relations
        self._add("boxes", "f", [*chain.from_iterable([row.box for row in objects])])
        self._add("labels", "q", [*map(self._label_of, [row.label for row in objects])])
        self._add("object_scores", "f", [row.score for row in objects], 1)
        self._add("subjects", "q", [row.subject for row in relations])
        self._add("objects", "q", [row.object for row in relations])
        self._add("predicates", "q", [*map(self._predicate_of, [r.predicate for r in relations])])
        self._add("relation_scores", "f", [row.score for row in relations], 1)
        self._add("ranks", "q", [row.rank for row in relations], -1)
        self._counts.append((len(objects), len(relations)))
        self.rows += 1 + len(objects) + len(relations)

    def _add(self, column: str, code: str, values: list[Any], default: int | None = None) -> None:
        # `struct` converts a list twice as fast as NumPy does.
        if values and values[0] is None and values.count(None) == len(values):
            self._bytes[column] += struct.pack(code, default) * len(values)
            return
        try:
            self._bytes[column] += struct.pack(f"{len(values)}{code}", *values)
        except (struct.error, OverflowError):
            if None not in values:
                raise _Faulty from None
            self._add(column, code, [default if value is None else value for value in values])

    def finish(self) -> PackedGraphs:
        def array(column: str, dtype: type) -> NDArray[Any]:
            return np.frombuffer(self._bytes[column], dtype)

        objects, relations = np.transpose(self._counts)
        boxes, starts = array("boxes", np.float32).reshape(-1, 4), starts_of(objects)
        ends = [array(column, np.int64) for column in ("subjects", "objects")]
        limits, firsts = np.repeat(objects, relations), np.repeat(starts[:-1], relations)
        if not np.isfinite(boxes).all() or any(((e < 0) | (e >= limits)).any() for e in ends):
            raise _Faulty
        return PackedGraphs(
            object_starts=starts,
            relation_starts=starts_of(relations),
            boxes=boxes,
            labels=array("labels", np.int64),
            object_scores=array("object_scores", np.float32),
            pairs=np.stack([end + firsts for end in ends], 1),
            predicates=array("predicates", np.int64),
            relation_scores=array("relation_scores", np.float32),
            ranks=array("ranks", np.int64),
        )
