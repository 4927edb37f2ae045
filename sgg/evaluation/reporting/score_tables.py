"""The tables that show scores and comparisons."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from sgg.evaluation.evaluator import Scores
from sgg.evaluation.metrics.misses import CONFUSIONS_KEPT, Outcome
from sgg.evaluation.reporting.render import Cell, Table
from sgg.evaluation.rules import Rules
from sgg.evaluation.statistics.bootstrap import Comparison, Difference
from sgg.structures.errors import ConfigError, suggest

_MEANINGS = {
    "R": "recall, with the graph constraint",
    "mR": "mean recall over predicates",
    "F": "harmonic mean of R and mR",
    "zR": "zero-shot recall",
    "ngR": "recall, no graph constraint",
    "ngmR": "mean recall, no graph constraint",
    "ngzR": "zero-shot recall, no graph constraint",
    "A": "recall among the annotated pairs",
    "phrR": "phrase detection",
    "phrzR": "zero-shot phrase detection",
    "predR": "predicate detection",
    "predzR": "zero-shot predicate detection",
    "wmAP_rel": "AP of relations, weighted by frequency",
    "mAP_rel": "AP of relations, plain mean",
    "wmAP_phr": "AP of phrases, weighted by frequency",
    "mAP_phr": "AP of phrases, plain mean",
    "score_wtd": "0.2 R@50 + 0.4 wmAP_rel + 0.4 wmAP_phr",
    "mAP50": "AP of objects at IoU 0.5",
}
_RECALL_MEANINGS = {
    Rules.VRD: "relationship detection, one predicate a pair",
    Rules.OPENIMAGES: "recall, two predicates a pair",
}
OUTCOMES = {
    Outcome.FOUND: "found",
    Outcome.NO_PREDICTION: "image has no prediction",
    Outcome.SUBJECT_NOT_FOUND: "subject not found",
    Outcome.OBJECT_NOT_FOUND: "object not found",
    Outcome.WRONG_LABEL: "wrong label",
    Outcome.PAIR_NOT_PREDICTED: "pair not predicted",
    Outcome.WRONG_PREDICATE: "wrong predicate",
    Outcome.CREDIT_TAKEN: "credit taken by a duplicate",
    Outcome.RANKED_TOO_LOW: "ranked too low",
}


def _family(key: str) -> str:
    return key.partition("@")[0]


def chosen_keys(keys: Iterable[str], wanted: Sequence[str]) -> list[str]:
    """Return the keys that `wanted` names, as "R@50" or as "R" for every K. Empty means all."""
    keys = list(keys)
    chosen = []
    for name in wanted:
        if not (named := [key for key in keys if name in (key, _family(key))]):
            raise ConfigError(
                f"There is no metric {name!r} here.{suggest(name, keys)} "
                f"Choose among {', '.join(dict.fromkeys(map(_family, keys)))}."
            )
        chosen += named
    return list(dict.fromkeys(chosen)) or keys


def _table(
    scores: Scores,
    title: str,
    header: Sequence[str],
    rows: Iterable[Sequence[Cell]],
    in_percent: str = "",
) -> Table:
    return Table(title, header, list(rows), scores["protocol"], scores["rules"], in_percent)


def overview(scores: Scores, wanted: Sequence[str] = ()) -> Table:
    """Return a row for each metric and a column for each K. One without a K uses the last."""
    ks = scores.setup.ks if scores.setup.protocol else ()
    meanings = _MEANINGS | {"R": _RECALL_MEANINGS.get(scores.setup.rules, _MEANINGS["R"])}
    rows: list[list[Cell]] = []
    for name in dict.fromkeys(map(_family, chosen_keys(scores.metrics, wanted))):
        if name in scores:
            rows.append([name, *[""] * (len(ks) - 1), scores[name], meanings.get(name, "")])
        else:
            values = [scores.get(f"{name}@{k}", "") for k in ks]
            rows.append([f"{name}@{'/'.join(map(str, ks))}", *values, meanings.get(name, "")])
    header = ["metric", *([f"K={k}" for k in ks] or ["value"]), "meaning"]
    return _table(scores, "Scores", header, rows)


def models(scores: Mapping[str, Scores], wanted: Sequence[str] = ()) -> Table:
    """Return a row for each model and a column for each metric, as papers print it."""
    first = next(iter(scores.values()))
    keys = chosen_keys(first.metrics, wanted)
    rows = ([name, *(own[key] for key in keys)] for name, own in scores.items())
    return _table(first, "Scores", ["model", *keys], rows)


def predicates(scores: Scores) -> Table:
    """Return each predicate's group, counts and recalls."""
    columns, trained = scores["per_predicate"], scores.setup.train_counts
    counts = {"true": scores["true_relations"]}
    if trained is not None:
        counts = {"train": trained} | counts
    rows = (
        [
            name,
            group,
            *(count.get(name, 0) for count in counts.values()),
            *(column[name] for column in columns.values()),
        ]
        for group, members in scores.groups.items()
        for name in members["predicates"]
    )
    header = ["predicate", "group", *counts, *(key.replace("m", "", 1) for key in columns)]
    return _table(scores, "By predicate", header, rows, "recalls")


def groups(scores: Scores) -> Table:
    """Return the mean recalls of head, body and tail."""
    keys = list(scores["per_predicate"])
    rows: Iterable[list[Cell]] = (
        [group, len(members["predicates"]), *(members[key] for key in keys)]
        for group, members in scores.groups.items()
    )
    counted_in = "the ground truth" if scores.setup.train_counts is None else "training"
    title = f"Thirds of the predicates by frequency in {counted_in}"
    return _table(scores, title, ["group", "predicates", *keys], rows, "recalls")


def misses(scores: Scores) -> Table:
    """Return how many ground-truth relations had each outcome."""
    counts = scores["outcomes"]
    total = sum(counts.values())
    rows: Iterable[list[Cell]] = (
        [words, counts[outcome.key], counts[outcome.key] / total]
        for outcome, words in OUTCOMES.items()
        if counts[outcome.key] or outcome not in (Outcome.NO_PREDICTION, Outcome.CREDIT_TAKEN)
    )
    title = f"What became of the ground-truth relations at K={scores.setup.ks[-1]}"
    return _table(scores, title, ["outcome", "relations", "share"], rows, "shares")


def confusions(scores: Scores, *, mark_unknown: bool = False) -> Table:
    """Return the predicates that were confused most often."""
    counts = scores["true_relations"]

    def marked(name: str) -> str:
        return f"{name} (outside the vocabulary)" if mark_unknown and name not in counts else name

    rows = (
        [row["true"], marked(row["predicted"]), row["count"], row["count"] / counts[row["true"]]]
        for row in scores["confusions"]
    )
    header = ["true", "predicted", "relations", "share of the true"]
    return _table(scores, "The commonest confusions", header, rows, "shares")


def wrong_labels(scores: Scores, counts: Mapping[tuple[str, str, int], int]) -> Table:
    """Return the wrong labels that cost most relations. `counts` is as in `Mistakes`."""
    ends: dict[tuple[str, str], list[int]] = {}
    for (true, guess, end), count in counts.items():
        ends.setdefault((true, guess), [0, 0])[end] = count
    commonest = sorted(ends, key=lambda labels: (-sum(ends[labels]), labels))[:CONFUSIONS_KEPT]
    rows: list[list[Cell]] = [[*labels, *ends[labels]] for labels in commonest]
    title = "The commonest wrong labels, with the relations missed at each end"
    return _table(scores, title, ["true", "predicted", "as subject", "as object"], rows)


DETAILS: Mapping[str, Callable[[Scores], Table]] = {
    "predicates": predicates,
    "groups": groups,
    "misses": misses,
    "confusions": confusions,
}


def _verdict(difference: Difference) -> str:
    if not difference.significant:
        return "within chance"
    return "B is better" if difference.low > 0 else "A is better"


def differences(comparison: Comparison, wanted: Sequence[str] = ()) -> Table:
    """Return each difference between two models, with its confidence interval."""
    scores = comparison.scores
    first = next(iter(scores.values()))
    keys = chosen_keys(first.metrics, wanted)
    rows: list[list[Cell]] = []
    for d in comparison.differences:
        if d.metric in keys:
            both = (scores[name][d.metric] for name in (d.baseline, d.model))
            rows.append(
                [d.baseline, d.model, d.metric, *both, d.difference, d.low, d.high, _verdict(d)]
            )
    header = ["A", "B", "metric", "A's", "B's", "difference", "low", "high", "verdict"]
    title = f"B minus A, with {100 * comparison.bootstrap.confidence:g}% intervals"
    return _table(first, title, header, rows)
