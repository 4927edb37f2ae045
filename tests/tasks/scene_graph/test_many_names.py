"""Large vocabularies train, and what cannot fit is refused before any training."""

import json

import pytest

from sgg.cli.main import main
from sgg.models.features import frequency
from sgg.runtime import memory
from tests import tiny
from tests.tiny import HEAD

TABLE = "head.frequency_bias.table"


def test_as_many_names_as_gqa_train_and_test(scenes, scene_records, tmp_path):
    used = {
        "objects": {entry["label"] for row in scene_records for entry in row["objects"]},
        "predicates": {entry["predicate"] for row in scene_records for entry in row["relations"]},
    }
    names = {
        kind: [*sorted(used[kind]), *(f"other {n}" for n in range(count))][:count]
        for kind, count in (("objects", 1700), ("predicates", 310))
    }
    (tmp_path / "names.json").write_text(json.dumps(names))
    settings = {
        "DATASETS.VOCABULARY": tmp_path / "names.json",
        "DATASETS.TEST": tiny.write_records(tmp_path / "t.jsonl", scene_records[:1]),
        "SOLVER.MAX_ITER": 1,
        f"{HEAD}.CAUSAL.CONTEXT_LAYER": "vctree",
        f"{HEAD}.CAUSAL.EFFECT_TYPE": "TE",
    }
    assert tiny.train(tmp_path / "run", scenes, "sgcls", settings, test=True) == 0
    assert tiny.saved(tmp_path / "run")["model"][TABLE].numel() < 2 * 10**6


def test_a_sparse_table_resumes_and_a_dense_one_stays_dense(scenes, tmp_path, monkeypatch):
    def train(name, steps, *more):
        assert (
            tiny.train(tmp_path / name, scenes, "predcls", {"SOLVER.MAX_ITER": steps}, *more) == 0
        )
        return tiny.saved(tmp_path / name)["model"]

    train("dense", 2)
    train("old", 1)
    monkeypatch.setattr(frequency, "MAX_VALUES", 500)
    train("old", 2)
    assert tiny.same_weights(tmp_path / "old", tmp_path / "dense")
    first, whole = train("resumed", 1), train("whole", 2)
    assert first[TABLE].numel() <= 500 and not first[TABLE].equal(whole[TABLE])
    train("resumed", 2)
    assert tiny.same_weights(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        (["MODEL.ROI_RELATION_HEAD.CONTEXT_HIDDEN_DIM", "8000"], "this machine has 0.5 GB. A "),
        (["MODEL.ROI_RELATION_HEAD.CONTEXT_HIDDEN_DIM", str(10**12)], "Out of memory."),
    ],
)
def test_fit_refuses_a_head_that_cannot_fit_before_its_detector(
    setting, said, scenes, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(memory, "host_memory", lambda: 5e8)
    words = ["fit", str(scenes["DATASETS.TRAIN"]), "--out", str(tmp_path / "run")]
    assert main([*words, "--set", "SOLVER.MAX_ITER", "1", "--set", *setting]) == 2
    error = capsys.readouterr().err
    assert said in error and "--top-objects" in error and not (tmp_path / "run/detector").exists()


def test_gradients_and_the_optimizer_count(scenes, tmp_path, monkeypatch, capsys):
    assert tiny.train(tmp_path / "a", scenes, "detector", {"SOLVER.MAX_ITER": 1}) == 0
    weights = sum(tensor.nbytes for tensor in tiny.saved(tmp_path / "a")["model"].values())
    monkeypatch.setattr(memory, "host_memory", lambda: 2.5 * weights)
    assert tiny.train(tmp_path / "b", scenes, "detector") == 2
    assert "Its largest tensor, detector." in capsys.readouterr().err
