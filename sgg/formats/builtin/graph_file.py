"""The graph file: JSON Lines, one image a line, optionally gzipped."""

import gzip
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import msgspec
import numpy as np

from sgg.formats.base import FORMATS, Contents, Source, Splits, WritableFormat
from sgg.formats.image_files import PhotoFinder, name_from
from sgg.formats.records import ImageRecord, ObjectRecord, RelationRecord, to_graph
from sgg.formats.table import declared_vocabulary
from sgg.formats.vocabulary_file import encode_vocabulary, read_vocabulary
from sgg.io.atomic import atomic_path
from sgg.io.guard import reading_outputs
from sgg.io.text import explain_bad_json, open_text
from sgg.structures.errors import DataError
from sgg.structures.graph import Extras, SceneGraph
from sgg.structures.vocabulary import Vocabulary

MAX_RECORD = 2**28  # characters for one image
MAX_DEPTH = 100  # of a value under a key that we do not know

_DECODER = msgspec.json.Decoder(ImageRecord, strict=False)
_RECORD_START = re.compile(r'\{\s*"\s*id\s*"|\{.*?"\s*objects\s*"\s*:\s*\[\s*[{\]]', re.I | re.S)
_LIST_START = re.compile(r'\[.*?"objects"\s*:\s*\[\s*\{[^{}]*"box"', re.S)
# Taking one of these for an unknown key would lose the annotations without a word.
_MISNAMED = {
    "objects": {"object", "boxes", "annotations"},
    "relations": {"relation", "relationships", "triplets", "edges", "rels"},
}


@FORMATS.register("graphs")
class GraphFile(WritableFormat):
    usual_names = ("graphs.jsonl", "graphs.jsonl.gz")
    priority = 2  # the others may parse a whole file to answer

    def recognises(self, source: Source) -> bool:
        named_so = source.path.name.lower().removesuffix(".gz").endswith(".jsonl")
        if not source.head:
            return named_so and not source.is_binary
        if _RECORD_START.match(source.head) or _LIST_START.match(source.head):
            return True
        return named_so and source.head.startswith("{") and source.outline.error is not None

    def read(self, source: Source) -> Contents:
        # No vocabulary has the default label.
        closed = source.options.default_label is None
        declared = source.beside(_vocabulary_path(source.path).name) if closed else None
        vocabulary = read_vocabulary(declared, source.options.encoding) if declared else None
        return Contents(_graphs(source), vocabulary)

    def write(self, path: Path, splits: Splits, vocabulary: Vocabulary | None) -> None:
        declared = vocabulary if any(map(declared_vocabulary, splits.values())) else None
        write_graph_files({path: chain.from_iterable(splits.values())}, declared)


def write_graph_files(
    files: Mapping[Path, Iterable[SceneGraph]], declared: Vocabulary | None
) -> None:
    """Write graph files, each with the `declared` vocabulary beside it: all of them, or none."""
    with ExitStack() as stack:
        for path, graphs in files.items():
            with stack.enter_context(atomic_path(path)).open("wb") as plain:
                zipped = path.suffix.lower() == ".gz"
                with gzip.GzipFile("", "wb", 6, plain, 0) if zipped else plain as stream:
                    for graph in graphs:
                        stream.write(encode_line(graph, path.parent))
        if declared:
            for path in vocabulary_outputs(files, declared):
                stack.enter_context(atomic_path(path)).write_bytes(encode_vocabulary(declared))


def vocabulary_outputs(paths: Iterable[Path], declared: Vocabulary) -> Iterator[Path]:
    """Yield the vocabulary files of these graph files that do not hold `declared` yet."""
    for path in map(_vocabulary_path, paths):
        with suppress(DataError), reading_outputs():
            if read_vocabulary(path) == declared:
                continue
        yield path


def _vocabulary_path(path: Path) -> Path:
    return path.with_name(f"{Path(path.name.removesuffix('.gz')).stem}.vocabulary.json")


def _graphs(source: Source) -> Iterator[SceneGraph]:
    photos = PhotoFinder(source)
    for line, record, extras in read_records(source):
        photo = photo_of(record, photos, source)
        yield to_graph(record, source, photo=photo, place=f"line {line}", extras=extras)


def read_records(source: Source) -> Iterator[tuple[int, ImageRecord, Extras | None]]:
    """Yield each well-formed record with its line and unknown keys, and report the others."""
    with open_text(source.path, source.options.encoding) as stream:
        for line, text in _record_texts(stream, source.path):
            for record, extras in _decode(text, source, f"line {line}"):
                yield line, record, extras


def photo_of(record: ImageRecord, photos: PhotoFinder, source: Source) -> Path | None:
    """Return the photo that a record names, or else the one with its id in `--images`."""
    if record.image:
        return photos.find(record.image)
    return photos.find_by_id(str(record.id)) if source.options.images else None


def _record_texts(stream: TextIO, path: Path) -> Iterator[tuple[int, str]]:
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
    return list(filter(None, (_decode_loosely(entry, source, place) for entry in entries)))


def _decode_loosely(
    entry: Any, source: Source, place: str
) -> tuple[ImageRecord, Extras | None] | None:
    """Decode a record that has unknown keys, missing labels or a fault. This is slower."""
    known, unknown = _part_keys(entry, ImageRecord)
    if isinstance(known, dict) and isinstance(known.get("id"), str | int):
        place = f"{place}, image {known['id']}"
    extras = Extras(
        unknown,
        _part_rows(known, "objects", ObjectRecord),
        _part_rows(known, "relations", RelationRecord),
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


def _part_keys(entry: Any, cls: type[msgspec.Struct]) -> tuple[Any, dict[str, Any]]:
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


def _part_rows(known: Any, key: str, cls: type[msgspec.Struct]) -> dict[int, dict[str, Any]]:
    """Take the unknown keys out of the rows of `known[key]`, and return them by row."""
    if not isinstance(known, dict) or key not in known:
        return {}
    rows = [] if known[key] is None else known[key]
    if not isinstance(rows, list):
        return {}
    parted = [_part_keys(row, cls) for row in rows]
    known[key] = [row for row, _ in parted]
    return {position: unknown for position, (_, unknown) in enumerate(parted) if unknown}


def _deeper_than(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_deeper_than(child, depth - 1) for child in children)


def encode_line(graph: SceneGraph, folder: Path) -> bytes:
    """Return the graph's line, newline included, for a file that lies in `folder`."""
    image = {"image": name_from(folder, graph.image)} if graph.image else {}
    return _ENCODER.encode(graph.to_dict() | image) + b"\n"


def _plain_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a graph file cannot hold a {type(value).__name__}")


_ENCODER = msgspec.json.Encoder(enc_hook=_plain_value)
