"""Drawn people, whose clothes tell them apart under any light, and a tiny embedder for them."""

import numpy as np
from PIL import Image

from sgg.cli.main import main
from sgg.config.load import make_config, read_config_file, read_overrides

TINY = {
    "MODEL.DEVICE": "cpu",
    "DTYPE": "float32",
    "MODEL.WEIGHT": "",
    "MODEL.BACKBONE.CONV_BODY": "R-10-FPN",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 4,
    "DATALOADER.NUM_WORKERS": 0,
    "REID.CROP_HEIGHT": 16,
    "REID.CROP_WIDTH": 8,
    "REID.MAX_SHIFT": 1,
    "REID.ERASE_PROB_TRAIN": 0.5,
    "REID.CROPS_PER_IDENTITY": 2,
    "SOLVER.IMS_PER_BATCH": 12,
    "SOLVER.BASE_LR": 0.001,
    "SOLVER.WARMUP_ITERS": 2,
    "SOLVER.MAX_ITER": 2,
    "SOLVER.LOG_PERIOD": 1,
}


def person(number, view):
    clothes = np.random.default_rng(number).uniform(40, 210, (2, 1, 3)).repeat(8, 0)
    random = np.random.default_rng([number, view])
    pixels = clothes + random.uniform(-40, 40) + random.normal(0, 4, (16, 8, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_crops(folder, pattern, people, views):
    for number in people:
        for view in views:
            path = folder / pattern.format(person=number, view=view)
            path.parent.mkdir(parents=True, exist_ok=True)
            person(number, view).save(path)
    return folder


def write_market(folder):
    name = "{person:04}_c{view}s1_000001_00.png"
    write_crops(folder / "bounding_box_train", name, range(1, 23), range(1, 5))
    write_crops(folder / "query", name, range(31, 41), [1])
    write_crops(folder / "bounding_box_test", name, [0, *range(31, 40)], range(1, 4))
    write_crops(folder / "bounding_box_test", "-1_c{view}s1_000001_00.png", [31], [2])
    (folder / "query/Thumbs.db").write_bytes(b"\0")
    return folder


def pairs(*layers):
    settings = {key: value for layer in (TINY, *layers) for key, value in layer.items()}
    return [str(word) for pair in settings.items() for word in pair]


def words(folder, *layers):
    return ["--config-file", "reid_r18.yaml", *pairs(*layers, {"OUTPUT_DIR": folder})]


def train(folder, *layers):
    return main(["train", *words(folder, *layers)])


def config(*layers):
    return make_config(read_config_file("reid_r18.yaml"), read_overrides(pairs(*layers)))


def both(source):
    return {"DATASETS.TRAIN": source, "DATASETS.TEST": source}
