"""The detector: backbone, RPN, box head and attribute head."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from sgg.models.backbones.resnet import PyramidBackbone
from sgg.models.backbones.vgg import VGGBackbone
from sgg.models.detectors.base import DETECTORS, Detector, DetectorSetup, is_frozen, true_attributes
from sgg.models.detectors.faster_rcnn.attribute_head import ROIAttributeHead
from sgg.models.detectors.faster_rcnn.box_head import BoxHead, BoxHeadLoss, DetectionSelector
from sgg.models.detectors.faster_rcnn.rpn import RPN, ProposalSelector, RPNLoss, ScoredAnchors
from sgg.models.outputs import Objects, Prediction, image_indices
from sgg.ops.boxes import clip
from sgg.ops.permutation import seeded
from sgg.structures.batch import Batch, constant


@dataclass(frozen=True)
class FasterRCNNRules:
    """How the detector picks boxes and what it learns from. None of it has weights."""

    train_proposals: ProposalSelector
    test_proposals: ProposalSelector
    propose_true_boxes: bool  # in training
    detections: DetectionSelector
    rpn_loss: RPNLoss
    box_loss: BoxHeadLoss


@DETECTORS.register("FasterRCNN")
class FasterRCNN(Detector):
    """Faster R-CNN. It is built from the original's config keys, so it has no `Options`."""

    is_external = False
    finds_objects = True

    def __init__(
        self,
        setup: DetectorSetup,
        backbone: PyramidBackbone | VGGBackbone,
        rpn: RPN,
        box_head: BoxHead,
        attribute_head: ROIAttributeHead | None,
        rules: FasterRCNNRules,
    ) -> None:
        super().__init__(setup, self.NoOptions())
        self.backbone = backbone
        self.rpn = rpn
        self.box_head = box_head
        self.attribute_head = attribute_head
        self.rules = rules
        self.channels, self.strides = backbone.channels, backbone.strides

    @property
    def predicts_attributes(self) -> bool:
        return self.attribute_head is not None

    def frozen_modules(self) -> list[nn.Module]:
        return [*filter(is_frozen, self.modules())]

    def feature_maps(self, batch: Batch) -> list[Tensor]:
        return self.backbone(batch.pixels)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        generators = [seeded(seed) for seed in batch.seeds]
        maps = self.feature_maps(batch)
        scored = self.rpn(maps)
        rpn_losses = self.rules.rpn_loss(scored, batch, generators)
        proposals = self._propose(scored, batch)
        losses = self.rules.box_loss(self.box_head, maps, proposals, batch.annotations, generators)
        if self.attribute_head is not None:
            losses["loss_attribute"] = self._attribute_loss(
                self.attribute_head, maps, proposals, batch, generators
            )
        return losses | rpn_losses

    def predict(self, batch: Batch) -> list[Prediction]:
        if self.external_source:
            return super().predict(batch)
        maps = self.feature_maps(batch)
        objects, _ = self._find(maps, batch)
        if self.attribute_head is not None:
            objects = self.with_attributes(objects, maps)
        return Prediction.of_batch(objects)

    def classify(self, batch: Batch, maps: list[Tensor], objects: Objects) -> Tensor:
        features = self.box_head.features(maps, objects.boxes, objects.images)
        return self.box_head.classify(features).float()

    def with_attributes(self, objects: Objects, maps: list[Tensor]) -> Objects:
        assert self.attribute_head is not None
        logits = self.attribute_head(maps, objects.boxes, objects.images)
        scores = self.attribute_head.scores(logits)
        return replace(objects, attributes=scores, attribute_logits=logits)

    def own_objects(self, batch: Batch, maps: list[Tensor]) -> Objects:
        found, proposals = self._find(maps, batch)
        objects = replace(found, labels=None, scores=None)  # the relation head decides them
        if not self.training:
            return objects
        # The published recipe labels a detection by its proposal, before regression.
        matches = map(self.rules.box_loss.matcher, proposals, batch.annotations)
        targets = torch.cat([labels for labels, _ in matches]).clamp(min=0)
        attributes = self.attribute_targets(proposals, batch)
        return replace(objects, boxes_per_class=None, targets=targets, attribute_targets=attributes)

    def _attribute_loss(
        self,
        head: ROIAttributeHead,
        maps: list[Tensor],
        proposals: list[Tensor],
        batch: Batch,
        generators: list[torch.Generator],
    ) -> Tensor:
        """Return the attribute loss, on proposals that are sampled by the box head's rules."""
        rules, sampled, truths = self.rules.box_loss, [], []
        for boxes, truth, generator in zip(proposals, batch.annotations, generators, strict=True):
            labels, rows = rules.matcher(boxes, truth)
            chosen = torch.cat(rules.sampler(labels, generator))
            sampled.append(boxes[chosen])
            truths.append(true_attributes(truth, labels[chosen], rows[chosen]))
        targets = torch.cat(truths)
        images = image_indices([len(boxes) for boxes in sampled], targets.device)
        used = head.loss.sample(targets, generators[0])
        return head.loss(head(maps, torch.cat(sampled)[used], images[used]), targets[used])

    def _propose(self, scored: ScoredAnchors, batch: Batch) -> list[Tensor]:
        select = self.rules.train_proposals if self.training else self.rules.test_proposals
        proposals = select(scored, batch.sizes)
        if self.training and self.rules.propose_true_boxes:
            pairs = zip(proposals, batch.annotations, strict=True)
            return [torch.cat([boxes, truth.boxes]) for boxes, truth in pairs]
        return proposals

    def _find(self, maps: list[Tensor], batch: Batch) -> tuple[Objects, list[Tensor]]:
        """Return the detections, and for each image the proposals that they came from."""
        proposals = self._propose(self.rpn(maps), batch)
        counts, images, origins = [len(boxes) for boxes in proposals], [], []
        outputs = (each.split(counts) for each in self.box_head(maps, proposals))
        for references, size, logits, deltas in zip(proposals, batch.sizes, *outputs, strict=True):
            scores = logits.softmax(1)
            boxes = self.box_head.coder.decode(deltas, references[:, None])
            boxes = clip(boxes, constant(size, boxes))
            rows, labels = self.rules.detections(scores, boxes)
            found = {"boxes": boxes[rows, labels], "labels": labels, "scores": scores[rows, labels]}
            images.append(found | {"logits": logits[rows], "boxes_per_class": boxes[rows]})
            origins.append(references[rows])
        return Objects.concatenate(images, batch.sizes), origins
