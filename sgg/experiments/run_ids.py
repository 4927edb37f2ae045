"""What makes two runs the same run. A folder's name ends in a digest of it."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from tqdm import tqdm

from sgg.checkpoints.file import plugged_parts
from sgg.checkpoints.resolve import resolve_checkpoint
from sgg.config.build.datasets import Dataset
from sgg.config.roles import INIT_WEIGHTS, NOT_IN_TABLE_RUN, Keys, only, select_keys, without
from sgg.config.schema import DEFAULTS, HEAD, Settings
from sgg.formats.api import read
from sgg.io.atomic import write_text
from sgg.io.cache import cache_folder, files_named
from sgg.io.hashing import Stamp, code_digest, file_digest, json_digest, stamp
from sgg.structures.errors import OutputError

_DIGITS = 12
# Files count by their content, so that they may move.
_DATA_PATHS = select_keys(
    *(f"DATASETS.{k}" for k in ("TRAIN", "VAL", "TEST", "IMAGES", "VOCABULARY"))
)
_MAY_NAME_FILES = select_keys("*.OPTIONS", "*.TEXT_MODEL")


def digest(value: object) -> str:
    return json_digest(value)[:_DIGITS]


def settings_digest(settings: Settings, *more: str, unused: Keys = frozenset()) -> str:
    """Defaults are left out, so that a version of sgg with more keys finds the same folders."""
    chosen = {
        key: value
        for key, value in without(settings, NOT_IN_TABLE_RUN | _DATA_PATHS | unused).items()
        if key not in DEFAULTS or value != DEFAULTS[key]
    }
    width = settings.get(f"{HEAD}.EMBED_DIM", DEFAULTS[f"{HEAD}.EMBED_DIM"])
    glove = Path(settings.get("GLOVE_DIR", ".")).expanduser() / f"glove.6B.{width}d.txt"
    reads_glove = glove.is_file() and "GLOVE_DIR" not in unused
    chosen["GLOVE_DIR"] = reads_glove and weights_digest(glove)
    for key in INIT_WEIGHTS:
        if chosen.get(key) and Path(chosen[key]).expanduser().exists():
            chosen[key] = weights_digest(resolve_checkpoint(chosen[key]))
    if listed := chosen.get("DATASETS.DETECTIONS"):
        chosen["DATASETS.DETECTIONS"] = [weights_digest(read(source).path) for source in listed]
    named = (chosen[key] for key in sorted(only(chosen, _MAY_NAME_FILES)))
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
        pixels = digest([file_digest(photo)[:_DIGITS] for photo in shown])
        with suppress(OutputError):
            write_text(kept, pixels)
    return digest([dataset.table.digest(), dataset.table.ids, pixels])


def weights_digest(path: Path) -> str:
    """Return a file's digest. It is remembered, as every trial asks and the file may be large."""
    return _remembered_digest(path, stamp(path))


@cache
def _remembered_digest(path: Path, _stamp: Stamp) -> str:
    return file_digest(path)[:_DIGITS]
