from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given

from sgg.evaluation import reference_kernels
from sgg.native import library, triplets
from sgg.native.triplets import Assignment
from sgg.structures.packed import NameIndex, PackedGraphs
from tests.evaluation.scenes import VOCABULARY, couples, graph, line
from tests.evaluation.simulation import World

pytestmark = pytest.mark.skipif(not library.load("cpu").handle, reason="needs the native build")


def assert_same(images):
    name_index = NameIndex(VOCABULARY)
    truth, predicted = (
        PackedGraphs.of_graphs(side, "", name_index) for side in zip(*images, strict=True)
    )

    def same(kernel, *arguments):
        result = getattr(triplets, kernel)(*arguments)
        np.testing.assert_array_equal(result, getattr(reference_kernels, kernel)(*arguments))
        return result

    order, _ = same("rank_triplets", predicted)
    for threshold in (0.25, 0.5):
        for option in (0, 1):
            same("overlapping_objects", truth, predicted, threshold, option)
            for assignment in Assignment:
                ranking = order, predicted.relation_starts
                same("match_triplets", truth, predicted, *ranking, threshold, assignment, option)


@given(couples("sgdet"))
def test_crowded_images_with_ties(images):
    assert_same([(graph(truth), graph(guess or truth)) for truth, guess in images])


def test_fractional_boxes_and_thousands_of_triplets():
    world = World(VOCABULARY, seed=0)
    truths = [world.truth(number) for number in range(4)]
    assert_same([(truth, world.prediction(truth, objects=80, triplets=3000)) for truth in truths])


def test_degenerate_boxes_and_a_negative_zero():
    boxes = [[5, 5, 5, 5], [9, 9, 2, 2], [3, 3, 2, 8], [-4, -4, 6, 6], [0, 0, 3e38, 3e38]]
    relations = [(s, "on", o) for s in range(5) for o in range(5)]
    truth = graph(line("1", [("man", box) for box in boxes], relations))
    scores = np.resize(np.float32([0.0, -0.0, 1e-45, 1]), len(relations))
    assert_same([(truth, replace(truth, relation_scores=scores))])
