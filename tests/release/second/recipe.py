"""The commands and calls that made `stored/`. The tests run the same ones in a copy of it."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

import sgg
from tests.release import internals

VERSION = "0.1.0"
INPUTS = Path(__file__).absolute().with_name("inputs")
STORED = INPUTS.with_name("stored")

STOPPED_STEP, LAST_STEP = 2, 4
TRAIN_REID = "train --config-file tiny_reid.yaml --skip-test"
TRAIN_RETRIEVAL = "train --config-file tiny_retrieval.yaml"
FIT = f"""fit truth.jsonl --model open-vocab.pth --out stopped-fit --hold-out 0.25
    --set SOLVER.MAX_ITER {LAST_STEP} --set SOLVER.WARMUP_ITERS 0 --set SOLVER.LOG_PERIOD 1
    --set SOLVER.VAL_PERIOD {LAST_STEP} --set SOLVER.BASE_LR 0.0002
    --set DATALOADER.NUM_WORKERS 0 --set MODEL.DEVICE cpu"""
TRAININGS = {"stopped-reid": TRAIN_REID, "stopped-retrieval": TRAIN_RETRIEVAL, "stopped-fit": FIT}
EMBEDDER = f"stopped-reid/model_{STOPPED_STEP:07}.pth"

EXPORT = "export fitted.pth --out exported --names man horse kite --check-on frames/00.png"
TABLE = "table experiment.yaml --out table"

STOPPED_FRAME = 8
PREDICT_VIDEO = f"""predict frames --fps 2 --plugin colour_detector.py --model colours.pth
    --device cpu --embedder {EMBEDDER} --out stopped-video/tracked.jsonl"""

_PHOTOS = "frames/00.png frames/05.png frames/11.png"
_ALL = "--device cpu --min-score 0 --min-object-score 0"
# Each is stopped after its first photo. With no --model, they use the release's default.
PREDICTIONS = {
    "stopped-default": """predict --boxes boxes.jsonl --device cpu
        --out stopped-default/graphs.jsonl --features stopped-default/features.h5""",
    "stopped-fitted": f"""predict {_PHOTOS} --model fitted.pth {_ALL} --max-objects 4 --top 3
        --names man horse kite --predicates riding near
        --out stopped-fitted/graphs.jsonl --features stopped-fitted/features.h5""",
    "stopped-export": f"""predict {_PHOTOS} --model exported {_ALL} --max-objects 4 --top 3
        --out stopped-export/graphs.jsonl""",
}
# These are finished, so that running them again needs no pass of the real OWL-ViT.
DEFAULT_PREDICTIONS = {
    "default": "predict frames/00.png --device cpu --out default/graphs.jsonl",
    "fast": "predict frames/00.png --device cpu --fast --names man hat --out fast/graphs.jsonl",
}

DOWNLOAD, DOWNLOADED = bytes(range(256)), 100  # the file, and how many bytes had come

_BOXES = [[4, 8, 15, 31], [20, 26, 50, 46], [5, 2, 14, 7]]
QUERIES = ("a man riding a horse", "a red man wearing a hat", "a horse under a hat")


def prepare(folder: Path) -> None:
    """Add the inputs, and give files the mtime that the stopped runs and the caches recorded."""
    shutil.copytree(INPUTS, folder, dirs_exist_ok=True)
    for path in (*folder.glob("frames/*"), *folder.glob("written.jsonl")):
        os.utime(path, (1_700_000_000,) * 2)


def predictions_of(model: str) -> list[dict]:
    """Return an open-vocabulary model's graph of a frame in each protocol."""
    predictor = sgg.load(model, device="cpu")
    kept = {"top": 3, "min_score": 0, "min_object_score": 0, "max_objects": 4}
    given = [(), (_BOXES,), (_BOXES, ["man", "horse", "man"])]
    graphs = [predictor.predict("frames/03.png", *each, **kept) for each in given]
    return [graph.to_dict() | {"image": None} for graph in graphs]


def sparse_scores() -> list[dict[str, float]]:
    """Return the predicates' scores for a pair that the table lists, and for two that it lacks."""
    model = sgg.load("sparse.pth", device="cpu")
    graph = model.predict("frames/00.png", _BOXES, ["man", "horse", "thing 7"])
    return [model.predicate_scores(graph, *pair) for pair in ((0, 1), (1, 0), (0, 2))]


def embeddings() -> list[list[float]]:
    with Image.open("frames/03.png") as photo:
        embed = internals.load_embedder(EMBEDDER, "cpu")
        return embed(photo.convert("RGB"), np.array(_BOXES, np.float32)).tolist()


def hits(path: Path) -> list:
    index = sgg.open_index(path)
    return json.loads(json.dumps([sgg.search(index, query) for query in QUERIES]))


def digests() -> dict[str, str]:
    """Return the digests that need no run."""
    shipped = Path(sgg.__file__).parent / "models/open_vocab.pth"
    return {
        "GraphTable.digest of tracks": sgg.read("truth.jsonl").table().digest(),
        "open_vocab.pth": hashlib.sha256(shipped.read_bytes()).hexdigest(),
    }
