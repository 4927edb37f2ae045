"""What sgg changes in the process for a GPU. The driver's answers are stand-ins."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from sgg.runtime import world
from sgg.runtime.devices import Precision, resolve_device, using_device
from sgg.structures.errors import ConfigError
from sgg.testing.harness import random_batch

GPU = torch.device("cuda:1")


@pytest.fixture
def current(monkeypatch):
    """Two GPUs, and each thread's current one."""

    class Current(threading.local):
        index = 0

    current = Current()

    @contextmanager
    def device(chosen):
        before, current.index = current.index, chosen.index
        try:
            yield
        finally:
            current.index = before

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current.index)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: pytest.fail("it would outlast sgg"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda at: SimpleNamespace(uuid=at))
    return current


def switches():
    return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.cudnn_sdp_enabled()


def test_the_gpu_and_its_switches_are_set_only_inside_sggs_calls(current):
    precision = Precision.resolve("float32", resolve_device("cuda:1"))
    assert (current.index, *switches()) == (0, "tf32", True)
    with pytest.raises(KeyError), precision.autocast():
        assert current.index == 1 and switches() == ("ieee", False)
        raise KeyError
    assert (current.index, *switches()) == (0, "tf32", True)
    with world.join_world(GPU):
        assert current.index == 1 and switches() == ("ieee", False)


def test_the_switches_hold_until_the_last_user_leaves(current):
    first, second = using_device(GPU), using_device(GPU)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert switches() == ("ieee", False)
    second.__exit__(None, None, None)
    assert switches() == ("tf32", True)


def test_tf32_is_restored_whichever_api_the_caller_set_it_with():
    program = """
import contextlib, torch
from sgg.runtime.devices import using_device

torch.cuda.device, backends = contextlib.nullcontext, torch.backends
ops = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)

def state():
    values = [op.fp32_precision for op in ops]
    for old in ("torch.get_float32_matmul_precision()", "backends.cudnn.allow_tf32"):
        with contextlib.suppress(RuntimeError):
            values.append(eval(old))
    return values

for setting in (
    "",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'none'; backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
):
    exec(setting)
    before = state()
    with using_device(torch.device("cuda:0")):
        assert state()[:5] == ["ieee"] * 4 + ["highest"], (setting, state())
    assert state() == before, (setting, before, state())
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("capability", "warns"), [((7, 5), True), ((8, 0), False)])
def test_a_gpu_that_emulates_bfloat16_is_reported(monkeypatch, caplog, capability, warns):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert Precision.resolve("bfloat16", GPU).dtype is torch.bfloat16
    assert ("only emulates bfloat16" in caplog.text) == warns


@pytest.mark.parametrize(
    ("names", "error"),
    [
        (("cuda:0", "cuda:0"), "would both use the GPU cuda:0. Give the device as cuda"),
        (("cuda:1", "cuda:0"), "NCCL's turn"),
    ],
)
def test_two_processes_on_one_gpu_are_refused(current, monkeypatch, names, error):
    store, own = dist.HashStore(), threading.local()

    def start_nccl(*_, **__):
        raise ConfigError("NCCL's turn")

    def join(rank):
        own.rank = rank
        with pytest.raises(ConfigError, match=error), world.join_world(resolve_device(names[rank])):
            pass

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(store, own.rank, 2)]))
    monkeypatch.setattr(dist, "init_process_group", start_nccl)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(join, (0, 1)))


def test_a_copy_to_apples_gpu_is_waited_for(monkeypatch):
    batch, options = random_batch([2]), []
    monkeypatch.setattr(torch.Tensor, "to", lambda self, _, **given: options.append(given) or self)
    batch.to(torch.device("mps"))
    assert options == [{}] * 4
