"""Prefetching in threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def work_ahead(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    may_wait: Callable[[Item], bool] = lambda item: True,
    threads: int = 4,
) -> Generator[tuple[Item, Future[Result]], None, None]:
    """Yield each item with the future of `work(item)`, in order, while threads prefetch more.

    No further item is taken while one for which `may_wait` is false is pending, such as a frame in
    a camera's only buffer.
    """
    threads = min(threads, os.cpu_count() or 1)
    pending: deque[tuple[Item, Future[Result]]] = deque()
    pool = ThreadPoolExecutor(threads, "sgg-ahead")
    try:
        for item in items:
            pending.append((item, pool.submit(work, item)))
            while len(pending) > (threads if may_wait(item) else 0):
                yield pending.popleft()
        while pending:
            yield pending.popleft()
    finally:
        pool.shutdown(cancel_futures=True)
