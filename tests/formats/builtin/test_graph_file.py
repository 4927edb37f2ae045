import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import sgg
from sgg.formats import records
from sgg.formats.builtin import graph_file
from sgg.formats.builtin.graph_file import encode_line
from sgg.structures.errors import DataError
from sgg.structures.graph import shortest_floats
from tests.formats.samples import record, save_json, save_lines

BOX = [1, 2, 30, 40]
FULL = {
    "id": "a/1",
    "image": "photos/1.jpg",
    "width": 50,
    "height": 60,
    "objects": [
        {
            "id": "t4",
            "label": "man",
            "box": [0.1, 2.5, 30.0, 40.0],
            "score": 0.97,
            "attributes": ["tall"],
        },
        {"label": "hat", "box": [1.0, 2.0, 3.0, 4.0], "score": 0.3, "attributes": [], "mask": [1]},
    ],
    "relations": [
        {"subject": 0, "predicate": "has", "object": 1, "score": 0.81, "rank": 0},
        {"subject": 0, "predicate": "near", "object": 1, "score": 1e-07, "by": {"who": None}},
    ],
    "video": "clip 3",
}


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz"])
def test_every_field_and_unknown_key_makes_a_round_trip(name, tmp_path):
    sgg.write(tmp_path / name, sgg.read(save_lines(tmp_path / "in.jsonl", [FULL])))
    for graph in (*sgg.read(tmp_path / name), *sgg.read(tmp_path / name).table()):
        assert json.loads(encode_line(graph, tmp_path)) == FULL
    assert ((tmp_path / name).read_bytes()[:2] == b"\x1f\x8b") == name.endswith(".gz")


@given(arrays(np.float32, 8, elements=st.floats(width=32, allow_nan=False, allow_infinity=False)))
def test_floats_come_back_exactly(values):
    assert np.array_equal(np.array(shortest_floats(values, "1"), np.float32), values)


def test_missing_scores_are_one_and_an_integer_id_is_its_digits(tmp_path):
    line = record(12, [("a", BOX), ("b", BOX)])
    line["objects"][0]["score"] = 0.5
    (graph,) = sgg.read(save_lines(tmp_path / "g.jsonl", [line]))
    assert (graph.id, graph.object_scores.tolist(), graph.relation_scores) == ("12", [0.5, 1], None)


def test_keys_may_be_in_another_case_and_records_in_an_array(tmp_path):
    text = json.dumps(record("1", [("a", BOX)] * 2, [(0, "on", 1)]))
    for content in (text.replace("relations", "Relations").replace('"id"', '"ID "'), f"[{text}]"):
        (graph,) = sgg.read(save_lines(tmp_path / "g.json", [content]))
        assert (graph.predicates.tolist(), graph.extras) == (["on"], None)


def test_every_fault_is_named_with_its_line_and_image(tmp_path):
    lines = [
        record("fine"),
        "",
        record("far", [("a", BOX)] * 5, [(0, "on", 8)]),
        record("short", [("a", [1, 2, 3])]),
        '{"id": "cut", "objects": [{"label": "a"',
        record("huge", [("a", [0, 0, 1e300, 1])]),
        {"id": "misnamed", "objects": [], "relationships": []},
        record("blank", [(" ", BOX)]),
        record("fine"),
    ]
    path = save_lines(tmp_path / "g.jsonl", lines)
    with pytest.raises(DataError) as raised:
        list(sgg.read(path))
    expected = [
        "line 3, image far, relation 0: object is 8, but the image has 5 objects",
        "line 4, image short: Expected `array` of length 4",
        "line 5, image cut: is not valid JSON",
        "line 6, image huge, object 0: box is",
        "line 7, image misnamed: has 'relationships' and no 'relations'",
        "line 8, image blank, object 0: label is empty",
        "image fine: an earlier image has the same id",
    ]
    for reported, start in zip(str(raised.value).splitlines()[1:], expected, strict=True):
        assert reported.strip().startswith(f"{path}: {start}")


def test_graphs_are_yielded_before_the_file_has_been_read(tmp_path):
    graphs = iter(sgg.read(save_lines(tmp_path / "g.jsonl", [record("1"), "{broken"])))
    assert next(graphs).id == "1"
    with pytest.raises(DataError, match="line 2"):
        next(graphs)


def test_a_vocabulary_beside_the_file_is_declared(tmp_path):
    path = save_lines(tmp_path / "g.jsonl", [record("1", [("a", BOX)] * 2, [(0, "on", 1)])])
    assert sgg.read(path).vocabulary is None
    save_json(tmp_path / "g.vocabulary.json", {"objects": ["z", "a"], "predicates": ["on"]})
    assert (
        sgg.read(path).vocabulary.objects == sgg.read(path).table().vocabulary.objects == ("z", "a")
    )


@pytest.mark.parametrize("opened", [sgg.read, lambda path: sgg.read(path).table()[:1]])
def test_a_copy_declares_what_its_source_does_and_scores_the_same(opened, tmp_path):
    path = save_lines(tmp_path / "g.jsonl", [record("1", [("a", BOX)] * 2, [(0, "on", 1)])])
    sgg.write(tmp_path / "open.jsonl", opened(path))
    assert sgg.read(tmp_path / "open.jsonl").vocabulary is None
    save_json(tmp_path / "g.vocabulary.json", {"objects": ["a"], "predicates": ["on", *"xyz"]})
    sgg.write(tmp_path / "copy.jsonl.gz", opened(path))
    assert sgg.score(tmp_path / "copy.jsonl.gz", path, "sgdet")["mR@50"] == 0.25


def test_a_table_is_scored_as_its_reader_is(tmp_path, caplog):
    path, predicted = (
        save_lines(tmp_path / f"{name}.jsonl", [record("1", [("a", BOX)] * 2, [(0, name, 1)])])
        for name in ("on", "by")
    )
    for truth in (sgg.read(path), sgg.read(path).table(), sgg.read(path).table()[:1]):
        caplog.clear()
        assert sgg.score(truth, predicted, "sgdet")["R@50"] == 0
        assert "'by' never occurs" in caplog.text
    save_json(tmp_path / "on.vocabulary.json", {"objects": ["a"], "predicates": ["on"]})
    for truth in (sgg.read(path), sgg.read(path).table()):
        with pytest.raises(DataError, match="'by' is not in the vocabulary"):
            sgg.score(truth, predicted, "sgdet")


def test_a_default_label_fills_in_for_missing_ones_whatever_is_declared(tmp_path):
    objects = [{"box": BOX} | keys for keys in ({}, {"label": ""}, {"Label": None}, {"label": 0})]
    path = save_lines(tmp_path / "g.jsonl", [{"id": "1", "objects": objects}])
    save_json(tmp_path / "g.vocabulary.json", {"objects": ["0"], "predicates": []})
    assert sgg.read(path, default_label="?").table()[0].labels.tolist() == [*"???0"]
    with pytest.raises(DataError, match="missing required field `label`"):
        sgg.read(path).table()
    with pytest.raises(DataError, match="line 1, image 1: Expected `object`"):
        list(sgg.read(save_lines(path, [{"id": "1", "objects": [3]}]), default_label="?"))


def test_photos_nearby_move_with_the_file_and_others_stay(tmp_path):
    lines = [record("1", image="photos/1.jpg"), record("2", image="/far/away/2.jpg")]
    sgg.write(tmp_path / "a/out/g.jsonl", sgg.read(save_lines(tmp_path / "a/g.jsonl", lines)))
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    found = [str(graph.image) for graph in sgg.read(moved / "out/g.jsonl")]
    assert found == [str(tmp_path / "b/photos/1.jpg"), "/far/away/2.jpg"]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    source = save_lines(tmp_path / "in.jsonl", [record("1"), "{broken"])
    out = save_lines(tmp_path / "out.jsonl", ["old"])
    with pytest.raises(DataError):
        sgg.write(out, sgg.read(source))
    assert (out.read_text(), sorted(tmp_path.iterdir())) == ("old\n", [source, out])


def test_limits(tmp_path, monkeypatch):
    deep = json.loads("[" * 101 + "]" * 101)
    with pytest.raises(DataError, match="over 100 levels"):
        list(sgg.read(save_lines(tmp_path / "g.jsonl", [record("1", extra=deep)])))
    path = save_lines(tmp_path / "g.jsonl", [record("1", [("a", BOX)] * 4)])
    monkeypatch.setattr(records, "MAX_OBJECTS", 3)
    with pytest.raises(DataError, match=r"has 4 objects\. The limit is 3"):
        list(sgg.read(path))
    monkeypatch.setattr(graph_file, "MAX_RECORD", 50)
    with pytest.raises(DataError, match="line 1: is over the limit of 50 characters"):
        list(sgg.read(path))
