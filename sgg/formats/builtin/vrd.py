"""The Visual Relationship Detection set of Lu et al.: triplets by file name."""

from collections.abc import Iterator
from pathlib import PurePosixPath

import msgspec

from sgg.formats.base import FORMATS, Contents, Format, Source
from sgg.formats.graph_builder import GraphBuilder, declared, decode_entry
from sgg.formats.image_files import PhotoFinder, portable
from sgg.io.text import Key
from sgg.structures.graph import Box, SceneGraph

_NAME_FILES = ("objects.json", "predicates.json")


class _End(msgspec.Struct):
    category: int
    bbox: Box  # ymin, ymax, xmin, xmax


class _Triplet(msgspec.Struct):
    subject: _End
    predicate: int
    object: _End


@FORMATS.register("vrd")
class Vrd(Format):
    usual_names = ("annotations_*.json",)
    parsed_whole = True

    def recognises(self, source: Source) -> bool:
        match source.outline.first_value:
            case [{"subject": {"bbox": _}}, *_]:
                return True
            case []:
                return all("." in key for key in source.outline.keys)
        return False

    def read(self, source: Source) -> Contents:
        paths = (source.require_beside(name, "class names") for name in _NAME_FILES)
        objects, predicates = (source.json(list[str], path) for path in paths)
        return Contents(_graphs(source, objects, predicates), declared(objects, predicates))


def _graphs(source: Source, objects: list[str], predicates: list[str]) -> Iterator[SceneGraph]:
    usual = f"sg_{source.path.stem.removeprefix('annotations_')}_images"
    photos = PhotoFinder(source, usual, f"sg_dataset/{usual}", f"../sg_dataset/{usual}", "images")
    for key, raw in source.json(dict[Key, msgspec.Raw]).items():
        name = portable(key.text)
        builder = GraphBuilder(source, name.removesuffix(PurePosixPath(name).suffix))
        triplets = decode_entry(raw, list[_Triplet], source, f"image {name}")
        for position, triplet in enumerate(triplets or ()):
            place, ends = f"relation {position}", []
            for end in (triplet.subject, triplet.object):
                top, bottom, left, right = end.bbox
                label = builder.name(objects, end.category, "category", place)
                ends.append(builder.merge(label, (left, top, right, bottom)))
            predicate = builder.name(predicates, triplet.predicate, "predicate", place)
            builder.relate(ends[0], predicate, ends[1])
        yield builder.graph(photos.find(name))
