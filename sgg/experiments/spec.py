"""The schema of an experiment file, and reading one. docs/tables.md describes its keys."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from sgg.config.load import find_config
from sgg.config.yaml_file import read_yaml
from sgg.structures.errors import ConfigError, suggest
from sgg.structures.protocol import Protocol

VERSION = 1
Tree = dict[str, Any]  # settings, nested or with dotted keys
Name = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=1)]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Paths = Name | Annotated[list[Name], Meta(min_length=1)]


class _Spec(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class ScenesSpec(_Spec):
    """`data.scenes`: the synthetic scenes to generate."""

    train: Count = 1000
    test: Count = 200
    seed: Seed = 0
    vague: bool = False


class Data(_Spec):
    """`data`: the files of each split, or synthetic scenes."""

    train: Paths | None = None
    val: Paths | None = None
    test: Name | None = None
    images: Name | None = None
    scenes: ScenesSpec | None = None


class DetectorToTrain(_Spec):
    """`detector`, when it is trained here with these settings."""

    train: Tree


class HeadEntry(_Spec):
    """An entry of `heads`: a head to train, or checkpoints to test."""

    name: Name | None = None
    head: Name | None = None
    checkpoints: dict[Protocol, Paths] = {}
    options: Tree = {}
    settings: Tree = {}
    protocol_settings: dict[Protocol, Tree] = {}
    debias: Annotated[list[Name], Meta(min_length=1)] | None = None  # some of the experiment's

    @property
    def label(self) -> str:
        return self.name or self.head or "checkpoint"


class DebiasEntry(_Spec):
    """An entry of `debias`: a method or a causal effect, with its options."""

    name: Name | None = None
    method: Name | None = None
    options: Tree = {}
    settings: Tree = {}

    @property
    def label(self) -> str:
        return self.name or self.method or "none"


class Published(_Spec):
    """`published`: results from papers, which the table shows beside its own."""

    source: Name
    metrics: list[Name]
    figures: dict[str, dict[Protocol, list[Annotated[float, Meta(ge=0, le=100)] | None]]]


class Experiment(_Spec):
    """The content of an experiment file."""

    heads: Annotated[list[Name | HeadEntry], Meta(min_length=1)]
    version: Annotated[int, Meta(ge=1, le=VERSION)] = VERSION
    plugins: list[Name] = []
    plugin_options: Tree = {}
    config: Name | None = None
    settings: Tree = {}
    data: Name | Data | None = None
    detector: Name | DetectorToTrain | None = None
    debias: Annotated[tuple[Name | DebiasEntry, ...], Meta(min_length=1)] = ("none",)
    protocols: Annotated[tuple[Protocol, ...], Meta(min_length=1)] = (Protocol.PREDCLS,)
    seeds: Annotated[tuple[Seed, ...], Meta(min_length=1)] = (0,)
    baseline: Name | None = None
    metrics: list[Name] = []
    rules: Literal["vg150", "strict", "vrd"] = "vg150"
    published: Published | None = None

    @property
    def head_entries(self) -> list[HeadEntry]:
        return [HeadEntry(head=each) if isinstance(each, str) else each for each in self.heads]

    @property
    def trains(self) -> bool:
        return any(entry.head for entry in self.head_entries)

    @property
    def debias_entries(self) -> list[DebiasEntry]:
        return [DebiasEntry(method=e) if isinstance(e, str) else e for e in self.debias]


_SECTIONS: dict[str, type[_Spec]] = {
    "": Experiment,
    "data": Data,
    "scenes": ScenesSpec,
    "detector": DetectorToTrain,
    "heads": HeadEntry,
    "debias": DebiasEntry,
    "published": Published,
}


def read_experiment(name: str | Path) -> tuple[Path, Experiment]:
    """Return the path and the content of an experiment file, or of a shipped experiment.

    Raises:
        ConfigError: if it is missing, has an unknown key or a bad value, or repeats an entry.
    """
    path = find_config(name, "experiments")
    try:
        # A key is left without a value when all below it is commented out.
        given = {key: value for key, value in read_yaml(path).items() if value is not None}
        experiment = msgspec.convert(given, Experiment)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path}: {error}.{_hint(str(error))}") from error
    for key, values in (
        ("seeds", experiment.seeds),
        ("protocols", experiment.protocols),
        ("heads", [entry.label for entry in experiment.head_entries]),
        ("debias", [entry.label for entry in experiment.debias_entries]),
    ):
        refuse_repeats(values, f"{path}: {key}")
    return path, experiment


def refuse_repeats(values: Iterable[object], where: str) -> None:
    """Raise a `ConfigError` if a value occurs twice."""
    for value, count in Counter(values).items():
        if count > 1:
            raise ConfigError(f"{where} has {value} twice. Remove one, or give it its own name.")


def resolve_relative(file: Path, named: str) -> str:
    """Return the path beside the experiment if there is one, and otherwise `named` as it is."""
    path = file.parent / Path(named).expanduser()
    return str(path.absolute()) if path.exists() else named


def as_list(paths: str | list[str] | None) -> list[str]:
    """Return one path, several or none as a list."""
    return [paths] if isinstance(paths, str) else paths or []


def _hint(message: str) -> str:
    if unknown := re.search("unknown field `(.*?)`", message):
        if unknown[1].isupper():
            return " Config keys go under `settings`."
        section = re.search(r"(\w+)(\[\d+\])?`$", message.partition(" - at ")[2])
        keys = _SECTIONS[section[1] if section else ""].__struct_fields__
        return f"{suggest(unknown[1], keys)} The keys are {', '.join(keys)}."
    if "Invalid enum value" in message:
        return f" Choose {'vg150, strict or vrd' if '$.rules' in message else ', '.join(Protocol)}."
    if message.startswith("Expected `array`"):
        return " Write a list, in square brackets."
    if message.endswith(".name`"):
        return " Put it in quotes."
    return " docs/tables.md describes the file."
