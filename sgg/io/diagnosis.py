"""Explaining why a file cannot be read: it is inaccessible, or is another kind of file."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from sgg.structures.errors import SggError, explain_failure

_UNPACK = "Unpack it, and name the file inside."
# By a file's first bytes: what it is, and a hint. The first match counts.
_PLACEHOLDERS = {
    rb"version https://git-lfs": "a Git LFS pointer in place of the file. Run `git lfs pull`.",
    rb"/annex/objects/": "a git-annex pointer in place of the file. Run `git annex get`.",
    rb"(?i)\s*<(!doctype html|html)": "a web page. If it came as a download, fetch the raw file.",
    rb"Rar!|7z\xbc\xaf|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": f"an archive. {_UNPACK}",
}
_NOT_ANNOTATIONS = {
    rb"PK\x03\x04.*(\[Content_Types\]\.xml|_rels/|docProps/|xl/|opendocument)|\xd0\xcf\x11\xe0": (
        "an Excel workbook (xlsx) or another office document. Save the sheet as CSV in UTF-8."
    ),
    rb"PK\x03\x04.{26}[^/]*/data\.pkl|\x80[\x02-\x05]": (
        "a checkpoint or another pickle. Name a file of annotations or predictions."
    ),
    rb"PK\x03\x04.{26}[\w.]+\.npy|\x93NUMPY": "a file of NumPy arrays. Write a graph file instead.",
    rb"PK\x03\x04": f"a zip archive. {_UNPACK}",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*": (
        "an image. Name a file of annotations, or get its graph with `sgg predict`."
    ),
    rb"%PDF-": "a PDF document. Name the file of annotations itself.",
    rb"PAR1|ARROW1|SQLite format 3": "a binary table or a database. Export it as CSV or JSON.",
    rb"\s*<\?xml": "XML, which is not read. Export the annotations as JSON or CSV.",
}


def require_accessible(path: Path, error: type[SggError]) -> None:
    """Raise `error` if a path is inaccessible or a broken link. A missing path is no error."""
    try:
        if stat.S_ISDIR(path.stat().st_mode):
            os.scandir(path).close()
    except (FileNotFoundError, NotADirectoryError):
        if path.is_symlink():
            raise error(
                f"{path}: is a link to {path.readlink()}, which is not there. Restore that, or "
                "name another file."
            ) from None
    except (OSError, ValueError) as failure:
        raise error(explain_failure(failure, path)) from failure


def explain_content(path: Path, *, annotations: bool = False) -> str | None:
    """Return what a file that failed to parse really is, with a hint; None if that is unknown.

    Args:
        path: the file.
        annotations: whether it should have held annotations, or other text.
    """
    with suppress(OSError), path.open("rb") as file:
        start = file.read(1024)
        for pattern, kind in (_PLACEHOLDERS | (_NOT_ANNOTATIONS if annotations else {})).items():
            if re.match(pattern, start, re.S):
                return f"is {kind}"
    return None
