"""COCO's list of results: a detector's boxes, under the ids of a COCO file."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from sgg.formats.base import FORMATS, Contents, Format, Source
from sgg.formats.builtin.coco import Coco, CocoBoxes, id_key
from sgg.formats.graph_builder import declared, from_corner_and_size
from sgg.formats.records import ObjectRecord
from sgg.structures.errors import DataError
from sgg.structures.graph import Box, Id, SceneGraph, Score


class _Result(msgspec.Struct):
    image_id: Id
    category_id: Id
    bbox: Box
    score: Score | None = None


@FORMATS.register("coco-results")
class CocoResults(Format):
    parsed_whole = True

    def recognises(self, source: Source) -> bool:
        return {"image_id", "category_id"} <= source.outline.item_keys

    def read(self, source: Source) -> Contents:
        boxes = CocoBoxes(source, _annotations(source))
        return Contents(_graphs(boxes), declared(boxes.labels.values(), ()))


def _annotations(source: Source) -> Path:
    """Return the COCO file whose ids the results use."""
    path = source.options.ids_from
    if not (path and Coco().recognises(replace(source, path=path))):
        wrong = f", which {path} is not" if path else ""
        raise DataError(
            f"{source.path}: is COCO's list of results, whose numbers stand for the images and "
            f"classes of a COCO file{wrong}. Name that file, as in `sgg data convert "
            f"{source.path} found.jsonl --ids-from FILE`."
        )
    source.watch(path.absolute())
    return path


def _graphs(boxes: CocoBoxes) -> Iterator[SceneGraph]:
    """Yield every image of the COCO file. One without a result is one where nothing was found."""
    for place, builder, entry in boxes.entries(boxes.source.records(), _Result, "results"):
        label = builder.name(boxes.labels, id_key(entry.category_id), "category_id", place)
        if entry.score is None:
            boxes.source.warn("no-score", place, "has no score, so it counts as 1. Give it one.")
        builder.add(
            place, ObjectRecord(label, from_corner_and_size(*entry.bbox), score=entry.score)
        )
    bare = sum(not builder.record.objects for builder in boxes.builders.values())
    boxes.source.count("images without a result, read as empty", bare)
    yield from boxes.graphs()
