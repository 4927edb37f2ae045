import json

import pytest

from sgg.cli.main import main
from tests.evaluation.scenes import REFERENCE, read_lines, write_lines

TRUTH, SGDET = (str(REFERENCE / name) for name in ("truth.jsonl", "sgdet.jsonl"))
OPTIONS = ["--protocol", "sgdet", "--vocabulary", "vg150"]


@pytest.fixture
def half(tmp_path):
    return write_lines(tmp_path / "half.jsonl", read_lines(REFERENCE / "sgdet.jsonl")[::2])


def test_every_two_models_get_an_interval_for_every_metric(half, capsys):
    assert main(["compare", TRUTH, SGDET, half, SGDET, *OPTIONS, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    first, second, third = result["models"]
    assert (result["rules"], result["seed"], second) == ("vg150", 0, half)
    assert result["models"][first]["R@100"] == pytest.approx(0.5278, abs=1e-4)
    rows = {(d["baseline"], d["model"], d["metric"]): d for d in result["differences"]}
    assert len(rows) == 3 * 16
    worse = rows[first, second, "R@100"]
    assert worse["low"] < worse["difference"] < worse["high"] < 0 and worse["significant"]
    assert rows[second, third, "R@100"]["low"] == pytest.approx(-worse["high"])
    assert not rows[first, third, "mR@100"]["significant"]


def test_the_tables(half, capsys):
    command = ["compare", TRUTH, SGDET, half, *OPTIONS, "--names", "whole", "half_v2"]
    assert main([*command, "--metrics", "R@100"]) == 0
    out = capsys.readouterr().out
    assert out.count("A is better") == 1 and "half_v2: Images with no prediction" in out
    assert main([*command, "--table", "scores", "--format", "latex", "--metrics", "R"]) == 0
    cells = capsys.readouterr().out.replace(" ", "")
    assert r"whole&27.04&44.40&52.78\\" in cells and r"half\_v2&" in cells
    assert main(command[:-1]) == 2


def test_detectors(half, capsys):
    assert main(["compare", TRUTH, half, SGDET, "--protocol", "detection", "--json"]) == 0
    [row] = json.loads(capsys.readouterr().out)["differences"]
    assert row["metric"] == "mAP50" and row["low"] > 0


def test_metrics_are_not_ignored_beside_json(capsys):
    assert main(["compare", TRUTH, SGDET, SGDET, *OPTIONS, "--json", "--metrics", "R"]) == 2
    assert "--metrics cannot be used with --json" in capsys.readouterr().err
