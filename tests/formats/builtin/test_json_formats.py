"""What is particular to each of the formats that others have made."""

import json
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest

import sgg
from sgg.formats.vocabulary_file import read_vocabulary, vg150, write_vocabulary
from sgg.structures.errors import DataError
from tests.formats import samples
from tests.formats.samples import arrow, rectangle, save_json, save_lines, task, write_sample

SIZE = (200, 100)
TWO_BOXES = [
    rectangle("a", "cat", [0, 0, 50, 50], SIZE),
    rectangle("b", "dog", [9, 9, 90, 90], SIZE),
]


def changed(writer, folder, change):
    path = write_sample(writer, folder)
    value = json.loads(path.read_text("utf-8"))
    change(value)
    return sgg.read(save_json(path, value))


@pytest.mark.parametrize("writer", [samples.reltr, samples.psg, samples.split_folder])
def test_a_split_is_picked(writer, tmp_path):
    write_sample(writer, tmp_path)
    assert sgg.read(tmp_path).splits == ("train", "test")
    assert [sgg.read(tmp_path, split=s).table().ids for s in ("train", "test")] == [["7"], ["9"]]
    with pytest.raises(DataError, match="has no val split, only train and test"):
        list(sgg.read(tmp_path, split="val"))


def test_a_reltr_file_of_boxes_gets_its_relations(tmp_path):
    write_sample(samples.reltr, tmp_path)
    source = sgg.read(tmp_path / "test.json", split="train")
    assert source.table().triplets() == {("猫", "on", "café table")}
    assert source.vocabulary.predicates == tuple(samples.PREDICATES)


def test_coco_faults_are_listed_together(tmp_path):
    def spoil(coco):
        coco["annotations"][1]["category_id"] = 77
        coco["rel_annotations"][0]["subject_id"] = 900  # an object of the other image
        coco["rel_annotations"][1]["predicate_id"] = 4
        coco["rel_annotations"][2]["image_id"] = 8

    faults = changed(samples.coco, tmp_path, spoil).read_lenient()[1].faults
    assert [(fault.record, fault.message.split(",")[0]) for fault in faults] == [
        ("image 7, annotations[1]", "category_id is 77"),
        ("image 7, relation 'holding'", "subject is 900"),
        ("image 7, rel_annotations[1]", "predicate_id is 4"),
        ("rel_annotations[2]", "is on image 8"),
    ]


def test_plain_coco_has_boxes_and_says_why_it_has_no_relations(tmp_path):
    value = samples.coco_boxes() | {"info": {"contributor": "Label Studio"}}
    source = sgg.read(save_json(tmp_path / "result.json", value))
    assert [(len(graph.boxes), len(graph.pairs)) for graph in source] == [(3, 0), (2, 0)]
    assert "its export named JSON keeps them" in next(iter(source.counts))


def test_coco_relations_under_another_key_are_not_skipped(tmp_path):
    path = save_json(tmp_path / "c.json", samples.coco_boxes() | {"relationships": []})
    with pytest.raises(DataError, match="has 'relationships', but"):
        list(sgg.read(path))


def test_vrd_keeps_an_image_without_triplets(tmp_path):
    source = changed(samples.vrd, tmp_path, lambda value: value.update({"7.jpg": []}))
    assert [len(graph.boxes) for graph in source] == [0, 2]


def test_visual_genome_counts_what_its_published_files_get_wrong(tmp_path):
    def spoil(images):
        images[0]["objects"][1]["merged_object_ids"] = [41]
        images[0]["relationships"][0]["object_id"] = 41
        images[0]["relationships"][1]["object_id"] = 42
        images[0]["relationships"][2]["predicate"] = " "

    source = changed(samples.genome_scene_graphs, tmp_path, spoil)
    assert next(iter(source)).triplets() == [("child", "holding", "kite")]
    assert source.counts["relations left out because their object is not listed"] == 1
    assert source.counts["relations left out for having no predicate"] == 1


def test_visual_genome_joins_the_files_beside_it(tmp_path):
    path = write_sample(samples.genome_relationships, tmp_path)
    lone = {"object_id": 3, "names": ["Sky"], "x": 0, "y": 0, "w": 5, "h": 5}
    save_json(tmp_path / "objects.json", [{"image_id": 9, "objects": [lone]}])
    described = {"image_id": 9, "attributes": [lone | {"attributes": ["blue "]}]}
    save_json(tmp_path / "attributes.json", [described])
    graph = {graph.id: graph for graph in sgg.read(path)}["9"]
    assert (graph.labels[0], graph.attributes[0], len(graph.boxes)) == ("sky", ("blue",), 3)


def label_studio(tmp_path, *tasks):
    return sgg.read(save_json(tmp_path / "export.json", list(tasks)))


def test_label_studio_arrows(tmp_path):
    arrows = [arrow("a", "b", ["near", "by"], "bi"), arrow("a", "b", None)]
    source = label_studio(tmp_path, task(4, {"result": arrows + TWO_BOXES}))
    ends = [("cat", "dog"), ("dog", "cat")]
    assert source.table().triplets() == {(s, p, o) for s, o in ends for p in ("near", "by")}
    assert source.counts == {"relations left out for having no label (images 4)": 1}


def test_label_studio_takes_only_what_people_submitted(tmp_path):
    first, both = {"result": TWO_BOXES[:1]}, {"result": TWO_BOXES}
    source = label_studio(
        tmp_path,
        task(1, both | {"ground_truth": True}, first),
        task(2, first | {"updated_at": "2025-02"}, both | {"updated_at": "2025-01"}),
        task(3, {"result": [], "was_cancelled": True}),
        task(4, predictions=[both]),
        task(5, {"result": []}),
    )
    assert {graph.id: len(graph.boxes) for graph in source} == {"1": 2, "2": 1, "5": 0}
    assert source.counts["tasks left out because they were skipped, or never submitted"] == 2


def test_a_rotated_rectangle_becomes_the_box_around_it(tmp_path):
    turned = rectangle("a", "pen", [100, 10, 160, 30], SIZE, rotation=90)
    (graph,) = label_studio(tmp_path, task(1, {"result": [turned]}))
    assert graph.boxes[0].tolist() == pytest.approx([80, 10, 100, 70])


@pytest.mark.parametrize(
    "text",
    ['[{"image": "1.jpg", "id": 1, "annotation_id": 1}]', '"annotation_id","annotator","image"'],
)
def test_an_export_without_relations_names_the_one_to_use(text, tmp_path):
    with pytest.raises(DataError, match=r"JSON-MIN or CSV.*format named JSON"):
        list(sgg.read(save_lines(tmp_path / "export", [text])))


def test_label_studio_tasks_make_a_round_trip(tmp_path):
    photo = samples.save_photo(tmp_path / "my photos/é #1&.jpg", (333, 77))
    objects = [('<b> & "x"', [0.3, 1.7, 301.9, 70.1]), ("dog", [5, 6, 7, 8])]
    line = samples.record("x/1", objects, [(0, "a", 1), (0, "b", 1), (1, "a", 0)], (333, 77))
    line["objects"][0] |= {"id": "track #9", "score": 0.25, "attributes": ["red"]}
    lines = [line | {"image": str(photo)}, samples.record("empty", image="2.jpg")]
    before = list(sgg.read(save_lines(tmp_path / "g.jsonl", lines)))
    sgg.write(tmp_path / "tasks.json", before, to="label-studio")
    after = list(sgg.read(tmp_path / "tasks.json"))
    assert samples.facts(after) == samples.facts(before)
    assert np.abs(after[0].boxes - before[0].boxes).max() < 1e-4
    assert (after[0].image, after[0].object_ids) == (photo, ("track #9", None))
    assert (after[0].attributes, after[0].object_scores.tolist()) == ((("red",), ()), [0.25, 1])
    config = ElementTree.parse(tmp_path / "tasks.config.xml")
    assert [tag.get("value") for tag in config.iter("Label")] == ['<b> & "x"', "dog"]


def test_the_vg150_names_are_in_the_originals_order():
    known = vg150()
    assert (known.num_classes, known.num_predicates, len(known.attributes)) == (151, 51, 200)
    assert (known.object_ids["zebra"], known.predicate_ids["with"]) == (150, 50)
    assert (known.attributes[0], known.attributes[-1]) == ("white", "american")


def test_a_vocabulary_makes_a_round_trip(tmp_path):
    write_vocabulary(tmp_path / "v.json", vg150())
    assert read_vocabulary(tmp_path / "v.json") == vg150()


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"label_to_idx": {"a": 0}, "predicate_to_idx": {}}, "'a' has the number 0"),
        ({"label_to_idx": {"a": 1, "b": 3}, "predicate_to_idx": {}}, "'b' has the number 3"),
        ({"objects": ["a", "a "], "predicates": []}, "more than once: 'a'"),
        ({"objects": ["a"]}, "is not a vocabulary"),
    ],
)
def test_a_bad_vocabulary_is_refused(value, cause, tmp_path):
    with pytest.raises(DataError, match=rf"v\.json.*{cause}"):
        read_vocabulary(save_json(tmp_path / "v.json", value))


def with_first_key_twice(writer, folder, within=lambda value: value):
    """As when two files' entries are pasted into one."""
    path = write_sample(writer, folder)
    value = json.loads(path.read_text("utf-8"))
    key, entry = next(iter(within(value).items()))
    within(value)["again"] = entry
    path.write_text(json.dumps(value).replace('"again"', json.dumps(key)))
    return sgg.read(path)


@pytest.mark.parametrize("writer", [samples.gqa, samples.vrd])
def test_an_image_key_written_twice_is_a_fault(writer, tmp_path):
    with pytest.raises(DataError, match="image 7: an earlier image has the same id"):
        list(with_first_key_twice(writer, tmp_path))


def test_a_gqa_object_key_written_twice_is_a_fault(tmp_path):
    with pytest.raises(DataError, match=r"image 7, object \S+: occurs twice"):
        list(with_first_key_twice(samples.gqa, tmp_path, lambda value: value["7"]["objects"]))


def test_reltr_keeps_both_lists_of_an_image_written_twice(tmp_path):
    first, _ = with_first_key_twice(samples.reltr, tmp_path, lambda value: value["train"])
    once, _ = sgg.read(write_sample(samples.reltr, tmp_path))
    assert first.pairs.tolist() == 2 * once.pairs.tolist() != []


def test_the_splits_of_a_folder_may_differ_in_format(tmp_path):
    save_lines(tmp_path / "train.jsonl", [samples.record("a")])
    sgg.write(tmp_path / "test.jsonl.gz", sgg.read(write_sample(samples.gqa, tmp_path / "gqa")))
    assert sgg.read(tmp_path).splits == ("train", "test")
    assert sgg.read(tmp_path).table().ids == ["a", "7", "9"]


def test_a_photo_is_found_by_its_id_whatever_its_suffix(tmp_path):
    for name in ("a.webp", "b.png", "b.jpg", "b.tif", "day/c.Jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    path = save_lines(tmp_path / "g.jsonl", [{"id": name} for name in ("a", "b", "day/c", "d")])
    found = [graph.image for graph in sgg.read(path, images=tmp_path)]
    assert found == [tmp_path / name for name in ("a.webp", "b.jpg", "day/c.Jpg", "d.jpg")]


def test_the_vocabulary_beside_a_graph_file_has_its_encoding(tmp_path):
    path = save_lines(tmp_path / "g.jsonl", [{"id": "a"}])
    (tmp_path / "g.vocabulary.json").write_text('{"objects": ["café"], "predicates": []}', "cp1252")
    assert sgg.read(path, encoding="cp1252").vocabulary.objects == ("café",)


def test_reading_a_file_whole_asks_for_no_more_memory_than_it_needs(tmp_path):
    path = save_json(tmp_path / "v.json", {"objects": ["é" * 2**21], "predicates": []})
    tracemalloc.start()
    try:
        assert read_vocabulary(path).objects == ("é" * 2**21,)
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_an_upload_is_traced_to_the_one_photo_that_had_its_name(tmp_path):
    for name in ("shop (1), day_2.jpg", "a (1).jpg", "a, 1.jpg"):
        (tmp_path / name).touch()
    tasks = [
        task(number, {"result": TWO_BOXES}) | {"data": {"image": f"/data/upload/3/0a1b2c3d-{name}"}}
        for number, name in enumerate(["shop_1_day_2.jpg", "a_1.jpg"])
    ]
    found = [graph.image.name for graph in sgg.read(save_json(tmp_path / "e.json", tasks))]
    assert found == ["shop (1), day_2.jpg", "a_1.jpg"]


def test_an_export_with_no_work_in_it_says_so(tmp_path):
    source = sgg.read(save_json(tmp_path / "e.json", [task(1)]))
    assert [len(graph.boxes) for graph in source] == [0]
    assert source.counts == {"tasks read as empty, having no annotation and no prediction": 1}


def test_tasks_made_of_boxes_alone_ask_for_predicates(tmp_path, caplog):
    boxes = sgg.read(save_json(tmp_path / "cvat.json", samples.coco_boxes()))
    sgg.write(tmp_path / "tasks.json", boxes, to="label-studio")
    assert "tasks.config.xml names no predicate" in caplog.text


def test_a_user_s_hdf5_may_have_other_photos_than_jpegs(tmp_path):
    path = samples.user_vg150(tmp_path)
    index = json.loads((tmp_path / "image_data.json").read_text("utf-8"))
    index[0]["image_id"], index[1]["image_id"] = "first", "second.JPG"
    save_json(tmp_path / "image_data.json", index)
    photos = [tmp_path / "first.png", tmp_path / "second.JPG"]
    for photo in photos:
        photo.touch()
    assert list(sgg.read(path).table().photos())[:2] == photos
