import math
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sgg.data.samplers import training_batches
from sgg.data.statistics import predicate_counts, predicates_by_image
from sgg.debias import DEBIAS_METHODS, DebiasSetup, TrainingImage
from sgg.formats.table import GraphTable
from sgg.models.detectors.faster_rcnn.balanced_sampler import BalancedSampler
from sgg.models.relation.pairs import PairSampler
from sgg.ops.permutation import seeded
from sgg.structures.batch import Annotation
from sgg.structures.graph import SceneGraph, names
from sgg.structures.vocabulary import Vocabulary


def method(name, counts, *, seed=0, smoothing=0.0, **options):
    vocabulary = Vocabulary(("thing",), tuple(map(str, range(len(counts)))))
    setup = DebiasSetup(vocabulary, torch.tensor([0.0, *counts]), smoothing, seed)
    return DEBIAS_METHODS[name](setup, DEBIAS_METHODS[name].Options(**options))


def test_a_pair_counts_once_and_ids_follow_the_models_names():
    def graph(*relations):
        pairs = np.array([pair for *pair, _ in relations], np.int64).reshape(-1, 2)
        objects = {"boxes": np.zeros((2, 4), np.float32), "labels": names("aa")}
        return SceneGraph(id="1", **objects, pairs=pairs, predicates=names(r[2] for r in relations))

    first = graph((0, 1, "on"), (0, 1, "on"), (0, 1, "near"), (1, 0, "near"))
    table = GraphTable.of_graphs([first, graph(), graph((0, 1, "on")), graph((0, 1, "left out"))])
    vocabulary = Vocabulary(("a",), ("unused", "on", "near"))
    assert predicate_counts(table[:3], vocabulary) == pytest.approx([0, 0, 5 / 3, 4 / 3])
    assert predicates_by_image(table[:3], vocabulary) == [[2, 2, 3, 3], [], [2]]
    assert predicate_counts(table[1:2], vocabulary).tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("counts", "options", "weights"),
    [
        ((100, 10000), {}, (1, 1.969, 0.031)),
        ((100, 10000), {"beta": 0, "background": 0.2}, (0.2, 1, 1)),
        ((1, 3), {"beta": 1 - 1e-9}, (1, 1.5, 0.5)),
        ((0, 1), {}, (1, 1, 1)),
        ((0, 10, 30, 100), {"scheme": "median_frequency"}, (1, 20, 2, 2 / 3, 0.2)),
    ],
)
def test_rarer_predicates_weigh_more(counts, options, weights):
    found = method("reweighting", counts, **options).weights
    assert found.tolist() == pytest.approx(weights, abs=5e-4)


def test_the_weighted_loss_is_divided_by_the_sum_of_the_weights():
    logits, targets = torch.randn(9, 4, generator=seeded(0)), torch.arange(9) % 4
    weighted = method("reweighting", (5, 50, 500))
    expected = F.cross_entropy(logits, targets, weighted.weights)
    assert weighted.loss(logits, targets).item() == pytest.approx(expected.item())
    flat, plain = (
        method(name, (5, 50, 500), smoothing=0.1, **options).loss(logits, targets).item()
        for name, options in (("reweighting", {"beta": 0}), ("none", {}))
    )
    assert flat == pytest.approx(plain) != F.cross_entropy(logits, targets).item()


def test_logit_adjustment_takes_off_the_log_of_each_share():
    logits = torch.randn(5, 4, generator=seeded(0))
    change = method("logit_adjustment", (0, 9, 90), tau=0.5).adjust(logits) - logits
    expected = [0, *(-0.5 * math.log(share) for share in (0.01, 0.09, 0.9))]
    torch.testing.assert_close(change, torch.tensor(expected).expand(5, 4))
    assert torch.equal(method("logit_adjustment", (0, 9, 90), tau=0).adjust(logits), logits)


def test_an_image_is_repeated_as_its_rarest_predicate_asks():
    repeats = method("resampling", (971, 25, 4)).repeats([[], [1, 1], [1, 2], [3, 2, 1]])
    assert repeats == [1, 1, 2, 5]
    batches = training_batches(np.zeros(4, bool), 3, 0, repeats)
    assert Counter(np.ravel(list(islice(batches, 3))).tolist()) == dict(enumerate(repeats))


def test_a_fraction_of_a_repeat_is_rounded_at_random_once_a_run():
    def repeats(seed):
        return method("resampling", (936, 64), seed=seed).repeats([[2]] * 3)  # 1.25 each

    drawn = [repeats(seed) for seed in range(400)]
    assert {tuple(each) for each in drawn} == {(1, 1, 1), (2, 2, 2)}
    assert np.mean(drawn) == pytest.approx(1.25, abs=0.06) and drawn[:20] == [
        *map(repeats, range(20))
    ]


@pytest.mark.parametrize("detected", [False, True])
@pytest.mark.parametrize("dropped", ["ignored", "background"])
def test_common_relations_are_dropped_from_a_repeated_image(detected, dropped):
    resampling = method("resampling", (996, 4), dropped=dropped)
    sampler = PairSampler(BalancedSampler(100, 1.0), 1, 0.5, overlapping_negatives=False)
    boxes = torch.arange(3)[:, None] * 20 + torch.tensor([0.0, 0, 9, 9])

    def fates(rarest):
        """Count what the pairs (0, 1) and (1, 2) are trained as."""
        truth = Annotation(boxes, torch.ones(3).long(), torch.tensor([[0, 1, 1], [1, 2, rarest]]))
        images = (
            TrainingImage(boxes, truth.labels, truth, detected, seeded(n), sampler)
            for n in range(400)
        )
        drawn = [{(s, o): p for s, o, p in resampling.sample_pairs(i).tolist()} for i in images]
        return [Counter(each.get(pair) for each in drawn) for pair in ((0, 1), (1, 2))]

    common, rare = fates(rarest=2)
    fate = 0 if dropped == "background" and not detected else None
    assert rare == {2: 400} and common.keys() == {1, fate}
    assert common[fate] / 400 == pytest.approx(0.72, abs=0.06)
    assert fates(rarest=1) == [{1: 400}] * 2
