from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from sgg.data.samplers import training_batches
from sgg.data.samples import SampleMaker, collate_bytes
from sgg.data.transforms import Augmentation, Preprocessing
from sgg.structures.graph import SceneGraph, names
from sgg.structures.vocabulary import Vocabulary

VOCABULARY = Vocabulary(("a", "b", "c", "d"), ("on", "by"))
PLAIN = Preprocessing((40,), 100, bgr255=False, mean=(0, 0, 0), std=(1, 1, 1))


@pytest.fixture
def graph(tmp_path):
    """Object a is white on black; b has no width; c lies outside the photo."""
    photo = Image.new("RGB", (60, 40))
    photo.paste("white", (5, 8, 21, 15))
    photo.save(tmp_path / "p.png")
    return SceneGraph(
        id="p",
        image=tmp_path / "p.png",
        boxes=np.array(
            [[5, 8, 20, 14], [9, 9, 9, 20], [70, 5, 90, 9], [30, 20, 99, 30]], np.float32
        ),
        labels=names("abcd"),
        pairs=np.array([[0, 1], [2, 3], [3, 0], [3, 0], [3, 0]]),
        predicates=names(["on", "on", "on", "by", "by"]),
    )


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((500, 375), (800, 600)),
        ((500, 333), (900, 600)),
        ((333, 500), (600, 900)),
        ((1280, 720), (999, 562)),
        ((500, 281), (1000, 562)),
        ((1024, 200), (998, 195)),
        ((9000, 2), (1000, 1)),
    ],
)
def test_the_resize_rule(size, expected):
    assert Preprocessing((600,), 1000, True, (0,) * 3, (1,) * 3).resized(size) == expected


def test_training_drops_empty_boxes_with_their_relations_and_draws_one_predicate_a_pair(graph):
    maker = SampleMaker(VOCABULARY, PLAIN)
    annotations = [
        maker.for_training(graph, Augmentation(), seed).annotation for seed in range(300)
    ]
    assert annotations[0].labels.tolist() == [1, 4]
    assert annotations[0].boxes[1].tolist() == [30, 20, 59, 30]
    drawn = Counter(tuple(each.relations.flatten().tolist()) for each in annotations)
    assert drawn.keys() == {(1, 0, 1), (1, 0, 2)}
    assert drawn[1, 0, 2] / 300 == pytest.approx(2 / 3, abs=0.08)


def test_testing_keeps_every_box_except_in_the_originals_files(graph):
    assert SampleMaker(VOCABULARY, PLAIN).for_test(graph).kept.tolist() == [0, 1, 2, 3]
    assert SampleMaker(VOCABULARY, PLAIN, as_original=True).for_test(graph).kept.tolist() == [0, 3]


@pytest.mark.parametrize("flips", [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_boxes_follow_flips(graph, flips):
    sample = SampleMaker(VOCABULARY, PLAIN).for_training(graph, Augmentation(*flips), 0)
    white = sample.pixels[..., 0].nonzero().flip(1)
    box = [*white.amin(0).tolist(), *white.amax(0).tolist()]
    assert sample.annotation.boxes[0].tolist() == box
    assert (box[0] > 30, box[1] > 20) == flips


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("bgr255", [False, True])
def test_bytes_are_normalised_to_the_bits_that_cache_keys_rest_on(device, bgr255):
    mean, std = np.array([[102.9801, 115.9465, 0.406], [1, 57.375, 0.225]], np.float32)
    preprocessing = Preprocessing((40,), 100, bgr255, tuple(mean), tuple(std), pad_multiple=32)
    maker, random = SampleMaker(VOCABULARY, preprocessing), np.random.default_rng(0)
    samples, expected = [], np.zeros((2, 64, 96, 3), np.float32)
    for slot, (height, width) in zip(expected, [(40, 70), (50, 40)], strict=True):
        rgb = random.integers(0, 256, (height, width, 3), np.uint8)
        samples.append(maker.for_test(SceneGraph.empty("p"), Image.fromarray(rgb)))
        values = rgb.astype(np.float32) / 255
        slot[:height, :width] = ((values[..., ::-1] * 255 if bgr255 else values) - mean) / std
    batch = collate_bytes(samples, preprocessing)
    assert batch.pixels.dtype is torch.uint8
    pixels = batch.to(torch.device(device)).pixels
    assert pixels.device == torch.device(device)
    assert pixels.permute(0, 2, 3, 1).cpu().numpy().tobytes() == expected.tobytes()


def test_jitter_follows_the_seed(graph):
    Image.new("RGB", (60, 40), (150, 90, 40)).save(graph.image)
    for kind in ("brightness", "contrast", "saturation", "hue"):
        maker, jitter = SampleMaker(VOCABULARY, PLAIN), Augmentation(**{kind: 0.4})
        first, again, other = (maker.for_training(graph, jitter, s).pixels for s in (0, 0, 1))
        assert first.equal(again) and not first.equal(other), kind


def test_every_pass_shows_each_image_once_in_batches_of_one_group():
    groups = np.arange(23) % 3 == 0
    batches = list(islice(training_batches(groups, 4, seed=1), 230))
    assert all(len(batch) == 4 and len(set(groups[batch])) == 1 for batch in batches)
    assert set(Counter(np.concatenate(batches).tolist()).values()) <= {39, 40, 41}
    assert batches[:5] != list(islice(training_batches(groups, 4, seed=2), 5))
