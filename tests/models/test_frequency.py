"""The sparse frequency table, against the dense one."""

from pathlib import Path

import pytest
import torch

from sgg.checkpoints.file import Checkpoint
from sgg.checkpoints.state_dict import load_tensors, match_tensors
from sgg.compat.tensor_names import original_name
from sgg.models.contexts.vctree import _Relatedness
from sgg.models.features import frequency
from sgg.models.features.frequency import FrequencyBias

C, K = 12, 4
EVERY_PAIR = torch.cartesian_prod(torch.arange(C), torch.arange(C))


@pytest.fixture
def counts():
    random = torch.Generator().manual_seed(0)
    counts = torch.randint(1, 99, (C, C, K), generator=random, dtype=torch.int32)
    counts[..., 1:] *= torch.rand(C, C, 1, generator=random) < 0.3
    counts[0] = counts[:, 0] = 0
    return counts


def started(counts, smoothing=0.0, rows=C * C, build=lambda: FrequencyBias(C, K)):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frequency, "MAX_VALUES", rows * K)
        bias = build()
        bias.start_from_counts(counts.to_sparse(), smoothing)
    return bias


def values(bias):
    return bias(torch.arange(C), EVERY_PAIR)


def test_with_room_for_every_related_pair_it_starts_as_the_dense_one(counts):
    dense, sparse = started(counts), started(counts, rows=100)
    assert dense.listed is None and len(sparse.table) < 100
    torch.testing.assert_close(values(sparse), values(dense))
    relatedness = (
        started(counts, 0, rows, lambda: _Relatedness(C, saturated=False)) for rows in (100, C * C)
    )
    torch.testing.assert_close(*(each.table for each in relatedness))


@pytest.mark.parametrize("smoothing", [0, 20])
def test_the_commonest_pairs_keep_their_values_and_others_follow_their_labels(counts, smoothing):
    counts[5, 1:, 3] += 30  # too rare to be listed, but typical of the subject
    counts[7, 1:, 1] = 500
    dense, sparse = started(counts, smoothing), started(counts, smoothing, rows=2 * C + 12)
    assert sparse.table.shape == (2 * C + 12, K)
    assert sparse.listed.tolist() == [0, *range(7 * C + 1, 8 * C)]
    torch.testing.assert_close(values(sparse)[sparse.listed], values(dense)[sparse.listed])
    assert values(sparse).view(C, C, K)[:, 1, 3].argmax() == 5


def test_averages_over_labels_are_those_of_its_rows(counts):
    sparse, dense = started(counts, 5, rows=40), FrequencyBias(C, K)
    dense.start_from(values(sparse).view(C, C, K))
    logits, pairs = torch.randn(5, C), torch.tensor([[3, 0], [0, 1], [3, 4], [2, 3]])
    torch.testing.assert_close(*(each.as_subjects(logits.exp()) for each in (sparse, dense)))
    for some in (pairs, pairs[:0]):
        torch.testing.assert_close(*(each.expected(logits)(some) for each in (sparse, dense)))
        assert sparse(torch.arange(5), some).shape == (len(some), K)


def holding(bias):
    return torch.nn.ModuleDict({"head": torch.nn.ModuleDict({"frequency_bias": bias})})


@pytest.mark.parametrize(
    ("saved_rows", "built_rows", "of_the_original"),
    [(C * C, 40, False), (C * C, 40, True), (40, 50, False), (40, C * C, False)],
)
def test_a_checkpoint_keeps_its_layout(counts, saved_rows, built_rows, of_the_original):
    saved, built = started(counts, rows=saved_rows), started(counts * 0, rows=built_rows)
    tensors = holding(saved).state_dict()
    if of_the_original:
        tensors = {f"module.{original_name(name)}": tensor for name, tensor in tensors.items()}
    model = holding(built)
    matched = match_tensors(model, Checkpoint(Path(), tensors, None if of_the_original else {}))
    matched.require(model.state_dict(), extra=matched.extra, hint="")
    load_tensors(model, matched.tensors)
    assert torch.equal(values(built), values(saved)) and built.table.requires_grad
