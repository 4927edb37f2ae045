"""Running an experiment: the shared detector, and each trial's training, test and profile.

Only what is missing is run. Any number of processes may share the work.
"""

import io
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, Literal, NamedTuple

import msgspec
import torch
from filelock import FileLock, Timeout

from sgg.checkpoints.file import Checkpoint, write_checkpoint
from sgg.checkpoints.finetune import initialise, resolve_init_weights
from sgg.checkpoints.load_model import load_model
from sgg.checkpoints.resolve import FINAL, open_checkpoint
from sgg.config.build.datasets import Dataset, Datasets
from sgg.config.build.debias import METHOD
from sgg.config.build.model import build_model
from sgg.config.load import Config, make_config
from sgg.config.roles import LATE_NMS, select_keys, without
from sgg.config.schema import HEAD, Settings
from sgg.engine.run_folder import lock_run_folder
from sgg.engine.train import run_training
from sgg.experiments.data import Benchmark
from sgg.experiments.grid import (
    DETECTOR,
    EFFECT,
    PREDICTOR,
    Plan,
    Trial,
    task_settings,
    whole_settings,
)
from sgg.experiments.run_ids import content_digest, digest, settings_digest, weights_digest
from sgg.io.atomic import write_text
from sgg.io.hashing import bytes_digest
from sgg.models.base import Model
from sgg.models.relation.debias import NO_METHOD
from sgg.models.relation.model import RelationModel
from sgg.runtime.devices import Precision
from sgg.runtime.distributed import DistContext
from sgg.structures.errors import OutputError, SggError, Stopped, list_some
from sgg.structures.protocol import Protocol
from sgg.tasks.scene_graph.eval_loop import EvalLoop
from sgg.tasks.scene_graph.test import caveats, run_test

logger = logging.getLogger(__name__)

_VALIDATION_KEYS = select_keys("TEST.*", "INPUT.*_TEST", "SOLVER.VAL_PERIOD", "SOLVER.PRE_VAL")


class Names(NamedTuple):
    run: str
    run_digest: str
    test: str


def names_of(cell: Trial, benchmark: Benchmark) -> Names:
    unused = (
        select_keys() if cell.protocol is Protocol.SGDET else select_keys("DATASETS.DETECTIONS")
    )
    data = [benchmark.test_digest]
    if cell.checkpoint and cell.testing[METHOD] != NO_METHOD:  # it may hold no counts of its own
        data += (dataset.table.digest() for dataset in benchmark.train)
    tested = settings_digest(cell.testing, *data, version("sgg"), unused=unused | {"GLOVE_DIR"})
    test = _slug(cell.testing[EFFECT], cell.testing[METHOD], tested)
    if cell.checkpoint:
        return Names(f"checkpoint-{cell.protocol}", weights_digest(cell.checkpoint), test)

    assert cell.training is not None
    config, settings, more = cell.training, cell.training.settings, [benchmark.training_digest]
    unused |= {"TEST.ZERO_SHOT_TRIPLETS"}
    if "Plateau" in config.SOLVER.SCHEDULE.TYPE and config.SOLVER.TO_VAL and benchmark.val:
        more.append(benchmark.val_digest)
    else:  # validation only watches
        unused |= _VALIDATION_KEYS
    if cell.protocol is Protocol.SGDET:
        more.append(str(settings[LATE_NMS]))
    run = _slug(settings[PREDICTOR], settings[METHOD], cell.protocol, cell.seed)
    return Names(run, settings_digest(settings, *more, unused=unused), test)


def _slug(*words: object) -> str:
    named = (str(word)[:40] for word in words if word not in (None, "none"))
    return re.sub(r"[^\w-]", "_", "-".join(named), flags=re.ASCII)


class SharedDetector:
    """It is given, or trained, or a backbone whose fresh layers are drawn once for all rows."""

    def __init__(self, plan: Plan, benchmark: Benchmark) -> None:
        self._plan, self._benchmark = plan, benchmark

    @cached_property
    def folder(self) -> Path | None:
        """None for one that is given."""
        plan = self._plan
        if not any(cell.trains_on_detector for cell in plan.cells):
            return None
        data = [self._benchmark.training_digest]
        unused = select_keys("TEST.*", "GLOVE_DIR", "DATASETS.DETECTIONS")
        if plan.detector is not None:
            # It also learns from the images that have no relation.
            train = Datasets(config := make_config(self._own)).train
            self._benchmark.refuse_training_on_test(train)
            data += map(content_digest, train)
            if "Plateau" in config.SOLVER.SCHEDULE.TYPE:
                data.append(self._benchmark.val_digest)
        elif plan.starts_from_backbone:
            unused |= select_keys("SOLVER.*", "INPUT.*_TEST")
        else:
            return None
        kind = "backbone" if plan.detector is None else "detector"
        return plan.out / "runs" / f"{kind}-{settings_digest(self._own, *data, unused=unused)}"

    @property
    def is_ready(self) -> bool:
        return self.folder is None or (self.folder / FINAL).is_file()

    @property
    def settings(self) -> Settings:
        """What makes a relation run use it."""
        return {DETECTOR: str(self.folder / FINAL), "MODEL.WEIGHT": ""} if self.folder else {}

    def make(self) -> None:
        if self.is_ready:
            return
        assert self.folder is not None
        config = make_config(self._own, {"OUTPUT_DIR": str(self.folder)})
        if self._plan.detector is not None:
            logger.info("Training the detector that all rows share.")
            run_training(config, test=False, tested_later=True)
            return
        torch.manual_seed(config.SEED)
        start = resolve_init_weights(config, needs_detector=True)
        model = build_model(start.config, self._benchmark.vocabulary)
        initialise(model, start, Datasets(config))
        tensors, settings = dict(model.state_dict()), start.config.settings
        write_checkpoint(Checkpoint(self.folder / FINAL, tensors, settings, model.vocabulary, ()))

    @cached_property
    def _own(self) -> Settings:
        settings = self._plan.detector or self._plan.base | {"MODEL.RELATION_ON": False}
        return without(settings, select_keys(f"{HEAD}.*", "CACHE.*") - select_keys("detector"))


TIMED_IMAGES = 20
_ONE_AT_A_TIME = {
    "CACHE.DIR": "",
    "CACHE.MAPS_GB": 0.0,
    "DATALOADER.NUM_WORKERS": 0,
    "TEST.IMS_PER_BATCH": 1,
}


class Profile(msgspec.Struct, frozen=True):
    parameters: int  # without the detector's
    seconds: float  # the median, from a photo's file to its ranked pairs
    device: str
    detector: str | None  # a digest of its weights, if the model has any
    debiasing: str  # as it is really applied
    caveats: list[str]


def profile_model(config: Config, checkpoint: Checkpoint, dataset: Dataset) -> Profile:
    config, model, precision = load_model(checkpoint, config.updated(_ONE_AT_A_TIME))
    assert isinstance(model, RelationModel)
    eval_loop = EvalLoop(config, model, precision, DistContext())
    eval_loop.check(dataset)
    # The first image goes through twice, and the first time only warms up.
    graphs = [dataset.table[row] for row in (0, *range(min(TIMED_IMAGES, len(dataset.table))))]
    ends = [time.perf_counter() for _ in eval_loop.predict(graphs, as_original=dataset.as_original)]
    return Profile(
        _count(model) - _count(model.detector),
        median(end - start for start, end in pairwise(ends)),
        _describe(precision),
        _detector_digest(model),
        model.debiasing.describe(),
        caveats(eval_loop),
    )


def _count(module: torch.nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.parameters())


def _describe(precision: Precision) -> str:
    device, dtype = precision.device, str(precision.dtype).removeprefix("torch.")
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} in {dtype}"
    threads = torch.get_num_threads()
    return f"{device.type} ({threads} thread{'s' * (threads > 1)}) in {dtype}"


def _detector_digest(model: Model) -> str | None:
    tensors = list(model.detector.parameters())
    chunks = (tensor.detach().float().cpu().numpy().tobytes() for tensor in tensors)
    return bytes_digest(chunks)[:12] if tensors else None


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
        validates=any(c.training.SOLVER.TO_VAL for c in plan.cells if c.training),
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
                config = first.training.updated(detector, {"OUTPUT_DIR": str(run)})
                run_training(config, test=False, tested_later=True)
        for cell in cells:
            if cell not in self._failures and not self._is_done(cell):
                logger.info("%s Testing %s.", progress, cell.title)
                with self._noting_failure(cell.title, [cell]):
                    self._test(cell, cell.checkpoint or run / FINAL)

    def _test(self, cell: Trial, weights: Path) -> None:
        folder, checkpoint = self._test_folder(cell), open_checkpoint(weights)
        assert folder is not None
        outputs = {"OUTPUT_DIR": str(folder), "TEST.SAVE_PREDICTIONS": True}
        config = make_config(whole_settings(checkpoint, cell.testing), outputs)
        with (
            lock_run_folder(folder),
            redirect_stdout(io.StringIO()),
        ):  # the report is in the folder's log
            run_test(config, checkpoint)
        test = self._benchmark.test
        profile = profile_model(config, checkpoint, test)
        predictions = f"inference/{test.name}/predictions.jsonl"
        record = Record(config.settings, profile, predictions)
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
