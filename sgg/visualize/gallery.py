"""A folder of drawings, and the one page that browses them."""

import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote

import jinja2
from jinja2.utils import htmlsafe_json_dumps

from sgg.io.atomic import atomic_path, output_errors
from sgg.io.guard import require_writable
from sgg.io.hashing import text_digest
from sgg.io.image_paths import DRAWING_MARK
from sgg.structures.errors import OutputError
from sgg.structures.graph import SceneGraph
from sgg.visualize.drawing import Drawing

logger = logging.getLogger(__name__)

TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
PAGE_NAME = "index.html"
MAX_EMBEDDED = 300  # at some 90 kB each; later ones are shown from their files
MAX_LISTED = 100_000
_SCRATCH = "A temporary file in TMPDIR"
_OWN_PAGE = b'<meta name="generator" content="sgg">'


class Gallery:
    """Draws graphs into a folder one at a time, and keeps none. `open_gallery` makes one."""

    def __init__(self, folder: Path, top: int, format: str, entries: IO[str]) -> None:
        self._folder = folder
        self._top = top
        self._format = format
        self._entries = entries
        self.count = 0
        self.photo_errors = 0

    def add(self, graph: SceneGraph, *, redraw: bool = True) -> None:
        """Draw `graph` and list it on the page.

        A resumed run first adds the graphs that it already has, with `redraw=False`: their
        pictures are then drawn only where missing, and the page comes out as from one run.
        """
        path = self._folder / picture_name(graph.id, self._format)
        needs_file = redraw or not path.exists()
        is_embedded = self.count < MAX_EMBEDDED
        svg = None
        if needs_file or is_embedded:
            drawing = Drawing(graph, top=self._top)
            self.photo_errors += drawing.photo_error is not None
            if needs_file:
                drawing.save(path)
            svg = drawing.svg() if is_embedded else None
        if self.count < MAX_LISTED:
            self._list(graph, path.name, svg)
        self.count += 1

    def _list(self, graph: SceneGraph, file_name: str, svg: str | None) -> None:
        entry = {
            "id": graph.id,
            "file": quote(file_name),
            "svg": svg,
            "triplets": graph.to_text(self._top).splitlines(),
            "labels": sorted(set(graph.labels)),
            "predicates": sorted(set(graph.predicates)),
        }
        with output_errors(_SCRATCH):
            print(htmlsafe_json_dumps(entry, separators=(",", ":")), file=self._entries, flush=True)


@contextmanager
def _scratch_file() -> Iterator[IO[str]]:
    with output_errors(_SCRATCH):
        file = tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # on a full disk, the error that matters is already on its way
            file.close()


@contextmanager
def open_gallery(folder: Path, *, top: int = 10, format: str = "png") -> Iterator[Gallery]:
    """Yield a gallery that draws into `folder`, and write its page if the block succeeds.

    Args:
        folder: gets the pictures and index.html.
        top: how many triplets a picture shows.
        format: "png" or "svg".

    Raises:
        OutputError: the folder has an index.html of another origin, or cannot be written.
    """
    require_own_page(folder)
    page = folder / PAGE_NAME
    with _scratch_file() as entries:
        gallery = Gallery(folder, top, format, entries)
        yield gallery
        entries.seek(0)
        stream = TEMPLATES.get_template("gallery.html").stream(
            entries=entries, count=gallery.count, max_embedded=MAX_EMBEDDED, max_listed=MAX_LISTED
        )
        with atomic_path(page) as partial:
            stream.dump(str(partial), encoding="utf-8")
    if gallery.count > MAX_LISTED:
        logger.warning(
            "%s lists only the first %d of %d graphs. All are drawn; to browse the rest, "
            "draw them into another folder.",
            *(page, MAX_LISTED, gallery.count),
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
