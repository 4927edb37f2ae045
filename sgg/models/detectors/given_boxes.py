"""The detector of a model that reads only the boxes and labels that it is given."""

from collections.abc import Sequence

from torch import Tensor

from sgg.models.detectors.base import Detector
from sgg.models.objects import Objects
from sgg.structures.batch import Batch
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol


class GivenBoxes(Detector):
    needs_pixels = False
    has_fixed_classes = False
    finds_objects = False

    def add_labels(self, labels: Sequence[str]) -> None:
        """A file of detections keeps to the trained classes, whatever labels a test set brings."""

    def detect(self, batch: Batch, protocol: Protocol) -> tuple[Objects, list[Tensor]]:
        is_listed = protocol is Protocol.SGDET and self.setup.listed is not None
        if not protocol.gives_labels and not is_listed:
            raise ConfigError(
                f"This model has no detector, so it cannot run {protocol}. "
                "Give it boxes with their labels."
            )
        return super().detect(batch, protocol)
