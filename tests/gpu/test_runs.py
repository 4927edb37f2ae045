"""Whole commands on a GPU: training, resuming, testing and predicting, for each task."""

import json
import sys

import numpy as np
import pytest
import torch

import sgg
from sgg.checkpoints.embedder import load_embedder
from sgg.cli.main import main
from sgg.inference import verification
from sgg.models.backbones.resnet import ResNet
from tests import manual, tiny
from tests.gpu import simulator
from tests.inference.stand_ins import EVERYTHING, picture, some_boxes
from tests.inference.test_hub_detector import WIDTHS, save
from tests.inference.test_open_vocab import PHOTO
from tests.inference.test_starter import FRAME, RIDER
from tests.models.detectors.test_hub import hub
from tests.models.detectors.test_open_vocab import SMALL, flags
from tests.tasks.reid import people
from tests.tasks.retrieval import test_retrieval_task as retrieval
from tests.tasks.retrieval.test_retrieval_task import data  # noqa: F401
from tests.tracking.clips import save_video, walkers
from tools import train_open_vocab

pytestmark = pytest.mark.cuda

HALF = {"MODEL.DEVICE": "cuda", "DTYPE": "float16", "DATALOADER.NUM_WORKERS": 0}


@pytest.fixture(autouse=True)
def callers_tf32():
    """The caller has TF32 on. sgg must compute without it, and leave it on."""
    torch.set_float32_matmul_precision("high")
    with simulator.refusing_tf32():
        yield
    left = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    assert left == "high" and torch.backends.cudnn.allow_tf32
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.fixture
def backbone_inputs(monkeypatch):
    """For each pass of a ResNet: whether it is on the GPU, and whether under autocast."""
    seen, forward = [], ResNet.forward

    def watched(self, pixels):
        seen.append((pixels.is_cuda, torch.is_autocast_enabled("cuda")))
        return forward(self, pixels)

    monkeypatch.setattr(ResNet, "forward", watched)
    return seen


def metrics(folder):
    (path,) = folder.rglob("metrics.json")
    return json.loads(path.read_text())


def losses(folder):
    rows = tiny.records(folder / "metrics.jsonl")
    return [value for row in rows for name, value in row.items() if name.startswith("loss")]


def assert_alike(found, expected):
    assert len(found.boxes) and list(found.labels) == list(expected.labels)
    assert np.allclose(found.boxes, expected.boxes, atol=0.01)
    assert np.allclose(np.sort(found.relation_scores), np.sort(expected.relation_scores), atol=1e-3)


def test_a_detector_trains_and_is_tested(gpu, scenes, backbone_inputs, tmp_path):
    settings = {"DTYPE": "bfloat16", "DATALOADER.NUM_WORKERS": 1, "SOLVER.TO_VAL": False}
    assert tiny.train(tmp_path, scenes, "detector", HALF, settings, test=True) == 0
    assert set(backbone_inputs) == {(True, True)}
    assert np.isfinite(losses(tmp_path)).all() and "mAP50" in metrics(tmp_path)


def test_a_head_trains_resumes_and_is_tested(gpu, scenes, detector, backbone_inputs, tmp_path):
    layers = (scenes, detector, "sgdet", HALF, {"SOLVER.TO_VAL": False})
    assert tiny.train(tmp_path / "whole", *layers) == 0
    assert tiny.train(tmp_path / "parts", *layers, {"SOLVER.MAX_ITER": 2}) == 0
    assert tiny.train(tmp_path / "parts", *layers, test=True) == 0
    whole, parts = (tiny.saved(tmp_path / name)["training"] for name in ("whole", "parts"))
    assert whole["progress"]["skipped"] < whole["progress"]["step"] == 4
    assert whole["scaler"] == parts["scaler"]
    assert losses(tmp_path / "parts") == pytest.approx(losses(tmp_path / "whole"), rel=1e-2)
    assert metrics(tmp_path / "parts")["images"]["scored"] == 5
    assert set(backbone_inputs) == {(True, True)}


def test_the_cache_spares_the_backbone(gpu, scenes, detector, backbone_inputs, tmp_path):
    cache = {"CACHE.DIR": tmp_path / "cache", "CACHE.MAPS_GB": 1, "SOLVER.TO_VAL": False}
    layers = (scenes, detector, "sgdet", HALF, cache, {"SOLVER.MAX_ITER": 2})
    assert tiny.train(tmp_path / "cold", *layers, test=True) == 0
    assert set(backbone_inputs) == {(True, True)}
    backbone_inputs.clear()
    assert tiny.train(tmp_path / "warm", *layers, test=True) == 0
    assert not backbone_inputs
    assert losses(tmp_path / "warm") == pytest.approx(losses(tmp_path / "cold"), rel=1e-2)


@pytest.fixture(scope="module")
def open_vocab(open_vocab_options, tmp_path_factory):
    """The default model's recipe, trained on the GPU over a tiny OWL-ViT."""
    run = tmp_path_factory.mktemp("open_vocab")
    graphs = manual.write_scenes(tmp_path_factory.mktemp("scenes") / "graphs.jsonl", range(12))
    options = {f"MODEL.DETECTOR.OPTIONS.{k}": value for k, value in open_vocab_options.items()}
    shared = HALF | {"SOLVER.MAX_ITER": 2}
    words = flags(SMALL | options | shared | {f"{tiny.HEAD}.OPTIONS.hidden_dim": 16})
    words += flags(shared, "--set-head")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["", str(graphs), "--out", str(run), *words])
        train_open_vocab.main()
    return run


def test_the_default_model_predicts_as_on_the_cpu(gpu, open_vocab):
    options = {"names": ["cat", "red ball"], "predicates": ["on", "chasing"]}
    on_cpu, on_gpu, in_half = (
        sgg.load(open_vocab, device=device, settings={"DTYPE": dtype}, **options)
        for device, dtype in (("cpu", "float32"), (gpu, "float32"), (gpu, "float16"))
    )
    wanted = {"min_score": 0, "min_object_score": 0}
    for given in ({}, {"boxes": some_boxes(3)}):
        expected = on_cpu.predict(picture(), **given, **wanted)
        assert_alike(on_gpu.predict(picture(), **given, **wanted), expected)
        assert len(in_half.predict(picture(), **given, **wanted).pairs)


@pytest.mark.slow
def test_the_fast_setting_reads_a_real_photo():
    model = sgg.load("open-vocab", device="cuda", fast=True)
    assert "wearing" in model.predict(PHOTO).predicates


def test_fit_tunes_the_default_model(open_vocab, tmp_path):
    graphs = manual.write_scenes(tmp_path / "graphs.jsonl", range(12))
    words = ["--model", str(open_vocab), "--epochs", "1", "--set", "DATALOADER.NUM_WORKERS", "0"]
    assert main(["fit", str(graphs), "--out", str(tmp_path / "run"), *words]) == 0
    assert sgg.load(tmp_path / "run").pipeline.device == "cuda:0"
    assert "cuda:0" in (tmp_path / "run/log.txt").read_text()


def test_env_lists_the_gpu(capsys):
    assert main(["env"]) == 0
    assert torch.cuda.get_device_name(0) in capsys.readouterr().out


def test_a_photo_is_uploaded_as_bytes(untrained, counting):
    model = sgg.load(untrained, device="cuda", settings={"INPUT.MIN_SIZE_TEST": 64})
    for _ in range(2):  # the first photo checks the kernels
        with counting() as counts:
            model.predict(picture(size=(96, 64)))
    assert counts.uploaded[torch.uint8] == 96 * 64 * 3 > counts.uploaded[torch.float32]


def test_a_hub_detector_finds_what_it_does_on_the_cpu(gpu, untrained, hub_options):
    found, expected = (
        sgg.load(untrained, device=device, detector=hub_options["detector"])
        for device in (gpu, "cpu")
    )
    assert_alike(found.predict(picture(), **EVERYTHING), expected.predict(picture(), **EVERYTHING))


def test_a_head_trains_on_a_hub_backbone(scenes, hub_options, tmp_path):
    layers = (scenes, "sgdet", hub(hub_options), HALF, {"SOLVER.MAX_ITER": 2})
    assert tiny.train(tmp_path, *layers, {"SOLVER.TO_VAL": False}, test=True) == 0
    assert np.isfinite(losses(tmp_path)).all() and metrics(tmp_path)["images"]["scored"] == 5


def test_the_verifier_scores_as_on_the_cpu(open_vocab_options, tmp_path, monkeypatch):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(open_vocab_options["model"])
    config = transformers.SiglipConfig(
        text_config=WIDTHS | {"vocab_size": len(tokenizer), "projection_size": 16},
        vision_config=WIDTHS | {"image_size": 32, "patch_size": 8},
    )
    folder = save(tmp_path, transformers.SiglipModel, config, tokenizer)
    monkeypatch.setattr(verification, "pretrained_source", lambda _: str(folder))
    options = {"predicates": ["riding", "feeding", "watching"]}
    riders = RIDER * 2, ["man", "horse"] * 2
    plain, expected, found = (
        sgg.load(device=device, verify=verify, **options).predict(FRAME, *riders)
        for device, verify in (("cpu", False), ("cpu", True), ("cuda", True))
    )
    assert_alike(found, expected)
    assert not np.array_equal(plain.relation_scores, expected.relation_scores)


def test_a_video_gives_the_tracks_that_it_does_on_the_cpu(gpu, open_vocab, tmp_path):
    clip = save_video(tmp_path / "clip.mp4", walkers(6))
    words = ["predict", str(clip), "--model", str(open_vocab), "--set", "DTYPE", "float32"]
    words += ["--min-score", "0", "--min-object-score", "0"]
    for device in ("cpu", "cuda"):
        assert main([*words, "--device", device, "--out", str(tmp_path / f"{device}.jsonl")]) == 0
    found, expected = (list(sgg.read(tmp_path / f"{name}.jsonl")) for name in ("cuda", "cpu"))
    assert_alike(found[-1], expected[-1])
    assert [list(each.object_ids) for each in found] == [list(each.object_ids) for each in expected]


@pytest.mark.parametrize("classifier", ["linear", "partial_fc"])
def test_an_embedder_trains_resumes_and_is_tested(classifier, market, backbone_inputs, tmp_path):
    layers = [people.both(market), HALF, {"REID.CLASSIFIER": classifier}]
    if classifier == "partial_fc":
        layers.append({"REID.PARTIAL_FC.SAMPLE_RATE": 0.5, "DATASETS.UNLABELLED": market / "query"})
        layers.append({"REID.MEMORY.NEIGHBOURS_FROM_EPOCH": 0})
    for steps in (2, 12):  # the loss scale takes several steps to come down
        assert people.train(tmp_path, *layers, {"SOLVER.MAX_ITER": steps}) == 0
    progress = tiny.saved(tmp_path)["training"]["progress"]
    assert progress["skipped"] < progress["step"] == 12
    assert set(backbone_inputs) == {(True, True)} and metrics(tmp_path)["mAP"] > 0

    boxes = np.array(some_boxes(3), np.float32)
    found, expected = (load_embedder(tmp_path, torch.device(name)) for name in ("cuda:0", "cpu"))
    assert np.allclose(found(picture(), boxes), expected(picture(), boxes), atol=1e-4)


def test_retrieval_trains_resumes_and_is_tested(data, tmp_path):  # noqa: F811
    for epochs in (1, 2):
        assert retrieval.train(tmp_path, data | HALF | {"SOLVER.MAX_ITER": epochs}) == 0
    state = tiny.saved(tmp_path)["training"]
    assert state["progress"]["skipped"] < state["progress"]["step"] == 6
    assert state["scaler"] and metrics(tmp_path)
