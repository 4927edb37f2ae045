"""The names and predicates that a user asks for, as words or as `@FILE`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from sgg.formats.records import clean_name
from sgg.io.text import UTF8, read_text
from sgg.structures.errors import ConfigError

MAX_WORDS = {"names": 20_000, "predicates": 2_000}
MAX_PREDICATE_LENGTH = 100  # characters


def read_words(given: str | Iterable[str], kind: str, encoding: str = UTF8) -> tuple[str, ...]:
    """Return the "names" or "predicates" of `given`, where "@FILE" stands for a file's lines.

    Raises:
        ConfigError: if there is none or too many, or if two differ only in case.
    """
    if isinstance(given, str) and not given.startswith("@"):
        raise ConfigError(f"{kind} is the text {given!r}. Give a list of {kind}, or '@FILE'.")
    items = [given] if isinstance(given, str) else list(given)
    found: dict[str, tuple[str, str]] = {}
    for word, place in _placed(items, kind, encoding):
        first, first_place = found.setdefault(word.casefold(), (word, place))
        if first != word:
            raise ConfigError(
                f"{place}: {word!r} differs only in case from {first!r} ({first_place}), and the "
                "model cannot tell them apart. Keep one."
            )
        if kind == "predicates" and len(word) > MAX_PREDICATE_LENGTH:
            raise ConfigError(
                f"{place}: {word[:40]!r}... has {len(word)} characters, and the limit is "
                f"{MAX_PREDICATE_LENGTH}. Give a few words for each predicate, one a line."
            )
        if len(found) > MAX_WORDS[kind]:
            raise ConfigError(
                f"{place}: is past the limit of {MAX_WORDS[kind]:,} {kind}. Give fewer."
            )
    if not found:
        raise ConfigError(f"The list of {kind} is empty. Give at least one, or leave it out.")
    return tuple(word for word, _ in found.values())


def _placed(items: Sequence[object], kind: str, encoding: str) -> Iterator[tuple[str, str]]:
    """Yield each word with where it stands, for messages."""
    for number, item in enumerate(items, start=1):
        if not isinstance(item, str) or not clean_name(item).removeprefix("@"):
            raise ConfigError(f"{kind}, entry {number}: {item!r} is not a word. Remove it.")
        if not item.startswith("@"):
            yield clean_name(item), f"{kind}, entry {number}"
            continue
        path = Path(item[1:]).expanduser()
        lines = [clean_name(line) for line in read_text(path, encoding).splitlines()]
        if not any(lines):
            raise ConfigError(f"{path}: is empty. Write the {kind} in it, one a line.")
        yield from ((word, f"{path}, line {n}") for n, word in enumerate(lines, start=1) if word)
