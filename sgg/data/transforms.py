"""Resizing, normalising and augmenting photos."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor

from sgg.structures.batch import Size
from sgg.structures.boxes import resized_size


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
        # Pillow's filter on 8-bit values, as the published weights saw it; torch's differs.
        values = np.asarray(photo.resize(size, Image.Resampling.BILINEAR), np.float32) / 255
        if self.bgr255:
            values = values[..., ::-1] * 255
        mean, std = np.array([self.mean, self.std], np.float32)
        return torch.from_numpy((values - mean) / std)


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
