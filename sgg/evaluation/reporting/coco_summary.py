"""pycocotools' twelve-line summary of a detector."""

import io
from collections.abc import Iterable
from contextlib import redirect_stdout
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sgg.structures.graph import SceneGraph


def coco_summary(truth: Iterable[SceneGraph], predictions: Iterable[SceneGraph]) -> str:
    """Return the text that pycocotools prints for these detections."""
    images: dict[str, int] = {}
    categories: dict[str, int] = {}
    records = [_records(graphs, images, categories) for graphs in (truth, predictions)]
    with redirect_stdout(io.StringIO()):
        scorer = COCOeval(*(_index(each, len(images), len(categories)) for each in records), "bbox")
        scorer.evaluate()
        scorer.accumulate()
    with redirect_stdout(io.StringIO()) as summary:
        scorer.summarize()
    return summary.getvalue()


def _records(
    graphs: Iterable[SceneGraph], images: dict[str, int], categories: dict[str, int]
) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    for graph in graphs:
        image = images.setdefault(graph.id, len(images))
        for row, (x1, y1, x2, y2) in enumerate(graph.boxes.tolist()):
            width, height = x2 - x1 + 1, y2 - y1 + 1
            records.append(
                {
                    "id": len(records) + 1,  # pycocotools reads a match with id 0 as no match
                    "image_id": image,
                    "category_id": categories.setdefault(graph.labels[row], len(categories)),
                    "bbox": [x1, y1, width, height],
                    "area": width * height,
                    "iscrowd": 0,
                    "score": 1.0 if graph.object_scores is None else graph.object_scores[row],
                }
            )
    return records


def _index(records: list[dict[str, Any]], images: int, categories: int) -> COCO:
    index = COCO()
    index.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": category} for category in range(categories)],
        "annotations": records,
    }
    index.createIndex()
    return index
