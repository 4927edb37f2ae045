"""The ops `sgg::batched_nms` and `sgg::late_nms`, on float32 tensors."""

from ctypes import Structure, c_float, c_int64, c_void_p
from functools import cache

import torch
from torch import Tensor

from sgg import native
from sgg.ops.kernels.launch import fields, launch


class _NmsProblem(Structure):
    """NmsProblem of csrc/nms.h."""

    _fields_ = (
        *fields(c_void_p, "boxes", "groups", "keep"),
        ("count", c_int64),
        ("threshold", c_float),
    )


@torch.library.custom_op("sgg::batched_nms", mutates_args=(), device_types=("cpu", "cuda"))
def batched_nms(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float) -> Tensor:
    by_score = scores.argsort(descending=True, stable=True)
    sorted_groups, by_group = groups[by_score].sort(stable=True)
    order = by_score[by_group]
    # Unlike `unique`, this numbers the groups without making the host wait for the device.
    numbers = (sorted_groups.diff(prepend=sorted_groups[:1]) != 0).cumsum(dim=0)
    sorted_boxes = boxes[order].contiguous()
    keep = _empty_mask(boxes)
    problem = _NmsProblem(
        sorted_boxes.data_ptr(), numbers.data_ptr(), keep.data_ptr(), len(boxes), threshold
    )
    launch("sgg_nms", problem, boxes.device)
    return torch.empty_like(keep).scatter_(0, order, keep)


def _empty_mask(boxes: Tensor, *_: object) -> Tensor:
    return torch.empty(boxes.shape[0], dtype=torch.bool, device=boxes.device)


batched_nms.register_fake(_empty_mask)


@torch.library.custom_op("sgg::late_nms", mutates_args=(), device_types="cpu")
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


late_nms.register_fake(_empty_labels)
