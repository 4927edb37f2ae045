"""An image's annotations as a file gives them, and their checked conversion to a SceneGraph."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain, repeat
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sgg.formats.base import Source
from sgg.structures.graph import Extras, Names, SceneGraph, names

MAX_OBJECTS = 10_000  # in one image; Visual Genome's busiest has about 200
UNLISTED = "unlisted class "  # names a class whose number has been reported as a fault
MAX_SIDE = 10**6  # pixels

Id = str | int
Box = tuple[float, float, float, float]
Side = Annotated[int, msgspec.Meta(ge=0, le=MAX_SIDE)]  # 0 stands for unknown
Score = Annotated[float, msgspec.Meta(ge=0, le=1.0001)]  # with room for rounding
_Rank = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1b\x7f\u200b\ufeff]")
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    pass


class ObjectRecord(_Strict):
    label: str | int
    box: Box
    score: Score | None = None
    attributes: list[str] | None = None
    id: Id | None = None
    attribute_scores: list[Score] | None = None


class RelationRecord(_Strict):
    subject: int
    predicate: str | int
    object: int
    score: Score | None = None
    rank: _Rank | None = None


class ImageRecord(_Strict):
    id: Id
    image: str | None = None
    width: Side | None = None
    height: Side | None = None
    objects: list[ObjectRecord] = []
    relations: list[RelationRecord] = []


@lru_cache(maxsize=2**16)
def clean_name(name: str | int) -> str:
    """Remove what nobody can see: stray spaces, control codes, and how accents are encoded."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", str(name)).split()))


def to_graph(
    record: ImageRecord,
    source: Source,
    *,
    photo: Path | None,
    place: str = "",
    extras: Extras | None = None,
) -> SceneGraph:
    """Report the record's faults to `source`, and return the graph of what is sound."""
    image_id = str(record.id).strip()

    def fault(kind: str, part: str, message: str) -> None:
        source.fault(kind, ", ".join(filter(None, (place, f"image {image_id}", part))), message)

    objects, relations = record.objects, record.relations
    if len(objects) > MAX_OBJECTS:
        fault("limit", "", f"has {len(objects):,} objects. The limit is {MAX_OBJECTS:,}.")
        objects, relations = [], []
    if not image_id:
        fault("malformed", "", "the id is empty. Give every image one.")
    subjects, targets = [r.subject for r in relations], [r.object for r in relations]
    if relations and not 0 <= min(subjects + targets) <= max(subjects + targets) < len(objects):
        rows = source.relation_rows[image_id] = _within_range(relations, len(objects), fault)
        relations = [relations[row] for row in rows]
        subjects, targets = [r.subject for r in relations], [r.object for r in relations]
    return SceneGraph(
        id=image_id,
        image=photo,
        width=record.width or None,
        height=record.height or None,
        boxes=_boxes(objects, fault),
        labels=_names([o.label for o in objects], "object", "label", fault),
        pairs=np.array([subjects, targets], np.int64).T.copy(),
        predicates=_names([r.predicate for r in relations], "relation", "predicate", fault),
        object_scores=_optional([o.score for o in objects], 1, np.float32),
        relation_scores=_optional([r.score for r in relations], 1, np.float32),
        ranks=_optional([r.rank for r in relations], -1, np.int64),
        attributes=_attributes(objects),
        attribute_scores=_attribute_scores(objects, fault),
        object_ids=_object_ids(objects),
        extras=extras,
    )


_Report = Callable[[str, str, str], None]


def _within_range(relations: Sequence[RelationRecord], count: int, fault: _Report) -> list[int]:
    cure = "Use a 0-based position among them, not an object id."
    if not count:
        cure = "List its objects, even for PredCls."
    for position, relation in enumerate(relations):
        for end, index in (("subject", relation.subject), ("object", relation.object)):
            if not 0 <= index < count:
                fault(
                    "index-out-of-range",
                    f"relation {position}",
                    f"{end} is {index}, but the image has {count} objects. {cure}",
                )
    ends = ((r.subject, r.object) for r in relations)
    return [row for row, pair in enumerate(ends) if 0 <= min(pair) <= max(pair) < count]


def _boxes(objects: Sequence[ObjectRecord], fault: _Report) -> NDArray[np.float32]:
    boxes = np.array([o.box for o in objects], np.float64).reshape(-1, 4)
    finite = np.abs(boxes) <= _LARGEST_FLOAT
    if not finite.all():
        for row in np.flatnonzero(~finite.all(axis=1)):
            message = f"box is {boxes[row].tolist()}. Give four finite numbers."
            fault("non-finite-box", f"object {row}", message)
        boxes[~finite] = np.nan
    return boxes.astype(np.float32)


def _names(given: Sequence[str | int], owner: str, key: str, fault: _Report) -> Names:
    cleaned = list(map(clean_name, given))
    if not all(cleaned):
        for row in (row for row, name in enumerate(cleaned) if not name):
            fault("malformed", f"{owner} {row}", f"{key} is empty. Give it a name.")
    return names(cleaned)


def _optional(values: list[Any], default: int, dtype: type) -> Any:
    missing = values.count(None)
    if missing == len(values):
        return None
    return np.array([default if v is None else v for v in values] if missing else values, dtype)


def _attributes(objects: Sequence[ObjectRecord]) -> tuple[tuple[str, ...], ...] | None:
    if all(o.attributes is None and o.attribute_scores is None for o in objects):
        return None
    return tuple(tuple(filter(None, map(clean_name, o.attributes or ()))) for o in objects)


def _attribute_scores(
    objects: Sequence[ObjectRecord], fault: _Report
) -> tuple[tuple[float, ...], ...] | None:
    if all(o.attribute_scores is None for o in objects):
        return None
    rows = []
    for row, entry in enumerate(objects):
        listed, scores = entry.attributes or [], entry.attribute_scores
        if scores is not None and len(scores) != len(listed):
            message = f"has {len(listed)} attributes and {len(scores)} attribute_scores."
            fault("malformed", f"object {row}", f"{message} Give one score for each.")
        scored = zip(listed, chain(scores or (), repeat(1.0)), strict=False)
        rows.append(tuple(score for name, score in scored if clean_name(name)))
    return tuple(rows)


def _object_ids(objects: Sequence[ObjectRecord]) -> tuple[str | None, ...] | None:
    if all(o.id is None for o in objects):
        return None
    return tuple(None if o.id is None else str(o.id) for o in objects)
