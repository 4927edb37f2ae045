"""`sgg.search`: the graphs that a sentence describes."""

import math
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NotRequired, TypedDict

from sgg.query.index import Index, open_index
from sgg.query.matching import describe, exact_matches, separate_matches
from sgg.query.parser import Query, parse
from sgg.query.ranking import Ranked, ranked
from sgg.structures.errors import ConfigError
from sgg.structures.graph import Id, SceneGraph

TOP = 20


class Hit(TypedDict):
    """A graph that matches a query. In a video it is the best frame of a span of frames."""

    id: str
    score: float
    exact: bool
    matches: list[dict[str, Any]]
    video: NotRequired[Id]
    start: NotRequired[float | None]
    end: NotRequired[float | None]
    first_frame: NotRequired[int | None]
    last_frame: NotRequired[int | None]


def search(
    graphs: str | os.PathLike[str] | Iterable[SceneGraph] | Index,
    query: str,
    *,
    top: int | None = TOP,
    exact: bool = False,
    gap: float = 0.0,
) -> list[Hit]:
    """Search graphs with an English sentence, and return the hits, best first.

    Args:
        graphs: a path, a catalog name, any iterable of graphs, or an index from `sgg.open_index`.
        query: such as "a man wearing a hat and holding a racket".
        top: how many hits to return; None for all.
        exact: whether to return only the graphs that match the whole query.
        gap: in a video, matching frames at most this many seconds apart join into one span.

    Returns:
        A dict for each hit, with `id`, `score`, `exact` and `matches`, as `sgg search --json`
            prints it. A hit in a video also has `video`, `start`, `end`, `first_frame` and
            `last_frame`.

    Raises:
        ConfigError: the query cannot be parsed, or `top` or `gap` is negative.
        DataError: the file is missing or malformed.
    """
    if (top is not None and top < 0) or not gap >= 0:
        raise ConfigError(f"top is {top} and gap is {gap}. Give each a number of 0 or more.")
    index = graphs if isinstance(graphs, Index) else open_index(graphs)
    found = hits(index, parse(query, index.tagger), exact_only=exact, gap=gap)
    return [hit for hit, _ in islice(found, top)]


def hits(
    index: Index, query: Query, *, exact_only: bool, gap: float
) -> Iterator[tuple[Hit, SceneGraph]]:
    """Yield each hit with its graph, the best first."""
    pattern = index.names.pattern(query)
    exact_pattern = pattern.exact()
    spanned: set[int] = set()
    for each in ranked(index, pattern, exact_only=exact_only):
        if each.number in spanned:
            continue
        graph = index.graph(each.number)
        matches = exact_matches(graph, exact_pattern) if each.exact else None
        described = describe(graph, matches or separate_matches(graph, pattern))
        hit = Hit(id=graph.id, score=round(each.score, 9), exact=each.exact, matches=described)
        if graph.video is not None:
            first, last = (_span_end(index, each, step, gap) for step in (-1, 1))
            frames = index.frames[first : last + 1]
            spanned.update(frames["graph"].tolist())
            hit["video"] = graph.video
            hit["start"], hit["end"] = (_known(t, float) for t in frames["time"][[0, -1]])
            hit["first_frame"], hit["last_frame"] = (
                _known(n, int) for n in frames["frame"][[0, -1]]
            )
        yield hit, graph


def _span_end(index: Index, hit: Ranked, step: int, gap: float) -> int:
    """Return the row of `index.frames` at which a frame's span ends, in the direction `step`."""
    videos, times, numbers = (index.frames[name] for name in ("video", "time", "graph"))
    end = row = int(index.frame_rows[hit.number])
    while 0 <= (row := row + step) < len(videos) and videos[row] == videos[end]:
        if row != end + step and not abs(times[row] - times[end]) <= gap + 1e-9:
            break
        if hit.is_alike(int(numbers[row])):
            end = row
    return end


def _known(value: float, kind: type) -> Any:
    return None if math.isnan(value) else kind(value)
