"""How fast and how small `sgg score` is, against json.loads merely parsing the same two files.

    python -m benchmarks.scoring [--images 26446] [--repeats 3]
    python -m benchmarks.scoring --growth [--repeats 3]
    python -m benchmarks.scoring --coverage TRIALS [--images 200] [--rules vg150]

Each figure is the least CPU time of a fresh process, which includes starting Python. --coverage
instead counts how often the 95% interval between two equally good models holds zero.
--growth gives the CPU time of each command at ten times the names, objects an image or images, as
a multiple. It leaves out starting Python, which would hide the growth, and fails above 15.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

import sgg
from benchmarks import growth
from sgg.formats.vocabulary_file import vg150
from tests.evaluation.simulation import World, coverage

PARSE = """
import json, sys
for path in sys.argv[1:]:
    with open(path, encoding="utf-8") as file:
        for line in file:
            json.loads(line)
"""


def write_files(folder: Path, images: int) -> list[str]:
    """Write a truth, and SGDet output of 80 objects and 300 triplets an image, in no order."""
    world = World(vg150(), seed=0)
    truths = [world.truth(number) for number in range(images)]
    paths = [folder / f"truth-{images}.jsonl", folder / f"sgdet-{images}.jsonl"]
    sgg.write(paths[0], truths)
    shuffled = (truths[number] for number in world.random.permutation(images))
    sgg.write(paths[1], (world.prediction(truth, objects=80, triplets=300) for truth in shuffled))
    return [str(path) for path in paths]


def measure(arguments: list[str]) -> tuple[float, float]:
    """Return the CPU seconds and the peak megabytes of a Python process.

    The peak is never below this process's own, which a child inherits.
    """
    quiet = subprocess.DEVNULL
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    child = subprocess.Popen(
        [sys.executable, *arguments], stdout=quiet, stderr=quiet, env=environment
    )
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def scoring(files: list[str], *options: str) -> list[str]:
    return ["-m", "sgg", "score", *files, "--protocol=sgdet", "--vocabulary=vg150", *options]


def race(images: int, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        whole, tenth, one = (write_files(Path(folder), n) for n in (images, images // 10, 1))
        print(f"{images:,} images, {sum(Path(p).stat().st_size for p in whole) / 1e6:.0f} MB")
        jobs = {
            "json.loads, keeping nothing": ["-c", PARSE, *whole],
            "sgg score --no-map": scoring(whole, "--no-map"),
            "sgg score": scoring(whole),
            "sgg score --no-map, a tenth": scoring(tenth, "--no-map"),
            "sgg score --no-map, one image": scoring(one, "--no-map"),
        }
        # Taking turns, so that a busy spell of the machine falls on all alike.
        rounds = [[measure(job) for job in jobs.values()] for _ in range(repeats)]
    best = [min(runs) for runs in zip(*rounds, strict=True)]
    rows = [
        (name, time, time / best[0][0], peak) for name, (time, peak) in zip(jobs, best, strict=True)
    ]
    print(tabulate(rows, ["job", "CPU s", "ratio", "peak MB"], floatfmt=("", ".2f", ".2f", ".0f")))
    _, full, _, part, start = (time for time, _ in best)
    print(f"A tenth takes {(part - start) / (full - start):.3f} of the time, start-up aside.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--growth", action="store_true")
    parser.add_argument("--coverage", type=int, metavar="TRIALS")
    parser.add_argument("--rules", default="vg150")
    args = parser.parse_args()
    if args.growth:
        sys.exit(growth.report(args.repeats))
    elif args.coverage:
        shares = coverage(args.coverage, args.images or 200, predicates=50, rules=args.rules)
        print(tabulate(shares.items(), ["metric", "holds zero"], floatfmt=".3f"))
    else:
        race(args.images or 26_446, args.repeats)


if __name__ == "__main__":
    main()
