import shutil

import pytest

from tests.plugins.fixtures import forgetting_plugins  # noqa: F401
from tests.release import recipe as first


@pytest.fixture
def recipe():
    """The module that describes the release under test."""
    return first


@pytest.fixture
def release(recipe, tmp_path, monkeypatch, forgetting_plugins):  # noqa: F811
    """A copy of what the release stored, as the working directory."""
    folder = shutil.copytree(recipe.STORED, tmp_path / "release")
    recipe.prepare(folder)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SGG_CACHE_DIR", str(folder / "cache"))
    # The version number is part of a detector cache's key and a table's, on purpose. It is held
    # at the release's, so that these tests see every other change.
    metadata = tmp_path / f"site/sgg-{recipe.VERSION}.dist-info/METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text(f"Name: sgg\nVersion: {recipe.VERSION}\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    return folder
