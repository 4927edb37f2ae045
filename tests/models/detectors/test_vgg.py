import pytest
import torch
import torchvision

from sgg.checkpoints.load_model import load_model
from sgg.compat.tensor_names import original_name
from sgg.config.build.model import build_model
from sgg.config.load import make_config, read_config_file
from sgg.data.synthetic import VOCABULARY
from sgg.formats.vocabulary_file import vg150, write_vocabulary
from sgg.structures.errors import ConfigError
from tests import tiny

VGG = {
    "MODEL.BACKBONE.CONV_BODY": "VGG-16",
    "MODEL.VGG.VGG16_OUT_CHANNELS": 16,
    "MODEL.RPN.ANCHOR_STRIDE": (16,),
    "MODEL.ROI_BOX_HEAD.POOLER_SCALES": (0.0625,),
}


def test_it_starts_from_torchvision_and_computes_its_features(scenes, tmp_path, monkeypatch):
    torch.manual_seed(0)
    oracle = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    for layer in oracle:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    tensors = oracle.state_dict(prefix="features.") | {"classifier.0.bias": torch.ones(1)}
    torch.save(tensors, tmp_path / "vgg16-397923af.pth")
    monkeypatch.setenv("TORCH_MODEL_ZOO", str(tmp_path))
    weights = read_config_file("e2e_relation_detector_VGG16_1x.yaml")["MODEL.WEIGHT"]
    start = {"MODEL.VGG.VGG16_OUT_CHANNELS": 512, "MODEL.WEIGHT": weights, "SOLVER.MAX_ITER": 0}
    assert tiny.train(tmp_path / "run", scenes, "detector", VGG, start) == 0

    detector = load_model(tmp_path / "run").model.cpu().detector
    pixels = torch.randn(1, 3, 40, 70)
    with torch.no_grad():
        (ours,), expected = detector.backbone(pixels), oracle[:-1](pixels)
    assert expected.std() > 0.1
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["detector_VGG16", "VGG16"])
def test_the_shipped_configs_have_the_originals_tensors(name):
    config = make_config(read_config_file(f"e2e_relation_{name}_1x.yaml"))
    model = build_model(config, vg150(), on_meta=True)
    shapes = {original_name(n): tuple(t.shape) for n, t in model.state_dict().items()}
    body = [int(n.split(".")[3]) for n in shapes if n.startswith("backbone.") and "weight" in n]
    assert body == [0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28]
    assert shapes["backbone.body.conv_body.5.weight"] == (128, 64, 3, 3)
    assert shapes["rpn.anchor_generator.cell_anchors.0"] == (20, 4)
    assert shapes["rpn.head.bbox_pred.weight"] == (80, 512, 1, 1)
    assert shapes["roi_heads.box.feature_extractor.fc6.weight"] == (2048, 512 * 49)
    # Ratio first, then size.
    anchors = model.detector.rpn.anchors.cell_0
    assert anchors[[2, 7]].tolist() == [[-124, -24, 139, 39], [-72, -44, 87, 59]]


def test_one_level_knows_no_limit_for_all_levels():
    limits = {"MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 2, "MODEL.RPN.POST_NMS_TOP_N_TEST": 9}
    detector = build_model(tiny.config("detector", VGG, limits), VOCABULARY).detector
    batch = tiny.random_batch([2])
    scored = detector.rpn(detector.feature_maps(batch))
    assert len(detector.rules.test_proposals(scored, batch.sizes)[0]) == 9


def test_a_head_trains_on_it_and_the_originals_names_load(scenes, tmp_path):
    assert tiny.train(tmp_path / "detector", scenes, "detector", VGG) == 0
    start = {"MODEL.PRETRAINED_DETECTOR_CKPT": tmp_path / "detector"}
    assert tiny.train(tmp_path / "run", scenes, "sgdet", VGG, start, test=True) == 0

    ours = tiny.saved(tmp_path / "detector")["model"]
    torch.save(
        {"model": {f"module.{original_name(n)}": t for n, t in ours.items()}}, tmp_path / "a"
    )
    config = tiny.config("detector", VGG, {"DATASETS.VOCABULARY": names_file(tmp_path)})
    loaded = load_model(tmp_path / "a", config).model.state_dict()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in ours.items())


def names_file(folder):
    write_vocabulary(folder / "names.json", VOCABULARY)
    return folder / "names.json"


def test_the_originals_relation_config_is_explained():
    """It has VGG-16's strides, but names a ResNet."""
    with pytest.raises(ConfigError, match=r"or set MODEL\.BACKBONE\.CONV_BODY VGG-16"):
        build_model(tiny.config("detector", {"MODEL.RPN.ANCHOR_STRIDE": (16,)}), VOCABULARY)
