"""The other forms that a format's own tools write, and mistakes that leave a file valid."""

import base64
import json
from pathlib import PureWindowsPath

import pytest

import sgg
from sgg.cli.main import main
from sgg.formats.builtin.label_studio_photos import local_address
from sgg.structures.errors import DataError
from tests.formats import samples
from tests.formats.samples import (
    arrow,
    expected_facts,
    facts,
    record,
    rectangle,
    save_json,
    save_lines,
    task,
    write_sample,
)

SIZE = (200, 100)
CUP = rectangle("a", "cup", [0, 0, 50, 50], SIZE)
THREE = [("cup", [1, 1, 9, 9]), ("table", [1, 9, 50, 50]), ("lamp", [20, 1, 30, 9])]


def load(path):
    return json.loads(path.read_text("utf-8"))


def check(path, capsys):
    main(["data", "check", str(path), "--no-photos", "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", ["one.json", "one.jsonl"])
@pytest.mark.parametrize(
    "writer", [samples.label_studio, samples.genome_scene_graphs, samples.genome_relationships]
)
def test_records_need_no_list_around_them(writer, name, tmp_path):
    entries = load(write_sample(writer, tmp_path))
    assert facts(sgg.read(save_lines(tmp_path / name, entries))) == expected_facts()
    save_json(tmp_path / "image_data.json", {"image_id": 7, "width": 256, "height": 128})
    (tmp_path / writer(tmp_path / "other").name).unlink()
    for indent in (None, 2):
        path = save_lines(tmp_path / name, [json.dumps(entries[0], indent=indent)])
        assert facts(sgg.read(path)) == {"7": expected_facts()["7"]}


def test_a_list_of_photos_with_the_id_last_is_a_graph_file(tmp_path):
    path = save_lines(tmp_path / "g.jsonl", [{"image": f"{n}.jpg", "id": n} for n in range(2)])
    assert sgg.read(path).table().ids == ["0", "1"]


def test_predicates_may_be_plain_names_or_numbered(tmp_path):
    path = write_sample(samples.coco, tmp_path)
    save_json(path, load(path) | {"rel_categories": samples.PREDICATES})
    assert facts(sgg.read(path)) == expected_facts()
    path = write_sample(samples.reltr, tmp_path)
    numbered = [{"id": n, "name": name} for n, name in enumerate(samples.PREDICATES, start=1)]
    save_json(path, load(path) | {"rel_categories": numbered[::-1]})
    assert facts(sgg.read(path)) == expected_facts()


def test_a_coco_test_set_lists_only_images(tmp_path):
    value = {key: rows for key, rows in samples.coco_boxes().items() if key != "annotations"}
    assert sgg.read(save_json(tmp_path / "image_info.json", value)).table().ids == ["7", "9"]


def test_sgdet_annotate_has_attributes_and_one_file_may_be_named(tmp_path):
    write_sample(samples.sgdet_annotate, tmp_path)
    for image_id in "79":
        (tmp_path / f"{image_id}.h5").write_bytes(b"\x89HDF")  # the tool's second copy
    assert sgg.read(tmp_path).vocabulary.attributes == ("red",)
    (graph,) = sgg.read(tmp_path / "9.json")
    assert (graph.attributes, graph.triplets()) == (((), ("red",)), [("猫", "on", "café table")])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"predicates": [1, 1]}, "predicates: has 2 entries for 1 relationships"),
        ({"labels": [0, 1]}, r"object 0: its number in labels\.json is 0"),
    ],
)
def test_an_sgdet_annotate_fault_names_the_photos_file(keys, cause, tmp_path):
    write_sample(samples.sgdet_annotate, tmp_path)
    save_json(tmp_path / "9.json", load(tmp_path / "9.json") | keys)
    with pytest.raises(DataError, match=rf"9\.json: image 9, {cause}"):
        list(sgg.read(tmp_path))


def test_sgdet_annotate_passes_over_a_stray_file_and_not_an_empty_one(tmp_path, caplog):
    write_sample(samples.sgdet_annotate, tmp_path)
    save_json(tmp_path / "notes.json", {"to do": []})
    assert sgg.read(tmp_path).table().ids == ["7", "9"]
    assert "notes.json: top level: has no 'boxes_1024'" in caplog.text
    (tmp_path / "9.json").write_bytes(b"")
    with pytest.raises(DataError, match=r"9\.json: is not valid JSON"):
        sgg.read(tmp_path).table()


def region(kind, **value):
    return {"id": "b", "type": kind, "original_width": 200, "original_height": 100, "value": value}


POINTS = [[50, 10], [90, 40], [20, 80]]
ELLIPSE = {"x": 50, "y": 50, "radiusX": 10, "radiusY": 5, "ellipselabels": ["rug"]}


@pytest.mark.parametrize(
    ("results", "box"),
    [
        ([region("polygonlabels", points=POINTS, polygonlabels=["rug"])], [40, 10, 180, 80]),
        ([region("polygon", points=POINTS), region("labels", labels=["rug"])], [40, 10, 180, 80]),
        ([region("ellipselabels", **ELLIPSE)], [80, 45, 120, 55]),
        ([region("ellipselabels", **ELLIPSE, rotation=90)], [95, 30, 105, 70]),
    ],
)
def test_other_shapes_give_the_box_around_them_and_keep_their_relations(results, box, tmp_path):
    annotation = {"result": [CUP, *results, arrow("a", "b", ["on"])]}
    (graph,) = sgg.read(save_json(tmp_path / "e.json", [task(1, annotation)]))
    assert (graph.boxes[1].tolist(), graph.triplets()) == (box, [("cup", "on", "rug")])


def test_a_target_storage_has_a_record_for_each_annotation(tmp_path):
    inner = {"id": 5, "data": {"image": "s3://bucket/a.jpg"}}
    stored = [
        {"id": 1, "result": [CUP], "updated_at": "2025-02", "task": inner},
        {"id": 2, "result": [], "updated_at": "2025-01", "task": inner},
    ]
    (graph,) = sgg.read(save_lines(tmp_path / "all", stored))
    assert (graph.id, graph.labels.tolist()) == ("5", ["cup"])


def photo_of(address, folder, **options):
    entry = task(1, {"result": [CUP]}) | {"data": {"note": "v1.2", "picture": address}}
    (graph,) = sgg.read(save_json(folder / "e.json", [entry]), **options)
    return graph.image


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    "address",
    [
        "s3://bucket/upload/day 2/a.jpg",
        "gs://bucket/day 2/a.jpg",
        "azure-blob://container/shoot/day 2/a.jpg",
        "https://bucket.example/shoot/day%202/a.jpg?Signature=x/y.z",
        f"/tasks/1/resolve/?fileuri={base64.urlsafe_b64encode(b's3://b/day 2/a.jpg').decode()}",
        "/tasks/1/presign/?fileuri=s3%3A//b/day%202/a.jpg",
        "/data/local-files/?d=Users%5Cme%5Cday%202%5Ca.jpg",
    ],
)
def test_an_address_leads_to_the_local_copy(address, named, tmp_path):
    for name in ("a.jpg", "day 1/a.jpg", "day 2/a.jpg"):
        samples.save_photo(tmp_path / "photos" / name, SIZE)
    options = {"images": tmp_path / "photos"} if named else {}
    assert photo_of(address, tmp_path, **options) == tmp_path / "photos/day 2/a.jpg"


def test_a_windows_photo_is_named_from_its_drive():
    assert local_address(PureWindowsPath(r"D:\my photos\a.jpg")).endswith("?d=my%20photos/a.jpg")


def test_a_shortened_upload_is_traced_unless_two_photos_fit(tmp_path, caplog):
    name = "loading dock " * 7
    stored = f"upload/12/0a1b2c3d-{name.replace(' ', '_')}"[:88] + "_Xy3kP0q.jpg"
    for other in (f"{name}east.jpg", f"{name}east.png", f"{name[:69]}.jpg"):
        (tmp_path / other).touch()
    assert photo_of(f"/data/{stored}", tmp_path).name == f"{name}east.jpg"
    assert photo_of(f"/storage-data/uploaded/?filepath={stored}", tmp_path).exists()
    (tmp_path / f"{name}west.jpg").touch()
    assert not photo_of(f"/data/{stored}", tmp_path).exists()
    assert "may be any of" in caplog.text


def test_an_export_with_only_the_ids_of_predictions_is_refused(tmp_path):
    path = save_json(tmp_path / "e.json", [task(1), task(2, predictions=[17])])
    with pytest.raises(DataError, match="no annotations, and task number 2 holds only the ids"):
        list(sgg.read(path))


def with_ids(image_id, ids, relations):
    line = record(image_id, THREE, relations)
    for keys, given in zip(line["objects"], ids, strict=True):
        keys["id"] = given
    return line


@pytest.mark.parametrize(
    ("ids", "later", "warns"),
    [
        ([1, 2, 3], (2, "by", 1), True),
        (["1", "2", "7"], (2, "by", 1), True),
        ([1, 2, 3], (0, "by", 1), False),
        ([0, 1, 2], (2, "by", 1), False),
        (["a", "b", "c"], (2, "by", 1), False),
    ],
)
def test_ids_in_place_of_positions_draw_a_warning(ids, later, warns, tmp_path, caplog, capsys):
    lines = [with_ids("a", ids, [(1, "on", 2)]), with_ids("b", ids, [later])]
    path = save_lines(tmp_path / "g.jsonl", lines)
    graphs = list(sgg.read(path))
    assert graphs[0].triplets() == [("table", "on", "lamp")]
    assert caplog.text.count("read as positions") == warns
    sgg.score(graphs, path, "sgdet")
    assert caplog.text.count("read as positions") == 2 * warns
    assert [w["kind"] for w in check(path, capsys)["warnings"]] == ["ids-as-positions"] * warns


def test_the_hint_for_ids_in_place_of_positions_works(tmp_path):
    text = json.dumps(with_ids("a", [1, 2, 3], [(1, "on", 2)])).replace(
        "relations", "relationships"
    )
    assert sgg.read(save_lines(tmp_path / "g.jsonl", [text])).table().triplets() == {
        ("cup", "on", "table")
    }


def test_reltr_warns_of_annotation_ids(tmp_path, caplog):
    boxes = samples.coco_boxes(["7"])
    for number, row in enumerate(boxes["annotations"], start=1):
        row["id"] = number
    save_json(tmp_path / "train.json", boxes)
    path = save_json(tmp_path / "rel.json", {"rel_categories": ["on"], "train": {"7": [[1, 2, 0]]}})
    list(sgg.read(path))
    assert "image 7: every subject and object in the file is also an object's id" in caplog.text


@pytest.mark.parametrize(
    ("keys", "warns"),
    [
        ({"rel_annotations": [{"subject": 0, "predicate": "on", "object": 1}]}, True),
        ({"facts": [{"predicate": "on", "subject": 0, "object": 1}]}, True),
        ({"gt_triplets": [[0, 1, 4]]}, True),
        ({"rel_annotations": [], "related": ["b"], "masks": [[1, 2]]}, False),
    ],
)
def test_relations_under_another_key_draw_a_warning(keys, warns, tmp_path, caplog):
    line = record("a", THREE, **keys)
    list(sgg.read(save_lines(tmp_path / "g.jsonl", [line, record("b", THREE, [(0, "on", 1)])])))
    assert not caplog.text
    list(sgg.read(save_lines(tmp_path / "g.jsonl", [line])))
    assert (f"the list under {next(iter(keys))!r} is not read" in caplog.text) == warns


@pytest.mark.parametrize(
    ("writer", "key"),
    [
        (samples.gqa, "relations"),
        (samples.genome_scene_graphs, "relationships"),
        (samples.coco, "rel_annotations"),
    ],
)
def test_other_formats_warn_of_a_misnamed_key_too(writer, key, tmp_path, caplog):
    path = write_sample(writer, tmp_path)
    path.write_text(path.read_text("utf-8").replace(f'"{key}"', '"triplets"'), "utf-8")
    assert not sgg.read(path).table().triplets()
    assert (
        f"'triplets' is not read. If those are relations, rename the key to {key!r}" in caplog.text
    )


@pytest.mark.parametrize(
    ("writer", "key"),
    [
        (samples.graphs, "label"),
        (samples.vlm, "relationships"),
        (samples.coco, "rel_annotations"),
        (samples.label_studio, "result"),
        (samples.psg, "relations"),
    ],
)
def test_check_finds_a_key_that_is_written_twice(writer, key, tmp_path, capsys):
    path = write_sample(writer, tmp_path)
    path.write_text(
        path.read_text("utf-8").replace(f'"{key}"', f'"{key}": [], "{key}"', 1), "utf-8"
    )
    found = [f["message"] for f in check(path, capsys)["faults"] if f["kind"] == "repeated-key"]
    assert [message.partition(".")[0] for message in found] == [f"has the key {key!r} twice"]


def test_relations_lost_to_a_second_key_draw_a_warning(tmp_path, caplog):
    text = json.dumps(record("a", THREE, [(0, "on", 1)]))[:-1] + ', "relations": []}'
    list(sgg.read(save_lines(tmp_path / "g.jsonl", [text])))
    assert "line 1, image a: the file gives no relations" in caplog.text
