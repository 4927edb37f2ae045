import json
import shutil

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import sgg
from sgg.cli.main import main
from sgg.config.build.model import build_model
from sgg.config.build.transforms import build_preprocessing
from sgg.data.samples import SampleMaker, collate
from sgg.data.synthetic import VOCABULARY
from sgg.models.backbones.hub import HubBackbone
from sgg.models.relation.head import HEADS
from sgg.structures.errors import CheckpointError, ConfigError
from sgg.structures.graph import SceneGraph
from sgg.structures.protocol import Protocol
from sgg.structures.registry import is_plugged_in
from tests import tiny
from tests.inference.stand_ins import EVERYTHING, content, picture
from tests.inference.test_hub_detector import owl, yolos
from tests.models.detectors.conftest import COLOURS, save_backbone
from tests.tiny import HEAD

RELABEL = {"MODEL.DETECTOR.RELABEL": True}


def hub(options, **changes):
    chosen = {f"MODEL.DETECTOR.OPTIONS.{k}": v or "''" for k, v in (options | changes).items()}
    return {"MODEL.DETECTOR.NAME": "Hub", **chosen}


def normalised(photo):
    mean, std = torch.tensor([*COLOURS.values()])[..., None, None]
    return ((photo - mean) / std)[None]


def test_a_transformers_patches_become_cells_of_16_pixels(hub_options):
    import transformers

    photo = torch.rand(3, 64, 96)
    ours = HubBackbone(hub_options["backbone"], 384)([photo, torch.rand(3, 90, 40)])
    shrunk = torch.nn.functional.interpolate(normalised(photo), (56, 84), mode="bilinear")
    tokens = transformers.AutoModel.from_pretrained(hub_options["backbone"])(shrunk)
    expected = tokens.last_hidden_state[0, 1:].T.unflatten(1, (4, 6))
    assert ours.shape == (2, 16, 6, 6) and not ours[0, :, 4:].any()
    torch.testing.assert_close(ours[0, :, :4], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("name", "channels"), [("test_resnet", 336), ("test_vit", 64)])
def test_a_timm_network_gives_its_last_stages(name, channels, tmp_path):
    oracle = save_timm(tmp_path, name, {})
    photo = torch.rand(3, 160, 160)
    ours = HubBackbone(str(tmp_path), 999)([photo])[0].permute(1, 2, 0)
    assert ours.shape == (10, 10, channels)
    if name == "test_vit":
        expected = oracle.forward_features(normalised(photo))[0, 1:].unflatten(0, (10, 10))
    else:
        expected = oracle.forward_intermediates(normalised(photo))[1][-2][0].permute(1, 2, 0)
        ours = ours[..., 48:240]
    expected = torch.nn.functional.layer_norm(expected, expected.shape[2:])
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)
    assert HubBackbone(str(tmp_path), 32)([torch.rand(3, 40, 70)]).shape == (1, 32, 4, 6)


@pytest.mark.parametrize("relabel", [False, True])
def test_the_detectors_names_and_scores_reach_the_objects(relabel, hub_options):
    same_size = {"INPUT.MIN_SIZE_TEST": 64, "INPUT.TO_BGR255": True}
    config = tiny.config("sgdet", hub(hub_options), same_size, {"MODEL.DETECTOR.RELABEL": relabel})
    model, photo = build_model(config, VOCABULARY).eval(), picture()
    preprocessing = build_preprocessing(config)
    sample = SampleMaker(VOCABULARY, preprocessing).for_test(SceneGraph.empty("a"), photo)
    batch = collate([sample], preprocessing)
    with torch.no_grad():
        objects, _ = model.detector.detect(batch, Protocol.SGDET)
        (prediction,) = model.predict(batch)
        _, labels, scores = model.detector.find(photo)
    by_score = dict(zip(scores.tolist(), labels, strict=True))
    names = [by_score[score] for score in objects.scores.tolist()]
    ids = [VOCABULARY.object_ids.get(name, 0) for name in names]
    assert len(ids) > 1
    if relabel:
        assert objects.logits.argmax(1).tolist() == ids
        assert (prediction.scores < objects.scores).all()
    else:
        assert prediction.labels.tolist() == ids and prediction.scores.equal(objects.scores)


@pytest.mark.parametrize("relabel", [False, True])
@pytest.mark.parametrize("head", [name for name in HEADS if not is_plugged_in(HEADS[name])])
def test_every_head_learns_from_it(head, relabel, hub_options):
    if relabel and not HEADS[head].features:
        with pytest.raises(ConfigError, match="cannot classify a box"):
            build_model(tiny.config("sgdet", hub(hub_options), RELABEL, head_of(head)), VOCABULARY)
        return
    config = tiny.config("sgdet", hub(hub_options), head_of(head), RELABEL if relabel else {})
    model, batch = build_model(config, VOCABULARY), tiny.random_batch([0, 4])
    total = sum(model.train()(batch).values())
    if trained := {name: p for name, p in model.named_parameters() if p.requires_grad}:
        total.backward()
    assert [name for name, tensor in trained.items() if tensor.grad is None] == []
    with torch.no_grad():
        assert all(prediction.is_finite() for prediction in model.eval().predict(batch))


def test_a_network_of_one_size_only_is_refused(tmp_path):
    name = "swin_tiny_patch4_window7_224"
    arguments = {"embed_dim": 6, "depths": [1, 1, 1, 1], "num_heads": [1, 1, 1, 1]}
    save_timm(tmp_path, name, arguments)
    with pytest.raises(CheckpointError, match=r"cannot serve as a backbone .*224"):
        HubBackbone(str(tmp_path), 32)


def save_timm(folder, name, arguments):
    network = timm.create_model(name, **arguments).eval()
    save_file(network.state_dict(), folder / "model.safetensors")
    colours = {"mean": COLOURS["image_mean"], "std": COLOURS["image_std"]}
    card = {"architecture": name, "num_classes": 1000, "model_args": arguments}
    (folder / "config.json").write_text(json.dumps(card | {"pretrained_cfg": colours}))
    return network


def test_an_open_vocabulary_detector_looks_for_the_datas_names(hub_options, tmp_path):
    import transformers

    config = tiny.config("sgdet", hub(hub_options, detector=owl(transformers, tmp_path, "Owlv2")))
    detector = build_model(config, VOCABULARY).detector
    with torch.no_grad():
        _, labels, _ = detector.find(picture())
    assert detector.labels == VOCABULARY.objects and len(labels) and {*labels} <= {*detector.labels}


def head_of(name):
    return {f"{HEAD}.PREDICTOR": name, f"{HEAD}.CAUSAL.SPATIAL_FOR_VISION": False}


def test_a_checkpoint_names_its_hub_weights(scenes, hub_options, tmp_path, capsys):
    import transformers

    backbone = shutil.copytree(hub_options["backbone"], tmp_path / "backbone")
    layers = (scenes, "sgdet", hub(hub_options, backbone=backbone), RELABEL)
    assert tiny.train(tmp_path / "run", *layers, test=True) == 0
    assert f"External detections were used: {hub_options['detector']}" in capsys.readouterr().out
    stored = tiny.saved(tmp_path / "run")["model"]
    assert sum(t.numel() for name, t in stored.items() if name.startswith("detector.")) == 64

    tested = next(iter(sgg.read(tmp_path / "run/inference/test/predictions.jsonl")))
    graph = sgg.load(tmp_path / "run").predict(tested.image, **EVERYTHING)
    assert len(graph.pairs) and graph.triplets(1) == tested.triplets(1)
    np.testing.assert_allclose(graph.object_scores, np.sort(tested.object_scores)[::-1], rtol=1e-4)

    other = yolos(transformers, tmp_path / "other", ["zebra"])
    named = sgg.load(tmp_path / "run", detector=other).predict(tested.image, **EVERYTHING)
    assert len(named.labels) and {*named.labels} <= {*VOCABULARY.objects}

    save_backbone(backbone, seed=1)
    with pytest.raises(CheckpointError, match="is not the model that this checkpoint was trained"):
        sgg.load(tmp_path / "run")
    moved = {"MODEL.DETECTOR.OPTIONS.backbone": hub_options["backbone"]}
    again = sgg.load(tmp_path / "run", settings=moved).predict(tested.image, **EVERYTHING)
    assert content(again) == content(graph)


def test_fit_trains_no_detector(scenes, hub_options, tmp_path, capsys):
    fit = ["fit", str(scenes["DATASETS.TRAIN"]), "--out", str(tmp_path), "--epochs", "2"]
    backbone = ["--set", "MODEL.DETECTOR.OPTIONS.backbone", hub_options["backbone"]]
    workers = ["--set", "DATALOADER.NUM_WORKERS", "0"]
    assert (
        main([*fit, "--detector", hub_options["detector"], "--attributes", *backbone, *workers])
        == 0
    )
    assert "External detections were used" in capsys.readouterr().out
    assert not [*tmp_path.glob("detector"), *tmp_path.glob(".detector-cache")]
    graph = sgg.load(tmp_path).predict(picture(), min_object_score=0, min_attribute_score=0)
    assert {name for row in graph.attributes for name in row} == {"northern", "western"}


@pytest.mark.parametrize(
    ("protocol", "changes", "more", "said"),
    [
        ("sgdet", {"detector": ""}, {}, "finds no objects"),
        ("predcls", {"backbone": ""}, {}, "gives no feature maps"),
        ("sgdet", {"detecter": "x"}, {}, "Did you mean 'detector'?"),
        ("sgdet", {}, {"MODEL.ATTRIBUTE_ON": True}, "predicts no attributes"),
        ("sgdet", {}, {"MODEL.DETECTOR.NAME": "hub"}, "Did you mean 'Hub'?"),
    ],
)
def test_what_cannot_work_is_refused(
    protocol, changes, more, said, scenes, hub_options, tmp_path, capsys
):
    assert tiny.train(tmp_path, scenes, protocol, hub(hub_options, **changes), more) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("form", ["shards", "bin"])
def test_weights_may_be_shards_or_a_pickle(form, hub_options, tmp_path):
    import transformers

    def stored_as(source, cls):
        folder = shutil.copytree(source, tmp_path / cls.__name__)
        model = cls.from_pretrained(source)
        tensors = load_file(f"{source}/model.safetensors")
        (folder / "model.safetensors").unlink()
        if form == "shards":
            model.save_pretrained(folder, max_shard_size="20KB")
            assert len([*folder.glob("*.safetensors")]) > 1
        else:
            torch.save(tensors, folder / "pytorch_model.bin")
        return folder

    changes = {
        "detector": stored_as(hub_options["detector"], transformers.YolosForObjectDetection),
        "backbone": stored_as(hub_options["backbone"], transformers.Dinov2Model),
    }
    usual, other = (
        build_model(tiny.config("sgdet", hub(hub_options, **each)), VOCABULARY).detector
        for each in ({}, changes)
    )
    with torch.no_grad():
        np.testing.assert_array_equal(usual.find(picture())[0], other.find(picture())[0])
    with pytest.raises(CheckpointError, match="is not the model that this checkpoint"):
        other.load_state_dict(usual.state_dict())


def test_a_timm_network_may_be_a_pickle(tmp_path):
    network, photo = save_timm(tmp_path, "test_resnet", {}), torch.rand(3, 64, 64)
    expected = HubBackbone(str(tmp_path), 32)([photo])
    (tmp_path / "model.safetensors").unlink()
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    assert HubBackbone(str(tmp_path), 32)([photo]).equal(expected)
