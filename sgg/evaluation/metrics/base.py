"""What every metric is."""

from abc import ABC, abstractmethod
from typing import Any, Self

from sgg.evaluation.matching import Matches
from sgg.evaluation.rules import Setup
from sgg.structures.registry import Registry, WithOptions


class Metric(WithOptions, ABC):
    """Small, picklable state. No result depends on how the images were ordered or split."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @classmethod
    def applies(cls, setup: Setup) -> bool:
        return setup.protocol is not None

    @abstractmethod
    def update(self, matches: Matches) -> None:
        """Add some images."""

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Add the images that `other` has seen, and leave it as it is."""

    @abstractmethod
    def compute(self) -> dict[str, Any]:
        """Return figures by name, and tables as dictionaries. What is undefined is left out."""


METRICS: Registry[type[Metric]] = Registry("metric", of_models=False)
