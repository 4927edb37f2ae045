"""The processes of one job, as `torchrun` starts them."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor

from sgg.io.atomic import atomic_path
from sgg.structures.errors import (
    OutputError,
    TrainingError,
)

Item = TypeVar("Item")

# A process that dies closes its sockets, which ends a wait at once whatever the limit.
_PATIENCE = timedelta(days=7)
_MEETING_TIME = timedelta(minutes=30)
_LOST_PEER = re.compile(r"gloo|NCCL|closed by peer|reset by peer", re.IGNORECASE)


@dataclass(frozen=True)
class DistContext:
    rank: int = 0
    size: int = 1
    patient_group: Any = None  # for waits of any length: loading, validating, saving

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, item: Item) -> list[Item]:
        """Return every process's item, by rank."""
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item, group=self.patient_group)
        return items

    def barrier(self) -> None:
        self.gather(None)

    def average_(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
            values /= self.size
        return values


@contextmanager
def join_world(device: torch.device, step_timeout: timedelta = _PATIENCE) -> Iterator[DistContext]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistContext()
        return
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=_MEETING_TIME))
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=dist.PrefixStore(_name_this_attempt(store, rank, size), store),
            rank=rank,
            world_size=size,
            timeout=step_timeout,
        )
        world = DistContext(rank, size, dist.new_group(backend="gloo", timeout=_PATIENCE))
        yield world
        world.barrier()
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or _LOST_PEER.search(str(error)):
            cause = re.sub(r"^\[.*?\] *", "", str(error).strip()).partition(". ")[0]
            raise TrainingError(
                f"Process {os.environ.get('RANK')} lost contact with the rest of the job ({cause})."
                " Look for the error of the one that ended first, then run the same command again."
            ) from error
        raise
    # Not after an error: closing the group would wait for processes that may never come.
    dist.destroy_process_group()


def _name_this_attempt(store: dist.Store, rank: int, size: int) -> str:
    """Return a name that all live processes agree on, and that no earlier attempt had.

    `torchrun` keeps its store across restarts, where the addresses of dead processes would be
    taken for those of live ones. Its restart count will not do: it differs between machines.
    """
    own = uuid4().hex
    if rank:
        store.set(f"asks/{rank}", own)
        name = store.get(f"answer/{own}").decode()
        store.add(f"joined/{name}", 1)
        return name
    deadline = time.monotonic() + _MEETING_TIME.total_seconds()
    while store.add(f"joined/{own}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistError("some processes never started")
        for other in range(1, size):
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
        time.sleep(0.05)
    return own


@contextmanager
def joined_by_rank(path: Path, world: DistContext) -> Iterator[BinaryIO]:
    """Yield a file for this process's lines; when all are done, `path` holds them by rank."""
    if world.size == 1:
        with atomic_path(path) as partial, partial.open("wb") as file:
            yield file
        return
    parts = [path.with_name(f".{path.name}.{rank}") for rank in range(world.size)]
    with joined_by_rank(parts[world.rank], DistContext()) as own:
        yield own
    world.barrier()
    if world.is_main:
        if not all(part.is_file() for part in parts):
            raise OutputError(
                f"{path.parent}: is not shared by all machines. Use a folder that is."
            )
        with joined_by_rank(path, DistContext()) as whole:
            for part in parts:
                with part.open("rb") as lines:
                    shutil.copyfileobj(lines, whole)
        for part in parts:
            part.unlink()
