"""What holds for every format."""

import gzip
import json
import random
import shutil
import subprocess
import sys
import unicodedata
from functools import cache

import pytest

import sgg
from sgg.formats import table_cache
from sgg.formats.base import FORMATS
from sgg.formats.builtin.graph_file import encode_line
from sgg.structures.errors import DataError, SggError
from tests.formats import samples
from tests.formats.samples import PREDICTIONS, WRITERS, expected_facts, facts, write_sample

every_format = pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)

PLAIN_TEXT = (".csv", ".txt", ".ini")


def text_files(folder):
    files = (*folder.iterdir(), *folder.glob("gt/*"))
    return sorted(path for path in files if path.suffix in (".json", ".jsonl", *PLAIN_TEXT))


def test_every_format_of_annotations_has_a_sample():
    predictions = {"eval-results", "custom-prediction", "coco-results", "sgbench"}
    assert set(FORMATS) - predictions - {"graphml", "mot"} == set(WRITERS.values())


@every_format
def test_the_scenes_come_back_each_time_with_their_photos(writer, tmp_path):
    source = sgg.read(write_sample(writer, tmp_path))
    assert source.format_name == WRITERS[writer]
    assert facts(source) == facts(source) == facts(source.table()) == expected_facts()
    assert [graph.image for graph in source] == [tmp_path / f"images/{i}.jpg" for i in "79"]


@every_format
def test_photos_are_found_in_a_named_folder(writer, tmp_path):
    path = write_sample(writer, tmp_path / "data")
    elsewhere = shutil.move(tmp_path / "data/images", tmp_path / "elsewhere")
    found = [graph.image for graph in sgg.read(path, images=elsewhere)]
    assert found == [elsewhere / "7.jpg", elsewhere / "9.jpg"]


def walk(value, change):
    if isinstance(value, dict):
        return change({key: walk(child, change) for key, child in value.items()})
    return change([walk(child, change) for child in value] if isinstance(value, list) else value)


def in_json(change, **style):
    def resave(path):
        if path.suffix == ".csv":
            return path.read_bytes()
        values = map(json.loads, path.read_text("utf-8").splitlines())
        return "\n".join(json.dumps(walk(value, change), **style) for value in values).encode()

    return resave


def padded(value):
    return f" {value}\u200b\0 " if value in (*samples.LABELS, *samples.PREDICATES) else value


RESAVINGS = {
    "byte-order mark": lambda path: path.read_text("utf-8").encode("utf-8-sig"),
    "CRLF": lambda path: path.read_bytes().replace(b"\n", b"\r\n\r\n"),
    "decomposed accents": lambda p: unicodedata.normalize("NFD", p.read_text("utf-8")).encode(),
    "gzip": lambda path: gzip.compress(path.read_bytes()),
    "indented": in_json(lambda value: value, indent=2, sort_keys=True),
    "numbers in quotes": in_json(lambda v: str(v) if type(v) in (int, float) else v),
    "whole numbers with a point": in_json(lambda v: float(v) if type(v) is int else v),
    "stray spaces": in_json(padded),
    "backslashes": lambda path: path.read_bytes().replace(b"images/", rb"images\\"),
}


@every_format
def test_files_read_the_same_however_they_were_saved(writer, tmp_path):
    path = write_sample(writer, tmp_path)
    originals = {file: file.read_bytes() for file in text_files(tmp_path)}
    for name, resave in RESAVINGS.items():
        for file, original in originals.items():
            file.write_bytes(original)
            file.write_bytes(resave(file))
        graphs = list(sgg.read(path))
        assert facts(graphs) == expected_facts(), name
        assert all(graph.image.is_file() for graph in graphs), name


@every_format
def test_another_encoding_must_be_named(writer, tmp_path):
    path = write_sample(writer, tmp_path)
    for file in text_files(tmp_path):
        file.write_bytes(file.read_text("utf-8").encode("utf-16"))
    with pytest.raises(DataError, match=r"not UTF-8.*--encoding"):
        list(sgg.read(path))
    assert facts(sgg.read(path, encoding="utf-16")) == expected_facts()


ODD_VALUES = [
    *(None, True, -1, 0, 99, 2**31, 2**63, 10**30, 0.5, 1e308, -1e308),
    *("", " ", "nan", "inf", "x" * 300, "a\0b", "../..", "/", [], {}, [[]], [1, 2], {"id": 1}),
]
ODD_TEXTS = [b"", b'"', b",", b";", b"\n", b"{", b"]", b"\0", b"\xff", b"-", b"9" * 40, b"1e999"]


def mutated(content, is_json, draw):
    if is_json and draw.random() < 0.7:
        lines = [json.loads(line) for line in content.splitlines()]
        containers = []
        walk_in_place(lines, containers)
        container = draw.choice(containers)
        key = draw.choice(list(container) if isinstance(container, dict) else range(len(container)))
        if draw.random() < 0.2:
            del container[key]
        else:
            container[key] = draw.choice(ODD_VALUES)
        return "\n".join(map(json.dumps, lines)).encode()
    start = draw.randrange(len(content))
    return (
        content[:start] + draw.choice(ODD_TEXTS) + content[start + draw.choice([0, 1, 5, 9999]) :]
    )


def walk_in_place(value, containers):
    if isinstance(value, dict | list) and value:
        containers.append(value)
        for child in value.values() if isinstance(value, dict) else value:
            walk_in_place(child, containers)


def vlm_replies(folder):
    lines = map(json.loads, samples.vlm(folder).read_text("utf-8").splitlines())
    replies = [{"image_id": line.pop("id"), "response": line} for line in lines]
    replies[0]["response"] = f"<answer>{json.dumps(replies[0]['response'])}</answer>"
    return samples.save_lines(folder / "answers.jsonl", replies)


def label_studio_shapes(folder):
    size = {"original_width": 200, "original_height": 100}
    ellipse = {"x": 50, "y": 50, "radiusX": 5, "radiusY": 9, "rotation": 30, "ellipselabels": ["a"]}
    polygon = {"points": [[1, 2], [30, 4], [5, 60]], "polygonlabels": ["b"]}
    results = [
        {"id": "a", "type": "ellipselabels", **size, "value": ellipse},
        {"id": "b", "type": "polygonlabels", **size, "value": polygon},
        samples.arrow("a", "b", ["on"]),
    ]
    addresses = ["/tasks/1/resolve/?fileuri=czM6Ly9iLzcuanBn", "/data/local-files/?d=x%5C9.jpg"]
    stored = [
        {"id": n, "result": results, "task": {"id": n, "data": {"image": address}}}
        for n, address in enumerate(addresses)
    ]
    return samples.save_lines(folder / "stored.json", stored)


def coco_with_crowds(folder):
    value = json.loads(samples.coco(folder).read_text("utf-8"))
    value["annotations"][1]["iscrowd"] = 1
    return samples.save_json(
        folder / "_annotations.coco.json", value | {"rel_categories": samples.PREDICATES}
    )


# With the options to read them.
OTHER_FORMS = {vlm_replies: {"box_frame": 1000}, label_studio_shapes: {}, coco_with_crowds: {}}
OTHER_FORMS |= {samples.mot_sequence: {}, samples.mot_results: {}}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("rounds", [80, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("writer", [*WRITERS, *PREDICTIONS, *OTHER_FORMS], ids=lambda w: w.__name__)
def test_fuzzed_files_are_read_or_refused_by_name(writer, rounds, tmp_path, monkeypatch):
    # Listing the readers' files for every read would take half of the time.
    monkeypatch.setattr(table_cache, "reader_versions", cache(table_cache.reader_versions))
    path = write_sample(writer, tmp_path)
    draw, refused = random.Random(writer.__name__), 0
    options = {"ids_from": tmp_path / PREDICTIONS[writer]} if writer in PREDICTIONS else {}
    options |= OTHER_FORMS.get(writer, {})
    for _ in range(rounds):
        file = draw.choice(text_files(tmp_path))
        original = file.read_bytes()
        file.write_bytes(mutated(original, file.suffix not in PLAIN_TEXT, draw))
        try:
            for graph in sgg.read(path, **options).table():
                encode_line(graph, tmp_path)
        except SggError as error:
            assert str(tmp_path) in str(error)
            refused += 1
        file.write_bytes(original)
    assert 0 < refused < rounds


@pytest.mark.parametrize("start", ['{"id": "1", "deep": ', '{"images": ', "["])
def test_deep_nesting_is_refused(start, tmp_path):
    path = samples.save_lines(tmp_path / "deep.json", [start + "[" * 100_000])
    with pytest.raises(DataError, match="nested"):
        list(sgg.read(path))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"// a comment\n{}", "begins with '// a comment"),
        (b'{"images": [{"file_name": "a', "not valid JSON"),
        (b"\x89PNG\r\n\x1a\n", "none of the known formats"),
        (gzip.compress(b'{"id": "1"}' * 99)[:25], "damaged gzip"),
    ],
    ids=["empty", "comment", "cut JSON", "PNG", "cut gzip"],  # a gzip header holds the time
)
def test_other_files_are_refused_with_the_cause(content, cause, tmp_path):
    (tmp_path / "file.json").write_bytes(content)
    with pytest.raises(DataError, match=cause):
        list(sgg.read(tmp_path / "file.json"))


def test_a_mistyped_catalog_name_gets_a_suggestion():
    with pytest.raises(DataError, match="Did you mean 'VG_stanford_filtered_test'"):
        sgg.read("VG_stanford_filterd_test")


def test_the_data_commands_never_import_torch(tmp_path):
    path = write_sample(samples.user_vg150, tmp_path)
    script = (
        "import sys; from sgg.cli.main import main; "
        "assert main(['data', 'stats', sys.argv[1]]) == 0; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True, capture_output=True)
