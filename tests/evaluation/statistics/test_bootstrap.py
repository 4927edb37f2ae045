from dataclasses import replace

import numpy as np
import pytest

import sgg
from sgg.evaluation.api import Scorer
from sgg.evaluation.statistics.bootstrap import Bootstrap, compare
from sgg.evaluation.statistics.influence import Influences
from sgg.structures.errors import ConfigError, DataError
from tests.evaluation.simulation import World, coverage, vocabulary_of

VOCABULARY = vocabulary_of(4, 3)


def contest(images, *skills):
    world = World(VOCABULARY, seed=0)
    truths = [world.truth(number) for number in range(images)]
    models = {f"{skill}": [world.prediction(truth, skill) for truth in truths] for skill in skills}
    return truths, models


def differences(truths, models, **settings):
    return compare(Scorer(truths, "sgdet"), models, Bootstrap(**settings)).differences


def test_equally_good_models_are_covered_about_95_percent_of_the_time():
    # Three standard errors below 95%, at 100 trials.
    shares = coverage(trials=100, images=30, predicates=20)
    assert min(shares.values()) >= 0.885 and np.mean([*shares.values()]) < 0.99, shares


@pytest.mark.slow
def test_coverage_closely():
    shares = coverage(trials=1000, images=200, predicates=50)
    assert all(0.93 <= share <= 0.97 for share in shares.values()), shares


def test_the_interval_is_that_of_resampling_the_images_recalls():
    truths, models = contest(100, 0.5, 0.8)
    first, second = (
        np.array(
            [
                sgg.score([t], [p], "sgdet", vocabulary=VOCABULARY)["R@50"]
                for t, p in zip(truths, model, strict=True)
            ]
        )
        for model in models.values()
    )
    draws = np.random.default_rng(1).choice(second - first, (20_000, 100)).mean(1)
    [found] = (d for d in differences(truths, models, resamples=20_000) if d.metric == "R@50")
    assert found.difference == pytest.approx((second - first).mean())
    assert [found.low, found.high] == pytest.approx(np.quantile(draws, [0.025, 0.975]), abs=0.004)
    assert found.significant


@pytest.mark.parametrize("rules", ["vg150", "vrd", "openimages"])
def test_influences_foretell_what_a_resample_scores(rules):
    truths, models = contest(150, 0.8)
    [predictions] = models.values()
    scorer = Scorer(truths, "sgdet", rules=rules, train=truths[:2])
    watcher = Influences(scorer)
    evaluator = scorer.run(predictions, [watcher.watch])
    scores = evaluator.compute()
    influences = watcher.of_metrics(evaluator, scores)
    assert list(influences) == list(scores.metrics)

    foretold, real = [], []
    for seed in range(12):
        draw = np.random.default_rng(seed).integers(150, size=150)
        sides = (
            [replace(side[i], id=str(n)) for n, i in enumerate(draw)]
            for side in (truths, predictions)
        )
        resampled = sgg.score(*sides, "sgdet", rules=rules, train=truths[:2])
        real.append([resampled[key] - scores[key] for key in influences])
        foretold.append(
            [(np.bincount(draw, minlength=150) - 1) @ row for row in influences.values()]
        )
    errors = np.std(np.subtract(foretold, real), 0) / np.std(real, 0)
    assert errors.max() < 0.3, dict(zip(influences, errors, strict=True))


def test_a_seed_repeats_in_any_order_and_a_model_equals_itself():
    truths, models = contest(40, 0.5, 0.6)
    once = differences(truths, models, seed=3)
    assert differences(truths[::-1], {k: v[::-1] for k, v in models.items()}, seed=3) == once
    assert differences(truths, models, seed=4) != once
    same = differences(truths, {"a": models["0.5"], "b": models["0.5"]})
    assert {(d.low, d.difference, d.high, d.significant) for d in same} == {(0, 0, 0, False)}


def test_too_few_images(caplog):
    with pytest.raises(DataError, match="fewer than two images"):
        differences(*contest(1, 0.5, 0.6))
    differences(*contest(5, 0.5, 0.6))
    assert "only 5 images" in caplog.text
    for settings in ({"resamples": 3}, {"confidence": 95}, {"seed": -1}):
        with pytest.raises(ConfigError):
            Bootstrap(**settings)
