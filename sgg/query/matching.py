"""Finding a query in one graph."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sgg.query.names import Part, Pattern
from sgg.structures.graph import SceneGraph

MAX_STEPS = 10_000  # spent on bettering a match; many look-alike objects have too many orders


class Match(NamedTuple):
    """A place in a graph that fits one part of a query."""

    objects: tuple[int, ...]  # the graph's rows for the part's objects
    score: float
    closeness: float
    relation: int | None = None  # the edge's row
    attribute: str | None = None


def exact_matches(graph: SceneGraph, pattern: Pattern) -> list[Match] | None:
    """Return the best-scoring match for each part together, or None if a part is missing.

    Each of the query's objects is one object of the graph in all parts, and no two are the same.

    Args:
        graph: the graph to search.
        pattern: from `Pattern.exact`.
    """
    choices = _matches(graph, pattern)
    for row, count in enumerate(pattern.counts):
        fitting = [
            {match.objects[part.rows.index(row)] for match in matches}
            for part, matches in zip(pattern.parts, choices, strict=True)
            if row in part.rows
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
        rows, ahead = pattern.parts[depth].rows, sum(m[0].score for m in choices[depth + 1 :])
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
    """Return the best match of each part that has one, and of objects only if nothing has them."""
    found: list[Match] = []
    covered: set[int] = set()
    best = [(p, m[0]) for p, m in zip(pattern.parts, _matches(graph, pattern), strict=True) if m]
    for part, match in best:
        if not (part.is_object and part.rows[0] in covered):
            found.append(match)
            covered.update(part.rows)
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
    """Yield each attribute after its object's row, and with its score times the object's."""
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
    """Return all matches of each part by itself, the closest and best first."""
    labels = graph.labels.tolist()
    fits = [
        {row: finds[label] for row, label in enumerate(labels) if label in finds}
        for finds in pattern.labels
    ]
    return [
        sorted(_of_part(graph, part, fits), key=lambda match: (-match.closeness, -match.score))
        for part in pattern.parts
    ]


def _of_part(graph: SceneGraph, part: Part, fits: list[dict[int, float]]) -> Iterator[Match]:
    first, last = fits[part.rows[0]], fits[part.rows[-1]]
    if part.is_object:
        scores = object_scores(graph)
        yield from (Match((row,), scores[row], closeness) for row, closeness in first.items())
    elif len(part.rows) == 1:
        for row, name, score in scored_attributes(graph):
            if row in first and name in part.names:
                yield Match((row,), score, first[row] * part.names[name], attribute=name)
    elif first and last:
        for edge, ((s, o), name, score) in enumerate(scored_edges(graph)):
            if s in first and o in last and name in part.names and s != o:
                yield Match((s, o), score, first[s] * part.names[name] * last[o], edge)
            if o in first and s in last and name in part.swapped and s != o:
                yield Match((o, s), score, first[o] * part.swapped[name] * last[s], edge)
