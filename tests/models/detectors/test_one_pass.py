"""A detector that overrides `detect`, under a head that reads its embeddings."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import sgg
from sgg.config.build.model import build_model
from sgg.config.build.transforms import build_preprocessing
from sgg.data.samples import SampleMaker, collate
from sgg.data.synthetic import VOCABULARY
from sgg.data.transforms import Augmentation
from sgg.plugins import DETECTORS, HEADS, Detector, Encoding, Objects, PairScores, RelationHead
from sgg.runtime.devices import Precision
from sgg.structures.protocol import Protocol
from sgg.tasks.scene_graph.detector_cache import attach_cache, with_cache_keys
from sgg.testing import check_detector
from tests import tiny
from tests.inference.stand_ins import picture

CHOSEN = {"MODEL.DETECTOR.NAME": "OnePass", f"{tiny.HEAD}.PREDICTOR": "ReadsEmbeddings"}
PASSES, SEEN = [], []


class OnePass(Detector):
    channels, strides = 4, (8,)
    needs_photos = True
    has_fixed_classes = False

    def __init__(self, setup, options):
        super().__init__(setup, options)
        self.backbone = nn.Conv2d(3, 4, 8, stride=8)

    def detect(self, batch, protocol):
        assert [photo.size for photo in batch.photos] == list(batch.sizes)
        PASSES.extend(batch.sizes)
        maps, objects = self.backbone(batch.pixels), Objects.given(batch)
        if not protocol.gives_boxes:  # two objects an image, of the newest class
            boxes = torch.tensor([[0.0, 0, 30, 30], [20, 20, 60, 60]] * len(maps))
            labels = torch.full([len(boxes)], len(self.setup.vocabulary.objects))
            objects = Objects(boxes, (2,) * len(maps), batch.sizes, labels)
        elif not protocol.gives_labels:
            objects, _ = super().detect(batch, protocol)
        x, y = (objects.boxes[:, :2] // 8).long().unbind(1)
        objects = replace(objects, embeddings=maps[objects.images, :, y, x])
        if self.training and objects.targets is None:
            objects = replace(objects, targets=objects.labels)
        return objects, [maps]


class ReadsEmbeddings(RelationHead):
    takes_any_label = True

    def __init__(self, setup, options):
        super().__init__(setup, options)
        self.classify = nn.Linear(8, setup.vocabulary.num_predicates)

    def add_labels(self, labels):
        pass

    def encode(self, objects, appearance):
        SEEN.append(objects.embeddings)
        return Encoding(None)

    def forward(self, objects, encoding, pairs):
        return PairScores(self.classify(objects.embeddings[pairs.rows].flatten(1)))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(DETECTORS._entries, "OnePass", OnePass)
    monkeypatch.setitem(HEADS._entries, "ReadsEmbeddings", ReadsEmbeddings)
    PASSES.clear()
    SEEN.clear()


def cached_model(folder):
    config = tiny.config("sgdet", CHOSEN, {"CACHE.DIR": folder})
    model = build_model(config, VOCABULARY).eval()
    attach_cache(model, config, Precision.resolve("float32", torch.device("cpu")))
    return model


def test_it_keeps_the_contract():
    check_detector("OnePass")


def test_one_pass_an_image_gives_the_head_its_embeddings_also_through_the_cache(tmp_path):
    model, batch = cached_model(tmp_path), tiny.random_batch([1, 3, 0])
    passes = []
    for each in (batch, with_cache_keys(batch), with_cache_keys(batch)):
        model.predict(each)
        passes.append(len(PASSES))
    assert passes == [3, 6, 6]
    plain, cold, warm = SEEN
    assert plain.shape == (6, 4) and torch.equal(cold, warm)
    torch.testing.assert_close(cold, plain)


def test_a_pixel_model_takes_a_new_label_and_no_older_cache_entry(tmp_path):
    model, batch = cached_model(tmp_path), with_cache_keys(tiny.random_batch([1]))
    model.predict(batch)
    assert model.extend_vocabulary(["zebra"]) == []
    objects, _ = model.detect(batch, Protocol.SGDET)
    assert objects.labels.tolist() == [model.vocabulary.object_ids["zebra"]] * 2
    model.detector.has_fixed_classes = True
    assert model.extend_vocabulary(["okapi"]) == ["okapi"]


def test_training_testing_and_predicting_hand_it_the_photos(scenes, tmp_path):
    assert tiny.train(tmp_path, scenes, "sgdet", CHOSEN, {"SOLVER.MAX_ITER": 1}, test=True) == 0
    model = sgg.load(tmp_path)
    PASSES.clear()
    assert len(model.predict(picture(), same_label_iou=1).pairs) and len(PASSES) == 1


def test_the_photos_are_the_pixels_without_normalisation(scenes):
    config, graph = tiny.config(), next(iter(sgg.read(scenes["DATASETS.TEST"])))
    maker = SampleMaker(VOCABULARY, build_preprocessing(config), needs_photos=True)
    sample = maker.for_training(graph, Augmentation(1, 1, brightness=0.5), 0)
    batch = collate([sample], maker.preprocessing)
    (undone,) = build_model(config, VOCABULARY).detector.setup.pixel_format.photos(batch)
    assert np.array_equal(batch.photos[0], undone)
    assert replace(maker, needs_photos=False).for_test(graph).photo is None
