"""Plots of class frequencies, recall against mean recall, and training."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import NullFormatter

from sgg.io.atomic import atomic_path
from sgg.structures.errors import OutputError
from sgg.visualize.shapes import missing_glyphs_allowed, one_line

# Text stays text, a "$" in a name starts no formula, and the same numbers give the same SVG.
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "sgg",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@contextmanager
def plot_style() -> Iterator[None]:
    """Apply the plots' matplotlib style within the block."""
    with matplotlib.style.context(["default", _STYLE]), missing_glyphs_allowed():
        yield


@contextmanager
def saved_figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of that many inches, and save it in the format of the path's suffix."""
    with plot_style():
        yield (figure := Figure(figsize=(width, height), layout="constrained"))
        with atomic_path(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=150)


_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_NAMED = 60  # more names than this do not fit along the axis
_COLOUR = "#3b6ea5"


def plot_long_tails(path: Path, counts: Mapping[str, Mapping[str, int]]) -> None:
    """Save a panel of class frequencies for each entry of `counts`, which come commonest first."""
    if path.suffix.lower() not in _SUFFIXES:
        raise OutputError(f"{path}: a plot's name must end in one of {', '.join(_SUFFIXES)}.")
    with saved_figure(path, 11, 3.8 * len(counts)) as figure:
        panels = figure.subplots(len(counts), squeeze=False)[:, 0]
        for axes, (kind, counted) in zip(panels, counts.items(), strict=True):
            _panel(axes, kind, counted)


def _panel(axes: Axes, kind: str, counts: Mapping[str, int]) -> None:
    if not counts:
        axes.set_title(f"No {kind}", loc="left")
        return
    values = list(counts.values())
    ranks = range(1, len(values) + 1)
    head = -(-len(values) // 10)
    share = f"the commonest {head:,} make up {sum(values[:head]) / sum(values):.0%}"
    axes.set_title(f"{len(values):,} {kind}: {share} of {sum(values):,} uses", loc="left")
    step = -(-len(values) // _MAX_NAMED)
    if step == 1:
        axes.bar(ranks, values, color=_COLOUR)
    else:
        axes.stairs(values, np.arange(len(values) + 1) + 0.5, fill=True, color=_COLOUR)
        axes.set_xlabel(f"by rank; one name in {step:,} is shown")
    axes.set_xticks(ranks[::step], [one_line(name, 20) for name in list(counts)[::step]])
    axes.tick_params("x", labelsize=8, labelrotation=90)
    axes.set(yscale="log", ylim=(0.7, max(10, 1.3 * values[0])), xlim=(0, len(values) + 1))
    axes.set_ylabel("uses (log scale)")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="y", alpha=0.3)


_MARKERS = "os^DvP*X<>"


class TradeOffPoint(NamedTuple):
    head: str
    method: str
    recalls: Sequence[float]  # one for each seed
    mean_recalls: Sequence[float]


def plot_recall_trade(panels: Mapping[str, Sequence[TradeOffPoint]], k: int, path: Path) -> None:
    """Save a plot of mean recall against recall.

    A head has a colour and a method a shape. Bars are a standard deviation over the seeds.
    """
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


_NOT_LOSSES = {"phase", "step", "time", "data", "grad_norm", "lr", "skipped"}
_PLOTTED_METRICS = ("R@20", "R@100", "mR@20", "mR@100", "mAP50")


def plot_training(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Save the loss and validation curves. `rows` are the lines of a run's `metrics.jsonl`."""
    train, val = ([row for row in rows if row["phase"] == phase] for phase in ("train", "val"))
    metrics = _curve_names(val)
    metrics = [name for name in _PLOTTED_METRICS if name in metrics] or metrics
    panels = [("Training losses", train, _curve_names(train)), ("Validation", val, metrics)]
    panels = [panel for panel in panels if panel[1]]
    with saved_figure(path, 5.5 * len(panels), 4) as figure:
        for column, (title, phase, names) in enumerate(panels, start=1):
            axes = figure.add_subplot(1, len(panels), column, title=title, xlabel="step")
            for name in names:
                if points := [(row["step"], row[name]) for row in phase if name in row]:
                    axes.plot(*zip(*points, strict=True), marker=".", label=name)
            axes.set_ylim(bottom=0)
            axes.grid(alpha=0.3)
            if axes.lines:
                axes.legend()


def _curve_names(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row if name not in _NOT_LOSSES))
