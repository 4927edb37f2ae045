"""Graphs as vision-language models write them: relations name their objects by id."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sgg.formats.base import FORMATS, Contents, Format, Source
from sgg.formats.builtin.graph_file import (
    decode_loosely,
    first_records,
    photo_of,
    record_texts,
)
from sgg.formats.image_files import PhotoFinder, portable, size_from_photo, with_size_if_known
from sgg.formats.records import clean_name, to_graph
from sgg.formats.sanity_checks import with_key_check
from sgg.formats.vocabulary_file import vocabulary_beside
from sgg.io.text import explain_bad_json, open_text, read_text, stem_of
from sgg.structures.graph import SceneGraph

# Each key of the graph file, and the others that models write for it.
_IMAGE_KEYS = {
    "id": ("image_id",),
    "image": ("file_name",),
    "objects": (),
    "relations": ("relationships", "triplets", "edges"),
}
_OBJECT_KEYS = {
    "id": (),
    "label": ("name", "category", "class"),
    "box": ("bbox", "bbox_2d", "bounding_box"),
}
_RELATION_KEYS = {
    "subject": ("subject_id", "source"),
    "predicate": ("relation", "relationship"),
    "object": ("object_id", "target"),
}
_ENDS = ("subject", "object")
_REPLY_KEYS = ("response", "answer")  # whose value is the model's own text
_OBJECTS = re.compile(r'"\s*objects\s*\\?"\s*:', re.I)
_BOX_OR_NONE = re.compile(r'box(_2d)?\s*\\?"\s*:|objects\\?"\s*:\s*\[\s*\]', re.I)
_MARKED = re.compile(r"(?:<answer>|```\w{0,8})\s*(?=[{\[][{\[\s]{0,99}\")", re.I)
_STRING_OR_END = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|```|</answer>', re.I)
_NUMBERED = re.compile(r"(.*\S)[ ._#:-]\d+", re.S)  # such as cup.2
_USUAL_FRAME = 1000


@FORMATS.register("vlm")
class VlmAnswers(Format):
    priority = 3  # its records begin as a graph file's do

    def recognises(self, source: Source) -> bool:
        # Looking at the start first spares GQA's and Visual Genome's large files a parse.
        if not (_OBJECTS.search(source.head) and _BOX_OR_NONE.search(source.head)):
            return False
        if _is_one_reply(source):
            return True
        records = list(first_records(source))
        return any(map(_names_objects, records)) or bool(records and all(map(_is_empty, records)))

    def read(self, source: Source) -> Contents:
        graphs = with_key_check(_graphs(source), source, "relationships")
        return Contents(graphs, vocabulary_beside(source))


def _is_one_reply(source: Source) -> bool:
    """Return whether the file is a model's text as it came, with the JSON marked off in it."""
    return not source.head.startswith(("{", "[")) and bool(_MARKED.search(source.head))


def _names_objects(entry: Any) -> bool:
    """Return whether a record is in this format. No valid record of a graph file is."""
    if not isinstance(entry, dict):
        return False
    if reply := _reply_key(entry):
        return "id" not in entry or _holds_objects(entry[reply])
    record = _with_our_keys(entry, _IMAGE_KEYS)
    objects, relations = (_rows(record, key) for key in ("objects", "relations"))
    written = [{key.strip().lower() for key in row} for row in objects if isinstance(row, dict)]
    if not written or any(keys.isdisjoint(("box", *_OBJECT_KEYS["box"])) for keys in written):
        return False
    ends = (_as_relation(row).get(end) for row in relations for end in _ENDS)
    if any(isinstance(end, str) and re.search(r"[^\d\s.+-]", end) for end in ends):
        return True
    is_renamed = relations and not any(key.strip().lower() == "relations" for key in entry)
    return any("id" in keys and (is_renamed or "box" not in keys) for keys in written)


def _holds_objects(reply: str | dict[str, Any]) -> bool:
    return "objects" in reply if isinstance(reply, dict) else bool(_OBJECTS.search(reply))


def _is_empty(entry: Any) -> bool:
    """Return whether a record is the answer of a model that found nothing."""
    match entry:
        case {"objects": [], "relationships": []}:
            return "relations" not in entry
    return False


def _reply_key(entry: Mapping[str, Any]) -> str | None:
    if any(key.strip().lower() == "objects" for key in entry):
        return None
    return next((key for key in _REPLY_KEYS if isinstance(entry.get(key), str | dict)), None)


def _rows(record: Mapping[str, Any], key: str) -> list[Any]:
    return rows if isinstance(rows := record.get(key), list) else []


def _with_our_keys(entry: Mapping[str, Any], spellings: Mapping[str, Sequence[str]]) -> Any:
    """Return the entry with the first key that it has of each group under the graph file's name."""
    written = {key.strip().lower(): key for key in entry}
    found = (
        next(((written[key], ours) for key in (ours, *others) if key in written), None)
        for ours, others in spellings.items()
    )
    renames = dict(filter(None, found))
    return {renames.get(key, key): value for key, value in entry.items()}


def _as_relation(row: Any) -> dict[str, Any]:
    """Return the keys of a relation, which may also be three texts in a list or joined by ->."""
    parts = row.split("->") if isinstance(row, str) else row
    if isinstance(parts, list) and len(parts) == 3 and isinstance(parts[1], str):
        return dict(zip(_RELATION_KEYS, parts, strict=True))
    return _with_our_keys(row, _RELATION_KEYS) if isinstance(row, dict) else {}


def _entries(source: Source) -> Iterator[tuple[str, Any]]:
    """Yield each record with its place, and report what is not JSON."""
    with open_text(source.path, source.options.encoding) as whole:
        stream = whole
        if _is_one_reply(source):
            before, marked = _marked(read_text(source.path, source.options.encoding))
            stream = io.StringIO("\n" * before.count("\n") + marked)  # with its lines' numbers
        for line, text in record_texts(stream, source.path):
            value = _parsed(text, source, f"line {line}")
            yield from ((f"line {line}", entry) for entry in value)


def _marked(reply: str) -> tuple[str, str]:
    """Return the text before a reply's JSON, and that JSON. Reasoning may quote earlier drafts."""
    start = max((mark.end() for mark in _MARKED.finditer(reply)), default=0)
    # Records that hold replies have the same marks inside their strings.
    tokens = (found for found in _STRING_OR_END.finditer(reply, start) if found[0][0] != '"')
    return reply[:start], reply[start : next((found.start() for found in tokens), None)]


def _parsed(text: str, source: Source, place: str) -> list[Any]:
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        source.fault("malformed", place, explain_bad_json(error, text))
        return []
    return value if isinstance(value, list) else [value]


def _unwrapped(entry: dict[str, Any], source: Source, place: str) -> dict[str, Any] | None:
    """Return the record with the graph in its reply, if it has one, in place of that reply."""
    if (key := _reply_key(entry)) is None:
        return entry
    if isinstance(reply := entry.pop(key), str):
        faults = len(source.faults)
        values = _parsed(_marked(reply)[1], source, f"{place}, {key}")
        if source.faults[faults:]:
            return None
        reply = values[0] if len(values) == 1 else None
    if not (isinstance(reply, dict) and "objects" in (reply := _with_our_keys(reply, _IMAGE_KEYS))):
        source.fault("malformed", place, f"its {key} has no 'objects'. Give a list, even if empty.")
        return None
    return reply | _with_our_keys(entry, _IMAGE_KEYS)


def _graphs(source: Source) -> Iterator[SceneGraph]:
    photos, entries = PhotoFinder(source), _entries(source)
    first = list(islice(entries, 2))
    for line, entry in chain(first, entries):
        if isinstance(entry, dict):
            entry = _with_our_keys(entry, _IMAGE_KEYS)
            if "id" not in entry and isinstance(entry.get("image"), str):
                entry["id"] = portable(entry["image"])
            elif len(first) == 1:
                entry.setdefault("id", stem_of(source.path))
            place = f"{line}, image {entry['id']}" if "id" in entry else line
            if (entry := _unwrapped(entry, source, place)) is None:
                continue
            _use_positions(entry, source, place)
        if decoded := decode_loosely(entry, source, line):
            record, extras = decoded
            photo = photo_of(record, photos, source)
            graph = to_graph(record, source, photo=photo, place=line, extras=extras)
            yield _in_pixels(graph, source)


def _use_positions(record: dict[str, Any], source: Source, place: str) -> None:
    """Make a record one of a graph file. What is malformed stays, for that reader to report."""
    objects, positions = _rows(record, "objects"), dict[str, list[int]]()
    for row, written in enumerate(objects):
        if isinstance(written, dict):
            keys = objects[row] = _with_our_keys(written, _OBJECT_KEYS)
            name = _name(keys.get("id", keys.get("label")))
            positions.setdefault(name, []).append(row)
            if keys.get("label") is None and re.search(r"[^\d.+-]", name):
                keys["label"] = found[1] if (found := _NUMBERED.fullmatch(name)) else name
    relations = []
    for row, written in enumerate(_rows(record, "relations")):
        keys = _as_relation(written)
        try:
            relations.append(keys | {end: _position(keys, end, positions) for end in _ENDS})
        except ValueError as error:
            source.fault("index-out-of-range", f"{place}, relation {row}", str(error))
    if _rows(record, "relations"):
        record["relations"] = relations


def _name(given: Any) -> str:
    """Return an id as text, so that 2, 2.0 and "2" are one. Anything else is empty."""
    given = int(given) if isinstance(given, float) and given.is_integer() else given
    return clean_name(given) if isinstance(given, str | int) else ""


def _position(relation: Mapping[str, Any], end: str, positions: Mapping[str, list[int]]) -> int:
    if not (name := _name(relation.get(end))):
        raise ValueError(f"has no {end}. Give a subject, a predicate and an object.")
    rows = positions.get(name, [])
    if not rows:
        raise ValueError(f"{end} is {name!r}, which is no object's id. Correct it, or remove it.")
    if rows[1:]:
        raise ValueError(f"{end} is {name!r}, as {len(rows)} objects are. Give each its own id.")
    return rows[0]


def _in_pixels(graph: SceneGraph, source: Source) -> SceneGraph:
    """Return the graph with its boxes scaled from `box_frame`, or warn if they seem to need it."""
    frame = source.options.box_frame
    if not len(graph.boxes):
        return graph
    size, photo = source.options.assumed_size, graph.image
    known = (source.options.sizes or {}).get(graph.id)
    if graph.width and graph.height:
        size = graph.width, graph.height
    elif isinstance(known, tuple):
        size = known
    elif known:
        photo = Path(known)
    if frame:
        hint = " Without photos, --assume-size gives every image one size."
        if not (size := size or size_from_photo(photo, graph.id, source, hint)):
            return graph
        with np.errstate(over="ignore"):
            boxes = (graph.boxes * (np.tile(size, 2) / frame)).astype(np.float32)
        if graph.boxes.max() > frame * 1.05:
            message = f"a box reaches {graph.boxes.max():g}, past the frame of {frame}."
            source.warn("box-frame", f"image {graph.id}", f"{message} Check --box-frame.")
        return replace(graph, boxes=boxes, width=size[0], height=size[1])
    if size is None:
        sized = with_size_if_known(replace(graph, image=photo), source)
        size = (sized.width, sized.height) if sized.width and sized.height else None
    if size and (graph.boxes > np.tile(size, 2) * 1.05).any() and graph.boxes.max() <= _USUAL_FRAME:
        message = (
            f"its boxes do not fit its photo of {size[0]} × {size[1]}. If they run from 0 to "
            f"{_USUAL_FRAME}, give --box-frame {_USUAL_FRAME}."
        )
        source.warn("box-frame", f"image {graph.id}", message)
    return graph
