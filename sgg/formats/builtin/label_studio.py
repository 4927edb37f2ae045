"""The Label Studio format: reads its full JSON export, and writes tasks with predictions."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, unquote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import msgspec

from sgg.formats.base import FORMATS, Contents, Source, Splits, WritableFormat
from sgg.formats.graph_builder import GraphBuilder, decode_entry
from sgg.formats.image_files import PhotoFinder, portable
from sgg.formats.records import ObjectRecord
from sgg.formats.spreadsheet import find_header
from sgg.io.atomic import atomic_path, write_text
from sgg.structures.errors import DataError, list_some
from sgg.structures.graph import Box, Id, SceneGraph, Score, Side, file_keys
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

LOCAL_FILES = "/data/local-files/?d="
OWN_ID = re.compile(r"object\d+-(.*)")  # a region's id, with the user's id for the object in it


def _task(graph: SceneGraph) -> dict[str, Any]:
    if not (graph.image and graph.width and graph.height):
        raise DataError(
            f"image {graph.id}: Label Studio needs its photo and size. "
            "Give `image`, or the photos' folder with --images."
        )
    data = {
        "image": LOCAL_FILES + quote(bytes(graph.image.relative_to(graph.image.anchor))),
        "image_id": graph.id,
        "width": graph.width,
        "height": graph.height,
    }
    regions = [
        f"object{row}" if own is None else f"object{row}-{quote(own, safe='')}"
        for row, own in enumerate(graph.object_ids or [None] * len(graph.boxes))
    ]
    results = [*_rectangles(graph, regions, graph.width, graph.height), *_arrows(graph, regions)]
    return {"data": data, "predictions": [{"model_version": "sgg", "result": results}]}


def _rectangles(
    graph: SceneGraph, regions: Sequence[str], width: int, height: int
) -> Iterator[dict[str, Any]]:
    for row, keys in enumerate(file_keys(graph, "objects")):
        x1, y1, x2, y2 = keys["box"]
        shape = {
            "x": 100 * x1 / width,
            "y": 100 * y1 / height,
            "width": 100 * (x2 - x1) / width,
            "height": 100 * (y2 - y1) / height,
            "rotation": 0,
        }
        region = {
            "id": regions[row],
            "to_name": "image",
            "original_width": width,
            "original_height": height,
        } | ({"score": keys["score"]} if "score" in keys else {})
        value = shape | {"rectanglelabels": [graph.labels[row]]}
        yield region | {"type": "rectanglelabels", "from_name": "label", "value": value}
        if graph.attributes and graph.attributes[row]:
            value = shape | {"choices": graph.attributes[row]}
            yield region | {"type": "choices", "from_name": "attributes", "value": value}


def _arrows(graph: SceneGraph, regions: Sequence[str]) -> Iterator[dict[str, Any]]:
    # Label Studio draws one arrow for a pair, with any number of labels.
    by_pair: dict[tuple[str, str], list[str]] = {}
    for (subject, target), predicate in zip(graph.pairs.tolist(), graph.predicates, strict=True):
        by_pair.setdefault((regions[subject], regions[target]), []).append(predicate)
    for (start, end), labels in by_pair.items():
        ends = {"from_id": start, "to_id": end, "direction": "right"}
        yield {"type": "relation", **ends, "labels": labels}


def _labelling_config(vocabulary: Vocabulary) -> str:
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image")
    per_region = {"name": "attributes", "toName": "image", "perRegion": "true"}
    for group, settings, tag, listed in (
        ("RectangleLabels", {"name": "label", "toName": "image"}, "Label", vocabulary.objects),
        ("Choices", per_region | {"choice": "multiple"}, "Choice", vocabulary.attributes),
        ("Relations", {"choice": "multiple"}, "Relation", vocabulary.predicates),
    ):
        if listed:
            SubElement(view, group, settings).extend(Element(tag, value=name) for name in listed)
    indent(view)
    return tostring(view, encoding="unicode") + "\n"


_FLAT_EXPORT_KEYS = {"annotationid", "annotator"}
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class _Value(msgspec.Struct):
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    rotation: float | None = None
    rectanglelabels: list[str] | None = None
    labels: list[str] | None = None
    choices: list[str] | None = None


class _TaskResult(msgspec.Struct):
    type: str
    id: Id | None = None
    value: _Value = msgspec.field(default_factory=_Value)
    original_width: Side | None = None
    original_height: Side | None = None
    score: Score | None = None
    from_id: Id | None = None
    to_id: Id | None = None
    direction: Literal["right", "left", "bi"] = "right"
    labels: list[str] | None = None


class _TaskAnnotation(msgspec.Struct):
    result: list[_TaskResult]
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None


class _TaskData(msgspec.Struct):
    image_id: Id | None = None
    width: Side | None = None
    height: Side | None = None


class _StudioTask(msgspec.Struct):
    data: dict[str, Any]
    id: Id | None = None
    annotations: list[_TaskAnnotation] | None = None
    predictions: list[_TaskAnnotation | int] | None = None  # some versions export only their ids


@FORMATS.register("label-studio")
class LabelStudio(WritableFormat):
    usual_names = ("project-*.json", "export.json")
    parsed_whole = True

    def recognises(self, source: Source) -> bool:
        keys = source.outline.item_keys
        if "data" in keys or {"annotation_id", "annotator"} & keys:
            return True
        return find_header(source, _FLAT_EXPORT_KEYS.issubset) is not None

    def read(self, source: Source) -> Contents:
        if "data" not in source.outline.item_keys:
            raise DataError(
                f"{source.path}: is Label Studio's JSON-MIN or CSV export, which leaves the "
                "relations out. Export the project again, in the format named JSON."
            )
        return Contents(_graphs(source))

    def outputs(self, path: Path) -> tuple[Path, ...]:
        return path, path.with_name(f"{path.stem}.config.xml")

    def write(self, path: Path, splits: Splits, vocabulary: Vocabulary | None) -> None:
        graphs = list(chain.from_iterable(splits.values()))
        tasks, config = self.outputs(path)
        used = Vocabulary.of_graphs(graphs)
        encoded = msgspec.json.format(msgspec.json.encode(list(map(_task, graphs))), indent=1)
        known = vocabulary.union(used) if vocabulary else used
        with atomic_path(tasks) as partial:
            partial.write_bytes(encoded + b"\n")
            write_text(config, _labelling_config(known))
        if scored := sum(len(graph.pairs) for graph in graphs if graph.relation_scores is not None):
            logger.info(
                "relation scores left out, as Label Studio has no place for them: %d", scored
            )
        logger.info("The labelling config for these tasks is in %s", config)
        if not known.predicates:
            logger.warning(
                "%s names no predicate, so arrows could get no label. Add yours inside its <View>: "
                '<Relations choice="multiple"><Relation value="on"/></Relations>',
                config,
            )


def _graphs(source: Source) -> Iterator[SceneGraph]:
    raws = enumerate(source.json(list[msgspec.Raw]), start=1)
    decoded = ((n, decode_entry(raw, _StudioTask, source, f"task number {n}")) for n, raw in raws)
    tasks: dict[int, _StudioTask] = {number: task for number, task in decoded if task}
    # In an export that people have worked on, what nobody has looked at is not ground truth.
    predicted = not any(task.annotations for task in tasks.values())
    photos = PhotoFinder(source, "images", "photos")
    originals = _original_names(photos)
    unlabelled: list[Id] = []
    for number, task in tasks.items():
        results = _prediction(task, source) if predicted else _annotation(task, source)
        if results is not None:
            builder = _builder(task, number, source)
            _add_objects(builder, results)
            unlabelled += [builder.record.id] * _add_relations(builder, results)
            yield builder.graph(_photo(task, photos, originals))
    images = list_some(list(dict.fromkeys(unlabelled)), 20)
    source.count(f"relations left out for having no label (images {images})", len(unlabelled))


def _annotation(task: _StudioTask, source: Source) -> list[_TaskResult] | None:
    submitted = [entry for entry in task.annotations or () if not entry.was_cancelled]
    if not submitted:
        source.count("tasks left out because they were skipped, or never submitted")
        return None
    source.count("annotations passed over for a task's ground truth or latest", len(submitted) - 1)
    return sorted(submitted, key=lambda e: (e.ground_truth, e.updated_at or ""))[-1].result


def _prediction(task: _StudioTask, source: Source) -> list[_TaskResult]:
    whole = [entry for entry in task.predictions or () if isinstance(entry, _TaskAnnotation)]
    source.count("tasks read from their predictions, as no task is annotated", bool(whole))
    source.count("tasks read as empty, having no annotation and no prediction", not whole)
    source.count("predictions passed over for a task's last", len(whole[1:]))
    return whole[-1].result if whole else []


def _builder(task: _StudioTask, number: int, source: Source) -> GraphBuilder:
    try:
        data = msgspec.convert(task.data, _TaskData, strict=False)
    except msgspec.ValidationError:
        data = _TaskData()  # the keys of `data` are the user's, and may mean something else
    known = (given for given in (data.image_id, task.id, number) if given is not None)
    return GraphBuilder(source, next(known), data.width, data.height)


def _add_objects(builder: GraphBuilder, results: list[_TaskResult]) -> None:
    regions: dict[Id, list[_TaskResult]] = {}  # a region has a result for each control used on it
    for position, result in enumerate(results):
        if _kind(result) != "relation":
            regions.setdefault(_region_id(result.id, f"#{position}"), []).append(result)
    for key, parts in regions.items():
        shape = next((part for part in parts if _kind(part).startswith("rectangle")), None)
        labels = [name for p in parts for name in p.value.rectanglelabels or p.value.labels or ()]
        if shape is None:
            builder.source.count(f"results left out for being no rectangle ({_kind(parts[0])})")
        elif box := _box(builder, shape):
            builder.source.count("labels passed over for a box's first", len(labels[1:]))
            attributes = [name for part in parts for name in part.value.choices or ()]
            own_id = OWN_ID.fullmatch(str(key))
            label, user_id = next(iter(labels), ""), unquote(own_id[1]) if own_id else None
            entry = ObjectRecord(
                label, box, id=user_id, score=shape.score, attributes=attributes or None
            )
            builder.add(key, entry)


def _kind(result: _TaskResult) -> str:
    return result.type.strip().lower()


def _region_id(given: Id | None, default: str = "") -> str:
    return default if given is None else str(given).strip()


def _box(builder: GraphBuilder, shape: _TaskResult) -> Box | None:
    """Return the upright box around a rectangle, which turns about its top left corner."""
    value, record = shape.value, builder.record
    width, height = shape.original_width or record.width, shape.original_height or record.height
    angle = math.radians(value.rotation or 0)
    if value.x is None or value.y is None or value.width is None or value.height is None:
        builder.fault("malformed", f"region {shape.id}", "needs x, y, width and height. Redraw it.")
        return None
    if not (width and height and math.isfinite(angle)):
        message = "needs original_width, original_height and a finite rotation. Redraw it."
        builder.fault("malformed", f"region {shape.id}", message)
        return None
    record.width, record.height = width, height
    left, top = value.x * width / 100, value.y * height / 100
    across, down = value.width * width / 100, value.height * height / 100
    if not angle:
        return left, top, left + across, top + down
    builder.source.count("rotated rectangles replaced by the box around them")
    corners = [(a, d) for a in (0, across) for d in (0, down)]
    xs = [left + a * math.cos(angle) - d * math.sin(angle) for a, d in corners]
    ys = [top + a * math.sin(angle) + d * math.cos(angle) for a, d in corners]
    return min(xs), min(ys), max(xs), max(ys)


def _add_relations(builder: GraphBuilder, results: list[_TaskResult]) -> int:
    """Add the labelled relations, and return how many have no label."""
    relations = [result for result in results if _kind(result) == "relation"]
    regions = {_region_id(result.id) for result in results if result.id is not None}
    for relation in relations:
        ends = _region_id(relation.from_id), _region_id(relation.to_id)
        if any(end in regions and end not in builder for end in ends):
            builder.source.count("relations left out with their region")
            continue
        ways = {"right": [ends], "left": [ends[::-1]], "bi": [ends, ends[::-1]]}
        for subject, target in ways[relation.direction]:
            for predicate in relation.labels or ():
                builder.relate(subject, predicate, target)
    return sum(not relation.labels for relation in relations)


def _original_names(photos: PhotoFinder) -> dict[str, str]:
    """Return the photos' names by the form that an upload gives them.

    Label Studio replaces spaces with underscores, and removes punctuation.
    """
    stored = {name: re.sub(r"[^-\w.]", "", name.replace(" ", "_")) for name in photos.names()}
    counts = Counter(stored.values())
    return {upload: name for name, upload in stored.items() if counts[upload] == 1}


def _photo(task: _StudioTask, photos: PhotoFinder, originals: dict[str, str]) -> Path | None:
    candidates = (task.data.get("image"), *task.data.values())
    address = next((text for text in candidates if isinstance(text, str) and "." in text), None)
    if address is None:
        return None
    address = portable(address)
    if LOCAL_FILES in address:
        path = unquote(address.partition(LOCAL_FILES)[2])
        return photos.find_any(f"/{path}", path, path.rpartition("/")[2])
    if "/upload/" in address:
        stored = unquote(address.rpartition("/")[2])
        name = _UPLOAD_PREFIX.sub("", stored)
        return photos.find_any(stored, originals.get(name, name))
    if "://" in address:
        path = unquote(address.partition("?")[0].split("/", 3)[-1])
        return photos.find_any(path, path.rpartition("/")[2])
    return photos.find(address)
