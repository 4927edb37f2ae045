"""The names and predicates that a user asks for, as words or as `@FILE`."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from sgg.formats.records import clean_name
from sgg.io.text import UTF8, read_text
from sgg.models.relation.model import RelationModel
from sgg.structures.errors import ConfigError, list_some

logger = logging.getLogger(__name__)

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


def look_for(
    model: RelationModel, names: Sequence[str], renames: Mapping[str, str]
) -> dict[str, str]:
    """Have an open-vocabulary model detect only `names`. Return its own label for each."""
    known, name_of = model.vocabulary.object_ids, dict[str, str]()
    for name in names:
        # A stored label has training statistics, and needs no text model.
        plain = name.casefold().replace("_", " ")
        label = renames.get(name) or (plain if name not in known and plain in known else name)
        if name_of.setdefault(label, name) != name:
            raise ConfigError(
                f"The names {name_of[label]!r} and {name!r} are both {label!r} to the model. "
                "Keep one."
            )
    if not model.extend_vocabulary(name_of):
        model.detector.look_for(list(name_of))
        return {name: label for label, name in name_of.items()}
    raise ConfigError("This model's relation head takes no new labels. Give names that it knows.")


def use_predicates(model: RelationModel, predicates: Sequence[str]) -> None:
    """Have any model predict only `predicates`, and say which it was not trained on."""
    if by_meaning := model.use_predicates(predicates):
        listed = [f"{name!r} (as {nearest!r})" for name, nearest in by_meaning.items()]
        logger.warning(
            "The relation head knows these predicates only by their meaning: %s. If one is "
            "misread, reword it, or teach it with `sgg fit --model open-vocab`.",
            list_some(listed, 100),
        )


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
