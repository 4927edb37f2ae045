"""`optimize_for_cpu` changes no result."""

import copy
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

from sgg.models.layers.common import Conv2d, PerClassLinear
from sgg.models.layers.norms import FrozenBatchNorm
from sgg.models.optimize import frozen_weights, optimize_for_cpu
from sgg.ops.cpu_fast import dense, memory

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def every_size_is_large(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(dense, "_MIN_PRODUCT", 1)
    monkeypatch.setattr(dense, "FRESH_BYTES", 1)
    monkeypatch.setattr(memory, "FRESH_BYTES", 1)
    monkeypatch.setattr(memory, "_MIN_BYTES", 1)
    monkeypatch.setattr(dense, "_CACHED_BYTES", 300)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def fast(layer, **options):
    optimize_for_cpu(layer, **options)
    return layer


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
    conv = fast(Conv2d(16, 32, size, stride, size // 2, groups=groups)).to(device).eval()
    norm = random_norm(32).to(device)
    limit = 1e-4 if dtype is torch.float32 else 0.1
    for shape in [(2, 16, 9, 7), (1, 16, 1, 1), (0, 16, 5, 5), (3, 16, 20, 33)]:
        maps = torch.randn(shape, device=device)
        expected = plainly(conv, norm, maps)
        plus = torch.randn_like(expected)
        with torch.autocast(device, torch.bfloat16, dtype is torch.bfloat16):
            alone, summed = (
                conv(maps, norm=norm),
                conv(maps, norm=norm, residual=plus + 0, relu=True),
            )
        assert alone.dtype == summed.dtype == dtype
        assert_close(alone.float(), expected, atol=limit, rtol=0)
        assert_close(summed.float(), (expected + plus).relu(), atol=limit, rtol=0)


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "groups"),
    [(64, 96, 3, 1), (256, 256, 3, 32), (48, 48, 3, 1), (1024, 1024, 1, 1)],
)
@torch.no_grad()
def test_a_wide_fixed_convolution_is_torchs(inputs, outputs, size, groups):
    conv = fast(Conv2d(inputs, outputs, size, padding=size // 2, groups=groups)).eval()
    maps, norm = torch.randn(2, inputs, 9, 14), random_norm(outputs)
    expected = plainly(conv, norm, maps)
    plus = torch.randn_like(expected)
    assert_close(conv(maps, norm=norm, relu=True), expected.relu())
    assert_close(conv(maps, norm=norm, residual=plus + 0, relu=True), (expected + plus).relu())
    assert_close(conv(maps), nn.Conv2d.forward(conv, maps))


@pytest.mark.parametrize("stride", [1, 2])
@torch.no_grad()
def test_a_pointwise_convolution_takes_any_size_and_follows_its_weights(stride):
    conv, norm = fast(Conv2d(32, 64, 1, stride)).eval(), random_norm(64)
    for shape in [(2, 32, 9, 7), (1, 32, 1, 1), (0, 32, 5, 5), (3, 32, 20, 33)]:
        conv.weight.normal_(std=0.1)
        norm.bias.normal_()
        maps = torch.randn(shape)
        expected = plainly(conv, norm, maps)
        plus = torch.randn_like(expected)
        assert_close(conv(maps, norm=norm), expected)
        assert_close(conv(maps, norm=norm, residual=plus + 0, relu=True), (expected + plus).relu())


@pytest.mark.parametrize("shape", [(5, 24), (0, 24), (24,), (2, 3, 24)])
@pytest.mark.parametrize("halved", [False, True])
@torch.no_grad()
def test_a_fixed_linear_layer_takes_any_shape(shape, halved):
    layer, rows = fast(nn.Linear(24, 8)).eval(), torch.randn(shape)
    with torch.autocast("cpu", enabled=halved):
        expected = F.linear(rows, layer.weight, layer.bias).relu()
        assert_close(layer(rows).relu_(), expected, atol=0.02 if halved else 1e-5, rtol=0)


@torch.no_grad()
def test_prepared_weights_follow_every_change():
    conv, norm, maps = fast(Conv2d(4, 4, 3)).eval(), random_norm(4), torch.randn(1, 4, 5, 5)

    def train_unseen():
        conv.train()(maps)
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
        conv, maps = fast(Conv2d(4, 4, 3)).eval(), torch.randn(1, 4, 5, 5)
        assert_close(conv(maps), nn.Conv2d.forward(conv, maps))


def test_gradients_are_torchs_and_one_that_is_held_is_not_written_over():
    layer, held = fast(nn.Linear(24, 9), frozen=[]), []
    for count in (5, 1, 7, 3):
        rows = torch.randn(count, 24, requires_grad=True)
        wanted = (rows, layer.weight, layer.bias)
        found = torch.autograd.grad(layer(rows).relu_().square().sum(), wanted)
        expected = torch.autograd.grad(F.linear(*wanted).relu().square().sum(), wanted)
        assert_close(found, expected)
        if count > 3:
            held.append((found[1][2:], expected[1][2:]))
    assert_close(*zip(*held, strict=True))


def test_a_gradient_of_a_gradient():
    layer, rows = fast(nn.Linear(6, 4)), torch.randn(3, 6, requires_grad=True)

    def penalty_gradient(outputs):
        (slope,) = torch.autograd.grad(outputs.square().sum(), rows, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.weight)

    assert_close(penalty_gradient(layer(rows)), penalty_gradient(nn.Linear.forward(layer, rows)))


@pytest.mark.parametrize("lengths", [[7], [3, 7, 1], [7, 7]])
def test_the_lstm_gives_torchs_states_and_gradients(lengths):
    lstm = fast(nn.LSTM(100, 8, 2, bidirectional=True))
    rows = torch.randn(7, len(lengths), 100, requires_grad=True)

    def outcome(run):
        states, last = run(pack_padded_sequence(rows, lengths, enforce_sorted=False))
        loss = states.data.square().sum()
        return states.data, last, torch.autograd.grad(loss, [rows, *lstm.parameters()])

    assert_close(outcome(lstm), outcome(lambda packed: nn.LSTM.forward(lstm, packed)))
    assert_close(lstm(rows), nn.LSTM.forward(lstm, rows))


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("cls", [Conv2d, nn.Conv2d])
@torch.no_grad()
def test_a_write_through_data_shows_unless_the_layer_is_declared_frozen(cls):
    """That is how a momentum encoder is updated."""
    conv, maps = cls(4, 4, 3, bias=False).eval().requires_grad_(False), channels_last(1, 4, 5, 5)

    def assert_follows_a_write(then=lambda: None):
        before = conv(maps)
        conv.weight.data.mul_(2)
        then()
        assert_close(conv(maps), 2 * before)

    assert_follows_a_write()
    optimize_for_cpu(conv, frozen=[])
    for _ in range(2):
        assert_follows_a_write()
        with frozen_weights(conv):
            assert_close(conv(maps), cls.forward(conv, maps))
            assert conv.forward.packed
    optimize_for_cpu(conv)
    assert_follows_a_write(then=lambda: optimize_for_cpu(conv))


@pytest.mark.parametrize(
    ("make", "is_packed"),
    [
        (lambda: nn.Conv2d(16, 64, 1), True),
        (lambda: nn.Conv2d(16, 16, (3, 5), (1, 2), (2, 1), groups=16), True),
        (lambda: nn.Conv2d(16, 8, 3, dilation=2), False),
        (lambda: nn.Conv2d(16, 8, 3, padding="same"), False),
        (lambda: nn.Conv2d(16, 8, 3, padding=1, padding_mode="reflect"), False),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(16, 8, 3)), False),
        (lambda: nn.Linear(7, 3), True),
        (lambda: PerClassLinear(7, 3, "objects"), True),
    ],
)
@torch.no_grad()
def test_a_plugins_torch_layers_keep_their_results_and_layout(make, is_packed):
    layer = make().eval()
    inputs = [channels_last(2, 16, 9, 7), torch.randn(2, 16, 9, 7), torch.randn(16, 9, 7)]
    expected, names, cls = [*map(layer, inputs)], [*layer.state_dict()], type(layer)
    assert_close([*map(fast(layer), inputs)], expected, check_stride=True)
    assert (type(layer), [*layer.state_dict()]) == (cls, names)
    assert bool(layer.forward.packed) == is_packed


def test_a_layer_with_its_own_forward_keeps_it():
    class Doubled(nn.Linear):
        def forward(self, rows):
            return 2 * super().forward(rows)

    layer, rows = fast(Doubled(4, 4)), torch.randn(2, 4)
    assert_close(layer(rows), 2 * F.linear(rows, layer.weight, layer.bias))


def test_a_dropped_layer_is_freed_at_once():
    layer = weakref.ref(fast(nn.Linear(4, 4)))
    assert layer() is None


@torch.no_grad()
def test_an_export_sees_plain_layers():
    model = fast(nn.Sequential(Conv2d(16, 64, 1), nn.Linear(7, 3))).eval()
    model(maps := channels_last(1, 16, 9, 7))
    nodes = torch.export.export(model, (maps,)).graph.nodes
    called = [str(node.target) for node in nodes if node.op == "call_function"]
    assert called == ["aten.conv2d.default", "aten.linear.default"]
