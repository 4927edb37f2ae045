"""What makes two runs the same run. A folder's name ends in a digest of it."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
from tqdm import tqdm

from sgg.checkpoints.file import plugged_parts
from sgg.checkpoints.load_model import key_matches
from sgg.checkpoints.resolve import locate_checkpoint
from sgg.config.build.datasets import Dataset
from sgg.config.schema import DEFAULTS, HEAD, Settings
from sgg.formats.api import read
from sgg.io.atomic import write_text
from sgg.io.cache import Stamp, cache_folder, files_named, stamp
from sgg.io.hashing import code_digest
from sgg.structures.errors import DataError, OutputError

_DIGITS = 12
# These say where, how loudly and in how much memory to run, not what. No table reads PREDICT.
MACHINE_KEYS = """OUTPUT_DIR DETECTED_SGG_DIR CACHE.* MODEL.DEVICE DATALOADER.NUM_WORKERS
    SOLVER.LOG_PERIOD SOLVER.CHECKPOINT_PERIOD SOLVER.KEEP_CHECKPOINTS SOLVER.TIMEOUT_MINUTES
    SOLVER.ACCUMULATION_STEPS TEST.IMS_PER_BATCH TEST.SAVE_PREDICTIONS
    TEST.RELATION.PAIRS_PER_CHUNK PREDICT.*"""
# Files count by their content, so that they may move.
_DATA_KEYS = "DATASETS.TRAIN DATASETS.VAL DATASETS.TEST DATASETS.IMAGES DATASETS.VOCABULARY"
_WEIGHTS_KEYS = ("MODEL.WEIGHT", "MODEL.PRETRAINED_DETECTOR_CKPT")
_MAY_NAME_FILES = "*.OPTIONS.* *.TEXT_MODEL"


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:_DIGITS]


def settings_digest(settings: Settings, *more: str, without: str = "") -> str:
    """Defaults are left out, so that a version of sgg with more keys finds the same folders."""
    ignored = f"{MACHINE_KEYS} {_DATA_KEYS} {without}"
    chosen = {
        key: value
        for key, value in settings.items()
        if not key_matches(key, ignored) and (key not in DEFAULTS or value != DEFAULTS[key])
    }
    width = settings.get(f"{HEAD}.EMBED_DIM", DEFAULTS[f"{HEAD}.EMBED_DIM"])
    glove = Path(settings.get("GLOVE_DIR", ".")).expanduser() / f"glove.6B.{width}d.txt"
    reads_glove = glove.is_file() and not key_matches("GLOVE_DIR", without)
    chosen["GLOVE_DIR"] = reads_glove and weights_digest(glove)
    for key in _WEIGHTS_KEYS:
        if chosen.get(key) and Path(chosen[key]).expanduser().exists():
            chosen[key] = weights_digest(locate_checkpoint(chosen[key]))
    if listed := chosen.get("DATASETS.DETECTIONS"):
        chosen["DATASETS.DETECTIONS"] = [file_digest(read(source).path) for source in listed]
    named = (chosen[key] for key in sorted(chosen) if key_matches(key, _MAY_NAME_FILES))
    files = [weights_digest(file) for value in named for file in files_named(value)]
    code = [code_digest(part) for part in plugged_parts(settings).values()]
    return digest([chosen, files, code, more])


def content_digest(dataset: Dataset) -> str:
    """Reading every photo takes long, so their digest is kept until one of the files is touched."""
    photos = [graph.image for graph in dataset.table if graph.image and graph.image.is_file()]
    kept = cache_folder() / "digests" / digest([(os.fsencode(p), stamp(p)) for p in photos])
    if kept.is_file():
        pixels = kept.read_text("ascii")
    else:
        shown = tqdm(photos, "Reading the photos", leave=False, unit="photo", disable=None)
        pixels = digest([file_digest(photo) for photo in shown])
        with suppress(OutputError):
            write_text(kept, pixels)
    return digest([dataset.table.digest(), dataset.table.ids, pixels])


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror}). Check the file.") from error


@cache
def _remembered_digest(path: Path, _stamp: Stamp) -> str:
    return file_digest(path)


def weights_digest(path: Path) -> str:
    """Every cell asks, and the file may hold gigabytes."""
    return _remembered_digest(path, stamp(path))
