"""Made-up test sets and models, for the tests and benchmarks/scoring.py."""

from collections import defaultdict

import numpy as np

from sgg.evaluation.api import Scorer
from sgg.evaluation.statistics.bootstrap import Bootstrap, compare
from sgg.structures.graph import SceneGraph, names
from sgg.structures.vocabulary import Vocabulary

WIDTH, HEIGHT = 500, 375


def vocabulary_of(objects, predicates):
    return Vocabulary(
        tuple(f"thing {n}" for n in range(objects)), tuple(f"verb {n}" for n in range(predicates))
    )


class World:
    """Scenes whose labels and predicates have long tails, and a model that sees them dimly."""

    def __init__(self, vocabulary, seed):
        self.random = np.random.default_rng(seed)
        self.labels, self.predicates = names(vocabulary.objects), names(vocabulary.predicates)

    def _draw(self, choices, count, steepness):
        shares = np.cumsum(np.arange(1.0, len(choices) + 1) ** -steepness)
        return choices[np.searchsorted(shares, self.random.random(count) * shares[-1])]

    def _boxes(self, count):
        corners = self.random.random((count, 2)) * [WIDTH - 150, HEIGHT - 150]
        return np.c_[corners, corners + 30 + 110 * self.random.random((count, 2))]

    def _pairs(self, count, objects):
        subjects = self.random.integers(objects, size=count)
        return np.c_[subjects, (subjects + self.random.integers(1, objects, count)) % objects]

    def truth(self, image_id):
        """About 12 objects and 7 relations, as in Visual Genome's test split."""
        objects, relations = self.random.integers(4, 21), self.random.geometric(1 / 7)
        return SceneGraph(
            id=str(image_id),
            width=WIDTH,
            height=HEIGHT,
            boxes=self._boxes(objects).round().astype(np.float32),
            labels=self._draw(self.labels, objects, 1),
            pairs=self._pairs(relations, objects),
            predicates=self._draw(self.predicates, relations, 1.5),
        )

    def prediction(self, truth, skill=0.6, objects=24, triplets=60):
        """`skill` is the chance of naming a true relation's predicate."""
        random, known = self.random, len(truth.boxes)
        boxes, labels = self._boxes(objects), self._draw(self.labels, objects, 1)
        boxes[:known] = truth.boxes + random.normal(0, 5, (known, 4))
        labels[:known] = np.where(random.random(known) < 0.9, truth.labels, labels[:known])
        pairs, predicates = (
            self._pairs(triplets, objects),
            self._draw(self.predicates, triplets, 1.5),
        )
        right = np.flatnonzero(random.random(len(truth.pairs)) < skill)[:triplets]
        pairs[: len(right)], predicates[: len(right)] = truth.pairs[right], truth.predicates[right]
        order = random.permutation(triplets)
        object_scores = random.random(objects)
        object_scores[:known] **= 0.3
        return SceneGraph(
            id=truth.id,
            width=WIDTH,
            height=HEIGHT,
            boxes=boxes.round(2).astype(np.float32),
            labels=labels,
            object_scores=object_scores.round(4).astype(np.float32),
            pairs=pairs[order],
            predicates=predicates[order],
            relation_scores=random.random(triplets).round(4).astype(np.float32),
        )


def coverage(trials, images, predicates, rules="vg150", resamples=500):
    """Return, by metric, how often the 95% interval between two equally good models holds 0."""
    vocabulary, covered = vocabulary_of(20, predicates), defaultdict(list)
    for trial in range(trials):
        world = World(vocabulary, seed=trial)
        truths = [world.truth(number) for number in range(images)]
        # Some images are hard for both, which is what pairing is for.
        skills = world.random.random(images)
        models = {name: list(map(world.prediction, truths, skills)) for name in "AB"}
        scorer = Scorer(truths, "sgdet", rules=rules, ks=[50], vocabulary=vocabulary)
        for difference in compare(scorer, models, Bootstrap(resamples, seed=trial)).differences:
            covered[difference.metric].append(not difference.significant)
    return {metric: sum(flags) / len(flags) for metric, flags in covered.items()}
