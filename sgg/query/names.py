"""Mapping a query's words to the class names of a collection, exactly or by close synonyms."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache

from sgg.query.parser import Query
from sgg.query.words import (
    attribute_key,
    attribute_keys,
    base_predicate,
    english,
    label_key,
    label_keys,
    load_yaml,
    phrases,
    predicate_key,
    prepositions,
    tokens,
)

EXACT, CLOSE = 1.0, 0.6  # the weight of a matching name
Candidates = dict[str, float]  # the names that a query word matches, each EXACT or CLOSE


@dataclass(frozen=True)
class Constraint:
    """One thing that a query asks for: an object, an attribute of it, or a relation.

    Attributes:
        word: the query's label, attribute or predicate.
        rows: the query's object; for a relation, its subject and its object.
        names: the attributes or predicates that fit; empty for an object.
        swapped: the predicates that fit an edge in the other direction, as "of" fits "has".
    """

    word: str
    rows: tuple[int, ...]
    names: Candidates
    swapped: Candidates
    is_object: bool = False


@dataclass(frozen=True)
class Pattern:
    """A query in the names of one collection. `labels` and `counts` have a row for each object."""

    labels: list[Candidates]
    counts: list[int]
    constraints: list[Constraint]

    def exact(self) -> "Pattern":
        """Return the pattern without close names, and without objects that are implied."""
        implied = {
            row
            for constraint in self.constraints
            if not constraint.is_object
            for row in constraint.rows
        }
        constraints = [
            replace(constraint, names=_exact(constraint.names), swapped=_exact(constraint.swapped))
            for constraint in self.constraints
            if not (constraint.is_object and constraint.rows[0] in implied)
        ]
        return Pattern([*map(_exact, self.labels)], self.counts, constraints)


def _exact(candidates: Candidates) -> Candidates:
    return {name: EXACT for name, closeness in candidates.items() if closeness == EXACT}


class NameLookup:
    """The labels, predicates and attributes of a collection, indexed by their normalised forms."""

    def __init__(
        self, labels: Iterable[str], predicates: Iterable[str], attributes: Iterable[str]
    ) -> None:
        self.labels, self.predicates, self.attributes = [*labels], [*predicates], [*attributes]
        self._labels = _by_keys(self.labels, label_keys)
        self._label_ends = _by_keys(self.labels, lambda name: _end_keys(name, label_keys))
        self._attributes = _by_keys(self.attributes, attribute_keys)
        self._attribute_ends = _by_keys(self.attributes, lambda n: _end_keys(n, attribute_keys))
        self._predicates = _by_keys(self.predicates, lambda name: [predicate_key(name)[0]])
        self._predicate_halves = _by_keys(self.predicates, _half_keys)

    def pattern(self, query: Query) -> Pattern:
        """Return what the query asks for, in these names."""
        constraints = [self._relation(*relation) for relation in query.relations]
        for row, each in enumerate(query.objects):
            constraints += [
                Constraint(name, (row,), self._attribute(name), {}) for name in each.attributes
            ]
            constraints.append(Constraint(each.label, (row,), {}, {}, is_object=True))
        labels = [self._label(each.label) for each in query.objects]
        return Pattern(labels, [each.count for each in query.objects], constraints)

    def _label(self, word: str) -> Candidates:
        """Return the labels for a word. "ball" is close to "tennis ball", and the reverse."""
        key = label_key(word)
        others = [*_close_labels().get(key, ()), *map(label_key, _ends(word))]
        close = _look_up(self._label_ends, [key]) + _look_up(self._labels, others)
        return dict.fromkeys(close, CLOSE) | dict.fromkeys(self._labels.get(key, ()), EXACT)

    def _attribute(self, word: str) -> Candidates:
        key = attribute_key(word)
        close = _look_up(self._attribute_ends, [key])
        close += _look_up(self._attributes, map(attribute_key, _ends(word)))
        return dict.fromkeys(close, CLOSE) | dict.fromkeys(self._attributes.get(key, ()), EXACT)

    def _relation(self, subject: int, wording: str, target: int) -> Constraint:
        """Return a relation's constraint. "on" is close to "sitting on", and the reverse."""
        key, is_swapped = predicate_key(wording)
        synonyms = [key, *_close_predicates().get(key, ())]
        close = _look_up(self._predicates, [*synonyms, *_half_keys(wording)])
        close += _look_up(self._predicate_halves, synonyms)
        found: tuple[Candidates, Candidates] = ({}, {})
        for names, closeness, is_converse in (
            (_look_up(self._predicates, _converses().get(key, ())), CLOSE, True),
            (close, CLOSE, False),
            (self._predicates.get(key, []), EXACT, False),
        ):
            for name in names:
                found[predicate_key(name)[1] ^ is_swapped ^ is_converse][name] = closeness
        return Constraint(wording, (subject, target), *found)


def _by_keys(names: list[str], keys_of: Callable[[str], Iterable[str]]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        for key in keys_of(name):
            found[key].append(name)
    return dict(found)


def _look_up(by_keys: dict[str, list[str]], keys: Iterable[str]) -> list[str]:
    return [name for key in keys for name in by_keys.get(key, ())]


def _ends(name: str) -> list[str]:
    """Return "tennis ball" and "ball" for "yellow tennis ball"."""
    words = tokens(name)
    return [" ".join(words[start:]) for start in range(1, len(words))]


def _end_keys(name: str, keys_of: Callable[[str], Iterable[str]]) -> set[str]:
    return {key for end in _ends(name) for key in keys_of(end)}


def _half_keys(predicate: str) -> list[str]:
    """Return the keys of "sit" and "on" for "sitting on"."""
    verb, _, rest = base_predicate(predicate)[0].partition(" ")
    is_both = rest in prepositions() and verb not in prepositions()
    return [predicate_key(half)[0] for half in (verb, rest) if is_both and half != "of"]


def _both_ways(pairs: Iterable[tuple[str, str]]) -> dict[str, set[str]]:
    found = defaultdict(set)
    for one, other in pairs:
        found[one].add(other)
        found[other].add(one)
    return dict(found)


@cache
def _close_labels() -> dict[str, set[str]]:
    groups = [[*map(label_key, phrases(text))] for text in english()["close_labels"]]
    return _both_ways((one, other) for group in groups for one in group for other in group)


@cache
def _close_predicates() -> dict[str, set[str]]:
    sections = load_yaml("predicate_synonyms.yaml").values()
    groups = [[first, *others] for section in sections for first, others in section.items()]
    groups += map(phrases, english()["close_predicates"])
    keys = [[*map(predicate_key, group)] for group in groups]
    return _both_ways(
        (first, key) for (first, way), *others in keys for key, its in others if its == way
    )


@cache
def _converses() -> dict[str, set[str]]:
    pairs = english()["converses"].items()
    return _both_ways((predicate_key(one)[0], predicate_key(other)[0]) for one, other in pairs)
