"""The table and the verdict that `sgg fit` ends with, and its validations on the way."""

import json
import re
import signal
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

import sgg
from sgg.cli.main import main
from sgg.data import synthetic
from sgg.data.statistics import TripletCounts, count_triplets
from sgg.engine.step import TrainStep
from sgg.evaluation.api import Scorer
from sgg.evaluation.statistics.bootstrap import Bootstrap, compare
from sgg.formats.table import GraphTable
from sgg.formats.vocabulary_file import write_vocabulary
from sgg.models.features.frequency import log_prior
from sgg.structures.graph import SceneGraph, names
from sgg.structures.vocabulary import Vocabulary
from sgg.tasks.scene_graph import fit
from sgg.tasks.scene_graph.fit_report import (
    FREQUENCY,
    MODEL,
    UNTUNED,
    Estimate,
    FrequencyTable,
    compare_with_baselines,
)
from tests import tiny
from tests.models.detectors.conftest import save_backbone

VOCABULARY = Vocabulary(("cat", "mat", "hat"), ("on", "under", "absent"))


def photo(number, *predicates, labels=("cat", "mat")):
    return SceneGraph(
        id=str(number),
        boxes=np.array([[0, 0, 20, 20], [40, 40, 90, 90]], np.float32),
        labels=names(labels),
        pairs=np.array([[0, 1]] * len(predicates), np.int64).reshape(-1, 2),
        predicates=names(predicates),
    )


def photos(*predicates):
    return [photo(number, predicate) for number, predicate in enumerate(predicates)]


def table(graphs):
    return GraphTable.of_graphs(graphs, VOCABULARY)


TRAIN = [table(photos("on", "on", "under"))]
TRUTH = table(photos(*["on"] * 30, *["under"] * 10))


def test_the_frequency_table_is_the_heads_own_prior(scenes):
    train = sgg.read(scenes["DATASETS.TRAIN"]).table()
    counted = TripletCounts(train.vocabulary)
    count_triplets(counted, train, train.vocabulary)
    ids, numbers = counted.nonzero()
    counts = np.zeros(counted.shape)
    counts[tuple(ids)] = numbers
    counts[..., 0] += 1
    dense = log_prior(torch.from_numpy(counts), 20.0)
    sparse = FrequencyTable([train[:4], train[4:]]).probabilities(train.vocabulary.objects)
    np.testing.assert_allclose(sparse + 1e-3, dense[1:, 1:].exp(), rtol=1e-5)


def test_a_large_vocabulary_takes_little_memory():
    large = Vocabulary(("cat", "mat", *map(str, range(1500))), ("on", *map(str, range(300))))
    train = GraphTable.of_graphs(photos("on"), large)
    tracemalloc.start()
    try:
        related = FrequencyTable([train]).predict_relations(photo(0, labels=("cat", "unheard of")))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50e6 and related.triplets(1) == [("cat", "on", "unheard of")]


def test_rows_intervals_and_paired_differences():
    untuned = photos(*["under"] * 40)
    verdict = compare_with_baselines(TRUTH, TRAIN, list(TRUTH), lambda truth: iter(untuned))
    assert list(verdict.scores) == [MODEL, UNTUNED, FREQUENCY]
    values = [[each.value for each in row.values()] for row in verdict.scores.values()]
    assert values == [[1, 1, 1, 1], [0.25, 0.25, 0.5, 1], [0.75, 0.75, 0.5, 1]]
    own, margin = verdict.scores[FREQUENCY]["R@50"], 1.96 * (0.75 * 0.25 / 39) ** 0.5
    # A resampled recall moves in steps of one photo in 40.
    assert (own.low, own.high) == pytest.approx((0.75 - margin, 0.75 + margin), abs=1 / 40)
    compared = compare(Scorer(list(TRUTH), "sgdet"), {"a": untuned, "b": TRUTH}, Bootstrap())
    (paired,) = (each for each in compared.differences if each.metric == "R@50")
    assert verdict.differences[UNTUNED]["R@50"] == Estimate(0.75, paired.low, paired.high)
    assert "is better than the untuned model, and better than the frequency" in verdict.sentences[0]


@pytest.mark.parametrize(
    ("predictions", "finding", "advice"),
    [
        (list(TRUTH), "is better than the frequency table.", "Try it on new images"),
        (photos(*["on"] * 40), "is not shown to be better than", "Label more relations"),
        (photos(*["absent"] * 40), "is worse than the frequency table.", "Label more relations"),
        ([photo(n, "on", labels=("hat", "mat")) for n in range(40)], "not shown", "0 of the 40"),
        ([SceneGraph.empty(str(n)) for n in range(40)], "not shown", "another detector"),
    ],
)
def test_the_sentences(predictions, finding, advice, caplog):
    verdict = compare_with_baselines(TRUTH, TRAIN, predictions)
    assert finding in verdict.sentences[0] and advice in verdict.sentences[1]
    assert "untuned" not in verdict.to_text("test") and not caplog.records


@pytest.mark.parametrize("count", [1, 3])
def test_a_few_photos_prove_nothing(count):
    truth = photos(*["under"] * count)
    verdict = compare_with_baselines(table(truth), TRAIN, truth)
    assert verdict.differences[FREQUENCY]["R@50"].value == 1
    text = verdict.to_text("test")
    assert "not shown to be better" in text and f"only {count} test image" in text
    assert ("95% intervals" in text) == (count > 1)


@pytest.mark.parametrize("count", [1, 3])
def test_without_true_relations_only_the_objects_are_scored(count):
    verdict = compare_with_baselines(
        table(map(photo, range(count))), TRAIN, photos(*["on"] * count)
    )
    assert [*verdict.scores[MODEL]] == ["mAP50"]
    assert "No test image has a relation" in verdict.to_text("test")


def test_without_true_objects_nothing_is_scored():
    verdict = compare_with_baselines(table([SceneGraph.empty("0")]), TRAIN, photos("on"))
    assert verdict.to_text("test").startswith("No test image has an object")


@pytest.fixture
def fit_words(scenes, tmp_path_factory):
    backbone = save_backbone(tmp_path_factory.mktemp("hub") / "backbone")

    def words(folder, settings=(), *flags):
        data = str(scenes["DATASETS.TRAIN"])
        quick = {
            "MODEL.DETECTOR.OPTIONS.backbone": backbone,
            "DATALOADER.NUM_WORKERS": 0,
            "SOLVER.MAX_ITER": 8,
        }
        pairs = (quick | dict(settings)).items()
        sets = [word for key, value in pairs for word in ("--set", key, str(value))]
        return ["fit", data, "--out", str(folder), "--detections", data, *sets, *flags]

    return words


def validated_steps(said):
    return [*map(int, re.findall(r"^Validation at step (\d+)/8 on \w+: R@20 .*%\.$", said, re.M))]


def test_training_images_with_no_relation_are_refused_whatever_the_vocabulary(
    scene_records, tmp_path, capsys
):
    data = tiny.write_records(tmp_path / "g.jsonl", [r | {"relations": []} for r in scene_records])
    write_vocabulary(tmp_path / "g.vocabulary.json", synthetic.VOCABULARY)
    assert main(["fit", str(data), "--model", "open-vocab", "--out", str(tmp_path / "run")]) == 2
    assert "g.jsonl: its training images have no relations" in capsys.readouterr().err


def test_a_file_in_the_working_directory_does_not_replace_the_recipe(tmp_path, monkeypatch):
    shipped = fit._recipe({})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fit_small.yaml").write_text("SEED: 7")
    assert fit._recipe({}) == shipped


def test_watching_the_held_out_share_decides_nothing(fit_words, tmp_path, capsys):
    plateau = {"SOLVER.SCHEDULE.TYPE": "WarmupReduceLROnPlateau", "SOLVER.SCHEDULE.THRESHOLD": 1}
    plateau["SOLVER.SCHEDULE.PATIENCE"] = 1
    watched, blind = tmp_path / "watched", tmp_path / "blind"
    assert main(fit_words(watched, plateau)) == 0
    out, said = capsys.readouterr()
    assert validated_steps(said) == [2, 4, 6, 8]
    assert "It decides nothing" in said and "SGG eval" not in said
    assert out.endswith((watched / "verdict.txt").read_text()) and "gain over frequency" in out
    saved = json.loads((watched / "verdict.json").read_text())["test_sets"]["train_held_out"]
    tested = json.loads((watched / "inference/train_held_out/metrics.json").read_text())
    for key in ("R@20", "R@50", "mAP50"):
        assert saved["scores"][MODEL][key]["value"] == tested[key]

    assert main(fit_words(watched, plateau)) == 0
    again, said = capsys.readouterr()
    assert again == out and not validated_steps(said)

    unsaved = {"SOLVER.TO_VAL": False, "TEST.SAVE_PREDICTIONS": False}
    assert main(fit_words(blind, plateau | unsaved)) == 0
    assert not validated_steps(capsys.readouterr().err)
    assert tiny.same_weights(watched, blind) and not (watched / "model_best.pth").exists()
    assert (blind / "verdict.txt").read_text() == (watched / "verdict.txt").read_text()
    assert not [*blind.rglob("*predictions*")]


def test_a_validation_split_is_used_and_no_test_set_gives_no_verdict(
    fit_words, scenes, tmp_path, capsys
):
    assert (
        main(fit_words(tmp_path, {"DATASETS.VAL": scenes["DATASETS.TRAIN"]}, "--hold-out", "0"))
        == 0
    )
    out, said = capsys.readouterr()
    assert validated_steps(said) == [2, 4, 6, 8] and "SGG eval" not in said
    assert (tmp_path / "model_best.pth").exists() and "decides nothing" not in said
    assert "No image was held out" in out


def test_a_run_that_began_without_validations_resumes(fit_words, tmp_path, capsys, monkeypatch):
    run, step = fit.run_training, TrainStep.__call__

    def stopping(*arguments, **options):
        signal.raise_signal(signal.SIGTERM)
        return step(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(fit, "run_training", lambda config, **_: run(config))
        patch.setattr(fit, "_val_period", lambda steps: 75)
        patch.setattr(TrainStep, "__call__", stopping)
        assert main(fit_words(tmp_path)) == 143
    capsys.readouterr()
    assert main(fit_words(tmp_path)) == 0
    said = capsys.readouterr().err
    assert "Resuming from" in said and validated_steps(said) == [2, 4, 6, 8]


def test_the_untuned_model_gets_a_row(fit_words, tmp_path, capsys, monkeypatch):
    fit_head = fit._fit_head

    def untuned(truth):
        return (replace(graph, boxes=graph.boxes + 1000) for graph in truth)

    monkeypatch.setattr(fit, "_fit_head", lambda *given: fit_head(*given, untuned))
    assert main(fit_words(tmp_path, {"SOLVER.MAX_ITER": 1})) == 0
    assert re.search(r"^untuned model( +0\.0 \[0\.0, 0\.0\]){4}$", capsys.readouterr().out, re.M)


@pytest.mark.slow
def test_two_processes_give_one_verdict_on_one_photo(fit_words, tmp_path):
    words = fit_words(tmp_path, {"TEST.SAVE_PREDICTIONS": False}, "--hold-out", "0.1")
    command = [sys.executable, *tiny.torchrun(), "-m", "sgg", *words]
    run = subprocess.run(command, env=tiny.environment(), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("1 test image of") == 1 and validated_steps(run.stderr) == [2, 4, 6, 8]
