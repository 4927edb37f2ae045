"""Finding the image files that annotations name, and reading the sizes that they leave out."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from sgg.formats.base import Source
from sgg.io.image_paths import PHOTO_SUFFIXES
from sgg.io.images import photo_size
from sgg.structures.errors import PhotoError
from sgg.structures.graph import SceneGraph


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


def _photos_in(folder: str) -> list[str]:
    try:
        return list(filter(has_photo_suffix, os.listdir(folder)))  # noqa: PTH208 - for speed
    except (OSError, ValueError):
        return []


def _photos_by_stem(folder: str) -> dict[str, str]:
    """Return a folder's photos by stem, which saves trying each suffix. A .jpg wins."""
    ordered = sorted(_photos_in(folder), key=lambda name: (name.endswith(".jpg"), name))
    return {name.rpartition(".")[0]: name for name in ordered}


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

    def find(self, name: str) -> Path:
        """Return where the photo lies, or else where it should."""
        name = portable(name)
        if not self._named and len(self._folders) == 1:
            return self._in(self._folders[0], name)
        return self._first(self._tails(name)) or self._in(self._folders[0], name)

    def find_any(self, *names: str) -> Path:
        """Return the path of a photo that may have any of these names; the last by default."""
        return self._first(iter(map(portable, names))) or self.find(names[-1])

    def find_by_id(self, image_id: str) -> Path:
        """Return the path of a photo whose name may lack its suffix."""
        if has_photo_suffix(image_id):
            return self.find(image_id)
        for name in self._tails(portable(image_id)):
            for folder in self._folders:
                parent, stem = os.path.split(os.path.join(folder, name))  # noqa: PTH118
                found = self._by_stem(parent).get(stem)
                self._watch(parent, folder, found=found is not None)
                if found:
                    return self._in(parent, found)
        return self._in(self._folders[0], f"{portable(image_id)}.jpg")

    def names(self) -> set[str]:
        """Return the file names of the photos that lie directly in the folders."""
        return {name for folder in self._folders for name in _photos_in(folder)}

    def _tails(self, name: str) -> Iterator[str]:
        # A path from another machine ends in the part that is still true in the named folder.
        parts = name.split("/")
        if self._named:
            yield from ("/".join(parts[start:]) for start in range(len(parts)) if parts[start])
        else:
            yield name

    def _first(self, names: Iterator[str]) -> Path | None:
        for name in names:
            for folder in self._folders:
                path = os.path.join(folder, name)  # noqa: PTH118 - pathlib is 5 times slower
                found = os.path.isfile(path)  # noqa: PTH113
                self._watch(os.path.dirname(path), folder, found=found)  # noqa: PTH120
                if found:
                    return self._in(folder, name)
        return None

    def _watch(self, parent: str, folder: str, *, found: bool) -> None:
        if not (found and folder == self._folders[-1]):
            self._source.watch(parent)

    @staticmethod
    def _in(folder: str, name: str) -> Path:
        return Path(os.path.normpath(os.path.join(folder, name)))  # noqa: PTH118


def size_from_photo(
    photo: Path | None, image_id: str, source: Source, hint: str = ""
) -> tuple[int, int] | None:
    """Return the upright width and height, or report why they cannot be had."""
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
