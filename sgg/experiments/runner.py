"""Running an experiment: the shared detector, and each trial's training, test and profile.

Only what is missing is run. Any number of processes may share the work.
"""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, Literal, NamedTuple

import msgspec
import torch
from filelock import FileLock, Timeout

from sgg.checkpoints.file import Checkpoint, open_checkpoint, write_checkpoint
from sgg.checkpoints.finetune import initialise, resolve_init_weights
from sgg.checkpoints.resolve import FINAL, run_checkpoints
from sgg.config.build.datasets import Dataset, Datasets
from sgg.config.build.detector import DETECTOR_CKPT
from sgg.config.build.heads import protocol_settings
from sgg.config.build.model import build_model
from sgg.config.load import Config, make_config
from sgg.config.roles import LATE_NMS, select_keys, without
from sgg.config.schema import EFFECT, HEAD, METHOD, PREDICTOR, Settings
from sgg.engine.run_folder import lock_run_folder
from sgg.experiments.data import Benchmark
from sgg.experiments.grid import Plan, Trial, checkpoint_test_settings
from sgg.experiments.run_ids import (
    changed_code,
    content_digest,
    digest,
    record_code,
    settings_digest,
    weights_digest,
)
from sgg.io.atomic import lock_path, output_errors, write_text
from sgg.io.guard import require_named
from sgg.io.hashing import bytes_digest
from sgg.models.base import Model
from sgg.models.relation.debias import NO_METHOD
from sgg.models.relation.model import RelationModel
from sgg.runtime.devices import Precision
from sgg.structures.errors import Stopped, explain_failure, list_some
from sgg.structures.protocol import Protocol
from sgg.tasks import run_training
from sgg.tasks.scene_graph.task import RelationTask

logger = logging.getLogger(__name__)

_VALIDATION_KEYS = select_keys("TEST.*", "INPUT.*_TEST", "SOLVER.VAL_PERIOD", "SOLVER.PRE_VAL")


class FolderNames(NamedTuple):
    """The parts of `runs/{run}-{run_digest}/tests/{test}`, without the detector's digest."""

    run: str
    run_digest: str
    test: str


def folder_names(trial: Trial, benchmark: Benchmark) -> FolderNames:
    """Return the names of a trial's folders. Each has a digest of only what it depends on."""
    is_sgdet = trial.protocol is Protocol.SGDET
    unused = select_keys() if is_sgdet else select_keys("DATASETS.DETECTIONS")
    data = [benchmark.test_digest]
    if trial.checkpoint and trial.testing[METHOD] != NO_METHOD:  # it may hold no counts of its own
        data += (dataset.table.digest() for dataset in benchmark.train)
    tested = settings_digest(trial.testing, *data, version("sgg"), unused=unused | {"GLOVE_DIR"})
    test = _slug(trial.testing[EFFECT], trial.testing[METHOD], tested)
    if trial.checkpoint:
        return FolderNames(f"checkpoint-{trial.protocol}", weights_digest(trial.checkpoint), test)

    assert trial.training is not None
    config, settings, more = trial.training, trial.training.settings, [benchmark.training_digest]
    unused |= {"TEST.ZERO_SHOT_TRIPLETS"}
    if "Plateau" in config.SOLVER.SCHEDULE.TYPE and config.SOLVER.TO_VAL and benchmark.val:
        more.append(benchmark.val_digest)
    else:  # validation does not affect the weights
        unused |= _VALIDATION_KEYS
    if is_sgdet:
        more.append(str(settings[LATE_NMS]))
    run = _slug(settings[PREDICTOR], settings[METHOD], trial.protocol, trial.seed)
    return FolderNames(run, settings_digest(settings, *more, unused=unused), test)


def _slug(*words: object) -> str:
    named = (str(word)[:40] for word in words if word not in (None, "none"))
    return re.sub(r"[^\w-]", "_", "-".join(named), flags=re.ASCII)


def _train(config: Config) -> None:
    if not run_checkpoints(folder := Path(config.OUTPUT_DIR)):
        record_code(folder, config.settings)
    run_training(config, test=False, tested_later=True)


class SharedDetector:
    """The detector of all rows: given, trained here, or a backbone with layers initialised once."""

    def __init__(self, plan: Plan, benchmark: Benchmark) -> None:
        self._plan, self._benchmark = plan, benchmark
        settings = plan.detector or plan.base | {"MODEL.RELATION_ON": False}
        self._own = without(settings, select_keys(f"{HEAD}.*", "CACHE.*") - select_keys("detector"))

    @cached_property
    def folder(self) -> Path | None:
        """Its run folder, or None if it is given or no trial needs it."""
        plan = self._plan
        if not any(trial.trains_on_detector for trial in plan.trials):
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
        """The settings that make a relation run use it."""
        return {DETECTOR_CKPT: str(self.folder / FINAL), "MODEL.WEIGHT": ""} if self.folder else {}

    def make(self) -> None:
        """Train or initialise it, unless that is done."""
        if self.is_ready:
            return
        assert self.folder is not None
        config = make_config(self._own, {"OUTPUT_DIR": str(self.folder)})
        if self._plan.detector is not None:
            logger.info("Training the detector that all rows share.")
            _train(config)
            return
        torch.manual_seed(config.SEED)
        start = resolve_init_weights(config)
        model = build_model(start.config, self._benchmark.vocabulary)
        initialise(model, start, Datasets(config))
        tensors, settings = dict(model.state_dict()), start.config.settings
        write_checkpoint(Checkpoint(self.folder / FINAL, tensors, settings, model.vocabulary, ()))


TIMED_IMAGES = 20
_NO_CACHE = {"CACHE.DIR": "", "CACHE.MAPS_GB": 0.0}
_ONE_AT_A_TIME = {"DATALOADER.NUM_WORKERS": 0, "TEST.IMS_PER_BATCH": 1}


class Profile(msgspec.Struct, frozen=True):
    """A model's size and speed, and the notes that go with its scores."""

    parameters: int  # without the detector's
    seconds: float  # the median, from an image's file to its ranked pairs
    device: str
    detector: str | None  # a digest of its weights, if the model has any
    debiasing: str  # as it is really applied
    caveats: list[str]


def profile_model(task: RelationTask, dataset: Dataset) -> Profile:
    """Measure the model that `task` has loaded, on one image at a time and with no cache."""
    eval_loop = replace(task.eval_loop, config=task.config.updated(_NO_CACHE, _ONE_AT_A_TIME))
    model = eval_loop.model
    assert isinstance(model, RelationModel)
    # The first image goes through twice, and the first time only warms up.
    graphs = [dataset.table[row] for row in (0, *range(min(TIMED_IMAGES, len(dataset.table))))]
    ends = [time.perf_counter() for _ in eval_loop.predict(graphs, as_original=dataset.as_original)]
    return Profile(
        _count(model) - _count(model.detector),
        median(end - start for start, end in pairwise(ends)),
        _describe(eval_loop.precision),
        _detector_digest(model),
        model.debiasing.describe(),
        task.caveats(),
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


_RECORD = "cell.json"


class TrialRecord(msgspec.Struct, frozen=True):
    """The content of `cell.json`. It is written last, so a test that has one is complete."""

    settings: dict[str, Any]
    profile: Profile
    predictions: str  # below the record's folder
    format_version: Literal[1] = 1


@dataclass(frozen=True, eq=False)
class TrialResult:
    """A trial with its test folder and record, or with the reason that it has none."""

    trial: Trial
    folder: Path | None
    record: TrialRecord | None
    failure: str = ""  # why there is no record


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Create a folder and lock it. Without `wait`, raise `Timeout` if another process has it."""
    require_named(folder)
    with output_errors(folder, "Choose another folder with --out."):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(lock_path(folder / ".table.lock"), timeout=-1 if wait else 0):
        yield


def open_benchmark(plan: Plan) -> Benchmark:
    """Open and check the experiment's data, generating it first if it is synthetic."""
    if plan.synthetic:
        with locked(plan.synthetic.folder):
            plan.synthetic.generate()
    benchmark = Benchmark(
        make_config(plan.base, protocol_settings(Protocol.PREDCLS)),
        trains=plan.experiment.trains,
        validates=any(each.training.SOLVER.TO_VAL for each in plan.trials if each.training),
        others=[trial.vocabulary for trial in plan.trials if trial.vocabulary],
    )
    benchmark.check(need_photos=any(trial.needs_detector for trial in plan.trials))
    return benchmark


class Runner:
    """Trains and tests the trials of a plan that are not finished yet."""

    def __init__(self, plan: Plan, benchmark: Benchmark) -> None:
        self._plan, self._benchmark = plan, benchmark
        self._detector = SharedDetector(plan, benchmark)
        self._failures: dict[Trial, str] = {}
        self._names = {trial: folder_names(trial, benchmark) for trial in plan.trials}

    def run(self) -> None:
        """Run what is missing. A trial that fails is recorded, and the others still run."""
        dependent = [trial for trial in self._plan.trials if trial.trains_on_detector]
        if dependent and self._detector.folder:
            with self._recording_failure("The detector", dependent), locked(self._detector.folder):
                self._detector.make()
        runs: dict[Path, list[Trial]] = {}
        for trial in self._plan.trials:
            if run := self._run_folder(trial):
                runs.setdefault(run, []).append(trial)
        self._announce(runs)
        waiting = dict(runs)
        for wait in (False, True):  # first those that no other process has locked
            for number, (run, trials) in enumerate(runs.items(), start=1):
                if run in waiting:
                    with suppress(Timeout), locked(run, wait=wait):
                        self._complete(run, trials, f"[{number}/{len(runs)}]")
                        del waiting[run]

    def results(self) -> list[TrialResult]:
        """Return the state of every trial, in the plan's order."""
        return [self._result(trial) for trial in self._plan.trials]

    def code_changes(self) -> list[str]:
        """Return notes on the runs and tests that other code of sgg made."""
        folders: dict[tuple[str, ...], set[str]] = {}
        for trial in self._plan.trials:
            detector = self._detector.folder if trial.trains_on_detector else None
            stages = (detector, self._run_folder(trial), self._test_folder(trial))
            for folder in filter(None, stages):
                if modules := tuple(sorted(changed_code(folder))):
                    name = folder.relative_to(self._plan.out).as_posix()
                    folders.setdefault(modules, set()).add(name)
                    break  # deleting it repeats the later ones too
        return [
            f"Made before a change to {list_some(modules)}, and reused: "
            f"{list_some(sorted(names))}. Delete these folders to run them again."
            for modules, names in folders.items()
        ]

    def _announce(self, runs: dict[Path, list[Trial]]) -> None:
        done = sum(map(self._is_done, self._plan.trials))
        logger.info("%d of the %d trials are finished already.", done, len(self._plan.trials))
        known = {*runs, self._detector.folder}
        if others := sorted({*self._plan.out.glob("runs/*")} - known):
            logger.warning(
                "%d runs in %s were made with other settings, data or plug-in code, and are not "
                "used: %s.",
                *(len(others), self._plan.out / "runs", list_some([p.name for p in others], 3)),
            )

    def _complete(self, run: Path, trials: list[Trial], progress: str) -> None:
        first = trials[0]
        if first.training and not (run / FINAL).is_file() and not all(map(self._is_done, trials)):
            logger.info("%s Training %s.", progress, first.title)
            with self._recording_failure(first.title, trials):
                detector = self._detector.settings if first.needs_detector else {}
                _train(first.training.updated(detector, {"OUTPUT_DIR": str(run)}))
        for trial in trials:
            if trial not in self._failures and not self._is_done(trial):
                logger.info("%s Testing %s.", progress, trial.title)
                with self._recording_failure(trial.title, [trial]):
                    self._test(trial, trial.checkpoint or run / FINAL)

    def _test(self, trial: Trial, weights: Path) -> None:
        folder, checkpoint = self._test_folder(trial), open_checkpoint(weights)
        assert folder is not None
        outputs = {"OUTPUT_DIR": str(folder), "TEST.SAVE_PREDICTIONS": True}
        config = make_config(checkpoint_test_settings(checkpoint, trial.testing), outputs)
        task, test = RelationTask(config), self._benchmark.test
        with lock_run_folder(folder):  # the report is in the folder's log
            record_code(folder, config.settings)
            eval_loop = task.load_for_test(checkpoint)
            eval_loop.check(test)
            profile = profile_model(task, test)
            eval_loop.use_names_of(test)
            task.test_on(test)
        predictions = f"inference/{test.name}/predictions.jsonl"
        record = TrialRecord(config.settings, profile, predictions)
        write_text(folder / _RECORD, msgspec.json.format(msgspec.json.encode(record).decode()))

    @contextmanager
    def _recording_failure(self, what: str, trials: list[Trial]) -> Iterator[None]:
        try:
            yield
        except Stopped:
            raise
        except Exception as error:
            # Anything else is a bug in the code, most likely a plug-in's, so show where.
            expected = explain_failure(error)
            cause = expected or f"{type(error).__name__}: {error}"
            logger.error("%s failed: %s", what, cause, exc_info=not expected)
            self._failures |= dict.fromkeys(trials, cause)

    def _run_folder(self, trial: Trial) -> Path | None:
        """Return None while the detector, whose weights are part of the name, is missing."""
        name, own, _ = self._names[trial]
        if trial.trains_on_detector and self._detector.folder:
            if not self._detector.is_ready:
                return None
            own = digest([own, weights_digest(self._detector.folder / FINAL)])
        return self._plan.out / "runs" / f"{name}-{own}"

    def _test_folder(self, trial: Trial) -> Path | None:
        run = self._run_folder(trial)
        return run and run / "tests" / self._names[trial].test

    def _result(self, trial: Trial) -> TrialResult:
        if folder := self._test_folder(trial):
            with suppress(OSError, msgspec.DecodeError):  # absent or damaged, so it runs again
                record = msgspec.json.decode((folder / _RECORD).read_bytes(), type=TrialRecord)
                if (folder / record.predictions).is_file():
                    return TrialResult(trial, folder, record)
        return TrialResult(trial, folder, None, self._failures.get(trial, "not run yet"))

    def _is_done(self, trial: Trial) -> bool:
        return self._result(trial).record is not None
