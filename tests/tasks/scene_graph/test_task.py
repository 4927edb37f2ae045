"""What the detection and relation tasks check in their data and their detector."""

import json
import shutil

import pytest
import torch

from sgg.cli.main import main
from sgg.config.build.datasets import Datasets
from tests import tiny
from tests.tiny import HEAD


@pytest.mark.parametrize(("protocol", "status"), [("sgdet", 2), ("predcls", 0)])
def test_the_late_nms_threshold_is_fixed_in_sgdet_only(
    protocol, status, scenes, detector, tmp_path
):
    assert tiny.train(tmp_path, scenes, detector, protocol, {"SOLVER.MAX_ITER": 1}) == 0
    change = {"SOLVER.MAX_ITER": 2, "TEST.RELATION.LATER_NMS_PREDICTION_THRES": 0.9}
    assert tiny.train(tmp_path, scenes, detector, protocol, change) == status


@pytest.mark.parametrize(
    ("protocol", "lacking", "emptied"),
    [("predcls", "relations", ["relations"]), ("detector", "objects", ["objects", "relations"])],
)
def test_a_validation_set_with_nothing_to_score_is_refused_before_any_step(
    protocol, lacking, emptied, scenes, scene_records, tmp_path, capsys
):
    rows = [row | {key: [] for key in emptied} for row in scene_records[:2]]
    bare = str(tiny.write_records(tmp_path / "bare.jsonl", rows))
    layers = (scenes, protocol, {"SOLVER.MAX_ITER": 1, "SOLVER.VAL_PERIOD": 1})
    assert tiny.train(tmp_path / "run", *layers, {"DATASETS.VAL": bare}) == 2
    assert f"{bare}: has no {lacking}" in capsys.readouterr().err
    assert not list(tmp_path.glob("run/*.pth"))
    both = {"DATASETS.VAL": (bare, str(scenes["DATASETS.VAL"]))}
    assert tiny.train(tmp_path / "run", *layers, both) == 0
    assert (tmp_path / "run/model_best.pth").is_file()


def test_only_a_share_that_was_held_out_is_reported_as_one(scene_records, tmp_path, capsys):
    path = tiny.write_records(tmp_path / "x_held_out.jsonl", scene_records)
    layers = ("predcls", {"DATASETS.TRAIN": path, f"{HEAD}.PREDICTOR": "FrequencyPredictor"})
    assert tiny.train(tmp_path / "named", *layers, {"DATASETS.TEST": path}, test=True) == 0
    assert f"Ground truth: {path}." in capsys.readouterr().out
    assert tiny.train(tmp_path / "split", *layers, {"DATASETS.HOLD_OUT": 0.3}, test=True) == 0
    assert f"Ground truth: the held-out share of {path}." in capsys.readouterr().out


@pytest.mark.parametrize("protocol", tiny.PROTOCOLS)
def test_bare_images_and_bad_boxes_are_listed_and_trained_through(
    protocol, detector, scene_records, tmp_path, capsys
):
    first, second, third, fourth = rows = scene_records[:4]
    first |= {"objects": [], "relations": []}
    second |= {"objects": second["objects"][:1], "relations": []}
    third["objects"][0]["box"] = [20, 20, 20, 40]
    fourth["objects"][1]["box"] = [300, 20, 340, 40]
    path = tiny.write_records(tmp_path / "odd.jsonl", rows)
    data = {"DATASETS.TRAIN": path, "DATASETS.TEST": path, "SOLVER.IMS_PER_BATCH": 1}
    assert tiny.train(tmp_path / "run", detector, protocol, data, test=True) == 0
    said = capsys.readouterr().err
    assert all(
        f"image {row['id']}" in said.partition("Training ")[0] for row in (first, third, fourth)
    )
    assert "Skipped" not in said


def test_mistakes_in_the_data_come_together_before_any_step(scene_records, tmp_path, capsys):
    names = {"objects": sorted({o["label"] for row in scene_records for o in row["objects"]})}
    names["predicates"] = sorted(
        {r["predicate"] for row in scene_records for r in row["relations"]}
    )
    (tmp_path / "names.json").write_text(json.dumps(names))
    scene_records[2]["relations"][0]["predicate"] = "atop"
    scene_records[5]["relations"][1]["object"] = 40
    data = {"DATASETS.TRAIN": tiny.write_records(tmp_path / "t.jsonl", scene_records)}
    assert (
        tiny.train(
            tmp_path / "run", "predcls", data, {"DATASETS.VOCABULARY": tmp_path / "names.json"}
        )
        == 2
    )
    said = capsys.readouterr().err
    assert all(part in said for part in ("t.jsonl", "image 2", "'atop'", "image 5", "40")), said


def test_layer_sizes_follow_the_data(scene_records, tmp_path):
    rows = [json.loads(json.dumps(scene_records[0] | {"id": str(n)})) for n in range(20)]
    for n, row in enumerate(rows):
        for k, entry in enumerate(row["objects"]):
            entry["label"] = f"class {(10 * n + k) % 200}"
        for k, entry in enumerate(row["relations"]):
            entry["predicate"] = f"predicate {(5 * n + k) % 60}"
    data = {
        "DATASETS.TRAIN": tiny.write_records(tmp_path / "t.jsonl", rows),
        "DATASETS.HOLD_OUT": 0.2,
    }
    assert tiny.train(tmp_path / "run", "sgcls", data, {"SOLVER.MAX_ITER": 1}, test=True) == 0
    assert tiny.saved(tmp_path / "run")["model"]["head.frequency_bias.table"].shape == (201**2, 61)
    assert len(tiny.records(tmp_path / "run/inference/t_held_out/predictions.jsonl")) == 4


def test_the_frequency_baseline_opens_no_photo(scene_records, tmp_path):
    rows = [row | {"image": "absent.jpg"} for row in scene_records]
    path = tiny.write_records(tmp_path / "t.jsonl", rows)
    settings = {
        "DATASETS.TRAIN": path,
        "DATASETS.TEST": path,
        f"{HEAD}.PREDICTOR": "FrequencyPredictor",
    }
    assert tiny.train(tmp_path / "run", "predcls", settings, test=True) == 0
    assert json.loads((tmp_path / "run/inference/t/metrics.json").read_text())["R@100"] > 0.5


def test_a_retrained_detector_is_named(scenes, detector, tmp_path, capsys):
    own = shutil.copy(*detector.values(), tmp_path / "detector.pth")
    layers = (scenes, "sgcls", {"MODEL.PRETRAINED_DETECTOR_CKPT": own, "SOLVER.MAX_ITER": 1})
    for changed in (False, False, True):
        if changed:
            torch.save(tiny.saved(own) | {"training": {}}, own)
        assert tiny.train(tmp_path / "run", *layers) == 0
        assert ("has changed since this run began" in capsys.readouterr().err) == changed


def test_a_run_resumes_with_its_detector_moved_but_not_with_another(
    scenes, detector, sgcls_run, tmp_path, capsys
):
    ((key, path),) = detector.items()
    assert tiny.train(tmp_path / "run", scenes, detector, "sgcls", {"SOLVER.MAX_ITER": 1}) == 0
    later = {"SOLVER.MAX_ITER": 2, "INPUT.MIN_SIZE_TEST": 64}
    assert tiny.train(tmp_path / "run", scenes, "sgcls", later, {key: sgcls_run}) == 2
    assert f"{key} was" in capsys.readouterr().err
    moved = shutil.copy(path, tmp_path / "moved.pth")
    assert tiny.train(tmp_path / "run", scenes, "sgcls", later, {key: moved}) == 0


@pytest.mark.parametrize("share", [0.3, 0.5, 0.8])
def test_the_overlap_filter_does_not_change_what_is_held_out(share, recorded_data):
    settings = {"DATASETS.TRAIN": "VG_stanford_filtered_with_attribute_train", "DATASETS.TEST": ""}
    settings |= {"DATASETS.VG_VAL_IMAGES": 2, "DATASETS.HOLD_OUT": share}
    settings[f"{HEAD}.REQUIRE_BOX_OVERLAP"] = True
    whole, filtered = (Datasets(tiny.config(task, settings)) for task in ("predcls", "sgdet"))
    assert filtered.test[0].table.digest() == whole.test[0].table.digest()
    assert set(filtered.train[0].table.ids) == set(whole.train[0].table.ids) - {"1595"}


def test_a_mistyped_predicate_to_leave_out_is_named(scenes, tmp_path, capsys):
    settings = {"DATASETS.WITHOUT_PREDICATES": "next_to", f"{HEAD}.PREDICTOR": "FrequencyPredictor"}
    assert tiny.train(tmp_path, scenes, "predcls", settings) == 0
    assert "has no 'next_to'. Did you mean 'next to'?" in capsys.readouterr().err


def test_the_option_that_a_readers_error_names_works_in_training(scene_records, tmp_path, capsys):
    text = "\n".join(map(json.dumps, scene_records)).replace("circle", "cercle fermé")
    (tmp_path / "t.jsonl").write_text(text, encoding="cp1252")
    settings = {"DATASETS.TRAIN": tmp_path / "t.jsonl", f"{HEAD}.PREDICTOR": "FrequencyPredictor"}
    words = tiny.words("predcls", settings, {"OUTPUT_DIR": tmp_path})
    assert main(["train", *words]) == 2
    assert "--encoding" in capsys.readouterr().err
    assert main(["train", "--encoding", "cp1252", *words]) == 0
    assert "cercle fermé" in tiny.saved(tmp_path)["vocabulary"]["objects"]
