import logging
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from sgg.models.detectors.base import DETECTORS, Detector
from sgg.structures.registry import is_plugged_in
from sgg.testing.detectors import check_detector
from tests.models.detectors.test_vgg import VGG


@pytest.mark.parametrize("name", [n for n in DETECTORS if not is_plugged_in(DETECTORS[n])])
def test_every_detector_keeps_the_contract(name, request):
    fixture = {"Hub": "hub_options", "OpenVocab": "open_vocab_options"}.get(name)
    check_detector(name, request.getfixturevalue(fixture) if fixture else {})


def test_vgg_keeps_it():
    check_detector("FasterRCNN", settings=VGG)


class Finder(Detector):
    def find(self, photo):
        return [[4, 4, photo.width + 9, 30], [1, 2, 20, 20]], ["man", "unicorn"], [0.9, 0.8]


class Backbone(Detector):
    @dataclass(frozen=True)
    class Options:
        stride: int = 8

    channels, strides = 4, (8,)

    def __init__(self, setup, options):
        super().__init__(setup, options)
        conv = nn.Conv2d(3, 4, options.stride, options.stride)
        self.layers = nn.Sequential(conv, nn.BatchNorm2d(4), nn.Dropout())

    def feature_maps(self, batch):
        return [self.layers(batch.pixels)]


class Unsaved(Backbone):
    def __init__(self, setup, options):
        super().__init__(setup, options)
        self.shift = torch.randn(())

    def feature_maps(self, batch):
        return [self.layers(batch.pixels) + self.shift]


class Mixing(Backbone):
    def feature_maps(self, batch):
        return [self.layers(batch.pixels - batch.pixels.mean(0))]


class Peeking(Backbone):
    def classify(self, batch, maps, objects):
        return nn.functional.one_hot(objects.labels, self.setup.vocabulary.num_classes).float()


@pytest.fixture
def register(monkeypatch):
    def add(kind):
        monkeypatch.setitem(DETECTORS._entries, kind.__name__, kind)
        return kind.__name__

    return add


@pytest.mark.parametrize("kind", [Finder, Backbone])
def test_boxes_alone_or_maps_alone_are_enough(kind, register):
    check_detector(register(kind))


def test_a_class_that_is_left_out_is_named_once(register, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("sgg"), "propagate", True)
    check_detector(register(Finder))
    warnings = [record.getMessage() for record in caplog.records]
    # The check builds three models.
    assert len(warnings) == 3 and all("are left out: unicorn." in text for text in warnings)


@pytest.mark.parametrize(
    ("kind", "options", "rule"),
    [
        (Backbone, {"stride": 4}, "At stride 8"),
        (Unsaved, {}, "built again and loaded"),
        (Mixing, {}, "other images of its batch"),
        (Peeking, {}, "annotations that are not given"),
    ],
)
def test_the_contract_catches(kind, options, rule, register):
    with pytest.raises(AssertionError, match=rule):
        check_detector(register(kind), options)
