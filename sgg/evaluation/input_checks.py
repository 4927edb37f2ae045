"""Checks of ground truth and predictions: hard errors, and likely mistakes that lower scores."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sgg.evaluation.crowded import found_objects
from sgg.evaluation.rules import Setup
from sgg.structures.boxes import Boxes
from sgg.structures.errors import DataError, list_some, suggest
from sgg.structures.graph import COLUMNS
from sgg.structures.packed import Indices, PackedGraphs
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import NAME_COLUMNS, Vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class UnknownName:
    """The first use of a name that is outside the vocabulary."""

    kind: str  # "label" or "predicate"
    name: str
    where: str
    known: tuple[str, ...]

    def error(self, hint: str = "Correct it, or give a vocabulary that has it.") -> DataError:
        return DataError(
            f"{self.where}: the {self.kind} {self.name!r} is not in the vocabulary."
            f"{suggest(self.name, self.known)} {hint}"
        )


def encoding_hint(*predicted: str) -> str:
    """Return a hint for names or ids that the ground truth lacks, if they may be garbled."""
    if all(map(str.isascii, predicted)):
        return ""
    return " If letters are garbled, name the predictions' encoding with --pred-encoding."


def unknown_names(graphs: PackedGraphs, vocabulary: Vocabulary) -> Iterator[UnknownName]:
    """Yield the first use of each label and predicate that is outside the vocabulary."""
    for column, numbering in graphs.name_index.items():
        numbers, known = getattr(graphs, column), vocabulary.names_of(column)
        rows = np.flatnonzero(numbers >= len(known))
        names = list(numbering) if len(rows) else []
        for row in rows[np.unique(numbers[rows], return_index=True)[1]]:
            where = graphs.where_row(column, row)
            yield UnknownName(COLUMNS[column].key, names[numbers[row]], where, known)


def check_numbers(graphs: PackedGraphs) -> None:
    """Refuse boxes and scores that are not finite. No reader has checked graphs built in Python."""
    if not np.isfinite(graphs.boxes).all():
        row = np.isfinite(graphs.boxes).all(1).argmin()
        raise DataError(
            f"{graphs.where_row('boxes', row)}: the box is {graphs.boxes[row].tolist()}. "
            "Give four finite numbers."
        )
    for column in ("object_scores", "relation_scores"):
        scores = getattr(graphs, column)
        if not (usable := (scores >= 0) & (scores < np.inf)).all():
            row = usable.argmin()
            raise DataError(
                f"{graphs.where_row(column, row)}: the score is {scores[row]:g}. Give a number "
                "from 0 to 1. If this is a model's own output, its weights may have diverged."
            )


def check_predcls_indices(predicted: PackedGraphs, truth: PackedGraphs) -> None:
    """Refuse PredCls pairs that point outside the ground truth's objects, which they refer to."""
    images = predicted.relation_images
    highest = np.maximum(*predicted.pairs.T) - predicted.object_starts[images]
    counts = np.diff(truth.object_starts)[images]
    if (outside := highest >= counts).any():
        row = outside.argmax()
        raise DataError(
            f"{predicted.where_row('pairs', row)}: it joins object {highest[row]}, but the ground "
            f"truth has {counts[row]} objects, and predcls indices refer to those, from 0. "
            "If the model found its own boxes, the protocol is sgdet."
        )


SAMPLE_IMAGES = 100
SAMPLE_OBJECTS = 10_000
# Another box convention must find this many times as many objects, and this share of all more.
CLEARLY_MORE = 1.25
MIN_GAIN = 0.15
# Given boxes come back from a model's resized frame a little rounded.
GIVEN_BOX_PIXELS = 2
FRACTIONS_BELOW = 1.5
MAX_INVERTED_SHARE = 0.2

Sizes = NDArray[np.float64]  # (n, 2) width and height, NaN where unknown

_XYWH = "[x, y, width, height] (xywh)"
_LAYOUTS: dict[str, Callable[[Boxes], Boxes]] = {
    _XYWH: lambda b: np.c_[b[:, :2], b[:, :2] + b[:, 2:]],
    "[centre x, centre y, width, height] (cxcywh)": lambda b: np.c_[
        b[:, :2] - b[:, 2:] / 2, b[:, :2] + b[:, 2:] / 2
    ],
    "[y1, x1, y2, x2]": lambda b: b[:, [1, 0, 3, 2]],
}
# A resized frame is the photo's times one number for the file, over these lengths.
_FRAMES: dict[str, Callable[[Sizes], Sizes]] = {
    "about {:.3g} times the photo's size": np.ones_like,
    "with a short side of about {:.0f}": lambda sizes: sizes.min(1, keepdims=True),
    "with a long side of about {:.0f}": lambda sizes: sizes.max(1, keepdims=True),
    "a square of about {:.0f}": lambda sizes: sizes,
}


class SanityChecker:
    """Inspects one file of predictions, and then warns once of each kind of likely mistake.

    Args:
        setup: the settings of the evaluation.
        closed: whether the vocabulary was declared, and not gathered from the ground truth.
        harmless: names outside an open vocabulary that the training set has.
        refuses: whether a name outside a closed vocabulary is an error. One that differs only in
            letter case is always a warning.
    """

    def __init__(
        self, setup: Setup, *, closed: bool, harmless: frozenset[str], refuses: bool = True
    ) -> None:
        self._setup, self._closed, self._harmless = setup, closed, harmless
        self._refuses = closed and refuses
        self._resized: list[str] = []
        self._names_met: set[tuple[str, str]] = set()
        self._miscased: list[UnknownName] = []
        self._unknown: list[UnknownName] = []
        self._moved: list[str] = []
        self._unscored: list[str] = []
        self._sample: list[tuple[PackedGraphs, PackedGraphs]] = []

    def watch(self, truth: PackedGraphs, predicted: PackedGraphs) -> None:
        self._watch_names(predicted)
        self._resized += _other_sizes(truth, predicted)
        if self._setup.gives_boxes:
            self._moved += map(predicted.where, _images_with_other_boxes(truth, predicted))
        if self._setup.protocol is not None:
            tied = _images_without_scores(predicted, self._setup.ks[0])
            self._unscored += map(predicted.where, tied)
        sampled = [graphs for _, graphs in self._sample]
        if (
            sum(map(len, sampled)) < SAMPLE_IMAGES
            and sum(len(g.boxes) for g in sampled) < SAMPLE_OBJECTS
        ):
            self._sample.append((truth, predicted))

    def _watch_names(self, predicted: PackedGraphs) -> None:
        for unknown in unknown_names(predicted, self._setup.vocabulary):
            if unknown.name in self._harmless or (unknown.kind, unknown.name) in self._names_met:
                continue
            self._names_met.add((unknown.kind, unknown.name))
            if _plain(unknown.name) in self._plain_names[unknown.kind]:
                self._miscased.append(unknown)
            elif self._refuses:
                raise unknown.error(
                    "Map it to a name that is with --rename OLD=NEW, or count such names as wrong "
                    f"with --unknown-names wrong.{encoding_hint(unknown.name)}"
                )
            else:
                self._unknown.append(unknown)

    @cached_property
    def _plain_names(self) -> dict[str, set[str]]:
        names_of = self._setup.vocabulary.names_of
        return {COLUMNS[column].key: set(map(_plain, names_of(column))) for column in NAME_COLUMNS}

    def warn(self) -> None:
        findings = self._on_names, self._on_scores, self._on_given_boxes, self._on_coordinates
        for message in (message for finding in findings for message in finding()):
            logger.warning("%s", message)

    def _on_names(self) -> Iterator[str]:
        for kind in ("label", "predicate"):
            if found := [name for name in self._miscased if name.kind == kind]:
                first = _first_of(found, "differs from a known one only in letter case or spacing")
                yield f"{first} Names are compared exactly, so spell them as the ground truth does."
            if found := [name for name in self._unknown if name.kind == kind]:
                cause = "never occurs in the ground truth, so it cannot be right"
                hint = "Give --vocabulary to tell a misspelt name from a class these images lack."
                if self._closed:
                    cause = "is not in the vocabulary, and counts as wrong"
                    hint = "--rename OLD=NEW maps it to a name that is."
                garbled = encoding_hint(*(unknown.name for unknown in found))
                yield f"{_first_of(found, cause)} {hint}{garbled}"

    def _on_scores(self) -> Iterator[str]:
        if self._unscored:
            yield (
                f"{self._unscored[0]}: its relations have no scores that tell them apart, and "
                f"their order in the file does not count (images like this: "
                f"{len(self._unscored):,}). Give each one a key named 'score', or a 'rank'."
            )

    def _on_given_boxes(self) -> Iterator[str]:
        if self._moved:
            protocol = self._setup.protocol
            kept = " Indices are read as the ground truth's all the same."
            yield (
                f"{self._moved[0]}: the boxes are not the ground truth's, in its order, as "
                f"{protocol} expects (images like this: {len(self._moved):,})."
                f"{kept if protocol is Protocol.PREDCLS else ''} Keep the objects in the order "
                "given; if the model found its own, the protocol is sgdet."
            )

    def _on_coordinates(self) -> Iterator[str]:
        if not self._sample:
            return
        truth, predicted = map(PackedGraphs.joined, zip(*self._sample, strict=True))
        hint = "Write boxes as [x1, y1, x2, y2] in pixels of the photo at full size."
        for graphs in (truth, predicted):
            if len(graphs.boxes) and graphs.boxes.max() < FRACTIONS_BELOW:
                yield (
                    f"{graphs.source}: the boxes look normalised to 0-1 (fractions of the photo). "
                    f"{hint}"
                )
                return
        enough = range(np.searchsorted(predicted.object_starts[:-1], SAMPLE_OBJECTS))
        cause = _better_convention(truth.select(enough), predicted.select(enough))
        cause = cause or _inverted(predicted)
        if self._resized and not cause:
            cause = f"{self._resized[0]} (images like this: {len(self._resized):,})"
        if cause:
            yield f"{predicted.source}: the boxes are probably {cause}. {hint}"


def _plain(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def _first_of(found: list[UnknownName], cause: str) -> str:
    first, *others = found
    likewise = f" Likewise {list_some([repr(other.name) for other in others])}." if others else ""
    hint = suggest(_plain(first.name), first.known)
    return f"{first.where}: the {first.kind} {first.name!r} {cause}.{hint}{likewise}"


def _images_without_scores(predicted: PackedGraphs, min_k: int) -> list[int]:
    """Return the images whose top K, or best predicate for a pair, no score decides."""
    ordered = (predicted.relation_scores != 1) | (predicted.ranks >= 0)
    if ordered.all():  # nearly always, which saves the time of the rest
        return []
    images = predicted.relation_images
    blind = np.flatnonzero((np.bincount(images, ordered) == 0)[images])
    triplets = np.c_[images[blind], predicted.pairs[blind], predicted.predicates[blind]]
    rows = np.unique(triplets, axis=0)
    shares_a_pair = (rows[1:, :3] == rows[:-1, :3]).all(1)
    crowded = np.flatnonzero(np.bincount(rows[:, 0]) > min_k)
    return np.union1d(rows[1:, 0][shares_a_pair], crowded).tolist()


def _images_with_other_boxes(truth: PackedGraphs, predicted: PackedGraphs) -> list[int]:
    """Return the images whose predicted boxes are not the given ones, in order."""
    counts, true_counts = np.diff(predicted.object_starts), np.diff(truth.object_starts)
    differs = (counts != true_counts) & (counts > 0)
    alike = counts == true_counts
    boxes = predicted.boxes[alike[predicted.object_images]]
    rows = alike[truth.object_images]
    true_boxes, images = truth.boxes[rows], truth.object_images[rows]
    # A model may be given the ground-truth boxes clipped to the photo.
    limits = np.tile(truth.sizes, 2)[images]
    boxes, true_boxes = (np.fmin(np.maximum(side, 0), limits) for side in (boxes, true_boxes))
    differs[images[(abs(boxes - true_boxes) > GIVEN_BOX_PIXELS).any(1)]] = True
    return np.flatnonzero(differs).tolist()


def _inverted(predicted: PackedGraphs) -> str | None:
    count = np.count_nonzero((predicted.boxes[:, 2:] < predicted.boxes[:, :2]).any(1))
    if count <= MAX_INVERTED_SHARE * len(predicted.boxes):
        return None
    return f"in the form {_XYWH}: {count:,} of {len(predicted.boxes):,} end before they begin"


def _other_sizes(truth: PackedGraphs, predicted: PackedGraphs) -> Iterator[str]:
    for image in np.flatnonzero((abs(truth.sizes - predicted.sizes) > GIVEN_BOX_PIXELS).any(1)):
        true, own = truth.images[int(image)], predicted.images[int(image)]
        yield (
            f"in a resized frame: image {own.id} is {own.width} by {own.height} here, "
            f"and {true.width} by {true.height} in the ground truth"
        )


def _better_convention(truth: PackedGraphs, predicted: PackedGraphs) -> str | None:
    """Return another box convention, if it finds clearly more ground-truth objects."""
    as_written = _objects_found(truth, predicted)
    if CLEARLY_MORE * as_written > len(truth.boxes):
        return None
    found = {
        cause: _objects_found(truth, replace(predicted, boxes=boxes.astype(np.float32)))
        for cause, boxes in _conventions(truth, predicted)
    }
    best = max(found, key=found.__getitem__)
    gain = max(2, MIN_GAIN * len(truth.boxes))
    if found[best] < max(CLEARLY_MORE * as_written, as_written + gain):
        return None
    return (
        f"{best}: read that way, they match {found[best]:,} of the first {len(truth.boxes):,} "
        f"ground-truth objects, against {as_written:,} as written"
    )


def _conventions(truth: PackedGraphs, predicted: PackedGraphs) -> Iterator[tuple[str, Boxes]]:
    for layout, convert in _LAYOUTS.items():
        yield f"in the form {layout}", convert(predicted.boxes)
    sizes, (rows, true_rows) = truth.sizes, _same_label_pairs(truth, predicted)
    for frame, lengths_of in _FRAMES.items():
        lengths = np.broadcast_to(lengths_of(sizes), sizes.shape)[predicted.object_images]
        with np.errstate(all="ignore"):
            ratios = predicted.boxes[rows, 2:] / truth.boxes[true_rows, 2:] * lengths[rows]
        if len(ratios := ratios[np.isfinite(ratios) & (ratios > 0)]):
            factor = float(np.median(ratios))
            boxes = np.nan_to_num(predicted.boxes * np.tile(lengths, 2) / factor)
            yield f"in a resized frame, {frame.format(factor)}", boxes


def _same_label_pairs(truth: PackedGraphs, predicted: PackedGraphs) -> tuple[Indices, Indices]:
    """Return, for each image and label on both sides, the best detection and a ground-truth box."""
    order = np.argsort(-predicted.object_scores, kind="stable")
    keys, true_keys = (g.object_images << 32 | g.labels for g in (predicted, truth))
    _, rows, true_rows = np.intersect1d(keys[order], true_keys, return_indices=True)
    return order[rows], true_rows


def _objects_found(truth: PackedGraphs, predicted: PackedGraphs) -> int:
    return int(found_objects(truth, predicted, 0.5, 1, same_label=True).sum())
