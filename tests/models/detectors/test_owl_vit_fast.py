"""The fast setting of the open-vocabulary detector, mostly on a tiny OWL-ViT."""

import shutil
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sgg
from sgg.cli.main import main
from sgg.data.transforms import rgb_bytes
from sgg.export.api import sample_photos
from sgg.io.images import open_photo
from sgg.models.detectors.owl_vit import OwlViT
from sgg.models.detectors.owl_vit_fast import FILE_NAME, Calibration, Stage, TokenScorer, merge
from sgg.ops.kernels.launch import has_wide_vectors
from sgg.structures.boxes import iou
from sgg.structures.errors import CheckpointError, ConfigError
from tests import manual, tiny
from tests.inference.stand_ins import content, picture, some_boxes
from tests.models.detectors.test_open_vocab import EVERYTHING, SMALL, fit_words, flags
from tests.tracking.clips import save_video, walkers
from tools import calibrate_fast, train_open_vocab

PHOTO = torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(0))


def run_tool(tool, *words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["", *map(str, words)])
        tool.main()


@pytest.fixture(scope="module")
def root(open_vocab_options, tmp_path_factory):
    """Holds `graphs.jsonl`, a calibrated `owl` of 4 layers and 64 patches, and a `run` on it."""
    import transformers

    root = tmp_path_factory.mktemp("fast")
    owl = shutil.copytree(open_vocab_options["model"], root / "owl")
    config = transformers.AutoConfig.from_pretrained(owl)
    config.vision_config.update({"hidden_size": 64, "intermediate_size": 128})
    config.vision_config.update({"num_hidden_layers": 4, "image_size": 64})
    torch.manual_seed(0)
    network = transformers.OwlViTForObjectDetection(config).requires_grad_(False)
    for weights in network.owlvit.vision_model.parameters():  # so that every layer matters
        weights.add_(0.1 * torch.randn_like(weights))
    network.save_pretrained(owl)
    graphs = manual.write_scenes(root / "graphs.jsonl", range(12))
    options = open_vocab_options | {"model": owl}
    settings = {f"MODEL.DETECTOR.OPTIONS.{name}": value for name, value in options.items()}
    steps = {"SOLVER.MAX_ITER": 1, "DATALOADER.NUM_WORKERS": 0}
    words = flags(SMALL | settings | steps | {f"{tiny.HEAD}.OPTIONS.hidden_dim": 16})
    run_tool(train_open_vocab, graphs, "--out", root / "run", *words, *flags(steps, "--set-head"))
    photos = [graph.image for graph in sgg.read(graphs)]
    run_tool(calibrate_fast, *photos, "--model", root / "run", "--out", owl / FILE_NAME)
    return root


def rows_of(root, photo=PHOTO, *, low_precision=False, **changes):
    owl_vit, calibration = OwlViT(str(root / "owl"), 16), Calibration.read(root / "owl" / FILE_NAME)
    owl_vit.use_calibration(replace(calibration, **changes), low_precision=low_precision)
    return owl_vit.feature_map(photo).flatten(1).t()


def assert_same_rows(found, expected, tolerance):
    gaps = (found[:, None] - expected).abs().amax(2)
    assert gaps.amin(0).max() < tolerance and gaps.amin(1).max() < tolerance


def test_stages_that_merge_nothing_only_reorder_the_tokens(root):
    full = OwlViT(str(root / "owl"), 16).feature_map(PHOTO).flatten(1).t()
    found = rows_of(root, stages=(Stage(2, 40, 24), Stage(3, 10, 54)))
    assert not torch.allclose(found, full, atol=1e-2)
    assert_same_rows(found, full, 1e-4)
    assert len(rows_of(root)) == 21


def test_a_merged_token_draws_the_attention_of_all_that_it_stands_for(root, monkeypatch):
    calibration, owl_vit = Calibration.read(root / "owl" / FILE_NAME), OwlViT(str(root / "owl"), 16)
    kinds = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    tokens = kinds[[0] + [1] * 50 + [2] * 14]  # such copies merge with no loss
    monkeypatch.setattr(type(owl_vit.network), "embed", lambda *_: tokens)
    expected = owl_vit.feature_map(PHOTO)[:16].flatten(1).t()
    stages = (Stage(2, 8, 4), Stage(3, 4, 3))
    owl_vit.use_calibration(replace(calibration, stages=stages), low_precision=False)
    assert_same_rows(owl_vit.feature_map(PHOTO)[:16].flatten(1).t(), expected, 1e-4)


def test_like_tokens_merge_and_the_nearer_of_two_wins():
    keys = torch.eye(2)[[0, 0, 1, 1, 0, 0]]
    centres = torch.tensor([[0, 0], [0.1, 0], [0.5, 0.5], [0.5, 0.6], [1, 1], [0.9, 1]])
    anchors, shares = merge(keys, centres, 3)
    assert anchors.tolist() == [0, 2, 4]
    assert_close(shares, torch.eye(3).repeat_interleave(2, 1))


def test_a_scorer_learns_which_tokens_are_worth_keeping():
    torch.manual_seed(0)
    tokens = torch.randn(100, 20, 16) * torch.logspace(-1, 0.5, 16) + 3 * torch.randn(16)
    normed = F.layer_norm(tokens, (16,))
    best = (normed[..., 3] - normed[..., 5]).argmax(1)
    weights = calibrate_fast.fit_scorer(normed[:80].half(), F.one_hot(best[:80], 20).float())
    kept = TokenScorer.of(weights)(tokens[80:]).topk(4).indices
    assert (kept == best[80:, None]).any(1).float().mean() > 0.8


@pytest.mark.skipif(not has_wide_vectors(), reason="the kernel needs AVX2")
def test_eight_bits_are_near_float32_which_serves_without_the_kernels(root, monkeypatch):
    scene = rgb_bytes(open_photo(next(iter(sgg.read(root / "graphs.jsonl"))).image))
    rows = partial(rows_of, root, scene.permute(2, 0, 1) / 255, stages=())
    exact, rounded = rows(), rows(low_precision=True)
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.01  # 0.015 without the smoothing
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(rows(low_precision=True), rounded)
        assert len(rows_of(root)) == 21
    monkeypatch.setattr("sgg.models.detectors.owl_vit_fast.has_wide_vectors", lambda: False)
    assert torch.equal(rows(low_precision=True), exact)


@pytest.mark.cuda
def test_a_gpu_merges_as_the_cpu_does_and_computes_in_half_precision(root):
    gpu = torch.device("cuda")
    assert_same_rows(rows_of(root, PHOTO.to(gpu)).cpu(), rows_of(root), 1e-3)
    halved = rows_of(root, PHOTO.to(gpu), low_precision=True, stages=()).cpu()
    assert 1e-5 < (halved - rows_of(root, stages=())).abs().max() < 0.02
    model = sgg.load(root / "run", device=gpu, fast=True)
    assert len(model.predict(picture(), **EVERYTHING).pairs)


def test_it_takes_names_boxes_and_video_and_repeats_itself(root, tmp_path):
    full, fast, again = (
        sgg.load(root / "run", device="cpu", names=["forklift", "cat"], fast=each)
        for each in (False, True, True)
    )
    graph = fast.predict(picture(), **EVERYTHING)
    assert len(graph.pairs) and {*graph.labels} <= {"forklift", "cat"}
    assert content(graph) == content(again.predict(picture(), **EVERYTHING))
    assert content(graph) != content(full.predict(picture(), **EVERYTHING))
    labels = fast.predict(picture(), some_boxes(3), [None, "dog", None]).labels
    assert labels[1] == "dog" and {*labels[::2]} <= {"forklift", "cat"}
    clip, out = save_video(tmp_path / "clip.mp4", walkers(3)), tmp_path / "graphs.jsonl"
    words = ["predict", clip, "--model", root / "run", "--fast", "--min-object-score", 0]
    assert main([*map(str, words), "--out", str(out)]) == 0
    *_, before, last = sgg.read(out)
    assert {*before.object_ids} & {*last.object_ids}


def test_a_fine_tuned_model_has_it_too(root, tmp_path):
    assert main(fit_words(root / "graphs.jsonl", root / "run", tmp_path / "run", steps=1)) == 0
    full, fast = (sgg.load(tmp_path / "run", fast=each) for each in (False, True))
    sizes = [len(model.predict(picture(), **EVERYTHING).boxes) for model in (full, fast)]
    assert sizes[0] > sizes[1] > 0


def test_a_calibration_that_does_not_fit_is_refused(root, tmp_path):
    owl = shutil.copytree(root / "owl", tmp_path / "owl")
    stored, settings = torch.load(owl / FILE_NAME), {"MODEL.DETECTOR.OPTIONS.model": str(owl)}
    whole = (owl / FILE_NAME).read_bytes()
    start = whole.index(stored["scorers"][2]["hidden.weight"].numpy().tobytes())
    (owl / FILE_NAME).write_bytes(whole[:start] + bytes(64) + whole[start + 64 :])
    with pytest.raises(CheckpointError, match="is damaged"):
        sgg.load(root / "run", fast=True, settings=settings)
    for change, error, message in (
        ({"digest": "0" * 64}, ConfigError, "for another OWL-ViT"),
        ({"format_version": 2}, CheckpointError, "Upgrade sgg"),
        ({"format": "other"}, CheckpointError, "is not a calibration"),
        ({"stages": None}, CheckpointError, "is not a calibration"),
        (None, ConfigError, "tools/calibrate_fast.py"),
    ):
        torch.save(stored | change, owl / FILE_NAME) if change else (owl / FILE_NAME).unlink()
        with pytest.raises(error, match=message):
            sgg.load(root / "run", fast=True, settings=settings)


@pytest.mark.slow
def test_its_export_is_the_float32_model_in_standard_operators(root, tmp_path):
    import onnx

    assert main(["export", str(root / "run"), "--fast", "--out", str(tmp_path)]) == 0
    for path in tmp_path.glob("*.onnx"):
        assert {node.domain for node in onnx.load(path).graph.node} == {""}
    model = sgg.load(root / "run", device="cpu", fast=True)
    model.pipeline.model.detector.use_fast_setting(low_precision=False)
    found, expected = (m.predict(picture(), **EVERYTHING) for m in (sgg.load(tmp_path), model))
    assert found.object_scores == pytest.approx(expected.object_scores, abs=1e-4)


def test_the_shipped_calibration_finds_the_person_and_her_hat():
    graph = sgg.load(fast=True, names=["person", "hat", "dog"]).predict(sample_photos()[0])
    assert sorted(graph.labels) == ["hat", "person"]
    for label, box in (("person", [0, 20, 511, 599]), ("hat", [150, 20, 370, 170])):
        assert iou(graph.boxes[graph.labels == label], torch.tensor(box).numpy()) > 0.7
    assert graph.triplets() == [("person", "wearing", "hat")]
