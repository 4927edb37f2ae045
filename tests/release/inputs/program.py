"""A user's program that calls all of docs/python.md. It leaves what it saw in program.json."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

import sgg

PHOTO = "photos/0.png"
BOXES = [[30, 5, 60, 55], [15, 30, 85, 78], [38, 2, 52, 12]]
LABELS = ["rider", "horse", "hat"]
COLUMNS = """id width height boxes labels object_scores attributes attribute_scores object_ids
    pairs predicates relation_scores ranks"""
KEPT = {
    "top": 2,
    "min_score": 0.0,
    "max_repeats": None,
    "keep_mirrored": False,
    "min_object_score": 0.5,
    "max_objects": 10,
    "same_label_iou": 0.6,
    "any_label_iou": 0.85,
    "attributes": False,
    "min_attribute_score": 0.5,
    "max_attributes": 1,
}
seen = {}

starter = sgg.load(
    "starter",
    device="cpu",
    detector=lambda photo: (BOXES, LABELS, [0.9, 0.8, 0.7]),
    names=(),
    detector_size=None,
    rename={"rider": "man"},
)
picture = Image.open(PHOTO).convert("RGB")
frame = np.asarray(picture)
seen["detected"] = [
    starter.predict(photo, **KEPT).triplets() for photo in (PHOTO, picture, frame, frame / 255)
]

graph = starter.predict(
    PHOTO, boxes=BOXES, labels=LABELS, scores=[1.0, 0.5, 0.25], object_ids=["a", "b", "c"], top=3
)
assert isinstance(graph, sgg.SceneGraph)
seen["graph"] = {name: getattr(graph, name) for name in COLUMNS.split()}
seen["image"] = graph.image.name
seen["triplets"] = graph.triplets(top=2)
seen["text"] = graph.to_text(top=2)
seen["best"] = graph.triplet_scores()[graph.best_first(top=2)]
seen["record"] = graph.to_dict() | {"image": None}
network = graph.to_networkx()
seen["networkx"] = [type(network).__name__, list(network.nodes), sorted(network.edges(keys=True))]

sgg.draw(graph, "drawn.png")
sgg.draw(starter.predict(frame), "drawn.svg", top=2, photo=frame)
seen["drawn"] = [Image.open("drawn.png").format, "<svg" in Path("drawn.svg").read_text("utf-8")]

model = sgg.load("model", config_file="model/config.yml", settings={"MODEL.DEVICE": "cpu"})
seen["vocabulary"] = [model.vocabulary.objects, model.vocabulary.predicates]
truth = sgg.read("test.jsonl", split=None, images=None, encoding="utf-8")
seen["truth"] = [truth.vocabulary, len(truth.table()), truth.table()[1].triplets(top=3)]
sgg.write("found.jsonl", model.predict_many(truth, top=None))
failed = []
seen["ids"] = [
    [each.id for each in graphs]
    for graphs in (
        sgg.read("found.jsonl"),
        model.predict_many("photos"),
        model.predict_many(iter([frame, picture])),
        model.predict_many(
            [PHOTO, "photos/absent.png"], on_error=lambda name, error: failed.append(name)
        ),
        starter.predict_many(boxes=sgg.read("boxes.jsonl")),
    )
]
seen["failed"] = failed
sgg.write("converted.jsonl", truth, to="graphs")
seen["converted"] = [sorted(each.triplets()) for each in sgg.read("converted.jsonl")]

seen["keys"] = dict.fromkeys(sgg.score(truth, "found.jsonl", protocol="sgdet"))
scores = sgg.score(
    truth,
    (each for each in sgg.read("guesses.jsonl")),
    "predcls",
    rules="strict",
    ks=[2, 50],
    train="train.jsonl",
    zero_shot=None,
    vocabulary=None,
    iou_threshold=0.5,
    test_size=(80, 96),
    without=["mAP50"],
)
seen["scores"] = [scores["R@2"], scores["R@50"], scores.groups["tail"]["mR@50"]]
seen["json"] = scores.to_dict()

try:
    sgg.read("absent.jsonl").table()
except sgg.SggError as error:
    seen["error names the file"] = "absent.jsonl" in str(error)

Path("program.json").write_text(json.dumps(seen, indent=1, default=lambda v: v.tolist()) + "\n")
