"""A model's answer for one image, and its conversion to a graph."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgg.structures.attributes import named_attributes
from sgg.structures.graph import SceneGraph, names
from sgg.structures.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class Prediction:
    boxes: Tensor  # (n, 4) in pixels of the resized photo
    labels: Tensor  # (n,) from 1
    scores: Tensor  # (n,)
    pairs: Tensor  # (m, 2) best triplet first
    probabilities: Tensor  # (m, K) "no relation" first
    attributes: Tensor | None = None  # (n, A) scores from 0 to 1, "no attribute" first
    # (m,) each pair's predicate, 0 for none, where the model's own decoding departs from the
    # product of the scores. The order of `pairs` is then its own too, and the graph carries ranks.
    choices: Tensor | None = None

    @classmethod
    def of_objects(
        cls, boxes: Tensor, labels: Tensor, scores: Tensor, attributes: Tensor | None = None
    ) -> Self:
        pairs, probabilities = labels.new_zeros(0, 2), scores.new_zeros(0, 2)
        return cls(boxes, labels, scores, pairs, probabilities, attributes)

    @classmethod
    def ranked(
        cls, boxes: Tensor, labels: Tensor, scores: Tensor, pairs: Tensor, probabilities: Tensor
    ) -> Self:
        best = probabilities[:, 1:].amax(1) * scores[pairs[:, 0]] * scores[pairs[:, 1]]
        # A frequency table gives many pairs one score; a stable sort ranks them alike everywhere.
        order = best.argsort(descending=True, stable=True)
        return cls(boxes, labels, scores, pairs[order], probabilities[order])

    def cpu(self) -> Self:
        return replace(self, **{k: t.cpu() for k, t in vars(self).items() if t is not None})

    def is_finite(self) -> bool:
        return all(torch.isfinite(t).all() for t in (self.boxes, self.scores, self.probabilities))

    def to_graph(
        self,
        image_id: str,
        vocabulary: Vocabulary,
        *,
        top: int,
        also_pairs: NDArray[np.int64] | None = None,
    ) -> SceneGraph:
        """Return every object, still in the resized frame, and the triplets that scoring reads.

        Those are the best `top` with one predicate a pair, the best `top` with any number, and
        the best predicate of each of `also_pairs`.
        """
        pairs, scores = self.pairs.numpy(), self.scores.numpy()
        probabilities = self.probabilities.numpy()[:, 1:]
        chosen = np.zeros(probabilities.shape, bool)
        wanted = np.arange(len(pairs)) < top
        if also_pairs is not None:
            wanted |= np.isin(_pair_keys(pairs), _pair_keys(also_pairs))
        best = probabilities.argmax(1) if self.choices is None else self.choices.numpy() - 1
        wanted &= best >= 0
        chosen[wanted, best[wanted]] = True

        triplets = probabilities * scores[pairs[:, :1]] * scores[pairs[:, 1:]]
        # A pair outside the best `top` has `top` triplets ahead of all of its own.
        leading = np.sort(np.argsort(-triplets.max(1), kind="stable")[:top])
        places = np.argsort(-triplets[leading], axis=None, kind="stable")[:top]
        at, columns = np.unravel_index(places, chosen.shape)
        chosen[leading[at], columns] = True

        rows, predicates = chosen.nonzero()
        order = np.argsort(-triplets[rows, predicates], kind="stable")
        rows, predicates = rows[order], predicates[order]
        ranks = np.where(wanted[rows] & (predicates == best[rows]), rows, -1)
        graph = SceneGraph(
            id=image_id,
            boxes=self.boxes.numpy(),
            labels=names(vocabulary.objects[label - 1] for label in self.labels.tolist()),
            object_scores=scores,
            pairs=pairs[rows],
            predicates=names(vocabulary.predicates[predicate] for predicate in predicates),
            relation_scores=probabilities[rows, predicates],
            ranks=None if self.choices is None else ranks,
            **named_attributes(self.attributes, vocabulary),
        )
        return graph if graph.ranks is None else graph.with_relations(graph.best_first())


def _pair_keys(pairs: NDArray[np.int64]) -> NDArray[np.int64]:
    return pairs[:, 0] << 32 | pairs[:, 1]
