"""Chooses between a native kernel and its plain version."""

import logging
from functools import cache

import torch

from sgg import native
from sgg.ops.kernels.self_check import check_kernels

logger = logging.getLogger(__name__)


def use_native(device: torch.device) -> bool:
    """Whether the native kernels run on `device`. Where they should but cannot, the log says so."""
    if device.type == "cuda":
        return native.available("cuda") and _passes_self_check(device)
    return device.type == "cpu" and native.available("cpu")


@cache
def _passes_self_check(device: torch.device) -> bool:
    try:
        check_kernels(device)
    except native.KernelError as error:
        logger.warning(
            "The native kernels failed their check on %s (%s), so torchvision's CUDA ops serve. "
            "If the driver is older than the nvcc that built them, rebuild with an older one.",
            device,
            error,
        )
        return False
    logger.info("The native kernels passed their check on %s", device)
    return True
