"""What the trainer does with a data set before its first step."""

import pytest

from sgg.data.checks import quick_check
from sgg.formats.api import read
from sgg.structures.errors import DataError
from tests.formats.samples import record, save_json, save_lines, save_photo

BOX = [10, 10, 40, 40]


def opened(tmp_path, lines):
    return read(save_lines(tmp_path / "g.jsonl", lines), split="val").table(sized=True)


def test_nothing_is_dropped_and_sizes_come_from_the_upright_photos(tmp_path):
    save_photo(tmp_path / "1.jpg", (30, 20), orientation=6)
    table = opened(tmp_path, [record(1, size=None, image="1.jpg"), record(2, [("a", BOX)])])
    assert table.sizes.tolist() == [[20, 30], [100, 80]]


def test_sizes_that_cannot_be_had_are_listed_together(tmp_path):
    lines = [record(1, size=None, image="1.jpg"), record(2, size=None)]
    with pytest.raises(
        DataError, match=r"(?s)image 1: its size.*1\.jpg.*image 2: .*names no photo"
    ):
        opened(tmp_path, lines)


def test_an_undeclared_predicate_and_a_wrong_index_are_reported_together(tmp_path):
    labels, predicates = [f"c{n}" for n in range(200)], [f"p{n}" for n in range(60)]
    save_json(tmp_path / "g.vocabulary.json", {"objects": labels, "predicates": predicates})
    objects = [(label, BOX) for label in labels[:5]]
    known = opened(tmp_path, [record(1, objects, [(0, "p59", 1)])]).vocabulary
    assert (known.num_classes, known.num_predicates) == (201, 61)
    with pytest.raises(DataError) as raised:
        opened(tmp_path, [record(1, objects, [(0, "p60", 1)]), record(2, objects, [(0, "p1", 8)])])
    assert "g.jsonl: image 1, relation 0: predicate 'p60' is not in the" in str(raised.value)
    assert "g.jsonl: line 2, image 2, relation 0: object is 8, but the image has 5" in str(
        raised.value
    )


def test_what_training_handles_is_listed_by_image_and_does_not_stop_it(tmp_path, caplog):
    objects = [("a", BOX), ("a", [5, 5, 5, 30]), ("a", [200, 5, 230, 30]), ("A", [90, 5, 120, 30])]
    table = opened(tmp_path, [record("bare"), record("odd", objects, [(0, "on", 1), (2, "on", 0)])])
    quick_check(table, name="shop", need_photos=False)
    assert "have no object, and teach nothing: image bare" in caplog.text
    assert "with their relations: image odd, object 1; image odd, object 2" in caplog.text
    assert "clips them: image odd, object 3" in caplog.text
    assert "each spelling is a label of its own: 'a' and 'A'" in caplog.text


def test_blocking_faults_come_in_one_error(tmp_path):
    save_photo(tmp_path / "1.jpg", (100, 80))
    lines = [
        record(1, [("a", [30, 5, 20, 9])], image="1.jpg"),
        record(2, [("a", BOX)], image="2.jpg"),
    ]
    with pytest.raises(
        DataError, match=r"(?s)2 faults.*image 1, object 0.*inverted.*2\.jpg is missing"
    ):
        quick_check(opened(tmp_path, lines), name="shop", need_photos=True)


def test_boxes_in_fractions_stop_a_run(tmp_path):
    table = opened(tmp_path, [record(1, [("a", [0.1, 0.2, 0.5, 0.9])])])
    with pytest.raises(DataError, match="fractions of the photo's size"):
        quick_check(table, name="shop", need_photos=False)
