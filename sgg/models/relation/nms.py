"""Relation NMS, as in PE-Net: pairs that are near duplicates take different predicates."""

import heapq
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgg.models.outputs import Prediction
from sgg.models.relation.pair_pruning import PairPruner
from sgg.ops.boxes import iou_matrix
from sgg.structures.protocol import Protocol


def relation_nms(
    prediction: Prediction, threshold: float, protocol: Protocol, pruner: PairPruner | None = None
) -> Prediction:
    """Return a CPU prediction with each pair's predicate chosen, and the pairs ranked by it."""
    # An object that will be hidden must not take a predicate from one that is shown.
    if pruner and (shown := pruner.objects(prediction)) is not None:
        kept = shown[prediction.pairs].all(1)
        pairs, probabilities = prediction.pairs[kept], prediction.probabilities[kept]
        prediction = replace(prediction, pairs=pairs, probabilities=probabilities)
    tables = prediction.probabilities, prediction.pairs, alike_objects(prediction, threshold)
    choices = torch.from_numpy(_choose(*(table.numpy() for table in tables)))
    return ranked_by_choices(prediction, choices, protocol)


def alike_objects(prediction: Prediction, threshold: float) -> Tensor:
    """Return (n, n): whether two objects are one, or have one label and an IoU of `threshold`."""
    boxes, labels = prediction.boxes, prediction.labels
    rows = torch.arange(boxes.shape[0], device=boxes.device)
    alike = (iou_matrix(boxes, boxes) >= threshold) & (labels[:, None] == labels)
    return alike | (rows[:, None] == rows)


def ranked_by_choices(prediction: Prediction, choices: Tensor, protocol: Protocol) -> Prediction:
    """Return the prediction with each pair's chosen predicate, best triplet first."""
    pairs, probabilities, scores = prediction.pairs, prediction.probabilities, prediction.scores
    # PE-Net's published SGCls results count the subject's score twice and the object's not at all.
    second = pairs[:, 0 if protocol is Protocol.SGCLS else 1]
    worth = probabilities.gather(1, choices[:, None])[:, 0] * scores[pairs[:, 0]] * scores[second]
    order = worth.masked_fill(choices == 0, -1).argsort(descending=True, stable=True)
    return replace(
        prediction, pairs=pairs[order], probabilities=probabilities[order], choices=choices[order]
    )


def _choose(
    probabilities: NDArray[np.float32], pairs: NDArray[np.int64], alike: NDArray[np.bool_]
) -> NDArray[np.int64]:
    """Return each pair's predicate, or 0 if its rivals took all. The surest pair chooses first."""
    # The last row stands for the pairs that were not scored.
    left = np.pad(probabilities, ((0, 1), (0, 0)))
    left[:, 0] = 0
    choices = left[:-1].argmax(1)
    row_of = np.full(alike.shape, -1)
    row_of[pairs[:, 0], pairs[:, 1]] = np.arange(len(pairs))

    contested = np.flatnonzero((alike.sum(1) > 1)[pairs].any(1))
    queue = sorted(zip((-left[contested].max(1)).tolist(), contested.tolist(), strict=True))
    while queue:
        claim, row = heapq.heappop(queue)
        best = left[row].argmax()
        if left[row, best] < -claim:  # a rival has taken its predicate since it was queued
            heapq.heappush(queue, (-float(left[row, best]), row))
            continue
        choices[row] = best
        subject, target = pairs[row]
        left[row_of[alike[subject]][:, alike[target]], best] = 0
    return choices
