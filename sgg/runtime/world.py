"""The processes of a distributed job, and their joined output. A lone process needs no torch."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar
from uuid import uuid4

from sgg.io.atomic import atomic_path
from sgg.structures.errors import ConfigError, OutputError, ResourceError

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch.distributed import Store

Item = TypeVar("Item")

# A process that dies closes its sockets, which ends a wait at once whatever the limit.
_LONG_TIMEOUT = timedelta(days=7)
_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)
_LOST_PEER = re.compile(r"gloo|NCCL|closed by peer|reset by peer", re.IGNORECASE)
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class DistContext:
    """This process's place in the job. The default is a process alone."""

    rank: int = 0
    size: int = 1
    long_wait_group: Any = None  # for waits of any length: loading, validating, saving

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, item: Item) -> list[Item]:
        """Return every process's item, by rank."""
        if self.size == 1:
            return [item]
        import torch.distributed as dist

        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item, group=self.long_wait_group)
        return items

    def barrier(self) -> None:
        self.gather(None)

    def sum_(self, values: Tensor) -> Tensor:
        """Replace `values` by their sum over the processes, and return them."""
        if self.size > 1:
            import torch.distributed as dist

            dist.all_reduce(values)
        return values


@contextmanager
def join_world(
    device: torch.device | str, step_timeout: timedelta = _LONG_TIMEOUT
) -> Iterator[DistContext]:
    """Join the processes that `torchrun` started, if there are any.

    Args:
        device: This process's device, which decides between NCCL and gloo. A GPU is the
            current one inside the block.
        step_timeout: How long a collective on tensors waits for the others.

    Raises:
        ConfigError: If two processes would share a GPU.
        ResourceError: If another process is lost.
    """
    with ExitStack() as stack:
        if on_gpu := str(device).startswith("cuda"):
            import torch

            from sgg.runtime.devices import using_device

            stack.enter_context(using_device(torch.device(device)))
        is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
        yield DistContext() if is_alone else stack.enter_context(_join(on_gpu, step_timeout))


@contextmanager
def _join(on_gpu: bool, step_timeout: timedelta) -> Iterator[DistContext]:
    import torch.distributed as dist

    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
        store = dist.PrefixStore(_name_this_attempt(store, rank, size), store)
        if on_gpu:
            _require_own_gpu(store, rank, size)
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=step_timeout
        )
        world = DistContext(rank, size, dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT))
        yield world
        world.barrier()
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or _LOST_PEER.search(str(error)):
            cause = re.sub(r"^\[.*?\] *", "", str(error).strip()).partition(". ")[0]
            raise ResourceError(
                f"Process {os.environ.get('RANK')} lost contact with the rest of the job ({cause})."
                " Look for the error of the one that ended first, then run the same command again."
            ) from error
        raise
    # Not after an error: closing the group would wait for processes that may never come.
    dist.destroy_process_group()


def _require_own_gpu(store: Store, rank: int, size: int) -> None:
    """Refuse a job in which two processes have the same current GPU, as NCCL cannot run it."""
    import torch

    index = torch.cuda.current_device()
    store.set(f"gpu/{rank}", str(torch.cuda.get_device_properties(index).uuid))
    gpus = [store.get(f"gpu/{each}") for each in range(size)]
    if sharing := [each for each in range(size) if each != rank and gpus[each] == gpus[rank]]:
        raise ConfigError(
            f"Processes {rank} and {sharing[0]} would both use the GPU cuda:{index}. Give the "
            "device as cuda, with no number, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )


def _name_this_attempt(store: Store, rank: int, size: int) -> str:
    """Return a name that all live processes agree on, and that no earlier attempt had.

    `torchrun` keeps its store across restarts, where the addresses of dead processes would be
    taken for those of live ones. Its restart count will not do: it differs between machines.
    """
    from torch.distributed import DistError

    own = uuid4().hex
    if rank:
        store.set(f"asks/{rank}", own)
        name = store.get(f"answer/{own}").decode()
        store.add(f"joined/{name}", 1)
        return name
    deadline = time.monotonic() + _RENDEZVOUS_TIMEOUT.total_seconds()
    while store.add(f"joined/{own}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise DistError("some processes never started")
        for other in range(1, size):
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
        time.sleep(0.05)
    return own


def part_file(path: Path, rank: int) -> Path:
    """Return the hidden file in which a process writes its share of `path`."""
    return path.with_name(f".{path.name}.part{rank}")


def join_parts(path: Path, spans: Sequence[tuple[Path, int, int]]) -> None:
    """Write `path` atomically from (file, start, end) byte ranges, in their order."""
    with atomic_path(path) as temporary, temporary.open("wb") as whole, ExitStack() as stack:
        streams = {file: stack.enter_context(file.open("rb")) for file in {s[0] for s in spans}}
        for file, start, end in spans:
            streams[file].seek(start)
            for at in range(start, end, _CHUNK_BYTES):
                whole.write(streams[file].read(min(_CHUNK_BYTES, end - at)))


@contextmanager
def joined_by_rank(path: Path, world: DistContext) -> Iterator[BinaryIO]:
    """Yield a file for this process's lines. When all are done, `path` holds them by rank."""
    parts = [part_file(path, rank) for rank in range(world.size)] if world.size > 1 else [path]
    with atomic_path(parts[world.rank]) as temporary, temporary.open("wb") as file:
        yield file
    world.barrier()
    if world.size > 1 and world.is_main:
        if not all(part.is_file() for part in parts):
            raise OutputError(f"{path.parent}: is not shared by all machines. Use a shared folder.")
        join_parts(path, [(part, 0, part.stat().st_size) for part in parts])
        for part in parts:
            part.unlink()
