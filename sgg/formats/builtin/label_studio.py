"""The Label Studio format: reads its full JSON export, and writes tasks with predictions."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, unquote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import msgspec

from sgg.formats.base import FORMATS, Contents, Source, Splits, WritableFormat
from sgg.formats.builtin.label_studio_photos import TaskPhotos, local_address
from sgg.formats.graph_builder import GraphBuilder, decode_entry
from sgg.formats.records import ObjectRecord
from sgg.formats.spreadsheet import find_header
from sgg.formats.writing import noting_losses
from sgg.io.atomic import atomic_path, write_text
from sgg.structures.errors import DataError, list_some
from sgg.structures.graph import Box, Id, SceneGraph, Score, Side, file_keys
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

OWN_ID = re.compile(r"object\d+-(.*)")  # a region's id, with the user's id for the object in it


def _task(graph: SceneGraph) -> dict[str, Any]:
    if not (graph.image and graph.width and graph.height):
        raise DataError(
            f"image {graph.id}: Label Studio needs its photo and size. "
            "Give `image`, or the photos' folder with --images."
        )
    data = {
        "image": local_address(graph.image.absolute()),
        "image_id": graph.id,
        "width": graph.width,
        "height": graph.height,
    }
    if (root := graph.image.absolute().anchor) != "/":
        data["document_root"] = root  # a drive of Windows, which the address leaves out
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
_SHAPES = ("rectangle", "polygon", "ellipse")  # a result's type is one, or that and "labels"


class _Value(msgspec.Struct):
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    rotation: float | None = None
    points: Any = None  # of a polygon; other tools put other things here
    radius_x: float | None = msgspec.field(default=None, name="radiusX")
    radius_y: float | None = msgspec.field(default=None, name="radiusY")
    rectanglelabels: list[str] | None = None
    polygonlabels: list[str] | None = None
    ellipselabels: list[str] | None = None
    labels: list[str] | None = None
    choices: list[str] | None = None

    @property
    def names(self) -> list[str]:
        return self.rectanglelabels or self.polygonlabels or self.ellipselabels or self.labels or []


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
    predictions: list[_TaskAnnotation | int] | None = None  # an export has only their ids
    completions: list[_TaskAnnotation] | None = None  # the annotations, before version 1


class _Stored(_TaskAnnotation, kw_only=True):
    """An annotation as a target storage holds it, with its task inside."""

    task: _StudioTask


@FORMATS.register("label-studio")
class LabelStudio(WritableFormat):
    usual_names = ("project-*.json", "export.json")
    parsed_whole = True

    def recognises(self, source: Source) -> bool:
        keys = source.outline.item_keys
        if _holds_tasks(source) or (
            {"annotation_id", "annotator"} & keys and not source.outline.keys
        ):
            return True
        return find_header(source, _FLAT_EXPORT_KEYS.issubset) is not None

    def read(self, source: Source) -> Contents:
        if not _holds_tasks(source):
            raise DataError(
                f"{source.path}: is Label Studio's JSON-MIN or CSV export, which leaves the "
                "relations out. Export the project again, in the format named JSON."
            )
        return Contents(_graphs(source))

    def outputs(self, path: Path) -> tuple[Path, ...]:
        return path, path.with_name(f"{path.stem}.config.xml")

    def write(self, path: Path, splits: Splits, vocabulary: Vocabulary | None) -> None:
        graphs = list(
            noting_losses(chain.from_iterable(splits.values()), ("crowds", "ranks"), path)
        )
        roots = sorted({graph.image.absolute().anchor for graph in graphs if graph.image})
        if roots[1:]:
            raise DataError(
                f"{path}: the photos are on {' and '.join(roots)}, and Label Studio serves files "
                "below one folder. Move them to one drive."
            )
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
        for root in roots:
            logger.info("Start Label Studio with LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT=%s", root)
        if not known.predicates:
            logger.warning(
                "%s names no predicate, so arrows could get no label. Add yours inside its <View>: "
                '<Relations choice="multiple"><Relation value="on"/></Relations>',
                config,
            )


def _holds_tasks(source: Source) -> bool:
    keys = source.outline.item_keys
    # Many a file has a list under "data", PSG's among them. A lone task has a mapping there.
    is_lone = bool(source.outline.keys)
    has_data = "data" in (source.outline.mappings if is_lone else keys)
    return has_data or {"task", "result"} <= keys


def _tasks(source: Source) -> dict[int, _StudioTask]:
    """Return the tasks by their number in the file."""
    tasks: dict[int, _StudioTask] = {}
    by_id: dict[Id, _StudioTask] = {}
    is_stored = "data" not in source.outline.item_keys
    for number, raw in enumerate(source.records(), start=1):
        entry = decode_entry(
            raw, _Stored if is_stored else _StudioTask, source, f"task number {number}"
        )
        if isinstance(entry, _Stored):
            task = (
                entry.task if entry.task.id is None else by_id.setdefault(entry.task.id, entry.task)
            )
            if task is entry.task:
                tasks[number], task.annotations = task, []
            task.annotations = [*(task.annotations or ()), entry]
        elif entry:
            tasks[number], entry.annotations = entry, entry.annotations or entry.completions
    return tasks


def _graphs(source: Source) -> Iterator[SceneGraph]:
    tasks, photos = _tasks(source), TaskPhotos(source)
    # In an export that people have worked on, what nobody has looked at is not ground truth.
    predicted = not any(task.annotations for task in tasks.values())
    if predicted and tasks:
        _explain_no_annotations(source, tasks)
    unlabelled: list[Id] = []
    for number, task in tasks.items():
        results = _prediction(task, source) if predicted else _annotation(task, source)
        if results is not None:
            builder = _builder(task, number, source)
            _add_objects(builder, results)
            unlabelled += [builder.record.id] * _add_relations(builder, results)
            yield builder.graph(photos.find(task.data))
    images = list_some(list(dict.fromkeys(unlabelled)), 20)
    source.count(f"relations left out for having no label (images {images})", len(unlabelled))


def _explain_no_annotations(source: Source, tasks: dict[int, _StudioTask]) -> None:
    hint = "Submit the tasks in Label Studio, and export them again."
    for number, task in tasks.items():
        if task.predictions and all(isinstance(entry, int) for entry in task.predictions):
            raise DataError(
                f"{source.path}: has no annotations, and task number {number} holds only the ids "
                f"of its predictions, as an export does. {hint} To have the predictions as they "
                "are, read the file that you imported."
            )
    if not any(task.predictions for task in tasks.values()):
        message = f"none has an annotation or a prediction, so every graph is empty. {hint}"
        source.warn("no-annotations", "all tasks", message)


def _annotation(task: _StudioTask, source: Source) -> list[_TaskResult] | None:
    submitted = [entry for entry in task.annotations or () if not entry.was_cancelled]
    if not submitted:
        source.count("tasks left out because they were skipped, or never submitted")
        return None
    source.count("annotations skipped for a task's ground truth or latest", len(submitted) - 1)
    return sorted(submitted, key=lambda e: (e.ground_truth, e.updated_at or ""))[-1].result


def _prediction(task: _StudioTask, source: Source) -> list[_TaskResult]:
    whole = [entry for entry in task.predictions or () if isinstance(entry, _TaskAnnotation)]
    source.count("tasks read from their predictions, as no task is annotated", bool(whole))
    source.count("tasks read as empty, having no annotation and no prediction", not whole)
    source.count("predictions skipped for a task's last", len(whole[1:]))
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
        shape = next((part for part in parts if _kind(part).startswith(_SHAPES)), None)
        labels = [name for p in parts for name in p.value.names]
        if shape is None:
            builder.source.count(
                f"results left out for being no rectangle, polygon or ellipse ({_kind(parts[0])})"
            )
        elif box := _box(builder, shape):
            builder.source.count("labels skipped for a box's first", len(labels[1:]))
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
    """Return the upright box around a region, or None after reporting why it has none."""
    record, kind = builder.record, _kind(shape).removesuffix("labels")
    width, height = shape.original_width or record.width, shape.original_height or record.height
    angle = math.radians(shape.value.rotation or 0)
    try:
        if not (width and height and math.isfinite(angle)):
            raise ValueError("needs original_width, original_height and a finite rotation.")
        xs, ys = zip(*_outline(kind, shape.value, width, height, angle), strict=True)
    except ValueError as error:
        builder.fault("malformed", f"region {shape.id}", f"{error} Redraw it.")
        return None
    record.width, record.height = width, height
    if kind == "rectangle" and not angle:
        return xs[0], ys[0], xs[-1], ys[-1]  # an inverted one stays so, for the checks to find
    shapes = "rotated rectangles" if kind == "rectangle" else f"{kind}s"
    builder.source.count(f"{shapes} replaced by the box around them")
    return min(xs), min(ys), max(xs), max(ys)


def _outline(
    kind: str, value: _Value, width: int, height: int, angle: float
) -> list[tuple[float, float]]:
    """Return points in pixels that span a region, whose own numbers are percent of the photo."""
    if kind == "polygon":
        with suppress(msgspec.ValidationError):
            points = msgspec.convert(value.points, list[tuple[float, float]], strict=False)
            if points and all(map(math.isfinite, chain.from_iterable(points))):
                return [(x * width / 100, y * height / 100) for x, y in points]
        raise ValueError("needs points, each a finite x and y.")
    is_ellipse = kind == "ellipse"
    wide, high = (value.radius_x, value.radius_y) if is_ellipse else (value.width, value.height)
    if value.x is None or value.y is None or wide is None or high is None:
        raise ValueError(
            f"needs x, y, {'radiusX and radiusY' if is_ellipse else 'width and height'}."
        )
    x, y = value.x * width / 100, value.y * height / 100
    across, down = wide * width / 100, high * height / 100
    cos, sin = math.cos(angle), math.sin(angle)
    if is_ellipse:  # it turns about its centre, and a rectangle about its top left corner
        half = math.hypot(across * cos, down * sin), math.hypot(across * sin, down * cos)
        return [(x - half[0], y - half[1]), (x + half[0], y + half[1])]
    return [(x + a * cos - d * sin, y + a * sin + d * cos) for a in (0, across) for d in (0, down)]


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
