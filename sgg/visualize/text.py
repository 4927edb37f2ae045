"""Printing a graph as a few lines of text."""

from collections import Counter
from collections.abc import Sequence

from sgg.structures.errors import list_some
from sgg.structures.graph import SceneGraph

LISTED = 10  # triplets, unless the user asks for a number


def above_score(graph: SceneGraph, min_score: float) -> SceneGraph:
    """Return the graph with only the triplets that score `min_score` or more."""
    return graph.select_relations(graph.triplet_scores() >= min_score)


def listing(graph: SceneGraph, top: int | None, min_score: float = 0.0) -> str:
    """Return the graph's objects and its `top` best triplets as lines of text.

    If not all fit, triplets with the same three names share the line of the best of them.
    """
    nothing = (
        f"  no relation scores {min_score:g} or more" if len(graph.pairs) else "  no relations"
    )
    graph = above_score(graph, min_score)
    triplets, scores = graph.triplets(), graph.triplet_scores()[graph.best_first()]
    keys: Sequence[object] = range(len(triplets)) if len(triplets) <= (top or 0) else triplets
    counts = Counter(keys)
    lines: dict[object, str] = {}
    for key, score, text in zip(keys, scores, graph.to_text().splitlines(), strict=True):
        more = f"  (and {counts[key] - 1} more like it)" if counts[key] > 1 else ""
        lines.setdefault(key, f"  {score:.2f}  {text}{more}")
    objects = [f"{n} × {label}" if n > 1 else label for label, n in Counter(graph.labels).items()]
    heading = f"{graph.id}: {list_some(objects, 8) or 'no objects'}"
    shown = list(lines.values())[:top] or [nothing]
    return "\n".join([heading, *shown, *_attribute_lines(graph)[:top]])


def _attribute_lines(graph: SceneGraph) -> list[str]:
    if graph.attributes is None or graph.attribute_scores is None:
        return []
    objects = zip(graph.object_names(), graph.attributes, graph.attribute_scores, strict=True)
    return [
        f"        {name} is {list_some([*map('{} ({:.2f})'.format, attributes, scores)], 3)}"
        for name, attributes, scores in objects
        if attributes
    ]
