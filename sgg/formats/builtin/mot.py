"""MOTChallenge's text files: a row for each box of a video, whose frames count from 1."""

import configparser
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple

import msgspec

from sgg.formats.base import FORMATS, Contents, Source
from sgg.formats.graph_builder import from_corner_and_size
from sgg.formats.image_files import PhotoFinder
from sgg.formats.records import ImageRecord, ObjectRecord, clean_name, to_graph
from sgg.formats.spreadsheet import (
    CsvHeader,
    decimal_mark,
    find_header,
    heading_key,
    parse_number,
    rows_below,
)
from sgg.formats.writing import OneFileFormat
from sgg.io.text import read_text, stem_of, suffix_of
from sgg.structures.errors import DataError
from sgg.structures.graph import Box, SceneGraph, Side, shortest_floats
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

MAX_EMPTY_FRAMES = 10**6  # of a video. Each becomes a graph, however small the file.
# The classes of MOT16, MOT17 and MOT20, numbered from 1.
CLASSES = (
    *("person", "person on vehicle", "car", "bicycle", "motorbike", "non-motorized vehicle"),
    *("static person", "distractor", "occluder", "occluder on the ground", "occluder full"),
    *("reflection", "crowd"),
)

_PERSON = CLASSES[0]
_TRUTH = "gt/gt.txt"
_UNKNOWN = -1  # as an id, a confidence or a class
_LARGEST = 2**53  # up to which a float holds every whole number
# The columns in their usual order, each with a pattern of the headings that mean it.
_HEADINGS = {
    "frame": "frame(id|no|num|number|idx|index)?",
    "id": "(track|tracker|target|object|obj|person)?id|track|identity",
    "left": "(bb|bbox|box)?(left|x|x1|xmin)",
    "top": "(bb|bbox|box)?(top|y|y1|ymin)",
    "width": "(bb|bbox|box)?(width|w)",
    "height": "(bb|bbox|box)?(height|h)",
    "confidence": "conf|confidence|score|flag|mark|notignored",
    "class": "(class|category)(id)?|cls",
}
_REQUIRED = tuple(_HEADINGS)[:6]
_MAX_CELLS = 10  # MOT15's rows, and all results, end in a position in the world and have no class
_DELIMITERS = "\t;|, "
_FIRST_LINES = 50  # the first row must be among these
_NUMERIC = re.compile(r"[-+−]?[\d.,]+([eE][-+]?\d+)?")


class _Row(NamedTuple):
    frame: int
    track: int
    box: Box
    confidence: float
    class_number: int
    place: str


class _SequenceInfo(msgspec.Struct):
    """The keys of seqinfo.ini, in lower case."""

    imdir: str = ""
    imext: str = ".jpg"
    framerate: Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)] | None = None
    seqlength: Annotated[int, msgspec.Meta(ge=1)] | None = None
    imwidth: Side | None = None
    imheight: Side | None = None


@FORMATS.register("mot")
class MotChallenge(OneFileFormat):
    suffixes = (".txt",)
    usual_names = (_TRUTH,)
    priority = -1  # bare rows of numbers could be in many formats, so this one is asked last
    lacks = ("attributes", "extras")

    def spans_folder(self, source: Source) -> bool:
        files = (replace(source, path=path) for path in _video_files(source.path))
        with suppress(DataError):  # another format may explain such a folder
            return any(file.head and _layout(file) for file in files)
        return False

    def recognises(self, source: Source) -> bool:
        if source.path.is_dir():
            return self.spans_folder(source)
        if not (source.head or source.is_binary):  # as from a tracker that found nothing
            return suffix_of(source.path) == ".txt"
        return _layout(source) is not None

    def read(self, source: Source) -> Contents:
        paths = _video_files(source.path) if source.path.is_dir() else [source.path]
        return Contents(
            graph
            for path in paths
            for graph in _graphs(replace(source, path=path))  # which shares faults and counts
        )

    def dump(
        self,
        stream: IO[bytes],
        graphs: Iterable[SceneGraph],
        path: Path,
        declared: Vocabulary | None,
    ) -> None:
        stream.writelines(line.encode() for line in _lines(_of_one_video(graphs, path), path))


def _video_files(folder: Path) -> list[Path]:
    """Return the ground truth of each sequence in a folder, or its files if all are .txt."""
    if truths := sorted(folder.glob(f"[!.]*/{_TRUTH}")):
        return truths
    files = sorted(folder.glob("[!.]*"))
    return files if all(path.suffix.lower() == ".txt" and path.is_file() for path in files) else []


@dataclass(frozen=True)
class _Layout:
    """Where a file's columns are, and how it writes numbers."""

    header: CsvHeader  # on line 0 if the file has none
    columns: Mapping[str, int]
    decimal: str | None


def _layout(source: Source) -> _Layout | None:
    """Return the layout of a file that has rows of 6 to 10 numbers, or a header that names them."""
    lines = source.head.splitlines()[:_FIRST_LINES]
    if header := find_header(source, lambda keys: set(_named(keys)) >= set(_REQUIRED)):
        columns = _named(header.keys)
    elif first := next(filter(None, map(_numeric_cells, lines)), None):
        delimiter, count = first
        header = CsvHeader(0, delimiter, [str(n) for n in range(count)])
        known = count if count < _MAX_CELLS else len(_HEADINGS) - 1
        columns = {name: position for position, name in enumerate(_HEADINGS) if position < known}
    else:
        return None
    if header.delimiter in ", ":
        return _Layout(header, columns, source.options.decimal or ".")
    cells = (cell.strip(' "') for cell in re.split(r"[\t;|\n]", source.head))
    return _Layout(header, columns, source.options.decimal or decimal_mark(cells, header.delimiter))


def _named(keys: Iterable[str]) -> dict[str, int]:
    """Return the position of each column that these headings name."""
    positions: dict[str, int] = {}
    # Beside another name for the box's corner, or after one, x and y are the position in the world.
    for position, key in sorted(enumerate(keys), key=lambda heading: heading[1] in ("x", "y")):
        for name, pattern in _HEADINGS.items():
            if re.fullmatch(pattern, key):
                positions.setdefault(name, position)
    return positions


def _numeric_cells(line: str) -> tuple[str, int] | None:
    """Return the delimiter and the number of cells, if the line could be a row."""
    for delimiter in _DELIMITERS:
        cells = [*filter(None, (cell.strip().strip('"') for cell in line.split(delimiter)))]
        is_numeric = all(map(_NUMERIC.fullmatch, cells))
        if is_numeric and len(_REQUIRED) <= len(cells) <= _MAX_CELLS:
            return (delimiter, len(cells)) if not cells[0].endswith(",") else None
    return None


def _rows(source: Source) -> list[_Row]:
    """Return the file's valid rows in the order of their frames, and report the others."""
    rows: list[_Row] = []
    if layout := _layout(source):
        for place, cells in rows_below(layout.header, layout.columns, source):
            try:
                if _is_comment(cells, is_above=not rows):
                    source.count("titles and comments")
                else:
                    rows.append(_row(cells, layout.decimal, place))
            except ValueError as error:
                source.fault("malformed", place, str(error))
    elif source.head or source.is_binary:
        raise DataError(f"{source.path}: has no rows of tracks. Move it out of the folder.")
    if not (rows or source.faults):
        message = "has no rows, so it counts as a video in which nothing was found."
        source.warn(f"no-rows-in-{source.path.name}", "line 1", message)
    return sorted(rows, key=attrgetter("frame"))


def _is_comment(cells: Mapping[str, str], *, is_above: bool) -> bool:
    """Return whether a line is a comment, or a title above the rows. Other headings are refused."""
    first = cells["frame"]
    if first[:1].isdecimal():
        return False
    if cells["height"] and re.fullmatch(_HEADINGS["frame"], heading_key(first)):
        raise ValueError(
            f"is a header that does not name {', '.join(_REQUIRED[:-1])} and height. "
            "Give those columns, under those names."
        )
    is_text = not any(_NUMERIC.fullmatch(cells[name]) for name in ("frame", "width", "height"))
    return is_text and (first.startswith("#") or (is_above and not cells["height"]))


def _row(cells: Mapping[str, str], decimal: str | None, place: str) -> _Row:
    numbers = {name: _number(cell, decimal, name) for name, cell in cells.items()}
    for name in ("frame", "id"):
        if not numbers[name].is_integer():
            raise ValueError(f"{name} is {cells[name]}. Give a whole number.")
    if numbers["frame"] < 1:
        raise ValueError(f"frame is {cells['frame']}, but frames count from 1. Renumber them all.")
    return _Row(
        int(numbers["frame"]),
        int(numbers["id"]),
        from_corner_and_size(numbers["left"], numbers["top"], numbers["width"], numbers["height"]),
        numbers.get("confidence", _UNKNOWN),
        int(numbers.get("class", _UNKNOWN)),
        place,
    )


def _number(cell: str, decimal: str | None, column: str) -> float:
    try:  # ten times as fast, and enough for nearly every file
        number = float(cell) if decimal == "." else math.nan
    except ValueError:
        number = math.nan
    if math.isnan(number):
        number = parse_number(cell, decimal, column)
    if not abs(number) < _LARGEST:
        raise ValueError(f"{column} is {cell[:30]}. Give a finite number of at most 15 digits.")
    return number


def _graphs(source: Source) -> Iterator[SceneGraph]:
    """Yield a graph for each frame of one video, with or without rows."""
    source.watch(source.path.absolute())
    video = _Sequence(source, rows := _rows(source))
    by_frame = {frame: [*group] for frame, group in groupby(rows, attrgetter("frame"))}
    length = video.info.seqlength or max(by_frame, default=1)
    if rows and rows[-1].frame > length:
        message = (
            f"frame is {rows[-1].frame:,}, but seqLength in seqinfo.ini is {length:,}. Correct one."
        )
        source.fault("index-out-of-range", rows[-1].place, message)
    if length - len(by_frame) > MAX_EMPTY_FRAMES:
        raise DataError(
            f"{source.path}: only {len(by_frame):,} of its {length:,} frames have a row, and the "
            f"limit is {MAX_EMPTY_FRAMES:,} without one. Number the frames 1, 2, 3 and so on."
        )
    for frame in range(1, length + 1):
        yield video.graph(frame, by_frame.pop(frame, []))


class _Sequence:
    """Turns a file's rows into graphs, with what the whole file and those beside it say."""

    def __init__(self, source: Source, rows: list[_Row]) -> None:
        self.source = source
        self.name, self.info = stem_of(source.path), _SequenceInfo()
        if self.name == source.folder.name and self.name in ("gt", "det"):
            self.name, self.info = source.folder.parent.name, _sequence_info(source)
        self.photos = PhotoFinder(source, f"../{self.info.imdir}")
        confidences = {row.confidence for row in rows}
        # In ground truth, the seventh column is a flag and the eighth a class.
        self.is_truth = confidences in ({1}, {0, 1}, {0, _UNKNOWN})
        self.classes = _own_classes(source) if self.is_truth else None
        confidences.discard(_UNKNOWN)
        self.low, self.high = min([0, *confidences]), max([1, *confidences])
        if (self.low, self.high) != (0, 1):
            what = f"confidences scaled from {self.low:g} to {self.high:g} into 0 to 1"
            source.count(what, sum(row.confidence != _UNKNOWN for row in rows))

    def graph(self, number: int, rows: list[_Row]) -> SceneGraph:
        """Return the graph of the frame that the file calls `number`."""
        source, info, frame = self.source, self.info, number - 1
        record = ImageRecord(f"{self.name}/{frame:06d}", width=info.imwidth, height=info.imheight)
        regions: list[Any] = []
        places: dict[int, str] = {}
        for row in rows:
            if row.track != _UNKNOWN and places.setdefault(row.track, row.place) != row.place:
                message = (
                    f"frame {number} has the id {row.track} on {places[row.track]} too. "
                    "Give a track one box in a frame."
                )
                source.fault("duplicate-id", row.place, message)
            label, track = self._label(row), None if row.track == _UNKNOWN else str(row.track)
            if self._is_ignored(row, label):
                regions.append({"label": label, "box": row.box} | ({"id": track} if track else {}))
            else:
                record.objects.append(ObjectRecord(label, row.box, track, self._score(row)))
        source.count("boxes marked to be ignored, read as regions and not as objects", len(regions))
        has_photos = info.imdir or source.options.images
        photo = self.photos.find(f"{number:06d}{info.imext}") if has_photos else None
        return replace(
            to_graph(record, source, photo=photo),
            video=self.name,
            frame=frame,
            time=info.framerate and frame / info.framerate,
            crowds=regions or None,
        )

    def _label(self, row: _Row) -> str:
        classes, number = self.classes or CLASSES, row.class_number
        if not self.is_truth or number < 1:
            return classes[0]
        if number > len(classes) and self.classes:
            message = f"class is {number}, but labels.txt has {len(classes)} names. Add it there."
            self.source.fault("index-out-of-range", row.place, message)
        return classes[number - 1] if number <= len(classes) else f"class {number}"

    def _is_ignored(self, row: _Row, label: str) -> bool:
        if not self.is_truth or row.confidence == 0:
            return self.is_truth
        if self.classes or label == _PERSON:
            return False
        message = (
            f"class is {row.class_number}, and MOTChallenge ignores all but class 1. If these are "
            "your own classes, list their names in labels.txt beside the file, one a line."
        )
        self.source.warn("other-class", row.place, message)
        return True

    def _score(self, row: _Row) -> float | None:
        if self.is_truth or row.confidence == _UNKNOWN:
            return None
        return (row.confidence - self.low) / (self.high - self.low)


def _sequence_info(source: Source) -> _SequenceInfo:
    """Return what seqinfo.ini says, if the folder above the file's has one."""
    if not (path := source.beside("../seqinfo.ini")):
        return _SequenceInfo()
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(read_text(path, source.options.encoding), path.name)
        return msgspec.convert(dict(parser.items("Sequence")), _SequenceInfo, strict=False)
    except (configparser.Error, msgspec.ValidationError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise DataError(f"{path.resolve()}: {cause}. Correct it, or remove the file.") from error


def _own_classes(source: Source) -> tuple[str, ...] | None:
    """Return the names in labels.txt, which CVAT writes beside its gt.txt."""
    if not (path := source.beside("labels.txt")):
        return None
    lines = read_text(path, source.options.encoding).splitlines()
    return tuple(filter(None, map(clean_name, lines)))


def _of_one_video(graphs: Iterable[SceneGraph], path: Path) -> dict[int, SceneGraph]:
    """Return the graphs by frame, or raise a `DataError` if they are not one video's frames."""
    frames: dict[int, SceneGraph] = {}
    videos = set()
    for graph in graphs:
        where = f"{path}: image {graph.id}"
        if graph.frame is None or graph.frame < 0:
            raise DataError(
                f"{where}: has no frame from 0, which MOTChallenge's rows need. End the name in "
                ".jsonl for a graph file, or give each graph its 'frame'."
            )
        videos.add(graph.video)
        if len(videos) > 1:
            raise DataError(
                f"{where}: is of a second video, {graph.video}, and the file holds one. "
                "Write each video to its own file."
            )
        if first := frames.get(graph.frame):
            raise DataError(
                f"{where}: its frame is {graph.frame}, as is that of {first.id}. Correct one."
            )
        frames[graph.frame] = graph
    return dict(sorted(frames.items()))


def _lines(frames: Mapping[int, SceneGraph], path: Path) -> Iterator[str]:
    """Yield the rows of a result, or of ground truth if no object has a score."""
    graphs = frames.values()
    is_truth = all(graph.object_scores is None for graph in graphs)
    regions: dict[int, list[Any]] = {
        frame: [r for r in graph.crowds or () if is_truth and r["label"] in CLASSES]
        for frame, graph in frames.items()
    }
    has_classes = any(r["label"] != _PERSON for listed in regions.values() for r in listed)
    tracks = [track for graph in graphs for track in graph.object_ids or ()]
    numbers = _track_numbers([*tracks, *(r.get("id") for rs in regions.values() for r in rs)], path)
    for frame, graph in frames.items():
        count = len(graph.boxes)
        scores = graph.object_scores
        rows = zip(
            graph.object_ids or [None] * count,
            shortest_floats(graph.boxes, graph.id),
            [1] * count if scores is None else shortest_floats(scores, graph.id),
            [_PERSON] * count,
            strict=True,
        )
        ignored = ((r.get("id"), r["box"], 0, r["label"]) for r in regions[frame])
        for track, (x1, y1, x2, y2), confidence, label in (*rows, *ignored):
            box = (f"{side:.6f}".rstrip("0").rstrip(".") for side in (x1, y1, x2 - x1, y2 - y1))
            end = f"{CLASSES.index(label) + 1},-1" if has_classes else "-1,-1,-1"
            number = _UNKNOWN if track is None else numbers[str(track)]
            yield f"{frame + 1},{number},{','.join(box)},{confidence:.9g},{end}\n"
    labels = {label for graph in graphs for label in graph.labels}
    lost = Counter(
        relations=sum(len(graph.pairs) for graph in graphs),
        labels=len(labels) if labels - {_PERSON} else 0,
        crowds=sum(len(g.crowds or ()) - len(regions[frame]) for frame, g in frames.items()),
    )
    if listed := ", ".join(f"{what} ({count:,})" for what, count in (+lost).items()):
        logger.warning("%s: has no place for %s. A graph file keeps them.", path, listed)


def _track_numbers(tracks: Iterable[object], path: Path) -> dict[str, int]:
    """Return each track's number: its id if all are whole numbers, or else its order from 1."""
    ids = dict.fromkeys(str(track) for track in tracks if track is not None)
    if all(re.fullmatch(r"0|[1-9][0-9]{0,14}", track) for track in ids):
        return {track: int(track) for track in ids}
    logger.warning("%s: holds only whole numbers as ids, so the tracks are numbered from 1.", path)
    return {track: number for number, track in enumerate(ids, start=1)}
