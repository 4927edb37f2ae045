"""Loading ground truth and predictions from any source into flat arrays."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from sgg.evaluation.fast_reader import graph_file_batches
from sgg.evaluation.input_checks import encoding_hint, unknown_names
from sgg.formats.api import GraphSource, read
from sgg.formats.base import Source
from sgg.formats.joins import ImageIndex
from sgg.formats.legacy.custom_prediction import CustomFile
from sgg.formats.legacy.eval_results import ResultsFile
from sgg.formats.table import declared_vocabulary
from sgg.structures.errors import DataError, list_some, suggest
from sgg.structures.graph import SceneGraph
from sgg.structures.packed import BATCH_ROWS, NameIndex, PackedGraphs, batch_rows
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_IDS_SEARCHED = 2_000  # for the nearest to an unknown one


class GroundTruth:
    """All ground-truth graphs in flat arrays, with their vocabulary and a look-up by id.

    Without a `declared` vocabulary, it is the names that occur, sorted, so that the order of the
    file's lines decides no tie.
    """

    def __init__(
        self, batches: Iterable[PackedGraphs], source: str, declared: Vocabulary | None
    ) -> None:
        if not (parts := list(batches)):
            raise DataError(f"{source}: has no images. Give the annotations to score against.")
        graphs = PackedGraphs.joined(parts)
        self.is_closed = declared is not None
        self.file: Path | None = None  # whose class numbers predictions may use
        if declared is None:
            declared, renumbered = graphs.name_index.sort(vars(graphs))
            graphs = replace(graphs, name_index=NameIndex(declared), **renumbered)
        self.graphs, self.vocabulary = graphs, declared
        for unknown in unknown_names(graphs, declared):
            raise unknown.error()
        self.ids = [info.id for info in graphs.images]
        self.index = ImageIndex(self.ids, (info.image for info in graphs.images))
        for row, image_id in enumerate(self.ids):
            if (first := self.index.with_id(image_id)[0]) != row:
                raise repeated_id(graphs, row, graphs.images[first].line)

    def __len__(self) -> int:
        return len(self.graphs)

    def rows_of(self, predicted: PackedGraphs) -> list[int]:
        """Return the ground truth's row for each predicted image."""
        found = [self.index.with_id(info.id) for info in predicted.images]
        if not all(found):
            image = found.index([])
            raise self.unknown_id(predicted.where(image), predicted.images[image].id)
        return [rows[0] for rows in found]

    def row_of_photo(self, photo: str) -> int | None:
        """Return the row of the one image whose id or photo has this path, or ends as it does."""
        path = PurePosixPath(photo)
        rows = self.index.with_id(photo) or self.index.with_id(photo.removesuffix(path.suffix))
        rows = rows or self.index.with_path(photo) or self._ids_as_paths.with_path(photo)
        rows = rows or self._ids_as_paths.with_path(photo.removesuffix(path.suffix))
        return rows[0] if len(rows) == 1 else None

    def unknown_id(self, where: str, image_id: str) -> DataError:
        return DataError(
            f"{where}: {self.graphs.source} has no image with this id.{self._hint(image_id)} "
            "Use the ground truth's ids, and check that both files are of the same split."
            f"{encoding_hint(image_id)}"
        )

    @cached_property
    def _ids_as_paths(self) -> ImageIndex:
        return ImageIndex(self.ids, self.ids)

    def _hint(self, image_id: str) -> str:
        if (row := self.row_of_photo(image_id)) is not None:
            return f" Did you mean {self.graphs.images[row].id!r}?"
        ids = self.ids[:_IDS_SEARCHED]
        near = "" if image_id.isdecimal() and ids[0].isdecimal() else suggest(image_id, ids)
        return near or f" Its first is {ids[0]!r}."


def repeated_id(graphs: PackedGraphs, image: int, first_line: int | None) -> DataError:
    earlier = "an earlier image" if first_line is None else f"line {first_line}"
    return DataError(
        f"{graphs.where(image)}: the id is repeated: {earlier} has the same id. "
        "Merge the two, or give each its own."
    )


Graphs = Iterable[SceneGraph] | str | Path


def opened(graphs: Graphs, **options: Any) -> Iterable[SceneGraph]:
    """Return the graphs, opening a path first. `options` that are not None replace a reader's."""
    given = {name: value for name, value in options.items() if value is not None}
    if given and isinstance(graphs, GraphSource):
        return GraphSource(graphs.path, replace(graphs.options, **given), name=graphs.name)
    return read(graphs, **given) if isinstance(graphs, str | Path) else graphs


@contextmanager
def as_predictions() -> Iterator[None]:
    """Make a reader's errors name the option for the predictions' encoding."""
    try:
        yield
    except DataError as error:
        error.args = (str(error).replace("--encoding", "--pred-encoding"),)
        raise


def renamed(
    batches: Iterable[PackedGraphs], renames: Mapping[str, str], name: str
) -> Iterator[PackedGraphs]:
    """Yield the batches with new names for some labels and predicates, each renamed once."""
    unused = dict(renames)
    for batch in batches:
        columns = {}
        for column, numbering in batch.name_index.items():
            numbers, size = getattr(batch, column), len(numbering)
            new, counts = np.arange(size), np.bincount(numbers, minlength=size)
            for old in renames:
                if (number := numbering.get(old, size)) < size and counts[number]:
                    new[number] = numbering[renames[old]]
                    unused.pop(old, None)
            columns[column] = new[numbers]
        yield replace(batch, **columns)
    if unused:
        listed = list_some([repr(old) for old in unused])
        logger.warning("%s: never predicts %s, so renaming that has no effect.", name, listed)


def name_of(graphs: Iterable[SceneGraph], otherwise: str) -> str:
    """Return what messages call these graphs: their path, or `otherwise`."""
    return str(graphs.path) if isinstance(graphs, GraphSource) else otherwise


def load_truth(graphs: Iterable[SceneGraph], vocabulary: Vocabulary | None) -> GroundTruth:
    """Return the ground truth, under `vocabulary` or else the one that its source declares."""
    name = name_of(graphs, "the ground truth")
    declared = vocabulary or declared_vocabulary(graphs)
    name_index = NameIndex(declared)
    if isinstance(graphs, GraphSource):
        if graphs.format_name == "graphs":
            return GroundTruth(graph_file_batches(graphs, name_index, photos=True), name, declared)
        if graphs.format_name == "eval-results":
            graphs = ResultsFile(_source(graphs, vocabulary)).truths()
    truth = GroundTruth(_batches(graphs, name, name_index), name, declared)
    if isinstance(graphs, GraphSource):
        truth.file = graphs.numbered_file()
    return truth


def prediction_batches(
    graphs: Iterable[SceneGraph], truth: GroundTruth, *, keep: int
) -> Iterator[PackedGraphs]:
    """Yield the predictions in batches. Dense legacy outputs keep their `keep` best triplets."""
    name, name_index = name_of(graphs, "the predictions"), NameIndex(truth.vocabulary)
    if isinstance(graphs, GraphSource):
        source = _source(graphs, truth.vocabulary if truth.is_closed else None)
        if graphs.format_name == "graphs":
            return graph_file_batches(graphs, name_index, photos=False)
        if graphs.format_name == "eval-results":
            graphs = _with_true_ids(ResultsFile(source), truth, keep, name)
        elif graphs.format_name == "custom-prediction":
            graphs = CustomFile(source).predictions(keep, partial(_identify, truth, name))
        elif graphs.format_name in ("coco-results", "sgbench") and not graphs.options.ids_from:
            graphs = opened(graphs, ids_from=truth.file)
        elif graphs.format_name == "vlm":
            images = truth.graphs.images
            sizes = {i.id: (i.width, i.height) if i.width and i.height else i.image for i in images}
            graphs = opened(graphs, sizes=sizes)
    return _batches(graphs, name, name_index)


def _source(graphs: GraphSource, vocabulary: Vocabulary | None) -> Source:
    options = graphs.options
    return Source(graphs.path, replace(options, vocabulary=options.vocabulary or vocabulary))


def _batches(
    graphs: Iterable[SceneGraph], name: str, name_index: NameIndex
) -> Iterator[PackedGraphs]:
    batch, rows = [], 0
    for graph in graphs:
        batch.append(graph)
        rows += batch_rows(graph)
        if rows >= BATCH_ROWS:
            yield PackedGraphs.of_graphs(batch, name, name_index)
            batch, rows = [], 0
    if batch:
        yield PackedGraphs.of_graphs(batch, name, name_index)


def _identify(truth: GroundTruth, name: str, photo: str) -> tuple[str, tuple[int, int] | None]:
    if (row := truth.row_of_photo(photo)) is None:
        raise truth.unknown_id(f"{name}: photo {photo}", photo)
    image_id, width, height, *_ = truth.graphs.images[row]
    return image_id, (width, height) if width and height else None


def _with_true_ids(
    results: ResultsFile, truth: GroundTruth, keep: int, name: str
) -> Iterator[SceneGraph]:
    """Yield the predictions of an eval_results.pytorch under the ground truth's ids.

    The file's own copy of the ground truth verifies that each image is joined to the right one.
    """
    starts, labels = truth.graphs.object_starts, truth.graphs.labels
    known = np.array(truth.vocabulary.objects, object)
    for position, (own, predicted) in enumerate(
        zip(results.truths(), results.predictions(keep), strict=False)
    ):
        named = truth.row_of_photo(own.image.as_posix()) if own.image else None
        row = position if named is None else named
        if row >= len(truth) or sorted(known[labels[starts[row] : starts[row + 1]]]) != sorted(
            own.labels
        ):
            raise DataError(
                f"{name}: groundtruths[{position}] does not have the objects of the image that it "
                f"stands for in {truth.graphs.source}. Check the split and --vocabulary, put the "
                "run's visual_info.json beside the file, or name the file as the ground truth too."
            )
        yield replace(predicted, id=truth.graphs.images[row].id)
