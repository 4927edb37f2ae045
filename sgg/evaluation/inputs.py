"""Loading ground truth and predictions from any source into flat arrays."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

import numpy as np

from sgg.evaluation.fast_reader import graph_file_batches
from sgg.evaluation.input_checks import unknown_names
from sgg.formats.api import GraphSource, read
from sgg.formats.base import Source
from sgg.formats.legacy.custom_prediction import CustomFile
from sgg.formats.legacy.eval_results import ResultsFile
from sgg.formats.table import declared_vocabulary
from sgg.structures.errors import DataError, suggest
from sgg.structures.graph import SceneGraph
from sgg.structures.packed import BATCH_ROWS, NameIndex, PackedGraphs, batch_rows
from sgg.structures.vocabulary import Vocabulary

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
        if declared is None:
            declared, renumbered = graphs.name_index.sort(vars(graphs))
            graphs = replace(graphs, name_index=NameIndex(declared), **renumbered)
        self.graphs, self.vocabulary = graphs, declared
        for unknown in unknown_names(graphs, declared):
            raise unknown.error()
        self.rows: dict[str, int] = {}
        for row, info in enumerate(graphs.images):
            if (first := self.rows.setdefault(info.id, row)) != row:
                raise repeated_id(graphs, row, graphs.images[first].line)

    def __len__(self) -> int:
        return len(self.rows)

    def rows_of(self, predicted: PackedGraphs) -> list[int]:
        """Return the ground truth's row for each predicted image."""
        for image, info in enumerate(predicted.images):
            if info.id not in self.rows:
                raise self.unknown_id(predicted.where(image), info.id)
        return [self.rows[info.id] for info in predicted.images]

    def row_of_photo(self, photo: str) -> int | None:
        """Return the row of the one image whose id or photo has this path or file name."""
        path = PurePosixPath(photo)
        for image_id in (photo, photo.removesuffix(path.suffix)):
            if image_id in self.rows:
                return self.rows[image_id]
        rows = self._by_file_name.get(path.name) or self._by_file_name.get(path.stem, [])
        return rows[0] if len(rows) == 1 else None

    def unknown_id(self, where: str, image_id: str) -> DataError:
        return DataError(
            f"{where}: {self.graphs.source} has no image with this id.{self._hint(image_id)} "
            "Use the ground truth's ids, and check that both files are of the same split."
        )

    @cached_property
    def _by_file_name(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row, info in enumerate(self.graphs.images):
            for name in {PurePosixPath(info.id).name, info.image.name if info.image else ""}:
                rows.setdefault(name, []).append(row)
        return rows

    def _hint(self, image_id: str) -> str:
        if (row := self.row_of_photo(image_id)) is not None:
            return f" Did you mean {self.graphs.images[row].id!r}?"
        ids = list(self.rows)[:_IDS_SEARCHED]
        near = "" if image_id.isdecimal() and ids[0].isdecimal() else suggest(image_id, ids)
        return near or f" Its first is {ids[0]!r}."


def repeated_id(graphs: PackedGraphs, image: int, first_line: int | None) -> DataError:
    earlier = "an earlier image" if first_line is None else f"line {first_line}"
    return DataError(
        f"{graphs.where(image)}: the id is repeated: {earlier} has the same id. "
        "Merge the two, or give each its own."
    )


Graphs = Iterable[SceneGraph] | str | Path


def opened(graphs: Graphs) -> Iterable[SceneGraph]:
    """Return the graphs, opening them first if they are a path."""
    return read(graphs) if isinstance(graphs, str | Path) else graphs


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
    return GroundTruth(_batches(graphs, name, name_index), name, declared)


def prediction_batches(
    graphs: Iterable[SceneGraph], truth: GroundTruth, *, keep: int, test_size: tuple[int, int]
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
            graphs = CustomFile(source).predictions(
                keep, test_size, partial(_identify, truth, name)
            )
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

    The file's own copy of the ground truth shows whether each image is the one it is taken for.
    """
    starts, labels = truth.graphs.object_starts, truth.graphs.labels
    known = np.array(truth.vocabulary.objects, object)
    for position, (own, predicted) in enumerate(
        zip(results.truths(), results.predictions(keep), strict=False)
    ):
        named = truth.row_of_photo(own.image.name) if own.image else None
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
