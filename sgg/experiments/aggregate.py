"""Scoring every trial by one set of rules, and gathering the seeds of each row."""

import logging
from dataclasses import dataclass, field
from statistics import fmean, stdev

from sgg.evaluation.api import Scorer
from sgg.evaluation.evaluator import Scores
from sgg.evaluation.reporting.score_tables import chosen_keys
from sgg.evaluation.rules import DEFAULT_KS
from sgg.evaluation.statistics.across_seeds import SeedRun
from sgg.evaluation.statistics.bootstrap import check_size
from sgg.evaluation.statistics.influence import Influences
from sgg.experiments.data import Benchmark
from sgg.experiments.grid import Plan
from sgg.experiments.runner import TrialRecord, TrialResult
from sgg.structures.errors import ConfigError, SggError, suggest
from sgg.structures.protocol import Protocol

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class TableRow:
    """One head and method in one protocol. The dictionaries hold its finished trials by seed."""

    name: str
    head: str
    debias: str
    results: list[TrialResult] = field(default_factory=list)
    scores: dict[int, Scores] = field(default_factory=dict)
    runs: dict[int, SeedRun] = field(default_factory=dict)
    records: dict[int, TrialRecord] = field(default_factory=dict)

    def values(self, key: str) -> list[float]:
        return [run.metrics[key] for run in self.runs.values() if key in run.metrics]

    def mean(self, key: str) -> float | None:
        return fmean(values) if (values := self.values(key)) else None

    def spread(self, key: str) -> float | None:
        return stdev(values) if len(values := self.values(key)) > 1 else None

    def predicate_recall(self, key: str, predicate: str) -> float:
        return fmean(scores["per_predicate"][key][predicate] for scores in self.scores.values())


class Aggregator:
    """Scores each trial, and groups the seeds into rows.

    The constructor validates the metrics' names, so that a mistake shows before training starts.
    """

    def __init__(self, plan: Plan, benchmark: Benchmark) -> None:
        self.plan, self.benchmark = plan, benchmark
        protocols = dict.fromkeys(trial.protocol for trial in plan.trials)
        self._scorers = {each: benchmark.scorer(each, plan.experiment.rules) for each in protocols}
        check_size(next(iter(self._scorers.values())))
        # The ground truth, scored against itself, shows which metrics exist: a plug-in's too.
        self.ideal = {each: _against_itself(s, benchmark) for each, s in self._scorers.items()}
        known = {key: None for scores in self.ideal.values() for key in _metrics(scores)}
        added = [key for scores in self.ideal.values() for key in scores.plugin_metrics]
        published = plan.experiment.published
        try:
            self.keys = chosen_keys(known, plan.experiment.metrics or ["R", "mR", *added])
        except ConfigError as error:
            raise ConfigError(f"{plan.file}: metrics: {error}") from error
        quoted = published.metrics if published else []
        self.published_keys = [key for key in quoted if key in self.keys]
        for key in (key for key in quoted if key not in known):
            logger.warning(
                "%s: the published %s is left out, as there is no such metric here.%s",
                *(plan.file, key, suggest(key, known)),
            )
        ks = [int(key.partition("@")[2]) for key in self.keys if key.startswith("mR@")]
        self.k = max(ks, default=max(DEFAULT_KS))  # of the plot, and of each predicate's recall

    def rows(self, results: list[TrialResult]) -> dict[Protocol, list[TableRow]]:
        rows: dict[Protocol, dict[str, TableRow]] = {protocol: {} for protocol in self._scorers}
        for result in results:
            trial = result.trial
            row = rows[trial.protocol].setdefault(
                trial.row, TableRow(trial.row, trial.head, trial.debias)
            )
            try:
                self._score(result, row)
            except SggError as error:
                logger.error("%s cannot be scored: %s", trial.row, error)
                result = TrialResult(trial, result.folder, None, str(error))
            row.results.append(result)
        return {protocol: list(by_name.values()) for protocol, by_name in rows.items()}

    def _score(self, result: TrialResult, row: TableRow) -> None:
        if result.record is None or result.folder is None:
            return
        scorer, seed = self._scorers[result.trial.protocol], result.trial.seed
        watcher = Influences(scorer)
        evaluator = scorer.run(result.folder / result.record.predictions, [watcher.watch])
        scores = evaluator.compute()
        influences = watcher.of_metrics(evaluator, scores) | watcher.of_groups(scores)
        kept = {key: influences[key] for key in self.keys if key in influences}
        row.runs[seed] = SeedRun(_metrics(scores), kept)
        row.scores[seed], row.records[seed] = scores, result.record


def _metrics(scores: Scores) -> dict[str, float]:
    return scores.metrics | scores.group_metrics


def _against_itself(scorer: Scorer, benchmark: Benchmark) -> Scores:
    evaluator = scorer.evaluator()
    for graph in benchmark.test.table:
        evaluator.update(graph, graph)
    return evaluator.compute()
