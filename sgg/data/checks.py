"""Checks of a data set's boxes, relations, class names and images, for `sgg data check`."""

import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from sgg.formats.api import GraphSource, undeclared_names
from sgg.formats.base import Fault, Source, raise_faults
from sgg.formats.repeated_keys import repeated_keys
from sgg.formats.table import GraphTable
from sgg.io.hashing import file_digest
from sgg.io.images import open_photo, photo_size
from sgg.io.prefetch import work_ahead
from sgg.structures.batch import Size
from sgg.structures.boxes import is_empty
from sgg.structures.errors import PhotoError, list_some
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_TOLERANCE = 0.5  # pixels by which a box may pass the photo's edge, for rounding
_MAX_GIVEN_BOXES = 500  # the limit of `sgg predict --boxes`, whose package this one may not import


def box_faults(table: GraphTable, file: str) -> Iterator[Fault]:
    """Yield at most one fault for each box."""
    boxes, sizes = table.column("boxes"), _sizes_by_box(table)
    finite = np.isfinite(boxes).all(axis=1)
    inverted = (boxes[:, 2:] < boxes[:, :2]).any(axis=1)
    empty = is_empty(np.clip(boxes, 0, sizes - 1))
    outside = ((boxes < -_TOLERANCE) | (boxes > sizes + _TOLERANCE)).any(axis=1)
    unreported = np.ones(len(boxes), bool)
    for kind, found, cause in (
        ("non-finite-box", ~finite, "is not finite. Give four numbers."),
        ("inverted-box", inverted, "is inverted. Give x1, y1, x2, y2, with the top left first."),
        ("empty-box", empty, "has no area inside the photo{size}. Correct it, or remove it."),
        ("box-outside-image", outside, "reaches outside the photo{size}. Check it."),
    ):
        for at, record in _records(table, "boxes", found & unreported):
            size = f" of {sizes[at, 0]:g} × {sizes[at, 1]:g}" if np.isfinite(sizes[at, 0]) else ""
            corners = ", ".join(f"{corner:g}" for corner in boxes[at])
            yield Fault(kind, file, record, f"box [{corners}] {cause.format(size=size)}")
        unreported &= ~found


def convention_faults(table: GraphTable, file: str) -> Iterator[Fault]:
    """Yield a fault if the boxes as a whole fit another convention, such as xywh."""
    boxes, sizes = table.column("boxes"), _sizes_by_box(table)
    if not len(boxes):
        return

    def invalid_share(corners: NDArray[np.float32]) -> float:
        inside = ((corners >= -_TOLERANCE) & (corners <= sizes + _TOLERANCE)).all(axis=1)
        return 1 - (inside & (corners[:, 2:] >= corners[:, :2]).all(axis=1)).mean()

    start, side = boxes[:, :2], boxes[:, 2:]
    with np.errstate(all="ignore"):
        readings = {
            "x, y, width, height": np.hstack([start, start + side]),
            "centre x, centre y, width, height": np.hstack([start - side / 2, start + side / 2]),
            "y1, x1, y2, x2": boxes[:, [1, 0, 3, 2]],
            "x1, x2, y1, y2": boxes[:, [0, 2, 1, 3]],
            "y1, y2, x1, x2": boxes[:, [2, 0, 3, 1]],
        }
    likeliest = min(readings, key=lambda name: invalid_share(readings[name]))
    if (abs(boxes) <= 1.01).all():
        kind, likeliest = "boxes-in-fractions", "fractions of the photo's size"
    elif (
        invalid_share(boxes) >= 0.1
        and invalid_share(readings[likeliest]) <= invalid_share(boxes) / 4
    ):
        kind = "box-convention"
    else:
        return
    message = f"the boxes look like {likeliest}. Give x1, y1, x2, y2 in pixels."
    yield Fault(kind, file, "all images", message)


def duplicate_objects(table: GraphTable, file: str) -> Iterator[Fault]:
    """Yield a fault for each object that repeats another's label and box."""
    labels = table.column("labels")
    for at, record in _records(table, "boxes", _repeats(table, "boxes", "labels")):
        label = table.vocabulary.objects[labels[at]]
        yield Fault(
            "duplicate-object", file, record, f"repeats a {label!r} and its box. Merge them."
        )


def relation_faults(
    table: GraphTable, file: str, rows_in_file: Mapping[str, Sequence[int]]
) -> Iterator[Fault]:
    """Yield a fault for each self-relation and each repeated relation."""
    pairs, triplets = table.column("pairs"), table.triplet_positions()
    labels, predicates = table.vocabulary.objects, table.vocabulary.predicates
    for kind, found, cause in (
        ("self-relation", pairs[:, 0] == pairs[:, 1], "relates an object to itself. Correct it."),
        ("duplicate-relation", _repeats(table, "pairs", "predicates"), "is a repeat. Remove it."),
    ):
        for at, record in _records(table, "pairs", found, rows_in_file):
            subject, predicate, target = triplets[at]
            triplet = f"{labels[subject]} {predicates[predicate]} {labels[target]}"
            yield Fault(kind, file, record, f"{triplet!r} {cause}")


def _repeats(table: GraphTable, column: str, names: str) -> NDArray[np.bool_]:
    """Return which rows equal an earlier one of the same image, with the same name."""
    rows = np.column_stack([table.images_of(column), table.column(column), table.column(names)])
    repeats = np.ones(len(rows), bool)
    repeats[np.unique(rows, axis=0, return_index=True)[1]] = False
    return repeats


def _sizes_by_box(table: GraphTable) -> NDArray[np.float32]:
    """Return (boxes, 4) width, height, width, height; infinite where unknown."""
    known = (table.sizes > 0).all(axis=1, keepdims=True)
    sizes = np.where(known, table.sizes, np.inf).astype(np.float32)
    return np.tile(sizes, 2)[table.images_of("boxes")]


def _records(
    table: GraphTable,
    column: str,
    found: NDArray[np.bool_],
    rows_in_file: Mapping[str, Sequence[int]] | None = None,
) -> Iterator[tuple[int, str]]:
    """Yield each found row of a column with its name, such as "image 7, object 2"."""
    counts, images = table.counts(column), table.images_of(column)
    starts = counts.cumsum() - counts
    noun = "object" if column == "boxes" else "relation"
    for at in np.flatnonzero(found).tolist():
        image_id, row = table.ids[images[at]], at - starts[images[at]]
        if rows_in_file and (rows := rows_in_file.get(image_id, ()))[row:]:
            row = rows[row]
        yield at, f"image {image_id}, {noun} {row}"


_NOUNS = {"labels": "label", "predicates": "predicate"}
_MERGE_HINT = "Merge them with `sgg data convert --rename`"
_TYPO_LENGTHS = range(5, 40)  # shorter words are one letter apart by chance


def near_identical(counts: Mapping[str, int], noun: str, file: str) -> Iterator[Fault]:
    """Yield a fault for each name that looks like another spelling of a commoner one."""

    def fault(kind: str, name: str, usual: str, how: str) -> Fault:
        message = f"{how} {usual!r} ({counts[name]:,} and {counts[usual]:,} uses). {_MERGE_HINT}"
        return Fault(kind, file, f"{noun} {name!r}", f"{message}, if they are one class.")

    spellings = _spellings(counts)
    for usual, *others in spellings.values():
        for name in others:
            yield fault("near-identical-names", name, usual, "is another spelling of")
    for longer, (name, *_) in spellings.items():
        for shorter in sorted(_one_typo_from(longer) & spellings.keys()):
            rare, usual = sorted((name, spellings[shorter][0]), key=lambda n: (counts[n], n))
            if longer == f"{shorter}s" or counts[rare] <= min(2, counts[usual] / 2):
                yield fault("similar-names", rare, usual, "is one letter from")


def warn_of_spellings(table: GraphTable, name: str) -> None:
    """Warn of names that differ only in case, accents or spacing, as each is a class."""
    for column, noun in _NOUNS.items():
        groups = _spellings(table.name_counts(column)).values()
        if found := [" and ".join(map(repr, group)) for group in groups if group[1:]]:
            listed = list_some(found, separator="; ")
            logger.warning(
                "%s: each spelling is a %s of its own: %s. %s.", name, noun, listed, _MERGE_HINT
            )


def _spellings(counts: Mapping[str, int]) -> dict[str, list[str]]:
    """Return groups of names that differ only in case, accents or spacing, commonest first."""
    spellings = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spellings[_folded(name)].append(name)
    return spellings


def _folded(name: str) -> str:
    return re.sub(r"[\u0300-\u036f\s_.-]", "", unicodedata.normalize("NFKD", name).casefold())


def _one_typo_from(word: str) -> set[str]:
    """Return a word's singular, and the word with a letter dropped or two swapped."""
    near = {word.removesuffix("s")}
    for at in range(len(word)) if len(word) in _TYPO_LENGTHS else ():
        near.add(word[:at] + word[at + 1 :])
        near.add(min(word, word[:at] + word[at : at + 2][::-1] + word[at + 2 :]))
    return near - {word}


def unseen_in_training(
    train: GraphTable, table: GraphTable, file: str, split: str
) -> Iterator[Fault]:
    """Yield a fault for each label and predicate of a split that training lacks."""
    for column, noun in _NOUNS.items():
        seen, counts = train.name_counts(column), table.name_counts(column)
        listed = table.vocabulary.names_of(column)
        positions, first_rows = np.unique(table.column(column), return_index=True)
        for position, image in zip(positions, table.images_of(column)[first_rows], strict=True):
            if (name := listed[position]) not in seen:
                message = (
                    f"{noun} {name!r} is used {counts[name]:,}× in {split} and never in train. "
                    "Give it training examples, or rename it."
                )
                yield Fault("unseen-in-training", file, f"image {table.ids[image]}", message)


def missing_photos(table: GraphTable, file: str) -> Iterator[Fault]:
    """Yield a fault for each image whose photo is not named or does not exist."""
    for image_id, photo in zip(table.ids, table.photos(), strict=True):
        if photo is None:
            message = "names no photo. Give its path as `image`, or the folder with --images."
        elif not os.path.isfile(photo):  # noqa: PTH113 - pathlib raises on a long name
            message = f"its photo {photo} is missing. Put it there, or correct the path."
        else:
            continue
        yield Fault("missing-photo", file, f"image {image_id}", message)


class PhotoInspector:
    """Decodes every photo of each split, to find damage, wrong sizes and duplicates."""

    def __init__(self, *, upright: bool) -> None:
        self._upright = upright
        self._first_use: dict[bytes, tuple[str, str]] = {}

    def faults(self, table: GraphTable, file: str, split: str) -> Iterator[Fault]:
        yield from missing_photos(table, file)
        sizes = (tuple(size) for size in table.sizes.tolist())
        images = zip(table.ids, table.photos(), sizes, strict=True)
        present: list[Any] = [row for row in images if os.path.isfile(row[1] or "")]  # noqa: PTH113
        # Pillow decodes without the GIL.
        ahead = work_ahead(lambda image: self._inspect(*image[1:]), present, threads=8)
        shown = tqdm(ahead, split, len(present), leave=False, disable=None, unit="photo")
        for (image_id, *_), inspection in shown:
            record = f"image {image_id}"
            try:
                digest, wrong_size = inspection.result()
            except PhotoError as error:
                yield Fault("unreadable-photo", file, record, str(error))
                continue
            if wrong_size:
                yield Fault("wrong-size", file, record, wrong_size)
            first_split, first_id = self._first_use.setdefault(digest, (split, image_id))
            if first_split != split:
                yield _in_two_splits(file, (split, image_id), (first_split, first_id))
            elif first_id != image_id:
                message = f"has the same photo as image {first_id}. Merge the two."
                yield Fault("duplicate-photo", file, record, message)

    def _inspect(self, photo: Path, recorded: Size) -> tuple[bytes, str | None]:
        """Decode a photo, and return its digest and what is wrong with its recorded size."""
        size = open_photo(photo, upright=self._upright).size
        digest = bytes.fromhex(file_digest(photo))
        if not all(recorded) or recorded == size:
            return digest, None
        hint = "Correct the size, and check that the boxes were drawn on this copy."
        if recorded == photo_size(photo, upright=not self._upright):
            frame = "upright" if self._upright else "stored, unrotated"
            hint = f"Its EXIF rotation explains that. Give size and boxes for the {frame} photo."
        sides = "{} × {}".format
        return digest, f"is {sides(*recorded)}, but {photo} is {sides(*size)}. {hint}"


def _in_two_splits(file: str, use: tuple[str, str], first: tuple[str, str]) -> Fault:
    """Return the fault of a photo that is used twice. Each use is a split and an image's id."""
    message = f"is in {use[0]}, and its photo is image {first[1]} of {first[0]}. Keep it in one."
    return Fault("photo-in-two-splits", file, f"image {use[1]}", message)


# Faults that training tolerates, and what it does about each.
_TRAINING_RULES = {
    "no-objects": "images have no object, and teach nothing",
    "empty-box": "boxes are empty inside their photo; training drops them with their relations",
    "box-outside-image": "boxes reach outside their photo; training clips them",
}


def quick_check(table: GraphTable, *, name: str, need_photos: bool) -> None:
    """Check a data set before training, without decoding a photo. Minor faults are logged.

    Args:
        table: the data set.
        name: what messages call it.
        need_photos: whether a missing photo is a fault.

    Raises:
        DataError: there are faults that would stop the run. The message lists them.
    """
    faults = [
        *convention_faults(table, name),
        *box_faults(table, name),
        *_empty_images(table, name),
    ]
    if need_photos:
        faults.extend(missing_photos(table, name))
    for kind, rule in _TRAINING_RULES.items():
        if records := [fault.record for fault in faults if fault.kind == kind]:
            logger.warning("%s: %d %s: %s", name, len(records), rule, list_some(records, 20, "; "))
    warn_of_spellings(table, name)
    for suspect in (fault for fault in faults if fault.kind == "box-convention"):
        logger.warning("%s", suspect)
    raise_faults([f for f in faults if f.kind not in (*_TRAINING_RULES, "box-convention")])


def _empty_images(table: GraphTable, file: str) -> Iterator[Fault]:
    for position in np.flatnonzero(table.counts("boxes") == 0):
        record = f"image {table.ids[position]}"
        yield Fault("no-objects", file, record, "has no object. Annotate it, or leave it out.")


def _crowded_images(table: GraphTable, file: str) -> Iterator[Fault]:
    counts = table.counts("boxes")
    for position in np.flatnonzero(counts > _MAX_GIVEN_BOXES):
        message = (
            f"has {counts[position]:,} objects, and `sgg predict --boxes` takes at most "
            f"{_MAX_GIVEN_BOXES}. For that command, give fewer."
        )
        yield Fault("many-objects", file, f"image {table.ids[position]}", message)


@dataclass(frozen=True)
class Findings:
    """The result of `full_check`."""

    images: int
    faults: list[Fault]
    warnings: list[Fault]  # findings that are often no mistake


_WARNINGS = ("no-objects", "many-objects", "similar-names")


def full_check(
    splits: Mapping[str, GraphSource], *, photos: bool, vocabulary: Vocabulary | None = None
) -> Findings:
    """Read each split to its end, check it, and compare the splits.

    Args:
        splits: the data, by the name of its split.
        photos: whether to decode every photo.
        vocabulary: if given, a name outside it is a fault.

    Returns:
        The number of images, and all faults and warnings.

    Raises:
        DataError: a file as a whole is unreadable.
    """
    first = next(iter(splits.values()))
    inspector = PhotoInspector(upright=first.format_name != "vg150")
    found: list[Fault] = []
    warned: list[Fault] = []
    tables: dict[str, GraphTable] = {}
    for split, source in splits.items():
        file = str(source.path)
        table, reading = source.read_lenient(sized=photos)
        found += reading.faults
        warned += reading.warnings.values()
        found += _annotation_faults(table, reading, vocabulary)
        if photos:
            found += inspector.faults(table, file, split)
        for earlier, other in tables.items():
            for image_id, first_id in _shared_images(table, other, photos_compared=photos):
                found.append(_in_two_splits(file, (split, image_id), (earlier, first_id)))
        if len(tables.get("train", ())):
            found += unseen_in_training(tables["train"], table, file, split)
        tables[split] = table
    for column, noun in _NOUNS.items():
        counts = sum((table.name_counts(column) for table in tables.values()), Counter[str]())
        found += near_identical(counts, noun, str(first.path))
    found = list(dict.fromkeys(found))  # a file of several splits is read for each of them
    return Findings(
        images=sum(map(len, tables.values())),
        faults=[fault for fault in found if fault.kind not in _WARNINGS],
        warnings=[*dict.fromkeys(warned), *(f for f in found if f.kind in _WARNINGS)],
    )


def _annotation_faults(
    table: GraphTable, reading: Source, vocabulary: Vocabulary | None
) -> Iterator[Fault]:
    file = str(reading.path)
    yield from repeated_keys(reading)
    yield from convention_faults(table, file)
    # The reader has reported the boxes that are not finite.
    yield from (fault for fault in box_faults(table, file) if fault.kind != "non-finite-box")
    yield from _empty_images(table, file)
    yield from _crowded_images(table, file)
    yield from duplicate_objects(table, file)
    yield from relation_faults(table, file, reading.relation_rows)
    if vocabulary:
        for graph in table:
            yield from undeclared_names(graph, vocabulary, file)


def _shared_images(
    table: GraphTable, other: GraphTable, *, photos_compared: bool
) -> Iterator[tuple[str, str]]:
    """Yield both ids of each image in both tables, by path or id, unless its photo was compared."""
    known = {photo or name: name for name, photo in zip(other.ids, other.photos(), strict=True)}
    for image_id, photo in zip(table.ids, table.photos(), strict=True):
        if (photo or image_id) in known and not (photos_compared and photo and photo.is_file()):
            yield image_id, known[photo or image_id]
