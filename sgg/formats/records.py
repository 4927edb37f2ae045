"""An image's annotations as a file gives them, and their checked conversion to a SceneGraph."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, compress, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sgg.formats.base import Source
from sgg.structures.graph import (
    COLUMNS,
    REQUIRED,
    Axis,
    Box,
    Extras,
    Names,
    SceneGraph,
    keys_to_columns,
    names,
)

MAX_OBJECTS = 10_000  # in one image; Visual Genome's busiest has about 200
UNLISTED = "unlisted class "  # names a class whose number has been reported as a fault

_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1b\x7f\u200b\ufeff]")
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def _record_type(title: str, axis: Axis, *others: Any) -> Any:
    """Return a struct with a field for each key of the axis's columns, and `others`."""
    fields = [
        (c.key, c.type.in_file) if name in REQUIRED else (c.key, c.type.in_file | None, None)
        for name, c in COLUMNS.items()
        if c.axis == axis and not c.lenient
    ]
    fields = sorted([*fields, *others], key=len)  # those without a default must come first
    return msgspec.defstruct(title, fields, forbid_unknown_fields=True, gc=False)


ObjectRecord: Any = _record_type("ObjectRecord", "objects")
RelationRecord: Any = _record_type("RelationRecord", "relations", ("object", int))
ImageRecord: Any = _record_type(
    "ImageRecord",
    "image",
    ("objects", list[ObjectRecord], []),
    ("relations", list[RelationRecord], []),
)
_LENIENT = [name for name, column in COLUMNS.items() if column.lenient]


@lru_cache(maxsize=2**16)
def clean_name(name: str | int) -> str:
    """Return a name without stray spaces and control codes, and with composed accents."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", str(name)).split()))


def to_graph(
    record: ImageRecord,
    source: Source,
    *,
    photo: Path | None,
    place: str = "",
    extras: Extras | None = None,
) -> SceneGraph:
    """Return the graph of a record without its faulty entries, which are reported to `source`."""
    image_id = str(record.id).strip()

    def fault(kind: str, entry: str, message: str) -> None:
        source.fault(kind, ", ".join(filter(None, (place, f"image {image_id}", entry))), message)

    objects, relations = record.objects, record.relations
    if len(objects) > MAX_OBJECTS:
        fault("limit", "", f"has {len(objects):,} objects. The limit is {MAX_OBJECTS:,}.")
        objects, relations = [], []
    if not image_id:
        fault("malformed", "", "the id is empty. Give every image one.")
    ends = [r.subject for r in relations] + [r.object for r in relations]
    if relations and not 0 <= min(ends) <= max(ends) < len(objects):
        rows = source.relation_rows[image_id] = _within_range(relations, len(objects), fault)
        relations = [relations[row] for row in rows]
    columns = _columns({"image": [record], "objects": objects, "relations": relations})
    columns |= {
        "id": image_id,
        "image": photo,
        "width": record.width or None,
        "height": record.height or None,
        "boxes": _boxes(columns["boxes"], fault),
        "labels": _names(columns["labels"], "object", "label", fault),
        "pairs": np.array([columns["pairs"], [r.object for r in relations]], np.int64).T.copy(),
        "predicates": _names(columns["predicates"], "relation", "predicate", fault),
    }
    if "attributes" in columns or "attribute_scores" in columns:
        columns["attributes"], scores = _attributes(objects, fault)
        columns["attribute_scores"] = scores if "attribute_scores" in columns else None
    return keys_to_columns(SceneGraph(**columns, extras=extras), _LENIENT)


def _columns(rows: Mapping[Axis, Sequence[Any]]) -> dict[str, Any]:
    """Return the records' values by column. An optional one that no record has is left out."""
    columns = {}
    for name, column in COLUMNS.items():
        values = [] if column.lenient else [*map(attrgetter(column.key), rows[column.axis])]
        if name in REQUIRED or values.count(None) < len(values):
            filled = [column.type.missing if value is None else value for value in values]
            columns[name] = filled[0] if column.axis == "image" else filled
    return columns


_Report = Callable[[str, str, str], None]


def _within_range(relations: Sequence[RelationRecord], count: int, fault: _Report) -> list[int]:
    """Return the rows of the relations whose ends exist, and report the others."""
    hint = "Use a 0-based position among them, not an object id."
    if not count:
        hint = "List its objects, even for PredCls."
    for position, relation in enumerate(relations):
        for end, index in (("subject", relation.subject), ("object", relation.object)):
            if not 0 <= index < count:
                fault(
                    "index-out-of-range",
                    f"relation {position}",
                    f"{end} is {index}, but the image has {count} objects. {hint}",
                )
    ends = ((r.subject, r.object) for r in relations)
    return [row for row, pair in enumerate(ends) if 0 <= min(pair) <= max(pair) < count]


def _boxes(given: Sequence[Box], fault: _Report) -> NDArray[np.float32]:
    boxes = np.array(given, np.float64).reshape(-1, 4)
    finite = np.abs(boxes) <= _LARGEST_FLOAT
    if not finite.all():
        for row in np.flatnonzero(~finite.all(axis=1)):
            message = f"box is {boxes[row].tolist()}. Give four finite numbers."
            fault("non-finite-box", f"object {row}", message)
        boxes[~finite] = np.nan
    return boxes.astype(np.float32)


def _names(given: Sequence[str | int], noun: str, key: str, fault: _Report) -> Names:
    cleaned = list(map(clean_name, given))
    if not all(cleaned):
        for row in (row for row, name in enumerate(cleaned) if not name):
            fault("malformed", f"{noun} {row}", f"{key} is empty. Give it a name.")
    return names(cleaned)


def _attributes(
    objects: Sequence[ObjectRecord], fault: _Report
) -> tuple[list[list[str]], list[list[float]]]:
    """Return each object's attributes that are not blank, and their scores."""
    attributes, attribute_scores = [], []
    for row, entry in enumerate(objects):
        listed, scores = [*map(clean_name, entry.attributes or ())], entry.attribute_scores
        if scores is not None and len(scores) != len(listed):
            message = f"has {len(listed)} attributes and {len(scores)} attribute_scores."
            fault("malformed", f"object {row}", f"{message} Give one score for each.")
        attributes.append([*filter(None, listed)])
        attribute_scores.append([*compress(chain(scores or (), repeat(1.0)), listed)])
    return attributes, attribute_scores
