"""What the second release stored still opens and resumes, and what it named still exists."""

import csv
import hashlib
import json
import shutil
from pathlib import Path

import h5py
import msgspec
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load, load_file, save

import sgg
from tests.release import internals, surface
from tests.release.checks import (
    MARK,
    assert_matches,
    files,
    read_json,
    records,
    trained_tensors,
    write_records,
)
from tests.release.internals import run
from tests.release.recipe import write_large_file
from tests.release.second import recipe

# How far a resumed run may end from the release's weights, as a share of the way that was left.
SAME, OTHER = 0.02, 0.1


def in_order(graphs):
    """Sort each graph's relations by their ends, since rounding can swap two close scores."""
    for graph in graphs:
        graph["relations"].sort(key=lambda each: (each["subject"], each["object"]))
    return graphs


def test_no_command_flag_key_default_or_public_name_is_gone():
    pinned = (recipe.STORED / "expected/names.txt").read_text("utf-8").splitlines()
    assert pinned and sorted(set(pinned) - set(surface.names())) == []


def test_digests_keep_their_bytes(release):
    assert recipe.digests() == read_json("expected/digests.json")


def stopped_checkpoint(folder):
    return Path(folder, f"model_{recipe.STOPPED_STEP:07}.pth")


def resume(folder):
    """Resume a training run, and return its distance from the release's final weights."""
    before, start = records(f"{folder}/metrics.jsonl"), torch.load(stopped_checkpoint(folder))
    with internals.no_retrieval_dropout():
        assert run(recipe.TRAININGS[folder]) == 0
    after = records(f"{folder}/metrics.jsonl")
    assert after[: len(before)] == before  # with their timings, so not trained again
    assert [row["step"] for row in after if "loss" in row] == [*range(1, recipe.LAST_STEP + 1)]
    if folder == "stopped-fit":
        expected = trained_tensors("fitted.pth")
    else:
        expected = load_file(f"expected/{folder}.safetensors")

    def distance(tensors):
        shared = (name for name in expected if name in tensors and "running_" not in name)
        return torch.cat([(tensors[name] - expected[name]).flatten() for name in shared]).norm()

    final = trained_tensors(f"{folder}/model_final.pth")
    assert expected.keys() <= final.keys()
    return distance(final) / distance(start["model"])


@pytest.mark.parametrize("folder", ["stopped-reid", "stopped-retrieval"])
def test_a_run_without_its_stored_momentum_ends_elsewhere(release, folder):
    """Otherwise the tolerance of the tests below would prove nothing."""
    checkpoint = torch.load(stopped_checkpoint(folder))
    for state in checkpoint["training"]["optimizer"].values():
        state["exp_avg"].zero_()
    torch.save(checkpoint, stopped_checkpoint(folder))
    assert resume(folder) > OTHER


@pytest.mark.parametrize("momentum", ["kept", "zeroed"])
def test_a_reid_run_resumes_from_the_shards_of_two_processes(release, momentum):
    shards = list(release.glob("stopped-reid/*.shards/*.pth"))
    assert len(shards) == 2
    for path in shards if momentum == "zeroed" else ():
        shard = torch.load(path)
        shard["model"]["classifier.centres/exp_avg"].zero_()
        torch.save(shard, path)
    distance = resume("stopped-reid")
    final = trained_tensors("stopped-reid/model_final.pth")
    expected = load_file("expected/stopped-reid.safetensors")
    error = (final["classifier.centres"] - expected["classifier.centres"]).abs().max()
    if momentum == "kept":
        assert distance < SAME and error < 5e-5
        torch.testing.assert_close(final["memory.rows"], expected["memory.rows"], atol=5e-3, rtol=0)
    else:
        assert error > 5e-4


def test_the_cached_crops_of_a_video_are_read(release):
    for path in files("cache/crops", "*/*.png"):
        Image.open(path).rotate(90).save(path)
    marked = files("cache/crops", "*/*.png")
    assert resume("stopped-reid") > OTHER
    assert len(marked) == 9 and files("cache/crops", "*/*.png") == marked


def test_a_reid_checkpoint_gives_the_same_embeddings(release):
    np.testing.assert_allclose(
        recipe.embeddings(), read_json("expected/embeddings.json"), atol=1e-4
    )


def test_a_retrieval_run_resumes_to_the_same_ranks(release):
    assert resume("stopped-retrieval") < SAME
    ours, theirs = (
        Path("stopped-retrieval/inference/retrieval_test"),
        Path("expected/retrieval_test"),
    )
    assert_matches(read_json(ours / "metrics.json"), read_json(theirs / "metrics.json"))
    assert_matches(records(ours / "ranks.jsonl"), records(theirs / "ranks.jsonl"))
    with np.load(ours / "codes.npz") as found, np.load(theirs / "codes.npz") as expected:
        assert found["ids"].tolist() == expected["ids"].tolist()
        for name in ("captions", "graphs"):
            np.testing.assert_allclose(found[name], expected[name], atol=1e-3)


@pytest.mark.parametrize(
    ("maps", "code", "is_same"),
    [("kept", "same", True), ("marked", "same", False), ("marked", "other", True)],
)
def test_a_stopped_fit_resumes_and_reads_its_cache_unless_other_code_made_it(
    release, maps, code, is_same
):
    cache = release / "stopped-fit/.detector-cache"
    (record,) = cache.glob("code/*")
    record.unlink() if code == "same" else record.write_text("other")  # none: today's is recorded
    for path, content in files(cache, "maps/*/*.safetensors").items() if maps == "marked" else ():
        path.write_bytes(save({name: t * MARK for name, t in load(content).items()}))
    distance = resume("stopped-fit")
    assert distance < SAME if is_same else distance > OTHER
    if is_same:
        assert_matches(read_json("stopped-fit/verdict.json"), read_json("expected/verdict.json"))


@pytest.mark.parametrize("model", ["fitted.pth", "exported"])
def test_a_fitted_model_and_its_export_predict_the_same_in_each_protocol(release, model):
    expected = read_json(f"expected/{Path(model).stem}.json")
    assert_matches(in_order(recipe.predictions_of(model)), in_order(expected))


def test_a_sparse_frequency_table_gives_the_same_scores(release):
    assert any(name.endswith(".listed") for name in torch.load("sparse.pth")["model"])
    assert_matches(recipe.sparse_scores(), read_json("expected/sparse.json"))


def mark_graphs(path):
    graphs = [graph | {"mark": MARK} for graph in records(path)]
    write_records(path, graphs)
    return graphs


@pytest.mark.parametrize("folder", recipe.PREDICTIONS)
def test_a_stopped_prediction_resumes(release, folder):
    (marked,) = mark_graphs(f"{folder}/graphs.jsonl")
    for part in Path(folder).glob(".features.h5.parts/*.npz"):
        with np.load(part) as stored:
            arrays = {name: stored[name] for name in stored}
        np.savez(part, **{name: a * MARK if a.ndim else a for name, a in arrays.items()})
    assert run(recipe.PREDICTIONS[folder]) == 0
    first, *rest = records(f"{folder}/graphs.jsonl")
    assert first == marked
    assert_matches(in_order(rest), in_order(records(f"expected/{folder}/graphs.jsonl")[1:]))
    for stored in Path("expected", folder).glob("features.h5"):
        with h5py.File(f"{folder}/features.h5") as ours, h5py.File(stored) as theirs:
            assert ours.attrs["sgg_run"] == theirs.attrs["sgg_run"]
            for image, tables in theirs.items():
                for name, rows in tables.items():
                    expected = rows[()] * (MARK if image == marked["id"] else 1)
                    np.testing.assert_allclose(ours[image][name], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("folder", ["stopped-default", "stopped-fitted"])
def test_a_finished_feature_file_is_kept(release, folder):
    shutil.rmtree(f"{folder}/.features.h5.parts")
    shutil.copytree(f"expected/{folder}", folder, dirs_exist_ok=True)
    marked = mark_graphs(f"{folder}/graphs.jsonl")
    with h5py.File(f"{folder}/features.h5", "r+") as file:
        assert file.attrs["format_version"] == 1
        for group in file.values():
            group["objects"][:] = MARK
    assert run(recipe.PREDICTIONS[folder]) == 0
    assert records(f"{folder}/graphs.jsonl") == marked
    with h5py.File(f"{folder}/features.h5") as file:
        assert all((file[graph["id"]]["objects"][()] == MARK).all() for graph in marked)


@pytest.mark.parametrize("folder", recipe.DEFAULT_PREDICTIONS)
def test_the_default_model_on_photos_has_the_same_identity(release, folder):
    marked = mark_graphs(f"{folder}/graphs.jsonl")
    assert run(recipe.DEFAULT_PREDICTIONS[folder]) == 0
    assert records(f"{folder}/graphs.jsonl") == marked


def test_a_record_of_a_later_version_is_not_resumed(release, capsys):
    """Version 1 has no such key, as the first release would refuse it."""
    record = Path("stopped-export/.graphs.jsonl.run.json")
    record.write_text(json.dumps(read_json(record) | {"format_version": "2"}))
    assert run(recipe.PREDICTIONS["stopped-export"]) == 2
    assert "what differs: format_version" in capsys.readouterr().err


def event_rows(path):
    if path.endswith(".jsonl"):
        return records(path)
    with Path(path).open(encoding="utf-8", newline="") as file:
        return [row | {"score": float(row["score"])} for row in csv.DictReader(file)]


def test_a_stopped_video_resumes_to_the_same_tracks_and_events(release):
    before = Path("stopped-video/tracked.jsonl").read_bytes()
    for name in ("events.csv", "events.jsonl"):
        assert run(f"{recipe.PREDICT_VIDEO} --events stopped-video/{name}") == 0
        expected = event_rows(f"expected/stopped-video/{name}")
        assert expected
        assert_matches(event_rows(f"stopped-video/{name}"), expected)
    assert Path("stopped-video/tracked.jsonl").read_bytes().startswith(before)
    expected = records("expected/stopped-video/tracked.jsonl")
    assert_matches(records("stopped-video/tracked.jsonl"), expected)


def test_a_stopped_video_resumes_from_its_trackers_state(release):
    state, written = Path("stopped-video/.tracked.jsonl.tracker"), "stopped-video/tracked.jsonl"
    header, _, content = state.read_bytes().partition(b"\n")
    progress, done = msgspec.msgpack.decode(content), len(records(written))
    for history in progress["tracker"]["histories"].values():
        history["id"] += "00"
    state.write_bytes(header + b"\n" + msgspec.msgpack.encode(progress))
    assert run(recipe.PREDICT_VIDEO) == 0
    marks = [{each["id"].endswith("00") for each in g["objects"]} for g in records(written)]
    assert 0 < done < 12 and marks == [{False}] * done + [{True}] * (12 - done)


def test_a_graph_file_with_tracks_is_read_whole(release):
    stored = Path("expected/stopped-video/tracked.jsonl")
    sgg.write(copy := stored.with_name("copy.jsonl"), sgg.read(stored))
    without_image = [[graph | {"image": None} for graph in records(p)] for p in (copy, stored)]
    assert without_image[0] == without_image[1]
    events = [str(event) for event in sgg.events_of(sgg.read(stored))]
    assert events == [row["text"] for row in records(stored.with_name("events.jsonl"))]


def test_a_search_index_is_read_only_by_the_installation_that_made_it(release):
    """The index holds all frames and the file only one, so the hits tell."""
    write_records("first.jsonl", records("truth.jsonl")[:1])
    path = write_large_file(release / "first.jsonl", release / "large.jsonl")
    own, stored = recipe.hits(path), read_json("expected/hits.json")
    internals.adopt_index(release / "index.sqlite", path)
    with internals.same_installation():
        assert_matches(recipe.hits(path), stored)
    assert recipe.hits(path) == own != stored


def test_a_parsed_annotation_cache_is_read(release):
    path = write_large_file(release / "boxes.jsonl", release / "large.jsonl")
    internals.adopt_parsed(release / "parsed-cache", path)
    cached = sgg.read(path).table()
    assert [(graph.frame, graph.object_ids[0]) for graph in cached] == [
        (n, "man") for n in range(12)
    ]
    assert cached.digest() == read_json("expected/digests.json")["GraphTable.digest of tracks"]


def test_a_finished_table_is_reused_and_says_which_code_has_changed(release):
    for path in release.glob("table/runs/*/code.json"):
        path.write_text(json.dumps(read_json(path) | {"a.marked.module": "0"}))
    before, table = files("table/runs", "**/*.[pj]*"), Path("table/table.csv").read_text("utf-8")
    Path("table/table.csv").unlink()
    assert run(recipe.TABLE) == 0
    assert files("table/runs", "**/*.[pj]*") == before
    assert Path("table/table.csv").read_text("utf-8") == table  # with the release's timings
    assert "Made before a change to a.marked.module" in Path("table/table.md").read_text("utf-8")


def test_a_stopped_download_resumes(release, file_server):
    """Its record names the address, whose port is another each time."""
    record, url = Path("stopped-download/.file.download.json"), f"{file_server.url}/file"
    address = {"url_digest": hashlib.sha256(url.encode()).hexdigest()}
    record.write_text(json.dumps(read_json(record) | address))
    file_server.files["file"] = recipe.DOWNLOAD
    path = internals.download(url, destination=Path("stopped-download/file"))
    assert path.read_bytes() == recipe.DOWNLOAD
    assert file_server.sent == len(recipe.DOWNLOAD) - recipe.DOWNLOADED


@pytest.mark.parametrize("log", ["kept", "removed"])
def test_an_output_of_the_release_is_replaced_without_a_backup(release, log):
    if log == "removed":
        shutil.rmtree("cache/written")
    assert run("data convert truth.jsonl written.jsonl") == 0
    assert Path("written.jsonl.bak").exists() == (log == "removed")
