"""What must hold of a truth and its predictions before they are matched."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sgg.evaluation.packing import Chunk
from sgg.structures.errors import DataError, suggest
from sgg.structures.packed import Indices
from sgg.structures.vocabulary import Vocabulary


@dataclass(frozen=True)
class UnknownName:
    kind: str  # "label" or "predicate"
    name: str
    where: str
    known: tuple[str, ...]

    def error(self) -> DataError:
        return DataError(
            f"{self.where}: the {self.kind} {self.name!r} is not in the vocabulary."
            f"{suggest(self.name, self.known)} Correct it, or give a vocabulary that has it."
        )


def unknown_names(
    chunk: Chunk, vocabulary: Vocabulary, after: tuple[int, int] = (0, 0)
) -> Iterator[UnknownName]:
    """Yield the first use of each name outside the vocabulary.

    `after` skips the labels and predicates that have lower numbers.
    """
    graphs, book = chunk.graphs, chunk.codebook
    for kind, row_kind, numbers, starts, numbering, known, skipped in (
        (
            "label",
            "object",
            graphs.labels,
            graphs.object_starts,
            book.labels,
            vocabulary.objects,
            after[0],
        ),
        (
            "predicate",
            "relation",
            graphs.predicates,
            graphs.relation_starts,
            book.predicates,
            vocabulary.predicates,
            after[1],
        ),
    ):
        rows = np.flatnonzero(numbers >= max(len(known), skipped))
        spelled = list(numbering) if len(rows) else []
        for row in rows[np.unique(numbers[rows], return_index=True)[1]]:
            yield UnknownName(
                kind, spelled[numbers[row]], _where(chunk, starts, row, row_kind), known
            )


def check_numbers(chunk: Chunk) -> None:
    """Refuse what cannot be ranked or overlapped. Graphs made in Python have met no reader."""
    graphs = chunk.graphs
    if not np.isfinite(graphs.boxes).all():
        row = np.isfinite(graphs.boxes).all(1).argmin()
        raise DataError(
            f"{_where(chunk, graphs.object_starts, row, 'object')}: the box is "
            f"{graphs.boxes[row].tolist()}. Give four finite numbers."
        )
    for kind, scores, starts in (
        ("object", graphs.object_scores, graphs.object_starts),
        ("relation", graphs.relation_scores, graphs.relation_starts),
    ):
        if not (usable := (scores >= 0) & (scores < np.inf)).all():
            row = usable.argmin()
            raise DataError(
                f"{_where(chunk, starts, row, kind)}: the score is {scores[row]:g}. Give a number "
                "from 0 to 1. If this is a model's own output, its weights may have diverged."
            )


def check_true_indices(predicted: Chunk, truth: Chunk) -> None:
    """In PredCls a prediction's indices are the truth's, whatever objects it lists itself."""
    graphs = predicted.graphs
    images = graphs.relation_images
    highest = np.maximum(*graphs.pairs.T) - graphs.object_starts[images]
    counts = np.diff(truth.graphs.object_starts)[images]
    if (outside := highest >= counts).any():
        row = outside.argmax()
        raise DataError(
            f"{_where(predicted, graphs.relation_starts, row, 'relation')}: it joins object "
            f"{highest[row]}, but the truth has {counts[row]} objects, and in predcls indices are "
            "the truth's, from 0. If the model found its own boxes, the protocol is sgdet."
        )


def _where(chunk: Chunk, starts: Indices, row: np.integer, kind: str) -> str:
    image = int(np.searchsorted(starts, row, "right")) - 1
    return f"{chunk.where(image)}, {kind} {row - starts[image]}"
