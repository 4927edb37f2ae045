"""Devices and precision: choosing them, prefetching batches, and running out of memory."""

import logging
import os
import re
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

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
    """Return the device of a name.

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
    return device


@contextmanager
def using_device(device: torch.device) -> Iterator[None]:
    """Make a GPU the current one, with the backends that sgg wants, and undo that afterwards."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), _cuda_settings.applied():
        yield


class _CudaSettings:
    """Torch's switches are the whole process's, so the last thread to leave restores them."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._before: list[tuple[Callable[[], Any], Callable[[Any], Any], Any]] = []

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                switches = _cuda_switches()
                self._before = [(read, write, _read(read)) for read, write, _ in switches]
                self._set(value for _, _, value in switches)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._set(value for _, _, value in self._before)

    def _set(self, values: Iterable[Any]) -> None:
        for (read, write, before), value in zip(self._before, values, strict=True):
            if before is not None and _read(read) != value:
                write(value)


def _cuda_switches() -> list[tuple[Callable[[], Any], Callable[[Any], Any], Any]]:
    """Return how to read and to write each switch, and the value that sgg wants."""
    backends: Any = torch.backends

    def attribute(owner: Any, name: str, value: Any) -> tuple[Any, Any, Any]:
        return partial(getattr, owner, name), partial(setattr, owner, name), value

    ops = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    return [
        # TF32 keeps 10 bits of each factor, which is enough to change a deep model's labels.
        # Torch has an old and a new API for it. The old one goes first, as it writes to both.
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
        attribute(backends.cudnn, "allow_tf32", False),
        *(attribute(op, "fp32_precision", "ieee") for op in ops),
        # cuDNN's attention builds a plan for each new shape, and every image has its own.
        (backends.cuda.cudnn_sdp_enabled, backends.cuda.enable_cudnn_sdp, False),
    ]


def _read(read: Callable[[], Any]) -> Any:
    """Return a switch's value, or None where the old API refuses what the new one has set."""
    try:
        return read()
    except RuntimeError:
        return None


_cuda_settings = _CudaSettings()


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
        if dtype is torch.bfloat16 and device.type == "cuda" and not _gpu_has_bfloat16(device):
            logger.warning("This GPU only emulates bfloat16. DTYPE float16 is faster on it.")
        return cls(device, dtype)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Compute in this precision inside the block, and `using_device`."""
        is_half = self.dtype is not torch.float32
        dtype = self.dtype if is_half else None
        with using_device(self.device), torch.autocast(self.device.type, dtype, is_half):
            yield

    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.dtype is torch.float16)


def _gpu_has_bfloat16(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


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
            moved = [batch.to(device) for batch in step[1]]
        stream.synchronize()
        return moved

    with closing(work_ahead(upload, steps, threads=1)) as ahead:
        for (tag, _), uploaded in ahead:
            yield tag, [batch.map_tensors(_record_stream) for batch in uploaded.result()]


def _record_stream(tensor: torch.Tensor) -> torch.Tensor:
    """Keep the tensor's memory from the next upload while the current stream still reads it."""
    tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor
