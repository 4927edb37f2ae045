"""The names that users rely on, a line each, and the digests that stored files depend on."""

import argparse
import dataclasses
import hashlib
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from unittest import mock

import sgg
import sgg.plugins
import sgg.testing

from . import internals

OF_PARAMETERS = ("position", "parameter", "optional")  # the kinds of line about a signature
_CONFIGS = Path(sgg.__file__).parents[1] / "configs"
_REGISTRIES = ("HEADS", "DEBIAS_METHODS", "DETECTORS", "METRICS", "FORMATS")


def names() -> list[str]:
    lines = [*_command_line(), *_python()]
    lines += (f"default {key} {json.dumps(value)}" for key, value in internals.DEFAULTS.items())
    lines += (f"key {key}" for key in (*internals.DEFAULTS, *internals.OTHER_KEYS))
    for registry in _REGISTRIES:
        lines += _registered(registry)
    lines += (f"config {path.name}" for path in _CONFIGS.glob("*.yaml"))
    return sorted(set(lines))


def digests(folder: Path) -> dict[str, str]:
    """Return the digests that need no run. `folder` holds the fixture."""
    starter = Path(sgg.__file__).parent / "models/starter.pth"
    settings = {
        "SEED": 3,
        "SOLVER.STEPS": (10, 20),
        "SOLVER.MOMENTUM": 0.9,  # a default
        "OUTPUT_DIR": "anywhere",
        "MODEL.PRETRAINED_DETECTOR_CKPT": str(folder / "detector.pth"),
        "MODEL.ROI_RELATION_HEAD.PREDICTOR": "TransformerPredictor",
    }
    return {
        "GraphTable.digest of truth": sgg.read(folder / "train.jsonl").table().digest(),
        "GraphTable.digest of predictions": sgg.read(folder / "guesses.jsonl").table().digest(),
        "settings_digest": internals.settings_digest(settings, "more"),
        "starter.pth": hashlib.sha256(starter.read_bytes()).hexdigest(),
    }


def _command_line(*command: str) -> Iterator[str]:
    """The parser is taken from `--help`, since its text leaves out hidden flags."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown,
        suppress(SystemExit),
    ):
        internals.main([*command, "--help"])
    name = " ".join(["sgg", *command])
    yield f"command {name}"
    for action in shown.call_args.args[0]._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices:
                yield from _command_line(*command, child)
        for flag in action.option_strings:
            yield f"flag {name} {flag}"
            yield from (f"choice {name} {flag} {choice}" for choice in action.choices or ())


def _python() -> Iterator[str]:
    for module in (sgg, sgg.plugins, sgg.testing):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            yield f"name {full}"
            if inspect.isfunction(value):
                yield from _parameters(full, value)
            elif inspect.isclass(value):
                yield from _members(full, value)
    for name, cls in internals.RETURNED.items():
        yield from _members(name, cls)


def _members(owner: str, cls: type) -> Iterator[str]:
    for base in (b for b in cls.__mro__ if b.__module__.startswith("sgg.")):
        for name in (*vars(base), *inspect.get_annotations(base)):
            if name == "__init__" or not name.startswith("_"):
                yield f"member {owner} {name}"
                method = getattr(cls, name, None)
                if inspect.isfunction(method) or inspect.ismethod(method):
                    yield from _parameters(f"{owner}.{name}", method)


def _parameters(name: str, function: Callable) -> Iterator[str]:
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"position {name} {place} {parameter.name}"
        if parameter.kind is not parameter.VAR_KEYWORD:
            yield f"parameter {name} {parameter.name}"
        if parameter.default is not parameter.empty:
            yield f"optional {name} {parameter.name}"


def _registered(registry: str) -> Iterator[str]:
    parts = getattr(sgg.plugins, registry)
    for name in parts:
        yield f"registered {registry} {name}"
        for option in dataclasses.fields(parts[name].Options):
            default = option.default
            shown = "" if default is dataclasses.MISSING else f" {json.dumps(default)}"
            yield f"option {registry} {name} {option.name}{shown}"
