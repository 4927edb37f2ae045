"""The starter's recall on GQA's photos, given the boxes and end to end.

python -m benchmarks.starter TRUTH [SIZE:DTYPE ...]

Each SIZE:DTYPE, such as 512:bfloat16, is a setting of its detector to try end to end.
"""

import sys
from dataclasses import replace

import numpy as np
from tabulate import tabulate

import sgg
from sgg.config.load import make_config, read_config_file
from sgg.structures.boxes import iou
from sgg.structures.graph import SceneGraph, names

METRICS = ("R@20", "R@50", "mR@50")
CONFIG = make_config(read_config_file("starter.yaml"))
ALIASES = CONFIG.MODEL.ROI_RELATION_HEAD.OPTIONS.aliases
COCO_NAMES = {label: name for name, covered in ALIASES.items() for label in (name, *covered)}


def with_coco_names(graph: SceneGraph) -> SceneGraph:
    return replace(graph, labels=names(COCO_NAMES.get(label, label) for label in graph.labels))


def nameable_part(graph: SceneGraph) -> SceneGraph:
    nameable = np.array([label in COCO_NAMES for label in graph.labels], bool)
    return with_coco_names(graph.select_relations(np.flatnonzero(nameable[graph.pairs].all(1))))


def found_share(truth: list[SceneGraph], detected: list[SceneGraph]) -> float:
    """Of the true objects that COCO can name, those detected under their name at an IoU of 0.5."""
    found = []
    for wanted, graph in zip(truth, detected, strict=True):
        for box, label in zip(wanted.boxes, wanted.labels, strict=True):
            if label in COCO_NAMES:
                found.append((iou(graph.boxes[graph.labels == label], box) >= 0.5).any())
    return float(np.mean(found))


def main(truth_file: str, *settings: str) -> None:
    unwanted = CONFIG.DATASETS.WITHOUT_PREDICATES
    truth = [graph.without_predicates(unwanted) for graph in sgg.read(truth_file)]
    renamed, nameable = [*map(with_coco_names, truth)], [*map(nameable_part, truth)]
    rows = []

    def add(title: str, wanted: list[SceneGraph], predicted: list[SceneGraph], task: str) -> None:
        scores = sgg.score(wanted, predicted, task)
        relations = sum(len(graph.pairs) for graph in wanted)
        figures = [*(scores[metric] for metric in METRICS), found_share(wanted, predicted)]
        rows.append([title, relations, *figures])

    for dtype in ("float32", "bfloat16"):
        model = sgg.load("starter", settings={"DTYPE": dtype})
        for labels, wanted in (("GQA's labels", truth), ("COCO's names", renamed)):
            predicted = list(model.predict_many(boxes=wanted))
            add(f"True boxes, {labels}, {dtype}", wanted, predicted, "predcls")
    usual = read_config_file("starter.yaml")["PREDICT.DETECTOR_SIZE"]
    for setting in settings or [f"{usual}:float32"]:
        size, dtype = setting.split(":")
        model = sgg.load("starter", detector_size=int(size), settings={"DTYPE": dtype})
        detected = list(model.predict_many(truth))
        add(f"End to end, {setting}", renamed, detected, "sgdet")
        add(f"End to end, {setting}, what COCO can name", nameable, detected, "sgdet")
    print(tabulate(rows, ["", "Relations", *METRICS, "Objects found"], "github", floatfmt=".3f"))


if __name__ == "__main__":
    main(*sys.argv[1:])
