"""Linking each frame's detections to tracks, by motion, appearance and label.

The three are log-likelihood ratios of "this track" against "a new object", so they add up, and
a link needs a sum above zero. Distances are in units of the object's size, and times in seconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sgg.structures.boxes import Boxes
from sgg.tracking.pixels import Array

MEMORY_SECONDS = 3.0  # for which a lost track can be found again

# Standard deviations, of a box's centre x and y and the logs of its width and height.
_NOISE = np.array([0.07, 0.07, 0.12, 0.08])  # of a detection
_NEW = np.array([2.5, 2.5, 0.5, 0.5])  # of a new object around a track
_DRIFT = np.array([0.1, 0.1, 0.15, 0.15])  # in a second
_ACCELERATION = np.array([0.7, 0.7, 0.0, 0.0])  # the speed's drift
_FIRST_SPEED = np.array([1.5, 1.5, 0.0, 0.0])
_DEGREES_OF_FREEDOM = 5  # of Student's t, since a half-hidden object's box jumps

_OTHER_LABEL = 3.0  # the cost of a label that the track has never had
_LOST = 1.0  # the cost of a track that was not seen in the last frame
_WEAK = 3.0  # the cost of a weak detection
_PRECEDENCE = 5.0  # the bonus of a strong detection among those that fit a track
_MAX_APPEARANCE_RATIO = 3.0  # the most that one kind of appearance adds or subtracts
_APPEARANCE_RATE = 0.15  # of the moving average of a track's appearance


@dataclass
class AppearanceModel:
    """Turns cosine distances into log-likelihood ratios, with statistics from the video so far.

    So any embedding works without a threshold, and an uninformative one has no effect.
    """

    # The count, sum and sum of squares of log distances: within a track, and between two.
    sums: np.ndarray = field(default_factory=lambda: np.zeros((2, 3)))

    def learn(self, distances: Array, is_same: np.ndarray, is_other: np.ndarray) -> None:
        self.sums = 0.995 * self.sums + [
            (distances[chosen, None] ** np.arange(3)).sum(0) for chosen in (is_same, is_other)
        ]

    def log_ratios(self, distances: Array) -> Array:
        counts = self.sums[:, 0]
        if counts.min() < 3:
            return np.zeros_like(distances)
        means, squares = self.sums[:, 1:].T / counts
        slope = max(means[1] - means[0], 0) / ((squares - means**2).mean() + 0.1)
        return np.clip(
            slope * (means.mean() - distances), -_MAX_APPEARANCE_RATIO, _MAX_APPEARANCE_RATIO
        )


@dataclass
class Track:
    """One object: a Kalman filter of its box, its appearance, and the votes for its label."""

    key: int
    mean: np.ndarray  # (2, 4) the box as `to_state` gives it, and its speed
    covariance: np.ndarray  # (3, 4) of the box, of box and speed, and of the speed
    looks: dict[str, np.ndarray]  # a unit vector for each kind of appearance
    votes: dict[str, float]
    seen: float  # the time of its last detection
    hits: int = 1

    def predict(self, seconds: float) -> None:
        box, both, speed = self.covariance
        pushed = _ACCELERATION**2 * seconds
        self.mean = np.array([self.mean[0] + seconds * self.mean[1], self.mean[1]])
        self.covariance = np.array(
            [
                box + seconds * (2 * both + seconds * (speed + pushed / 3) + _DRIFT**2),
                both + seconds * (speed + pushed / 2),
                speed + pushed,
            ]
        )

    def correct(self, state: Array) -> None:
        box, both, _ = self.covariance
        error = state - self.mean[0]
        surprise = ((error / _units(self.mean[0])) ** 2 / (box + _NOISE**2)).mean()
        # An outlier counts as a noisier detection.
        gains = self.covariance[:2] / (box + _NOISE**2 * max(surprise, 1))
        self.mean = self.mean + gains * error
        self.covariance = self.covariance - gains[[0, 0, 1]] * [box, both, both]


@dataclass
class Linker:
    """The live tracks of one video."""

    tracks: list[Track] = field(default_factory=list)
    likenesses: dict[str, AppearanceModel] = field(default_factory=dict)
    time: float = 0.0
    born: int = 0  # how many tracks have been started

    def advance(self, time: float) -> None:
        """Move the tracks on to a frame's time, and forget those that have long been lost."""
        step = time - self.time
        self.tracks = [
            track
            for track in self.tracks
            if self.time - track.seen <= max(MEMORY_SECONDS * min(track.hits / 8, 1), 1.5 * step)
        ]
        for track in self.tracks:
            track.predict(step)

    def link(
        self,
        time: float,
        boxes: Boxes,
        labels: Sequence[str],
        scores: Array,
        is_strong: np.ndarray,
        looks: dict[str, Array],
    ) -> dict[int, Track]:
        """Return the track of each row that has one. Only a strong detection starts a track."""
        from scipy.optimize import linear_sum_assignment  # slow to import, and photos need none

        states, tracks = to_state(boxes), self.tracks
        distances = {kind: self._distances(kind, vectors) for kind, vectors in looks.items()}
        shares = np.array([_label_shares(track, labels) for track in tracks])
        shares = shares.reshape(len(tracks), len(boxes))
        ratios = self._motion(states) - _OTHER_LABEL * (1 - np.sqrt(shares)) - _WEAK * ~is_strong
        ratios -= _LOST * np.array([track.seen < self.time for track in tracks])[:, None]
        ratios -= 2 / np.array([track.hits for track in tracks])[:, None]
        for kind, apart in distances.items():
            likeness = self.likenesses.setdefault(kind, AppearanceModel())
            ratios += np.nan_to_num(likeness.log_ratios(apart))
        # A strong detection that is left over starts a track, so it goes before a weak duplicate.
        gains = np.where(ratios > 0, ratios + _PRECEDENCE * is_strong, 0)
        pairs = zip(*linear_sum_assignment(gains, maximize=True), strict=True)
        is_linked = np.zeros(ratios.shape, bool)
        for pair in pairs:
            is_linked[pair] = ratios[pair] > 0
        is_rival = ~is_linked & is_linked.any(0) & is_linked.any(1, keepdims=True) & (shares > 0)
        for kind, apart in distances.items():
            known = is_strong & np.isfinite(apart)
            self.likenesses[kind].learn(apart, is_linked & known, is_rival & known)

        linked = {row: tracks[index] for index, row in np.argwhere(is_linked).tolist()}
        for row, track in linked.items():
            track.correct(states[row])
            track.seen, track.hits = time, track.hits + 1
        for row in np.flatnonzero(is_strong).tolist():
            if row not in linked:
                linked[row] = self._start(time, states[row])
        for row, track in linked.items():
            track.votes[labels[row]] = track.votes.get(labels[row], 0) + float(scores[row]) + 1e-6
            for kind, vectors in looks.items() if is_strong[row] else ():
                rate = max(_APPEARANCE_RATE, 1 / track.hits)
                look = (1 - rate) * track.looks.get(kind, vectors[row]) + rate * vectors[row]
                track.looks[kind] = unit(look)
        self.time = time
        return linked

    def common_shift(self, boxes: Boxes) -> Array:
        """Return a jump that most tracks made together, as when the camera shakes, or zero."""
        recent = np.array([track.mean[0] for track in self.tracks if track.seen == self.time])
        if len(recent) < 2 or len(boxes) < 2:
            return np.zeros(2)
        recent, states = recent[:30], to_state(boxes[:60])
        errors = states - recent[:, None]
        unlike = ((errors[..., 2:] / _NOISE[2:]) ** 2).sum(2)
        nearest = np.argsort(unlike, 1, kind="stable")[:, :3, None]
        shifts = np.take_along_axis(errors[..., :2], nearest, 1).reshape(-1, 2)
        shifts = np.vstack([np.zeros(2), shifts])
        left = (errors[..., :2] - shifts[:, None, None]) / (2 * _NOISE * _units(recent))[
            :, None, :2
        ]
        support = np.exp(-((left**2).sum(3) + unlike / 4) / 2).max(2).sum(1)
        is_clear = support.max() > max(1.5 * support[0] + 0.5, 0.4 * len(recent), 1.2)
        return shifts[support.argmax() if is_clear else 0]

    def _motion(self, states: Array) -> Array:
        means = np.array([track.mean[0] for track in self.tracks]).reshape(-1, 1, 4)
        spreads = np.array([track.covariance[0] for track in self.tracks]).reshape(-1, 1, 4)
        spreads = spreads + _NOISE**2
        squares = ((states - means) / _units(means)) ** 2 / spreads
        fits = np.log(_NEW**2 / spreads) - (_DEGREES_OF_FREEDOM + 1) * np.log1p(
            squares / _DEGREES_OF_FREEDOM
        )
        return fits.sum(2) / 2

    def _distances(self, kind: str, vectors: Array) -> Array:
        unknown = np.full(vectors.shape[1], np.nan)
        looks = np.array([track.looks.get(kind, unknown) for track in self.tracks])
        return np.log(np.maximum(1 - looks.reshape(-1, len(unknown)) @ vectors.T, 0) + 1e-3)

    def _start(self, time: float, state: Array) -> Track:
        self.born += 1
        covariance = np.array([_NOISE**2, np.zeros(4), _FIRST_SPEED**2])
        self.tracks.append(
            Track(self.born, np.array([state, np.zeros(4)]), covariance, {}, {}, time)
        )
        return self.tracks[-1]


def to_state(boxes: Array) -> Array:
    """Return x1 y1 x2 y2 as the centre and the logs of the width and height."""
    low, high = boxes[..., :2].astype(np.float64), boxes[..., 2:]
    return np.concatenate([(low + high) / 2, np.log(np.maximum(high - low, 1e-3))], -1)


def to_boxes(states: Array) -> Array:
    """Return the inverse of `to_state`."""
    centres, halves = states[..., :2], np.exp(states[..., 2:]) / 2
    return np.concatenate([centres - halves, centres + halves], -1)


def unit(vectors: Array) -> Array:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


def _units(states: Array) -> Array:
    """Return what each part of a state is measured in: the object's size, or 1 for a log."""
    return np.exp(states[..., 2:].mean(-1, keepdims=True) * [1, 1, 0, 0])


def _label_shares(track: Track, labels: Sequence[str]) -> list[float]:
    most = max(track.votes.values())
    return [track.votes.get(label, 0) / most for label in labels]
