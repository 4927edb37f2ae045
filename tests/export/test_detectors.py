"""Each detector's ONNX graphs against the torch model, on images of other sizes than the traced."""

import numpy as np
import pytest
import torch
from PIL import Image

from sgg.config.build.model import build_model
from sgg.config.build.transforms import build_preprocessing
from sgg.config.schema import OPTIONS
from sgg.data.synthetic import VOCABULARY as SCENES
from sgg.export.onnx_graphs import exportable_protocols
from sgg.models.features.frequency import FrequencyBias
from sgg.models.optimize import optimize_for_cpu
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary
from sgg.testing.harness import HeadHarness
from tests.export.parity import Exported
from tests.inference.test_hub_detector import BY_SHORT_SIDE, owl, save, yolos
from tests.models.detectors.conftest import save_backbone
from tests.models.detectors.test_vgg import VGG

PREDCLS, SGCLS, SGDET = Protocol.PREDCLS, Protocol.SGCLS, Protocol.SGDET
VOCABULARY = Vocabulary(tuple("abcdefg"), ("on", "by"), ("long", "short", "tall"))
SHAPES = [(96, 64), (70, 111), (64, 64), (200, 45), (400, 9)]


def photo(size):
    """Smooth colours with noise, since flat regions would give many anchors one score."""
    random = np.random.default_rng(size)
    blots = Image.fromarray(random.integers(0, 200, (6, 8, 3), np.uint8)).resize(size)
    return Image.fromarray(np.asarray(blots) + random.integers(0, 50, (*size[::-1], 3), np.uint8))


def tiny_model(folder, settings, head="FrequencyPredictor"):
    """The frequency head traces soonest."""
    config = HeadHarness(head, SGDET, settings=settings).config
    torch.manual_seed(0)
    model = build_model(config, VOCABULARY).eval().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, FrequencyBias):
            module.table.normal_()
    optimize_for_cpu(model)
    return Exported(model, build_preprocessing(config, training=False), folder)


def options(name, **values):
    settings = {f"MODEL.DETECTOR.OPTIONS.{key}": value for key, value in values.items()}
    return settings | {"MODEL.DETECTOR.NAME": name}


def compare_all(exported, protocols):
    """Return the numbers of objects that were detected. The torch model must stay as it was."""
    batch = exported.batch(photo(SHAPES[0]), 3)
    before = exported.in_torch(batch, protocols[0]).tensors()
    exported.write(protocols)
    after = exported.in_torch(batch, protocols[0]).tensors()
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    for protocol in {*protocols} - {SGDET}:
        for size, count in zip(SHAPES, (5, 0, 1, 2, 3), strict=True):
            exported.compare(photo(size), protocol, count)
    return [len(exported.compare(photo(size)).boxes) for size in SHAPES if SGDET in protocols]


def faster_rcnn(folder, settings):
    """One whose scores differ, and whose boxes move."""
    exported = tiny_model(folder, settings)
    detector = exported.model.detector
    for layer in (detector.rpn.objectness, detector.rpn.regress, detector.box_head.regress):
        layer.weight.normal_(std=0.5)
    detector.box_head.classify.weight.normal_(std=0.4)
    return exported


@pytest.mark.slow
def test_vgg(tmp_path):
    settings = VGG | {"MODEL.ROI_HEADS.NMS_FILTER_DUPLICATES": False}
    assert min(compare_all(faster_rcnn(tmp_path, settings), [SGDET])) > 1


@pytest.mark.slow
def test_a_resnet_with_group_norm_and_no_padding_finds_one_object_or_none(tmp_path):
    settings = {"MODEL.FPN.USE_RELU": True, "DATALOADER.SIZE_DIVISIBILITY": 0}
    settings |= {"MODEL.ATTRIBUTE_ON": True, "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 1}
    settings |= {"MODEL.RPN.MIN_SIZE": 12}  # no proposal in the strip is that large
    assert compare_all(faster_rcnn(tmp_path, settings), [SGDET]) == [1, 1, 1, 1, 0]


def test_the_open_vocabulary_detector_with_a_users_names(tmp_path, capfd, recwarn):
    import transformers

    folder = str(owl(transformers, tmp_path / "owl", "OwlViT"))
    settings = options("OpenVocab", model=folder, width=16, references=8, similar={"a": ["b"]})
    settings |= {"MODEL.ATTRIBUTE_ON": True, "MODEL.ROI_HEADS.SCORE_THRESH": 0.001}
    exported = tiny_model(tmp_path, settings)
    detector = exported.model.detector
    detector.start(torch.arange(7), torch.arange(7), 10)
    detector.rescorer.residual.weight.normal_(std=0.3)
    detector.look_for(list("abcdfg"))
    capfd.readouterr(), recwarn.clear()
    assert min(compare_all(exported, [SGDET, SGCLS, PREDCLS])) > 1
    assert capfd.readouterr() == ("", "") and not recwarn.list
    assert not len(exported.compare(Image.new("RGB", (50, 40), "teal")).boxes)
    assert "image" not in [each.name for each in exported.sessions[PREDCLS].get_inputs()]


def detr(folder):
    import transformers

    stages = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "out_features": ["stage4"]}
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(embedding_size=8, layer_type="basic", **stages),
        **{"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_queries": 30},
        **{"encoder_layers": 1, "decoder_layers": 2, "init_std": 0.4},
        **{"encoder_attention_heads": 2, "decoder_attention_heads": 2},
        id2label=dict(enumerate(["c", "N/A", "a", "zebra", "b"])),
    )
    processor = transformers.DetrImageProcessor(size=BY_SHORT_SIDE | {"longest_edge": 200})
    return str(save(folder, transformers.DetrForObjectDetection, config, processor))


@pytest.mark.slow
def test_detr(tmp_path):
    settings = options("Hub", backbone="", detector=detr(tmp_path / "detr"))
    exported = tiny_model(tmp_path, settings | {"MODEL.ROI_HEADS.FG_IOU_THRESHOLD": 0.1})
    # Or its queries would all give one box.
    exported.model.detector.finder.model.model.query_position_embeddings.weight.data *= 10
    assert max(compare_all(exported, [SGDET, SGCLS])) > 1


def test_another_hub_detector_takes_labelled_boxes_only(tmp_path, caplog):
    import transformers

    folder = str(yolos(transformers, tmp_path, SCENES.objects))
    model = tiny_model(tmp_path, options("Hub", backbone="", detector=folder)).model
    assert exportable_protocols(model, list(Protocol)) == [PREDCLS]
    assert "sgcls and sgdet cannot be exported, because the model's detector is" in caplog.text
    with pytest.raises(ConfigError, match="only DETR exports"):
        exportable_protocols(model, [SGDET])


@pytest.mark.slow
def test_a_hub_backbone_with_a_file_of_detections_takes_given_boxes(tmp_path, caplog):
    settings = options("Hub", backbone=str(save_backbone(tmp_path / "backbone")), channels=8)
    settings |= {"DATASETS.DETECTIONS": ["found.jsonl"], "MODEL.DETECTOR.RELABEL": True}
    settings |= {"MODEL.ATTRIBUTE_ON": True, f"{OPTIONS}.object_layers": 2}
    exported = tiny_model(tmp_path, settings, "MotifPredictor")
    assert exportable_protocols(exported.model, list(Protocol)) == [PREDCLS, SGCLS]
    assert "sgdet cannot be exported, because the model reads its detections" in caplog.text
    compare_all(exported, [SGCLS])
