import pytest

import sgg
from sgg.data import statistics
from sgg.data.statistics import TripletCounts, count_triplets, count_vg150_triplets
from sgg.formats.builtin.vg150 import Vg150
from sgg.structures.errors import DataError
from sgg.structures.vocabulary import Vocabulary
from tests.formats.samples import record, save_lines

VOCABULARY = Vocabulary(("c", "b", "a"), ("on", "by"))
C, B, A, ON, BY = 1, 2, 3, 1, 2
BOX, OVER, TOUCHING, FAR = [0, 0, 10, 10], [5, 5, 15, 15], [10, 0, 20, 10], [50, 50, 60, 60]


def table_of(tmp_path, scenes):
    lines = [record(n, *scene, size=(1024, 99)) for n, scene in enumerate(scenes)]
    return sgg.read(save_lines(tmp_path / "g.jsonl", lines)).table()


def counted(count, data, *more):
    counts = TripletCounts(VOCABULARY)
    count(counts, data, VOCABULARY, *more)
    ids, numbers = counts.nonzero()
    assert counts.shape == (4, 4, 3)
    return dict(zip(map(tuple, ids.T.tolist()), numbers.tolist(), strict=True))


def test_every_relation_counts_and_the_other_pairs_are_background(tmp_path):
    relations = [(0, "on", 2), (0, "on", 2), (0, "by", 2), (2, "by", 2)]
    table = table_of(tmp_path, [([("a", BOX), ("a", OVER), ("b", FAR)], relations), ()])
    assert counted(count_triplets, table) == {
        (A, B, ON): 2,
        (A, B, BY): 1,
        (B, B, BY): 1,
        (A, A, 0): 2,
        (A, B, 0): 1,
        (B, A, 0): 2,
    }


def test_counts_add_up_across_images(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "_MAX_PENDING", 0)
    scenes = [([("a", BOX), (other, FAR)], [(0, "on", 1)]) for other in "bcbbcb"]
    expected = {(A, B, ON): 4, (B, A, 0): 4, (A, C, ON): 2, (C, A, 0): 2}
    assert counted(count_triplets, table_of(tmp_path, scenes)) == expected


def test_a_name_that_the_vocabulary_lacks_is_refused(tmp_path):
    with pytest.raises(DataError, match="uses 'd'"):
        counted(count_triplets, table_of(tmp_path, [([("d", BOX)], [])]))


def test_vg150_is_counted_by_the_originals_fixed_rules(tmp_path):
    held_out = [("c", BOX), ("c", OVER)], [(0, "on", 1)]
    overlapping = [("a", BOX), ("b", OVER), ("c", FAR)], [(0, "on", 1), (0, "on", 1), (0, "by", 2)]
    only_touching = [("b", BOX), ("c", TOUCHING), ("c", FAR)], [(0, "by", 1)]
    only_apart = [("a", BOX), ("a", OVER), ("a", FAR)], [(0, "on", 2)]
    table = table_of(tmp_path, [held_out, overlapping, only_touching, only_apart, held_out])
    Vg150().write(tmp_path, {"train": table[:4], "test": table[4:]}, table.vocabulary)
    assert counted(count_vg150_triplets, str(tmp_path), 1) == {
        (A, B, ON): 2,
        (A, B, 0): 1,
        (B, A, 0): 1,
        (B, C, BY): 1,
        (B, C, 0): 2,
        (C, B, 0): 2,
        (C, C, 0): 2,
    }
