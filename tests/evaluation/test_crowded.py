"""Cutting an image into blocks changes no score, and spares most comparisons."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

import sgg
from sgg.evaluation import crowded, input_checks, reference_kernels
from sgg.evaluation.reporting.render import Table
from sgg.evaluation.zero_shot import ZeroShot
from tests.evaluation.scenes import VOCABULARY, couples, graph, line, rider

RULES = ["vg150", "strict", "vrd", "openimages"]
SEEN = ZeroShot.unseen_in({("man", "on", "man"), ("man", "near", "horse")}, "train")


def scores(truths, predictions, block, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(crowded, "BLOCK", block)
        patch.setattr(crowded, "_MIN_ROWS", 2)
        found = sgg.score(
            truths, predictions, "sgdet", vocabulary=VOCABULARY, zero_shot=SEEN, **options
        )
    return found.to_dict()


def crowd(objects, seed=0):
    """Return an image of boxes of all sizes, and a prediction that shifts them by up to 30%."""
    random = np.random.default_rng(seed)
    corners, sides = random.uniform(0, 999, (objects, 2)), 2 ** random.uniform(1, 7, (objects, 2))
    boxes, labels = np.c_[corners, corners + sides], random.choice(["man", "horse"], objects)
    relations = [(n, "on" if n % 3 else "near", (n + 1) % objects) for n in range(objects)]
    truth = graph(line("1", zip(labels.tolist(), boxes.tolist(), strict=True), relations))
    moved = boxes + random.uniform(-0.3, 0.3, boxes.shape) * np.tile(sides, 2)
    return truth, replace(
        truth,
        boxes=moved.astype(np.float32),
        labels=np.where(random.random(objects) < 0.1, "hat", truth.labels).astype(object),
        object_scores=random.random(objects, np.float32),
    )


@pytest.mark.parametrize("rules", RULES)
@settings(max_examples=10)
@given(images=couples("sgdet"))
def test_piles_of_boxes_with_ties(rules, images):
    images = [*images, (rider("99", (0, "on", 1)), None)]
    truths, predictions = (
        [graph(each) for each in side if each] for side in zip(*images, strict=True)
    )
    assert scores(truths, predictions, 1, rules=rules) == scores(
        truths, predictions, 2**40, rules=rules
    )


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("iou", [0.1, 0.5])
def test_a_crowd(rules, iou):
    truth, prediction = crowd(600)
    cut, whole = (
        scores([truth], [prediction], block, rules=rules, iou_threshold=iou)
        for block in (500, 2**40)
    )
    assert cut == whole and 0 < whole["R@100"] < 1


def test_comparisons_grow_with_the_objects(monkeypatch):
    made = []

    class Counting:
        rank_triplets = reference_kernels.rank_triplets

        def overlapping_objects(truth, predicted, *rules):
            made[-1] += np.diff(truth.object_starts) @ np.diff(predicted.object_starts)
            return reference_kernels.overlapping_objects(truth, predicted, *rules)

        def match_triplets(truth, predicted, rows, starts, *rules):
            made[-1] += np.diff(truth.relation_starts) @ np.diff(starts)
            return reference_kernels.match_triplets(truth, predicted, rows, starts, *rules)

    monkeypatch.setattr(crowded, "kernels", lambda: Counting)
    for objects in (200, 2000):
        made.append(0)
        scores(*zip(crowd(objects)), 1000)
    assert 0 < made[1] < 25 * made[0]


def test_each_name_is_folded_once(monkeypatch):
    folded = []
    monkeypatch.setattr(input_checks, "_plain", lambda name: folded.append(name) or name)
    truth, prediction = (
        graph(line("1", [(f"{kind}{n}", [0, 0, 9, 9]) for n in range(100)], [(0, "on", 1)]))
        for kind in "ab"
    )
    sgg.score([truth], [prediction], "sgdet")
    assert 200 <= len(folded) < 210


def test_a_table_finds_its_numeric_columns_once():
    rows = [["a", 1, ""], ["b", "", ""]]
    table = Table("", "xyz", rows, "", "")
    assert [table.is_numeric(n) for n in range(3)] == [False, True, False]
    rows.clear()
    assert table.is_numeric(1)
