"""`Batch` and `Annotation`, the tensors that models take. Importing this does not load torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from sgg.structures.boxes import Boxes, clip, scale_boxes

if TYPE_CHECKING:
    import torch
    from PIL import Image
    from torch import Tensor

Size = tuple[int, int]  # width, height


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. An upload to CUDA does not wait for the work queued there."""
    # Only CUDA keeps the source of an unfinished copy alive. On mps it would be freed too early.
    if device.type == "cuda" and tensor.is_cpu and tensor.numel():
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def constant(values: Sequence[Any], like: Tensor) -> Tensor:
    """Return `like.new_tensor(values)`, without that method's wait for the GPU."""
    import torch

    return to_device(torch.tensor(values, dtype=like.dtype, device="cpu"), like.device)


@dataclass(frozen=True, eq=False)
class TensorFields:
    """Base of the dataclasses that hold tensors, or tuples of such dataclasses."""

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields that hold a tensor, by name."""
        from torch import Tensor

        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `function` applied to every tensor, nested ones included."""
        mapped: dict[str, Any] = {name: function(each) for name, each in self.tensors().items()}
        for name, value in vars(self).items():
            if isinstance(value, tuple) and value and isinstance(value[0], TensorFields):
                mapped[name] = tuple(each.map_tensors(function) for each in value)
        return replace(self, **mapped)

    def to(self, device: torch.device) -> Self:
        """Return a copy on `device`. Only a copy to the CPU is waited for, and only once."""
        import torch

        gpus = {each.device for each in self.tensors().values() if each.is_cuda}
        if device.type != "cpu" or not gpus:
            return self.map_tensors(lambda tensor: to_device(tensor, device))
        pinned = self.map_tensors(lambda tensor: tensor.to(device, non_blocking=True))
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        return pinned.map_tensors(torch.clone)  # results are kept, and pinned memory is scarce

    def pin_memory(self) -> Self:
        """Return a copy in pinned memory."""
        return self.map_tensors(lambda tensor: tensor.pin_memory())


@dataclass(frozen=True, eq=False)
class Annotation(TensorFields):
    """The ground truth, or the given boxes, of one image, in pixels of the resized photo."""

    boxes: Tensor  # (n, 4)
    labels: Tensor  # (n,) from 1; 0 where the label is not known
    relations: Tensor  # (r, 3) subject, object, predicate; a pair appears once
    attributes: Tensor | None = None  # (n, A) 0 or 1; None if the model has none, or is not told
    scores: Tensor | None = None  # (n,) of given detections, if the detector `classifies_boxes`


@dataclass(frozen=True)
class Origin:
    """The image that a sample comes from, with its full size and its flips."""

    id: str
    full_size: Size  # the frame of the boxes in its files
    flipped: tuple[bool, bool] = (False, False)  # left and right; top and bottom
    # It tells apart images of two splits with one id. Cache keys hold the repr, and no paths.
    photo: Path | None = field(default=None, repr=False)

    def place(self, boxes: Boxes, size: Size) -> Boxes:
        """Return boxes of the full-size photo where they lie in the sample, which has `size`."""
        boxes = scale_boxes(clip(boxes, *self.full_size), self.full_size, size)
        for axis in (0, 1):
            if self.flipped[axis]:
                boxes[:, [axis, axis + 2]] = size[axis] - 1 - boxes[:, [axis + 2, axis]]
        return boxes


@dataclass(frozen=True, eq=False)
class Batch(TensorFields):
    """The model's input for B images."""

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
