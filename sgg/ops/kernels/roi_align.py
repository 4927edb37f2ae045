"""The ops `sgg::roi_align` and `sgg::roi_align_backward`, on float32 tensors."""

from collections.abc import Sequence
from ctypes import Structure, c_float, c_int32, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from sgg.ops.cpu_fast import memory
from sgg.ops.kernels.launch import define_op, fields, launch

MAX_LEVELS = 8  # kMaxLevels in csrc/roi_align.h


class _RoiAlignProblem(Structure):
    """RoiAlignProblem of csrc/roi_align.h."""

    _fields_ = (
        ("maps", c_void_p * MAX_LEVELS),
        *fields(c_int32 * MAX_LEVELS, "heights", "widths"),
        ("scales", c_float * MAX_LEVELS),
        *fields(c_void_p, "pooled", "boxes", "images", "levels"),
        ("box_count", c_int64),
        *fields(c_int32, "level_count", "batch", "channels", "resolution", "sampling_ratio"),
    )


@define_op("cpu", "cuda")
def roi_align(
    maps: Sequence[Tensor],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor | None,
    scales: Sequence[float],
    resolution: int,
    sampling_ratio: int,
) -> Tensor:
    maps = [features.contiguous(memory_format=torch.channels_last) for features in maps]
    pooled = _empty_pooled(maps, boxes, images, levels, scales, resolution, sampling_ratio)
    _run("sgg_roi_align_forward", maps, pooled, boxes, images, levels, scales, sampling_ratio)
    return pooled


@define_op("cpu", "cuda")
def roi_align_backward(
    gradient: Tensor,
    map_shapes: Sequence[int],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor | None,
    scales: Sequence[float],
    sampling_ratio: int,
) -> list[Tensor]:
    """Return each map's gradient. `map_shapes` holds their four sizes, one map after another."""
    gradient = gradient.contiguous(memory_format=torch.channels_last)
    maps = _empty_gradients(gradient, map_shapes)
    if gradient.is_cuda:
        # The CPU kernel clears each band just before it adds to it, while that is in cache.
        for features in maps:
            features.zero_()
    _run("sgg_roi_align_backward", maps, gradient, boxes, images, levels, scales, sampling_ratio)
    return maps


def _run(
    kernel: str,
    maps: Sequence[Tensor],
    pooled: Tensor,
    boxes: Tensor,
    images: Tensor,
    levels: Tensor | None,
    scales: Sequence[float],
    sampling_ratio: int,
) -> None:
    boxes, images = boxes.contiguous(), images.contiguous()
    levels = None if levels is None else levels.contiguous()
    problem = _RoiAlignProblem(
        maps=tuple(features.data_ptr() for features in maps),
        heights=tuple(features.shape[2] for features in maps),
        widths=tuple(features.shape[3] for features in maps),
        scales=tuple(scales),
        pooled=pooled.data_ptr(),
        boxes=boxes.data_ptr(),
        images=images.data_ptr(),
        levels=None if levels is None else levels.data_ptr(),
        box_count=len(boxes),
        level_count=len(maps),
        batch=maps[0].shape[0],
        channels=maps[0].shape[1],
        resolution=pooled.shape[2],
        sampling_ratio=sampling_ratio,
    )
    launch(kernel, problem, pooled.device)


def _empty_pooled(
    maps: Sequence[Tensor],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor | None,
    scales: Sequence[float],
    resolution: int,
    sampling_ratio: int,
) -> Tensor:
    channels = maps[0].shape[1] * (len(maps) if levels is None else 1)
    shape = (boxes.shape[0], channels, resolution, resolution)
    return memory.empty_maps(shape, torch.float32, maps[0].device)


def _empty_gradients(gradient: Tensor, map_shapes: Sequence[int], *_: object) -> list[Tensor]:
    shapes = (map_shapes[i : i + 4] for i in range(0, len(map_shapes), 4))
    return [memory.empty_maps(shape, torch.float32, gradient.device) for shape in shapes]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    maps, boxes, images, levels, ctx.scales, _, ctx.sampling_ratio = inputs
    ctx.map_shapes = [size for features in maps for size in features.shape]
    ctx.save_for_backward(boxes, images, levels)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[list[Tensor] | None, ...]:
    grid = (ctx.scales, ctx.sampling_ratio)
    maps = roi_align_backward(gradient, ctx.map_shapes, *ctx.saved_tensors, *grid)
    return maps, None, None, None, None, None, None


torch.library.register_fake(roi_align, _empty_pooled)
torch.library.register_fake(roi_align_backward, _empty_gradients)
torch.library.register_autograd(roi_align, _differentiate, setup_context=_remember)
