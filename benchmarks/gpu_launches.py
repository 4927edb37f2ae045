"""Counts a job's ops and waits on the simulated GPU: python -m benchmarks.gpu_launches JOB ...

The jobs are those of the speed benchmark. Each is counted in its second run, because the first
checks the kernels and folds the norms into the weights.
"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from tabulate import tabulate

from benchmarks.workloads import WORKLOADS, write_inputs
from sgg.ops import dispatch
from tests.gpu import simulator


def measure(name: str, folder: Path, dtype: str, lines: int) -> list[object]:
    job = WORKLOADS[name].start(folder, simulator.CUDA, dtype)
    row: list[object] = [f"{WORKLOADS[name].title} ({job.run()})"]
    for kernels in (nullcontext(), patch.object(dispatch, "_passes_self_check", lambda _: False)):
        with kernels, simulator.counting() as counts:
            job.run()
        row += [counts.ops.total(), counts.waits.total()]
        for title, counter in (("ops", counts.ops), ("waits", counts.waits)):
            for (line, op), count in counter.most_common(lines):
                print(f"{name}: {count} {title} of {op} at {line}")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="JOB", help=", ".join(WORKLOADS))
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--lines", type=int, default=0, help="list so many of the busiest lines")
    parser.add_argument("--keep", type=Path, help="a folder for the 1.5 GB of weights")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(WORKLOADS):
        parser.error(f"there is no job {unknown.pop()}")
    if reason := simulator.why_unavailable():
        parser.error(reason)
    simulator.install()
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_inputs(options.keep or Path(scratch))
        rows = [measure(name, folder, options.dtype, options.lines) for name in options.jobs]
    headers = ["Work", "Ops", "Waits", "Ops, fallback", "Waits, fallback"]
    print(tabulate(rows, headers, "github", intfmt=","))


if __name__ == "__main__":
    main()
