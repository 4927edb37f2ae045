"""What a tracker takes from a frame's pixels: the colours in each box, and the camera's motion."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sgg.structures.boxes import Boxes

Array = NDArray[np.floating]

_BANDS = 3  # from a box's top to its bottom, each with a histogram of its own
_LEVELS = 4  # of each of red, green and blue
_CROP = (12, 8 * _BANDS)
_THUMBNAIL = (192, 144)
_MIN_PEAK = 0.06  # unrelated frames correlate at about half of this


def colour_histograms(photo: Image.Image, boxes: Boxes) -> Array:
    """Return a unit vector for each of one or more boxes: the roots of its colour histograms."""
    crops = np.zeros((len(boxes), _CROP[1], _CROP[0], 3), np.float32)
    low = np.clip(boxes[:, :2], 0, np.array(photo.size) - 1)
    high = np.clip(boxes[:, 2:] + 1, low + 1, photo.size)
    for row, box in enumerate(np.hstack([low, high]).tolist()):
        crops[row] = np.asarray(photo.resize(_CROP, Image.Resampling.BOX, tuple(box)))
    # A pixel is shared between the two nearest levels, so a small change of light is small here.
    levels = crops.reshape(len(boxes), _BANDS, -1, 3, 1)
    shares = np.maximum(1 - np.abs(levels * ((_LEVELS - 1) / 255) - np.arange(_LEVELS)), 0)
    red, green, blue = np.moveaxis(shares, 3, 0)
    # The sides of a box are mostly background.
    weights = np.tile(np.hanning(_CROP[0]) ** 2, _CROP[1] // _BANDS)[:, None]
    both = (red[..., None] * green[..., None, :]).reshape(*red.shape[:3], -1)
    counts = (both.swapaxes(2, 3) @ (blue * weights)).reshape(len(boxes), -1)
    return np.sqrt(counts / counts.sum(1, keepdims=True)).astype(np.float32)


def thumbnail(photo: Image.Image) -> NDArray[np.uint8]:
    """Return the small grey copy of a frame that `camera_shift` compares."""
    return np.asarray(photo.resize(_THUMBNAIL, Image.Resampling.BOX).convert("L"))


def camera_shift(before: NDArray[np.uint8], after: NDArray[np.uint8]) -> Array:
    """Return how far the scene moved, as shares of the width and height, by phase correlation.

    It is zero if the frames have nothing in common.
    """
    window = np.outer(*map(np.hanning, before.shape))
    first, second = (np.fft.rfft2((each - each.mean()) * window) for each in (before, after))
    cross = second * first.conj()
    surface = np.fft.irfft2(cross / (np.abs(cross) + 1e-6), before.shape)
    if surface.max() < _MIN_PEAK:
        return np.zeros(2)
    sides, steps = np.array(before.shape), np.arange(-1, 2)
    peak = np.array(np.unravel_index(surface.argmax(), before.shape))
    around = np.maximum(surface[np.ix_(*(peak[:, None] + steps) % sides[:, None])], 0) ** 2
    centre = peak + np.array([around.sum(1), around.sum(0)]) @ steps / around.sum()
    return ((centre / sides + 0.5) % 1 - 0.5)[::-1]
