"""Each family of detector, as a tiny model with random weights."""

import string

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import sgg
from sgg.structures.errors import CheckpointError, ConfigError, DataError
from tests.inference.stand_ins import EVERYTHING, LABELS, picture

NAMES = ["person", "straw hat", "horse"]
WIDTHS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
WIDTHS |= {"num_attention_heads": 2}
SQUARE = {"height": 32, "width": 32}
BY_SHORT_SIDE = {"shortest_edge": 64, "longest_edge": 96}


@pytest.fixture(scope="module")
def hf():
    import transformers

    return transformers


def save(folder, model_class, config, processor):
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def yolos(hf, folder, labels):
    config = hf.YolosConfig(
        **WIDTHS,
        image_size=[64, 96],
        num_detection_tokens=12,
        id2label=dict(enumerate(labels)),
        initializer_range=0.3,
    )
    processor = hf.YolosImageProcessor(size=BY_SHORT_SIDE)
    return save(folder, hf.YolosForObjectDetection, config, processor)


def owl(hf, folder, family):
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    words = ["!", *letters, "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = hf.CLIPTokenizer(vocab=vocabulary, merges=[], pad_token="!", model_max_length=16)
    config = getattr(hf, f"{family}Config")(
        text_config=WIDTHS | {"vocab_size": len(words)},
        vision_config=WIDTHS | {"image_size": 32, "patch_size": 8},
        projection_dim=16,
        initializer_factor=0.05,
    )
    images = getattr(hf, f"{family}ImageProcessor")(size=SQUARE, crop_size=SQUARE)
    processor = getattr(hf, f"{family}Processor")(images, tokenizer)
    return save(folder, getattr(hf, f"{family}ForObjectDetection"), config, processor)


def grounding_dino(hf, folder, _family):
    # The model knows BERT's ids for [CLS], [SEP] and the full stop.
    words = [f"[unused{number}]" for number in range(1013)] + " ".join(NAMES).split()
    special = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: "."}
    tokenizer = hf.BertTokenizer(vocab={special.get(n, word): n for n, word in enumerate(words)})
    backbone = hf.SwinConfig(
        embed_dim=8, depths=[1, 1, 1], num_heads=[1, 1, 1], window_size=2, out_indices=[2, 3]
    )
    config = hf.GroundingDinoConfig(
        backbone_config=backbone,
        text_config=WIDTHS | {"model_type": "bert", "vocab_size": len(words)},
        **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 12},
        **{"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_feature_levels": 2},
    )
    images = hf.GroundingDinoImageProcessor(size=BY_SHORT_SIDE)
    processor = hf.GroundingDinoProcessor(images, tokenizer)
    return save(folder, hf.GroundingDinoForObjectDetection, config, processor)


@pytest.fixture(scope="module")
def fixed(hf, tmp_path_factory):
    return yolos(hf, tmp_path_factory.mktemp("fixed"), [*LABELS, "N/A", "tv"] * 5)


@pytest.fixture(scope="module")
def open_ended(hf, tmp_path_factory):
    return owl(hf, tmp_path_factory.mktemp("open"), "OwlViT")


@pytest.mark.parametrize(
    ("make", "family"), [(owl, "OwlViT"), (owl, "Owlv2"), (grounding_dino, "GroundingDino")]
)
def test_an_open_vocabulary_detector_finds_the_users_names(hf, tmp_path, untrained, make, family):
    rename = dict(zip(NAMES, LABELS, strict=False))
    model = sgg.load(untrained, detector=make(hf, tmp_path, family), names=NAMES, rename=rename)
    graph = model.predict(picture(size=(300, 200)), **EVERYTHING)
    assert len(graph.pairs) and {*graph.labels} <= {*NAMES}
    assert (graph.boxes >= 0).all() and (graph.boxes < [300, 200] * 2).all()
    assert graph.boxes[:, 2].max() > 200


def test_detections_are_the_detectors_own(hf, fixed, untrained):
    photo = picture(size=(300, 200))
    graph = sgg.load(untrained, detector=fixed, rename={"tv": LABELS[2]}).predict(
        photo, **EVERYTHING
    )
    processor = hf.AutoImageProcessor.from_pretrained(fixed)
    model = hf.AutoModelForObjectDetection.from_pretrained(fixed)
    with torch.no_grad():
        outputs = model(**processor(images=photo, return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, 0, [(200, 300)])
    assert len(graph.boxes) > 1
    for box, label, score in zip(graph.boxes, graph.labels, graph.object_scores, strict=True):
        row = found["scores"].tolist().index(score)
        assert label == model.config.id2label[found["labels"][row].item()] != "N/A"
        assert np.allclose(box, found["boxes"][row].numpy().clip(0, [299, 199] * 2))


@pytest.mark.parametrize("size", [(8, 8), (1, 1), (9000, 6), (5, 3000)])
def test_a_photo_of_any_shape_is_ordinary(open_ended, untrained, size):
    graph = sgg.load(untrained, detector=open_ended, names=LABELS).predict(
        picture(size=size), **EVERYTHING
    )
    assert (graph.width, graph.height) == size and (graph.boxes < size * 2).all()


def test_a_fixed_class_that_the_model_lacks_is_named_once(hf, tmp_path, untrained, caplog):
    detector = yolos(hf, tmp_path, ["tv"] * 30 + [LABELS[0]])
    model = sgg.load(untrained, detector=detector)
    for graph in model.predict_many([picture(0), picture(1)], **EVERYTHING):
        assert "tv" not in graph.labels
    assert caplog.text.count("left out: tv.") == 1


def test_mistakes_show_on_loading(hf, fixed, open_ended, untrained, tmp_path):
    hf.BertConfig().save_pretrained(tmp_path / "text")
    headless = yolos(hf, tmp_path / "headless", LABELS) / "model.safetensors"
    body = {name: t.clone() for name, t in load_file(headless).items() if "classifier" not in name}
    save_file(body, headless, {"format": "pt"})
    for options, error, message in (
        ({"detector": open_ended}, ConfigError, "--names"),
        ({"detector": open_ended, "names": [LABELS[0], "elf"]}, DataError, "not know 'elf'"),
        ({"detector": open_ended, "names": LABELS, "detector_size": 64}, ConfigError, "one size"),
        ({"detector": fixed, "names": LABELS}, ConfigError, "fixed classes"),
        ({"detector": yolos(hf, tmp_path / "alien", ["a", "b"])}, DataError, "not know 'a', 'b'"),
        ({"detector": tmp_path / "text"}, ConfigError, "not an object detector"),
        ({"detector": headless.parent}, CheckpointError, "no weights for"),
        ({"names": LABELS}, ConfigError, "for a hub detector"),
    ):
        with pytest.raises(error, match=message):
            sgg.load(untrained, **options)


def test_a_size_that_the_longer_sides_limit_lowers_draws_one_warning(fixed, untrained, caplog):
    model = sgg.load(untrained, detector=fixed, detector_size=60)
    model.predict(picture(size=(300, 200)))
    assert "longer side" not in caplog.text
    list(model.predict_many([picture(size=(400, 200))] * 2))
    assert caplog.text.count("at a shorter side of 48, not the 60") == 1


@pytest.mark.parametrize(
    ("make", "family", "names", "cause"),
    [
        (owl, "OwlViT", ["horse", "a" * 15], "'a{15}' has 15 tokens, .* at most 14"),
        (owl, "Owlv2", ["a" * 40], "has 40 tokens"),
        (grounding_dino, "", ["horse", "st. bernard"], "cannot look for 'st. bernard'"),
        (grounding_dino, "", [f"horse {n}" for n in range(85)], "at most 256 tokens, .* make 257"),
    ],
)
def test_names_that_it_cannot_read_are_refused_as_it_loads(
    hf, tmp_path, untrained, make, family, names, cause
):
    with pytest.raises(ConfigError, match=cause):
        sgg.load(untrained, detector=make(hf, tmp_path, family), names=names)
