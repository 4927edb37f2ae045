import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import sgg
from sgg.cli.main import main
from sgg.inference.video import VideoPipeline
from sgg.inference.writers import tracks
from sgg.io.video import Video
from sgg.models.detectors.base import FunctionDetector
from tests import tiny
from tests.inference.stand_ins import FREQUENCY, LABELS, save_model
from tests.tracking.clips import box_at, find_colours, frame_graph, save_video, walkers


def detect(photo):
    boxes, _, scores = find_colours(photo)
    return boxes, LABELS[: len(boxes)], scores


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model") / "counts.pth", "predcls", FREQUENCY)


@pytest.fixture
def run(counts, tmp_path, monkeypatch, capsys):
    """Runs in a folder with a clip of 30 frames, and returns the status, the output and the log."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "sgg.inference.torch_loading.load_hub_detector",
        lambda setup, *_, **__: FunctionDetector(setup, detect),
    )
    save_video(tmp_path / "clip.mp4", walkers(30), movflags="faststart")

    def run(line):
        model = ["--model", str(counts), "--detector", "colours"] * line.startswith("predict")
        return main([*line.split(), *model]), *capsys.readouterr()

    return run


def test_a_video_gives_tracks_events_and_an_annotated_video(run):
    assert run("predict clip.mp4 --out a.jsonl --events e.jsonl --draw drawn --fps 5")[0] == 0
    records = tiny.records(Path("a.jsonl"))
    places = [(each["video"], each["frame"], each["time"]) for each in records]
    assert places == [("clip.mp4", n, n / 10) for n in range(0, 30, 2)]
    assert all([row["id"] for row in each["objects"]] == ["1", "2"] for each in records)
    (event,) = tiny.records(Path("e.jsonl"))
    assert event["text"] == f"{next(iter(sgg.read('a.jsonl'))).to_text()} from 0.0 s to 2.8 s"
    drawn = list(Video(Path("drawn/clip.mp4.graph.mp4")).frames())
    assert [frame.time for frame in drawn] == [time for _, _, time in places]

    status, printed, _ = run("predict clip.mp4 --fps 5 --events e.csv")
    assert (status, printed) == (0, Path("a.jsonl").read_text())
    (row,) = csv.DictReader(Path("e.csv").read_text().splitlines())
    assert row["text"] == event["text"] and float(row["end"]) == 2.8


@pytest.mark.parametrize(
    ("out", "stop"),
    [
        ("a.jsonl", 26),
        pytest.param("a.jsonl", 7, marks=pytest.mark.slow),
        pytest.param("a.jsonl.gz", 41, marks=pytest.mark.slow),
    ],
)
def test_a_stopped_run_resumes_with_the_same_tracks(run, out, stop, monkeypatch):
    save_video(Path("second.mkv"), walkers(14))
    assert run(f"predict clip.mp4 second.mkv --out whole-{out}")[0] == 0
    add, frames = VideoPipeline.add, []

    def counted(*given):
        frames.append(given[2].id)
        if len(frames) == stop:
            raise KeyboardInterrupt
        add(*given)

    monkeypatch.setattr(VideoPipeline, "add", counted)
    monkeypatch.setattr(tracks, "_SECONDS_BETWEEN_SAVES", 0)
    line = f"predict clip.mp4 second.mkv --out {out}"
    assert run(line)[0] == 130
    with next(Path().glob(".a.*part0"), Path(out)).open("ab") as file:
        file.write(b'{"id":"half a li')
    assert run(line)[0] == run(line)[0] == 0 and len(frames) == 45
    assert Path(out).read_bytes() == Path(f"whole-{out}").read_bytes()


def test_other_options_are_refused_and_a_shortened_file_is_made_again(run):
    assert run("predict clip.mp4 --out a.jsonl --fps 2")[0] == 0
    whole = Path("a.jsonl").read_bytes()
    status, _, log = run("predict clip.mp4 --out a.jsonl")
    assert status == 2 and "video or fps" in log
    Path("a.jsonl").write_bytes(whole[:500])
    assert "made again" in run("predict clip.mp4 --out a.jsonl --fps 2")[2]
    assert Path("a.jsonl").read_bytes() == whole
    state = Path(".a.jsonl.tracker")
    state.write_bytes(state.read_bytes().replace(b"1\n", b"2\n", 1))
    assert "another version" in run("predict clip.mp4 --out a.jsonl --fps 2")[2]
    assert run("predict clip.mp4 --out a.jsonl --fps 1 --overwrite")[0] == 0


def test_a_cut_off_video_gives_the_frames_before_the_cut(run, counts):
    content = Path("clip.mp4").read_bytes()
    Path("cut.mp4").write_bytes(content[: len(content) * 19 // 20])
    for _ in range(2):
        status, _, log = run("predict cut.mp4 --out a.jsonl --events e.jsonl")
        count = len(tiny.records(Path("a.jsonl")))
        assert status == 1 and 5 < count < 30 and f"damaged at {count / 10:.2f} s" in log
    assert tiny.records(Path("e.jsonl"))[0]["last_frame"] == count - 1
    graphs = []
    with pytest.raises(sgg.SggError, match="cut off"):
        graphs.extend(sgg.load(counts, detector=detect).predict_video("cut.mp4"))
    assert [graph.to_dict() for graph in graphs] == tiny.records(Path("a.jsonl"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("predict sound.mp4", "no video stream"),
        ("predict gone.mp4", "no such file"),
        ("predict clip.mp4 a.png", "a.png: is not a video"),
        ("predict a.png --events e.jsonl", "--events is for video"),
        ("predict clip.mp4 --features f.h5", "--features is not for video"),
        ("predict clip.mp4 --fps -1", "fps is -1"),
        ("predict clip.mp4 --out a.jsonl --events a.jsonl", "two outputs"),
        ("predict clip.mp4 --draw clip.mp4", "part of the input"),
        ("predict clip.mp4 --draw b.avi", "End the name in .mp4"),
        ("track clip.mp4 --out a.jsonl", "is a video"),
        ("track twice.jsonl --out a.jsonl", "are the same frame"),
        ("track late.jsonl --out a.jsonl --video clip.mp4", "has no frame 99"),
        ("track back.jsonl --out a.jsonl", "is earlier"),
    ],
)
def test_bad_input_is_explained(run, line, cause):
    save_video(Path("sound.mp4"), [], sound=1)
    first = frame_graph(3, [box_at(0)])
    sgg.write("twice.jsonl", [first, replace(first, id="again")])
    sgg.write("late.jsonl", [frame_graph(99, [box_at(0)])])
    sgg.write("back.jsonl", [first, frame_graph(4, [box_at(0)], time=0)])
    status, _, log = run(line)
    assert status == 2 and cause in log and not Path("a.jsonl").exists()


def test_a_folder_is_frames_in_natural_order(run):
    Path("frames").mkdir()
    for number, frame in enumerate(walkers(12)):
        frame.save(f"frames/f{number}.png")
    assert run("predict frames --out photos.jsonl")[0] == 0
    assert run("predict frames --fps 4 --out a.jsonl")[0] == 0
    assert run("track photos.jsonl --fps 4 --out b.jsonl")[0] == 0
    for name in ("a.jsonl", "b.jsonl"):
        rows = [(g.id, g.frame, g.time, g.object_ids) for g in sgg.read(name)]
        assert rows == [(f"f{n}.png", n, n / 4, ("1", "2")) for n in range(12)]


@pytest.mark.parametrize("scale", [1, 0.05])
def test_track_takes_any_scale_of_scores_in_any_order(run, scale):
    random = np.random.default_rng(0)
    records = [
        frame_graph(
            n,
            [box_at(3 * n), box_at(200), box_at(random.uniform(300, 900))],
            scores=scale * np.array([0.9, 0.6, 0.1]),
            fps=None,
        ).to_dict()
        | {"camera": "east"}
        for n in random.permutation(20).tolist()
    ]
    for record in records:
        record["objects"][0]["depth"] = record["frame"]
    tiny.write_records("found.jsonl", records)
    assert run("track found.jsonl --out a.jsonl")[0] == 0
    for number, line in enumerate(Path("a.jsonl").read_text().splitlines()):
        record = json.loads(line)
        assert (record["frame"], record["camera"], record.get("time")) == (number, "east", None)
        assert [(row["id"], row.get("depth")) for row in record["objects"]] == [
            ("1", number),
            ("2", None),
        ]
    assert number == 19


def test_python_answers_each_frame_before_it_takes_the_next(counts):
    model, buffer, taken = sgg.load(counts, detector=detect), np.zeros((112, 192, 3), np.uint8), []

    def camera():
        for frame in walkers(6):
            buffer[:] = frame
            taken.append(frame)
            yield buffer

    for graph in model.predict_video(camera(), fps=10):
        assert (graph.frame, graph.object_ids) == (len(taken) - 1, ("1", "2"))
        assert graph.time == graph.frame / 10
    tracker = model.tracker(name="door")
    assert [tracker.update(buffer, time).time for time in (1e9, 1e9 + 0.5)] == [1e9, 1e9 + 0.5]
    with pytest.raises(sgg.SggError, match="never run backwards"):
        tracker.update(buffer, 3)
    with pytest.raises(sgg.SggError, match="iterable of frames"):
        model.predict_video(buffer)


def test_a_model_with_its_own_detector_tracks(untrained):
    few = {"min_object_score": 0, "max_objects": 4, "top": 3}
    graphs = list(sgg.load(untrained).predict_video(walkers(1) * 3, **few))
    assert graphs[0].object_ids and graphs[0].to_text() == graphs[2].to_text() != ""
