import json

import pytest
import torch
import torchvision
from safetensors.torch import save_file

from sgg.checkpoints.load_model import load_model
from sgg.cli.main import main
from sgg.compat import imagenet
from sgg.config.build.transforms import build_preprocessing
from sgg.io.images import open_photo
from tests import tiny
from tests.tiny import HEAD

NO_STEPS = {"SOLVER.MAX_ITER": 0}
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def start_from(weights, scenes, folder, *more):
    """The body's own settings must be left to the weights."""
    settings = {"MODEL.WEIGHT": weights, "OUTPUT_DIR": folder, f"{HEAD}.TEXT_MODEL": "''"}
    pairs = [str(word) for pair in (scenes | NO_STEPS | settings).items() for word in pair]
    return main(
        ["train", "--skip-test", "--config-file", "graphs_predcls_small.yaml", *pairs, *more]
    )


@pytest.mark.parametrize("architecture", ["resnet18", "resnext50_32x4d"])
def test_a_timm_backbone_computes_what_it_was_trained_to(architecture, scenes, tmp_path):
    """torchvision's ResNets have the layout and the arithmetic of timm's plain ones."""
    torch.manual_seed(0)
    oracle = getattr(torchvision.models, architecture)().eval()
    for module in oracle.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_var.uniform_(1e-5, 1e-4)  # where the epsilon matters
            module.running_mean.normal_(std=0.1)
            module.weight.data.fill_(0.005)
    save_file(oracle.state_dict(), tmp_path / "model.safetensors")
    card = {"architecture": architecture, "pretrained_cfg": {"mean": MEAN, "std": STD}}
    (tmp_path / "config.json").write_text(json.dumps(card))
    assert start_from(f"hf://{tmp_path}", scenes, tmp_path / "run") == 0

    config, model, _ = load_model(tmp_path / "run")
    body = model.cpu().detector.backbone.body
    photo = open_photo(scenes["DATASETS.TRAIN"].with_name("0.jpg")).crop((0, 0, 64, 64))
    functional = torchvision.transforms.functional
    expected = torch.nn.Sequential(*list(oracle.children())[:-2])(
        functional.normalize(functional.to_tensor(photo), MEAN, STD)[None]
    )
    ours = body(build_preprocessing(config).pixels(photo, (64, 64)).permute(2, 0, 1)[None])[-1]
    assert expected.std() > 0.01
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)


def test_a_torchvision_file_gets_its_own_preprocessing(scenes, tmp_path):
    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "resnet18.pth")
    depth = ("MODEL.BACKBONE.CONV_BODY", "R-18-FPN", "MODEL.RESNETS.RES2_OUT_CHANNELS", "64")
    assert start_from(tmp_path / "resnet18.pth", scenes, tmp_path / "run", *depth) == 0
    saved = tiny.saved(tmp_path / "run")
    assert (saved["config"]["INPUT.PIXEL_MEAN"], saved["config"]["INPUT.TO_BGR255"]) == (
        MEAN,
        False,
    )
    assert saved["model"]["detector.backbone.body.stem.norm.running_var"][0] > 1


def test_hub_weights_and_word_vectors(scenes, tmp_path, capsys):
    text_model = "sentence-transformers/all-MiniLM-L6-v2"
    more = (f"{HEAD}.TEXT_MODEL", text_model)
    assert start_from("hf://timm/resnet18.a1_in1k", scenes, tmp_path, *more) == 0
    assert f"Word vectors come from the text model {text_model}" in capsys.readouterr().err
    stem = tiny.saved(tmp_path)["model"]["detector.backbone.body.stem.conv.weight"]
    assert torch.equal(stem, imagenet.timm_tensors("timm/resnet18.a1_in1k")["conv1.weight"])

    contrary = ("MODEL.RESNETS.STRIDE_IN_1X1", "True")
    assert start_from("hf://timm/resnet18.a1_in1k", scenes, tmp_path / "b", *contrary) == 2
    assert "was trained with False" in capsys.readouterr().err


def test_glove_comes_first(scenes, tmp_path, capsys):
    (tmp_path / "glove.6B.4d.txt").write_text("start 9 9 9 9\ncircle 1 2 3 4\n")
    assert tiny.train(tmp_path / "run", scenes, "predcls", NO_STEPS, {"GLOVE_DIR": tmp_path}) == 0
    assert "glove.6B.4d.txt; the 4 words that it lacks" in capsys.readouterr().err
    model = tiny.saved(tmp_path / "run")["model"]
    assert model["head.context.embed_input.weight"][1].tolist() == [1, 2, 3, 4]
    assert model["head.context.decoder.embed.weight"][[0, 2]].tolist() == [[9] * 4, [1, 2, 3, 4]]


def test_word_vectors_of_another_width_start_from_glove(sgcls_run, scenes, tmp_path):
    (tmp_path / "glove.6B.2d.txt").write_text("circle 1 2\n")
    settings = {"MODEL.WEIGHT": sgcls_run, "GLOVE_DIR": tmp_path, f"{HEAD}.EMBED_DIM": 2}
    assert tiny.train(tmp_path / "run", scenes, "sgcls", NO_STEPS, settings) == 0
    model = tiny.saved(tmp_path / "run")["model"]
    assert model["head.context.embed_input.weight"][1].tolist() == [1, 2]


def test_fine_tuning_keeps_classes_by_name(sgcls_run, scene_records, tmp_path, capsys):
    renamed = {"circle": "zebra", "on": "atop"}
    for row in scene_records:
        row["objects"] = [
            o | {"label": renamed.get(o["label"], o["label"])} for o in row["objects"]
        ]
        row["relations"] = [
            r | {"predicate": renamed.get(r["predicate"], r["predicate"])} for r in row["relations"]
        ]
    data = {"DATASETS.TRAIN": tiny.write_records(tmp_path / "new.jsonl", scene_records)}
    assert tiny.train(tmp_path / "run", data, "sgcls", NO_STEPS, {"MODEL.WEIGHT": sgcls_run}) == 0

    said = capsys.readouterr().err
    assert "Labels that keep the checkpoint's weights, by name: 4 of 5. New: zebra." in said
    assert "New: atop." in said and "Layers that start fresh: head.frequency_bias." in said
    old, new = tiny.saved(sgcls_run), tiny.saved(tmp_path / "run")
    for tensor, kind, name, first, rows in [
        ("detector.box_head.classify.bias", "objects", "square", 1, 1),
        ("detector.box_head.regress.weight", "objects", "square", 1, 4),
        ("head.context.embed_label.weight", "objects", "cross", 1, 1),
        ("head.context.decoder.embed.weight", "objects", "cross", 2, 1),
        ("head.classify_union.weight", "predicates", "inside", 1, 1),
    ]:
        was, now = (first + each["vocabulary"][kind].index(name) for each in (old, new))
        before, after = (each["model"][tensor].split(rows) for each in (old, new))
        assert (
            was != now and torch.equal(before[was], after[now]) and torch.equal(before[0], after[0])
        )
    assert new["model"]["head.context.edge_mean.updates"] == 0
    atop = 1 + new["vocabulary"]["predicates"].index("atop")
    assert new["model"]["head.frequency_bias.table"][:, atop].max() > -4


def test_a_detector_of_another_width_is_explained(scenes, detector, tmp_path, capsys):
    assert (
        tiny.train(tmp_path, scenes, detector, "sgdet", {"MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 8}) == 2
    )
    assert "MLP_HEAD_DIM" in capsys.readouterr().err


def test_sgdet_needs_a_trained_detector(scenes, tmp_path, capsys):
    assert tiny.train(tmp_path / "predcls", scenes, "predcls", NO_STEPS) == 0
    for start in ({}, {"MODEL.PRETRAINED_DETECTOR_CKPT": tmp_path / "predcls"}):
        assert tiny.train(tmp_path / "sgdet", scenes, "sgdet", start) == 2
        assert "needs a trained detector" in capsys.readouterr().err


def test_a_resnet_with_no_classifier_and_no_counters_gets_its_preprocessing_too(scenes, tmp_path):
    tensors = torchvision.models.resnet18().state_dict()
    body = {n: t for n, t in tensors.items() if not n.startswith("fc.") and "tracked" not in n}
    torch.save(body, tmp_path / "body.pth")
    depth = ("MODEL.BACKBONE.CONV_BODY", "R-18-FPN", "MODEL.RESNETS.RES2_OUT_CHANNELS", "64")
    assert start_from(tmp_path / "body.pth", scenes, tmp_path / "run", *depth) == 0
    saved = tiny.saved(tmp_path / "run")["config"]
    assert (saved["INPUT.PIXEL_MEAN"], saved["INPUT.TO_BGR255"]) == (MEAN, False)
