"""The difference between two models that were each trained several times."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
from scipy.special import stdtrit

from sgg.evaluation.statistics.bootstrap import Bootstrap
from sgg.evaluation.statistics.influence import Influence


@dataclass(frozen=True, eq=False)
class SeedRun:
    """The metrics of one trained model, and each test image's influence on them."""

    metrics: Mapping[str, float]
    influences: Mapping[str, Influence]  # a plug-in's metrics have none


Runs = Mapping[int, SeedRun]  # by seed


@dataclass(frozen=True)
class Interval:
    """A difference of means, and its margin of error for the sources of variance it `covers`."""

    difference: float
    margin: float | None
    covers: str

    @property
    def significant(self) -> bool:
        return self.margin is not None and abs(self.difference) > self.margin


def intervals(
    baseline: Runs, model: Runs, keys: Sequence[str], bootstrap: Bootstrap
) -> dict[str, Interval]:
    """Return `model` minus `baseline` for each of `keys` that all their runs have.

    The margins of the images and of the seeds add as independent errors do. How a seed and an image
    interact is in both, so the sum errs on the wide side.
    """
    runs = [*baseline.values(), *model.values()]
    keys = [key for key in keys if all(key in run.metrics for run in runs)]
    with_influence = [key for key in keys if all(key in run.influences for run in runs)]
    of_images: dict[str, float] = {}
    if with_influence:
        gaps = [_mean_influence(model, k) - _mean_influence(baseline, k) for k in with_influence]
        shifts = bootstrap.shifts(np.stack(gaps, 1))
        margins = np.quantile(abs(shifts), bootstrap.confidence, axis=0)
        of_images = dict(zip(with_influence, margins.tolist(), strict=True))
    seeds = ("", "one row's seeds", "seeds")[(len(baseline) > 1) + (len(model) > 1)]

    found = {}
    for key in keys:
        before, after = ({s: r.metrics[key] for s, r in each.items()} for each in (baseline, model))
        samples = [list(before.values()), list(after.values())]
        difference = fmean(samples[1]) - fmean(samples[0])
        if before.keys() == after.keys():  # rows with one seed share a data order, or a whole model
            samples = [[after[seed] - before[seed] for seed in before]]
        parts = [_margin(sample, bootstrap.confidence) for sample in samples if len(sample) > 1]
        parts += [of_images[key]] if key in of_images else []
        covers = " and ".join(filter(None, ["images" if key in of_images else "", seeds]))
        found[key] = Interval(difference, math.hypot(*parts) if parts else None, covers)
    return found


def _mean_influence(runs: Runs, key: str) -> Influence:
    return np.mean([run.influences[key] for run in runs.values()], axis=0)


def _margin(sample: Sequence[float], confidence: float) -> float:
    return students_t(len(sample) - 1, confidence) * stdev(sample) / math.sqrt(len(sample))


def students_t(freedom: int, confidence: float) -> float:
    """Return the two-sided critical value of Student's t distribution."""
    return float(stdtrit(freedom, (1 + confidence) / 2))
