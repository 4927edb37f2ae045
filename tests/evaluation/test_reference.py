"""Scores recorded from the original's own evaluator."""

import json
import random

import pytest

import sgg
from sgg.evaluation.reporting.text import notes, original_report
from sgg.native import library
from sgg.structures.protocol import Protocol
from tests.evaluation.scenes import REFERENCE, read_lines, write_lines

EXPECTED = json.loads((REFERENCE / "expected.json").read_text())
OPTIONS = {"train": REFERENCE / "train.jsonl", "vocabulary": REFERENCE / "vocabulary.json"}


def scored(protocol, folder=REFERENCE, **options):
    files = sgg.read(folder / "truth.jsonl"), sgg.read(folder / f"{protocol}.jsonl")
    return sgg.score(*files, protocol=protocol, **OPTIONS | options)


@pytest.mark.parametrize("native", [True, False], ids=["native", "plain"])
@pytest.mark.parametrize("protocol", Protocol)
def test_matches_the_original(protocol, native, monkeypatch):
    if not native:
        monkeypatch.setattr(library, "available", lambda: False)
    scores, expected = scored(protocol), dict(EXPECTED[protocol])
    for key, recalls in expected.pop("per_predicate").items():
        assert scores["per_predicate"][key] == pytest.approx(recalls, abs=1e-9)
    if protocol == "predcls":
        expected["mAP50"] = 1  # the original miscounts the first true box
    figures = {key: value for key, value in scores.metrics.items() if not key.startswith("F@")}
    assert figures == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("protocol", Protocol)
def test_shuffling_lines_and_relations_changes_nothing(protocol, tmp_path):
    shuffle = random.Random(0).shuffle
    for name in ("truth.jsonl", f"{protocol}.jsonl"):
        records = read_lines(REFERENCE / name)
        for rows in (records, *(record["relations"] for record in records)):
            shuffle(rows)
        write_lines(tmp_path / name, records)
    for options in ({}, {"rules": "strict"}, {"vocabulary": None}):
        assert (
            scored(protocol, tmp_path, **options).to_dict() == scored(protocol, **options).to_dict()
        )


def test_graphs_in_memory_score_as_their_file_does(monkeypatch):
    expected = scored("sgdet").to_dict()
    for module in ("inputs", "fast_reader"):
        monkeypatch.setattr(f"sgg.evaluation.{module}.BATCH_ROWS", 500)
    truth, predictions = (
        iter(sgg.read(REFERENCE / name)) for name in ("truth.jsonl", "sgdet.jsonl")
    )
    assert sgg.score(truth, predictions, "sgdet", **OPTIONS).to_dict() == expected
    assert scored("sgdet").to_dict() == expected


def test_the_log_lines_are_the_originals():
    lines = original_report(scored("sgcls")).split("\n")
    assert lines[:4] == ["", "=" * 100, "Detection evaluation mAp=0.8714", "=" * 100]
    assert lines[4] == (
        "SGG eval:     R @ 20: 0.3163;     R @ 50: 0.4390;     R @ 100: 0.5090;  "
        "for mode=sgcls, type=Recall(Main)."
    )
    assert lines[7] == (
        "SGG eval: ng-zR @ 20: 0.3380; ng-zR @ 50: 0.5120; ng-zR @ 100: 0.6613;  "
        "for mode=sgcls, type=No Graph Constraint Zero Shot Recall."
    )
    assert (lines[9], lines[11]) == ("-" * 23 + " Details " + "-" * 24, "-" * 56)
    assert lines[10].startswith("(above:0.5333) (across:0.3333) (against:0.5000) ")
    assert lines[10].endswith(") ") and lines[10].count("(") == 50
    assert lines[16].startswith("SGG eval:     A @ 20: 0.4503; ") and lines[17] == "=" * 100


def test_the_log_of_sgdet_has_no_pair_accuracy_and_nan_for_the_undefined():
    report = original_report(scored("sgdet", train=None))
    assert "TopK" not in report and "   zR @ 20: nan; " in report


def test_the_notes_say_what_was_scored():
    text = "\n".join(notes(scored("sgdet")))
    for fact in ("Rules: vg150", "59 scored, 1 left out", "the 5 absent", "train.jsonl"):
        assert fact in text
