"""From an English sentence to the small graph that it describes.

The gallery page has a JavaScript port of this file, tagger.py and words.py: see page_grammar.py.
"""

import re
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from sgg.query.tagger import Tagger
from sgg.query.words import (
    ANYTHING,
    base_predicate,
    english,
    label_key,
    label_keys,
    listed,
    prepositions,
    singular,
)
from sgg.structures.errors import ConfigError

EXAMPLE = 'Write something like "a man wearing a hat and riding a brown horse".'
MAX_WORDS = 60

# A noun phrase, a predicate, adjectives that stand alone, or any other word.
_CHUNK = re.compile(
    r"(?P<noun>[DTZ]*Q?(?:A[AC,]*)?N+|[IRO])|(?P<link>B*[FGE]P*|B*P+)|(?P<quality>B*A(?:[C,]*A)*)|."
)


@dataclass
class QueryObject:
    """An object that a query asks for. `count` is how many such objects there must be."""

    label: str
    attributes: list[str] = field(default_factory=list)
    count: int = 1


class QueryRelation(NamedTuple):
    """A relation that a query asks for, between two rows of its objects."""

    subject: int
    predicate: str
    object: int


@dataclass
class Query:
    """The objects and relations that a sentence describes."""

    objects: list[QueryObject] = field(default_factory=list)
    relations: list[QueryRelation] = field(default_factory=list)

    def __str__(self) -> str:
        """Return a text such as "man#1 -[wear]-> hat#2; hat#2 is red"."""
        names = [f"{each.label}#{row}" for row, each in enumerate(self.objects, start=1)]
        parts = [f"{names[s]} -[{predicate}]-> {names[o]}" for s, predicate, o in self.relations]
        related = {row for s, _, o in self.relations for row in (s, o)}
        for row, each in enumerate(self.objects):
            parts += [f"{names[row]} is {attribute}" for attribute in each.attributes]
            if each.count > 1:
                parts.append(f"{each.count} or more of {names[row]}")
            elif not each.attributes and row not in related:
                parts.append(names[row])
        return "; ".join(parts)


def parse(text: str, tagger: Tagger | None = None, *, strict: bool = True) -> Query:
    """Return the graph that a sentence describes, with labels and predicates in base forms.

    Args:
        text: such as "a man wearing a hat and holding a racket".
        tagger: one that knows the names of the graphs to search.
        strict: whether to refuse what cannot be searched for. Otherwise "or" is read as "and", a
            negation is left out with the rest of its clause, and the query may be empty.

    Raises:
        ConfigError: the text names no object, is too long, or has a negation or an "or".
    """
    words, tags = (tagger or _plain_tagger()).tag(text)
    if strict and len(words) > MAX_WORDS:
        raise ConfigError(f"The query is over the limit of {MAX_WORDS} words. {EXAMPLE}")
    if strict and "!" in tags:
        raise ConfigError(
            f"The query {text!r} has {words[tags.index('!')]!r}, but a search finds only what is "
            f"there, all of it at once. {EXAMPLE}"
        )
    tags = "".join("C" if word == "or" else tag for word, tag in zip(words, tags, strict=True))
    tags = re.sub("[BFGEP]*![^C,.]*", lambda negated: "-" * len(negated[0]), tags)
    query = _Reader(words, tags).read()
    if strict and not query.objects:
        raise ConfigError(f"The query {text!r} names no object. {EXAMPLE}")
    return query


@cache
def _plain_tagger() -> Tagger:
    return Tagger()


class _Chunk(NamedTuple):
    kind: str  # a group of _CHUNK, or else the word's tag
    words: list[str]
    tags: str


_END = _Chunk(".", [], "")


class _Reader:
    """Reads chunks from left to right, and attaches each to the objects before it."""

    def __init__(self, words: list[str], tags: str) -> None:
        self.chunks = [
            _Chunk(found.lastgroup or found[0], words[found.start() : found.end()], found[0])
            for found in _CHUNK.finditer(tags)
        ]
        self.query = Query()
        self.subjects: list[int] = []  # of the clause
        self.last: list[int] = []  # the latest noun phrase, with those that "and" joins to it
        self.owners: list[int] = []  # the subjects of the latest predicate
        self.predicate = ""  # the latest of the clause
        self.joint = "."  # what came since the latest noun phrase: "link", C, W, "." or nothing

    def read(self) -> Query:
        while self.chunks:
            chunk = self.chunks.pop(0)
            if chunk.kind == "noun":
                self._read_noun(chunk)
            elif chunk.kind == "link":
                self._read_link(chunk)
            elif chunk.kind == "quality":
                rows = self._owners_of(chunk) if chunk.tags[0] == "B" else self.last
                self._describe(rows, _tagged(chunk, "A"))
            elif chunk.kind in ("W", "."):
                self.joint = chunk.kind
            elif chunk.kind in ("C", ",") and self.joint == "":
                self.joint = "C"
        self.query.relations = list(dict.fromkeys(self.query.relations))
        return self.query

    @property
    def _next(self) -> _Chunk:
        return self.chunks[0] if self.chunks else _END

    def _read_noun(self, chunk: _Chunk) -> None:
        if chunk.tags == "R":
            self._read_pronoun()
            return
        if chunk.tags == "O":
            self._read_reciprocal()
            return
        row = self._object(chunk)
        while self._next.kind == "X":
            self.chunks.pop(0)
            if self._next.kind == "noun":
                owner, row = row, self._object(self.chunks.pop(0))
                self._relate([owner], "have", [row])
        if self.joint == "link" and self.owners:
            self._relate(self.owners, self.predicate, [row])
            self.last = [row]
        elif self.joint == "C" and self.last and not self.predicate:
            self.subjects = self.last = [*self.subjects, row]
        elif self.joint == "C" and self.last and not self._begins_clause(chunk, row):
            self._relate(self.owners, self.predicate, [row])
            self.last = [*self.last, row]
        else:
            self.subjects, self.last, self.predicate = [row], [row], ""
        self.joint = ""

    def _begins_clause(self, chunk: _Chunk, row: int) -> bool:
        """Return whether a noun phrase after "and" is a new subject, and not one more object."""
        if self._next.kind not in ("link", "quality"):
            return False
        if self._next.tags[0] in "BF" or chunk.tags == "I":
            return True
        is_trailing = self.chunks[1:2] and self.chunks[1].tags == "R"  # "with ham and egg on it"
        return not (is_trailing or (self._is_worn(row) and self._is_worn(self.last[-1])))

    def _read_pronoun(self) -> None:
        """Read the end of "a table with a cup on it", which says only that the cup is on it."""
        relations, owners = self.query.relations, self.owners
        holders = [r for r in relations if r.object in owners and r.predicate in ("with", "have")]
        self.query.relations = [r for r in relations if r not in holders]
        others = [row for row in range(len(self.query.objects)) if row not in owners]
        rows = [r.subject for r in holders] or [r for r in self.subjects if r in others]
        if self.joint == "link":
            self._relate(owners, self.predicate, rows or others[-1:])
        self.joint = ""

    def _read_reciprocal(self) -> None:
        """Read the end of "two dogs facing each other", as one dog that faces another."""
        objects, owners = self.query.objects, self.owners
        if self.joint == "link" and len(owners) == 1:
            objects.append(QueryObject(objects[owners[0]].label, objects[owners[0]].attributes))
            objects[owners[0]].count, owners = 1, [owners[0], len(objects) - 1]
        if self.joint == "link":
            self._relate(owners[:1], self.predicate, owners[1:])
        self.joint = ""

    def _read_link(self, chunk: _Chunk) -> None:
        wording = _tagged(chunk, "FGEP")
        if self._next.kind == "noun":
            if not self.query.objects:  # "riding a horse"
                self.query.objects, self.subjects = [QueryObject(ANYTHING)], [0]
            self.owners, self.predicate = self._owners_of(chunk), " ".join(wording)
            self.joint = "link"
            return
        relations = self.query.relations
        if wording == ["on"] and relations and relations[-1].predicate in ("with", "have"):
            relations[-1] = relations[-1]._replace(predicate="wear")  # "with a hat on"
            self.joint = ""
        else:
            self._describe(self._owners_of(chunk), wording[:1])  # "a man is standing"

    def _owners_of(self, chunk: _Chunk) -> list[int]:
        """Return the subjects of a predicate."""
        first, last = chunk.tags[0], self.last
        if self.joint == "W":
            return last or self.subjects
        if self.joint in ("C", ".") and self.predicate and first not in "BF":
            return self.owners
        if self._next.tags == "R" and self.predicate and self.joint == "":
            return self.subjects if first in "BF" else last
        if first in "BF" or not last:
            return self.subjects
        if chunk.words[0] == "of":
            return last[-1:]
        if not self.predicate or (self._is_alive(last[-1]) and self.predicate != "of"):
            return last
        if first == "G":
            is_about_last = self.predicate == "with" and not self._is_alive(self.subjects[0])
            return last if is_about_last else self.subjects
        is_in_place = self.predicate.rpartition(" ")[2] in prepositions()
        if chunk.words[0] == "with" and is_in_place and all(map(self._is_alive, self.owners)):
            return self.owners  # "a man on a beach with a kite"
        return last if first == "E" or chunk.words[0] == "with" else self.owners

    def _object(self, chunk: _Chunk) -> int:
        """Return the row of a noun phrase's object, which is new unless it was named before."""
        objects = self.query.objects
        if chunk.tags == "I" and self.subjects:
            return self.subjects[0]
        nouns = _tagged(chunk, "N") or [english()["pronouns"].get(chunk.words[0], "thing")]
        label = singular(" ".join(nouns))
        attributes = _tagged(chunk, "A")
        taken = self.owners if self.joint == "link" else []
        for row, earlier in enumerate(objects) if chunk.tags[0] == "T" else ():
            is_same = label_key(earlier.label) == label_key(label) and row not in taken
            if is_same and set(attributes) <= set(earlier.attributes):
                return row
        counts = [int(english()["counts"].get(word, word)) for word in _tagged(chunk, "Q")]
        objects.append(QueryObject(label, list(dict.fromkeys(attributes)), max(counts, default=1)))
        if "Z" in chunk.tags and self.subjects[:1] != taken[:1]:  # "holding his hat" says enough
            self._relate(self.subjects[:1], "have", [len(objects) - 1])
        return len(objects) - 1

    def _relate(self, subjects: list[int], wording: str, objects: list[int]) -> None:
        predicate, is_swapped = base_predicate(wording)
        for subject in subjects:
            is_container = wording == "of" and self.query.objects[subject].label in listed(
                "containers"
            )
            for target in objects:
                if is_container:  # "wine has glass" would find the same, but read badly
                    self.query.relations.append(QueryRelation(subject, wording, target))
                elif subject != target:
                    ends = (target, subject) if is_swapped else (subject, target)
                    self.query.relations.append(QueryRelation(ends[0], predicate, ends[1]))

    def _describe(self, rows: list[int], attributes: list[str]) -> None:
        for each in (self.query.objects[row] for row in rows):
            each.attributes = list(dict.fromkeys([*each.attributes, *attributes]))
        self.last, self.joint = [], ""

    def _is_alive(self, row: int) -> bool:
        return not label_keys(self.query.objects[row].label).isdisjoint(("person", "animal"))

    def _is_worn(self, row: int) -> bool:
        label = self.query.objects[row].label.rpartition(" ")[2]
        return "clothes" in label_keys(label) or label in listed("accessories")


def _tagged(chunk: _Chunk, tags: str) -> list[str]:
    return [word for word, tag in zip(chunk.words, chunk.tags, strict=True) if tag in tags]
