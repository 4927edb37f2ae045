"""COCO's boxes, alone or with `rel_annotations` that join annotation ids."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import msgspec

from sgg.formats.base import FORMATS, Contents, Source
from sgg.formats.graph_builder import GraphBuilder, declared, decode_entry, from_corner_and_size
from sgg.formats.image_files import PhotoFinder, name_from, with_size_if_known
from sgg.formats.records import ObjectRecord
from sgg.formats.sanity_checks import RELATION_KEY, warn_of_unread_key
from sgg.formats.writing import OneFileFormat
from sgg.structures.errors import DataError
from sgg.structures.graph import Box, Id, SceneGraph, Score, Side, has_type
from sgg.structures.vocabulary import Vocabulary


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
    iscrowd: bool | float | None = None
    attributes: Any = None  # a list of names; CVAT writes a mapping of its own settings here


class _CocoRelation(msgspec.Struct):
    image_id: Id
    subject_id: Id
    predicate_id: Id
    object_id: Id
    score: Score | None = None


class _Category(msgspec.Struct):
    id: Id
    name: str


Categories = list[_Category | str]  # a plain name's id is its position, from 0


class _CocoFile(msgspec.Struct):
    images: list[_CocoImage]
    categories: list[_Category]
    annotations: list[msgspec.Raw] = []  # a test set's file lists only the images
    rel_annotations: list[msgspec.Raw] | None = None
    rel_categories: Categories | None = None
    info: Any = None


def id_key(given: Id) -> str:
    """Return an id as text, since a file may quote some ids and not others."""
    return str(given).strip()


class CocoBoxes:
    """The images and objects of one COCO file, to which relations can be added."""

    def __init__(self, source: Source, path: Path) -> None:
        self.source = source
        self.file: _CocoFile = source.json(_CocoFile, path)
        self.labels = names_by_id(self.file.categories, path)
        self.builders: dict[str, GraphBuilder] = {}
        self._path = path
        for image in self.file.images:
            if (key := id_key(image.id)) in self.builders:
                source.fault("duplicate-id", f"image {image.id}", "is listed twice. Renumber one.")
            self.builders[key] = GraphBuilder(source, image.id, image.width, image.height)

    def add_objects(self, *, by_position: bool) -> dict[str, list[Id]]:
        """Add the annotations under their ids or positions, and return each image's ids."""
        ids: dict[str, list[Id]] = defaultdict(list)
        for place, builder, entry in self.entries(
            self.file.annotations, _CocoAnnotation, "annotations"
        ):
            label = builder.name(self.labels, id_key(entry.category_id), "category_id", place)
            earlier, box = ids[id_key(entry.image_id)], from_corner_and_size(*entry.bbox)
            key = len(earlier) if by_position else id_key(entry.id)
            earlier.append(entry.id)
            if entry.iscrowd:
                builder.add_crowd(key, label, box)
            else:
                listed = entry.attributes
                listed = listed if listed and has_type(listed, list[str]) else None
                builder.add(key, ObjectRecord(label, box, score=entry.score, attributes=listed))
        return ids

    def entries(
        self, raws: list[msgspec.Raw], cls: type, listed: str
    ) -> Iterator[tuple[str, GraphBuilder, Any]]:
        for position, raw in enumerate(raws):
            place = f"{listed}[{position}]"
            entry = decode_entry(raw, cls, self.source, place)
            if entry and (builder := self.builder(entry.image_id, place)):
                yield place, builder, entry

    def builder(self, image_id: Id, place: str) -> GraphBuilder | None:
        if id_key(image_id) not in self.builders:
            message = f"is on image {image_id}, which {self._path.name} does not list. Add it."
            self.source.fault("index-out-of-range", place, message)
        return self.builders.get(id_key(image_id))

    def graphs(self) -> Iterator[SceneGraph]:
        subset = self._path.stem.removeprefix("instances_")
        usual = ("images", f"../images/{subset}", "../images", f"../{subset}")
        photos = PhotoFinder(replace(self.source, path=self._path), *usual)
        file_names = {id_key(image.id): image.file_name for image in self.file.images}
        for key, builder in self.builders.items():
            name = file_names[key]
            yield builder.graph(photos.find(name) if name else photos.find_by_id(key))


def names_by_id(categories: Iterable[_Category | str], path: Path) -> dict[str, str]:
    named: dict[str, str] = {}
    for position, entry in enumerate(categories):
        category = _Category(position, entry) if isinstance(entry, str) else entry
        if named.setdefault(id_key(category.id), category.name) != category.name:
            raise DataError(f"{path}: two categories have the id {category.id}. Renumber one.")
    return named


@FORMATS.register("coco")
class Coco(OneFileFormat):
    suffixes = (".coco.json",)
    split_name = "{}/_annotations.coco.json"
    lists_classes = True
    lacks = ("video", "frame", "time", "object_ids", "attribute_scores", "ranks", "extras")
    usual_names = ("*.coco.json", "annotations/instances_*.json")
    parsed_whole = True

    def recognises(self, source: Source) -> bool:
        keys = source.outline.keys
        return "images" in keys and not keys.isdisjoint(("annotations", "categories"))

    def read(self, source: Source) -> Contents:
        boxes = CocoBoxes(source, source.path)
        predicates = names_by_id(boxes.file.rel_categories or [], source.path)
        if not boxes.file.rel_annotations:
            _explain_no_relations(source, boxes.file)
        vocabulary = declared(boxes.labels.values(), predicates.values())
        return Contents(_graphs(boxes, predicates), vocabulary)

    def dump(
        self,
        stream: IO[bytes],
        graphs: Iterable[SceneGraph],
        path: Path,
        declared: Vocabulary | None,
    ) -> None:
        sized = [with_size_if_known(graph, Source(path)) for graph in graphs]
        crowds = sorted({crowd["label"] for graph in sized for crowd in graph.crowds or ()})
        used = Vocabulary.of_graphs(sized).union(Vocabulary(tuple(crowds), ()))
        content = _content(sized, declared.union(used) if declared else used, path.parent)
        stream.write(msgspec.json.encode(content) + b"\n")


def _graphs(boxes: CocoBoxes, predicates: dict[str, str]) -> Iterator[SceneGraph]:
    boxes.add_objects(by_position=False)
    raws = boxes.file.rel_annotations or []
    for place, builder, entry in boxes.entries(raws, _CocoRelation, "rel_annotations"):
        predicate = builder.name(predicates, id_key(entry.predicate_id), "predicate_id", place)
        builder.relate(id_key(entry.subject_id), predicate, id_key(entry.object_id), entry.score)
    yield from boxes.graphs()


def _explain_no_relations(source: Source, file: _CocoFile) -> None:
    for key in sorted(source.outline.keys - {"rel_categories", "rel_annotations"}):
        if file.rel_annotations is None and key.strip().lower().startswith("rel"):
            raise DataError(
                f"{source.path}: has {key!r}, but relations are read from 'rel_annotations'. "
                "Rename it; docs/formats.md shows the layout."
            )
        if RELATION_KEY.fullmatch(key):
            warn_of_unread_key(source, "top level", key, "rel_annotations")
    why = "the file has no 'rel_annotations'"
    if "Label Studio" in str(file.info):
        why = "Label Studio's COCO export drops them (its export named JSON keeps them)"
    source.count(f"images without relations, as {why}", len(file.images))


def _content(graphs: list[SceneGraph], vocabulary: Vocabulary, folder: Path) -> dict[str, Any]:
    """Return a COCO file's JSON. Every number starts at 1, as many loaders take 0 for none."""
    # Most tools want whole numbers, and pycocotools cannot sort a mixture.
    is_numbered = all(re.fullmatch(r"0|[1-9][0-9]{0,14}", graph.id) for graph in graphs)
    images, annotations, relations = [], list[dict[str, Any]](), list[dict[str, Any]]()
    for graph in graphs:
        record, first = graph.to_dict(), len(annotations) + 1
        image_id = int(graph.id) if is_numbered else graph.id
        photo = {"file_name": name_from(folder, graph.image)} if graph.image else {}
        images.append({"id": image_id, **photo, **_some(record, "width", "height")})
        for row, keys in enumerate([*record["objects"], *(graph.crowds or ())]):
            x1, y1, x2, y2 = keys["box"]
            width, height = round(x2 - x1, 9), round(y2 - y1, 9)
            annotations.append(
                {
                    "id": first + row,
                    "image_id": image_id,
                    "category_id": vocabulary.object_ids[keys["label"]],
                    "bbox": [x1, y1, width, height],
                    "area": round(width * height, 9),
                    "iscrowd": int(row >= len(graph.boxes)),
                    **_some(keys, "score", "attributes"),
                }
            )
        for keys in record["relations"]:
            relations.append(
                {
                    "id": len(relations) + 1,
                    "image_id": image_id,
                    "subject_id": first + keys["subject"],
                    "predicate_id": vocabulary.predicate_ids[keys["predicate"]],
                    "object_id": first + keys["object"],
                    **_some(keys, "score"),
                }
            )
    return {
        "info": {"description": "COCO with relations, written by sgg", "version": "1"},
        "licenses": [],
        "images": images,
        "categories": [_Category(n, name) for name, n in vocabulary.object_ids.items()],
        "annotations": annotations,
        "rel_categories": [_Category(n, name) for name, n in vocabulary.predicate_ids.items()],
        "rel_annotations": relations,
    }


def _some(keys: dict[str, Any], *wanted: str) -> dict[str, Any]:
    return {key: keys[key] for key in wanted if key in keys}
