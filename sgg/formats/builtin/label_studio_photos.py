"""The addresses by which Label Studio names photos: local files, uploads and cloud storage."""

import re
from base64 import urlsafe_b64decode
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote, unquote

from sgg.formats.base import Source
from sgg.formats.image_files import PhotoFinder, composed, has_photo_suffix, portable
from sgg.structures.errors import list_some

_LOCAL_FILES = "/data/local-files/?d="
_PROXIED = re.compile(r"/(?:resolve|presign)/?\?fileuri=([^&]+)")  # a cloud address, in Base64
_UPLOAD = re.compile(r"(?:^|[/=])upload/(?:\d+/)?([^/?&]+)(?:[?&].*)?$")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
# An upload's path may have 100 characters. A longer name is cut, and gets 7 random ones.
_SHORTENED = re.compile(r"(.+)_[0-9A-Za-z]{7}(\..+)")
_SHORTENED_LENGTH = 80  # at least, with its prefix


def local_address(photo: PurePath) -> str:
    """Return the address of a photo for a server whose document root is the photo's anchor."""
    below = photo.relative_to(photo.anchor).as_posix()
    return _LOCAL_FILES + quote(below, errors="surrogateescape")


class TaskPhotos:
    """Finds the photo that a task's address stands for. Nothing is downloaded."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._finder = PhotoFinder(source, "images", "photos")

    def find(self, data: Mapping[str, Any]) -> Path | None:
        """Return the photo of a task's `data`, whose keys the labelling config chose."""
        values = (data.get("image"), *(v for key, v in data.items() if key != "image_id"))
        texts = [_without_proxy(value) for value in values if isinstance(value, str)]
        photos = (text for text in texts if any(map(has_photo_suffix, re.split("[?&]", text))))
        is_named = isinstance(data.get("image"), str)
        addresses = (text for text in (*(() if is_named else photos), *texts) if "." in text)
        if (address := portable(next(addresses, ""))) == "":
            return None
        if _LOCAL_FILES in address:
            path = portable(unquote(address.partition(_LOCAL_FILES)[2], errors="surrogateescape"))
            rooted = f"{data.get('document_root', '/')}{path.lstrip('/')}"
            return self._find_below(path, rooted)
        scheme, is_remote, rest = address.partition("://")
        is_web = scheme.lower() in ("http", "https")
        upload = _UPLOAD.search(unquote(address))
        if upload and (is_web or not is_remote or _UPLOAD_PREFIX.match(upload[1])):
            return self._finder.find_any(upload[1], self._original(upload[1]))
        if not is_remote:
            return self._finder.find(address)
        key = rest.partition("/")[2]  # after the host or the bucket
        if is_web:
            return self._find_below(unquote(key.partition("?")[0]))
        return self._find_below(key, f"/{unquote(key)}" if scheme == "file" else unquote(key))

    def _find_below(self, path: str, *others: str) -> Path:
        """Return a photo whose path starts from a root that is not known here."""
        if self._source.options.images:  # which tries each end of the path, and checks the match
            return self._finder.find_any(*others, path)
        parts = path.split("/")
        return self._finder.find_any(
            *others, *("/".join(parts[n:]) for n in range(len(parts))), path
        )

    def _original(self, stored: str) -> str:
        """Return the name that an upload had, if just one of the photos fits."""
        name = composed(_UPLOAD_PREFIX.sub("", stored))
        fitting = self._by_upload_name.get(name, [])
        cut = _SHORTENED.fullmatch(name) if len(stored) >= _SHORTENED_LENGTH else None
        if cut and not fitting:
            start, suffix = cut.groups()
            listed = self._upload_names
            later = (listed[n] for n in range(bisect_left(listed, start), len(listed)))
            alike = takewhile(lambda whole: whole.startswith(start), later)
            longer = (whole for whole in alike if whole.endswith(suffix) and whole[len(name) :])
            fitting = [photo for whole in longer for photo in self._by_upload_name[whole]]
        if fitting[1:] and name not in fitting:
            message = (
                f"the upload was renamed, and may be any of {list_some(sorted(fitting))}. "
                "Give Label Studio's own folder, media/upload/PROJECT, with --images."
            )
            self._source.warn("ambiguous-photo", f"photo {stored}", message)
        return fitting[0] if len(fitting) == 1 else name

    @cached_property
    def _by_upload_name(self) -> dict[str, list[str]]:
        """The photos by the name that an upload gets: with _ for a space, and no punctuation."""
        photos = defaultdict(list)
        for name in self._finder.names():
            photos[re.sub(r"[^-\w.]", "", composed(name).replace(" ", "_"))].append(name)
        return photos

    @cached_property
    def _upload_names(self) -> list[str]:
        return sorted(self._by_upload_name)


def _without_proxy(address: str) -> str:
    if found := _PROXIED.search(address):
        text = unquote(found[1])
        with suppress(ValueError):  # older versions write the address itself
            return text if "://" in text else urlsafe_b64decode(f"{text}==").decode()
    return address
