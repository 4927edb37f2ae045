"""The tensor-only forms of the detectors, which an export traces."""

from typing import Any

from torch import Tensor, nn

from sgg.models.detectors.base import Detector, GivenBoxes
from sgg.models.outputs import Objects
from sgg.structures.batch import Batch
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol


class DetectorGraph(nn.Module):
    """A detector's tensor-only form. This base traces the detector's own `detect`.

    Its batches hold one image, whose sides are symbolic, and never an empty list of given boxes.
    """

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def check(self, protocol: Protocol) -> None:
        """Raise a `ConfigError` that names the cause, if this protocol cannot be exported."""
        if not protocol.gives_labels:
            raise ConfigError(f"The detector {self.detector.setup.name} exports only for predcls.")

    def reads_pixels(self, protocol: Protocol) -> bool:
        return self.detector.needs_pixels and not (
            self.detector.classifies_boxes and protocol.gives_labels
        )

    def features(self, batch: Batch) -> Any:
        """Return what `objects` reads of the pixels. This is traced once for all protocols."""
        return None

    def objects(
        self, batch: Batch, features: Any, protocol: Protocol
    ) -> tuple[Objects, list[Tensor]]:
        """Return what `Detector.detect` does. `features` is None where no pixels are read."""
        return self.detector.detect(batch, protocol)


def detector_graph(detector: Detector) -> DetectorGraph:
    """Return the tensor-only form of a detector, or raise a `ConfigError` if it has none."""
    if isinstance(detector, GivenBoxes) or detector.classifies_boxes:
        return DetectorGraph(detector)
    raise ConfigError(f"The detector {detector.setup.name} cannot be exported.")
