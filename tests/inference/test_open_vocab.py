"""The shipped default model, with the real OWL-ViT on the one real photo at hand."""

import json
import logging
from dataclasses import replace
from pathlib import Path

import h5py
import matplotlib
import numpy as np
import pytest
from huggingface_hub import constants
from PIL import Image

import sgg
from sgg.checkpoints.file import read_checkpoint
from sgg.checkpoints.resolve import SHIPPED_WEIGHTS
from sgg.cli.demo import draw_sample_photo
from sgg.cli.main import main
from sgg.config.load import make_config, read_config_file
from sgg.inference import torch_loading
from sgg.io import hub
from sgg.models.detectors.owl_vit import OwlViT
from sgg.structures.boxes import iou
from sgg.structures.errors import CheckpointError, ConfigError
from sgg.visualize.text import LISTED, listing
from tests.inference.stand_ins import content
from tests.inference.test_starter import FRAME, RIDER, no_text_model, riders  # noqa: F401

PHOTO = Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")
PERSON, HAT = [0, 20, 511, 599], [150, 20, 370, 170]
EVERYTHING = {"min_score": 0, "min_object_score": 0}
PEOPLE = {"man", "woman", "person", "lady"}


@pytest.fixture(scope="module", autouse=True)
def one_pass_a_photo():
    """OWL-ViT runs once for each distinct photo of this file, as a pass takes seconds."""
    maps, run = {}, OwlViT.feature_map

    def remembered(self, photo):
        key = photo.numpy().tobytes()
        if key not in maps:
            maps[key] = run(self, photo)
        return maps[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OwlViT, "feature_map", remembered)
        yield


@pytest.fixture(scope="module")
def model():
    return sgg.load("open-vocab")


@pytest.fixture
def no_download(monkeypatch, no_text_model):  # noqa: F811
    monkeypatch.setattr(hub, "snapshot", lambda *_, **__: pytest.fail("the hub was asked"))
    monkeypatch.setattr(torch_loading, "whole_copy", lambda _: None)


def test_the_weights_are_small_and_know_everyday_labels():
    assert SHIPPED_WEIGHTS["open-vocab"].stat().st_size < 15_000_000
    stored = make_config(read_checkpoint(SHIPPED_WEIGHTS["open-vocab"]).settings)
    recipe = make_config(read_config_file("open_vocab.yaml"))
    assert stored.PREDICT == recipe.PREDICT
    assert stored.MODEL.ROI_RELATION_HEAD == recipe.MODEL.ROI_RELATION_HEAD
    coco = json.loads(hub.hub_file(hub.STARTER_DETECTOR, "config.json").read_text())["id2label"]
    names = {*stored.MODEL.DETECTOR.OPTIONS.names}
    assert len(names) >= 500 and names >= {*coco.values()} - {"N/A"} | {"shirt", "tree", "street"}


def test_the_default_graph_is_true_short_and_the_same_everywhere(model, no_text_model):  # noqa: F811
    graph = model.predict(PHOTO)
    assert content(sgg.load().predict(PHOTO)) == content(graph)
    assert any(
        s in PEOPLE and (p, o) in {("wearing", "hat"), ("wearing", "cap")}
        for s, p, o in graph.triplets()
    )
    assert sum(label in PEOPLE for label in graph.labels) == 1
    listed = [line.split(maxsplit=1)[1] for line in listing(graph, LISTED).splitlines()[1:]]
    assert listed[: len(graph.pairs)] == graph.to_text().splitlines() and len(graph.pairs) <= LISTED


def test_zero_thresholds_keep_the_rest_with_one_label_a_box_and_one_direction(model):
    usual, whole = model.predict(PHOTO), model.predict(PHOTO, **EVERYTHING)
    assert len(whole.pairs) == 100 and len(whole.boxes) > 2 * len(usual.boxes)
    assert {*usual.to_text().splitlines()} < {*whole.to_text().splitlines()}
    assert np.triu(iou(whole.boxes[:, None], whole.boxes), 1).max() < 0.85
    pairs = {*map(tuple, whole.pairs.tolist())}
    assert not any(pair[::-1] in pairs for pair in pairs)


@pytest.mark.parametrize(("colour", "noise"), [(255, 0), (0, 0), ((80, 130, 200), 50)])
def test_a_photo_with_nothing_in_it_gives_an_empty_graph(model, colour, noise):
    pixels = np.random.default_rng(0).integers(0, noise + 1, (240, 320, 3)) + colour
    graph = model.predict(Image.fromarray(pixels.astype(np.uint8)))
    assert (len(graph.boxes), len(graph.pairs)) == (0, 0)


def test_only_the_users_words_are_written_in_their_spelling(tmp_path, caplog):
    (tmp_path / "names.txt").write_bytes("\ufeffPerson\r\n\r\n naval cap \r\nNecktie".encode())
    with caplog.at_level(logging.WARNING):
        model = sgg.load(names=f"@{tmp_path / 'names.txt'}", predicates=["Has_On", "ride"])
    assert "'Has_On' (as 'wearing')" in caplog.text and "'ride'" not in caplog.text
    assert model.vocabulary.objects == ("Person", "naval cap", "Necktie")
    assert ("Person", "Has_On", "naval cap") in model.predict(PHOTO).triplets()
    whole = model.predict(PHOTO, **EVERYTHING)
    assert {*whole.labels} <= {*model.vocabulary.objects} and {*whole.predicates} <= {
        "Has_On",
        "ride",
    }


def test_a_name_that_is_not_in_the_photo_is_not_found():
    assert not len(sgg.load(names=["dog", "forklift"]).predict(PHOTO).boxes)


def test_every_predicate_of_a_pair_has_its_score(model):
    graph = model.predict(PHOTO)
    scores = model.predicate_scores(graph, *graph.pairs[0])
    assert {*scores} == {*model.vocabulary.predicates} and sum(scores.values()) <= 1
    assert next(iter(scores.items())) == (
        graph.predicates[0],
        pytest.approx(graph.relation_scores[0], abs=0.005),
    )
    with pytest.raises(ConfigError, match="two different rows"):
        model.predicate_scores(graph, 0, len(graph.boxes))


def test_boxes_without_labels_are_named_and_described(model):
    graph = model.predict(PHOTO, [HAT, PERSON], [None, "admiral"], scores=[1, 0.5])
    assert graph.labels[0] in {"hat", "cap"} and graph.labels[1] == "admiral"
    assert graph.boxes.tolist() == [HAT, PERSON] and graph.object_scores[1] == 0.5
    assert 0.3 < graph.object_scores[0] < 1
    suit = model.predict(PHOTO, [[0, 330, 511, 599]], ["jacket"], attributes=True)
    assert suit.attributes[0][0] == "black"


def test_labelled_boxes_need_no_photo_and_no_download(tmp_path, no_download, capsys):
    assert main(["predict", "--boxes", riders(tmp_path / "boxes.jsonl", 1)]) == 0
    out, said = capsys.readouterr()
    assert "open-vocab on" in said
    assert json.loads(out)["relations"][0]["predicate"] in {"riding", "on", "riding on"}


def test_features_have_owl_vits_embeddings(tmp_path):
    out, features = tmp_path / "graphs.jsonl", tmp_path / "features.h5"
    assert main(["predict", str(PHOTO), "--out", str(out), "--features", str(features)]) == 0
    (graph,) = sgg.read(out)
    with h5py.File(features) as file:
        rows = {name: table[()] for name, table in file[graph.id].items()}
    assert len(rows["objects"]) == len(graph.boxes) and len(rows["relations"]) == len(graph.pairs)
    assert rows["embeddings"].shape == (len(graph.boxes), 512)
    assert np.linalg.norm(rows["embeddings"], axis=1) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("first", "second"),
    [(["--predicates", "on"], []), ([], ["--names", "man"]), ([], ["--max-parts", "1"])],
)
def test_a_run_with_other_words_is_not_resumed(tmp_path, capsys, first, second):
    command = ["predict", "--boxes", riders(tmp_path / "b.jsonl", 2), "--out", str(tmp_path / "o")]
    assert main([*command, *first]) == 0 and main([*command, *first]) == 0
    assert main([*command, *second]) == 2 and "what differs" in capsys.readouterr().err


@pytest.mark.parametrize("output", ["--out", "--features"])
def test_a_run_of_the_starter_resumes_with_it(tmp_path, capsys, output):
    command = ["predict", "--boxes", riders(tmp_path / "b.jsonl", 2), output, str(tmp_path / "o")]
    assert main([*command, "--model", "starter"]) == 0
    capsys.readouterr()
    assert main(command) == 0 and "open-vocab on" not in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 0 and "open-vocab on" in capsys.readouterr().err
    assert main(command) == 0 and "open-vocab on" in capsys.readouterr().err


def test_another_detector_keeps_the_starters_head():
    def detector(photo):
        return RIDER, ["man", "horse"]

    usual, starter = (sgg.load(*name, detector=detector) for name in ([], ["starter"]))
    assert content(usual.predict(FRAME)) == content(starter.predict(FRAME))
    assert len(sgg.load("open-vocab", detector=detector).predict(FRAME).pairs) == 1


def test_offline_with_only_the_starters_files_it_is_the_starter(tmp_path, monkeypatch, caplog):
    hub.cached_snapshot(hub.STARTER_DETECTOR)
    name = f"models--{hub.STARTER_DETECTOR.replace('/', '--')}"
    (tmp_path / name).symlink_to(Path(constants.HF_HUB_CACHE, name))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert torch_loading.default_model() == "open-vocab" and not caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ("person", "wearing", "tie") in sgg.load().predict(PHOTO).triplets()
    assert "sgg fetch open-vocab" in caplog.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--names", "man", "a very " * 9 + "long name"], "reads at most 14"),
        (["--names", "Man", "horse", "man"], "differs only in case from 'Man'"),
        (["--names", "traffic light", "traffic_light"], "both 'traffic light'"),
        (["--names", "@empty.txt"], "empty.txt: is empty"),
        (["--names", "@missing.txt"], "missing.txt: cannot be read"),
        (["--names", " "], "is not a word"),
        (["--predicates", "on", "@twice.txt"], "twice.txt, line 2: 'ON' differs only in case"),
        (["--predicates", "next to " * 20], "the limit is 100"),
    ],
)
def test_bad_words_are_refused_before_a_photo_is_read(
    tmp_path, monkeypatch, capsys, words, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Image, "open", lambda *_, **__: pytest.fail("a photo was opened"))
    Path("empty.txt").write_text("\n \n")
    Path("twice.txt").write_text("near\nON\n")
    assert main(["predict", str(PHOTO), *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("keyword", ["names", "predicates"])
def test_an_empty_list_is_refused_in_python(keyword):
    with pytest.raises(ConfigError, match="is empty"):
        sgg.load(**{keyword: []})


@pytest.mark.parametrize("protocol", ["sgdet", "sgcls", "predcls"])
def test_sgg_test_uses_the_names_of_the_data(tmp_path, model, protocol):
    truth = model.predict(PHOTO, [PERSON, HAT], ["person", "naval cap"], top=1)
    assert truth.triplets() == [("person", "wearing", "naval cap")]
    sgg.write(tmp_path / "truth.jsonl", [replace(truth, relation_scores=None)])
    words = ["test", "--model", "open-vocab", "--out", str(tmp_path), "DATALOADER.NUM_WORKERS", "0"]
    words += ["DATASETS.TEST", str(tmp_path / "truth.jsonl")]
    words += ["MODEL.ROI_RELATION_HEAD.USE_GT_BOX", str(protocol != "sgdet")]
    words += ["MODEL.ROI_RELATION_HEAD.USE_GT_OBJECT_LABEL", str(protocol == "predcls")]
    assert main(words) == 0
    scores = json.loads((tmp_path / "inference/truth/metrics.json").read_text())
    assert (scores["protocol"], scores["R@20"]) == (protocol, 1)


def test_the_help_gives_the_thresholds_that_act(model, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")  # a line may break at a hyphen
    with pytest.raises(SystemExit):
        main(["predict", "--help"])
    shown, usual = " ".join(capsys.readouterr().out.split()), model.pipeline.thresholds
    assert f"of a triplet (default: {usual.min_score} for open-vocab" in shown
    assert f"of a detection (default: {usual.min_object_score} for open-vocab" in shown


def test_the_demos_photo_is_drawn(tmp_path, capsys):
    with Image.open(draw_sample_photo(tmp_path)) as drawing:
        assert drawing.width > drawing.height
    listed = capsys.readouterr().out
    assert " wearing " in listed.splitlines()[1] and "public domain" in listed


def test_the_demos_photo_says_when_there_is_no_network(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"owlvit-base-patch32.*network"):
        draw_sample_photo(tmp_path)
