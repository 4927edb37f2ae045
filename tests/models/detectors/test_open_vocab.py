"""The open-vocabulary detector and its training, on a tiny OWL-ViT with random weights."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

import sgg
from sgg.cli.main import main
from sgg.models.detectors.open_vocab import _ceilings, _is_blank, _pooled_scores, soft_nms
from sgg.models.detectors.open_vocab_layers import AttributeHead
from sgg.models.detectors.owl_vit import OwlViT
from sgg.models.detectors.rescorer import Candidates, Overlaps
from sgg.structures.errors import CheckpointError
from tests import manual, tiny
from tests.inference.stand_ins import content, picture, some_boxes
from tools import train_open_vocab

EVERYTHING = {"min_score": 0, "min_object_score": 0}
SMALL = {"INPUT.MIN_SIZE_TRAIN": 64, "INPUT.MIN_SIZE_TEST": 64, "DATALOADER.NUM_WORKERS": 0}
SMALL |= {"MODEL.ROI_HEADS.SCORE_THRESH": 0, "MODEL.ROI_HEADS.FG_IOU_THRESHOLD": 0.1}


def flags(settings, flag="--set"):
    return [str(word) for pair in settings.items() for word in (flag, *pair)]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    path = manual.write_scenes(tmp_path_factory.mktemp("scenes") / "graphs.jsonl", range(12))
    records = tiny.records(path)
    for record in records:
        for row, entry in enumerate(record["objects"]):
            entry["attributes"] = ["odd"] if row % 2 else ["even"]
    records[0]["image"] = "missing.jpg"
    tiny.write_records(path.with_name("photos.jsonl"), records[1:])
    return tiny.write_records(path, records)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, scenes, open_vocab_options):
    run = tmp_path_factory.mktemp("trained")
    options = {f"MODEL.DETECTOR.OPTIONS.{k}": value for k, value in open_vocab_options.items()}
    words = flags(SMALL | options | {"SOLVER.MAX_ITER": 4, f"{tiny.HEAD}.OPTIONS.hidden_dim": 16})
    words += flags({"SOLVER.MAX_ITER": 2}, "--set-head")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["", str(scenes), "--out", str(run), *words])
        train_open_vocab.main()
    return run


@pytest.fixture
def passes(monkeypatch):
    """The photos that went through OWL-ViT."""
    seen, run = [], OwlViT.feature_map
    monkeypatch.setattr(OwlViT, "feature_map", lambda *given: seen.append(1) or run(*given))
    return seen


@pytest.fixture
def own_data(scenes, tmp_path):
    """Other labels and predicates than the model's, and no attributes."""
    records = tiny.records(scenes)[1:]
    for record in records:
        record["image"] = str(scenes.parent / record["image"])
        for entry in record["objects"]:
            entry["label"] = entry["label"] if entry.pop("attributes") == ["odd"] else "gadget"
        for entry in record["relations"]:
            entry["predicate"] = "bolted to"
    return tiny.write_records(tmp_path / "own.jsonl", records)


def fit_words(data, model, out, steps=4):
    settings = {
        "SOLVER.MAX_ITER": steps,
        "SOLVER.CHECKPOINT_PERIOD": 2,
        "DATALOADER.NUM_WORKERS": 0,
    }
    settings |= {"SOLVER.KEEP_CHECKPOINTS": 0}
    return ["fit", str(data), "--model", str(model), "--out", str(out), *flags(settings)]


def test_every_part_trains_and_images_without_photos_count_for_the_head(trained):
    start, final = (
        tiny.saved(trained / name)["model"] for name in ("start.pth", "model_final.pth")
    )
    for name in ("detector.rescorer.residual", "detector.attribute_head.classify", "head.classify"):
        assert not torch.equal(start[f"{name}.weight"], final[f"{name}.weight"]), name
    assert torch.equal(start["detector.names.queries"], final["detector.names.queries"])
    head = tiny.saved(trained / "head")["model"]
    assert torch.equal(start["head.classify.weight"], head["head.classify.weight"])
    sizes = [len(tiny.records(trained / f"data/{name}.jsonl")) for name in ("all", "photos")]
    assert sizes == [12, 11]


def test_a_photo_takes_one_pass_and_labelled_boxes_none(trained, passes):
    model = sgg.load(trained)
    assert len(model.predict(picture(), **EVERYTHING).pairs) and len(passes) == 1
    mixed = model.predict(picture(), some_boxes(3), [None, "cat", None])
    assert len(passes) == 2 and {*mixed.labels} <= {*model.vocabulary.objects}
    assert model.predict(picture(), some_boxes(2), ["dog", "cat"]).attributes is None
    assert len(passes) == 2
    assert len(model.predict(picture(), np.zeros((0, 4))).boxes) == 0


def test_it_takes_a_label_and_a_predicate_that_it_was_not_trained_on(trained):
    model = sgg.load(trained, names=["forklift"], predicates=["hoisting"])
    graph = model.predict(picture(), **EVERYTHING)
    assert {*graph.triplets()} == {("forklift", "hoisting", "forklift")}


def test_other_frozen_weights_are_refused(trained, open_vocab_options, tmp_path):
    other = shutil.copytree(open_vocab_options["model"], tmp_path / "other")
    with (other / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\1\2\3\4")
    model = sgg.load(trained, settings={"MODEL.DETECTOR.OPTIONS.model": str(other)})
    for given in ((), (some_boxes(2),)):
        with pytest.raises(CheckpointError, match="is not the model that this checkpoint"):
            model.predict(picture(), *given)


def test_tokens_on_one_object_pool_their_scores():
    boxes = torch.tensor([[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.45], [0.6, 0.6, 1, 1]])
    names = torch.tensor([[7, 3], [3, 9], [3, 7]])
    logits = torch.tensor([[0.4, 0.3], [0.3, 0.1], [0.2, 0.1]]).logit()
    scores = _pooled_scores(Candidates(None, names, logits, Overlaps.of(boxes)), 10)
    expected = [[0.4, 1 - 0.7**2], [1 - 0.7**2, 0.1], [0.2, 0.1]]
    torch.testing.assert_close(scores, torch.tensor(expected))


def test_a_box_has_one_label_and_a_likely_duplicate_a_low_score():
    scores = torch.tensor([[0.9, 0.8], [0.85, 0.8], [0.8, 0.7], [0.001, 0.3], [0.001, -1]])
    iou = torch.zeros(5, 5)
    iou[0, 1], iou[0, 2] = 0.9, 0.6
    given = scores, torch.tensor([[4, 6]] * 5), _ceilings(scores, iou, iou > 0.5)
    places, kept = soft_nms(*given, 0.01, 5)
    assert [divmod(place, 2) for place in places.tolist()] == [(0, 0), (3, 1), (2, 1)]
    assert kept.tolist() == pytest.approx([0.9, 0.3, 0.15], abs=1e-3)
    assert (soft_nms(*given, 0.01, 2)[0] // 2).tolist() == [0, 3]
    assert (soft_nms(*given, 0, 5)[0] // 2).tolist() == [0, 3, 2, 4]


@pytest.mark.parametrize("shape", [(1, 1), (5, 100), (37, 50), (48, 24)])
def test_a_photo_is_blank_if_the_means_of_its_cells_are_alike(shape):
    noise = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    cells = torch.nn.functional.adaptive_avg_pool2d(noise, 12).flatten(1)
    contrast = (cells.amax(1) - cells.amin(1)).max().clamp(min=1e-3)
    assert _is_blank(noise * 0.039 / contrast)
    assert _is_blank(noise * 0.041 / contrast) == (shape == (1, 1))


@pytest.mark.parametrize(("label", "shown"), [("wall", 1), ("desk", 1), ("zebra", 2)])
def test_overlapping_boxes_of_stuff_are_one_thing(label, shown):
    detector = sgg.load("open-vocab").pipeline.model.detector
    boxes = torch.tensor([[0, 0, 0.7, 1], [0.3, 0, 1, 1]])
    tokens = SimpleNamespace(boxes=boxes, embeddings=torch.eye(2))
    logits = torch.tensor([[0.8], [0.7]]).logit()
    found = Candidates(tokens, torch.zeros(2, 1, dtype=torch.long), logits, Overlaps.of(boxes))
    ids = torch.tensor([detector.setup.vocabulary.object_ids[label]])
    assert (detector._detections(found, ids, (100, 100))["scores"] > 0.25).sum() == shown


def test_nobody_both_sits_and_stands():
    head = AttributeHead(["sitting", "red", "standing", "blue"], 8, 0)
    scores = head.scores(torch.tensor([[0.5, 0.4, 0.6, 0.45, 0.7]]).logit())
    assert scores[0, 1:].tolist() == pytest.approx([0, 0.6, 0.45, 0.7])


def test_a_new_wording_starts_from_its_trained_predicate(trained, own_data, tmp_path):
    old = sgg.load(trained).vocabulary.predicates[-1]
    records = tiny.records(own_data)
    for relation in (relation for record in records for relation in record["relations"]):
        relation["predicate"] = f"is {old.upper()}"
    reworded = tiny.write_records(own_data.with_name("reworded.jsonl"), records)
    configs = {}
    for name, data in (("known", reworded), ("new", own_data)):
        assert main(fit_words(data, trained, tmp_path / name)) == 0
        configs[name] = yaml.safe_load((tmp_path / name / "config.yml").read_text())
    before, after = (
        tiny.saved(run)["model"]["head.classify.weight"][-1]
        for run in (trained, tmp_path / "known")
    )
    torch.testing.assert_close(after, before, atol=1e-3, rtol=0)
    # Only the head learns faster for predicates that it does not know.
    known, new = (configs[name]["SOLVER"]["BASE_LR"] for name in configs)
    assert new == pytest.approx(50 * known)
    factors = [config["MODEL"]["DETECTOR"]["OPTIONS"]["lr_factor"] for config in configs.values()]
    assert known * factors[0] == pytest.approx(new * factors[1])


def test_fit_learns_other_names_with_one_pass_a_photo(trained, own_data, tmp_path, passes, capsys):
    assert main(fit_words(own_data, trained, tmp_path / "run", steps=8)) == 0
    assert len(passes) == 11
    shown = capsys.readouterr().out
    assert "gain over untuned model" in shown and "gain over frequency table" in shown
    model = sgg.load(tmp_path / "run")
    assert "gadget" in model.vocabulary.objects and "person" not in model.vocabulary.objects
    assert model.vocabulary.attributes == ("even", "odd")
    assert {*model.predict(picture(), **EVERYTHING).predicates} == {"bolted to"}
    before, after = (tiny.saved(run)["model"] for run in (trained, tmp_path / "run"))
    assert torch.equal(
        before["detector.rescorer.references"], after["detector.rescorer.references"]
    )


def test_a_stopped_fit_resumes_bit_for_bit(trained, own_data, tmp_path):
    run = tmp_path / "run"
    assert main(fit_words(own_data, trained, run)) == 0
    whole = (run / "model_final.pth").rename(tmp_path / "whole.pth")
    (run / "model_0000004.pth").unlink()
    (run / "last_checkpoint").write_text(str(run / "model_0000002.pth"))
    assert main(fit_words(own_data, trained, run)) == 0
    assert tiny.same_weights(whole, run)


@pytest.mark.slow
def test_two_processes_fit_and_predict(trained, own_data, tmp_path):
    def run(*words):
        command = [sys.executable, *tiny.torchrun(), "-m", "sgg", *map(str, words)]
        subprocess.run(command, env=tiny.environment(), check=True, timeout=300)

    run(*fit_words(own_data, trained, tmp_path / "run"))
    out = tmp_path / "found.jsonl"
    run("predict", own_data, "--model", tmp_path / "run", "--min-score", 0, "--out", out)
    alone = sgg.load(tmp_path / "run").predict_many(sgg.read(own_data), min_score=0)
    assert [g.triplets(3) for g in sgg.read(out)] == [g.triplets(3) for g in alone]


def test_fit_refuses_another_kind_of_model(own_data, tmp_path, capsys):
    assert main(fit_words(own_data, "starter", tmp_path / "run")) == 2
    assert "takes open-vocab or a model that was fine-tuned from it" in capsys.readouterr().err


def test_a_cache_changes_no_result(trained, scenes, tmp_path, passes):
    def tested(name, *settings):
        data = ["DATASETS.TEST", str(scenes.with_name("photos.jsonl")), *settings]
        assert main(["test", "--model", str(trained), "--out", str(tmp_path / name), *data]) == 0
        return [
            content(g) for g in sgg.read(tmp_path / name / "inference/photos/predictions.jsonl")
        ]

    cache = ("CACHE.DIR", str(tmp_path / "cache"))
    assert tested("plain") == tested("filling", *cache) == tested("full", *cache)
    assert len(passes) == 2 * 11


def test_a_table_takes_it_in_every_protocol(trained, scenes, tmp_path):
    protocols = ["predcls", "sgcls", "sgdet"]
    experiment = {
        "settings": {"DATASETS.TEST": str(scenes.with_name("photos.jsonl")), **SMALL},
        "heads": [{"name": "Open", "checkpoints": dict.fromkeys(protocols, str(trained))}],
        "protocols": protocols,
    }
    (tmp_path / "table.yaml").write_text(json.dumps(experiment))
    assert main(["table", str(tmp_path / "table.yaml"), "--out", str(tmp_path / "out")]) == 0
    found = [json.loads(path.read_text()) for path in (tmp_path / "out").rglob("metrics.json")]
    assert sorted(scores["protocol"] for scores in found) == protocols
