"""A detector plug-in."""

from dataclasses import dataclass

from torch import nn

from sgg.plugins import DETECTORS, Detector


@DETECTORS.register("ReleaseDetector")
class ReleaseDetector(Detector):
    @dataclass(frozen=True)
    class Options:
        count: int = 2

    channels, strides = 4, (8,)

    def __init__(self, setup, options):
        super().__init__(setup, options)
        self.network = nn.Conv2d(3, 4, 8, stride=8)

    def feature_maps(self, batch):
        return [self.network(batch.pixels)]

    def find(self, photo):
        count = self.options.count
        boxes = [[20 * n, 10 * n, 20 * n + 16, photo.height / 2] for n in range(count)]
        return boxes, ["circle"] * count, [0.9 - 0.1 * n for n in range(count)]
