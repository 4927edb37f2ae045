"""Time and peak memory over ten times the photos, and ten times the pairs. It runs on Linux.

python -m benchmarks.scaling MODEL [--keep FOLDER]

MODEL is an SGDet model of the drawn scenes, such as output/demo/motifs. The pairs go through the
published X-101 architecture, whose features take a quarter of a megabyte each.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from tabulate import tabulate

import sgg
from benchmarks.workloads import CONFIG, annotated, write_inputs
from sgg.data.synthetic import draw_scene

PHOTOS = (1, 200, 2000)  # the first is start-up alone
OBJECTS = (2, 40, 126)


def measure(words: Sequence[object]) -> tuple[float, float]:
    """Return the command's seconds and peak megabytes."""
    silenced = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    command, start = [sys.executable, "-m", "sgg", *map(str, words)], time.perf_counter()
    child = os.posix_spawn(sys.executable, command, os.environ, file_actions=silenced)
    _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def compare(title: str, words_for: Callable[[int], list[object]], sizes: Sequence[int]) -> list:
    measure(words_for(sizes[0]))  # so that the files are in memory
    (start_up, _), (few, small), (many, large) = (measure(words_for(size)) for size in sizes)
    return [title, few - start_up, (many - start_up) / (few - start_up), small, large / small]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--keep", type=Path, help="a folder for the 1.5 GB of weights")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        inputs = write_inputs(options.keep or folder)
        scenes = [
            draw_scene(folder / f"scene{number}.jpg", np.random.default_rng(number))
            for number in range(PHOTOS[-1])
        ]

        def data(graphs: list[sgg.SceneGraph]) -> Path:
            sgg.write(folder / "data.jsonl", graphs)
            return folder / "data.jsonl"

        def output() -> list[object]:
            return ["--out", Path(tempfile.mkdtemp(dir=folder), "out.jsonl")]

        def predict(count: int) -> list[object]:
            return ["predict", data(scenes[:count]), "--model", options.model, *output()]

        def test(count: int) -> list[object]:
            tested = ["DATASETS.TEST", data(scenes[:count])]
            return ["test", "--model", options.model, *output(), *tested]

        def relate(count: int) -> list[object]:
            model = ["--model", inputs / "weights.pth", "--config-file", CONFIG]
            return ["predict", "--boxes", data([annotated(inputs, 0, count)]), *model, *output()]

        few, many = (f"{count * (count - 1):,}" for count in OBJECTS[1:])
        rows = [
            compare("`sgg predict`, {1:,} and {2:,} photos".format(*PHOTOS), predict, PHOTOS),
            compare("`sgg test`, {1:,} and {2:,} photos".format(*PHOTOS), test, PHOTOS),
            compare(f"`sgg predict --boxes`, {few} and {many} pairs", relate, OBJECTS),
        ]
    headers = ["Work", "Seconds, fewer", "Time ratio", "Peak MB, fewer", "Memory ratio"]
    print(tabulate(rows, headers, "github", floatfmt=("", ".1f", ".1f", ".0f", ".3f")))


if __name__ == "__main__":
    main()
