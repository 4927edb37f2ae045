"""The commands that made `stored/`. The tests run the same ones in a copy of it."""

import os
import shutil
from pathlib import Path

COMMIT = "257a6f7"
VERSION = "0.1.0"
INPUTS = Path(__file__).absolute().with_name("inputs")
STORED = INPUTS.with_name("stored")

_HEAD = "MODEL.ROI_RELATION_HEAD"
_TRAIN = "train --config-file tiny.yaml --skip-test"
_RELATIONS = f"{_TRAIN} MODEL.PRETRAINED_DETECTOR_CKPT detector.pth"

TRAIN_DETECTOR = f"""{_TRAIN} MODEL.RELATION_ON False DATASETS.VAL test.jsonl
    SOLVER.VAL_PERIOD 6 SOLVER.PRE_VAL False OUTPUT_DIR detector"""
TRAIN_MODEL = f"{_RELATIONS} {_HEAD}.USE_GT_BOX False OUTPUT_DIR model"
TRAIN = f"{_RELATIONS} {_HEAD}.USE_GT_OBJECT_LABEL True OUTPUT_DIR stopped-training"
STOPPED_STEP, LAST_STEP = 3, 6

PREDICT_OPTIONS = """--model model --device cpu --top 5 --min-object-score 0
    --out stopped-prediction/graphs.jsonl --features stopped-prediction/features.h5"""
PREDICT = f"predict photos {PREDICT_OPTIONS}"
# With no --model, since the starter was the release's default.
PREDICT_STARTER = """predict --boxes boxes.jsonl --device cpu
    --out stopped-starter/graphs.jsonl --features stopped-starter/features.h5"""

TABLE = "table experiment.yaml --out table"
TEST_WITH_CACHE = """test --model model --out tested MODEL.DEVICE cpu DATASETS.TRAIN train.jsonl
    DATASETS.TEST test.jsonl CACHE.DIR detector-cache CACHE.MAPS_GB 0.01"""

PLUGINS = [f"release_{kind}.py" for kind in ("head", "loss", "detector", "metric", "format")]
_LOAD = " ".join(f"--plugin {name}" for name in PLUGINS)
_PLUGIN_DATA = "DATASETS.TRAIN train.release DATASETS.TEST train.release"
CONVERT = f"data convert {_LOAD} train.jsonl train.release --to release_format"
TRAIN_PLUGINS = f"""{_TRAIN} {_LOAD} {_PLUGIN_DATA} {_HEAD}.USE_GT_OBJECT_LABEL True
    {_HEAD}.PREDICTOR ReleaseHead {_HEAD}.OPTIONS.width 8
    {_HEAD}.DEBIAS.METHOD release_loss {_HEAD}.DEBIAS.OPTIONS.power 0.5
    MODEL.DETECTOR.NAME ReleaseDetector MODEL.DETECTOR.OPTIONS.count 3 OUTPUT_DIR plugin-model"""
TEST_PLUGINS = f"""test {_LOAD} --plugin-option release_metric.within 60
    --model plugin-model --out tested MODEL.DEVICE cpu {_PLUGIN_DATA}"""


def prepare(folder: Path) -> None:
    """Add the inputs, and give the photos the mtime that the stopped predictions recorded."""
    shutil.copytree(INPUTS, folder, dirs_exist_ok=True)
    for photo in folder.glob("photos/*"):
        os.utime(photo, (1_700_000_000,) * 2)


def write_large_file(graphs: Path, path: Path) -> Path:
    """Copy a graph file, padded to the size from which parsed annotations are cached."""
    path.write_bytes(graphs.read_bytes().rstrip() + b" " * 2**20 + b"\n")
    return path
