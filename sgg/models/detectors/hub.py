"""A frozen detector, a frozen backbone or both, from the Hugging Face hub."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import torch
from PIL import Image
from torch import Tensor

from sgg.models.backbones.hub import HubBackbone
from sgg.models.detectors.base import DETECTORS, Detector, DetectorSetup
from sgg.models.detectors.hub_objects import load_hub_detector
from sgg.models.pretrained import HubWeights
from sgg.ops.nms import batched_nms
from sgg.structures.batch import Batch


@DETECTORS.register("Hub")
class Hub(Detector):
    """The hub's weights stay out of the checkpoint, which holds their hash instead."""

    sees_padding = False

    @dataclass(frozen=True)
    class Options:
        backbone: str = "facebook/dinov2-small"  # gives the features: a hub id or its folder
        channels: Annotated[int, msgspec.Meta(ge=2)] = 384  # wider features are projected to this
        detector: str = ""  # finds the objects of SGDet, as facebook/detr-resnet-50 does
        size: Annotated[int, msgspec.Meta(ge=32)] | None = None  # a photo's shorter side for it
        names: tuple[str, ...] = ()  # for an open-vocabulary detector; by default the data's
        # Of boxes that overlap by more, whatever their classes, the best is kept.
        duplicate_iou: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.7

    def __init__(self, setup: DetectorSetup, options: Options) -> None:
        super().__init__(setup, options)
        self.backbone = None
        if options.backbone:
            self.backbone = HubBackbone(options.backbone, options.channels)
            self.channels, self.strides = self.backbone.channels, self.backbone.strides
        repo = options.detector if setup.listed is None else ""
        self.detector_weights = HubWeights(repo)
        self._finder: Detector | None = None
        if repo:
            with torch.random.fork_rng(devices=[]):
                finder = load_hub_detector(
                    setup.for_finder(repo),
                    torch.device("cpu"),
                    options.names,
                    options.size,
                    usual_names=setup.vocabulary.objects,
                )
            vars(self)["_finder"] = finder  # as a submodule, it would enter the checkpoint
            self.labels, self.needs_photos = finder.labels, True

    @property
    def finds_objects(self) -> bool:
        return self._finder is not None

    @property
    def outside_source(self) -> str | None:
        return self.options.detector if self.finds_objects else super().outside_source

    def feature_maps(self, batch: Batch) -> list[Tensor]:
        if self.backbone is None:
            return []
        return [self.backbone(self.setup.pixel_format.rgb(batch))]

    def find(self, photo: Image.Image) -> Any:
        assert self._finder is not None
        device = self.detector_weights.digest.device
        if next(self._finder.parameters()).device != device:
            self._finder.to(device)
        # Half precision would move the boxes by pixels.
        with torch.autocast(device.type, enabled=False):
            boxes, labels, scores = self._finder.find(photo)
        boxes, scores = torch.from_numpy(boxes), torch.from_numpy(scores)
        one_group = torch.zeros(len(boxes), dtype=torch.int64)
        kept = batched_nms(boxes, scores, one_group, self.options.duplicate_iou).numpy()
        return boxes[kept], labels[kept], scores[kept]
