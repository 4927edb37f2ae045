"""Debiasing methods and relation NMS, through the commands."""

import json
import shlex
import subprocess
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
import torch

import sgg
from sgg.checkpoints.file import read_checkpoint, write_checkpoint
from sgg.checkpoints.resolve import SHIPPED_WEIGHTS
from sgg.cli.main import main
from sgg.config.build.datasets import Datasets
from sgg.config.build.model import build_model
from sgg.data.synthetic import VOCABULARY
from sgg.debias import DEBIAS_METHODS, Debias
from sgg.models.relation.head import HEADS
from sgg.runtime.world import DistContext
from sgg.structures.protocol import Protocol
from sgg.tasks.scene_graph.train_loader import TrainLoader
from tests import tiny
from tests.reference.recorded import CASES, words
from tests.tasks.scene_graph.test_eval_loop import metrics, run_test
from tests.tiny import HEAD

METHOD, OPTIONS = f"{HEAD}.DEBIAS.METHOD", f"{HEAD}.DEBIAS.OPTIONS"
REWEIGHTING = {METHOD: "reweighting", f"{OPTIONS}.beta": 0.9}
RESAMPLING = {METHOD: "resampling", f"{OPTIONS}.threshold": 1.0}
ADJUSTED = {METHOD: "logit_adjustment", f"{OPTIONS}.tau": 2.0}
COUNTS = tuple(4.0**n for n in range(len(VOCABULARY.predicates)))


def predictions(folder):
    return next(folder.rglob("predictions.jsonl")).read_bytes().replace(b"../", b"")


@pytest.fixture(scope="module")
def reweighted(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reweighted")
    assert tiny.train(folder, scenes, "predcls", REWEIGHTING, test=True) == 0
    return folder


@pytest.mark.parametrize("protocol", ["predcls", "sgcls", "sgdet"])
@pytest.mark.parametrize("head", [name for name in HEADS if name != "FrequencyPredictor"])
def test_each_method_acts_with_each_head(head, protocol):
    batch = tiny.random_batch([7, 0])

    def model(method):
        torch.manual_seed(0)
        config = tiny.config(protocol, {f"{HEAD}.PREDICTOR": head}, method)
        built = build_model(config, VOCABULARY, predicate_counts=COUNTS)
        if protocol == "sgdet":  # an untrained detector would match no true object
            built.detect = lambda batch, _: built.detector.detect(batch, Protocol.SGCLS)
        return built

    methods = ({}, REWEIGHTING, RESAMPLING, ADJUSTED)
    plain, weighted, resampled, adjusted = (model(m).train()(batch)["loss_rel"] for m in methods)
    assert weighted != plain != resampled and adjusted == plain
    with torch.no_grad():
        before, after = (model(m).eval().predict(batch)[0] for m in ({}, ADJUSTED))
    assert after.probabilities[:, 1].sum() > before.probabilities[:, 1].sum()


@pytest.mark.parametrize("method", [REWEIGHTING, RESAMPLING])
def test_a_run_resumes_exactly(method, scenes, detector, tmp_path):
    for folder, steps in (("whole", 5), ("parts", 2), ("parts", 5)):
        schedule = {"SOLVER.MAX_ITER": steps, "SOLVER.TO_VAL": False}
        assert tiny.train(tmp_path / folder, scenes, detector, "sgdet", method, schedule) == 0
    assert tiny.same_weights(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.slow
@pytest.mark.parametrize("method", [REWEIGHTING, RESAMPLING])
def test_two_processes_resume_exactly(method, scenes, detector, tmp_path):
    for folder, steps in (("whole", 5), ("parts", 2), ("parts", 5)):
        layers = (scenes, detector, "sgcls", method, {"SOLVER.MAX_ITER": steps})
        command = tiny.command(tmp_path / folder, *layers, launcher=tiny.torchrun())
        run = subprocess.run(command, env=tiny.environment(), capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
    assert tiny.same_weights(tmp_path / "whole", tmp_path / "parts")


def test_all_processes_list_an_image_with_a_rare_predicate_more_often(scene_records, tmp_path):
    rows = [
        row | {"relations": [relation | {"predicate": "on"} for relation in row["relations"][:5]]}
        for row in scene_records[:5]
    ]
    rows[3]["relations"][0]["predicate"] = "near"  # one in 25, so three repeats
    data = {"DATASETS.TRAIN": tiny.write_records(tmp_path / "train.jsonl", rows)}
    config = tiny.config("predcls", data, RESAMPLING | {f"{OPTIONS}.threshold": 0.36})
    datasets = Datasets(config)
    counts = datasets.predicate_counts(VOCABULARY)
    model = build_model(config, VOCABULARY, predicate_counts=counts)
    seen = []
    for rank in (0, 1):
        with closing(
            TrainLoader(config, datasets.train, model, DistContext(rank, 2)).steps(0, 7)
        ) as steps:
            seen.append([image for step in steps for image in step.image_ids])
    assert seen[0] == seen[1]
    assert Counter(seen[0]) == {row["id"]: 6 if row is rows[3] else 2 for row in rows}


def test_logit_adjustment_needs_only_the_checkpoint(sgcls_run, scenes, tmp_path, capsys):
    stored = read_checkpoint(sgcls_run / "model_final.pth")
    counted = Counter(p for graph in sgg.read(scenes["DATASETS.TRAIN"]) for p in graph.predicates)
    assert stored.predicate_counts == tuple(counted[p] for p in stored.vocabulary.predicates)

    alone = {"DATASETS.TRAIN": tmp_path / "gone.jsonl"}
    for name, tau in (("zero", 0.0), ("two", 2.0)):
        assert run_test(sgcls_run, tmp_path / name, alone, ADJUSTED, {f"{OPTIONS}.TAU": tau}) == 0
        assert f"Debiasing: logit_adjustment (tau {tau}) at test time." in capsys.readouterr().out
    assert predictions(tmp_path / "zero") == predictions(sgcls_run) != predictions(tmp_path / "two")

    truth = next(iter(sgg.read(scenes["DATASETS.TEST"])))
    plain, adjusted = (
        sgg.load(sgcls_run, settings=method).predict(truth.image, boxes=truth.boxes)
        for method in ({}, ADJUSTED | {f"{OPTIONS}.tau": 10})
    )
    assert max(counted[p] for p in adjusted.predicates) < max(counted[p] for p in plain.predicates)


def test_a_checkpoint_without_counts_takes_them_from_its_data(sgcls_run, tmp_path, capsys):
    old = tmp_path / "old.pth"
    stored = read_checkpoint(sgcls_run / "model_final.pth")
    write_checkpoint(replace(stored, path=old, predicate_counts=None))
    for name, model in (("old", old), ("new", sgcls_run)):
        assert run_test(model, tmp_path / name, ADJUSTED) == 0
    assert predictions(tmp_path / "old") == predictions(tmp_path / "new")
    assert run_test(old, tmp_path / "none", ADJUSTED, {"DATASETS.TRAIN": tmp_path / "gone"}) == 2
    assert "Name the training data as DATASETS.TRAIN" in capsys.readouterr().err


def test_the_originals_checkpoints_take_only_test_time_methods(
    recorded_data, recorded_weights, tmp_path, capsys
):
    case = CASES["causal_motifs_sum_tde_sgcls"]
    small = {"INPUT__MIN_SIZE_TEST": 64, "MODEL__WEIGHT": recorded_weights(case)}
    for method, status in (("none", 0), ("logit_adjustment", 0), ("reweighting", 2)):
        arguments = words(case, **small, OUTPUT_DIR=tmp_path / method)
        assert main(["test", *arguments, METHOD, method]) == status
    said = capsys.readouterr().err
    assert said.count("takes those of VG_stanford_filtered_with_attribute_train") == 1
    assert "this checkpoint was trained with none" in said
    assert predictions(tmp_path / "none") != predictions(tmp_path / "logit_adjustment")


def test_the_report_names_what_was_applied(reweighted, tmp_path, capsys):
    trained = (
        "Debiasing: reweighting (scheme effective_number, beta 0.9, background 1.0) in training"
    )
    for name, asked in (("stored", {}), ("none", {METHOD: "none"})):
        assert run_test(reweighted, tmp_path / name, asked) == 0
        assert f"{trained}." in capsys.readouterr().out
    assert run_test(reweighted, tmp_path / "both", ADJUSTED) == 0
    assert f"{trained} and logit_adjustment (tau 2.0) at test time." in capsys.readouterr().out
    assert predictions(tmp_path / "none") == predictions(reweighted)
    assert predictions(tmp_path / "both") != predictions(reweighted)


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({METHOD: "resampling"}, "but this checkpoint was trained with reweighting"),
        ({f"{OPTIONS}.beta": 0.5}, "beta is 0.5, but this checkpoint was trained with 0.9"),
        ({METHOD: "TDE"}, "CAUSAL.EFFECT_TYPE to it instead"),
        ({METHOD: "logit_adjust"}, "Did you mean 'logit_adjustment'? The choices are none,"),
        ({METHOD: "logit_adjustment", f"{OPTIONS}.tao": 1}, "Did you mean 'tau'?"),
        ({METHOD: "logit_adjustment", f"{OPTIONS}.tau": -1}, ">= 0"),
        ({METHOD: "none", f"{OPTIONS}.tau": 1}, "tau is not an option of the METHOD none"),
    ],
)
def test_what_cannot_be_applied_is_refused(asked, said, reweighted, tmp_path, capsys):
    assert run_test(reweighted, tmp_path, asked) == 2
    assert said in capsys.readouterr().err
    with pytest.raises(sgg.SggError) as refusal:
        sgg.load(reweighted, settings=asked)
    assert said in str(refusal.value)


def test_a_head_with_nothing_to_train_takes_only_a_test_time_method(scenes, tmp_path, capsys):
    counted = (scenes, "predcls", {f"{HEAD}.PREDICTOR": "FrequencyPredictor"})
    assert tiny.train(tmp_path / "refused", *counted, REWEIGHTING) == 2
    assert "this head has no trainable parameters" in capsys.readouterr().err
    assert tiny.train(tmp_path / "run", *counted, ADJUSTED, test=True) == 0
    assert run_test(tmp_path / "run", tmp_path / "plain", {METHOD: "none"}) == 0
    assert predictions(tmp_path / "run") != predictions(tmp_path / "plain")


def test_fine_tuning_takes_the_state_of_the_new_data(reweighted, scenes, tmp_path):
    start = {"MODEL.WEIGHT": reweighted, f"{OPTIONS}.beta": 0, "SOLVER.MAX_ITER": 1}
    assert tiny.train(tmp_path, scenes, "predcls", REWEIGHTING, start) == 0
    name = "debiasing.trained.weights"
    assert tiny.saved(tmp_path)["model"][name].eq(1).all()
    assert not tiny.saved(reweighted)["model"][name].eq(1).all()


def test_repeats_that_list_no_image_are_refused(scenes, tmp_path, monkeypatch, capsys):
    class Nothing(Debias):
        def repeats(self, images):
            return [0] * len(images)

    monkeypatch.setitem(DEBIAS_METHODS._entries, "nothing", Nothing)
    assert tiny.train(tmp_path, scenes, "predcls", {METHOD: "nothing"}) == 2
    assert "Nothing.repeats must return" in capsys.readouterr().err


@pytest.mark.parametrize("protocol", ["predcls", "sgcls", "sgdet"])
def test_relation_nms_is_reported_and_its_ranks_give_the_metrics(
    protocol, sgcls_run, scene_records, tmp_path, capsys
):
    for row in scene_records:  # every object twice, as annotators often have it
        row["objects"] *= 2
    data = {"DATASETS.TEST": tiny.write_records(tmp_path / "twice.jsonl", scene_records[:2])}
    assert run_test(sgcls_run, tmp_path / "off", data, tiny.PROTOCOLS[protocol]) == 0
    assert "Relation NMS" not in capsys.readouterr().out
    nms = {"TEST.RELATION.NMS": 0.6}
    assert run_test(sgcls_run, tmp_path / "on", data, tiny.PROTOCOLS[protocol], nms) == 0
    out, said = capsys.readouterr()
    assert "Relation NMS at IoU 0.6" in out
    (command,) = [line for line in said.splitlines() if line.startswith("sgg score")]
    assert main(shlex.split(command)[1:]) == 0
    off, on = metrics(tmp_path / "off"), metrics(tmp_path / "on")
    assert json.loads(capsys.readouterr().out) == on
    assert on["ngR@100"] == off["ngR@100"]
    assert b'"rank"' in predictions(tmp_path / "on") and b'"rank"' not in predictions(
        tmp_path / "off"
    )


def test_the_starter_holds_its_counts():
    stored = read_checkpoint(SHIPPED_WEIGHTS["starter"])
    counts = dict(zip(stored.vocabulary.predicates, stored.predicate_counts, strict=True))
    assert max(counts, key=counts.get) == "on" and min(counts.values()) > 0
