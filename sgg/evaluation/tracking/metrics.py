"""HOTA, CLEAR MOT and the identity metrics, as counts that add up over videos.

They follow Luiten et al. (2021), Bernardin and Stiefelhagen (2008) and Ristani et al. (2016),
with the conventions of TrackEval, which is MOTChallenge's scorer.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array, eye_array, hstack
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from sgg.structures.boxes import Boxes, iou
from sgg.structures.packed import Indices, Numbering, starts_of

Values = NDArray[np.float64]

ALPHAS = np.arange(1, 20) / 20  # the IoU thresholds that HOTA averages over
UNMATCHED = -1
_ROUNDING = 1e-12  # an IoU that equals a threshold reaches it, however the two were rounded
_KEPT_MATCH = 1000  # CLEAR prefers the last frame's match to any gain in IoU
_BLOCK = 256  # true boxes whose IoUs are computed at once


class FrameIous(NamedTuple):
    """The nonzero entries of one frame's matrix of IoUs, true boxes by predicted ones."""

    shape: tuple[int, int]
    rows: Indices
    columns: Indices
    ious: Values

    @classmethod
    def of_boxes(cls, truth: Boxes, predicted: Boxes) -> Self:
        parts = []
        for start in range(0, max(len(truth), 1), _BLOCK):
            block = truth[start : start + _BLOCK, None].astype(float)
            ious = iou(block, predicted.astype(float), pad=0)
            rows, columns = ious.nonzero()
            parts.append((rows + start, columns, ious[rows, columns]))
        return cls((len(truth), len(predicted)), *map(np.concatenate, zip(*parts, strict=True)))

    def reach(self, threshold: float) -> NDArray[np.bool_]:
        return self.ious >= threshold - _ROUNDING

    def assign(self, weights: Values) -> Indices:
        """Return the entries of the one-to-one matching with the most weight. 0 forbids one."""
        matrix = np.zeros(self.shape)
        matrix[self.rows, self.columns] = weights
        rows, columns = linear_sum_assignment(-matrix)
        partners = np.full(self.shape[0], UNMATCHED)
        partners[rows] = columns
        return np.flatnonzero((partners[self.rows] == self.columns) & (weights > 0))


class FrameTracks(NamedTuple):
    """The track of each true and each predicted box in a frame, and how the boxes overlap."""

    true_tracks: Sequence[Hashable]
    tracks: Sequence[Hashable]
    overlaps: FrameIous


@dataclass
class TrackCounts:
    """What the metrics are computed from. The arrays have an entry for each of `ALPHAS`."""

    true_boxes: int
    boxes: int
    hota_matches: Values
    hota_ious: Values  # these four are sums over the matches
    association: Values
    association_recall: Values
    association_precision: Values
    clear_matches: int
    clear_ious: float
    switches: int
    identity_matches: int

    def __add__(self, other: Self) -> Self:
        return type(self)(**{key: value + vars(other)[key] for key, value in vars(self).items()})

    def compute(self) -> dict[str, float | int]:
        """Return the metrics as fractions, and CLEAR's three kinds of error as counts."""
        true, predicted, matches = self.true_boxes, self.boxes, self.hota_matches
        detection = _share(matches, true + predicted - matches)
        association = _share(self.association, matches)
        misses, false_alarms = true - self.clear_matches, predicted - self.clear_matches
        fractions = {
            "HOTA": np.sqrt(detection * association),
            "DetA": detection,
            "AssA": association,
            "IDF1": _share(2 * self.identity_matches, true + predicted),
            "MOTA": _share(true - misses - false_alarms - self.switches, true),
            "DetRe": _share(matches, true),
            "DetPr": _share(matches, predicted),
            "AssRe": _share(self.association_recall, matches),
            "AssPr": _share(self.association_precision, matches),
            "LocA": np.where(matches > 0, _share(self.hota_ious, matches), 1),
            "IDR": _share(self.identity_matches, true),
            "IDP": _share(self.identity_matches, predicted),
            "MOTP": _share(self.clear_ious, self.clear_matches),
        }
        counts = {"IDSW": self.switches, "FN": misses, "FP": false_alarms}
        return {key: float(np.mean(value)) for key, value in fractions.items()} | counts


def _share(part: Values | float, whole: Values | float) -> Values:
    return part / np.maximum(whole, 1)


class VideoMatcher:
    """Matches the boxes of one video, frame by frame.

    Only couples of tracks that overlap somewhere are stored, so memory and time grow with the
    frames, and not with true tracks × predicted tracks.

    Args:
        frames: one or more, in order.
        threshold: the minimum IoU of a match in CLEAR and the identity metrics.

    Attributes:
        clear_matches: for each frame, the entries of its overlaps that CLEAR matches.
    """

    def __init__(self, frames: Sequence[FrameTracks], threshold: float) -> None:
        self._frames, self._threshold = frames, threshold
        true_tracks, self._true_lengths = _numbered(frame.true_tracks for frame in frames)
        tracks, self._lengths = _numbered(frame.tracks for frame in frames)
        overlaps = [frame.overlaps for frame in frames]
        # All frames' entries are joined, and each belongs to a couple of tracks.
        keys = [
            true[each.rows] << 32 | own[each.columns]
            for true, own, each in zip(true_tracks, tracks, overlaps, strict=True)
        ]
        couples, self._couples = np.unique(np.concatenate(keys), return_inverse=True)
        self._true_track, self._track = np.divmod(couples, 2**32)
        self._ious = np.concatenate([each.ious for each in overlaps])
        self._starts = starts_of([len(each.ious) for each in overlaps])
        self.clear_matches, self._switches = self._match_for_clear()

    def counts(self) -> TrackCounts:
        clear = self._joined(self.clear_matches)
        matches, ious, association, recall, precision = np.transpose(list(self._hota_sums()))
        return TrackCounts(
            true_boxes=int(self._true_lengths.sum()),
            boxes=int(self._lengths.sum()),
            hota_matches=matches,
            hota_ious=ious,
            association=association,
            association_recall=recall,
            association_precision=precision,
            clear_matches=len(clear),
            clear_ious=float(self._ious[clear].sum()),
            switches=self._switches,
            identity_matches=self._identity_matches(),
        )

    def _by_frame(self) -> Iterator[tuple[FrameIous, Indices]]:
        """Yield each frame's overlaps, and the couple of each entry."""
        for frame, start, end in zip(self._frames, self._starts, self._starts[1:], strict=False):
            yield frame.overlaps, self._couples[start:end]

    def _joined(self, entries: Sequence[Indices]) -> Indices:
        """Return some entries of each frame as positions among those of all frames."""
        return np.concatenate([*map(np.add, entries, self._starts)])

    def _by_couple(self, entries: Indices | slice, weights: Values | None = None) -> Values:
        return np.bincount(self._couples[entries], weights, minlength=len(self._track)).astype(
            float
        )

    def _hota_sums(self) -> Iterator[list[float]]:
        """Yield the five sums of `TrackCounts` for each threshold, from one matching for all."""
        true_lengths, lengths = self._true_lengths[self._true_track], self._lengths[self._track]
        shares = np.concatenate([_shares_of_overlap(frame.overlaps) for frame in self._frames])
        together = self._by_couple(slice(None), shares)
        alignment = together / (true_lengths + lengths - together)
        matched = self._joined(
            [each.assign(alignment[couples] * each.ious) for each, couples in self._by_frame()]
        )
        for alpha in ALPHAS:
            hits = matched[self._ious[matched] >= alpha - _ROUNDING]
            counts = self._by_couple(hits)
            wholes = (true_lengths + lengths - counts, true_lengths, lengths)
            yield [len(hits), self._ious[hits].sum(), *((counts**2 / w).sum() for w in wholes)]

    def _match_for_clear(self) -> tuple[list[Indices], int]:
        """Return each frame's matched entries, and the number of identity switches."""
        last_couple = np.full(len(self._true_lengths), UNMATCHED)  # of each true track
        last_step = np.full(len(self._track), -2)  # at which each couple was matched
        matches, switches, step = [], 0, 0
        for overlaps, couples in self._by_frame():
            weights = overlaps.ious + _KEPT_MATCH * (last_step[couples] == step - 1)
            matches.append(overlaps.assign(weights * overlaps.reach(self._threshold)))
            matched = couples[matches[-1]]
            before = last_couple[self._true_track[matched]]
            switches += int(((before != UNMATCHED) & (before != matched)).sum())
            last_couple[self._true_track[matched]], last_step[matched] = matched, step
            # As in TrackEval, a frame that is empty on either side breaks no match.
            step += all(overlaps.shape)
        return matches, switches

    def _identity_matches(self) -> int:
        """Return the most boxes that match under one mapping of true tracks to predicted ones."""
        counts = self._by_couple(np.flatnonzero(self._ious >= self._threshold - _ROUNDING))
        if not len(met := np.flatnonzero(counts)):
            return 0
        # The solver matches every row, so each gets a spare column, and all weights 1 more.
        weights = csr_array((counts[met] + 1, (self._true_track[met], self._track[met])))
        weights = hstack([weights, eye_array(weights.shape[0])], format="csr")
        rows, columns = min_weight_full_bipartite_matching(weights, maximize=True)
        return int(weights[rows, columns].sum()) - len(rows)


def _numbered(frames: Iterable[Sequence[Any]]) -> tuple[list[Indices], Indices]:
    """Return each frame's tracks as numbers from 0, and the number of boxes in each track."""
    tracks = list(map(Numbering().numbers, frames))
    return tracks, np.bincount(np.concatenate(tracks))


def _shares_of_overlap(overlaps: FrameIous) -> Values:
    """Return each IoU as a share of all the IoUs that either of its boxes has."""
    _, rows, columns, ious = overlaps
    return ious / (np.bincount(rows, ious)[rows] + np.bincount(columns, ious)[columns] - ious)
