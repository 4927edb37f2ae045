import math
from collections import Counter

import numpy as np
import pytest
import torch

from sgg.data.synthetic import VOCABULARY
from sgg.models.detectors.faster_rcnn.balanced_sampler import BalancedSampler
from sgg.models.detectors.faster_rcnn.box_head import DetectionSelector
from sgg.models.detectors.faster_rcnn.rpn import ProposalSelector, ScoredAnchors, cell_anchors
from sgg.models.detectors.faster_rcnn.targets import BoxCoder, Matcher
from sgg.models.features.frequency import log_prior
from sgg.models.features.words import glove_vectors
from sgg.models.layers.common import RunningMean
from sgg.models.outputs import Prediction
from sgg.models.relation.pairs import PairSampler, candidate_pairs
from sgg.ops.permutation import seeded
from sgg.structures.batch import Annotation
from sgg.structures.errors import DataError

RATIOS = (0.23232838, 0.63365731, 1.28478321, 3.15089189)


def strips(*spans):
    return torch.tensor([[start, 0, end, 9] for start, end in spans], dtype=torch.float32)


def truth(boxes, labels, relations=()):
    return Annotation(
        boxes, torch.tensor(labels).long(), torch.tensor(relations).long().view(-1, 3)
    )


def test_cell_anchors_round_at_the_scale_of_the_stride():
    assert cell_anchors(4, [32], RATIOS).tolist() == [
        [-30, -6, 33, 9], [-18, -10, 21, 13], [-14, -18, 17, 21], [-6, -22, 9, 25],
    ]  # fmt: skip
    assert cell_anchors(64, [512], RATIOS)[3].tolist() == [-112, -420, 175, 483]


def test_decoding_undoes_encoding_and_limits_growth():
    coder, boxes, references = (
        BoxCoder((10, 10, 5, 5)),
        strips((3, 40), (0, 0)),
        strips((0, 9), (5, 30)),
    )
    torch.testing.assert_close(coder.decode(coder.encode(boxes, references), references), boxes)
    huge = coder.decode(torch.tensor([[0, 0, 1e4, 0]]), strips((0, 15)))[0]
    assert huge[2] - huge[0] + 1 == pytest.approx(1000)


def test_matcher_bands_and_rescue():
    boxes = truth(strips((0, 9), (100, 109), (500, 509)), [3, 4, 5])
    candidates = strips((0, 9), (0, 19), (0, 39), (100, 149), (300, 309))  # IoU 1, .5, .25, .2, 0
    assert Matcher(0.7, 0.3)(candidates, boxes)[0].tolist() == [3, -1, 0, 0, 0]
    assert Matcher(0.5, 0.25)(candidates, boxes)[0].tolist() == [3, 3, -1, 0, 0]
    assert Matcher(0.7, 0.3, rescue=True)(candidates, boxes)[0].tolist() == [3, -1, 0, 4, 0]
    assert Matcher(0.7, 0.3)(candidates, truth(torch.zeros(0, 4), []))[0].tolist() == [0] * 5


def test_proposal_limits():
    anchors = strips((0, 9), (0, 10), (20, 29), (40, 41), (60, 69))
    logits = torch.tensor([[5.0, 4, 1, 3, 2], [-5, -4, -1, -3, -2]])
    scored, sizes = ScoredAnchors([anchors], [logits], [torch.zeros(2, 5, 4)]), [(100, 100)] * 2

    def starts(**options):
        select = ProposalSelector(
            **{"before_nms": 9, "after_nms": 9, "total": 9, "nms_threshold": 0.7} | options
        )
        return [boxes[:, 0].tolist() for boxes in select(scored, sizes)]

    assert starts() == [[0, 40, 60, 20], [20, 60, 40, 0]]
    assert starts(before_nms=2) == [[0], [20, 60]]
    assert starts(min_size=5, after_nms=2) == [[0, 60], [20, 60]]
    assert starts(total=5, per_batch=True) == [[0, 40, 60, 20], [20]]


def test_detections_keep_the_order_of_proposals_or_of_classes():
    scores = torch.tensor([[0, 0.2, 0.3], [0, 0.6, 0.1], [0, 0.4, 0.4]])
    boxes = strips((0, 9), (0, 10), (50, 59))[:, None].expand(-1, 3, -1)

    def found(per_class=0, per_image=0, one=False):
        rows, labels = DetectionSelector(0.15, 0.5, per_class, per_image, one)(scores, boxes)
        return list(zip(rows.tolist(), labels.tolist(), strict=True))

    assert found() == [(1, 1), (2, 1), (0, 2), (2, 2)]
    assert found(one=True) == [(0, 2), (1, 1), (2, 1)]
    assert found(per_class=1) == [(1, 1), (0, 2)]  # the earliest, not the best
    assert found(per_image=2) == [(1, 1), (2, 1), (2, 2)]  # a tie at the cut stays


def test_pairs_of_true_boxes():
    sampler = PairSampler(BalancedSampler(64, 0.25), 4, 0.5, overlapping_negatives=True)
    boxes = truth(strips((0, 9), (20, 29), (40, 49)), [1, 1, 1], [(0, 1, 7), (2, 2, 3)])
    assert sorted(sampler.of_true_boxes(boxes, seeded(0)).tolist()) == [
        [0, 1, 7], [0, 2, 0], [1, 0, 0], [1, 2, 0], [2, 0, 0], [2, 1, 0], [2, 2, 3],
    ]  # fmt: skip


def test_pairs_of_detections():
    annotated = truth(strips((0, 9), (100, 109)), [1, 2], [(0, 1, 7), (1, 0, 5)])
    # Two fits of the first box, one of the second, a background box, and a fit at exactly 0.5.
    boxes, labels = (
        strips((0, 9), (0, 15), (100, 109), (0, 9), (0, 19)),
        torch.tensor([1, 1, 2, 0, 1]),
    )

    def draw(seed, overlapping=False):
        sampler = PairSampler(BalancedSampler(64, 0.5), 1, 0.5, overlapping)
        return sorted(
            map(tuple, sampler.of_detections(boxes, labels, annotated, seeded(seed)).tolist())
        )

    assert sorted(p for *_, p in draw(0) if p) == [5, 7]
    unrelated = [(0, 1), (0, 4), (1, 0), (1, 4), (2, 4), (4, 0), (4, 1), (4, 2)]
    assert [(s, o) for s, o, p in draw(0) if not p] == unrelated
    assert [(s, o) for s, o, p in draw(0, True) if not p] == [x for x in unrelated if 2 not in x]
    subjects = Counter(s for seed in range(600) for s, _, p in draw(seed) if p == 7)
    assert subjects[0] / 600 == pytest.approx(1 / (1 + 10 / 16), abs=0.06)  # in proportion to IoU


def test_test_pairs_can_be_limited_to_those_that_overlap():
    boxes = strips((0, 9), (9, 20), (30, 40))
    assert candidate_pairs(boxes, overlapping=True).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("updates", [1, 200, 3000])
def test_a_running_mean_is_right_after_any_number_of_updates(updates):
    average = RunningMean(2)
    for _ in range(updates):
        average.update(torch.tensor([[1.0, -8], [3, 0]]))
    average.update(torch.zeros(0, 2))
    assert average.mean.tolist() == pytest.approx([2, -4], rel=1e-3)


def test_the_frequency_prior():
    counts = torch.zeros(3, 3, 3, dtype=torch.int32)
    counts[..., 0] = 1
    counts[1, 2] = torch.tensor([2, 6, 0])
    plain, smooth = log_prior(counts), log_prior(counts, smoothing=2)
    assert plain[1, 2].tolist() == pytest.approx([math.log(p + 1e-3) for p in (0.25, 0.75, 0)])
    assert plain[1, 1].tolist() == pytest.approx([math.log(p + 1e-3) for p in (1, 0, 0)], abs=1e-6)
    assert smooth[1, 1].exp().tolist() == pytest.approx(
        [1 / 7 + 1e-3, 6 / 7 + 1e-3, 1e-3], abs=1e-4
    )


def test_glove_gives_a_name_or_its_longest_word(tmp_path):
    path = tmp_path / "glove.6B.2d.txt"
    path.write_text("man 1 2\ntable 3 4\ndining 5 6\ncafé 7 8\nbroken 1\n", encoding="utf-8")
    vectors = glove_vectors(path, ["man", "dining table", "café", "Man"], 2)
    assert {name: vector.tolist() for name, vector in vectors.items()} == {
        "man": [1, 2], "dining table": [5, 6], "café": [7, 8],
    }  # fmt: skip
    with pytest.raises(DataError, match="line 5 is not a word and 2 numbers"):
        glove_vectors(path, ["broken"], 2)


def test_a_graph_holds_the_best_of_both_rankings_and_the_pairs_asked_for():
    pairs = candidate_pairs(torch.zeros(9, 4), overlapping=False)
    scores = torch.rand(9, generator=seeded(0))
    probabilities = (3 * torch.randn(72, 10, generator=seeded(1))).softmax(1)
    found = Prediction.of_objects(torch.zeros(9, 4), torch.ones(9).long(), scores)
    prediction = found.with_pairs(pairs, probabilities)
    worst = prediction.pairs[-1:].numpy()
    graph = prediction.to_graph("a", VOCABULARY, top=10, also_pairs=worst)

    every = sorted(
        ((row[p] * scores[s] * scores[o]).item(), s, o, VOCABULARY.predicates[p - 1])
        for (s, o), row in zip(pairs.tolist(), probabilities, strict=True)
        for p in range(1, 10)
    )[::-1]
    best_of_pair = [t for n, t in enumerate(every) if all(t[1:3] != u[1:3] for u in every[:n])]
    expected = sorted({*every[:10], *best_of_pair[:10], best_of_pair[-1]}, reverse=True)
    assert [(*pair, p) for pair, p in zip(graph.pairs.tolist(), graph.predicates, strict=True)] == [
        triplet[1:] for triplet in expected
    ]
    assert np.allclose(graph.triplet_scores(), [triplet[0] for triplet in expected])
