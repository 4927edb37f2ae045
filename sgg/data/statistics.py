"""How often each predicate occurs, and joins each ordered pair of classes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from sgg.formats.api import read
from sgg.formats.base import VG_VAL_IMAGES, Source, raise_faults
from sgg.formats.builtin.vg150_files import Vg150Files, shared_sides
from sgg.formats.table import GraphTable
from sgg.io.text import UTF8
from sgg.structures.errors import DataError, list_some
from sgg.structures.graph import Integers, SceneGraph
from sgg.structures.packed import Mask
from sgg.structures.vocabulary import Vocabulary

_MAX_PENDING = 2**22  # rows that wait to be counted


class TripletCounts:
    """Sparse (C, C, K) counts by subject, object and predicate. Predicate 0 is "no relation"."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.shape = (vocabulary.num_classes, vocabulary.num_classes, vocabulary.num_predicates)
        self._cells, self._counts = np.zeros((2, 0), np.int64)
        self._pending: list[Integers] = []
        self._pending_rows = 0

    def add_image(
        self, labels: Integers, pairs: Integers, predicates: Integers, background: Mask
    ) -> None:
        """Count an image's relations, and the (N, N) pairs that stand for having none."""
        _, classes, slots = self.shape
        cells = (labels[:, None] * classes + labels) * slots
        self._pending += [cells[pairs[:, 0], pairs[:, 1]] + predicates, cells[background]]
        self._pending_rows += len(pairs) + len(self._pending[-1])
        if self._pending_rows > max(_MAX_PENDING, len(self._cells)):
            self._count_pending()

    def nonzero(self) -> tuple[Integers, Integers]:
        """Return the (3, n) ids that were counted, in ascending order, and their (n,) counts."""
        self._count_pending()
        return np.stack(np.unravel_index(self._cells, self.shape)), self._counts

    def _count_pending(self) -> None:
        new, counts = np.unique(
            np.concatenate([self._cells[:0], *self._pending]), return_counts=True
        )
        self._cells, cell = np.unique(np.r_[self._cells, new], return_inverse=True)
        self._counts = np.bincount(cell, np.r_[self._counts, counts]).astype(np.int64)
        self._pending, self._pending_rows = [], 0


def count_triplets(counts: TripletCounts, table: GraphTable, vocabulary: Vocabulary) -> None:
    """Add a data set's relations to `counts`, and its unrelated ordered pairs."""
    for graph in table:
        labels = _ids(graph.labels.tolist(), vocabulary.object_ids)
        predicates = _ids(graph.predicates.tolist(), vocabulary.predicate_ids)
        counts.add_image(labels, graph.pairs, predicates, unrelated_pairs(graph))


def unrelated_pairs(graph: SceneGraph) -> Mask:
    """Return (N, N) which ordered pairs of distinct objects have no relation."""
    unrelated = ~np.eye(len(graph.boxes), dtype=bool)
    unrelated[graph.pairs[:, 0], graph.pairs[:, 1]] = False
    return unrelated


def predicate_counts(table: GraphTable, vocabulary: Vocabulary) -> NDArray[np.float64]:
    """Return (K,) the number of ordered pairs with each predicate, by id.

    Training samples one of a pair's relations, so a pair that has three gives each a third.
    """
    pairs = np.column_stack([table.images_of("pairs"), table.column("pairs")])
    _, pair, relations = np.unique(pairs, axis=0, return_inverse=True, return_counts=True)
    ids = _predicate_ids(table, vocabulary)
    return np.bincount(ids, 1 / relations[pair], vocabulary.num_predicates).astype(np.float64)


def label_counts(table: GraphTable, vocabulary: Vocabulary) -> NDArray[np.int64]:
    """Return (2, labels): each label's uses as an object, and as a relation's subject or object."""
    ids = _ids(table.vocabulary.objects, vocabulary.object_ids)
    columns = (table.column("labels"), table.triplet_positions()[:, ::2].ravel())
    return np.stack([np.bincount(ids[c], minlength=vocabulary.num_classes)[1:] for c in columns])


def predicates_by_image(table: GraphTable, vocabulary: Vocabulary) -> list[list[int]]:
    """Return the predicate ids of each image's relations."""
    parts = np.split(_predicate_ids(table, vocabulary), table.counts("pairs").cumsum())
    return [part.tolist() for part in parts[:-1]]


def _predicate_ids(table: GraphTable, vocabulary: Vocabulary) -> Integers:
    used, rows = np.unique(table.column("predicates"), return_inverse=True)
    return _ids([table.vocabulary.predicates[n] for n in used], vocabulary.predicate_ids)[rows]


def count_vg150_triplets(
    counts: TripletCounts,
    source: str,
    vocabulary: Vocabulary,
    val_images: int = VG_VAL_IMAGES,
    *,
    without: Collection[str] = (),
    declared: Vocabulary | None = None,
    encoding: str = UTF8,
) -> None:
    """Add to `counts` as the original counts, whatever the config says.

    That is over the training split, and only relations whose boxes overlap. Slot 0 is the pairs
    that share some area, annotated or not; all pairs of an image that has none.
    The predicates `without` are not counted. `declared` names the classes of files that do not.
    """
    opened = read(source, val_images=val_images, relations=True, overlapping_only=True)
    options = replace(opened.options, split="train", vocabulary=declared, encoding=encoding)
    reading = Source(opened.path, options, is_quiet=True)  # the table has given its warnings
    files = Vg150Files(reading)
    known = files.vocabulary
    for row in files.rows():
        labels = _ids([known.objects[n - 1] for n in row.labels.tolist()], vocabulary.object_ids)
        named = [known.predicates[n - 1] for n in row.predicates.tolist()]
        distinct = ~np.eye(len(labels), dtype=bool)
        sharing = (shared_sides(row.corners[:, None], row.corners) > 0).all(axis=-1) & distinct
        background = sharing if sharing.any() else distinct
        kept = np.array([name not in without for name in named], bool)
        predicates = _ids([*compress(named, kept)], vocabulary.predicate_ids)
        counts.add_image(labels, row.pairs[kept], predicates, background)
    raise_faults(reading.faults)


def _ids(used: Sequence[str], id_of: Mapping[str, int]) -> Integers:
    if unknown := sorted({repr(name) for name in used if name not in id_of}):
        raise DataError(
            f"The training data uses {list_some(unknown)}, which the vocabulary lacks. "
            "Add them to it, or rename them with `sgg data convert --rename`."
        )
    return np.array([id_of[name] for name in used], np.int64)
