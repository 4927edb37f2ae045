"""`sgg search`: the graphs that an English sentence describes."""

import argparse
import json
import logging
from itertools import islice
from pathlib import Path

from sgg.cli.options import add_reading_arguments, open_input, output_path, positive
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
    add("--top", type=positive, default=TOP, metavar="K", help=f"hits to print (default: {TOP})")
    add("--exact", action="store_true", help="print only graphs that match the whole query")
    add(
        "--gap",
        type=float,
        default=0.0,
        metavar="SECONDS",
        help="in a video, join spans that are at most this far apart (default: 0)",
    )
    add("--json", action="store_true", help="print one JSON list of the hits")
    add("--draw", type=output_path, metavar="DIR", help="draw the hits into this folder")
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not args.gap >= 0:
        raise ConfigError(f"--gap is {args.gap}. Give a number of seconds, 0 or more.")
    text = " ".join(args.query)
    index = open_index(open_input(args))
    query = parse(text, index.tagger)
    _warn_of_unknown_words(index, query)
    found = list(islice(hits(index, query, exact_only=args.exact, gap=args.gap), args.top + 1))
    shown = [hit for hit, _ in found[: args.top]]
    # The pictures come first, so that they are written even if standard output is closed early.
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
    """Warn of query words that match no name exactly, since they rule out every exact hit."""
    names, pattern = index.names, index.names.pattern(query).exact()
    unknown = [
        ("label", each.label, names.labels)
        for each, labels in zip(query.objects, pattern.labels, strict=True)
        if not labels
    ]
    for constraint in pattern.constraints:
        if not (constraint.is_object or constraint.names or constraint.swapped):
            is_relation = len(constraint.rows) == 2
            kind = "predicate" if is_relation else "attribute"
            known = names.predicates if is_relation else names.attributes
            unknown.append((kind, constraint.word, known))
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

    with open_gallery(folder, query=text) as gallery:
        gallery.protect(graph for _, graph in found)
        for hit, graph in found:
            gallery.add(graph, first=[m["relation"] for m in hit["matches"] if "relation" in m])
    logger.info("To browse the hits, open %s", folder / PAGE_NAME)
    gallery.warn_of_photo_errors()
    return 1 if gallery.photo_errors else 0
