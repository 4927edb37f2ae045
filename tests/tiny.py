"""A model and a data set small enough to train in a second."""

import json
import os
import sys
from pathlib import Path

import torch

from sgg.cli.main import main
from sgg.config.load import make_config, read_config_file, read_overrides
from sgg.config.schema import HEAD as HEAD
from sgg.testing import harness
from sgg.testing.harness import random_batch as random_batch

ROOT = Path(__file__).parents[1]
PROTOCOLS = {"detector": {"MODEL.RELATION_ON": False}} | harness.PROTOCOLS
TINY = harness.TINY | {
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 4,
    "SOLVER.WARMUP_ITERS": 2,
    "SOLVER.SCHEDULE.TYPE": "WarmupMultiStepLR",
    "SOLVER.LOG_PERIOD": 1,
}


def words(*layers):
    """Return the command line of the tiny model, with `layers` of settings or protocol names."""
    settings = dict(TINY)
    for layer in layers:
        settings |= PROTOCOLS[layer] if isinstance(layer, str) else layer
    pairs = [str(word) for pair in settings.items() for word in pair]
    return ["--config-file", str(ROOT / "configs/scenes_small.yaml"), *pairs]


def config(*layers):
    _, file, *pairs = words(*layers)
    return make_config(read_config_file(file), read_overrides(pairs))


def train(folder, *layers, test=False):
    flags = [] if test else ["--skip-test"]
    return main(["train", *flags, *words(*layers, {"OUTPUT_DIR": folder})])


def command(folder, *layers, launcher=(), program=("-m", "sgg", "train")):
    """Return the words that run `train` in a process of its own."""
    return [sys.executable, *launcher, *program, *words(*layers, {"OUTPUT_DIR": folder})]


def torchrun(processes=2):
    return (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc_per_node={processes}",
    )


def environment(**more):
    return (
        os.environ
        | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
        | more
    )


def saved(path):
    path = Path(path)
    return torch.load(path / "model_final.pth" if path.is_dir() else path, "cpu", weights_only=True)


def same_weights(first, second):
    first, second = saved(first)["model"], saved(second)["model"]
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_records(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
