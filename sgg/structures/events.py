"""Events: the spans of time in which a relation holds between two tracks of a video."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from sgg.structures.graph import Id, SceneGraph

MAX_HIDDEN_SECONDS = 2.0  # an event survives this long while one of its tracks is missing
USUAL_FPS = 25.0  # the frame rate that is assumed for frames without a time

Edge = tuple[str, str, str]  # subject track, predicate, object track


@dataclass(frozen=True)
class Event:
    """A relation between two tracks of a video, over a span of frames.

    Attributes:
        video: the video's id.
        subject: the subject's track id.
        subject_label: the subject's label in the event's last frame.
        predicate: the predicate.
        object: the object's track id.
        object_label: the object's label in the event's last frame.
        start: the first frame's time in seconds, or None if the graphs have no times.
        end: the last frame's time in seconds, or None.
        first_frame: the first frame's number.
        last_frame: the last frame's number. That frame is included.
        score: the mean triplet score over the frames that have the relation.
    """

    video: Id | None
    subject: str
    subject_label: str
    predicate: str
    object: str
    object_label: str
    start: float | None
    end: float | None
    first_frame: int
    last_frame: int
    score: float

    def __str__(self) -> str:
        subject = f"{self.subject_label}#{self.subject}"
        triplet = f"{subject} {self.predicate} {self.object_label}#{self.object}"
        if self.start is None or self.end is None:
            return f"{triplet} from frame {self.first_frame} to {self.last_frame}"
        return f"{triplet} from {self.start:.1f} s to {self.end:.1f} s"


def edges_of(graph: SceneGraph) -> dict[Edge, int]:
    """Return the best row of each relation whose two ends have a track, best first."""
    ids = graph.object_ids or [None] * len(graph.boxes)
    rows: dict[Edge, int] = {}
    for row in graph.best_first().tolist():
        subject, target = (ids[end] for end in graph.pairs[row])
        if subject is not None and target is not None:
            rows.setdefault((subject, graph.predicates[row], target), row)
    return rows


class EventFinder:
    """Finds events incrementally, one frame at a time."""

    def __init__(self) -> None:
        self._running: dict[Edge, tuple[Event, int]] = {}  # with how many frames showed it
        self._position = 0

    def add(self, graph: SceneGraph) -> list[Event]:
        """Take the next frame, and return the events that have ended before it."""
        frame = self._position if graph.frame is None else graph.frame
        self._position += 1
        edges, present, ended = edges_of(graph), set(graph.object_ids or ()), []
        for edge, (event, _) in list(self._running.items()):
            is_seen = present >= {event.subject, event.object}
            if graph.time is None or event.end is None:
                hidden = (frame - event.last_frame) / USUAL_FPS
            else:
                hidden = graph.time - event.end
            is_over = edge not in edges and (is_seen or hidden > MAX_HIDDEN_SECONDS)
            if is_over or event.video != graph.video:
                ended.append(self._running.pop(edge)[0])
        scores = graph.triplet_scores().tolist()
        for edge, row in edges.items():
            subject, target = graph.labels[graph.pairs[row]]
            event = Event(
                *(graph.video, edge[0], subject, edge[1], edge[2], target),
                *(graph.time, graph.time, frame, frame, scores[row]),
            )
            first, count = self._running.get(edge, (event, 0))
            mean = first.score + (event.score - first.score) / (count + 1)
            event = replace(event, start=first.start, first_frame=first.first_frame, score=mean)
            self._running[edge] = event, count + 1
        return ended

    def running(self) -> list[Event]:
        return [event for event, _ in self._running.values()]


def events_of(graphs: Iterable[SceneGraph]) -> Iterator[Event]:
    """Turn tracked frames into events: spans of time in which a relation holds.

    An event ends at a frame that has both of its tracks without the relation, or once one of the
    tracks has been missing for two seconds.

    Args:
        graphs: frames whose `object_ids` are track ids, in order, one video after another. A
            graph without a `frame` is numbered by its position.

    Yields:
        Each event as soon as it has ended. It has the attributes `video`, `subject`,
            `subject_label`, `predicate`, `object`, `object_label`, `start`, `end`, `first_frame`,
            `last_frame` and `score`.
    """
    finder = EventFinder()
    for graph in graphs:
        yield from finder.add(graph)
    yield from finder.running()
