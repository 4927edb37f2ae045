"""VG150 files that a user made: under other names, small, or with absurd shapes."""

import json
import shutil
import tracemalloc

import h5py
import numpy as np
import pytest

import sgg
from sgg.cli.main import main
from sgg.config.build.datasets import Datasets
from sgg.data.synthetic import VOCABULARY, draw_scene
from sgg.formats.builtin.vg150 import Vg150
from sgg.structures.errors import DataError
from sgg.structures.vocabulary import Vocabulary
from sgg.tasks.scene_graph.fit import _own_splits
from tests import tiny

USUAL = {"DATASETS.VG_VAL_IMAGES": 5000}
RENAMED = {
    "VG-SGG-with-attri.h5": "mine.h5",
    "VG-SGG-dicts-with-attri.json": "words.json",
    "image_data.json": "sizes.json",
    "VG_100K": "shots",
}


@pytest.fixture
def own(tmp_path):
    """Four training and two test scenes, in files that have none of the usual names."""
    graphs = [draw_scene(tmp_path / f"{n}.jpg", np.random.default_rng(n)) for n in range(6)]
    folder = tmp_path / "site"
    Vg150().write(folder, {"train": graphs[:4], "test": graphs[4:]}, VOCABULARY)
    for old, new in RENAMED.items():
        (folder / old).rename(folder / new)
    (folder / "notes.json").write_text('{"about": "something else"}')
    with h5py.File(folder / "mine.h5", "r+") as file:
        file.attrs.clear()
    return folder / "mine.h5"


def settings(path):
    return {"DATASETS.TRAIN": path, "DATASETS.VAL": "''", "DATASETS.TEST": path} | USUAL


def test_they_are_checked_and_trained_on_as_they_are(own, tmp_path, capsys):
    main(["data", "check", str(own)])
    said = capsys.readouterr().out
    assert "Images: 6" in said and "missing-photo" not in said
    assert tiny.train(tmp_path / "run", "predcls", settings(own), test=True) == 0
    assert "too few to spare 5,000" in capsys.readouterr().err
    assert [*_own_splits(str(own), tiny.config("sgdet", USUAL))] == [
        "DATASETS.TRAIN",
        "DATASETS.TEST",
    ]


def test_fit_names_no_empty_split(own, tmp_path):
    sgg.write(tmp_path / "vg", sgg.read(own), to="vg150")
    assert [*_own_splits(str(tmp_path / "vg"), tiny.config("sgdet", USUAL))] == ["DATASETS.TRAIN"]


def test_the_names_may_come_from_a_vocabulary_elsewhere(own, tmp_path):
    names = own.with_name("words.json").rename(tmp_path / "words.json")
    for command in (["stats"], ["convert", str(tmp_path / "out.jsonl")]):
        assert main(["data", command[0], str(own), *command[1:], "--vocabulary", str(names)]) == 0
    datasets = Datasets(tiny.config("predcls", settings(own), {"DATASETS.VOCABULARY": names}))
    assert len(datasets.test[0].table) == 2
    datasets.triplet_counts(datasets.vocabulary())


def test_a_given_vocabulary_that_the_dictionary_contradicts_draws_a_warning(own, caplog):
    backwards = Vocabulary(VOCABULARY.objects[::-1], VOCABULARY.predicates)
    sgg.read(own, vocabulary=backwards).table()
    assert "words.json numbers them otherwise" in caplog.text


@pytest.mark.parametrize("name", ["words.json", "sizes.json"])
def test_two_candidates_are_not_chosen_between(name, own):
    shutil.copy(own.with_name(name), own.with_name("other.json"))
    with pytest.raises(DataError, match=rf"several .*\(other\.json, {name}\)"):
        sgg.read(own).table()


def test_predicates_can_be_left_out(own, tmp_path):
    table = sgg.read(own, split="test").table()
    left_out = VOCABULARY.predicates[0]
    subject, kept, target = min(t for t in table.triplets() if t[1] != left_out)
    ids = VOCABULARY.object_ids
    listed = tmp_path / "zero.json"
    listed.write_text(json.dumps([[ids[subject], ids[target], VOCABULARY.predicate_ids[kept]]]))
    more = {"DATASETS.WITHOUT_PREDICATES": [left_out], "TEST.ZERO_SHOT_TRIPLETS": listed}
    assert any(t[1] == left_out for t in sgg.read(own, split="train").table().triplets())
    assert tiny.train(tmp_path / "run", "predcls", settings(own), more, test=True) == 0
    assert sgg.load(tmp_path / "run").vocabulary.predicates == VOCABULARY.predicates[1:]
    datasets = Datasets(tiny.config("predcls", settings(own), more))
    zero_shot = datasets.zero_shot(datasets.test[0], datasets.vocabulary())
    assert zero_shot.triplets == {(subject, kept, target)}


@pytest.mark.parametrize(
    ("name", "shape", "chunks"),
    [("boxes_1024", (2**27, 4), (2**20, 4)), ("split", (2**28,), True), ("labels", (9,), (2**28,))],
)
def test_a_small_file_with_huge_arrays_is_refused_unread(name, shape, chunks, own):
    with h5py.File(own, "r+") as file:
        del file[name]
        file.create_dataset(name, shape, "f8", chunks=chunks, maxshape=(None, *shape[1:]))
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=f"over the limit of 100 times as many. `{name}`"):
            sgg.read(own).table()
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
