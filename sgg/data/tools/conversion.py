"""Converting a data set: renaming, merging or dropping classes, and writing another format."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path

import numpy as np

from sgg.formats.api import writer
from sgg.formats.autodetect import split_files
from sgg.formats.builtin.graph_file import vocabulary_outputs, write_graph_files
from sgg.formats.table import GraphTable, declared_vocabulary
from sgg.structures.errors import DataError, OutputError, suggest
from sgg.structures.graph import SceneGraph, names
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Edits:
    """Changes to the classes, applied in this order. A new name is not renamed again."""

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
    labels = _new_names(known.objects, table.name_counts("labels"), edits, edits.top_objects)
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
    edited.is_declared = table.is_declared
    for noun, column in (("objects", "boxes"), ("relations", "pairs")):
        if lost := table.counts(column).sum() - edited.counts(column).sum():
            logger.info("%s left out with the rarer classes: %s", noun, f"{lost:,}")
    return edited


def _new_names(
    listed: Sequence[str], counts: Mapping[str, int], edits: Edits, top: int | None
) -> dict[str, str]:
    """Return the new name of each class that is kept."""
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
    graph = graph.select_objects([name in labels for name in graph.labels])
    graph = graph.select_relations([name in predicates for name in graph.predicates])
    return replace(
        graph,
        labels=names(map(labels.__getitem__, graph.labels)),
        predicates=names(map(predicates.__getitem__, graph.predicates)),
    )


def save(
    splits: Mapping[str, GraphTable], out: Path, to: str, inputs: Collection[Path]
) -> tuple[Path, ...]:
    """Write the splits in the format `to`, and return the files' paths. A graph file holds one."""
    if to == "graphs":
        (whole,) = splits.values()
        return _save_graph_files({out: whole}, inputs)
    chosen = writer(to)
    _require_no_input(chosen.outputs(out), inputs)
    vocabulary = reduce(Vocabulary.union, (table.vocabulary for table in splits.values()))
    chosen.write(out, splits, vocabulary)
    return chosen.outputs(out)


def save_by_split(
    splits: Mapping[str, GraphTable], folder: Path, inputs: Collection[Path]
) -> tuple[Path, ...]:
    """Write a graph file for each split, all or none, and return the files' paths."""
    if folder.suffix.lower() in (".jsonl", ".gz", ".json"):
        raise OutputError(f"{folder}: splits go in a folder, a file each. Name a folder instead.")
    files = {folder / f"{split}.jsonl": table for split, table in splits.items()}
    for stale in sorted(set(split_files(folder).values()) - set(files)):
        raise OutputError(f"{stale}: would be taken for part of the new split. Remove it first.")
    return _save_graph_files(files, inputs)


def _save_graph_files(
    files: Mapping[Path, GraphTable], inputs: Collection[Path]
) -> tuple[Path, ...]:
    declared = declared_vocabulary(next(iter(files.values())))  # the splits share it
    outputs = (*files, *(vocabulary_outputs(files, declared) if declared else ()))
    _require_no_input(outputs, inputs)
    write_graph_files(files, declared)
    return outputs


def _require_no_input(outputs: Iterable[Path], inputs: Collection[Path]) -> None:
    for output in filter(os.path.isfile, outputs):
        if any(os.path.isfile(path) and output.samefile(path) for path in inputs):  # noqa: PTH113
            raise OutputError(f"{output}: is part of the input. Choose another place to write to.")
