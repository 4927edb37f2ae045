"""The names that users rely on, a line each, and the digests that stored files depend on."""

import argparse
import hashlib
import inspect
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from unittest import mock

import sgg
import sgg.plugins
import sgg.testing

from . import internals

_REGISTRIES = ("HEADS", "DEBIAS_METHODS", "DETECTORS", "METRICS", "FORMATS")


def names() -> list[str]:
    lines = [*_command_line(), *_python()]
    lines += (f"default {key} {json.dumps(value)}" for key, value in internals.DEFAULTS.items())
    lines += (f"key {key}" for key in (*internals.DEFAULTS, *internals.OTHER_KEYS))
    for registry in _REGISTRIES:
        lines += (f"registered {registry} {name}" for name in getattr(sgg.plugins, registry))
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
                for place, parameter in enumerate(inspect.signature(value).parameters.values()):
                    if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                        yield f"position {full} {place} {parameter.name}"
                    if parameter.kind is not parameter.VAR_KEYWORD:
                        yield f"parameter {full} {parameter.name}"
            elif inspect.isclass(value):
                for base in (b for b in value.__mro__ if b.__module__.startswith("sgg.")):
                    members = (*vars(base), *inspect.get_annotations(base))
                    yield from (f"member {full} {m}" for m in members if not m.startswith("_"))
