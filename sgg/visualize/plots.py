"""Recall by predicate against how often each was seen."""

import io
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter
from matplotlib.transforms import Bbox

from sgg.visualize.lettering import one_line
from sgg.visualize.plotting import plot_style

GROUP_COLOURS = {"head": "#1668c9", "body": "#1a8535", "tail": "#c75b00"}
MOST_LABELS = 150

PredicatePoint = tuple[str, int, float]  # predicate, count, recall in percent


def recall_plot(groups: Mapping[str, Sequence[PredicatePoint]], x_label: str, y_label: str) -> str:
    """Return an <svg> element. A name is left out where it would cover another."""
    points = [point for members in groups.values() for point in members]
    counts = [count for _, count, _ in points]
    with plot_style():
        figure = Figure(figsize=(11, 4.6))
        axes = figure.add_axes((0.06, 0.12, 0.92, 0.8))
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.set(xlabel=x_label, ylabel=y_label, ylim=(-5, 108))
        axes.set_xlim(min(counts) / 2 or -0.3, 2.5 * max(*counts, 1))
        axes.grid(color="#e4e7eb")
        axes.set_axisbelow(True)
        for group, members in groups.items():
            if members:
                _, xs, ys = zip(*members, strict=True)
                axes.scatter(xs, ys, 26, color=GROUP_COLOURS[group], label=group, alpha=0.85)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.99), ncols=3, frameon=False)
        _label(axes, points[:MOST_LABELS])
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return "<svg" + text.getvalue().partition("<svg")[2]


def _label(axes: Axes, points: Sequence[PredicatePoint]) -> None:
    centres = axes.transData.transform([point[1:] for point in points])
    taken = [Bbox([centre - 2, centre + 2]) for centre in centres]
    for name, count, recall in points:
        for offset, side in ((5, "left"), (-5, "right")):
            text = axes.annotate(
                one_line(name, 24),
                (count, recall),
                (offset, 0),
                textcoords="offset points",
                ha=side,
                va="center",
                color="#3e4c59",
            )
            extent = text.get_window_extent()
            if (
                axes.bbox.containsx(extent.x0)
                and axes.bbox.containsx(extent.x1)
                and not extent.count_overlaps(taken)
            ):
                taken.append(extent)
                break
            text.remove()
