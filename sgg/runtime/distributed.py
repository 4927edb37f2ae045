"""Distributed jobs: the processes, sharded modules, synchronised batch norm and joined output."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from uuid import uuid4

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sgg.io.atomic import atomic_path
from sgg.structures.errors import CheckpointError, OutputError, ResourceError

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
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item, group=self.long_wait_group)
        return items

    def barrier(self) -> None:
        self.gather(None)

    def sum_(self, values: Tensor) -> Tensor:
        """Replace `values` by their sum over the processes, and return them."""
        if self.size > 1:
            dist.all_reduce(values)
        return values


@contextmanager
def join_world(
    device: torch.device, step_timeout: timedelta = _LONG_TIMEOUT
) -> Iterator[DistContext]:
    """Join the processes that `torchrun` started, if there are any.

    Args:
        device: This process's device, which decides between NCCL and gloo.
        step_timeout: How long a collective on tensors waits for the others.

    Raises:
        ResourceError: If another process is lost.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistContext()
        return
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=dist.PrefixStore(_name_this_attempt(store, rank, size), store),
            rank=rank,
            world_size=size,
            timeout=step_timeout,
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
    deadline = time.monotonic() + _RENDEZVOUS_TIMEOUT.total_seconds()
    while store.add(f"joined/{own}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistError("some processes never started")
        for other in range(1, size):
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
        time.sleep(0.05)
    return own


class ShardedModule(nn.Module):
    """A module of which each process holds a different part, such as a huge classifier's rows.

    It stays outside DDP, and each process saves its own part with its optimizer state. Exchange
    tensors by differentiable collectives, such as `sum_over_processes`: the gradient is then that
    of the sum of all processes' losses, which the training step divides by their number.
    """

    def reshard(self, shards: Iterable[dict[str, Any]]) -> dict[str, Any]:
        """Return this process's shard, from those that another number of processes saved.

        Args:
            shards: By rank, read one at a time. Each holds the module's `state_dict`, and the
                optimizer's state under keys such as `weight/exp_avg` and `weight/step`.

        Returns:
            A shard with the same keys.

        Raises:
            CheckpointError: Unless a subclass implements it.
        """
        raise CheckpointError(
            f"The checkpoint has a {type(self).__name__} in {sum(1 for _ in shards)} shards, which "
            "cannot be split anew. Resume with that number of processes."
        )


def sharded_modules(model: nn.Module) -> dict[str, ShardedModule]:
    """Return the sharded modules of `model`, by the prefix of their keys in its `state_dict`."""
    return {f"{name}.": m for name, m in model.named_modules() if isinstance(m, ShardedModule)}


def sharded_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the entries of `model.state_dict()` that belong to sharded modules."""
    prefixes = tuple(sharded_modules(model))
    return {name: t for name, t in model.state_dict().items() if name.startswith(prefixes)}


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(_context: object, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: object, gradient: Tensor) -> Tensor:
        return _SumOverProcesses.forward(context, gradient)


def sum_over_processes(values: Tensor) -> Tensor:
    """Return the sum of every process's `values`, differentiably."""
    return _SumOverProcesses.apply(values) if dist.is_initialized() else values


def synchronise_batch_norms(model: nn.Module) -> None:
    """Make every batch norm of `model` train on the rows of all processes together.

    Torch's `SyncBatchNorm` refuses CPU tensors, and converting to it drops what a subclass adds to
    `forward`. So each module keeps its `forward`, in which `F.batch_norm` is replaced.
    """
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.forward = partial(_synchronised_forward, module)  # type: ignore[method-assign]


def _synchronised_forward(module: nn.Module, *inputs: Tensor) -> Tensor:
    with _SynchronisedMode() if module.training else nullcontext():
        return type(module).forward(module, *inputs)


class _SynchronisedMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


def _batch_norm(
    rows: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **options: Any
) -> Tensor:
    """Return `F.batch_norm` in training mode, with the statistics of all processes' rows."""
    values = rows.float().movedim(1, -1)
    flat = values.flatten(0, -2)
    count = sum_over_processes(flat.new_tensor(len(flat)))
    mean = sum_over_processes(flat.sum(0)) / count.clamp(min=1)
    variance = sum_over_processes((flat - mean).square().sum(0)) / count.clamp(min=1)
    if running_mean is not None and running_var is not None:
        if count < 2:
            mean, variance = running_mean, running_var
        else:
            running_mean.lerp_(mean.detach(), options["momentum"])
            running_var.lerp_(variance.detach() * count / (count - 1), options["momentum"])
    values = (values - mean) * (variance + options["eps"]).rsqrt()
    if options["weight"] is not None:
        values = values * options["weight"]
    if options["bias"] is not None:
        values = values + options["bias"]
    return values.movedim(-1, 1).to(rows.dtype)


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
