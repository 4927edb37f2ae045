"""The `Config` object, and reading settings from YAML files and KEY VALUE overrides."""

import difflib
import logging
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from sgg.config.legacy_keys import FIXED, IGNORED
from sgg.config.schema import DEFAULTS, OPEN_NODES, Settings, convert, flatten, literal
from sgg.config.yaml_file import parse_shipped_yaml, read_yaml
from sgg.io.diagnosis import require_accessible
from sgg.io.guard import note_input
from sgg.structures.errors import ConfigError, list_some

logger = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the configs inside the package; a checkout holds them beside it.
_SHIPPED = (_PACKAGE / "configs", _PACKAGE.parent / "configs")
_BELOW_OPEN_NODES = tuple(f"{key}." for key in OPEN_NODES)
_BASE = "_BASE_"
_ERRORS_SHOWN = 100
_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring = 2, 200


class Section(dict[str, Any]):
    """A node of the config, whose keys read as attributes: `config.SOLVER.MAX_ITER`."""

    __slots__ = ()  # so that assigning to a key fails

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"{name} is not a config key")
        return Section(self[name]) if isinstance(self[name], dict) else self[name]


class Config(Section):
    """Every setting of a command, and which of them the user set. `make_config` builds one.

    Args:
        settings: checked values by dotted key. The other keys take their defaults.
        overrides: the dotted keys that the user set, which no checkpoint's values may replace.
    """

    __slots__ = ("overrides",)

    def __init__(self, settings: Mapping[str, Any], overrides: Iterable[str] = ()) -> None:
        self.overrides = frozenset(overrides)
        for key in OPEN_NODES:
            self._node(key.split("."))
        for key, value in (DEFAULTS | dict(settings)).items():
            *sections, name = key.split(".")
            self._node(sections)[name] = value

    @property
    def settings(self) -> Settings:
        """Every value by its dotted key, as a checkpoint stores them."""
        return dict(flatten(self))

    def updated(self, *layers: Mapping[str, Any]) -> "Config":
        """Return a copy with these settings on top. They do not count as the user's."""
        return Config(merge_settings(self.settings, *layers), self.overrides)

    def dump(self) -> str:
        """Return the config as YAML."""
        return yaml.safe_dump(dict(self), allow_unicode=True)

    def _node(self, sections: Sequence[str]) -> dict[str, Any]:
        node: dict[str, Any] = self
        for section in sections:
            node = node.setdefault(section, {})
        return node


def make_config(*layers: Mapping[str, Any], overrides: Settings | None = None) -> Config:
    """Return the defaults with layers of checked settings on top.

    Args:
        layers: settings by dotted key, such as a config file's. Later layers win.
        overrides: the settings that the user gave, which win over all layers.
    """
    return Config(merge_settings(*layers, overrides or {}), overrides or ())


def merge_settings(*layers: Mapping[str, Any]) -> Settings:
    """Return layers of settings as one, with later layers winning.

    A layer that names another head, method or detector drops the options of the earlier one.
    """
    merged: Settings = {}
    for layer in layers:
        for node, name_key in OPEN_NODES.items():
            if name_key in layer and merged.get(name_key, layer[name_key]) != layer[name_key]:
                merged = {key: merged[key] for key in merged if not key.startswith(f"{node}.")}
        merged.update(layer)
    return merged


def find_config(name: str | Path, folder: str = "") -> Path:
    """Return the file `name` or, failing that, the shipped config of that name."""
    path = Path(name).expanduser()
    require_accessible(path, ConfigError)
    if found := path if path.is_file() else _shipped(path, folder):
        return found
    shipped = sorted(file.name for root in _SHIPPED for file in (root / folder).glob("*.yaml"))
    raise ConfigError(f"{name}: there is no such config file. These ship: {', '.join(shipped)}.")


def read_config_file(name: str | Path, _children: Sequence[Path] = ()) -> Settings:
    """Return the checked settings of a YAML file, or of the shipped config of that name.

    A file inherits the settings of its `_BASE_`, which is a file beside it or a shipped config.

    Raises:
        ConfigError: if the file is missing or malformed, or has a bad key or value.
    """
    path = find_config(name)
    if path.resolve() in _children:
        raise ConfigError(f"{path}: is its own {_BASE}, directly or through others. Remove one.")
    given = dict(flatten(read_yaml(path, as_yacs=True)))
    base = given.pop(_BASE, None)
    settings = check_settings(given, str(path))
    if base is None:
        return settings
    beside = path.parent / Path(str(base)).expanduser()
    start = beside if beside.is_file() else _shipped(str(base))
    if start is None:
        raise ConfigError(
            f"{path}: its {_BASE}, {base}, is neither beside it nor shipped. Name one."
        )
    return merge_settings(read_config_file(start, [*_children, path.resolve()]), settings)


def read_shipped_config(name: str) -> Settings:
    """Return a shipped config, even if the working directory has a file of that name."""
    path = _shipped(name) or find_config(name)
    note_input(path)
    given = dict(flatten(parse_shipped_yaml(path.read_text(encoding="utf-8"))))
    base = read_shipped_config(given.pop(_BASE)) if _BASE in given else {}
    return merge_settings(base, check_settings(given, str(path)))


def read_overrides(words: Sequence[str]) -> Settings:
    """Return the checked settings of a command line's KEY VALUE KEY VALUE ..."""
    if len(words) % 2:
        keys = (word for word in words[::2] if not word.isupper() and "." not in word)
        raise ConfigError(
            f"Settings come as KEY VALUE pairs, but one word is left over, near "
            f"{next(keys, words[-1])!r}. Give every key a value, and quote values with spaces."
        )
    if ignored := sorted(IGNORED.intersection(words[::2])):
        logger.warning("%s: no effect, since only the original reads that.", ", ".join(ignored))
    return check_settings(dict(zip(words[::2], words[1::2], strict=True)), "The command line")


def check_settings(given: Mapping[str, Any], source: str) -> Settings:
    """Return the settings that have an effect, each converted to its key's type.

    Raises:
        ConfigError: with `source`, and every unknown key and bad value.
    """
    settings, errors = {}, []
    for key, value in given.items():
        if key in DEFAULTS:
            try:
                settings[key] = convert(key, value)
            except ValueError as error:
                errors.append(f"{key} is {_SHORT.repr(value)}, but {error}")
        elif key.startswith(_BELOW_OPEN_NODES):
            node, mark, name = key.partition(".OPTIONS.")
            option, dot, below = name.partition(".")  # so that TAU overrides tau
            settings[node + mark + option.lower() + dot + below] = literal(value)
        elif key in FIXED:
            accepted, hint = FIXED[key]
            if literal(value) not in accepted:
                errors.append(
                    f"{key} is {_SHORT.repr(value)}, which sgg does not support. "
                    + (hint or f"Set it to {accepted[0]}.")
                )
        elif key not in IGNORED and not (value is None and _is_section(key)):
            hint = _nearest(key) if len(errors) < _ERRORS_SHOWN else ""  # it takes milliseconds
            errors.append(f"{key} is not a setting. {hint}")
    # A scene-graph task is stored as MODEL.RELATION_ON alone, so no digest sees how it was named.
    if (task := settings.get("TASK")) in ("detection", "relation"):
        settings["TASK"], has_relations = "", task == "relation"
        if settings.setdefault("MODEL.RELATION_ON", has_relations) != has_relations:
            errors.append(f"TASK is {task}, but MODEL.RELATION_ON says otherwise. Remove one.")
    if errors:
        raise ConfigError(f"{source}:\n  " + list_some(errors, _ERRORS_SHOWN, "\n  "))
    return settings


def _shipped(name: str | Path, folder: str = "") -> Path | None:
    path = Path(name)
    places = _SHIPPED if path.parent in (Path(), Path("configs", folder)) else ()
    return next(filter(Path.is_file, (root / folder / path.name for root in places)), None)


def _is_section(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in (*DEFAULTS, *IGNORED, *_BELOW_OPEN_NODES))


def _nearest(key: str) -> str:
    known = [*DEFAULTS, *FIXED, *IGNORED]
    misplaced = [name for name in DEFAULTS if name.endswith(f".{key.upper()}")]
    nearest = misplaced or difflib.get_close_matches(key.upper(), known, n=1, cutoff=0.75)
    return f"Did you mean {nearest[0]}?" if nearest else "Remove it."
