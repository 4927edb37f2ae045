"""Truth and predictions from wherever they lie, as chunks of flat arrays."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from sgg.evaluation.fast_reading import graph_file_chunks
from sgg.evaluation.packing import BATCH_ROWS, Chunk, NameIndex, rows_of
from sgg.evaluation.truth import Truth
from sgg.formats.custom_prediction import CustomFile
from sgg.formats.eval_results import ResultsFile
from sgg.formats.reading import GraphSource, read
from sgg.formats.source import Source
from sgg.structures.errors import DataError
from sgg.structures.graph import SceneGraph
from sgg.structures.vocabulary import Vocabulary

Graphs = Iterable[SceneGraph] | str | Path


def opened(graphs: Graphs) -> Iterable[SceneGraph]:
    return read(graphs) if isinstance(graphs, str | Path) else graphs


def name_of(graphs: Iterable[SceneGraph], otherwise: str) -> str:
    return str(graphs.path) if isinstance(graphs, GraphSource) else otherwise


def load_truth(graphs: Iterable[SceneGraph], vocabulary: Vocabulary | None) -> Truth:
    """The vocabulary is the one given, or else the one that the file declares, if any."""
    name = name_of(graphs, "the truth")
    given = vocabulary
    vocabulary = vocabulary or getattr(graphs, "vocabulary", None)
    codebook = NameIndex(vocabulary or Vocabulary((), ()))
    if isinstance(graphs, GraphSource):
        if graphs.format_name == "graphs":
            return Truth(graph_file_chunks(graphs, codebook, photos=True), name, vocabulary)
        if graphs.format_name == "eval-results":
            graphs = ResultsFile(_source(graphs, given)).truths()
    return Truth(_chunks(graphs, name, codebook), name, vocabulary)


def prediction_chunks(
    graphs: Iterable[SceneGraph], truth: Truth, *, keep: int, test_size: tuple[int, int]
) -> Iterator[Chunk]:
    """Of the original's dense outputs, the `keep` best triplets of an image are read."""
    name, codebook = name_of(graphs, "the predictions"), NameIndex(truth.vocabulary)
    if isinstance(graphs, GraphSource):
        source = _source(graphs, truth.vocabulary if truth.is_closed else None)
        if graphs.format_name == "graphs":
            return graph_file_chunks(graphs, codebook, photos=False)
        if graphs.format_name == "eval-results":
            graphs = _with_true_ids(ResultsFile(source), truth, keep, name)
        elif graphs.format_name == "custom-prediction":
            graphs = CustomFile(source).predictions(
                keep, test_size, partial(_identify, truth, name)
            )
    return _chunks(graphs, name, codebook)


def _source(graphs: GraphSource, vocabulary: Vocabulary | None) -> Source:
    options = graphs.options
    return Source(graphs.path, replace(options, vocabulary=options.vocabulary or vocabulary))


def _chunks(graphs: Iterable[SceneGraph], name: str, codebook: NameIndex) -> Iterator[Chunk]:
    batch, rows = [], 0
    for graph in graphs:
        batch.append(graph)
        rows += rows_of(graph)
        if rows >= BATCH_ROWS:
            yield Chunk.of(batch, name, codebook)
            batch, rows = [], 0
    if batch:
        yield Chunk.of(batch, name, codebook)


def _identify(truth: Truth, name: str, photo: str) -> tuple[str, tuple[int, int] | None]:
    if (row := truth.row_of_photo(photo)) is None:
        raise truth.unknown_id(f"{name}: photo {photo}", photo)
    image_id, width, height, *_ = truth.images.headers[row]
    return image_id, (width, height) if width and height else None


def _with_true_ids(
    results: ResultsFile, truth: Truth, keep: int, name: str
) -> Iterator[SceneGraph]:
    """The file's own copy of the truth shows whether an image is the one that it is taken for."""
    starts, labels = truth.images.graphs.object_starts, truth.images.graphs.labels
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
                f"stands for in {truth.images.source}. Check the split and --vocabulary, put the "
                "run's visual_info.json beside the file, or name the file as the truth too."
            )
        yield replace(predicted, id=truth.images.headers[row].id)
