"""Where a model runs, and in which precision."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from sgg.ops.cpu_fast.onednn import cpu_has_bfloat16
from sgg.structures.errors import ConfigError, TrainingError

logger = logging.getLogger(__name__)

# Only one of these has an exception class of its own.
_NO_MEMORY = re.compile("allocate memory|out of memory|ALLOC_FAILED", re.IGNORECASE)


def resolve_device(name: str) -> torch.device:
    """`auto` is CUDA where there is one. Under a launcher, `cuda` is this process's own GPU."""
    if name in ("auto", ""):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ConfigError(f"{name!r} is not a device. Use cpu, cuda, cuda:1 or mps.") from None
    if device.type == "cpu":
        return device
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    count = getattr(getattr(torch, device.type, None), "device_count", lambda: 0)()
    if (device.index or 0) >= count:
        raise ConfigError(
            f"The device {device} is not there: this machine has {count} of that kind. "
            "Use the device cpu, or start no more processes than there are GPUs."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@dataclass(frozen=True)
class Precision:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def resolve(cls, name: str, device: torch.device) -> "Precision":
        dtype = getattr(torch, name)
        if dtype is torch.float16 and device.type == "cpu":
            logger.warning("DTYPE float16 is for GPUs. On the CPU, this runs in float32.")
            dtype = torch.float32
        if dtype is torch.bfloat16 and device.type == "cpu" and not cpu_has_bfloat16():
            logger.warning("This CPU only imitates bfloat16. DTYPE float32 is faster on it.")
        if device.type == "cuda":
            # TF32 keeps 10 bits of each factor, which is enough to change a deep model's labels.
            torch.backends.cuda.matmul.allow_tf32 = False
            torch.backends.cudnn.allow_tf32 = False
        return cls(device, dtype)

    def autocast(self) -> torch.autocast:
        if self.dtype is torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.dtype)

    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.dtype is torch.float16)


@contextmanager
def friendly_oom(cure: str) -> Iterator[None]:
    """Turn running out of memory into a message that ends in `cure`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise TrainingError(f"Out of memory. {cure}") from error
        if "DataLoader worker" in str(error):
            raise TrainingError(
                "A loader worker was killed, most likely for lack of memory. Lower "
                "DATALOADER.NUM_WORKERS."
            ) from error
        raise
