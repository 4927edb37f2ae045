"""The pruned search finds the very triplets of the exhaustive one."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sgg.config.build.model import build_model
from sgg.data.synthetic import VOCABULARY
from sgg.models.outputs import Prediction
from sgg.models.relation.pair_pruning import TopKPruner, score_with_pruning
from sgg.models.relation.pairs import candidate_pairs
from tests import tiny


def content(prediction, top):
    graph = prediction.to_graph("", VOCABULARY, top=top)
    return graph.pairs.tolist(), graph.predicates.tolist(), graph.relation_scores.tobytes()


def scene(count, seed, levels, overlapping=False):
    """With few `levels`, most scores tie, and many reach their bound exactly."""
    random = np.random.default_rng(seed)

    def scores(*shape):
        return torch.from_numpy(random.integers(levels + 1, size=shape) / levels).float()

    boxes = tiny.random_batch([count], seed).annotations[0].boxes
    found = Prediction.of_objects(boxes, torch.ones(count, dtype=torch.int64), scores(count))
    table = scores(count, count, VOCABULARY.num_predicates) * scores(count, count, 1)
    pairs = candidate_pairs(boxes, overlapping=overlapping)
    return found, pairs, lambda chunk: table[chunk[:, 0], chunk[:, 1]]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 30),
    st.integers(0, 1000),
    st.sampled_from([1, 2, 3, 10, 10**6]),
    st.booleans(),
    st.sampled_from([1, 7, 100]),
    st.integers(1, 70),
)
def test_the_best_triplets_are_those_of_all_pairs(count, seed, levels, overlapping, top, chunk):
    found, pairs, probabilities_of = scene(count, seed, levels, overlapping)
    exhaustive = found.with_pairs(pairs, probabilities_of(pairs))
    pruned = score_with_pruning(found, pairs, probabilities_of, TopKPruner(top), chunk)
    assert torch.equal(pruned.pairs[:top], exhaustive.pairs[:top])
    assert content(pruned, top) == content(exhaustive, top)
    assert torch.equal(
        score_with_pruning(found, pairs, probabilities_of, None, chunk).pairs, exhaustive.pairs
    )


def test_most_pairs_are_skipped_and_each_chunk_is_mirrored():
    found, pairs, probabilities_of = scene(80, 0, 10**6)
    chunks = []

    def watched(chunk):
        chunks.append(chunk)
        return probabilities_of(chunk)

    score_with_pruning(found, pairs, watched, TopKPruner(100), 63)
    assert 100 < sum(map(len, chunks)) < len(pairs) / 4
    assert all(torch.equal(chunk[::2], chunk[1::2].flip(1)) for chunk in chunks)


@pytest.mark.parametrize("effect", ["none", "TDE"])
@torch.no_grad()
def test_a_model_gives_the_same_bits_pruned(effect):
    torch.manual_seed(0)
    changes = {f"{tiny.HEAD}.CAUSAL.EFFECT_TYPE": effect, "TEST.RELATION.PAIRS_PER_CHUNK": 16}
    model = build_model(tiny.config("sgcls", changes), VOCABULARY).eval()
    for classifier in (model.head.context.decoder.classify, model.head.classify_context):
        classifier.weight.mul_(100)  # a trained model is sure of some things and not of others
    batch = tiny.random_batch([30])
    (exhaustive,), (pruned,) = model.predict(batch), model.predict(batch, pruner=TopKPruner(100))
    assert len(pruned.pairs) < len(exhaustive.pairs)
    assert content(pruned, 100) == content(exhaustive, 100)
