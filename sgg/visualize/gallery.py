"""A folder of drawings, and the one page that browses them."""

import logging
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import numpy as np
from PIL import Image

from sgg.formats.api import GraphSource
from sgg.io.atomic import atomic_path, output_errors
from sgg.io.guard import note_input, require_writable
from sgg.io.hashing import text_digest
from sgg.io.image_paths import DRAWING_MARK
from sgg.structures.errors import OutputError
from sgg.structures.graph import SceneGraph
from sgg.visualize.drawing import Drawing, photo_and_error
from sgg.visualize.pages import LARGE_PHOTO, SMALL_PHOTO, page_record, small_copy, template
from sgg.visualize.svg import jpeg_link

logger = logging.getLogger(__name__)

PAGE_NAME = "index.html"
MAX_LARGE = 300  # graphs whose large photo and diagram are inside the page
MAX_EMBEDDED = 3_000  # graphs whose photo is; later photos are files beside it
MAX_LISTED = 100_000
MAX_BYTES = 400 * 10**6  # a browser's longest string has 2²⁹ characters
_SCRATCH = "A temporary file in TMPDIR"
_OWN_PAGE = b'<meta name="generator" content="sgg">'


class Gallery:
    """Draws graphs into a folder one at a time, in constant memory. `open_gallery` makes one."""

    def __init__(self, folder: Path, top: int, format: str, entries: IO[str]) -> None:
        self._folder = folder
        self._top = top
        self._format = format
        self._entries = entries
        self._bytes = 0
        self.count = 0
        self.listed = 0
        self.photo_errors = 0
        self.has_photo_files = False
        self.names: list[Counter[str]] = [Counter(), Counter(), Counter()]  # as `_list` counts

    def add(self, graph: SceneGraph, *, redraw: bool = True, first: Sequence[int] = ()) -> None:
        """Draw `graph` and list it on the page. The relations `first` come first, and are marked.

        A resumed run first adds the graphs that it already has, with `redraw=False`: their
        pictures are then drawn only where missing, and the page comes out as from one run.
        """
        path = self._folder / picture_name(graph.id, self._format)
        needs_file = redraw or not path.exists()
        drawn = _ranked_first(graph, first) if len(first) else graph
        drawing = Drawing(drawn, top=self._top) if needs_file or self.count < MAX_LARGE else None
        if drawing:
            self.photo_errors += drawing.photo_error is not None
            if needs_file:
                drawing.save(path)
        if self.count < MAX_LISTED and self._bytes < MAX_BYTES:
            self._list(graph, drawing, first)
        self.count += 1

    def protect(self, graphs: Iterable[SceneGraph]) -> Iterable[SceneGraph]:
        """Keep the images of all of these graphs from being overwritten, and return the graphs.

        A picture that is already in the folder may be the image of a graph that is drawn later.
        """
        if not any(self._folder.glob(f"*{DRAWING_MARK}.*")):
            return graphs
        graphs = graphs.table() if isinstance(graphs, GraphSource) else list(graphs)
        for image in filter(None, (graph.image for graph in graphs)):
            note_input(image)
        return graphs

    def warn_of_photo_errors(self) -> None:
        """Log how many graphs were drawn without their image, or on a wrong one, if any were."""
        if self.photo_errors:
            logger.warning(
                "The images of %d graphs are missing, unreadable or of another shape. "
                "If they are elsewhere, name their folder with --images.",
                self.photo_errors,
            )

    def _list(self, graph: SceneGraph, drawing: Drawing | None, first: Sequence[int]) -> None:
        from jinja2.utils import htmlsafe_json_dumps

        photo, error = (drawing.photo, drawing.photo_error) if drawing else (None, None)
        more: dict[str, Any]
        if self.count >= MAX_EMBEDDED:
            more = {"photo": self._photo_file(graph, photo, is_new=drawing is not None)}
        else:
            if not drawing:
                photo, error = photo_and_error(graph, None)
            size = LARGE_PHOTO if self.count < MAX_LARGE else SMALL_PHOTO
            more = {"photo": photo and jpeg_link(small_copy(photo, *size)), "note": error}
        if drawing and self.count < MAX_LARGE:
            more["diagram"] = drawing.diagram()
        if len(first):
            more["found"] = np.argsort(graph.best_first())[list(dict.fromkeys(first))].tolist()
        entry = page_record(graph, self._top, photo) | more
        line = htmlsafe_json_dumps(entry, separators=(",", ":"))
        with output_errors(_SCRATCH):
            print(line, file=self._entries, flush=True)
        self._bytes += len(line)
        self.listed += 1
        attributes = chain(*graph.attributes or ())
        names: list[Iterable[str]] = [graph.labels, graph.predicates, attributes]
        for counts, used in zip(self.names, names, strict=True):
            counts.update(used)

    def _photo_file(
        self, graph: SceneGraph, photo: Image.Image | None, *, is_new: bool
    ) -> str | None:
        """Return the address of a copy of the photo beside the page, writing it where needed."""
        path = self._folder / picture_name(graph.id, "jpg")
        if is_new or not path.exists():
            if not (photo := photo if is_new else photo_and_error(graph, None)[0]):
                return None
            with atomic_path(path) as partial:
                partial.write_bytes(small_copy(photo, *LARGE_PHOTO))
        self.has_photo_files = True
        return quote(path.name)


def _ranked_first(graph: SceneGraph, first: Sequence[int]) -> SceneGraph:
    order = list(dict.fromkeys([*first, *graph.best_first().tolist()]))
    return replace(graph, ranks=np.argsort(order))


@contextmanager
def _scratch_file() -> Iterator[IO[str]]:
    with output_errors(_SCRATCH):
        file = tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # on a full disk, an earlier error is already being raised
            file.close()


@contextmanager
def open_gallery(
    folder: Path, *, top: int = 10, format: str = "png", query: str = ""
) -> Iterator[Gallery]:
    """Yield a gallery that draws into `folder`, and write its page if the block succeeds.

    Args:
        folder: gets the pictures and index.html.
        top: how many triplets a picture shows.
        format: "png" or "svg".
        query: the search whose results the graphs are, if any.

    Raises:
        OutputError: the folder has an index.html that sgg did not write, or cannot be written.
    """
    from sgg.query.page_grammar import page_grammar  # late, as `sgg predict` seldom draws

    require_own_page(folder)
    page = folder / PAGE_NAME
    with _scratch_file() as entries:
        gallery = Gallery(folder, top, format, entries)
        yield gallery
        entries.seek(0)
        stream = template("gallery.html").stream(
            entries=entries,
            count=gallery.count,
            listed=gallery.listed,
            has_photo_files=gallery.has_photo_files,
            max_embedded=MAX_EMBEDDED,
            settings={"top": top, "query": query},
            grammar=page_grammar(*([name for name, _ in c.most_common()] for c in gallery.names)),
        )
        with atomic_path(page) as partial:
            stream.dump(str(partial), encoding="utf-8")
    if gallery.count > gallery.listed:
        logger.warning(
            "%s lists only the first %d of %d graphs. All are drawn; to browse the rest, "
            "draw them into another folder.",
            *(page, gallery.listed, gallery.count),
        )


def require_own_page(folder: Path) -> None:
    """Refuse a folder whose index.html cannot be written, or was not written by `sgg`."""
    require_writable(page := folder / PAGE_NAME)
    if page.is_file():
        with page.open("rb") as file:
            if _OWN_PAGE not in file.read(1024):
                raise OutputError(
                    f"{page}: is not a page of sgg's, and would be replaced. Move it, or draw "
                    "into another folder."
                )


def picture_name(graph_id: str, format: str) -> str:
    """Return a file name that no other id gets, even where file names ignore case."""
    stem = graph_id
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,99}", graph_id):
        readable = re.sub(r"[^\w.-]+", "_", graph_id)[-40:].lstrip("._-")
        digest = text_digest(graph_id, "surrogatepass")
        stem = f"{readable or 'image'}~{digest[:12]}"
    return f"{stem}{DRAWING_MARK}.{format}"
