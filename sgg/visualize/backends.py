"""Rendering a drawing's shapes as SVG or PNG.

The SVG has no ids and no style sheet, so several can share one HTML page.
"""

import base64
import functools
import io
import logging
from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.colors import to_rgba
from matplotlib.patches import BoxStyle
from matplotlib.path import Path
from matplotlib.transforms import Affine2D
from PIL import Image

from sgg.visualize.shapes import (
    FAMILY,
    Curve,
    Panel,
    Picture,
    Point,
    Polygon,
    Rectangle,
    Shape,
    Text,
    family_with,
    font_for,
    missing_glyphs_allowed,
)

logger = logging.getLogger(__name__)


def to_svg(drawing: Panel, description: str) -> str:
    """Return the drawing as an <svg> element, with `description` for screen readers."""
    width, height = round(drawing.area.width), round(drawing.area.height)
    root = Element(
        "svg",
        {
            "xmlns": "http://www.w3.org/2000/svg",
            "viewBox": f"0 0 {width} {height}",
            "width": str(width),
            "height": str(height),
            "style": "max-width:100%;height:auto",
            "font-family": f"{FAMILY},Verdana,sans-serif",
            "text-anchor": "middle",
            "role": "img",
            "aria-label": description,
        },
    )
    for shape in drawing.shapes:
        _add(root, shape)
    return tostring(root, encoding="unicode")


def _add(parent: Element, shape: Shape) -> None:
    match shape:
        case Panel(area, shapes):
            group = _child(parent, "g", transform=f"translate({_points([area[:2]])})")
            for inner in shapes:
                _add(group, inner)
        case Rectangle(area, fill, stroke, width, radius):
            place = {**area._asdict(), "rx": radius}
            _child(parent, "rect", **place, fill=fill, stroke=stroke, stroke_width=width)
        case Text((x, _), text, size, colour):
            _child(parent, "text", x=x, y=shape.baseline, font_size=size, fill=colour).text = text
        case Curve(points, colour, width):
            path = f"M{_points(points[:1])}C{_points(points[1:])}"
            _child(parent, "path", d=path, fill="none", stroke=colour, stroke_width=width)
        case Polygon(points, fill):
            _child(parent, "polygon", points=_points(points), fill=fill)
        case Picture(area, _):
            link = _data_link(shape.resized(1))
            _child(parent, "image", **area._asdict(), preserveAspectRatio="none", href=link)


def _child(parent: Element, tag: str, **attributes: str | float) -> Element:
    spelled = {
        name.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 1):g}"
        for name, value in attributes.items()
    }
    return SubElement(parent, tag, spelled)


def _points(points: Iterable[Point]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def _data_link(photo: Image.Image) -> str:
    encoded = io.BytesIO()
    photo.save(encoded, "JPEG", quality=80, optimize=True)
    return jpeg_link(encoded.getvalue())


def jpeg_link(jpeg: bytes) -> str:
    """Return the address that holds this file."""
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


DENSITY = 1.5  # pixels to a unit, which keeps small text crisp
LONGEST_SIDE = 8000


def to_pixels(drawing: Panel, density: float = DENSITY) -> Image.Image:
    """Return the drawing as an RGB image, with `density` pixels to a unit."""
    width, height = drawing.area[2:]
    density = min(density, LONGEST_SIDE / max(width, height))
    # At 72 dots an inch a point, in which fonts and lines are given, is one unit.
    canvas = RendererAgg(round(width * density), round(height * density), 72 * density)
    with missing_glyphs_allowed():
        _paint(canvas, drawing, Affine2D().scale(density, -density).translate(0, canvas.height))
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _paint(canvas: RendererAgg, shape: Shape, place: Affine2D) -> None:
    match shape:
        case Panel(area, shapes):
            inner_place = Affine2D(
                place.get_matrix() @ Affine2D().translate(*area[:2]).get_matrix()
            )
            for inner in shapes:
                _paint(canvas, inner, inner_place)
        case Rectangle(area, fill, stroke, width, radius):
            style = BoxStyle.Round(0, radius) if radius else BoxStyle.Square(0)
            _paint_path(canvas, style(*area, 1), place, fill, stroke, width)
        case Curve(points, colour, width):
            codes = [Path.MOVETO] + [Path.CURVE4] * (len(points) - 1)
            _paint_path(canvas, Path(points, codes), place, "none", colour, width)
        case Polygon(points, fill):
            _paint_path(canvas, Path([*points, points[0]], closed=True), place, fill, "none", 0)
        case Text():
            _paint_text(canvas, shape, place)
        case Picture(area, _):
            pixels = np.asarray(shape.resized(canvas.dpi / 72).convert("RGBA"))
            left, bottom = place.transform((area.x, area.y + area.height))
            canvas.draw_image(canvas.new_gc(), round(left), round(bottom), pixels[::-1].copy())


def _paint_path(
    canvas: RendererAgg, path: Path, place: Affine2D, fill: str, stroke: str, width: float
) -> None:
    pen = canvas.new_gc()
    pen.set_foreground(stroke)
    pen.set_linewidth(width)
    canvas.draw_path(pen, path, place, to_rgba(fill))


def _paint_text(canvas: RendererAgg, text: Text, place: Affine2D) -> None:
    if not all(map(family_with, text.text)):
        _warn_of_missing_font()
    font = font_for(text.text, text.size)
    width, _, _ = canvas.get_text_width_height_descent(text.text, font, ismath=False)
    x, y = place.transform((text.centre[0], text.baseline))
    pen = canvas.new_gc()
    pen.set_foreground(text.colour)
    canvas.draw_text(pen, x - width / 2, canvas.height - y, text.text, font, 0)


@functools.cache
def _warn_of_missing_font() -> None:
    logger.warning(
        "No installed font has the letters of some names, so PNG drawings show placeholders. "
        "Draw as SVG, or install a font for that script (such as Noto) and delete matplotlib's "
        "cache folder."
    )
