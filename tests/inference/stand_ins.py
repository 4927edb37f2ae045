"""Untrained models, and photos, that are small enough to predict on in milliseconds."""

import numpy as np
import torch
from PIL import Image

from sgg.checkpoints.file import ALL_TASKS, Checkpoint, write_checkpoint
from sgg.config.build.model import build_model
from sgg.data.synthetic import VOCABULARY
from tests import tiny

LABELS = VOCABULARY.objects
MOTIFS = {f"{tiny.HEAD}.PREDICTOR": "MotifPredictor"}
FREQUENCY = {f"{tiny.HEAD}.PREDICTOR": "FrequencyPredictor"}
EVERYTHING = {
    "top": None,
    "min_object_score": 0,
    "max_objects": None,
    "max_repeats": None,
    "same_label_iou": 1,
    "any_label_iou": 1,
    "keep_mirrored": True,
}


def save_model(path, *layers, tasks=ALL_TASKS, seed=0):
    """`layers` are those of `tiny.config`."""
    torch.manual_seed(seed)
    config = tiny.config(*layers)
    tensors = dict(build_model(config, VOCABULARY).state_dict())
    write_checkpoint(Checkpoint(path, tensors, config.settings, VOCABULARY, tuple(tasks)))
    return path


def picture(seed=0, size=(96, 64)):
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def save_photos(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        picture(number).save(folder / f"{number:04}.png")
    return folder


def some_boxes(count, seed=0):
    random = np.random.default_rng(seed)
    corners = random.integers(0, 40, (count, 2))
    return np.hstack([corners, corners + random.integers(5, 24, (count, 2))]).tolist()


def content(graph):
    """Return what was predicted, without what the photo is called."""
    return {key: value for key, value in graph.to_dict().items() if key not in ("id", "image")}
