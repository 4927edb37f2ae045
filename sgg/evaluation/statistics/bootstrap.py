"""The paired bootstrap over test images: confidence intervals for differences between models."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sgg.evaluation.api import Scorer
from sgg.evaluation.evaluator import Scores
from sgg.evaluation.inputs import Graphs
from sgg.evaluation.statistics.influence import Influence, Influences
from sgg.structures.errors import ConfigError, DataError

logger = logging.getLogger(__name__)

RESAMPLES = 2_000
RESAMPLE_LIMITS = (100, 100_000)
FEW_IMAGES = 30
_WEIGHTS_AT_ONCE = 2**21


@dataclass(frozen=True)
class Difference:
    """`model`'s metric minus `baseline`'s, and the ends of its confidence interval."""

    baseline: str
    model: str
    metric: str
    difference: float
    low: float
    high: float

    @property
    def significant(self) -> bool:
        return self.low > 0 or self.high < 0


@dataclass(frozen=True)
class Bootstrap:
    """The settings of the resampling."""

    resamples: int = RESAMPLES
    confidence: float = 0.95
    seed: int = 0

    def __post_init__(self) -> None:
        low, high = RESAMPLE_LIMITS
        if not low <= self.resamples <= high:
            raise ConfigError(f"{self.resamples} resamples were asked for. Give {low} to {high:,}.")
        if not 0 < self.confidence < 1:
            raise ConfigError(
                f"The confidence is {self.confidence:g}. Give a fraction, such as 0.95."
            )
        if self.seed < 0:
            raise ConfigError(f"The seed is {self.seed}. Give a whole number from 0.")

    def shifts(self, influences: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return (resamples, metrics) how far each resample of the images moves each metric."""
        generator, images = np.random.default_rng(self.seed), len(influences)
        step = max(1, _WEIGHTS_AT_ONCE // images)
        parts = []
        for done in range(0, self.resamples, step):
            count = min(step, self.resamples - done)
            draws = generator.integers(images, size=(count, images))
            cells = (draws + images * np.arange(count)[:, None]).ravel()
            weights = np.bincount(cells, minlength=count * images).reshape(count, images)
            parts.append((weights - 1.0) @ influences)
        return np.concatenate(parts)


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`."""

    scores: Mapping[str, Scores]
    differences: list[Difference]
    bootstrap: Bootstrap

    def to_dict(self) -> dict[str, Any]:
        """Return what `sgg compare --json` prints."""
        first = next(iter(self.scores.values()))
        return {
            "protocol": first["protocol"],
            "rules": first["rules"],
            **asdict(self.bootstrap),
            "models": {
                name: {**s.metrics, "images": s["images"]} for name, s in self.scores.items()
            },
            "differences": [{**asdict(d), "significant": d.significant} for d in self.differences],
        }


def compare(scorer: Scorer, models: Mapping[str, Graphs], bootstrap: Bootstrap) -> Comparison:
    """Score several models, and compare each with each before it.

    Args:
        scorer: holds the ground truth and the rules.
        models: each model's predictions, by name.
        bootstrap: the resampling. All models get the same resamples, which pairs them.

    Returns:
        Each model's scores, and each difference with its confidence interval.

    Raises:
        DataError: fewer than two images can be scored, or predictions are malformed.
    """
    check_size(scorer)
    scores: dict[str, Scores] = {}
    influences: dict[tuple[str, str], Influence] = {}
    for name, predictions in models.items():
        watcher = Influences(scorer)
        evaluator = scorer.run(predictions, [watcher.watch])
        scores[name] = evaluator.compute()
        for key, influence in watcher.of_metrics(evaluator, scores[name]).items():
            influences[name, key] = influence
    columns = bootstrap.shifts(np.stack([*influences.values()], 1)).T
    shifts = dict(zip(influences, columns, strict=True))
    differences = []
    for baseline, model in combinations(models, 2):
        for key, value in scores[model].metrics.items():
            if (model, key) in shifts:  # a plug-in's metric has no influences
                difference = value - scores[baseline][key]
                # Equal columns of a matrix product can differ in their last bit.
                moves = (shifts[model, key] - shifts[baseline, key]).round(14)
                margin = float(np.quantile(abs(moves), bootstrap.confidence))
                low, high = max(difference - margin, -1.0), min(difference + margin, 1.0)
                differences.append(Difference(baseline, model, key, difference, low, high))
    return Comparison(scores, differences, bootstrap)


def check_size(scorer: Scorer) -> None:
    """Refuse a test set too small for any interval, and warn of one too small for good ones."""
    truth = scorer.truth.graphs
    starts = truth.relation_starts if scorer.setup.protocol else truth.object_starts
    images = np.count_nonzero(np.diff(starts))
    if images < 2:
        raise DataError(
            f"{truth.source}: has fewer than two images to score, which is too few for an "
            "interval. Compare on more, or use `sgg score` on each model."
        )
    if images < FEW_IMAGES:
        logger.warning("With only %d images to resample, the intervals are too narrow.", images)
