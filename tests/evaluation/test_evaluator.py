import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sgg
from sgg.evaluation.evaluator import Evaluator
from sgg.evaluation.rules import Rules
from sgg.evaluation.zero_shot import ZeroShot
from sgg.structures.errors import ConfigError, DataError
from sgg.structures.protocol import Protocol
from tests.evaluation import brute_force
from tests.evaluation.scenes import HAT, HORSE, MAN, VOCABULARY, couples, graph, line, rider
from tests.evaluation.simulation import World

KS = (1, 3, 50, 120)
SEEN = {("man", "on", "man"), ("man", "near", "horse"), ("horse", "has", "man")}


def evaluator_of(images, protocol="sgdet", rules="vg150", **options):
    options = {"zero_shot": ZeroShot.unseen_in(SEEN, "training"), "ks": KS} | options
    evaluator = Evaluator(VOCABULARY, Protocol(protocol), rules=Rules(rules), **options)
    for truth, prediction in images:
        evaluator.update(graph(truth), graph(prediction))
    return evaluator


def scored(truth, prediction, *arguments, **options):
    return evaluator_of([(truth, prediction)], *arguments, **options).compute()


@pytest.mark.parametrize("rules", Rules)
@pytest.mark.parametrize("protocol", Protocol)
@settings(max_examples=25)
@given(data=st.data(), threshold=st.sampled_from([0.5, 0.75]))
def test_agrees_with_brute_force(protocol, rules, data, threshold):
    images = data.draw(couples(protocol))
    scores = evaluator_of(images, protocol, rules, iou_threshold=threshold).compute()
    expected = brute_force.score(
        images, protocol, rules, VOCABULARY.predicates, SEEN, KS, threshold
    )
    figures = {key: value for key, value in scores.metrics.items() if key != "mAP50"}
    assert figures == pytest.approx(expected, abs=1e-12)
    assert sum(scores.get("outcomes", {}).values()) == sum(scores["true_relations"].values())


@pytest.mark.parametrize("rules", Rules)
@settings(max_examples=20)
@given(data=st.data(), protocol=st.sampled_from(Protocol), random=st.randoms(use_true_random=True))
def test_merged_and_shuffled_parts_equal_one_pass(rules, data, protocol, random):
    images = data.draw(couples(protocol))
    whole = evaluator_of(images, protocol, rules).compute().to_dict()
    parts = [[], [], []]
    for truth, prediction in random.sample(images, len(images)):
        if prediction:
            random.shuffle(prediction["relations"])
        random.choice(parts).append((truth, prediction))
    merged = evaluator_of(parts[0], protocol, rules)
    merged.merge(evaluator_of(parts[1], protocol, rules))
    merged.merge(pickle.loads(pickle.dumps(evaluator_of(parts[2], protocol, rules))))
    assert merged.compute().to_dict() == whole


def test_recall_is_the_mean_over_images_unless_the_rules_pool():
    three = (0, "riding", 1), (0, "has", 2), (2, "on", 0)
    images = [
        (rider("1", three[0]), rider("1", three[0])),
        (rider("2", *three), rider("2", three[0])),
    ]
    recalls = {rules: evaluator_of(images, rules=rules).compute()["R@50"] for rules in Rules}
    assert recalls == {"vg150": 2 / 3, "strict": 2 / 3, "vrd": 0.5, "openimages": 0.5}


def test_a_second_choice_counts_only_without_the_constraint():
    scores = scored(
        rider("1", (0, "riding", 1)), rider("1", (0, "riding", 1, 0.3), (0, "on", 1, 0.6))
    )
    assert (scores["R@50"], scores["ngR@1"], scores["ngR@3"]) == (0, 0, 1)
    assert scores["confusions"] == [{"true": "riding", "predicted": "on", "count": 1}]


def test_a_duplicate_box_earns_a_second_guess_except_under_strict():
    truth = rider("1", (0, "riding", 1), (0, "on", 1))
    objects = [("man", MAN), ("horse", HORSE), ("man", [10, 20, 109, 200])]
    prediction = line("1", objects, [(0, "on", 1), (2, "riding", 1)])
    assert scored(truth, prediction)["R@50"] == 1
    strict = scored(truth, prediction, rules="strict")
    assert (strict["R@50"], strict["outcomes"]["credit_taken"]) == (0.5, 1)


@pytest.mark.parametrize(
    ("objects", "relations", "outcome"),
    [
        ([("man", MAN), ("horse", HORSE)], [(0, "riding", 1)], "found"),
        ([("man", HAT), ("horse", HORSE)], [(0, "riding", 1)], "subject_not_found"),
        ([("man", MAN), ("horse", HAT)], [(0, "riding", 1)], "object_not_found"),
        ([("man", MAN), ("hat", HORSE)], [(0, "riding", 1)], "wrong_label"),
        ([("man", MAN), ("horse", HORSE)], [(1, "riding", 0)], "pair_not_predicted"),
        ([("man", MAN), ("horse", HORSE)], [(0, "near", 1)], "wrong_predicate"),
        ([("man", MAN), ("horse", HORSE)], [(0, "riding", 1, 0.1), (1, "on", 0)], "ranked_too_low"),
        (None, None, "no_prediction"),
    ],
)
def test_each_miss_has_its_one_cause(objects, relations, outcome):
    scores = scored(rider("1", (0, "riding", 1)), objects and line("1", objects, relations), ks=[1])
    assert {key: count for key, count in scores["outcomes"].items() if count} == {outcome: 1}


def test_ranks_alone_choose_and_order():
    prediction = rider("1", (0, "on", 1, 0.9), (0, "riding", 1, 0.1, 0), (0, "has", 2, 0.8, 1))
    scores = scored(rider("1", (0, "riding", 1)), prediction)
    assert (scores["R@1"], scores["ngR@1"]) == (1, 0)


def test_predcls_reads_indices_as_the_ground_truths_when_objects_are_fewer():
    prediction = line("1", [("horse", HORSE), ("hat", HAT)], [(0, "riding", 1)])
    scores = scored(rider("1", (0, "riding", 1)), prediction, "predcls")
    assert (scores["R@1"], scores["A@1"], scores["mAP50"]) == (1, 1, 1)


def test_images_are_counted_by_what_became_of_them():
    truths = [
        rider("1", (0, "on", 1)),
        rider("2", (0, "on", 1)),
        rider("3", (0, "on", 1)),
        rider("4"),
    ]
    scores = evaluator_of(zip(truths, [truths[0], None, rider("3"), None], strict=True)).compute()
    assert scores["R@50"] == 1 / 3
    assert scores["images"] == {
        "scored": 3,
        "without_prediction": 1,
        "with_empty_prediction": 1,
        "without_relations": 1,
    }


def test_head_body_and_tail_follow_the_training_counts():
    truth = rider("1", (0, "riding", 1), (0, "has", 2), (2, "on", 0))
    counts = {"riding": 9, "on": 7, "has": 2}
    groups = scored(truth, rider("1", (0, "riding", 1), (0, "has", 2)), train_counts=counts).groups
    assert {name: (group["predicates"], group["mR@50"]) for name, group in groups.items()} == {
        "head": (["riding", "on"], 0.5),
        "body": (["has"], 1),
        "tail": (["near"], 0),
    }


def test_state_does_not_grow_with_the_images_but_for_map():
    world = World(VOCABULARY, seed=0)
    truths = [world.truth(number) for number in range(20)]
    images = [(truth, world.prediction(truth)) for truth in truths]

    def size(repeats, **options):
        evaluator = Evaluator(VOCABULARY, Protocol.SGDET, **options)
        for image in images * repeats:
            evaluator.update(*image)
        return len(pickle.dumps(evaluator))

    assert size(50, without=["mAP50"]) < size(1, without=["mAP50"]) + 100
    assert size(50) - size(1) < 49 * 20 * 24 * 12  # bytes a detection


def test_what_cannot_be_scored_is_refused():
    truth = graph(rider("7", (0, "on", 1)))
    faults = {
        "image 7, relation 0: the score is nan": replace(
            truth, relation_scores=np.float32([np.nan])
        ),
        "image 7, object 1: the score is -2": replace(truth, object_scores=np.float32([1, -2, 1])),
        "image 7, object 0: the box is": replace(truth, boxes=np.full((3, 4), np.inf, np.float32)),
        "joins object 3, but the ground truth has 3": graph(
            line("7", [("man", MAN)] * 4, [(0, "on", 3)])
        ),
    }
    for message, prediction in faults.items():
        evaluator = Evaluator(VOCABULARY, Protocol.PREDCLS)
        evaluator.update(truth, prediction)
        with pytest.raises(DataError, match=message):
            evaluator.compute()
    with pytest.raises(
        DataError, match=r"the ground truth: image 1, relation 0: .*'ridin'.*'riding'"
    ):
        scored(rider("1", (0, "ridin", 1)), None)


def test_bad_settings_are_refused():
    for options in ({"ks": []}, {"ks": [0]}, {"iou_threshold": 50}, {"without": ["map"]}):
        with pytest.raises(ConfigError):
            evaluator_of([], **options)
    with pytest.raises(ValueError, match="different settings"):
        evaluator_of([]).merge(evaluator_of([], rules="vrd"))


def test_any_one_metric_can_be_left_out_by_its_bare_name():
    truth = [graph(rider("a", (0, "on", 1)))]
    assert "mAP50" in sgg.score(truth, truth, "sgdet")
    assert "mAP50" not in sgg.score(truth, truth, "sgdet", without="mAP50")
    uncounted = sgg.score(truth, truth, "sgdet", without=["census"])
    assert uncounted["R@50"] == 1 and uncounted.groups == {}
