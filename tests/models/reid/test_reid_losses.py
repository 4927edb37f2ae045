"""The losses of re-identification against plain, dense versions of them."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from sgg.models.reid.model import batch_hard_triplet_loss
from sgg.runtime.world import DistContext
from tests import tiny
from tests.models.reid import sharded_losses
from tests.models.reid.sharded_losses import CASES, MARGIN, SCALE, WIDTH, drawn, inputs, partial_fc

ALONE = DistContext()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    command = [sys.executable, sharded_losses.__file__, folder]
    subprocess.run(command, env=tiny.environment(), check=True, timeout=600)
    return folder


def margin_loss(embeddings, centres, targets, *, angular=False):
    cosines = F.normalize(embeddings) @ F.normalize(centres).T
    lowered = (cosines.acos() + MARGIN).cos() if angular else cosines - MARGIN
    logits = SCALE * torch.where(F.one_hot(targets, len(centres)) > 0, lowered, cosines)
    return F.cross_entropy(logits, targets)


def dense(kind, rows):
    """Return what one step should give, in float64."""
    points, targets, weights = inputs(rows)
    weights = weights.double().requires_grad_()
    embeddings = F.normalize(points.double() @ weights)
    if kind == "memory":
        memory = F.normalize(drawn(rows, WIDTH)).double()
        logits, count = embeddings @ memory.T / 0.05, min(6, rows)
        soft = torch.zeros_like(logits).scatter(1, logits.topk(count).indices, 1 / count)
        loss = -(soft.scatter(1, targets[:, None], 1) * logits.log_softmax(1)).sum(1).mean()
        loss.backward()
        for row in targets.unique():
            seen = F.normalize(embeddings[targets == row].detach().sum(0), dim=0)
            memory[row] = F.normalize(0.07 * memory[row] + 0.93 * seen, dim=0)
        return loss, weights.grad, memory
    centres = partial_fc(rows, ALONE).centres.detach().double().requires_grad_()
    loss = margin_loss(embeddings, centres, targets, angular=kind == "arcface")
    loss.backward()
    return loss, weights.grad, centres.grad


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_sharded_layer_gives_the_dense_loss_and_gradients(case, processes, results):
    ranks = [torch.load(results / f"{rank}of{processes}.pth")[case] for rank in range(processes)]
    loss, gradient, table = dense(*case)
    assert torch.cat([rank["ids"] for rank in ranks]).tolist() == list(range(case[1]))
    joined = torch.cat([rank["rows" if case[0] == "memory" else "layer.centres"] for rank in ranks])
    assert (joined - table).abs().max() < 1e-5 * table.abs().max()
    for rank in ranks:
        assert rank["loss"] == pytest.approx(loss.item(), rel=1e-6)
        assert (rank["weights"] - gradient).abs().max() < 1e-5


def test_the_first_centres_are_the_same_on_any_number_of_processes():
    whole = partial_fc(10_000, ALONE).centres
    parts = [partial_fc(10_000, DistContext(rank, 3)).centres for rank in range(3)]
    assert [len(part) for part in parts] == [3334, 3333, 3333]
    assert torch.equal(torch.cat(parts), whole) and len(whole.unique(dim=0)) == 10_000
    assert whole.std().item() == pytest.approx(0.01, rel=0.02)


@pytest.mark.parametrize(("rate", "count"), [(0.1, 10), (0.01, 5)])
def test_a_sample_has_the_batchs_identities_and_their_dense_loss(rate, count):
    classifier, (points, targets, _) = partial_fc(100, ALONE, rate).double(), inputs(100)
    points = points.double()
    (loss := classifier(points, targets)).backward()
    gradient = classifier.centres.grad.coalesce()
    chosen = gradient.indices()[0]
    assert len(chosen) == count and set(targets.tolist()) <= set(chosen.tolist())
    centres = classifier.centres.detach()[chosen].requires_grad_()
    (expected := margin_loss(points, centres, torch.searchsorted(chosen, targets))).backward()
    torch.testing.assert_close((loss, gradient.values()), (expected, centres.grad))


def test_only_sampled_centres_and_their_momentum_change():
    classifier, (points, targets, _) = partial_fc(100, ALONE, 0.2), inputs(100)
    optimizer = torch.optim.SGD(classifier.parameters(), 0.05, 0.9, weight_decay=0.1, fused=True)
    classifier.update_sampled_only(optimizer)
    centres, momentum = classifier.centres.detach().clone(), torch.zeros(100, WIDTH)
    for _ in range(3):
        classifier(points, targets).backward()
        gradient = classifier.centres.grad.coalesce()
        rows = gradient.indices()[0]
        momentum[rows] = 0.9 * momentum[rows] + gradient.values() + 0.1 * centres[rows]
        centres[rows] -= 0.05 * momentum[rows]
        optimizer.step()
    torch.testing.assert_close(classifier.centres.detach(), centres)
    torch.testing.assert_close(optimizer.state_dict()["state"], {0: {"momentum_buffer": momentum}})
    assert 20 < momentum.any(1).sum() <= 60


def test_the_angular_margin_never_rewards_moving_away():
    classifier = partial_fc(2, ALONE, angular=True)
    classifier.centres.data = torch.eye(WIDTH)[[0, 2]]
    angles = torch.linspace(1, torch.pi, 50)
    points = F.pad(torch.stack([angles.cos(), angles.sin()], 1), (0, WIDTH - 2))
    losses = torch.stack([classifier(point[None], torch.tensor([0])) for point in points])
    assert (losses.diff() >= 0).all() and losses[-1] > losses[-5]


def test_the_triplet_loss_takes_the_hardest_of_each_kind():
    points = torch.tensor([[0.0], [0], [3], [4], [9], [20], [20]], requires_grad=True)
    loss = batch_hard_triplet_loss(points, torch.tensor([0, 0, 0, 1, 1, 2, 2]), 0.3)
    assert loss.item() == pytest.approx(((0.3 + 3 - 1) + (0.3 + 5 - 1)) / 7)
    loss.backward()
    assert points.grad.isfinite().all()  # though some distances are 0
