"""An experiment, checked as a whole and resolved into cells."""

import logging
from dataclasses import dataclass
from pathlib import Path

from sgg.compat.imagenet import is_imagenet_source
from sgg.config.debias import METHOD
from sgg.config.detector import head_protocol, is_outside
from sgg.config.loading import check_settings, make_config, read_config_file
from sgg.config.schema import Settings, flatten
from sgg.engine.cache import check_cached_training
from sgg.engine.devices import resolve_device
from sgg.engine.locating import locate_checkpoint
from sgg.evaluation.plugin_options import set_options
from sgg.experiments.cells import DETECTOR, EFFECT, GridBuilder, Trial, own_settings, row_name
from sgg.experiments.data import Drawing, data_settings
from sgg.experiments.experiment import (
    Data,
    DebiasEntry,
    DetectorToTrain,
    Experiment,
    HeadEntry,
    refuse_repeats,
    resolve_relative,
)
from sgg.structures.errors import ConfigError, SggError, suggest
from sgg.structures.plugins import load_plugin
from sgg.structures.protocol import Protocol

logger = logging.getLogger(__name__)

_MAPS_GB = 2.0


@dataclass(frozen=True, eq=False)
class Plan:
    file: Path
    experiment: Experiment
    out: Path
    base: Settings  # what all rows start from
    cells: list[Trial]
    drawing: Drawing | None
    detector: Settings | None  # of the one to train

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(cell.row for cell in self.cells))

    @property
    def baseline(self) -> str:
        return self.experiment.baseline or self.rows[0]

    @property
    def starts_from_backbone(self) -> bool:
        """Whether the rows' detector has layers that no file gives values to."""
        config = make_config(self.base)
        source = config.MODEL.PRETRAINED_DETECTOR_CKPT or config.MODEL.WEIGHT
        is_bare = not source or is_imagenet_source(source)
        return self.detector is None and is_bare and not is_outside(config)


def make_plan(file: Path, experiment: Experiment, out: Path, overrides: Settings) -> Plan:
    """`overrides` holds the settings of the command line."""
    for source in experiment.plugins:
        load_plugin(resolve_relative(file, source))
    set_options(dict(flatten(experiment.plugin_options)))
    config = (
        read_config_file(resolve_relative(file, experiment.config)) if experiment.config else {}
    )
    config.pop("MODEL.DEVICE", None)  # that of the machine which wrote the config
    shared = own_settings(experiment.settings, f"{file}: settings", of_row=False)
    so_far = config | shared | own_settings(overrides, "The command line", of_row=False)
    resolve_device(make_config(so_far).MODEL.DEVICE)
    for key in (METHOD, EFFECT):
        if key in overrides or so_far.get(key, "none") != "none":
            raise ConfigError(
                f"{file}: {key} is {so_far[key]} for all rows. List it under `debias`."
            )
    if "CACHE.DIR" not in so_far:
        shared |= _own_cache(so_far, experiment, out)

    data, drawing = experiment.data, None
    if isinstance(data, Data) and data.scenes:
        if data != Data(scenes=data.scenes):
            raise ConfigError(f"{file}: data has both `scenes` and files. Keep one of the two.")
        drawing = Drawing.of(data.scenes, make_config(so_far).DATASETS.VG_VAL_IMAGES, out)
        shared |= drawing.settings
    elif data is not None:
        shared |= data_settings(data, file, so_far, trains=experiment.trains)
    detector = None
    if isinstance(experiment.detector, DetectorToTrain):
        own = check_settings(dict(flatten(experiment.detector.train)), f"{file}: detector")
        detector = config | shared | own | overrides | {"MODEL.RELATION_ON": False}
    elif experiment.detector is not None:
        shared[DETECTOR] = str(
            locate_checkpoint(resolve_relative(file, experiment.detector)).absolute()
        )

    maker = GridBuilder(file, config, shared, overrides, experiment.seeds)
    plan = Plan(file, experiment, out, maker.base, _cells(experiment, maker), drawing, detector)
    _check_rows(plan)
    return plan


def _own_cache(settings: Settings, experiment: Experiment, out: Path) -> Settings:
    """The runs share their detector's outputs, unless those differ at every step."""
    cache = {
        "CACHE.DIR": str(out / "cache"),
        "CACHE.MAPS_GB": settings.get("CACHE.MAPS_GB", _MAPS_GB),
    }
    try:
        for protocol in experiment.protocols:
            check_cached_training(make_config(settings, cache), protocol)
    except ConfigError:
        logger.info("With these settings no output of the detector recurs, so none is cached.")
        return {}
    return cache


def _cells(experiment: Experiment, maker: GridBuilder) -> list[Trial]:
    """Make every row, so that one error names the faults of all."""
    cells: list[Trial] = []
    faults: dict[str, str] = {}
    rows = [
        (head, debias)
        for head in experiment.head_entries
        for debias in _methods_of(head, experiment, maker.file)
    ]
    refuse_repeats((row_name(h.label, d.label) for h, d in rows), f"{maker.file}: the table")
    for protocol in experiment.protocols:
        for head, debias in rows:
            try:
                cells += maker.cells(head, debias, protocol)
            except SggError as error:
                faults.setdefault(str(error), row_name(head.label, debias.label))
    if faults:
        listed = "".join(f"\n  {row}: {fault}" for fault, row in faults.items())
        if EFFECT in listed:
            listed += "\nA head's own `debias` list says which of the methods it takes."
        raise ConfigError(f"{maker.file}:{listed}")
    for head in experiment.head_entries:
        if not any(cell.head == head.label for cell in cells):
            raise ConfigError(
                f"{maker.file}: {head.label} has no checkpoint for "
                f"{', '.join(experiment.protocols)}. Add one, or add its task to `protocols`."
            )
    return cells


def _methods_of(head: HeadEntry, experiment: Experiment, file: Path) -> list[DebiasEntry]:
    methods = {entry.label: entry for entry in experiment.debias_entries}
    for name in head.debias or ():
        if name not in methods:
            raise ConfigError(
                f"{file}: {head.label} asks for {name!r}, which the experiment's `debias` does not "
                f"list.{suggest(name, methods)} Add it there."
            )
    return [methods[name] for name in head.debias or methods]


def _check_rows(plan: Plan) -> None:
    file, rows, published = plan.file, plan.rows, plan.experiment.published
    for where, names in (
        ("baseline", [plan.baseline]),
        ("published", published.figures if published else ()),
    ):
        for name in names:
            if name not in rows:
                raise ConfigError(
                    f"{file}: {where} names {name!r}, which is not a row.{suggest(name, rows)} "
                    f"The rows are {'; '.join(rows)}."
                )
    for name, by_protocol in published.figures.items() if published else ():
        if published and any(len(v) != len(published.metrics) for v in by_protocol.values()):
            raise ConfigError(
                f"{file}: published has {len(published.metrics)} metrics, and {name} another "
                "number of figures. Write null for one that its authors do not give."
            )
    tasks = {head_protocol(make_config(cell.training)) for cell in plan.cells if cell.training}
    if Protocol.SGDET in tasks and plan.starts_from_backbone:
        raise ConfigError(
            f"{file}: sgdet needs a trained detector. Give one as `detector` or with --detector, "
            "or have it trained with `detector: {train: {}}`."
        )
