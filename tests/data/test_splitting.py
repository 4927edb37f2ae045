import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgg.data.tools.splitting import divide, groups_by_id, hold_out
from sgg.formats.table import GraphTable
from sgg.structures.errors import DataError
from sgg.structures.graph import SceneGraph


def table_of(ids):
    return GraphTable.of_graphs(SceneGraph.empty(str(image_id)) for image_id in ids)


@given(st.permutations(range(23)), st.floats(0, 1), st.integers())
def test_a_split_has_the_rounded_size_and_ignores_the_order(ids, fraction, seed):
    kept, held = hold_out(table_of(ids), fraction, seed)
    assert len(held) == round(fraction * 23)
    assert sorted(map(int, kept.ids + held.ids)) == list(range(23))
    assert set(held.ids) == set(hold_out(table_of(range(23)), fraction, seed)[1].ids)


def test_a_split_is_the_same_on_every_machine():
    # Sorting 0 to 9 by `printf 0:$id | sha256sum` puts these three first.
    assert hold_out(table_of(range(10)), 0.3, 0)[1].ids == ["4", "7", "9"]
    assert hold_out(table_of(range(10)), 0.3, 1)[1].ids != ["4", "7", "9"]


@given(st.lists(st.integers(1, 6), min_size=8, max_size=20), st.integers())
def test_groups_stay_together(lengths, seed):
    table = table_of(f"clip{clip}/{n}" for clip, count in enumerate(lengths) for n in range(count))
    parts = divide(table, [0.25, 0.25], seed, groups_by_id(table, "(.*)/"))
    assert sum(len({name.split("/")[0] for name in part.ids}) for part in parts) == len(lengths)
    assert all(abs(len(part) - round(len(table) / 4)) <= 3 for part in parts[1:])


@pytest.mark.parametrize("fractions", [[-0.1], [20], [0.6, 0.6], [float("nan")]])
def test_impossible_fractions_are_refused(fractions):
    with pytest.raises(DataError, match="from 0 to 1"):
        divide(table_of(range(5)), fractions, 0)
