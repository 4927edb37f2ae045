"""What users do from start to end, across commands."""

import json
import re
import shutil
import socket
from pathlib import Path

import pytest
import torch
from PIL import Image

import sgg
from sgg.cli.main import main
from sgg.plugins import HEADS
from tests import manual, tiny
from tests.inference.stand_ins import content, picture, save_model
from tests.tiny import HEAD, ROOT


def run_test(model, out, settings):
    pairs = [str(word) for pair in settings.items() for word in pair]
    assert main(["test", "--model", str(model), "--out", str(out), *pairs]) == 0
    (folder,) = Path(out, "inference").iterdir()
    return json.loads((folder / "metrics.json").read_text()), folder


@pytest.mark.parametrize(("language", "name"), [("json", "mine.jsonl"), ("csv", "mine.csv")])
def test_the_manuals_handwritten_example_trains_tests_and_predicts(
    language, name, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    picture(0, (640, 480)).save("photos/kitchen.jpg")
    picture(1, (360, 600)).save("photos/yard.jpg")
    _, example = manual.blocks(ROOT / "docs/formats.md", language)[0]
    Path(name).write_text(example, encoding="utf-8")

    data = {"DATASETS.TRAIN": name, "DATASETS.VAL": "", "DATASETS.TEST": name}
    assert tiny.train("detector", data, "detector") == 0
    assert tiny.train("run", data, "sgdet", {"MODEL.PRETRAINED_DETECTOR_CKPT": "detector"}) == 0
    scores, _ = run_test("run", "test", tiny.PROTOCOLS["predcls"])
    assert scores["R@20"] == 1 and scores["true_relations"] == {"on": 1}
    assert main(["predict", "photos", "--model", "run", "--out", "graphs.jsonl"]) == 0
    kitchen, yard = sgg.read("graphs.jsonl")
    assert (kitchen.width, yard.width) == (640, 360)
    assert {*kitchen.labels} <= {"cup", "dog", "table"} and {*kitchen.predicates} == {"on"}


def test_a_run_predicts_with_its_data_its_detector_and_the_network_gone(
    scene_records, detector, tmp_path, monkeypatch
):
    home = tmp_path / "home"
    home.mkdir()
    (home / "glove.6B.4d.txt").write_text("circle 1 2 3 4\n")
    settings = {
        "DATASETS.TRAIN": tiny.write_records(home / "train.jsonl", scene_records),
        "MODEL.PRETRAINED_DETECTOR_CKPT": shutil.copy(*detector.values(), home),
        "GLOVE_DIR": home,
        f"{HEAD}.TEXT_MODEL": "nobody/nothing",
    }
    assert tiny.train(home / "run", "sgdet", settings) == 0
    expected = content(sgg.load(home / "run").predict(picture()))
    copy = shutil.copytree(home / "run", tmp_path / "copy")
    shutil.rmtree(home)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    assert content(sgg.load(copy).predict(picture())) == expected and expected["relations"]


def test_a_run_repeats_from_its_folder_in_another_working_directory(
    scene_records, detector, tmp_path, monkeypatch
):
    (first := tmp_path / "first").mkdir()
    monkeypatch.chdir(first)
    Path("glove.6B.4d.txt").write_text("circle 1 2 3 4\n")
    relative = {
        "DATASETS.TRAIN": tiny.write_records("train.jsonl", scene_records),
        "MODEL.PRETRAINED_DETECTOR_CKPT": shutil.copy(*detector.values(), "detector.pth"),
    }
    assert tiny.train("run", "sgcls", relative, {"SEED": 7}) == 0
    monkeypatch.chdir(tmp_path)
    again = ["--skip-test", "--config-file", "first/run/config.yml", "OUTPUT_DIR", "again"]
    assert main(["train", *again]) == 0
    assert tiny.same_weights("again", "first/run")


def relabelled(records, classes):
    """Return copies of a scene, over whose objects `classes` go round."""
    scene, labels = records[0], iter(classes * 30)
    return [
        scene | {"id": str(n), "objects": [o | {"label": next(labels)} for o in scene["objects"]]}
        for n in range(15)
    ]


def test_fine_tuning_from_150_classes_to_23(scene_records, tmp_path, capsys):
    many = [f"old {n}" for n in range(150)]
    few = [*many[140:], *(f"new {n}" for n in range(13))]
    for name, classes, start in (("many", many, ""), ("few", few, tmp_path / "many")):
        data = tiny.write_records(tmp_path / f"{name}.jsonl", relabelled(scene_records, classes))
        settings = {"DATASETS.TRAIN": data, "MODEL.WEIGHT": start, "SOLVER.MAX_ITER": 0}
        assert tiny.train(tmp_path / name, "sgcls", settings, {"SEED": len(classes)}) == 0
    assert "Labels that keep the checkpoint's weights, by name: 10 of 23" in capsys.readouterr().err
    old, new = (tiny.saved(tmp_path / name) for name in ("many", "few"))
    for name in many[140:]:
        before, after = (
            each["model"]["head.context.embed_label.weight"][
                1 + each["vocabulary"]["objects"].index(name)
            ]
            for each in (old, new)
        )
        assert torch.equal(before, after)
    assert len(new["model"]["head.frequency_bias.table"]) == 24**2


def test_the_order_of_a_validation_files_classes_changes_no_score(scenes, scene_records, tmp_path):
    known, found = sgg.read(scenes["DATASETS.TRAIN"]).table().vocabulary, []
    for name, step in (("same", 1), ("reversed", -1)):
        names = {"objects": known.objects[::step], "predicates": known.predicates[::step]}
        (tmp_path / f"{name}.vocabulary.json").write_text(json.dumps(names))
        data = {"DATASETS.VAL": tiny.write_records(tmp_path / f"{name}.jsonl", scene_records[:3])}
        assert sgg.read(*data.values()).vocabulary.objects == names["objects"]
        assert tiny.train(tmp_path / name, scenes, "predcls", data, {"SOLVER.VAL_PERIOD": 4}) == 0
        found.append(tiny.records(tmp_path / name / "metrics.jsonl")[-1]["R@100"])
    assert found[0] == found[1] > 0


@pytest.mark.parametrize("protocol", ["predcls", "sgcls", "sgdet"])
def test_an_images_graph_depends_on_no_batch_and_no_order(
    protocol, sgcls_run, scene_records, tmp_path
):
    rows = scene_records[:7]
    for row, width in zip(rows, (192, 192, 192, 130, 130, 70, 192), strict=True):
        photo = Image.open(row["image"]).crop((0, 0, width, 160))
        row |= {"width": width, "image": str(tmp_path / f"{row['id']}.png")}
        photo.save(row["image"])

    def tested(name, size, records):
        data = tiny.write_records(tmp_path / f"{name}.jsonl", records)
        settings = {"DATASETS.TEST": data, "TEST.IMS_PER_BATCH": size} | tiny.PROTOCOLS[protocol]
        scores, folder = run_test(sgcls_run, tmp_path / name, settings)
        return scores, sorted(sgg.read(folder / "predictions.jsonl"), key=lambda graph: graph.id)

    (scores, alone), (_, again) = tested("alone", 1, rows), tested("again", 1, rows)
    assert [*map(content, alone)] == [*map(content, again)]
    other_scores, batched = tested("batched", 4, rows[::-1])
    assert [graph.id for graph in batched] == [row["id"] for row in rows]
    assert other_scores["images"] == scores["images"] and scores["images"]["scored"] == 7
    assert other_scores["ngR@100"] == scores["ngR@100"]
    for one, other in zip(alone, batched, strict=True):
        assert one.labels.tolist() == other.labels.tolist() and len(one.pairs)
        assert one.boxes == pytest.approx(other.boxes, abs=1e-3)
        assert one.triplet_scores()[:50] == pytest.approx(other.triplet_scores()[:50], abs=1e-5)


def couple(image_id, *predicates):
    objects = [{"label": "man", "box": [0, 0, 40, 40]}, {"label": "horse", "box": [50, 0, 90, 40]}]
    relations = [{"subject": 0, "predicate": name, "object": 1} for name in predicates]
    record = {"id": str(image_id), "width": 99, "height": 50}
    return record | {"objects": objects, "relations": relations}


def test_the_unseen_triplets_are_those_that_training_lacks(tmp_path, capsys):
    train = tiny.write_records(tmp_path / "train.jsonl", [couple(0, "on"), couple(1, "near")])
    rows = [couple(2, "on", "feeding"), couple(3, "riding"), couple(4, "riding")]
    settings = {"DATASETS.TRAIN": train, f"{HEAD}.PREDICTOR": "FrequencyPredictor"}
    settings |= {"DATASETS.TEST": tiny.write_records(tmp_path / "test.jsonl", rows)}
    assert tiny.train(tmp_path / "run", "predcls", settings, test=True) == 0
    listed = (tmp_path / "run/inference/test/zero_shot.csv").read_text().splitlines()
    assert listed[1:] == ["man,feeding,horse", "man,riding,horse"]
    assert "derived" in capsys.readouterr().out
    scores, _ = run_test(tmp_path / "run", tmp_path / "seen", {"DATASETS.TEST": train})
    assert "zR@20" not in scores and "zero-shot recall is not available" in capsys.readouterr().out


def test_a_report_names_its_split_its_images_and_its_units(tmp_path, capsys):
    rows = [couple(n, *["on"] * (n < 8)) for n in range(10)]
    tiny.write_records(tmp_path / "test.jsonl", rows)
    tiny.write_records(tmp_path / "train.jsonl", [couple("other", "on")])
    for given, recall in ((rows, "100.00"), (rows[1:], "87.50")):
        found = tiny.write_records(tmp_path / "found.jsonl", given)
        words = ["score", str(tmp_path), str(found), "--split", "test", "--protocol", "predcls"]
        assert main(words) == 0
        report = capsys.readouterr().out
        assert re.search(rf"^R@20\S* +{recall}", report, re.MULTILINE), report
        assert "8 scored, 2 left out of the recalls for having no relation" in report
        for said in ("split test", "predcls", "K=20", "in percent", "with the graph constraint"):
            assert said in report, report


def test_saving_the_predictions_is_optional(sgcls_run, tmp_path):
    expected, folder = run_test(sgcls_run, tmp_path, {})
    scores, _ = run_test(sgcls_run, tmp_path, {"TEST.SAVE_PREDICTIONS": False})
    assert scores == expected and not (folder / "predictions.jsonl").exists()


@pytest.mark.parametrize("head", sorted({*HEADS} - {"LabelGeometryPredictor"}))
def test_with_one_detection_or_none_all_relations_are_missed(head, scene_records, tmp_path):
    model = save_model(tmp_path / "model.pth", "sgdet", {f"{HEAD}.PREDICTOR": head})
    found = []
    for count, row in enumerate(scene_records[:3]):  # two objects have under 100 triplets
        ends = [row["objects"][row["relations"][0][end]] for end in ("subject", "object")]
        found.append(row | {"objects": ends[:count], "relations": []})
    settings = {"DATASETS.DETECTIONS": tiny.write_records(tmp_path / "found.jsonl", found)}
    settings["TEST.RELATION.REQUIRE_OVERLAP"] = False

    def tested(name, rows):
        data = {"DATASETS.TEST": tiny.write_records(tmp_path / f"{name}.jsonl", rows)}
        scores, folder = run_test(model, tmp_path / name, settings | data)
        return scores, list(sgg.read(folder / "predictions.jsonl"))

    scores, (none, one, normal) = tested("batch", scene_records[:3])
    alone_scores, (alone,) = tested("alone", scene_records[2:3])
    assert [(len(graph.boxes), len(graph.pairs)) for graph in (none, one)] == [(0, 0), (1, 0)]
    assert normal.triplet_scores() == pytest.approx(alone.triplet_scores(), abs=1e-5)
    assert scores["images"]["scored"] == 3 and alone_scores["ngR@100"] > 0
    assert scores["ngR@100"] == pytest.approx(alone_scores["ngR@100"] / 3)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (
            {f"{HEAD}.PREDICTOR": "MotifPredictor", f"{HEAD}.CAUSAL.EFFECT_TYPE": "TDE"},
            "EFFECT_TYPE is TDE.*CausalAnalysisPredictor",
        ),
        ({f"{HEAD}.CAUSAL.EFFECT_TYPE": "TED"}, "'TED'.*none, TDE, NIE, TE"),
        ({f"{HEAD}.CAUSAL.EFECT_TYPE": "TDE"}, "EFECT_TYPE is not a setting.*EFFECT_TYPE"),
        ({f"{HEAD}.DEBIAS.METHOD": "reweigting"}, "'reweigting'.*resampling"),
    ],
)
def test_a_method_that_cannot_be_had_is_refused_before_any_data(settings, said, tmp_path, capsys):
    absent = {"DATASETS.TRAIN": tmp_path / "absent.jsonl"}
    assert tiny.train(tmp_path / "run", "sgcls", absent, settings) == 2
    assert re.search(said, capsys.readouterr().err) and not (tmp_path / "run").exists()
