"""A plain CSV of one triplet a row with both boxes, as people type it into a spreadsheet."""

import codecs
import csv
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from sgg.formats.base import FORMATS, Contents, Source
from sgg.formats.graph_builder import GraphBuilder, from_corner_and_size
from sgg.formats.image_files import PhotoFinder, has_photo_suffix, name_from, portable
from sgg.formats.records import clean_name
from sgg.formats.spreadsheet import (
    CsvHeader,
    csv_cell,
    decimal_mark,
    find_header,
    parse_number,
    rows_below,
    unescaped_cell,
)
from sgg.formats.vocabulary_file import vocabulary_beside
from sgg.formats.writing import OneFileFormat
from sgg.io.text import suffix_of
from sgg.structures.errors import DataError
from sgg.structures.graph import MAX_SIDE, Box, SceneGraph, shortest_floats
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_ENDS = {"subject": "(subject|subj|sub|s)", "object": "(object|obj|o)"}
_SIDES = {
    "x1": "(x1|xmin|minx|left|x)",
    "y1": "(y1|ymin|miny|top|y)",
    "x2": "(x2|xmax|maxx|right)",
    "y2": "(y2|ymax|maxy|bottom)",
    "width": "(width|w)",
    "height": "(height|h)",
}
# Each column's name, and a pattern of the headings that mean it.
_HEADINGS = {
    "image": "(image|img|photo|picture|file)(file)?(name|path)?|path",
    "image_id": "(image|img|photo)id",
    "width": "(image|img|photo)?width",
    "height": "(image|img|photo)?height",
    "predicate": "(predicate|relation|relationship)(label|name)?",
    "score": "score|confidence",
    **{end: f"{short}(label|name|class|category)?" for end, short in _ENDS.items()},
    **{
        f"{end}_{side}": f"{short}(b?box)?{pattern}|{pattern}{short}"
        for end, short in _ENDS.items()
        for side, pattern in _SIDES.items()
    },
    **{f"{end}_box": f"{short}box" for end, short in _ENDS.items()},
}
_TEXT_COLUMNS = ("image", "image_id", "subject", "predicate", "object")
_WRITTEN = (
    *("image_id", "image", "width", "height"),
    *("subject", "subject_x1", "subject_y1", "subject_x2", "subject_y2", "predicate"),
    *("object", "object_x1", "object_y1", "object_x2", "object_y2", "score"),
)
_Row = Mapping[str, str]


@FORMATS.register("csv")
class TripletCsv(OneFileFormat):
    suffixes = (".csv", ".tsv")
    split_name = "{}.csv"
    lacks = (
        *("video", "frame", "time", "crowds", "object_ids", "object_scores", "attributes"),
        *("ranks", "extras"),
    )
    parsed_whole = True

    def recognises(self, source: Source) -> bool:
        return _header(source) is not None

    def read(self, source: Source) -> Contents:
        declared = vocabulary_beside(source)
        return Contents(_graphs(source, declared or Vocabulary((), ())), declared)

    def dump(
        self,
        stream: IO[bytes],
        graphs: Iterable[SceneGraph],
        path: Path,
        declared: Vocabulary | None,
    ) -> None:
        is_tsv = suffix_of(path) == ".tsv"
        text = codecs.getwriter("utf-8")(stream, "backslashreplace")
        writer = csv.writer(text, delimiter="\t" if is_tsv else ",", lineterminator="\n")
        writer.writerow(_WRITTEN)
        duplicates = 0
        for graph in graphs:
            writer.writerows(map(csv_cell, row) for row in _rows(graph, path.parent))
            duplicates += len(graph.boxes) - len(
                {*zip(graph.labels, map(bytes, graph.boxes), strict=True)}
            )
        if duplicates:
            logger.warning(
                "%s: objects merged with one of the same label and box: %d", path, duplicates
            )


def _rows(graph: SceneGraph, folder: Path) -> Iterator[list[Any]]:
    """Yield a row for each relation, then for each object that has none, or for the photo alone."""
    photo = name_from(folder, graph.image) if graph.image else None
    image = [graph.id, photo, graph.width, graph.height]
    boxes = shortest_floats(graph.boxes, graph.id)
    objects = [[label, *box] for label, box in zip(graph.labels, boxes, strict=True)]
    # Without the objects' own scores, only the product ranks the triplets as before.
    is_scored = graph.relation_scores is not None or graph.object_scores is not None
    scores = shortest_floats(np.minimum(graph.triplet_scores(), 1), graph.id)
    for row, (subject, target) in enumerate(graph.pairs.tolist()):
        triplet = [*objects[subject], graph.predicates[row], *objects[target]]
        yield [*image, *triplet, scores[row] if is_scored else None]
    for row in np.setdiff1d(np.arange(len(objects)), graph.pairs):
        yield [*image, *objects[row], *[None] * 7]
    if not objects:
        if not has_photo_suffix(photo or ""):  # or the row would not be taken for an image
            image[1] = graph.id if has_photo_suffix(graph.id) else f"{graph.id}.jpg"
        yield [*image, *[None] * 12]


def _unescaped(row: _Row) -> _Row:
    return {**row, **{name: unescaped_cell(row[name]) for name in _TEXT_COLUMNS if name in row}}


def _column_of(key: str) -> str | None:
    return next((name for name, pattern in _HEADINGS.items() if re.fullmatch(pattern, key)), None)


def _header(source: Source) -> CsvHeader | None:
    def accepts(keys: set[str]) -> bool:
        columns = set(map(_column_of, keys)) - {None}
        return {"subject", "object"} <= columns and len(columns) > 3

    return find_header(source, accepts)


def _columns(header: CsvHeader, source: Source) -> dict[str, int]:
    """Return the position of each column that we know."""
    named = list(map(_column_of, header.keys))
    where = f"{source.path}: line {header.line}"
    for name, count in Counter(filter(None, named)).items():
        if count > 1:
            raise DataError(f"{where}: {count} columns stand for {name}. Remove or rename one.")
    positions = {name: position for position, name in enumerate(named) if name}
    required = [
        "image_id" if "image_id" in positions else "image",
        "subject",
        "predicate",
        "object",
    ]
    required += (column for end in _ENDS for column in _box_columns(end, positions))
    if absent := [name for name in required if name not in positions]:
        raise DataError(f"{where}: has no column {', '.join(absent)}. Add it to the header.")
    others = [h.strip() for h, name in zip(header.headings, named, strict=True) if not name]
    if unused := list(filter(None, others)):
        source.count(f"columns not read ({', '.join(unused)})", len(unused))
    return positions


def _box_columns(end: str, present: Iterable[str]) -> list[str]:
    if f"{end}_box" in present:
        return [f"{end}_box"]
    by_size = f"{end}_width" in present and f"{end}_x2" not in present
    last = ("width", "height") if by_size else ("x2", "y2")
    return [f"{end}_{side}" for side in ("x1", "y1", *last)]


def _graphs(source: Source, declared: Vocabulary) -> Iterator[SceneGraph]:
    header = _header(source)
    if header is None:
        raise DataError(f"{source.path}: has no header. docs/formats.md shows one.")
    rows = [
        (at, _unescaped(row)) for at, row in rows_below(header, _columns(header, source), source)
    ]
    numbers = (cell for _, row in rows for name, cell in row.items() if name not in _TEXT_COLUMNS)
    sheet = _Sheet(
        source,
        source.options.decimal or decimal_mark(numbers, header.delimiter),
        labels=_usual_spellings((row[end] for _, row in rows for end in _ENDS), declared.objects),
        predicates=_usual_spellings((row["predicate"] for _, row in rows), declared.predicates),
    )
    builders: dict[str, GraphBuilder] = {}
    for place, row in rows:
        image_id = row.get("image_id") or portable(row.get("image", ""))
        try:
            if not image_id:
                raise ValueError("names no image. Fill that cell in on every row.")
            sheet.add_row(builders.setdefault(image_id, GraphBuilder(source, image_id)), row)
        except ValueError as error:
            source.fault(
                "malformed", f"{place}, image {image_id}" if image_id else place, str(error)
            )
    photos = PhotoFinder(source, "images", "photos")
    for image_id, builder in builders.items():
        yield builder.graph(photos.find_by_id(builder.record.image or image_id))


def _usual_spellings(cells: Iterable[str], declared: Collection[str]) -> dict[str, str]:
    """Return each name's declared or commonest spelling, as spreadsheets autocorrect case."""
    counts = Counter(map(clean_name, cells))
    ordered = [*sorted(counts, key=lambda name: (counts[name], name)), *declared]
    usual, exact = {_spelling_key(name): name for name in ordered}, set(declared)
    return {name: name if name in exact else usual[_spelling_key(name)] for name in counts}


def _spelling_key(name: str) -> str:
    return clean_name(unicodedata.normalize("NFKC", name)).lower().rstrip(".")


@dataclass(frozen=True)
class _Sheet:
    """Reads rows with the whole file's decimal mark and spellings. A bad row raises ValueError."""

    source: Source
    decimal: str | None
    labels: Mapping[str, str]
    predicates: Mapping[str, str]

    def add_row(self, builder: GraphBuilder, row: _Row) -> None:
        self._describe_image(builder, row)
        ends = [self._end(row, end) for end in _ENDS]
        keys = [builder.merge(*end) for end in ends if end]
        if not (keys or row["predicate"] or has_photo_suffix(row.get("image", ""))):
            raise ValueError("is neither a triplet nor a photo's name. Remove the row.")
        if row["predicate"] or len(keys) == 2:
            if not row["predicate"] or len(keys) < 2:
                raise ValueError("has part of a triplet. Give its subject, predicate and object.")
            score = self._number(row, "score") if row.get("score") else None
            if score is not None and not 0 <= score <= 1:
                raise ValueError(f"score is {row['score']}. Give a number from 0 to 1.")
            builder.relate(
                keys[0], self._spelled(row["predicate"], self.predicates), keys[1], score
            )

    def _describe_image(self, builder: GraphBuilder, row: _Row) -> None:
        for column in filter(row.get, ("image", "width", "height")):
            value = portable(row[column]) if column == "image" else self._side(row, column)
            if (earlier := getattr(builder.record, column)) not in (None, value):
                raise ValueError(f"{column} is {value}, but {earlier} further up. Correct one.")
            setattr(builder.record, column, value)

    def _side(self, row: _Row, column: str) -> int:
        side = self._number(row, column)
        if not (0 < side <= MAX_SIDE and side.is_integer()):
            raise ValueError(f"{column} is {row[column]}. Give the photo's, in whole pixels.")
        return int(side)

    def _end(self, row: _Row, end: str) -> tuple[str, Box] | None:
        columns = _box_columns(end, row)
        if not row[end]:
            if any(row[column] for column in columns):
                raise ValueError(f"{end} has a box and no name. Fill it in.")
            return None
        if len(columns) == 1:
            box = self._box_in_one_cell(row, columns[0])
        else:
            first, second, third, fourth = (self._number(row, column) for column in columns)
            box = first, second, third, fourth
        by_size = columns[-1].endswith("height")
        return self._spelled(row[end], self.labels), from_corner_and_size(*box) if by_size else box

    def _box_in_one_cell(self, row: _Row, column: str) -> Box:
        inner = row[column].strip("[]() ")
        for separator in (r"\s*;\s*", r",?\s+", ","):
            if len(cells := re.split(separator, inner)) == 4:
                x1, y1, x2, y2 = (parse_number(c, self.decimal or ".", column) for c in cells)
                return x1, y1, x2, y2
        raise ValueError(f"{column} is {row[column]!r}. Give four numbers: x1 y1 x2 y2.")

    def _number(self, row: _Row, column: str) -> float:
        return parse_number(row[column], self.decimal, column)

    def _spelled(self, cell: str, usual: Mapping[str, str]) -> str:
        name = usual[clean_name(cell)]
        self.source.count("names given their commonest spelling", name != clean_name(cell))
        return name
