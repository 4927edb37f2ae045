"""Detections from a file."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import sgg
from sgg.cli.main import main
from sgg.config.build.model import build_model
from sgg.config.build.transforms import build_preprocessing
from sgg.data.samples import SampleMaker, collate
from sgg.data.synthetic import VOCABULARY
from sgg.data.transforms import Augmentation
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol
from tests import tiny
from tests.inference.stand_ins import picture, some_boxes
from tests.tiny import HEAD

FREQUENCY = {f"{HEAD}.PREDICTOR": "FrequencyPredictor"}
ALL_PAIRS = {"TEST.RELATION.REQUIRE_OVERLAP": False, "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 0}


def detections(scenes, path, change=lambda entry: entry, *, scale=1):
    """Write the true objects backwards, with scores, as a detector's."""
    rows = [row for split in ("TRAIN", "TEST") for row in tiny.records(scenes[f"DATASETS.{split}"])]
    for row in rows:
        row["objects"] = [
            change({"label": o["label"], "box": [scale * x for x in o["box"]], "score": 1 - n / 32})
            for n, o in enumerate(row["objects"][::-1])
        ]
        row |= {"width": scale * row["width"], "height": scale * row["height"]}
        del row["relations"], row["image"]
    return {"DATASETS.DETECTIONS": tiny.write_records(path, rows)}


def results(run):
    folder = run / "inference/test"
    return json.loads((folder / "metrics.json").read_text()), sgg.read(folder / "predictions.jsonl")


def test_a_head_trains_and_is_tested_on_them(scenes, tmp_path, capsys):
    listed = detections(scenes, tmp_path / "found.jsonl", scale=2)
    assert tiny.train(tmp_path / "run", scenes, "sgdet", listed, ALL_PAIRS, test=True) == 0
    assert f"External detections were used: {tmp_path / 'found.jsonl'}" in capsys.readouterr().out
    metrics, graphs = results(tmp_path / "run")
    assert metrics["mAP50"] == 1
    for graph, truth in zip(graphs, sgg.read(scenes["DATASETS.TEST"]), strict=True):
        assert graph.labels.tolist() == truth.labels[::-1].tolist()
        np.testing.assert_allclose(graph.boxes, truth.boxes[::-1], atol=1e-3)
        np.testing.assert_array_equal(graph.object_scores, 1 - np.arange(len(truth.boxes)) / 32)
        assert (np.diff(graph.triplet_scores()) <= 1e-7).all()

    # The file is not needed to predict, and says nothing of new photos.
    (tmp_path / "found.jsonl").unlink()
    model = sgg.load(tmp_path / "run")
    assert len(model.predict(truth.image, truth.boxes, truth.labels).pairs)
    with pytest.raises(ConfigError, match=r"on the detections of .*found.jsonl.*--boxes"):
        model.predict(truth.image)


def test_a_run_resumes_only_with_the_detections_that_it_began_with(scenes, tmp_path, capsys):
    run, path = tmp_path / "run", tmp_path / "found.jsonl"
    listed = detections(scenes, path)
    rows = tiny.records(path)

    def train(steps, *layers):
        return tiny.train(run, scenes, "sgdet", {"SOLVER.MAX_ITER": steps}, *layers)

    assert train(1, listed) == 0
    other = detections(scenes, tmp_path / "other.jsonl", lambda entry: entry | {"score": 0.5})
    assert train(2, other) == 2
    assert "trained on other detections" in capsys.readouterr().err
    rows[0]["objects"][0]["box"][0] += 1
    tiny.write_records(path, rows)
    assert train(2, listed) == 2
    assert "trained on other detections" in capsys.readouterr().err

    # They may move and be reordered, and those of other images may change.
    rows[0]["objects"][0]["box"][0] -= 1
    rows[-1]["objects"][0]["label"] = "a new label"
    moved = {"DATASETS.DETECTIONS": tiny.write_records(tmp_path / "moved.jsonl", rows[::-1])}
    assert train(2, moved) == 0

    # An older checkpoint holds no digest. It resumes, and has one from then on.
    content = tiny.saved(run)
    del content["training"]["detections"]
    torch.save(content, run / "model_final.pth")
    assert (train(3, other), train(4, moved)) == (0, 2)


def test_they_replace_a_trained_models_own(scenes, tmp_path, capsys):
    assert tiny.train(tmp_path / "run", scenes, "predcls") == 0
    (path,) = detections(scenes, tmp_path / "found.jsonl").values()
    test = ["test", "--model", str(tmp_path / "run"), "--out", str(tmp_path / "out")]
    sgdet = [str(word) for pair in tiny.PROTOCOLS["sgdet"].items() for word in pair]
    assert main([*test, *sgdet, "DATASETS.DETECTIONS", str(path)]) == 0
    assert results(tmp_path / "out")[0]["mAP50"] == 1
    relabel = ("MODEL.DETECTOR.RELABEL", "True")
    assert main([*test, *sgdet, "DATASETS.DETECTIONS", str(path), *relabel]) == 2
    assert "never trained" in capsys.readouterr().err


def test_they_are_flipped_with_the_photo_and_matched_by_class(scenes, tmp_path):
    def mistaken(entry):
        return entry | {"label": entry["label"].replace("circle", "square")}

    listed = detections(scenes, tmp_path / "found.jsonl", mistaken)
    alone = {f"{HEAD}.ADD_GTBOX_TO_PROPOSAL_IN_TRAIN": False}
    config = tiny.config("sgdet", listed, ALL_PAIRS, alone)
    preprocessing = build_preprocessing(config)
    graph = next(iter(sgg.read(scenes["DATASETS.TRAIN"])))
    sample = SampleMaker(VOCABULARY, preprocessing).for_training(graph, Augmentation(1, 1), 0)
    detector = build_model(config, VOCABULARY).train().detector
    objects, _ = detector.detect(collate([sample], preprocessing), Protocol.SGDET)
    truth = sample.annotation
    assert objects.boxes.equal(truth.boxes.flip(0))
    is_circle = truth.labels == VOCABULARY.object_ids["circle"]
    assert is_circle.any() and objects.targets.equal((truth.labels * ~is_circle).flip(0))


def test_other_names_are_reported_and_can_be_renamed(scenes, tmp_path, capsys):
    def as_disc(entry):
        return entry | {"label": entry["label"].replace("circle", "round disc")}

    layers = (
        scenes,
        "sgdet",
        FREQUENCY,
        ALL_PAIRS,
        detections(scenes, tmp_path / "d.jsonl", as_disc),
    )
    assert tiny.train(tmp_path / "a", *layers, test=True) == 0
    assert "whose detections are left out: round disc" in capsys.readouterr().err
    assert results(tmp_path / "a")[0]["mAP50"] < 0.9
    rename = {"MODEL.DETECTOR.RENAME.round disc": "circle"}
    assert tiny.train(tmp_path / "b", *layers, rename, test=True) == 0
    assert results(tmp_path / "b")[0]["mAP50"] == 1
    given = sgg.load(tmp_path / "b").predict(picture(), some_boxes(2), ["round disc", "square"])
    assert given.labels.tolist() == ["round disc", "square"] and len(given.pairs)
    assert tiny.train(tmp_path / "c", *layers, {"MODEL.DETECTOR.RENAME.round disc": "circel"}) == 2
    assert "Did you mean 'circle'?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda entry: entry | {"label": "7"}, "none of its classes (7)"),
        (lambda entry: entry | {"box": [0.1, 0.1, 0.5, 0.5]}, "look like fractions"),
        (lambda entry: entry | {"box": [50, 50, 20, 20]}, "is inverted"),
    ],
)
def test_a_bad_file_is_refused(change, said, scenes, tmp_path, capsys):
    listed = detections(scenes, tmp_path / "found.jsonl", change)
    assert tiny.train(tmp_path / "run", scenes, "sgdet", listed) == 2
    assert said in (error := capsys.readouterr().err) and "found.jsonl" in error


def test_a_missing_test_image_is_refused_before_training(scenes, tmp_path, capsys):
    listed = detections(scenes, path := tmp_path / "found.jsonl")
    tiny.write_records(path, tiny.records(path)[:-1])
    assert tiny.train(tmp_path / "run", scenes, "sgdet", listed, test=True) == 2
    assert "has no detections for the images 8" in capsys.readouterr().err
    assert not list(tmp_path.glob("run/*.pth"))


def test_splits_that_share_ids_get_their_own_detections(scenes, tmp_path, capsys):
    for split in ("train", "test"):
        graphs = enumerate(sgg.read(scenes[f"DATASETS.{split.upper()}"]))
        sgg.write(tmp_path / f"data/{split}.jsonl", [replace(g, id=str(n)) for n, g in graphs])
    data = dict.fromkeys(("DATASETS.TRAIN", "DATASETS.TEST"), tmp_path / "data")
    assert main(["data", "convert", str(tmp_path / "data"), str(tmp_path / "all.jsonl")]) == 0
    for name in ("data", "all.jsonl"):
        listed, run = {"DATASETS.DETECTIONS": tmp_path / name}, tmp_path / f"run {name}"
        assert tiny.train(run, scenes, data, "sgdet", FREQUENCY, listed, test=True) == 0
        assert json.loads((run / "inference/data/metrics.json").read_text())["mAP50"] == 1
    assert "Check that both" not in capsys.readouterr().err


def test_detections_of_another_photo_or_shape_draw_a_warning(scenes, tmp_path, capsys):
    listed = detections(scenes, path := tmp_path / "found.jsonl")
    rows = tiny.records(path)
    rows[0]["image"], rows[-1]["width"] = "elsewhere/other.jpg", 2 * rows[-1]["width"]
    tiny.write_records(path, rows)
    assert tiny.train(tmp_path / "run", scenes, "sgdet", FREQUENCY, listed, test=True) == 0
    said = capsys.readouterr().err
    assert "image 0: its photo is" in said and "image 8: its shape is" in said
