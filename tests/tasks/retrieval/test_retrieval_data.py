"""Reading captions, choosing what the model sees of a graph, and cutting the splits."""

import gzip
import json

import numpy as np
import pytest

import sgg
from sgg.config.load import check_settings, make_config
from sgg.formats.vocabulary_file import vg150
from sgg.io.text import UTF8
from sgg.structures.errors import DataError
from sgg.tasks.retrieval.captions import read_captions
from sgg.tasks.retrieval.data import SampleReader, image_graph
from sgg.tasks.retrieval.model import LabelGraph
from tests.formats import original_outputs

EXPECTED = {"7": ["a man, on a horse", "a hat"], "8": ["a café"]}
ROWS = [(name, text) for name, texts in EXPECTED.items() for text in texts]
FILES = {
    "tabs": "".join(f"{name}\t{text}\n" for name, text in ROWS),
    "spaces, from Windows": "\ufeff" + "".join(f"{name}  {text}\r\n\r\n" for name, text in ROWS),
    "commas": "".join(f"{name},{text}\n" for name, text in ROWS),
    "a header": "Caption;Image ID\n" + "".join(f'"{text}";{name}\n' for name, text in ROWS),
    "JSON Lines": "\n".join(json.dumps({"id": name, "text": text}) for name, text in ROWS),
    "COCO": json.dumps(
        {"annotations": [{"id": 1, "image_id": int(n), "caption": text} for n, text in ROWS]}
    ),
}
CAPTION_GRAPHS = {
    "vg_image_ids": [1, 2, 3],
    "vg_coco_ids": [11, -1, 33],
    "vg_valids": [1, 0, 0],
    "vg_coco_id_to_capgraphs": {
        "11": [
            {"entities": ["guy", "cap"], "relations": [[0, 1, "in"]]},
            {"entities": ["cap", "head"], "relations": [[0, 1, "on"]]},
        ],
        "33": [{"entities": ["dog"], "relations": []}],
    },
    "idx_to_meta_predicate": {str(vg150().predicate_ids["wears"]): "wear"},
}


def graph(name, labels=("man", "hat"), pairs=((0, 1),), predicates=("wears",), **more):
    boxes = np.tile([0, 0, 9, 9], (len(labels), 1))
    columns = {"labels": labels, "boxes": boxes, "pairs": pairs, "predicates": predicates}
    return sgg.SceneGraph(id=str(name), width=10, height=10, **columns, **more)


def splits(**settings):
    keys = {key.replace("__", "."): value for key, value in settings.items()}
    return SampleReader(make_config(check_settings(keys, "the test"))).splits()


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", FILES)
def test_captions_read_alike_in_every_layout(kind, tmp_path):
    for content in (FILES[kind].encode(), gzip.compress(FILES[kind].encode())):
        (tmp_path / "c").write_bytes(content)
        assert read_captions(tmp_path / "c", UTF8).by_id == EXPECTED


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "has no captions"),
        ("7\ta hat\n8\n", "line 2: has no text"),
        ("\ta hat\n", "line 1: has no id"),
        ("id,text\n7,a man, a hat\n", "line 2: has 3 cells under 2 headings"),
        ('{"id": 7, "text": "a"}\n{"id": 8, "text": 5}', "record 2: Expected `str`"),
        ('{"id": 7, "text": "a"', "is not valid JSON"),
        (json.dumps(CAPTION_GRAPHS | {"vg_valids": [1]}), "differ in length"),
        (json.dumps(CAPTION_GRAPHS).replace('0, 1, "in"', '0, 2, "in"'), "COCO image 11: a rel"),
    ],
)
def test_a_bad_file_of_captions_names_its_record(content, said, tmp_path):
    (tmp_path / "c.txt").write_text(content)
    with pytest.raises(DataError, match=f"c.txt.*{said}"):
        read_captions(tmp_path / "c.txt", UTF8)


def test_the_originals_caption_graphs_are_found_joined_and_renamed(tmp_path, monkeypatch):
    monkeypatch.setenv("SGG_DATA_DIR", str(tmp_path))
    (tmp_path / "vg").mkdir()
    (tmp_path / "vg/vg_capgraphs_anno.json").write_text(json.dumps(CAPTION_GRAPHS, indent=1))
    sgg.write("g.jsonl", [graph(name) for name in ("3.jpg", "2.jpg", "1.jpg")])
    (sample,) = splits(DATASETS__TEST="g.jsonl").test
    assert sample.image == (["image/man", "image/hat"], [(0, 1, "image/wear")])
    assert sample.text.entities == [f"text/{name}" for name in ("guy", "cap", "cap", "head")]
    assert sample.text.relations == [(0, 1, "text/in"), (2, 3, "text/on")]


def test_the_model_sees_sure_objects_and_each_pairs_best_predicate():
    guess = graph(
        1,
        ["ghost", "man", "hat", "man"],
        [(0, 1), (1, 2), (1, 2), (3, 2), (2, 3)],
        ["near", "has", "wears", "wears", "on"],
        object_scores=[0.09, 0.1, 0.9, 0.5],
        relation_scores=[0.9, 0.3, 0.4, 0.4, 0.6],
    )
    sure = [(0, 1, "wears"), (1, 2, "on")]
    assert image_graph(guess, 0.1, None) == LabelGraph(["man", "hat", "man"], sure)
    assert sorted(image_graph(guess, 0.1, 0.4).relations) == [*sure, (2, 1, "wears")]
    assert image_graph(guess, 1, None) == ([], [])


def test_the_originals_results_give_the_backgrounds_own_probability(tmp_path):
    guess = graph(0, pairs=[(0, 1), (1, 0)], predicates=["has", "on"], object_scores=[1, 1])
    guess = sgg.SceneGraph(**vars(guess) | {"relation_scores": [0.03, 0.4]})
    content = original_outputs.eval_results([guess], [guess])
    table = content["predictions"][0].extra_fields["pred_rel_scores"]
    table[:, 0] = table.new_tensor([0.02, 0.41])
    original_outputs.save(content, tmp_path / "eval_results.pytorch")
    (tmp_path / "c.txt").write_text("0 a man")
    (sample,) = splits(DATASETS__TEST="eval_results.pytorch", DATASETS__CAPTIONS="c.txt").test
    assert sample.image.relations == [(0, 1, "image/has")]


def test_the_splits_follow_the_published_order_and_never_overlap(tmp_path):
    for name, numbers in {"train": (1, 2, 7), "val": (3, 4), "test": (5, 99, 7, 6, 8)}.items():
        sgg.write(f"{name}.jsonl", map(graph, numbers))
    (tmp_path / "c.txt").write_text("".join(f"{n} a hat\n" for n in range(9)))
    named = {f"DATASETS__{name.upper()}": f"{name}.jsonl" for name in ("train", "val", "test")}

    def ids(**more):
        cut = splits(**named | more, DATASETS__CAPTIONS="c.txt")
        return ["".join(each.graph.id for each in part) for part in vars(cut).values()]

    assert ids(RETRIEVAL__TEST_IMAGES=2, RETRIEVAL__VAL_IMAGES=1) == ["12348", "6", "57"]
    assert ids() == ["12", "34", "5768"]
    train, val, test = ids(DATASETS__TEST="", DATASETS__HOLD_OUT=0.34)
    assert sorted(train + test) == [*"127"] and len(test) == 1 and val == "34"
