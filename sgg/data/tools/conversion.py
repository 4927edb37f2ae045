"""Writing a data set in another format, whole or by split, without harm to its input."""

import logging
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import reduce
from pathlib import Path

from sgg.data.name_checks import name_counts
from sgg.formats.detection import split_files
from sgg.formats.reading import writer
from sgg.formats.table import GraphTable
from sgg.io.atomic import atomic_path
from sgg.structures.errors import OutputError, list_some
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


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
