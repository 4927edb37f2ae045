"""`score_tracks`, which is the protocol "tracking", and the scores that it returns."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from sgg.evaluation.evaluator import Scores
from sgg.evaluation.input_checks import SAMPLE_IMAGES, SanityChecker
from sgg.evaluation.inputs import Graphs, as_predictions, opened
from sgg.evaluation.rules import TRACKING, Setup
from sgg.evaluation.tracking.events import EventCounts, match_events
from sgg.evaluation.tracking.inputs import JoinedVideo, Videos, join_videos, load_videos
from sgg.evaluation.tracking.metrics import FrameIous, FrameTracks, VideoMatcher
from sgg.formats.records import clean_name
from sgg.structures.errors import ConfigError, list_some, suggest
from sgg.structures.graph import SceneGraph
from sgg.structures.packed import Indices, NameIndex, PackedGraphs
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# A box that matches a region with one of these labels is neither right nor wrong.
DISTRACTORS = frozenset({"person on vehicle", "static person", "distractor", "reflection"})
_MOT20_DISTRACTORS = DISTRACTORS | {"non-motorized vehicle"}
_DISTRACTOR_IOU = 0.5


class TrackingScores(Scores):
    """Metrics by name, such as `scores["HOTA"]`, and those of each video in `scores["videos"]`."""

    def __repr__(self) -> str:
        metrics = ", ".join(f"{name}={value:.4f}" for name, value in self.metrics.items())
        return f"Scores({TRACKING}: {metrics}, IDSW={self['IDSW']})"

    @property
    def groups(self) -> dict[str, dict[str, Any]]:
        return {}


def score_tracks(
    truth: Graphs,
    predictions: Graphs,
    *,
    iou_threshold: float = 0.5,
    labels: Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    pred_encoding: str | None = None,
    **others: Any,
) -> TrackingScores:
    """Score tracks, and events if the ground truth has relations. Graphs are joined by frame.

    Args:
        truth, predictions: as in `score`.
        iou_threshold: the minimum IoU of a match, except in HOTA.
        labels: the only labels to score, on both sides.
        rename, pred_encoding: as in `score`.

    Raises:
        ConfigError: an option is invalid, or is for another protocol.
        DataError: a file is malformed, a graph has no frame, or the objects have no ids.
    """
    if others:
        raise ConfigError(f"The protocol {TRACKING} has no option {min(others)!r}. Leave it out.")
    setup = Setup(Vocabulary((), ()), None, iou_threshold=iou_threshold)
    true_videos = load_videos(opened(truth), "the ground truth")
    true_videos.require_tracks()
    with as_predictions():
        videos = load_videos(opened(predictions, encoding=pred_encoding), "the predictions")
    if rename:
        videos.rename({clean_name(old): clean_name(new) for old, new in rename.items()})
    if labels is not None:
        _keep_labels([labels] if isinstance(labels, str) else labels, true_videos, videos)
    videos.drop_untracked()
    joined = list(join_videos(true_videos, videos))
    _warn_of_names(true_videos, videos)
    _warn_of_boxes(joined[0], true_videos.name, videos.name)

    counts, events, by_video = [], EventCounts(), {}
    has_relations = any(len(graph.pairs) for graph in true_videos)
    for video in joined:
        predicted = list(map(_without_distractors, video.truth, video.predicted))
        frames = list(map(_frame, video.truth, predicted))
        matcher = VideoMatcher(frames, iou_threshold)
        counts.append(matcher.counts())
        by_video[video.name] = counts[-1].compute()
        if has_relations:
            partners = map(_partners, frames, matcher.clear_matches)
            own_events = match_events(video.truth, predicted, partners)
            by_video[video.name] |= own_events.compute()
            events += own_events
    results: dict[str, Any] = {"protocol": TRACKING, "rules": "MOTChallenge"}
    results |= reduce(add, counts).compute() | events.compute()
    results["frames"] = {
        "scored": sum(len(video.truth) for video in joined),
        "without_prediction": sum(video.without_prediction for video in joined),
        "without_truth": sum(video.without_truth for video in joined),
    }
    results["videos"] = by_video
    if events.true:
        results["true_events"] = dict(sorted(events.true.items()))
        results["per_predicate"] = {"event_mAP": events.average_precisions()}
    return TrackingScores(setup, results)


def _keep_labels(labels: Iterable[str], truth: Videos, predicted: Videos) -> None:
    kept, known = set(map(clean_name, labels)), truth.names("labels")
    if not kept or kept - known:
        name = min(kept - known, default="")
        raise ConfigError(
            f"{truth.name}: has no label {name!r} to score.{suggest(name, known)} "
            f"Choose among {list_some(sorted(known))}."
        )
    if (found := predicted.names("labels")) and not found & kept:
        logger.warning(
            "%s: has none of these labels, only %s. --rename OLD=NEW maps them.",
            *(predicted.name, list_some(sorted(found))),
        )
    truth.keep_labels(kept)
    predicted.keep_labels(kept)


def _frame(truth: SceneGraph, predicted: SceneGraph) -> FrameTracks:
    overlaps = FrameIous.of_boxes(truth.boxes, predicted.boxes)
    return FrameTracks(truth.object_ids or (), predicted.object_ids or (), overlaps)


def _partners(frame: FrameTracks, matches: Indices) -> dict[Any, Any]:
    """Return the true track of each predicted track that is matched in a frame."""
    couples = zip(frame.overlaps.rows[matches], frame.overlaps.columns[matches], strict=True)
    return {frame.tracks[column]: frame.true_tracks[row] for row, column in couples}


def _without_distractors(truth: SceneGraph, predicted: SceneGraph) -> SceneGraph:
    """Return the prediction without the boxes that match a distractor rather than anything else."""
    regions = truth.crowds or []
    labels = _MOT20_DISTRACTORS if str(truth.video).startswith("MOT20") else DISTRACTORS
    is_distractor = [False] * len(truth.boxes) + [region["label"] in labels for region in regions]
    if not any(is_distractor):
        return predicted
    boxes = np.array([*truth.boxes, *(region["box"] for region in regions)], np.float32)
    overlaps = FrameIous.of_boxes(boxes, predicted.boxes)
    matches = overlaps.assign(overlaps.ious * overlaps.reach(_DISTRACTOR_IOU))
    dropped = overlaps.columns[matches[np.array(is_distractor)[overlaps.rows[matches]]]]
    return predicted.select_objects(np.delete(np.arange(len(predicted.boxes)), dropped))


def _warn_of_names(truth: Videos, predicted: Videos) -> None:
    labels, predicates = (truth.names(column) for column in ("labels", "predicates"))
    found = predicted.names("labels")
    # One label under another name changes nothing, except in events.
    if (others := sorted(found - labels)) and (predicates or len(found) > 1):
        logger.warning(
            "%s: has labels that the ground truth lacks (%s), whose tracks are scored like any "
            "other. --labels scores only some labels, and --rename OLD=NEW maps a name.",
            *(predicted.name, list_some([*map(repr, others)])),
        )
    if predicates and (others := sorted(predicted.names("predicates") - predicates)):
        logger.warning(
            "%s: has predicates that the ground truth lacks (%s), whose events cannot be right. "
            "--rename OLD=NEW maps a name.",
            *(predicted.name, list_some([*map(repr, others)])),
        )


def _warn_of_boxes(video: JoinedVideo, *names: str) -> None:
    """Warn of boxes in another form or frame, judging by the first frames that have predictions."""
    vocabulary = Vocabulary(("object",), ())
    rows = [row for row, graph in enumerate(video.predicted) if len(graph.boxes)][:SAMPLE_IMAGES]

    def unlabelled(graphs: Sequence[SceneGraph]) -> Iterator[SceneGraph]:
        for graph in (graphs[row].select_relations([]) for row in rows):
            yield replace(graph, labels=np.repeat(vocabulary.objects, len(graph.boxes)))

    if rows:
        checker = SanityChecker(Setup(vocabulary, None), closed=False, harmless=frozenset())
        truth, predicted = (
            PackedGraphs.of_graphs([*unlabelled(graphs)], name, NameIndex(vocabulary))
            for graphs, name in zip((video.truth, video.predicted), names, strict=True)
        )
        checker.watch(truth, predicted)
        checker.warn()
