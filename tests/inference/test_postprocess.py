from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sgg.formats.given_objects import with_objects
from sgg.inference.postprocess import PostprocessOptions, Thresholds
from sgg.structures.boxes import iou
from sgg.structures.graph import SceneGraph, names
from sgg.visualize.text import listing
from tests.inference.stand_ins import some_boxes


def objects(boxes, labels, scores):
    return with_objects(SceneGraph.empty("x.jpg"), boxes, labels, scores)


RIDERS = replace(
    objects(some_boxes(4), ["man", "horse", "man", "horse"], None),
    pairs=np.array([[1, 3], [0, 1], [3, 1], [2, 3], [1, 0]]),
    predicates=names(["near", "riding", "near", "riding", "under"]),
    relation_scores=np.array([0.5, 0.9, 0.4, 0.8, 0.3], np.float32),
)


def test_duplicates_and_doubtful_objects_go():
    found = objects(
        [
            [0, 0, 99, 99],
            [0, 0, 99, 69],
            [0, 0, 99, 69],
            [0, 0, 99, 95],
            [9, 9, 9, 9],
            [0, 0, 9, 9],
        ],
        ["man", "man", "shirt", "person", "dot", "hat"],
        [0.8, 0.7, 0.9, 0.6, 0.9, 0.2],
    )
    assert PostprocessOptions().objects(found, 0.5).tolist() == [2, 0]
    assert PostprocessOptions(min_object_score=0.1).objects(found, 0.5).tolist() == [2, 0, 5]
    assert PostprocessOptions(max_objects=1).objects(found, 0.5).tolist() == [2]
    assert PostprocessOptions(same_label_iou=1, any_label_iou=1).objects(found, 0.5).tolist() == [
        2,
        0,
        1,
        3,
    ]


@given(st.integers(0, 1000), st.floats(0, 1))
def test_an_object_goes_only_for_a_better_one_that_overlaps_it(seed, limit):
    scores = np.random.default_rng(seed).random(25)
    found = objects(some_boxes(25, seed), ["a"] * 25, scores)
    kept = PostprocessOptions(same_label_iou=limit).objects(found, 0)
    rivals = (iou(found.boxes[:, None], found.boxes[kept]) > np.float64(limit)) & (
        scores[kept] > scores[:, None]
    )
    assert np.flatnonzero(~rivals.any(1)).tolist() == sorted(kept)


def test_mirror_images_and_repeats_go_only_among_detections():
    assert PostprocessOptions().relations(RIDERS, detected=True).tolist() == [1, 3, 0]
    assert PostprocessOptions().relations(RIDERS, detected=False).tolist() == [1, 3, 0, 2, 4]
    assert PostprocessOptions(max_repeats=1, top=2).relations(RIDERS, detected=True).tolist() == [
        1,
        0,
    ]
    assert PostprocessOptions(max_repeats=1, top=2).relations(RIDERS, detected=False).tolist() == [
        1,
        3,
    ]


def test_the_listing_folds_repeats():
    assert listing(RIDERS, 2).splitlines() == [
        "x.jpg: 2 × man, 2 × horse",
        "  0.90  man#1 riding horse#2  (and 1 more like it)",
        "  0.50  horse#2 near horse#4  (and 1 more like it)",
    ]
    assert listing(SceneGraph.empty("blank.png"), 10) == "blank.png: no objects\n  no relations"


def elephant():
    labels = ["elephant", "Legs", "ear", "trunk", "grass", "man"]
    relations = [(1, "of", 0), (2, "on", 0), (0, "has", 3), (5, "touching", 3), (0, "on", 4)]
    return SceneGraph(
        id="elephant",
        boxes=np.zeros((len(labels), 4), np.float32),
        labels=names(labels),
        pairs=np.array([relation[::2] for relation in relations]),
        predicates=names(relation[1] for relation in relations),
        relation_scores=np.linspace(0.9, 0.5, len(relations), dtype=np.float32),
    )


def test_parts_leave_room_for_the_rest():
    parts = {"has", "leg", "ear", "trunk"}
    limited = PostprocessOptions(max_parts=1, top=3)
    assert limited.relations(elephant(), detected=True, parts=parts).tolist() == [0, 3, 4]
    assert limited.relations(elephant(), detected=False, parts=parts).tolist() == [0, 1, 2]


def test_an_object_has_one_wearer_in_any_wording():
    graph = replace(
        elephant(),
        pairs=np.array([(0, 1), (5, 1), (4, 1), (5, 2), (3, 1)]),
        predicates=names(["Wears", "hold", "near", "wearing", "is wearing"]),
    )
    usual = Thresholds(min_score=0.05, one_subject=("wearing", "holding"))
    assert usual.selection({}, detected=True).relations(graph, detected=True).tolist() == [0, 2, 3]
    everything = usual.selection({"min_score": 0}, detected=True)
    assert len(everything.relations(graph, detected=True)) == 5


def test_the_limits_for_reading_give_way_to_a_chosen_score():
    usual = Thresholds(min_score=0.05, top=10, max_parts=2)

    def limits(**options):
        chosen = usual.selection(options, detected=True)
        return chosen.top, chosen.max_parts, chosen.max_repeats

    assert limits() == (10, 2, 3)
    assert limits(min_score=0.01) == (100, 2, 3)
    assert limits(min_score=0) == (100, None, None)
    assert limits(min_score=0, top=5, max_parts=1, max_repeats=2) == (5, 1, 2)
    assert usual.selection({}, detected=False) == PostprocessOptions()
    assert Thresholds().selection({"min_score": 0}, detected=True) == PostprocessOptions()
