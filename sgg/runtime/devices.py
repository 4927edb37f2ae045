"""Devices and precision: choosing them, prefetching batches, and running out of memory."""

import logging
import os
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch

from sgg.io.prefetch import work_ahead
from sgg.ops.cpu_fast.onednn import cpu_has_bfloat16
from sgg.structures.batch import TensorFields
from sgg.structures.errors import ConfigError, ResourceError

logger = logging.getLogger(__name__)

BatchT = TypeVar("BatchT", bound=TensorFields)
Tag = TypeVar("Tag")

# Only one of these has an exception class of its own.
_NO_MEMORY = re.compile("allocate memory|out of memory|ALLOC_FAILED", re.IGNORECASE)


def resolve_device(name: str) -> torch.device:
    """Return the device of a name, and make it the current one.

    Args:
        name: `auto` is CUDA if it is available. Under a launcher, `cuda` is this process's GPU.

    Raises:
        ConfigError: If this machine has no such device.
    """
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
            f"The device {device} does not exist: this machine has {count} of that type. "
            "Use the device cpu, or start no more processes than there are GPUs."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@dataclass(frozen=True)
class Precision:
    """A device, and the floating-point type that autocast uses on it."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def resolve(cls, name: str, device: torch.device) -> "Precision":
        """Return the precision of a `DTYPE`, or float32 where the device lacks it."""
        dtype = getattr(torch, name)
        if dtype is torch.float16 and device.type == "cpu":
            logger.warning("DTYPE float16 is for GPUs. On the CPU, this runs in float32.")
            dtype = torch.float32
        if dtype is torch.bfloat16 and device.type == "cpu" and not cpu_has_bfloat16():
            logger.warning("This CPU only emulates bfloat16. DTYPE float32 is faster on it.")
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
def friendly_oom(hint: str) -> Iterator[None]:
    """Turn running out of memory into a `ResourceError` that ends in `hint`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise ResourceError(f"Out of memory. {hint}") from error
        if "DataLoader worker" in str(error):
            raise ResourceError(
                "A loader worker was killed, most likely for lack of memory. Lower "
                "DATALOADER.NUM_WORKERS."
            ) from error
        raise


def prefetch_to_device(
    steps: Iterable[tuple[Tag, Sequence[BatchT]]], device: torch.device
) -> Generator[tuple[Tag, list[BatchT]], None, None]:
    """Yield each step's tag and its batches on `device`. A GPU gets the next ones meanwhile."""
    if device.type != "cuda":
        yield from ((tag, [batch.to(device) for batch in batches]) for tag, batches in steps)
        return
    stream = torch.cuda.Stream(device)

    def upload(step: tuple[Tag, Sequence[BatchT]]) -> list[BatchT]:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            moved = [batch.pin_memory().to(stream.device) for batch in step[1]]
        stream.synchronize()
        return moved

    with closing(work_ahead(upload, steps, threads=1)) as ahead:
        for (tag, _), uploaded in ahead:
            yield tag, [batch.map_tensors(_record_stream) for batch in uploaded.result()]


def _record_stream(tensor: torch.Tensor) -> torch.Tensor:
    """Keep the tensor's memory from the next upload while the current stream still reads it."""
    tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor
