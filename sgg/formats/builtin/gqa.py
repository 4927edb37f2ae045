"""GQA's scene graphs: images by id, objects by id, and each relation on its subject."""

from collections.abc import Iterator

import msgspec

from sgg.formats.base import FORMATS, Contents, Format, Source
from sgg.formats.graph_builder import GraphBuilder, decode_entry, from_corner_and_size
from sgg.formats.image_files import PhotoFinder
from sgg.formats.records import ObjectRecord
from sgg.formats.sanity_checks import with_key_check
from sgg.io.text import Key
from sgg.structures.graph import Id, SceneGraph, Side


class _GqaRelation(msgspec.Struct):
    name: str
    object: Id


class _GqaObject(msgspec.Struct):
    name: str
    x: float
    y: float
    w: float
    h: float
    attributes: list[str] | None = None
    relations: list[_GqaRelation] | None = None


class _GqaImage(msgspec.Struct):
    objects: dict[Key, _GqaObject]
    width: Side | None = None
    height: Side | None = None


@FORMATS.register("gqa")
class Gqa(Format):
    usual_names = ("*sceneGraphs.json",)
    parsed_whole = True

    def recognises(self, source: Source) -> bool:
        first = source.outline.first_value
        return isinstance(first, dict) and isinstance(first.get("objects"), dict)

    def read(self, source: Source) -> Contents:
        return Contents(with_key_check(_graphs(source), source, "relations"))


def _graphs(source: Source) -> Iterator[SceneGraph]:
    photos = PhotoFinder(source, "images", "../images")
    for image_key, raw in source.json(dict[Key, msgspec.Raw]).items():
        image_id = image_key.text
        image: _GqaImage | None = decode_entry(raw, _GqaImage, source, f"image {image_id}")
        if image is None:
            continue
        builder = GraphBuilder(source, image_id, image.width, image.height)
        objects = [(key.text.strip(), entry) for key, entry in image.objects.items()]
        for key, entry in objects:
            box = from_corner_and_size(entry.x, entry.y, entry.w, entry.h)
            builder.add(key, ObjectRecord(entry.name, box, attributes=entry.attributes))
        for key, entry in objects:
            for relation in entry.relations or ():
                builder.relate(key, relation.name, str(relation.object).strip())
        yield builder.graph(photos.find_by_id(image_id))
