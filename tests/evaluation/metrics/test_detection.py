import pytest
from hypothesis import given
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sgg.evaluation.evaluator import Evaluator
from tests.evaluation.scenes import MAN, VOCABULARY, couples, graph, line


def coco_of(records):
    rows = [(record, thing) for record in records for thing in record["objects"]]
    annotations = []
    for number, (record, thing) in enumerate(rows, start=1):
        x1, y1, x2, y2 = thing["box"]
        box = [x1, y1, x2 - x1 + 1, y2 - y1 + 1]
        ids = {
            "id": number,
            "image_id": int(record["id"]),
            "category_id": VOCABULARY.object_ids[thing["label"]],
        }
        annotations.append(
            {
                **ids,
                "bbox": box,
                "area": box[2] * box[3],
                "iscrowd": 0,
                "score": thing.get("score", 1),
            }
        )
    coco = COCO()
    coco.dataset = {
        "images": [{"id": int(record["id"])} for record in records],
        "categories": [{"id": number} for number in VOCABULARY.object_ids.values()],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def theirs(images):
    truths = [truth for truth, _ in images]
    oracle = COCOeval(coco_of(truths), coco_of([guess for _, guess in images if guess]), "bbox")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    return oracle.stats[1]


def ours(images):
    evaluator = Evaluator(VOCABULARY, None)
    for truth, prediction in images:
        evaluator.update(graph(truth), graph(prediction))
    scores = evaluator.compute()
    assert set(scores.metrics) <= {"mAP50"}
    return scores.get("mAP50", -1)


@given(couples("sgdet"))
def test_agrees_with_pycocotools_ties_included(images):
    assert ours(images) == pytest.approx(theirs(images), abs=1e-12)


@pytest.mark.parametrize(("better", "expected"), [(99, 0.01), (100, 0)])
def test_only_a_hundred_detections_of_a_label_count(better, expected):
    wrong = [("man", [500, 500, 510, 510], 0.9)] * better + [("hat", MAN, 1)] * 5
    images = [(line("1", [("man", MAN)], []), line("1", [("man", MAN, 0.5), *wrong], []))]
    assert ours(images) == pytest.approx(expected) == theirs(images)
