"""Matching a query against one graph."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sgg.query.names import Constraint, Pattern
from sgg.structures.graph import SceneGraph

MAX_STEPS = 10_000  # spent on improving a match, as many similar objects have too many orders


class Match(NamedTuple):
    """An object, attribute or relation of a graph that meets one constraint of a query."""

    objects: tuple[int, ...]  # the graph's rows for the constraint's objects
    score: float
    closeness: float
    relation: int | None = None  # the edge's row
    attribute: str | None = None


def exact_matches(graph: SceneGraph, pattern: Pattern) -> list[Match] | None:
    """Return the best joint assignment: a match for each constraint, or None if there is none.

    A query object stands for the same graph object in all constraints, and no two share one.

    Args:
        graph: the graph to search.
        pattern: from `Pattern.exact`.
    """
    choices = _matches(graph, pattern)
    for row, count in enumerate(pattern.counts):
        fitting = [
            {match.objects[constraint.rows.index(row)] for match in matches}
            for constraint, matches in zip(pattern.constraints, choices, strict=True)
            if row in constraint.rows
        ]
        if len(set.intersection(*fitting)) < count:
            return None
    if len({row for matches in choices for m in matches for row in m.objects}) < len(
        pattern.labels
    ):
        return None

    best: list[Match] | None = None
    best_total, steps = -1.0, 0

    def extend(chosen: list[Match], bound: dict[int, int], total: float) -> None:
        nonlocal best, best_total, steps
        if (depth := len(chosen)) == len(choices):
            best, best_total = chosen, total
            return
        rows, ahead = pattern.constraints[depth].rows, sum(m[0].score for m in choices[depth + 1 :])
        for match in choices[depth]:
            steps += 1
            if total + match.score + ahead <= best_total or (best and steps > MAX_STEPS):
                return
            more = dict(zip(rows, match.objects, strict=True)) | bound
            if tuple(map(more.get, rows)) == match.objects and len({*more.values()}) == len(more):
                extend([*chosen, match], more, total + match.score)

    extend([], {}, 0.0)
    return best


def separate_matches(graph: SceneGraph, pattern: Pattern) -> list[Match]:
    """Return each constraint's own best match, except for objects that another match includes."""
    found: list[Match] = []
    covered: set[int] = set()
    best = [
        (p, m[0]) for p, m in zip(pattern.constraints, _matches(graph, pattern), strict=True) if m
    ]
    for constraint, match in best:
        if not (constraint.is_object and constraint.rows[0] in covered):
            found.append(match)
            covered.update(constraint.rows)
    return list(dict.fromkeys(found))


def describe(graph: SceneGraph, matches: list[Match]) -> list[dict[str, Any]]:
    """Return matches in plain types, with rows of the graph's objects and relations."""
    names, described = graph.object_names(), []
    for match in matches:
        keys: dict[str, Any] = {"object": match.objects[0]}
        text = names[match.objects[0]]
        if match.relation is not None:
            subject, target = graph.pairs[match.relation].tolist()
            predicate = graph.predicates[match.relation]
            keys = {"subject": subject, "predicate": predicate, "object": target}
            keys["relation"] = match.relation
            text = f"{names[subject]} {predicate} {names[target]}"
        elif match.attribute is not None:
            keys["attribute"] = match.attribute
            text = f"{text} is {match.attribute}"
        described.append({"text": text, "score": float(f"{match.score:.6g}"), **keys})
    return described


def object_scores(graph: SceneGraph) -> list[float]:
    """Return each object's score."""
    scores = graph.object_scores
    return [1.0] * len(graph.labels) if scores is None else scores.tolist()


def scored_attributes(graph: SceneGraph) -> Iterator[tuple[int, str, float]]:
    """Yield (object row, attribute, attribute score × object score)."""
    scores = object_scores(graph)
    for row, attributes in enumerate(graph.attributes or ()):
        for place, attribute in enumerate(attributes):
            own = graph.attribute_scores[row][place] if graph.attribute_scores else 1.0
            yield row, attribute, own * scores[row]


def scored_edges(graph: SceneGraph) -> Iterator[tuple[list[int], str, float]]:
    """Yield each relation's pair, predicate and triplet score."""
    columns = graph.pairs, graph.predicates, graph.triplet_scores()
    return zip(*(column.tolist() for column in columns), strict=True)


def _matches(graph: SceneGraph, pattern: Pattern) -> list[list[Match]]:
    """Return all matches of each constraint by itself, the closest and best first."""
    labels = graph.labels.tolist()
    fits = [
        {row: candidates[label] for row, label in enumerate(labels) if label in candidates}
        for candidates in pattern.labels
    ]
    return [
        sorted(
            _of_constraint(graph, constraint, fits),
            key=lambda match: (-match.closeness, -match.score),
        )
        for constraint in pattern.constraints
    ]


def _of_constraint(
    graph: SceneGraph, constraint: Constraint, fits: list[dict[int, float]]
) -> Iterator[Match]:
    first, last = fits[constraint.rows[0]], fits[constraint.rows[-1]]
    if constraint.is_object:
        scores = object_scores(graph)
        yield from (Match((row,), scores[row], closeness) for row, closeness in first.items())
    elif len(constraint.rows) == 1:
        for row, name, score in scored_attributes(graph):
            if row in first and name in constraint.names:
                yield Match((row,), score, first[row] * constraint.names[name], attribute=name)
    elif first and last:
        for edge, ((s, o), name, score) in enumerate(scored_edges(graph)):
            if s in first and o in last and name in constraint.names and s != o:
                yield Match((s, o), score, first[s] * constraint.names[name] * last[o], edge)
            if o in first and s in last and name in constraint.swapped and s != o:
                yield Match((o, s), score, first[o] * constraint.swapped[name] * last[s], edge)
