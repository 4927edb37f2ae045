"""`sgg train` with a fault: SABOTAGE is "KIND:COUNT", which strikes at that call in a process."""

import os
import signal
import sys
import time
from itertools import count
from pathlib import Path

import torch

from sgg.cli.main import main
from sgg.engine.step import TrainStep
from sgg.engine.trainer import Trainer
from sgg.tasks.scene_graph.eval_loop import EvalLoop


def strike_before(owner, name, call, action):
    method, calls = getattr(owner, name), count(1)

    def wrapped(*arguments, **options):
        if next(calls) == call:
            action(*arguments)
        return method(*arguments, **options)

    setattr(owner, name, wrapped)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_mid_save(content, file):
    file.write(b"PK" + bytes(5000))
    file.flush()
    die()


def fail(*_):
    raise ValueError("the real cause")


def keep_each_ranks_weights():
    run = Trainer.run

    def run_and_keep(trainer):
        run(trainer)
        path = Path(trainer.task.config.OUTPUT_DIR, f"rank_{os.environ['RANK']}.pt")
        torch.save({"model": trainer.train_step.model.state_dict()}, path)

    Trainer.run = run_and_keep


FAULTS = {
    "step": (TrainStep, "__call__", die),
    "validation": (EvalLoop, "score", die),
    "save": (torch, "save", die_in_mid_save),
    "rename": (Path, "replace", die),
    "error": (TrainStep, "__call__", fail),
    "slow": (EvalLoop, "score", lambda *_: time.sleep(float(os.environ["SLEEP"]))),
}

if __name__ == "__main__":
    if "RANK" in os.environ:
        keep_each_ranks_weights()
    if os.environ.get("SABOTAGE") and os.environ.get("RANK", "1") == "1":
        kind, call = os.environ["SABOTAGE"].split(":")
        owner, name, action = FAULTS[kind]
        strike_before(owner, name, int(call), action)
    sys.exit(main(["train", *sys.argv[1:]]))
