"""Reading a file of any known format, and writing one."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sgg.formats import catalog, table_cache
from sgg.formats.autodetect import detect, locate, split_files
from sgg.formats.base import (
    FORMATS,
    SPLITS,
    Contents,
    Fault,
    Format,
    ReadOptions,
    Source,
    WritableFormat,
    raise_faults,
)
from sgg.formats.image_files import with_size, with_size_if_known
from sgg.formats.records import UNLISTED
from sgg.formats.table import GraphTable, declared_vocabulary
from sgg.io.diagnosis import require_accessible
from sgg.io.hashing import Stamp
from sgg.io.text import stem_of
from sgg.structures.errors import DataError
from sgg.structures.graph import SceneGraph
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def read(source: str | Path, *, images: str | Path | None = None, **options: Any) -> "GraphSource":
    """Open a file of annotations or predictions. Its format is detected from its content.

    Args:
        source: a file, a folder that holds one, or a catalog name.
        images: the folder of the images, if they are not where the file says.

    Keyword Args:
        split (str): "train", "val" or "test", for a source that holds several. The default is all.
        encoding (str): the text encoding. The default is UTF-8.
        ids_from (str | Path): for COCO results and SGBench predictions, the annotations whose
            image ids and class numbers they use.
        box_frame (int): for a vision-language model's output, the range of its box coordinates,
            such as 1000.

    Returns:
        A lazy iterable of graphs, which can be iterated any number of times. Its `vocabulary`
            holds the class names that the file declares, and its `table()` is indexable.

    Raises:
        DataError: the source, the split or the image folder does not exist. Malformed records raise
            it later, during iteration.
    """
    chosen = ReadOptions(images=_photo_folder(images), **options)
    if chosen.split not in (None, *SPLITS):
        raise DataError(f"There is no split {chosen.split!r}. Choose {', '.join(SPLITS)}.")
    if chosen.box_frame is not None and chosen.box_frame <= 0:
        raise DataError(f"box_frame is {chosen.box_frame}. Give the frame's side, such as 1000.")
    if chosen.ids_from:
        annotations = read(chosen.ids_from, split=chosen.split, encoding=chosen.encoding)
        chosen = replace(chosen, ids_from=annotations.numbered_file())
    if catalog.is_catalog_name(source):
        path, split = catalog.resolve(str(source))
        return GraphSource(path, replace(chosen, split=split), name=str(source))
    path = locate(Path(source).expanduser(), chosen)
    return GraphSource(path, chosen, name=stem_of(path))


def write(
    path: str | Path,
    graphs: Iterable[SceneGraph],
    *,
    to: str | None = None,
    vocabulary: Vocabulary | None = None,
) -> None:
    """Write graphs to a file. The write is atomic: the file appears whole or not at all.

    Args:
        path: the file, or for some formats a folder. A file is gzipped if this ends in .gz.
        graphs: any iterable of graphs. The result of `sgg.read`, or its table, also carries its
            declared vocabulary, which a graph file stores beside it as NAME.vocabulary.json.
        to: the name of a writable format. By default it is chosen by the suffix. An unknown
            suffix, or .txt, gives a graph file and a warning.
        vocabulary: the class names to declare, for graphs that carry none, such as a list.

    Raises:
        ConfigError: there is no format of that name.
        DataError: the format is read-only, or cannot hold one of the graphs.
        OutputError: the file cannot be written.
    """
    if isinstance(graphs, GraphSource) and not graphs.vocabulary:
        vocabulary = vocabulary or graphs.options.vocabulary
    if vocabulary:
        graphs = GraphTable.of_graphs(graphs, vocabulary)
    if not to and (to := format_of_suffix(Path(path))) in (None, "mot"):
        # Programs have written graph files named .txt, and MOTChallenge's format would lose data.
        other = ", or give to='mot' for MOTChallenge's rows" if to else ""
        logger.warning(
            "%s: will hold JSON Lines, whatever its name says. End it in .jsonl%s.", path, other
        )
        to = None
    writer(to or "graphs").write(Path(path), {"train": graphs}, getattr(graphs, "vocabulary", None))


def format_of_suffix(path: Path) -> str | None:
    """Return the format that an output's name asks for; a graph file if it has no suffix."""
    name = path.name.lower().removesuffix(".gz")
    suffixes = known_suffixes()
    named = (suffixes[end] for end in sorted(suffixes, key=len, reverse=True) if name.endswith(end))
    return next(named, None if Path(name).suffix else "graphs")


def known_suffixes() -> dict[str, str]:
    """Return the writable format of each suffix that has one."""
    names = sorted(FORMATS, key=lambda name: FORMATS[name].priority)  # the last one wins
    return {suffix: name for name in names for suffix in getattr(FORMATS[name], "suffixes", ())}


def writer(name: str) -> WritableFormat:
    """Return the writable format of this name, or raise a `DataError` that lists them."""
    chosen = FORMATS[name]()
    if not isinstance(chosen, WritableFormat):
        writable = sorted(name for name in FORMATS if issubclass(FORMATS[name], WritableFormat))
        raise DataError(f"The format {name!r} is read-only. Choose {', '.join(writable)}.")
    return chosen


class GraphSource:
    """The graphs of a file, read lazily and any number of times. `read` returns one."""

    def __init__(self, path: Path, options: ReadOptions, *, name: str) -> None:
        self.path = path
        self.options = options
        self.name = name  # a catalog name, or the file's without its suffix
        self.counts: Mapping[str, int] = {}  # what reading left out or changed, once it has ended
        self.watched: dict[str, Stamp] = {}  # the stamps of what was read, once reading has ended
        self.warnings: list[Fault] = []  # likewise
        self._tables: dict[bool, table_cache.Cached] = {}
        self._warned: list[Fault] = []

    @cached_property
    def format_name(self) -> str:
        """The registered name of the file's format."""
        cached = self._cached(sized=False)
        return cached.entry.format_name if cached else detect(Source(self.path, self.options))

    @cached_property
    def splits(self) -> tuple[str, ...]:
        """The names of the splits, if the file holds several."""
        return self._format.splits(Source(self.path, self.options))

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        """The class names that the file declares, or None."""
        if cached := self._cached(sized=False):
            return declared_vocabulary(cached.table)
        return self._format.read(Source(self.path, self.options)).vocabulary

    def __iter__(self) -> Iterator[SceneGraph]:
        if self._cached(sized=False) or self._format.parsed_whole:
            return iter(self.table())
        source = Source(self.path, self.options)
        return self._valid_graphs(self._open(source).graphs, source)

    def table(self, *, sized: bool = False) -> GraphTable:
        """Return all graphs as an indexable table, which is cached on disk for a big file.

        Args:
            sized: whether to read any missing width and height from the image files.

        Raises:
            DataError: the file has malformed records. The message lists them.
        """
        if not self._cached(sized=sized):
            self._tables[sized] = self._build(sized=sized)
        table, entry = self._tables[sized]
        self._report(entry.counts)
        for warning in entry.warnings:  # a cached table is not read, and must still give them
            if warning not in self._warned:
                logger.warning("%s", warning)
        self._warned = entry.warnings
        self.watched, self.warnings = entry.watched, entry.warnings
        return table

    def part(self, split: str) -> "GraphSource":
        """Return one of `splits`, with the same options."""
        path = split_files(self.path)[split] if self.path.is_dir() else self.path
        return GraphSource(path, replace(self.options, split=split), name=f"{self.name} {split}")

    def numbered_file(self) -> Path:
        """Return the file that numbers the images and classes, which predictions may refer to."""
        split = self.options.split or (self.splits[0] if len(self.splits) == 1 else None)
        if split in self.splits and self.format_name == "reltr":
            return self.path.with_name(f"{split}.json")
        return self.part(split).path if split and split in self.splits else self.path

    def read_lenient(self, *, sized: bool = False) -> tuple[GraphTable, Source]:
        """Return the file's valid graphs, and the `Source` that holds its faults and warnings."""
        source = Source(self.path, self.options, is_quiet=True)
        graphs = self._open(source).graphs
        table = GraphTable.of_graphs(with_size_if_known(g, source) if sized else g for g in graphs)
        self._report(source.counts)
        return table, source

    @property
    def _format(self) -> Format:
        return FORMATS[self.format_name]()

    def _cached(self, *, sized: bool) -> table_cache.Cached | None:
        source = Source(self.path, self.options)
        if sized not in self._tables and (found := table_cache.load(source, f"{sized=}")):
            self._tables[sized] = found
        return self._tables.get(sized)

    def _build(self, *, sized: bool) -> table_cache.Cached:
        source = Source(self.path, self.options)
        contents = self._open(source)
        graphs = (with_size(graph, source) if sized else graph for graph in contents.graphs)
        table = GraphTable.of_graphs(self._valid_graphs(graphs, source), contents.vocabulary)
        self._warned = list(source.warnings.values())
        entry = table_cache.CacheEntry(
            self.format_name,
            table.vocabulary,
            table.is_declared,
            source.counts,
            source.watched,
            self._warned,
        )
        return table_cache.store(source, f"{sized=}", table, entry)

    def _open(self, source: Source) -> Contents:
        source.watch(source.folder / self.path.name)
        split = self.options.split
        if split and self.splits and split not in self.splits:
            raise DataError(
                f"{self.path}: has no {split} split, only {' and '.join(self.splits)}. "
                "Choose one of those, or make one with `sgg data convert --val-fraction`."
            )
        contents = self._format.read(source)
        return Contents(_checked(contents, source), contents.vocabulary)

    def _valid_graphs(self, graphs: Iterable[SceneGraph], source: Source) -> Iterator[SceneGraph]:
        # Reading continues after a fault, so that the error can list them all.
        yield from (graph for graph in graphs if not source.faults)
        raise_faults(source.faults)
        self._report(source.counts)
        self.watched, self.warnings = source.watched, list(source.warnings.values())

    def _report(self, counts: Mapping[str, int]) -> None:
        if counts != self.counts:
            for what, number in counts.items():
                logger.info("%s: %s: %s", self.name, what, f"{number:,}")
        self.counts = counts


def _checked(contents: Contents, source: Source) -> Iterator[SceneGraph]:
    seen: set[str] = set()
    for graph in contents.graphs:
        if graph.id in seen:
            message = "an earlier image has the same id. Merge the two, or give each its own."
            source.fault("duplicate-id", f"image {graph.id}", message)
        seen.add(graph.id)
        if declared := contents.vocabulary or source.options.vocabulary:
            source.faults.extend(undeclared_names(graph, declared, str(source.path)))
        yield graph


def undeclared_names(graph: SceneGraph, vocabulary: Vocabulary, file: str) -> Iterator[Fault]:
    """Yield a fault for each use of a label or a predicate that `vocabulary` lacks."""
    for noun, key, used, known in (
        ("object", "label", graph.labels, vocabulary.object_ids),
        ("relation", "predicate", graph.predicates, vocabulary.predicate_ids),
    ):
        for row, name in enumerate(used.tolist()):
            if name not in known and not name.startswith(UNLISTED):
                message = f"{key} {name!r} is not in the vocabulary. Add it, or correct it."
                yield Fault("undeclared-name", file, f"image {graph.id}, {noun} {row}", message)


def _photo_folder(images: str | Path | None) -> Path | None:
    if images is None:
        return None
    folder = Path(images).expanduser()
    require_accessible(folder, DataError)
    if not folder.is_dir():
        raise DataError(f"{folder}: is not a folder. Name the one that holds the photos.")
    return folder.resolve()
