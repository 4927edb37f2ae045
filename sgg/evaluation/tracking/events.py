"""Matching predicted events to true ones by their overlap in time."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Self

import numpy as np

from sgg.evaluation.metrics.average_precision import interpolated_precisions
from sgg.structures.events import Event, events_of
from sgg.structures.graph import SceneGraph

MIN_TEMPORAL_IOU = 0.5
_ROUNDING = 1e-9


@dataclass
class EventCounts:
    """The number of true events of each predicate, and the predicted ones with their outcome."""

    true: Counter[str] = field(default_factory=Counter)
    # The predicate, the score, and the temporal IoU of the match, which is 0 without one.
    predicted: list[tuple[str, float, float]] = field(default_factory=list)

    def __iadd__(self, other: Self) -> Self:
        self.true += other.true
        self.predicted += other.predicted
        return self

    def compute(self) -> dict[str, float]:
        """Return the metrics, of which there are none without a true event."""
        if not self.true:
            return {}
        ious = [overlap for _, _, overlap in self.predicted if overlap]
        return {
            "event_mAP": fmean(self.average_precisions().values()),
            "event_recall": len(ious) / self.true.total(),
            "event_precision": len(ious) / max(len(self.predicted), 1),
            "event_tIoU": fmean(ious or [0]),
        }

    def average_precisions(self) -> dict[str, float]:
        """Return the AP of each true predicate. Among equal scores, wrong events come first."""
        correct = defaultdict(list)
        for predicate, _, overlap in sorted(self.predicted, key=lambda row: (-row[1], row[2])):
            correct[predicate].append(overlap > 0)
        return {
            name: float(interpolated_precisions(np.array(correct[name], bool)).sum() / count)
            for name, count in sorted(self.true.items())
        }


def match_events(
    truth: Sequence[SceneGraph],
    predicted: Sequence[SceneGraph],
    partners: Iterable[Mapping[str, str]],
) -> EventCounts:
    """Match the events of one video, best score first, each to a free true event.

    Args:
        truth: the annotated frames, in order.
        predicted: a graph for each of them, with the same `video`, `frame` and `time`.
        partners: for each frame, the true track of each predicted track whose box is matched.
    """
    clock, followed = _Clock(truth), _FollowedTracks(predicted, partners)
    # The events of one triplet of tracks never overlap, so they come in order of start and end.
    true_events: dict[tuple[str, str, str], list[Event]] = defaultdict(list)
    counts, taken = EventCounts(), set()
    for event in events_of(truth):
        true_events[event.subject, event.predicate, event.object].append(event)
        counts.true[event.predicate] += 1
    for event in sorted(events_of(predicted), key=lambda event: -event.score):
        subject, target = (followed.during(event, end) for end in (event.subject, event.object))
        listed = (
            true_events.get((subject, event.predicate, target), []) if subject and target else []
        )
        first = bisect_left(listed, event.first_frame, key=lambda true: true.last_frame)
        last = bisect_right(listed, event.last_frame, key=lambda true: true.first_frame)
        overlaps = {
            true: clock.temporal_iou(true, event)
            for true in listed[first:last]
            if true not in taken and _labels(true) == _labels(event)
        }
        best = max(overlaps, key=overlaps.__getitem__, default=None)
        overlap = overlaps[best] if best else 0
        if is_match := overlap >= MIN_TEMPORAL_IOU - _ROUNDING:
            taken.add(best)
        counts.predicted.append((event.predicate, event.score, overlap * is_match))
    return counts


def _labels(event: Event) -> tuple[str, str]:
    return event.subject_label, event.object_label


class _Clock:
    """When each annotated frame starts and ends: in seconds if they have rising times."""

    def __init__(self, frames: Sequence[SceneGraph]) -> None:
        numbers = [graph.frame for graph in frames]
        starts = np.array([graph.time for graph in frames], float)  # NaN for None
        if not (np.isfinite(starts).all() and (np.diff(starts) > 0).all()):
            starts = np.array(numbers, float)
        # A frame lasts until the next, and the last as long as is usual.
        ends = [*starts[1:], starts[-1] + median(np.diff(starts).tolist() or [1])]
        self._starts = dict(zip(numbers, starts, strict=True))
        self._ends = dict(zip(numbers, ends, strict=True))

    def temporal_iou(self, one: Event, other: Event) -> float:
        early, late = sorted(self._starts[event.first_frame] for event in (one, other))
        soon, last = sorted(self._ends[event.last_frame] for event in (one, other))
        return float((soon - late) / (last - early))


class _FollowedTracks:
    """The true track that each predicted track is matched to, in each frame where it has a box."""

    def __init__(self, frames: Sequence[SceneGraph], partners: Iterable[Mapping[str, str]]) -> None:
        self._frames: dict[str, list[int]] = defaultdict(list)
        self._partners: dict[str, list[str | None]] = defaultdict(list)
        for graph, matched in zip(frames, partners, strict=True):
            for track in map(str, graph.object_ids or ()):
                self._frames[track].append(graph.frame or 0)
                self._partners[track].append(matched.get(track))

    def during(self, event: Event, track: str) -> str | None:
        """Return the true track that at least half of a track's boxes in the event match."""
        frames = self._frames[track]
        span = slice(bisect_left(frames, event.first_frame), bisect_right(frames, event.last_frame))
        partners = self._partners[track][span]
        counts = Counter(partner for partner in partners if partner is not None)
        return next((true for true, n in counts.most_common(1) if 2 * n >= len(partners)), None)
