"""COCO's results, SGBench's predictions and the answers of vision-language models."""

import json

import pytest

import sgg
from sgg.cli.main import main
from sgg.structures.errors import DataError
from tests.formats import samples
from tests.formats.samples import expected_facts, facts, save_json, save_lines, write_sample


def edit_json(path, change):
    value = json.loads(path.read_text("utf-8"))
    return save_json(path, change(value) or value)


def run(*words):
    return main([str(word) for word in words])


def test_coco_results_take_their_names_from_the_ground_truth(tmp_path):
    results = write_sample(samples.coco_results, tmp_path)
    assert sgg.score(tmp_path / "_annotations.coco.json", results, "detection")["mAP50"] == 1
    edit_json(results, lambda rows: rows[0].update(category_id=0))  # a child, taken for a kite
    assert sgg.score(tmp_path / "_annotations.coco.json", results, "detection")["mAP50"] < 0.8


def test_coco_results_use_the_ids_of_the_split_that_is_scored(tmp_path, capsys):
    for split, category in (("train", 5), ("valid", 8)):
        value = {
            "images": [{"id": 0, "file_name": f"{split}.jpg"}],
            "categories": [{"id": category, "name": "cup"}],
            "annotations": [
                {"id": 0, "image_id": 0, "category_id": category, "bbox": [1, 2, 9, 9]}
            ],
        }
        save_json(tmp_path / split / "_annotations.coco.json", value)
    lone = {"image_id": 0, "category_id": 8, "bbox": [1, 2, 9, 9], "score": 0.4}
    results = save_json(tmp_path / "found.json", lone)
    assert (
        run("score", tmp_path, results, "--protocol", "detection", "--split", "val", "--json") == 0
    )
    assert json.loads(capsys.readouterr().out)["mAP50"] == 1


def test_the_hint_for_coco_results_without_their_file_works(tmp_path, capsys):
    results, out = write_sample(samples.coco_results, tmp_path), tmp_path / "out/found.jsonl"
    edit_json(results, lambda rows: rows[:3])
    assert run("data", "convert", results, out) == 2
    assert "--ids-from FILE" in capsys.readouterr().err
    assert (
        run("data", "convert", results, out, "--ids-from", tmp_path / "_annotations.coco.json") == 0
    )
    first, second = sgg.read(out)
    assert facts([first])["7"][:2] == expected_facts()["7"][:2]
    assert (first.object_scores.tolist(), first.image) == ([0.5] * 3, tmp_path / "images/7.jpg")
    assert (second.id, len(second.boxes)) == ("9", 0)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"image_id": 8}, "is on image 8"), ({"category_id": 4}, "category_id is 4")],
)
def test_a_result_must_use_the_files_ids(keys, cause, tmp_path):
    results = edit_json(write_sample(samples.coco_results, tmp_path), lambda r: r[2].update(keys))
    with pytest.raises(DataError, match=rf"results\[2\]: {cause}"):
        sgg.score(tmp_path / "_annotations.coco.json", results, "detection")


def test_a_result_without_a_score_draws_a_warning(tmp_path, caplog):
    path = write_sample(samples.coco_results, tmp_path)
    edit_json(path, lambda rows: rows[1].update(score=None))
    sgg.score(tmp_path / "_annotations.coco.json", path, "detection")
    assert "results[1]: has no score" in caplog.text


def test_numbers_are_not_matched_to_a_graph_files_names(tmp_path):
    truth = write_sample(samples.graphs, tmp_path)
    for writer in samples.PREDICTIONS:
        with pytest.raises(DataError, match="--ids-from"):
            sgg.score(truth, writer(tmp_path), "sgdet")


def test_sgbench_predictions_are_read_by_the_psg_files_numbers(tmp_path):
    path = write_sample(samples.sgbench, tmp_path)
    found = facts(sgg.read(path, ids_from=tmp_path / "psg.json", images=tmp_path / "images"))
    assert found == expected_facts()
    scores = sgg.score(tmp_path / "psg.json", path, "sgdet")
    assert (scores["R@20"], scores["ngR@20"]) == (pytest.approx((2 / 3 + 1) / 2), 1)


def test_sgbench_keeps_both_of_its_orders(tmp_path):
    def reorder(value):
        image = value["images"][0]
        return image | {"triplets": [[1, 2, 0], [2, 0, 1]], "ng_triplets": [[2, 0, 1], [1, 2, 0]]}

    path = edit_json(write_sample(samples.sgbench, tmp_path), reorder)
    scores = sgg.score(sgg.read(tmp_path / "psg.json", split="train"), path, "sgdet", ks=[1, 2])
    assert [scores[key] * 3 for key in ("R@1", "R@2", "ngR@1")] == pytest.approx([0, 1, 1])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda value: value.update(version=2), "is version 2"),
        (lambda value: value["images"][1].update(bboxes=None), "image 9.*masks are not read"),
        (lambda value: value["images"][1].update(triplets=[[0, 2, 0]]), "image 9.*object is 2"),
    ],
)
def test_sgbench_faults(change, cause, tmp_path):
    path = edit_json(write_sample(samples.sgbench, tmp_path), change)
    with pytest.raises(DataError, match=cause):
        list(sgg.read(path, ids_from=tmp_path / "psg.json"))


MUG, DESK = [100, 200, 300, 500], [0, 500, 1000, 1000]
ANSWER = {
    "objects": [{"id": "desk.1", "bbox": DESK}, {"id": "coffee mug.2", "bbox": MUG}],
    "relationships": [{"subject": "coffee mug.2", "predicate": "on", "object": "desk.1"}],
}
NUMBERED = [{"id": 1, "label": "desk", "box": DESK}, {"id": 0, "label": "coffee mug", "box": MUG}]
NAMED = [{"name": "desk", "bbox_2d": DESK}, {"name": "coffee mug", "bbox_2d": MUG}]
WITH_IDS = [row | {"id": key} for row, key in zip(NUMBERED, "ab", strict=True)]


@pytest.mark.parametrize(
    "content",
    [
        ANSWER,
        [ANSWER | {"image_id": "a"}],
        json.dumps(ANSWER, indent=2),
        f"Here it is:\n```json\n{json.dumps(ANSWER, indent=2)}\n```\nAnything else?",
        {
            "image_id": "a",
            "response": f"<think>```{{}}```</think><answer>{json.dumps(ANSWER)}</answer>",
        },
        {"id": "a", "answer": ANSWER},
        ANSWER | {"relationships": ["coffee mug.2 -> on -> desk.1"]},
        ANSWER | {"relationships": [["coffee mug.2", "on", "desk.1"]]},
        {"objects": NUMBERED, "relationships": [{"subject": 0, "predicate": "on", "object": "1"}]},
        {"objects": NAMED, "edges": [{"source": "coffee mug", "relation": "on", "target": "desk"}]},
        {"objects": WITH_IDS, "relations": [{"subject": "b", "predicate": "on", "object": "a"}]},
    ],
    ids=map(str, range(11)),
)
def test_answers_name_their_objects_in_many_ways(content, tmp_path):
    (graph,) = sgg.read(save_lines(tmp_path / "a.json", [content]))
    assert (graph.id, graph.triplets()) == ("a", [("coffee mug", "on", "desk")])
    assert graph.boxes.tolist() == [DESK, MUG]


def test_a_fence_may_hold_several_answers(tmp_path):
    inner = {"id": "b", "response": f"<answer>{json.dumps(ANSWER)}</answer>"}
    lines = ["Sure.", "```jsonl", ANSWER | {"id": "a"}, inner, "```"]
    assert sgg.read(save_lines(tmp_path / "reply.md", lines)).table().ids == ["a", "b"]


def test_an_empty_first_answer_does_not_hide_the_format(tmp_path):
    lines = [{"id": "a", "objects": [], "relationships": []}, ANSWER | {"id": "b", "model": "m"}]
    empty, graph = sgg.read(save_lines(tmp_path / "a.jsonl", lines))
    assert (len(empty.boxes), graph.object_ids) == (0, ("desk.1", "coffee mug.2"))
    assert graph.to_dict()["model"] == "m"
    assert sgg.read(save_lines(tmp_path / "a.jsonl", lines[:1])).table().ids == ["a"]


def test_a_graph_file_with_a_models_keys_among_its_own_stays_one(tmp_path):
    line = samples.record("a", [("desk", DESK), ("mug", MUG)], [(1, "on", 0)], answer="yes")
    for row, keys in enumerate(line["objects"]):
        keys |= {"id": f"o{row}", "bbox": [0, 0, 1, 1]}
    lines = [line | {"relationships": ANSWER["relationships"]}, {"id": "b", "answer": "no"}]
    assert sgg.read(save_lines(tmp_path / "g.jsonl", lines)).format_name == "graphs"


def test_every_fault_of_the_answers_is_named(tmp_path):
    lines = [
        ANSWER | {"id": "a", "relationships": [["cup.3", "on", "desk.1"]]},
        ANSWER | {"id": "b", "objects": [*ANSWER["objects"], {"id": "desk.1", "bbox": MUG}]},
        {"id": "c", "response": json.dumps(ANSWER)[:-9]},
        ANSWER,
    ]
    faults = sgg.read(save_lines(tmp_path / "a.jsonl", lines)).read_lenient()[1].faults
    expected = [
        "line 1, image a, relation 0: subject is 'cup.3', which is no object's id",
        "line 2, image b, relation 0: object is 'desk.1', as 2 objects are",
        "line 3, image c, response: is not valid JSON",
        "line 4: Object missing required field `id`",
    ]
    for fault, start in zip(faults, expected, strict=True):
        assert f"{fault.record}: {fault.message}".startswith(start)


def test_boxes_in_a_frame_are_scaled_to_the_photo(tmp_path):
    path = save_lines(tmp_path / "a.jsonl", [ANSWER | {"image": "a.jpg"}])
    with pytest.raises(DataError, match=r"image a\.jpg: its size.*--assume-size"):
        list(sgg.read(path, box_frame=1000))
    samples.save_photo(tmp_path / "a.jpg", (200, 100))
    (graph,) = sgg.read(path, box_frame=1000)
    assert graph.boxes.tolist() == [[0, 50, 200, 100], [20, 20, 60, 50]]


def test_scoring_takes_the_sizes_for_a_frame_from_the_ground_truth(tmp_path, capsys):
    objects = [("desk", [0, 50, 200, 100]), ("coffee mug", [20, 20, 60, 50])]
    truth = save_lines(
        tmp_path / "t.jsonl", [samples.record("a", objects, [(1, "on", 0)], (200, 100))]
    )
    words = (
        "score",
        truth,
        save_json(tmp_path / "a.json", ANSWER),
        "--protocol",
        "sgdet",
        "--json",
    )
    for options, recall in (((), 0), (("--box-frame", 1000), 1)):
        assert run(*words, *options) == 0
        out, err = capsys.readouterr()
        assert (json.loads(out)["R@20"], "--box-frame 1000" in err) == (recall, not options)
