import math

import pytest
import torch
from torch.testing import assert_close

from sgg.ops.kernels import roi_align as kernel
from sgg.ops.reference import roi_align as plain_roi_align
from sgg.ops.roi_align import roi_align

SCALES = (0.25, 0.125, 0.0625)
OPTIONS = {"scales": SCALES, "resolution": 3, "sampling_ratio": 2}
AWKWARD_BOXES = [
    [0, 0, 79, 51],  # the whole image
    [10, 10, 10, 10],  # a point
    [30, 20, 5, 3],  # inside out
    [-30, -30, 20, 20],
    [60, 40, 150, 120],
    [200, 200, 300, 300],  # wholly outside
    [-5, -5, 7, 7],  # a sample at exactly -1 on the finest map
    [79, 51, 91, 63],  # and one at exactly its extent
    [-500, 4, 600, 9],  # samples far apart
]


def make_inputs(channels=5, count=20, seed=0):
    generator = torch.Generator().manual_seed(seed)
    sizes = [(13, 20), (7, 10), (1, 5)]
    maps = [torch.randn(2, channels, *size, generator=generator) for size in sizes]
    maps = [features.contiguous(memory_format=torch.channels_last) for features in maps]
    corners = torch.rand(count, 2, generator=generator) * 70 - 10
    boxes = torch.cat([corners, corners + torch.rand(count, 2, generator=generator) * 50], dim=1)
    boxes = torch.cat([boxes, torch.tensor(AWKWARD_BOXES).repeat_interleave(3, dim=0)])
    images = torch.randint(2, (len(boxes),), generator=generator)
    return maps, boxes, images, torch.arange(len(boxes)) % 3


def pool_with_gradients(function, device, maps, boxes, images, levels, **options):
    maps = [features.detach().to(device).requires_grad_() for features in maps]
    levels = None if levels is None else levels.to(device)
    pooled = function(maps, boxes.to(device), images.to(device), levels, **OPTIONS | options)
    weights = torch.randn(pooled.shape, generator=torch.Generator().manual_seed(1))
    gradients = torch.autograd.grad(pooled, maps, weights.to(pooled))
    return [tensor.detach().cpu() for tensor in (pooled, *gradients)]


def assert_matches_plain(device, *inputs, **options):
    found = pool_with_gradients(roi_align, device, *inputs, **options)
    assert_close(found, pool_with_gradients(plain_roi_align, "cpu", *inputs, **options))
    return found


@pytest.mark.parametrize("all_levels", [False, True])
@pytest.mark.parametrize(("resolution", "sampling_ratio"), [(1, 1), (3, 2), (7, 2), (3, 0), (2, 5)])
def test_values_and_gradients_match_plain(kernel_device, all_levels, resolution, sampling_ratio):
    maps, boxes, images, levels = make_inputs()
    inputs = maps, boxes, images, None if all_levels else levels
    pooled, *_ = assert_matches_plain(
        kernel_device, *inputs, resolution=resolution, sampling_ratio=sampling_ratio
    )
    assert pooled.shape == (len(boxes), 15 if all_levels else 5, resolution, resolution)
    assert pooled.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("channels", [1, 8, 64, 147, 256])
def test_any_number_of_channels(kernel_device, channels):
    assert_matches_plain(kernel_device, *make_inputs(channels))


def test_a_ramp_pools_to_the_centres_of_the_bins(kernel_device):
    ramp = torch.arange(10.0)[None, :] + 100 * torch.arange(10.0)[:, None]
    maps = [ramp[None, None].to(kernel_device), -ramp[None, None].to(kernel_device)]
    box = torch.tensor([[4.0, 2, 12, 14]], device=kernel_device)
    image = torch.zeros(1, dtype=torch.int64, device=kernel_device)
    pooled = roi_align(maps, box, image, None, scales=[0.5, 0.25], resolution=2, sampling_ratio=2)
    expected = [[[253, 255], [553, 555]], [[-126.5, -127.5], [-276.5, -277.5]]]
    assert_close(pooled.cpu(), torch.tensor([expected]))


@pytest.mark.parametrize("all_levels", [False, True])
def test_no_boxes(kernel_device, all_levels):
    maps, boxes, images, levels = make_inputs()
    inputs = maps, boxes[:0], images[:0], None if all_levels else levels[:0]
    pooled, *gradients = assert_matches_plain(kernel_device, *inputs)
    assert pooled.shape == (0, 15 if all_levels else 5, 3, 3)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_unusable_boxes_and_indices_pool_to_zeros(kernel_device, sampling_ratio):
    maps, boxes, images, levels = make_inputs(count=40)
    for row, value in enumerate([math.nan, math.inf, -math.inf, 3e38, -1e12, 1e5]):
        for corner in range(4):
            boxes[4 * row + corner, corner] = value
    images[24:28] = levels[28:32] = torch.tensor([-1, 3, 2**32, -(2**63)])
    pooled, *_ = assert_matches_plain(
        kernel_device, maps, boxes, images, levels, sampling_ratio=sampling_ratio
    )
    assert not pooled[:32].any()
    assert pooled[32:].any()


def test_strided_inputs(kernel_device):
    maps, boxes, images, levels = make_inputs()
    planar = [features.contiguous()[:, 1:4] for features in maps]
    assert_matches_plain(
        kernel_device, planar, boxes.T.contiguous().T[::2], images[::2], levels[::2]
    )


@pytest.mark.parametrize("function", [roi_align, plain_roi_align])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_maps_are_pooled_in_float32(function, dtype):
    maps, *regions = make_inputs()
    narrow = [features.to(dtype) for features in maps]
    with torch.autocast("cpu", dtype=dtype):
        found, *gradients = pool_with_gradients(function, "cpu", narrow, *regions)
        full = function([features.float() for features in narrow], *regions, **OPTIONS)
    assert full.dtype == torch.float32
    assert_close(found, full.to(dtype), rtol=0, atol=0)
    assert all(gradient.dtype == dtype and gradient.any() for gradient in gradients)


def test_float64_maps_keep_their_precision():
    maps, *regions = make_inputs()
    constant = [torch.full_like(features, 1 + 1e-12, dtype=torch.float64) for features in maps]
    whole_image = roi_align(constant, *regions, **OPTIONS)[21]
    assert_close(whole_image, torch.full_like(whole_image, 1 + 1e-12), rtol=0, atol=1e-14)


def test_any_thread_count_gives_the_same_bits(set_threads):
    inputs = make_inputs(channels=16, count=400)
    results = []
    for threads in 1, 2, 5:
        set_threads(threads)
        results.append(pool_with_gradients(roi_align, "cpu", *inputs))
    assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("all_levels", [False, True])
def test_opcheck(all_levels):
    maps, boxes, images, levels = make_inputs()
    regions = boxes, images, None if all_levels else levels
    maps = [features.requires_grad_() for features in maps]
    torch.library.opcheck(kernel.roi_align, (maps, *regions, list(SCALES), 3, 2))
    gradient = torch.ones(len(boxes), 15 if all_levels else 5, 3, 3)
    shapes = [size for features in maps for size in features.shape]
    torch.library.opcheck(kernel.roi_align_backward, (gradient, shapes, *regions, list(SCALES), 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scales": SCALES[:2]}, "3 maps and 2 scales"),
        ({"maps": [torch.ones(1, 1, 1, 1)] * 9, "scales": [1] * 9}, "1 to 8 maps"),
        ({"maps": [torch.ones(2, channels, 4, 4) for channels in (5, 5, 4)]}, r"maps\[2\] must"),
        ({"maps": [torch.ones(2, 5, 0, 4)] * 3}, "has no cells"),
        ({"boxes": torch.ones(47, 5)}, r"boxes must have shape \(any, 4\)"),
        ({"boxes": torch.ones(47, 4, device="meta")}, "boxes must be on cpu"),
        ({"images": torch.zeros(3, dtype=torch.int64)}, r"images must have shape \(47\)"),
        ({"levels": torch.zeros(47, dtype=torch.int32)}, "levels must be torch.int64"),
        ({"resolution": 0}, "resolution must be at least 1"),
        ({"sampling_ratio": -1}, "sampling_ratio at least 0"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict(zip(["maps", "boxes", "images", "levels"], make_inputs(), strict=True))
    with pytest.raises(ValueError, match=message):
        roi_align(**arguments | OPTIONS | change)


@pytest.mark.cuda
def test_runs_on_the_current_stream():
    maps, *regions = make_inputs()
    expected = plain_roi_align(maps, *regions, **OPTIONS)
    sources, regions = [m.cuda() for m in maps], [tensor.cuda() for tensor in regions]
    late = [torch.zeros_like(features) for features in sources]
    roi_align(late, *regions, **OPTIONS)  # The self-check waits for the device, so it goes first.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # A kernel on another stream would still see zeros.
        for target, source in zip(late, sources, strict=True):
            target.copy_(source)
        assert_close(roi_align(late, *regions, **OPTIONS).cpu(), expected)


@pytest.mark.cuda
def test_runs_on_the_device_of_its_tensors():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_matches_plain("cuda:1", *make_inputs())
    assert torch.cuda.current_device() == 0
