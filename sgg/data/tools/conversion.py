"""Converting a data set: renaming, merging or dropping classes, and writing another format."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sgg.data.checks import name_counts
from sgg.formats.api import writer
from sgg.formats.autodetect import split_files
from sgg.formats.table import GraphTable
from sgg.io.atomic import atomic_path
from sgg.structures.errors import DataError, OutputError, list_some, suggest
from sgg.structures.graph import Extras, SceneGraph, names
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Edits:
    """Applied in this order. A new name is not renamed again."""

    renames: Mapping[str, str] = field(default_factory=dict)  # of labels and predicates alike
    lowercase: bool = False
    top_objects: int | None = None
    top_predicates: int | None = None


def edit(table: GraphTable, edits: Edits) -> GraphTable:
    """Return every image of `table`, with its classes changed."""
    if edits == Edits():
        return table
    known = table.vocabulary
    for name in edits.renames.keys() - {*known.objects, *known.predicates}:
        hint = suggest(name, known.objects + known.predicates)
        raise DataError(f"Cannot rename {name!r}: no label or predicate has that name.{hint}")
    labels = _new_names(known.objects, name_counts(table, "labels"), edits, edits.top_objects)
    # Predicates are ranked by the relations that still have both of their objects.
    ends, predicates = table.triplet_positions()[:, ::2], table.column("predicates")
    survives = np.array([name in labels for name in known.objects], bool)[ends].all(axis=1)
    counts = Counter(names(known.predicates)[predicates[survives]])
    kept = _new_names(known.predicates, counts, edits, edits.top_predicates)
    lists = (tuple(dict.fromkeys(new.values())) for new in (labels, kept))
    edited = GraphTable.of_graphs(
        (_with_names(graph, labels, kept) for graph in table),
        replace(Vocabulary(*lists), attributes=known.attributes),
    )
    for noun, column in (("objects", "boxes"), ("relations", "pairs")):
        if lost := table.counts(column).sum() - edited.counts(column).sum():
            logger.info("%s left out with the rarer classes: %s", noun, f"{lost:,}")
    return edited


def _new_names(
    listed: Sequence[str], counts: Mapping[str, int], edits: Edits, top: int | None
) -> dict[str, str]:
    """Map each name that stays to what it becomes."""
    new = {name: edits.renames.get(name, name) for name in listed}
    if edits.lowercase:
        new = {name: renamed.lower() for name, renamed in new.items()}
    totals: Counter[str] = Counter()
    for name, renamed in new.items():
        totals[renamed] += counts.get(name, 0)
    commonest = set(sorted(totals, key=lambda name: (-totals[name], name))[:top])
    return {name: renamed for name, renamed in new.items() if renamed in commonest}


def _with_names(
    graph: SceneGraph, labels: Mapping[str, str], predicates: Mapping[str, str]
) -> SceneGraph:
    stays = np.array([name in labels for name in graph.labels], bool)
    named = np.array([name in predicates for name in graph.predicates], bool)
    objects, relations = np.flatnonzero(stays), np.flatnonzero(named & stays[graph.pairs].all(1))
    return replace(
        graph,
        boxes=graph.boxes[objects],
        labels=names(map(labels.__getitem__, graph.labels[objects])),
        pairs=(stays.cumsum() - 1)[graph.pairs[relations]],
        predicates=names(map(predicates.__getitem__, graph.predicates[relations])),
        object_scores=_rows(graph.object_scores, objects),
        relation_scores=_rows(graph.relation_scores, relations),
        ranks=_rows(graph.ranks, relations),
        attributes=_rows(graph.attributes, objects),
        attribute_scores=_rows(graph.attribute_scores, objects),
        object_ids=_rows(graph.object_ids, objects),
        extras=graph.extras
        and Extras(
            graph.extras.graph,
            _renumbered(graph.extras.objects, objects.tolist()),
            _renumbered(graph.extras.relations, relations.tolist()),
        ),
    )


def _rows(column: NDArray[Any] | tuple[Any, ...] | None, rows: NDArray[np.int64]) -> Any:
    if isinstance(column, tuple):
        return tuple(column[row] for row in rows)
    return None if column is None else column[rows]


def _renumbered(by_row: Mapping[int, Any], rows: Iterable[int]) -> dict[int, Any]:
    return {new: by_row[old] for new, old in enumerate(rows) if old in by_row}


def save(
    splits: Mapping[str, GraphTable], out: Path, to: str, inputs: Collection[Path]
) -> tuple[Path, ...]:
    """Write all splits to one file, or set of files, and return their paths."""
    chosen = writer(to)
    _require_no_input(chosen.outputs(out), inputs)
    vocabulary = reduce(Vocabulary.union, (table.vocabulary for table in splits.values()))
    chosen.write(out, splits, vocabulary)
    return chosen.outputs(out)


def save_by_split(
    splits: Mapping[str, GraphTable], folder: Path, inputs: Collection[Path]
) -> tuple[Path, ...]:
    """Write a graph file for each split: all of them, or none."""
    if folder.suffix.lower() in (".jsonl", ".gz", ".json"):
        raise OutputError(f"{folder}: splits go in a folder, a file each. Name a folder instead.")
    paths = {split: folder / f"{split}.jsonl" for split in splits}
    _require_no_input(paths.values(), inputs)
    for stale in sorted(set(split_files(folder).values()) - set(paths.values())):
        raise OutputError(f"{stale}: would be taken for part of the new split. Remove it first.")
    with ExitStack() as stack:
        for split, path in paths.items():
            partial = stack.enter_context(atomic_path(path))
            writer("graphs").write(partial, {split: splits[split]}, None)
    return tuple(paths.values())


def count_unused_names(table: GraphTable) -> None:
    """A graph file lists no classes, and mean recall divides by how many predicates there are."""
    known = table.vocabulary
    for column, listed in (("labels", known.objects), ("predicates", known.predicates)):
        used = name_counts(table, column)
        if unused := [name for name in listed if name not in used]:
            message = "%s that nothing uses, which a graph file does not list: %d (%s)"
            logger.info(message, column, len(unused), list_some(unused))


def _require_no_input(outputs: Iterable[Path], inputs: Collection[Path]) -> None:
    for output in filter(os.path.isfile, outputs):
        if any(os.path.isfile(path) and output.samefile(path) for path in inputs):  # noqa: PTH113
            raise OutputError(f"{output}: is part of the input. Choose another place to write to.")
