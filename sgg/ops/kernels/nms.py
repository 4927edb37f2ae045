"""The ops `sgg::batched_nms` and `sgg::late_nms`, on float32 tensors."""

from ctypes import Structure, c_float, c_int64, c_void_p
from functools import cache

import torch
from torch import Tensor

from sgg import native
from sgg.ops.kernels.launch import define_op, fields, launch
from sgg.ops.reference import sort_by_group


class _NmsProblem(Structure):
    """NmsProblem of csrc/nms.h."""

    _fields_ = (
        *fields(c_void_p, "boxes", "groups", "keep"),
        *fields(c_int64, "count", "limit"),
        ("threshold", c_float),
    )


@define_op("cpu", "cuda")
def batched_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, limit: int = 0
) -> Tensor:
    order, numbers = sort_by_group(scores, groups)
    sorted_boxes = boxes[order].contiguous()
    keep = _empty_mask(boxes)
    addresses = (each.data_ptr() for each in (sorted_boxes, numbers, keep))
    problem = _NmsProblem(*addresses, len(boxes), limit if limit > 0 else len(boxes), threshold)
    launch("sgg_nms", problem, boxes.device)
    return torch.empty_like(keep).scatter_(0, order, keep)


def _empty_mask(boxes: Tensor, *_: object) -> Tensor:
    return torch.empty(boxes.shape[0], dtype=torch.bool, device=boxes.device)


torch.library.register_fake(batched_nms, _empty_mask)


@define_op("cpu")
def late_nms(probabilities: Tensor, boxes_per_class: Tensor, threshold: float) -> Tensor:
    table, boxes = probabilities.contiguous(), boxes_per_class.contiguous()
    labels = _empty_labels(table)
    _kernel()(table.data_ptr(), boxes.data_ptr(), *table.shape, threshold, labels.data_ptr())
    return labels


@cache
def _kernel() -> native.Kernel:
    return native.bind("sgg_late_nms", [c_void_p, c_void_p, c_int64, c_int64, c_float, c_void_p])


def _empty_labels(probabilities: Tensor, *_: object) -> Tensor:
    return torch.empty(probabilities.shape[0], dtype=torch.int64, device=probabilities.device)


torch.library.register_fake(late_nms, _empty_labels)
