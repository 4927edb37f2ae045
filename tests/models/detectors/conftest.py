import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import sgg
from sgg.data.synthetic import VOCABULARY, draw_scene
from tests.inference.test_hub_detector import WIDTHS, yolos

COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Settings that name 6 training and 3 test scenes, whose objects have attributes."""
    folder = tmp_path_factory.mktemp("scenes")
    graphs = [draw_scene(folder / f"{n}.jpg", np.random.default_rng(n)) for n in range(9)]
    graphs = [replace(graph, attributes=tuple(map(attributes_of, graph.boxes))) for graph in graphs]
    sgg.write(folder / "train.jsonl", graphs[:6])
    sgg.write(folder / "test.jsonl", graphs[6:])
    return {
        "DATASETS.TRAIN": folder / "train.jsonl",
        "DATASETS.VAL": "''",
        "DATASETS.TEST": folder / "test.jsonl",
    }


def attributes_of(box):
    left, top = box[:2] < 70
    return ("western",) * int(left) + ("northern",) * int(top)


def save_backbone(folder, seed=0):
    import transformers

    torch.manual_seed(seed)
    config = transformers.Dinov2Config(**WIDTHS, image_size=28, patch_size=14)
    transformers.Dinov2Model(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(COLOURS))
    return folder


@pytest.fixture(scope="session")
def hub_options(tmp_path_factory):
    """A tiny DINOv2, and a tiny detector that lists the scenes' classes backwards, and one more."""
    import transformers

    folder = tmp_path_factory.mktemp("hub")
    labels = [*VOCABULARY.objects[::-1], "zebra"]
    return {
        "backbone": str(save_backbone(folder / "backbone")),
        "detector": str(yolos(transformers, folder / "detector", labels)),
        "duplicate_iou": 1.0,  # its random boxes are all alike
    }


@pytest.fixture(scope="session")
def open_vocab_options(tmp_path_factory):
    """Those of a tiny OWL-ViT with random weights."""
    import transformers

    from tests.inference.test_hub_detector import owl

    folder = owl(transformers, tmp_path_factory.mktemp("owl"), "OwlViT")
    return {"model": str(folder), "width": 16, "references": 8}
