import sys

import pytest

from sgg import plugins
from sgg.structures import registry as loading


@pytest.fixture
def forgetting_plugins(monkeypatch):
    """Other tests go through the registries, so what is plugged in here must not stay."""
    for name in ("HEADS", "DEBIAS_METHODS", "DETECTORS", "METRICS", "FORMATS"):
        registry = getattr(plugins, name)
        monkeypatch.setattr(registry, "_entries", dict(registry._all()))
    before, folders = set(sys.modules), set(sys.path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        added = tuple(set(sys.path) - folders)
        for name in set(sys.modules) - before:
            if (vars(sys.modules[name]).get("__file__") or "").startswith(added):
                del sys.modules[name]
        for name in ("HEADS", "DEBIAS_METHODS", "DETECTORS", "METRICS", "FORMATS"):
            registry = getattr(plugins, name)
            for entry in registry.plugged_in():
                del registry._entries[entry]
        loading.CHOSEN_OPTIONS.clear()

    yield forget
    forget()
