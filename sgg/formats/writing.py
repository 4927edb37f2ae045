"""The base class of formats that write one file, and warning of what a format cannot store."""

import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import IO, ClassVar

from sgg.formats.base import Splits, WritableFormat
from sgg.formats.table import declared_vocabulary
from sgg.formats.vocabulary_file import encode_vocabulary, read_vocabulary, vocabulary_path
from sgg.io.atomic import atomic_path
from sgg.io.guard import reading_outputs
from sgg.io.text import gzipped_if_named
from sgg.structures.errors import DataError
from sgg.structures.graph import Extras, SceneGraph
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class OneFileFormat(WritableFormat):
    """Base of the formats that put their graphs in one file, gzipped if its name ends in .gz."""

    needs_sizes = False
    split_name: ClassVar[str] = ""  # of a split's file in a folder, such as "{}.csv", if it can be
    lists_classes: ClassVar[bool] = False  # if not, a declared vocabulary goes beside the file
    lacks: ClassVar[tuple[str, ...]] = ()  # the fields of a graph that it has no place for

    @abstractmethod
    def dump(
        self,
        stream: IO[bytes],
        graphs: Iterable[SceneGraph],
        path: Path,
        declared: Vocabulary | None,
    ) -> None:
        """Write the content of the file `path` to `stream`."""

    def write(self, path: Path, splits: Splits, vocabulary: Vocabulary | None) -> None:
        declared = vocabulary if any(map(declared_vocabulary, splits.values())) else None
        self.write_files({path: chain.from_iterable(splits.values())}, declared)

    def write_files(
        self, files: Mapping[Path, Iterable[SceneGraph]], declared: Vocabulary | None
    ) -> None:
        """Write several files, each with the `declared` vocabulary: all of them, or none."""
        with ExitStack() as stack:
            for path, graphs in files.items():
                partial = stack.enter_context(atomic_path(path))
                with partial.open("wb") as file, gzipped_if_named(path, file) as stream:
                    self.dump(stream, noting_losses(graphs, self.lacks, path), path, declared)
            if declared:
                for path in self.vocabulary_outputs(files, declared):
                    stack.enter_context(atomic_path(path)).write_bytes(encode_vocabulary(declared))
        for path in () if declared or self.lists_classes else files:
            if (earlier := vocabulary_path(path)).is_file():
                logger.warning(
                    "%s: was there before, and now declares the classes of %s, whose source "
                    "declares none. Remove it unless that is meant.",
                    *(earlier, path.name),
                )

    def vocabulary_outputs(self, paths: Iterable[Path], declared: Vocabulary) -> Iterator[Path]:
        """Yield the vocabulary files of these files that do not hold `declared` yet."""
        for path in () if self.lists_classes else map(vocabulary_path, paths):
            with suppress(DataError), reading_outputs():
                if read_vocabulary(path) == declared:
                    continue
            yield path


def noting_losses(
    graphs: Iterable[SceneGraph], lacking: Iterable[str], path: Path
) -> Iterator[SceneGraph]:
    """Yield the graphs, and then warn of the `lacking` fields that any of them has."""
    lost: Counter[str] = Counter()
    for graph in graphs:
        for name in lacking:
            value = getattr(graph, name)
            if isinstance(value, Extras):  # which is left empty once its keys have become columns
                value = value.graph, value.objects, value.relations
            if any(value) if isinstance(value, tuple) else value is not None:
                lost["unknown keys" if name == "extras" else name.replace("_", " ")] += 1
        yield graph
    if lost:
        listed = ", ".join(f"{what} (images: {count:,})" for what, count in lost.items())
        logger.warning("%s: has no place for %s. A graph file keeps them.", path, listed)
