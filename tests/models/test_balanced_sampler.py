import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from sgg.models.detectors.faster_rcnn.balanced_sampler import BalancedSampler
from sgg.ops.permutation import seeded

counts = st.integers(0, 400)


def shuffled_labels(positives, negatives, ignored):
    labels = torch.cat(
        [1 + torch.arange(positives) % 7, torch.zeros(negatives), -torch.ones(ignored)]
    )
    return labels.long()[torch.randperm(len(labels), generator=seeded(1))]


@given(counts, counts, counts, st.integers(1, 512), st.floats(0, 1), st.integers(0, 2**32))
@example(0, 300, 5, 256, 0.5, 0)
@example(300, 0, 5, 256, 0.5, 0)
@example(0, 0, 0, 256, 0.5, 0)
@example(40, 600_000, 90_000, 256, 0.5, 0)
@example(300_000, 300_000, 0, 256, 0.25, 0)
def test_sample(positives, negatives, ignored, size, fraction, seed):
    labels, sampler = (
        shuffled_labels(positives, negatives, ignored),
        BalancedSampler(size, fraction),
    )
    positive, negative = sampler(labels, seeded(seed))
    rows = torch.cat([positive, negative])

    assert ((rows >= 0) & (rows < len(labels))).all()
    assert len(rows.unique()) == len(rows)
    assert (labels[positive] > 0).all() and (labels[negative] == 0).all()
    assert len(positive) == min(positives, int(size * fraction))
    assert len(negative) == min(negatives, size - len(positive))
    assert torch.equal(torch.cat(sampler(labels, seeded(seed))), rows)


def test_another_seed_draws_another_sample():
    labels, sampler = shuffled_labels(100, 1000, 0), BalancedSampler(64, 0.5)
    assert not torch.equal(sampler(labels, seeded(0))[1], sampler(labels, seeded(1))[1])


def test_every_candidate_is_as_likely():
    labels, sampler, hits = shuffled_labels(20, 60, 10), BalancedSampler(20, 0.25), torch.zeros(90)
    for seed in range(2000):
        hits[torch.cat(sampler(labels, seeded(seed)))] += 1
    assert (hits[labels >= 0] / 2000).tolist() == pytest.approx([0.25] * 80, abs=0.04)  # 4 sigma
    assert not hits[labels < 0].any()


def test_draws_cover_the_whole_of_a_long_list():
    labels, sampler = torch.zeros(400_000, dtype=torch.int64), BalancedSampler(10_000, 0.5)
    tenths = torch.bincount(sampler(labels, seeded(0))[1] // 40_000)
    assert ((tenths - 1000) ** 2 / 1000).sum() < 27.9  # chi-square, p = 0.001


@pytest.mark.cuda
def test_a_gpu_gets_the_same_sample():
    labels, sampler = shuffled_labels(50, 500_000, 100), BalancedSampler(256, 0.5)
    on_gpu = torch.cat(sampler(labels.cuda(), seeded(3)))
    assert torch.equal(on_gpu.cpu(), torch.cat(sampler(labels, seeded(3))))
