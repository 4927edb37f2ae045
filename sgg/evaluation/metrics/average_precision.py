"""The scored predictions and precision-recall curves from which average precision is computed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sgg.structures.packed import Indices, Mask


def id_order(image_id: str) -> tuple[int, str]:
    """Return a sort key that orders numeric ids by value, as a data set and pycocotools do."""
    return len(image_id), image_id


@dataclass(frozen=True)
class _ScoredBatch:
    ids: Sequence[str]
    true_images: NDArray[np.unsignedinteger]
    true_classes: NDArray[np.unsignedinteger]
    classes: NDArray[np.unsignedinteger]  # ascending
    images: NDArray[np.unsignedinteger]
    scores: NDArray[np.float32]
    correct: Mask


@dataclass(frozen=True)
class PrecisionCurve:
    """One class's predictions, best first. Images are numbered in `id_order`."""

    true_images: Indices  # of each ground-truth instance
    images: Indices  # of each prediction
    correct: Mask

    def precisions(self) -> NDArray[np.float64]:
        """Return, for each true positive, the highest precision at its recall or beyond."""
        places = np.flatnonzero(self.correct) + 1
        return np.maximum.accumulate((np.arange(1, len(places) + 1) / places)[::-1])[::-1]


class ScoredPredictions:
    """The class, image, score and correctness of every prediction, in about 7 bytes each."""

    def __init__(self, classes: int) -> None:
        self._classes = classes
        self._batches: list[_ScoredBatch] = []

    def add(
        self,
        ids: Sequence[str],
        truth: tuple[Indices, Indices],
        predicted: tuple[Indices, Indices],
        scores: NDArray[np.float32],
        correct: Mask,
    ) -> None:
        """Add a batch. `truth` and `predicted` are each (images, classes).

        Within an image, equal scores keep this order.
        """
        images, classes = predicted
        small = np.minimum(classes, self._classes).astype(np.min_scalar_type(self._classes))
        order = np.argsort(small, kind="stable")
        ranked_images = _narrow(images[order])
        self._batches.append(
            _ScoredBatch(
                ids,
                _narrow(truth[0]),
                _narrow(truth[1]),
                small[order],
                ranked_images,
                scores[order],
                correct[order],
            )
        )

    def merge(self, other: Self) -> None:
        self._batches += other._batches

    def curves(self) -> Iterator[tuple[int, PrecisionCurve]]:
        """Yield each class that has ground truth, with its curve. Equal scores go by image id."""
        ids = [image_id for batch in self._batches for image_id in batch.ids]
        numbers = np.argsort(sorted(range(len(ids)), key=lambda row: id_order(ids[row])))
        starts = np.cumsum([0] + [len(batch.ids) for batch in self._batches])
        numbered = [
            (batch, numbers[a:b])
            for batch, (a, b) in zip(self._batches, pairwise(starts), strict=True)
        ]
        for number in sorted({n for batch in self._batches for n in batch.true_classes.tolist()}):
            parts = [_of_class(batch, images, number) for batch, images in numbered]
            true_images, images, scores, correct = map(np.concatenate, zip(*parts, strict=True))
            order = np.lexsort((images, -scores))
            yield number, PrecisionCurve(true_images, images[order], correct[order])


def _narrow(numbers: Indices) -> NDArray[np.unsignedinteger]:
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


def _of_class(
    batch: _ScoredBatch, images: Indices, number: int
) -> tuple[Indices, Indices, NDArray[np.float32], Mask]:
    rows = slice(
        *np.searchsorted(batch.classes, np.array([number, number + 1], batch.classes.dtype))
    )
    true_images = images[batch.true_images[batch.true_classes == number]]
    return true_images, images[batch.images[rows]], batch.scores[rows], batch.correct[rows]
