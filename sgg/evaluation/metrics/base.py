"""The `Metric` interface and its registry."""

from abc import ABC, abstractmethod
from typing import Any, Self

from sgg.evaluation.matching import Matches
from sgg.evaluation.rules import Setup
from sgg.structures.registry import Registry, WithOptions


class Metric(WithOptions, ABC):
    """The base class of metrics. A metric accumulates a small, picklable state over batches.

    No result may depend on how the images were ordered or split among processes.

    Args:
        setup: the settings of the evaluation, kept as `self.setup`.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @classmethod
    def applies(cls, setup: Setup) -> bool:
        """Return whether the metric is defined under `setup`.

        The default is every protocol that scores relations.
        """
        return setup.protocol is not None

    @abstractmethod
    def update(self, matches: Matches) -> None:
        """Add a batch of images.

        Args:
            matches: their ground truth and predictions, and how those match.
        """

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Add the images that another process has seen.

        Args:
            other: that process's metric, which must be left unchanged.
        """

    @abstractmethod
    def compute(self) -> dict[str, Any]:
        """Return the results by name: floats for metrics, as fractions, and dicts for tables.

        Leave out a result that is undefined, such as a mean over no images.
        """


METRICS: Registry[type[Metric]] = Registry("metric", of_models=False)
