"""Recall against mean recall: what each head and method gives of one for the other."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from sgg.visualize.lettering import one_line
from sgg.visualize.plotting import saved_figure

_MARKERS = "os^DvP*X<>"


class TradeOffPoint(NamedTuple):
    head: str
    method: str
    recalls: Sequence[float]  # one for each seed
    mean_recalls: Sequence[float]


def plot_recall_trade(panels: Mapping[str, Sequence[TradeOffPoint]], k: int, path: Path) -> None:
    """A head has a colour and a method a shape. Bars are a standard deviation over the seeds."""
    points = [point for members in panels.values() for point in members]
    colours = dict(zip(dict.fromkeys(p.head for p in points), cycle(f"C{n}" for n in range(10))))
    markers = dict(zip(dict.fromkeys(p.method for p in points), cycle(_MARKERS)))
    with saved_figure(path, 4.2 * len(panels) + 2.2, 4) as figure:
        for column, (title, members) in enumerate(panels.items(), start=1):
            axes = figure.add_subplot(1, len(panels), column, title=title)
            axes.set(xlabel=f"Recall, R@{k} (%)", ylabel=f"Mean recall, mR@{k} (%)")
            axes.grid(alpha=0.3)
            axes.margins(0.08)
            for point in members:
                both = 100 * np.array([point.recalls, point.mean_recalls])
                across, up = both.std(1, ddof=1) if both.shape[1] > 1 else (None, None)
                (x, y), colour, marker = both.mean(1), colours[point.head], markers[point.method]
                axes.errorbar(x, y, up, across, marker, color=colour, elinewidth=1, alpha=0.85)
        keys: list[tuple[str, Artist]] = [(name, Patch(color=c)) for name, c in colours.items()]
        for name, marker in markers.items() if len(markers) > 1 else ():
            sample = Line2D([], [], color="0.35", marker=marker, linestyle="")
            keys.append(("no debiasing" if name == "none" else name, sample))
        labels, samples = [one_line(name, 32) for name, _ in keys], [each for _, each in keys]
        bars = "Bars: ± SD over seeds" if any(len(p.recalls) > 1 for p in points) else None
        figure.legend(samples, labels, title=bars, loc="outside right upper", frameon=False)
