"""The arrays of the original's Visual Genome files, and its splits and filters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from sgg.formats.base import VG_VAL_IMAGES, Source
from sgg.formats.builtin.vg150_side_files import (
    IMAGE_INDEX,
    IndexEntry,
    find_index,
    find_vocabulary,
)
from sgg.formats.records import MAX_OBJECTS
from sgg.structures.errors import DataError
from sgg.structures.graph import Integers

FRAME = 1024  # boxes are stored as if the photo's longer side were this
POOL, TEST = 0, 2  # values of `split`; the pool is validation, then training
VALIDATION_ROWS = "validation_rows"  # our own note, in a file that we wrote
MAX_VALUES = 2**29  # in one dataset; Visual Genome's largest has 11 million

# Arrays may take this many bytes, or this many times the file's. Real ones compress far less.
_FREE_BYTES, _MAX_EXPANSION = 2**28, 100
_RANGES = ("img_to_first_box", "img_to_last_box", "img_to_first_rel", "img_to_last_rel")
_ARRAYS = ("split", "boxes_1024", "labels", "attributes", "relationships", "predicates", *_RANGES)


@dataclass(frozen=True)
class Vg150Row:
    """One image, with ids as they are stored."""

    entry: IndexEntry
    corners: NDArray[Any]  # (N, 4) in the 1024 frame, unclipped
    labels: Integers  # (N,) from 1
    attributes: Integers  # (N, any) from 1, padded with 0
    pairs: Integers  # (E, 2) rows of `corners`
    predicates: Integers  # (E,) from 1


class Vg150Files:
    """The contents of the HDF5 file, the dictionary and the image index.

    Raises:
        DataError: one of the three is missing or damaged, or they do not belong together.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.vocabulary = find_vocabulary(source)
        try:
            with h5py.File(source.path, "r", locking=False) as file:
                self._read(file)
        except (OSError, RuntimeError, KeyError, ValueError, TypeError) as error:
            raise DataError(
                f"{source.path}: is a damaged HDF5 file ({error}). Copy it again."
            ) from error

    def _read(self, file: h5py.File) -> None:
        _check_sizes(file, self.source.path.stat().st_size)
        self.split = _integers(file, "split", None)[:, 0]
        self.boxes = _dataset(file, "boxes_1024", None, 4)  # centre and size
        self.relationships = _integers(file, "relationships", None, 2)
        self.attributes: Integers = np.zeros((len(self.boxes), 0), np.int64)
        if "attributes" in file and file["attributes"].size:
            self.attributes = _integers(file, "attributes", len(self.boxes), None)
        self.index = find_index(self.source, len(self.split))
        self.ranges = np.hstack([_integers(file, name, len(self.split)) for name in _RANGES])
        self.labels = _integers(file, "labels", len(self.boxes))[:, 0]
        self.predicates = _integers(file, "predicates", len(self.relationships))[:, 0]
        noted = file.attrs.get(VALIDATION_ROWS)
        self.validation_rows = None if noted is None else int(noted)

    def rows(self) -> Iterator[Vg150Row]:
        """Yield the images that the source's options choose, in file order."""
        options = self.source.options
        chosen = self._in_split()
        if not options.keep_all:
            boxed, usable = self.ranges[chosen, 0] >= 0, self._usable()[chosen]
            self.source.count("images left out for having no box", (~boxed).sum())
            self.source.count("images left out for having no relation", (boxed & ~usable).sum())
            chosen = chosen[usable]
        rows = filter(None, map(self._row, chosen.tolist()))
        if options.overlapping_only and options.relations and options.split == "train":
            return filter(None, map(self._overlapping, rows))
        return rows

    def _usable(self) -> NDArray[np.bool_]:
        related = (self.ranges[:, 2] >= 0) | (not self.source.options.relations)
        return (self.ranges[:, 0] >= 0) & related

    def _in_split(self) -> Integers:
        split = self.source.options.split
        if split is None:
            return np.arange(len(self.split))
        others = ~np.isin(self.split, (POOL, TEST))
        self.source.count("images in no split, since `split` is neither 0 nor 2", others.sum())
        if split == "test":
            return np.flatnonzero(self.split == TEST)
        pool = np.flatnonzero(self.split == POOL)
        cut = self._validation_cut(pool)
        return pool[:cut] if split == "val" else pool[cut:]

    def _validation_cut(self, pool: Integers) -> int | None:
        """Return how many rows of the pool are for validation; None if both splits share all."""
        options = self.source.options
        held = options.val_images
        if self.validation_rows is not None and held == VG_VAL_IMAGES:
            return self.validation_rows
        if held <= 0:
            return 0 if options.keep_all else None
        # The original counts validation images after it has filtered them.
        usable = np.flatnonzero(self._usable()[pool])
        if held < len(usable):
            return int(usable[held - 1]) + 1
        if options.keep_all:
            if options.split == "train":
                what = f"images kept for training, being too few to spare {held:,} (--val-images)"
                self.source.count(what, len(pool))
            return 0
        if options.split == "train" and len(usable) and held == VG_VAL_IMAGES:
            message = (
                f"has only {len(usable):,} images, too few to spare {held:,} for validation, so "
                "train and val are the same images. DATASETS.VG_VAL_IMAGES, or --val-images, "
                "sets another number."
            )
            self.source.warn("no-validation", "the training pool", message)
            return 0
        if options.split == "train" and len(usable):
            raise DataError(
                f"{self.source.path}: its first {held:,} training images are for validation, and "
                f"it has only {len(usable):,}. Lower DATASETS.VG_VAL_IMAGES, or --val-images."
            )
        return len(pool)

    def _row(self, position: int) -> Vg150Row | None:
        first_box, last_box, first_relation, last_relation = self.ranges[position].tolist()
        boxes = _span(first_box, last_box, len(self.boxes))
        relations = _span(first_relation, last_relation, len(self.predicates))
        if boxes is None or relations is None or last_box - first_box >= MAX_OBJECTS:
            message = (
                f"names boxes {first_box} to {last_box} of {len(self.boxes)}, and relations "
                f"{first_relation} to {last_relation} of {len(self.predicates)}. Give inclusive "
                f"ranges from 0, or -1 for none, with at most {MAX_OBJECTS:,} boxes."
            )
            self._fault(position, "index-out-of-range", "", message)
            return None
        row = Vg150Row(
            self.index[position],
            _corners(self.boxes[boxes]),
            self.labels[boxes],
            self.attributes[boxes] if self.vocabulary.attributes else self.attributes[boxes, :0],
            self.relationships[relations] - first_box,
            self.predicates[relations],
        )
        if not self.vocabulary.attributes:
            unnamed = np.count_nonzero(self.attributes[boxes])
            self.source.count("attributes left out, since the dictionary names none", unnamed)
        return row if self._is_valid(position, row, boxes, relations) else None

    def _is_valid(self, position: int, row: Vg150Row, boxes: slice, relations: slice) -> bool:
        before = len(self.source.faults)
        known, ends = self.vocabulary, self.relationships[relations]
        for noun, name, values, low, high in (
            ("object", "labels", row.labels, 1, len(known.objects)),
            ("object", "attributes", row.attributes, 0, len(known.attributes)),
            ("relation", "predicates", row.predicates, 1, len(known.predicates)),
            ("relation", "relationships", ends, boxes.start, boxes.stop - 1),
        ):
            for at in np.argwhere((values < low) | (values > high)):
                message = f"`{name}` holds {values[tuple(at)]}. Give a number from {low} to {high}."
                self._fault(position, "index-out-of-range", f", {noun} {at[0]}", message)
        stored = self.boxes[boxes]
        valid = (stored[:, :2] >= 0) & (stored[:, 2:] > 0) & (abs(row.corners[:, 2:]) < 2**24)
        for box in np.flatnonzero(~valid.all(axis=1)):
            message = (
                f"`boxes_1024` holds {stored[box].tolist()}. "
                "Give the centre, then a width and a height above 0."
            )
            self._fault(position, "malformed", f", object {box}", message)
        if not (row.entry.width and row.entry.height):
            self._fault(position, "missing-size", "", f"has a side of 0 in {IMAGE_INDEX}. Fix it.")
        return len(self.source.faults) == before

    def _fault(self, position: int, kind: str, place: str, message: str) -> None:
        image_id = self.index[position].image_id
        self.source.fault(kind, f"row {position}, image {image_id}{place}", message)

    def _overlapping(self, row: Vg150Row) -> Vg150Row | None:
        # Corners count as pixels here, so boxes that only touch do overlap.
        kept = (shared_sides(*row.corners[row.pairs.T]) + 1 > 0).all(axis=-1)
        self.source.count("relations left out because their boxes do not overlap", (~kept).sum())
        if not kept.any():
            self.source.count("images left out because no related boxes overlap")
            return None
        return replace(row, pairs=row.pairs[kept], predicates=row.predicates[kept])


def shared_sides(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """Return the width and height that boxes have in common; negative for a gap."""
    return np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])


def _corners(boxes: NDArray[Any]) -> NDArray[Any]:
    # The original computes in the stored type, so an integer file truncates toward zero.
    with np.errstate(all="ignore"):  # what is not finite is reported as a fault
        low = (boxes[:, :2] - boxes[:, 2:] / 2).astype(boxes.dtype)
        return np.concatenate([low, low + boxes[:, 2:]], axis=1)


def _span(first: int, last: int, rows: int) -> slice | None:
    if first < 0 or last == first - 1:  # some scripts write an empty range in place of -1
        return slice(0, 0)
    return slice(first, last + 1) if first <= last < rows else None


def _check_sizes(file: h5py.File, file_bytes: int) -> None:
    """Refuse arrays that would fill the memory. A small file can declare any shape."""
    arrays = {name: file[name] for name in _ARRAYS if isinstance(file.get(name), h5py.Dataset)}
    # A chunk is unpacked whole, however small its array.
    values = {name: max(a.size or 0, math.prod(a.chunks or ())) for name, a in arrays.items()}
    for name in (name for name in values if values[name] > MAX_VALUES):
        raise DataError(
            f"{file.filename}: `{name}` is over the limit of {MAX_VALUES:,} values. Split the data."
        )
    if (needed := 8 * sum(values.values())) > max(_FREE_BYTES, _MAX_EXPANSION * file_bytes):
        name = max(values, key=values.__getitem__)
        raise DataError(
            f"{file.filename}: has {file_bytes:,} bytes, but its arrays would take {needed:,}, "
            f"which is over the limit of {_MAX_EXPANSION} times as many. `{name}` has the shape "
            f"{arrays[name].shape}. Store only the rows that are used."
        )


def _dataset(file: h5py.File, name: str, rows: int | None, columns: int | None) -> NDArray[Any]:
    """Return a matrix of numbers. A single column may be stored as a vector."""
    stored = file.get(name)
    if not isinstance(stored, h5py.Dataset) or stored.dtype.kind not in "iuf" or not stored.shape:
        raise DataError(
            f"{file.filename}: has no array of numbers named `{name}`. "
            "docs/formats.md lists what a VG150 file holds."
        )
    values = stored[()].astype(np.int64 if stored.dtype.kind in "iu" else stored.dtype, copy=False)
    if values.ndim == 1:
        values = values[:, None] if len(values) else values.reshape(0, columns or 1)
    if values.shape != (len(values) if rows is None else rows, columns or values.shape[1]):
        expected = f"({'any' if rows is None else rows}, {columns or 'any'})"
        raise DataError(
            f"{file.filename}: `{name}` has shape {stored.shape}. It must be {expected}."
        )
    return values


def _integers(file: h5py.File, name: str, rows: int | None, columns: int | None = 1) -> Integers:
    """Return a matrix of whole numbers, which may be stored as floats."""
    values = _dataset(file, name, rows, columns)
    if values.dtype.kind == "f" and not ((values == values.round()) & (abs(values) < 2**53)).all():
        raise DataError(f"{file.filename}: `{name}` holds fractions. Store whole numbers in it.")
    return values.astype(np.int64, copy=False)
