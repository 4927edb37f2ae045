"""ROIAlign, the kinds of NMS and the torch ops that the exporter lacks, in standard operators.

While a model is traced, each of these ops is one opaque node, which `TRANSLATIONS` then expands.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from onnxscript import FLOAT, INT64, script
from onnxscript import opset18 as op
from torch import Tensor

from sgg.ops.nms import batched_nms, late_nms
from sgg.ops.replaceable import replaced
from sgg.ops.roi_align import roi_align

Value = Any  # a tensor of the ONNX graph that is being built

TRANSLATIONS: dict[Any, Callable[..., Any]] = {}  # the exporter's `custom_translation_table`


def onnx_op(translation: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that makes a torch op, which the exporter turns into `translation`.

    The decorated function gives the op's signature, and returns empty outputs of the right shapes.
    So the op can be traced, but not run.
    """

    def define(outputs_of: Callable[..., Any]) -> Callable[..., Any]:
        name = outputs_of.__name__.strip("_")
        schema = torch.library.infer_schema(outputs_of, mutates_args=())
        torch.library.define(f"sgg_onnx::{name}", schema)
        torch.library.register_fake(f"sgg_onnx::{name}", outputs_of)
        traced = getattr(torch.ops.sgg_onnx, name).default
        TRANSLATIONS[traced] = translation
        return traced

    return define


def onnx_forms() -> AbstractContextManager[None]:
    """Return a context in which the ops of `sgg.ops` can be traced for `TRANSLATIONS`."""
    return replaced({roi_align: _roi_align, batched_nms: _batched_nms, late_nms: _late_nms})


def _roi_align(
    maps: Sequence[Tensor],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor | None,
    *,
    scales: Sequence[float],
    resolution: int,
    sampling_ratio: int,
) -> Tensor:
    """`roi_align` for boxes that lie in their images, as given and detected boxes do."""
    levels = levels if len(maps) > 1 else None
    return _pool(list(maps), boxes, images, levels, list(scales), resolution, sampling_ratio)


def _pool_in_onnx(
    maps: Sequence[Value],
    boxes: Value,
    images: Value,
    levels: Value | None,
    scales: Sequence[float],
    resolution: int,
    sampling_ratio: int,
) -> Value:
    def pool(level: int, boxes: Value, images: Value) -> Value:
        return op.RoiAlign(
            maps[level],
            boxes,
            images,
            coordinate_transformation_mode="output_half_pixel",  # the legacy alignment
            output_height=resolution,
            output_width=resolution,
            sampling_ratio=sampling_ratio,
            spatial_scale=scales[level],
        )

    if levels is None:
        parts = [pool(level, boxes, images) for level in range(len(maps))]
        return op.Concat(*parts, axis=1) if parts[1:] else parts[0]
    rows = [op.Squeeze(op.NonZero(op.Equal(levels, level)), [0]) for level in range(len(maps))]
    parts = [pool(i, op.Gather(boxes, own), op.Gather(images, own)) for i, own in enumerate(rows)]
    by_level = op.Concat(*rows, axis=0)
    places = op.ScatterElements(by_level, by_level, op.Range(0, op.Size(by_level), 1))
    return op.Gather(op.Concat(*parts, axis=0), places)


@onnx_op(_pool_in_onnx)
def _pool(
    maps: Sequence[Tensor],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor | None,
    scales: Sequence[float],
    resolution: int,
    sampling_ratio: int,
) -> Tensor:
    channels = maps[0].shape[1] * (len(maps) if levels is None else 1)
    return boxes.new_empty(boxes.shape[0], channels, resolution, resolution)


def _batched_nms_in_onnx(
    boxes: Value, scores: Value, groups: Value, threshold: float, limit: int = 0
) -> Value:
    # A last box of no area is added, because runtimes differ on an empty list.
    low, high = op.Split(op.Pad(boxes, [0, 0, 1, 0]), axis=1, num_outputs=2)
    high = op.Max(low, op.Pad(op.Slice(op.Add(high, 1.0), [0], [-1]), [0, 0, 1, 0]))
    corners = op.Unsqueeze(op.Concat(low, high, axis=1), [0])
    scores, groups = op.Pad(scores, [0, 1], -math.inf), op.Pad(groups, [0, 1])
    # Ranks stand in for the scores: TopK orders equal scores by index, and the NMS need not.
    count = op.Shape(scores)
    _, order = op.TopK(scores, count)
    descending = op.Cast(op.Range(op.Size(scores), 0, -1), to=FLOAT.dtype)
    ranks = op.ScatterElements(descending, order, descending)
    # Each group is a class, in which the other groups' boxes score 0.
    is_member = op.Equal(op.Unsqueeze(op.Unique(groups)[0], [1]), groups)
    by_group = op.Unsqueeze(op.Mul(op.Cast(is_member, to=FLOAT.dtype), ranks), [0])
    thresholds = (op.Constant(value_floats=[each]) for each in (threshold, 0.5))
    most = op.Constant(value_ints=[limit]) if limit > 0 else count
    kept = op.Gather(op.NonMaxSuppression(corners, by_group, most, *thresholds), 2, axis=1)
    marked = op.ScatterElements(op.Mul(ranks, 0.0), kept, op.Gather(ranks, kept))
    return op.Greater(op.Slice(marked, [0], [-1]), 0.0)


@onnx_op(_batched_nms_in_onnx)
def _batched_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, limit: int = 0
) -> Tensor:
    return torch.empty_like(groups, dtype=torch.bool)


@script()
def _label_in_turn(remaining: FLOAT, boxes: FLOAT, threshold: FLOAT) -> INT64:
    """`late_nms` on (n, C) probabilities and (n, C, 4) boxes, both without the background."""
    classes = op.Gather(op.Shape(remaining), 1)
    count = op.Gather(op.Shape(remaining), 0)
    rows = op.Unsqueeze(op.Range(0, count, 1), [1])
    columns = op.Range(0, classes, 1)
    labels = op.Mul(rows, 0)
    for _ in range(count):
        best = op.ArgMax(op.Reshape(remaining, [-1]), keepdims=0)
        row = op.Div(best, classes)
        column = op.Mod(best, classes)
        is_row = op.Equal(rows, row)
        labels = op.Where(is_row, column + 1, labels)

        rivals = op.Gather(boxes, column, axis=1)
        low, high = op.Split(rivals, axis=1, num_outputs=2)
        areas = op.ReduceProd(high - low + 1.0, [1])
        sides = op.Min(high, op.Gather(high, row)) - op.Max(low, op.Gather(low, row)) + 1.0
        shared = op.ReduceProd(op.Relu(sides), [1])
        overlaps = shared / (op.Gather(areas, row) + areas - shared) >= threshold
        is_lost = op.And(op.And(overlaps, op.Equal(labels, 0)), op.Equal(columns, column))
        remaining = op.Where(is_row, -1.0, op.Where(is_lost, 0.0, remaining))
    return op.Squeeze(labels, [1])


def _late_nms_in_onnx(probabilities: Value, boxes_per_class: Value, threshold: float) -> Value:
    end = [torch.iinfo(torch.int64).max]
    foreground, boxes = (op.Slice(each, [1], end, [1]) for each in (probabilities, boxes_per_class))
    return _label_in_turn(foreground, boxes, op.Constant(value_float=threshold))


@onnx_op(_late_nms_in_onnx)
def _late_nms(probabilities: Tensor, boxes_per_class: Tensor, threshold: float) -> Tensor:
    return probabilities.new_empty(probabilities.shape[0], dtype=torch.int64)


@onnx_op(lambda table, rows: op.Gather(table, rows))
def gather_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Return `table[rows]` from one node. The exporter's own indexing takes eight."""
    return table.new_empty((*rows.shape, *table.shape[1:]))


@torch.library.register_kernel("sgg_onnx::gather_rows", "cpu")
def _gather_constants(table: Tensor, rows: Tensor) -> Tensor:
    """The tracer runs an op whose inputs are small constants."""
    return torch.ops.aten.index(table, [rows])


def _stable_sort(
    values: Value, stable: bool | None = None, dim: int = -1, descending: bool = False
) -> Value:
    # TopK orders equal values by their index, in either direction.
    axis = dim % len(values.shape)
    count = op.Shape(values, start=axis, end=axis + 1)
    return op.TopK(values, count, axis=axis, largest=int(descending))


def _searchsorted(ordered: Value, values: Value, right: bool = False) -> Value:
    """A binary search of a constant vector, as a comparison with every entry may not fit memory."""
    (length,) = ordered.shape
    passed = op.Mul(op.Cast(values, to=INT64.dtype), 0)
    for bit in reversed(range(length.bit_length())):
        tried = op.Min(op.Add(passed, 1 << bit), length)
        entries = op.Gather(ordered, op.Sub(tried, 1))
        passed = op.Where((op.LessOrEqual if right else op.Less)(entries, values), tried, passed)
    return passed


def _log_sigmoid(values: Value) -> Value:
    # The exporter's own takes the log of a sigmoid, which a runtime may round to 0.
    return op.Neg(op.Softplus(op.Neg(values)))


TRANSLATIONS[torch.ops.aten.log_sigmoid.default] = _log_sigmoid
TRANSLATIONS[torch.ops.aten.sort.stable] = _stable_sort
TRANSLATIONS[torch.ops.aten.searchsorted.Tensor] = _searchsorted
