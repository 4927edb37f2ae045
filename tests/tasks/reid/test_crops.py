"""The three kinds of data, their splits, and the batches."""

import shutil
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

import sgg
from sgg.data.samplers import identity_batches
from sgg.io.video import video_writer
from sgg.runtime.world import DistContext
from sgg.structures.errors import SggError
from sgg.tasks.reid.datasets import CropDatasets
from sgg.tasks.reid.train_loader import CropLoader
from tests.tasks.reid.people import both, config, person, write_crops

FOLDERS = "p{person}/{view}.png"


def datasets(*layers):
    return CropDatasets(config(*layers))


def frames(folder, video="a.mp4", count=4):
    """Return the graphs of frames with five tracks and one object without an id."""
    graphs = []
    for number in range(count):
        photo = Image.fromarray(np.hstack([person(track, number) for track in range(6)]))
        photo.save(path := folder / f"{video}{number}.png")
        graph = sgg.SceneGraph(
            id=path.stem,
            image=path,
            video=video,
            frame=number,
            time=number / 2,
            object_ids=[0, 1, 2, 3, 4, None],
            labels=["person"] * 6,
            boxes=[[8 * track, 0, 8 * track + 7, 15] for track in range(6)],
            pairs=[],
            predicates=[],
        )
        graphs.append(graph)
    return graphs


def test_markets_layout(market):
    data = datasets(both(market))
    assert data.labelled.numbers.tolist() == np.repeat(range(22), 4).tolist()
    assert not data.unlabelled.count
    (scored,) = data.scored("test")
    crops = scored.crops
    assert (crops.is_query.sum(), crops.in_gallery.sum(), scored.queries) == (10, 30, 9)
    assert (crops.identities < 0).sum() == 3 and set(crops.cameras) == {1, 2, 3}


def test_a_split_depends_on_the_ids_and_the_seed_alone(tmp_path):
    def held_out(folder, **more):
        data = datasets(both(folder), more)
        names = data.scored("test")[0].crops.identity_names
        assert not set(names) & set(data.labelled.crops.names) and data.labelled.count == 16
        return names, list(data.digests().values())

    first = write_crops(tmp_path / "first", FOLDERS, range(20), range(2))
    other = write_crops(tmp_path / "other", FOLDERS, reversed(range(20)), (1, 0))
    assert held_out(first) == held_out(other) != held_out(first, SEED=1)
    assert held_out(first, **{"DATASETS.TEST": other / "../first"}) == held_out(first)
    by_share = {"DATASETS.TEST": "", "DATASETS.HOLD_OUT": 0.2}
    assert held_out(first, **by_share) == held_out(first)


def test_sources_share_no_identity_and_loose_crops_have_none(tmp_path):
    first = write_crops(tmp_path / "first", FOLDERS, (10, 9), [0])
    write_crops(first, "loose{view}.png", [1], range(3))
    other = write_crops(tmp_path / "other", FOLDERS, (10, 9), [0, 1])
    data = datasets({"DATASETS.TRAIN": (str(first), str(other)), "DATASETS.UNLABELLED": other})
    assert data.labelled.crops.names[:2].tolist() == ["p10", "p9"]
    assert data.labelled.numbers.tolist() == [0, 1, 2, 2, 3, 3]
    assert data.unlabelled.numbers.tolist() == list(range(7))


def test_split_folders_of_identities(tmp_path):
    for part, numbers in {"train": (0, 1), "val": (2, 3, 4), "test": (5, 6, 7, 8)}.items():
        write_crops(tmp_path / part, FOLDERS, numbers, range(2))
    data = datasets(both(tmp_path), {"DATASETS.VAL": tmp_path})
    assert data.labelled.count == 2
    assert [data.scored(split)[0].queries for split in ("train", "val", "test")] == [4, 6, 8]


def test_tracks_are_identities_within_their_video(tmp_path):
    sgg.write(file := tmp_path / "tracks.jsonl", frames(tmp_path) + frames(tmp_path, "b.mp4"))
    data = datasets({"DATASETS.TRAIN": file})
    assert (data.labelled.count, data.unlabelled.count) == (10, 8)
    assert np.array_equal(data.labelled.crops.open(7, (8, 16)), person(2, 1))
    memory = datasets({"DATASETS.UNLABELLED": file}).unlabelled
    assert (memory.count, len(memory.crops)) == (18, 48)
    # Only the first and the last frame are 1.5 seconds apart.
    apart = datasets({"DATASETS.TEST": file, "REID.TIME_WINDOW": 1.5})
    assert apart.scored("test")[0].queries == 20


def test_boxes_follow_a_scaled_photo_and_empty_ones_are_reported(tmp_path, caplog):
    graphs = [replace(g, width=96, height=32, boxes=2 * g.boxes) for g in frames(tmp_path)]
    graphs[0].boxes[0] += 500
    sgg.write(file := tmp_path / "tracks.jsonl", graphs)
    crops = datasets({"DATASETS.TRAIN": file}).labelled.crops
    assert np.array_equal(crops.open(0, (8, 16)), person(1, 0))
    assert "left out 1 boxes" in caplog.text


def test_frames_without_photos_are_cut_from_their_video_once(tmp_path, caplog):
    pytest.importorskip("av")
    graphs = frames(tmp_path)
    sgg.write(file := tmp_path / "tracks.jsonl", [replace(g, image=None) for g in graphs[1:]])
    with pytest.raises(SggError, match=r"video a\.mp4 is not in"):
        datasets({"DATASETS.TRAIN": file}).digests()
    with video_writer(tmp_path / "a.mp4") as add:
        for graph in graphs:
            add(Image.open(graph.image), graph.time)
    caplog.set_level("INFO", "sgg")
    for _ in range(2):
        crop = np.array(datasets({"DATASETS.TRAIN": file}).labelled.crops.open(7, (8, 16)), float)
        errors = [[abs(crop - person(p, v)).mean() for v in range(4)] for p in range(6)]
        assert np.min(errors) == errors[2][2]
    assert caplog.text.count("Cutting the crops") == 1
    sgg.write(file, [replace(graphs[0], image=None, frame=9)])
    with pytest.raises(SggError, match="has no frame 9"):
        datasets({"DATASETS.TRAIN": file}).digests()


@pytest.mark.parametrize(
    ("pattern", "numbers", "said"),
    [
        (FOLDERS, [], "holds no images"),
        (FOLDERS, [1, 2], "no crop left to train on"),
        (FOLDERS, [1, 2, 3], "has one identity to train on"),
        ("{person}_{view}.png", [1, 2, 3], "no held-out crop has a match"),
        ("{person}_c1s1_{view}.png", range(1, 9), "no held-out crop has a match"),
        ("market/query/{person}_c{view}s1.png", [1], "holds a whole data set"),
        ("train/" + FOLDERS, [1, 2], "has no bounding_box_test or gallery or test folder"),
    ],
)
def test_unusable_folders(pattern, numbers, said, tmp_path):
    data = datasets(both(write_crops(tmp_path, pattern, numbers, range(2))))
    with pytest.raises(SggError, match=said) as raised:
        _ = data.labelled, data.scored("test")
    assert str(tmp_path) in str(raised.value)


def test_a_folder_with_a_graph_file_is_not_taken_for_crops(tmp_path):
    sgg.write(tmp_path / "tracks.jsonl", frames(tmp_path))
    with pytest.raises(SggError, match=r"holds the graph file tracks\.jsonl"):
        datasets(both(tmp_path)).digests()


def test_a_batch_is_p_identities_of_k_crops_and_an_epoch_covers_the_data():
    identities = np.random.default_rng(0).permutation(np.repeat(range(60), [1, 4, 8, 12] * 15))
    batches = list(islice(identity_batches(identities, 5, 4, seed=0), 42))
    for batch in batches:
        assert sorted(Counter(identities[batch]).values()) == [4] * 5
    assert len({crop for batch in batches[:21] for crop in batch}) > 0.95 * len(identities)
    assert batches[:21] != batches[21:]


def test_few_identities_repeat_in_a_batch_and_none_fills_it():
    identities = np.repeat([0, 1], [100, 1])
    for batch in islice(identity_batches(identities, 6, 2, seed=0), 5):
        assert np.bincount(identities[batch]).tolist() == [6, 6]


def test_a_batch_is_the_same_on_any_number_of_processes(market, tmp_path):
    loose = shutil.copytree(market / "bounding_box_test", tmp_path / "loose")
    settings = config({"DATASETS.TRAIN": market, "DATASETS.UNLABELLED": loose})
    data = CropDatasets(settings)

    def batch(done, *place):
        loader = CropLoader(settings, data.labelled, data.unlabelled, DistContext(*place))
        return list(loader.steps(done, 16))[-1].micro_batches[0]

    whole = batch(0)
    assert (len(whole.identities), len(whole.exemplars), whole.epoch) == (10, 2, 1)
    assert torch.equal(torch.cat([batch(15, rank, 3).crops for rank in range(3)]), whole.crops)
