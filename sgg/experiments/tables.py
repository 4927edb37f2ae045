"""An experiment's tables: scores, differences, predicates, settings and runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median

from sgg.config.roles import INIT_WEIGHTS, NOT_IN_TABLE_RUN, select_keys, without
from sgg.config.schema import HEAD
from sgg.evaluation.reporting.render import Cell, FormattedCell, Table
from sgg.evaluation.statistics.across_seeds import Interval, intervals
from sgg.evaluation.statistics.bootstrap import Bootstrap
from sgg.experiments.aggregate import Aggregator, TableRow
from sgg.experiments.grid import Plan
from sgg.experiments.runner import TrialRecord
from sgg.structures.protocol import Protocol

BOOTSTRAP = Bootstrap()
_NOT_COMPARED = (
    NOT_IN_TABLE_RUN | INIT_WEIGHTS | select_keys("data", "SEED", "GLOVE_DIR", "*.DEBIAS.*")
)
_OF_A_DETECTOR = select_keys("INPUT.*", "*.BACKBONE.*", "*.RESNETS.*", "*.GROUP_NORM.*", "*.FPN.*")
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
            lines.append(
                [row.name, FormattedCell(_finished(row), len(row.runs)), *values, *_costs(row)]
            )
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
        title = f"Differences from {self.plan.baseline}, with {BOOTSTRAP.confidence:.0%} intervals"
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
        lines: list[list[Cell]] = [
            [
                *(predicate, group, ideal["true_relations"][predicate]),
                *(
                    by_name[name].predicate_recall(key, predicate) if name in by_name else _NOTHING
                    for name in self.plan.rows
                ),
            ]
            for group, members in ideal.groups.items()
            for predicate in members["predicates"]
            if ideal["true_relations"][predicate]
        ]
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
        return self._table(
            "Runs", ["model", "seed", *self.aggregator.keys, "folder", "failure"], lines
        )

    @cached_property
    def _keys(self) -> list[str]:
        ideal = self.aggregator.ideal[self.protocol]
        return [key for key in self.aggregator.keys if key in ideal.metrics | ideal.group_metrics]

    @cached_property
    def _intervals(self) -> dict[str, dict[str, Interval]]:
        runs = {row.name: row.runs for row in self.rows if row.runs}
        if (baseline := runs.pop(self.plan.baseline, None)) is None:
            return {}
        return {name: intervals(baseline, own, self._keys, BOOTSTRAP) for name, own in runs.items()}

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
        ignored |= _OF_A_DETECTOR  # one of the two runs none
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
