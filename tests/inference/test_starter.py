import json
from pathlib import Path

import matplotlib
import pytest
import torch
from PIL import Image

import sgg
from sgg.checkpoints.file import read_checkpoint
from sgg.checkpoints.resolve import SHIPPED_WEIGHTS
from sgg.cli.main import main
from sgg.config.load import make_config, read_config_file
from sgg.io.hub import STARTER_DETECTOR, hub_file
from sgg.models.backbones.resnet import ResNet
from sgg.models.features import words as open_words
from sgg.models.optimize import optimize_hub_detector
from sgg.structures.errors import DataError
from tests import tiny
from tests.inference.stand_ins import content, picture

SAMPLE_PHOTO = Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")
FRAME = picture(size=(400, 400))
RIDER = [[150, 40, 240, 260], [60, 140, 350, 390]]
ON_A_TABLE = [[180, 170, 220, 230], [20, 200, 380, 390]]


@pytest.fixture(scope="module")
def starter():
    return sgg.load("starter")


@pytest.fixture
def no_text_model(monkeypatch):
    monkeypatch.setattr(open_words, "encode_names", lambda *_: pytest.fail("it was loaded"))


def test_the_weights_are_small_and_those_of_the_shipped_config():
    assert SHIPPED_WEIGHTS["starter"].stat().st_size < 5_000_000
    checkpoint = read_checkpoint(SHIPPED_WEIGHTS["starter"])
    shipped = make_config(read_config_file("starter.yaml")).settings
    for key, value in checkpoint.settings.items():
        assert key == "DATASETS.HOLD_OUT" or value == shipped[key], key
    assert not {"to the left of", "to the right of"} & {*checkpoint.vocabulary.predicates}


@pytest.mark.parametrize(
    ("boxes", "labels", "predicates"),
    [
        (RIDER, ["man", "horse"], {"riding", "on", "riding on"}),
        (RIDER, ["person", "horse"], {"riding", "on", "riding on"}),
        (ON_A_TABLE, ["cup", "table"], {"on", "on top of"}),
        (ON_A_TABLE, ["cup", "dining table"], {"on", "on top of"}),
    ],
)
def test_the_detectors_names_work_like_gqas(starter, no_text_model, boxes, labels, predicates):
    ((subject, predicate, target),) = starter.predict(FRAME, boxes, labels).triplets(1)
    assert [subject, target] == labels and predicate in predicates


def test_a_shirt_belongs_to_the_man_whom_it_lies_on(starter):
    boxes = [[20, 40, 140, 390], [250, 40, 370, 390], [255, 110, 365, 240]]
    graph = starter.predict(FRAME, boxes, ["man", "man", "shirt"])
    assert graph.to_text(1) == "man#2 wearing shirt#3"
    related = dict(zip(map(tuple, graph.pairs.tolist()), graph.relation_scores, strict=True))
    assert related[1, 2] > 10 * related[0, 2]


def test_no_name_of_the_detector_needs_the_text_model(starter, no_text_model):
    classes = json.loads(hub_file(STARTER_DETECTOR, "config.json").read_text())["id2label"]
    labels = sorted({*classes.values()} - {"N/A"})
    assert starter.predict(FRAME, RIDER[:1] * len(labels), labels).labels.tolist() == labels


def test_a_new_label_works_whatever_was_seen_before(starter):
    labels = ["equestrian woman", "stallion"]
    assert not {*labels} & {*starter.vocabulary.objects}
    graph = starter.predict(FRAME, RIDER, labels)
    assert graph.triplets(1)[0][::2] == tuple(labels)
    other = sgg.load("starter")
    other.predict(FRAME, RIDER, ["a rather long name for a thing", "stallion"])
    assert content(other.predict(FRAME, RIDER, labels)) == content(graph)


def test_bfloat16_gives_the_same_graph_also_with_a_new_label(starter):
    halved = sgg.load("starter", settings={"DTYPE": "bfloat16"})
    for given in ((FRAME, RIDER, ["equestrian woman", "horse"]), (SAMPLE_PHOTO,)):
        exact, rounded = starter.predict(*given), halved.predict(*given)
        assert rounded.triplets(1) == exact.triplets(1)
        assert rounded.boxes == pytest.approx(exact.boxes, abs=3)
        assert rounded.relation_scores.tolist() != exact.relation_scores.tolist()


@torch.no_grad()
def test_tuning_leaves_detrs_outputs_as_they_are():
    from transformers import AutoModelForObjectDetection

    model = AutoModelForObjectDetection.from_pretrained(STARTER_DETECTOR)
    pixels = torch.randn(1, 3, 97, 130, generator=torch.Generator().manual_seed(0))
    own = model(pixels)
    optimize_hub_detector(model, torch.float32)
    assert any(isinstance(part, ResNet) for part in model.modules())
    for name, tuned in model.eval()(pixels).items():
        torch.testing.assert_close(tuned, own[name], atol=1e-3, rtol=0)


def test_it_cannot_name_boxes(starter):
    with pytest.raises(DataError, match="not trained to classify boxes"):
        starter.predict(FRAME, RIDER)


def riders(path, count):
    objects = [{"label": n, "box": box} for n, box in zip(["man", "horse"], RIDER, strict=True)]
    relations = [
        {"subject": 0, "predicate": "riding", "object": 1},
        {"subject": 1, "predicate": "to the left of", "object": 0},
    ]
    scene = {"image": "missing.jpg", "width": 400, "height": 400}
    scene |= {"objects": objects, "relations": relations}
    return str(tiny.write_records(path, [{"id": str(n)} | scene for n in range(count)]))


def test_given_boxes_need_no_photo_and_no_download(tmp_path, monkeypatch, no_text_model, capsys):
    monkeypatch.setattr(Image, "open", lambda *_, **__: pytest.fail("a photo was opened"))
    monkeypatch.setattr(
        "sgg.inference.torch_loading.load_hub_detector", lambda *_, **__: pytest.fail("DETR")
    )
    assert (
        main(["predict", "--model", "starter", "--boxes", riders(tmp_path / "boxes.jsonl", 2)]) == 0
    )
    assert [len(json.loads(n)["relations"]) for n in capsys.readouterr().out.splitlines()] == [2, 2]


def test_the_config_trains_on_any_graph_file_without_left_and_right(tmp_path):
    data, run = riders(tmp_path / "graphs.jsonl", 40), str(tmp_path / "run")
    settings = ["DATASETS.TRAIN", data, "OUTPUT_DIR", run, "SOLVER.MAX_ITER", "3"]
    assert main(["train", "--skip-test", "--config-file", "starter.yaml", *settings]) == 0
    graph = sgg.load(run).predict(FRAME, RIDER, ["person", "zebra"])
    assert {*graph.predicates} == {"riding"}


def test_sgg_test_takes_it_by_name_with_labels_that_it_never_saw(tmp_path):
    path = tmp_path / "graphs.jsonl"
    riders(path, 2)
    path.write_text(path.read_text().replace("horse", "young mare"))
    words = ["test", "--model", "starter", "--out", str(tmp_path), "DATASETS.TEST", str(path)]
    assert main(words) == 0
    assert json.loads((tmp_path / "inference/graphs/metrics.json").read_text())["ngR@20"] == 1


def test_it_finds_a_person_wearing_a_tie(starter):
    assert starter.predict(SAMPLE_PHOTO).to_text(1) == "person#1 wearing tie#2"
