"""Two processes on the CPU, which meet over loopback."""

import copy
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from sgg.cli.main import main
from sgg.models.layers.norms import BatchNorm
from sgg.runtime.distributed import synchronise_batch_norms
from tests import tiny
from tests.reference.recorded import CASES, words
from tests.tiny import HEAD, ROOT

SABOTAGED = [str(Path(__file__).with_name("sabotaged.py"))]


def launch(command, **environment):
    return subprocess.run(
        command, env=tiny.environment(**environment), capture_output=True, text=True, timeout=600
    )


def metrics(folder):
    return json.loads(next(folder.rglob("metrics.json")).read_text())


@pytest.mark.parametrize("processes", [1, 2])
def test_the_originals_causal_commands(
    processes, recorded_data, recorded_weights, tmp_path, capsys
):
    """Its README's SGCls training, which dies there in the RPN's sampler, then its TDE test."""
    case = CASES["causal_motifs_sum_none_sgcls"]
    detector = recorded_weights({"manifest": "manifests/narrow_detector.json", "seed": 0})
    common = {"DTYPE": "float16", "GLOVE_DIR": tmp_path, "OUTPUT_DIR": tmp_path / "run"}
    common |= {"INPUT__MIN_SIZE_TRAIN": (96,), "INPUT__MIN_SIZE_TEST": 96}
    schedule = {f"SOLVER__{key}": 2 for key in ("IMS_PER_BATCH", "VAL_PERIOD", "CHECKPOINT_PERIOD")}
    training = words(
        case,
        **common,
        **schedule,
        SOLVER__MAX_ITER=3,
        TEST__IMS_PER_BATCH=2,
        MODEL__PRETRAINED_DETECTOR_CKPT=detector,
    )
    testing = words(case, **common, MODEL__PRETRAINED_DETECTOR_CKPT=tmp_path / "run")
    for name, arguments in (
        ("train", training),
        ("test", [*testing, f"{HEAD}.CAUSAL.EFFECT_TYPE", "TDE"]),
    ):
        if processes == 1:
            status, (out, said) = main([name, *arguments]), capsys.readouterr()
        else:
            tool = str(ROOT / f"tools/relation_{name}_net.py")
            run = launch([sys.executable, *tiny.torchrun(), tool, *arguments])
            status, out, said = run.returncode, run.stdout, run.stderr
        assert status == 0, said
        assert out.count("mode=sgcls, type=Recall(Main)") == 1
        assert said.count("float16 is for GPUs") == 1 and "Warning:" not in said
    assert "effect TDE" in out and metrics(tmp_path / "run")["images"]["scored"] == 6


def test_uneven_work_ends_with_equal_weights_and_the_scores_of_one_process(
    scenes, detector, scene_records, tmp_path
):
    """Some images lack relations or objects, and one validation outlasts a step's time-out."""
    rows = [scene_records[0], scene_records[1] | {"objects": [], "relations": []}]
    rows += [scene_records[2], scene_records[3] | {"relations": []}]
    settings = {
        "DATASETS.TRAIN": tiny.write_records(tmp_path / "train.jsonl", rows),
        "MODEL.SYNC_BATCH_NORM": True,
        "SOLVER.IMS_PER_BATCH": 4,
        "SOLVER.ACCUMULATION_STEPS": 2,
        "SOLVER.MAX_ITER": 50,
        "SOLVER.VAL_PERIOD": 2,
        "SOLVER.CHECKPOINT_PERIOD": 3,
        "SOLVER.TIMEOUT_MINUTES": 0.2,
        "SOLVER.SCHEDULE.TYPE": "WarmupReduceLROnPlateau",
        "SOLVER.SCHEDULE.THRESHOLD": 1,
        "SOLVER.SCHEDULE.MAX_DECAY_STEP": 1,
    }
    folder = tmp_path / "run"
    command = tiny.command(
        folder, scenes, detector, "predcls", settings, launcher=tiny.torchrun(), program=SABOTAGED
    )
    run = launch(command, SABOTAGE="slow:1", SLEEP="14")
    assert run.returncode == 0, run.stderr
    assert "Stopping at step 4" in run.stderr and "Skipped" not in run.stderr
    assert tiny.same_weights(folder / "rank_0.pt", folder / "rank_1.pt")

    assert main(["test", "--model", str(folder), "--out", str(tmp_path / "one")]) == 0
    assert metrics(folder) == metrics(tmp_path / "one")
    assert metrics(folder)["images"]["scored"] == 5 and metrics(folder)["ngR@100"] > 0
    assert [row["id"] for row in tiny.records(next(folder.rglob("predictions.jsonl")))] == [
        row["id"] for row in tiny.records(scenes["DATASETS.TEST"])
    ]


def test_one_process_that_fails_ends_the_job_with_its_error(scenes, tmp_path):
    command = tiny.command(
        tmp_path, scenes, "detector", launcher=tiny.torchrun(), program=SABOTAGED
    )
    run = launch(command, SABOTAGE="error:3")
    assert run.returncode != 0 and "ValueError: the real cause" in run.stderr
    assert not (tmp_path / "model_final.pth").exists()


@pytest.mark.slow
def test_three_processes_resume_exactly(scenes, detector, tmp_path):
    for folder, steps in (("whole", 5), ("parts", 2), ("parts", 5)):
        settings = {"SOLVER.IMS_PER_BATCH": 3, "SOLVER.MAX_ITER": steps}
        command = tiny.command(
            tmp_path / folder, scenes, detector, "sgcls", settings, launcher=tiny.torchrun(3)
        )
        run = launch(command)
        assert run.returncode == 0, run.stderr
    assert tiny.same_weights(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.slow
def test_torchrun_restarts_a_job_whose_process_died(scenes, tmp_path):
    launcher = (*tiny.torchrun(), "--max-restarts=1")
    settings = {"SOLVER.CHECKPOINT_PERIOD": 2}
    command = tiny.command(
        tmp_path, scenes, "detector", settings, launcher=launcher, program=SABOTAGED
    )
    run = launch(command, SABOTAGE="step:4")  # which the second attempt never reaches
    assert run.returncode == 0 and "model_0000002.pth, after step 2" in run.stderr


@pytest.mark.slow
def test_two_machines_resume_when_one_is_killed_and_restarted(scenes, detector, tmp_path):
    layers = (scenes, detector, "sgcls", {"SOLVER.MAX_ITER": 150, "SOLVER.CHECKPOINT_PERIOD": 10})
    assert (
        launch(tiny.command(tmp_path / "alone", *layers, launcher=tiny.torchrun())).returncode == 0
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def agent(is_host):
        launcher = [
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--nproc_per_node=1",
            "--max-restarts=3",
        ]
        launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"]
        launcher += [f"--rdzv-conf=is_host={int(is_host)}", "--local-addr=127.0.0.1"]
        command = tiny.command(tmp_path / "run", *layers, launcher=launcher)
        return subprocess.Popen(
            command, env=tiny.environment(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
        )

    agents = [agent(True), agent(False)]
    try:
        while not (tmp_path / "run/last_checkpoint").exists():
            assert all(each.poll() is None for each in agents)
            time.sleep(0.05)
        victim = agents[1].pid
        children = [
            pid
            for tasks in Path(f"/proc/{victim}/task").glob("*/children")
            for pid in tasks.read_text().split()
        ]
        for pid in (victim, *map(int, children)):
            os.kill(pid, signal.SIGKILL)
        agents[1].wait()
        agents[1] = agent(False)
        assert [each.wait(timeout=600) for each in agents] == [0, 0]
    finally:
        for each in agents:
            each.terminate()
    assert "Resuming from" in (tmp_path / "run/log.txt").read_text()
    assert tiny.same_weights(tmp_path / "alone", tmp_path / "run")


def test_a_plugins_buffers_are_the_same_in_every_process(scenes, tmp_path):
    program = [
        *SABOTAGED,
        "--skip-test",
        "--plugin",
        str(Path(__file__).with_name("stateful_head.py")),
    ]
    head = {f"{HEAD}.PREDICTOR": "StatefulHead", "SOLVER.TO_VAL": False}
    run = launch(
        tiny.command(tmp_path, scenes, "predcls", head, launcher=tiny.torchrun(), program=program)
    )
    assert run.returncode == 0, run.stderr
    assert tiny.same_weights(tmp_path / "rank_0.pt", tmp_path / "rank_1.pt")
    saved = tiny.saved(tmp_path)["model"]
    assert all(
        saved[f"head.{name}"].any() for name in ("norm.running_mean", "average", "pairs_seen")
    )
    assert torch.equal(saved["head.constant"], torch.tensor([0.1, -torch.inf]))


class NormThenRelu(nn.BatchNorm2d):
    def forward(self, rows):
        return super().forward(rows).relu()


@pytest.mark.parametrize(
    "plain",
    [
        BatchNorm(4),
        nn.BatchNorm2d(4, momentum=None),
        nn.BatchNorm2d(4, affine=False, track_running_stats=False),
        NormThenRelu(4),
    ],
)
def test_synchronised_batch_norm_computes_what_the_plain_one_does(plain, monkeypatch):
    """One real process, and an all-reduce that plays a second one holding the same rows."""
    counts = []
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "all_reduce", lambda values: counts.append(values.mul_(2)))
    rows = torch.randn(3, 4, 2, 2, generator=torch.Generator().manual_seed(0), requires_grad=True)
    synchronised = copy.deepcopy(plain)
    synchronise_batch_norms(synchronised)
    outputs = [plain(torch.cat([rows, rows])), synchronised(rows)]
    gradients = [torch.autograd.grad(output.pow(3).mean(), rows)[0] for output in outputs]
    assert counts[0] == 24
    torch.testing.assert_close(outputs[0][:3], outputs[1])
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(plain.state_dict(), synchronised.state_dict())
    counts.clear()
    torch.testing.assert_close(plain.eval()(rows), synchronised.eval()(rows))
    assert not counts
