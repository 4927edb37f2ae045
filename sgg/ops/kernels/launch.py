"""Registering a kernel as a torch op, and running it on the CPU or on CUDA."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from sgg import native


def define_op(*devices: str, mutates: Sequence[str] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that turns a function into the op `sgg::<its name>` on these devices.

    `torch.library.custom_op` does the same, but its first call imports torch._dynamo and sympy.
    """

    def define(function: Callable[..., Any]) -> Any:
        name = f"sgg::{function.__name__}"
        schema = torch.library.infer_schema(function, mutates_args=mutates)
        torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag])
        torch.library.impl(name, devices, function)
        return getattr(torch.ops.sgg, function.__name__).default

    return define


def fields(ctype: Any, *names: str) -> list[tuple[str, Any]]:
    """Return the entries of a structure's `_fields_` for neighbours of one type."""
    return [(name, ctype) for name in names]


def has_wide_vectors() -> bool:
    """Return whether the CPU kernels use AVX2 or wider, without which torch's are faster."""
    return native.available() and native.status().instructions in ("AVX2", "AVX-512")


def launch(name: str, problem: ctypes.Structure, device: torch.device) -> None:
    """Run the kernel `name` on tensors of `device`, with torch's threads or on its stream."""
    if device.type == "cpu":
        _on_cpu(name)(ctypes.byref(problem), torch.get_num_threads())
        return
    # The kernel selects its device; this block restores the caller's.
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream(device).cuda_stream
        _on_cuda(name)(ctypes.byref(problem), device.index, stream)


@cache
def _on_cpu(name: str) -> native.Kernel:
    return native.bind(name, [ctypes.c_void_p, ctypes.c_int])


@cache
def _on_cuda(name: str) -> native.Kernel:
    return native.bind(name, [ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p], "cuda")
