"""Reading a graph file straight into flat arrays. A SceneGraph per line would double the time."""

import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from sgg.formats.api import GraphSource
from sgg.formats.base import Source
from sgg.formats.builtin.graph_file import photo_of, read_records
from sgg.formats.image_files import PhotoFinder, portable
from sgg.formats.records import MAX_OBJECTS, ImageRecord, clean_name
from sgg.structures.graph import Crowd, has_type
from sgg.structures.packed import (
    BATCH_ROWS,
    DTYPES,
    ImageInfo,
    NameIndex,
    Numbering,
    PackedGraphs,
    starts_of,
)


def graph_file_batches(
    file: GraphSource, name_index: NameIndex, *, photos: bool
) -> Iterator[PackedGraphs]:
    """Yield the file's images, some at a time. A faulty file fails as it does in `sgg.read`."""
    try:
        yield from _batches(Source(file.path, file.options), name_index, photos)
    except _Faulty:
        for _ in file:  # the ordinary reader finds the fault again, and raises them all
            pass
        raise


class _Faulty(Exception):
    """The file has a fault, which the ordinary reader will describe."""


def _batches(source: Source, name_index: NameIndex, photos: bool) -> Iterator[PackedGraphs]:
    finder, names = PhotoFinder(source), [*map(_RawNameNumbers, name_index.values())]
    batch, folder = _BatchBuilder(*names), str(source.folder)
    for line, record, extras in read_records(source):
        is_sought = photos and (source.options.images or not (record.image or "").isascii())
        photo = photo_of(record, finder, source) if is_sought else _as_written(record, folder)
        size = record.width or None, record.height or None
        crowds = extras.graph.get("crowds") if extras else None
        crowds = crowds if crowds and has_type(crowds, list[Crowd]) else None
        info = ImageInfo(str(record.id).strip(), *size, photo, line, crowds)
        if source.faults or not info.id or len(record.objects) > MAX_OBJECTS:
            raise _Faulty
        batch.add(record, info)
        if batch.rows >= BATCH_ROWS:
            yield batch.finish(source, name_index)
            batch = _BatchBuilder(*names)
    if source.faults:
        raise _Faulty
    if batch.rows:
        yield batch.finish(source, name_index)


def _as_written(record: ImageRecord, folder: str) -> str | None:
    """Return the path of a record's photo, without looking for it on the disk."""
    return record.image and os.path.normpath(os.path.join(folder, portable(record.image)))  # noqa: PTH118


class _RawNameNumbers(dict[str | int, int]):
    """The numbers of names as a file spells them, before they are cleaned."""

    def __init__(self, numbering: Numbering) -> None:
        self._numbering = numbering

    def __missing__(self, written: str | int) -> int:
        if not (name := clean_name(written)):
            raise _Faulty
        self[written] = self._numbering[name]
        return self[written]


class _BatchBuilder:
    """Builds a `PackedGraphs`, copying each record while it is in the processor's cache."""

    def __init__(self, labels: _RawNameNumbers, predicates: _RawNameNumbers) -> None:
        self._label_of, self._predicate_of = labels.__getitem__, predicates.__getitem__
        self._bytes: dict[str, bytearray] = defaultdict(bytearray)
        self._counts: list[tuple[int, int]] = []
        self._images: list[ImageInfo] = []
        self.rows = 0

    def add(self, record: ImageRecord, info: ImageInfo) -> None:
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
        self._images.append(info)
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

    def finish(self, source: Source, name_index: NameIndex) -> PackedGraphs:
        arrays: dict[str, Any] = {
            name: np.frombuffer(self._bytes[name], dtype) for name, dtype in DTYPES.items()
        }
        objects, relations = np.transpose(self._counts)
        boxes, starts = arrays["boxes"].reshape(-1, 4), starts_of(objects)
        ends = [np.frombuffer(self._bytes[end], np.int64) for end in ("subjects", "objects")]
        limits, firsts = np.repeat(objects, relations), np.repeat(starts[:-1], relations)
        if not np.isfinite(boxes).all() or any(((e < 0) | (e >= limits)).any() for e in ends):
            raise _Faulty
        return PackedGraphs(
            source=str(source.path),
            images=self._images,
            name_index=name_index,
            object_starts=starts,
            relation_starts=starts_of(relations),
            **arrays | {"boxes": boxes, "pairs": np.stack([end + firsts for end in ends], 1)},
        )
