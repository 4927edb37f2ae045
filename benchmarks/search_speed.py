"""The time of a search in a million graphs, and the memory that building its index takes.

    python -m benchmarks.search_speed GRAPHS [--graphs N] [--folder DIR]    (Linux)

The graphs are drawn at random from GRAPHS, and given random scores. A query's time is its median
over five runs, as a share of one `json.loads` pass over the file. Times are CPU times.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from tabulate import tabulate

import sgg

MOST_TIME = 0.001  # of the pass
MOST_BYTES = 2 * 10**9
QUERIES = (
    "a man riding a horse",
    "a man wearing a shirt",
    "a person wearing a shirt",
    "a man wearing a hat and holding a racket",
    "a woman wearing a shirt and pants",
    "two zebras in a field",
    "a tree",
    "a horse riding a man",
    "a shirt wearing a person",
    "a cat on a bed and a giraffe eating a pizza",
)


def write_graphs(path: Path, source: str, count: int) -> None:
    templates = []
    for graph in sgg.read(source):
        record = graph.to_dict() | {"id": "<id>"}
        for row in (rows := record["objects"] + record["relations"]):
            row["score"] = "<score>"
        text = json.dumps(record, separators=(",", ":")).replace("%", "%%")
        templates.append((text.replace("<id>", "%d").replace('"<score>"', "0.%d"), len(rows)))
    draw = np.random.default_rng(0)
    with path.open("w", encoding="utf-8") as file:
        for number, chosen in enumerate(draw.integers(len(templates), size=count).tolist()):
            template, rows = templates[chosen]
            print(template % (number, *draw.integers(1000, 10000, rows).tolist()), file=file)


def json_pass(path: Path) -> None:
    with path.open(encoding="utf-8") as file:
        for line in file:
            json.loads(line)


def cpu_seconds(job: partial, repeat: int = 1) -> float:
    return statistics.median(timeit.repeat(job, timer=time.process_time, repeat=repeat, number=1))


def measure(folder: Path, source: str, count: int) -> bool:
    os.environ["SGG_CACHE_DIR"] = str(folder / "cache")
    if not (path := folder / f"{count}.jsonl").exists():
        write_graphs(path, source, count)
    command = [sys.executable, "-m", "sgg", "search", str(path), QUERIES[0]]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    stored = max(each.stat().st_size for each in folder.glob("cache/search/*"))
    whole = cpu_seconds(partial(json_pass, path))
    print(f"{count:,} graphs, {path.stat().st_size / 1e9:.2f} GB. One pass: {whole:.1f} s.")
    print(
        f"The first search: {usage.ru_utime + usage.ru_stime:.0f} s and "
        f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB of memory, for an index of {stored / 1e9:.2f} GB."
    )
    print(f"Opening it: {cpu_seconds(partial(sgg.open_index, path)):.2f} s.")
    index, rows = sgg.open_index(path), []
    for query in QUERIES:
        seconds = cpu_seconds(partial(sgg.search, index, query), 5)
        exact = sum(hit["exact"] for hit in sgg.search(index, query))
        rows.append((query, exact, 1000 * seconds, seconds / whole))
    headers = "Query", "Exact, of 20", "ms", "Share of the pass"
    print(tabulate(rows, headers, floatfmt=("", "", ".1f", ".5f")))
    return max(row[-1] for row in rows) < MOST_TIME and usage.ru_maxrss * 1024 < MOST_BYTES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", metavar="GRAPHS")
    parser.add_argument("--graphs", type=int, default=10**6)
    parser.add_argument("--folder", type=Path, help="keeps the file and its index for another run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        return 0 if measure(args.folder or Path(temporary), args.source, args.graphs) else 1


if __name__ == "__main__":
    sys.exit(main())
