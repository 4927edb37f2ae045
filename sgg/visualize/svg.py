"""Rendering a drawing's shapes as SVG.

The SVG has no ids and no style sheet, so several can share one HTML page.
"""

import base64
import io
from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, tostring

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
)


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
    """Return a JPEG file as a data URL."""
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
