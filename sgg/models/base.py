"""What the training and test loops ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from torch import Tensor, nn

from sgg.models.detectors.base import Detector
from sgg.models.outputs import Prediction
from sgg.models.relation.pair_pruning import PairPruner
from sgg.structures.batch import Batch
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary


class Model(nn.Module, ABC):
    """Base of the scene-graph models: a detector, alone or under a relation head."""

    def __init__(self, detector: Detector, vocabulary: Vocabulary, protocol: Protocol | None):
        super().__init__()
        self.detector = detector
        self.vocabulary = vocabulary
        self.protocol = protocol  # None for a detector alone

    @property
    def needs_pixels(self) -> bool:
        return self.detector.needs_pixels

    def extend_vocabulary(self, labels: Iterable[str]) -> list[str]:
        """Take `labels` into the vocabulary where the model can. Return those that stay unknown."""
        return self.vocabulary.unknown_labels(labels)

    def notes(self) -> list[str]:
        """Return what a reader of this model's scores must know, a sentence or two each."""
        return []

    def lr_factor(self, parameter: str) -> float:
        """Return the factor on the learning rate of a named parameter."""
        return 1.0

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the named training losses."""

    @abstractmethod
    def predict(self, batch: Batch, *, pruner: PairPruner | None = None) -> list[Prediction]:
        """Return one prediction an image, on the CPU. It may lack pairs that `pruner` drops."""


class DetectorModel(Model):
    """A detector that is trained or tested by itself."""

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.detector.losses(batch)

    def predict(self, batch: Batch, *, pruner: PairPruner | None = None) -> list[Prediction]:
        return [prediction.cpu() for prediction in self.detector.predict(batch)]
