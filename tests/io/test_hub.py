import numpy as np
import pytest
import safetensors.numpy

from sgg.io.hub import STARTER_DETECTOR, cached_snapshot, hub_file


@pytest.mark.parametrize("missing", [None, "model.safetensors", "preprocessor_config.json"])
def test_the_network_is_used_only_for_what_the_cache_lacks(tmp_path, monkeypatch, missing):
    model, downloads = tmp_path / "models--facebook--detr-resnet-50", []
    folder = model / "snapshots" / ("a" * 40)
    folder.mkdir(parents=True)
    (model / "refs").mkdir()
    (model / "refs/main").write_text(folder.name)

    def fill():
        safetensors.numpy.save_file({"w": np.zeros(9)}, folder / "model.safetensors")
        for name in ("config.json", "preprocessor_config.json"):
            (folder / name).write_text("{}")

    def snapshot_download(repo, allow_patterns, local_files_only):
        downloads.append(repo)
        fill()
        return folder

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("it asked"))
    fill()
    if missing:
        (folder / missing).unlink()
    assert cached_snapshot(STARTER_DETECTOR) == folder
    assert hub_file(STARTER_DETECTOR, "config.json") == folder / "config.json"
    assert downloads == ([STARTER_DETECTOR] if missing else [])
