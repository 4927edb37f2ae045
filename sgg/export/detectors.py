"""The tensor-only forms of the detectors, which an export traces."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.export.detr import DetrGraph, is_detr
from sgg.export.tracing import loop, onnx_form
from sgg.models.detectors.base import Detector, GivenBoxes
from sgg.models.detectors.faster_rcnn.model import FasterRCNN
from sgg.models.detectors.faster_rcnn.rpn import ProposalSelector, ScoredAnchors
from sgg.models.detectors.faster_rcnn.targets import BoxCoder
from sgg.models.detectors.hub import Hub
from sgg.models.detectors.open_vocab import OpenVocabDetector, soft_nms
from sgg.models.detectors.owl_vit import Tokens
from sgg.models.outputs import Objects
from sgg.ops.boxes import clip, sides
from sgg.ops.nms import batched_nms
from sgg.structures.batch import Batch
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol

Detected = tuple[Objects, list[Tensor]]  # with the feature maps


class DetectorGraph(nn.Module):
    """A detector's tensor-only form. This base is that of a model which reads no pixels.

    Its batches hold one image, whose sides are symbolic, and never an empty list of given boxes.
    """

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def obstacle(self, protocol: Protocol) -> str | None:
        """Return why this protocol cannot be exported, or None if it can."""
        return None if protocol.gives_labels else "the model has no detector of its own"

    def reads_pixels(self, protocol: Protocol) -> bool:
        return False

    def prepare(self) -> None:
        """Load what `features` and `objects` need for pixels, since a trace can load nothing."""

    def features(self, batch: Batch) -> Any:
        """Return what `objects` reads of the pixels. This is traced once for all protocols."""
        return None

    def objects(self, batch: Batch, features: Any, protocol: Protocol) -> Detected:
        """Return what `Detector.detect` does. `features` is None where no pixels are read."""
        return self.detector.detect(batch, protocol)


def detector_graph(detector: Detector) -> DetectorGraph:
    """Return the tensor-only form of a detector, or raise a `ConfigError` if it has none."""
    # A subclass may override what a form does not call.
    if form := _FORMS.get(type(detector)):
        return form(detector)
    raise ConfigError(
        f"The detector {detector.setup.name} is a plug-in, which cannot be exported. Use a model "
        "whose MODEL.DETECTOR.NAME is FasterRCNN, Hub or OpenVocab."
    )


class _OpenVocabGraph(DetectorGraph):
    """The open-vocabulary detector, with the embeddings of its names in place of the text tower."""

    detector: OpenVocabDetector

    def obstacle(self, protocol: Protocol) -> str | None:
        return None

    def reads_pixels(self, protocol: Protocol) -> bool:
        return not protocol.gives_labels

    def prepare(self) -> None:
        self.detector.prepare_search()
        self.network = self.detector.owl_vit.network

    def features(self, batch: Batch) -> tuple[Tokens, Tensor]:
        (rgb,) = self.detector.setup.pixel_format.rgb(batch)
        return Tokens.of_map(self.detector.owl_vit.feature_map(rgb)), rgb

    def objects(self, batch: Batch, features: Any, protocol: Protocol) -> Detected:
        if features is None:
            return super().objects(batch, features, protocol)
        truth = batch.annotations[0] if protocol.gives_boxes else None
        tokens, rgb = features
        columns = self.detector.objects_of(tokens, rgb, truth, protocol)
        return Objects.concatenate([columns], batch.sizes), []


@onnx_form(soft_nms)
def _soft_nms(
    scores: Tensor, labels: Tensor, ceilings: Tensor, min_score: float, max_count: int
) -> tuple[Tensor, Tensor]:
    slots, width = torch.arange(max_count), scores.shape[1]
    labels, ceilings = labels.flatten(), ceilings.flatten(2)

    def keep_best(step: Tensor, left: Tensor, places: Tensor, kept: Tensor) -> Sequence[Tensor]:
        value, best = left.max(0, keepdim=True)
        of_other, of_same = ceilings.index_select(0, best // width)[0]
        limits = torch.where(labels == labels.index_select(0, best), of_same, of_other)
        is_slot = slots == step
        return left.minimum(limits), best.where(is_slot, places), value.where(is_slot, kept)

    state = scores.flatten(), torch.zeros_like(slots), torch.full((max_count,), -1.0)
    _, places, kept = loop(keep_best, state, max_count, lambda left, *_: left.amax(0) >= min_score)
    filled = (kept >= 0).nonzero()[:, 0]
    return places[filled], kept[filled]


class _MapsGraph(DetectorGraph):
    """Base of the detectors whose feature maps the head may pool."""

    def obstacle(self, protocol: Protocol) -> str | None:
        if not protocol.gives_boxes and (file := self.detector.setup.precomputed) is not None:
            return f"the model reads its detections from {file.setup.name}"
        return None

    def reads_pixels(self, protocol: Protocol) -> bool:
        return self.detector.setup.needs_maps or not protocol.gives_labels

    def maps(self, batch: Batch) -> list[Tensor]:
        return self.detector.feature_maps(batch) if self.detector.setup.needs_maps else []

    def completed(self, objects: Objects, maps: list[Tensor]) -> Detected:
        """Add attributes, as `Detector.detect` does."""
        if self.detector.setup.vocabulary.attributes and objects.attributes is None:
            objects = self.detector.with_attributes(objects, maps)
        return objects, maps


class _FasterRCNNGraph(_MapsGraph):
    detector: FasterRCNN

    def features(self, batch: Batch) -> list[Tensor]:
        return self.maps(batch)

    def objects(self, batch: Batch, features: Any, protocol: Protocol) -> Detected:
        if protocol.gives_boxes:
            return self.completed(self.detector.given_objects(batch, features, protocol), features)
        head, rules = self.detector.box_head, self.detector.rules
        size = torch.tensor(batch.sizes[0], dtype=torch.float32)
        proposals, is_real = _proposals(rules.test_proposals, self.detector.rpn(features), size)
        logits, deltas = head(features, [proposals])
        boxes = clip(head.coder.decode(deltas, proposals[:, None]), size)
        rows, labels = rules.detections(logits.softmax(1).where(is_real[:, None], -1), boxes)
        found = {
            "boxes": boxes[rows, labels],
            "logits": logits[rows],
            "boxes_per_class": boxes[rows],
        }
        return self.completed(Objects.concatenate([found], batch.sizes), features)


def _proposals(
    rules: ProposalSelector, scored: ScoredAnchors, size: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a fixed number of proposals, and which of them the `rules` give. Those come first."""
    count, columns = rules.before_nms, []
    for anchors, logits, deltas in zip(scored.anchors, scored.logits, scored.deltas, strict=True):
        # A level may have fewer anchors. Logits are ranked, as a runtime's sigmoid may be rough.
        best, rows = F.pad(logits[0], (0, count), value=-torch.inf).topk(count)
        rows = rows * (best > -torch.inf)
        columns.append((best, deltas[0][rows], anchors[rows]))
    scores, deltas, anchors = map(torch.cat, zip(*columns, strict=True))
    boxes = clip(BoxCoder().decode(deltas, anchors), size)
    is_usable = (scores > -torch.inf) & (sides(boxes).amin(1) >= rules.min_size)
    levels = (torch.arange(len(scores)) // count).where(is_usable, -1)
    is_kept = is_usable & batched_nms(boxes, scores, levels, rules.nms_threshold, rules.after_nms)
    most = min(rules.total, len(columns) * min(count, max(rules.after_nms, 0) or count))
    rows = scores.where(is_kept, -torch.inf).topk(most).indices
    return boxes[rows], is_kept[rows]


class _HubGraph(_MapsGraph):
    """A hub backbone, and a hub detector if that is DETR."""

    detector: Hub

    def __init__(self, detector: Hub) -> None:
        super().__init__(detector)
        self.backbone = None if detector.backbone is None else detector.backbone.network
        self.detr = DetrGraph(detector) if is_detr(detector) else None

    def obstacle(self, protocol: Protocol) -> str | None:
        if protocol.gives_labels or self.detr is not None:
            return None
        if self.detector.finds_objects:
            name = self.detector.options.detector
            return f"the model's detector is {name}, and of the hub's detectors only DETR exports"
        if protocol.gives_boxes:
            return None
        return super().obstacle(protocol) or "the model has no detector of its own"

    def features(self, batch: Batch) -> Any:
        return self.maps(batch), None if self.detr is None else self.detr(batch)

    def objects(self, batch: Batch, features: Any, protocol: Protocol) -> Detected:
        external, (maps, found) = self.detector.setup.external, features or ([], None)
        if not protocol.gives_boxes:
            assert found is not None
            objects = Objects.concatenate([external.columns(found)], batch.sizes)
        elif protocol.gives_labels or found is None:
            objects = self.detector.given_objects(batch, maps, protocol)
        else:
            objects = Objects.given(batch)
            objects = replace(objects, labels=None, logits=external.hints_at(objects.boxes, found))
        return self.completed(objects, maps)


_FORMS: dict[type[Detector], type[DetectorGraph]] = {
    GivenBoxes: DetectorGraph,
    OpenVocabDetector: _OpenVocabGraph,
    FasterRCNN: _FasterRCNNGraph,
    Hub: _HubGraph,
}
