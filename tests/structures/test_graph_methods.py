import json
from pathlib import Path

import numpy as np
import pytest

from sgg.formats.builtin.graph_file import encode_line
from sgg.structures.graph import Extras
from tests.visualize.scenes import scene, texts

RELATIONS = [(0, "riding", 1), (2, "near", 0), (0, "on", 1), (1, "by", 2)]


def predicates(graph, top=None):
    return [predicate for _, predicate, _ in graph.triplets(top)]


def test_the_ground_truth_keeps_its_order():
    assert scene().triplets() == [("man", "riding", "horse"), ("man", "near", "man")]
    assert scene().to_text() == "man#1 riding horse#2\nman#3 near man#1"


def test_triplets_rank_by_the_product_of_three_scores():
    graph = scene(
        relations=RELATIONS,
        object_scores=np.float32([1, 1, 0.5]),
        relation_scores=np.float32([0.5, 0.9, 0.6, 0.2]),
    )
    assert predicates(graph) == predicates(graph, 99) == ["on", "riding", "near", "by"]
    assert predicates(graph, 2) == ["on", "riding"]
    assert predicates(graph, 0) == []
    with pytest.raises(ValueError, match="top is -1"):
        graph.triplets(-1)


def test_ranks_come_before_scores():
    scores = np.float32([0.5, 0.2, 0.9, 0.1])
    graph = scene(relations=RELATIONS, relation_scores=scores, ranks=np.array([-1, 1, -1, 0]))
    assert predicates(graph) == ["by", "near", "on", "riding"]


def test_a_triplet_is_one_line_whatever_its_names():
    assert scene(["a\nb", "c"], [(0, "x\r\ny", 1)]).to_text() == "a b#1 x y c#2"


def test_to_dict_is_the_graph_files_record(tmp_path):
    graph = scene(
        image=Path("/photos/a.jpg"),
        relation_scores=np.float32([0.81, 0.1]),
        attributes=(("tall",), (), ()),
        object_ids=("rider", None, None),
        extras=Extras(graph={"camera": 3}, relations={1: {"key": "k"}}),
    )
    record = graph.to_dict()
    assert record == json.loads(encode_line(graph, tmp_path))
    assert record["relations"][0] == {
        "subject": 0,
        "predicate": "riding",
        "object": 1,
        "score": 0.81,
    }
    assert (record["objects"][0]["attributes"], record["camera"]) == (["tall"], 3)


def test_networkx_keeps_twin_objects_and_parallel_relations():
    network = scene(["man", "horse", "man", "sky"], RELATIONS).to_networkx()
    assert [name for _, name in network.nodes(data="name")] == [
        "man#1",
        "horse#2",
        "man#3",
        "sky#4",
    ]
    corners = {"x1": 10, "y1": 10, "x2": 49, "y2": 39}
    assert network.nodes[0] == {"name": "man#1", "label": "man", **corners}
    assert network.nodes[0]["box"] == network.nodes(data="box")[0] == [10, 10, 49, 39]
    assert dict(network[0][1]) == {0: {"predicate": "riding"}, 2: {"predicate": "on"}}
    assert (network.number_of_edges(), network.graph["id"]) == (4, "scene")


def test_repr_is_short_and_a_notebook_gets_the_drawing():
    assert repr(scene(relations=RELATIONS * 50)) == (
        "<SceneGraph 'scene' objects=3 relations=200: "
        "man#1 riding horse#2; man#3 near man#1; man#1 on horse#2; ...>"
    )
    assert "riding" in texts(scene()._repr_svg_())


def test_an_empty_graph():
    empty = scene([], [])
    assert (empty.triplets(), empty.to_text(), len(empty.to_networkx())) == ([], "", 0)
    assert repr(empty) == "<SceneGraph 'scene' objects=0 relations=0>"
