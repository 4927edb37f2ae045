"""Visual Genome's own JSON: scene_graphs.json, or objects, attributes and relationships."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from sgg.formats.base import FORMATS, Contents, Format, Source
from sgg.formats.builtin.vg150_side_files import IMAGE_INDEX, PHOTO_FOLDERS, IndexEntry
from sgg.formats.graph_builder import GraphBuilder, decode_entry, from_corner_and_size
from sgg.formats.image_files import PhotoFinder
from sgg.formats.records import ObjectRecord, clean_name
from sgg.formats.sanity_checks import with_key_check
from sgg.structures.errors import DataError
from sgg.structures.graph import Id, SceneGraph

_SECTIONS = ("objects", "attributes", "relationships")  # each is a key, and the name of a file


class _GenomeObject(msgspec.Struct):
    object_id: int
    x: float
    y: float
    w: float
    h: float
    name: str | None = None
    names: list[str] | None = None
    attributes: list[str] | None = None
    merged_object_ids: list[int] | None = None


class _Relationship(msgspec.Struct):
    predicate: str
    subject: _GenomeObject | None = None
    object: _GenomeObject | None = None
    subject_id: int | None = None
    object_id: int | None = None


class _GenomeEntry(msgspec.Struct):
    objects: list[_GenomeObject] | None = None
    attributes: list[_GenomeObject] | None = None
    relationships: list[_Relationship] | None = None


class _GenomeId(msgspec.Struct):
    image_id: Id


@FORMATS.register("visual-genome")
class VisualGenome(Format):
    usual_names = ("scene_graphs.json", "relationships.json")
    parsed_whole = True

    def recognises(self, source: Source) -> bool:
        keys = source.outline.item_keys
        return "image_id" in keys and not keys.isdisjoint((*_SECTIONS, "width"))

    def read(self, source: Source) -> Contents:
        held = source.outline.item_keys.intersection(_SECTIONS)
        if not held:
            raise DataError(
                f"{source.path}: holds only the images' sizes. Name the annotations beside it: "
                "the .h5 file, scene_graphs.json or relationships.json."
            )
        if {"objects", "relationships"} <= held:
            return Contents(with_key_check(_graphs(source, [source.path]), source, "relationships"))
        paths = (
            source.path if part in held else source.beside(f"{part}.json") for part in _SECTIONS
        )
        graphs = _graphs(source, list(dict.fromkeys(filter(None, paths))))
        return Contents(with_key_check(graphs, source, "relationships"))


def _graphs(source: Source, paths: list[Path]) -> Iterator[SceneGraph]:
    photos = PhotoFinder(source, *PHOTO_FOLDERS, "images")
    index = source.beside(IMAGE_INDEX)
    raws = enumerate(source.records(index) if index else ())
    entries = (
        decode_entry(raw, IndexEntry, source, f"entry {n} of {IMAGE_INDEX}") for n, raw in raws
    )
    sizes = {str(entry.image_id): (entry.width, entry.height) for entry in filter(None, entries)}
    for image_id, held in _by_image(source, paths).items():
        builder = GraphBuilder(source, image_id, *sizes.get(image_id, ()))
        parts = [
            decode_entry(raw, _GenomeEntry, source, f"image {image_id}{at}") for at, raw in held
        ]
        _fill(builder, list(filter(None, parts)))
        yield builder.graph(photos.find_any(f"{image_id}.jpg"))


def _by_image(source: Source, paths: list[Path]) -> dict[str, list[tuple[str, msgspec.Raw]]]:
    """Return the files' entries by image id, still undecoded, which saves gigabytes."""
    joined: dict[str, list[tuple[str, msgspec.Raw]]] = {}
    for path in paths:
        at = "" if path == source.path else f" of {path.name}"
        for position, raw in enumerate(source.records(path)):
            if header := decode_entry(raw, _GenomeId, source, f"entry {position}{at}"):
                joined.setdefault(str(header.image_id).strip(), []).append((at, raw))
    return joined


def _fill(builder: GraphBuilder, parts: list[_GenomeEntry]) -> None:
    relationships = [entry for part in parts for entry in part.relationships or ()]
    objects = [entry for part in parts for entry in part.objects or part.attributes or ()]
    objects += filter(None, (end for r in relationships for end in (r.subject, r.object)))
    for entry in objects:
        _add(builder, entry)
    merged = {old: entry.object_id for entry in objects for old in entry.merged_object_ids or ()}
    for relation in relationships:
        subject = relation.subject.object_id if relation.subject else relation.subject_id
        target = relation.object.object_id if relation.object else relation.object_id
        if subject is None or target is None:
            builder.fault("malformed", f"relation {relation.predicate!r}", "lacks an end. Add it.")
            continue
        ends = [end if end in builder else merged.get(end) for end in (subject, target)]
        predicate = _lowered(relation.predicate, builder.source)
        # The published files have both faults, and nobody can correct those.
        if not all(end in builder for end in ends):
            builder.source.count("relations left out because their object is not listed")
        elif not predicate:
            builder.source.count("relations left out for having no predicate")
        else:
            builder.relate(ends[0], predicate, ends[1])


def _add(builder: GraphBuilder, entry: _GenomeObject) -> None:
    box = from_corner_and_size(entry.x, entry.y, entry.w, entry.h)
    if entry.object_id not in builder:
        name = _lowered(entry.name or next(iter(entry.names or ()), ""), builder.source)
        if not name:
            return builder.source.count("objects left out for having no name")
        builder.add(entry.object_id, ObjectRecord(name, box, attributes=[]))
    known = builder[entry.object_id]
    builder.source.count("later boxes of one object skipped for its first", known.box != box)
    added = (_lowered(name, builder.source) for name in entry.attributes or ())
    known.attributes = list(dict.fromkeys([*(known.attributes or ()), *added]))
    return None


def _lowered(name: str, source: Source) -> str:
    source.count("names put in lower case", name != name.lower())
    return clean_name(name.lower())
