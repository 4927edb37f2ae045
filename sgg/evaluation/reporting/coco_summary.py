"""pycocotools' twelve-line summary of a detector."""

import io
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sgg.structures.graph import SceneGraph


def coco_summary(truth: Iterable[SceneGraph], predictions: Iterable[SceneGraph]) -> str:
    """Return the text that pycocotools prints for these detections."""
    images: dict[str, int] = {}
    categories: dict[str, int] = {}
    found = (replace(graph, crowds=None) for graph in predictions)
    records = [_records(graphs, images, categories) for graphs in (truth, found)]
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
        scores = [1.0] * len(graph.boxes) if graph.object_scores is None else graph.object_scores
        objects = zip(graph.labels, graph.boxes.tolist(), scores, repeat(0))
        crowds = ((crowd["label"], crowd["box"], 1.0, 1) for crowd in graph.crowds or ())
        for label, (x1, y1, x2, y2), score, is_crowd in chain(objects, crowds):
            width, height = x2 - x1 + 1, y2 - y1 + 1
            records.append(
                {
                    "id": len(records) + 1,  # pycocotools reads a match with id 0 as no match
                    "image_id": image,
                    "category_id": categories.setdefault(label, len(categories)),
                    "bbox": [x1, y1, width, height],
                    "area": width * height,
                    "iscrowd": is_crowd,
                    "score": score,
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
