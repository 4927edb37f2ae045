"""Whether a model can take the objects that it is handed."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from sgg.models.detectors.base import Detector
from sgg.models.detectors.labels import LabelMap
from sgg.models.detectors.outside import UNLABELLED, check_corners, only_objects
from sgg.models.model import Model
from sgg.structures.errors import DataError, list_some, suggest
from sgg.structures.graph import SceneGraph, names
from sgg.structures.protocol import Protocol

MAX_BOXES = 500  # in one photo; every pair of them is scored


class ObjectValidator:
    """`protocols` are those that the model's trained layers can serve."""

    def __init__(
        self, model: Model, protocols: Collection[Protocol], renames: Mapping[str, str]
    ) -> None:
        self._model = model
        self.protocols = protocols
        own = model.detector.setup.intake.label_map.renames
        self.label_map = LabelMap({**own, **renames}, "To keep them, use --rename OLD NEW.")
        # A head that was trained to name an outside detector's boxes names any other's too.
        self._relabels = model.detector.setup.intake.relabel and Protocol.SGCLS in protocols

    def renamed(self, graph: SceneGraph) -> SceneGraph:
        """Return the objects under the model's names for them."""
        return replace(graph, labels=names(self.label_map(graph.labels)))

    def check(self, graph: SceneGraph) -> None:
        """Refuse objects unless the model can take every one of them."""
        if len(graph.boxes) > MAX_BOXES:
            raise DataError(
                f"image {graph.id}: has {len(graph.boxes)} boxes, and the limit is {MAX_BOXES}. "
                "Give fewer."
            )
        check_corners(graph)
        unlabelled = graph.labels == UNLABELLED
        if unlabelled.any() and Protocol.SGCLS not in self.protocols:
            raise DataError(
                f"image {graph.id}, object {unlabelled.argmax()}: has no label, and this model was "
                "not trained to name boxes. Label every box, or use an SGCls or SGDet model."
            )
        self._require_known(self.label_map(graph.labels[~unlabelled]), f"image {graph.id}")

    def check_detector(self, detector: Detector) -> None:
        """Refuse a label that the user chose and the model lacks, or a detector of no use."""
        labels = list(dict.fromkeys(self.label_map(detector.labels)))
        if self._relabels and detector.has_fixed_classes:
            return
        if not detector.has_fixed_classes or self._model.extend_vocabulary(labels) == labels:
            self._require_known(labels, detector.setup.name)

    def usable(self, found: SceneGraph, detector: Detector) -> SceneGraph:
        """Return the detections that the model can take, and warn once of each other label."""
        if self._relabels and detector.has_fixed_classes:
            return replace(found, labels=names([UNLABELLED] * len(found.labels)))
        if not detector.has_fixed_classes:
            return found
        self._model.extend_vocabulary(self.label_map(found.labels))
        vocabulary = self._model.vocabulary
        self.label_map.report_unknown(found.labels, vocabulary, detector.setup.name)
        return only_objects(found, np.flatnonzero(self.label_map.ids(found.labels, vocabulary)))

    def _require_known(self, labels: Iterable[str], place: str) -> None:
        if unknown := self._model.extend_vocabulary(labels):
            known = self._model.vocabulary.objects
            raise DataError(
                f"{place}: the model does not know {list_some([repr(n) for n in unknown], 10)}."
                f"{suggest(unknown[0], known)} Its {len(known)} labels are {list_some(known)}. "
                "Map yours to them with --rename OLD NEW, or use `open-vocab`, which takes any."
            )
