"""Registries of classes that are chosen by name, and loading the plug-ins that add to them."""

import importlib
import importlib.util
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from sgg.structures.errors import ConfigError, SggError, suggest

ENTRY_POINTS = "sgg.plugins"
# An entry point of this name waits until a model is built, so that scoring stays free of torch.
MODELS_ONLY = "models"

_installed_loaded: set[bool] = set()
CHOSEN_OPTIONS: dict[type, Any] = {}


class WithOptions:
    """Base of metrics and formats, whose options are set once for the whole process."""

    @dataclass(frozen=True)
    class NoOptions:
        """The default `Options`, which has no fields."""

    Options: ClassVar[type[Any]] = NoOptions  # a frozen dataclass, filled by `--plugin-option`

    @property
    def options(self) -> Any:
        """The `Options` as `--plugin-option` or `set_options` set them, or else the defaults."""
        return CHOSEN_OPTIONS.get(type(self)) or self.Options()


def load_plugin(source: str | Path) -> None:
    """Import a plug-in, which registers its classes. Loading it twice is harmless.

    Args:
        source: a .py file, a package's folder, or a module's name.

    Raises:
        ConfigError: it does not exist, another module has its name, or importing it fails.
    """
    path = Path(source).expanduser()
    if path.suffix == ".py" or (path / "__init__.py").is_file():
        _import(_made_importable(path), str(source))
    elif all(map(str.isidentifier, str(source).split("."))):
        _import(str(source), str(source))
    else:
        raise ConfigError(f"{source}: is not a plug-in. Give a .py file, or a module's name.")


def load_installed(*, models: bool) -> None:
    """Import the entry points named `MODELS_ONLY`, or all others."""
    from importlib.metadata import entry_points  # slow to import

    if models in _installed_loaded:
        return
    _installed_loaded.add(models)  # first, as a plug-in may consult a registry while it loads
    try:
        for point in entry_points(group=ENTRY_POINTS):
            if (point.name == MODELS_ONLY) == models:
                package = point.dist.name if point.dist else point.module
                _import(point.module, f"{point.module} (of the installed package {package})")
    except SggError:
        _installed_loaded.remove(models)
        raise


def is_plugged_in(definition: Any) -> bool:
    """Return whether a class or function is defined outside `sgg`."""
    return definition.__module__.partition(".")[0] != "sgg"


def plugin_source(definition: Any) -> str:
    """Return the file or, within a package, the module that defines a class or function."""
    module = sys.modules.get(definition.__module__)
    file = getattr(module, "__file__", None)
    return file if file and not getattr(module, "__package__", "") else definition.__module__


def _made_importable(path: Path) -> str:
    """Put a plug-in's folder on `sys.path`, and return its module's name.

    Spawned loader workers inherit `sys.path`, and unpickle the plug-in's classes through it.
    """
    path = path.resolve()
    file, name = (path / "__init__.py", path.name) if path.is_dir() else (path, path.stem)
    if not file.is_file():
        raise ConfigError(f"{path}: there is no such plug-in file. Check the path.")
    if "." in name:
        raise ConfigError(f"{path}: Python cannot import a name with a dot in it. Rename it.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    found = importlib.util.find_spec(name)
    if found is None or found.origin is None or Path(found.origin).resolve() != file.resolve():
        other = f" ({found.origin})" if found and found.origin else ""
        raise ConfigError(f"{path}: another module is named {name}{other}. Rename the plug-in.")
    return name


def _import(module: str, source: str) -> None:
    try:
        importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise ConfigError(
                f"There is no plug-in {source}: Python finds no such module. Install it, or give "
                "the path of its .py file."
            ) from error
        raise ConfigError(f"The plug-in {source} failed to load: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    cause = str(error) if isinstance(error, SggError) else f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    first = next((frame for frame in frames if frame.name == "<module>"), None)
    return f"{first.filename}, line {first.lineno}: {cause}" if first else cause


Entry = TypeVar("Entry")


class Registry(Generic[Entry]):
    """A map from names to classes, in order of registration.

    Installed plug-ins are imported when it is first consulted.

    Args:
        kind: what an entry is called in error messages, such as "format".
        of_models: whether its entries need torch, so that `MODELS_ONLY` plug-ins are loaded too.
        packages: packages whose modules register the built-in entries, imported on first use.
    """

    def __init__(self, kind: str, *, of_models: bool = True, packages: Sequence[str] = ()) -> None:
        self.kind = kind
        self._of_models = of_models
        self._packages = packages
        self._entries: dict[str, Entry] = {}

    def register(self, name: str) -> Callable[[Entry], Entry]:
        """Return a decorator that adds a class to the registry.

        Args:
            name: what configs, flags and checkpoints call the class.

        Raises:
            ConfigError: the name is taken, or is not a string.
        """
        if not isinstance(name, str):
            raise ConfigError(f'A {self.kind} needs a name. Write @....register("MyName").')

        def add(entry: Entry) -> Entry:
            if is_plugged_in(entry):
                self._import_builtin()  # so that a clash of names is the plug-in's error
            if name in self._entries:
                raise ConfigError(f"The {self.kind} {name!r} exists already. Choose another name.")
            self._entries[name] = entry
            return entry

        return add

    def plugged_in(self) -> dict[str, Entry]:
        """Return the entries that are not sgg's own."""
        self._import_installed()
        return {name: entry for name, entry in self._entries.items() if is_plugged_in(entry)}

    def __getitem__(self, name: str) -> Entry:
        if name not in self._all():
            raise ConfigError(
                f"There is no {self.kind} named {name!r}.{suggest(name, self)} "
                f"The choices are {', '.join(self)}. For one of your own, add --plugin FILE."
            )
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def _all(self) -> dict[str, Entry]:
        self._import_builtin()
        self._import_installed()
        return self._entries

    def _import_builtin(self) -> None:
        for package in self._packages:
            for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
                importlib.import_module(f"{package}.{module.name}")
        self._packages = ()

    def _import_installed(self) -> None:
        load_installed(models=False)
        if self._of_models:
            load_installed(models=True)
