import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sgg.ops.kernels.int8_linear import int8_linear, int8_pack
from sgg.ops.kernels.launch import has_wide_vectors

pytestmark = pytest.mark.skipif(not has_wide_vectors(), reason="the kernel needs AVX2")


@pytest.fixture(params=[256, 512])
def any_width(request, reload_kernels, monkeypatch):
    monkeypatch.setenv("SGG_MAX_VECTOR_BITS", str(request.param))
    reload_kernels(present=True)


def layer(inputs, outputs):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    return weight, bias, torch.randn(inputs), torch.rand(inputs) + 0.5


def run(rows, weight, bias, centre, gain):
    return int8_linear(rows, *int8_pack(weight, bias, centre, gain), centre, gain)


def reference(rows, weight, bias, centre, gain):
    """The same rounding, with exact sums."""
    scaled, smoothed = weight * (1 / gain), (rows - centre) * gain
    groups = scaled.unflatten(1, (-1, 4, 2, 2))
    sums = torch.stack([(sign * groups).clamp(min=0).sum((2, 4)) for sign in (1, -1)], 1)
    factor = 124 / sums.flatten(1).amax(1, keepdim=True)
    low, high = smoothed.aminmax(dim=1, keepdim=True)
    step = (high - low) / 255
    rounded = ((smoothed - low) * (1 / step)).round().double() * step + low
    product = F.linear(rounded, (scaled * factor).round().double() / factor)
    return (product + F.linear(centre.double(), weight.double(), bias.double())).float()


@pytest.mark.parametrize(("inputs", "outputs"), [(16, 64), (48, 192), (272, 128)])
def test_it_is_the_rounded_layer(any_width, inputs, outputs):
    operands = layer(inputs, outputs)
    for count in (0, 1, 5, 37):
        rows = operands[2] + torch.randn(count, inputs) * torch.logspace(-1, 1, count)[:, None]
        found, exact = run(rows, *operands), F.linear(rows, *operands[:2])
        assert_close(found, reference(rows, *operands), atol=1e-3, rtol=1e-5)
        assert (found - exact).norm() <= 0.03 * exact.norm()


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_saturate(any_width, sign):
    weight, rows = torch.full((64, 32), float(sign)), torch.ones(1, 32)
    rows[0, 0] = 0  # so that every other byte is 255
    found = run(rows, weight, None, torch.zeros(32), torch.ones(32))
    assert_close(found, F.linear(rows, weight), rtol=0.04, atol=0)


def test_smoothing_rescues_a_layer_with_one_large_channel():
    weight, rows = layer(64, 64)[0], torch.randn(20, 64)
    rows[:, 0], weight[:, 0] = 100 * rows[:, 0] + 1000, weight[:, 0] / 100
    centre, gain, exact = torch.zeros(64), torch.ones(64), F.linear(rows, weight)
    plain = (run(rows, weight, None, centre, gain) - exact).norm()
    centre[0], gain[0] = 1000, 0.01
    assert (run(rows, weight, None, centre, gain) - exact).norm() < plain / 20


def test_a_rows_bits_depend_on_no_other_row_nor_on_the_cpu(
    set_threads, reload_kernels, monkeypatch
):
    operands, rows = layer(96, 192), torch.randn(50, 96)
    rows[0, 7], rows[1, 95], rows[2] = torch.nan, torch.inf, operands[2]
    set_threads(5)
    together = run(rows, *operands)
    assert together[:2].isnan().all()
    assert_close(together[2], F.linear(rows[2], *operands[:2]))  # it has no range at all
    set_threads(1)
    monkeypatch.setenv("SGG_MAX_VECTOR_BITS", "256")
    reload_kernels(present=True)
    assert torch.equal(run(rows[20:23], *operands), together[20:23])


def test_the_ops_refuse_what_they_would_overrun():
    weight, bias, centre, gain = layer(32, 64)
    packed, terms = int8_pack(weight, bias, centre, gain)
    for wrong in ((weight[:48], None, centre, gain), (weight, bias, centre[:16], gain)):
        with pytest.raises(ValueError, match="multiple of 64 outputs"):
            int8_pack(*wrong)
    with pytest.raises(ValueError, match="do not suit 32 inputs"):
        int8_linear(torch.ones(2, 16), packed, terms, centre, gain)
    with pytest.raises(ValueError, match="int8_pack returned"):
        int8_linear(torch.ones(2, 32), packed, terms[:2], centre, gain)
