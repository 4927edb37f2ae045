"""Scores for predicates in the user's words, from those that a head was trained on."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from itertools import product

import snowballstemmer
import torch
import yaml
from torch import Tensor, nn

from sgg.io.hub import STARTER_TEXT_MODEL
from sgg.models.features.words import encode_names

Stems = tuple[str, ...]

_FILLERS = frozenset(("a", "an", "the", "is", "are", "was", "were", "be", "being"))
# How close a wording is to a predicate. These rank wordings, and are not probabilities.
_SAME, _SYNONYM, _BROADER = 1.0, 0.9, 0.6
_PER_PLACE = 0.01  # taken off for each place down a list of synonyms
_RUNNER_UP = 0.5  # the share for a wording whose predicate has a closer one


class PredicateMap(nn.Module):
    """A linear map from the probabilities of `trained` predicates to those of `wanted` ones.

    Each trained predicate gives its probability to the closest wanted one that it implies: the
    same words, a synonym, or its preposition alone ("sitting on" implies "on"). A wanted predicate
    with none of these stands for the nearest wording under a text model, and scores less the
    further that is.

    Attributes:
        by_meaning: the nearest trained predicate of each wanted one that is not a form of any.
    """

    weights: Tensor

    def __init__(self, trained: Sequence[str], wanted: Sequence[str]) -> None:
        super().__init__()
        closeness_of = _closeness_to(trained)
        closeness, trust = torch.stack([*map(closeness_of, wanted)], 1), torch.ones(len(wanted))
        if unknown := (closeness.amax(0) == 0).nonzero()[:, 0].tolist():
            known = sorted({wording for name in trained for wording in _synonyms(name)})
            cosines, nearest = (_embed([wanted[u] for u in unknown]) @ _embed(known).t()).max(1)
            trust[unknown] = cosines.clamp(0.1, 1).square()
            for u, row in zip(unknown, nearest.tolist(), strict=True):
                closeness[:, u] = closeness_of(known[row]).clamp(max=_SYNONYM) * trust[u]
        best, sources = closeness.max(0)
        self.by_meaning = {
            name: trained[source]
            for name, close, source in zip(wanted, best.tolist(), sources.tolist(), strict=True)
            if close < _SAME
        }

        is_closest = closeness.argmax(1, keepdim=True) == torch.arange(len(wanted))
        is_source = closeness == best
        shares = torch.where(is_closest, 1.0, _RUNNER_UP * is_source) * (closeness > 0) * trust
        self.register_buffer("weights", shares, persistent=False)

    def forward(self, probabilities: Tensor) -> Tensor:
        """Map (M, 1 + trained) to (M, 1 + wanted). Column 0 is "none of them"."""
        with torch.autocast(probabilities.device.type, enabled=False):
            mapped = probabilities[:, 1:] @ self.weights
        return torch.cat([(1 - mapped.sum(1, keepdim=True)).clamp(min=0), mapped.clamp(max=1)], 1)


def known_wordings(trained: Sequence[str], wanted: Sequence[str]) -> dict[str, str]:
    """Return the trained predicate of each wanted one that is a form or a synonym of any."""
    closeness = map(_closeness_to(trained), wanted)
    pairs = zip(wanted, closeness, strict=True)
    return {name: trained[int(close.argmax())] for name, close in pairs if close.any()}


def is_verb(predicate: str) -> bool:
    """Return whether a predicate names an action or a pose, as "riding" and "sit on" do."""
    own = stems(predicate)
    return bool(own) and own[0] not in _not_verbs()


def _closeness_to(trained: Sequence[str]) -> Callable[[str], Tensor]:
    """Return the function that gives a wording's closeness to each of `trained`."""
    implied = [_by_stems(_wordings(name)) for name in trained]

    def closeness_of(wording: str) -> Tensor:
        close = torch.tensor([each.get(stems(wording), 0.0) for each in implied])
        # "covering" and "covered" have one stem, and the very word must win.
        return close + torch.tensor([wording.casefold() == name for name in trained])

    return closeness_of


def _wordings(predicate: str) -> dict[str, float]:
    """Return the wordings that `predicate` implies, each with its closeness."""
    found = _synonyms(predicate)
    verb, _, rest = predicate.replace("_", " ").partition(" ")
    if rest and is_verb(predicate):
        prepositions = _synonyms(rest)
        plain = {wording: close for wording, close in prepositions.items() if not is_verb(wording)}
        parts = product(_synonyms(verb).items(), plain.items())
        found = {f"{v} {p}": a * b for (v, a), (p, b) in parts} | found
        if stems(rest) in _PLACES:
            found = {wording: close * _BROADER for wording, close in prepositions.items()} | found
    return found


def _synonyms(phrase: str) -> dict[str, float]:
    own, found = stems(phrase), {}
    for head, others in _synonym_lists().items():
        for place, other in enumerate(others):
            if stems(head) == own:
                found[other] = _SYNONYM - _PER_PLACE * place
            elif stems(other) == own:
                found.setdefault(head, _SYNONYM - _PER_PLACE * (place + len(others)))
    return found | {phrase: _SAME}


def _by_stems(wordings: dict[str, float]) -> dict[Stems, float]:
    return {stems(w): close for w, close in sorted(wordings.items(), key=lambda item: item[1])}


def _embed(predicates: Sequence[str]) -> Tensor:
    return encode_names(STARTER_TEXT_MODEL, [name.replace("_", " ") for name in predicates])


@cache
def stems(phrase: str) -> Stems:
    """Return the stems of a phrase's words, so that "is riding" and "rides" compare equal."""
    words = re.findall(r"[^\W_]+", phrase.casefold())
    kept = [word for word in words if word not in _FILLERS] or words
    return tuple(snowballstemmer.stemmer("english").stemWords(kept))


@cache
def _lexicon() -> dict[str, dict[str, list[str]]]:
    return yaml.safe_load((files("sgg.query") / "predicate_synonyms.yaml").read_bytes())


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
