"""The original's form of a prediction: numbered classes, and probabilities for each pair."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sgg.structures.errors import DataError
from sgg.structures.graph import Names, SceneGraph, names
from sgg.structures.vocabulary import Vocabulary, named_attributes

TRIPLETS_KEPT = 100


@dataclass(frozen=True)
class LegacyDecoder:
    """Validates one image's arrays, and names their classes. `where` starts each error."""

    vocabulary: Vocabulary
    where: str

    def error(self, cause: str) -> DataError:
        return DataError(f"{self.where}: {cause}")

    def array(self, values: Any, key: str, dtype: type, *shape: int) -> NDArray[Any]:
        """Return finite numbers of this shape, in which the rows may be -1 for any number."""
        try:
            with np.errstate(over="ignore"):
                array: NDArray[Any] = np.asarray(values, dtype)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise self.error(f"{key} is missing, or is not a table of numbers.") from None
        if array.size == 0:
            array = array.reshape(0, *shape[1:])
        if (
            array.ndim != len(shape)
            or array.shape[1:] != shape[1:]
            or shape[0] not in (-1, len(array))
        ):
            raise self.error(
                f"{key} has the shape {array.shape}, not {str(shape).replace('-1', 'n')}. Check "
                "that the file is whole, and that the vocabulary is the model's own."
            )
        if not np.isfinite(array).all():
            raise self.error(f"{key} holds NaN or infinity. The model may have diverged.")
        return array

    def named(self, numbers: NDArray[np.int64], key: str, known: tuple[str, ...]) -> Names:
        if len(outside := numbers[(numbers < 1) | (numbers > len(known))]):
            raise self.error(
                f"{key} holds {outside[0]}, but the vocabulary's numbers run from 1 to "
                f"{len(known)}. Give the model's own with --vocabulary."
            )
        return names(known)[numbers - 1]

    def objects(self, boxes: Any, labels: Any, key: str) -> dict[str, Any]:
        boxes = self.array(boxes, "bbox", np.float32, -1, 4)
        numbers = self.array(labels, key, np.int64, len(boxes))
        return {"boxes": boxes, "labels": self.named(numbers, key, self.vocabulary.objects)}

    def check_pairs(self, pairs: NDArray[np.int64], key: str, objects: int) -> None:
        if len(outside := pairs[(pairs < 0) | (pairs >= objects)]):
            raise self.error(
                f"{key} holds the index {outside[0]}, but the image has {objects} objects. "
                "Use 0-based positions among them."
            )

    def prediction(
        self, fields: dict[str, Any], keys: tuple[str, ...], keep: int | None, **header: Any
    ) -> SceneGraph:
        """Return a graph of each pair's best predicate, and the `keep` best of all triplets.

        `keys` name the labels, object scores, pairs, probabilities and attributes in `fields`.
        A `keep` of None gives only the best predicates that beat the background.
        """
        labels, scores, pair_key, probability_key, attribute_key = keys
        objects = self.objects(fields.get("bbox"), fields.get(labels), labels)
        count, columns = len(objects["boxes"]), self.vocabulary.num_predicates
        object_scores = self.array(fields.get(scores), scores, np.float32, count)
        pairs = self.array(fields.get(pair_key, ()), pair_key, np.int64, -1, 2)
        table = self.array(
            fields.get(probability_key, ()), probability_key, np.float32, len(pairs), columns
        )
        if pairs.tolist() == [[0, 0]]:  # the original's stand-in where there is no pair
            pairs, table = pairs[:0], table[:0]
        self.check_pairs(pairs, pair_key, count)
        if keep is None:
            rows = np.flatnonzero(table.argmax(1))
            predicates = table[rows].argmax(1) - 1
        else:
            rows, predicates = _worth_keeping(table[:, 1:], object_scores[pairs], keep)
        attributes = fields.get(attribute_key)
        if attributes is not None and self.vocabulary.attributes:
            shape = (count, self.vocabulary.num_attributes)
            attributes = self.array(attributes, attribute_key, np.float32, *shape)
            objects |= named_attributes(attributes, self.vocabulary)
        return SceneGraph(
            **header,
            **objects,
            object_scores=object_scores,
            pairs=pairs[rows],
            predicates=names(self.vocabulary.predicates)[predicates],
            relation_scores=table[rows, predicates + 1],
        )


def _worth_keeping(
    probabilities: NDArray[np.float32], ends: NDArray[np.float32], keep: int
) -> tuple[NDArray[np.intp], ...]:
    """Return the pair and predicate of each triplet that can affect a metric up to K = `keep`.

    80 objects make 316,000 triplets, and most cannot.
    """
    kept = np.ones(probabilities.shape, bool)
    if probabilities.size > keep:
        kept[:] = False
        kept[np.arange(len(kept)), probabilities.argmax(1)] = True
        # PredCls ranks by the probability alone.
        for scores in (probabilities * ends[:, :1] * ends[:, 1:], probabilities):
            kept |= scores >= np.partition(scores, -keep, axis=None)[-keep]
    return np.nonzero(kept & (probabilities != 0))
