"""Splits that depend on nothing but the images' ids and a seed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from sgg.formats.table import GraphTable
from sgg.io.hashing import text_digest
from sgg.structures.errors import DataError, list_some
from sgg.structures.graph import file_keys


def hold_out(table: GraphTable, fraction: float, seed: int) -> tuple[GraphTable, GraphTable]:
    """Return the images that are kept, and the rounded `fraction` of them that is held out."""
    kept, held = divide(table, [fraction], seed)
    return kept, held


def divide(
    table: GraphTable, fractions: Sequence[float], seed: int, groups: Sequence[str] | None = None
) -> list[GraphTable]:
    """Return the remaining images, then a split for each fraction, all in the table's order.

    Images with the same entry in `groups` stay together, so the sizes are then approximate.
    """
    if not (all(0 <= fraction <= 1 for fraction in fractions) and sum(fractions) <= 1):
        given = " and ".join(f"{fraction:g}" for fraction in fractions if fraction)
        raise DataError(f"Cannot hold out {given} of the images. Give fractions from 0 to 1.")
    members = defaultdict(list)
    for position, group in enumerate(table.ids if groups is None else groups):
        members[group].append(position)
    waiting = in_seeded_order(members, seed)
    splits = np.zeros(len(table), np.int64)
    for split, fraction in enumerate(fractions, start=1):
        wanted, passed_over = round(fraction * len(table)), []
        for group in waiting:
            if len(members[group]) < 2 * wanted:  # taking it brings the size nearer
                splits[members[group]] = split
                wanted -= len(members[group])
            else:
                passed_over.append(group)
        waiting = passed_over
    return [table.select(splits == split) for split in range(len(fractions) + 1)]


def in_seeded_order(ids: Iterable[str], seed: int) -> list[str]:
    """Return the ids in a random order that is the same on every machine and in every version."""
    return sorted(ids, key=lambda each: text_digest(f"{seed}:{each}", "surrogateescape"))


def groups_by_id(table: GraphTable, pattern: str) -> list[str]:
    """Return what `pattern`, or its first group if it has one, matches in each id."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise DataError(f"{pattern!r} is not a regular expression ({error}). Fix it.") from error
    matches = map(compiled.search, table.ids)
    groups = [match and match[min(1, compiled.groups)] for match in matches]
    return _complete(groups, table, f"{pattern!r} matches nothing in the ids of")


def groups_by_key(table: GraphTable, key: str) -> list[str]:
    """Return each image's value under a key of the graph file, such as "video"."""
    values = (file_keys(graph, "image")[0].get(key) for graph in table)
    groups = [None if value is None else str(value) for value in values]
    return _complete(groups, table, f"The key {key!r} is missing from")


def _complete(groups: Sequence[str | None], table: GraphTable, cause: str) -> list[str]:
    if lacking := [name for name, group in zip(table.ids, groups, strict=True) if not group]:
        raise DataError(f"{cause} images {list_some(lacking)}. Give every image a group.")
    return list(filter(None, groups))
