"""The scorer's native kernels. sgg.evaluation.reference_kernels defines each result."""

from ctypes import POINTER, Structure, c_bool, c_float, c_int32, c_int64, c_void_p
from enum import IntEnum
from functools import cache

import numpy as np
from numpy.ctypeslib import ndpointer

from sgg.native.library import Kernel, bind
from sgg.structures.packed import Indices, PackedGraphs

MISSED = np.iinfo(np.int64).max  # the place of a ground-truth relation that nothing matches


class Assignment(IntEnum):
    """Which of the ground-truth relations that a predicted triplet matches it counts for."""

    EVERY = 0
    BEST_FREE = 1  # the one that it overlaps most among those not yet taken
    BEST = 2  # the one that it overlaps most, and none if that is taken


_COLUMNS = ("object_starts", "relation_starts", "boxes", "labels", "pairs", "predicates")


class _Graphs(Structure):
    """The C view of a `PackedGraphs`."""

    _fields_ = (("images", c_int64), *((name, c_void_p) for name in _COLUMNS))

    def __init__(self, graphs: PackedGraphs) -> None:
        # Kept here because the structure holds only their addresses.
        self._arrays = [
            np.ascontiguousarray(getattr(graphs, name), np.float32 if name == "boxes" else np.int64)
            for name in _COLUMNS
        ]
        super().__init__(len(graphs), *(array.ctypes.data for array in self._arrays))


@cache
def _kernel(name: str) -> Kernel:
    graphs = POINTER(_Graphs)
    whole, real = ndpointer(np.int64, flags="C"), ndpointer(np.float32, flags="C")
    signatures: dict[str, list[type]] = {
        "rank_triplets": [graphs, real, real, whole, whole],
        "match_triplets": [graphs, graphs, whole, whole, c_float, c_int32, c_bool, whole],
        "overlapping_objects": [graphs, graphs, c_float, c_float, c_int64, whole, whole],
    }
    return bind(f"sgg_{name}", signatures[name])


def rank_triplets(graphs: PackedGraphs) -> tuple[Indices, Indices]:
    order, choices = np.empty((2, len(graphs.pairs)), np.int64)
    scores = graphs.triplet_scores, graphs.relation_scores
    _kernel("rank_triplets")(_Graphs(graphs), *scores, order, choices)
    return order, choices


def match_triplets(
    truth: PackedGraphs,
    predicted: PackedGraphs,
    rows: Indices,
    starts: Indices,
    threshold: float,
    assignment: Assignment,
    phrases: bool,
) -> Indices:
    places = np.empty(len(truth.pairs), np.int64)
    _kernel("match_triplets")(
        _Graphs(truth), _Graphs(predicted), rows, starts, threshold, assignment, phrases, places
    )
    return places


def overlapping_objects(
    truth: PackedGraphs, predicted: PackedGraphs, threshold: float, pad: int
) -> Indices:
    room, count = 2 * len(predicted.boxes), np.zeros(1, np.int64)
    while True:
        couples = np.empty((room, 2), np.int64)
        _kernel("overlapping_objects")(
            _Graphs(truth), _Graphs(predicted), threshold, pad, room, couples, count
        )
        if count[0] <= room:
            return couples[: count[0]]
        room = int(count[0])
