"""The rank of each query's own graph in a gallery, and the metrics of those ranks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

KS = (1, 5, 10, 20, 50, 100)
_THRESHOLDS = np.linspace(0.8, 0.99, 15).tolist()


def own_ranks(scores: NDArray[np.floating]) -> NDArray[np.int64]:
    """Return the rank from 1 of graph i for query i, given (queries, graphs) scores.

    Equal scores keep the gallery's order, so a method that tells nothing apart is at chance.
    """
    own = scores.diagonal()[:, None]
    return 1 + (scores > own).sum(1) + np.tril(scores == own, -1).sum(1)


def rank_metrics(ranks: NDArray[np.int64]) -> dict[str, float]:
    """Return R@K as fractions, and the median and the mean rank."""
    averages = {"median_rank": float(np.median(ranks)), "mean_rank": float(ranks.mean())}
    return {f"R@{k}": float((ranks <= k).mean()) for k in KS} | averages


def recalls_by_threshold(
    ranks: NDArray[np.int64], similarities: NDArray[np.floating]
) -> list[dict[str, Any]]:
    """Return R@K at each threshold, below which a query's own graph counts as not found."""
    return [
        {"threshold": threshold}
        | {f"R@{k}": float(((ranks <= k) & (similarities >= threshold)).mean()) for k in KS}
        for threshold in _THRESHOLDS
    ]
