"""The digests that name a table's folders, and the record of the code that made each run."""

import json
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from tqdm import tqdm

from sgg.checkpoints.file import named_parts, plugged_parts
from sgg.checkpoints.resolve import resolve_checkpoint
from sgg.config.build.datasets import Dataset
from sgg.config.roles import INIT_WEIGHTS, NOT_IN_TABLE_RUN, Keys, only, select_keys, without
from sgg.config.schema import DEFAULTS, HEAD, Settings
from sgg.formats.api import read
from sgg.io.atomic import write_text
from sgg.io.cache import cache_folder, files_named
from sgg.io.guard import reading_outputs
from sgg.io.hashing import Stamp, code_digest, file_digest, json_digest, source_digests, stamp
from sgg.io.text import read_json
from sgg.structures.errors import OutputError, SggError

_DIGITS = 12
# Data is identified by its content and not by these paths, so that it may move.
_DATA_PATHS = select_keys(
    *(f"DATASETS.{k}" for k in ("TRAIN", "VAL", "TEST", "IMAGES", "VOCABULARY"))
)
_MAY_NAME_FILES = select_keys("*.OPTIONS", "*.TEXT_MODEL")
_CODE_FILE, _CODE_FORMAT_VERSION = "code.json", 1
_MODEL_CODE = ("models", "debias", "ops", "structures", "config.build", "checkpoints", "compat")
_TRAINING_CODE = ("data", "engine", "runtime", "tasks")
# A run depends only on the head and the method that it uses.
_OPTIONAL_CODE = ("sgg.models.heads.", "sgg.debias.")
_RELATION_CODE = (*_OPTIONAL_CODE, "sgg.models.contexts.", "sgg.models.relation.")


def digest(value: object) -> str:
    """Return the short digest of a JSON value that ends a folder's name."""
    return json_digest(value)[:_DIGITS]


def settings_digest(settings: Settings, *more: str, unused: Keys = frozenset()) -> str:
    """Return a digest of settings, the files and plug-in code that they name, and `more`.

    Defaults are left out, so that a version of sgg with more keys finds the same folders.
    """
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
    """Return a digest of a data set's annotations and images.

    Reading every image is slow, so their digest is cached until one of the files changes.
    """
    images = [graph.image for graph in dataset.table if graph.image and graph.image.is_file()]
    kept = cache_folder() / "digests" / digest([(os.fsencode(p), stamp(p)) for p in images])
    if kept.is_file():
        pixels = kept.read_text("ascii")
    else:
        shown = tqdm(images, "Reading the images", leave=False, unit="image", disable=None)
        pixels = digest([file_digest(image)[:_DIGITS] for image in shown])
        with suppress(OutputError):
            write_text(kept, pixels, scratch=True)
    return digest([dataset.table.digest(), dataset.table.ids, pixels])


def record_code(folder: Path, settings: Settings) -> None:
    """Record in a run's folder the digests of the modules of sgg that it runs.

    They are not part of the folder's name, as any upgrade would then discard days of training.
    """
    code = _code_digests()
    if settings["MODEL.RELATION_ON"]:
        used = {cls.__module__ for part in named_parts(settings).values() for cls in part.__mro__}
        own = {
            name: code[name] for name in code if name in used or not name.startswith(_OPTIONAL_CODE)
        }
    else:
        own = {name: code[name] for name in code if not name.startswith(_RELATION_CODE)}
    record = {"format_version": _CODE_FORMAT_VERSION, **own}
    write_text(folder / _CODE_FILE, json.dumps(record, indent=1) + "\n")


def changed_code(folder: Path) -> set[str]:
    """Return the modules that differ from those that `record_code` recorded, if it did."""
    try:
        with reading_outputs():
            recorded = read_json(folder / _CODE_FILE, dict)
    except SggError:
        return set()
    if recorded.pop("format_version", 1) != _CODE_FORMAT_VERSION:
        return {"the version of sgg"}
    code = _code_digests()
    return {name for name in recorded if recorded[name] != code.get(name)}


def _code_digests() -> dict[str, str]:
    """Return the digests of sgg's modules, and of the defaults, which no folder's name covers."""
    defaults = {"sgg.config.defaults": digest(without(DEFAULTS, NOT_IN_TABLE_RUN))}
    return source_digests(*_MODEL_CODE, *_TRAINING_CODE) | defaults


def weights_digest(path: Path) -> str:
    """Return a file's digest. It is remembered, as every trial asks and the file may be large."""
    return _remembered_digest(path, stamp(path))


@cache
def _remembered_digest(path: Path, _stamp: Stamp) -> str:
    return file_digest(path)[:_DIGITS]
