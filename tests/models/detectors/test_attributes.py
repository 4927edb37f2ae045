import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import sgg
from sgg.checkpoints.load_model import load_model
from sgg.cli.main import main
from sgg.config.build.model import build_model
from sgg.config.build.transforms import build_preprocessing
from sgg.data.samples import SampleMaker
from sgg.data.synthetic import VOCABULARY
from sgg.data.transforms import Augmentation
from sgg.models.detectors.faster_rcnn.attribute_head import AttributeLoss
from sgg.ops.permutation import seeded
from sgg.structures.errors import ConfigError, DataError
from sgg.structures.graph import SceneGraph
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import named_attributes
from sgg.visualize.drawing import Drawing
from sgg.visualize.text import listing
from tests import tiny
from tests.inference.stand_ins import EVERYTHING, picture, save_model
from tests.tiny import HEAD

ON = {"MODEL.ATTRIBUTE_ON": True}
NAMED = replace(VOCABULARY, attributes=("red", "old", "wet"))
TARGETS = torch.tensor([[0.0, 1, 1], [0, 0, 0]])
LOGITS = torch.tensor([[0.0, 1, -1], [2, 0, 0]])


def softplus(x):
    return math.log1p(math.exp(x))


def test_the_binary_loss_weights_the_attributes_that_a_box_has():
    terms = [softplus(0), 5 * softplus(-1), 5 * softplus(1), softplus(2), softplus(0), softplus(0)]
    loss = AttributeLoss(0.1, True, 5, 3)(LOGITS, TARGETS)
    assert float(loss) == pytest.approx(0.1 * sum(terms) / 6)


def test_the_softmax_loss_sends_plain_boxes_to_the_background():
    logs = LOGITS.log_softmax(1)
    expected = -(logs[0, 1:].mean() + logs[1, 0]) / 2
    assert float(AttributeLoss(2, False, 5, 3)(LOGITS, TARGETS)) == pytest.approx(2 * expected)


@pytest.mark.parametrize(("marked", "ratio", "plain"), [(2, 3, 6), (0, 3, 1), (2, None, 18)])
def test_boxes_without_attributes_are_sampled(marked, ratio, plain):
    targets = torch.zeros(20, 3)
    targets[:marked, 1] = 1
    rows = AttributeLoss(1, True, 5, ratio).sample(targets, seeded(0)).tolist()
    assert rows[:marked] == list(range(marked)) and len(set(rows[marked:])) == plain


def with_attributes(batch):
    marks = [torch.eye(4)[1 + truth.labels % 3] for truth in batch.annotations]
    return replace(batch, annotations=tuple(map(annotated, batch.annotations, marks)))


def annotated(truth, marks):
    return replace(truth, attributes=marks)


def test_the_attribute_head_learns_each_boxs_own():
    torch.manual_seed(0)
    true_boxes = {f"{HEAD}.ADD_GTBOX_TO_PROPOSAL_IN_TRAIN": True}
    detector = build_model(tiny.config("detector", ON, true_boxes), NAMED).detector
    batch = with_attributes(tiny.random_batch([0, 3]))
    optimiser = torch.optim.Adam(detector.attribute_head.parameters(), 0.02)
    for _ in range(40):
        optimiser.zero_grad()
        detector.losses(batch)["loss_attribute"].backward()
        optimiser.step()
    objects, _ = detector.eval().detect(batch, Protocol.SGCLS)
    assert (objects.attributes > 0.5).equal(batch.annotations[1].attributes.bool())

    objects, _ = detector.train().detect(batch, Protocol.SGDET)
    expected = torch.eye(4)[1 + objects.targets % 3] * (objects.targets > 0)[:, None]
    assert expected.any() and objects.attribute_targets.equal(expected)


def test_attributes_stay_with_their_boxes_when_one_is_dropped():
    boxes = np.array([[5, 5, 5, 9], [1, 1, 9, 9], [2, 2, 8, 8]], np.float32)
    graph = replace(
        SceneGraph.empty("a"),
        **{"width": 20, "height": 20, "boxes": boxes, "labels": np.array(["circle"] * 3, object)},
        attributes=(("red",), ("wet", "unheard of", "old"), ()),
    )
    maker = SampleMaker(NAMED, build_preprocessing(tiny.config()), needs_pixels=False)
    marks = maker.for_training(graph, Augmentation(), 0).annotation.attributes
    assert marks.tolist() == [[0, 0, 1, 1], [0, 0, 0, 0]]


def test_the_likely_ones_are_named_best_first():
    columns = named_attributes([[0.99, 0.6, 0.2, 0.8], [0.9, 0.1, 0.1, 0.5]], NAMED)
    assert columns == {"attributes": (("wet", "red"), ()), "attribute_scores": ((0.8, 0.6), ())}


def test_scores_survive_the_graph_file_and_are_shown(tmp_path):
    entry = {
        "label": "cup",
        "box": [1, 1, 9, 9],
        "attributes": ["<red>"],
        "attribute_scores": [0.7],
    }
    record = {"id": "a", "objects": [entry], "relations": []}
    source = sgg.read(tiny.write_records(tmp_path / "a.jsonl", [record]))
    assert [graph.to_dict() for graph in (*source, *source.table())] == [record] * 2
    (graph,) = source
    assert "&lt;red&gt;" in Drawing(graph).svg()
    assert "cup#1 is <red> (0.70)" in listing(graph, 10)
    entry["attribute_scores"] = [0.7, 0.1]
    with pytest.raises(DataError, match="object 0: has 1 attributes and 2 attribute_scores"):
        list(sgg.read(tiny.write_records(tmp_path / "b.jsonl", [record])))


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("attributes")
    assert tiny.train(folder / "detector", scenes, "detector", ON) == 0
    start = {"MODEL.PRETRAINED_DETECTOR_CKPT": folder / "detector", "SOLVER.MAX_ITER": 0}
    assert tiny.train(folder / "run", scenes, "sgdet", start, test=True) == 0
    return folder / "run"


def test_the_twins_start_as_the_detectors_heads(run):
    saved = tiny.saved(run)
    assert saved["vocabulary"]["attributes"] == ("northern", "western")
    tensors = saved["model"]
    for extractor in ("object_features", "union_features"):
        for mlp, head in (("mlp", "box_head"), ("attribute_mlp", "attribute_head")):
            source = tensors[f"detector.{head}.features.mlp.fc7.weight"]
            assert source.shape == (8, 16) and tensors[f"{extractor}.{mlp}.fc7.weight"].equal(
                source
            )


def test_a_model_with_attributes_names_them_on_the_related_objects(run):
    model, every = sgg.load(run), EVERYTHING | {"min_attribute_score": 0}
    found = model.predict(picture(), **every)
    best = model.predict(picture(), **every | {"max_objects": 2, "max_attributes": 1})
    assert len(found.boxes) > 2 and len(set(found.attribute_scores)) > 1
    assert best.attribute_scores == tuple(scores[:1] for scores in found.attribute_scores[:2])
    given = model.predict(picture(), found.boxes[:2], found.labels[:2], **every)
    assert [set(row) for row in given.attributes] == [{"northern", "western"}] * 2
    assert model.predict(picture(), **every, attributes=False).attributes is None
    tested = tiny.records(run / "inference/test/predictions.jsonl")[0]["objects"]
    assert tested and all("attribute_scores" in entry for entry in tested)


def test_they_reach_the_originals_custom_files(run, tmp_path):
    picture().save(tmp_path / "a.png")
    custom = ["TEST.CUSTUM_EVAL", "True", "TEST.CUSTUM_PATH", str(tmp_path / "a.png")]
    out = ["--out", str(tmp_path), "DETECTED_SGG_DIR", str(tmp_path)]
    assert main(["test", "--model", str(run), *out, *custom]) == 0
    scores = json.loads((tmp_path / "custom_prediction.json").read_text())["0"]
    (graph,) = sgg.read(tmp_path / "custom_prediction.json")
    likely = [sum(score > 0.5 for score in row[1:]) for row in scores["bbox_attribute_scores"]]
    assert likely and likely == [len(row) for row in graph.attributes]


def test_fine_tuning_keeps_attributes_by_name(run, scenes, tmp_path):
    text = scenes["DATASETS.TRAIN"].read_text().replace("northern", "young")
    (tmp_path / "new.jsonl").write_text(text)
    data = {
        "DATASETS.TRAIN": tmp_path / "new.jsonl",
        "DATASETS.IMAGES": scenes["DATASETS.TRAIN"].parent,
    }
    start = {"MODEL.WEIGHT": run, "SOLVER.MAX_ITER": 0}
    assert tiny.train(tmp_path / "new", scenes, data, "detector", start) == 0
    old, new = (tiny.saved(each)["model"] for each in (run, tmp_path / "new"))
    layer = "detector.attribute_head.classify.weight"
    assert new[layer][1].equal(old[layer][2]) and not new[layer][2].equal(old[layer][1])


@pytest.mark.parametrize("task", ["sgdet", "detector"])
@pytest.mark.parametrize("data_has_them", [False, True])
def test_a_run_without_attributes_takes_a_detector_with_them(
    task, data_has_them, run, scenes, tmp_path, capsys
):
    bare = {"DATASETS.TRAIN": tmp_path / "bare.jsonl"}
    graphs = sgg.read(scenes["DATASETS.TRAIN"])
    sgg.write(*bare.values(), (replace(graph, attributes=None) for graph in graphs))
    settings = {"MODEL.ATTRIBUTE_ON": False} if data_has_them else bare
    start = {"MODEL.WEIGHT": run.with_name("detector"), "SOLVER.MAX_ITER": 0}
    assert tiny.train(tmp_path / "new", scenes, settings, task, start) == 0
    assert "This run has none, so their layers are left out." in capsys.readouterr().err

    def detections(folder):
        detector = load_model(folder).model.cpu().detector
        with torch.no_grad():
            return detector.detect(tiny.random_batch([0]), Protocol.SGDET)[0]

    before, after = detections(run), detections(tmp_path / "new")
    assert len(before.boxes) and before.attributes is not None and after.attributes is None
    torch.testing.assert_close(after.logits, before.logits)
    torch.testing.assert_close(after.boxes_per_class, before.boxes_per_class)


def test_a_model_without_attributes_says_so(tmp_path, capsys):
    path = save_model(tmp_path / "model.pth", "sgdet")
    assert sgg.load(path).predict(picture()).attributes is None
    with pytest.raises(ConfigError, match="not trained to predict any"):
        sgg.load(path).predict(picture(), attributes=True)
    with pytest.raises(
        ConfigError, match=r"ATTRIBUTE_ON is set to True, but .* trained with False"
    ):
        sgg.load(path, settings=ON)
    picture().save(tmp_path / "a.png")
    assert main(["predict", str(tmp_path / "a.png"), "--model", str(path), "--attributes"]) == 2
    assert "not trained to predict any" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="has no attributes"):
        build_model(tiny.config("detector", ON), VOCABULARY)


def test_an_attribute_head_that_nothing_trained_is_never_read(scenes, tmp_path, capsys):
    assert tiny.train(tmp_path / "sgcls", scenes, "sgcls", ON) == 2
    assert "they need a trained detector" in capsys.readouterr().err
    assert tiny.train(tmp_path / "predcls", scenes, "predcls", ON) == 0
    model, given = sgg.load(tmp_path / "predcls"), (picture(), [[1, 1, 20, 20]], ["circle"])
    assert model.predict(*given).attributes is None
    with pytest.raises(ConfigError, match="not trained to predict any"):
        model.predict(*given, attributes=True)
