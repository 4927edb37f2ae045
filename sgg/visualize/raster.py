"""Rendering a drawing's shapes as pixels. Import this late: matplotlib is slow to load."""

import functools
import logging

import numpy as np
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.colors import to_rgba
from matplotlib.patches import BoxStyle
from matplotlib.path import Path
from matplotlib.transforms import Affine2D
from PIL import Image

from sgg.visualize.shapes import (
    Curve,
    Panel,
    Picture,
    Polygon,
    Rectangle,
    Shape,
    Text,
    family_with,
    font_for,
    missing_glyphs_allowed,
)

logger = logging.getLogger(__name__)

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
