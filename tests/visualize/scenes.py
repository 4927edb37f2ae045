"""Small graphs, and readers of drawn SVG and of pages, for the tests of drawings."""

from xml.etree import ElementTree

import numpy as np
import pytest

from sgg.structures.graph import SceneGraph, names
from sgg.visualize import gallery

AWKWARD_NAMES = [
    "</script><script>alert(1)</script>",
    "<img src=x onerror=alert(1)>",
    "R&amp;D <!--",
    "$x^2$ and $\\bad",
    "\"a\" -> \\N 'b' \\",
    "{{ 7 * 7 }}",
    "человек",
    "حصان",
    "猫",
]


def scene(labels=("man", "horse", "man"), relations=((0, "riding", 1), (2, "near", 0)), **fields):
    """Return a graph whose boxes go down the diagonal of a 200 × 100 photo."""
    boxes = [[20 * i + 10, 10 * i + 10, 20 * i + 49, 10 * i + 39] for i in range(len(labels))]
    defaults = {
        "id": "scene",
        "width": 200,
        "height": 100,
        "boxes": np.array(boxes, np.float32).reshape(-1, 4),
        "labels": names(labels),
        "pairs": np.array([(s, o) for s, _, o in relations], np.int64).reshape(-1, 2),
        "predicates": names(predicate for _, predicate, _ in relations),
    }
    return SceneGraph(**defaults | fields)


def found(page, query):
    """Return the ids on the cards that a gallery page shows for a search."""
    page.fill("#search", query)
    return page.locator("article h2").all_text_contents()


def write_page(folder, graphs):
    """Write a gallery's page quickly, as a resumed run does whose pictures are all drawn."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gallery, "MAX_LARGE", 2)
        patch.setattr(gallery, "picture_name", lambda *_: "shared.svg")
        with gallery.open_gallery(folder) as pictures:
            for graph in graphs:
                pictures.add(graph, redraw=False)
    return folder / "index.html"


def drawn(svg, kind):
    """Return (element, its parent, offset on the sheet) for each element of a kind."""

    def walk(parent, offset):
        for child in parent:
            if child.tag.endswith("}" + kind):
                yield child, parent, offset
            shift = child.get("transform", "translate(0,0)")[10:-1].split(",")
            yield from walk(child, offset + np.array(shift, float))

    return list(walk(ElementTree.fromstring(svg), np.zeros(2)))


def texts(svg):
    return [element.text for element, _, _ in drawn(svg, "text")]


def corners(element, offset):
    x, y, width, height = (float(element.get(key)) for key in ("x", "y", "width", "height"))
    return np.array([x, y, x + width, y + height]) + np.tile(offset, 2)
