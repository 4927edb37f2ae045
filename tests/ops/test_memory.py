import pytest
import torch
from torch.testing import assert_close

from sgg.ops.cpu_fast import memory

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def every_size_is_large(monkeypatch):
    monkeypatch.setattr(memory, "_MIN_BYTES", 1)
    monkeypatch.setattr(memory, "_idle", [])


def maps(height=30):
    return memory.empty_maps((2, 8, height, 20), torch.float32, CPU)


def test_freed_memory_serves_a_photo_of_about_that_size():
    address = maps().data_ptr()
    assert address % 64 == 0
    assert [maps(height).data_ptr() == address for height in (25, 31, 5)] == [True, False, False]


@pytest.mark.parametrize(
    "hold", [torch.Tensor.detach, torch.Tensor.numpy, lambda held: held[1, ::2]]
)
def test_memory_is_not_lent_again_while_anything_reads_it(hold):
    held = hold(maps().fill_(1))
    maps().fill_(2)
    assert (held == 1).all()


def test_memory_that_a_gradient_needs_is_not_lent_again():
    weight = torch.ones((), requires_grad=True)
    loss = (maps().fill_(3) * weight).mean()
    maps().fill_(0)
    assert_close(torch.autograd.grad(loss, weight)[0], torch.tensor(3.0))


def test_idle_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "_MAX_IDLE_BYTES", 100_000)
    held = [maps(height) for height in range(1, 100)]
    del held
    assert 0 < sum(map(len, memory._idle)) <= 100_000


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_copies_have_the_values_and_pass_the_gradient(dtype):
    blocks = torch.randn(3, 4, 5, 6, requires_grad=True)
    copy, rows = memory.as_maps(blocks, dtype), memory.as_rows(blocks, dtype)
    assert copy.is_contiguous(memory_format=torch.channels_last)
    assert memory.as_maps(copy, dtype) is copy
    assert torch.equal(copy, blocks.to(dtype))
    assert torch.equal(rows, blocks.to(dtype).flatten(1))
    (copy.sum() + rows.sum()).backward()
    assert (blocks.grad == 2).all()
