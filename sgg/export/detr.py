"""The tensor-only form of the hub's DETR, with its processor's resizing and decoding."""

from typing import Any

import torch
from torch import Tensor, nn

from sgg.models.detectors.external import Found
from sgg.models.detectors.hub import LONGEST_SHAPE, LONGEST_SIDE, NO_CLASS, Hub
from sgg.ops.boxes import clip
from sgg.ops.nms import batched_nms
from sgg.structures.batch import Batch

_BILINEAR = 2  # Pillow's number for it
_TRACED_SIDE = 64  # or the tracer would ask whether the last map has one cell; any side runs
_WEIGHT_BITS = 15  # torch resizes bytes with int16 weights


def is_detr(detector: Hub) -> bool:
    """Return whether a detector is a DETR whose processor has the usual settings."""
    finder: Any = detector.finder
    if finder is None or finder.model.config.model_type != "detr":
        return False
    processor = finder.processor
    steps = (processor.do_resize, processor.do_rescale, processor.do_normalize)
    bounds = (processor.size.get("shortest_edge"), processor.size.get("longest_edge"))
    return all(steps) and all(bounds) and processor.resample == _BILINEAR


class DetrGraph(nn.Module):
    """`Hub.find` and `ExternalDetections.usable`, for a batch of one image."""

    def __init__(self, detector: Hub) -> None:
        super().__init__()
        finder: Any = detector.finder
        self._setup, self._duplicate_iou = detector.setup, detector.options.duplicate_iou
        self.network, self._processor = finder.model, finder.processor
        names = [name for _, name in sorted(self.network.config.id2label.items())]
        external = detector.setup.external
        self._ids = torch.tensor(external.label_map.ids(names, external.vocabulary))
        self._is_class = torch.tensor([name != NO_CLASS for name in names])

    def forward(self, batch: Batch) -> Found:
        (rgb,), size = self._setup.pixel_format.rgb(batch), batch.sizes[0]
        outputs = self.network(pixel_values=self._pixels(rgb)[None])
        scores, classes = outputs.logits[0].softmax(1)[:, :-1].max(1)
        centres, sides = outputs.pred_boxes[0].chunk(2, 1)
        scale = torch.tensor(size, dtype=torch.float32)
        boxes = clip(
            torch.cat([centres - sides / 2, centres + sides / 2], 1) * scale.tile(2), scale
        )
        is_real = self._is_class[classes]
        is_kept = is_real & batched_nms(boxes, scores, is_real.long(), self._duplicate_iou)
        found = Found(boxes, self._ids[classes], scores.where(is_kept, -torch.inf))
        return self._setup.external.usable(found, size)

    def _pixels(self, rgb: Tensor) -> Tensor:
        processor, values = self._processor, (rgb * 255).round()
        # In float64, as Python computes sizes, since a rounding error may cost a whole pixel.
        sides = torch.tensor(rgb.shape[1:]).double()
        longest = sides.amax(0).clamp(max=LONGEST_SIDE)
        sides = (
            (sides * (longest / sides.amax(0))).round().maximum((longest / LONGEST_SHAPE).ceil())
        )
        values = _resized(values, sides)

        short, long = sides.amin(0), sides.amax(0)
        usual, cap = (processor.size[edge] for edge in ("shortest_edge", "longest_edge"))
        wanted = (cap * short / long).where(long / short * usual > cap, usual)
        scaled = wanted.round().where(sides == short, (wanted * long / short).floor())
        values = _resized(values, sides.where(wanted.round() == short, scaled))

        mean, std = torch.tensor([processor.image_mean, processor.image_std])[..., None, None]
        return (values * processor.rescale_factor - mean) / std


def _resized(values: Tensor, sides: Tensor) -> Tensor:
    """Resize (3, h, w) whole numbers bilinearly, with the rounding of torch's kernel for bytes.

    DETR's weaker scores move by hundredths if the pixels are rounded in another way.
    """
    for axis in (1, 0):  # each pass resizes the last axis, and turns the image
        before, after = values.shape[2], sides[axis].long().item()
        torch._check(after >= _TRACED_SIDE)
        scale = before / sides[axis]
        centres = (torch.arange(after).double() + 0.5) * scale
        distances = (torch.arange(before).double()[:, None] + 0.5 - centres).abs()
        weights = (1 - distances / scale.clamp(min=1)).clamp(min=0)
        weights = weights / weights.sum(0)
        # The finest unit in which the largest weight fits.
        units = 2 ** torch.arange(23).double()
        unit = (units * (units * weights.amax((0, 1)) + 0.5 < 2**_WEIGHT_BITS)).amax(0)
        weights = ((weights * unit + 0.5).floor() / unit).float()
        values = (values @ weights + 0.5).floor().clamp(max=255).transpose(1, 2)
    return values
