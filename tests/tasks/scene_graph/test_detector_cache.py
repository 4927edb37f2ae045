"""A cache saves work, and changes nothing but the rounding of training's feature maps."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

from sgg.cli.main import main
from sgg.config.build.model import build_model
from sgg.models.backbones.resnet import PyramidBackbone
from sgg.models.detectors.faster_rcnn.rpn import RPN
from sgg.runtime.devices import Precision
from sgg.structures.protocol import Protocol
from sgg.tasks.scene_graph.detector_cache import (
    LimitedTensorStore,
    TensorStore,
    attach_cache,
    with_cache_keys,
)
from sgg.testing import harness
from tests import tiny
from tests.tiny import HEAD

TOLERANCE = 1e-3  # relative, of each loss; as docs/performance.md states
STEPS = {"SOLVER.TO_VAL": False, "DATALOADER.NUM_WORKERS": 0}


@pytest.fixture
def train(scenes, detector, tmp_path, monkeypatch):
    """Train in a new folder. Return it, and how often the backbone and the RPN ran."""
    calls, folders = [], (tmp_path / f"run{number}" for number in range(100))
    for part in (PyramidBackbone, RPN):

        def forward(self, inputs, original=part.forward):
            calls.append(type(self))
            return original(self, inputs)

        monkeypatch.setattr(part, "forward", forward)

    def run(*layers, gigabytes=1, **options):
        cache = {"CACHE.DIR": tmp_path / "cache", "CACHE.MAPS_GB": gigabytes}
        calls.clear()
        folder, cache = next(folders), {} if gigabytes is None else cache
        assert tiny.train(folder, scenes, detector, STEPS, cache, *layers, **options) == 0
        return folder, calls.count(PyramidBackbone), calls.count(RPN)

    return run


def losses(folder):
    rows = tiny.records(folder / "metrics.jsonl")
    return [value for row in rows for name, value in row.items() if "loss" in name or "aux" in name]


@pytest.mark.parametrize("protocol", ["predcls", "sgcls", "sgdet"])
def test_losses_are_those_without_a_cache(train, protocol):
    sizes = {"INPUT.MIN_SIZE_TRAIN": (64, 80, 128)}  # so that batches are padded
    plain, *_ = train(protocol, sizes, gigabytes=None)
    cold, filled, _ = train(protocol, sizes)
    warm, *passes = train(protocol, sizes)
    assert filled > 0 and passes == [0, 0]
    assert losses(cold) == pytest.approx(losses(plain), rel=TOLERANCE)
    assert tiny.same_weights(cold, warm)


def test_detections_are_kept_with_no_room_for_maps(train):
    first, *_ = train("sgdet", gigabytes=0)
    second, backbones, rpns = train("sgdet", gigabytes=0)
    assert (backbones, rpns) == (8, 0)
    assert tiny.same_weights(first, second)


def test_a_full_cache_keeps_to_its_budget_and_gives_the_same_weights(train, tmp_path, capsys):
    partly, *_ = train("predcls", gigabytes=5e-5)
    assert 0 < sum(p.stat().st_size for p in tmp_path.glob("cache/maps/*/*")) <= 50_000
    assert "Raise CACHE.MAPS_GB" in capsys.readouterr().err
    assert tiny.same_weights(partly, train("predcls")[0])


def test_other_heads_and_seeds_share_it(train):
    every_photo = {"INPUT.HORIZONTAL_FLIP_PROB_TRAIN": 0, "SOLVER.MAX_ITER": 12}
    alone = {"SOLVER.IMS_PER_BATCH": 1}
    train("sgcls", every_photo, alone)
    other = {f"{HEAD}.PREDICTOR": "MotifPredictor", "SEED": 5}
    assert train("sgcls", every_photo, alone, other)[1] == 0


@pytest.mark.parametrize("change", ["weights", "photos", "boxes", "mean", "nms", "dtype"])
def test_a_stale_entry_is_never_read(change, train, detector, scene_records, tmp_path):
    for row in scene_records:
        row["image"] = str(shutil.copy(row["image"], tmp_path))
    weights = shutil.copy(detector["MODEL.PRETRAINED_DETECTOR_CKPT"], tmp_path / "detector.pth")
    own = {
        "DATASETS.TRAIN": tiny.write_records(tmp_path / "own.jsonl", scene_records),
        "MODEL.PRETRAINED_DETECTOR_CKPT": weights,
    }
    before, *_ = train("sgdet", own)
    if change == "weights":
        content = tiny.saved(weights)
        content["model"]["detector.backbone.output.0.weight"] *= 2
        torch.save(content, weights)
    elif change == "photos":
        for row in scene_records:
            times = os.stat(row["image"])  # noqa: PTH116
            Image.open(row["image"]).rotate(180).save(row["image"])
            os.utime(row["image"], ns=(times.st_atime_ns, times.st_mtime_ns))
    elif change == "boxes":
        for each in (each for row in scene_records for each in row["objects"]):
            each["box"][2] += 9
        tiny.write_records(own["DATASETS.TRAIN"], scene_records)
    elif change == "mean":
        content = tiny.saved(weights)
        content["config"]["INPUT.PIXEL_MEAN"] = (0.0, 0.0, 0.0)
        torch.save(content, weights)
    else:
        own |= {"DTYPE": "bfloat16"} if change == "dtype" else {"MODEL.ROI_HEADS.NMS": 0.01}
    after, *_ = train("sgdet", own)
    fresh, *_ = train("sgdet", own, {"CACHE.DIR": tmp_path / "fresh"})
    assert tiny.same_weights(after, fresh) and not tiny.same_weights(after, before)


def test_entries_are_not_read_after_the_detectors_code_is_edited(train, edit_sgg):
    _, filled, _ = train("predcls")
    edit_sgg("models/heads/causal.py", "EDITED = 1")
    assert train("predcls")[1] == 0
    edit_sgg("models/backbones/resnet.py", "EDITED = 1")
    assert [train("predcls")[1] for _ in range(2)] == [filled, 0]


@pytest.mark.parametrize("attributes", [True, False])
def test_the_attribute_loss_is_part_of_the_key_only_with_attributes(attributes, tmp_path):
    """It picks sigmoid or softmax for the attributes' scores."""
    batch = with_cache_keys(tiny.random_batch([3], attributes=3 * attributes))
    found = []
    for binary in (True, False):
        own = {"MODEL.ATTRIBUTE_ON": attributes, "MODEL.ROI_ATTRIBUTE_HEAD.USE_BINARY_LOSS": binary}
        config = tiny.config("sgcls", own, {"CACHE.DIR": tmp_path})
        torch.manual_seed(0)
        model = build_model(config, harness.VOCABULARY).eval()
        attach_cache(model, config, Precision.resolve("float32", torch.device("cpu")))
        with torch.no_grad():
            found.append(model.detect(batch, Protocol.SGCLS)[0].attributes)
    assert len([*tmp_path.glob("objects/*/*")]) == 1 + attributes
    assert not attributes or not torch.equal(*found)


FLOORED = """
from dataclasses import dataclass
from pathlib import Path

import torch.nn.functional as F
from floor import FLOOR

from sgg.plugins import DETECTORS, Detector


@DETECTORS.register("Floored")
class Floored(Detector):
    @dataclass(frozen=True)
    class Options:
        gain_file: str = ""

    channels, strides = 3, (8,)

    def feature_maps(self, batch):
        gain = float(Path(self.options.gain_file).read_text())
        return [F.avg_pool2d(batch.pixels, 8).clamp(min=FLOOR) * gain]
"""


@pytest.mark.slow
def test_a_plug_in_detectors_modules_and_files_are_part_of_its_name(scenes, tmp_path):
    (tmp_path / "floored.py").write_text(FLOORED)
    chosen = {"MODEL.DETECTOR.NAME": "Floored", "MODEL.DETECTOR.OPTIONS.gain_file": "gain.txt"}
    cache = {"CACHE.DIR": "cache", "CACHE.MAPS_GB": 1, "SOLVER.MAX_ITER": 1}
    owners = []
    for number, (floor, gain) in enumerate([(0, 1), (0, 1), (0.5, 1), (0.5, 2)]):
        (tmp_path / "floor.py").write_text(f"FLOOR = {floor}")
        (tmp_path / "gain.txt").write_text(str(gain))
        words = tiny.words(scenes, "predcls", STEPS, chosen, cache, {"OUTPUT_DIR": f"run{number}"})
        command = [sys.executable, "-m", "sgg", "train", "--skip-test", "--plugin", "floored.py"]
        subprocess.run([*command, *words], cwd=tmp_path, env=tiny.environment(), check=True)
        owners.append(len(list(tmp_path.glob("cache/maps/*/"))))
    assert owners == [1, 1, 2, 3]


def test_a_photo_without_objects(train, scene_records, tmp_path):
    scene_records[0] |= {"objects": [], "relations": []}
    data = {"DATASETS.TEST": tiny.write_records(tmp_path / "own.jsonl", scene_records[:2])}
    train("sgcls", data, test=True)
    assert train("sgcls", data, test=True)[1] == 0


def test_a_damaged_entry_is_computed_again(train, tmp_path, capsys):
    first, *_ = train("sgcls")
    for kind in ("maps", "objects"):
        entry = min(tmp_path.glob(f"cache/{kind}/*/*"))
        entry.write_bytes(entry.read_bytes()[:-10])
    assert tiny.same_weights(first, train("sgcls")[0])
    assert capsys.readouterr().err.count("is damaged") == 2
    assert train("sgcls")[1] == 0


def test_a_test_run_gives_the_same_file_from_a_cache(sgcls_run, tmp_path):
    def predictions(name, *settings):
        words = ["--model", str(sgcls_run), "--out", str(tmp_path / name), *settings]
        assert main(["test", *words, "TEST.IMS_PER_BATCH", "1"]) == 0
        return tiny.records(next((tmp_path / name).glob("inference/*/predictions.jsonl")))

    cache = ("CACHE.DIR", str(tmp_path / "cache"), "CACHE.MAPS_GB", "1")
    assert predictions("plain") == predictions("cold", *cache) == predictions("warm", *cache)


@pytest.mark.parametrize(
    "setting", [{"INPUT.HUE": 0.1}, {"MODEL.RPN.FPN_POST_NMS_PER_BATCH": True}, {"CACHE.DIR": ""}]
)
def test_settings_that_defeat_it_are_refused(setting, scenes, detector, tmp_path, capsys):
    cache = {"CACHE.DIR": tmp_path / "cache", "CACHE.MAPS_GB": 1}
    assert tiny.train(tmp_path / "run", scenes, detector, "sgdet", cache, setting) == 2
    assert next(iter(setting)) in capsys.readouterr().err


def test_a_store_makes_room_from_other_owners_and_not_from_what_is_in_use(tmp_path):
    entry, limit = {"cells": torch.zeros(10_000)}, 130_000
    old = LimitedTensorStore(tmp_path, "old", limit)
    for key in "abc":
        old.put(key, entry)
    new = LimitedTensorStore(tmp_path, "new", limit)
    for key in "defg":
        new.put(key, entry)
    assert sorted(path.stem for path in tmp_path.glob("*/*")) == ["d", "e", "f"]


def test_a_store_takes_maps_that_are_views_of_each_other(tmp_path):
    finer = torch.rand(2, 2, 4)
    TensorStore(tmp_path, "owner").put(
        "key", maps := {"0": finer, "1": finer[::2, ::2], "2": finer}
    )
    torch.testing.assert_close(TensorStore(tmp_path, "owner").get("key"), maps, rtol=0, atol=0)


def test_what_a_killed_run_left_is_never_read_and_is_cleared_away(tmp_path):
    (tmp_path / "owner").mkdir()
    abandoned, growing = (tmp_path / f"owner/.{key}.safetensors.1.partial" for key in "ab")
    for partial in (abandoned, growing):
        partial.write_bytes(b"half")
    os.utime(abandoned, (0, 0))
    assert TensorStore(tmp_path, "owner").get("b") is None
    assert list(tmp_path.glob("owner/*")) == [growing]
