import numpy as np
import pytest

from sgg.evaluation import reid
from sgg.evaluation.reid import count_matches, reid_metrics


def on_a_circle(*angles):
    return np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)


def test_matches_at_ranks_two_and_four_after_the_own_camera_is_left_out():
    identities, cameras = np.array([0, 0, 1, 0, -1, 0]), np.array([1.0, 1, 1, 2, 2, 3])
    is_query = np.arange(6) == 0
    embeddings = on_a_circle(0, 0.1, 0.2, 0.3, 0.4, 0.5)
    metrics = reid_metrics(embeddings, identities, cameras, is_query, ~is_query)
    assert metrics == {"CMC@1": 0, "CMC@5": 1, "CMC@10": 1, "mAP": 0.5}


def test_a_model_that_embeds_all_crops_alike_gets_no_first_rank():
    every, identities = np.ones(4, bool), np.array([0, 0, 1, 1])
    metrics = reid_metrics(on_a_circle(0, 0, 0, 0), identities, np.arange(4.0), every, every)
    assert metrics["CMC@1"] == 0 and metrics["mAP"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("seed", range(4))
def test_it_agrees_with_sorting_the_gallery_for_each_query(seed, monkeypatch):
    monkeypatch.setattr(reid, "_PAIRS_PER_CHUNK", 200)
    random = np.random.default_rng(seed)
    embeddings = on_a_circle(*random.uniform(0, 6, 80)).astype(float)
    identities, cameras = random.integers(-1, 20, 80), random.integers(0, 8, 80) / 2
    is_query, in_gallery = random.random((2, 80)) < 0.7
    firsts, precisions, counts = [], [], np.zeros(80, int)
    for query in np.flatnonzero(is_query & (identities >= 0)):
        is_same = identities == identities[query]
        kept = in_gallery & ~(is_same & (abs(cameras - cameras[query]) < 1))
        ranks = 1 + np.flatnonzero(is_same[kept][np.argsort(-embeddings[kept] @ embeddings[query])])
        counts[query] = len(ranks)
        if len(ranks):
            firsts.append(ranks[0])
            precisions.append(np.mean([(n + 1) / rank for n, rank in enumerate(ranks)]))
    assert 0 < len(firsts) < is_query.sum()
    assert count_matches(identities, cameras, is_query, in_gallery).tolist() == counts.tolist()
    expected = {f"CMC@{k}": np.mean(np.array(firsts) <= k) for k in (1, 5, 10)}
    metrics = reid_metrics(embeddings, identities, cameras, is_query, in_gallery)
    assert metrics == pytest.approx(expected | {"mAP": np.mean(precisions)})
