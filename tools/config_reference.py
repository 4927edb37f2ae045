"""Write docs/config.md from the schema: python tools/config_reference.py"""

import inspect
import re
from collections.abc import Iterator
from dataclasses import fields
from itertools import groupby
from pathlib import Path
from typing import Any

from sgg import plugins
from sgg.config.legacy_keys import FIXED, IGNORED
from sgg.config.roles import ROLES, declarations
from sgg.config.schema import CHOICES, HEAD
from sgg.structures.registry import Registry

PAGE = Path(__file__).parents[1] / "docs" / "config.md"

_INTRODUCTION = f"""\
# Config reference

<!-- Made by tools/config_reference.py from sgg/config/defaults.yaml. Change that, not this. -->

Settings come from these defaults, then `--config-file`, then `KEY VALUE` pairs (`--set KEY VALUE` \
in `sgg predict` and `sgg fit`). A key's full name begins with its heading, as in \
`SOLVER.MAX_ITER 100`. An unknown key or a value out of range is an error that names it. \
An override that the chosen head or detector never reads gets a warning. \
A config file inherits from another with `_BASE_: other.yaml`. The base file is beside it, or \
ships with `sgg`.

The options of heads, methods and detectors [come last](#modelroi_relation_headoptions). If the \
original has a config key for an option, that key's value is the option's default.

Another {len(IGNORED) + len(FIXED)} keys of Scene-Graph-Benchmark.pytorch are accepted and have no \
effect, or are refused when they switch on [what is not here](migrating.md). \
[`legacy_keys.py`](../sgg/config/legacy_keys.py) lists them.
"""
_USE_OF_ROLES = """\
A run may resume with other `runtime`, `testing` and `predict` keys. The detector cache is keyed \
by the `detector` keys, and `sgg table` names its runs by all but the `runtime` and `predict` \
keys. [`roles.py`](../sgg/config/roles.py) lists the exceptions.
"""
_REGISTRIES: dict[str, Registry[Any]] = {
    f"{HEAD}.OPTIONS": plugins.HEADS,
    f"{HEAD}.DEBIAS.OPTIONS": plugins.DEBIAS_METHODS,
    "MODEL.DETECTOR.OPTIONS": plugins.DETECTORS,
}


def page() -> str:
    roles = _table("Roles", ("Role", "What its keys affect"), list(ROLES.items()))
    sections = [_INTRODUCTION, roles, _USE_OF_ROLES]
    keys = list(_keys())
    order = list(dict.fromkeys(section for section, *_ in keys))
    keys.sort(key=lambda key: order.index(key[0]))
    for section, rows in groupby(keys, lambda key: key[0]):
        heading = f"`{section}`" if section else "Top level"
        sections.append(
            _table(heading, ("Key", "Default", "Role", "Meaning"), [row[1:] for row in rows])
        )
    for node in _REGISTRIES:
        sections.append(_table(f"`{node}`", ("Name", "Options and defaults"), list(_options(node))))
    return "\n".join(sections)


def _keys() -> Iterator[tuple[str, str, str, str, str]]:
    """Yield each key's section, name, default, role and meaning."""
    for key, default, role, comment in declarations():
        section, _, name = key.rpartition(".")
        yield section, f"`{name}`", f"`{default}`", role, _meaning(key, comment)


def _meaning(key: str, comment: str) -> str:
    if not comment:
        raise ValueError(f"{key} has no comment in defaults.yaml. Say there what it means.")
    choices = [str(choice) for choice in CHOICES.get(key, ()) if choice is not None]
    if all(choice in comment for choice in choices):
        return comment.replace("<", "&lt;")
    return f"{comment.replace('<', '&lt;')}. One of {', '.join(choices)}"


def _options(node: str) -> Iterator[tuple[str, str]]:
    registry = _REGISTRIES[node]
    for name in sorted(registry):
        cls = registry[name]
        if cls.__module__.startswith("sgg.") and fields(cls.Options):
            yield f"`{name}`", "<br>".join(_described(cls.Options))


def _described(options_type: type[Any]) -> Iterator[str]:
    source = "".join(map(inspect.getsource, options_type.__mro__[:-1]))
    for name, default in vars(options_type()).items():
        comment = re.search(rf"^ +{name}: .*  # (.*)$", source, re.MULTILINE)
        yield f"`{name} {default!r}`" + (f": {comment[1]}" if comment else "")


def _table(heading: str, columns: tuple[str, ...], rows: list[Any]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *rows)]
    return "\n".join([f"## {heading}", "", *lines, ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
