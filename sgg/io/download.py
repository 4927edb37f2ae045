"""Downloading files. A download retries, resumes where it broke off, and appears only whole."""

import logging
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import filelock
import msgspec
import requests
import urllib3
from tqdm import tqdm

from sgg.io.cache import cache_folder
from sgg.io.guard import claim, require_writable
from sgg.io.hashing import file_digest, text_digest
from sgg.structures.errors import DataError

logger = logging.getLogger(__name__)

_HUB = "https://huggingface.co"
_TIMEOUT_SECONDS = 60
_PAUSES = (1, 2, 4, 8, 16)  # seconds before each retry; reset whenever more bytes arrive
_LONGEST_PAUSE = 120  # that a server's Retry-After may ask for
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_CHUNK = 2**20
_NETWORK_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)


def download(
    url: str,
    *,
    known_hash: str | None = None,
    destination: Path | None = None,
    verify: Callable[[Path], None] | None = None,
) -> Path:
    """Download a file, unless it is there already.

    Args:
        url: its address. $HF_ENDPOINT takes the place of the Hugging Face hub's.
        known_hash: its SHA-256, if that is known.
        destination: where it goes; by default, in the cache folder.
        verify: raises ValueError, with the cause, to refuse the downloaded file.

    Returns:
        The file's path.

    Raises:
        DataError: the download failed, and the next call resumes it; or the file was refused.
    """
    path = destination or _cached_path(url)
    if url.startswith(f"{_HUB}/"):
        url = (os.environ.get("HF_ENDPOINT") or _HUB).rstrip("/") + url.removeprefix(_HUB)
    transfer, lock = _Transfer(url, path), path.with_name(f".{path.name}.lock")
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(lock):
                if not path.exists():  # another process may have fetched it meanwhile
                    logger.info("Downloading %s", url)
                    transfer.run()
                    transfer.finish(known_hash, verify)
    except (*_NETWORK_ERRORS, OSError, ValueError) as error:
        outcome = "Nothing was kept. Try again"
        if transfer.received:
            outcome = f"{transfer.received:,} bytes are kept. Run the command again to resume"
        raise DataError(
            f"{path.name}: cannot be downloaded from {url} ({_cause(error)}). {outcome}, "
            f"or get the file another way and put it at {path}."
        ) from error
    finally:
        if not transfer.received:  # or two processes, each with its own lock, could append to it
            with suppress(OSError):
                lock.unlink()
    return path


class _RemoteVersion(msgspec.Struct, frozen=True):
    """Identifies the version of a remote file that a partial download came from."""

    url_digest: str
    validator: str  # its ETag or Last-Modified, or ""
    size: int | None
    version: int = 1


class _Transfer:
    """One download, kept in a hidden file beside its destination so that it can be resumed."""

    def __init__(self, url: str, path: Path) -> None:
        self._url, self._path = url, path
        self._partial = path.with_name(f".{path.name}.download")
        self._record = path.with_name(f".{path.name}.download.json")

    @property
    def received(self) -> int:
        with suppress(OSError):
            return self._partial.stat().st_size
        return 0

    def run(self) -> None:
        """Fetch the bytes that are missing, and retry after a transient failure."""
        pauses, furthest, was_reached = list(_PAUSES), self.received, False
        while True:
            try:
                return self._fetch_rest()
            except _NETWORK_ERRORS as error:
                if self.received > furthest:
                    pauses, furthest = list(_PAUSES), self.received
                was_reached = was_reached or not _is_unreachable(error)
                if not (pauses and was_reached and _is_transient(error)):
                    raise
                pause = max(pauses.pop(0), _asked_pause(error))
                logger.warning(
                    "%s: %s. Trying again in %g s, from byte %s.",
                    *(self._path.name, _cause(error), pause, f"{self.received:,}"),
                )
                time.sleep(pause)

    def finish(self, known_hash: str | None, verify: Callable[[Path], None] | None) -> None:
        """Put the file in place, or discard it and raise a ValueError with the cause."""
        try:
            _refuse_web_page(self._partial)
            if verify:
                verify(self._partial)
            if known_hash and (digest := file_digest(self._partial)) != known_hash:
                raise ValueError(f"its SHA256 is {digest}, and the known copy's is {known_hash}")
        except ValueError:
            self._discard()
            raise
        shutil.move(self._partial, require_writable(self._path))  # a link may lead to another disk
        claim(self._path)
        self._discard()

    def _fetch_rest(self) -> None:
        remote = self._stored_remote()
        offset = self.received if remote else 0
        headers = {"Accept-Encoding": "identity"}  # a range counts the bytes as they are sent
        if remote and offset:
            if offset == remote.size:
                return
            headers["Range"] = f"bytes={offset}-"
            headers |= {"If-Range": remote.validator} if remote.validator else {}
        with requests.get(
            self._url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS
        ) as response:
            if remote and offset and response.status_code in (206, 416):
                if _continues(response, remote, offset):
                    return self._append(response, remote.size)
                self._discard()
                return self._fetch_rest()
            response.raise_for_status()
            if offset:
                logger.warning(
                    "%s: has changed, or its server cannot resume. It starts again.",
                    self._path.name,
                )
            self._discard()
            size = None
            if response.headers.get("Content-Encoding", "identity") == "identity":
                size = response.raw.length_remaining
                remote = _RemoteVersion(text_digest(self._url), _validator(response), size)
                self._record.write_bytes(msgspec.json.encode(remote))
            self._append(response, size)

    def _append(self, response: requests.Response, size: int | None) -> None:
        progress = tqdm(
            None,
            self._path.name,
            size,
            initial=self.received,
            unit="B",
            unit_scale=True,
            disable=None,
        )
        with self._partial.open("ab") as file, progress:
            # Unlike `read`, this holds back no bytes that a broken connection would take with it.
            while chunk := response.raw.read1(_CHUNK, decode_content=True):
                progress.update(file.write(chunk))
        if size is not None and self.received < size:
            raise urllib3.exceptions.ProtocolError("the server sent only a part")

    def _stored_remote(self) -> _RemoteVersion | None:
        try:
            remote = msgspec.json.decode(self._record.read_bytes(), type=_RemoteVersion)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        return (
            remote if (remote.version, remote.url_digest) == (1, text_digest(self._url)) else None
        )

    def _discard(self) -> None:
        self._partial.unlink(missing_ok=True)
        self._record.unlink(missing_ok=True)


def _validator(response: requests.Response) -> str:
    tag = response.headers.get("ETag", "W/")  # a weak tag promises nothing about the bytes
    return response.headers.get("Last-Modified", "") if tag.startswith("W/") else tag


def _continues(response: requests.Response, remote: _RemoteVersion, offset: int) -> bool:
    """Return whether the response holds the same file, from `offset` on."""
    span = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
    if not span or int(span[1]) != offset or _validator(response) not in ("", remote.validator):
        return False
    return remote.size is None or span[2] in ("*", str(remote.size))


def _is_unreachable(error: Exception) -> bool:
    """Return whether no connection was made. An offline machine should fail at once."""
    return any(isinstance(cause, urllib3.exceptions.MaxRetryError) for cause in error.args)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code in _TRANSIENT_STATUSES
    return not isinstance(error, ValueError | requests.TooManyRedirects)


def _asked_pause(error: Exception) -> int:
    response = getattr(error, "response", None)
    asked = "" if response is None else response.headers.get("Retry-After", "")
    return min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else 0


def _cause(error: BaseException) -> str:
    """Return the message of the innermost error: the libraries wrap each in several others."""
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code} {error.response.reason}"
    while isinstance(error, _NETWORK_ERRORS) and not isinstance(error, ValueError):
        if isinstance(error, urllib3.exceptions.IncompleteRead):
            return "the connection broke off"
        if (inner := error.__cause__ or error.__context__) is None:
            break
        error = inner
    return (getattr(error, "strerror", None) or str(error)).rstrip(".")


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
