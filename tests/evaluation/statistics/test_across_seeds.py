"""Intervals over images and seeds."""

import numpy as np
import pytest

from sgg.evaluation.api import Scorer
from sgg.evaluation.statistics.across_seeds import SeedRun, intervals, students_t
from sgg.evaluation.statistics.bootstrap import Bootstrap
from sgg.evaluation.statistics.influence import Influences
from tests.evaluation.scenes import VOCABULARY
from tests.evaluation.simulation import World

IMAGES = 60


@pytest.mark.parametrize(
    ("freedom", "confidence", "tabled"),
    [(1, 0.95, 12.706), (2, 0.95, 4.303), (4, 0.99, 4.604), (30, 0.9, 1.697)],
)
def test_students_t(freedom, confidence, tabled):
    assert students_t(freedom, confidence) == pytest.approx(tabled, abs=1e-3)


def runs(random, seeds, mean, by_image, by_seed):
    own = random.normal(mean, by_image, IMAGES)
    values = {s: own + random.normal(0, by_seed) + random.normal(0, 0.02, IMAGES) for s in seeds}
    return {s: SeedRun({"R": v.mean()}, {"R": (v - v.mean()) / IMAGES}) for s, v in values.items()}


@pytest.mark.parametrize("other_seeds", [(0, 1, 2), (1, 2, 3, 4)])
@pytest.mark.parametrize(("by_image", "by_seed"), [(0.2, 0.001), (0.01, 0.05), (0.2, 0.03)])
def test_the_interval_holds_the_true_difference(by_image, by_seed, other_seeds):
    random, bootstrap, errors, margins = np.random.default_rng(0), Bootstrap(200), [], []
    for _ in range(200):
        both = (
            runs(random, s, m, by_image, by_seed) for s, m in (((0, 1, 2), 0.4), (other_seeds, 0.5))
        )
        found = intervals(*both, ["R"], bootstrap)["R"]
        errors.append(abs(found.difference - 0.1))
        margins.append(found.margin)
    assert np.mean(np.less(errors, margins)) > 0.91
    assert np.mean(np.less(errors, np.divide(margins, 3))) < 0.85  # and it is not idly wide


def test_it_says_what_it_covers():
    random = np.random.default_rng(0)
    one, three = (runs(random, range(n), 0.5, 0.1, 0.1) for n in (1, 3))
    bare = {seed: SeedRun(run.metrics, {}) for seed, run in three.items()}
    pairs = [(one, one), (one, three), (three, three), (bare, bare), ({0: bare[0]}, {0: bare[1]})]
    found = [intervals(*pair, ["R", "absent"], Bootstrap()) for pair in pairs]
    assert [each["R"].covers for each in found] == [
        "images",
        "images and one row's seeds",
        "images and seeds",
        "seeds",
        "",
    ]
    assert found[-1]["R"].margin is None and "absent" not in found[0]


def test_the_groups_influences_add_up_to_mean_recalls():
    world = World(VOCABULARY, seed=1)
    truths = [world.truth(number) for number in range(40)]
    scorer = Scorer(truths, "sgdet", vocabulary=VOCABULARY)
    watcher = Influences(scorer)
    guesses = [world.prediction(truth, objects=max(2, len(truth.boxes))) for truth in truths]
    evaluator = scorer.run(guesses, [watcher.watch])
    scores = evaluator.compute()
    shares = {
        f"{g}@20": len(m["predicates"]) / len(VOCABULARY.predicates)
        for g, m in scores.groups.items()
    }
    groups, whole = watcher.of_groups(scores), watcher.of_metrics(evaluator, scores)["mR@20"]
    assert whole.any() and np.allclose(
        sum(share * groups[key] for key, share in shares.items()), whole
    )
    assert not np.allclose(groups["head@20"], whole)
    assert sum(s * scores.group_metrics[k] for k, s in shares.items()) == pytest.approx(
        scores["mR@20"]
    )
