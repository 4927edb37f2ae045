"""English words: their base forms, and the normalised keys by which names are compared."""

import re
import unicodedata
from collections.abc import Container
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

import yaml

ANYTHING = "something"  # matches any label
_memoised = lru_cache(maxsize=2**16)


@cache
def english() -> dict[str, Any]:
    """Return english.yaml, in which every scalar is a string."""
    return load_yaml("english.yaml")


def load_yaml(name: str) -> Any:
    """Return a data file of this package."""
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    return yaml.load((files(__package__) / name).read_bytes(), loader)


def phrases(text: str) -> list[str]:
    """Return the entries of one of english.yaml's lists."""
    return [entry.replace("_", " ") for entry in text.split()]


@cache
def listed(*sections: str) -> frozenset[str]:
    """Return the entries of these lists of english.yaml."""
    return frozenset(entry for section in sections for entry in phrases(english()[section]))


def tokens(text: str) -> list[str]:
    """Return the words and marks of a text, in lower case."""
    plain = unicodedata.normalize("NFC", text).lower().replace("’", "'")
    return re.findall(english()["token"], " ".join(plain.split()))


@_memoised
def singular(phrase: str) -> str:
    """Return a noun phrase with its last word in the singular."""
    start, space, word = phrase.rpartition(" ")
    if word in english()["irregular_nouns"]:
        return start + space + english()["irregular_nouns"][word]
    for pattern, base in english()["plurals"]:
        if found := re.search(pattern, word):
            return start + space + word[: found.start()] + base.format(found[1])
    return phrase


def verb_form(word: str, verbs: Container[str]) -> tuple[str, str] | None:
    """Return the base form and the tag (V, S, G or E) of a form of one of `verbs`, or None."""
    if word in english()["irregular_verbs"]:
        return english()["irregular_verbs"][word], "E"
    if word in verbs:
        return word, "V"
    for ending, tag, replacements in english()["endings"]:
        if word.endswith(ending):
            stem = word.removesuffix(ending)
            for base in (*(stem + end for end in replacements), _undoubled(stem)):
                if base in verbs:
                    return base, tag
    return None


@_memoised
def base_verb(word: str) -> str:
    """Return a verb's base form. For one that no list has, it is a guess: "slic" for "slicing"."""
    if form := verb_form(word, listed("verbs", "noun_verbs", "rare_verbs")):
        return form[0]
    if re.search(english()["participle_ending"], word):
        return _undoubled(re.sub("(ing|ed)$", "", re.sub("ied$", "yed", word)))
    return word if word in prepositions() else singular(word)


def _undoubled(stem: str) -> str:
    return re.sub(r"([bdgmnprt])\1$", r"\1", stem)


@cache
def prepositions() -> frozenset[str]:
    """Return the prepositions, those of several words included."""
    places = english()["places"]
    return frozenset(phrases(english()["tags"]["P"])) | {
        f"{before} {article}{place} of"
        for before in phrases(places["before"])
        for article in ("", "the ")
        for place in phrases(places["words"])
    }


@_memoised
def base_predicate(predicate: str) -> tuple[str, bool]:
    """Return a predicate's active base form, and whether that swaps its subject and object.

    "is riding on" gives ("ride on", False), "pulled by" ("pull", True) and "of" ("have", True).
    """
    fillers = _fillers()
    words = tokens(predicate)
    words = [word for word in words if word not in fillers] or words
    if not words:
        return predicate, False
    verb, rest = base_verb(words[0]), " ".join(words[1:])
    same = _same("same_predicates")
    whole = f"{same.get(verb, verb)} {same.get(rest, rest)}".strip()
    whole = same.get(" ".join(words)) or same.get(whole, whole)
    if inverse := english()["inverses"].get(whole.replace(" ", "_")):
        return inverse, True
    agent = whole.removesuffix(" by")
    is_passive = agent != whole and agent not in listed("intransitives") and " " not in agent
    return (agent, True) if is_passive and agent not in prepositions() else (whole, False)


@_memoised
def predicate_key(predicate: str) -> tuple[str, bool]:
    """Return what all wordings of a predicate share, and whether its ends are swapped."""
    base, is_swapped = base_predicate(predicate)
    verb, space, rest = base.partition(" ")
    return _stem(verb) + space + rest, is_swapped


def _stem(verb: str) -> str:
    """Return what "slic" and "slice" share, since a guessed base form may be either."""
    return _undoubled(verb.removesuffix("e"))


@_memoised
def label_key(label: str) -> str:
    """Return what all wordings of a label share: "Bikes" and "bicycle" have one key."""
    key = _squeezed(singular(" ".join(tokens(label)))) or label
    return _same_labels().get(key, key)


@_memoised
def label_keys(label: str) -> frozenset[str]:
    """Return the keys that match a label: its own key and its hypernyms, such as "animal"."""
    keys = {key := label_key(label), ANYTHING}
    while key := _kinds().get(key, ""):
        keys.add(key)
    return frozenset(keys)


@_memoised
def attribute_key(attribute: str) -> str:
    """Return what all wordings of an attribute share: "grey" and "gray" have one key."""
    words = tokens(attribute)
    text = " ".join([*map(_stem, map(base_verb, words[:1])), *words[1:]])
    return _squeezed(_same_attributes().get(" ".join(words), text)) or attribute


def attribute_keys(attribute: str) -> frozenset[str]:
    """Return the keys that match an attribute. "Black and white" has two."""
    return frozenset(map(attribute_key, attribute.split(" and ")))


def _squeezed(phrase: str) -> str:
    return phrase.replace(" ", "").replace("-", "")


@cache
def _fillers() -> frozenset[str]:
    return frozenset(("a", "an", "the", *phrases(english()["tags"]["B"])))


@cache
def _same(section: str) -> dict[str, str]:
    groups = map(phrases, english()[section])
    return {name: group[0] for group in groups for name in group}


@cache
def _same_labels() -> dict[str, str]:
    pairs = _same("same_labels").items()
    return {_squeezed(singular(name)): _squeezed(singular(first)) for name, first in pairs}


@cache
def _same_attributes() -> dict[str, str]:
    return {name: _stem(first) for name, first in _same("same_attributes").items()}


@cache
def _kinds() -> dict[str, str]:
    kinds = english()["kinds"].items()
    return {label_key(name): label_key(kind) for kind, text in kinds for name in phrases(text)}
