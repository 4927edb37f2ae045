"""Times testing, training and predicting in yardsticks: python -m benchmarks.speed [JOB ...]

A yardstick is one forward pass of torchvision's ResNeXt-101 FPN on 608 x 1024 pixels. Each job
runs in a process of its own, for its peak memory, and takes turns with the yardstick, so that
other load on the machine falls on both. It reads /proc, so it runs on Linux only.
"""

import argparse
import multiprocessing
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from tabulate import tabulate
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import start_up
from benchmarks.workloads import WORKLOADS, Job, write_inputs
from benchmarks.yardstick import Yardstick, seconds
from sgg import native
from sgg.ops.cpu_fast.dense import FixedLinear
from sgg.ops.cpu_fast.onednn import cpu_has_bfloat16

WARM_UPS = 2
START_UP = "start-up"
JOBS = (*WORKLOADS, START_UP)


def stage_seconds(job: Job, device: torch.device) -> dict[str, float]:
    """A run of its own, since on a GPU the waits around each stage slow it down."""
    spent: Counter[str] = Counter()

    def timed(stage: str, method: Callable) -> Callable:
        def call(*arguments, **options):
            results = []
            spent[stage] += seconds(lambda: results.append(method(*arguments, **options)), device)
            return results[0]

        return call

    with ExitStack() as stack:
        for stage, methods in job.stages.items():
            for owner, name in methods:
                stack.enter_context(patch.object(owner, name, timed(stage, getattr(owner, name))))
        total = seconds(job.run, device)
    return {**spent, "rest": total - spent.total()}


def operations(job: Job) -> int:
    """Count those of products and convolutions, where a multiply-add is two."""

    def of_layer(weight_at: int) -> Callable[..., int]:
        def count(*shapes, out_shape, **_):
            return 2 * out_shape.numel() * shapes[weight_at][1:].numel()

        return count

    def of_lstm(rows, from_input, from_state, *_, **__):
        return 2 * rows[:-1].numel() * (from_input.numel() + from_state.numel())

    def of_winograd(maps, weights, *_, **__):
        return 2 * maps[0] * -(-maps[2] // 4) * -(-maps[3] // 4) * weights.numel()

    def of_pointwise(result, maps, *_, **__):
        return 2 * result.numel() * maps[1]

    def of_attention(queries, *_, **__):
        return 4 * queries[0] * queries.numel()

    onednn = torch.ops.mkldnn
    rules = {
        onednn._linear_pointwise: of_layer(1),
        onednn._convolution_pointwise: of_layer(1),
        onednn._convolution_pointwise_: of_layer(2),
        torch.ops.sgg.attention: of_attention,
        torch.ops.sgg.int8_linear: of_layer(1),
        torch.ops.sgg.pointwise: of_pointwise,
        torch.ops.sgg.winograd: of_winograd,
        torch.ops.aten.mkldnn_rnn_layer: of_lstm,
    }
    with FlopCounterMode(display=False, custom_mapping=rules) as counter:
        job.run()
    return counter.get_total_flops()


@cache
def peak_rate(device: torch.device, dtype: str) -> float:
    """Return the operations a second of the best of several large matrix products."""
    side = 2048 if device.type == "cpu" else 8192
    rows = torch.randn(side, side, device=device)
    layer = FixedLinear.of(rows, None, getattr(torch, dtype))
    rows = rows.to(layer.weight.dtype)
    return 2 * side**3 / min(seconds(lambda: layer(rows), device) for _ in range(12))


def serve(
    name: str, folder: Path, device: torch.device, dtype: str, threads: int, parent: Connection
) -> None:
    torch.set_num_threads(threads)
    job = WORKLOADS[name].start(folder, device, dtype)
    remarks = [job.run() for _ in range(WARM_UPS)]
    parent.send(remarks[-1])
    while parent.recv():
        parent.send(seconds(job.run, device) / job.photos)
    resident = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    memory = int(resident[1]) * 1024 if device.type == "cpu" else torch.cuda.max_memory_allocated()
    parent.send((memory, stage_seconds(job, device), operations(job) / job.photos))


def measure(
    name: str, folder: Path, yardsticks: list[Yardstick], options: argparse.Namespace
) -> tuple[list[object], dict[str, object]]:
    workload, device = WORKLOADS[name], options.device
    dtype = options.half if workload.halved else "float32"
    spawning = multiprocessing.get_context("spawn")
    child, parent = spawning.Pipe()
    process = spawning.Process(
        target=serve, args=(name, folder, device, dtype, options.threads, parent)
    )
    process.start()
    parent.close()
    remark, rounds = child.recv(), []
    for _ in range(options.repeats):
        units = [yardstick() for yardstick in yardsticks]
        child.send(True)
        rounds.append((child.recv(), *units))
    child.send(False)
    memory, stages, count = child.recv()
    process.join()
    took, unit, warm_unit = map(median, zip(*rounds, strict=True))
    on_cpu = device.type == "cpu"
    title = f"{workload.title}, {dtype}"
    row = [f"{title} ({remark})", workload.original if on_cpu else None, took / unit]
    row += [workload.target if on_cpu else None, took / warm_unit]
    row += [round(1000 * each) for each in (took, unit, warm_unit)]
    row += [round(count / 1e9), f"{count / took / peak_rate(device, dtype):.0%}", memory / 1e9]
    return row, {"Stages, ms": title} | {stage: round(1000 * t) for stage, t in stages.items()}


def print_workloads(jobs: list[str], folder: Path, options: argparse.Namespace) -> None:
    device = options.device
    yardsticks = [Yardstick(device, options.threads, warm=warm) for warm in (False, True)]
    print(native.status())
    print(f"{device}, {options.threads} threads, torch {torch.__version__}. Measured peak:", end="")
    for dtype in dict.fromkeys(("float32", options.half)):
        print(f" {peak_rate(device, dtype) / 1e9:,.0f} GFLOP/s in {dtype}.", end="", flush=True)
    rows, stages = zip(*(measure(name, folder, yardsticks, options) for name in jobs), strict=True)
    headers = ["Work", "The original (recorded)", "Yardsticks", "Target", "Warm yardsticks"]
    headers += ["ms", "Yardstick, ms", "Warm, ms", "GFLOP", "Of peak", "Peak GB"]
    print("\n", tabulate(rows, headers, "github", floatfmt=".2f"), sep="\n")
    print("", tabulate(stages, "keys", "github"), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--half", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a folder for the 1.5 GB of weights")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}")
    torch.set_num_threads(options.threads)
    device = options.device
    jobs = options.jobs or [name for name in JOBS if name != "batches" or device.type != "cpu"]
    if device.type == "cpu" and not cpu_has_bfloat16():
        print("This CPU has no bfloat16, so tde-half is left out, and the rest run in float32.")
        jobs, options.half = [name for name in jobs if name != "tde-half"], "float32"
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_inputs(options.keep or Path(scratch))
        if workloads := [name for name in jobs if name != START_UP]:
            print_workloads(workloads, folder, options)
        if START_UP in jobs:
            rows = start_up.measure(folder, str(device), options.repeats)
            print("", tabulate(rows, start_up.HEADERS, "github", floatfmt=".2f"), sep="\n")


if __name__ == "__main__":
    main()
