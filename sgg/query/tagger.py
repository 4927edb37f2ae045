"""The part-of-speech tagger of queries. english.yaml explains the tags, and holds the rules."""

import re
from collections.abc import Iterable
from functools import cache

from sgg.query.words import (
    base_verb,
    english,
    label_keys,
    listed,
    phrases,
    prepositions,
    singular,
    tokens,
    verb_form,
)


class Tagger:
    """Tags a query's words. It knows common English, and the names of the graphs to search."""

    def __init__(
        self,
        labels: Iterable[str] = (),
        predicates: Iterable[str] = (),
        attributes: Iterable[str] = (),
    ) -> None:
        closed = _closed_classes()
        self._labels = {singular(" ".join(tokens(label))) for label in labels}
        self._nouns = self._labels | listed("compounds", "nouns", "ing_nouns")
        self._adjectives = set(_adjectives())
        for words in map(tokens, attributes):
            if closed.keys().isdisjoint(words):
                self._adjectives.add(" ".join(words))
        self._own_verbs: set[str] = set()
        self._predicates: set[str] = set()  # those that are more than a verb and a preposition
        for words in map(tokens, predicates):
            words = words[1:] if len(words) > 1 and closed.get(words[0]) == "B" else words
            if not words or " ".join(words) in closed:
                continue
            is_verb = words[0] not in closed and words[0] not in _adjectives()
            if len(words) > 1 and not (is_verb and " ".join(words[1:]) in closed):
                self._predicates.add(_with_base_verb(words))
            elif words[0] not in closed:
                # The base form of a verb that no list has is a guess, which may lack its e.
                self._own_verbs |= {base_verb(words[0]), base_verb(words[0]) + "e"}
        self._own_verbs -= {verb + "e" for verb in listed("verbs", "noun_verbs", "rare_verbs")}
        self._verbs = self._own_verbs | listed("verbs", "noun_verbs")
        every = (*closed, *self._nouns, *self._adjectives, *self._predicates)
        self._longest = max(phrase.count(" ") for phrase in every) + 1

    def tag(self, text: str) -> tuple[list[str], str]:
        """Return the text's words, with each known phrase as one, and a tag for each."""
        rest = re.sub(english()["opening"], "", " ".join(tokens(text)), count=1).split()
        words, tags = [], ""
        while rest:
            for length in range(min(len(rest), self._longest), 0, -1):
                if (
                    tag := self._phrase_tag(rest[:length])
                    if length > 1
                    else self._word_tag(rest[0])
                ):
                    break
            if tag != "-":
                words.append(" ".join(rest[:length]))
                tags += tag
            rest = rest[length:]
        for before, targets, after, new in _rules():
            for place, tag in enumerate(tags):
                if tag in targets and after.match(tags, place + 1) and before.search(tags[:place]):
                    tags = tags[:place] + new + tags[place + 1 :]
        return words, tags

    def _phrase_tag(self, words: list[str]) -> str:
        """Return a known phrase's tag, or else an empty text."""
        phrase, closed = " ".join(words), _closed_classes()
        if singular(phrase) in self._nouns:
            return _noun_tag(phrase)
        if _with_base_verb(words) in self._predicates and phrase not in closed:
            return "P"
        if closed.get(phrase) == "-" and singular(words[0]) in self._labels:
            return ""  # "herd of" says nothing, unless herds are labelled
        return closed.get(phrase) or ("A" if phrase in self._adjectives else "")

    def _word_tag(self, word: str) -> str:
        if tag := _closed_classes().get(word):
            return tag
        is_noun = singular(word) in self._nouns
        if word in english()["counts"] or (re.fullmatch("[1-9][0-9]?", word) and not is_noun):
            return "Q"
        if _noun_tag(word) == "M":
            return "M"
        base, form = verb_form(word, self._verbs) or (word, "")
        if not form and re.search(english()["participle_ending"], word):
            form = "G" if word.endswith("ing") else "E"
        if form == "G":
            return "J" if is_noun else "G"
        if form == "E" and word not in listed("adjectives"):
            return "V" if is_noun else "E"
        if word in self._adjectives and (form != "V" or base not in listed("verbs", "noun_verbs")):
            return "L" if is_noun or word not in listed("adjectives", "colours") else "A"
        if form:
            return form if is_noun or (base in listed("noun_verbs") - self._own_verbs) else "F"
        if not is_noun and re.search(english()["adjective_ending"], word):
            return "A"
        return _noun_tag(word)


def _noun_tag(phrase: str) -> str:
    if "person" in label_keys(phrase):
        return "M"
    return "N" if singular(phrase) == phrase else "U"


def _with_base_verb(words: list[str]) -> str:
    """Return what the forms of a predicate of several words share."""
    return " ".join([base_verb(words[0]).removesuffix("e"), *words[1:]])


@cache
def _closed_classes() -> dict[str, str]:
    tags = {word: tag for tag, text in english()["tags"].items() for word in phrases(text)}
    return tags | dict.fromkeys(prepositions(), "P")


@cache
def _adjectives() -> frozenset[str]:
    shaded = {f"{shade} {colour}" for shade in listed("shades") for colour in listed("colours")}
    return listed("adjectives", "colours", "noun_adjectives") | shaded


@cache
def _rules() -> list[tuple[re.Pattern[str], str, re.Pattern[str], str]]:
    return [
        (re.compile(f"(?:{before})$"), targets, re.compile(after), new)
        for before, targets, after, new in english()["rules"]
    ]
