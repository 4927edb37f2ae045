"""Converting a data set: renaming, merging or dropping classes, and writing another format."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from sgg.formats.api import known_suffixes
from sgg.formats.autodetect import split_files
from sgg.formats.base import WritableFormat
from sgg.formats.table import GraphTable, declared_vocabulary
from sgg.formats.writing import OneFileFormat
from sgg.io.atomic import foreign_writer
from sgg.structures.errors import DataError, OutputError, list_some, suggest
from sgg.structures.graph import Crowd, SceneGraph, names
from sgg.structures.registry import is_plugged_in
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Edits:
    """Changes to the classes, applied in this order. A new name is not renamed again."""

    renames: Mapping[str, str] = field(default_factory=dict)  # for both labels and predicates
    lowercase: bool = False
    keep: Vocabulary | None = None  # only these classes, which become the declared ones
    top_objects: int | None = None
    top_predicates: int | None = None

    def new_name(self, name: str) -> str:
        renamed = self.renames.get(name, name)
        return renamed.lower() if self.lowercase else renamed


def edit(table: GraphTable, edits: Edits) -> GraphTable:
    """Return every image of `table`, with its classes changed."""
    if edits == Edits():
        return table
    known = table.vocabulary
    for name in edits.renames.keys() - {*known.objects, *known.predicates}:
        hint = suggest(name, known.objects + known.predicates)
        raise DataError(f"Cannot rename {name!r}: no label or predicate has that name.{hint}")
    labels, objects = _new_names(
        table, "labels", table.name_counts("labels"), edits, edits.top_objects
    )
    # Predicates are ranked by the relations that still have both of their objects.
    ends, predicates = table.triplet_positions()[:, ::2], table.column("predicates")
    survives = np.array([name in labels for name in known.objects], bool)[ends].all(axis=1)
    counts = Counter(names(known.predicates)[predicates[survives]])
    kept, listed = _new_names(table, "predicates", counts, edits, edits.top_predicates)
    attributes = edits.keep.attributes if edits.keep else ()
    graphs = (_with_names(graph, labels, kept, edits) for graph in table)
    if attributes:
        allowed = frozenset(attributes)
        graphs = (_with_attributes(graph, allowed) for graph in graphs)
    edited = GraphTable.of_graphs(
        graphs, Vocabulary(objects, listed, attributes or known.attributes)
    )
    edited.is_declared = table.is_declared or edits.keep is not None
    why = "their classes" if edits.keep else "the rarer classes"
    for noun, column in (("objects", "boxes"), ("relations", "pairs")):
        if lost := table.counts(column).sum() - edited.counts(column).sum():
            logger.info("%s left out with %s: %s", noun, why, f"{lost:,}")
    return edited


def _new_names(
    table: GraphTable, column: str, counts: Mapping[str, int], edits: Edits, top: int | None
) -> tuple[dict[str, str], tuple[str, ...]]:
    """Return the new name of each of the "labels" or "predicates" that is kept, and their list."""
    new = {name: edits.new_name(name) for name in table.vocabulary.names_of(column)}
    totals: Counter[str] = Counter()
    for name, renamed in new.items():
        totals[renamed] += counts.get(name, 0)
    listed = tuple(totals)
    if edits.keep:
        _check_kept(edits.keep.names_of(column), listed, column)
        listed = edits.keep.names_of(column)
    commonest = set(sorted(listed, key=lambda name: (-totals[name], name))[:top])
    kept = {name: renamed for name, renamed in new.items() if renamed in commonest}
    return kept, tuple(name for name in listed if name in commonest)


def _check_kept(wanted: Sequence[str], known: Sequence[str], column: str) -> None:
    """Warn of names to keep that the data lacks, and refuse a list that would keep no object."""
    present = set(known)
    absent = [name for name in wanted if name not in present]
    hint = suggest(absent[0], present - set(wanted)) if absent else ""
    if column == "labels" and known and len(absent) == len(wanted):
        raise DataError(
            f"--keep names none of the data's labels, so no object would be left.{hint} "
            "Spell them as the data does, or change its names with --rename or --lowercase."
        )
    if absent:
        listed = list_some([*map(repr, absent)])
        logger.warning("--keep names %s that the data lacks: %s.%s", column, listed, hint)


def _with_names(
    graph: SceneGraph, labels: Mapping[str, str], predicates: Mapping[str, str], edits: Edits
) -> SceneGraph:
    graph = graph.select_objects([name in labels for name in graph.labels])
    graph = graph.select_relations([name in predicates for name in graph.predicates])
    drops_labels = edits.keep or edits.top_objects
    crowds = [
        Crowd(label=edits.new_name(crowd["label"]), box=crowd["box"])
        for crowd in graph.crowds or ()
        if crowd["label"] in labels or not drops_labels
    ]
    return replace(
        graph,
        labels=names(map(labels.__getitem__, graph.labels)),
        predicates=names(map(predicates.__getitem__, graph.predicates)),
        crowds=crowds or None,
    )


def _with_attributes(graph: SceneGraph, allowed: Collection[str]) -> SceneGraph:
    masks = [[name in allowed for name in listed] for listed in graph.attributes or ()]
    columns: dict[str, Any] = {
        name: [[*compress(row, mask)] for row, mask in zip(rows, masks, strict=True)]
        for name in ("attributes", "attribute_scores")
        if (rows := getattr(graph, name))
    }
    return replace(graph, **columns)


def save(splits: Mapping[str, GraphTable], out: Path, chosen: WritableFormat) -> tuple[Path, ...]:
    """Write the splits, and return the files' paths. A format of one file takes one split."""
    if isinstance(chosen, OneFileFormat):
        (whole,) = splits.values()
        return _save_files({out: whole}, chosen)
    vocabulary = reduce(Vocabulary.union, (table.vocabulary for table in splits.values()))
    with foreign_writer(chosen.outputs(out) if is_plugged_in(type(chosen)) else ()):
        chosen.write(out, splits, vocabulary)
    return chosen.outputs(out)


def save_by_split(
    splits: Mapping[str, GraphTable], folder: Path, chosen: OneFileFormat
) -> tuple[Path, ...]:
    """Write a file for each split, all or none, and return the files' paths."""
    if folder.suffix.lower() in (".gz", ".json", *known_suffixes()):
        raise OutputError(f"{folder}: splits go in a folder, a file each. Name a folder instead.")
    files = {folder / chosen.split_name.format(split): table for split, table in splits.items()}
    for stale in sorted(set(split_files(folder).values()) - set(files)):
        raise OutputError(f"{stale}: would be taken for part of the new split. Remove it first.")
    return _save_files(files, chosen)


def _save_files(files: Mapping[Path, GraphTable], chosen: OneFileFormat) -> tuple[Path, ...]:
    first = next(iter(files.values()))  # the splits share a vocabulary
    # A format that numbers its classes must do so alike in every split.
    declared = first.vocabulary if chosen.lists_classes else declared_vocabulary(first)
    outputs = (*files, *(chosen.vocabulary_outputs(files, declared) if declared else ()))
    chosen.write_files(files, declared)
    return outputs
