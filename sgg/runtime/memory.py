"""Refusing a model that cannot be trained in a device's memory, before any of it is used."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from sgg.runtime.devices import friendly_oom
from sgg.structures.errors import ResourceError

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# A container's share, under the two versions of Linux's control groups.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> float:
    """Return the machine's memory in bytes; infinite if the system does not tell."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int(Path(file).read_bytes()))
    return min(limits)


def build_to_fit(
    build: Callable[[], ModuleT], device: torch.device, *, copies: int, hint: str
) -> ModuleT:
    """Return the model that `build` makes, if its weights can be trained on `device`.

    Args:
        build: makes the model.
        device: where it will be trained.
        copies: how many times a trained weight is held: itself, its gradient and optimizer state.
        hint: how to make the model smaller.

    Raises:
        ResourceError: they cannot. Activations are not counted, so a step may still run out.
    """
    memory, on_gpu = host_memory(), device.type == "cuda"
    sizes: dict[tuple[int, str], int] = {}

    def refusal(needed: int, name: str, largest: torch.Tensor) -> str:
        has = f"{device} has less" if on_gpu else f"this machine has {memory / 1e9:,.1f} GB"
        return (
            f"Training this model takes at least {needed / 1e9:,.1f} GB of memory, and {has}. "
            f"{name} is {' × '.join(f'{side:,}' for side in largest.shape)}. {hint}"
        )

    def on_new_weight(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        # Its pages are not touched yet. Once they are, the system may kill us without a word.
        if not nn.parameter.is_lazy(weight):
            sizes[id(module), name] = weight.nbytes
            needed = sum(sizes.values()) + (0 if on_gpu else (copies - 1) * weight.nbytes)
            if needed > memory:
                raise ResourceError(refusal(needed, f"A {type(module).__name__}'s {name}", weight))

    with friendly_oom(hint), register_module_parameter_registration_hook(on_new_weight):
        model = build()
    weights = {n: w for n, w in model.named_parameters() if not nn.parameter.is_lazy(w)}
    needed = sum(w.nbytes * (copies if w.requires_grad else 1) for w in weights.values())
    if not (_gpu_has_room(needed, device) if on_gpu else needed <= memory):
        name = max(weights, key=lambda name: weights[name].nbytes)
        raise ResourceError(refusal(needed, f"Its largest tensor, {name},", weights[name]))
    return model


def _gpu_has_room(size: int, device: torch.device) -> bool:
    try:
        torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return False
    torch.cuda.empty_cache()
    return True
