"""The retrieval model against its formulas, its metrics against a count, and whole runs."""

import itertools
import json
import random
import runpy
import shutil
import statistics
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import sgg
from sgg.cli.main import main
from sgg.structures.vocabulary import Vocabulary
from sgg.tasks.retrieval.metrics import KS, own_ranks, rank_metrics
from sgg.tasks.retrieval.model import (
    GraphBatch,
    LabelGraph,
    RetrievalModel,
    contrastive_loss,
    triplet_loss,
)
from tests import tiny

TRAIN, VAL, TEST = 96, 8, 40
WHO = ("man", "woman", "dog", "cat", "bird", "horse")
WHERE = ("table", "bed", "car", "boat", "bench", "fence")
ORIGINAL_CONFIG = ("--config-file", str(tiny.ROOT / "configs/e2e_relation_X_101_32_8_FPN_1x.yaml"))
RESULTS = "inference/retrieval_test"


def words(settings):
    return [str(word) for pair in settings.items() for word in pair]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, graphs, captions = tmp_path_factory.mktemp("retrieval"), [], []
    scenes = [*itertools.product(WHO, ("on", "under", "behind", "above"), WHERE)]
    random.Random(0).shuffle(scenes)
    for number, (who, predicate, where) in enumerate(scenes):
        objects = [{"label": label, "box": [0, 0, 9, 9]} for label in (who, where)]
        relations = [{"subject": 0, "predicate": predicate, "object": 1}]
        # Neither a bare graph nor a caption without objects may drop out of the gallery.
        graphs.append(
            {"id": number} | ({"objects": objects, "relations": relations}, {})[number == 3]
        )
        captions.append(f"{number}\t{'...' if number == 5 else f'a {who} {predicate} a {where}'}\n")
    (folder / "captions.tsv").write_text("".join(captions))
    return {
        "DATASETS.TEST": tiny.write_records(folder / "graphs.jsonl", graphs),
        "DATASETS.CAPTIONS": folder / "captions.tsv",
        "RETRIEVAL.TEST_IMAGES": TEST,
        "RETRIEVAL.VAL_IMAGES": VAL,
        "RETRIEVAL.GALLERY_SIZES": (10, TEST),
        "RETRIEVAL.EMBED_DIM": 32,
        "SOLVER.BASE_LR": 0.0003,
        "SOLVER.MAX_ITER": 24,
        "SOLVER.VAL_PERIOD": 24,
        "SOLVER.CHECKPOINT_PERIOD": 12,
        "MODEL.DEVICE": "cpu",
    }


def train(folder, data, *more):
    config = ["--config-file", "retrieval.yaml"]
    return main(["train", *config, *words(data), "OUTPUT_DIR", str(folder), *map(str, more)])


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert train(folder, data) == 0
    return folder


def tool(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(tiny.ROOT / f"tools/image_retrieval_{name}.py"), run_name="__main__")
    return ended.value.code


def results(folder):
    rows = json.loads((folder / RESULTS / "metrics.json").read_text())["results"]
    return {(row["method"], row["gallery"]): row for row in rows}


def counted(scores):
    """Sort each query's gallery, and look its own graph up."""
    ranks = [
        sorted(range(len(row)), key=lambda column, row=row: -row[column]).index(query) + 1
        for query, row in enumerate(scores)
    ]
    recalls = {f"R@{k}": sum(rank <= k for rank in ranks) / len(ranks) for k in KS}
    return recalls | {"median_rank": statistics.median(ranks), "mean_rank": statistics.mean(ranks)}


def test_the_encoder_follows_the_formula_with_incidence_by_instance():
    torch.manual_seed(0)
    model = RetrievalModel(Vocabulary(("a", "b"), ("p", "q")), 6).eval()
    graphs = [
        LabelGraph(["a", "b", "a", "new"], [(0, 1, "p"), (1, 1, "q"), (3, 0, "new")]),
        LabelGraph([], []),
        LabelGraph(["b", "a"], [(1, 0, "q")]),
    ]
    for graph, code in zip(
        graphs, model.encode(GraphBatch.of(graphs, model.vocabulary)), strict=True
    ):
        names = [{"a": 1, "b": 2}.get(name, 0) for name in graph.entities]
        q = model.entity.weight[names]
        for layer in model.rounds:
            h = torch.zeros(6)
            for s, o, name in graph.relations:
                rows = (names[s], names[o], {"p": 1, "q": 2}.get(name, 0))
                tables = (model.subject, model.object, model.predicate)
                v = torch.cat([table.weight[row] for table, row in zip(tables, rows, strict=True)])
                for e in {s, o}:
                    h = h + layer.relation(v).relu() * layer.entity(q[e]).relu() / len({s, o})
            q = q + layer.update(h)
        torch.testing.assert_close(code, model.output(q.sum(0)))


def test_the_loss_is_the_mean_of_the_published_one_over_all_negatives():
    images, texts = 3 * torch.rand(2, 4, 5, generator=torch.Generator().manual_seed(0))

    def hinge(own, other):
        near, far = (F.smooth_l1_loss(images[own], texts[n], beta=1 / 9) for n in (own, other))
        return max(0.0, 1 + float(near - far))

    terms = [hinge(i, j) + hinge(j, i) for i, j in itertools.permutations(range(4), 2)]
    assert float(triplet_loss(images, texts)) == pytest.approx(statistics.mean(terms))


def test_the_contrastive_loss_has_each_caption_choose_an_image():
    images, texts = torch.tensor([[[2.0, 0], [0, 3]], [[1, 0], [1, 1]]])
    expected = (np.log(1 + np.exp(-10)) + np.log(2)) / 2
    assert float(contrastive_loss(images, texts)) == pytest.approx(expected)


def test_ranks_match_a_count_with_many_ties():
    scores = np.random.default_rng(0).integers(0, 4, (150, 150)).astype(np.float32)
    assert rank_metrics(own_ranks(scores)) == pytest.approx(counted(scores.tolist()))
    assert rank_metrics(own_ranks(np.eye(150)))["R@1"] == 1
    assert rank_metrics(own_ranks(np.ones((150, 150))))["R@20"] == 20 / 150


def test_a_run_learns_and_its_metrics_match_a_count(run, data):
    codes, reported = np.load(run / RESULTS / "codes.npz"), results(run)
    assert codes["ids"].tolist() == [str(number) for number in range(TEST)]
    assert reported["model", TEST]["R@5"] > 5 * 5 / TEST
    similarities = codes["captions"] @ codes["graphs"].T
    searched = np.zeros((TEST, TEST))
    gallery = sgg.open_index(list(sgg.read(data["DATASETS.TEST"]))[:TEST])
    for row, line in enumerate(data["DATASETS.CAPTIONS"].read_text().splitlines()[:TEST]):
        for hit in sgg.search(gallery, line.partition("\t")[2], top=TEST) if row != 5 else ():
            searched[row, int(hit["id"])] = hit["score"]
    for (method, size), row in reported.items():
        expected = counted({"model": similarities, "search": searched}[method][:size, :size])
        assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert len(reported) == 4
    for row in reported["model", TEST]["by_threshold"]:
        assert row["R@50"] == np.mean(similarities.diagonal() >= row["threshold"])


def test_the_schedule_counts_epochs_and_resuming_is_exact(run, data, tmp_path):
    half = f"model_{12 * TRAIN // 32:07d}.pth"
    shutil.copy(run / half, tmp_path)
    assert train(tmp_path, data) == 0
    assert tiny.same_weights(run, tmp_path) and results(run) == results(tmp_path)
    assert tiny.saved(run)["config"]["SOLVER.MAX_ITER"] == 24
    assert len(tiny.saved(run)["training"]["images"]) == TRAIN


def test_the_tools_take_the_originals_command_lines(run, data, tmp_path, monkeypatch, capsys):
    own = {key: data[key] for key in data if not key.startswith("SOLVER")}
    own |= {"DATASETS.TRAIN": "()", "DATASETS.VAL": "()", "OUTPUT_DIR": tmp_path}
    own |= {"SOLVER.IMS_PER_BATCH": 32, "SOLVER.SCHEDULE.TYPE": "WarmupMultiStepLR"}
    own |= {"SOLVER.MAX_ITER": 1, "SOLVER.PRE_VAL": False}
    assert tool("main", monkeypatch, "--local_rank=0", *ORIGINAL_CONFIG, *words(own)) == 0
    assert "sgg search" in capsys.readouterr().out and results(tmp_path) != results(run)

    # The named weights win over the folder's, and bring their width, captions and splits.
    named = {"MODEL.PRETRAINED_DETECTOR_CKPT": run / "model_best.pth", "OUTPUT_DIR": tmp_path}
    named |= {"DATASETS.TEST": data["DATASETS.TEST"], "DATASETS.TO_TEST": "test"}
    assert tool("test", monkeypatch, "--gallery-size", 10, *ORIGINAL_CONFIG, *words(named)) == 0
    assert results(tmp_path) == {key: row for key, row in results(run).items() if key[1] == 10}
    assert tool("test", monkeypatch, *ORIGINAL_CONFIG, *words(named), "--gallery-size", 41) == 2
    assert "has 40 images with captions" in capsys.readouterr().err


def test_other_splits_are_tested_and_a_leak_is_named(run, tmp_path, capsys):
    command = ["test", "--model", str(run), "--out", str(tmp_path), "RETRIEVAL.RANK_BY", "model"]
    assert main([*command, "DATASETS.TO_TEST", "val"]) == 0
    ranks = tiny.records(tmp_path / "inference/retrieval_val/ranks.jsonl")
    assert [row["id"] for row in ranks] == [str(TEST + n) for n in range(VAL)]
    assert "was trained on" not in capsys.readouterr().err
    assert main([*command, "RETRIEVAL.TEST_IMAGES", "50", "RETRIEVAL.GALLERY_SIZES", "50"]) == 0
    assert "was trained on 2 of the gallery's images" in capsys.readouterr().err


def test_the_search_is_scored_with_no_model(run, data, tmp_path, monkeypatch):
    alone = words(data | {"RETRIEVAL.RANK_BY": "search", "OUTPUT_DIR": tmp_path})
    assert tool("test", monkeypatch, "--config-file", "retrieval.yaml", *alone) == 0
    assert results(tmp_path) == {key: row for key, row in results(run).items() if "search" in key}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (("SOLVER.IMS_PER_BATCH", 1), "needs two images"),
        (("RETRIEVAL.TEST_IMAGES", 5000), "0 images with captions are left to train on"),
        (("DATASETS.CAPTIONS", ""), "Retrieval needs captions"),
        (
            ("DATASETS.CAPTIONS", "other.txt"),
            "ids are 0, 1, 2, and 141 more, and the captions' are x",
        ),
        (("MODEL.WEIGHT", "starter"), "holds no retrieval model"),
    ],
)
def test_bad_settings_are_refused_before_training(
    settings, said, data, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SGG_DATA_DIR", raising=False)
    (tmp_path / "other.txt").write_text("x a cat")
    assert train(tmp_path / "run", data, *settings) == 2
    assert said in capsys.readouterr().err and not [*tmp_path.rglob("*.pth")]


def test_other_captions_do_not_resume_a_run(run, data, tmp_path, capsys):
    shutil.copy(run / "model_final.pth", tmp_path)
    (tmp_path / "c.tsv").write_text(data["DATASETS.CAPTIONS"].read_text().replace("dog", "cow"))
    assert train(tmp_path, data, "DATASETS.CAPTIONS", tmp_path / "c.tsv") == 2
    assert "was trained on other annotations" in capsys.readouterr().err


@pytest.mark.slow
def test_two_processes_learn_too(data, tmp_path):
    script = str(tiny.ROOT / "tools/image_retrieval_main.py")
    settings = ["--config-file", "retrieval.yaml", *words(data | {"OUTPUT_DIR": tmp_path})]
    command = [sys.executable, *tiny.torchrun(), script, *settings]
    done = subprocess.run(command, env=tiny.environment(), capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(b"Sentence-to-graph") == 1
    assert results(tmp_path)["model", TEST]["R@5"] > 5 * 5 / TEST
