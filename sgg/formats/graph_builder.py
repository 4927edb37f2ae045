"""Assembling an image's graph from a file that names its objects by keys of its own."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from sgg.formats.base import Source
from sgg.formats.image_files import with_size_if_known
from sgg.formats.records import (
    UNLISTED,
    ImageRecord,
    ObjectRecord,
    RelationRecord,
    clean_name,
    to_graph,
)
from sgg.formats.vocabulary_file import without_background
from sgg.io.text import decode_json
from sgg.structures.graph import Box, Crowd, Id, SceneGraph
from sgg.structures.vocabulary import Vocabulary

NameTable = Mapping[Any, str] | Sequence[str]  # a class's number, or its id, to its name


class GraphBuilder:
    """Collects one image's objects under the file's own keys, and the relations among them."""

    def __init__(
        self, source: Source, image_id: Id, width: int | None = None, height: int | None = None
    ) -> None:
        self.source = source
        self.record = ImageRecord(image_id, width=width, height=height)
        self._positions: dict[Hashable, int] = {}
        self._crowds: dict[Hashable, Crowd] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._positions

    def __getitem__(self, key: Hashable) -> ObjectRecord:
        return self.record.objects[self._positions[key]]

    def add(self, key: Hashable, entry: ObjectRecord) -> None:
        """Add an object under a key. A repeated key is a fault."""
        self._require_new(key)
        self._positions[key] = len(self.record.objects)
        self.record.objects.append(entry)

    def add_crowd(self, key: Hashable, label: str, box: Box) -> None:
        """Add a crowd region. It is not an object, so a relation to its key is left out."""
        self._require_new(key)
        if not all(map(math.isfinite, box)):
            self.fault("non-finite-box", f"crowd {key}", f"box is {box}. Give four finite numbers.")
        if not clean_name(label):
            self.fault("malformed", f"crowd {key}", "label is empty. Give it a name.")
        self._crowds[key] = Crowd(label=clean_name(label), box=box)
        self.source.count("crowd regions, which training leaves out and mAP ignores")

    def _require_new(self, key: Hashable) -> None:
        if key in self._positions or key in self._crowds:
            self.fault("duplicate-id", f"object {key}", "occurs twice. Give each its own id.")

    def merge(self, label: str, box: Box) -> Hashable:
        """Add an object that has no key, unless it is there already. Return a key for it."""
        if (label, box) not in self:
            self.add((label, box), ObjectRecord(label, box))
        return label, box

    def relate(
        self,
        subject: Hashable,
        predicate: str,
        target: Hashable,
        score: float | None = None,
        rank: int | None = None,
    ) -> None:
        """Add a relation between two objects' keys. An unknown key is a fault."""
        if subject in self._crowds or target in self._crowds:
            return self.source.count("relations left out for joining a crowd region")
        for end, key in (("subject", subject), ("object", target)):
            if key not in self:
                message = (
                    f"{end} is {key}, which is none of the image's {len(self._positions)} "
                    "objects. Correct it, or remove the relation."
                )
                return self.fault("index-out-of-range", f"relation {predicate!r}", message)
        positions = self._positions
        return self.record.relations.append(
            RelationRecord(positions[subject], predicate, positions[target], score, rank)
        )

    def name(self, table: NameTable, number: Any, field: str, place: str) -> str:
        """Return a class's name. An unlisted number is a fault, and is kept as the name."""
        if number in (table if isinstance(table, Mapping) else range(len(table))):
            return table[number]
        message = f"{field} is {number}, which is none of the {len(table)} listed. Correct it."
        self.fault("index-out-of-range", place, message)
        return f"{UNLISTED}{number}"

    def fault(self, kind: str, place: str, message: str) -> None:
        self.source.fault(kind, f"image {self.record.id}, {place}", message)

    def graph(self, photo: Path | None) -> SceneGraph:
        """Return the checked graph, with the photo's size if the file gave none."""
        graph = to_graph(self.record, self.source, photo=photo)
        if self._crowds:
            graph = replace(graph, crowds=list(self._crowds.values()))
        return with_size_if_known(graph, self.source)


def decode_entry(raw: msgspec.Raw, cls: Any, source: Source, record: str) -> Any:
    """Return one entry of a file as the type `cls`, or None after reporting why it is not."""
    try:
        return decode_json(raw, cls)
    except (msgspec.DecodeError, RecursionError) as error:
        source.fault("malformed", record, f"{error}. Correct that entry.")
        return None


def declared(objects: Iterable[str], predicates: Iterable[str]) -> Vocabulary:
    """Return the vocabulary of a file's own lists, in which a name may repeat."""
    lists = (tuple(dict.fromkeys(without_background(listed))) for listed in (objects, predicates))
    return Vocabulary(*lists)


def from_corner_and_size(x: float, y: float, width: float, height: float) -> Box:
    """Return an xywh box as xyxy."""
    return x, y, x + width, y + height
