"""Building an experiment's tables, and writing them as Markdown, LaTeX, CSV and a plot."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from statistics import median

from sgg.config.roles import INIT_WEIGHTS, NOT_IN_TABLE_RUN, select_keys, without
from sgg.config.schema import HEAD
from sgg.evaluation.reporting import render
from sgg.evaluation.reporting.render import Cell, FormattedCell, Table
from sgg.evaluation.reporting.text import notes
from sgg.evaluation.statistics.across_seeds import Interval, intervals
from sgg.evaluation.statistics.bootstrap import Bootstrap
from sgg.experiments.aggregate import Aggregator, TableRow
from sgg.experiments.grid import Plan
from sgg.experiments.runner import TIMED_IMAGES, TrialRecord
from sgg.io.atomic import write_text
from sgg.structures.errors import list_some
from sgg.structures.protocol import Protocol
from sgg.visualize.plots import TradeOffPoint, plot_recall_trade

_BOOTSTRAP = Bootstrap()
_NOT_COMPARED = (
    NOT_IN_TABLE_RUN | INIT_WEIGHTS | select_keys("data", "SEED", "GLOVE_DIR", "*.DEBIAS.*")
)
_DETECTOR_KEYS = select_keys("INPUT.*", "*.BACKBONE.*", "*.RESNETS.*", "*.GROUP_NORM.*", "*.FPN.*")
_PLOT = "recall"
_LATEX_HINT = r"% For \input. With \usepackage{graphicx}, wide tables shrink to the page."
_NOTHING = FormattedCell("–", "")


@dataclass(frozen=True, eq=False)
class TableBuilder:
    """Builds the tables of one protocol. A `plain` table has one number a cell, for CSV."""

    plan: Plan
    aggregator: Aggregator
    protocol: Protocol
    rows: list[TableRow]

    def scores(self, *, plain: bool = False) -> Table:
        keys = self.aggregator.keys if plain else self._keys
        columns = [name for key in keys for name in ([key, f"{key} sd"] if plain else [key])]
        header = ["model", "seeds", *columns, "parameters", "ms/image"]
        header += [f"published {key}" for key in self.aggregator.published_keys if plain]
        lines: list[list[Cell]] = []
        for row in self.rows:
            values = [cell for key in keys for cell in _mean_and_spread(row, key, plain=plain)]
            seeds = FormattedCell(_finished(row), len(row.runs))
            lines.append([row.name, seeds, *values, *_costs(row)])
            quoted = self._published(row)
            if plain:
                lines[-1] += [quoted.get(key, _NOTHING) for key in self.aggregator.published_keys]
            elif quoted:  # as columns they would double the width
                values = [quoted.get(key, _NOTHING) for key in keys]
                lines.append([f"{row.name} (published)", "", *values, "", ""])
        return self._table("Scores", header, lines)

    def differences(self) -> Table:
        lines: list[list[Cell]] = [
            [
                name,
                *(_formatted(found[key]) if key in found else _NOTHING for key in self._keys),
                max((interval.covers for interval in found.values()), key=len, default=""),
            ]
            for name, found in self._intervals.items()
        ]
        title = f"Differences from {self.plan.baseline}, with {_BOOTSTRAP.confidence:.0%} intervals"
        return self._table(title, ["model", *self._keys, "intervals cover"], lines)

    def plain_differences(self) -> Table:
        header = ["model", "baseline", "metric", "difference", "low", "high", "covers"]
        lines: list[list[Cell]] = [
            [name, self.plan.baseline, key, each.difference, *_ends(each), each.covers]
            for name, found in self._intervals.items()
            for key, each in found.items()
        ]
        return self._table("Differences", header, lines)

    def predicates(self) -> Table:
        key, ideal = f"mR@{self.aggregator.k}", self.aggregator.ideal[self.protocol]
        by_name = {row.name: row for row in self.rows if row.runs}
        rows, lines = [by_name.get(name) for name in self.plan.rows], []
        for group, members in ideal.groups.items():
            for name in members["predicates"]:
                if count := ideal["true_relations"][name]:
                    recalls = (row.predicate_recall(key, name) if row else _NOTHING for row in rows)
                    lines.append([name, group, count, *recalls])
        header = ["predicate", "group", "true", *self.plan.rows]
        return self._table(f"R@{self.aggregator.k} of each predicate", header, lines)

    def settings(self) -> Table:
        """Return the settings that differ from the baseline's, or else the first finished row's."""
        records = {row.name: next(iter(row.records.values())) for row in self.rows if row.records}
        reference = self.plan.baseline if self.plan.baseline in records else next(iter(records), "")
        lines: list[list[Cell]] = [
            [name, *change]
            for name, record in records.items()
            for change in _changes(record, records[reference])
        ]
        header = ["model", "setting", "its value", "the baseline's"]
        return self._table(f"Settings that differ from those of {reference}", header, lines)

    def runs(self) -> Table:
        lines: list[list[Cell]] = []
        for row in self.rows:
            for result in row.results:
                seed = result.trial.seed
                metrics = row.runs[seed].metrics if seed in row.runs else {}
                folder = result.folder.relative_to(self.plan.out) if result.folder else Path()
                values = [metrics.get(key, _NOTHING) for key in self.aggregator.keys]
                lines.append([row.name, seed, *values, folder.as_posix(), result.failure])
        header = ["model", "seed", *self.aggregator.keys, "folder", "failure"]
        return self._table("Runs", header, lines)

    @cached_property
    def _keys(self) -> list[str]:
        ideal = self.aggregator.ideal[self.protocol]
        return [key for key in self.aggregator.keys if key in ideal.metrics | ideal.group_metrics]

    @cached_property
    def _intervals(self) -> dict[str, dict[str, Interval]]:
        runs = {row.name: row.runs for row in self.rows if row.runs}
        if (baseline := runs.pop(self.plan.baseline, None)) is None:
            return {}
        return {
            name: intervals(baseline, own, self._keys, _BOOTSTRAP) for name, own in runs.items()
        }

    def _published(self, row: TableRow) -> dict[str, float]:
        if not (published := self.plan.experiment.published):
            return {}
        percents = published.figures.get(row.name, {}).get(self.protocol, [])
        return {
            key: round(percent / 100, 10)
            for key, percent in zip(published.metrics, percents, strict=False)
            if percent is not None and key in self.aggregator.published_keys
        }

    def _table(self, title: str, header: Sequence[str], lines: Sequence[Sequence[Cell]]) -> Table:
        return Table(title, header, lines, self.protocol, self.plan.experiment.rules)


def _changes(record: TrialRecord, reference: TrialRecord) -> Iterator[tuple[str, str, str]]:
    own, usual = (
        each.settings | {"DEBIAS": each.profile.debiasing} for each in (record, reference)
    )
    ignored = _NOT_COMPARED
    if (record.profile.detector is None) != (reference.profile.detector is None):
        ignored |= _DETECTOR_KEYS  # one of the two runs none
    for key in sorted(without(own | usual, ignored)):
        if own.get(key) != usual.get(key):
            yield key.removeprefix(f"{HEAD}."), str(own.get(key, "")), str(usual.get(key, ""))


def _finished(row: TableRow) -> str:
    done, asked = len(row.runs), len(row.results)
    return str(done) if done == asked else f"{done} of {asked}"


def _mean_and_spread(row: TableRow, key: str, *, plain: bool) -> list[Cell]:
    mean, spread = row.mean(key), row.spread(key)
    if plain:
        return [_NOTHING if value is None else value for value in (mean, spread)]
    if mean is None or spread is None:
        return [_NOTHING if mean is None else mean]
    return [FormattedCell(f"{100 * mean:.2f} ± {100 * spread:.2f}", mean, in_percent=True)]


def _costs(row: TableRow) -> list[Cell]:
    if not (profiles := [record.profile for record in row.records.values()]):
        return [_NOTHING, _NOTHING]
    milliseconds = 1000 * median(each.seconds for each in profiles)
    return [profiles[0].parameters, FormattedCell(f"{milliseconds:.1f}", milliseconds)]


def _ends(interval: Interval) -> list[Cell]:
    if interval.margin is None:
        return [_NOTHING, _NOTHING]
    return [interval.difference - interval.margin, interval.difference + interval.margin]


def _formatted(interval: Interval) -> Cell:
    text = f"{100 * interval.difference:+.2f}"
    if interval.margin is not None:
        text += f" ± {100 * interval.margin:.2f}{'*' * interval.significant}"
    return FormattedCell(text, interval.difference, in_percent=True)


_CSV_FILES: dict[str, Callable[[TableBuilder], Table]] = {
    "table": lambda tables: tables.scores(plain=True),
    "differences": TableBuilder.plain_differences,
    "predicates": TableBuilder.predicates,
    "settings": TableBuilder.settings,
    "runs": TableBuilder.runs,
}


def write_tables(
    aggregator: Aggregator, rows: dict[Protocol, list[TableRow]], warnings: list[str]
) -> str:
    """Write every file, and return the main tables as text. `warnings` end the notes."""
    plan = aggregator.plan
    builders = [TableBuilder(plan, aggregator, protocol, own) for protocol, own in rows.items()]
    main = [
        table for each in builders for table in (each.scores(), each.differences()) if table.rows
    ]
    more = [
        table for each in builders for table in (each.settings(), each.predicates()) if table.rows
    ]
    remarks = [*_remarks(aggregator, [*chain(*rows.values())]), *warnings]

    panels = {str(protocol): _points(own, aggregator.k) for protocol, own in rows.items()}
    for suffix in ("png", "pdf"):
        plot_recall_trade(panels, aggregator.k, plan.out / f"{_PLOT}.{suffix}")
    markdown = [
        *map(render.as_markdown, main),
        "\n".join(f"- {render.markdown_text(line)}" for line in remarks),
        f"![Recall against mean recall]({_PLOT}.png)",
        *map(render.as_markdown, more),
    ]
    write_text(plan.out / "table.md", "\n\n".join(markdown) + "\n")
    latex = [_LATEX_HINT, *map(render.as_latex, main), *map(render.latex_text, remarks)]
    latex += map(render.as_latex, more)
    write_text(plan.out / "table.tex", "\n\n".join(latex) + "\n")
    for name, make in _CSV_FILES.items():
        write_text(plan.out / f"{name}.csv", render.as_csv(*map(make, builders)) + "\n")
    return "\n\n".join([*map(render.as_text, main), "\n".join(remarks)])


def _points(rows: list[TableRow], k: int) -> list[TradeOffPoint]:
    return [
        TradeOffPoint(row.head, row.debias, row.values(f"R@{k}"), row.values(f"mR@{k}"))
        for row in rows
        if row.runs
    ]


def _remarks(aggregator: Aggregator, rows: list[TableRow]) -> Iterator[str]:
    plan, benchmark = aggregator.plan, aggregator.benchmark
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
            f"Intervals: a paired bootstrap over the test images ({_BOOTSTRAP.resamples:,} "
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
