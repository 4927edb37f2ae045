import math
from collections import Counter

import numpy as np
import pytest
import torch
import torchvision

from sgg import native
from sgg.ops import reference
from sgg.ops.kernels import nms as kernel
from sgg.ops.nms import batched_nms
from sgg.ops.reference import batched_nms as plain_nms


def make_inputs(count, group_count, *, whole_pixels=True):
    generator = torch.Generator().manual_seed(count)
    corners = torch.rand(count, 2, generator=generator) * 60 - 10
    # Some sides are zero or negative.
    boxes = torch.cat([corners, corners + torch.rand(count, 2, generator=generator) * 30 - 3], 1)
    scores = torch.randint(20, (count,), generator=generator) / 20
    groups = (torch.randint(group_count, (count,), generator=generator) - 1) * 2**40
    return boxes.round() if whole_pixels else boxes, scores, groups


@np.errstate(invalid="ignore")  # two empty boxes
def by_definition(boxes, scores, groups, threshold):
    boxes, groups = boxes.numpy(), groups.numpy()
    areas = (boxes[:, 2:] - boxes[:, :2] + 1).prod(axis=1)
    keep = np.zeros(len(boxes), dtype=bool)
    for i in np.argsort(-scores.numpy(), kind="stable"):
        sides = np.minimum(boxes[i, 2:], boxes[:, 2:]) - np.maximum(boxes[i, :2], boxes[:, :2]) + 1
        common = sides.clip(min=0).prod(axis=1)
        above = common / (areas[i] + areas - common) > np.float32(threshold)
        keep[i] = not (above & keep & (groups == groups[i])).any()
    return keep.tolist()


def survivors(device, boxes, scores, groups, threshold, limit=0):
    """The kernel's answer, after checking that the plain version gives it too."""
    boxes = torch.as_tensor(boxes, dtype=torch.float32)
    inputs = boxes, torch.as_tensor(scores), torch.as_tensor(groups)
    keep = batched_nms(*(tensor.to(device) for tensor in inputs), threshold, limit)
    assert (keep.dtype, keep.device) == (torch.bool, device)
    assert keep.tolist() == plain_nms(*inputs, threshold, limit).tolist()
    return keep.tolist()


@pytest.mark.parametrize("threshold", [0, 0.3, 0.7, 1])
@pytest.mark.parametrize(
    ("count", "group_count"), [(0, 1), (1, 1), (64, 1), (65, 1), (300, 4), (1300, 1), (2000, 700)]
)
def test_matches_plain(kernel_device, count, group_count, threshold):
    assert len(survivors(kernel_device, *make_inputs(count, group_count), threshold)) == count


def test_fractional_boxes_follow_the_definition(kernel_device):
    inputs = make_inputs(500, 3, whole_pixels=False)
    keep = survivors(kernel_device, *inputs, 0.4)
    assert keep == by_definition(*inputs, 0.4)
    assert 50 < sum(keep) < 450


@pytest.mark.parametrize(("threshold", "kept"), [(0.5, True), (0.499, False)])
def test_suppresses_only_above_the_threshold_counting_inclusive_pixels(
    kernel_device, threshold, kept
):
    boxes = [[0, 0, 1, 0], [0, 0, 0, 0]]
    assert survivors(kernel_device, boxes, [0.9, 0.8], [0, 0], threshold) == [True, kept]


@pytest.mark.parametrize("limit", [1, 63, 64, 100, 10_000])
def test_a_limit_keeps_the_best_survivors_of_each_group(kernel_device, limit):
    _, scores, groups = inputs = make_inputs(1500, 3)
    unlimited = by_definition(*inputs, 0.5)
    expected, counts = [False] * len(scores), Counter()
    for row in scores.argsort(descending=True, stable=True).tolist():
        counts[int(groups[row])] += unlimited[row]
        expected[row] = unlimited[row] and counts[int(groups[row])] <= limit
    assert min(counts.values()) > 100
    assert survivors(kernel_device, *inputs, 0.5, limit) == expected


@pytest.fixture
def fallback_calls(monkeypatch):
    """The number of boxes in each call of torchvision's NMS."""
    calls, nms = [], torchvision.ops.nms

    def counted(boxes, *rest):
        calls.append(len(boxes))
        return nms(boxes, *rest)

    monkeypatch.setattr(torchvision.ops, "nms", counted)
    return calls


@pytest.mark.parametrize("sizes", [(6000, 6000, 6000, 2432, 640), (10_500,)])
def test_no_call_of_the_fallback_has_over_10000_boxes(fallback_calls, sizes):
    boxes, scores, _ = make_inputs(sum(sizes), 1)
    boxes[:, 2:] += 40  # few survive, which keeps the CPU's op quick
    inputs = boxes, scores, torch.repeat_interleave(torch.tensor(sizes))
    assert torch.equal(plain_nms(*inputs, 0.3), kernel.batched_nms(*inputs, 0.3))
    assert fallback_calls and max(fallback_calls) <= 10_000


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("sizes", [(50,), (51,), (20, 30, 1), (3, 170, 4, 47, 100, 50)])
def test_the_fallbacks_runs_change_no_result(monkeypatch, fallback_calls, device, sizes):
    monkeypatch.setattr(reference, "_BOXES_PER_CALL", 50)
    monkeypatch.setattr(reference, "_SURVIVORS_PER_MATRIX", 7)
    inputs = *make_inputs(sum(sizes), 1)[:2], torch.repeat_interleave(torch.tensor(sizes))
    keep = plain_nms(*(tensor.to(device) for tensor in inputs), 0.2)
    assert keep.tolist() == by_definition(*inputs, 0.2)
    assert max(fallback_calls) <= 50


def test_a_suppressed_box_suppresses_nothing(kernel_device):
    boxes = [[0, 0, 9, 9], [3, 0, 12, 9], [6, 0, 15, 9]]
    assert survivors(kernel_device, boxes, [0.9, 0.8, 0.7], [0] * 3, 0.5) == [True, False, True]


def test_the_lower_index_wins_a_tie_in_each_group(kernel_device):
    keep = survivors(kernel_device, [[0, 0, 9, 9]] * 4, [0.5] * 4, [7, -2, -2, 7], 0.5)
    assert keep == [True, True, False, False]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30])
@pytest.mark.parametrize("corner", range(4))
def test_an_unusable_box_overlaps_nothing(kernel_device, value, corner):
    boxes = torch.tensor([[0.0, 0, 9, 9]] * 4)
    boxes[::3, corner] = value
    boxes[3] = boxes[3].flip(0)
    keep = survivors(kernel_device, boxes, [0.9, 0.8, 0.7, 0.6], [0] * 4, 0.5)
    assert keep == [True, True, False, True]


def test_a_nan_score_ranks_first(kernel_device):
    keep = survivors(kernel_device, [[0, 0, 9, 9]] * 2, [0.9, math.nan], [0, 0], 0.5)
    assert keep == [False, True]


def test_threads_strides_and_narrow_types_change_nothing(set_threads):
    boxes, scores, groups = make_inputs(600, 9)
    expected = plain_nms(boxes[::2], scores[::2], groups[::2], 0.3)
    set_threads(3)
    strided = boxes.T.contiguous().T.bfloat16().requires_grad_()[::2]
    assert torch.equal(batched_nms(strided, scores.half()[::2], groups[::2], 0.3), expected)


def test_opcheck():
    torch.library.opcheck(kernel.batched_nms, (*make_inputs(30, 3), 0.5))


def test_bad_arguments_are_named():
    boxes, scores, groups = make_inputs(5, 2)
    with pytest.raises(ValueError, match=r"scores must have shape \(5\), not \(4,\)"):
        batched_nms(boxes, scores[:4], groups, 0.5)
    with pytest.raises(ValueError, match=r"groups must be torch\.int64"):
        batched_nms(boxes, scores, groups.int(), 0.5)
    with pytest.raises(ValueError, match="between 0 and 1, not 50"):
        batched_nms(boxes, scores, groups, 50)


@pytest.mark.cuda
def test_the_host_does_not_wait_for_the_gpu():
    if not native.available("cuda"):
        pytest.skip("needs nvcc")
    inputs = [tensor.cuda() for tensor in make_inputs(3000, 150)]
    expected = batched_nms(*inputs, 0.5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        keep = batched_nms(*inputs, 0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(keep, expected)
