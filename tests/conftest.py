import shutil

import pytest
from hypothesis import HealthCheck, settings

from sgg.io import hashing

pytest_plugins = [
    "tests.installing",
    "tests.inference.fixtures",
    "tests.io.file_server",
    "tests.reference.fixtures",
    "tests.tasks.fixtures",
    "tests.visualize.browser",
]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGG_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture
def edit_sgg(tmp_path, monkeypatch):
    """Append a line to a module, in a copy of sgg's source that its digests are then made from."""
    only_source = shutil.ignore_patterns("*.pth", "*.so", "__pycache__")
    copy = shutil.copytree(hashing._ROOT / "sgg", tmp_path / "clone/sgg", ignore=only_source)
    monkeypatch.setattr(hashing, "_ROOT", copy.parent)

    def edit(module, line):
        with (copy / module).open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")
        hashing.source_digests.cache_clear()  # as in a new process

    yield edit
    hashing.source_digests.cache_clear()
