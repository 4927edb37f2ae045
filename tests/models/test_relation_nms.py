import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sgg.models.outputs import Prediction
from sgg.models.relation.nms import relation_nms
from sgg.models.relation.pair_pruning import PairPruner
from sgg.models.relation.pairs import candidate_pairs
from sgg.structures.boxes import iou
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary


def crowd(seed, count, predicates):
    """Boxes that overlap in chains, and probabilities that often tie."""
    random = np.random.default_rng(seed)
    boxes = torch.tensor(random.integers(0, 5, (count, 1)) * [3, 0, 3, 0] + [0, 0, 19, 19]).float()
    pairs = candidate_pairs(boxes, overlapping=False)
    pairs = pairs[torch.from_numpy(random.random(len(pairs)) < 0.8)]
    probabilities = torch.tensor(random.integers(1, 5, (len(pairs), predicates + 1))).float()
    labels, scores = random.integers(1, 3, count), random.integers(1, 5, count) / 4
    objects = (boxes, torch.tensor(labels), torch.tensor(scores).float())
    return Prediction.of_objects(*objects).with_pairs(
        pairs, probabilities / probabilities.sum(1, keepdim=True)
    )


def brute_force(prediction, threshold, protocol):
    boxes, labels, scores = (
        t.numpy() for t in (prediction.boxes, prediction.labels, prediction.scores)
    )
    pairs, probabilities = prediction.pairs.tolist(), prediction.probabilities.numpy()
    left, choices = probabilities.copy(), {}
    left[:, 0] = 0
    while len(choices) < len(pairs):
        entries = (place for place in np.ndindex(left.shape) if place[0] not in choices)
        row, predicate = max(entries, key=left.__getitem__)
        choices[row] = predicate
        for other, ends in enumerate(pairs):
            if all(
                labels[a] == labels[b] and iou(boxes[a], boxes[b]) >= threshold
                for a, b in zip(pairs[row], ends, strict=True)
            ):
                left[other, predicate] = 0

    def worth(row):
        subject, target = pairs[row]
        second = subject if protocol is Protocol.SGCLS else target
        return probabilities[row, choices[row]] * scores[subject] * scores[second]

    related = [row for row in range(len(pairs)) if choices[row]]
    return [[*pairs[row], choices[row]] for row in sorted(related, key=worth, reverse=True)]


@given(st.integers(0, 999), st.integers(0, 7), st.integers(1, 5), st.sampled_from([0.3, 0.6, 1.0]))
@pytest.mark.parametrize("protocol", Protocol)
def test_the_ranked_triplets_are_those_of_a_brute_force_search(
    protocol, seed, count, predicates, threshold
):
    prediction = crowd(seed, count, predicates)
    vocabulary = Vocabulary(("a", "b"), tuple(str(n + 1) for n in range(predicates)))
    graph = relation_nms(prediction, threshold, protocol).to_graph("1", vocabulary, top=100)
    ranked = graph.select_relations(np.flatnonzero(graph.ranks >= 0))
    assert ranked.ranks.tolist() == list(range(len(ranked.pairs)))
    found = np.column_stack([ranked.pairs, ranked.predicates.astype(int)]).tolist()
    assert found == brute_force(prediction, threshold, protocol)


def test_duplicates_take_different_predicates_and_the_third_gets_none():
    boxes = torch.tensor([[0.0, 0, 9, 9]] * 3 + [[50, 50, 70, 70]])
    pairs = torch.tensor([[0, 3], [1, 3], [2, 3], [3, 0]])
    probabilities = torch.tensor([[0, 0.9, 0.1], [0, 0.8, 0.2], [0.3, 0.6, 0.1], [0.4, 0.5, 0.1]])
    before = Prediction(boxes, torch.tensor([1, 1, 1, 2]), torch.ones(4), pairs, probabilities)
    after = relation_nms(before, 0.6, Protocol.PREDCLS)
    assert after.pairs.tolist() == [[0, 3], [3, 0], [1, 3], [2, 3]]
    assert after.choices.tolist() == [1, 1, 2, 0]
    assert torch.equal(after.probabilities, probabilities[[0, 3, 1, 2]])

    class AllButTheFirst(PairPruner):
        def objects(self, found):
            return torch.arange(4) > 0

    shown = relation_nms(before, 0.6, Protocol.SGDET, AllButTheFirst())
    assert shown.pairs.tolist() == [[1, 3], [2, 3]] and shown.choices.tolist() == [1, 2]
