"""A training step of Partial-FC with a million identities, dense and sampled. It runs on Linux.

python -m benchmarks.partial_fc [--identities N] [--processes 1 2] [--steps N]

The step is the trainer's own, with SGD and clipping. A linear layer stands in for the backbone.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import Tensor, nn

from sgg.engine.step import TrainStep
from sgg.models.reid.partial_fc import PartialFC
from sgg.models.reid.sharded_rows import gather_rows
from sgg.ops.permutation import seeded
from sgg.runtime.devices import Precision
from sgg.runtime.world import DistContext

WIDTH, BATCH, RATES = 512, 48, (1.0, 0.1)


class Head(nn.Module):
    def __init__(self, identities: int, rate: float, world: DistContext) -> None:
        super().__init__()
        self.world, self.embed = world, nn.Linear(WIDTH, WIDTH)
        options = {"seed": 0, "scale": 64, "margin": 0.4, "angular": False}
        self.classifier = PartialFC(identities, WIDTH, world, sample_rate=rate, **options)

    def forward(self, identities: Tensor) -> dict[str, Tensor]:
        own = self.embed(torch.randn(BATCH // self.world.size, WIDTH))
        return {"loss_id": self.classifier(gather_rows(own, self.world), identities)}


def work(rank: int, size: int, rate: float, options: argparse.Namespace, folder: Path) -> None:
    """Save this process's seconds and CPU seconds for a step, and its peak gigabytes."""
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    world = DistContext(rank, size)
    model = Head(options.identities, rate, world)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4, fused=True)
    model.classifier.update_sampled_only(optimizer)
    step = TrainStep(model, optimizer, Precision(torch.device("cpu"), torch.float32), world, 5)
    times = []
    for number in range(options.steps + 1):
        identities = torch.randint(options.identities, (BATCH,), generator=seeded(number))
        wall, cpu = time.perf_counter(), time.process_time()
        assert not step([identities], 0.05).non_finite
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    torch.save([*map(median, zip(*times[1:], strict=True)), peak], folder / f"{rank}.pth")
    dist.destroy_process_group()


def measure(size: int, rate: float, options: argparse.Namespace) -> list[float]:
    """Return the highest of each figure over the processes."""
    with tempfile.TemporaryDirectory() as name:
        torch.multiprocessing.spawn(work, (size, rate, options, Path(name)), size)
        return [*map(max, zip(*map(torch.load, Path(name).glob("*.pth")), strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--identities", type=int, default=1_000_000)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--steps", type=int, default=3, help="timed ones, after the first")
    options, rows = parser.parse_args(), []
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for size in options.processes:
        dense, sampled = (measure(size, rate, options) for rate in RATES)
        ratios = [second / first for first, second in zip(dense, sampled, strict=True)]
        rows += [[size, "dense", *dense], [size, "a tenth", *sampled], [size, "ratio", *ratios]]
    headers = ["Processes", "Centres", "Seconds", "CPU seconds", "Peak GB"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
