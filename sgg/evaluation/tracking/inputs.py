"""Joining predictions to annotated videos by frame, and checking that both hold tracks."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from sgg.evaluation.inputs import name_of
from sgg.formats.api import GraphSource
from sgg.formats.image_files import composed, portable
from sgg.structures.errors import DataError, list_some, suggest
from sgg.structures.graph import SceneGraph

logger = logging.getLogger(__name__)

Frames = dict[int, SceneGraph]
UNNAMED = "unnamed"  # the video of graphs that name none


@dataclass(frozen=True)
class Videos:
    """The frames of each video of one source.

    Args:
        name: what messages call the source.
        frames: by video, and then by frame.
        is_dense: whether a frame that it lacks is empty, as in MOTChallenge's files. Otherwise it
            was not annotated, or not predicted.
    """

    name: str
    frames: dict[str, Frames]
    is_dense: bool

    def __iter__(self) -> Iterator[SceneGraph]:
        return (graph for frames in self.frames.values() for graph in frames.values())

    def names(self, column: str) -> set[str]:
        """Return the "labels" or "predicates" that occur."""
        return {name for graph in self for name in getattr(graph, column).tolist()}

    def rename(self, renames: Mapping[str, str]) -> None:
        """Give labels and predicates new names, each once."""
        if unused := sorted(renames.keys() - self.names("labels") - self.names("predicates")):
            listed = list_some([*map(repr, unused)])
            logger.warning(
                "%s: never predicts %s, so renaming that has no effect.", self.name, listed
            )
        for frames in self.frames.values():
            for number, graph in frames.items():
                new: dict[str, Any] = {
                    column: [renames.get(name, name) for name in getattr(graph, column)]
                    for column in ("labels", "predicates")
                }
                frames[number] = replace(graph, **new)

    def keep_labels(self, labels: Collection[str]) -> None:
        """Leave out the objects of all other labels, with their relations."""
        for frames in self.frames.values():
            for number, graph in frames.items():
                frames[number] = graph.select_objects([name in labels for name in graph.labels])

    def drop_untracked(self) -> None:
        """Leave out the objects that have no id. It is an error if none has one."""
        untracked = total = 0
        for frames in self.frames.values():
            for number, graph in frames.items():
                total += len(graph.boxes)
                if rows := _untracked(graph):
                    untracked += len(rows)
                    frames[number] = graph.select_objects(
                        np.delete(np.arange(len(graph.boxes)), rows)
                    )
        if untracked and untracked == total:
            raise DataError(
                f"{self.name}: no object has an id, so these are detections and not tracks. "
                "Link them first with `sgg track`."
            )
        if untracked:
            logger.warning(
                "%s: %s of its %s objects have no id. They are in no track, and are left out.",
                *(self.name, f"{untracked:,}", f"{total:,}"),
            )

    def require_tracks(self) -> None:
        """Refuse ground truth that has no object, or one without an id."""
        for graph in self:
            for row in _untracked(graph):
                raise DataError(
                    f"{self.name}: image {graph.id}, object {row}: has no id. Give each object its "
                    "track's id, and name the ground truth first."
                )
        if not any(len(graph.boxes) for graph in self):
            raise DataError(
                f"{self.name}: has no tracks to score against. Name the ground truth first."
            )


def _untracked(graph: SceneGraph) -> list[int]:
    return [row for row, id in enumerate(graph.object_ids or [None] * len(graph.boxes)) if not id]


def load_videos(graphs: Iterable[SceneGraph], otherwise: str) -> Videos:
    """Return checked graphs by video and frame. `otherwise` names them if they have no file."""
    name = name_of(graphs, otherwise)
    videos: dict[str, Frames] = {}
    for graph in graphs:
        where = f"{name}: image {graph.id}"
        if graph.frame is None:
            raise DataError(
                f"{where}: has no frame, on which tracks are joined. Give each graph its 'frame', "
                "a whole number from 0."
            )
        frames = videos.setdefault(UNNAMED if graph.video is None else str(graph.video), {})
        if graph.frame in frames:
            raise DataError(
                f"{where}: its frame is {graph.frame}, as is that of {frames[graph.frame].id}. "
                "If they are of two videos, give each graph its 'video'."
            )
        _check_objects(graph, where)
        frames[graph.frame] = graph
    return Videos(name, videos, isinstance(graphs, GraphSource) and graphs.format_name == "mot")


def _check_objects(graph: SceneGraph, where: str) -> None:
    if not (np.isfinite(graph.boxes).all() and np.isfinite(graph.triplet_scores()).all()):
        raise DataError(f"{where}: a box or a score is not finite. Give finite numbers.")
    for track, count in Counter(filter(None, graph.object_ids or ())).items():
        if count > 1:
            raise DataError(
                f"{where}: {count} objects have the id {track}. Give a track one box in a frame, "
                "and do not number each label's tracks apart."
            )


@dataclass(frozen=True)
class JoinedVideo:
    """The scored frames of a video in order, with a graph for each on both sides."""

    name: str
    truth: list[SceneGraph]
    predicted: list[SceneGraph]  # with the ground truth's `video` and `time`
    without_prediction: int
    without_truth: int  # predicted frames that are left out


def join_videos(truth: Videos, predicted: Videos) -> Iterator[JoinedVideo]:
    """Yield each true video with its predictions, and then warn of frames that one side lacks."""
    partners = _partners(truth, predicted)
    unanswered: list[str] = []
    left_out: list[str] = []
    past_end: list[str] = []
    for video, true_frames in truth.frames.items():
        frames = predicted.frames[partners[video]] if video in partners else {}
        others = sorted(frames.keys() - true_frames.keys())
        if frames and len(others) == len(frames) and not (truth.is_dense or predicted.is_dense):
            raise DataError(
                f"{predicted.name}: has none of the frames of {video} in {truth.name}. Its first "
                f"is {others[0]}, and theirs {min(true_frames)}. Number both from 0, as the video "
                "does."
            )
        if truth.is_dense:
            past_end += (frames[number].id for number in others if len(frames[number].boxes))
            true_frames = true_frames | {n: _empty_like(frames[n]) for n in others}
        else:
            left_out += (frames[number].id for number in others if len(frames[number].boxes))
        numbers = sorted(true_frames)
        is_complete = predicted.is_dense and video in partners
        absent = [] if is_complete else [n for n in numbers if n not in frames]
        unanswered += (true_frames[number].id for number in absent)
        true_graphs = [true_frames[number] for number in numbers]
        graphs = [
            replace(frames[n], video=true.video, time=true.time)
            if n in frames
            else _empty_like(true)
            for n, true in zip(numbers, true_graphs, strict=True)
        ]
        yield JoinedVideo(
            video, true_graphs, graphs, len(absent), len(others) * (not truth.is_dense)
        )
    for images, what, outcome in (
        (
            unanswered,
            f"has no prediction for frames of {truth.name}",
            "All that is in them counts as missed, so predict every frame.",
        ),
        (
            left_out,
            f"has objects in frames that {truth.name} lacks",
            "They are taken to be unannotated, and are left out.",
        ),
        (
            past_end,
            f"has objects after the last frame of {truth.name}",
            "They count as false. Check that both are of one video, and that a graph's frame "
            "counts from 0.",
        ),
    ):
        if images:
            logger.warning(
                "%s: %s (%s, the first being %s). %s",
                *(predicted.name, what, f"{len(images):,}", images[0], outcome),
            )


def _empty_like(graph: SceneGraph) -> SceneGraph:
    return replace(
        SceneGraph.empty(graph.id), video=graph.video, frame=graph.frame, time=graph.time
    )


def _partners(truth: Videos, predicted: Videos) -> dict[str, str]:
    """Return the predicted video of each true one. Where each side has one, names do not matter."""
    if len(truth.frames) == len(predicted.frames) == 1:
        return dict(zip(truth.frames, predicted.frames, strict=True))
    by_name: dict[str, list[str]] = {}
    for video in truth.frames:
        for name in _short_names(video):
            by_name.setdefault(name, []).append(video)
    partners: dict[str, str] = {}
    for video in predicted.frames:
        found = [video] if video in truth.frames else None
        found = found or next(filter(None, map(by_name.get, _short_names(video))), [])
        if len(found) != 1:
            raise DataError(
                f"{predicted.name}: video {video}: {truth.name} has {len(found) or 'no'} videos of "
                f"this name.{suggest(video, truth.frames)} Use the ground truth's names: "
                f"{list_some(list(truth.frames))}."
            )
        if partners.setdefault(found[0], video) != video:
            raise DataError(
                f"{predicted.name}: the videos {partners[found[0]]} and {video} both stand for "
                f"{found[0]} of {truth.name}. Leave one out."
            )
    return partners


def _short_names(video: str) -> list[str]:
    """Return a video's name, and then the same without its folders and each further suffix."""
    path = PurePosixPath(portable(composed(video)))
    if path.name == "img1":  # the frames of one of MOTChallenge's sequences
        path = path.parent
    parts = path.name.split(".")
    shorter = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
    return list(dict.fromkeys([path.as_posix(), *shorter]))
