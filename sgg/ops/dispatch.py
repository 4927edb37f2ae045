"""Checking an op's arguments, and choosing between its native kernel and its reference version.

A kernel gets bare addresses, and can check nothing itself.
"""

import logging
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from sgg import native
from sgg.ops.kernels.self_check import check_kernels

logger = logging.getLogger(__name__)


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | None],
    device: torch.device,
    dtype: torch.dtype | None = None,
) -> None:
    """Raise a `ValueError` unless a tensor has this shape, device and type.

    None in `shape` allows any size, and None for `dtype` any floating-point type.
    """
    if tensor.dim() != len(shape) or any(
        wanted is not None and size != wanted
        for size, wanted in zip(tensor.shape, shape, strict=True)
    ):
        described = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape ({described}), not {tuple(tensor.shape)}")
    if not (tensor.is_floating_point() if dtype is None else tensor.dtype == dtype):
        raise ValueError(f"{name} must be {dtype or 'floating-point'}, not {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} with the other tensors, not {tensor.device}")


def check_threshold(threshold: float) -> None:
    """Raise a `ValueError` unless an IoU threshold is from 0 to 1."""
    if not 0 <= threshold <= 1:
        raise ValueError(f"an IoU threshold must be between 0 and 1, not {threshold}")


def use_native(device: torch.device) -> bool:
    """Return whether the native kernels run on `device`. If they should but cannot, log it."""
    if device.type == "cuda":
        return native.available("cuda") and _passes_self_check(device)
    return device.type == "cpu" and native.available("cpu")


@cache
def _passes_self_check(device: torch.device) -> bool:
    try:
        check_kernels(device)
    except native.KernelError as error:
        logger.warning(
            "The native kernels failed their check on %s (%s), so torchvision's CUDA ops are used. "
            "If the driver is older than the nvcc that built them, rebuild with an older one.",
            device,
            error,
        )
        return False
    logger.info("The native kernels passed their check on %s", device)
    return True
