"""`sgg draw`: pictures of saved predictions or ground truth, and a page to browse them."""

import argparse
import itertools
import logging
from collections.abc import Collection, Iterable
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from sgg.cli.options import add_reading_arguments, open_input, output_path, positive
from sgg.formats.image_files import composed
from sgg.structures.errors import ConfigError, DataError, list_some, suggest
from sgg.structures.graph import SceneGraph
from sgg.visualize.gallery import PAGE_NAME, open_gallery
from sgg.visualize.text import above_score

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a file in any known format, or a catalog name")
    add(
        "--out",
        type=output_path,
        required=True,
        metavar="DIR",
        help=f"the folder for the pictures and {PAGE_NAME}",
    )
    add("--format", type=str.lower, choices=("png", "svg"), default="png", help="(default: png)")
    add("--top", type=positive, default=10, metavar="K", help="triplets per picture (default: 10)")
    add(
        "--show-from",
        type=float,
        default=0.0,
        metavar="X",
        help="draw only triplets with at least this score (default: 0)",
    )
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add("--without", **many, metavar="PREDICATE", help="leave out these predicates")
    add("--id", **many, help="draw only these images")
    add("--limit", type=positive, metavar="N", help="draw only the first N images")
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.show_from <= 1:
        raise ConfigError(f"--show-from is {args.show_from}. Give a number from 0 to 1.")
    graphs: Iterable[SceneGraph] = open_input(args)
    if args.id:
        graphs = _only(graphs, args.id, args.data)
    if args.limit:
        graphs = itertools.islice(graphs, args.limit)
    predicates: set[str] = set()
    with (
        open_gallery(args.out, top=args.top, format=args.format) as gallery,
        logging_redirect_tqdm([logging.getLogger("sgg")]),
    ):
        for graph in tqdm(gallery.protect(graphs), unit=" graphs", disable=None):
            predicates.update(graph.predicates)
            if args.show_from:
                graph = above_score(graph, args.show_from)
            gallery.add(graph.without_predicates(args.without))
    for name in sorted(set(args.without) - predicates):
        logger.warning(
            "--without: no graph has the predicate %r.%s", name, suggest(name, predicates)
        )
    logger.info("Graphs drawn: %d. To browse them, open:", gallery.count)
    print(args.out / PAGE_NAME)
    gallery.warn_of_photo_errors()
    return 1 if gallery.photo_errors else 0


def _only(graphs: Iterable[SceneGraph], ids: Collection[str], data: str) -> list[SceneGraph]:
    wanted = set(map(composed, ids))
    chosen = [graph for graph in graphs if composed(graph.id) in wanted]
    if missing := sorted(wanted - {composed(graph.id) for graph in chosen}):
        raise DataError(f"{data}: has no image {list_some(missing)}. Check --id and --split.")
    return chosen
