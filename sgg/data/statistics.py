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

Counts = NDArray[np.int32]  # (classes, classes, predicates) subject, object; ids count from 1


def frequency_counts(table: GraphTable, vocabulary: Vocabulary) -> Counts:
    """Return the relations' counts. Predicate 0 is the unrelated ordered pairs, plus 1."""
    counts = _no_counts(vocabulary)
    for graph in table:
        labels = _ids(graph.labels.tolist(), vocabulary.object_ids)
        predicates = _ids(graph.predicates.tolist(), vocabulary.predicate_ids)
        _add_image(counts, labels, graph.pairs, predicates, unrelated_pairs(graph))
    return counts


def unrelated_pairs(graph: SceneGraph) -> Mask:
    """Return (N, N) which ordered pairs of distinct objects have no relation."""
    unrelated = ~np.eye(len(graph.boxes), dtype=bool)
    unrelated[graph.pairs[:, 0], graph.pairs[:, 1]] = False
    return unrelated


def predicate_counts(table: GraphTable, vocabulary: Vocabulary) -> NDArray[np.float64]:
    """Return (K,) the ordered pairs that each predicate joins, by id.

    Training samples one of a pair's relations, so a pair that has three gives each a third.
    """
    pairs = np.column_stack([table.images_of("pairs"), table.column("pairs")])
    _, pair, relations = np.unique(pairs, axis=0, return_inverse=True, return_counts=True)
    ids = _predicate_ids(table, vocabulary)
    return np.bincount(ids, 1 / relations[pair], vocabulary.num_predicates).astype(np.float64)


def label_counts(table: GraphTable, vocabulary: Vocabulary) -> NDArray[np.int64]:
    """Return (2, labels): each label's objects, and the relations that it is an end of."""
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


def vg150_frequency_counts(
    source: str,
    vocabulary: Vocabulary,
    val_images: int = VG_VAL_IMAGES,
    *,
    without: Collection[str] = (),
    declared: Vocabulary | None = None,
    encoding: str = UTF8,
) -> Counts:
    """Return the frequency counts as the original computes them, whatever the config says.

    That is over the training split, and only relations whose boxes overlap. Slot 0 is one more
    than the pairs that share some area, annotated or not; all pairs of an image that has none.
    The predicates `without` are not counted. `declared` names the classes of files that do not.
    """
    opened = read(source, val_images=val_images, relations=True, overlapping_only=True)
    options = replace(opened.options, split="train", vocabulary=declared, encoding=encoding)
    reading = Source(opened.path, options, is_quiet=True)  # the table has given its warnings
    files = Vg150Files(reading)
    known = files.vocabulary
    counts = _no_counts(vocabulary)
    for row in files.rows():
        labels = _ids([known.objects[n - 1] for n in row.labels.tolist()], vocabulary.object_ids)
        named = [known.predicates[n - 1] for n in row.predicates.tolist()]
        distinct = ~np.eye(len(labels), dtype=bool)
        sharing = (shared_sides(row.corners[:, None], row.corners) > 0).all(axis=-1) & distinct
        background = sharing if sharing.any() else distinct
        kept = np.array([name not in without for name in named], bool)
        predicates = _ids([*compress(named, kept)], vocabulary.predicate_ids)
        _add_image(counts, labels, row.pairs[kept], predicates, background)
    raise_faults(reading.faults)
    return counts


def _no_counts(vocabulary: Vocabulary) -> Counts:
    classes = vocabulary.num_classes
    counts = np.zeros((classes, classes, vocabulary.num_predicates), np.int32)
    counts[:, :, 0] = 1
    return counts


def _add_image(
    counts: Counts,
    labels: Integers,
    pairs: Integers,
    predicates: Integers,
    background: Mask,
) -> None:
    one = np.int32(1)  # of the array's own type, or `add.at` takes its slow path
    np.add.at(counts, (labels[pairs[:, 0]], labels[pairs[:, 1]], predicates), one)
    subjects, objects = background.nonzero()
    np.add.at(counts[:, :, 0], (labels[subjects], labels[objects]), one)


def _ids(used: Sequence[str], id_of: Mapping[str, int]) -> Integers:
    if unknown := sorted({repr(name) for name in used if name not in id_of}):
        raise DataError(
            f"The training data uses {list_some(unknown)}, which the vocabulary lacks. "
            "Add them to it, or rename them with `sgg data convert --rename`."
        )
    return np.array([id_of[name] for name in used], np.int64)
