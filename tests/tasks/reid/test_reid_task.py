"""Training, resuming, testing and loading an embedder."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from sgg.checkpoints.embedder import load_embedder
from sgg.cli.main import main
from sgg.config.build.reid import build_embedder
from sgg.models.backbones.resnet import torchvision_name
from sgg.structures.errors import CheckpointError
from tests import tiny
from tests.tasks.reid.people import both, config, person, train, words

CPU = torch.device("cpu")
LEARN = {
    "REID.MAX_SHIFT": 0,
    "REID.ERASE_PROB_TRAIN": 0,
    "SOLVER.IMS_PER_BATCH": 44,
    "SOLVER.BASE_LR": 3e-4,
    "SOLVER.MAX_ITER": 40,
    "SOLVER.VAL_PERIOD": 40,
    "SOLVER.PRE_VAL": True,
}
SHARDED = {
    "REID.CLASSIFIER": "partial_fc",
    "REID.PARTIAL_FC.SAMPLE_RATE": 0.5,
    "REID.MEMORY.NEIGHBOURS_FROM_EPOCH": 0,
    "MODEL.SYNC_BATCH_NORM": True,
    "SOLVER.MAX_ITER": 6,
    "SOLVER.CHECKPOINT_PERIOD": 3,
}


def metrics(folder, name="market"):
    return json.loads((folder / "inference" / name / "metrics.json").read_text())


def whole_state(folder, name="model_final.pth"):
    """Return the weights and the optimizer's state, with the shards joined."""
    saved = tiny.saved(folder / name)
    shards = [tiny.saved(folder / name)["model"] for name in saved["training"]["shards"]]
    rows = {k: torch.cat([s[k] for s in shards]) if t.ndim else t for k, t in shards[0].items()}
    assert rows["classifier.ids"].tolist() == list(range(22)) and rows["memory.rows"].any()
    return [saved["model"] | rows, saved["training"]["optimizer"]]


def mixed(market):
    return both(market) | {"DATASETS.UNLABELLED": market / "query"} | SHARDED


@pytest.fixture(scope="module")
def run(market, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reid")
    assert train(folder, both(market), LEARN, {"DATASETS.VAL": market}) == 0
    return folder


def test_it_learns_and_the_test_set_picks_no_checkpoint(run):
    rows = tiny.records(run / "metrics.jsonl")
    before, *_, after = (row["mAP"] for row in rows if row["phase"] == "val")
    assert {"loss_id", "loss_triplet"} <= rows[1].keys()
    assert before + 0.2 < after == metrics(run)["mAP"]
    assert not (run / "model_best.pth").exists()
    counts = {"queries": 9, "queries_without_match": 1, "gallery": 30, "format_version": 1}
    assert counts.items() <= metrics(run).items() and metrics(run)["CMC@5"] > 0.8


def test_sgg_test_repeats_the_test(run, market, tmp_path, capsys):
    assert main(["test", "--model", str(run), "--out", str(tmp_path / "a")]) == 0
    assert capsys.readouterr().out.startswith("CMC@1 ")
    assert main(["test", *words(tmp_path / "b", both(market), {"MODEL.WEIGHT": run})]) == 0
    assert metrics(tmp_path / "a") == metrics(tmp_path / "b") == metrics(run)
    assert main(["test", *words(tmp_path / "c", both(market), {"MODEL.WEIGHT": "starter"})]) == 2
    assert "was not trained for the task reid" in capsys.readouterr().err


def test_the_loaded_embedder_recognises_people_in_a_photo(run):
    photo = Image.fromarray(np.hstack([person(31, 1), person(32, 1), person(31, 2)]))
    boxes = np.array([[0, 0, 7, 15], [8, 0, 15, 15], [16, -3, 99, 99], [50, 5, 40, 5]], np.float32)
    embedder = load_embedder(run, CPU)
    embeddings = embedder(photo, boxes)
    assert np.linalg.norm(embeddings, axis=1) == pytest.approx(1)
    assert embeddings[0] @ embeddings[2] > embeddings[0] @ embeddings[1] + 0.2
    many = embedder(photo, np.tile(boxes, (20, 1)))
    np.testing.assert_allclose(many[-4:], embeddings, atol=1e-4)
    assert embedder(photo, boxes[:0]).shape == (0, 32)
    with pytest.raises(CheckpointError, match="holds no embedder"):
        load_embedder("starter", CPU)


def test_the_memory_alone_learns(market, tmp_path):
    data = {"DATASETS.UNLABELLED": market, "DATASETS.VAL": market, "INPUT.BRIGHTNESS": 0.4}
    assert train(tmp_path, data, LEARN) == 0
    rows = tiny.records(tmp_path / "metrics.jsonl")
    before, *_, after = (row["mAP"] for row in rows if row["phase"] == "val")
    assert rows[1]["loss"] == rows[1]["loss_memory"] and after > before + 0.05


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_sampled_centres_and_the_memory_resume_bit_for_bit(optimizer, market, tmp_path):
    settings = mixed(market) | {"SOLVER.OPTIMIZER": optimizer, "DTYPE": "bfloat16"}
    settings |= {"REID.CROP_WIDTH": 16}  # torch's bfloat16 gradient fails on maps one pixel wide
    assert train(tmp_path / "whole", settings) == 0
    cut = shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    for name in ("model_0000006.pth", "model_final.pth", "last_checkpoint"):
        (cut / name).unlink()
    assert train(cut, settings) == 0
    assert "after step 3" in (cut / "log.txt").read_text()
    torch.testing.assert_close(whole_state(cut), whole_state(tmp_path / "whole"), rtol=0, atol=0)


def test_a_run_refuses_to_resume_with_renumbered_identities(market, tmp_path, capsys):
    data = shutil.copytree(market, tmp_path / "market")
    assert train(tmp_path / "run", both(market)) == 0
    assert train(tmp_path / "run", both(data)) == 0
    next(data.glob("*train/0001_*")).rename(data / "bounding_box_train/0099_c1s1_1_0.png")
    assert train(tmp_path / "run", both(data)) == 2
    assert "trained on other annotations" in capsys.readouterr().err


def test_a_run_starts_from_an_embedder_or_an_imagenet_body(run, market, tmp_path, capsys):
    still, stem = both(market) | {"SOLVER.BASE_LR": 0}, "embedder.body.stem.conv.weight"
    assert train(tmp_path / "a", still, {"MODEL.WEIGHT": run}) == 0
    assert torch.equal(tiny.saved(tmp_path / "a")["model"][stem], tiny.saved(run)["model"][stem])
    body = {torchvision_name(n): t for n, t in build_embedder(config()).body.state_dict().items()}
    torch.save(body | {"fc.bias": torch.zeros(3)}, file := tmp_path / "resnet.pth")
    assert train(tmp_path / "b", still, {"MODEL.WEIGHT": file}) == 0
    assert torch.equal(tiny.saved(tmp_path / "b")["model"][stem], body["conv1.weight"])
    deeper = {"MODEL.WEIGHT": file, "MODEL.BACKBONE.CONV_BODY": "R-18-FPN"}
    assert train(tmp_path / "c", still, deeper) == 2
    assert "missing: layer1.1.conv1.weight" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"SOLVER.IMS_PER_BATCH": 7}, "a multiple of the second"),
        ({"SOLVER.IMS_PER_BATCH": 2}, "at least 4"),
        ({"SOLVER.ACCUMULATION_STEPS": 2}, "compares the samples of a batch"),
        ({"DATASETS.TRAIN": ""}, "DATASETS.TRAIN names no data"),
        ({"DATASETS.TEST": "nowhere"}, "there is no such file"),
        ({"MODEL.BACKBONE.CONV_BODY": "VGG-16"}, "takes a ResNet"),
        ({"REID.PARTIAL_FC.SAMPLE_RATE": 2}, "must be from 0 to 1"),
    ],
)
def test_bad_settings_are_refused_before_training(settings, said, market, tmp_path, capsys):
    assert train(tmp_path, both(market), settings) == 2
    assert said in capsys.readouterr().err and not list(tmp_path.glob("*.pth"))


def test_a_damaged_crop_is_named(market, tmp_path, capsys):
    data = shutil.copytree(market, tmp_path / "market")
    (damaged := next(data.glob("query/*.png"))).write_bytes(b"not a picture")
    assert train(tmp_path / "run", both(data)) == 2
    assert str(damaged) in capsys.readouterr().err


def launch(folder, processes, settings, **environment):
    command = [sys.executable, *tiny.torchrun(processes), tiny.ROOT / "tests/engine/sabotaged.py"]
    environment = tiny.environment(**environment)
    return subprocess.run([*command, *words(folder, settings)], env=environment, timeout=900)


@pytest.mark.slow
def test_a_run_killed_on_two_processes_resumes_bit_for_bit(market, tmp_path):
    whole, killed, settings = tmp_path / "whole", tmp_path / "killed", mixed(market)
    assert launch(whole, 2, settings).returncode == 0
    assert launch(killed, 2, settings, SABOTAGE="step:5").returncode != 0
    assert launch(killed, 2, settings).returncode == 0
    assert "after step 3" in (killed / "log.txt").read_text()
    torch.testing.assert_close(whole_state(killed), whole_state(whole), rtol=0, atol=0)
    assert metrics(killed) == metrics(whole)


@pytest.mark.slow
def test_a_run_killed_on_two_processes_resumes_on_three(market, tmp_path):
    """Unsampled, and with one batch norm over all processes, only rounding differs from one."""
    alone, killed = tmp_path / "alone", tmp_path / "killed"
    settings = mixed(market) | {"REID.PARTIAL_FC.SAMPLE_RATE": 1, "SOLVER.OPTIMIZER": "SGD"}
    settings |= {"SOLVER.BASE_LR": 1e-4}
    assert train(alone, settings) == 0
    assert launch(killed, 2, settings, SABOTAGE="step:5").returncode != 0
    assert launch(killed, 3, settings).returncode == 0
    assert "after step 3" in (killed / "log.txt").read_text()
    assert len(tiny.saved(killed)["training"]["shards"]) == 3
    torch.testing.assert_close(whole_state(killed), whole_state(alone), rtol=1e-3, atol=1e-4)
