"""One process, and all that can go wrong in it."""

import contextlib
import json
import math
import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import termios
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from PIL import Image

from sgg.cli.main import main
from sgg.engine.step import TrainStep
from sgg.models.relation.model import RelationModel
from sgg.plugins import load_plugin
from sgg.runtime.devices import Precision, friendly_oom
from sgg.structures.errors import ResourceError, TrainingError
from sgg.tasks.scene_graph import eval_loop
from tests import tiny
from tests.tiny import HEAD

# Dropout, flips, jitter, a plateau that is reached, and validation all take part.
RECIPE = {
    "SOLVER.MAX_ITER": 9,
    "SOLVER.VAL_PERIOD": 2,
    "SOLVER.CHECKPOINT_PERIOD": 3,
    "SOLVER.KEEP_CHECKPOINTS": 2,
    "SOLVER.SCHEDULE.TYPE": "WarmupReduceLROnPlateau",
    "SOLVER.SCHEDULE.THRESHOLD": 0.9,
    "INPUT.BRIGHTNESS": 0.2,
}


@pytest.fixture(scope="module")
def recipe(scenes, detector):
    return scenes | detector | tiny.PROTOCOLS["sgcls"] | RECIPE


@pytest.fixture(scope="module")
def left_alone(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert tiny.train(folder, recipe) == 0
    return folder


def assert_same_run(first, second):
    assert tiny.same_weights(first, second)
    assert tiny.same_weights(first / "model_best.pth", second / "model_best.pth")
    one, other = (tiny.saved(folder)["training"] for folder in (first, second))
    assert (one["plateau"], one["progress"]) == (other["plateau"], other["progress"])
    one, other = (tiny.records(folder / "metrics.jsonl") for folder in (first, second))
    for key in ("step", "lr", "loss", "R@100"):
        assert [row.get(key) for row in one] == [row.get(key) for row in other]


def before_call(patch, owner, name, calls, action):
    """Run `action` just before those calls of a method, counted from 1."""
    method, made = getattr(owner, name), []

    def wrapped(*arguments, **options):
        made.append(None)
        if len(made) in calls:
            action(*arguments)
        return method(*arguments, **options)

    patch.setattr(owner, name, wrapped)


def test_what_a_run_leaves(left_alone):
    assert {path.name for path in left_alone.iterdir()} - {"tensorboard", ".lock"} == {
        *("config.yml", "labels.json", "log.txt", "metrics.jsonl", "run.json", "training.png"),
        *("last_checkpoint", "model_best.pth", "model_final.pth"),
        *("model_0000006.pth", "model_0000009.pth"),
    }
    record = json.loads((left_alone / "run.json").read_text())
    assert record["seed"] == 0 and record["versions"]["torch"] in torch.__version__
    assert len(record["data"]["train"]) >= 32 and "commit" in record
    log = (left_alone / "log.txt").read_text()
    assert "learning rate is 0.001: SOLVER.BASE_LR 0.0005 times the batch of 2" in log
    rows = tiny.records(left_alone / "metrics.jsonl")
    assert [row["step"] for row in rows if row["phase"] == "val"] == [2, 4, 6, 8]
    assert rows[-1]["lr"] == pytest.approx(0.001 / 2)
    assert Image.open(left_alone / "training.png").width > 1000


def test_tensorboard_gets_the_losses(left_alone):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(left_alone / "tensorboard")).Reload().Scalars("train/loss")
    rows = [row for row in tiny.records(left_alone / "metrics.jsonl") if "loss" in row]
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in rows])


def test_workers_change_nothing_and_the_seed_does(recipe, left_alone, tmp_path):
    assert tiny.train(tmp_path / "workers", recipe, {"DATALOADER.NUM_WORKERS": 2}) == 0
    assert_same_run(tmp_path / "workers", left_alone)
    assert tiny.train(tmp_path / "seed", recipe, {"SEED": 1}) == 0
    assert not tiny.same_weights(tmp_path / "seed", left_alone)


@pytest.mark.parametrize(
    ("owner", "method", "call", "number", "stops_at"),
    [
        (TrainStep, "__call__", 4, signal.SIGTERM, 4),  # with a validation due
        (eval_loop.EvalLoop, "score", 1, signal.SIGINT, 2),  # inside a validation
        (TrainStep, "__call__", 5, signal.SIGINT, 6),
    ],
)
def test_a_signal_saves_first_and_the_run_resumes_exactly(
    owner, method, call, number, stops_at, recipe, left_alone, tmp_path
):
    with pytest.MonkeyPatch.context() as patch:
        before_call(patch, owner, method, [call], lambda *_: signal.raise_signal(number))
        assert tiny.train(tmp_path, recipe) == 128 + number
    assert (tmp_path / "last_checkpoint").read_text().endswith(f"model_{stops_at:07d}.pth")
    assert tiny.train(tmp_path, recipe) == 0
    assert_same_run(tmp_path, left_alone)


@pytest.mark.parametrize("protocol", ["detector", "sgdet"])
def test_a_longer_schedule_resumes_exactly(protocol, scenes, detector, tmp_path):
    layers = (
        scenes,
        detector,
        protocol,
        {"SOLVER.OPTIMIZER": "SGD", "SOLVER.ACCUMULATION_STEPS": 2},
    )
    assert tiny.train(tmp_path / "whole", *layers) == 0
    assert tiny.train(tmp_path / "parts", *layers, {"SOLVER.MAX_ITER": 2}) == 0
    assert not tiny.same_weights(tmp_path / "whole", tmp_path / "parts")
    assert tiny.train(tmp_path / "parts", *layers) == 0
    assert tiny.same_weights(tmp_path / "whole", tmp_path / "parts")


def test_an_early_stop_saves_and_stays_stopped(recipe, tmp_path):
    for _ in range(2):
        assert tiny.train(tmp_path, recipe, {"SOLVER.SCHEDULE.MAX_DECAY_STEP": 1}) == 0
        assert tiny.saved(tmp_path)["training"]["progress"]["step"] == 4


@pytest.fixture
def unfinished(left_alone, tmp_path):
    """The run as it stood just before its final checkpoint, in another folder."""
    folder = shutil.copytree(left_alone, tmp_path / "run")
    (folder / "model_final.pth").unlink()
    (folder / "last_checkpoint").write_text(str(left_alone / "model_0000009.pth"))
    return folder


@pytest.mark.parametrize("damage", ["cut", "flipped", "gone"])
def test_a_damaged_newest_checkpoint_falls_back(damage, recipe, unfinished, left_alone, capsys):
    path = unfinished / "model_0000009.pth"
    content = bytearray(path.read_bytes())
    weights = tiny.saved(path)["model"]["head.classify_union.weight"].numpy().tobytes()
    content[content.index(weights) + 5] ^= 1
    path.write_bytes(content[:9000] if damage == "cut" else content)
    if damage == "gone":
        path.unlink()
        (unfinished / "last_checkpoint").write_text("/elsewhere/model_0000009.pth")
    assert tiny.train(unfinished, recipe) == 0
    said = capsys.readouterr().err
    assert f"warning: {path}" in said and "model_0000006.pth, after step 6" in said
    assert_same_run(unfinished, left_alone)


def test_with_every_checkpoint_damaged_nothing_is_overwritten(recipe, unfinished, capsys):
    for path in unfinished.glob("model_0*.pth"):
        path.write_bytes(b"junk")
    assert tiny.train(unfinished, recipe) == 2
    assert "no earlier checkpoint" in capsys.readouterr().err


def test_changes_are_named(recipe, unfinished, scene_records, tmp_path, capsys):
    config = (unfinished / "config.yml").read_text()
    for change, said in [
        ({"SOLVER.BASE_LR": 0.5}, "SOLVER.BASE_LR was 0.0005, and is now 0.5"),
        ({"MODEL.PRETRAINED_DETECTOR_CKPT": "new.pth"}, "is now 'new.pth'"),
        (
            {"DATASETS.TRAIN": tiny.write_records(tmp_path / "train.jsonl", scene_records[1:])},
            "other annotations",
        ),
    ]:
        assert tiny.train(unfinished, recipe, change) == 2
        assert said in capsys.readouterr().err
    assert (unfinished / "config.yml").read_text() == config

    agreed = {
        "SOLVER.BASE_LR": 0.002,
        "SOLVER.MAX_ITER": 10,
        "SOLVER.UPDATE_SCHEDULE_DURING_LOAD": True,
    }
    moved = {"DATASETS.TRAIN": tiny.write_records(tmp_path / "moved.jsonl", scene_records)}
    assert tiny.train(unfinished, recipe, agreed, moved) == 0
    assert "warning: SOLVER.MAX_ITER was 9, and is now 10." in capsys.readouterr().err
    assert tiny.records(unfinished / "metrics.jsonl")[-2]["lr"] == pytest.approx(0.004 / 2)


def test_a_run_repeats_from_its_saved_config(left_alone, tmp_path):
    saved = str(left_alone / "config.yml")
    assert main(["train", "--skip-test", "--config-file", saved, "OUTPUT_DIR", str(tmp_path)]) == 0
    assert_same_run(tmp_path, left_alone)


def test_a_full_disk_loses_nothing_that_was_saved(recipe, left_alone, tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))

    try:
        with pytest.MonkeyPatch.context() as patch:
            before_call(patch, TrainStep, "__call__", [5], fill_the_disk)
            status = tiny.train(tmp_path, recipe)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and ".pth: cannot be written" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.partial"))
    assert tiny.train(tmp_path, recipe) == 0
    assert "after step 3" in capsys.readouterr().err
    assert_same_run(tmp_path, left_alone)


def test_two_runs_cannot_share_a_folder(recipe, tmp_path, capsys):
    with FileLock(tmp_path / ".lock"):
        assert tiny.train(tmp_path, recipe) == 2
    assert "another run is writing here" in capsys.readouterr().err
    assert not (tmp_path / "log.txt").exists()


def poison(_model, batch):
    batch.pixels.fill_(math.nan)


def test_one_bad_step_is_skipped_and_leaves_no_trace(recipe, tmp_path, monkeypatch, capsys):
    before_call(monkeypatch, RelationModel, "forward", [2], poison)
    assert tiny.train(tmp_path, recipe, {"SOLVER.MAX_ITER": 1}) == 0
    before = shutil.copy(tmp_path / "model_final.pth", tmp_path / "before.pth")
    assert tiny.train(tmp_path, recipe, {"SOLVER.MAX_ITER": 2}) == 0
    assert "Skipped step 2: loss_rel" in capsys.readouterr().err
    assert tiny.same_weights(tmp_path, before)
    assert tiny.records(tmp_path / "metrics.jsonl")[-1]["skipped"] == 1


@pytest.mark.usefixtures("forgetting_plugins")
def test_a_bad_step_leaves_no_trace_in_a_plugins_buffers(scenes, tmp_path, monkeypatch, capsys):
    plugin = shutil.copy(Path(__file__).with_name("stateful_head.py"), tmp_path / "stateful.py")
    load_plugin(plugin)
    layers = (scenes, "predcls", {f"{HEAD}.PREDICTOR": "StatefulHead", "SOLVER.TO_VAL": False})
    before_call(monkeypatch, RelationModel, "forward", [2], poison)
    assert tiny.train(tmp_path, *layers, {"SOLVER.MAX_ITER": 1}) == 0
    before = shutil.copy(tmp_path / "model_final.pth", tmp_path / "before.pth")
    assert tiny.train(tmp_path, *layers, {"SOLVER.MAX_ITER": 2}) == 0
    assert "Skipped step 2: loss_rel" in capsys.readouterr().err
    assert tiny.same_weights(tmp_path, before) and tiny.saved(before)["model"]["head.average"].any()


def test_running_out_of_memory_outside_training_is_no_training_error():
    with (
        pytest.raises(ResourceError, match=r"Out of memory\. Lower it") as raised,
        friendly_oom("Lower it."),
    ):
        torch.empty(2**60, dtype=torch.uint8)
    assert not isinstance(raised.value, TrainingError)


def test_ten_bad_steps_stop_the_run(recipe, unfinished, capsys):
    good = (unfinished / "model_0000009.pth").read_bytes()
    wild = {
        "SOLVER.BASE_LR": 1e30,
        "SOLVER.MAX_ITER": 99,
        "SOLVER.UPDATE_SCHEDULE_DURING_LOAD": True,
    }
    often = {"SOLVER.CHECKPOINT_PERIOD": 1, "SOLVER.KEEP_CHECKPOINTS": 1, "SOLVER.TO_VAL": False}
    assert tiny.train(unfinished, recipe, wild, often) == 2
    said = capsys.readouterr().err.splitlines()[-1]
    assert "Step 20: loss_rel" in said and "not finite on images " in said
    assert f"last good checkpoint is {unfinished / 'model_0000009.pth'}" in said
    assert (unfinished / "model_0000009.pth").read_bytes() == good
    assert (unfinished / "last_checkpoint").read_text().endswith("model_0000009.pth")


def test_a_scalers_overflows_are_skipped_and_its_scale_is_resumed(recipe, tmp_path, monkeypatch):
    """The CPU stands in for a GPU, under a scale so large that a dozen steps overflow."""
    monkeypatch.setattr(Precision, "resolve", lambda name, device: Precision(device, torch.float16))
    monkeypatch.setattr(
        Precision, "scaler", lambda _: torch.amp.GradScaler("cpu", init_scale=2.0**30)
    )
    plain = {"SOLVER.TO_VAL": False, "SOLVER.MAX_ITER": 20}
    assert tiny.train(tmp_path / "whole", recipe, plain) == 0
    state = tiny.saved(tmp_path / "whole")["training"]
    assert 10 < state["progress"]["skipped"] < 20
    assert state["scaler"]["scale"] == 2.0 ** (30 - state["progress"]["skipped"])
    assert tiny.train(tmp_path / "parts", recipe, plain, {"SOLVER.MAX_ITER": 5}) == 0
    assert tiny.train(tmp_path / "parts", recipe, plain) == 0
    assert tiny.same_weights(tmp_path / "whole", tmp_path / "parts")


def test_accumulation_and_clipping(scenes, tmp_path):
    """A detector has no batch statistics, and these samplers fill up, so the parts add up."""
    recipe = (
        scenes | tiny.PROTOCOLS["detector"] | {"SOLVER.OPTIMIZER": "SGD", "SOLVER.WEIGHT_DECAY": 0}
    )
    recipe |= {
        "SOLVER.WARMUP_ITERS": 0,
        "SOLVER.BASE_LR": 0.5,
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 8,
    }

    def weights(name, steps=1, **settings):
        changes = {f"SOLVER.{key}": value for key, value in settings.items()}
        assert tiny.train(tmp_path / name, recipe, changes, {"SOLVER.MAX_ITER": steps}) == 0
        return torch.cat([t.flatten() for t in tiny.saved(tmp_path / name)["model"].values()])

    start, whole = weights("start", 0), weights("whole")
    assert (weights("parts", ACCUMULATION_STEPS=2) - whole).norm() < 1e-3 * (whole - start).norm()
    assert (whole - start).norm() > 1
    assert (weights("clipped", DETECTOR_GRAD_NORM_CLIP=0.1) - start).norm() == pytest.approx(
        0.1, rel=1e-3
    )


def test_running_out_of_memory_says_what_to_lower(recipe, tmp_path, monkeypatch, capsys):
    before_call(
        monkeypatch, RelationModel, "forward", [1], lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    assert tiny.train(tmp_path, recipe) == 2
    assert "Out of memory. Raise SOLVER.ACCUMULATION_STEPS" in capsys.readouterr().err


@pytest.mark.parametrize("workers", [0, 1])
def test_a_photo_that_breaks_in_mid_run_is_named(
    workers, recipe, scene_records, left_alone, tmp_path, capsys
):
    whole = Path(scene_records[4]["image"]).read_bytes()
    photo = tmp_path / "cut.jpg"
    photo.write_bytes(whole[:2000])
    scene_records[4]["image"] = str(photo)
    data = {"DATASETS.TRAIN": tiny.write_records(tmp_path / "train.jsonl", scene_records)}
    assert tiny.train(tmp_path / "run", recipe, data, {"DATALOADER.NUM_WORKERS": workers}) == 2
    said = capsys.readouterr().err
    assert f"error: {photo}" in said and "Traceback" not in said
    photo.write_bytes(whole)
    assert tiny.train(tmp_path / "run", recipe, data) == 0
    assert tiny.same_weights(tmp_path / "run", left_alone)


def test_ctrl_c_in_a_terminal_with_workers_saves_and_the_bar_shows_the_time_left(recipe, tmp_path):
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    long = {"SOLVER.MAX_ITER": 5000, "SOLVER.TO_VAL": False, "DATALOADER.NUM_WORKERS": 2}
    command = tiny.command(tmp_path, recipe, long, {"SOLVER.CHECKPOINT_PERIOD": 5000})
    with subprocess.Popen(
        command, stderr=terminal, env=tiny.environment(), start_new_session=True
    ) as run:
        os.close(terminal)
        shown = b""
        while b"iter: 3 " not in shown:
            shown += os.read(controller, 4096)
        os.killpg(run.pid, signal.SIGINT)
        with contextlib.suppress(OSError):  # how a terminal says that its program has ended
            while more := os.read(controller, 4096):
                shown += more
    assert run.returncode == 130 and b"Traceback" not in shown
    assert re.search(rb"/5000 \[\d\d:\d\d<\d+:\d\d", shown)
    assert len(list(tmp_path.glob("model_0*.pth"))) == 1


def test_a_photo_that_breaks_in_validation_loses_no_step(recipe, scene_records, tmp_path, capsys):
    (tmp_path / "cut.jpg").write_bytes(Path(scene_records[0]["image"]).read_bytes()[:2000])
    rows = [scene_records[0] | {"image": "cut.jpg"}]
    data = {"DATASETS.VAL": tiny.write_records(tmp_path / "val.jsonl", rows)}
    assert tiny.train(tmp_path / "run", recipe, data) == 2
    assert "cut.jpg" in capsys.readouterr().err
    assert (tmp_path / "run/model_0000002.pth").is_file()


def test_a_lack_of_shared_memory_is_an_error_and_no_hang(recipe, tmp_path, monkeypatch, capsys):
    def full(*_):
        raise RuntimeError("unable to allocate shared memory")

    monkeypatch.setattr(
        torch.UntypedStorage, "_share_fd_cpu_", full
    )  # the forked worker inherits it
    assert tiny.train(tmp_path, recipe, {"DATALOADER.NUM_WORKERS": 1}) == 2
    assert "--shm-size" in capsys.readouterr().err


@pytest.mark.parametrize("validates", [False, True])
def test_a_run_that_diverges_near_its_end_fails(validates, recipe, tmp_path, capsys):
    wild = {"SOLVER.BASE_LR": 1e30, "SOLVER.MAX_ITER": 6, "SOLVER.TO_VAL": validates}
    often = {"SOLVER.VAL_PERIOD": 1, "SOLVER.CHECKPOINT_PERIOD": 1}
    assert tiny.train(tmp_path, recipe, wild, often) == 2
    said = capsys.readouterr().err
    assert "has diverged" in said and "last good" not in said
    assert not list(tmp_path.glob("*.pth"))


def test_a_signal_in_the_last_step_is_not_lost(recipe, tmp_path, monkeypatch):
    before_call(
        monkeypatch, TrainStep, "__call__", [1], lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    assert tiny.train(tmp_path, recipe, {"SOLVER.MAX_ITER": 1}, test=True) == 143
    assert (tmp_path / "model_final.pth").is_file() and not (tmp_path / "inference").exists()


def test_work_that_falls_on_a_skipped_step_is_done_at_the_next(recipe, tmp_path, monkeypatch):
    before_call(monkeypatch, RelationModel, "forward", [2], poison)
    assert tiny.train(tmp_path, recipe, {"SOLVER.MAX_ITER": 3, "SOLVER.CHECKPOINT_PERIOD": 2}) == 0
    assert (tmp_path / "model_0000003.pth").is_file()
    assert tiny.records(tmp_path / "metrics.jsonl")[-1]["phase"] == "val"
