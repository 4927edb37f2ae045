import json

import pytest
from PIL import Image

import sgg
from sgg.cli import demo
from sgg.cli.main import main
from sgg.structures.errors import CheckpointError


def scores(folder):
    return json.loads(next(folder.rglob("metrics.json")).read_text())


def test_a_short_demo_runs_to_the_end_without_a_network(tmp_path, monkeypatch, capsys):
    def offline(folder):
        raise CheckpointError("facebook/detr-resnet-50: cannot be loaded")

    monkeypatch.setattr(demo, "draw_sample_photo", offline)
    short = [
        "SOLVER.MAX_ITER",
        "2",
        "DATASETS.VG_VAL_IMAGES",
        "1",
        "MODEL.ROI_HEADS.SCORE_THRESH",
        "0.1",
    ]
    assert main(["demo", "--out", str(tmp_path), "--scenes", "10", *short]) == 0
    out, said = capsys.readouterr()
    (row,) = [line for line in out.splitlines() if "TDE" in line and "PredCls" in line]
    assert row.split()[-3] == f"{scores(tmp_path / 'tests/predcls_tde')['mR@20']:.3f}"
    assert "Frequency baseline" in out and "real image is left out" in said
    assert Image.open(tmp_path / "scene.png").width > 500


def test_the_scenes_can_be_generated_alone(tmp_path, capsys):
    predicates = []
    for flags in ([], ["--vague"]):
        few = ["--scenes", "5", "DATASETS.VG_VAL_IMAGES", "0"]
        assert main(["demo", "--out", str(tmp_path), "--data-only", *flags, *few]) == 0
        graphs = sgg.read(capsys.readouterr().out.strip(), split="train", val_images=0)
        predicates.append([name for graph in graphs for name in graph.predicates])
    assert predicates[0] != predicates[1] and [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.slow
def test_the_demo_model_learns_and_keeps_its_recall_in_bfloat16(tmp_path):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    assert scores(tmp_path / "tests/sgdet_none")["R@50"] >= 0.6
    baseline = scores(tmp_path / "frequency")["mR@20"]
    assert scores(tmp_path / "tests/predcls_none")["mR@20"] >= baseline + 0.15
    for effect in ("none", "TDE"):
        out, exact = (
            tmp_path / f"halved_{effect}",
            scores(tmp_path / "tests" / f"sgdet_{effect.lower()}"),
        )
        words = ["--model", str(tmp_path / "motifs"), "--out", str(out), "DTYPE", "bfloat16"]
        assert main(["test", *words, "MODEL.ROI_RELATION_HEAD.CAUSAL.EFFECT_TYPE", effect]) == 0
        for metric in ("R@50", "mR@50"):
            assert scores(out)[metric] == pytest.approx(exact[metric], abs=0.01)
