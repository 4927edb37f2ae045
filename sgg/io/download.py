"""Downloading files, which are kept only if they are complete."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import filelock
import pooch

from sgg.io.cache import cache_folder
from sgg.io.hashing import text_digest
from sgg.structures.errors import DataError

_TIMEOUT_SECONDS = 60


def download(
    url: str,
    *,
    known_hash: str | None = None,
    destination: Path | None = None,
    verify: Callable[[Path], None] | None = None,
) -> Path:
    """Download a file, unless it is there already.

    Args:
        url: its address.
        known_hash: its SHA-256, if that is known.
        destination: where it goes; by default, in the cache folder.
        verify: raises ValueError, with the cause, to refuse the downloaded file.

    Returns:
        The file's path.

    Raises:
        DataError: the download failed or was refused. Nothing is kept.
    """
    path = destination or _cached_path(url)

    def fetch(address: str, partial: str, _: object) -> None:
        downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=_TIMEOUT_SECONDS)
        Path(partial).unlink()  # made for its owner alone, and a lab shares its data folder
        downloader(address, partial, None)
        _refuse_web_page(Path(partial))
        if verify:
            verify(Path(partial))

    pooch.get_logger().setLevel("WARNING")
    lock = path.with_name(f".{path.name}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(lock):
            pooch.retrieve(url, known_hash, fname=path.name, path=path.parent, downloader=fetch)
    except (OSError, ValueError) as error:  # the errors of `requests` are OSErrors
        cause = str(error).partition(" Deleted download")[0].rstrip(".")
        raise DataError(
            f"{path.name}: cannot be downloaded from {url} ({cause}). Nothing was kept. "
            f"Try again, or get the file another way and put it at {path}."
        ) from error
    finally:
        # The lock only spares a second download, so a race for it does no harm.
        with suppress(OSError):
            lock.unlink()
    return path


def _cached_path(url: str) -> Path:
    folder = text_digest(url)[:16]
    return cache_folder() / "downloads" / folder / (Path(urlsplit(url).path).name or "file")


def _refuse_web_page(path: Path) -> None:
    with path.open("rb") as stream:
        start = stream.read(1024).removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start:
        raise ValueError("the server sent an empty file")
    if start.lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<body")):
        raise ValueError("the server sent a web page in its place")
