"""Warnings of mistakes that leave a file valid but change its meaning. They need the whole file."""

import re
from collections.abc import Iterable, Iterator, Sequence

from sgg.formats.base import Source
from sgg.structures.graph import Id, SceneGraph

_RELATION_WORDS = r"relation|tripl|edges|links|rels|rel_(?!cat|class|label|name)"
RELATION_KEY = re.compile(rf"(?:[\w -]{{0,30}}[_ -])?(?:{_RELATION_WORDS})[\w -]{{0,30}}", re.I)
# A list of entries under such a key, or a list under any key whose first entry has a subject.
_RELATION_LIST = re.compile(
    rf'"({RELATION_KEY.pattern})"\s*:\s*\[\s*[\[{{]'
    r'|"([^"]{1,60})"\s*:\s*\[\s*\{[^{}]{0,200}?"subj\w*"\s*:',
    re.I,
)


class IdsAsPositions:
    """Watches for relations that give their objects' ids in place of positions.

    One subject or object that is not an object's id shows that the file means positions.
    """

    def __init__(self) -> None:
        self.is_refuted = False
        self._first: tuple[str, int, int] | None = None

    def add(self, record: str, ids: Sequence[Id | None], ends: Iterable[int]) -> None:
        """Take in one image: its objects' ids in order, and the ends of its relations."""
        positions = {str(given).strip(): position for position, given in enumerate(ids)}
        for end in ends:
            if (position := positions.get(str(end))) is None:
                self.is_refuted = True
            elif position != end:
                self._first = self._first or (record, end, position)

    def warn(self, source: Source, hint: str) -> None:
        if self._first and not self.is_refuted:
            record, end, position = self._first
            message = (
                "every subject and object in the file is also an object's id, but they are read "
                f"as positions from 0: the object with the id {end} is at position {position}."
            )
            source.warn("ids-as-positions", record, f"{message} {hint}")


class UnreadRelations:
    """Watches for a file that gives no relation, and yet has what looks like a list of them."""

    def __init__(self) -> None:
        self.is_refuted = False  # a relation has been read
        self._first: tuple[str, str] | None = None

    def add(self, record: str, text: str) -> None:
        """Take in the JSON text of a record that gave no relation."""
        if not (self.is_refuted or self._first) and (found := _RELATION_LIST.search(text)):
            self._first = record, found[1] or found[2]

    def warn(self, source: Source, right_key: str) -> None:
        if self._first and not self.is_refuted:
            warn_of_unread_key(source, *self._first, right_key)


def warn_of_unread_key(source: Source, record: str, key: str, right_key: str) -> None:
    hint = f"If those are relations, rename the key to {right_key!r}."
    if key == right_key:
        hint = "Write that key once in a record, where docs/formats.md shows it."
    message = f"the file gives no relations, and the list under {key!r} is not read. {hint}"
    source.warn("unread-key", record, message)


def with_key_check(
    graphs: Iterable[SceneGraph], source: Source, right_key: str
) -> Iterator[SceneGraph]:
    """Yield a JSON file's graphs. If none has a relation, search its start for a misnamed key."""
    unread = UnreadRelations()
    for graph in graphs:
        unread.is_refuted |= bool(len(graph.pairs))
        yield graph
    if not (source.faults or any(what.startswith("relations") for what in source.counts)):
        unread.add("first images", source.head)
    unread.warn(source, right_key)
