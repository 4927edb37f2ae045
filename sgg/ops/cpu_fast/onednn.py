"""Where oneDNN's ops, which torch ships for its compiler, can be called directly."""

from functools import cache

import torch
from torch import Tensor

ops = torch.ops.mkldnn


def cpu_has_bfloat16() -> bool:
    """Return whether oneDNN computes in bfloat16 on this CPU."""
    return bool(torch.backends.mkldnn.is_available() and ops._is_mkldnn_bf16_supported())


def can_run(values: Tensor, dtype: torch.dtype) -> bool:
    """Return whether oneDNN's ops can compute on `values` in `dtype`."""
    on = values.is_cpu and torch.backends.mkldnn.enabled and not torch.compiler.is_compiling()
    return bool(on) and dtype in _dtypes()


@cache
def _dtypes() -> tuple[torch.dtype, ...]:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (is_x86 and torch.backends.mkldnn.is_available()):
        return ()
    return (torch.float32, torch.bfloat16) if cpu_has_bfloat16() else (torch.float32,)
