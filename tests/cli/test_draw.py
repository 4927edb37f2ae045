import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from sgg.cli.main import main
from tests.visualize.scenes import drawn, scene, texts


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(records, *options):
        lines = [json.dumps(scene().to_dict() | record) for record in records]
        (tmp_path / "graphs.jsonl").write_text("\n".join(lines))
        return main(["draw", "graphs.jsonl", "--out", "out", "--format", "svg", *options])

    return run


def pictures(tmp_path):
    return {path.name: path.read_text("utf-8") for path in (tmp_path / "out").glob("*.svg")}


def test_every_id_gets_its_own_picture_inside_the_folder(run, tmp_path, capsys):
    ids = ["a/x.jpg", "a_x.jpg", "../x", "..", str(tmp_path / "x"), "index.html"]
    assert run([{"id": name} for name in ids]) == 0
    assert len(pictures(tmp_path)) == len(ids)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["graphs.jsonl", "out"]
    assert (tmp_path / capsys.readouterr().out.strip()).samefile(tmp_path / "out/index.html")


def test_drawing_among_the_photos_replaces_none(run, tmp_path):
    Image.new("RGB", (200, 100)).save(tmp_path / "7.png")
    assert run([{"id": "7", "image": "7.png"}], "--out", ".", "--format", "PNG") == 0
    assert Image.open(tmp_path / "7.png").size == (200, 100)
    assert Image.open(tmp_path / "7.graph.png").format == "PNG"


@pytest.mark.parametrize("options", [(), ("--limit", "2")])
def test_a_picture_that_is_a_later_graphs_image_is_not_replaced(options, run, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    Image.new("RGB", (200, 100)).save(tmp_path / "out/7.graph.png")
    records = [{"id": "7"}, {"id": "8", "image": "out/7.graph.png"}]
    assert run(records, "--format", "png", *options) == 2
    assert "is part of the input" in capsys.readouterr().err
    assert Image.open(tmp_path / "out/7.graph.png").size == (200, 100)


def test_a_missing_photo_exits_with_1_and_images_finds_it(run, tmp_path, capsys):
    (tmp_path / "elsewhere").mkdir()
    Image.new("RGB", (200, 100)).save(tmp_path / "elsewhere/a.jpg")
    assert run([{"image": "a.jpg"}]) == 1
    assert "a.jpg: no such photo" in capsys.readouterr().err
    assert run([{"image": "a.jpg"}], "--images", "elsewhere") == 0
    assert len(drawn(pictures(tmp_path)["scene.graph.svg"], "image")) == 1


def test_predicates_are_left_out_before_the_top_is_taken(run, tmp_path, capsys):
    relations = [(0, "riding", 1), (2, "near", 0), (1, "by", 2)]
    record = scene(relations=relations, relation_scores=np.float32([0.9, 0.1, 0.5])).to_dict()
    assert run([record], "--top", "1", "--without", "riding", "naer") == 0
    assert set(texts(pictures(tmp_path)["scene.graph.svg"])) & {"riding", "near", "by"} == {"by"}
    assert "'naer'. Did you mean 'near'?" in capsys.readouterr().err


def test_some_images_can_be_chosen(run, tmp_path, capsys):
    records = [{"id": name} for name in "abcd"]
    assert run(records, "--id", "b", "z") == 2
    assert "has no image z" in capsys.readouterr().err
    assert run(records, "--id", "b", "c", "d", "--limit", "2") == 0
    assert sorted(pictures(tmp_path)) == ["b.graph.svg", "c.graph.svg"]


def test_triplets_below_a_score_are_left_out(run, tmp_path, capsys):
    scored = scene(relation_scores=np.array([0.6, 0.2], np.float32)).to_dict()
    assert run([scored], "--show-from", "0.5") == 0
    (svg,) = pictures(tmp_path).values()
    assert "riding" in svg and ">near<" not in svg
    assert run([scored]) == 0 and ">near<" in pictures(tmp_path)["scene.graph.svg"]
    assert run([scored], "--show-from", "5") == 2 and "0 to 1" in capsys.readouterr().err


def test_bad_usage_is_refused(run, capsys):
    assert run([{}], "--out", "graphs.jsonl") == 2
    assert "cannot be written" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        run([{}], "--top", "-1")


def test_drawing_does_not_import_torch():
    script = "import sys, sgg.cli.draw; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
