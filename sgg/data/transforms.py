"""Resizing, normalising and augmenting photos and crops."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageEnhance
from torch import Tensor

from sgg.io.images import resize
from sgg.structures.batch import Size, to_device
from sgg.structures.boxes import clip, resized_size

_ERASED_AREA = (0.02, 0.33)  # as a share of the crop
_ERASED_ASPECT = 3.3  # at most
_ERASED_COLOUR = (124, 116, 104)  # the mean of ImageNet


@dataclass(frozen=True)
class Preprocessing:
    """How photos are resized, normalised and padded."""

    short_sides: tuple[int, ...]  # training samples one for each image
    longest_side: int
    bgr255: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pad_multiple: int = 1

    def resized(self, size: Size, short_side: int | None = None) -> Size:
        return resized_size(size, short_side or self.short_sides[0], self.longest_side)

    def padded(self, size: Size) -> Size:
        width, height = (math.ceil(side / self.pad_multiple) * self.pad_multiple for side in size)
        return width, height

    def pixels(self, photo: Image.Image, size: Size) -> Tensor:
        """Return (H, W, 3) normalised values of the RGB photo at `size`."""
        return self.normalise(rgb_bytes(resize(photo, size)))

    def normalise(self, rgb: Tensor) -> Tensor:
        """Return the float32 values of (..., 3) RGB bytes, with the same bits on every device."""
        # A table, because a GPU divides by a constant with other rounding. It is faster too.
        channels = rgb.unbind(-1)[:: -1 if self.bgr255 else 1]
        pairs = zip(to_device(self._table(), rgb.device), channels, strict=True)
        planes = [table.index_select(0, channel.int().flatten()) for table, channel in pairs]
        return torch.stack(planes, -1).view(rgb.shape)

    def _table(self) -> Tensor:
        """Return (3, 256): the normalised value of each byte, for each of the model's channels."""
        values = np.arange(256, dtype=np.float32) / 255
        mean, std = np.array([self.mean, self.std], np.float32)[..., None]
        return torch.from_numpy(((values * 255 if self.bgr255 else values) - mean) / std)


def rgb_bytes(photo: Image.Image) -> Tensor:
    """Return the (H, W, 3) bytes of an RGB photo."""
    return torch.from_numpy(np.array(photo))


@dataclass(frozen=True)
class Augmentation:
    """Probabilities of flips, and strengths of colour jitter."""

    horizontal_flip: float = 0
    vertical_flip: float = 0
    brightness: float = 0
    contrast: float = 0
    saturation: float = 0
    hue: float = 0

    def jitter(self, photo: Image.Image, random: np.random.Generator) -> Image.Image:
        """Return the photo with random colour jitter."""
        changes = [
            partial(_enhance, enhancer, random.uniform(max(0, 1 - strength), 1 + strength))
            for enhancer, strength in (
                (ImageEnhance.Brightness, self.brightness),
                (ImageEnhance.Contrast, self.contrast),
                (ImageEnhance.Color, self.saturation),
            )
            if strength
        ]
        if self.hue:
            changes.append(partial(_turn_hue, random.uniform(-self.hue, self.hue)))
        for change in random.permutation(len(changes)):
            photo = changes[change](photo)
        return photo

    def flips(self, random: np.random.Generator) -> tuple[bool, bool]:
        """Sample whether to flip horizontally, and whether vertically."""
        return random.random() < self.horizontal_flip, random.random() < self.vertical_flip


def _enhance(enhancer: type, factor: float, photo: Image.Image) -> Image.Image:
    return enhancer(photo).enhance(factor)


def _turn_hue(turns: float, photo: Image.Image) -> Image.Image:
    hue, *rest = photo.convert("HSV").split()
    turned = hue.point([(value + int(turns * 255)) % 256 for value in range(256)])
    return Image.merge("HSV", (turned, *rest)).convert("RGB")


def cut_crop(photo: Image.Image, box: ArrayLike | None, size: Size) -> Image.Image:
    """Return the part of a box that is in the photo, or else all the photo, resized to `size`."""
    if box is not None:
        x1, y1, x2, y2 = clip(np.asarray(box, np.float32), *photo.size).round().astype(int).tolist()
        photo = photo.crop((x1, y1, max(x1, x2) + 1, max(y1, y2) + 1))
    return resize(photo, size)


@dataclass(frozen=True)
class CropAugmentation:
    """Jitter and flips, then a shift, then random erasing (Zhong et al., 2020)."""

    common: Augmentation
    max_shift: int  # in pixels
    erase: float  # the probability

    def __call__(self, crop: Image.Image, random: np.random.Generator) -> NDArray[np.uint8]:
        """Return the (H, W, 3) bytes of an augmented RGB crop."""
        crop = self.common.jitter(crop, random)
        (width, height), (mirrored, upside_down) = crop.size, self.common.flips(random)
        x, y = random.integers(-self.max_shift, self.max_shift + 1, 2).tolist()
        pixels = np.array(crop.crop((x, y, x + width, y + height)))  # which pads with black
        if random.random() < self.erase:
            area = random.uniform(*_ERASED_AREA) * width * height
            aspect = _ERASED_ASPECT ** random.uniform(-1, 1)
            rows = min(round(math.sqrt(area * aspect)), height)
            columns = min(round(math.sqrt(area / aspect)), width)
            top, left = random.integers((height - rows + 1, width - columns + 1))
            pixels[top : top + rows, left : left + columns] = _ERASED_COLOUR
        return pixels[:: -1 if upside_down else 1, :: -1 if mirrored else 1]
