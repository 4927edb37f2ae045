"""`sgg search`: the graphs that an English sentence describes."""

import argparse
import json
import logging
from itertools import islice
from pathlib import Path

from sgg.cli.options import (
    add_reading_arguments,
    open_data,
    output_path,
    positive,
    warn_of_unused_options,
)
from sgg.io.guard import note_input
from sgg.query.api import TOP, Hit, hits
from sgg.query.index import Index, open_index
from sgg.query.parser import EXAMPLE, Query, parse
from sgg.structures.errors import ConfigError, suggest
from sgg.structures.graph import SceneGraph

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="GRAPHS", help="a file in any known format, or a catalog name")
    add("query", nargs="+", metavar="QUERY", help='such as "a man riding a horse"')
    add("--top", type=positive, default=TOP, metavar="K", help=f"hits to give (default: {TOP})")
    add("--exact", action="store_true", help="give only graphs that have all of the query")
    add(
        "--gap",
        type=float,
        default=0.0,
        metavar="SECONDS",
        help="in a video, join spans that are at most this far apart (default: 0)",
    )
    add("--json", action="store_true", help="print one JSON list of the hits")
    add("--draw", type=output_path, metavar="DIR", help="for the hits' pictures, and their page")
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not args.gap >= 0:
        raise ConfigError(f"--gap is {args.gap}. Give a number of seconds, 0 or more.")
    text = " ".join(args.query)
    source = open_data(args, args.data, args.split)
    index = open_index(source)
    warn_of_unused_options(args, source)
    query = parse(text, index.tagger)
    _warn_of_unknown_words(index, query)
    found = list(islice(hits(index, query, exact_only=args.exact, gap=args.gap), args.top + 1))
    shown = [hit for hit, _ in found[: args.top]]
    # The pictures come first, so that they are written even if the output's reader leaves.
    status = _draw(args.draw, text, found[: args.top]) if args.draw else 0

    understood = f"Understood as: {query}"
    if args.json:
        logger.info("%s", understood)
        print(json.dumps(shown, ensure_ascii=False))
    else:
        print(understood, *_lines(shown), sep="\n")
    if len(found) > args.top and found[-1][0]["exact"]:
        logger.info("There are more exact hits than these %d. Raise --top.", args.top)
    return status


def _warn_of_unknown_words(index: Index, query: Query) -> None:
    """Name the words that nothing matches exactly, since they rule out every exact hit."""
    names, pattern = index.names, index.names.pattern(query).exact()
    unknown = [
        ("label", each.label, names.labels)
        for each, labels in zip(query.objects, pattern.labels, strict=True)
        if not labels
    ]
    for part in pattern.parts:
        if not (part.is_object or part.names or part.swapped):
            is_relation = len(part.rows) == 2
            kind = "predicate" if is_relation else "attribute"
            unknown.append((kind, part.word, names.predicates if is_relation else names.attributes))
    for kind, word, known in {entry[:2]: entry for entry in unknown}.values():
        logger.warning("No graph has the %s %r.%s", kind, word, suggest(word, known))
    if not any(pattern.labels):
        logger.warning("The query names none of the graphs' objects. %s", EXAMPLE)


def _lines(found: list[Hit]) -> list[str]:
    places = list(map(_place, found))
    width = min(max(map(len, places), default=0), 40)
    lines = [
        f"{hit['score']:.2f}  {'exact  ' if hit['exact'] else 'partial'}  {place:{width}}  "
        + "; ".join(match["text"] for match in hit["matches"])
        for hit, place in zip(found, places, strict=True)
    ]
    if not (found and found[0]["exact"]):
        lines.insert(0, f"No graph has all of that.{' These have a part:' if found else ''}")
    return lines


def _place(hit: Hit) -> str:
    if hit.get("start") is not None and hit["end"] is not None:
        return f"{hit['video']} {hit['start']:.2f} to {hit['end']:.2f} s"
    if hit.get("first_frame") is not None:
        return f"{hit['video']} frames {hit['first_frame']} to {hit['last_frame']}"
    return hit["id"]


def _draw(folder: Path, text: str, found: list[tuple[Hit, SceneGraph]]) -> int:
    """Draw the hits, and return the exit status."""
    from sgg.visualize.gallery import PAGE_NAME, open_gallery  # a plain search starts faster

    for image in filter(None, (graph.image for _, graph in found)):
        note_input(image)
    with open_gallery(folder, query=text) as gallery:
        for hit, graph in found:
            gallery.add(graph, first=[m["relation"] for m in hit["matches"] if "relation" in m])
    logger.info("To browse the hits, open %s", folder / PAGE_NAME)
    if gallery.photo_errors:
        logger.warning(
            "The images of %d graphs are missing, unreadable or of another shape. "
            "If they lie elsewhere, name their folder with --images.",
            gallery.photo_errors,
        )
    return 1 if gallery.photo_errors else 0
