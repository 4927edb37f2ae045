"""The Panoptic Scene Graph set's psg.json. Its boxes are read, and its masks are not."""

from collections.abc import Iterator
from typing import Annotated

import msgspec

from sgg.formats.base import FORMATS, Contents, Format, Source
from sgg.formats.graph_builder import GraphBuilder, declared, decode_entry, from_corner_and_size
from sgg.formats.image_files import PhotoFinder
from sgg.formats.records import ObjectRecord
from sgg.structures.graph import Box, Id, SceneGraph, Side


class _PsgAnnotation(msgspec.Struct):
    bbox: Box
    category_id: int
    bbox_mode: Annotated[int, msgspec.Meta(ge=0, le=1)] = 0  # corners; 1 is corner and size


class _PsgImage(msgspec.Struct):
    image_id: Id
    annotations: list[_PsgAnnotation]
    relations: list[tuple[int, int, int]]  # subject, object, predicate
    file_name: str | None = None
    width: Side | None = None
    height: Side | None = None


class _PsgFile(msgspec.Struct):
    data: list[msgspec.Raw]
    thing_classes: list[str]
    predicate_classes: list[str]
    stuff_classes: list[str] = []
    test_image_ids: list[Id] | None = None


@FORMATS.register("psg")
class Psg(Format):
    usual_names = ("psg.json",)
    parsed_whole = True

    def recognises(self, source: Source) -> bool:
        return {"data", "predicate_classes"} <= source.outline.keys

    def splits(self, source: Source) -> tuple[str, ...]:
        return ("train", "test")

    def read(self, source: Source) -> Contents:
        file: _PsgFile = source.json(_PsgFile)
        labels = file.thing_classes + file.stuff_classes
        return Contents(_graphs(source, file, labels), declared(labels, file.predicate_classes))


def class_lists(source: Source) -> tuple[list[str], list[str]]:
    """Return the labels and the predicates of a PSG file, by their numbers."""
    file: _PsgFile = source.json(_PsgFile)
    return file.thing_classes + file.stuff_classes, file.predicate_classes


def _graphs(source: Source, file: _PsgFile, labels: list[str]) -> Iterator[SceneGraph]:
    photos = PhotoFinder(source, "coco", "../coco", "images")
    tested = {str(image_id).strip() for image_id in file.test_image_ids or ()}
    for position, raw in enumerate(file.data):
        image: _PsgImage | None = decode_entry(raw, _PsgImage, source, f"data[{position}]")
        if image is None:
            continue
        split = "test" if str(image.image_id).strip() in tested else "train"
        if source.options.split not in (None, split):
            continue
        builder = GraphBuilder(source, image.image_id, image.width, image.height)
        for row, entry in enumerate(image.annotations):
            label = builder.name(labels, entry.category_id, "category_id", f"object {row}")
            box = from_corner_and_size(*entry.bbox) if entry.bbox_mode else entry.bbox
            builder.add(row, ObjectRecord(label, box))
        for row, (subject, target, number) in enumerate(image.relations):
            predicate = builder.name(file.predicate_classes, number, "predicate", f"relation {row}")
            builder.relate(subject, predicate, target)
        name = image.file_name
        yield builder.graph(photos.find(name) if name else photos.find_by_id(str(image.image_id)))
