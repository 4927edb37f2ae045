from dataclasses import replace

import msgspec
import numpy as np
import pytest
from PIL import Image

import sgg
from sgg.tracking.pixels import camera_shift, thumbnail
from sgg.tracking.tracker import LOOK_AHEAD, Tracker
from sgg.visualize.drawing import draw_svg, track_colour
from tests.tracking.clips import box_at, frame_graph, painted


def tracked(graphs, photos=None, look_ahead=LOOK_AHEAD, embeddings=None, embedder=None):
    tracker, done = Tracker(0.5, look_ahead=look_ahead), []
    for step, graph in enumerate(graphs):
        vectors = embeddings and np.array(embeddings[step])
        tracker.add(graph, photos and photos[step], vectors, embedder)
        done += tracker.ready()
    return [*done, *tracker.ready(ended=True)]


def ids_from_left(graph):
    return [graph.object_ids[row] for row in graph.boxes[:, 0].argsort()]


def test_two_who_cross_keep_their_ids():
    boxes = [[box_at(4 * n), box_at(118 - 4 * n)][:: (-1) ** n] for n in range(30)]
    graphs = tracked(frame_graph(n, each) for n, each in enumerate(boxes))
    assert [ids_from_left(graphs[n]) for n in (0, -1)] == [["1", "2"], ["2", "1"]]


@pytest.mark.parametrize("look_ahead", [0, LOOK_AHEAD])
def test_a_hidden_object_keeps_its_id_and_the_look_ahead_fills_the_gap(look_ahead):
    given = [frame_graph(n, [] if 10 <= n < 22 else [box_at(3 * n)]) for n in range(30)]
    graphs = tracked(given, look_ahead=look_ahead)
    assert {track for graph in graphs for track in graph.object_ids} == {"1"}
    assert graphs[16].boxes.tolist() == [pytest.approx(box_at(48), abs=1)] * bool(look_ahead)


@pytest.mark.parametrize("cue", ["colours", "embeddings", "embedder"])
def test_appearance_tells_two_apart_who_swap_places_while_hidden(cue):
    boxes = [[box_at(40), box_at(70)]] * 12 + [[]] * 12 + [[box_at(70), box_at(40)]] * 6
    given = [frame_graph(n, each) for n, each in enumerate(boxes)]
    if cue == "colours":
        graphs = tracked(given, [*map(painted, boxes)])
    elif cue == "embedder":
        grey = [Image.new("RGB", (192, 112), "grey")] * len(boxes)
        graphs = tracked(given, grey, embedder=lambda _, found: np.eye(2)[: len(found)])
    else:
        graphs = tracked(given, embeddings=[np.eye(2)[: len(each)] for each in boxes])
    assert ids_from_left(graphs[-1]) == ["2", "1"]
    assert ids_from_left(tracked(given)[-1]) == ["1", "2"]


@pytest.mark.parametrize("has_pixels", [True, False])
def test_a_shaking_camera_changes_no_id_and_moves_the_boxes(has_pixels):
    shifts = [0, 0, 0, 28, 2, 30, -4, 26, 0, 29]
    boxes = [[box_at(x + shift) for x in (20, 50, 80, 125)] for shift in shifts]
    photos = [painted(b, ["red"] * 4, shift=s) for b, s in zip(boxes, shifts, strict=True)]
    graphs = tracked([*map(frame_graph, range(10), boxes)], photos if has_pixels else None)
    assert [graph.object_ids for graph in graphs] == [("1", "2", "3", "4")] * 10
    assert np.array([graph.boxes for graph in graphs]) == pytest.approx(np.array(boxes), abs=1)


def test_the_cameras_shift_is_zero_across_a_cut():
    first, other = thumbnail(painted([])), thumbnail(painted([], size=(400, 300)))
    assert camera_shift(first, thumbnail(painted([], shift=-9))) * 192 == pytest.approx(
        [-9, 0], abs=0.3
    )
    assert not camera_shift(first, other).any()


def test_weak_detections_continue_a_track_and_neither_they_nor_a_blip_start_one():
    given = [
        frame_graph(
            n,
            [box_at(10), box_at(90), *[box_at(160)] * (n == 8)],
            scores=[0.3 if 5 < n < 15 else 0.9, 0.3, *[0.6] * (n == 8)],
        )
        for n in range(20)
    ]
    assert [graph.object_ids for graph in tracked(given)] == [("1",)] * 20


def test_a_weak_duplicate_does_not_take_a_track_from_a_strong_detection():
    given = [frame_graph(n, [box_at(10)]) for n in range(8)]
    given += [frame_graph(n, [box_at(16), box_at(10)], scores=[0.9, 0.2]) for n in range(8, 16)]
    assert [graph.object_ids for graph in tracked(given)] == [("1",)] * 16


def test_the_threshold_falls_where_all_scores_are_low():
    def count(scores):
        tracker = Tracker(0.25, lowest=0.15)
        for n in range(5):
            tracker.add(frame_graph(n, [box_at(10), box_at(90)], scores=scores))
        return len(next(tracker.ready(ended=True)).boxes)

    assert [count([0.8, 0.2]), count([0.3, 0.2]), count([0.12, 0.1])] == [1, 2, 0]


def test_the_label_is_voted():
    labels = ["man" if n % 4 == 0 else "woman" for n in range(20)]
    graphs = tracked(frame_graph(n, [box_at(9)], [label]) for n, label in enumerate(labels))
    assert [graph.object_names() for graph in graphs] == [["woman#1"]] * 20


def test_relations_do_not_flicker_and_become_events():
    def relations(n):
        holds = 20 <= n < 50 and n % 7 != 3
        return [(0, "near" if n % 9 == 0 else "holding", 1, 0.5)] * (holds or n == 5)

    boxes = [box_at(10), box_at(60)]
    graphs = tracked(frame_graph(n, boxes, ["man", "cup"], 1, relations(n)) for n in range(70))
    (event,) = sgg.events_of(graphs)
    assert str(event).startswith("man#1 holding cup#2 from 2.") and event.score == 0.5
    assert (event.start, event.end) == pytest.approx((2, 4.9), abs=0.21)


def test_a_pair_keeps_two_predicates_that_both_hold():
    both = [(0, "on", 1, 0.5), (0, "riding", 1, 0.4)]
    graphs = tracked(frame_graph(n, [box_at(0), box_at(40)], relations=both) for n in range(5))
    assert all(list(graph.predicates) == ["on", "riding"] for graph in graphs)


def test_an_event_outlasts_a_short_absence_and_ends_with_its_video():
    def graph(n, **columns):
        whole = frame_graph(n, [box_at(0), box_at(40)], relations=[(0, "on", 1, 1)], **columns)
        return replace(whole, object_ids=("a", "b"))

    frames = [
        graph(n).select_objects([0] if 3 < n < 9 or 12 < n < 40 else [0, 1]) for n in range(42)
    ]
    spans = [
        (e.video, e.first_frame, e.last_frame) for e in sgg.events_of([*frames, graph(0, video=7)])
    ]
    assert spans == [("clip", 0, 12), ("clip", 40, 41), (7, 0, 0)]


def test_boxes_without_scores_all_stay_where_they_are():
    boxes = [[box_at(n + n % 2), *[box_at(150)] * (n == 4)] for n in range(9)]
    graphs = tracked(frame_graph(n, each, scores=None) for n, each in enumerate(boxes))
    assert [graph.boxes.tolist() for graph in graphs] == boxes
    assert graphs[0].object_scores is None


def test_the_state_does_not_grow():
    tracker, sizes = Tracker(0.5), []
    for n in range(400):
        boxes = [box_at(5), box_at(60 + 8 * (n % 50))]
        tracker.add(frame_graph(n, boxes, relations=[(0, "near", 1, 0.5)]))
        list(tracker.ready())
        sizes.append(len(msgspec.msgpack.encode(tracker, enc_hook=np.ndarray.tobytes)))
    assert tracker.named > 7 and max(sizes[300:]) < 1.1 * max(sizes[100:200])


def test_a_frame_names_and_colours_an_object_by_its_track():
    frame = frame_graph(0, [box_at(0), box_at(40)], ["man", "cup"], 1, [(0, "holding", 1, 1)])
    frame = replace(frame, object_ids=("3", "7"))
    assert frame.to_text() == "man#3 holding cup#7"
    assert replace(frame, object_ids=(None, "1")).to_text() == "man#?1 holding cup#1"
    assert replace(frame, video=None, frame=None).to_text() == "man#1 holding cup#2"
    assert track_colour("7") in draw_svg(frame) and track_colour("7") in draw_svg(
        frame.select_objects([1])
    )
