"""COCO's crowd regions, from the file to training and to mAP."""

import contextlib
import io

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import sgg
from sgg.cli.main import main
from sgg.evaluation.reporting.coco_summary import coco_summary
from tests.formats.samples import save_json


def field(folder):
    def annotation(number, category, bbox, iscrowd):
        return {
            "id": number,
            "image_id": 1,
            "category_id": category,
            "bbox": bbox,
            "iscrowd": iscrowd,
        }

    value = {
        "images": [{"id": 1, "width": 300, "height": 200}],
        "categories": [{"id": 1, "name": "sheep"}, {"id": 2, "name": "dog"}],
        "annotations": [
            annotation(1, 1, [100, 0, 200, 200], 1.0),
            annotation(2, 1, [5, 5, 30, 30], 0),
            annotation(3, 2, [40, 40, 30, 30], False),
        ],
        "rel_categories": ["herding"],
        "rel_annotations": [
            {"image_id": 1, "subject_id": 3, "predicate_id": 0, "object_id": n} for n in (1, 2)
        ],
    }
    return save_json(folder / "field.json", value)


def test_a_crowd_is_no_object_to_train_on_and_is_counted(tmp_path):
    source = sgg.read(field(tmp_path))
    (graph,) = table = source.table(sized=True)
    assert table.column("boxes").tolist() == [[5, 5, 35, 35], [40, 40, 70, 70]]
    assert (graph.pairs.tolist(), graph.crowds) == (
        [[1, 0]],
        [{"label": "sheep", "box": [100, 0, 300, 200]}],
    )
    assert source.counts == {
        "crowd regions, which training leaves out and mAP ignores": 1,
        "relations left out for joining a crowd region": 1,
    }


@pytest.mark.parametrize("name", ["out.jsonl", "out.coco.json"])
def test_a_crowd_survives_a_conversion_under_its_new_name(name, tmp_path):
    words = ["data", "convert", str(field(tmp_path)), str(tmp_path / name), "--rename", "sheep=ewe"]
    assert main(words) == 0
    boxes = [[150, 50, 180, 80], [5, 5, 35, 35], [40, 40, 70, 70]]
    found = sgg.SceneGraph(
        id=1,
        boxes=boxes,
        labels=["ewe", "ewe", "dog"],
        object_scores=[0.9, 0.5, 0.5],
        pairs=[],
        predicates=[],
    )
    assert sgg.score(tmp_path / name, [found], "detection")["mAP50"] == 1
    assert coco_summary(sgg.read(tmp_path / name), [found]).splitlines()[1].endswith("1.000")


def test_a_format_without_crowds_says_so(tmp_path, caplog):
    sgg.write(tmp_path / "out.csv", sgg.read(field(tmp_path)))
    assert "out.csv: has no place for crowds (images: 1). " in caplog.text


@pytest.mark.parametrize("seed", range(5))
def test_map_agrees_with_pycocotools(seed, tmp_path):
    random = np.random.default_rng(seed)

    def boxes(count, side):
        return np.hstack([random.integers(0, 40, (count, 2)), random.integers(8, side, (count, 2))])

    def rows(bboxes):
        return [
            {"image_id": n % 4, "category_id": 1 + n // 4 % 2, "bbox": bbox}
            for n, bbox in enumerate(bboxes.tolist())
        ]

    true = np.vstack([boxes(24, 20), boxes(8, 50)])
    annotations = [row | {"id": n + 1, "iscrowd": int(n >= 24)} for n, row in enumerate(rows(true))]
    found = np.vstack([true[:24] + random.integers(0, 4, (24, 4)), boxes(48, 20)])
    results = [row | {"score": random.random()} for row in rows(found)]
    truth = {
        "info": {},
        "images": [{"id": n} for n in range(4)],
        "categories": [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}],
        "annotations": annotations,
    }
    paths = save_json(tmp_path / "t.json", truth), save_json(tmp_path / "r.json", results)
    ours = sgg.score(*paths, "detection")["mAP50"]

    for row in (*annotations, *results):  # our sides count both end pixels
        row["bbox"][2:] = [side + 1 for side in row["bbox"][2:]]
        row["area"] = 1
    with contextlib.redirect_stdout(io.StringIO()):
        index = COCO(save_json(tmp_path / "t.json", truth))
        reference = COCOeval(index, index.loadRes(results), "bbox")
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
    assert ours == pytest.approx(reference.stats[1], abs=1e-12)
