import json
import os
import sys

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

import sgg
from sgg.cli.main import main
from sgg.models.relation.model import RelationModel
from tests import tiny
from tests.inference.stand_ins import (
    FREQUENCY,
    LABELS,
    MOTIFS,
    content,
    picture,
    save_model,
    save_photos,
    some_boxes,
)


@pytest.fixture
def predict(untrained, tmp_path, monkeypatch, capsys):
    """Runs in a folder that holds two photos, and returns the status, the records and the log."""
    monkeypatch.chdir(save_photos(tmp_path / "photos", 2).parent)

    def run(*words):
        status = main(["predict", "--model", str(untrained), *map(str, words)])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


def test_a_folder_of_whatever_people_keep(predict, tmp_path):
    folder = tmp_path / "mixed"
    photos = {
        "A B.JPG": picture(),
        "bmp.bmp": picture().convert("P"),
        "blank.png": Image.new("RGB", (64, 64), "white"),
        "cmyk.jpeg": picture().convert("CMYK"),
        "deep.tiff": Image.fromarray(np.asarray(picture().convert("L"), np.uint16) * 257),
        "large/same.jpg": picture(size=(4000, 3000)),
        "panorama.png": picture(size=(6000, 40)),
        "small/same.jpg": picture(size=(320, 480)).convert("L"),
        "tiny.png": picture(size=(8, 8)),
        "写真/é.webp": picture().convert("RGBA"),
    }
    for name, photo in photos.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        photo.save(folder / name)
    (folder / "notes.txt").write_text("")
    (folder / "cut.jpg").write_bytes((folder / "A B.JPG").read_bytes()[:700])

    status, records, log = predict(folder)
    assert status == 1 and "cut.jpg: cannot be read" in log and "not images: 1 (notes.txt)" in log
    assert {r["id"]: (r["width"], r["height"]) for r in records} == {
        name: photo.size for name, photo in photos.items()
    }
    for record in records:
        assert record["image"] == str(folder / record["id"])
        boxes = np.reshape([entry["box"] for entry in record["objects"]], (-1, 4))
        assert (boxes >= 0).all() and (boxes <= [record["width"], record["height"]] * 2).all()
    assert "no attributes" in log and "images/s" in log


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf8_does_not_stop_a_run(predict):
    picture().save(os.fsdecode(b"photos/caf\xe9.png"))
    assert len(predict("photos")[1]) == 3
    assert predict("photos", "--out", "out.jsonl")[0] == 0
    assert [graph.id for graph in sgg.read("out.jsonl")][2] == r"caf\xe9.png"


def test_the_file_the_pipe_and_python_agree(predict, untrained):
    _, piped, _ = predict("photos")
    assert predict("photos", "--out", "results/out.jsonl")[:2] == (0, [])
    assert [graph.to_dict() for graph in sgg.read("results/out.jsonl")] == piped
    assert [graph.to_dict() for graph in sgg.load(untrained).predict_many("photos")] == piped
    assert predict("results/out.jsonl")[1] == piped


def test_a_busy_photo_gets_a_short_list_that_starts_the_whole_one(predict, tmp_path):
    busy = {"MODEL.ROI_HEADS.SCORE_THRESH": 0, "MODEL.ROI_HEADS.NMS": 1}
    busy |= {"MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 80, "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 100}
    words = ["photos/0000.png", "--model", save_model(tmp_path / "busy.pth", "sgdet", MOTIFS, busy)]
    words += ["--max-objects", 80, "--min-object-score", 0, "--max-repeats", "all"]
    words += ["--same-label-iou", 1, "--any-label-iou", 1]
    usual, ten, whole = (
        predict(*words, *top)[1][0] for top in ([], ["--top", 10], ["--top", "all"])
    )
    assert len(whole["objects"]) == 80 and len(whole["relations"]) > 3000
    assert usual["relations"] == whole["relations"][:100]
    assert ten["relations"] == whole["relations"][:10]
    assert all(relation["subject"] != relation["object"] for relation in whole["relations"])


def test_a_terminal_gets_a_short_list(predict, untrained, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(["predict", "photos/0000.png", "--model", str(untrained), "--top", "2"]) == 0
    heading, *lines = capsys.readouterr().out.splitlines()
    assert heading.startswith("0000.png: ") and 1 <= len(lines) <= 2
    assert sgg.load(untrained).predict("photos/0000.png").to_text(1) in lines[0]


@pytest.mark.parametrize("out", [[], ["--out", "out.jsonl"]], ids=["pipe", "file"])
def test_pictures_and_their_page(predict, tmp_path, out):
    assert predict("photos", "--draw", "drawn", "--draw-top", "2", *out)[0] == 0
    drawn = sorted(path.name for path in (tmp_path / "drawn").iterdir())
    assert drawn == ["0000.png.graph.png", "0001.png.graph.png", "index.html"]
    assert "0001.png" in (tmp_path / "drawn/index.html").read_text()


def boxes_file(labels, **more):
    objects = [
        {"id": f"o{n}", "box": box, "track": n} | ({"label": label} if label else {})
        for n, (box, label) in enumerate(zip(some_boxes(len(labels)), labels, strict=True))
    ]
    ids = ("0001", "0000")
    rows = [{"id": i, "image": f"photos/{i}.png", "objects": objects} | more for i in ids]
    return tiny.write_records("boxes.jsonl", rows)


@pytest.mark.parametrize("labels", [[None] * 3, [*LABELS[:2], None], LABELS[:3]], ids=str)
def test_boxes_bring_their_photos_order_and_ids(predict, untrained, labels):
    status, records, log = predict("--boxes", boxes_file(labels))
    assert status == 0 and "given boxes" in log
    assert [record["id"] for record in records] == ["0001", "0000"]
    ids = ["o0", "o1", "o2"]
    graph = sgg.load(untrained).predict("photos/0001.png", some_boxes(3), labels, object_ids=ids)
    assert [entry.pop("track") for entry in records[0]["objects"]] == [0, 1, 2]
    assert content(graph).items() < records[0].items()


def test_boxes_bring_their_frame_but_not_the_keys_of_their_relations(predict):
    relations = [{"subject": 0, "predicate": "on", "object": 1, "by": "me"}]
    frame = {"video": "clip", "frame": 3, "lens": 50}
    _, (record, _), _ = predict("--boxes", boxes_file(LABELS[:2], relations=relations, **frame))
    assert frame.items() < record.items()
    assert record["relations"] and not any("by" in keys for keys in record["relations"])


@pytest.mark.parametrize("more", [{}, {"image": None}], ids=["by file", "by id"])
def test_named_photos_find_their_boxes(predict, more):
    _, (record,), _ = predict("photos/0000.png", "--boxes", boxes_file(LABELS[:2], **more))
    assert record["id"] == "0000.png" and len(record["objects"]) == 2


@pytest.mark.parametrize("head", [{}, MOTIFS], ids=["causal", "motifs"])
@pytest.mark.parametrize("top", ["0", "4", "all"])
def test_features_have_a_row_for_each_object_and_relation(predict, tmp_path, head, top):
    words = [".", "--model", save_model(tmp_path / "model.pth", "sgdet", head), "--top", top]
    _, plain, _ = predict(*words)
    assert predict(*words, "--features", "features.h5")[1] == plain
    with h5py.File("features.h5") as file:
        for record in plain:
            assert record["id"].startswith("photos/") and record["objects"]
            for table in ("objects", "relations"):
                rows = file[record["id"]][table][()]
                assert rows.dtype == np.float32 and rows.shape[0] == len(record[table])


def test_feature_rows_belong_to_their_objects_and_relations(predict, tmp_path, monkeypatch):
    path = save_model(
        tmp_path / "model.pth", "sgdet", MOTIFS, {f"{tiny.HEAD}.PREDICT_USE_BIAS": False}
    )
    surveys, encode_objects = [], RelationModel.encode_objects
    monkeypatch.setattr(
        RelationModel,
        "encode_objects",
        lambda *given: surveys.append(encode_objects(*given)) or surveys[-1],
    )
    _, (record,), _ = predict("photos/0000.png", "--model", path, "--features", "features.h5")
    with h5py.File("features.h5") as file:
        objects, relations = (file["0000.png"][table][()] for table in ("objects", "relations"))

    model = sgg.load(path).pipeline.model
    with torch.no_grad():
        best = model.head.classify(torch.from_numpy(relations)).softmax(1)[:, 1:].amax(1)
        (found,) = model.predict_relations(surveys[0])
    assert best.tolist() == pytest.approx([r["score"] for r in record["relations"]], abs=1e-5)
    rows = [int((found.scores - entry["score"]).abs().argmin()) for entry in record["objects"]]
    assert rows != [*range(len(found.scores))]
    assert np.array_equal(objects, surveys[0].encoding.features[rows])


def test_mistakes_are_explained_before_any_graph(predict, tmp_path):
    (tmp_path / "empty").mkdir()
    counted = save_model(tmp_path / "counted.pth", "sgdet", FREQUENCY)
    boxes = boxes_file([LABELS[0], "unicorn"])
    clashing = tiny.write_records("clash.jsonl", [{"id": "a/b"}, {"id": "a//b"}])
    for words, message in (
        ([], "Name an image"),
        (["nowhere"], "nowhere: no such file"),
        ([boxes, clashing], "is a second data file"),
        (["empty"], "empty: has no images"),
        (["--boxes", boxes], "image 0001: the model does not know 'unicorn'"),
        (["photos", "--boxes", clashing], "no entry for these images: 0000.png, 0001.png"),
        (["--boxes", boxes, "--detector", "a/b"], "Leave one out"),
        (["--boxes", boxes, "--out", boxes, "--overwrite"], "is an output"),
        (["photos", "--out", "empty"], "is not a file"),
        (["photos", "--out", "boxes.jsonl/out.jsonl"], "cannot be written"),
        (["photos", "--device", "gpu"], "not a device"),
        (["photos", "--set", "MIN_SIZE_TEST", "9"], "Did you mean INPUT.MIN_SIZE_TEST"),
        (["photos", "--model", counted, "--features", "f.h5"], "computes no features"),
        ([clashing, "--features", "f.h5"], "share a name in HDF5"),
    ):
        status, records, log = predict(*words)
        assert (status, records) == (2, []) and message in log, log


def test_guesses_stay_in_the_file_and_out_of_the_pictures(predict, tmp_path):
    drawn = ("--draw-format", "svg", "--draw")
    _, every, _ = predict("photos", *drawn, "all")
    _, records, _ = predict("photos", "--show-from", 1, *drawn, "sure")
    assert records == every and every[0]["relations"]
    arrow = f">{every[0]['relations'][0]['predicate']}<"
    assert [
        arrow in sorted((tmp_path / name).glob("*.svg"))[0].read_text() for name in ("all", "sure")
    ] == [True, False]


def test_the_option_that_a_reader_asks_for_is_there(predict, tmp_path):
    sides = [f"{end}_{edge}" for end in ("subject", "object") for edge in ("x1", "y1", "x2", "y2")]
    header = ";".join(["image", "subject", "predicate", "object", *sides])
    row = f"photos/0000.png;{LABELS[0]};on;{LABELS[1]};1,250;2;30;40;5;6;50;60"
    (tmp_path / "boxes.csv").write_text(f"{header}\n{row}\n")
    assert "--decimal" in predict("--boxes", "boxes.csv")[2]
    _, (record,), _ = predict("--boxes", "boxes.csv", "--decimal", ",")
    assert record["objects"][0]["box"] == [1.25, 2, 30, 40]


def test_a_graph_file_gives_its_photos_and_ids(predict):
    graphs = tiny.write_records("graphs.ndjson", [{"id": "7", "image": "photos/0001.png"}])
    _, (record,), _ = predict(graphs)
    assert record["id"] == "7" and record["objects"] == predict("photos")[1][1]["objects"]
