import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from filelock import FileLock

from sgg.cli.main import main
from sgg.inference.pipeline import Pipeline
from sgg.inference.writers.graphs import GraphWriter
from tests import tiny
from tests.inference.stand_ins import picture, save_model, save_photos


@pytest.fixture
def predict(untrained, tmp_path, monkeypatch):
    """Runs on six photos, and returns the exit status and the ids that were worked on."""
    monkeypatch.chdir(save_photos(tmp_path / "photos", 6).parent)
    infer = Pipeline._infer

    def run(*words, stop_after=None, path="photos"):
        worked_on = []

        def watched(self, image, **options):
            if len(worked_on) == stop_after:
                raise KeyboardInterrupt
            worked_on.append(image.input.graph.id)
            return infer(self, image, **options)

        monkeypatch.setattr(Pipeline, "_infer", watched)
        return main(["predict", path, "--model", str(untrained), "--top", "3", *words]), worked_on

    return run


def same_features(first, second):
    with h5py.File(first) as ours, h5py.File(second) as theirs:
        return [*ours] == [*theirs] and all(
            np.array_equal(ours[photo][table], theirs[photo][table])
            for photo in ours
            for table in ("objects", "relations")
        )


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz"])
def test_a_stopped_run_goes_on_to_the_same_files(predict, tmp_path, suffix):
    assert predict("--out", f"whole.{suffix}", "--features", "whole.h5")[0] == 0
    words = ("--out", f"out.{suffix}", "--features", "out.h5")
    assert predict(*words, stop_after=2) == (130, ["0000.png", "0001.png"])
    assert predict(*words, stop_after=3) == (130, ["0002.png", "0003.png", "0004.png"])
    assert predict(*words) == (0, ["0005.png"])
    assert predict(*words) == (0, [])
    assert (tmp_path / f"out.{suffix}").read_bytes() == (tmp_path / f"whole.{suffix}").read_bytes()
    assert same_features("out.h5", "whole.h5")
    assert not [*tmp_path.glob(".*part*")]


@pytest.mark.parametrize("lost", [1, 40])
def test_a_line_cut_short_is_made_again(predict, tmp_path, lost):
    out = tmp_path / "out.jsonl"
    predict("--out", out.name)
    whole = out.read_bytes()
    out.write_bytes(b"".join(whole.splitlines(keepends=True)[:4])[:-lost])
    assert predict("--out", out.name) == (0, ["0003.png", "0004.png", "0005.png"])
    assert out.read_bytes() == whole


def test_one_process_goes_on_from_the_parts_of_several(predict, tmp_path):
    out = tmp_path / "out.jsonl"
    predict("--out", out.name)
    lines = out.read_bytes().splitlines(keepends=True)
    out.write_bytes(lines[0] + lines[3])
    (tmp_path / ".out.jsonl.part1").write_bytes(lines[1] + lines[4][:50])
    (tmp_path / ".out.jsonl.part2").write_bytes(lines[2] + lines[3])
    assert predict("--out", out.name) == (0, ["0004.png", "0005.png"])
    assert out.read_bytes() == b"".join(lines)


def test_a_broken_photo_is_listed_and_taken_in_once_it_is_cured(predict, tmp_path, capsys):
    (tmp_path / "photos/0002.png").write_bytes(b"not a photo")
    for expected in (5, 0):
        status, worked_on = predict("--out", "out.jsonl")
        assert (status, len(worked_on)) == (1, expected)
        assert "0002.png: is damaged" in capsys.readouterr().err
    (failure,) = tiny.records("out.jsonl.failed")
    assert failure["id"] == "0002.png" and "damaged" in failure["error"]

    picture().save("photos/0002.png")
    assert predict("--out", "out.jsonl") == (0, ["0002.png"])
    assert [row["id"] for row in tiny.records("out.jsonl")] == [f"{n:04}.png" for n in range(6)]
    assert not (tmp_path / "out.jsonl.failed").exists()


@pytest.mark.parametrize("hours", [-9, 9], ids=["older", "from the future"])
def test_a_photo_that_has_changed_is_done_again_once(predict, hours):
    words = ("--out", "out.jsonl", "--features", "out.h5")
    predict(*words)
    picture(size=(50, 70)).save("photos/0001.png")
    os.utime("photos/0001.png", (time.time() + 3600 * hours,) * 2)
    assert predict("--out", "out.jsonl") == (0, ["0001.png"])
    assert [row["width"] for row in tiny.records("out.jsonl")] == [96, 50, 96, 96, 96, 96]
    assert predict(*words) == (0, ["0001.png"])  # for its features
    assert predict(*words) == (0, [])


def test_a_photo_does_not_come_in_again_under_another_id(predict, tmp_path, capsys):
    predict("--out", "out.jsonl", stop_after=2)
    assert predict("--out", "out.jsonl", path=".") == (2, [])
    assert "again as photos/0000.png" in capsys.readouterr().err
    assert [row["id"] for row in tiny.records("out.jsonl")] == ["0000.png", "0001.png"]


def test_other_features_are_replaced_only_when_that_is_asked_for(predict, tmp_path):
    predict("--features", "out.h5")
    before = (tmp_path / "out.h5").read_bytes()
    words = ("--out", "out.jsonl", "--features", "out.h5", "--top", "1")
    assert predict(*words) == (2, []) and (tmp_path / "out.h5").read_bytes() == before
    assert predict(*words, "--overwrite", stop_after=5)[0] == 130
    assert predict(*words) == (0, ["0005.png"])
    with h5py.File("out.h5") as file:
        assert [len(group["relations"]) for group in file.values()] == [1] * 6


def test_features_without_a_format_version_resume_as_version_1(predict):
    words = ("--out", "out.jsonl", "--features", "out.h5")
    predict(*words)
    with h5py.File("out.h5", "r+") as file:
        assert file.attrs.pop("format_version") == 1
    assert predict(*words) == (0, [])
    with h5py.File("out.h5") as file:
        assert (file.attrs["format_version"], len(file)) == (1, 6)


@pytest.mark.parametrize(
    ("version", "cause"),
    [(2, "has format version 2, and this sgg reads up to 1"), ("2.0", "exists, and does not hold")],
    ids=["newer", "not a number"],
)
def test_features_of_an_unknown_format_version_are_left_alone(
    predict, tmp_path, capsys, version, cause
):
    words = ("--out", "out.jsonl", "--features", "out.h5")
    predict(*words)
    with h5py.File("out.h5", "r+") as file:
        file.attrs["format_version"] = version
    before = (tmp_path / "out.h5").read_bytes()
    assert predict(*words) == (2, []) and (tmp_path / "out.h5").read_bytes() == before
    assert f"out.h5: {cause}" in capsys.readouterr().err
    assert predict(*words, "--overwrite", stop_after=1)[0] == 130
    with h5py.File("out.h5") as file:
        assert file.attrs["format_version"] == 1


def test_pictures_follow_their_options(predict, tmp_path):
    words = ("--out", "out.jsonl", "--draw", "drawn", "--draw-format", "svg")
    predict(*words, path="photos/0000.png")
    assert predict(*words, "--draw-top", "1", path="photos/0000.png") == (0, [])
    assert "1 of 3 relations" in (tmp_path / "drawn/0000.png.graph.svg").read_text()


def test_the_pictures_record_is_that_of_the_first_release(predict, tmp_path):
    """Any other text would have a resumed run draw every picture again."""
    predict("--out", "out.jsonl", "--draw", "drawn", "--draw-format", "svg", path="photos/0000.png")
    expected = f"Pictures(folder={Path('drawn')!r}, format='svg', top=10, least=0.0)"
    assert (tmp_path / ".out.jsonl.pictures").read_text() == expected


def test_a_page_of_the_users_is_left_alone(predict, tmp_path):
    (tmp_path / "index.html").write_text("precious")
    assert predict("--out", "out.jsonl", "--draw", ".") == (2, [])
    assert (tmp_path / "index.html").read_text() == "precious"


def test_features_and_pictures_can_be_asked_for_afterwards(predict, tmp_path):
    predict("--out", "out.jsonl", stop_after=2)
    words = ("--features", "out.h5", "--draw", "drawn", "--draw-format", "svg")
    assert len(predict("--out", "out.jsonl", *words)[1]) == 6
    shutil.rmtree("drawn")
    assert predict("--out", "out.jsonl", *words) == (0, [])
    assert len([*tmp_path.glob("drawn/*.svg")]) == 6


def test_nothing_else_is_mixed_in(predict, untrained, tmp_path, capsys):
    out = tmp_path / "out.jsonl"
    predict("--out", out.name, stop_after=2)
    before = out.read_bytes()
    other = str(save_model(tmp_path / "other.pth", "sgdet", seed=1))
    for words, path, message in (
        (["--model", other], "photos", "differs: model"),
        (["--top", "4"], "photos", "differs: top"),
        (["--set", "INPUT.MIN_SIZE_TEST", "64"], "photos", "differs: INPUT.MIN_SIZE_TEST"),
        ([], str(save_photos(tmp_path / "others", 2)), "its image 0000.png is photos/0000.png"),
    ):
        assert predict("--out", out.name, *words, path=path) == (2, [])
        assert message in capsys.readouterr().err and out.read_bytes() == before
    copy = shutil.copy(untrained, tmp_path / "copy.pth")
    assert len(predict("--out", out.name, "--model", str(copy))[1]) == 4
    assert len(predict("--out", out.name, "--model", other, "--overwrite")[1]) == 6
    assert len(tiny.records(out)) == 6


@pytest.mark.parametrize("option", ["--out", "--features"])
def test_a_file_of_the_users_is_left_alone(predict, tmp_path, capsys, option):
    (tmp_path / "mine").write_text("precious")
    assert predict(option, "mine") == (2, [])
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "mine").read_text() == "precious"


def test_two_runs_cannot_share_a_file(predict, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        "sgg.inference.writers.graphs.FileLock", lambda path, timeout: FileLock(path, 0)
    )
    with GraphWriter(tmp_path / "out.jsonl").locked():
        assert predict("--out", "out.jsonl") == (2, [])
    assert "another run" in capsys.readouterr().err


def test_processes_split_the_photos_and_end_in_one_file(predict, untrained, tmp_path):
    (tmp_path / "photos/0003.png").write_bytes(b"not a photo")
    words = ["-m", "sgg", "predict", "photos", "--model", str(untrained), "--top", "3"]
    words += ["--device", "cpu", "--features", "two.h5", "--out", "two.jsonl"]
    command = [sys.executable, *tiny.torchrun(), *words]
    job = subprocess.run(command, env=tiny.environment(), capture_output=True, text=True)
    assert job.returncode == 1 and "two.jsonl holds 5 graphs" in job.stderr, job.stderr
    predict("--out", "one.jsonl", "--features", "one.h5")
    for ours, theirs in zip(*map(tiny.records, ["two.jsonl", "one.jsonl"]), strict=True):
        assert ours["id"] == theirs["id"]
        assert ours["objects"][0]["box"] == pytest.approx(theirs["objects"][0]["box"], abs=1e-3)
    with h5py.File("two.h5") as features:
        assert len(features) == 5
    assert [row["id"] for row in tiny.records("two.jsonl.failed")] == ["0003.png"]


@pytest.mark.slow
def test_two_thousand_photos_killed_twice(untrained, tmp_path):
    (save_photos(tmp_path / "photos", 2000) / "0777.png").write_bytes(b"not a photo")

    def start(out):
        words = ["predict", tmp_path / "photos", "--model", untrained, "--out", out]
        return subprocess.Popen([sys.executable, "-m", "sgg", *words], env=tiny.environment())

    whole, killed = tmp_path / "whole.jsonl", tmp_path / "killed.jsonl"
    assert start(whole).wait() == 1
    for share in (0.3, 0.6):
        with start(killed) as run:
            while not killed.exists() or killed.stat().st_size < share * whole.stat().st_size:
                assert run.poll() is None
                time.sleep(0.05)
            run.kill()
        assert run.returncode == -signal.SIGKILL
    assert start(killed).wait() == 1
    assert killed.read_bytes() == whole.read_bytes()
    assert len({json.loads(line)["id"] for line in whole.read_bytes().splitlines()}) == 1999
    assert whole.stat().st_size / 1999 < 20_000
