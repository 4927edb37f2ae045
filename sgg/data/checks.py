"""Everything that is wrong with a data set, found at once."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from sgg.data.box_checks import box_faults, convention_faults, duplicate_objects, relation_faults
from sgg.data.name_checks import (
    KINDS,
    name_counts,
    near_identical,
    unseen_in_training,
    warn_of_spellings,
)
from sgg.data.photo_checks import PhotoInspector, missing_photos, twice
from sgg.formats.reading import GraphSource, undeclared_names
from sgg.formats.source import Fault, Source, raise_faults
from sgg.formats.table import GraphTable
from sgg.structures.errors import list_some
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# Faults that training goes on with, and what it does about each.
_TRAINING_RULES = {
    "no-objects": "images have no object, and teach nothing",
    "empty-box": "boxes are empty inside their photo; training drops them with their relations",
    "box-outside-image": "boxes reach outside their photo; training clips them",
}


def quick_check(table: GraphTable, *, name: str, need_photos: bool) -> None:
    """Raise every fault that would stop a run, and warn of the others. No photo is decoded."""
    faults = [*convention_faults(table, name), *box_faults(table, name), *_bare_images(table, name)]
    if need_photos:
        faults.extend(missing_photos(table, name))
    for kind, rule in _TRAINING_RULES.items():
        if records := [fault.record for fault in faults if fault.kind == kind]:
            logger.warning("%s: %d %s: %s", name, len(records), rule, list_some(records, 20, "; "))
    warn_of_spellings(table, name)
    for guess in (fault for fault in faults if fault.kind == "box-convention"):
        logger.warning("%s", guess)
    raise_faults([f for f in faults if f.kind not in (*_TRAINING_RULES, "box-convention")])


def _bare_images(table: GraphTable, file: str) -> Iterator[Fault]:
    for position in np.flatnonzero(table.counts("boxes") == 0):
        record = f"image {table.ids[position]}"
        yield Fault("no-objects", file, record, "has no object. Annotate it, or leave it out.")


@dataclass(frozen=True)
class Findings:
    images: int
    faults: list[Fault]
    warnings: list[Fault]  # what is often right


_OFTEN_RIGHT = ("no-objects", "similar-names")


def full_check(
    splits: Mapping[str, GraphSource], *, photos: bool, vocabulary: Vocabulary | None = None
) -> Findings:
    """Read each split to its end, decode its photos if asked to, and compare the splits."""
    first = next(iter(splits.values()))
    inspector = PhotoInspector(upright=first.format_name != "vg150")
    found: list[Fault] = []
    tables: dict[str, GraphTable] = {}
    for split, source in splits.items():
        file = str(source.path)
        table, reading = source.read_lenient(sized=photos)
        found += reading.faults
        found += _annotation_faults(table, reading, vocabulary)
        if photos:
            found += inspector.faults(table, file, split)
        for earlier, other in tables.items():
            found += _shared_images(table, other, file, (split, earlier), photos_compared=photos)
        if len(tables.get("train", ())):
            found += unseen_in_training(tables["train"], table, file, split)
        tables[split] = table
    for column, noun in KINDS.items():
        counts = sum((name_counts(table, column) for table in tables.values()), Counter[str]())
        found += near_identical(counts, noun, str(first.path))
    found = list(dict.fromkeys(found))  # a file of several splits is read for each of them
    return Findings(
        images=sum(map(len, tables.values())),
        faults=[fault for fault in found if fault.kind not in _OFTEN_RIGHT],
        warnings=[fault for fault in found if fault.kind in _OFTEN_RIGHT],
    )


def _annotation_faults(
    table: GraphTable, reading: Source, vocabulary: Vocabulary | None
) -> Iterator[Fault]:
    file = str(reading.path)
    yield from convention_faults(table, file)
    # The reader has reported the boxes that are not finite.
    yield from (fault for fault in box_faults(table, file) if fault.kind != "non-finite-box")
    yield from _bare_images(table, file)
    yield from duplicate_objects(table, file)
    yield from relation_faults(table, file, reading.relation_rows)
    if vocabulary:
        for graph in table:
            yield from undeclared_names(graph, vocabulary, file)


def _shared_images(
    table: GraphTable,
    other: GraphTable,
    file: str,
    splits: tuple[str, str],
    *,
    photos_compared: bool,
) -> Iterator[Fault]:
    """Find by their paths, or else their ids, the photos that were not compared by content."""
    known = {photo or name: name for name, photo in zip(other.ids, other.photos(), strict=True)}
    for image_id, photo in zip(table.ids, table.photos(), strict=True):
        if (photo or image_id) in known and not (photos_compared and photo and photo.is_file()):
            message = twice(*splits, known[photo or image_id])
            yield Fault("photo-in-two-splits", file, f"image {image_id}", message)
