"""The wordings of a predicate: its stems, its synonyms, and whether it is a verb."""

import re
from functools import cache
from itertools import product

import snowballstemmer

from sgg.query.words import load_yaml

Stems = tuple[str, ...]

_FILLERS = frozenset(("a", "an", "the", "is", "are", "was", "were", "be", "being"))
# How close a wording is to a predicate. These rank wordings, and are not probabilities.
SAME, SYNONYM, _BROADER = 1.0, 0.9, 0.6
_PER_PLACE = 0.01  # taken off for each place down a list of synonyms


def is_verb(predicate: str) -> bool:
    """Return whether a predicate names an action or a pose, as "riding" and "sit on" do."""
    own = stems(predicate)
    return bool(own) and own[0] not in _not_verbs()


def implied_wordings(predicate: str) -> dict[str, float]:
    """Return the wordings that `predicate` implies, each with its closeness."""
    found = synonyms(predicate)
    verb, _, rest = predicate.replace("_", " ").partition(" ")
    if rest and is_verb(predicate):
        prepositions = synonyms(rest)
        plain = {wording: close for wording, close in prepositions.items() if not is_verb(wording)}
        combinations = product(synonyms(verb).items(), plain.items())
        found = {f"{v} {p}": a * b for (v, a), (p, b) in combinations} | found
        if stems(rest) in _PLACES:
            found = {wording: close * _BROADER for wording, close in prepositions.items()} | found
    return found


def synonyms(phrase: str) -> dict[str, float]:
    """Return a phrase and its synonyms, each with its closeness."""
    own, found = stems(phrase), {}
    for head, others in _synonym_lists().items():
        for place, other in enumerate(others):
            if stems(head) == own:
                found[other] = SYNONYM - _PER_PLACE * place
            elif stems(other) == own:
                found.setdefault(head, SYNONYM - _PER_PLACE * (place + len(others)))
    return found | {phrase: SAME}


@cache
def stems(phrase: str) -> Stems:
    """Return the stems of a phrase's words, so that "is riding" and "rides" compare equal."""
    words = re.findall(r"[^\W_]+", phrase.casefold())
    kept = [word for word in words if word not in _FILLERS] or words
    return tuple(snowballstemmer.stemmer("english").stemWords(kept))


@cache
def _lexicon() -> dict[str, dict[str, list[str]]]:
    return load_yaml("predicate_synonyms.yaml")


@cache
def _synonym_lists() -> dict[str, list[str]]:
    return _lexicon()["prepositions"] | _lexicon()["verbs"]


@cache
def _not_verbs() -> frozenset[str]:
    others = """upon onto atop within into from close nearby adjacent alongside before ahead beyond
        after over higher lower beneath underneath round about left right up amid among outside
        part has have for off toward towards full"""
    return frozenset(stems(phrase)[0] for phrase in (*_lexicon()["prepositions"], *others.split()))


# After these a verb says only how: "sitting on" is "on", but "looking at" is not "at".
_PLACES = frozenset(
    map(stems, ("on", "in", "on top of", "near", "next to", "beside", "behind", "in front of"))
) | frozenset(map(stems, ("under", "above", "inside", "around")))
