"""Letting a run save before it stops."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class StopRequest:
    signal_number = 0

    def __call__(self) -> bool:
        return self.signal_number != 0

    def note(self, signal_number: int, _frame: FrameType | None) -> None:
        if self.signal_number == signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = signal_number


@contextmanager
def deferring_signals() -> Iterator[StopRequest]:
    """Note SIGTERM and Ctrl-C instead of acting on them. A second Ctrl-C is not deferred."""
    request = StopRequest()
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    before = {number: signal.signal(number, request.note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
