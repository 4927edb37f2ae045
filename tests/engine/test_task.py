"""A task that knows no scene graphs, with a sharded layer, on one, two and three processes."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from sgg.cli.main import main
from sgg.config.load import make_config, read_overrides
from sgg.engine.step import TrainStep
from sgg.engine.task import TASKS
from sgg.runtime.devices import Precision
from sgg.runtime.distributed import ShardedModule
from sgg.runtime.world import DistContext
from sgg.structures.errors import ConfigError
from sgg.tasks.scene_graph.task import DetectionTask, RelationTask, implied_task
from tests import tiny
from tests.engine.toy_task import CLASSES, ShardedClassifier, ToyTask

PLUGIN, SABOTAGED = (str(Path(__file__).with_name(n)) for n in ("toy_task.py", "sabotaged.py"))
RECIPE = {
    "TASK": "toy",
    "MODEL.DEVICE": "cpu",
    "MODEL.SYNC_BATCH_NORM": True,
    "SOLVER.OPTIMIZER": "AdamW",
    "SOLVER.IMS_PER_BATCH": 12,
    "SOLVER.BASE_LR": 0.005,
    "SOLVER.WARMUP_ITERS": 5,
    "SOLVER.GRAD_NORM_CLIP": 0.5,
    "SOLVER.MAX_ITER": 60,
    "SOLVER.VAL_PERIOD": 30,
    "SOLVER.CHECKPOINT_PERIOD": 10,
    "SOLVER.KEEP_CHECKPOINTS": 2,
    "SOLVER.LOG_PERIOD": 1,
}


def words(folder, settings=()):
    pairs = (RECIPE | dict(settings) | {"OUTPUT_DIR": folder}).items()
    return [str(word) for pair in pairs for word in pair]


def launch(folder, processes, **environment):
    command = [sys.executable, *tiny.torchrun(processes), SABOTAGED, "--plugin", PLUGIN]
    return subprocess.run(
        [*command, *words(folder)],
        env=tiny.environment(**environment),
        capture_output=True,
        text=True,
        timeout=600,
    )


def whole_state(folder):
    """Return the final weights and optimizer state, with the shards' rows in class order."""
    saved = tiny.saved(folder)
    shards = [tiny.saved(folder / name)["model"] for name in saved["training"]["shards"]]
    order = torch.cat([shard["classifier.classes"] for shard in shards]).argsort()
    rows = {k: torch.cat([s[k] for s in shards])[order] for k, t in shards[0].items() if t.ndim}
    assert rows["classifier.weight/exp_avg"].shape[0] == CLASSES
    assert not rows.keys() & saved["model"].keys()
    return [saved["model"] | rows, saved["training"]["optimizer"]]


def logged(folder, key):
    return [row[key] for row in tiny.records(folder / "metrics.jsonl") if key in row]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    run = launch(folder, 2)
    assert run.returncode == 0, run.stderr
    assert run.stdout == "accuracy 1.00\n"
    return folder


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """The second process died while it saved its shard of step 20."""
    folder = tmp_path_factory.mktemp("killed")
    assert launch(folder, 2, SABOTAGE="save:2").returncode != 0
    assert [path.name for path in folder.glob("*.pth")] == ["model_0000010.pth"]
    assert len(list(folder.glob("model_0000020.*.shards"))) == 1
    return folder


def test_it_learns_and_keeps_the_shards_of_its_checkpoints_only(two):
    first, *_, last = logged(two, "accuracy")
    assert first < 0.5 and last == 1
    names = sorted(path.stem for path in two.glob("*.pth"))
    assert names == ["model_0000050", "model_0000060", "model_best", "model_final"]
    assert sorted(path.name.partition(".")[0] for path in two.glob("*.shards")) == names
    assert tiny.saved(two)["vocabulary"] is None and not (two / "labels.json").exists()


def test_a_killed_run_resumes_bit_for_bit(two, killed, tmp_path):
    folder = shutil.copytree(killed, tmp_path / "run")
    run = launch(folder, 2)
    assert run.returncode == 0 and "after step 10" in run.stderr, run.stderr
    torch.testing.assert_close(whole_state(folder), whole_state(two), rtol=0, atol=0)
    assert logged(folder, "loss") == logged(two, "loss")
    assert len(list(folder.glob("*.shards"))) == 4


def test_two_processes_compute_what_one_does(two, tmp_path):
    """So the shard's gradient, the norm over all shards and torch's batch norm are all right."""
    assert main(["train", *words(tmp_path)]) == 0
    assert logged(two, "grad_norm") == pytest.approx(logged(tmp_path, "grad_norm"), rel=1e-3)
    assert max(logged(two, "grad_norm")) > RECIPE["SOLVER.GRAD_NORM_CLIP"]
    torch.testing.assert_close(whole_state(two), whole_state(tmp_path), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("processes", [1, 3])
def test_a_run_resumes_on_another_number_of_processes(processes, two, killed, tmp_path):
    folder = shutil.copytree(killed, tmp_path / "run")
    if processes == 1:
        assert main(["train", *words(folder)]) == 0
    else:
        assert (run := launch(folder, processes)).returncode == 0, run.stderr
    assert "after step 10" in (folder / "log.txt").read_text()
    torch.testing.assert_close(whole_state(folder), whole_state(two), rtol=1e-3, atol=1e-4)


def test_a_module_that_cannot_reshard_says_so(killed, tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(ShardedClassifier, "reshard")
    assert main(["train", *words(shutil.copytree(killed, tmp_path / "run"))]) == 2
    assert "ShardedClassifier in 2 shards" in capsys.readouterr().err


def test_a_missing_shard_falls_back_to_the_checkpoint_before(two, tmp_path, capsys):
    folder = shutil.copytree(two, tmp_path / "run")
    next(folder.glob("model_final.*.shards/1.pth")).unlink()
    assert main(["train", *words(folder)]) == 0
    assert "model_0000060.pth, after step 60" in capsys.readouterr().err
    torch.testing.assert_close(whole_state(folder), whole_state(two), rtol=0, atol=0)


def test_a_loss_that_spans_the_batch_refuses_accumulation(tmp_path, capsys):
    assert main(["train", *words(tmp_path, {"SOLVER.ACCUMULATION_STEPS": 2})]) == 2
    assert "compares the samples of a batch" in capsys.readouterr().err


@pytest.mark.parametrize("metrics", [{"other": 0.5}, {"accuracy": math.nan}])
def test_a_missing_metric_is_an_error_and_loses_no_step(metrics, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ToyTask, "validate", lambda *_: metrics)
    early = {"SOLVER.PRE_VAL": False, "SOLVER.VAL_PERIOD": 3}
    assert main(["train", *words(tmp_path, early)]) == 2
    assert "after step 3 gave no accuracy" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("*.pth")] == ["model_0000003.pth"]


def test_scene_graph_commands_refuse_its_checkpoint(two, scenes, tmp_path, capsys):
    for command in (
        ["test", "--model", str(two), "--out", str(tmp_path)],
        ["predict", str(scenes["DATASETS.TRAIN"].parent / "0.jpg"), "--model", str(two)],
        ["train", *tiny.words(scenes, "detector", {"MODEL.WEIGHT": two, "OUTPUT_DIR": tmp_path})],
    ):
        assert main(command) == 2
        assert "trained for the task toy" in capsys.readouterr().err
    assert main(["test", "--config-file", str(two / "config.yml")]) == 2
    assert "TASK is toy" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "cls"), [("detection", DetectionTask), ("relation", RelationTask)]
)
def test_naming_a_scene_graph_task_changes_no_stored_setting(name, cls):
    relations = {"MODEL.RELATION_ON": name == "relation"}
    other = {"MODEL.RELATION_ON": name != "relation"}
    config = make_config(other, overrides=read_overrides(["TASK", name]))
    assert config == make_config(relations) and implied_task(config) is cls is TASKS[name]
    with pytest.raises(ConfigError, match="RELATION_ON says otherwise"):
        read_overrides(["TASK", name, "MODEL.RELATION_ON", str(name != "relation")])


def test_an_unknown_task_is_refused_with_the_choices(tmp_path, capsys):
    assert main(["train", *words(tmp_path, {"TASK": "relations"})]) == 2
    assert "Did you mean 'relation'?" in capsys.readouterr().err


class SampledRows(ShardedModule):
    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding.from_pretrained(torch.ones(5, 1), freeze=False, sparse=True)


class Sampled(nn.Module):
    def __init__(self):
        super().__init__()
        self.shard, self.bias = SampledRows(), nn.Parameter(torch.zeros(()))

    def forward(self, ids):
        return {"loss": self.shard.rows(ids).sum() + 4 * self.bias}


def sampled_step(monkeypatch, world):
    """Return a step under a loss scaler, for which the CPU stands in for a GPU."""
    monkeypatch.setattr(Precision, "scaler", lambda _: torch.amp.GradScaler("cpu", init_scale=8))
    model, precision = Sampled(), Precision(torch.device("cpu"), torch.float32)
    return TrainStep(model, torch.optim.SGD(model.parameters()), precision, world, clip=1)


def test_a_shards_sparse_gradient_is_unscaled_and_clipped(monkeypatch):
    step = sampled_step(monkeypatch, DistContext())
    assert step([torch.tensor([2, 2, 2])], 1.0).gradient_norm == pytest.approx(5)
    assert step.model.shard.rows.weight.flatten().tolist() == pytest.approx([1, 1, 0.4, 1, 1])


def test_an_overflow_in_another_process_shard_lowers_this_scale_too(monkeypatch):
    monkeypatch.setattr(DistContext, "sum_", lambda _, values: values + math.inf)
    step = sampled_step(monkeypatch, DistContext())
    assert step.is_scaler_overflow(step([torch.tensor([2])], 1.0))
    assert step.scaler.get_scale() == 4 and step.model.bias == 0
