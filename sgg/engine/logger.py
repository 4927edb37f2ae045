"""Logging a run: the progress bar, log lines, the metrics file, TensorBoard and the plot."""

import gc
import json
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from sgg.engine.step import StepResult
from sgg.io.atomic import output_errors, write_text
from sgg.io.guard import claim

logger = logging.getLogger(__name__)

# For what the console shows in another way: results on standard output, and progress as a bar.
log_file_only = logging.getLogger("sgg.results")
log_file_only.propagate = False

METRICS = "metrics.jsonl"
PLOT = "training.png"
_FIRST_LINE_SECONDS = 3.0
_LINE_SECONDS = 20.0  # a line waits for the current step, so the gaps are somewhat longer
_RECENT_STEPS = 50
_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<%s, {rate_fmt}{postfix}]"


class Heartbeat:
    """A timer for the periodic progress lines that a log gets in place of a progress bar."""

    def __init__(self, activity: str = "Testing") -> None:
        self.activity = activity  # what the evaluation loop is called in the log
        self._due = time.monotonic() + _FIRST_LINE_SECONDS

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def postpone(self) -> None:
        self._due = time.monotonic() + _LINE_SECONDS

    def log(self, line: str, bar: tqdm) -> None:
        (logger if bar.disable else log_file_only).info("%s", line)
        self.postpone()


@contextmanager
def counting_images(
    total: int, heartbeat: Heartbeat, *, shown: bool
) -> Iterator[Callable[[int], None]]:
    """Show an evaluation's progress. Call what this yields with the size of each batch."""
    marks = deque([(time.monotonic(), 0)], maxlen=_RECENT_STEPS)

    def advance(images: int) -> None:
        now, done = time.monotonic(), marks[-1][1] + images
        marks.append((now, done))
        bar.update(images)
        if shown and done < total and heartbeat.is_due:
            # The first batch also starts the workers.
            then, before = marks[1 if len(marks) > 2 else 0]
            left = _duration((now - then) / (done - before) * (total - done))
            heartbeat.log(f"{heartbeat.activity}: {done}/{total} images, about {left} left.", bar)

    options = {"leave": False, "unit": "image", "disable": not shown or None}
    with tqdm(desc=heartbeat.activity, total=total, **options) as bar:
        yield advance


@dataclass
class TimeLeft:
    """An estimate of the seconds until step `last`, from recent steps and validations.

    Up to step `filled` the detector cache is filling, and steps are slower than later ones.
    """

    last: int
    filled: int = 0
    val_period: int = 1
    val_steps: float = 0.0  # the validation images, in training batches
    _recent: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_STEPS))
    _step: int = 0
    _uncached: float = 0.0  # the seconds of a step that fills the cache
    _validations: list[float] = field(default_factory=list)

    def note_step(self, step: int, seconds: float) -> None:
        if step == self.filled + 1 and self._recent:
            self._uncached = self._pace()
            self._recent.clear()
        self._step = step
        self._recent.append(seconds)

    def note_validation(self, seconds: float) -> None:
        self._validations.append(seconds)

    @property
    def is_filling(self) -> bool:
        """Whether `seconds` reaches only to the end of the first epoch."""
        return self._step <= self.filled < self.last

    @property
    def is_known(self) -> bool:
        return len(self._recent) > 1

    def seconds(self) -> float:
        end, pace = self.filled if self.is_filling else self.last, self._pace()
        to_come = end // self.val_period - (self._step - 1) // self.val_period
        # The first validation fills the cache with its own images, so the others are faster.
        warm = self._validations[1:] if self.filled else self._validations
        each = warm[-1] if warm else self.val_steps * pace
        first = each if self._validations else max(each, self.val_steps * self._uncached)
        return (end - self._step) * pace + (first + (to_come - 1) * each if to_come else 0.0)

    def _pace(self) -> float:
        """Return the mean of recent steps but the slowest, which may have saved a checkpoint."""
        return fmean(sorted(self._recent)[:-1] or self._recent)


class TrainLogger:
    """Shows and records the steps and validations of a run.

    Args:
        folder: the run folder, or None to write nothing, as in every process but the first.
        done: the steps that earlier runs took.
        left: the estimate of the time left.
        period: the steps between two records.
    """

    def __init__(self, folder: Path | None, done: int, left: TimeLeft, period: int) -> None:
        self._folder, self._first, self._left, self._period = folder, done, left, period
        self._last = last = left.last
        self.heartbeat = Heartbeat("Validating")
        self._window: dict[str, list[float]] = defaultdict(list)
        self._step_ended = time.monotonic()
        self._bar = tqdm(
            desc="Training", initial=done, total=last, unit="step", disable=folder is None or None
        )
        self._board: Any = None

    @contextmanager
    def running(self, validated: int) -> Iterator[None]:
        """Open the bar and the records. `validated` is the step of the last validation to keep."""
        with ExitStack() as stack:
            stack.enter_context(self._bar)
            if not self._bar.disable:
                stack.enter_context(logging_redirect_tqdm([logging.getLogger("sgg")]))
            if self._folder is not None:
                # What came after the checkpoint is about to happen again.
                done = {"train": self._first, "val": validated if self._first else -1}
                rows = _resumed_rows(self._folder) if self._first else []
                kept = [row for row in rows if row["step"] <= done[row["phase"]]]
                write_text(self._folder / METRICS, "".join(map(_line, kept)))
                if find_spec("tensorboard"):
                    from torch.utils.tensorboard import SummaryWriter

                    board = SummaryWriter(self._folder / "tensorboard", purge_step=self._first + 1)
                    self._board = stack.enter_context(board)
            yield

    def step(self, step: int, result: StepResult, lr: float, waited: float, skipped: int) -> None:
        """Record a step, which `waited` that many seconds for its data."""
        now = time.monotonic()
        values = {"time": now - self._step_ended, "data": waited}
        self._step_ended = now
        self._left.note_step(step, values["time"])
        left, loss = self._left.seconds(), ""
        if not result.non_finite:
            total = sum(result.losses.values())
            values = {"loss": total, **result.losses, "grad_norm": result.gradient_norm} | values
            loss = f", loss {total:.3f}"
        self._update_bar(loss, left)
        for name, value in values.items():
            self._window[name].append(value)
        if logged := step % self._period == 0 or step == self._last:
            means = {name: fmean(values) for name, values in self._window.items()}
            self._window.clear()
            listed = "  ".join(f"{name}: {value:.4f}" for name, value in means.items())
            eta = _duration(left)
            logger.info(
                "eta: %s  iter: %d  %s  lr: %.6f  skipped: %d", eta, step, listed, lr, skipped
            )
            self._record("train", step, means | {"lr": lr, "skipped": skipped})
            self.heartbeat.postpone()
        # The original's line has no room to say that its eta is only that of the first epoch.
        is_due = self._left.is_filling if logged else self.heartbeat.is_due
        if is_due and self._folder is not None:
            line = f"Training: step {step}/{self._last}{loss}, {self._outlook(left)}."
            self.heartbeat.log(line, self._bar)

    def _update_bar(self, loss: str, left: float) -> None:
        shown = tqdm.format_interval(left) if self._left.is_known else "?"
        filling = f", filling the cache for {shown}" if self._left.is_filling else ""
        self._bar.bar_format = _BAR % ("?" if filling else shown)
        self._bar.set_postfix_str(f"{loss}{filling}".removeprefix(", "), refresh=False)
        self._bar.update()

    def _outlook(self, left: float) -> str:
        if not self._left.is_known:
            return "too early to tell the time left"
        if self._left.is_filling:
            return (
                f"about {_duration(left)} left of the first epoch, which fills the detector "
                "cache. Later epochs are faster, and not yet counted"
            )
        return f"about {_duration(left)} left"

    def validation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._record("val", step, metrics)
        self.plot()
        now = time.monotonic()
        self._left.note_validation(now - self._step_ended)
        self._step_ended = now
        self.heartbeat.postpone()

    def plot(self) -> None:
        if self._folder is not None and (rows := [*filter(None, _rows(self._folder))]):
            from sgg.visualize.plots import plot_training  # matplotlib takes a second to load

            plot_training(rows, self._folder / PLOT)
            gc.collect()  # a figure's pixels hang in a cycle, and would pile up over a long run

    def _record(self, phase: str, step: int, values: Mapping[str, float]) -> None:
        if self._folder is None:
            return
        path = self._folder / METRICS
        with output_errors(path), path.open("a", encoding="utf-8") as file:
            file.write(_line({"phase": phase, "step": step, **values}))
        claim(path)
        for name, value in values.items() if self._board else ():
            self._board.add_scalar(f"{phase}/{name}", value, step)


def _resumed_rows(folder: Path) -> list[dict[str, Any]]:
    """Return the rows of earlier runs. If the file holds no others, it and its plot are ours."""
    rows = _rows(folder)
    if rows and all(rows):
        claim(folder / METRICS)
        with suppress(OSError):
            if b"Matplotlib" in (folder / PLOT).read_bytes()[:256]:
                claim(folder / PLOT)
    return [*filter(None, rows)]


def _rows(folder: Path) -> list[dict[str, Any] | None]:
    """Return the rows of the metrics file, with None for a line of another program's."""
    path = folder / METRICS
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return [_row(line) for line in lines if line.endswith(b"\n")]  # a kill can cut the last short


def _row(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        match row := json.loads(line):
            case {"phase": "train" | "val", "step": int()}:
                return row
    return None


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


def _line(row: Mapping[str, Any]) -> str:
    return json.dumps(row) + "\n"
