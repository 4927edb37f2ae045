"""Finding the image files that annotations name, and reading the sizes that they leave out."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from sgg.formats.base import Source
from sgg.io.image_paths import PHOTO_SUFFIXES
from sgg.io.images import photo_size
from sgg.structures.errors import PhotoError
from sgg.structures.graph import SceneGraph

_COMPARED_BYTES = 4096


def portable(name: str) -> str:
    """Return a path from any system with forward slashes."""
    return name.strip().replace("\\", "/")


def has_photo_suffix(name: str) -> bool:
    return f".{name.rpartition('.')[2].lower()}" in PHOTO_SUFFIXES and "." in name


def name_from(folder: Path, photo: Path) -> str:
    """Return how a file in `folder` names `photo`: relative if they are likely to move together."""
    photo, real = photo.absolute(), folder.resolve()
    if photo.is_relative_to(folder.absolute()):
        return photo.relative_to(folder.absolute()).as_posix()
    if photo.is_relative_to(real.parent) and real.parent != real.parent.parent:
        return Path(os.path.relpath(photo, real)).as_posix()
    return photo.as_posix()


def have_same_content(first: str, second: str) -> bool | None:
    """Return whether two photos have the same length and first bytes; None if one is missing."""
    try:
        one, other = os.stat(first), os.stat(second)  # noqa: PTH116 - pathlib is 5 times slower
        if os.path.samestat(one, other) or one.st_size != other.st_size:
            return one.st_size == other.st_size
        with open(first, "rb", 0) as a, open(second, "rb", 0) as b:  # noqa: PTH123
            return a.read(_COMPARED_BYTES) == b.read(_COMPARED_BYTES)
    except (OSError, ValueError):
        return None


def composed(text: str) -> str:
    """Return text in Unicode's composed form (NFC). macOS often stores file names in NFD."""
    return unicodedata.normalize("NFC", text)


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 - for speed
    except (OSError, ValueError):
        return []


def _photos_in(folder: str) -> list[str]:
    return list(filter(has_photo_suffix, _names_in(folder)))


def _photos_by_stem(folder: str) -> dict[str, str]:
    """Return a folder's photos by stem, which saves trying each suffix. A .jpg wins."""
    ordered = sorted(_photos_in(folder), key=lambda name: (name.endswith(".jpg"), name))
    stems = {name.rpartition(".")[0]: name for name in ordered}
    return {composed(stem): name for stem, name in stems.items()} | stems


class PhotoFinder:
    """Finds photos in the folder that the user named, or else in a format's usual folders."""

    def __init__(self, source: Source, *usual_folders: str) -> None:
        self._source = source
        named = source.options.images
        root = named.resolve() if named else source.folder
        folders = [
            os.path.normpath(root / name)
            for name in usual_folders
            if not (named and name.startswith(".."))
        ]
        for folder in folders:
            source.watch(folder)
        self._folders = [*filter(os.path.isdir, folders), str(root)]
        self._named = named is not None
        self._by_stem = cache(_photos_by_stem)
        self._spellings = cache(lambda folder: {composed(n): n for n in _names_in(folder)})
        self._taken_for: dict[str, str] = {}  # the name that each photo was found for

    def find(self, name: str) -> Path:
        """Return the photo's path, or the path where it is expected if it is missing."""
        name = portable(name)
        searches = self._named or len(self._folders) > 1
        if searches and (found := self._first(self._tails(name))):
            return Path(self._checked(name, found))
        return Path(self._in(self._folders[0], name))

    def find_any(self, *names: str) -> Path:
        """Return the path of a photo that may have any of these names; the last by default."""
        found = self._first(iter(map(portable, names)))
        return Path(found) if found else self.find(names[-1])

    def find_by_id(self, image_id: str) -> Path:
        """Return the path of a photo whose name may lack its suffix."""
        if has_photo_suffix(image_id):
            return self.find(image_id)
        for name in self._tails(whole := portable(image_id)):
            for folder in self._folders:
                parent, stem = os.path.split(self._in(folder, name))
                stems = self._by_stem(parent)
                found = stems.get(stem) or stems.get(composed(stem))
                self._watch(parent, folder, found=found is not None)
                if found:
                    return Path(
                        self._checked(whole + found[found.rindex(".") :], self._in(parent, found))
                    )
        return Path(self._in(self._folders[0], f"{whole}.jpg"))

    def names(self) -> set[str]:
        """Return the file names of the photos that are directly in the folders."""
        return {name for folder in self._folders for name in _photos_in(folder)}

    def _tails(self, name: str) -> Iterator[str]:
        # Of a path from another machine, only some ending exists below the named folder.
        parts = name.split("/")
        if self._named:
            yield from ("/".join(parts[start:]) for start in range(len(parts)) if parts[start])
        else:
            yield name

    def _first(self, names: Iterator[str]) -> str | None:
        for name in names:
            for folder in self._folders:
                path = self._in(folder, name)
                found = os.path.isfile(path)  # noqa: PTH113 - pathlib is 5 times slower
                self._watch(os.path.dirname(path), folder, found=found)  # noqa: PTH120
                if found:
                    return path
        return None

    def _checked(self, name: str, found: str) -> str:
        """Return `found`, and warn if `--images` has led `name` to another photo than its own."""
        if not self._named or "other-photo" in self._source.warnings:
            return found
        earlier, beside = self._taken_for.setdefault(found, name), str(self._source.folder)
        if earlier != name and self._in(beside, earlier) != self._in(beside, name):
            cause = f"as the photo {earlier} does"
        elif not found.endswith(f"{os.sep}{os.path.normpath(name)}") and (
            have_same_content(written := self._in(beside, name), found) is False
        ):
            cause = f"which differs from {written}"
        else:
            return found
        hint = "Name the folder that the whole path starts from, or leave --images out."
        message = f"under --images it becomes {found}, {cause}. {hint}"
        self._source.warn("other-photo", f"photo {name}", message)
        return found

    def _watch(self, parent: str, folder: str, *, found: bool) -> None:
        if not (found and folder == self._folders[-1]):
            self._source.watch(parent)

    def _in(self, folder: str, name: str) -> str:
        return self._as_stored(os.path.normpath(os.path.join(folder, name)))  # noqa: PTH118

    def _as_stored(self, path: str) -> str:
        """Return the path in the Unicode form (NFC or NFD) that the disk has."""
        if path.isascii() or os.path.exists(path):  # noqa: PTH110
            return path
        parent, name = os.path.split(path)
        if parent == path:
            return path
        parent = self._as_stored(parent)
        self._source.watch(parent)
        return os.path.join(parent, self._spellings(parent).get(composed(name), name))  # noqa: PTH118


def size_from_photo(
    photo: Path | None, image_id: str, source: Source, hint: str = ""
) -> tuple[int, int] | None:
    """Return the upright width and height, or report why they cannot be read."""
    cause = "It names no photo."
    if photo is not None:
        source.watch(photo)
        try:
            return photo_size(photo)
        except PhotoError as error:
            cause = str(error)
    message = f"its size must come from its photo. {cause} --images names the photos' folder.{hint}"
    source.fault("missing-size", f"image {image_id}", message)
    return None


def with_size(graph: SceneGraph, source: Source) -> SceneGraph:
    """Return the graph with its photo's size if it has none. An unreadable photo is a fault."""
    if graph.width and graph.height:
        return graph
    size = size_from_photo(graph.image, graph.id, source)
    return replace(graph, width=size[0], height=size[1]) if size else graph


def with_size_if_known(graph: SceneGraph, source: Source) -> SceneGraph:
    """Return `with_size`'s result, but report no fault: scoring needs no sizes."""
    return with_size(graph, Source(source.path, watched=source.watched))
