"""Saves the losses and gradients of the sharded layers on one, two and three processes."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from sgg.engine.step import TrainStep
from sgg.models.reid.memory import ExemplarMemory
from sgg.models.reid.partial_fc import PartialFC
from sgg.models.reid.sharded_rows import gather_rows
from sgg.runtime.devices import Precision
from sgg.runtime.world import DistContext

WIDTH, SCALE, MARGIN = 16, 64, 0.4
# The kind of layer, and its rows. With two, a third process holds none.
CASES = [("cosface", 11), ("arcface", 11), ("cosface", 2), ("memory", 11), ("memory", 2)]


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def inputs(rows):
    """Return a batch of six points, their targets, and the weights that embed them."""
    return drawn(6, WIDTH), torch.tensor([0, 10, 3, 3, 7, 4]) % rows, drawn(WIDTH, WIDTH)


def partial_fc(rows, world, rate=1.0, *, angular=False):
    options = {"scale": SCALE, "margin": MARGIN, "angular": angular}
    return PartialFC(rows, WIDTH, world, seed=0, sample_rate=rate, **options)


def filled_memory(rows, world):
    options = {"momentum_per_epoch": 0.01, "neighbours": 6, "neighbours_from": 5}
    memory = ExemplarMemory(rows, WIDTH, world, temperature=0.05, **options)
    memory.rows = nn.functional.normalize(drawn(rows, WIDTH))[memory.ids]
    return memory


class Model(nn.Module):
    def __init__(self, kind, rows, world):
        super().__init__()
        self.points, self.targets, weights = inputs(rows)
        self.world, self.weights = world, nn.Parameter(weights)
        self.epoch = (7,) if kind == "memory" else ()
        self.layer = (
            filled_memory(rows, world)
            if kind == "memory"
            else partial_fc(rows, world, angular=kind == "arcface")
        )

    def forward(self, _):
        own = self.points.chunk(self.world.size)[self.world.rank] @ self.weights
        return {"loss": self.layer(gather_rows(own, self.world), self.targets, *self.epoch)}


def one_step(kind, rows, world):
    model, seen = Model(kind, rows, world), {}
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_pre_hook(
        lambda *_: seen.update({name: t.grad.clone() for name, t in model.named_parameters()})
    )
    step = TrainStep(model, optimizer, Precision(torch.device("cpu"), torch.float32), world, 0)
    return step([None], 0.0).losses | seen | dict(model.layer.named_buffers())


def run(folder, rank, size):
    store = dist.FileStore(str(folder / f"store{size}"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    results = {case: one_step(*case, DistContext(rank, size)) for case in CASES}
    torch.save(results, folder / f"{rank}of{size}.pth")
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # imports much, once and not in each process
    for size in (1, 2, 3):
        children = [os.fork() or run(Path(sys.argv[1]), rank, size) for rank in range(size)]
        assert not any(os.waitpid(child, 0)[1] for child in children)
