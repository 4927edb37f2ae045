"""The scored predictions and precision-recall curves from which average precision is computed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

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
    true_classes: NDArray[np.unsignedinteger]  # ascending
    classes: NDArray[np.unsignedinteger]  # ascending
    images: NDArray[np.unsignedinteger]
    scores: NDArray[np.float32]
    correct: Mask

    def of_class(self, number: int, images: Indices) -> tuple[NDArray[Any], ...]:
        """Return one class's columns, with the batch's images renumbered as `images`."""
        bounds = np.array([number, number + 1], self.classes.dtype)
        rows = slice(*np.searchsorted(self.classes, bounds))
        true_images = images[self.true_images[slice(*np.searchsorted(self.true_classes, bounds))]]
        return true_images, images[self.images[rows]], self.scores[rows], self.correct[rows]


@dataclass(frozen=True)
class PrecisionCurve:
    """One class's predictions, best first. Images are numbered in `id_order`."""

    true_images: Indices  # of each ground-truth instance
    images: Indices  # of each prediction
    correct: Mask

    def precisions(self) -> NDArray[np.float64]:
        return interpolated_precisions(self.correct)


def interpolated_precisions(correct: Mask) -> NDArray[np.float64]:
    """Return, for each true positive, the highest precision at its recall or beyond."""
    places = np.flatnonzero(correct) + 1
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
        ranked = small[order], _narrow(images[order]), scores[order], correct[order]
        true_classes: NDArray[Any] = truth[1].astype(small.dtype)
        order = np.argsort(true_classes, kind="stable")
        true_images, true_classes = _narrow(truth[0][order]), true_classes[order]
        self._batches.append(_ScoredBatch(ids, true_images, true_classes, *ranked))

    def merge(self, other: Self) -> None:
        self._batches += other._batches

    def curves(self) -> Iterator[tuple[int, PrecisionCurve]]:
        """Yield each class that has ground truth, with its curve. Equal scores go by image id."""
        ids = [image_id for batch in self._batches for image_id in batch.ids]
        numbers = np.argsort(sorted(range(len(ids)), key=lambda row: id_order(ids[row])))
        by_batch = np.split(numbers, np.cumsum([len(batch.ids) for batch in self._batches]))
        numbered = list(zip(self._batches, by_batch, strict=False))
        for number in sorted({n for batch in self._batches for n in batch.true_classes.tolist()}):
            parts = [batch.of_class(number, images) for batch, images in numbered]
            true_images, images, scores, correct = map(np.concatenate, zip(*parts, strict=True))
            order = np.lexsort((images, -scores))
            yield number, PrecisionCurve(true_images, images[order], correct[order])


def _narrow(numbers: Indices) -> NDArray[np.unsignedinteger]:
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))
