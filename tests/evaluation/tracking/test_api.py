"""The protocol "tracking": the metrics of tracks and events, and joining by frame."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

import sgg
from sgg.cli.main import main
from sgg.structures.errors import ConfigError, DataError
from tests.evaluation.tracking.random_tracks import random_rows, save_video, trackeval_scores
from tests.formats.samples import save_lines

PLACES = {"man": [0, 0, 10, 10], "cup": [50, 0, 60, 10], "dog": [100, 0, 110, 10]}


def frame(number, *relations, video="clip", time=None, **tracks):
    """Return a frame with objects as `label=id`, and relations as (predicate, score)."""
    return sgg.SceneGraph(
        **{"id": f"{video}/{number}", "video": video, "frame": number, "time": time},
        object_ids=list(tracks.values()),
        labels=list(tracks),
        boxes=[PLACES[label] for label in tracks],
        pairs=[(0, 1)] * len(relations),
        predicates=[predicate for predicate, _ in relations],
        relation_scores=[score for _, score in relations],
    )


def score(truth, predictions, **options):
    return sgg.score(truth, predictions, "tracking", **options)


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 100), marks=pytest.mark.slow)])
@pytest.mark.parametrize("challenge", ["MOT15", "MOT17", "MOT20"])
def test_random_tracks_score_as_in_trackeval(challenge, seeds, tmp_path):
    pytest.importorskip("trackeval")
    for seed in seeds:
        random, folder = np.random.default_rng([seed, int(challenge[3:])]), tmp_path / str(seed)
        for number in range(3):
            frames, tracks = random.integers(1, 60), random.integers(1, 15)
            truth, found = random_rows(random, frames, tracks, classes=challenge != "MOT15")
            found = [] if number == 2 and seed % 4 == 3 else found
            save_video(folder, f"{challenge}-{number}", frames, truth, found)
        threshold = 0.5 if seed % 2 else 0.3
        expected = trackeval_scores(folder, challenge, threshold)
        scores = score(folder / "truth", folder / "found", iou_threshold=threshold)
        pooled = {key: scores[key] for key in scores["videos"][f"{challenge}-0"]}
        assert len(pooled) == 16
        for name, own in (scores["videos"] | {"all": pooled}).items():
            assert own == pytest.approx({key: expected[name][key] for key in own}, abs=1e-9), seed


def test_the_manual_s_example():
    truth = [frame(n, man="a") for n in range(4)]
    found = [frame(0, man=1), frame(1, man=1), frame(2, man=2), frame(3, dog=3)]
    scores = score(truth, iter(found[::-1]))
    expected = {"DetA": 3 / 5, "AssA": 5 / 12, "HOTA": 0.5, "IDF1": 0.5, "MOTA": 0.25, "IDSW": 1}
    assert {key: scores[key] for key in expected} == pytest.approx(expected)
    assert "event_mAP" not in scores and repr(scores).startswith("Scores(tracking: HOTA=0.5000")


def test_a_text_file_joins_a_video_s_graphs_by_frame(tmp_path, caplog):
    truth = save_lines(tmp_path / "gt.txt", ["1,1,0,0,10,10,1", "3,1,50,0,10,10,1"])
    found = [frame(0, man=9), frame(1), replace(frame(2, cup=9), labels=["man"])]
    assert score(truth, found)["HOTA"] == score(found, truth)["HOTA"] == 1 and not caplog.text
    late = [replace(graph, frame=graph.frame + 1) for graph in found]
    assert score(truth, late)["FP"] == 2 and "counts from 0" in caplog.text


def test_frames_that_one_side_lacks(tmp_path, caplog):
    every = [frame(n, man=1) for n in range(4)]
    scores = score(every, every[::2])
    assert scores["FN"] == 2 and scores["frames"]["without_prediction"] == 2
    assert "(2, the first being clip/1). All that is in them counts as missed" in caplog.text
    scores = score(every[::2], every)
    assert scores["HOTA"] == 1 and scores["frames"]["without_truth"] == 2
    (tmp_path / "nobody.txt").touch()
    for nothing in ([], tmp_path / "nobody.txt"):
        assert (score(every, nothing)["HOTA"], score(every, nothing)["FN"]) == (0, 4)


def test_videos_join_by_name_and_keep_their_tracks_apart():
    truth = [frame(0, video=name, man=1) for name in ("a.gt", "b", "c")]
    found = [frame(0, video="clips/a.mp4", man=1), frame(0, video="b/img1", man=2)]
    scores = score(truth, found)
    assert [own["HOTA"] for own in scores["videos"].values()] == [1, 1, 0]
    assert (scores["IDSW"], scores["HOTA"]) == (0, pytest.approx(math.sqrt(2 / 3)))
    with pytest.raises(DataError, match=r"video d\.mp4: the ground truth has no videos"):
        score(truth, [frame(0, video="d.mp4", man=1)])
    with pytest.raises(DataError, match="both stand for b"):
        score(truth, [*found, frame(0, video="b.avi", man=1)])


def test_other_labels_count_until_they_are_left_out(caplog):
    truth, found = [replace(frame(0, man=1), labels=["person"])], [frame(0, man=1, dog=2)]
    assert score(truth, found)["FP"] == 1 and "--labels" in caplog.text
    assert score(truth, found, labels=["person"], rename={"man": "person"})["HOTA"] == 1
    with pytest.raises(ConfigError, match="Did you mean 'person'"):
        score(truth, found, labels=["persons"])


def test_objects_without_a_track_are_left_out(caplog):
    assert score([frame(0, man=1)], [frame(0, man=1, dog=None)])["HOTA"] == 1
    assert "1 of its 2 objects have no id" in caplog.text


def test_boxes_with_a_width_for_a_corner_draw_a_warning(caplog):
    truth = [frame(n, cup=1) for n in range(5)]
    assert score(truth, [replace(graph, boxes=[[50, 0, 10, 10]]) for graph in truth])["HOTA"] == 0
    assert "xywh" in caplog.text


@pytest.mark.parametrize(
    ("truth", "found", "cause"),
    [
        ([frame(0, man=None)], [], "clip/0, object 0: has no id"),
        ([frame(0)], [], "has no tracks"),
        ([frame(0, man=1)], [frame(0, man=None)], "sgg track"),
        ([frame(0, man=1)], [frame(0, man=1, cup=1)], "2 objects have the id 1"),
        ([frame(0, man=1)], [frame(None, man=1)], "has no frame"),
        ([frame(0, man=1)], [frame(0), frame(0)], "its frame is 0, as is"),
        ([frame(0, man=1)], [frame(5, man=1)], "has none of the frames"),
        ([frame(0, man=1)], [replace(frame(0, man=1), boxes=[[math.nan] * 4])], "not finite"),
    ],
)
def test_what_is_not_tracks_is_refused(truth, found, cause):
    with pytest.raises(DataError, match=cause):
        score(truth, found)


def clip(*spans, man="1", cup="2", times=(None,) * 20):
    """Return 20 frames of a man and a cup, with events as (predicate, first, last, score)."""
    return [
        frame(n, *((p, s) for p, a, b, s in spans if a <= n <= b), time=time, man=man, cup=cup)
        for n, time in enumerate(times)
    ]


def test_events_match_by_their_overlap_in_time():
    truth = clip(("holding", 0, 3, 1), ("holding", 10, 19, 1), ("near", 0, 19, 1))
    spans = ("holding", 0, 0, 0.9), ("holding", 2, 3, 0.5), ("holding", 8, 17, 0.7)
    scores = score(truth, clip(*spans, ("near", 0, 8, 0.8), man="x", cup="y"))
    assert scores["true_events"] == {"holding": 2, "near": 1}
    assert scores["per_predicate"]["event_mAP"] == pytest.approx({"holding": 2 / 3, "near": 0})
    expected = {"mAP": 1 / 3, "recall": 2 / 3, "precision": 1 / 2, "tIoU": (1 / 2 + 2 / 3) / 2}
    assert {key: scores[f"event_{key}"] for key in expected} == pytest.approx(expected)


def test_overlap_is_in_the_ground_truth_s_seconds():
    found, times = clip(("holding", 0, 0, 1)), [0, *range(7, 26)]
    assert score(clip(("holding", 0, 3, 1)), found)["event_recall"] == 0
    assert score(clip(("holding", 0, 3, 1), times=times), found)["event_tIoU"] == pytest.approx(0.7)


def test_an_event_needs_the_right_tracks_labels_and_direction():
    truth = clip(("holding", 0, 19, 1))
    assert score(truth, truth)["event_mAP"] == 1
    for change in (
        {"pairs": [(1, 0)]},
        {"labels": ["man", "mug"]},
        {"boxes": [PLACES["man"], PLACES["dog"]]},
    ):
        assert score(truth, [replace(graph, **change) for graph in truth])["event_recall"] == 0
    # After a switch, each half overlaps by a half, and one gets the credit.
    switched = truth[:10] + clip(("holding", 0, 19, 1), man="3")[10:]
    assert [score(truth, switched)[f"event_{key}"] for key in ("recall", "precision")] == [1, 0.5]


def test_the_command(tmp_path, capsys):
    truth = [*clip(("holding", 0, 9, 1)), frame(0, video="other", dog=1)]
    sgg.write(path := tmp_path / "truth.jsonl", truth)

    def run(*options, protocol="tracking", status=0):
        assert main(["score", str(path), str(path), "--protocol", protocol, *options]) == status
        return capsys.readouterr()[bool(status)]

    assert json.loads(run("--json")) == score(truth, truth).to_dict()
    assert all(words in run() for words in ("identity switches", "By video", "event_mAP"))
    assert run("--format=csv", "--metrics", "HOTA", "IDSW").split()[1].startswith(f"{path},1.0,0,")
    assert "holding,1,1.0" in run("--format=csv", "--table=predicates")
    assert "other,1.0,1.0,1.0,1.0,1.0,0,," in run("--format=csv", "--table=videos")
    assert "event_mAP" not in run("--labels", "man", "dog")
    for option in ("--k=5", "--rules=vrd", "--report=a.html", "--table=misses"):
        assert "does not apply to --protocol tracking" in run(option, status=2)
    assert "--labels does not apply" in run("--labels", "man", protocol="sgdet", status=2)
    with pytest.raises(ConfigError, match="no option 'ks'"):
        score(truth, truth, ks=[5])
