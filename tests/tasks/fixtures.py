"""Tiny data and trained runs, made once for all the tests that need them.

Every pytest run loads this file, so each fixture imports `tiny`, and with it torch, for itself.
"""

import numpy as np
import pytest

import sgg
from sgg.data.synthetic import draw_scene


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Settings that name graph files of 9 training, 3 validation and 5 test scenes."""
    folder = tmp_path_factory.mktemp("scenes")
    graphs = [draw_scene(folder / f"{n}.jpg", np.random.default_rng(n)) for n in range(17)]
    splits = {"TRAIN": graphs[:9], "VAL": graphs[9:12], "TEST": graphs[12:]}
    for name, part in splits.items():
        sgg.write(folder / f"{name.lower()}.jsonl", part)
    return {f"DATASETS.{name}": folder / f"{name.lower()}.jsonl" for name in splits}


@pytest.fixture
def scene_records(scenes):
    """The training scenes as plain records, which can be changed and written anywhere."""
    from tests import tiny

    path = scenes["DATASETS.TRAIN"]
    return [row | {"image": str(path.parent / row["image"])} for row in tiny.records(path)]


@pytest.fixture(scope="session")
def detector(scenes, tmp_path_factory):
    """Settings that start from a detector that has trained for a moment."""
    from tests import tiny

    folder = tmp_path_factory.mktemp("detector")
    assert tiny.train(folder, scenes, "detector") == 0
    return {"MODEL.PRETRAINED_DETECTOR_CKPT": folder / "model_final.pth"}


@pytest.fixture(scope="session")
def sgcls_run(scenes, detector, tmp_path_factory):
    """A finished and tested run of causal MOTIFS. Tests only read it."""
    from tests import tiny

    folder = tmp_path_factory.mktemp("sgcls")
    assert tiny.train(folder, scenes, detector, "sgcls", {"SOLVER.VAL_PERIOD": 2}, test=True) == 0
    return folder
