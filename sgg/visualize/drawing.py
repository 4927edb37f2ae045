"""Drawing a scene graph: the image with its boxes, beside a diagram of nodes and arrows.

Graphviz is given sizes and never text, so no name can be mistaken for DOT.
"""

import itertools
import json
import logging
import math
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sgg.io.atomic import atomic_path, write_text
from sgg.io.images import PhotoLike, as_photo, open_photo
from sgg.structures.errors import ConfigError, OutputError, PhotoError, list_some
from sgg.structures.graph import SceneGraph
from sgg.visualize.shapes import (
    INK,
    WHITE,
    Area,
    Curve,
    Panel,
    Picture,
    Point,
    Polygon,
    Rectangle,
    Shape,
    column,
    note,
    one_line,
    row,
    tag,
)
from sgg.visualize.svg import to_svg

if TYPE_CHECKING:
    import pygraphviz

logger = logging.getLogger(__name__)

POINTS_PER_INCH = 72
GAP = 10
# For each direction, the sides at which a line enters and leaves a predicate.
PORTS = {"LR": ("w", "e"), "TB": ("n", "s")}

Pair = tuple[int, int]


class Arrow(NamedTuple):
    subject: int
    predicate: str
    object: int


class Mark(NamedTuple):
    """How one object appears in both halves of a drawing."""

    name: str
    colour: str
    attributes: str = ""  # on its node only, as the photo has less room


def graph_panel(marks: Mapping[int, Mark], arrows: Sequence[Arrow], room: Point) -> Panel:
    """Return the diagram, laid out in the direction that best fits `room`.

    Unrelated objects go below it.
    """
    nodes = {index: tag(m.name, m.colour, 14, 10, m.attributes) for index, m in marks.items()}
    related = {end for arrow in arrows for end in (arrow.subject, arrow.object)}
    parts = []
    if arrows:
        joined = {index: node for index, node in nodes.items() if index in related}
        across, down = (_laid_out(joined, marks, arrows, way) for way in PORTS)
        # Left to right reads as a sentence, so top to bottom is used only if it fits much better.
        parts.append(down if _excess(down, room) * 1.25 < _excess(across, room) else across)
    unrelated = [node for index, node in nodes.items() if index not in related]
    if unrelated:
        parts.append(_wrapped(unrelated, max([room[0] * 0.7, *(p.area.width for p in parts)])))
    return column(parts, 3 * GAP)


def _excess(panel: Panel, room: Point) -> float:
    return max(panel.area.width / room[0], panel.area.height / room[1], 1)


def _wrapped(nodes: list[Panel], width: float) -> Panel:
    lines: list[list[Panel]] = [[]]
    for node in nodes:
        if lines[-1] and row([*lines[-1], node], GAP).area.width > width:
            lines.append([])
        lines[-1].append(node)
    return column([row(line, GAP) for line in lines], GAP)


def _laid_out(
    nodes: Mapping[int, Panel], marks: Mapping[int, Mark], arrows: Sequence[Arrow], direction: str
) -> Panel:
    """Return Graphviz's layout, with one arrow for each pair and its predicates set into the line.

    To Graphviz they are a node, since an edge's label lies beside it and so between two edges.
    """
    import pygraphviz

    predicates: dict[Pair, list[Panel]] = {}
    for subject, predicate, target in dict.fromkeys(arrows):
        predicates.setdefault((subject, target), []).append(note(predicate, 13, INK, padding=3))
    panels = {str(index): node for index, node in nodes.items()}
    panels |= {str(pair): column(lines, 0) for pair, lines in predicates.items()}
    backward = _closing_cycles(list(predicates))
    with pygraphviz.AGraph(
        directed=True, strict=False, rankdir=direction, nodesep=0.2, ranksep=0.42
    ) as dot:
        for name, panel in panels.items():
            width, height = (side / POINTS_PER_INCH for side in panel.area[2:])
            dot.add_node(name, shape="box", label="", fixedsize=True, width=width, height=height)
        for pair in predicates:
            _connect(dot, pair, marks[pair[0]].colour, PORTS[direction], pair in backward)
        return _traced(dot.draw(format="json0", prog="dot"), panels)


def _connect(
    dot: "pygraphviz.AGraph", pair: Pair, colour: str, ports: tuple[str, str], backward: bool
) -> None:
    first, last = pair[::-1] if backward else pair
    enter, leave = ("", "") if first == last else ports
    dot.add_edge(first, str(pair), color=colour, headport=enter, dir="back" if backward else "none")
    dot.add_edge(
        str(pair), last, color=colour, tailport=leave, dir="none" if backward else "forward"
    )


def _closing_cycles(pairs: list[Pair]) -> set[Pair]:
    """Return the pairs to lay out backwards, or Graphviz would turn half an arrow round."""
    reach = {end: {end} for pair in pairs for end in pair}
    backward = set()
    for subject, target in pairs:
        if subject in reach[target]:
            backward.add((subject, target))
            continue
        for reached in reach.values():
            if subject in reached:
                reached |= reach[target]
    return backward


def _traced(graphviz_json: bytes, panels: Mapping[str, Panel]) -> Panel:
    layout = json.loads(graphviz_json)
    _, _, width, height = map(float, layout["bb"].split(","))

    def point(position: str) -> Point:
        x, y = position.split(",")[-2:]
        return float(x), height - float(y)

    shapes: list[Shape] = []
    for edge in layout["edges"]:
        spline = [point(position) for position in edge["pos"].split()]
        if edge["dir"] != "none":
            tip = spline.pop(0)
            base = spline[0 if edge["dir"] == "back" else -1]
            shapes.append(_arrowhead(base, tip, edge["color"]))
        shapes.append(Curve(tuple(spline), edge["color"], 1.6))
    for node in layout["objects"]:
        panel = panels[node["name"]]
        shapes.append(panel.at(*Area.around(point(node["pos"]), *panel.area[2:])[:2]))
    return Panel(Area(0, 0, width, height), tuple(shapes))


def _arrowhead(base: Point, tip: Point, colour: str) -> Polygon:
    x, y = base
    across_x, across_y = 0.4 * (tip[1] - y), 0.4 * (x - tip[0])
    return Polygon((tip, (x + across_x, y + across_y), (x - across_x, y - across_y)), colour)


ROOM = (640, 560)
PANORAMA_ROOM = (1120, 560)
PANORAMA_RATIO = 2.2
BLANK = "#eef1f4"
GRID_STEP = 6


def photo_panel(graph: SceneGraph, marks: Mapping[int, Mark], photo: Image.Image | None) -> Panel:
    """Return the photo with its boxes, scaled to a fixed size.

    Without a photo, the boxes are drawn on a plain background.
    """
    width, height = frame_size(graph, photo)
    room = PANORAMA_ROOM if width > PANORAMA_RATIO * height else ROOM
    scale = min(room[0] / width, room[1] / height)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    tags = {index: tag(mark.name, mark.colour, size=12, padding=4) for index, mark in marks.items()}
    area = _with_room_for(list(tags.values()), *size)
    shown = Area.around(area.centre, *size)
    boxes = {index: box_in(graph.boxes[index], scale, shown) for index in marks}

    shapes: list[Shape] = [Rectangle(shown, BLANK) if photo is None else Picture(shown, photo)]
    smallest_first = sorted(boxes, key=lambda index: boxes[index].width * boxes[index].height)
    for index in reversed(smallest_first):
        shapes.append(Rectangle(boxes[index], stroke=WHITE, stroke_width=3.6))
        shapes.append(Rectangle(boxes[index], stroke=marks[index].colour, stroke_width=2.2))
    placed: list[Panel] = []
    for index in smallest_first:  # which have the fewest good places
        spot = _best_spot(tags[index].area, boxes[index], area, placed, list(boxes.values()))
        shapes += _leader(spot, boxes[index], marks[index].colour)
        placed.append(tags[index].at(spot.x, spot.y))
    return Panel(area, (*shapes, *placed))


def frame_size(graph: SceneGraph, photo: Image.Image | None) -> tuple[float, float]:
    """Return the size that the boxes refer to. The photo may be a smaller copy."""
    if graph.width and graph.height:
        return graph.width, graph.height
    if photo is not None:
        return photo.size
    if not len(graph.boxes):
        return 4, 3
    right, bottom = np.maximum(graph.boxes[:, 2:].max(axis=0) + 1, 1).tolist()
    return right, bottom


def _with_room_for(tags: list[Panel], width: float, height: float) -> Area:
    """Return the photo's area, with margins if it is too thin or too crowded for its tags."""
    width = max([width, *(one.area.width + 2 for one in tags)])
    needed = 3 * sum(one.area.width * one.area.height for one in tags)
    return Area(0, 0, width, max([height, needed / width, *(3 * t.area.height for t in tags)]))


def box_in(box: NDArray[np.float32], scale: float, shown: Area) -> Area:
    """Return where a box lies on a photo that is scaled into `shown`."""
    corners = np.sort(box.reshape(2, 2), axis=0) + np.array([[0], [1]])  # inclusive pixels
    (x1, y1), (x2, y2) = np.clip(corners * scale, 0, shown[2:]).tolist()
    return Area(shown.x + x1, shown.y + y1, max(x2 - x1, 1), max(y2 - y1, 1))


def _best_spot(size: Area, box: Area, bounds: Area, placed: list[Panel], boxes: list[Area]) -> Area:
    """Return a free place for a tag: at its box if possible, and hiding little of any box."""
    width, height = size.width, size.height
    right, bottom = box.x + box.width, box.y + box.height
    at_corners = [
        (x, y)
        for y in (box.y - height, box.y, bottom, bottom - height)
        for x in (box.x - 1, right - width + 1)
    ]
    grid = np.mgrid[0 : bounds.width : GRID_STEP, 0 : bounds.height : GRID_STEP].reshape(2, -1).T
    farthest = (bounds.width - width, bounds.height - height)
    x, y = np.clip(np.concatenate([at_corners, grid]), 0, farthest).T

    def overlap(other: Area, margin: float = 0) -> NDArray[np.float64]:
        across = np.minimum(x + width, other.x + other.width) - np.maximum(x, other.x) + margin
        down = np.minimum(y + height, other.y + other.height) - np.maximum(y, other.y) + margin
        return across.clip(0) * down.clip(0)

    apart_x = np.maximum(box.x - x - width, x - right)
    apart_y = np.maximum(box.y - y - height, y - bottom)
    cost = 2 * np.hypot(apart_x.clip(0), apart_y.clip(0))
    cost += 0.05 * np.hypot(x - box.x, y + height - box.y)
    cost[: len(at_corners)] = np.arange(len(at_corners))
    cost[len(at_corners) :] += 20
    # In the middle of a large box, a tag would seem to name something else.
    inside = np.minimum.reduce([x - box.x, y - box.y, right - x - width, bottom - y - height])
    cost += 2 * inside.clip(0)
    for other in boxes:
        cost += 80 * overlap(other) / (other.width * other.height)
    for earlier in placed:
        cost += 1e6 * overlap(earlier.area, margin=2)
    best = cost.argmin()
    return Area(float(x[best]), float(y[best]), width, height)


def _leader(spot: Area, box: Area, colour: str) -> list[Curve]:
    """Return a line from a tag to its box, if the two do not touch."""

    def nearest(area: Area, x: float, y: float) -> tuple[float, float]:
        return min(max(x, area.x), area.x + area.width), min(max(y, area.y), area.y + area.height)

    end = nearest(box, *spot.centre)
    if math.dist(end, nearest(spot, *end)) < 2:
        return []
    line = (spot.centre, spot.centre, end, end)
    return [Curve(line, WHITE, 3), Curve(line, colour, 1.6)]


MAX_TRIPLETS = 300  # Graphviz's time grows steeply beyond
MARGIN = 16
ALERT = "#b3261e"
# All dark enough for white lettering, and the least alike first.
COLOURS = (
    *("#1668c9", "#d62839", "#1a8535", "#8a3fc7", "#c75b00", "#00818f", "#cf2592", "#7d7400"),
    *("#23307d", "#7a4524", "#525f6b", "#800f3f", "#0b4f3c", "#6666e0", "#b0606e", "#1c1c1c"),
)


def track_colour(track: str) -> str:
    """Return the colour of a track in every frame. Numbers that are close get unlike ones."""
    is_number = track.isascii() and track.isdecimal() and len(track) < 20
    place = int(track) - 1 if is_number else zlib.crc32(track.encode(errors="replace"))
    return COLOURS[place % len(COLOURS)]


class Drawing:
    """The layout of one graph, which can be saved as PNG or SVG."""

    def __init__(self, graph: SceneGraph, *, top: int = 10, photo: PhotoLike | None = None) -> None:
        if min(top, len(graph.pairs)) > MAX_TRIPLETS:
            raise ConfigError(
                f"image {graph.id}: a picture holds at most {MAX_TRIPLETS} triplets, "
                f"and top is {top}. Lower it."
            )
        self._id = graph.id
        arrows = _arrows(graph, top)
        marks = _marks(graph, arrows, top)
        pixels, self.photo_error = photo_and_error(graph, photo)
        self.photo, self._marks, self._arrows = pixels, marks, arrows
        parts = [_both_halves(graph, marks, arrows, pixels)]
        if self.photo_error:
            logger.warning("image %s: %s", graph.id, self.photo_error)
            parts.append(note(one_line(self.photo_error, 130), colour=ALERT))
        parts.append(note(_caption(graph, len(marks), len(arrows))))
        self._sheet = _on_white(column(parts, 12))

    def svg(self) -> str:
        return to_svg(self._sheet, f"Scene graph of {one_line(self._id)}")

    def diagram(self) -> str | None:
        """Return the diagram alone as an <svg>, if it has an arrow."""
        if not self._arrows:
            return None
        sheet = _on_white(graph_panel(self._marks, self._arrows, ROOM))
        return to_svg(sheet, f"Diagram of {one_line(self._id)}")

    def save(self, path: Path) -> None:
        if path.suffix.lower() == ".svg":
            write_text(path, self.svg())
        elif path.suffix.lower() == ".png":
            from sgg.visualize.raster import to_pixels

            with atomic_path(path) as partial:
                to_pixels(self._sheet).save(partial, "PNG", compress_level=3)
        else:
            raise OutputError(
                f"{path}: is not a format for drawings. End the name in .png or .svg."
            )


def draw(
    graph: SceneGraph, path: str | Path, *, top: int = 10, photo: PhotoLike | None = None
) -> None:
    """Draw a graph to a file: the image with its boxes, beside a diagram of the best triplets.

    Args:
        graph: the ground truth or a prediction.
        path: the file to write. Its suffix, .png or .svg, chooses the format.
        top: how many triplets to show, at most 300.
        photo: a path, a PIL image or an array to show in place of `graph.image`, such as a video
            frame that is only in memory.

    Raises:
        ConfigError: more than 300 triplets would be shown.
        OutputError: the suffix is not .png or .svg, or the file cannot be written.
        PhotoError: `photo` cannot be read. If `graph.image` cannot, the picture says so.
    """
    Drawing(graph, top=top, photo=photo).save(Path(path))


def draw_svg(graph: SceneGraph, *, top: int = 10, photo: PhotoLike | None = None) -> str:
    """Return `draw`'s picture as one self-contained <svg> element, to go inline in HTML."""
    return Drawing(graph, top=top, photo=photo).svg()


def photo_and_error(
    graph: SceneGraph, given: PhotoLike | None
) -> tuple[Image.Image | None, str | None]:
    """Return the photo to show, if any, and what is wrong with it, if anything."""
    if given is not None:
        photo = as_photo(given)
    elif graph.image is None:
        return None, None
    else:
        try:
            photo = open_photo(graph.image)
        except PhotoError as error:
            return None, str(error)
    if graph.width and graph.height:
        stretch = (photo.width / graph.width) / (photo.height / graph.height)
        if not math.isclose(stretch, 1, rel_tol=0.02):
            return photo, (
                f"The upright photo is {photo.width} × {photo.height}, but the graph says "
                f"{graph.width} × {graph.height}, so the boxes may be off. Correct one of them."
            )
    return photo, None


def _arrows(graph: SceneGraph, top: int) -> list[Arrow]:
    return [
        Arrow(int(graph.pairs[i, 0]), one_line(graph.predicates[i]), int(graph.pairs[i, 1]))
        for i in graph.best_first(top)
    ]


def all_marks(graph: SceneGraph, top: int) -> dict[int, Mark]:
    """Return the mark of every object, in agreement with a drawing of `top` triplets."""
    return _marks(graph, _arrows(graph, top), len(graph.boxes))


def _marks(graph: SceneGraph, arrows: list[Arrow], top: int) -> dict[int, Mark]:
    """Return the objects to show: the arrows' ends, then the best others until there are `top`."""
    shown = dict.fromkeys(end for arrow in arrows for end in (arrow.subject, arrow.object))
    scores = np.ones(len(graph.boxes)) if graph.object_scores is None else graph.object_scores
    others = [index for index in np.argsort(-scores, kind="stable").tolist() if index not in shown]
    chosen = [*shown, *others[: max(top - len(shown), 0)]]
    names = graph.object_names()
    attributes = graph.attributes or [()] * len(names)
    tracks = graph.tracks()
    return {
        index: Mark(
            one_line(names[index]),
            track_colour(track) if (track := tracks[index]) else colour,
            one_line(list_some(attributes[index], 3), 50),
        )
        for index, colour in zip(chosen, itertools.cycle(COLOURS))
    }


def _both_halves(
    graph: SceneGraph, marks: dict[int, Mark], arrows: list[Arrow], photo: Image.Image | None
) -> Panel:
    boxes = photo_panel(graph, marks, photo)
    if not marks:
        return boxes
    if boxes.area.width > ROOM[0]:
        return column([boxes, graph_panel(marks, arrows, PANORAMA_ROOM)], 24)
    return row([boxes, graph_panel(marks, arrows, ROOM)], 32)


def _caption(graph: SceneGraph, objects: int, relations: int) -> str:
    def count(shown: int, total: int, noun: str) -> str:
        part = f"{shown} of " if shown < total else ""
        return f"{part}{total or 'no'} {noun}{'' if total == 1 else 's'}"

    return (
        f"{one_line(graph.id, 60)}: {count(objects, len(graph.boxes), 'object')}, "
        f"{count(relations, len(graph.pairs), 'relation')}"
    )


def _on_white(content: Panel) -> Panel:
    sheet = Area(0, 0, *(round(side) + 2 * MARGIN for side in content.area[2:]))
    return Panel(sheet, (Rectangle(sheet, WHITE), content.at(MARGIN, MARGIN)))
