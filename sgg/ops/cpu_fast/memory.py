"""Large CPU tensors in memory that is used again.

The C library takes large blocks fresh from the system, at the cost of a fault for every page.
For an image's maps, those faults take longer than many of the layers.
"""

import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

FRESH_BYTES = 1 << 25  # from this size, glibc never uses a block again
_MIN_BYTES = 1 << 22
_MAX_IDLE_BYTES = 1 << 28
_LINE_BYTES = 64

_idle: list[np.ndarray] = []  # the longest unused first
_lock = threading.Lock()


def empty_maps(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return uninitialised channels-last (B, C, H, W) maps."""
    return _empty(shape, dtype, device, torch.channels_last)


def as_maps(maps: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `maps` as channels-last `dtype`, copied only if they are not."""
    if maps.dtype is dtype and maps.is_contiguous(memory_format=torch.channels_last):
        return maps
    return empty_maps(maps.shape, dtype, maps.device).copy_(maps)


def as_rows(blocks: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy of each block as one row of `dtype`."""
    rows = _empty(blocks.shape, dtype, blocks.device, torch.contiguous_format)
    return rows.copy_(blocks).flatten(1)


def _empty(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, layout: torch.memory_format
) -> Tensor:
    usual = torch.empty(shape, dtype=dtype, device=device, memory_format=layout)  # not yet touched
    if type(usual) is not Tensor or not usual.is_cpu or torch.compiler.is_compiling():
        return usual
    if (size := usual.nbytes) < _MIN_BYTES:
        return usual
    block = _take(size + _LINE_BYTES)
    start = -block.ctypes.data % _LINE_BYTES
    lent = block[start : start + size]
    weakref.finalize(lent, _give_back, block)
    return usual.set_(torch.from_numpy(lent).untyped_storage(), 0, shape, usual.stride())


def _take(size: int) -> np.ndarray:
    with _lock:
        # Up to twice the size, as images differ.
        fitting = [at for at, block in enumerate(_idle) if size <= len(block) < 2 * size]
        if fitting:
            return _idle.pop(min(reversed(fitting), key=lambda at: len(_idle[at])))
    return np.empty(size, np.uint8)  # NumPy asks for huge pages, and torch does not


def _give_back(block: np.ndarray) -> None:
    # The garbage collector may call this in a thread that holds the lock; the block is then freed.
    if len(block) <= _MAX_IDLE_BYTES and _lock.acquire(blocking=False):
        try:
            _idle.append(block)
            while sum(map(len, _idle)) > _MAX_IDLE_BYTES:
                del _idle[0]
        finally:
            _lock.release()
