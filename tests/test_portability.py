"""The ways of macOS and Windows, as far as Linux can play them."""

import multiprocessing
import ntpath
import os
import sys
from pathlib import Path

import pytest
import torch

from sgg.cli.main import main
from sgg.io import image_paths, torch_files
from sgg.native import library, sources
from sgg.runtime.devices import resolve_device
from tests import manual, tiny
from tests.inference.stand_ins import picture, save_photos


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = manual.write_scenes(tmp_path_factory.mktemp("scenes") / "scenes.jsonl", range(4))
    data = {"DATASETS.TRAIN": path, "DATASETS.TEST": path, "INPUT.BRIGHTNESS": 0.2}
    return data | tiny.PROTOCOLS["sgcls"]


@pytest.fixture
def spawning():
    usual = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(usual, force=True)


def test_spawned_workers_train_and_test_as_none_do(recipe, spawning, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("a worker was forked"), raising=False)
    for workers in (0, 1):
        settings = {"DATALOADER.NUM_WORKERS": workers}
        assert tiny.train(tmp_path / str(workers), recipe, settings, test=True) == 0
    assert tiny.same_weights(tmp_path / "0", tmp_path / "1")
    alone, spawned = (tiny.records(path) for path in tmp_path.glob("*/*/*/predictions.jsonl"))
    assert alone == spawned


@pytest.fixture
def files_as_on_windows(monkeypatch):
    """A file that this process has open or mapped can be neither renamed, replaced nor deleted."""
    if sys.platform != "linux":
        pytest.skip("needs /proc")

    def refusing(function):
        def call(*paths, **options):
            in_use = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
            in_use |= {*Path("/proc/self/maps").read_text().split()}
            assert not in_use & {os.path.realpath(path) for path in paths}
            return function(*paths, **options)

        return call

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))
    monkeypatch.setattr(torch_files, "_MAY_MAP", False)


def test_runs_go_on_without_touching_a_file_in_use(
    recipe, untrained, files_as_on_windows, tmp_path, monkeypatch
):
    monkeypatch.chdir(save_photos(tmp_path / "photos", 2).parent)
    often = {"SOLVER.CHECKPOINT_PERIOD": 1, "SOLVER.KEEP_CHECKPOINTS": 1}
    predict = ["predict", "photos", "--model", str(untrained), "--features", "features.h5"]
    for steps in (1, 3):
        assert tiny.train("run", recipe, often, {"SOLVER.MAX_ITER": steps}, test=True) == 0
        picture(steps + 1).save("photos/0000.png")
        assert main([*predict, "--out", "graphs.jsonl"]) == 0
        assert main([*predict, "--out", "graphs.jsonl.gz"]) == 0


def test_photos_on_two_drives_get_their_whole_paths_as_ids(tmp_path, monkeypatch):
    paths = sorted(save_photos(tmp_path, 2).iterdir())
    monkeypatch.setattr(os.path, "commonpath", lambda _: ntpath.commonpath([r"C:\a", r"D:\b"]))
    assert [*image_paths.find_photos(paths).photos] == [path.as_posix() for path in paths]


def test_windows_is_not_told_to_get_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "BUILD_HERE", False)
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    problem = library.load.__wrapped__("cpu").problem
    assert "WSL" in problem and "compiler (" not in problem


def test_apples_gpu_is_used_only_when_asked_for_and_cuda_whenever_it_is_there(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert [resolve_device(name).type for name in ("auto", "mps")] == ["cpu", "mps"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert resolve_device("auto").type == "cuda"
