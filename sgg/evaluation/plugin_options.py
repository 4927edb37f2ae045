"""The options of plug-in metrics and formats, which work in commands that read no config."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import msgspec

from sgg.evaluation.metrics import METRICS
from sgg.formats.api import FORMATS
from sgg.structures.errors import ConfigError, suggest
from sgg.structures.registry import CHOSEN_OPTIONS, plugin_source


def set_options(given: Mapping[str, Any]) -> None:
    """Set options of plug-in metrics and formats, for the whole process.

    Args:
        given: the values, under keys of the form `name.option`. `name` is the registered name of a
            metric or a format, and `option` a field of its `Options`.

    Raises:
        ConfigError: there is no such plug-in or option, or a value has the wrong type.
    """
    classes: dict[str, Any] = FORMATS.plugged_in() | METRICS.plugged_in()
    for key, value in given.items():
        name, _, option = key.rpartition(".")
        if name not in classes:
            raise ConfigError(
                f"The plug-in option {key} names no plug-in metric or format."
                f"{suggest(name, classes)} Write NAME.OPTION; loaded are: "
                f"{', '.join(classes) or 'none'}. The options of a head, a debiasing method or a "
                "detector are settings, under its OPTIONS."
            )
        cls = classes[name]
        values = asdict(CHOSEN_OPTIONS.get(cls) or cls.Options())
        if option not in values:
            raise ConfigError(
                f"{option} is not an option of {name}.{suggest(option, values)} "
                f"It has {', '.join(values) or 'none'}."
            )
        try:
            CHOSEN_OPTIONS[cls] = msgspec.convert(
                values | {option: value}, cls.Options, strict=False
            )
        except msgspec.ValidationError as error:
            raise ConfigError(f"The plug-in option {key} is {value!r}: {error}.") from error


def plugin_arguments() -> list[str]:
    """Return the flags that give another command this process's plug-in metrics."""
    words = []
    for name, cls in METRICS.plugged_in().items():
        words += ["--plugin", plugin_source(cls)]
        for option, value in asdict(CHOSEN_OPTIONS[cls]).items() if cls in CHOSEN_OPTIONS else ():
            words += ["--plugin-option", f"{name}.{option}", str(value)]
    return words
