"""A frame of an annotated video: the picture with its tracks, beside a list of their relations."""

from PIL import Image

from sgg.structures.graph import SceneGraph
from sgg.visualize.drawing import BLANK, Mark, box_in, frame_size, track_colour
from sgg.visualize.shapes import (
    INK,
    WHITE,
    Area,
    Panel,
    Picture,
    Rectangle,
    Shape,
    note,
    one_line,
    row,
    tag,
)

_ROOM = (860, 540)  # for the picture
_LIST_WIDTH = 340
_LINE = 26
_MARGIN = 10
_DENSITY = 4 / 3  # so a wide video comes out 720 pixels high


class FramePainter:
    """Paints the frames of one video, all at the size that suits the first."""

    def __init__(self, top: int) -> None:
        self._top = top
        self._reach: tuple[float, float] = _ROOM  # of all boxes so far
        self._room: tuple[float, float] | None = None

    def __call__(self, graph: SceneGraph, photo: Image.Image | None) -> Image.Image:
        from sgg.visualize.raster import to_pixels

        width, height = frame_size(graph, photo)
        if photo is None and not (graph.width and graph.height):
            # The boxes alone would give each frame another size.
            width, height = self._reach = max(width, self._reach[0]), max(height, self._reach[1])
        scale = min(_ROOM[0] / width, _ROOM[1] / height)
        room = self._room = self._room or (max(width * scale, 1), _ROOM[1])
        scale = min(room[0] / width, room[1] / height)
        shown = Area.around(
            (room[0] / 2, room[1] / 2), max(width * scale, 1), max(height * scale, 1)
        )
        # Sides that are multiples of 3 come to a whole and even number of pixels.
        sheet = Area(0, 0, (room[0] + _LIST_WIDTH) // 3 * 3, room[1])
        marks = [
            Mark(one_line(name, 24), track_colour(track or name))
            for name, track in zip(graph.object_names(), graph.tracks(), strict=True)
        ]
        shapes: list[Shape] = [
            Rectangle(sheet, WHITE),
            Rectangle(shown, BLANK) if photo is None else Picture(shown, photo),
            *_boxes([box_in(box, scale, shown) for box in graph.boxes], marks, shown),
            self._list(graph, marks).at(room[0] + _MARGIN, _MARGIN),
        ]
        return to_pixels(Panel(sheet, tuple(shapes)), _DENSITY)

    def _list(self, graph: SceneGraph, marks: list[Mark]) -> Panel:
        seconds = "" if graph.time is None else f", {graph.time:.2f} s"
        lines = [note(f"frame {graph.frame}{seconds}")]
        best = graph.best_first(min(self._top, _ROOM[1] // _LINE - 2)).tolist()
        # In the tracks' order, so that a line stays put while scores change.
        for index in sorted(best, key=lambda index: graph.pairs[index].tolist()):
            subject, target = (
                tag(one_line(marks[end].name, 15), marks[end].colour, 11, 4)
                for end in graph.pairs[index]
            )
            predicate = note(one_line(graph.predicates[index], 16), 11, INK)
            lines.append(row([subject, predicate, target], 5))
        placed = (line.at(0, number * _LINE) for number, line in enumerate(lines))
        return Panel(Area(0, 0, _LIST_WIDTH, _ROOM[1]), tuple(placed))


def _boxes(boxes: list[Area], marks: list[Mark], shown: Area) -> list[Shape]:
    """Return the boxes, each with its tag at one corner, since a search for room would jitter."""
    outlines: list[Shape] = []
    tags: list[Panel] = []
    for box, mark in zip(boxes, marks, strict=True):
        outlines.append(Rectangle(box, stroke=WHITE, stroke_width=3.2))
        outlines.append(Rectangle(box, stroke=mark.colour, stroke_width=2))
        name = tag(mark.name, mark.colour, 10, 3)
        x = max(min(box.x - 1, shown.x + shown.width - name.area.width), 0)
        place = name.area._replace(x=x, y=max(box.y - name.area.height, shown.y))
        while any(_overlap(place, other.area) for other in tags):
            place = place._replace(y=place.y + place.height)
        tags.append(name.at(place.x, place.y))
    return [*outlines, *tags]


def _overlap(first: Area, second: Area) -> bool:
    across = first.x < second.x + second.width and second.x < first.x + first.width
    return across and abs(first.y - second.y) < 0.8 * first.height
