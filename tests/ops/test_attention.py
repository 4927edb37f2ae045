import pytest
import torch
from torch.testing import assert_close

from sgg.ops.cpu_fast import attention as dispatch
from sgg.ops.kernels.attention import attention

# Tokens, heads and depth: none, one, short last tiles, and several blocks of keys.
SHAPES = [(0, 2, 8), (1, 1, 8), (7, 3, 16), (49, 2, 64), (131, 3, 24)]


def exact(queries, keys, values, bias):
    logits = torch.einsum("qhd,khd->hqk", queries.double(), keys.double()) / keys.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", (logits + bias).softmax(2), values.double()).float()


@pytest.mark.parametrize("bits", [128, 256, 512])
def test_it_is_attention(bits, reload_kernels, monkeypatch):
    monkeypatch.setenv("SGG_MAX_VECTOR_BITS", str(bits))
    reload_kernels(present=True)
    torch.manual_seed(0)
    for shape in SHAPES:
        tokens, bias = torch.randn(3, *shape), torch.randn(shape[0])
        assert_close(attention(*tokens, bias), exact(*tokens, bias))
        assert_close(attention(*tokens, None), exact(*tokens, 0))
        steep = torch.linspace(-300, 300, shape[0]).flip(0)  # exp overflows, and underflows
        assert_close(attention(*tokens, steep), exact(*tokens, steep), atol=1e-4, rtol=0)


def test_the_bits_do_not_depend_on_the_threads_and_a_nan_stays_in_its_head(set_threads):
    tokens = torch.randn(3, 200, 2, 16)
    tokens[1, 5, 1, 0] = torch.nan
    set_threads(1)
    alone = attention(*tokens, None)
    set_threads(7)
    assert_close(attention(*tokens, None), alone, rtol=0, atol=0, equal_nan=True)
    assert alone[:, 0].isfinite().all() and alone[:, 1].isnan().all()


@pytest.mark.parametrize("present", [True, False])
@pytest.mark.parametrize("depth", [6, 16])
@torch.no_grad()
def test_torch_serves_where_the_kernel_cannot(reload_kernels, present, depth):
    reload_kernels(present=present)
    tokens, bias = torch.randn(3, 20, 2, depth), torch.randn(20)
    assert_close(dispatch.attention(*tokens, bias), exact(*tokens, bias))


def test_the_op_refuses_what_it_would_overrun():
    queries, keys, values = torch.randn(3, 5, 2, 8)
    for wrong in (
        (queries, keys[:4], values, None),
        (queries, keys, values, torch.zeros(4)),
        (*torch.randn(3, 5, 2, 4), None),
    ):
        with pytest.raises(ValueError, match="one shape"):
            attention(*wrong)
