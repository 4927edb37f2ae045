"""COCO's boxes, alone or with `rel_annotations` that join annotation ids."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from sgg.formats.base import FORMATS, Contents, Format, Source
from sgg.formats.graph_builder import GraphBuilder, declared, decode_entry, from_corner_and_size
from sgg.formats.image_files import PhotoFinder
from sgg.formats.records import ObjectRecord
from sgg.structures.errors import DataError
from sgg.structures.graph import Box, Id, SceneGraph, Score, Side


class _CocoImage(msgspec.Struct):
    id: Id
    file_name: str | None = None
    width: Side | None = None
    height: Side | None = None


class _CocoAnnotation(msgspec.Struct):
    id: Id
    image_id: Id
    category_id: Id
    bbox: Box
    score: Score | None = None


class _CocoRelation(msgspec.Struct):
    image_id: Id
    subject_id: Id
    predicate_id: Id
    object_id: Id
    score: Score | None = None


class _Category(msgspec.Struct):
    id: Id
    name: str


class _CocoFile(msgspec.Struct):
    images: list[_CocoImage]
    annotations: list[msgspec.Raw]
    categories: list[_Category]
    rel_annotations: list[msgspec.Raw] | None = None
    rel_categories: list[_Category] | None = None
    info: Any = None


def _key(given: Id) -> str:
    """Return an id as text, since a file may quote some ids and not others."""
    return str(given).strip()


class CocoBoxes:
    """The images and objects of one COCO file, to which relations can be added."""

    def __init__(self, source: Source, path: Path) -> None:
        self.source = source
        self.file: _CocoFile = source.json(_CocoFile, path)
        self.labels = _names_by_id(self.file.categories, path)
        self.builders: dict[str, GraphBuilder] = {}
        self._path = path
        for image in self.file.images:
            if (key := _key(image.id)) in self.builders:
                source.fault("duplicate-id", f"image {image.id}", "is listed twice. Renumber one.")
            self.builders[key] = GraphBuilder(source, image.id, image.width, image.height)

    def add_objects(self, *, by_position: bool) -> None:
        for part, builder, entry in self.entries(
            self.file.annotations, _CocoAnnotation, "annotations"
        ):
            label = builder.name(self.labels, _key(entry.category_id), "category_id", part)
            key = len(builder.record.objects) if by_position else _key(entry.id)
            builder.add(
                key, ObjectRecord(label, from_corner_and_size(*entry.bbox), score=entry.score)
            )

    def entries(
        self, raws: list[msgspec.Raw], cls: type, listed: str
    ) -> Iterator[tuple[str, GraphBuilder, Any]]:
        for position, raw in enumerate(raws):
            part = f"{listed}[{position}]"
            entry = decode_entry(raw, cls, self.source, part)
            if entry and (builder := self.builder(entry.image_id, part)):
                yield part, builder, entry

    def builder(self, image_id: Id, part: str) -> GraphBuilder | None:
        if _key(image_id) not in self.builders:
            message = f"is on image {image_id}, which {self._path.name} does not list. Add it."
            self.source.fault("index-out-of-range", part, message)
        return self.builders.get(_key(image_id))

    def graphs(self) -> Iterator[SceneGraph]:
        subset = self._path.stem.removeprefix("instances_")
        usual = ("images", f"../images/{subset}", "../images", f"../{subset}")
        photos = PhotoFinder(self.source, *usual)
        file_names = {_key(image.id): image.file_name for image in self.file.images}
        for key, builder in self.builders.items():
            name = file_names[key]
            yield builder.graph(photos.find(name) if name else photos.find_by_id(key))


def _names_by_id(categories: list[_Category], path: Path) -> dict[str, str]:
    named: dict[str, str] = {}
    for category in categories:
        if named.setdefault(_key(category.id), category.name) != category.name:
            raise DataError(f"{path}: two categories have the id {category.id}. Renumber one.")
    return named


@FORMATS.register("coco")
class Coco(Format):
    usual_names = ("*.coco.json", "annotations/instances_*.json")
    parsed_whole = True

    def recognises(self, source: Source) -> bool:
        return {"images", "annotations"} <= source.outline.keys

    def read(self, source: Source) -> Contents:
        boxes = CocoBoxes(source, source.path)
        predicates = _names_by_id(boxes.file.rel_categories or [], source.path)
        if boxes.file.rel_annotations is None:
            _explain_no_relations(source, boxes.file)
        vocabulary = declared(boxes.labels.values(), predicates.values())
        return Contents(_graphs(boxes, predicates), vocabulary)


def _graphs(boxes: CocoBoxes, predicates: dict[str, str]) -> Iterator[SceneGraph]:
    boxes.add_objects(by_position=False)
    raws = boxes.file.rel_annotations or []
    for part, builder, entry in boxes.entries(raws, _CocoRelation, "rel_annotations"):
        predicate = builder.name(predicates, _key(entry.predicate_id), "predicate_id", part)
        builder.relate(_key(entry.subject_id), predicate, _key(entry.object_id), entry.score)
    yield from boxes.graphs()


def _explain_no_relations(source: Source, file: _CocoFile) -> None:
    for key in sorted(source.outline.keys - {"rel_categories", "rel_annotations"}):
        if key.strip().lower().startswith("rel"):
            raise DataError(
                f"{source.path}: has {key!r}, but relations are read from 'rel_annotations'. "
                "Rename it; docs/formats.md shows the layout."
            )
    why = "the file has no 'rel_annotations'"
    if "Label Studio" in str(file.info):
        why = "Label Studio's COCO export drops them (its export named JSON keeps them)"
    source.count(f"images without relations, as {why}", len(file.images))
