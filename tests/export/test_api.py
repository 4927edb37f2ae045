"""`sgg export` and its folder, as a user meets them."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import sgg
from sgg.cli.main import main
from sgg.export.api import Difference
from sgg.inference.pipeline import Pipeline
from tests import tiny
from tests.inference.stand_ins import EVERYTHING, LABELS, picture, save_model, save_photos
from tests.inference.stand_ins import some_boxes as boxes_of
from tests.tracking.clips import save_video

ALL = ["--min-object-score", "0", "--top", "5"]
# As on a machine that has only the extra `onnx`, with no torch.
WITHOUT = "import runpy, sys; sys.modules.update(dict.fromkeys({!r}.split())); {}"


@pytest.fixture(scope="module")
def exported(untrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "export"
    assert main(["export", str(untrained), "--out", str(folder)]) == 0
    return folder


@pytest.fixture
def copy(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(save_photos(tmp_path / "photos", 3).parent)
    return shutil.copytree(exported, tmp_path / "export")


def run_without(packages, call, *words):
    program = WITHOUT.format(packages, call)
    command = [sys.executable, "-c", program, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env=tiny.environment())
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_same(found, expected):
    assert found.triplets()[:20] == expected.triplets()[:20]
    assert (found.id, found.width, found.height) == (expected.id, expected.width, expected.height)
    assert found.labels.tolist() == expected.labels.tolist()
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.05)
    np.testing.assert_allclose(found.triplet_scores(), expected.triplet_scores(), rtol=1e-3)


def test_an_export_predicts_as_its_checkpoint(exported, untrained):
    ours, theirs = sgg.load(exported), sgg.load(untrained, device="cpu")
    assert ours.vocabulary == theirs.vocabulary
    for seed, size in enumerate([(96, 64), (50, 170), (301, 299)]):
        photo, options = picture(seed, size), {"min_object_score": 0, "top": 10}
        expected = theirs.predict(photo, **options)
        assert len(expected.pairs) == 10
        assert_same(ours.predict(photo, **options), expected)


@pytest.mark.parametrize(
    "labels", [[], LABELS[:1], LABELS[:4], [None] * 4, [LABELS[2], None, None, LABELS[0]]]
)
def test_given_boxes_are_related_as_by_the_checkpoint(exported, untrained, labels):
    given = (picture(), np.reshape(boxes_of(len(labels)), (-1, 4)), labels)
    ours, theirs = sgg.load(exported), sgg.load(untrained, device="cpu")
    found = ours.predict(*given, **EVERYTHING)
    assert_same(found, theirs.predict(*given, **EVERYTHING))
    if len(labels) > 1:
        scores = (model.predicate_scores(found, 2, 1, photo=given[0]) for model in (ours, theirs))
        assert next(scores) == pytest.approx(next(scores), abs=1e-4)


def test_photos_videos_and_pictures_need_no_torch(copy, tmp_path):
    save_video(tmp_path / "clip.mp4", [picture()] * 3)
    for words in (["photos"], ["clip.mp4", "--events", "events.csv"]):
        run_without(
            "torch torchvision transformers timm onnx",
            "runpy.run_module('sgg', run_name='__main__')",
            *("predict", *words, "--model", copy, *ALL, "--out", f"{words[0]}.jsonl"),
            *("--draw", "drawn"),
        )
        assert [len(graph.boxes) > 1 for graph in sgg.read(f"{words[0]}.jsonl")] == [True] * 3
    assert len([*tmp_path.glob("drawn/*.png")]) == 3 and [*tmp_path.glob("drawn/*.mp4")]


def test_the_example_needs_no_sgg_and_prints_the_models_triplets(copy, untrained):
    manifest = json.loads((copy / "export.json").read_bytes())
    manifest["thresholds"]["min_object_score"] = 0
    (copy / "export.json").write_text(json.dumps(manifest))
    picture(3, (70, 201)).save("photo.png")
    call = f"runpy.run_path({str(tiny.ROOT / 'examples/run_export.py')!r}, run_name='__main__')"
    lines = run_without("torch sgg onnx", call, copy, "photo.png").splitlines()
    graph = sgg.load(untrained, device="cpu").predict("photo.png", **EVERYTHING | {"top": 10})
    boxes = graph.boxes.round().astype(int).tolist()
    assert [line.split("  ")[1] for line in lines] == [
        f"{graph.labels[s]} {boxes[s]} {predicate} {graph.labels[o]} {boxes[o]}"
        for (s, o), predicate in zip(graph.pairs, graph.predicates, strict=True)
    ]


def test_a_stopped_run_resumes_with_its_export_only(copy, untrained, monkeypatch, capsys):
    def predict(out, model=copy):
        return main(["predict", "photos", "--model", str(model), *ALL, "--out", out])

    def counted(self, image, **options):
        if len(worked_on) == 1:
            worked_on.append("stopped")
            raise KeyboardInterrupt
        worked_on.append(image.input.graph.id)
        return infer(self, image, **options)

    assert predict("whole.jsonl") == 0
    worked_on, infer = [], Pipeline._infer
    monkeypatch.setattr(Pipeline, "_infer", counted)
    assert predict("out.jsonl") == 130
    assert predict("out.jsonl", untrained) == 2 and "--overwrite" in capsys.readouterr().err
    assert predict("out.jsonl", copy.rename("moved")) == 0
    assert worked_on == ["0000.png", "stopped", "0001.png", "0002.png"]
    assert tiny.records("out.jsonl") == tiny.records("whole.jsonl")


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-20])


def changed(**keys):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_bytes()) | keys))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        *((name, None, "incomplete") for name in ("export.json", "weights.bin", "sgdet.onnx")),
        *((name, cut_short, "bytes") for name in ("weights.bin", "predcls.onnx")),
        *((name, flip_a_byte, "checksum") for name in ("weights.bin", "sgdet.onnx")),
        ("export.json", cut_short, "damaged"),
        ("export.json", changed(resizing={"short_side": 0}), "short_side"),
        ("export.json", changed(files={}), "damaged"),
        ("export.json", changed(vocabulary={"objects": ["a"], "predicates": ["b"]}), "damaged"),
        ("export.json", changed(format_version=2, resizing=None), "Upgrade sgg"),
    ],
)
def test_a_damaged_export_is_refused(copy, name, damage, cause, capsys):
    damage(copy / name) if damage else (copy / name).unlink()
    assert main(["predict", "photos", "--model", "export", *ALL, "--out", "out.jsonl"]) == 2
    error = capsys.readouterr().err.splitlines()[-1]
    assert name in error and cause in error
    assert not (copy.parent / "out.jsonl").exists()


@pytest.mark.parametrize(
    "option", ["--names a", "--predicates on", "--fast", "--verify", "--features f.h5"]
)
def test_an_option_that_needs_the_checkpoint_is_refused(copy, option, capsys):
    assert (
        main(["predict", "photos", "--model", "export", "--out", "o.jsonl", *option.split()]) == 2
    )
    assert option.split()[0] in capsys.readouterr().err.splitlines()[-1]
    assert sorted(path.name for path in copy.parent.iterdir()) == ["export", "photos"]


@pytest.mark.parametrize(
    ("missing", "command", "extra"),
    [
        ("onnxruntime", "predict photos --model export", "[onnx]"),
        ("onnxscript", "export starter --out new", "[export]"),
    ],
)
def test_a_missing_extra_is_named(copy, missing, command, extra, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, missing, None)
    assert main(command.split()) == 2
    assert extra in capsys.readouterr().err


def test_a_refused_export_leaves_the_earlier_one(copy, untrained, capsys):
    before = {path: path.read_bytes() for path in copy.iterdir()}
    assert main(["export", str(untrained), "--out", "export"]) == 2
    assert "--overwrite" in capsys.readouterr().err
    head = {f"{tiny.HEAD}.PREDICTOR": "VCTreePredictor"}
    save_model(copy.parent / "tree.pth", "sgdet", head)
    assert main(["export", "tree.pth", "--out", "export", "--overwrite"]) == 2
    assert "VCTree" in capsys.readouterr().err.splitlines()[-1]
    assert {path: path.read_bytes() for path in copy.iterdir()} == before


def test_the_comparison_notices_other_scores_labels_and_boxes(untrained):
    graph = sgg.load(untrained, device="cpu").predict(picture(), boxes_of(6), LABELS[:1] * 6)
    assert Difference.of(graph, graph) == Difference(20, 20, 20, 0)
    for wrong in (
        {"relation_scores": graph.relation_scores + 0.002},
        {"labels": [LABELS[1]] * 6},
        {"boxes": graph.boxes + 1},
        {"predicates": ["other"] * len(graph.pairs)},
    ):
        assert not Difference.of(graph, replace(graph, **wrong)).is_rounding
