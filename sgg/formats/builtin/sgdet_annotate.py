"""SGDET-Annotate's output folder: a JSON file for each photo, beside the tables of names."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec

from sgg.formats.base import FORMATS, Contents, Format, Source
from sgg.formats.graph_builder import GraphBuilder, declared, decode_entry
from sgg.formats.image_files import PhotoFinder, portable
from sgg.formats.records import ObjectRecord
from sgg.formats.vocabulary_file import without_background
from sgg.structures.errors import DataError
from sgg.structures.graph import MAX_SIDE, Box, SceneGraph

_LABELS, _PREDICATES, _ATTRIBUTES = _TABLES = "labels.json", "relationships.json", "attributes.json"
_FRAME = 1024  # the longer side of the photo, in the unit of the boxes
_OWN_KEYS = re.compile(r'"(image-name|boxes_1024)"\s*:')
_KnownSide = Annotated[int, msgspec.Meta(gt=0, le=MAX_SIDE)]
_Tables = dict[str, dict[int, str]]  # each file's names by number


class _Annotated(msgspec.Struct, rename={"photo": "image-name"}):
    photo: str
    width: _KnownSide
    height: _KnownSide
    boxes_1024: list[Box]  # centre, width and height
    labels: list[int]
    relationships: list[tuple[int, int]]
    predicates: list[int]
    attribute: list[list[int]] | None = None  # padded with 0


@FORMATS.register("sgdet-annotate")
class SgdetAnnotate(Format):
    priority = 1  # before the folder of splits
    parsed_whole = True

    def spans_folder(self, source: Source) -> bool:
        files = (replace(source, path=path) for path in _json_files(source.path))
        return (source.path / _LABELS).is_file() and any(map(_is_annotation, files))

    def recognises(self, source: Source) -> bool:
        if source.path.is_dir():
            return self.spans_folder(source)
        return _is_annotation(source) and "boxes_1024" in source.outline.item_keys

    def read(self, source: Source) -> Contents:
        inside = replace(source, path=source.path / _LABELS) if source.path.is_dir() else source
        inside.require_beside(_LABELS, "class names")
        tables = {name: _names_by_number(inside, name) for name in _TABLES}
        vocabulary = replace(
            declared(tables[_LABELS].values(), tables[_PREDICATES].values()),
            attributes=tuple(dict.fromkeys(without_background(tables[_ATTRIBUTES].values()))),
        )
        return Contents(_graphs(source, inside, tables), vocabulary)


def _json_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.glob("[!.]*.json")):
        if path.name not in _TABLES and path.is_file():
            yield path


def _is_annotation(file: Source) -> bool:
    return bool(_OWN_KEYS.search(file.head))


def _names_by_number(source: Source, name: str) -> dict[int, str]:
    """Return one of the tables. The tool writes it only once its list has been imported."""
    path = source.beside(name)
    numbers: dict[str, int] = source.json(dict[str, int], path) if path else {}
    if len(set(numbers.values())) < len(numbers):
        raise DataError(f"{path}: two names have the same number. Renumber one.")
    return {numbers[text]: text for text in sorted(numbers, key=numbers.__getitem__)}


def _graphs(source: Source, inside: Source, tables: _Tables) -> Iterator[SceneGraph]:
    photos = PhotoFinder(inside, "images", "../images", "..")
    for path in _json_files(source.path) if source.path.is_dir() else [source.path]:
        source.watch(path.absolute())
        file = replace(source, path=path)  # shares faults and counts
        raws = file.records()  # first, so that a truncated file is an error, and is not skipped
        if not _is_annotation(file):
            file.warn("stray-file", "top level", "has no 'boxes_1024', so it is not read.")
            file.count("JSON files skipped, as they are not annotations")
            continue
        for position, raw in enumerate(raws):
            if image := decode_entry(raw, _Annotated, file, f"entry {position}"):
                photo = portable(image.photo)
                name = photo.rpartition("/")[2]
                image_id = Path(name if name and raws[1:] else path.name).stem
                builder = GraphBuilder(file, image_id, image.width, image.height)
                _fill(builder, image, tables)
                yield builder.graph(photos.find_any(photo, name) if name else None)


def _fill(builder: GraphBuilder, image: _Annotated, tables: _Tables) -> None:
    attributes = image.attribute or [[] for _ in image.labels]
    for key, given, expected, per in (
        ("boxes_1024", image.boxes_1024, image.labels, "labels"),
        ("attribute", attributes, image.labels, "labels"),
        ("predicates", image.predicates, image.relationships, "relationships"),
    ):
        if len(given) != len(expected):
            message = f"has {len(given)} entries for {len(expected)} {per}. Give one for each."
            return builder.fault("malformed", key, message)

    def named(table: str, number: int, place: str) -> str:
        return builder.name(tables[table], number, f"its number in {table}", place)

    scale = max(image.width, image.height) / _FRAME
    for row, (x, y, width, height) in enumerate(image.boxes_1024):
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        box, place = tuple(corner * scale for corner in corners), f"object {row}"
        listed = [named(_ATTRIBUTES, number, place) for number in attributes[row] if number]
        label = named(_LABELS, image.labels[row], place)
        builder.add(row, ObjectRecord(label, box, attributes=listed or None))
    for row, (subject, target) in enumerate(image.relationships):
        builder.relate(
            subject, named(_PREDICATES, image.predicates[row], f"relation {row}"), target
        )
    return None
