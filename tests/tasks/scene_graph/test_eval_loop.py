import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from sgg.checkpoints.file import FORMAT_VERSION
from sgg.cli.main import main
from sgg.tasks.scene_graph import eval_loop
from tests import tiny
from tests.tiny import HEAD

STORED = Path(__file__).with_name("stored")


def run_test(model, out, *layers):
    settings = {key: value for layer in layers for key, value in layer.items()}
    pairs = [str(word) for pair in settings.items() for word in pair]
    return main(["test", "--model", str(model), "--out", str(out), *pairs])


def metrics(folder):
    (path,) = folder.rglob("metrics.json")
    return json.loads(path.read_text())


@pytest.mark.parametrize("protocol", tiny.PROTOCOLS)
def test_the_logged_command_makes_the_metrics_again(protocol, sgcls_run, tmp_path, capsys):
    assert run_test(sgcls_run, tmp_path / "a b", tiny.PROTOCOLS[protocol]) == 0
    out, said = capsys.readouterr()
    assert ("Average Precision  (AP) @[ IoU=0.50 " in out) == (protocol == "detector")
    assert ("SGG eval:     R @ 20:" in out) == (protocol != "detector")
    (command,) = [line for line in said.splitlines() if line.startswith("sgg score")]
    assert main(shlex.split(command)[1:]) == 0
    assert json.loads(capsys.readouterr().out) == metrics(tmp_path)


def test_neither_batch_size_nor_order_changes_the_scores(sgcls_run, scene_records, tmp_path):
    for position, row in enumerate(scene_records):  # photos of three padded sizes
        row["width"] = (192, 192, 130, 70)[position % 4]
        photo = Image.open(row["image"]).crop((0, 0, row["width"], 160))
        row["image"] = str(tmp_path / f"{position}.png")
        photo.save(row["image"])
    results = []
    for name, size, rows in (("a", 1, scene_records[:7]), ("b", 4, scene_records[6::-1])):
        data = tiny.write_records(tmp_path / f"{name}.jsonl", rows)
        settings = {
            "DATASETS.TEST": data,
            "TEST.IMS_PER_BATCH": size,
            "DATALOADER.NUM_WORKERS": size // 4,
        }
        assert run_test(sgcls_run, tmp_path / name, settings, tiny.PROTOCOLS["predcls"]) == 0
        results.append(metrics(tmp_path / name))
    assert (
        results[0] == results[1]
        and results[0]["images"]["scored"] == 7
        and results[0]["ngR@100"] > 0
    )


def test_samples_that_wait_for_a_batch_hold_no_shared_memory(sgcls_run, tmp_path, monkeypatch):
    """Each shared tensor keeps a file open, and a GPU's window of samples is large."""
    shared, collate = [], eval_loop.collate_bytes

    def watched(samples, preprocessing):
        for sample in samples:
            shared.extend(t.is_shared() for t in (sample.pixels, sample.annotation.boxes))
        return collate(samples, preprocessing)

    monkeypatch.setattr(eval_loop, "collate_bytes", watched)
    assert run_test(sgcls_run, tmp_path, {"DATALOADER.NUM_WORKERS": 1}) == 0
    assert shared == [False] * 10


def test_a_copied_run_works_alone_and_only_the_output_folder_is_written(
    sgcls_run, tmp_path, capsys
):
    copy = shutil.copytree(sgcls_run, tmp_path / "copy")
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    assert run_test(copy, tmp_path / "plain") == 0
    assert f"Loaded {copy / 'model_final.pth'}" in capsys.readouterr().err
    assert metrics(tmp_path / "plain") == metrics(sgcls_run)
    assert run_test(copy, tmp_path / "tde", {f"{HEAD}.CAUSAL.EFFECT_TYPE": "TDE"}) == 0
    assert "effect TDE" in capsys.readouterr().out
    plain, tde = (
        next(tmp_path.glob(f"{n}/*/*/predictions.jsonl")).read_text() for n in ("plain", "tde")
    )
    assert plain != tde
    assert {path: path.stat().st_mtime_ns for path in copy.rglob("*")} == before


def test_a_named_checkpoint_outranks_the_one_in_the_output_folder(
    sgcls_run, scenes, tmp_path, capsys
):
    copy = shutil.copytree(sgcls_run, tmp_path / "copy")
    named = {"OUTPUT_DIR": copy, "MODEL.WEIGHT": sgcls_run / "model_best.pth"}
    assert main(["test", *tiny.words(scenes, "sgcls", named)]) == 0
    assert f"Loaded {sgcls_run / 'model_best.pth'}" in capsys.readouterr().err


def test_untrained_layers_are_never_tested(sgcls_run, scenes, detector, tmp_path, capsys):
    assert tiny.train(tmp_path / "predcls", scenes, "predcls", {"SOLVER.MAX_ITER": 1}) == 0
    for model, settings, said in [
        (tmp_path / "predcls", tiny.PROTOCOLS["sgcls"], "trained for predcls, and sgcls needs"),
        (
            sgcls_run,
            {f"{HEAD}.PREDICTOR": "MotifPredictor"},
            "PREDICTOR CausalAnalysisPredictor, not Motif",
        ),
        (sgcls_run, {"MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 1}, "was trained with 2"),
        (*detector.values(), {"MODEL.RELATION_ON": True}, "a detector and no relation head"),
        (tmp_path, {}, "holds no last_checkpoint"),
    ]:
        assert run_test(model, tmp_path / "out", settings) == 2
        assert said in capsys.readouterr().err


def test_test_data_is_matched_by_name(sgcls_run, scenes, scene_records, tmp_path, capsys):
    scene_records[3]["objects"][0]["label"] = "aardvark"  # which would shift every position
    data = {"DATASETS.TEST": tiny.write_records(tmp_path / "t.jsonl", scene_records)}
    assert run_test(sgcls_run, tmp_path / "a", data, tiny.PROTOCOLS["predcls"]) == 2
    assert "'aardvark' (image 3)" in capsys.readouterr().err
    assert run_test(sgcls_run, tmp_path / "b", data) == 0
    assert run_test(sgcls_run, tmp_path / "c", {"DATASETS.TO_TEST": "train"}) == 0
    first, second = (tiny.records(next(tmp_path.glob(f"{n}/*/*/predictions.jsonl"))) for n in "bc")
    assert [row["objects"] for row in first] == [row["objects"] for row in second]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_checkpoint_of_each_format_version_gives_what_it_gave(version, tmp_path):
    data = {f"DATASETS.{name}": STORED / "scene.jsonl" for name in ("TRAIN", "TEST")}
    settings = {f"{HEAD}.CAUSAL.EFFECT_TYPE": "TDE"}
    assert run_test(STORED / f"version_{version}.pth", tmp_path, data, settings) == 0
    (found,) = tiny.records(tmp_path / "inference/scene/predictions.jsonl")
    (expected,) = tiny.records(STORED / f"version_{version}.jsonl")
    for part in ("objects", "relations"):
        scores = [row["score"] for row in found[part][:20]]
        assert scores == pytest.approx([row["score"] for row in expected[part][:20]], abs=1e-5)
    assert [row["label"] for row in found["objects"]] == [
        row["label"] for row in expected["objects"]
    ]


def test_a_later_format_is_refused(sgcls_run, tmp_path, capsys):
    torch.save(tiny.saved(sgcls_run) | {"format_version": FORMAT_VERSION + 1}, tmp_path / "w.pth")
    assert run_test(tmp_path / "w.pth", tmp_path) == 2
    assert "Upgrade sgg" in capsys.readouterr().err


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_run_of_each_format_version_resumes(version, tmp_path):
    stored = tiny.saved(
        shutil.copy(STORED / f"version_{version}.pth", tmp_path / "model_final.pth")
    )
    steps = stored["training"]["progress"]["step"] + 1
    more = {
        "DATASETS.TRAIN": STORED / "scene.jsonl",
        "OUTPUT_DIR": tmp_path,
        "SOLVER.MAX_ITER": steps,
    }
    pairs = [str(word) for pair in (stored["config"] | more).items() for word in pair]
    assert main(["train", *pairs]) == 0
    assert [row["step"] for row in tiny.records(tmp_path / "metrics.jsonl")] == [steps]
