"""The contract of a metric, checked on synthetic graphs."""

import json
import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sgg.evaluation.matching import Matches
from sgg.evaluation.metrics import METRICS, Metric
from sgg.evaluation.rules import Rules, Setup
from sgg.evaluation.zero_shot import ZeroShot
from sgg.structures.graph import SceneGraph, names
from sgg.structures.packed import NOTHING, NameIndex, PackedGraphs
from sgg.structures.protocol import Protocol
from sgg.structures.registry import is_plugged_in
from sgg.structures.vocabulary import Vocabulary
from sgg.testing.harness import require

Example = tuple[SceneGraph, SceneGraph]  # the ground truth and a prediction

_VOCABULARY = Vocabulary(("cup", "man", "table"), ("holding", "near", "on"))
_SEEN = ZeroShot.unseen_in([("cup", "on", "table")], "training")
_DIGITS = 12  # a plug-in may add up floats, whose sum depends on the order


def check_metric(name: str) -> None:
    """Check that a registered metric keeps the contract of `Metric`.

    The metric scores synthetic graphs under each protocol and rule set that it applies to. The
    check covers:

    - a result that converts to JSON, with floats from 0 to 1, no NaN, and no float before the
      first image;
    - the same result however the images are split among `update` and `merge`, also after pickling;
    - `compute` changing nothing, and `merge` not changing its argument.

    Args:
        name: the metric's registered name.

    Raises:
        AssertionError: if the metric breaks the contract. The message says how.
        SggError: if the name is unknown.
    """
    cls, random = METRICS[name], np.random.default_rng(0)
    images = [_image(str(number), random) for number in range(6)]
    images += [(NOTHING, NOTHING), (_image("6", random)[0], NOTHING)]
    setups = [Setup(_VOCABULARY, p, r, zero_shot=_SEEN) for p in (*Protocol, None) for r in Rules]
    require(any(map(cls.applies, setups)), f"{name} must apply to some protocol.")
    for setup in filter(cls.applies, setups):
        _check(name, setup, images)


def _check(name: str, setup: Setup, images: Sequence[Example]) -> None:
    def fed(*batches: Sequence[Example]) -> Metric:
        metric = METRICS[name](setup)
        for batch in batches:
            metric.update(_matched(setup, batch))
        return metric

    def result(metric: Metric) -> dict[str, Any]:
        text = json.dumps(metric.compute(), default=np.generic.item)
        require("NaN" not in text, f"{name} must leave out what is undefined, and give no NaN.")
        rounded = (lambda f: round(float(f), _DIGITS)) if is_plugged_in(type(metric)) else None
        return json.loads(text, parse_float=rounded)

    whole = result(fed(images))
    require(whole, f"{name} must give a result.")
    values = [value for value in whole.values() if isinstance(value, float)]
    require(all(0 <= value <= 1 for value in values), f"{name} must give fractions from 0 to 1.")

    merged, other = fed(), fed(images[:1], images[6:])
    unfounded = any(isinstance(value, float) for value in result(merged).values())
    require(not unfounded, f"{name} must give no value before it has seen an image.")
    before = result(other)
    merged.merge(other)
    merged.merge(pickle.loads(pickle.dumps(fed(images[5:2:-1]))))
    merged.update(_matched(setup, images[1:3]))
    require(result(merged) == whole, f"{name} must give one result however the images are split.")
    require(result(merged) == whole, f"{name} must give the same result when it is asked twice.")
    require(result(other) == before, f"{name} must not change the metric that it merges.")


def _matched(setup: Setup, images: Sequence[Example]) -> Matches:
    name_index = NameIndex(_VOCABULARY)
    truth, predicted = (
        PackedGraphs.of_graphs(side, "", name_index) for side in zip(*images, strict=True)
    )
    return Matches(setup, truth, predicted, np.zeros(len(images), bool))


def _image(image_id: str, random: np.random.Generator) -> Example:
    """Return a random graph, and a prediction of its objects with every predicate for each pair."""
    count, predicates = int(random.integers(3, 8)), _VOCABULARY.predicates
    corners = random.uniform(0, 200, (count, 2))
    pairs = np.argwhere(~np.eye(count, dtype=bool))
    truth = SceneGraph(
        id=image_id,
        boxes=np.c_[corners, corners + random.uniform(20, 90, (count, 2))].astype(np.float32),
        labels=names(random.choice(_VOCABULARY.objects, count).tolist()),
        pairs=random.choice(pairs, count),
        predicates=names(random.choice(predicates, count).tolist()),
    )
    return truth, replace(
        truth,
        object_scores=random.random(count, np.float32),
        pairs=pairs.repeat(len(predicates), 0),
        predicates=names(predicates * len(pairs)),
        relation_scores=random.random(len(pairs) * len(predicates), np.float32),
    )
