"""What the gallery and the report share: their templates, and a graph as their scripts read it."""

import functools
import io
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from sgg.structures.graph import Floats, SceneGraph
from sgg.visualize.drawing import all_marks, frame_size

if TYPE_CHECKING:
    import jinja2

LARGE_PHOTO = 960, 75  # the longest side in pixels, and JPEG's quality
SMALL_PHOTO = 420, 60
_BOX_UNITS = 1000  # to the photo's width or height


@functools.cache
def template(name: str) -> "jinja2.Template":
    """Return a page's template from web/."""
    import jinja2

    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "web"), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates.get_template(name)


def page_record(graph: SceneGraph, top: int, photo: Image.Image | None) -> dict[str, Any]:
    """Return a graph as the scripts in web/ take it.

    The relations come best first. Objects have the colours of a drawing of `top` triplets.
    """
    size = frame_size(graph, photo)
    corners = np.sort(graph.boxes.reshape(-1, 2, 2), axis=1) + np.array([[0], [1]])
    boxes = np.rint((corners / size).clip(0, 1) * _BOX_UNITS).astype(int).reshape(-1, 4)
    marks, order = all_marks(graph, top), graph.best_first()
    is_scored = graph.relation_scores is not None or graph.object_scores is not None
    return {
        "id": graph.id,
        "size": size,
        "labels": graph.labels.tolist(),
        "names": graph.object_names(),
        "colours": [marks[row].colour for row in range(len(marks))],
        "boxes": boxes.tolist(),
        "attributes": graph.attributes,
        "attributeScores": graph.attribute_scores,
        "objectScores": None if graph.object_scores is None else _rounded(graph.object_scores),
        "pairs": graph.pairs[order].tolist(),
        "predicates": graph.predicates[order].tolist(),
        "scores": _rounded(graph.triplet_scores()[order]) if is_scored else None,
    }


def _rounded(scores: Floats) -> list[float]:
    return scores.astype(float).round(4).tolist()


def small_copy(photo: Image.Image, side: int, quality: int) -> bytes:
    """Return the photo as a JPEG file with no side longer than `side`."""
    scale = min(side / max(photo.size), 1)
    size = max(round(photo.width * scale), 1), max(round(photo.height * scale), 1)
    encoded = io.BytesIO()
    photo.resize(size, reducing_gap=2).save(encoded, "JPEG", quality=quality, optimize=True)
    return encoded.getvalue()
