"""What data sets hand to models. It holds tensors, yet importing it does not load torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from sgg.structures.boxes import Boxes, clip, scale_boxes

if TYPE_CHECKING:
    import torch
    from PIL import Image
    from torch import Tensor

Size = tuple[int, int]  # width, height


@dataclass(frozen=True, eq=False)
class Annotation:
    """What is known of one image, in pixels of the resized photo."""

    boxes: Tensor  # (n, 4)
    labels: Tensor  # (n,) from 1; 0 where the label is not known
    relations: Tensor  # (r, 3) subject, object, predicate; a pair appears once
    attributes: Tensor | None = None  # (n, A) 0 or 1; None if the model has none, or is not told
    scores: Tensor | None = None  # (n,) of given detections, if the detector `classifies_boxes`

    def to(self, device: torch.device) -> Annotation:
        return self._with_each(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Annotation:
        return self._with_each(lambda tensor: tensor.pin_memory())

    def _with_each(self, change: Callable[[Tensor], Tensor]) -> Annotation:
        return Annotation(**{name: change(t) for name, t in vars(self).items() if t is not None})


@dataclass(frozen=True)
class Origin:
    """Which image a sample shows, and how."""

    id: str
    full_size: Size  # the frame of the boxes in its files
    flipped: tuple[bool, bool] = (False, False)  # left and right; top and bottom

    def place(self, boxes: Boxes, size: Size) -> Boxes:
        """Return boxes of the full-size photo where they lie in the sample, which has `size`."""
        boxes = scale_boxes(clip(boxes, *self.full_size), self.full_size, size)
        for axis in (0, 1):
            if self.flipped[axis]:
                boxes[:, [axis, axis + 2]] = size[axis] - 1 - boxes[:, [axis + 2, axis]]
        return boxes


@dataclass(frozen=True, eq=False)
class Batch:
    pixels: Tensor | None  # (B, 3, H, W) normalised and padded; None if the model needs none
    sizes: tuple[Size, ...]  # of the resized photos, before padding
    annotations: tuple[Annotation, ...]
    seeds: tuple[int, ...]  # one an image, for the samplers
    origins: tuple[Origin, ...] = ()  # one an image
    keys: tuple[str, ...] = ()  # one an image: the digest of its pixels, where a cache needs it
    # One an image, if the detector `needs_photos`: resized and augmented, in RGB, on the host.
    photos: tuple[Image.Image, ...] = ()

    def of_image(self, image: int) -> Batch:
        """Return a batch of that image alone, with its padding."""
        return Batch(**{name: column[image : image + 1] for name, column in vars(self).items()})

    def to(self, device: torch.device) -> Batch:
        pixels = None if self.pixels is None else self.pixels.to(device, non_blocking=True)
        return replace(
            self, pixels=pixels, annotations=tuple(a.to(device) for a in self.annotations)
        )

    def pin_memory(self) -> Batch:
        pixels = None if self.pixels is None else self.pixels.pin_memory()
        annotations = tuple(annotation.pin_memory() for annotation in self.annotations)
        return replace(self, pixels=pixels, annotations=annotations)
