"""The tracker: it takes each frame's graph, and returns it after a delay, tracked and smoothed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sgg.structures.boxes import clip, iou, scale_boxes
from sgg.structures.graph import Extras, Integers, SceneGraph
from sgg.tracking.linking import MEMORY_SECONDS, Linker, to_boxes, to_state, unit
from sgg.tracking.pixels import Array, camera_shift, colour_histograms, thumbnail

Embedder = Callable[[Image.Image, Array], Array]  # from a frame and its boxes to their vectors
Choose = Callable[[SceneGraph], Integers]  # the rows of the relations to keep

LOOK_AHEAD = 2.0  # seconds, where the frames come from a file
WEAK_SHARE = 0.2  # a detection with this share of the threshold can continue a track
SHARE_OF_BEST = 0.5  # the adaptive threshold, as a share of a typical frame's best score
_MAX_WAITING = 120  # frames, whatever their rate
_MIN_HITS = 3  # the strong detections that confirm a track
# The widths, at half height, of the windows that smooth each thing.
_CENTRE_SECONDS, _SIZE_SECONDS, _SCORE_SECONDS, _RELATION_SECONDS = 0.3, 0.8, 0.5, 0.5
_DUPLICATE_IOU = 0.5  # above this, a weak box is a strong one under another label
_MAX_MOVE = 0.25  # the share of its size by which smoothing may move a detection
_KEEP_SHARE = 0.4  # the share of the threshold that a track's smoothed score must keep
_HYSTERESIS = 1.6  # the factor in favour of the label and the relations of the frame before


@dataclass
class _Detection:
    """A detection on a track."""

    time: float
    state: list[float]  # of its box, less the camera's motion
    score: float
    box: list[float]
    attributes: dict[str, float]
    unknown_keys: dict[str, Any]


@dataclass
class _History:
    """The recent detections of a track, and the id and label that it is output with."""

    votes: dict[str, float]
    sightings: dict[int, _Detection] = field(default_factory=dict)  # by step
    first_step: int = 0
    strong: int = 0
    id: str | None = None  # given when it is first shown
    label: str = ""


@dataclass
class _Relation:
    subject: int  # the key of a track
    predicate: str
    object: int
    score: float
    unknown_keys: dict[str, Any]


@dataclass
class _FrameState:
    """A frame, without its objects."""

    step: int  # its position among the frames that the tracker was given
    time: float
    camera: list[float]  # how far the scene has moved since the first frame
    columns: dict[str, Any]  # of the image
    unknown_keys: dict[str, Any]
    optional: list[str]  # the columns of objects and relations that it has
    relations: list[_Relation]


@dataclass
class Tracker:
    """The tracker of one video. Its fields are all of its state, and plain enough to be saved.

    Args:
        threshold: the score from which a detection is strong, and can start a track.
        lowest: if given, the threshold adapts down to this while the frames' best scores are low,
            as they are when all objects are small.
        look_ahead: the delay of the output in seconds. The later frames confirm new tracks, fill
            the frames in which an object is hidden, and centre the smoothing window.
    """

    threshold: float
    lowest: float | None = None
    look_ahead: float = LOOK_AHEAD
    best_score: float = 0.0  # a running mean of each frame's best score
    linker: Linker = field(default_factory=Linker)
    histories: dict[int, _History] = field(default_factory=dict)  # by the track's key
    moments: list[_FrameState] = field(default_factory=list)
    thumbnail: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))
    edges: list[tuple[int, str, int]] = field(default_factory=list)  # of the last frame given out
    taken: int = 0  # frames added
    given: int = 0  # frames output
    named: int = 0  # tracks that have got an id

    @property
    def strong_from(self) -> float:
        """The threshold that is now in effect."""
        lowest = self.threshold if self.lowest is None else self.lowest
        return min(max(SHARE_OF_BEST * self.best_score, lowest), self.threshold)

    def add(
        self,
        graph: SceneGraph,
        photo: Image.Image | None = None,
        embeddings: Array | None = None,
        embedder: Embedder | None = None,
    ) -> None:
        """Take the next frame's detections, with a `time` that is later than the last one's.

        Args:
            graph: the detections, weak ones included, and their relations.
            photo: the frame, for colours and the camera's motion.
            embeddings: the detector's vector for each object.
            embedder: a re-identification model, which then replaces those.
        """
        time = graph.time
        assert time is not None
        scores = np.ones(len(graph.boxes)) if graph.object_scores is None else graph.object_scores
        if (best := float(scores.max(initial=0))) >= (self.lowest or 0):
            self.best_score += (best - self.best_score) * (0.05 if self.best_score else 1)
        rows = self._usable(graph.boxes, scores)
        graph, scores = graph.select_objects(rows), scores[rows]
        is_strong = scores >= self.strong_from
        looks = {} if embeddings is None or embedder else {"embedding": unit(embeddings[rows])}
        camera = np.array(self.moments[-1].camera if self.moments else [0.0, 0.0])
        self.linker.advance(time)
        if photo is None:
            camera += self.linker.common_shift(graph.boxes - np.tile(camera, 2))
        else:
            size = (graph.width or photo.width, graph.height or photo.height)
            before, self.thumbnail = self.thumbnail, thumbnail(photo)
            camera += camera_shift(before, self.thumbnail) * size if before.size else 0
            if len(boxes := scale_boxes(graph.boxes, size, photo.size)):
                looks["colours"] = colour_histograms(photo, boxes)
            if embedder and is_strong.any():  # a pass for each weak box would cost too much
                vectors = unit(embedder(photo, boxes[is_strong]))
                looks["embedding"] = np.full((len(boxes), vectors.shape[1]), np.nan, vectors.dtype)
                looks["embedding"][is_strong] = vectors
        boxes = graph.boxes - np.tile(camera, 2)
        linked = self.linker.link(time, boxes, list(graph.labels), scores, is_strong, looks)

        extras, states = graph.extras or Extras(), to_state(boxes).tolist()
        for row, track in linked.items():
            history = self.histories.setdefault(track.key, _History({}, first_step=self.taken))
            history.votes, history.strong = dict(track.votes), history.strong + int(is_strong[row])
            history.sightings[self.taken] = _Detection(
                *(time, states[row], float(scores[row]), graph.boxes[row].tolist()),
                *(_attributes(graph, row), dict(extras.objects.get(row, {}))),
            )
        keys = {row: track.key for row, track in linked.items()}
        self.moments.append(_frame_state(graph, self.taken, camera, keys))
        self.taken += 1

    def ready(self, choose: Choose | None = None, *, ended: bool = False) -> Iterator[SceneGraph]:
        """Yield the frames that have waited long enough, or all if the video has `ended`."""
        while waiting := self.taken - self.given:
            now = self.moments[-waiting]
            is_due = self.moments[-1].time - now.time >= self.look_ahead or waiting > _MAX_WAITING
            if not (is_due or ended):
                return
            graph = self._smoothed(now, choose)
            self.given += 1
            self._forget_before(now)
            yield graph

    def set_image(self, step: int, image: Path | None) -> None:
        """Give a frame that was added, and is still waiting, another path."""
        columns = self.moments[step - self.taken].columns
        columns["image"] = image and str(image)

    def _usable(self, boxes: Array, scores: Array) -> Integers:
        """Return the detections' rows, without the weakest and weak duplicates of strong ones."""
        rows = np.flatnonzero(scores >= WEAK_SHARE * self.threshold)
        is_strong = scores >= self.strong_from
        is_duplicate = (iou(boxes[rows, None], boxes[is_strong]) > _DUPLICATE_IOU).any(1)
        return rows[is_strong[rows] | ~is_duplicate]

    def _forget_before(self, now: _FrameState) -> None:
        self.moments = [
            moment
            for moment in self.moments
            if moment.step >= now.step - 2
            or (moment.time >= now.time - MEMORY_SECONDS and moment.step > now.step - _MAX_WAITING)
        ]
        live, oldest = {track.key for track in self.linker.tracks}, self.moments[0].step
        for key, history in list(self.histories.items()):
            steps = list(history.sightings)
            if key not in live and steps[-1] <= now.step:
                del self.histories[key]
            for step, following in pairwise(steps):
                if following >= oldest:  # one stays, from which a long gap is filled
                    break
                del history.sightings[step]

    def _smoothed(self, now: _FrameState, choose: Choose | None) -> SceneGraph:
        # A window is never narrower than the frames are apart.
        spacing = (self.moments[-1].time - self.moments[0].time) / max(len(self.moments) - 1, 1)
        shown: dict[int, _Detection] = {}
        for key, history in self.histories.items():
            if sighting := self._estimate(history, now, spacing):
                shown[key] = sighting
                self._name(history)
        keys = sorted(shown, key=lambda key: int(self.histories[key].id or 0))
        objects, rows = [shown[key] for key in keys], {key: row for row, key in enumerate(keys)}
        relations = self._relations(now, shown, spacing)
        optional = {name for moment in self.moments for name in moment.optional}
        columns: dict[str, Any] = {
            "object_scores": [each.score for each in objects],
            "attributes": [tuple(each.attributes) for each in objects],
            "attribute_scores": [tuple(each.attributes.values()) for each in objects],
            "relation_scores": [each.score for each in relations],
        }
        extras = Extras(
            now.unknown_keys,
            {row: each.unknown_keys for row, each in enumerate(objects) if each.unknown_keys},
            {row: each.unknown_keys for row, each in enumerate(relations) if each.unknown_keys},
        )
        columns = {name: column for name, column in columns.items() if name in optional} | {
            "labels": [self.histories[key].label for key in keys],
            "boxes": [each.box for each in objects],
            "pairs": [(rows[each.subject], rows[each.object]) for each in relations],
            "predicates": [each.predicate for each in relations],
        }
        graph = SceneGraph(
            **now.columns,
            **columns,
            object_ids=tuple(self.histories[key].id for key in keys),
            extras=extras if any((extras.graph, extras.objects, extras.relations)) else None,
        )
        edges = [(each.subject, each.predicate, each.object) for each in relations]
        kept = np.arange(len(edges))
        if choose and graph.relation_scores is not None:
            before = set(self.edges)
            factors = np.array([_HYSTERESIS if edge in before else 1 for edge in edges])
            kept = choose(replace(graph, relation_scores=graph.relation_scores * factors))
        self.edges = [edges[row] for row in kept]
        graph = graph.select_relations(kept)
        return graph.select_relations(graph.best_first())

    def _estimate(self, history: _History, now: _FrameState, spacing: float) -> _Detection | None:
        """Return a track's smoothed box and score in a frame, or None if it is not shown there."""
        steps, sightings = list(history.sightings), list(history.sightings.values())
        own = history.sightings.get(now.step)
        chances = self.taken - history.first_step
        is_confirmed = history.id or history.strong >= min(_MIN_HITS, chances)
        is_certain = "object_scores" not in now.optional
        if own and is_certain:  # an annotation has no score, and is kept as it is
            return own
        if not is_confirmed or not steps[0] <= now.step <= steps[-1]:
            return None
        offsets = np.array([each.time for each in sightings]) - now.time
        scores = np.array([each.score for each in sightings])
        states = np.array([each.state for each in sightings])
        score = float(np.average(scores, weights=_window(offsets, _SCORE_SECONDS, spacing)))
        if score < _KEEP_SHARE * self.strong_from:
            return None
        trust = scores + 1e-6
        weights = _window(offsets, _CENTRE_SECONDS, spacing / 2) * trust
        centre = _fit_line(offsets, states[:, :2], weights)
        weights = _window(offsets, _SIZE_SECONDS, spacing) * trust
        state = np.concatenate([centre, np.average(states[:, 2:], 0, weights)])
        if own:
            reach = _MAX_MOVE * np.concatenate([np.exp(own.state[2:]), [1, 1]])
            state = np.clip(state, own.state - reach, own.state + reach)
        box = to_boxes(state) + np.tile(now.camera, 2)
        nearest = own or replace(sightings[np.abs(offsets).argmin()], unknown_keys={})
        if (width := now.columns.get("width")) and (height := now.columns.get("height")):
            # Some detectors' boxes reach past the frame, so a smoothed box may too.
            inside = clip(box, width, height)
            low, high = np.minimum(inside, nearest.box)[:2], np.maximum(inside, nearest.box)[2:]
            box = np.clip(box, np.tile(low, 2), np.tile(high, 2))
        if (box[2:] <= box[:2]).any():
            return own
        return replace(nearest, box=box.round(2).tolist(), score=score)

    def _name(self, history: _History) -> None:
        if history.id is None:
            self.named += 1
            history.id = str(self.named)
        votes, label = history.votes, history.label
        history.label = max(votes, key=lambda name: votes[name] * _HYSTERESIS ** (name == label))

    def _relations(
        self, now: _FrameState, shown: dict[int, _Detection], spacing: float
    ) -> list[_Relation]:
        """Return the relations that most of the nearby frames with both of their ends have."""
        offsets = np.array([moment.time for moment in self.moments]) - now.time
        weights = _window(offsets, _RELATION_SECONDS, 2 * spacing)
        is_seen = {
            key: np.array([each.step in self.histories[key].sightings for each in self.moments])
            for key in shown
        }
        related: Counter[tuple[int, int]] = Counter()
        votes: dict[tuple[int, int], dict[str, list[float]]] = defaultdict(dict)
        for moment, weight in zip(self.moments, weights.tolist(), strict=True):
            pairs = set()
            for each in moment.relations:
                if each.subject in shown and each.object in shown:
                    pairs.add(pair := (each.subject, each.object))
                    sums = votes[pair].setdefault(each.predicate, [0.0, 0.0])
                    sums[0] += weight
                    sums[1] += weight * each.score
            for pair in pairs:
                related[pair] += weight
        before, relations = set(self.edges), []
        own = {(r.subject, r.predicate, r.object): r.unknown_keys for r in now.relations}
        for (subject, target), by_predicate in votes.items():
            chances = float(weights @ (is_seen[subject] & is_seen[target]))
            favoured = {
                predicate: weight * _HYSTERESIS ** ((subject, predicate, target) in before)
                for predicate, (weight, _) in by_predicate.items()
            }
            best = max(favoured, key=lambda predicate: favoured[predicate])
            for predicate, (weight, total) in by_predicate.items():
                # A pair whose predicate wavers is still related, by the commonest.
                support = related[subject, target] if predicate == best else weight
                is_rival = predicate != best and weight + by_predicate[best][0] <= 1.25 * chances
                if not is_rival and support * favoured[predicate] / weight > 0.55 * chances:
                    edge = (subject, predicate, target)
                    relations.append(_Relation(*edge, total / weight, own.get(edge, {})))
        return relations


def _frame_state(graph: SceneGraph, step: int, camera: Array, keys: dict[int, int]) -> _FrameState:
    assert graph.time is not None
    extras = graph.extras or Extras()
    scores = np.ones(len(graph.pairs)) if graph.relation_scores is None else graph.relation_scores
    relations = {
        (keys[subject], predicate, keys[target]): (score, dict(extras.relations.get(row, {})))
        for row, ((subject, target), predicate, score) in enumerate(
            zip(graph.pairs.tolist(), graph.predicates, scores.tolist(), strict=True)
        )
        if subject in keys and target in keys
    }
    columns = graph.columns("image") | ({"image": str(graph.image)} if graph.image else {})
    optional = [*graph.columns("objects"), *graph.columns("relations")]
    listed = [_Relation(*edge, *rest) for edge, rest in relations.items()]
    return _FrameState(
        step, graph.time, camera.tolist(), columns, dict(extras.graph), optional, listed
    )


def _attributes(graph: SceneGraph, row: int) -> dict[str, float]:
    names = graph.attributes[row] if graph.attributes else ()
    scores = graph.attribute_scores[row] if graph.attribute_scores else [1.0] * len(names)
    return dict(zip(names, scores, strict=True))


def _window(offsets: Array, seconds: float, at_least: float) -> Array:
    """Return weights that fall with the distance in time. None is zero, so gaps are bridged."""
    return (1 + (offsets / max(seconds, at_least)) ** 2) ** -3.0


def _fit_line(offsets: Array, values: Array, weights: Array) -> Array:
    """Return the value at offset 0 of a weighted least-squares line."""
    weights = weights / weights.sum()
    middle, mean = weights @ offsets, weights @ values
    slope = (weights * (offsets - middle)) @ (values - mean)
    return mean - middle * slope / (weights @ (offsets - middle) ** 2 + 1e-9)
