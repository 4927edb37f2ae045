from dataclasses import replace

import numpy as np
import pytest

import sgg
from tests.evaluation.scenes import HAT, REFERENCE, graph, line, rider
from tests.evaluation.simulation import World, vocabulary_of

VOCABULARY = vocabulary_of(30, 5)


def warnings_of(caplog, change, images=40):
    world = World(VOCABULARY, seed=0)
    truths = []
    for number in range(images):
        truth, zoom = world.truth(number), world.random.uniform(0.5, 3, 2)
        width, height = (zoom * [truth.width, truth.height]).astype(int).tolist()
        truths.append(
            (truth, np.tile(zoom, 2).astype(np.float32), {"width": width, "height": height})
        )
    predictions = []
    for truth, zoom, size in truths:
        guess = world.prediction(truth)
        boxes = change(guess.boxes * zoom, np.array([*size.values()] * 2))
        predictions.append(replace(guess, boxes=boxes.astype(np.float32), **size))
    zoomed = [replace(truth, boxes=truth.boxes * zoom, **size) for truth, zoom, size in truths]
    sgg.score(zoomed, predictions, "sgdet", vocabulary=VOCABULARY)
    return caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda b, size: b / size, "normalised to 0-1"),
        (lambda b, _: np.c_[b[:, :2], b[:, 2:] - b[:, :2]], "[x, y, width, height] (xywh)"),
        (lambda b, _: np.c_[(b[:, :2] + b[:, 2:]) / 2, b[:, 2:] - b[:, :2]], "(cxcywh)"),
        (lambda b, _: b[:, [1, 0, 3, 2]], "[y1, x1, y2, x2]"),
        (lambda b, _: b * 1.6, "resized frame, about 1.6 times"),
        (lambda b, size: b * 600 / size.min(), "resized frame, with a short side of about"),
        (lambda b, size: b * 1024 / size.max(), "resized frame, with a long side of about 102"),
        (lambda b, size: b * 640 / size, "resized frame, a square of about 6"),
    ],
)
def test_the_likely_cause_is_named(caplog, change, cause):
    assert cause in warnings_of(caplog, change)
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("box", "width", "cause"),
    [([200, 100, 90, 90], 500, "(xywh): 1 of"), (HAT, 800, "is 800 by 400 here, and 500 by 400")],
)
def test_what_the_file_itself_gives_away(caplog, box, width, cause):
    truth = rider("1", (0, "on", 1), width=500, height=400)
    guess = line("1", [("horse", box)], [], width=width, height=400)
    sgg.score([graph(truth)], [graph(guess)], "sgdet")
    assert cause in caplog.text


def test_one_image_is_enough(caplog):
    assert "resized frame" in warnings_of(caplog, lambda boxes, _: boxes * 2, images=1)


@pytest.mark.parametrize("noise", [0, 20, 200])
def test_a_poor_model_is_no_mistake(caplog, noise):
    random = np.random.default_rng(0)
    assert not warnings_of(
        caplog, lambda boxes, _: boxes + np.tile(random.normal(0, noise, (len(boxes), 2)), 2)
    )


@pytest.mark.parametrize("protocol", ["predcls", "sgcls", "sgdet"])
def test_the_reference_predictions_draw_no_warning(caplog, protocol):
    files = REFERENCE / "truth.jsonl", REFERENCE / f"{protocol}.jsonl"
    sgg.score(*files, protocol, vocabulary=REFERENCE / "vocabulary.json")
    assert not caplog.text


def test_a_truth_in_fractions_is_named_though_it_scores_high(caplog):
    world = World(VOCABULARY, seed=0)
    truth = world.truth(1)
    sgg.score([replace(truth, boxes=truth.boxes / 500)], [truth], "sgdet")
    assert "the ground truth: the boxes look normalised" in caplog.text


@pytest.mark.parametrize(
    ("relations", "warned"),
    [
        ([(0, "riding", 1), (0, "on", 1)], True),
        ([(0, "riding", 1), (0, "has", 2), (2, "on", 0)], True),
        ([(0, "riding", 1), (0, "riding", 1), (0, "has", 2)], False),
        ([(0, "riding", 1), (0, "on", 1, 0.5)], False),
        ([(0, "riding", 1, 1, 0), (0, "on", 1)], False),
    ],
)
def test_missing_scores_are_named_where_they_would_decide(caplog, relations, warned):
    truth = rider("1", (0, "riding", 1), (0, "has", 2), (2, "on", 0))
    sgg.score([graph(truth)], [graph(rider("1", *relations))], "sgdet", ks=[2])
    assert ("image 1: its relations have no scores" in caplog.text) == warned
