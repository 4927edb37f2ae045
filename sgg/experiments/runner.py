"""Training and testing what is missing. Any number of processes may share the work."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
from filelock import FileLock, Timeout

from sgg.config.loading import make_config, settings_of
from sgg.engine.checkpoint import read_checkpoint
from sgg.engine.locating import FINAL
from sgg.engine.run_folder import lock_run_folder
from sgg.engine.testing_run import run_test
from sgg.engine.training_run import run_training
from sgg.experiments.cells import Trial, task_settings, whole_settings
from sgg.experiments.data import Benchmark
from sgg.experiments.detector import SharedDetector
from sgg.experiments.identity import digest, weights_digest
from sgg.experiments.naming import names_of
from sgg.experiments.plan import Plan
from sgg.experiments.profile import Profile, profile_model
from sgg.io.atomic import write_text
from sgg.structures.errors import OutputError, SggError, Stopped, list_some
from sgg.structures.protocol import Protocol

logger = logging.getLogger(__name__)

_NOT_RUN = "not run yet"
_RECORD = "cell.json"


class Record(msgspec.Struct, frozen=True):
    """Written last, so a test that has one is complete."""

    settings: dict[str, Any]
    profile: Profile
    predictions: str  # below the record's folder
    format_version: Literal[1] = 1


@dataclass(frozen=True, eq=False)
class Result:
    cell: Trial
    folder: Path | None
    record: Record | None
    failure: str = ""  # why there is no record


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(
            f"{folder}: cannot be written ({error.strerror}). Choose another folder with --out."
        ) from error
    with FileLock(folder / ".table.lock", timeout=-1 if wait else 0):
        yield


def open_benchmark(plan: Plan) -> Benchmark:
    """Draw the data if it is generated, and check it for all rows."""
    if plan.drawing:
        with locked(plan.drawing.folder):
            plan.drawing.draw()
    benchmark = Benchmark(
        make_config(plan.base, task_settings(Protocol.PREDCLS)),
        trains=plan.experiment.trains,
        validates=any(make_config(c.training).SOLVER.TO_VAL for c in plan.cells if c.training),
        others=[cell.vocabulary for cell in plan.cells if cell.vocabulary],
    )
    benchmark.check(need_photos=any(cell.needs_detector for cell in plan.cells))
    return benchmark


class Runner:
    def __init__(self, plan: Plan, benchmark: Benchmark) -> None:
        self._plan, self._benchmark = plan, benchmark
        self._detector = SharedDetector(plan, benchmark)
        self._failures: dict[Trial, str] = {}
        self._names = {cell: names_of(cell, benchmark) for cell in plan.cells}

    def run(self) -> None:
        dependent = [cell for cell in self._plan.cells if cell.trains_on_detector]
        if dependent and self._detector.folder:
            with self._noting_failure("The detector", dependent), locked(self._detector.folder):
                self._detector.make()
        runs: dict[Path, list[Trial]] = {}
        for cell in self._plan.cells:
            if run := self._run_folder(cell):
                runs.setdefault(run, []).append(cell)
        self._announce(runs)
        waiting = dict(runs)
        for wait in (False, True):  # first those that no other process is at
            for number, (run, cells) in enumerate(runs.items(), start=1):
                if run in waiting:
                    with suppress(Timeout), locked(run, wait=wait):
                        self._complete(run, cells, f"[{number}/{len(runs)}]")
                        del waiting[run]

    def results(self) -> list[Result]:
        results = []
        for cell in self._plan.cells:
            folder = self._test_folder(cell)
            record = _read_record(folder) if folder else None
            failure = "" if record else self._failures.get(cell, _NOT_RUN)
            results.append(Result(cell, folder, record, failure))
        return results

    def _announce(self, runs: dict[Path, list[Trial]]) -> None:
        done = sum(result.record is not None for result in self.results())
        logger.info("%d of the %d cells are finished already.", done, len(self._plan.cells))
        known = {*runs, self._detector.folder}
        if others := sorted({*self._plan.out.glob("runs/*")} - known):
            logger.warning(
                "%d runs in %s were made with other settings, data or plug-in code, and are not "
                "used: %s.",
                *(len(others), self._plan.out / "runs", list_some([p.name for p in others], 3)),
            )

    def _complete(self, run: Path, cells: list[Trial], progress: str) -> None:
        first = cells[0]
        if first.training and not (run / FINAL).is_file() and not all(map(self._is_done, cells)):
            logger.info("%s Training %s.", progress, first.title)
            with self._noting_failure(first.title, cells):
                detector = self._detector.settings if first.needs_detector else {}
                config = make_config(first.training, detector, {"OUTPUT_DIR": str(run)})
                run_training(config, first.overrides or {}, test=False, tested_later=True)
        for cell in cells:
            if cell not in self._failures and not self._is_done(cell):
                logger.info("%s Testing %s.", progress, cell.title)
                with self._noting_failure(cell.title, [cell]):
                    self._test(cell, cell.checkpoint or run / FINAL)

    def _test(self, cell: Trial, weights: Path) -> None:
        folder, checkpoint = self._test_folder(cell), read_checkpoint(weights)
        assert folder is not None
        outputs = {"OUTPUT_DIR": str(folder), "TEST.SAVE_PREDICTIONS": True}
        config = make_config(whole_settings(checkpoint, cell.testing), outputs)
        with (
            lock_run_folder(folder),
            redirect_stdout(io.StringIO()),
        ):  # the report is in the folder's log
            run_test(config, {}, checkpoint)
        test = self._benchmark.test
        profile = profile_model(config, checkpoint, test)
        predictions = f"inference/{test.name}/predictions.jsonl"
        record = Record(settings_of(config), profile, predictions)
        write_text(folder / _RECORD, msgspec.json.format(msgspec.json.encode(record).decode()))

    @contextmanager
    def _noting_failure(self, what: str, cells: list[Trial]) -> Iterator[None]:
        try:
            yield
        except Stopped:
            raise
        except Exception as error:
            # Anything else is a fault in the code, most likely a plug-in's, so show where.
            expected = isinstance(error, SggError)
            cause = str(error) if expected else f"{type(error).__name__}: {error}"
            logger.error("%s failed: %s", what, cause, exc_info=not expected)
            self._failures |= dict.fromkeys(cells, cause)

    def _run_folder(self, cell: Trial) -> Path | None:
        """Return None while the detector, whose weights are part of the name, is missing."""
        name, own, _ = self._names[cell]
        if cell.trains_on_detector and self._detector.folder:
            if not self._detector.is_ready:
                return None
            own = digest([own, weights_digest(self._detector.folder / FINAL)])
        return self._plan.out / "runs" / f"{name}-{own}"

    def _test_folder(self, cell: Trial) -> Path | None:
        run = self._run_folder(cell)
        return run and run / "tests" / self._names[cell].test

    def _is_done(self, cell: Trial) -> bool:
        folder = self._test_folder(cell)
        return folder is not None and _read_record(folder) is not None


def _read_record(folder: Path) -> Record | None:
    try:
        record = msgspec.json.decode((folder / _RECORD).read_bytes(), type=Record)
    except (OSError, msgspec.DecodeError):
        return None  # absent or damaged, so the test runs again
    return record if (folder / record.predictions).is_file() else None
