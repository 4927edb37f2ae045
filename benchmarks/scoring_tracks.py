"""How the CPU time of `sgg score --protocol tracking` grows with a video's frames.

    python -m benchmarks.scoring_tracks [--frames 1000] [--repeats 2]

Each time is the least of the repeats, includes reading both files, and leaves out starting Python.
The benchmark fails if ten times the frames take over 15 times as long.
"""

import argparse
import logging
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tabulate import tabulate

import sgg
from benchmarks.growth import MAX_RATIO

PEOPLE = 10  # in each frame
# The format, and how many frames a true track and a predicted one last.
VIDEOS = {
    "MOTChallenge's text": ("mot", 50, 37),
    "MOTChallenge's text, a new id for every box": ("mot", 50, 1),
    "Graph files with events": ("graphs", 50, 37),
}


def video(frames: int, life: int, seed: int) -> Iterator[sgg.SceneGraph]:
    """Yield a row of people, each of whom overlaps the next and holds them every other second."""
    random, places = np.random.default_rng(seed), np.arange(PEOPLE)
    boxes = np.array([0, 0, 60, 150]) + np.outer(places, [15, 0, 15, 0])
    for frame in range(frames):
        holders = np.flatnonzero((frame + 7 * places[:-1] + 3 * seed) // 25 % 2)
        yield sgg.SceneGraph(
            id=str(frame),
            frame=frame,
            time=frame / 25,
            object_ids=(frame + 5 * places) // life * PEOPLE + places,
            labels=["person"] * PEOPLE,
            boxes=boxes + random.normal(0, 3, boxes.shape).round(1),
            pairs=np.c_[holders, holders + 1],
            predicates=["holding"] * len(holders),
        )


def cpu_seconds(frames: int, repeats: int, to: str, *lives: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("truth", "found")]
        for seed, (path, life) in enumerate(zip(paths, lives, strict=True)):
            sgg.write(path, video(frames, life, seed), to=to)
        timer = timeit.Timer(
            lambda: sgg.score(*paths, "tracking"), "gc.enable()", time.process_time
        )
        return min(timer.repeat(repeats, 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    logging.disable(logging.WARNING)  # that the text files have no place for relations
    rows = []
    for name, job in VIDEOS.items():
        cpu_seconds(2, 1, *job)  # imports all that scoring needs
        small, large = (cpu_seconds(n * args.frames, args.repeats, *job) for n in (1, 10))
        rows.append([name, small, large, large / small])
    header = ["", f"{args.frames:,} frames, s", f"{10 * args.frames:,} frames, s", "multiple"]
    print(tabulate(rows, header, "github", floatfmt=".2f"))
    return int(max(row[-1] for row in rows) > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
