"""What follows from `SceneGraph`'s list of columns."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import sgg
from sgg.formats.table import GraphTable
from sgg.structures import graph as graph_module
from tests.formats.samples import record, save_lines

BOX = [1, 2, 30, 40]
LISTS = {
    "id": 7,
    "image": "/photos/a.jpg",
    "boxes": [BOX, (0, 0, 5.5, 6)],
    "labels": ["man", "hat"],
    "object_scores": [1, 0.5],
    "object_ids": [4, None],
    "attributes": [["tall"], []],
    "attribute_scores": [np.float32([0.5]), []],
    "pairs": [(0, 1)],
    "predicates": np.array(["has"]),
    "relation_scores": [0.25],
    "ranks": [0],
    "frame": np.int64(3),
}


def test_lists_become_arrays_and_tuples(tmp_path):
    graph = sgg.SceneGraph(**LISTS)
    arrays = graph.boxes, graph.labels, graph.object_scores, graph.pairs, graph.predicates
    assert [array.dtype for array in arrays] == ["f4", "O", "f4", "i8", "O"]
    assert (graph.id, graph.image, type(graph.frame)) == ("7", Path("/photos/a.jpg"), int)
    assert (graph.object_ids, graph.attributes) == (("4", None), (("tall",), ()))
    assert graph.triplets() == [("man", "has", "hat")]
    assert sgg.score([graph], [graph], "sgdet")["R@20"] == 1
    assert GraphTable.of_graphs([graph])[0].to_dict() == json.loads(json.dumps(graph.to_dict()))
    nothing = sgg.SceneGraph(id="a", boxes=[], labels=[], pairs=[], predicates=[])
    assert (nothing.boxes.shape, nothing.pairs.shape) == ((0, 4), (0, 2))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"boxes": BOX}, r"boxes is malformed: its shape is \(4,\)"),
        ({"boxes": [BOX, [1, 2]]}, "boxes is malformed"),
        ({"boxes": None}, "boxes is malformed"),
        ({"labels": "ab"}, "labels is malformed"),
        ({"labels": ["man", None]}, "labels is malformed"),
        ({"labels": ["man"]}, "2 boxes but 1 labels"),
        ({"attributes": ["tall", "red"]}, "'tall' is not a list"),
        ({"pairs": [[0, 0.5]]}, "pairs is malformed: it holds fractions"),
        ({"pairs": [[0, 2]]}, "outside its 2 objects"),
        ({"ranks": []}, "1 pairs but 0 ranks"),
        ({"frame": "first"}, "frame is malformed"),
    ],
)
def test_a_malformed_column_is_refused_at_once(change, cause):
    with pytest.raises(ValueError, match=f"image 7: .*{cause}"):
        sgg.SceneGraph(**LISTS | change)


def read_one(folder, line):
    return sgg.read(save_lines(folder / "g.jsonl", [line]))


def test_a_subset_keeps_every_column_and_unknown_key_with_its_row(tmp_path):
    line = record("1", [(n, BOX) for n in "abc"], [(0, "x", 1), (2, "y", 0), (0, "z", 2)], lens=3)
    line["objects"][2] |= {"id": "t", "pose": "up"}
    line["objects"][1] |= {"pose": "down"}
    line["relations"][2] |= {"rank": 0, "sure": True}
    (graph,) = read_one(tmp_path, line)
    a, _, c = line["objects"]
    _, y, z = line["relations"]
    turned = [y | {"subject": 0, "object": 1}, z | {"subject": 1, "object": 0}]
    assert graph.select_objects([2, 0]).to_dict() == line | {"objects": [c, a], "relations": turned}
    assert graph.select_objects(graph.labels != "b").to_dict()["objects"] == [a, c]
    assert graph.select_relations([-1, 1]).to_dict() == line | {"relations": [z, y]}
    assert graph.select_objects([]).to_dict() == line | {"objects": [], "relations": []}


# The digests are those of release 257a6f7, for which all these keys were unknown.
@pytest.mark.parametrize(
    ("keys", "columns", "digest"),
    [
        ({}, (None, None, None), "61d54c4d860c"),
        ({"video": "a", "frame": 3, "time": 0.1}, ("a", 3, 0.1), "fac20798f013"),
        ({"time": 2, "lens": [1], "video": 7}, (7, None, 2), "9b1fa48b1898"),
        ({"frame": "0003", "time": "noon", "video": {"id": 1}}, (None, None, None), "15ef5a31be11"),
        (
            {"frame": 3.0, "time": True, "video": None, "Frame": 1},
            (None, None, None),
            "f4788ed920ea",
        ),
        ({"time": [1, 2], "frame": 0}, (None, 0, None), "5b3c75d06b3c"),
    ],
)
def test_video_keys_of_any_type_are_kept_and_so_is_the_digest(keys, columns, digest, tmp_path):
    line = record("1", [("a", BOX)] * 2, [(0, "on", 1)], **keys)
    source = read_one(tmp_path, line)
    for graph in (*source, *source.table()):
        assert (graph.video, graph.frame, graph.time) == columns
        assert {key: repr(graph.to_dict()[key]) for key in keys} == {
            key: repr(value) for key, value in keys.items()
        }
        assert GraphTable.of_graphs([graph]).digest()[:12] == digest


def test_a_column_that_is_set_replaces_what_the_file_had(tmp_path):
    (graph,) = read_one(tmp_path, record("1", video="a", frame="0003"))
    changed = replace(graph, video=None, frame=3)
    for each in (changed, GraphTable.of_graphs([changed])[0]):
        assert each.to_dict() == record("1", frame=3)


def test_a_training_set_without_some_predicates_keeps_its_digest(tmp_path):
    line = record("1", [("a", BOX)] * 2, [(0, "on", 1), (1, "by", 0)])
    line["relations"][1]["sure"] = True
    graphs = (graph.without_predicates(["on"]) for graph in read_one(tmp_path, line))
    assert GraphTable.of_graphs(graphs).digest()[:12] == "51271bc1a878"  # as in release 257a6f7


WITH_A_NEW_COLUMN = """
import json, sys, types

path, entry, data, plain = sys.argv[1:]
source = open(path, encoding="utf-8").read()
last = "    extras: Extras | None = None"
module = sys.modules["sgg.structures.graph"] = types.ModuleType("sgg.structures.graph")
exec(source.replace(last, f"    {entry}\\n{last}"), vars(module))

import pytest, sgg
from dataclasses import replace

for graph in (*sgg.read(data), *sgg.read(data).table()):
    assert (graph.depths.dtype, graph.depths.tolist()) == ("f4", [0.5, 1, 0.25])
    assert replace(graph, depths=[1, 1, 0]).depths.dtype == "f4"
    with pytest.raises(ValueError, match="3 boxes but 1 depths"):
        replace(graph, depths=[1])
    objects = graph.select_objects([2, 0]).to_dict()["objects"]
    assert [keys["depth"] for keys in objects] == [0.25, 0.5]
print(sgg.read(plain).table().digest())
"""


@pytest.mark.parametrize("lenient", [False, True])
def test_a_new_object_column_takes_one_entry(lenient, tmp_path):
    column = f'Column("objects", "depth", SCORES, {lenient=})'
    entry = f"depths: Annotated[Floats | None, {column}] = None"
    line = record("1", [("a", BOX)] * 3, [(0, "on", 2)], lens=3)
    plain = save_lines(tmp_path / "plain.jsonl", [line])
    line["objects"][0]["depth"], line["objects"][2]["depth"] = 0.5, 0.25
    arguments = [graph_module.__file__, entry, save_lines(tmp_path / "g.jsonl", [line]), plain]
    done = subprocess.run(
        [sys.executable, "-c", WITH_A_NEW_COLUMN, *arguments], capture_output=True, text=True
    )
    assert done.stdout.strip() == sgg.read(plain).table().digest(), done.stderr
