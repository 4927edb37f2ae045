"""Crops with identities, from Market-1501's layout, a folder for each identity, or tracks."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sgg.data.transforms import cut_crop
from sgg.io.hashing import json_digest
from sgg.io.image_paths import find_photos
from sgg.io.images import open_photo
from sgg.structures.batch import Size
from sgg.structures.errors import DataError
from sgg.structures.graph import Integers, Names

logger = logging.getLogger(__name__)

_MARKET_NAME = re.compile(r"(-1|\d+)_c(\d+)[s_.]")  # 0002_c1s1_000451_03.jpg: person 2, camera 1
_JUNK, _DISTRACTOR = "-1", "0000"
_SPLIT_FOLDERS = {
    "train": ("bounding_box_train", "train"),
    "val": ("val",),
    "query": ("query",),
    "gallery": ("bounding_box_test", "gallery", "test"),
}
_SPLIT_FOLDER_NAMES = {name for names in _SPLIT_FOLDERS.values() for name in names}


class Crop(NamedTuple):
    """One row of `Crops`."""

    id: str  # the same wherever the data lies
    file: str
    box: tuple[float, ...] | None  # None is the whole file
    name: str  # the name of its identity, or "" for none
    camera: float  # two crops have the same camera if these differ by less than 1
    is_query: bool = True
    in_gallery: bool = True
    is_cut: bool = False  # whether the file holds just the box already


@dataclass(frozen=True, eq=False)
class Crops:
    """A column for each field of `Crop`."""

    ids: Names
    files: Names
    boxes: NDArray[np.object_]
    names: Names
    cameras: NDArray[np.float64]
    is_query: NDArray[np.bool_]
    in_gallery: NDArray[np.bool_]
    is_cut: NDArray[np.bool_]

    @classmethod
    def of(cls, crops: Iterable[Crop]) -> "Crops":
        rows, types = list(crops), (object, object, object, object, float, bool, bool, bool)
        return cls(*(np.fromiter((row[n] for row in rows), t) for n, t in enumerate(types)))

    @classmethod
    def joined(cls, parts: Sequence["Crops"]) -> "Crops":
        return cls(*map(np.concatenate, zip(*(part._columns() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, rows: NDArray[Any]) -> "Crops":
        return Crops(*(column[rows] for column in self._columns()))

    @cached_property
    def identity_names(self) -> list[str]:
        """The names that occur, sorted."""
        return sorted(set(self.names) - {""})

    @cached_property
    def identities(self) -> Integers:
        """(N,) each crop's position in `identity_names`, or -1."""
        numbers = {name: number for number, name in enumerate(self.identity_names)}
        return np.fromiter((numbers.get(name, -1) for name in self.names), np.int64)

    def digest(self) -> str:
        """Return a hash of the ids, boxes and identities, wherever the files lie."""
        return json_digest([column.tolist() for column in (self.ids, self.boxes, self.names)])

    def open(self, row: int, size: Size) -> Image.Image:
        box = None if self.is_cut[row] else self.boxes[row]
        return cut_crop(open_photo(Path(self.files[row])), box, size)

    def _columns(self) -> list[NDArray[Any]]:
        return [getattr(self, each.name) for each in fields(self)]


def split_folder(folder: Path, split: str) -> Path | None:
    """Return the subfolder of the train, val, query or gallery crops, if there is one."""
    return next(filter(Path.is_dir, (folder / name for name in _SPLIT_FOLDERS[split])), None)


def has_split_folders(source: Path) -> bool:
    """Return whether a source has its own subfolders for training and testing."""
    return any(split_folder(source, split) for split in _SPLIT_FOLDERS)


def read_crop_folder(folder: Path, split: str) -> Crops:
    """Return the crops of the split train, val or test, or all if the folder has no splits.

    Raises:
        DataError: if it lacks that split, or holds no image.
    """
    # A crop whose name tells no camera gets one of its own.
    crops_below = partial(_crops_below, training=split == "train", new_cameras=count(-1, -1))
    if not has_split_folders(folder):
        return Crops.of(crops_below(folder))
    wanted = "gallery" if split == "test" else split
    if not (own := split_folder(folder, wanted)):
        raise DataError(
            f"{folder}: has no {' or '.join(_SPLIT_FOLDERS[wanted])} folder for its {split} split. "
            "Add one, or name the folder of the crops itself."
        )
    gallery = crops_below(own)
    if split != "test" or not (queries := split_folder(folder, "query")):
        return Crops.of(gallery)
    asked = [crop._replace(in_gallery=False) for crop in crops_below(queries)]
    return Crops.of([*asked, *(crop._replace(is_query=False) for crop in gallery)])


def _crops_below(folder: Path, training: bool, new_cameras: Iterator[int]) -> Iterator[Crop]:
    found, left_out = find_photos([folder]), 0
    for file in found.strays:
        if file.name.endswith((".jsonl", ".jsonl.gz")):
            raise DataError(
                f"{folder}: holds the graph file {file.name}, so it is no folder of crops. Name "
                "that file, or move it away."
            )
    if not found.photos:
        raise DataError(f"{folder}: holds no images. Name a folder of crops, or a graph file.")
    for crop_id, file in found.photos.items():
        *parents, base = crop_id.split("/")
        if len(parents) > 1 and parents[1] in _SPLIT_FOLDER_NAMES:
            raise DataError(f"{folder}: holds a whole data set. Name {folder / parents[0]}.")
        market = _MARKET_NAME.match(base)
        person = market[1] if market else ""
        if person == _JUNK or (person == _DISTRACTOR and training):
            left_out += 1
            continue
        name = "" if person == _DISTRACTOR else parents[0] if parents else person
        camera = int(market[2]) if market else next(new_cameras)
        yield Crop(crop_id, str(file), None, name, camera)
    if left_out:
        what = f"person {_JUNK}" + f" or {_DISTRACTOR}" * training
        logger.info("%s: left out %d crops of %s, as Market-1501 does.", folder, left_out, what)
