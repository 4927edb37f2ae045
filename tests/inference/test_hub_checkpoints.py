import shutil
from fnmatch import fnmatch

import pytest

from sgg.checkpoints.resolve import resolve_checkpoint
from sgg.structures.errors import CheckpointError


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Gives a function that fills the one repository, `lab/model`, of a stand-in for the hub."""
    remote, cache = tmp_path / "remote", tmp_path / "cache"

    def snapshot_download(repo, allow_patterns):
        if repo != "lab/model":
            raise OSError("404 Client Error")
        cache.mkdir(exist_ok=True)
        for file in remote.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cache)
        return str(cache)

    def fill(files):
        for name, text in files.items():
            (remote / name).write_text(text)

    remote.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return fill


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ({"model_final.pth": "", "model_0000100.pth": ""}, "model_final.pth"),
        ({"last_checkpoint": "/their/run/b.pth", "a.pth": "", "b.pth": ""}, "b.pth"),
        ({"motifs.pth": ""}, "motifs.pth"),
    ],
)
def test_only_the_checkpoint_and_its_config_are_downloaded(hub, files, chosen):
    hub(files | {"config.yml": ""})
    path = resolve_checkpoint("lab/model")
    assert [*path.parent.glob("*.pth")] == [path] and path.name == chosen
    assert path.with_name("config.yml").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lab/model", "holds 0 .pth files.*--detector"),
        ("lab/typo", "404.*no such path"),
        ("lab/model.pth", "no such checkpoint"),
        ("remote/run", "no such checkpoint"),
    ],
)
def test_what_is_not_there_is_explained(hub, name, message):
    with pytest.raises(CheckpointError, match=message):
        resolve_checkpoint(name)
