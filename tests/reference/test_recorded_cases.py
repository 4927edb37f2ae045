"""The test tool gives what the original gave."""

import json
import re
import runpy
import sys
from dataclasses import replace

import numpy as np
import pytest

import sgg
from sgg.evaluation.evaluator import Evaluator
from sgg.evaluation.reporting.text import original_report
from sgg.evaluation.zero_shot import read_zero_shot
from sgg.formats.vocabulary_file import vg150
from sgg.structures.boxes import scale_boxes
from sgg.structures.graph import names
from sgg.structures.protocol import Protocol
from sgg.tasks.scene_graph import eval_loop
from tests.reference.recorded import CASES, HERE, ROOT, words

TEST_SET = "VG_stanford_filtered_with_attribute_test"
SCORE_LIMIT = {"predcls": 3e-4, "sgcls": 3e-4, "sgdet": 5e-3}
BOX_LIMIT = 0.1
ONE_BOX = "1606"
NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] if name.startswith("full") else [])
    for name, case in CASES.items()
    if case["predictions"].endswith(".npz")
]


def run_test_tool(arguments, monkeypatch):
    tool = str(ROOT / "tools/relation_test_net.py")
    monkeypatch.setattr(sys, "argv", [tool, *arguments])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(tool, run_name="__main__")
    assert ended.value.code == 0


@pytest.fixture
def every_pair(monkeypatch):
    """The saved predictions keep only the best triplets; this sees all scores on their way."""
    seen, predict = {}, eval_loop.EvalLoop.predict

    def watch(*arguments, **options):
        for sample, prediction in predict(*arguments, **options | {"wanted": None}):
            seen[sample.graph.id] = sample, prediction
            yield sample, prediction

    monkeypatch.setattr(eval_loop.EvalLoop, "predict", watch)
    return seen


def test_every_case_is_run():
    assert len(NAMES) == len(CASES) - 1 == 33  # the other is that of the custom images


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *(pytest.param(*name.values, "cpu", marks=name.marks) for name in NAMES),
        pytest.param("causal_motifs_sum_tde_sgdet", "cuda", marks=pytest.mark.cuda),
    ],
)
def test_case(
    name, device, recorded_data, recorded_weights, every_pair, tmp_path, monkeypatch, capsys
):
    case = CASES[name]
    settings = {"MODEL__WEIGHT": recorded_weights(case), "MODEL__DEVICE": device}
    run_test_tool(words(case, **settings, OUTPUT_DIR=tmp_path), monkeypatch)
    results = tmp_path / "inference" / TEST_SET
    graphs = {graph.id: graph for graph in sgg.read(results / "predictions.jsonl")}
    recorded = np.load(HERE / case["predictions"])
    limit = SCORE_LIMIT[case["protocol"]]

    assert list(graphs) == [str(image) for image in recorded["image_ids"]]
    for image, graph in graphs.items():
        sample, prediction = every_pair[image]
        labels, object_scores = recorded[f"{image}/labels"], recorded[f"{image}/scores"]
        if name == "causal_vtranse_sum_tde_predcls":
            # Its own guesses at the given labels show only in the order of its pairs.
            assert list(graph.labels) == list(sample.graph.labels[sample.kept])
            assert (graph.object_scores == 1).all()
        else:
            assert list(graph.labels) == [vg150().objects[n - 1] for n in labels]
            assert np.abs(graph.object_scores - object_scores).max() <= limit
            object_scores = graph.object_scores
        if "attribute" in name:
            check_attributes(graph, prediction, recorded[f"{image}/attribute_scores"], limit)
        assert np.abs(graph.boxes - recorded[f"{image}/boxes"]).max() <= BOX_LIMIT
        assert np.allclose(
            scale_boxes(prediction.boxes.numpy(), sample.size, sample.full_size),
            graph.boxes,
            atol=1e-3,
        )
        if len(graph.boxes) == 1:
            assert len(graph.pairs) == 0
            continue
        assert len(prediction.pairs) == recorded[f"{image}/num_pairs"]
        row_of = {tuple(pair): row for row, pair in enumerate(prediction.pairs.tolist())}
        rows = [row_of[tuple(pair)] for pair in recorded[f"{image}/rel_pair_idxs"].tolist()]
        ours = prediction.probabilities.numpy()
        assert np.abs(ours[rows] - recorded[f"{image}/rel_scores"]).max() <= limit
        ranked = ours[:, 1:].max(1) * object_scores[prediction.pairs.numpy()].prod(1)
        assert np.abs(ranked[rows] - ranked[: len(rows)]).max() <= limit

    printed, scores = capsys.readouterr().out, score(graphs, case, recorded_data)
    assert original_report(scores) in printed
    assert json.loads((results / "metrics.json").read_text()) == scores.to_dict()
    if not case.get("all_scores_tied"):
        graphs[ONE_BOX] = with_placeholder(graphs[ONE_BOX], recorded)
        check_metrics(score(graphs, case, recorded_data), graphs, case)


def check_attributes(graph, prediction, recorded, limit):
    assert np.abs(prediction.attributes.numpy() - recorded).max() <= limit
    for listed, scores in zip(graph.attributes, recorded[:, 1:], strict=True):
        of_listed = scores[[vg150().attributes.index(name) for name in listed]]
        best = np.sort(scores[scores >= 0.5])[::-1][:10]
        assert len(listed) and np.allclose(of_listed, best, rtol=0, atol=2 * limit)


def score(graphs, case, data):
    zero_shot = read_zero_shot(data / "zeroshot_triplet.pytorch", vg150())
    evaluator = Evaluator(vg150(), Protocol(case["protocol"]), zero_shot=zero_shot)
    for truth in sgg.read(TEST_SET):
        evaluator.update(truth, graphs[truth.id])
    return evaluator.compute()


def with_placeholder(graph, recorded):
    """The original relates a lone box to itself, and its recorded recalls count that."""
    if len(graph.boxes) > 1:
        return graph
    return replace(
        graph,
        pairs=np.zeros((50, 2), np.int64),
        predicates=names(vg150().predicates),
        relation_scores=recorded[f"{ONE_BOX}/rel_scores"][0, 1:],
        ranks=None,
    )


def map_as_miscounted(graphs):
    """The original counts a detection of the set's very first true box as wrong."""
    evaluator = Evaluator(vg150(), None)
    for position, truth in enumerate(sgg.read(TEST_SET)):
        boxes = truth.boxes.copy()
        boxes[0] += 0 if position else 10_000
        evaluator.update(replace(truth, boxes=boxes), graphs[truth.id])
    return evaluator.compute()["mAP50"]


def check_metrics(scores, graphs, case):
    expected = {re.sub("^mAP$", "mAP50", k.replace("-", "")): v for k, v in case["metrics"].items()}
    if case["protocol"] == "predcls":
        assert scores["mAP50"] == 1
    assert round(map_as_miscounted(graphs), 4) == expected.pop("mAP50")
    assert {key: float(f"{scores[key]:.4f}") for key in expected} == expected
    for ours, theirs in (("mR@100", "recall"), ("ngmR@100", "ng_recall")):
        found = {name: round(r, 4) for name, r in scores["per_predicate"][ours].items() if r}
        assert found == case[f"{theirs}_at_100_by_predicate"]


def test_custom_images_need_no_data_set(recorded_weights, tmp_path, monkeypatch):
    case = CASES["custom_causal_motifs_sum_tde"]
    monkeypatch.setenv("SGG_DATA_DIR", str(tmp_path / "nothing"))
    monkeypatch.chdir(HERE)
    settings = {"MODEL__WEIGHT": recorded_weights(case), "DETECTED_SGG_DIR": tmp_path / "out"}
    run_test_tool(words(case, OUTPUT_DIR=tmp_path, **settings), monkeypatch)

    assert sorted(path.name for path in tmp_path.rglob("*.*")) == [
        "custom_data_info.json",
        "custom_prediction.json",
    ]
    info = json.loads((tmp_path / "out/custom_data_info.json").read_text())
    assert info["ind_to_classes"] == ["__background__", *vg150().objects]
    assert info["ind_to_predicates"] == ["__background__", *vg150().predicates]
    written = json.loads((tmp_path / "out/custom_prediction.json").read_text())
    recorded = json.loads((HERE / case["predictions"]).read_text())
    for theirs, (photo, pairs) in zip(recorded.values(), case["num_pairs"].items(), strict=True):
        ours = written[str(info["idx_to_files"].index(photo))]
        assert list(ours)[: len(theirs)] == list(theirs)
        assert ours["bbox_labels"] == theirs["bbox_labels"]
        assert np.allclose(ours["bbox"], theirs["bbox"], rtol=0, atol=BOX_LIMIT)
        assert np.allclose(ours["bbox_scores"], theirs["bbox_scores"], rtol=0, atol=5e-3)
        assert len(ours["rel_pairs"]) == pairs
        assert np.allclose(ours["rel_scores"][:100], theirs["rel_scores"], rtol=0, atol=5e-3)
        rows = [ours["rel_pairs"].index(pair) for pair in theirs["rel_pairs"]]
        assert [ours["rel_labels"][row] for row in rows] == theirs["rel_labels"]
        found = np.array(ours["rel_all_scores"])[rows]
        assert np.allclose(found, theirs["rel_all_scores"], rtol=0, atol=5e-3)
