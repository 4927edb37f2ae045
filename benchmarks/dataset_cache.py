"""Opens a data set of Visual Genome's size from its JSON and from the cache, then loads from it.

python benchmarks/dataset_cache.py    (Linux: memory is read from /proc)
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from sgg.formats.api import read
from sgg.formats.table import GraphTable
from sgg.formats.vocabulary_file import vg150

WORKERS = 4
MOST_TIME = 0.03  # of parsing
MOST_MEGABYTES = 100  # for each worker

Result = TypeVar("Result")


def write_scene_graphs(path: Path, images: int) -> None:
    """GQA's layout, with VG150's means: 10.6 boxes and 5.8 relations an image."""
    draw, known = np.random.default_rng(0), vg150()
    with path.open("w", encoding="utf-8") as file:
        for image in range(images):
            count = 1 + draw.poisson(9.6)
            objects: dict[str, dict[str, Any]] = {
                str(key): {
                    "name": known.objects[x % 150],
                    **{"x": x, "y": y, "w": w, "h": h},
                    "attributes": [known.attributes[y % 200]][: w % 2],
                    "relations": [],
                }
                for key, (x, y, w, h) in enumerate(draw.integers(2, 250, (count, 4)).tolist())
            }
            for subject, target, number in draw.integers(
                0, 50 * count, (draw.poisson(5.8), 3)
            ).tolist():
                relation = {"name": known.predicates[number % 50], "object": str(target % count)}
                objects[str(subject % count)]["relations"].append(relation)
            entry = json.dumps({"width": 500, "height": 500, "objects": objects})
            file.write(f'{"," if image else "{"}"{image}": {entry}')
        file.write("}")


def cpu_seconds(job: Callable[[], Result]) -> tuple[float, Result]:
    start = time.process_time()
    result = job()
    return time.process_time() - start, result


def own_megabytes() -> float:
    """Memory that is this process's alone: all but the mapped files, which the system shares."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Anonymous:")) / 1024


def visit_share(table: GraphTable, worker: int) -> float:
    for position in np.random.default_rng(0).permutation(len(table))[worker::WORKERS]:
        table[position]
    return own_megabytes()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=108_000)
    images = parser.parse_args().images
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SGG_CACHE_DIR"] = f"{folder}/cache"
        path = Path(folder, "data", "sceneGraphs.json")
        path.parent.mkdir()
        write_scene_graphs(path, images)

        def opened() -> GraphTable:
            return read(path, split="train").table(sized=True)

        decoding = cpu_seconds(lambda: len(json.loads(path.read_bytes())))[0]
        first = cpu_seconds(opened)[0]
        again, table = cpu_seconds(opened)
        with multiprocessing.get_context("spawn").Pool(WORKERS, maxtasksperchild=1) as pool:
            own = max(pool.starmap(visit_share, [(table, n) for n in range(WORKERS)], chunksize=1))
        cached = sum(file.stat().st_size for file in Path(folder, "cache").rglob("*.npy"))
        print(f"{len(table):,} images, {table.counts('boxes').sum():,} boxes")
        print(f"JSON {path.stat().st_size / 2**20:.0f} MB, cache {cached / 2**20:.0f} MB")
    print(f"CPU time: json.loads {decoding:.2f} s, first open {first:.2f} s, cached {again:.4f} s")
    print(f"cached open: {again / decoding:.2%} of json.loads (target: under {MOST_TIME:.0%})")
    print(f"a worker's own memory, Python included: {own:.0f} MB (target: under {MOST_MEGABYTES})")
    return 0 if again < MOST_TIME * decoding and own < MOST_MEGABYTES else 1


if __name__ == "__main__":
    sys.exit(main())
