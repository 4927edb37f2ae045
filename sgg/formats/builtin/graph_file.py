"""The graph file: JSON Lines, one image a line, optionally gzipped."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TextIO

import msgspec
import numpy as np

from sgg.formats.base import FORMATS, Contents, Source
from sgg.formats.image_files import PhotoFinder, name_from
from sgg.formats.records import ImageRecord, ObjectRecord, RelationRecord, to_graph
from sgg.formats.sanity_checks import IdsAsPositions, UnreadRelations
from sgg.formats.vocabulary_file import vocabulary_beside
from sgg.formats.writing import OneFileFormat
from sgg.io.text import explain_bad_json, open_text, suffix_of
from sgg.structures.errors import DataError
from sgg.structures.graph import Extras, SceneGraph
from sgg.structures.vocabulary import Vocabulary

MAX_RECORD = 2**28  # characters for one image
MAX_DEPTH = 100  # of a value under a key that we do not know

_DECODER = msgspec.json.Decoder(ImageRecord, strict=False)
_RECORD_START = re.compile(r'\{\s*"\s*id\s*"|\{.*?"\s*objects\s*"\s*:\s*\[\s*[{\]]', re.I | re.S)
_LIST_START = re.compile(r'\[.*?"objects"\s*:\s*\[\s*\{[^{}]*"box"', re.S)
# Taking one of these for an unknown key would silently lose the annotations.
_MISNAMED = {
    "objects": {"object", "boxes", "annotations"},
    "relations": {"relation", "relationships", "triplets", "edges", "rels"},
}


@FORMATS.register("graphs")
class GraphFile(OneFileFormat):
    suffixes = (".jsonl", ".ndjson")
    split_name = "{}.jsonl"
    usual_names = ("graphs.jsonl", "graphs.jsonl.gz")
    priority = 2  # the others may parse a whole file to answer

    def recognises(self, source: Source) -> bool:
        has_suffix = suffix_of(source.path) == ".jsonl"
        if not source.head:
            return has_suffix and not source.is_binary
        has_record = _RECORD_START.match(source.head) or _LIST_START.match(source.head)
        if not (
            has_record or (has_suffix and source.head.startswith("{") and not source.outline.keys)
        ):
            return False
        return not _is_of_another_format(next(first_records(source), None))

    def read(self, source: Source) -> Contents:
        return Contents(_graphs(source), vocabulary_beside(source))

    def dump(
        self,
        stream: IO[bytes],
        graphs: Iterable[SceneGraph],
        path: Path,
        declared: Vocabulary | None,
    ) -> None:
        for graph in graphs:
            stream.write(encode_line(graph, path.parent))


def first_records(source: Source) -> Iterator[Any]:
    """Yield the records that begin within `source.head`, up to the first that is not JSON."""
    room = len(source.head)
    with (
        suppress(msgspec.DecodeError, RecursionError, DataError),  # reading reports these
        open_text(source.path, source.options.encoding) as stream,
    ):
        for _, text in record_texts(stream, source.path):
            is_list = text.startswith("[")
            for entry in msgspec.json.decode(text, type=list[msgspec.Raw]) if is_list else [text]:
                yield msgspec.json.decode(entry)
                if (room := room - len(entry)) <= 0:
                    return


def _is_of_another_format(record: Any) -> bool:
    """Return whether a record that looks like ours is Label Studio's, COCO's or Visual Genome's."""
    match record:
        case {"data": {}} | {"task": {}, "result": _}:
            return record.keys().isdisjoint(("objects", "image"))
        case {"image_id": _, "category_id": _, "bbox": _}:
            return "objects" not in record
        case {"image_id": _, "objects": [{"object_id": _}, *_]} | {
            "image_id": _,
            "relationships": _,
        }:
            return "id" not in record
    return False


def _graphs(source: Source) -> Iterator[SceneGraph]:
    photos = PhotoFinder(source)
    for line, record, extras in read_records(source):
        photo = photo_of(record, photos, source)
        yield to_graph(record, source, photo=photo, place=f"line {line}", extras=extras)


def read_records(source: Source) -> Iterator[tuple[int, ImageRecord, Extras | None]]:
    """Yield each well-formed record with its line and unknown keys, and report the others."""
    id_check, unread = IdsAsPositions(), UnreadRelations()
    with open_text(source.path, source.options.encoding) as stream:
        for line, text in record_texts(stream, source.path):
            for record, extras in _decode(text, source, f"line {line}"):
                if record.relations:
                    unread.is_refuted = True
                    if not id_check.is_refuted and any(
                        row.id is not None for row in record.objects
                    ):
                        ends = (end for r in record.relations for end in (r.subject, r.object))
                        ids = [row.id for row in record.objects]
                        id_check.add(f"line {line}, image {record.id}", ids, ends)
                elif extras or text.count('"relations"') > 1:
                    unread.add(f"line {line}, image {record.id}", text)
                yield line, record, extras
    id_check.warn(source, "If they are ids, rename 'relations' to 'relationships'.")
    unread.warn(source, "relations")


def photo_of(record: ImageRecord, photos: PhotoFinder, source: Source) -> Path | None:
    """Return the photo that a record names, or else the one with its id in `--images`."""
    if record.image:
        return photos.find(record.image)
    return photos.find_by_id(str(record.id)) if source.options.images else None


def record_texts(stream: TextIO, path: Path) -> Iterator[tuple[int, str]]:
    """Yield each record with its first line's number. One typed by hand may span several."""
    parts: list[str] = []
    first = length = 0
    for number, whole in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), start=1):
        line = whole.strip()
        if line and parts and parts[-1][-1] not in "{[,:" and line[0] not in "}],:":
            yield first, "".join(parts)
            parts = []
        if not parts:
            first, length = number, 0
        length += len(whole)
        if length > MAX_RECORD:
            raise DataError(
                f"{path}: line {first}: is over the limit of {MAX_RECORD:,} characters for one "
                "image. Put each image on a line of its own, with fewer relations."
            )
        if line:
            parts.append(line)
    if parts:
        yield first, "".join(parts)


def _decode(text: str, source: Source, place: str) -> list[tuple[ImageRecord, Extras | None]]:
    """Return the records in `text`, each with its unknown keys, and report malformed ones."""
    try:
        if source.options.default_label is None:
            try:
                return [(_DECODER.decode(text), None)]
            except msgspec.ValidationError:
                pass
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        named = re.match(r'\{\s*"id"\s*:\s*"?([^",]{1,200})', text)
        record = f"{place}, image {named[1]}" if named else place
        source.fault("malformed", record, explain_bad_json(error, text))
        return []
    entries = value if isinstance(value, list) else [value]
    return list(filter(None, (decode_loosely(entry, source, place) for entry in entries)))


def decode_loosely(
    entry: Any, source: Source, place: str
) -> tuple[ImageRecord, Extras | None] | None:
    """Decode a record that has unknown keys, missing labels or a fault. This is slower."""
    known, unknown = _split_keys(entry, ImageRecord)
    if isinstance(known, dict) and isinstance(known.get("id"), str | int):
        place = f"{place}, image {known['id']}"
    extras = Extras(
        unknown,
        _split_rows(known, "objects", ObjectRecord),
        _split_rows(known, "relations", RelationRecord),
    )
    if (label := source.options.default_label) is not None:
        with suppress(AttributeError, KeyError, TypeError):  # `convert` reports what is malformed
            for keys in known["objects"]:
                if keys.get("label") in (None, ""):
                    keys["label"] = label
    try:
        record = msgspec.convert(known, ImageRecord, strict=False)
    except msgspec.ValidationError as error:
        source.fault("malformed", place, f"{error}. Correct that entry.")
        return None
    for right, wrong in _MISNAMED.items():
        for key in sorted(wrong & unknown.keys()) if right not in known else ():
            source.fault("malformed", place, f"has {key!r} and no {right!r}. Rename the key.")
    kept = [extras.graph, extras.objects, extras.relations]
    if _deeper_than(kept, MAX_DEPTH):
        source.fault("limit", place, f"is nested over {MAX_DEPTH} levels deep. Flatten it.")
        return None
    return record, extras if any(kept) else None


def _split_keys(entry: Any, cls: type[msgspec.Struct]) -> tuple[Any, dict[str, Any]]:
    """Return the keys that `cls` knows, in whatever case they were typed, and the others."""
    if not isinstance(entry, dict):
        return entry, {}
    known, unknown = {}, {}
    for key, value in entry.items():
        folded = key.strip().lower()
        if folded in cls.__struct_fields__ and (folded == key or folded not in entry):
            known[folded] = value
        else:
            unknown[key] = value
    return known, unknown


def _split_rows(known: Any, key: str, cls: type[msgspec.Struct]) -> dict[int, dict[str, Any]]:
    """Take the unknown keys out of the rows of `known[key]`, and return them by row."""
    if not isinstance(known, dict) or key not in known:
        return {}
    rows = [] if known[key] is None else known[key]
    if not isinstance(rows, list):
        return {}
    split = [_split_keys(row, cls) for row in rows]
    known[key] = [row for row, _ in split]
    return {position: unknown for position, (_, unknown) in enumerate(split) if unknown}


def _deeper_than(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_deeper_than(child, depth - 1) for child in children)


def encode_line(graph: SceneGraph, folder: Path) -> bytes:
    """Return the graph's line, newline included, for a file in `folder`."""
    image = {"image": name_from(folder, graph.image)} if graph.image else {}
    return _ENCODER.encode(graph.to_dict() | image) + b"\n"


def _plain_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a graph file cannot hold a {type(value).__name__}")


_ENCODER = msgspec.json.Encoder(enc_hook=_plain_value)
