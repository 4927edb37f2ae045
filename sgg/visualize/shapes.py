"""The shapes and text that a drawing is made of, and measuring text in any script.

Units are CSS pixels, y down. matplotlib is imported on first use, since it is slow to load.
"""

import functools
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

if TYPE_CHECKING:
    from matplotlib.font_manager import FontProperties

Point = tuple[float, float]

INK = "#1f2933"
GREY = "#616e7c"
WHITE = "#ffffff"


class Area(NamedTuple):
    x: float
    y: float
    width: float
    height: float

    @classmethod
    def around(cls, centre: Point, width: float, height: float) -> "Area":
        return cls(centre[0] - width / 2, centre[1] - height / 2, width, height)

    @property
    def centre(self) -> Point:
        return self.x + self.width / 2, self.y + self.height / 2


@dataclass(frozen=True)
class Rectangle:
    area: Area
    fill: str = "none"
    stroke: str = "none"
    stroke_width: float = 0
    radius: float = 0


@dataclass(frozen=True)
class Text:
    """One line, centred on a point."""

    centre: Point
    text: str
    size: float
    colour: str = INK

    @property
    def baseline(self) -> float:
        return self.centre[1] + 0.35 * self.size


@dataclass(frozen=True)
class Curve:
    points: tuple[Point, ...]  # the start, then three for each cubic Bézier segment
    colour: str
    width: float


@dataclass(frozen=True)
class Polygon:
    points: tuple[Point, ...]
    fill: str


@dataclass(frozen=True)
class Picture:
    area: Area
    photo: Image.Image

    def resized(self, density: float) -> Image.Image:
        """Return the photo with `density` pixels to each unit of its area."""
        size = round(self.area.width * density), round(self.area.height * density)
        # Smoothing would turn a photo of a few pixels into fog.
        is_tiny = size[0] > 8 * density * self.photo.width
        method = Image.Resampling.NEAREST if is_tiny else Image.Resampling.BICUBIC
        return self.photo.resize(size, method, reducing_gap=2)


@dataclass(frozen=True)
class Panel:
    """Shapes in painting order, placed relative to the panel's own corner."""

    area: Area
    shapes: tuple["Shape", ...]

    def at(self, x: float, y: float) -> "Panel":
        return Panel(self.area._replace(x=x, y=y), self.shapes)


Shape = Rectangle | Text | Curve | Polygon | Picture | Panel


def row(panels: list[Panel], gap: float) -> Panel:
    """Return the panels side by side, centred on one line."""
    height = max((panel.area.height for panel in panels), default=0)
    placed, x = [], 0.0
    for panel in panels:
        placed.append(panel.at(x, (height - panel.area.height) / 2))
        x += panel.area.width + gap
    return Panel(Area(0, 0, max(x - gap, 0), height), tuple(placed))


def column(panels: list[Panel], gap: float) -> Panel:
    """Return the panels one below the other, centred."""
    width = max((panel.area.width for panel in panels), default=0)
    placed, y = [], 0.0
    for panel in panels:
        placed.append(panel.at((width - panel.area.width) / 2, y))
        y += panel.area.height + gap
    return Panel(Area(0, 0, width, max(y - gap, 0)), tuple(placed))


FAMILY = "DejaVu Sans"  # ships with matplotlib, and is wider than most that a browser may take
LONGEST = 40


def one_line(text: str, longest: int = LONGEST) -> str:
    """Return `text` without what XML cannot hold, and with its middle cut out if it is long."""
    text = "".join("\ufffd" if _is_unprintable(c) else c for c in " ".join(text.split()))
    if len(text) <= longest:
        return text
    tail = longest // 3
    return f"{text[: longest - tail - 1]}…{text[-tail:]}"


def _is_unprintable(character: str) -> bool:
    return unicodedata.category(character) in ("Cc", "Cs") or character in "\ufffe\uffff"


def tag(name: str, colour: str, size: float, padding: float, detail: str = "") -> Panel:
    """Return an object's name on a patch of its colour, with any `detail` in small below it."""
    small = size - 3
    width = max(text_width(name, size), text_width(detail, small) if detail else 0) + 2 * padding
    top = Area(0, 0, width, size + padding + 2)
    area = top._replace(height=top.height + small + 2) if detail else top
    shapes = [Text(top.centre, name, size, WHITE)]
    if detail:
        shapes.append(Text((width / 2, top.height + 3), detail, small, WHITE))
    return Panel(area, (Rectangle(area, fill=colour, radius=padding * 0.6), *shapes))


def note(text: str, size: float = 12, colour: str = GREY, padding: float = 0) -> Panel:
    area = Area(0, 0, text_width(text, size) + 2 * padding, size * 1.3)
    return Panel(area, (Text(area.centre, text, size, colour),))


@functools.lru_cache(maxsize=4096)
def text_width(text: str, size: float) -> float:
    from matplotlib.textpath import text_to_path

    with missing_glyphs_allowed():
        return text_to_path.get_text_width_height_descent(text, font_for(text, size), False)[0]


def font_for(text: str, size: float) -> "FontProperties":
    """Return the usual font, backed by installed ones for the characters that it lacks."""
    from matplotlib.font_manager import FontProperties

    families = dict.fromkeys([FAMILY, *filter(None, map(family_with, text))])
    return FontProperties(
        family=list(families), size=size, style="normal", weight="normal", stretch="normal"
    )


@functools.cache
def family_with(character: str) -> str | None:
    """Return an installed font family that can draw `character`."""
    return next((name for name, path in _fonts() if _has_glyph(path, character)), None)


def _has_glyph(path: str, character: str) -> bool:
    from matplotlib.font_manager import get_font

    try:
        return get_font(path).get_char_index(ord(character)) != 0
    except OSError:  # matplotlib's list outlives fonts that were uninstalled
        return False


@functools.cache
def _fonts() -> list[tuple[str, str]]:
    from matplotlib.font_manager import fontManager

    regular = {
        font.name: font.fname
        for font in fontManager.ttflist
        if (font.style, font.weight) == ("normal", 400) and "Last Resort" not in font.name
    }
    return sorted(
        regular.items(), key=lambda font: (font[0] != FAMILY, "Sans" not in font[0], font)
    )


@contextmanager
def missing_glyphs_allowed() -> Iterator[None]:
    """Silence matplotlib's warning of each missing glyph. An SVG's viewer has other fonts."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        yield
