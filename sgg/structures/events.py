"""Events: the spans of time in which a relation holds between two tracks of a video."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from sgg.structures.graph import Id, SceneGraph

MAX_HIDDEN_SECONDS = 2.0  # for which an event outlasts the absence of one of its tracks
USUAL_FPS = 25.0  # stands in for the rate of frames that have no time

Edge = tuple[str, str, str]  # subject track, predicate, object track


@dataclass(frozen=True)
class Event:
    """A relation between two tracks, from its first frame to its last, both included."""

    video: Id | None
    subject: str  # a track's id
    subject_label: str  # in the last frame, where a vote over time has seen the most
    predicate: str
    object: str
    object_label: str
    start: float | None  # the seconds of the first frame, if the graphs have a time
    end: float | None  # and of the last
    first_frame: int
    last_frame: int
    score: float  # the mean triplet score of the frames that show it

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
    """The events that are running, as the frames of `events_of` go by."""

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
    """Yield the events of tracked graphs, each as soon as it has ended.

    An event ends at a frame that shows both of its tracks without the relation, or once one of
    them has been out of sight for two seconds.

    Args:
        graphs: video after video, each in the order of its frames. A graph without a `frame` is
            numbered by its position.

    Returns:
        Events with `video`, `subject`, `subject_label`, `predicate`, `object`, `object_label`,
        `start`, `end`, `first_frame`, `last_frame` and `score`.
    """
    finder = EventFinder()
    for graph in graphs:
        yield from finder.add(graph)
    yield from finder.running()
