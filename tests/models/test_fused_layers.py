"""The fast layers give what torch's own give."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

from sgg.models.layers.fused import LSTM, Conv2d, Linear
from sgg.models.layers.norms import FrozenBatchNorm
from sgg.ops.cpu_fast import dense, memory

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def every_size_is_large(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(dense, "_LEAST_PRODUCT", 1)
    monkeypatch.setattr(dense, "FRESH_BYTES", 1)
    monkeypatch.setattr(memory, "FRESH_BYTES", 1)
    monkeypatch.setattr(memory, "_LEAST_BYTES", 1)
    monkeypatch.setattr(dense, "_CACHED_BYTES", 300)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def random_norm(channels):
    norm = FrozenBatchNorm(channels)
    for buffer in norm.buffers():
        buffer.uniform_(0.5, 2)
    return norm


def plainly(conv, norm, maps):
    statistics = (norm.running_mean, norm.running_var, norm.weight, norm.bias)
    return F.batch_norm(nn.Conv2d.forward(conv, maps), *statistics, eps=1e-30)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("size", "stride", "groups"), [(1, 1, 1), (1, 2, 1), (3, 2, 4), (7, 1, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_fixed_convolution_takes_any_size(device, size, stride, groups, dtype):
    conv = Conv2d(16, 32, size, stride, size // 2, groups=groups).to(device).eval()
    norm = random_norm(32).to(device)
    limit = 1e-4 if dtype is torch.float32 else 0.1
    for shape in [(2, 16, 9, 7), (1, 16, 1, 1), (0, 16, 5, 5), (3, 16, 20, 33)]:
        maps = torch.randn(shape, device=device)
        expected = plainly(conv, norm, maps)
        plus = torch.randn_like(expected)
        with torch.autocast(device, torch.bfloat16, dtype is torch.bfloat16):
            alone, summed = conv(maps, norm=norm), conv(maps, norm=norm, onto=plus + 0, relu=True)
        assert alone.dtype == summed.dtype == dtype
        assert_close(alone.float(), expected, atol=limit, rtol=0)
        assert_close(summed.float(), (expected + plus).relu(), atol=limit, rtol=0)


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "groups"),
    [(64, 96, 3, 1), (256, 256, 3, 32), (48, 48, 3, 1), (1024, 1024, 1, 1)],
)
@torch.no_grad()
def test_a_wide_fixed_convolution_is_torchs(inputs, outputs, size, groups):
    conv = Conv2d(inputs, outputs, size, padding=size // 2, groups=groups).eval()
    maps, norm = torch.randn(2, inputs, 9, 14), random_norm(outputs)
    expected = plainly(conv, norm, maps)
    plus = torch.randn_like(expected)
    assert_close(conv(maps, norm=norm, relu=True), expected.relu())
    assert_close(conv(maps, norm=norm, onto=plus + 0, relu=True), (expected + plus).relu())
    assert_close(conv(maps), nn.Conv2d.forward(conv, maps))


@pytest.mark.parametrize("stride", [1, 2])
@torch.no_grad()
def test_a_pointwise_convolution_takes_any_size_and_follows_its_weights(stride):
    conv, norm = Conv2d(32, 64, 1, stride).eval(), random_norm(64)
    for shape in [(2, 32, 9, 7), (1, 32, 1, 1), (0, 32, 5, 5), (3, 32, 20, 33)]:
        conv.weight.normal_(std=0.1)
        norm.bias.normal_()
        maps = torch.randn(shape)
        expected = plainly(conv, norm, maps)
        plus = torch.randn_like(expected)
        assert_close(conv(maps, norm=norm), expected)
        assert_close(conv(maps, norm=norm, onto=plus + 0, relu=True), (expected + plus).relu())


@pytest.mark.parametrize("shape", [(5, 24), (0, 24), (24,), (2, 3, 24)])
@pytest.mark.parametrize("halved", [False, True])
@torch.no_grad()
def test_a_fixed_linear_layer_takes_any_shape(shape, halved):
    layer, rows = Linear(24, 8).eval(), torch.randn(shape)
    with torch.autocast("cpu", enabled=halved):
        expected = F.linear(rows, layer.weight, layer.bias).relu()
        assert_close(layer(rows, relu=True), expected, atol=0.02 if halved else 1e-5, rtol=0)


@torch.no_grad()
def test_prepared_weights_follow_every_change():
    conv, norm, maps = Conv2d(4, 4, 3).eval(), random_norm(4), torch.randn(1, 4, 5, 5)

    def train_unseen():
        conv.train()
        conv.weight.data.mul_(2)  # as a fused optimizer may, leaving the version alone
        conv.eval()

    for change in (
        lambda: None,
        lambda: conv.weight.add_(1),
        lambda: norm.running_var.mul_(3),
        lambda: conv.load_state_dict(Conv2d(4, 4, 3).state_dict(), assign=True),
        train_unseen,
    ):
        change()
        assert_close(conv(maps, norm=norm), plainly(conv, norm, maps), atol=1e-4, rtol=1e-4)
    for twin in (copy.deepcopy(conv), pickle.loads(pickle.dumps(conv))):
        assert torch.equal(twin(maps), conv(maps))


def test_a_layer_made_and_run_in_inference_mode():
    with torch.inference_mode():
        conv, maps = Conv2d(4, 4, 3).eval(), torch.randn(1, 4, 5, 5)
        assert_close(conv(maps), nn.Conv2d.forward(conv, maps))


def test_gradients_are_torchs_and_one_that_is_held_is_not_written_over():
    layer, held = Linear(24, 9), []
    for count in (5, 1, 7, 3):
        rows = torch.randn(count, 24, requires_grad=True)
        wanted = (rows, layer.weight, layer.bias)
        found = torch.autograd.grad(layer(rows, relu=True).square().sum(), wanted)
        expected = torch.autograd.grad(F.linear(*wanted).relu().square().sum(), wanted)
        assert_close(found, expected)
        if count > 3:
            held.append((found[1][2:], expected[1][2:]))
    assert_close(*zip(*held, strict=True))


def test_a_gradient_of_a_gradient():
    layer, rows = Linear(6, 4), torch.randn(3, 6, requires_grad=True)

    def penalty_gradient(outputs):
        (slope,) = torch.autograd.grad(outputs.square().sum(), rows, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.weight)

    assert_close(penalty_gradient(layer(rows)), penalty_gradient(nn.Linear.forward(layer, rows)))


@pytest.mark.parametrize("lengths", [[7], [3, 7, 1], [7, 7]])
def test_the_lstm_gives_torchs_states_and_gradients(lengths):
    lstm, rows = LSTM(100, 8, 2, bidirectional=True), torch.randn(7, len(lengths), 100)
    rows.requires_grad_()

    def outcome(states_of):
        states = states_of(pack_padded_sequence(rows, lengths, enforce_sorted=False)).data
        return states, torch.autograd.grad(states.square().sum(), [rows, *lstm.parameters()])

    assert_close(outcome(lstm.states), outcome(lambda packed: lstm(packed)[0]))
