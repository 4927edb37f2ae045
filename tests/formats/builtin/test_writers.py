"""Writing COCO, CSV and GraphML, choosing among them, and keeping a named subset of classes."""

import csv
import json
import pickle

import networkx
import pytest
from pycocotools.coco import COCO

import sgg
from sgg.cli.main import main
from sgg.structures.errors import DataError
from sgg.structures.vocabulary import Vocabulary
from sgg.testing import check_format
from tests.formats import samples
from tests.formats.samples import facts, record, save_json, save_lines, write_sample

ODD = ['<b> & "x", y;', "=1+1", "'=kept", "Man", "man"]


def convert(*words):
    return main(["data", "convert", *map(str, words)])


@pytest.fixture
def awkward(tmp_path):
    objects = [(name, [n, 1.125, 100.375, 70]) for n, name in enumerate(ODD)]
    line = record("-a b", objects, [(0, "@", 1), (0, "on", 1), (3, "on", 4)], image="é, 1.png")
    line["objects"][0] |= {
        "id": "t",
        "note": "\x01",
        "score": 0.5,
        "attributes": ["red"],
        "my key": None,
    }
    line["relations"][0] |= {"score": 0.5, "by": {"who": [1]}}
    lines = [line | {"tags": ["x"], "名": 1}, record("007", objects[:1]), record("bare")]
    save_json(
        tmp_path / "g.vocabulary.json", {"objects": [*ODD, "unused"], "predicates": ["on", "@"]}
    )
    return save_lines(tmp_path / "g.jsonl", lines)


@pytest.mark.parametrize(
    ("name", "format_name"),
    [("o.CSV", "csv"), ("o.tsv.gz", "csv"), ("o.coco.json", "coco"), ("o.ndjson", "graphs")],
)
def test_the_suffix_picks_a_writer_whose_file_reads_back(name, format_name, awkward, tmp_path):
    assert convert(awkward, tmp_path / "by command" / name) == 0
    sgg.write(tmp_path / "by call" / name, sgg.read(awkward))
    for folder in ("by command", "by call"):
        back = sgg.read(tmp_path / folder / name)
        assert (back.format_name, facts(back)) == (format_name, facts(sgg.read(awkward)))
        assert back.vocabulary == sgg.read(awkward).vocabulary
        first = back.table()[0]
        assert (first.image, first.triplet_scores().tolist()) == (
            tmp_path / "é, 1.png",
            [0.25, 0.5, 1],
        )


@pytest.mark.parametrize("writer", [samples.coco, samples.csv])
def test_the_writers_keep_the_contract(writer, tmp_path):
    check_format(samples.WRITERS[writer], write_sample(writer, tmp_path))


def test_a_csv_holds_no_formula_and_says_what_it_lacks(awkward, tmp_path, caplog):
    sgg.write(tmp_path / "o.csv", sgg.read(awkward))
    with (tmp_path / "o.csv").open(encoding="utf-8", newline="") as file:
        assert not [
            cell for row in csv.reader(file) for cell in row if cell.startswith(tuple("=-@"))
        ]
    assert "object scores (images: 1), attributes (images: 1)" in caplog.text


def test_pycocotools_reads_our_coco(tmp_path):
    assert convert(write_sample(samples.csv, tmp_path), tmp_path / "o.json", "--to", "coco") == 0
    index = COCO(tmp_path / "o.json")
    assert index.imgs[9] == {"id": 9, "file_name": "images/9.jpg", "width": 64, "height": 128}
    relation = index.dataset["rel_annotations"][-1]
    subject = index.anns[relation["subject_id"]]
    assert (subject["bbox"], subject["area"]) == ([20, 32, 24, 40], 960)
    assert index.cats[subject["category_id"]]["name"] == "猫"


def test_graphml_holds_every_image_in_one_graph(awkward, tmp_path, capsys):
    assert convert(awkward, tmp_path / "o.graphml") == 0
    assert "images left out for having no object, and so no node: 1" in capsys.readouterr().err
    network = networkx.read_graphml(tmp_path / "o.graphml")
    labels = dict(network.nodes(data="label"))
    assert list(labels.values()) == [*ODD, ODD[0]]
    triplets = {(labels[s], p, labels[o]) for s, o, p in network.edges(data="predicate")}
    assert triplets == sgg.read(awkward).table().triplets()
    last = network.nodes["n5"]
    assert (last["image_id"], last["y1"], last["image_width"]) == ("007", 1.125, 100)
    assert json.loads(network.graph["vocabulary_json"])["objects"][-1] == "unused"
    with pytest.raises(DataError, match="is GraphML, which is written for other tools"):
        list(sgg.read(tmp_path / "o.graphml"))


@pytest.mark.parametrize("kind", ["graphml", "gexf", "gml"])
def test_networkx_writes_and_reads_a_graph(kind, awkward, tmp_path):
    graph = sgg.read(awkward).table()[0]
    getattr(networkx, f"write_{kind}")(graph.to_networkx(), tmp_path / "n")
    back = getattr(networkx, f"read_{kind}")(tmp_path / "n")
    assert [name for _, name in back.nodes(data="name")] == graph.object_names()
    assert sorted(name for *_, name in back.edges(data="predicate")) == ["@", "on", "on"]
    first = next(iter(back.nodes.values()))
    assert (first["x2"], first["attributes_json"]) == (100.375, '["red"]')


def test_networkx_gives_each_key_of_the_record_as_it_was(awkward):
    graph = sgg.read(awkward).table()[0]
    network, written = pickle.loads(pickle.dumps(graph.to_networkx())), graph.to_dict()
    assert {key: network.nodes[0][key] for key in written["objects"][0]} == written["objects"][0]
    assert (network.edges[0, 1, 0]["by"], network.graph["tags"]) == ({"who": [1]}, ["x"])
    assert networkx.get_node_attributes(network, "attributes")[0] == ["red"]
    assert "rank" not in network.edges[0, 1, 0]


def test_json_lines_go_under_another_name_only_with_a_word(awkward, tmp_path, capsys, caplog):
    sgg.write(tmp_path / "o.txt", sgg.read(awkward))
    assert "o.txt: will hold JSON Lines" in caplog.text
    assert convert(awkward, tmp_path / "o.json") == 0
    assert "o.json: will hold JSON Lines" in capsys.readouterr().err
    assert convert(awkward, tmp_path / "o.dat") == 2
    assert convert(awkward, tmp_path / "o.dat", "--to", "graphs") == 0
    assert sgg.read(tmp_path / "o.dat").format_name == "graphs"


def test_predict_writes_no_json_lines_under_another_formats_name(awkward, tmp_path, capsys):
    assert main(["predict", "--boxes", str(awkward), "--out", str(tmp_path / "o.csv")]) == 2
    assert "predictions are JSON Lines, and not csv" in capsys.readouterr().err


@pytest.mark.parametrize(("out", "to"), [("o.jsonl", "graphs"), ("vg", "vg150")])
def test_keep_declares_the_named_classes_in_their_order(out, to, tmp_path, capsys):
    kept = {"objects": ["toy", "kites", "child"], "predicates": ["watching", "below"]}
    words = ["--keep", save_json(tmp_path / "keep.json", kept), "--rename", "kite=toy", "--to", to]
    assert convert(write_sample(samples.graphs, tmp_path), tmp_path / out, *words) == 0
    table = sgg.read(tmp_path / out, keep_all=True).table()
    assert sgg.read(tmp_path / out).vocabulary == Vocabulary(*map(tuple, kept.values()))
    assert table.triplets() == {("child", "below", "toy"), ("child", "watching", "child")}
    assert table.counts("boxes").tolist() == [3, 0]
    log = capsys.readouterr().err
    assert "labels that the data lacks: 'kites'" in log
    assert "relations left out with their classes: 2" in log


def test_keep_trims_attributes_and_refuses_to_keep_nothing(tmp_path, capsys):
    line = record("a", [("man", [0, 0, 9, 9])])
    line["objects"][0] |= {"attributes": ["giddy", "tall"], "attribute_scores": [0.5, 0.25]}
    path, out = save_lines(tmp_path / "g.jsonl", [line]), tmp_path / "o.jsonl"
    assert convert(path, out, "--keep", "vg150") == 0
    (graph,) = sgg.read(out)
    assert (graph.attributes, graph.attribute_scores) == ((("tall",),), ((0.25,),))
    keep = save_json(tmp_path / "keep.json", {"objects": ["Man"], "predicates": []})
    assert convert(path, out, "--keep", keep) == 2
    assert "no object would be left. Did you mean 'man'?" in capsys.readouterr().err
