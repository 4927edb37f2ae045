"""Open Images' visual relationships: a CSV of one triplet a row, in fractions of the photo."""

import csv
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from sgg.formats.base import FORMATS, Contents, Format, Source
from sgg.formats.graph_builder import GraphBuilder
from sgg.formats.image_files import PhotoFinder, size_from_photo
from sgg.formats.spreadsheet import CsvHeader, find_header, parse_number, rows_below
from sgg.io.text import open_text
from sgg.structures.errors import DataError
from sgg.structures.graph import Box, SceneGraph

_CORNERS = ("XMin", "YMin", "XMax", "YMax")
_COLUMNS = (
    "ImageID",
    "RelationshipLabel",
    *(f"{name}{end}" for end in (1, 2) for name in ("LabelName", *_CORNERS)),
)
_ATTRIBUTE = "is"  # this predicate gives its subject an attribute, and repeats the box
_MACHINE_ID = re.compile(r"/[a-z]/\w", re.I)
_HINT = " Without photos, --assume-size gives every image one size."
_DESCRIPTIONS = ("*class-descriptions*.csv", "*classes-vrd*.csv", "*attributes-description*.csv")


@FORMATS.register("open-images")
class OpenImages(Format):
    usual_names = ("*annotations-vrd.csv",)
    parsed_whole = True

    def recognises(self, source: Source) -> bool:
        return _header(source) is not None

    def read(self, source: Source) -> Contents:
        return Contents(_graphs(source))


def _header(source: Source) -> CsvHeader | None:
    return find_header(source, lambda keys: {"labelname1", "labelname2"} <= keys)


def _rows(source: Source) -> Iterator[tuple[str, dict[str, str]]]:
    header = _header(source)
    keys = header.keys if header else []
    if header is None or any(keys.count(column.lower()) != 1 for column in _COLUMNS):
        raise DataError(f"{source.path}: needs one column each of {', '.join(_COLUMNS)}.")
    return rows_below(header, {column: keys.index(column.lower()) for column in _COLUMNS}, source)


def _graphs(source: Source) -> Iterator[SceneGraph]:
    described = _descriptions(source)
    builders: dict[str, GraphBuilder] = {}
    for place, row in _rows(source):
        if row["ImageID"] not in builders:
            builders[row["ImageID"]] = GraphBuilder(source, row["ImageID"])
        try:
            _add_row(builders[row["ImageID"]], row, described)
        except ValueError as error:
            source.fault("malformed", f"{place}, image {row['ImageID']}", str(error))
    photos = PhotoFinder(source, "images")
    for image_id, builder in builders.items():
        photo = photos.find_by_id(image_id)
        if size := source.options.assumed_size or size_from_photo(photo, image_id, source, _HINT):
            yield _in_pixels(builder, *size).graph(photo)


def _add_row(builder: GraphBuilder, row: Mapping[str, str], described: Mapping[str, str]) -> None:
    labels = [row["LabelName1"], row["LabelName2"]]
    unnamed = sum(label.startswith("/") and label.lower() not in described for label in labels)
    builder.source.count("labels kept as ids, as no class-descriptions file names them", unnamed)
    first, second = (described.get(label.lower(), label) for label in labels)
    subject = builder.merge(first, _box(row, 1))
    if row["RelationshipLabel"].lower() == _ATTRIBUTE:
        entry = builder[subject]
        entry.attributes = list(dict.fromkeys([*(entry.attributes or ()), second]))
    else:
        builder.relate(subject, row["RelationshipLabel"], builder.merge(second, _box(row, 2)))


def _box(row: Mapping[str, str], end: int) -> Box:
    left, top, right, bottom = (_fraction(row, f"{corner}{end}") for corner in _CORNERS)
    return left, top, right, bottom


def _fraction(row: Mapping[str, str], column: str) -> float:
    # A fraction has no thousands, so either mark is the decimal one.
    value = parse_number(row[column].replace(",", "."), ".", column)
    if not -1 < value < 2:
        raise ValueError(f"{column} is {row[column]}. Give a fraction of the photo, from 0 to 1.")
    return value


def _in_pixels(builder: GraphBuilder, width: int, height: int) -> GraphBuilder:
    builder.record.width, builder.record.height = width, height
    for entry in builder.record.objects:
        left, top, right, bottom = entry.box
        entry.box = left * width, top * height, right * width, bottom * height
    return builder


def _descriptions(source: Source) -> dict[str, str]:
    source.watch(source.folder)
    described: dict[str, str] = {}
    for path in sorted(path for name in _DESCRIPTIONS for path in source.folder.glob(name)):
        source.watch(path)
        described.update(_names_in(path, source.options.encoding))
    return described


def _names_in(path: Path, encoding: str) -> dict[str, str]:
    with open_text(path, encoding) as stream:
        try:
            lines = [line for line in stream if _MACHINE_ID.search(line)]
            delimiter = csv.Sniffer().sniff(lines[0], ",;\t").delimiter if lines else ","
            rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            ordered = (sorted(row, key=lambda cell: not _MACHINE_ID.match(cell)) for row in rows)
            return {row[0].strip().lower(): row[1] for row in ordered if row[1:]}
        except csv.Error as error:
            raise DataError(f"{path}: {error}. Give an id and its name on each line.") from error
