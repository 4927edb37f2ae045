"""What release 257a6f7 stored still opens and resumes, and what it named still exists."""

import runpy
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import load, load_file, save

import sgg
import sgg.plugins
import sgg.testing
from tests.release import recipe, surface
from tests.release.checks import MARK, assert_matches, files, read_json, records, write_records
from tests.release.internals import adopt_parsed, run


def test_no_command_flag_key_default_or_public_name_is_gone():
    pinned = (recipe.STORED / "expected/names.txt").read_text("utf-8").splitlines()
    assert pinned and sorted(set(pinned) - set(surface.names())) == []


def test_digests_keep_their_bytes(release):
    assert surface.digests(release) == read_json("expected/digests.json")


@pytest.mark.parametrize("momentum", ["kept", "zeroed"])
def test_a_stopped_training_run_resumes_to_the_same_weights(release, momentum):
    """With the stored momentum zeroed it must not, or the tolerance would prove nothing."""
    if momentum == "zeroed":
        (path,) = release.glob("stopped-training/*.pth")
        checkpoint = torch.load(path)
        for state in checkpoint["training"]["optimizer"].values():
            state["momentum_buffer"].zero_()
        torch.save(checkpoint, path)
    before = records("stopped-training/metrics.jsonl")
    assert run(recipe.TRAIN) == 0
    after = records("stopped-training/metrics.jsonl")
    assert after[: recipe.STOPPED_STEP] == before  # with their timings, so not trained again
    assert [row["step"] for row in after] == [*range(1, recipe.LAST_STEP + 1)]
    weights = torch.load("stopped-training/model_final.pth")["model"]
    expected = load_file("expected/weights.safetensors")
    error = max((weights[name] - tensor).abs().max() for name, tensor in expected.items())
    assert error < 1e-4 if momentum == "kept" else error > 1e-3


def mark_prediction(folder):
    """Mark the stored graphs and features of a stopped prediction, and return the graphs."""
    graphs = records(folder / "graphs.jsonl")
    for graph in graphs:
        graph["objects"][0]["score"] = MARK
    write_records(folder / "graphs.jsonl", graphs)
    for part in folder.glob(".features.h5.parts/*.npz"):
        with np.load(part) as stored:
            arrays = dict(stored)
        arrays["objects"][:] = MARK
        np.savez(part, **arrays)
    for path in folder.glob("features.h5"):
        with h5py.File(path, "r+") as file:
            assert "format_version" not in file.attrs
            for group in file.values():
                group["objects"][:] = MARK
    return graphs


def assert_resumed(folder, marked, photos):
    graphs = records(folder / "graphs.jsonl")
    assert [graph["id"] for graph in graphs] == [f"{n}.png" for n in range(photos)]
    assert graphs[: len(marked)] == marked
    with h5py.File(folder / "features.h5") as file:
        for place, graph in enumerate(graphs):
            objects, relations = (file[graph["id"]][name][()] for name in ("objects", "relations"))
            assert (len(objects), len(relations)) == (
                len(graph["objects"]),
                len(graph["relations"]),
            )
            assert (objects == MARK).all() == (place < len(marked))
    assert not (folder / ".features.h5.parts").exists()


def test_a_stopped_prediction_resumes(release):
    marked = mark_prediction(release / "stopped-prediction")
    assert len(marked) == 3
    assert run(recipe.PREDICT) == 0
    assert_resumed(release / "stopped-prediction", marked, photos=6)


@pytest.mark.parametrize("flags", ["--model starter", ""])
def test_a_stopped_prediction_of_the_starter_resumes(release, flags):
    """It was begun on labelled boxes, with no --model."""
    folder = release / "stopped-starter"
    marked = mark_prediction(folder)
    assert len(marked) == 2
    assert run(f"{recipe.PREDICT_STARTER} {flags}") == 0
    assert_resumed(folder, marked, photos=4)
    expected = release / "expected/starter"
    assert_matches(records(folder / "graphs.jsonl")[2:], records(expected / "graphs.jsonl")[2:])
    with h5py.File(folder / "features.h5") as ours, h5py.File(expected / "features.h5") as theirs:
        for name in ("2.png/objects", "2.png/relations", "3.png/objects", "3.png/relations"):
            np.testing.assert_allclose(ours[name][()], theirs[name][()], rtol=1e-3, atol=1e-4)


def test_a_prediction_is_not_resumed_with_other_options(release, capsys):
    before = files("stopped-prediction", "[!.]*")
    assert run(f"{recipe.PREDICT} --top 4") == 2
    assert "add --overwrite" in capsys.readouterr().err
    assert files("stopped-prediction", "[!.]*") == before


@pytest.mark.parametrize(
    ("command", "out", "stored"),
    [
        (recipe.PREDICT, "stopped-prediction", "stopped-prediction"),
        (f"{recipe.PREDICT_STARTER} --model starter", "stopped-starter", "expected/starter"),
    ],
    ids=["tiny", "starter"],
)
def test_a_new_prediction_has_the_same_identity(release, command, out, stored):
    shutil.rmtree(out)
    assert run(command) == 0
    new, old = release / out, recipe.STORED / stored
    assert read_json(new / ".graphs.jsonl.run.json") == read_json(old / ".graphs.jsonl.run.json")
    with h5py.File(new / "features.h5") as ours, h5py.File(old / "features.h5") as theirs:
        assert ours.attrs["sgg_run"] == theirs.attrs["sgg_run"]


def test_a_finished_table_is_neither_trained_nor_tested_again(release):
    def results():
        return files("table/runs", "**/*.pth") | files("table/runs", "**/*.json*")

    before, table = results(), Path("table/table.csv").read_text("utf-8")
    Path("table/table.csv").unlink()
    assert run(recipe.TABLE) == 0
    assert results() == before
    assert Path("table/table.csv").read_text("utf-8") == table  # with the release's timings
    assert run(f"{recipe.TABLE} --no-run --set SOLVER.MAX_ITER 7") == 1  # other runs are missing


def test_a_detector_cache_is_read(release):
    for path, content in files("detector-cache/objects", "*/*.safetensors").items():
        objects = load(content)
        for name in (name for name in objects if "boxes" in name):
            objects[name][..., :2] = MARK
        path.write_bytes(save(objects))
    for path, content in files("detector-cache/maps", "*/*.safetensors").items():
        path.write_bytes(save({name: maps * 2 for name, maps in load(content).items()}))
    marked = files("detector-cache", "*/*/*.safetensors")
    assert run(recipe.TEST_WITH_CACHE) == 0
    assert files("detector-cache", "*/*/*.safetensors") == marked
    found = list(sgg.read("tested/inference/test/predictions.jsonl"))
    assert {corner for graph in found for corner in graph.boxes[:, :2].flat} == {MARK}


def test_a_new_detector_cache_has_the_same_keys(release):
    keys = files("detector-cache", "*/*/*.safetensors").keys()
    shutil.rmtree("detector-cache")
    assert run(recipe.TEST_WITH_CACHE) == 0
    assert len(keys) == 4 and files("detector-cache", "*/*/*.safetensors").keys() == keys


def test_a_parsed_annotation_cache_is_read_until_its_file_changes(release):
    """The entry holds the training graphs and the file the test graphs, so the ids tell."""
    path = recipe.write_large_file(release / "test.jsonl", release / "large.jsonl")
    adopt_parsed(release / "parsed-cache", path)
    cached = sgg.read(path).table()
    assert [graph.id for graph in cached] == ["0.png", "1.png", "2.png", "3.png"]
    assert cached.digest() == read_json("expected/digests.json")["GraphTable.digest of truth"]
    path.write_bytes(path.read_bytes() + b"\n")
    assert [graph.id for graph in sgg.read(path).table()] == ["4.png", "5.png"]


def test_a_model_of_plugins_gives_the_same_scores(release):
    """Its head, loss and detector are plug-ins, as are the data's format and a metric."""
    assert run(recipe.TEST_PLUGINS) == 0

    def best_scores(folder):
        graphs = sgg.read(f"{folder}/predictions.jsonl")
        return [graph.triplet_scores()[graph.best_first(top=50)].tolist() for graph in graphs]

    assert_matches(best_scores("tested/inference/train"), best_scores("expected/plugins"))
    assert "early" in read_json("tested/inference/train/metrics.json")
    scores = sgg.score("train.release", "expected/plugins/predictions.jsonl", "predcls")
    assert scores["early"] == pytest.approx(read_json("expected/plugins/metrics.json")["early"])


def test_a_model_of_plugins_trains_further(release):
    before = records("plugin-model/metrics.jsonl")
    assert run(f"{recipe.TRAIN_PLUGINS} SOLVER.MAX_ITER {recipe.LAST_STEP + 1}") == 0
    *kept, new = records("plugin-model/metrics.jsonl")
    assert kept == before and (new["step"], new["skipped"]) == (recipe.LAST_STEP + 1, 0)


@pytest.mark.parametrize(
    ("kind", "registry", "arguments"),
    [
        ("head", "HEADS", ["ReleaseHead"]),
        ("debias", "DEBIAS_METHODS", ["release_loss", {"power": 0.5}]),
        ("detector", "DETECTORS", ["ReleaseDetector", {"count": 3}]),
        ("metric", "METRICS", ["release_metric"]),
        ("format", "FORMATS", ["release_format", "train.release"]),
    ],
    ids=["head", "debias", "detector", "metric", "format"],
)
def test_a_plugin_passes_its_contract_check(release, kind, registry, arguments):
    for name in recipe.PLUGINS:
        sgg.plugins.load_plugin(name)
    assert arguments[0] in getattr(sgg.plugins, registry)
    getattr(sgg.testing, f"check_{kind}")(*arguments)


def test_a_program_on_the_python_api_sees_the_same(release):
    runpy.run_path("program.py")
    assert_matches(read_json("program.json"), read_json("expected/program.json"))
