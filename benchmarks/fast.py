"""Recall against time for ways to speed up `open-vocab`: python -m benchmarks.fast TRUTH ...

Each variant is timed from file to graph on the same photos, in turns with the yardstick. Its recall
is then measured as in benchmarks/open_vocab.py.
"""

import argparse
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from tabulate import tabulate

import sgg
from benchmarks.open_vocab import EVERYTHING, LEFT_AND_RIGHT
from benchmarks.workloads import WORKLOADS
from benchmarks.yardstick import Yardstick, seconds
from sgg import native
from sgg.inference.predictor import Predictor
from sgg.models.detectors.owl_vit_towers import ImageTower, box_prior
from sgg.ops.cpu_fast.onednn import cpu_has_bfloat16

CPU = torch.device("cpu")
METRICS = ("R@20", "R@50", "mR@50", "mAP50")
ROUNDS, PHOTOS_PER_ROUND = 4, 2
ALLOWED_LOSS = 0.02  # of R@50


@dataclass(frozen=True)
class Variant:
    side: int | None = None  # of a smaller input
    dtype: str = "float32"
    int8: bool = False
    kept: float | None = None  # times the fast setting's tokens; None merges none

    def load(self, names: str) -> Predictor:
        model = sgg.load("open-vocab", device=CPU, names=names, settings={"DTYPE": self.dtype})
        detector = model.pipeline.model.detector
        if self.int8 or self.kept:
            detector.use_fast_setting()
            shipped = detector.owl_vit.calibration
            stages = tuple(
                replace(
                    s, candidates=int(self.kept * s.candidates), merged=int(self.kept * s.merged)
                )
                for s in (shipped.stages if self.kept else ())
            )
            calibration = replace(shipped, stages=stages)
            detector.owl_vit.use_calibration(calibration, low_precision=self.int8)
        if self.side:
            shrink(detector.owl_vit.network, self.side)
        return model


FULL, FAST = "The full setting", "--fast: 8 bits and merging"
VARIANTS = {
    FULL: Variant(),
    "640 pixels": Variant(side=640),
    "512 pixels": Variant(side=512),
    "bfloat16": Variant(dtype="bfloat16"),
    "Merging alone": Variant(kept=1),
    "8 bits alone": Variant(int8=True),
    FAST: Variant(int8=True, kept=1),
    "Half as many tokens kept": Variant(int8=True, kept=0.5),
}


def shrink(tower: ImageTower, side: int) -> None:
    """Make the tower take a smaller input, with interpolated position embeddings."""
    first, rest = tower.position_embedding.split([1, tower.grid**2])
    maps, grid = rest.t().reshape(1, -1, tower.grid, tower.grid), side // tower.patch
    rest = F.interpolate(maps, (grid, grid), mode="bicubic")[0].flatten(1).t()
    tower.position_embedding.data = torch.cat([first, rest])
    tower.side, tower.grid, tower.box_prior = side, grid, box_prior(grid)


def timings(models: dict[str, Predictor], photos: list[Path]) -> tuple[dict[str, float], float]:
    """Return the median seconds of each model for a photo, and those of the yardstick."""
    yardstick, units = Yardstick(CPU, torch.get_num_threads(), warm=False), []
    took: dict[str, list[float]] = {title: [] for title in models}
    for model in models.values():
        model.predict(photos[-1])
    for turn in range(ROUNDS):
        units.append(yardstick())
        for title, model in models.items():
            for photo in photos[turn::ROUNDS][:PHOTOS_PER_ROUND]:
                took[title].append(seconds(partial(model.predict, photo), CPU))
    return {title: median(each) for title, each in took.items()}, median(units)


def plot(points: dict[str, tuple[float, float]], path: Path) -> None:
    figure = Figure(figsize=(8.4, 4.2), layout="constrained")
    axes = figure.subplots()
    floor, limit = points[FULL][1] - ALLOWED_LOSS, WORKLOADS["open-vocab-fast"].target
    for (title, point), marker in zip(points.items(), "osv^DP*X", strict=False):
        axes.scatter(*point, 220 if title == FAST else 55, marker=marker, label=title, zorder=2)
    top = axes.get_ylim()[1] + 0.005
    axes.fill_between([0, limit], floor, top, color="0.92", label="The target")
    axes.set(xlim=(0, None), ylim=(None, top), ylabel="SGDet R@50")
    axes.set_xlabel(f"Yardsticks from file to graph ({native.status().instructions})")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("truth", help="a graph file with photos")
    parser.add_argument("--names", required=True, help="a file with one label a line")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--plot", type=Path, help="an image file to write")
    only.add_argument("--time-only", action="store_true", help="leave out the recall")
    args = parser.parse_args()
    truth = [graph.without_predicates(LEFT_AND_RIGHT) for graph in sgg.read(args.truth)]
    models = {
        title: variant.load(f"@{args.names}")
        for title, variant in VARIANTS.items()
        if variant.dtype == "float32" or cpu_has_bfloat16()
    }
    usual_threads = torch.get_num_threads()
    torch.set_num_threads(args.threads)
    took, unit = timings(models, [graph.image for graph in truth])
    print(f"{native.status()}\n{args.threads} threads. A yardstick took {unit:.2f} s.", flush=True)
    torch.set_num_threads(usual_threads)
    rows = {title: [title, each, each / unit] for title, each in took.items()}
    headers = ["Variant", "Seconds", "Yardsticks"]
    if not args.time_only:
        headers += METRICS
        for title, model in models.items():
            scores = sgg.score(truth, list(model.predict_many(truth, **EVERYTHING)), "sgdet")
            rows[title] += [scores[metric] for metric in METRICS]
    print(tabulate(rows.values(), headers, "github", floatfmt=".3f"))
    if args.plot:
        x, y = headers.index("Yardsticks"), headers.index("R@50")
        plot({title: (row[x], row[y]) for title, row in rows.items()}, args.plot)


if __name__ == "__main__":
    main()
