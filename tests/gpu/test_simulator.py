"""Every `cuda` test passes on the simulated GPU, which catches what a real one would."""

import re
import subprocess
import sys

import pytest
import torch

from tests import tiny
from tests.gpu import simulator

# One process for each, so that they can run side by side. The first match counts.
PARTS = {"runs": "tests/gpu/test_runs.py", "models": "tests/gpu/", "others": "tests/"}


def files_of(part):
    paths = sorted((tiny.ROOT / "tests").rglob("test_*.py"))
    for path in (each for each in paths if "mark.cuda" in each.read_text("utf-8")):
        name = path.relative_to(tiny.ROOT).as_posix()
        if part == next(key for key, start in PARTS.items() if name.startswith(start)):
            yield name


@pytest.mark.parametrize(
    ("part", "kind"),
    [*((part, "not slow") for part in PARTS), pytest.param("runs", "slow", marks=pytest.mark.slow)],
)
def test_the_cuda_tests_pass_on_the_simulated_gpu(part, kind, tmp_path):
    if reason := simulator.why_unavailable():
        pytest.skip(reason)
    options = ["-q", "-rfEs", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    chosen = ["-p", simulator.__name__, "-m", f"cuda and {kind}", *files_of(part)]
    ended = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *chosen],
        cwd=tiny.ROOT,
        env=tiny.environment(CUDA_VISIBLE_DEVICES=""),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert ended.returncode == 0, ended.stdout
    assert set(re.findall(r"(?m)^SKIPPED .*?: (.*)$", ended.stdout)) <= {"needs two GPUs"}


@pytest.mark.cuda
@pytest.mark.parametrize(
    "mistake",
    [
        lambda values: values + torch.ones(4),
        lambda values: torch.cat([values, torch.ones(4)]),
        lambda values: torch.ones(4)[values.long()],
        lambda values: values.numpy(),
        lambda values: values.pin_memory(),
        lambda values: values.long()[None] @ values.long()[:, None],
        lambda values: values.half()[None] @ values[:, None],
        lambda values: values.uniform_(generator=torch.Generator()),
    ],
)
def test_a_device_mistake_is_an_error(mistake):
    with pytest.raises((RuntimeError, TypeError)):
        mistake(torch.ones(4, device="cuda"))


@pytest.mark.cuda
def test_tf32_can_be_refused():
    if not simulator.is_installed():
        pytest.skip("needs the simulated GPU")
    maps = torch.ones(1, 1, 2, 2, device="cuda")
    with simulator.refusing_tf32(), pytest.raises(RuntimeError, match="would run in TF32"):
        torch.conv2d(maps, maps)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("work", "ops", "waits"),
    [
        (lambda values: (values + 1).view(2, 2).t(), 1, 0),
        (lambda values: values.sum().item(), 1, 1),
        (lambda values: values[values > 0], 2, 1),
        (lambda values: values.nonzero(), 1, 1),
        (lambda values: values.cpu(), 1, 1),
        (lambda values: values.new_tensor([1, 2]), 1, 1),
        (lambda values: torch.ones(4).cuda(non_blocking=True), 1, 1),
        (lambda values: torch.ones(4).pin_memory().cuda(non_blocking=True), 1, 0),
    ],
)
def test_ops_and_waits_are_counted(counting, work, ops, waits):
    values = torch.ones(4, device="cuda")
    with counting() as counts:
        work(values)
    assert (counts.ops.total(), counts.waits.total()) == (ops, waits)
