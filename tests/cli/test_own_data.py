"""The tutorial's commands, on drawn scenes that come as a Label Studio export."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import sgg
from sgg.cli.main import main
from sgg.config.load import make_config, read_config_file
from sgg.data.synthetic import SIZE, draw_scene
from sgg.tasks.scene_graph.fit import scaled_schedule, scaled_sizes
from tests.tiny import ROOT

PAGE = (ROOT / "docs/own-data.md").read_text(encoding="utf-8")
COMMANDS = [shlex.split(line)[1:] for line in re.findall(r"^sgg .*", PAGE, re.MULTILINE)]
QUICK = [
    "--epochs",
    "1",
    "--set",
    "INPUT.MAX_SIZE_TRAIN",
    "64",
    "--set",
    "INPUT.MAX_SIZE_TEST",
    "64",
]


def as_task(graph):
    regions = []
    for row, (box, label) in enumerate(zip(graph.boxes, graph.labels, strict=True)):
        x1, y1, x2, y2 = (100 * box / np.tile(SIZE, 2)).tolist()
        value = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rectanglelabels": [label]}
        size = {"original_width": SIZE[0], "original_height": SIZE[1]}
        regions.append({"id": f"r{row}", "type": "rectanglelabels", "value": value, **size})
    for (first, second), predicate in zip(graph.pairs, graph.predicates, strict=True):
        ends = {"from_id": f"r{first}", "to_id": f"r{second}", "direction": "right"}
        regions.append({"type": "relation", "labels": [predicate], **ends})
    upload = f"/data/upload/1/3f2a9c1e-{graph.image.name}"
    return {"id": int(graph.id), "data": {"image": upload}, "annotations": [{"result": regions}]}


def follow_the_page(photos, fit_options, fine_tunes):
    def scene(folder, number):
        return draw_scene(Path(folder, f"{number}.jpg").absolute(), np.random.default_rng(number))

    Path("export.json").write_text(json.dumps([as_task(scene("photos", n)) for n in range(photos)]))
    for number in (1000, 1001):
        scene("new-photos", number)
    *steps, from_scratch = COMMANDS
    assert len(steps) == 7
    for command in steps:
        if command[0] == "fit" and not fine_tunes:
            command = [*from_scratch[:-1], "shop-model"]
        assert main(command + (fit_options if command[0] == "fit" else [])) == 0, command


@pytest.mark.parametrize("fine_tunes", [True, False])
def test_the_page_runs(tmp_path, monkeypatch, fine_tunes):
    monkeypatch.chdir(tmp_path)
    follow_the_page(8, QUICK, fine_tunes)
    graphs, known = list(sgg.read("graphs.jsonl")), sgg.read("shop.jsonl").table().vocabulary
    assert [graph.id for graph in graphs] == ["1000.jpg", "1001.jpg"]
    assert all(set(graph.labels) <= set(known.objects) for graph in graphs)
    assert len(json.loads(Path("tasks.json").read_text())) == 2
    assert Path("pictures/index.html").is_file() and Path("truth/index.html").is_file()
    assert len(list(sgg.read("shop-model/inference/shop_held_out/predictions.jsonl"))) == 2


@pytest.mark.slow
def test_fifty_photos_give_a_model_that_beats_the_frequency_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow_the_page(50, [], fine_tunes=False)
    baseline = [
        "DATASETS.TRAIN",
        "shop.jsonl",
        "MODEL.ROI_RELATION_HEAD.PREDICTOR",
        "FrequencyPredictor",
    ]
    assert (
        main(
            [
                "train",
                "--config-file",
                "graphs_predcls_small.yaml",
                *baseline,
                "OUTPUT_DIR",
                "table",
            ]
        )
        == 0
    )
    fitted, table = (
        json.loads(Path(run, "inference/shop_held_out/metrics.json").read_text())
        for run in ("shop-model", "table")
    )
    print({key: (fitted[key], table[key]) for key in ("mAP50", "R@20", "mR@20")})
    assert fitted["mAP50"] > 0.7
    assert fitted["R@20"] > table["R@20"] + 0.2  # although the table is given the true boxes


def test_data_without_relations_is_refused_before_a_detector_is_trained(tmp_path, capsys):
    graph = draw_scene(tmp_path / "0.jpg", np.random.default_rng(0)).to_dict() | {"relations": []}
    (tmp_path / "boxes.jsonl").write_text(json.dumps(graph))
    assert main(["fit", str(tmp_path / "boxes.jsonl"), "--out", str(tmp_path / "run")]) == 2
    assert "no relations to learn" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_the_schedule_follows_the_data():
    steps = [scaled_schedule(images, 4)["SOLVER.MAX_ITER"] for images in (10, 400, 100_000)]
    assert steps == [300, 2400, 30_000]
    assert scaled_schedule(10, 4, epochs=2)["SOLVER.MAX_ITER"] == 5


def test_small_photos_are_not_enlarged():
    sizes = make_config(read_config_file("fit_small.yaml")).INPUT
    small, large = (scaled_sizes(sizes, np.array([size])) for size in ([192, 160], [4000, 3000]))
    assert (small["INPUT.MIN_SIZE_TRAIN"], large["INPUT.MIN_SIZE_TEST"]) == ((144, 160, 176), 320)
