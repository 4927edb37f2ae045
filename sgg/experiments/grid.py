"""The grid of an experiment: a checked trial for each head, method, protocol and seed."""

import logging
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from sgg.checkpoints.file import Checkpoint, open_checkpoint
from sgg.checkpoints.load_model import stored_settings
from sgg.checkpoints.remap import vocabulary_of
from sgg.checkpoints.resolve import resolve_checkpoint
from sgg.compat.imagenet import is_imagenet_source
from sgg.config.build.debias import EFFECTS, build_debiasing
from sgg.config.build.detector import DETECTOR_CKPT, head_protocol, is_external, needs_detector
from sgg.config.build.heads import build_head, protocol_settings
from sgg.config.build.model import validate_config
from sgg.config.load import Config, check_settings, make_config, read_config_file
from sgg.config.roles import INIT_WEIGHTS, NOT_IN_TABLE_RUN, only, select_keys, without
from sgg.config.schema import DEFAULTS, EFFECT, HEAD, METHOD, OPTIONS, PREDICTOR, Settings, flatten
from sgg.debias import DEBIAS_METHODS
from sgg.evaluation.plugin_options import set_options
from sgg.experiments.data import SyntheticData, dataset_settings
from sgg.experiments.spec import (
    Data,
    DebiasEntry,
    DetectorToTrain,
    Experiment,
    HeadEntry,
    Tree,
    as_list,
    refuse_repeats,
    resolve_relative,
)
from sgg.models.relation.debias import NO_METHOD
from sgg.runtime.devices import resolve_device
from sgg.structures.errors import ConfigError, SggError, suggest
from sgg.structures.protocol import Protocol
from sgg.structures.registry import load_plugin
from sgg.structures.vocabulary import Vocabulary
from sgg.tasks.scene_graph.detector_cache import check_cached_training

logger = logging.getLogger(__name__)

_METHOD_KEYS = select_keys(f"{HEAD}.DEBIAS.*")
_TEST_TIME_KEYS = select_keys("testing", "TEST.*")
_RULE_KEYS = select_keys("data", "TEST.RELATION.IOU_THRESHOLD", "TEST.ZERO_SHOT_TRIPLETS")
_COMMON_KEYS = _RULE_KEYS | NOT_IN_TABLE_RUN | {"DTYPE"}  # never taken from a checkpoint
_MAPS_GB = 2.0  # of the table's own detector cache
# What the table itself sets in each trial, and where an experiment says it instead.
_SET_BY_TABLE = {
    select_keys("SEED"): "List the seeds under `seeds`.",
    select_keys("OUTPUT_DIR"): "Give the folder with --out.",
    select_keys(f"{HEAD}.USE_GT_*", "*.RELATION_ON", "TASK"): "List the tasks under `protocols`.",
    select_keys(PREDICTOR, OPTIONS): "List the heads, with their `options`, under `heads`.",
    _METHOD_KEYS: "List the methods, with their `options`, under `debias`.",
    select_keys("TEST.CUSTUM_*", "DATASETS.TO_TEST"): "A table scores the test set.",
}
_SAME_FOR_ALL = {
    _RULE_KEYS | INIT_WEIGHTS | select_keys("MODEL.DETECTOR.*"): (
        "All rows have one data set, detector and set of rules. Set it for the whole experiment."
    )
}


@dataclass(frozen=True, eq=False)
class Trial:
    """One test of one model, which is either trained here or given."""

    head: str
    debias: str
    protocol: Protocol
    testing: Settings  # these override the model's own
    seed: int = 0  # for a given checkpoint, its position in the list
    needs_detector: bool = True
    training: Config | None = None
    checkpoint: Path | None = None
    vocabulary: Vocabulary | None = None  # the checkpoint's classes

    @property
    def trains_on_detector(self) -> bool:
        return self.training is not None and self.needs_detector

    @property
    def row(self) -> str:
        return row_name(self.head, self.debias)

    @property
    def title(self) -> str:
        model = f"seed {self.seed}" if self.checkpoint is None else self.checkpoint.name
        return f"{self.row}, {self.protocol}, {model}"


def row_name(head: str, debias: str) -> str:
    """Return the name of a table's row."""
    return head if debias == NO_METHOD else f"{head} + {debias}"


def _checked_settings(tree: Tree, where: str, *, of_row: bool) -> Settings:
    """Return the checked settings of an experiment or a row, refusing those it may not set."""
    settings = check_settings(dict(flatten(tree)), where)
    for keys, hint in (_SET_BY_TABLE | (_SAME_FOR_ALL if of_row else {})).items():
        for key in only(settings, keys):
            raise ConfigError(f"{where}: {key} cannot be set here. {hint}")
    return settings


class Plan:
    """An experiment with all of its trials checked. Making one loads the experiment's plug-ins.

    Args:
        file: the experiment's file, which its relative paths start from.
        experiment: its content.
        out: the output folder.
        overrides: the settings of the command line, which override every row's.

    Attributes:
        base: the settings that all rows start from.
        synthetic: the scenes to generate, if the data is synthetic.
        detector: the settings of the detector to train, if there is one.
        trials: one for each head, method, protocol and seed.

    Raises:
        ConfigError: with the mistakes of all rows.
    """

    def __init__(self, file: Path, experiment: Experiment, out: Path, overrides: Settings) -> None:
        self.file, self.experiment, self.out, self._overrides = file, experiment, out, overrides
        for source in experiment.plugins:
            load_plugin(resolve_relative(file, source))
        set_options(dict(flatten(experiment.plugin_options)))
        named = experiment.config
        config = read_config_file(resolve_relative(file, named)) if named else {}
        config.pop("MODEL.DEVICE", None)  # that of the machine which wrote the config
        shared = _checked_settings(experiment.settings, f"{file}: settings", of_row=False)
        so_far = config | shared | _checked_settings(overrides, "The command line", of_row=False)
        resolve_device(make_config(so_far).MODEL.DEVICE)
        for key in (METHOD, EFFECT):
            if key in overrides or so_far.get(key, "none") != "none":
                raise ConfigError(
                    f"{file}: {key} is {so_far[key]} for all rows. List it under `debias`."
                )
        if "CACHE.DIR" not in so_far:
            shared |= _own_cache(so_far, experiment, out)

        data, detector = experiment.data, experiment.detector
        self.synthetic = self.detector = None
        if isinstance(data, Data) and data.scenes:
            if data != Data(scenes=data.scenes):
                raise ConfigError(f"{file}: data has both `scenes` and files. Keep one of the two.")
            self.synthetic = SyntheticData(data.scenes, make_config(so_far), out)
            shared |= self.synthetic.settings
        elif data is not None:
            shared |= dataset_settings(data, file, so_far, trains=experiment.trains)
        if isinstance(detector, DetectorToTrain):
            own = check_settings(dict(flatten(detector.train)), f"{file}: detector")
            self.detector = config | shared | own | overrides | {"MODEL.RELATION_ON": False}
        elif detector is not None:
            path = resolve_checkpoint(resolve_relative(file, detector))
            shared[DETECTOR_CKPT] = str(path.absolute())

        self._shared, self.base = shared, config | shared | overrides
        self.trials = self._all_trials()
        self._check_rows()

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(trial.row for trial in self.trials))

    @property
    def baseline(self) -> str:
        return self.experiment.baseline or self.rows[0]

    @property
    def starts_from_backbone(self) -> bool:
        """Whether the rows' detector is untrained: random, or with ImageNet weights only."""
        config = make_config(self.base)
        source = config.MODEL.PRETRAINED_DETECTOR_CKPT or config.MODEL.WEIGHT
        is_bare = not source or is_imagenet_source(source)
        return self.detector is None and is_bare and not is_external(config)

    def _all_trials(self) -> list[Trial]:
        """Return the trials of every row, or raise one error with the mistakes of all."""
        trials: list[Trial] = []
        errors: dict[str, str] = {}
        rows = [(h, debias) for h in self.experiment.head_entries for debias in self._methods(h)]
        refuse_repeats((row_name(h.label, d.label) for h, d in rows), f"{self.file}: the table")
        for protocol, (head, debias) in product(self.experiment.protocols, rows):
            try:
                if bool(head.head) == bool(head.checkpoints):
                    raise ConfigError("Give either `head`, to train one, or `checkpoints`.")
                own = _row_settings(head, debias, protocol) | protocol_settings(protocol)
                start = Trial(head.label, debias.label, protocol, own)
                trials += self._trained(head, start) if head.head else self._given(head, start)
            except SggError as error:
                errors.setdefault(str(error), row_name(head.label, debias.label))
        if errors:
            listed = "".join(f"\n  {row}: {error}" for error, row in errors.items())
            if EFFECT in listed:
                listed += "\nA head's own `debias` list says which of the methods it takes."
            raise ConfigError(f"{self.file}:{listed}")
        return trials

    def _methods(self, head: HeadEntry) -> list[DebiasEntry]:
        methods = {entry.label: entry for entry in self.experiment.debias_entries}
        for name in head.debias or ():
            if name not in methods:
                raise ConfigError(
                    f"{self.file}: {head.label} asks for {name!r}, which the experiment's `debias` "
                    f"does not list.{suggest(name, methods)} Add it there."
                )
        return [methods[name] for name in head.debias or methods]

    def _trained(self, head: HeadEntry, start: Trial) -> list[Trial]:
        base, own = self.base, start.testing | self._overrides | {PREDICTOR: head.head}
        if base.get(PREDICTOR, DEFAULTS[PREDICTOR]) != head.head:
            base = without(base, select_keys(OPTIONS))  # the config's options are another head's
        config = make_config(base, own)
        validate_config(config)
        check_cached_training(config, start.protocol)
        later = _TEST_TIME_KEYS
        if _acts_in_training(own):
            _check_trainable(config, start.protocol)
        else:
            later |= _METHOD_KEYS
        testing = only(config.settings, _TEST_TIME_KEYS | _METHOD_KEYS | _COMMON_KEYS)
        trial = replace(start, testing=testing, needs_detector=needs_detector(config))
        # A row's test settings stay out of its training, so that rows which differ there share it.
        training = base | without(own, later) | self._overrides
        if not trial.needs_detector:
            training.pop(DETECTOR_CKPT, None)
        config = Config(training, overrides=self._shared | own)
        seeds = self.experiment.seeds
        return [replace(trial, seed=s, training=config.updated({"SEED": s})) for s in seeds]

    def _given(self, head: HeadEntry, start: Trial) -> list[Trial]:
        if _acts_in_training(start.testing):
            raise ConfigError(
                f"{start.testing[METHOD]} acts in training, and a checkpoint is tested as it is. "
                "Give this entry a `debias` list of its own."
            )
        trials = []
        for place, named in enumerate(as_list(head.checkpoints.get(start.protocol))):
            checkpoint = open_checkpoint(resolve_relative(self.file, named))
            # A checkpoint keeps its architecture, whatever the experiment says of those it trains.
            taken = select_keys("*") if checkpoint.saved_settings() is None else _TEST_TIME_KEYS
            shared = only(self.base, taken) | only(DEFAULTS | self.base, _COMMON_KEYS)
            shared |= start.testing | only(self._overrides, taken)
            testing = checkpoint_test_settings(checkpoint, shared)
            validate_config(config := make_config(testing))
            if head_protocol(config) not in checkpoint.tasks:
                raise ConfigError(f"{checkpoint.path}: was not trained for {start.protocol}.")
            trial = replace(start, seed=place, testing=testing, checkpoint=checkpoint.path)
            vocabulary, detects = vocabulary_of(checkpoint, config), needs_detector(config)
            trials.append(replace(trial, vocabulary=vocabulary, needs_detector=detects))
        return trials

    def _check_rows(self) -> None:
        file, rows, published = self.file, self.rows, self.experiment.published
        protocols = ", ".join(self.experiment.protocols)
        for head in self.experiment.head_entries:
            if not any(trial.head == head.label for trial in self.trials):
                raise ConfigError(
                    f"{file}: {head.label} has no checkpoint for {protocols}. Add one, or add its "
                    "protocol to `protocols`."
                )
        figures = published.figures if published else {}
        for where, name in [("baseline", self.baseline), *product(["published"], figures)]:
            if name not in rows:
                raise ConfigError(
                    f"{file}: {where} names {name!r}, which is not a row.{suggest(name, rows)} "
                    f"The rows are {'; '.join(rows)}."
                )
        for name, by_protocol in figures.items():
            if published and any(len(v) != len(published.metrics) for v in by_protocol.values()):
                raise ConfigError(
                    f"{file}: published has {len(published.metrics)} metrics, and {name} another "
                    "number of values. Write null for one that its authors do not give."
                )
        tasks = {head_protocol(trial.training) for trial in self.trials if trial.training}
        if Protocol.SGDET in tasks and self.starts_from_backbone:
            raise ConfigError(
                f"{file}: sgdet needs a trained detector. Give one as `detector` or with "
                "--detector, or have it trained with `detector: {train: {}}`."
            )


def _row_settings(head: HeadEntry, debias: DebiasEntry, protocol: Protocol) -> Settings:
    own: Settings = {EFFECT: "none"}
    for tree in (head.settings, head.protocol_settings.get(protocol, {}), debias.settings):
        own |= _checked_settings(tree, "settings", of_row=True)
    options = {OPTIONS: head.options, f"{HEAD}.DEBIAS.OPTIONS": debias.options}
    own |= check_settings(dict(flatten(options)), "options")
    method = _method_of(debias)
    return own | ({METHOD: NO_METHOD, EFFECT: method} if method in EFFECTS else {METHOD: method})


def _method_of(debias: DebiasEntry) -> str:
    methods = [*DEBIAS_METHODS, *EFFECTS]
    if debias.method is None:
        if debias.label != NO_METHOD and (debias.label in methods or not debias.settings):
            raise ConfigError(
                f"{debias.label} has no `method`, and a `name` only labels the row. "
                f"Add one of {', '.join(methods)}."
            )
        return NO_METHOD
    if debias.method not in methods:
        raise ConfigError(
            f"There is no debiasing method named {debias.method!r}."
            f"{suggest(debias.method, methods)} The choices are {', '.join(methods)}."
        )
    return debias.method


def checkpoint_test_settings(checkpoint: Checkpoint, testing: Settings) -> Settings:
    """Return the settings that a checkpoint is tested with."""
    stored = {} if checkpoint.saved_settings() is None else stored_settings(checkpoint)
    return without(stored, _METHOD_KEYS) | testing


def _acts_in_training(settings: Settings) -> bool:
    return DEBIAS_METHODS[settings[METHOD]].acts_in_training


def _check_trainable(config: Config, protocol: Protocol) -> None:
    """Raise if the head has nothing for the method to train, which only building it shows."""
    try:
        head = build_head(config, Vocabulary(("a", "b"), ("c",), ("d",)), protocol)
    except Exception:
        return  # its own trials will fail, and say why
    build_debiasing(config, head, [1.0])


def _own_cache(settings: Settings, experiment: Experiment, out: Path) -> Settings:
    """Return the settings of a detector cache for all runs, unless no entry would be reused."""
    cache = {"CACHE.DIR": str(out / "cache"), "CACHE.MAPS_GB": _MAPS_GB}
    cache |= only(settings, select_keys("CACHE.*"))
    try:
        for protocol in experiment.protocols:
            check_cached_training(make_config(settings, cache), protocol)
    except ConfigError:
        logger.info("With these settings no output of the detector recurs, so none is cached.")
        return {}
    return cache
