"""Loading samples ahead of the model, in worker processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader, Dataset, get_worker_info

from sgg.ops.permutation import seeded
from sgg.structures.errors import ResourceError, SggError

Key = TypeVar("Key")
Loaded = TypeVar("Loaded")


def load_ahead(
    load: Callable[[Key], Loaded], keys: Iterable[Key], workers: int
) -> Generator[Loaded, None, None]:
    """Yield `load(key)` for each key, in order.

    Args:
        load: a picklable function.
        keys: its arguments, which may be endless.
        workers: the number of processes, or 0 to load in this one.

    Raises:
        SggError: whatever `load` raises, or a `TrainingError` if shared memory runs out.
    """
    loader: DataLoader[Any] = DataLoader(
        _Work(load),
        sampler=keys,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=min(workers, os.cpu_count() or 1),
        worker_init_fn=_follow_the_parent,
        generator=seeded(0),  # or the loader takes a draw from torch's own generator
    )
    results: Iterator[Loaded | _Shared | SggError] = iter(loader)
    try:
        for result in results:
            if isinstance(result, SggError):
                raise result
            yield ForkingPickler.loads(result) if isinstance(result, _Shared) else result
    finally:
        del results  # ends the workers now, even while a traceback holds this frame


class _Shared(bytes):
    """A worker's pickled result, whose tensors lie in shared memory."""


def _share(result: object) -> _Shared:
    # Left to the queue's own thread, a failure here drops the result and the parent waits forever.
    try:
        return _Shared(ForkingPickler.dumps(result))
    except (RuntimeError, OSError) as error:
        raise ResourceError(
            f"A loader worker ran out of shared memory ({error}). Enlarge /dev/shm (in Docker, "
            "with --shm-size), or set DATALOADER.NUM_WORKERS 0."
        ) from error


class _Work(Dataset[Any], Generic[Key, Loaded]):
    def __init__(self, load: Callable[[Key], Loaded]) -> None:
        self.load = load

    def __getitem__(self, key: Key) -> Loaded | _Shared | SggError:
        try:
            result = self.load(key)
            return _share(result) if get_worker_info() else result
        except SggError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback


def _unchanged(result: Any) -> Any:
    return result


def _follow_the_parent(_worker: int) -> None:
    # Terminals and schedulers signal the whole process group. A worker that died of it would
    # take the parent down before it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_the_parent, daemon=True).start()


def _exit_with_the_parent() -> None:
    """End this worker when its parent dies, or it would keep the run folder's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
