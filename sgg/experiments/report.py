"""Writing a table's files: Markdown, LaTeX, CSV and the plot, with the notes on its scores."""

from collections.abc import Callable, Iterator
from itertools import chain

from sgg.evaluation.reporting.render import (
    Table,
    as_csv,
    as_latex,
    as_markdown,
    as_text,
    latex_text,
    markdown_text,
)
from sgg.evaluation.reporting.text import notes
from sgg.experiments.aggregate import Aggregator, TableRow
from sgg.experiments.data import Benchmark
from sgg.experiments.grid import Plan
from sgg.experiments.runner import TIMED_IMAGES
from sgg.experiments.tables import BOOTSTRAP, TableBuilder
from sgg.io.atomic import write_text
from sgg.structures.errors import list_some
from sgg.structures.protocol import Protocol
from sgg.visualize.plots import TradeOffPoint, plot_recall_trade

_PLOT = "recall"
_LATEX_HINT = r"% For \input. With \usepackage{graphicx}, wide tables shrink to the page."
_CSV_FILES: dict[str, Callable[[TableBuilder], Table]] = {
    "table": lambda tables: tables.scores(plain=True),
    "differences": TableBuilder.plain_differences,
    "predicates": TableBuilder.predicates,
    "settings": TableBuilder.settings,
    "runs": TableBuilder.runs,
}


def write_tables(
    plan: Plan,
    benchmark: Benchmark,
    aggregator: Aggregator,
    rows: dict[Protocol, list[TableRow]],
    warnings: list[str],
) -> str:
    """Write every file, and return the main tables as text. `warnings` end the notes."""
    parts = [TableBuilder(plan, aggregator, protocol, own) for protocol, own in rows.items()]
    main = [table for part in parts for table in (part.scores(), part.differences()) if table.rows]
    more = [table for part in parts for table in (part.settings(), part.predicates()) if table.rows]
    remarks = [*_remarks(plan, benchmark, aggregator, [*chain(*rows.values())]), *warnings]

    panels = {str(protocol): _points(own, aggregator.k) for protocol, own in rows.items()}
    for suffix in ("png", "pdf"):
        plot_recall_trade(panels, aggregator.k, plan.out / f"{_PLOT}.{suffix}")
    markdown = [
        *map(as_markdown, main),
        "\n".join(f"- {markdown_text(line)}" for line in remarks),
        f"![Recall against mean recall]({_PLOT}.png)",
        *map(as_markdown, more),
    ]
    write_text(plan.out / "table.md", "\n\n".join(markdown) + "\n")
    latex = [_LATEX_HINT, *map(as_latex, main), *map(latex_text, remarks), *map(as_latex, more)]
    write_text(plan.out / "table.tex", "\n\n".join(latex) + "\n")
    for name, make in _CSV_FILES.items():
        write_text(plan.out / f"{name}.csv", as_csv(*map(make, parts)) + "\n")
    return "\n\n".join([*map(as_text, main), "\n".join(remarks)])


def _points(rows: list[TableRow], k: int) -> list[TradeOffPoint]:
    return [
        TradeOffPoint(row.head, row.debias, row.values(f"R@{k}"), row.values(f"mR@{k}"))
        for row in rows
        if row.runs
    ]


def _remarks(
    plan: Plan, benchmark: Benchmark, aggregator: Aggregator, rows: list[TableRow]
) -> Iterator[str]:
    source = "synthetic scenes" if plan.synthetic else benchmark.test.name
    yield f"Data: {source}, {benchmark.describe()}."
    ideal = next(iter(aggregator.ideal.values()))
    shows_zero_shot = any("zR" in key for key in aggregator.keys)
    yield from (line for line in notes(ideal) if shows_zero_shot or "Zero-shot" not in line)
    if any(len(row.runs) > 1 for row in rows):
        seeds = ", ".join(map(str, plan.experiment.seeds))
        yield f"Scores: the mean ± the standard deviation over the seeds ({seeds}) or checkpoints."
    if len(plan.rows) > 1:
        yield (
            f"Intervals: a paired bootstrap over the test images ({BOOTSTRAP.resamples:,} "
            "resamples), joined with Student's t over the seeds where a row has several. They "
            "take the training set and the detector as fixed, and make no allowance for the number "
            "of comparisons. A star marks one that excludes zero."
        )
        if added := [key for key in aggregator.keys if key in ideal.plugin_metrics]:
            yield f"The intervals of {', '.join(added)} can cover the seeds only."
    profiles = [record.profile for row in rows for record in row.records.values()]
    if devices := sorted({each.device for each in profiles}):
        yield (
            "Parameters leave out the frozen detector. Time includes it: the median over up to "
            f"{TIMED_IMAGES} images, one at a time, on {' or '.join(devices)}."
        )
    if len({each.detector for each in profiles} - {None}) > 1:
        yield (
            "These runs do not all have the same detector weights. A checkpoint brings its own, "
            "and a plug-in's layers that load none are initialised anew for each seed."
        )
    caveats: dict[str, dict[str, None]] = {}
    for row in rows:
        for caveat in (line for record in row.records.values() for line in record.profile.caveats):
            caveats.setdefault(caveat, {})[row.name] = None
    yield from (f"{'; '.join(names)}: {caveat}" for caveat, names in caveats.items())
    if published := plan.experiment.published:
        yield f"Published rows: their authors' results, not measured here. {published.source}"
    missing: dict[str, list[str]] = {}
    for result in (result for row in rows for result in row.results if result.failure):
        missing.setdefault(" ".join(result.failure.split()), []).append(result.trial.title)
    yield from (f"Missing ({list_some(trials, 3, '; ')}): {why}" for why, trials in missing.items())
