import numpy as np
import pytest

import sgg
from sgg.data.statistics import frequency_counts, vg150_frequency_counts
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


def above_the_floor(counts):
    assert (counts.dtype, counts.shape) == (np.int32, (4, 4, 3))
    counts[:, :, 0] -= 1
    return {tuple(at): counts[tuple(at)] for at in np.argwhere(counts).tolist()}


def test_every_relation_counts_and_the_other_pairs_are_background(tmp_path):
    relations = [(0, "on", 2), (0, "on", 2), (0, "by", 2), (2, "by", 2)]
    table = table_of(tmp_path, [([("a", BOX), ("a", OVER), ("b", FAR)], relations), ()])
    assert above_the_floor(frequency_counts(table, VOCABULARY)) == {
        (A, B, ON): 2,
        (A, B, BY): 1,
        (B, B, BY): 1,
        (A, A, 0): 2,
        (A, B, 0): 1,
        (B, A, 0): 2,
    }


def test_a_name_that_the_vocabulary_lacks_is_refused(tmp_path):
    with pytest.raises(DataError, match="uses 'd'"):
        frequency_counts(table_of(tmp_path, [([("d", BOX)], [])]), VOCABULARY)


def test_vg150_is_counted_by_the_originals_fixed_rules(tmp_path):
    held_out = [("c", BOX), ("c", OVER)], [(0, "on", 1)]
    overlapping = [("a", BOX), ("b", OVER), ("c", FAR)], [(0, "on", 1), (0, "on", 1), (0, "by", 2)]
    only_touching = [("b", BOX), ("c", TOUCHING), ("c", FAR)], [(0, "by", 1)]
    only_apart = [("a", BOX), ("a", OVER), ("a", FAR)], [(0, "on", 2)]
    table = table_of(tmp_path, [held_out, overlapping, only_touching, only_apart, held_out])
    Vg150().write(tmp_path, {"train": table[:4], "test": table[4:]}, table.vocabulary)
    assert above_the_floor(vg150_frequency_counts(str(tmp_path), VOCABULARY, 1)) == {
        (A, B, ON): 2,
        (A, B, 0): 1,
        (B, A, 0): 1,
        (B, C, BY): 1,
        (B, C, 0): 2,
        (C, B, 0): 2,
        (C, C, 0): 2,
    }
