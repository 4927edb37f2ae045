"""Joining the images of two sources by id, and checking that they agree in what else they say."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from sgg.formats.base import Source
from sgg.formats.image_files import composed, have_same_content
from sgg.io.image_paths import PHOTO_SUFFIXES
from sgg.structures.graph import SceneGraph

logger = logging.getLogger(__name__)

Photo = Path | str | None
Sides = Sequence[int | None]  # width and height, where known

_ROUNDING_PIXELS = 2


class ImageIndex:
    """The rows of a source's images, by id and by photo. Ids may repeat.

    Ids join in either Unicode form. They are stored as written, since digests cover them.
    """

    def __init__(self, ids: Sequence[str], photos: Iterable[Photo]) -> None:
        self._ids, self._photos = ids, [photo and os.fspath(photo) for photo in photos]
        self._by_id: dict[str, list[int]] = {}
        for row, image_id in enumerate(ids):
            self._by_id.setdefault(composed(image_id), []).append(row)

    def with_id(self, image_id: str) -> list[int]:
        """Return the rows with this id; only those in the same Unicode form, if there are any."""
        rows = self._by_id.get(composed(image_id), [])
        return (rows[1:] and [row for row in rows if self._ids[row] == image_id]) or rows

    def with_path(self, photo: Path | str) -> list[int]:
        """Return the rows whose photos share the longest end of their path with `photo`."""
        return next(filter(None, map(self._by_tail.get, _tails(photo))), [])

    def with_file(self, photo: Photo) -> list[int]:
        """Return the rows whose photo is this very file."""
        return self._by_file.get(composed(os.path.realpath(photo)), []) if photo else []

    def find(self, image_id: str, photo: Photo) -> list[int]:
        """Return the rows that may be this image. If file and id disagree, the file wins."""
        rows = self.with_id(image_id)
        if not photo or (len(rows) == 1 and self._photos[rows[0]] == os.fspath(photo)):
            return rows
        same_file = self.with_file(photo)
        if both := [row for row in rows if row in same_file]:
            return both
        alike = rows[1:] and [row for row in rows if self.agrees(row, photo)]
        return same_file[-1:] or alike or rows

    def agrees(self, row: int, photo: Photo) -> bool:
        """Return whether `photo` may be the row's: the same file, a copy, or the same name."""
        own, other = self._photos[row], os.fspath(photo or "")
        if not own or other in ("", own):
            return True
        is_copy = have_same_content(own, other)
        if is_copy or _bare_name(own) != _bare_name(other):
            return bool(is_copy)
        if is_copy is False and Path(own).suffix == Path(other).suffix:
            return False
        return row in (self.with_path(other) or [row])

    def photo(self, row: int) -> Photo:
        return self._photos[row]

    @cached_property
    def _by_tail(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, photo in enumerate(self._photos):
            for tail in _tails(photo) if photo else ():
                rows[tail].append(row)
        return rows

    @cached_property
    def _by_file(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, photo in enumerate(self._photos):
            if photo:
                rows[composed(os.path.realpath(photo))].append(row)
        return rows


def _tails(photo: Path | str) -> Iterator[str]:
    """Yield a/b/c.jpg, b/c.jpg and c.jpg."""
    parts = composed(os.fspath(photo)).replace("\\", "/").split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _bare_name(photo: str) -> str:
    """Return a photo's name without its folder and suffixes. VG150 files may add a second one."""
    name = composed(photo).replace("\\", "/").rpartition("/")[2].casefold()
    while (parts := name.rpartition("."))[0] and f".{parts[2]}" in PHOTO_SUFFIXES:
        name = parts[0]
    return name


@dataclass(frozen=True)
class JoinCheck:
    """Compares joined images, and then warns once of each kind of disagreement.

    Args:
        index: the images of one source.
        name: what messages call that source.
        other: what they call the source that is joined to it.
    """

    index: ImageIndex
    name: str
    other: str
    _found: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list), init=False)

    def photos(self, image_id: str, row: int, photo: Photo) -> None:
        """Note whether the other source's image has the photo of the row that it is joined to."""
        if not self.index.agrees(row, photo):
            self._note("photo", image_id, self.index.photo(row), photo)

    def shapes(self, image_id: str, size: Sides, other: Sides) -> None:
        """Note whether one size is the other resized."""
        (width, height), (other_width, other_height) = size, other
        if width and height and other_width and other_height:
            slack = _ROUNDING_PIXELS * max(width, height, other_width, other_height)
            if abs(width * other_height - height * other_width) > slack:
                self._note("shape", image_id, *(f"{w} by {h}" for w, h in (size, other)))

    def warn(self) -> None:
        for first, *others in self._found.values():
            logger.warning(
                "%s (images like this: %s). Check that both are of the same images and split.",
                *(first, f"{len(others) + 1:,}"),
            )

    def _note(self, what: str, image_id: str, own: object, other: object) -> None:
        self._found[what].append(
            f"{self.other}: image {image_id}: its {what} is {other}, but {own} in {self.name}"
        )


def id_in_split(split: str, image_id: str) -> str:
    """Return the id, among all splits, of an image whose own id an earlier split has too."""
    return f"{split}/{image_id}"


def joined_splits(
    splits: Mapping[str, Iterable[SceneGraph]], source: Source
) -> Iterator[SceneGraph]:
    """Yield the graphs of all splits. Each split may number its images anew, as Roboflow's do."""
    earlier: dict[str, Photo] = {}
    for split, graphs in splits.items():
        own: dict[str, Photo] = {}
        for graph in graphs:
            photo = own[graph.id] = graph.image and str(graph.image)
            # With one photo it is one image, and stays a repeated id.
            if earlier.get(graph.id, photo) != photo:
                source.count("images named SPLIT/ID, since an earlier split has their id")
                graph = replace(graph, id=id_in_split(split, graph.id))
            yield graph
        earlier = own | earlier
