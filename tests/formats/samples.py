"""Two scenes, written in every format the way its makers write it."""

import json

import h5py
import numpy as np
from PIL import Image

# One pair has two predicates, one photo is portrait, and one label is used twice.
SCENES = {
    "7": {
        "size": (256, 128),
        "objects": [
            ("child", [16, 8, 80, 120]),
            ("kite", [96, 4, 160, 36]),
            ("child", [176, 24, 240, 112]),
        ],
        "relations": [(0, "holding", 1), (0, "below", 1), (2, "watching", 0)],
    },
    "9": {
        "size": (64, 128),
        "objects": [("café table", [4, 64, 60, 124]), ("猫", [20, 32, 44, 72])],
        "relations": [(1, "on", 0)],
    },
}
LABELS = ["kite", "猫", "child", "café table"]
PREDICATES = ["on", "watching", "holding", "below"]


def facts(graphs):
    """What must be the same in every format: ids, sizes, objects and triplets, in any order."""
    described = {}
    for graph in graphs:
        boxes = [tuple(box) for box in graph.boxes.astype(float).round(2).tolist()]
        objects = list(zip(graph.labels, boxes, strict=True))
        rows = zip(graph.pairs, graph.predicates, strict=True)
        triplets = [(objects[s], predicate, objects[o]) for (s, o), predicate in rows]
        described[graph.id] = ((graph.width, graph.height), sorted(objects), sorted(triplets))
    return described


def expected_facts():
    described = {}
    for image_id, scene in SCENES.items():
        objects = [(label, tuple(box)) for label, box in scene["objects"]]
        triplets = [(objects[s], predicate, objects[o]) for s, predicate, o in scene["relations"]]
        described[image_id] = (scene["size"], sorted(objects), sorted(triplets))
    return described


def save_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False), encoding="utf-8")
    return path


def save_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    texts = (
        line if isinstance(line, str) else json.dumps(line, ensure_ascii=False) for line in lines
    )
    path.write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")
    return path


def save_photo(path, size, shade=0, orientation=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", size, (shade, 90, 160)).save(path, exif=exif)
    return path


def record(image_id, objects=(), relations=(), size=(100, 80), **others):
    """A line of a graph file."""
    return {
        "id": image_id,
        **({"width": size[0], "height": size[1]} if size else {}),
        "objects": [{"label": label, "box": box} for label, box in objects],
        "relations": [{"subject": s, "predicate": p, "object": o} for s, p, o in relations],
        **others,
    }


def _xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def _corner_and_size(box):
    return dict(zip("xywh", _xywh(box), strict=True))


def _triplets(scene):
    return [(scene["objects"][s], p, scene["objects"][o]) for s, p, o in scene["relations"]]


def _numbered(scene, first):
    return [[s, o, PREDICATES.index(p) + first] for s, p, o in scene["relations"]]


def _image_index(folder):
    index = [
        {"image_id": i, "width": s["size"][0], "height": s["size"][1]} for i, s in SCENES.items()
    ]
    save_json(folder / "image_data.json", index)


def graphs(folder):
    lines = [record(i, **scene, image=f"images/{i}.jpg") for i, scene in SCENES.items()]
    return save_lines(folder / "scenes.jsonl", lines)


def gqa(folder):
    def objects(scene):
        return {
            f"{90 - n}": {
                "name": label,
                **_corner_and_size(box),
                "attributes": [],
                "relations": [
                    {"name": p, "object": f"{90 - o}"} for s, p, o in scene["relations"] if s == n
                ],
            }
            for n, (label, box) in enumerate(scene["objects"])
        }

    value = {
        i: {"width": s["size"][0], "height": s["size"][1], "objects": objects(s)}
        for i, s in SCENES.items()
    }
    return save_json(folder / "scenes.json", value)


def _genome_object(scene, n, key="names"):
    label, box = scene["objects"][n]
    return {
        "object_id": 500 + n,
        key: [label] if key == "names" else label,
        **_corner_and_size(box),
    }


def genome_scene_graphs(folder):
    _image_index(folder)
    value = [
        {
            "image_id": int(i),
            "objects": [_genome_object(scene, n) for n in range(len(scene["objects"]))],
            "relationships": [
                {"predicate": p.upper(), "subject_id": 500 + s, "object_id": 500 + o}
                for s, p, o in scene["relations"]
            ],
        }
        for i, scene in SCENES.items()
    ]
    return save_json(folder / "scene_graphs.json", value)


def genome_relationships(folder):
    _image_index(folder)
    value = [
        {
            "relationships": [
                {
                    "predicate": p,
                    "subject": _genome_object(scene, s, "name"),
                    "object": _genome_object(scene, o),
                }
                for s, p, o in scene["relations"]
            ],
            "image_id": int(i),
        }
        for i, scene in SCENES.items()
    ]
    return save_json(folder / "relationships.json", value)


def vrd(folder):
    def end(label, box):
        return {"category": LABELS.index(label), "bbox": [box[1], box[3], box[0], box[2]]}

    save_json(folder / "objects.json", LABELS)
    save_json(folder / "predicates.json", PREDICATES)
    value = {
        f"{i}.jpg": [
            {"predicate": PREDICATES.index(p), "subject": end(*s), "object": end(*o)}
            for s, p, o in _triplets(scene)
        ]
        for i, scene in SCENES.items()
    }
    return save_json(folder / "annotations_train.json", value)


def coco_boxes(ids=tuple(SCENES)):
    scenes = {int(i): SCENES[i] for i in ids}
    return {
        "images": [
            {"id": i, "file_name": f"{i}.jpg", "width": s["size"][0], "height": s["size"][1]}
            for i, s in scenes.items()
        ],
        "annotations": [
            {
                "id": 100 * i - n,
                "image_id": i,
                "category_id": LABELS.index(label),
                "bbox": _xywh(box),
            }
            for i, scene in scenes.items()
            for n, (label, box) in enumerate(scene["objects"])
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(LABELS)],
    }


def coco(folder):
    value = coco_boxes() | {
        "rel_categories": [{"id": n, "name": name} for n, name in enumerate(PREDICATES)],
        "rel_annotations": [
            {
                "image_id": int(i),
                "subject_id": 100 * int(i) - s,
                "object_id": 100 * int(i) - o,
                "predicate_id": p,
            }
            for i, scene in SCENES.items()
            for s, o, p in _numbered(scene, 0)
        ],
    }
    return save_json(folder / "_annotations.coco.json", value)


def reltr(folder):
    value = {"rel_categories": ["__background__", *PREDICATES]}
    for split, image_id in (("train", "7"), ("test", "9")):
        save_json(folder / f"{split}.json", coco_boxes([image_id]))
        value[split] = {image_id: _numbered(SCENES[image_id], 1)}
    return save_json(folder / "rel.json", value)


def psg(folder):
    data = [
        {
            "image_id": i,
            "file_name": f"{i}.jpg",
            "width": scene["size"][0],
            "height": scene["size"][1],
            "annotations": [
                {"bbox": box, "bbox_mode": 0, "category_id": LABELS.index(label)}
                for label, box in scene["objects"]
            ],
            "relations": _numbered(scene, 0),
        }
        for i, scene in SCENES.items()
    ]
    lists = {"thing_classes": LABELS[:3], "stuff_classes": LABELS[3:]}
    value = {"data": data, **lists, "predicate_classes": PREDICATES, "test_image_ids": ["9"]}
    return save_json(folder / "psg.json", value)


def open_images(folder):
    save_lines(folder / "class-descriptions.csv", [f"/m/0{n},{x}" for n, x in enumerate(LABELS)])
    corners = [f"{axis}{side}{end}" for end in "12" for axis in "XY" for side in ("Min", "Max")]
    lines = [",".join(["ImageID", "LabelName1", "LabelName2", *corners, "RelationshipLabel"])]
    for i, scene in SCENES.items():
        for subject, predicate, target in _triplets(scene):
            ids = [f"/m/0{LABELS.index(label)}" for label, _ in (subject, target)]
            fractions = [
                box[at] / scene["size"][at % 2]
                for _, box in (subject, target)
                for at in (0, 2, 1, 3)
            ]
            lines.append(",".join(map(str, [i, *ids, *fractions, predicate])))
    return save_lines(folder / "train-annotations-vrd.csv", lines)


def rectangle(region, label, box, size, **value):
    shares = [100 * side / whole for side, whole in zip(_xywh(box), size * 2, strict=True)]
    shape = dict(zip(("x", "y", "width", "height"), shares, strict=True))
    return {
        "id": region,
        "type": "rectanglelabels",
        "original_width": size[0],
        "original_height": size[1],
        "value": {**shape, "rotation": 0, "rectanglelabels": [label], **value},
    }


def arrow(start, end, labels, direction="right"):
    ends = {"from_id": start, "to_id": end, "direction": direction}
    return {"type": "relation", **ends, "labels": labels}


def task(task_id, *annotations, **others):
    data = {"image": f"/data/upload/3/0a1b2c3d-{task_id}.jpg"}
    return {"id": task_id, "data": data, "annotations": list(annotations), **others}


def label_studio(folder):
    def results(scene):
        boxes = [rectangle(f"r{n}", *o, scene["size"]) for n, o in enumerate(scene["objects"])]
        return boxes + [arrow(f"r{o}", f"r{s}", [p], "left") for s, p, o in scene["relations"]]

    tasks = [task(int(i), {"result": results(scene)}) for i, scene in SCENES.items()]
    return save_json(folder / "project-3.json", tasks)


CSV_HEADER = (
    "image_id,subject,subject_x1,subject_y1,subject_x2,subject_y2,"
    "predicate,object,object_x1,object_y1,object_x2,object_y2"
)


def csv(folder):
    rows = [
        ",".join(map(str, [i, s[0], *map(float, s[1]), p, o[0], *o[1]]))
        for i, scene in SCENES.items()
        for s, p, o in _triplets(scene)
    ]
    return save_lines(folder / "triplets.csv", [CSV_HEADER, *rows])


def vlm(folder):
    def answer(image_id, scene):
        ids = [f"{label}.{9 - n}" for n, (label, _) in enumerate(scene["objects"])]
        return {
            "id": image_id,
            "image": f"images/{image_id}.jpg",
            "width": scene["size"][0],
            "height": scene["size"][1],
            "objects": [{"id": ids[n], "bbox": box} for n, (_, box) in enumerate(scene["objects"])],
            "relationships": [
                {"subject": ids[s], "predicate": p, "object": ids[o]}
                for s, p, o in scene["relations"]
            ],
        }

    return save_lines(folder / "answers.jsonl", [answer(*item) for item in SCENES.items()])


def sgdet_annotate(folder):
    for name, listed in (
        ("labels", LABELS),
        ("relationships", PREDICATES),
        ("attributes", ["red"]),
    ):
        save_json(folder / f"{name}.json", {text: n for n, text in enumerate(listed, start=1)})
    for image_id, scene in SCENES.items():
        corners = np.array([box for _, box in scene["objects"]]) * 1024 // max(scene["size"])
        low, high = corners[:, :2], corners[:, 2:]
        value = {
            "image-name": f"D:\\work\\{image_id}.jpg",
            "width": scene["size"][0],
            "height": scene["size"][1],
            "attribute": [[n % 2] + [0] * 9 for n in range(len(corners))],
            "boxes_1024": np.hstack([(low + high) // 2, high - low]).tolist(),
            "labels": [LABELS.index(label) + 1 for label, _ in scene["objects"]],
            "relationships": [row[:2] for row in _numbered(scene, 1)],
            "predicates": [row[2] for row in _numbered(scene, 1)],
        }
        save_json(folder / f"{image_id}.json", value)
    return folder


def coco_results(folder):
    """Perfect detections, beside the COCO file whose ids they use."""
    coco(folder)
    keys = ("image_id", "category_id", "bbox")
    value = [
        {key: row[key] for key in keys} | {"score": 0.5} for row in coco_boxes()["annotations"]
    ]
    return save_json(folder / "results.json", value)


def sgbench(folder):
    """Perfect predictions, beside the PSG file whose numbers they use."""
    psg(folder)
    images = [
        {
            "id": image_id,
            "bboxes": [box for _, box in scene["objects"]],
            "categories": [LABELS.index(label) for label, _ in scene["objects"]],
            "triplets": _numbered(scene, 0),
        }
        for image_id, scene in SCENES.items()
    ]
    return save_json(folder / "triplets.json", {"version": 1, "images": images})


def user_vg150(folder, **changes):
    """With float boxes, a vector of predicates, string ids and no attributes."""
    _image_index(folder)
    tables = {
        "label_to_idx": {name: n for n, name in enumerate(LABELS, start=1)},
        "predicate_to_idx": {name: n for n, name in enumerate(PREDICATES, start=1)},
    }
    save_json(folder / "VG-SGG-dicts.json", tables)
    objects = [(label, box, max(s["size"])) for s in SCENES.values() for label, box in s["objects"]]
    corners = np.array([np.array(box) * 1024 / longest for _, box, longest in objects], np.float32)
    low, high = corners[:, :2], corners[:, 2:]
    relations = np.array(_numbered(SCENES["7"], 1) + _numbered(SCENES["9"], 1))
    arrays = {
        "split": np.array([0, 2], np.int8),
        "img_to_first_box": [0, 3],
        "img_to_last_box": [2, 4],
        "img_to_first_rel": [0, 3],
        "img_to_last_rel": [2, 3],
        "boxes_1024": np.hstack([(low + high) / 2, high - low]),
        "labels": [[LABELS.index(label) + 1] for label, _, _ in objects],
        "relationships": relations[:, :2] + [[0], [0], [0], [3]],
        "predicates": relations[:, 2],
        "attribute": np.zeros(0),
    }
    with h5py.File(folder / "VG-SGG.h5", "w") as file:
        file.update(
            {name: value for name, value in (arrays | changes).items() if value is not None}
        )
    return folder / "VG-SGG.h5"


def mot_sequence(folder):
    """As MOT17 has it: track after track, with a flag, a class and a visibility."""
    info = ["[Sequence]", "imDir=images", "frameRate=5", "seqLength=4", "imWidth=64", "imHeight=48"]
    save_lines(folder / "seqinfo.ini", info)
    rows = ["1,1,4,8,10,20,1,1,1", "3,1,6,8,10,20,1,1,0.5", "1,2,30,8,10,20,0,7,0.25"]
    return save_lines(folder / "gt/gt.txt", rows)


def mot_results(folder):
    rows = ["1,7,4.5,8,10,20.25,0.75", "1,12,30,-8,10,20,0.5", "3,7,6,8,10,20,1"]
    return save_lines(folder / "walk.txt", [f"{row},-1,-1,-1" for row in rows])


def split_folder(folder):
    for split, image_id in (("train", "7"), ("test", "9")):
        line = record(image_id, **SCENES[image_id], image=f"images/{image_id}.jpg")
        save_lines(folder / f"{split}.jsonl", [line])
    return folder


# Each writer, with the format that its file is in.
WRITERS = {
    graphs: "graphs",
    gqa: "gqa",
    genome_scene_graphs: "visual-genome",
    genome_relationships: "visual-genome",
    vrd: "vrd",
    coco: "coco",
    reltr: "reltr",
    psg: "psg",
    open_images: "open-images",
    label_studio: "label-studio",
    csv: "csv",
    user_vg150: "vg150",
    split_folder: "folder",
    vlm: "vlm",
    sgdet_annotate: "sgdet-annotate",
}
# Likewise for predictions, with the file whose ids they use.
PREDICTIONS = {coco_results: "_annotations.coco.json", sgbench: "psg.json"}


def write_sample(writer, folder):
    for image_id, scene in SCENES.items():
        save_photo(folder / "images" / f"{image_id}.jpg", scene["size"], shade=20 * int(image_id))
    return writer(folder)
