"""The three ops in the settings that a library outside torch can get wrong."""

import logging
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from sgg import native
from sgg.ops import dispatch
from sgg.ops.kernels import launch, self_check
from sgg.ops.nms import batched_nms, late_nms
from sgg.ops.roi_align import roi_align

CPU = torch.device("cpu")


@pytest.fixture
def run_all_ops():
    """Small enough that torch's own ops stay on one thread, which a forked child needs."""
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(1, 9, 9, 147, generator=generator).permute(0, 3, 1, 2).requires_grad_()
    corners = torch.rand(200, 2, generator=generator) * 8
    boxes = torch.cat([corners, corners + torch.rand(200, 2, generator=generator) * 6], dim=1)
    scores, groups = torch.rand(200, generator=generator), torch.arange(200) % 2
    zeros = torch.zeros(20, dtype=torch.int64)

    def run():
        pooled = roi_align(
            [features], boxes[:20], zeros, zeros, scales=[1.0], resolution=2, sampling_ratio=2
        )
        return [
            pooled.detach(),
            *torch.autograd.grad(pooled, features, pooled.detach()),
            batched_nms(boxes, scores, groups, 0.6),
            late_nms(scores.view(40, 5), boxes.view(40, 5, 4), 0.3),
        ]

    return run


def test_the_kernels_are_the_default_path(run_all_ops):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run_all_ops()
    assert {event.name for event in profile.events() if event.name.startswith("sgg::")} == {
        "sgg::roi_align",
        "sgg::roi_align_backward",
        "sgg::batched_nms",
        "sgg::late_nms",
    }


def test_the_kernels_import_nothing_that_is_slow_to_load():
    program = """
import sys, torch
from sgg.ops.cpu_fast.convolution import pointwise, winograd
from sgg.ops.nms import batched_nms, late_nms
from sgg.ops.roi_align import roi_align

maps, boxes, zeros = torch.ones(1, 32, 4, 4), torch.ones(2, 4), torch.zeros(2, dtype=torch.int64)
roi_align([maps], boxes, zeros, zeros, scales=[1.0], resolution=2, sampling_ratio=2)
batched_nms(boxes, boxes[:, 0], zeros, 0.5)
late_nms(boxes, torch.ones(2, 4, 4), 0.5)
weight, bias = torch.ones(64, 32, 3, 3), torch.ones(64)
result = winograd.winograd(maps, winograd.weights_at_points(weight, 1), bias, 1, False)
pointwise.pointwise(result, maps, weight[..., :1, :1], bias, bias, True, False)
print({"torchvision", "sympy", "torch._dynamo"} & {*sys.modules})
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_without_the_library_plain_versions_serve_with_one_warning(
    run_all_ops, reload_kernels, caplog
):
    expected = run_all_ops()
    reload_kernels(present=False)
    assert_close(run_all_ops(), expected)
    [warning] = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert "was not built" in warning.message
    assert "build_ext --inplace" in warning.message


@pytest.mark.parametrize("present", [True, False])
def test_no_tensor_is_made_on_the_default_device(run_all_ops, reload_kernels, present):
    expected = run_all_ops()
    reload_kernels(present=present)
    with torch.device("meta"):
        found = run_all_ops()
    assert_close(found, expected)


@pytest.mark.parametrize(("bits", "too_wide"), [(128, {"AVX2", "AVX-512"}), (256, {"AVX-512"})])
def test_every_instruction_set_gives_the_same_bits(
    run_all_ops, reload_kernels, monkeypatch, bits, too_wide
):
    expected = run_all_ops()
    monkeypatch.setenv("SGG_MAX_VECTOR_BITS", str(bits))
    reload_kernels(present=True)
    assert native.status().instructions not in {None, *too_wide}
    assert_close(run_all_ops(), expected, rtol=0, atol=0)


def test_python_threads_may_call_at_once(run_all_ops, set_threads):
    set_threads(2)
    expected = run_all_ops()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: run_all_ops(), range(6)))
    assert_close(results, [expected] * 6, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(set_threads):
    boxes, scores, groups = torch.zeros(8, 4), torch.ones(8), torch.arange(8) // 2

    def suppress():
        assert batched_nms(boxes, scores, groups, 0.5).tolist() == [True, False] * 4

    set_threads(2)
    suppress()
    child = multiprocessing.get_context("fork").Process(target=suppress)
    child.start()
    child.join(timeout=60)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0


def test_sound_kernels_pass_the_self_check_and_draw_no_global_random_numbers(kernel_device):
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(kernel_device.type), torch.device("meta"):
        assert dispatch._passes_self_check.__wrapped__(kernel_device)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("roi_align", lambda pooled: pooled.flip(2), "(ROIAlign differs"),
        ("roi_align_backward", lambda maps: [m * 1.001 for m in maps], "gradient of ROIAlign"),
        ("roi_align_backward", lambda maps: [m * torch.nan for m in maps], "gradient of ROIAlign"),
        ("batched_nms", lambda keep: keep.roll(1), "NMS differs"),
    ],
)
def test_a_wrong_result_fails_the_self_check(monkeypatch, caplog, name, spoil, message):
    sound = getattr(self_check, name)
    monkeypatch.setattr(self_check, name, lambda *arguments: spoil(sound(*arguments)))
    assert not dispatch._passes_self_check.__wrapped__(CPU)
    assert message in caplog.text
    assert "torchvision's CUDA ops are used" in caplog.text


def test_a_failed_launch_fails_the_self_check(monkeypatch, caplog):
    def fail(*_):
        raise native.KernelError("no kernel image is available")

    monkeypatch.setattr(launch, "_on_cpu", lambda name: fail)
    assert not dispatch._passes_self_check.__wrapped__(CPU)
    assert "no kernel image is available" in caplog.text
