import io
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import sgg
from sgg.cli.main import main
from sgg.data.tools.splitting import hold_out
from sgg.inference.inputs import MAX_BOXES
from sgg.structures.vocabulary import Vocabulary
from tests.formats import samples
from tests.formats.samples import record, save_json, save_lines, save_photo, write_sample

BOX, OTHER = [10, 10, 40, 40], [30, 20, 90, 70]
PAIR = [("cat", BOX), ("mat", OTHER)]
DOCS = Path(__file__).parents[2] / "docs"


def data(*arguments):
    return main(["data", *map(str, arguments)])


@pytest.fixture
def report(capsys):
    def run(*arguments, status=0):
        assert data(*arguments, "--json") == status
        return json.loads(capsys.readouterr().out)

    return run


def found(faults):
    return {(fault["kind"], fault["record"]) for fault in faults}


def test_check_passes_a_sound_data_set(tmp_path, capsys):
    assert data("check", write_sample(samples.coco, tmp_path)) == 0
    assert capsys.readouterr().out == "Images: 2. Faults: none. Warnings: 0.\n"


def test_check_warns_of_an_image_that_predict_would_refuse(tmp_path, report):
    def image(count):
        return record(count, [("cat", [n, 0, n + 9, 9]) for n in range(count)], size=(999, 80))

    file = save_lines(tmp_path / "g.jsonl", [image(MAX_BOXES), image(MAX_BOXES + 1)])
    warnings = report("check", file, "--no-photos")["warnings"]
    assert found(warnings) == {("many-objects", f"image {MAX_BOXES + 1}")}


def test_check_reports_every_fault_at_once(tmp_path, report):
    for shade, name in enumerate(["boxes", "relations", "cut", "names"]):
        save_photo(tmp_path / f"{name}.jpg", (100, 80), shade=40 * shade)
    save_photo(tmp_path / "small.jpg", (50, 40))
    save_photo(tmp_path / "turned.jpg", (100, 80), orientation=6)
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-40])
    for copy in ("again", "leak"):
        shutil.copy(tmp_path / "boxes.jpg", tmp_path / f"{copy}.jpg")

    def line(name, objects=PAIR, relations=()):
        return record(name, objects, relations, image=f"{name}.jpg")

    odd = [BOX, BOX, [5, 5, 5, 9], [9, 9, 5, 15], [50, 50, 130, 70]]
    train = [
        line("boxes", [("cat", box) for box in odd]),
        line("relations", PAIR, [(0, "on", 1), (0, "on", 1), (1, "on", 1), (0, "on", 2)]),
        "{broken",
        line("names", [("Cat", BOX), ("mats", BOX)]),
        *map(line, ["missing", "cut", "small", "turned", "again"]),
    ]
    save_lines(tmp_path / "train.jsonl", train)
    save_lines(tmp_path / "test.jsonl", [line("leak", [("dog", BOX)])])
    checked = report("check", tmp_path, status=1)
    assert checked == report("check", tmp_path, "--test", tmp_path / "test.jsonl", status=1)
    assert found(checked["faults"]) == {
        ("duplicate-object", "image boxes, object 1"),
        ("empty-box", "image boxes, object 2"),
        ("inverted-box", "image boxes, object 3"),
        ("box-outside-image", "image boxes, object 4"),
        ("duplicate-relation", "image relations, relation 1"),
        ("self-relation", "image relations, relation 2"),
        ("index-out-of-range", "line 2, image relations, relation 3"),
        ("malformed", "line 3"),
        ("near-identical-names", "label 'Cat'"),
        ("missing-photo", "image missing"),
        ("unreadable-photo", "image cut"),
        ("wrong-size", "image small"),
        ("wrong-size", "image turned"),
        ("duplicate-photo", "image again"),
        ("photo-in-two-splits", "image leak"),
        ("unseen-in-training", "image leak"),
    }
    assert found(checked["warnings"]) == {("similar-names", "label 'mats'")}
    by_record = {fault["record"]: fault for fault in checked["faults"]}
    assert "EXIF" in by_record["image turned"]["message"]
    assert "EXIF" not in by_record["image small"]["message"]
    assert by_record["image cut"]["file"] == str(tmp_path / "train.jsonl")
    assert by_record["image leak"]["file"] == str(tmp_path / "test.jsonl")


def test_check_numbers_relations_as_the_file_does_after_a_bad_one(tmp_path, report):
    line = record(1, PAIR, [(0, "on", 7), (0, "on", 1), (1, "on", 1), (0, "on", 1)])
    path = save_lines(tmp_path / "g.jsonl", [line])
    assert found(report("check", path, "--no-photos", status=1)["faults"]) == {
        ("index-out-of-range", "line 1, image 1, relation 0"),
        ("self-relation", "image 1, relation 2"),
        ("duplicate-relation", "image 1, relation 3"),
    }


def test_check_without_photos_compares_ids_and_a_given_vocabulary(tmp_path, report):
    train, test = (save_lines(tmp_path / name, [record(1, PAIR)]) for name in "ab")
    names = save_json(tmp_path / "v.json", {"objects": ["cat"], "predicates": []})
    checked = report("check", train, "--test", test, "--no-photos", "--vocabulary", names, status=1)
    expected = {("photo-in-two-splits", "image 1"), ("undeclared-name", "image 1, object 1")}
    assert found(checked["faults"]) == expected


@pytest.mark.parametrize(
    ("convention", "written"),
    [
        ("x, y, width, height", lambda x, y, w, h: [x, y, w, h]),
        ("centre x, centre y, width, height", lambda x, y, w, h: [x + w / 2, y + h / 2, w, h]),
        ("y1, x1, y2, x2", lambda x, y, w, h: [y, x, y + h, x + w]),
        ("y1, y2, x1, x2", lambda x, y, w, h: [y, y + h, x, x + w]),
        ("fractions", lambda x, y, w, h: [x / 640, y / 360, (x + w) / 640, (y + h) / 360]),
        (None, lambda x, y, w, h: [x, y, x + w, y + h]),
    ],
)
def test_check_names_the_convention_that_the_boxes_fit(convention, written, tmp_path, capsys):
    low, high = np.sort(np.random.default_rng(0).random((2, 60, 2)) * [640, 360], axis=0)
    objects = [("a", written(*box)) for box in np.hstack([low, high - low]).tolist()]
    data("check", save_lines(tmp_path / "g", [record(1, objects, size=(640, 360))]), "--no-photos")
    guesses = re.findall(r"look like (fractions|[^.]*)", capsys.readouterr().out)
    assert guesses == ([convention] if convention else [])


def test_stats_counts_and_scores_a_frequency_table(tmp_path, report):
    on, under, back = (0, "on", 1), (0, "under", 1), (1, "on", 0)
    for split, scenes in {
        "train": [[on], [on], [under], []],
        "test": [[on], [on, under, back]],
    }.items():
        lines = [record(f"{split}{n}", PAIR, relations) for n, relations in enumerate(scenes)]
        save_lines(tmp_path / f"{split}.jsonl", lines)
    stats = report("stats", tmp_path)
    assert (stats["images"], stats["objects"], stats["relations"]) == (6, 12, 7)
    assert stats["splits"]["train"]["images_without_relations"] == 1
    assert stats["predicate_counts"] == {"on": 5, "under": 2}
    assert stats["zero_shot_share"] == 1 / 4
    assert stats["frequency_baseline"]["R@20"] == pytest.approx((1 + 1 / 3) / 2)
    assert stats["frequency_baseline"]["mR@20"] == pytest.approx((1 + 1 / 2) / 2 / 2)


@pytest.mark.parametrize(
    ("terminal", "expected"), [(True, rb"caf\xe9 table"), (False, "café table".encode())]
)
def test_names_print_in_an_ascii_locale(terminal, expected, tmp_path, monkeypatch):
    printed = io.BytesIO()
    printed.isatty = lambda: terminal
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(printed, "ascii", write_through=True))
    assert data("stats", samples.graphs(tmp_path)) == 0
    assert expected in printed.getvalue()


def test_stats_plots_names_as_text(tmp_path, capsys):
    name = r"$\frac{<b>$"
    path = save_lines(tmp_path / "g.jsonl", [record(1, [(name, BOX), ("007", BOX)])])
    assert data("stats", path, "--plot", tmp_path / "tail.svg") == 0
    assert {name, "No predicates"} <= set(
        ElementTree.parse(tmp_path / "tail.svg").getroot().itertext()
    )
    assert re.search(r"007 +1 +50\.0%", capsys.readouterr().out)


@pytest.mark.parametrize("to", ["graphs", "vg150", "label-studio", "coco", "csv"])
def test_convert_makes_a_round_trip_and_keeps_a_photo_without_relations(to, tmp_path):
    path = write_sample(samples.graphs, tmp_path)
    bare = record("bare", PAIR, size=(256, 128), image="images/7.jpg")
    save_lines(path, [*path.read_text("utf-8").splitlines(), bare])
    assert data("convert", path, tmp_path / "out", "--to", to) == 0
    assert data("convert", tmp_path / "out", tmp_path / "back.jsonl") == 0
    assert samples.facts(sgg.read(tmp_path / "back.jsonl")) == samples.facts(sgg.read(path))


def test_convert_renames_merges_and_trims(tmp_path, capsys):
    objects = [("rare", BOX), ("Man", BOX), ("hat", BOX), ("woman", BOX), ("hat", OTHER)]
    relations = [(0, "near", 1), (0, "near", 2), (1, "wears", 2), (3, "has", 4), (3, "near", 1)]
    line = record(1, objects, relations, note="kept")
    line["objects"][3] |= {"id": "w", "pose": "up"}
    line["relations"][3]["sure"] = True
    path, out = save_lines(tmp_path / "g.jsonl", [line]), tmp_path / "out.jsonl"
    merges = save_json(tmp_path / "m.json", {"Man": "Person", "woman": "person"})
    options = ["--rename", merges, "--rename", "wears=has", "--lowercase"]
    assert data("convert", path, out, *options, "--top-objects", 2, "--top-predicates", 1) == 0
    kept = [("person", BOX), ("hat", BOX), ("person", BOX), ("hat", OTHER)]
    expected = record("1", kept, [(0, "has", 1), (2, "has", 3)], note="kept")
    expected["objects"][2] |= {"id": "w", "pose": "up"}
    expected["relations"][1]["sure"] = True
    assert json.loads(out.read_text()) == expected
    assert re.search(
        r"(?s)objects left out.*: 1\n.*relations left out.*: 3", capsys.readouterr().err
    )


@pytest.fixture
def frames(tmp_path):
    lines = [record(f"v{n % 10}_{n}", PAIR, [(0, "on", 1)], video=n % 10) for n in range(40)]
    return save_lines(tmp_path / "frames.jsonl", lines)


@pytest.mark.parametrize("to", ["graphs", "vg150", "coco", "csv"])
def test_convert_splits_as_the_trainer_does(to, frames, tmp_path):
    options = ["--test-fraction", 0.2, "--val-fraction", 0.1, "--seed", 3, "--to", to]
    assert data("convert", frames, tmp_path / "out", *options) == 0
    ids = [sgg.read(tmp_path / "out", split=s).table().ids for s in ("train", "val", "test")]
    assert list(map(len, ids)) == [28, 4, 8]
    assert ids[2] == hold_out(sgg.read(frames).table(), 0.2, 3)[1].ids


@pytest.mark.parametrize("grouping", [("--group-by", r"^v\d+"), ("--group-key", "video")])
def test_convert_keeps_the_frames_of_a_video_together(grouping, frames, tmp_path):
    assert data("convert", frames, tmp_path / "out", "--test-fraction", 0.2, *grouping) == 0
    test = sgg.read(tmp_path / "out/test.jsonl").table()
    assert (len(test), len({name[:2] for name in test.ids})) == (8, 2)


@pytest.mark.parametrize(("out", "to"), [("out/", "graphs"), ("out", "vg150")])
def test_convert_keeps_the_splits_of_its_source(out, to, tmp_path):
    assert (
        data("convert", write_sample(samples.psg, tmp_path), f"{tmp_path}/{out}", "--to", to) == 0
    )
    ids = [sgg.read(tmp_path / out, split=split).table().ids for split in ("train", "test")]
    assert ids == [["7"], ["9"]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("frames.jsonl frames.jsonl", "is part of the input"),
        ("scene_graphs.json . --to vg150", "image_data.json: is part of the input"),
        ("frames.jsonl out --to gqa", "read-only. Choose coco, csv, "),
        ("frames.jsonl out --to label-studio", "needs its photo"),
        ("frames.jsonl . --to label-studio", "go in one file"),
        ("frames.jsonl out --rename cta=dog", "Did you mean 'cat'"),
        ("frames.jsonl out.jsonl --test-fraction 0.2", "Name a folder"),
        ("frames.jsonl old --test-fraction 0.2", "val.jsonl: would be taken for part"),
        ("frames.jsonl out --test-fraction 0.001", "none of its 40 images would be in test"),
        ("frames.jsonl out --test-fraction 0.2 --group-by (", "not a regular expression"),
        ("frames.jsonl out --test-fraction 0.2 --group-key clip", "'clip' is missing from"),
        ("frames.jsonl frames.jsonl/out", "cannot be written"),
        ("old/val.jsonl out", "holds no images"),
    ],
)
def test_a_refused_conversion_changes_nothing(arguments, cause, frames, monkeypatch, capsys):
    monkeypatch.chdir(frames.parent)
    samples.genome_scene_graphs(frames.parent)
    save_lines(Path("old/val.jsonl"), [])

    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = files()
    assert data("convert", *arguments.split()) == 2
    assert cause in capsys.readouterr().err
    assert files() == before


def example(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.S)


def test_the_examples_in_the_docs_load_as_printed(tmp_path):
    for name, size in (("kitchen.jpg", (640, 480)), ("yard.jpg", (360, 600))):
        save_photo(tmp_path / "photos" / name, size, shade=size[0] // 4)
    (tmp_path / "a.jsonl").write_text(example("formats.md", "json")[0])
    (tmp_path / "a.csv").write_text(example("formats.md", "csv")[0])
    assert data("check", tmp_path / "a.jsonl") == data("check", tmp_path / "a.csv") == 0
    tables = [sgg.read(tmp_path / name).table(sized=True) for name in ("a.jsonl", "a.csv")]
    assert list(samples.facts(tables[0]).values()) == list(samples.facts(tables[1]).values())


def test_the_example_of_a_models_answer_is_the_first_graph(tmp_path):
    graph, answer = example("formats.md", "json")[:2]
    truth = sgg.read(save_lines(tmp_path / "g.jsonl", [graph])).table()[:1]
    path = save_lines(tmp_path / "a.jsonl", [answer])
    answers = sgg.read(path, box_frame=1000, assumed_size=(640, 480))
    assert sgg.score(truth, answers, "sgdet", iou_threshold=0.95)["R@20"] == 1


def test_check_holds_boxes_to_the_photo_where_no_size_is_stated(tmp_path, report):
    save_photo(tmp_path / "a.jpg", (50, 50))
    objects = [*PAIR, ("hat", [60, 60, 70, 70])]
    entry = record("a", objects, image="a.jpg")
    del entry["width"], entry["height"]
    faults = report("check", save_lines(tmp_path / "g.jsonl", [entry]), status=1)["faults"]
    assert found(faults) == {
        ("box-outside-image", "image a, object 1"),
        ("empty-box", "image a, object 2"),
    }


@pytest.mark.parametrize("name", ["out.gexf", "out.H5", "out.txt.gz"])
def test_convert_writes_no_graph_file_under_another_format_s_name(tmp_path, capsys, name):
    assert data("convert", write_sample(samples.graphs, tmp_path), tmp_path / name) == 2
    assert "End the name in .jsonl" in capsys.readouterr().err
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize(
    ("arguments", "written"),
    [
        ("out.jsonl.gz", "out.jsonl.gz"),
        ("out --test-fraction 0.5", "out/test.jsonl"),
        ("out/", "out"),
    ],
)
@pytest.mark.parametrize("declared", [False, True])
def test_convert_keeps_a_declared_vocabulary(declared, arguments, written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_lines(Path("g.jsonl"), [record(name, PAIR) for name in "ab"])
    if declared:
        save_json(Path("g.vocabulary.json"), {"objects": ["mat", "cat"], "predicates": ["on"]})
    assert data("convert", "g.jsonl", *arguments.split(), "--rename", "cat=dog") == 0
    expected = Vocabulary(("mat", "dog"), ("on",)) if declared else None
    assert sgg.read(written).vocabulary == expected


def test_convert_changes_no_vocabulary_that_its_input_needs(tmp_path, capsys):
    path, out = save_lines(tmp_path / "g.jsonl", [record("a", PAIR)]), tmp_path / "g.jsonl.gz"
    save_json(tmp_path / "g.vocabulary.json", {"objects": ["mat", "cat"], "predicates": ["on"]})
    assert data("convert", path, out, "--rename", "cat=dog") == 2
    assert "g.vocabulary.json: is part of the input" in capsys.readouterr().err
    assert data("convert", path, out) == 0
    assert sgg.read(out).vocabulary.objects == ("mat", "cat")
