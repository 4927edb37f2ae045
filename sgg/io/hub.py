"""Files from the Hugging Face hub."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from sgg.io.guard import note_input
from sgg.structures.errors import CheckpointError

STARTER_DETECTOR = "facebook/detr-resnet-50"
STARTER_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
OPEN_VOCAB_DETECTOR = "google/owlvit-base-patch32"
VERIFIER = "google/siglip-base-patch16-224"

_WEIGHTS = "model.safetensors"
_PATIENCE_SECONDS = 5
_MODEL_FILES = [_WEIGHTS, "*.json", "vocab.txt"]  # no pickles, and no exports to other runtimes
_READ_FILES = ("*.safetensors", "*.bin", "*.json", "*.txt", "*.model")  # of a model's folder
# The hub models that the shipped ones use, each with the files that it needs beside its weights.
SHIPPED_NEEDS = {
    STARTER_DETECTOR: ("config.json", "preprocessor_config.json"),
    STARTER_TEXT_MODEL: ("config.json", "tokenizer.json", "tokenizer_config.json"),
    OPEN_VOCAB_DETECTOR: (
        *("config.json", "preprocessor_config.json"),
        *("vocab.json", "merges.txt", "tokenizer_config.json"),
    ),
    VERIFIER: ("config.json", "tokenizer.json", "tokenizer_config.json"),
}


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    """Turn a failure to get the model `repo` into a `CheckpointError` with a hint."""
    try:
        for pattern in _READ_FILES if Path(repo).is_dir() else ():
            for file in Path(repo).glob(pattern):
                note_input(file)
        yield
    except Exception as error:  # the hub's errors share no base class with those of its transport
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise CheckpointError(
            f"{repo}: cannot be loaded from the Hugging Face hub ({cause}). Check the name and "
            "the network, or download the model elsewhere and give its folder in place of the name."
        ) from error


def hub_file(repo: str, filename: str) -> Path:
    """Return a file of a hub repository, or of a local folder that stands for one."""
    from huggingface_hub import hf_hub_download

    with hub_errors(repo):
        if Path(repo).is_dir():
            return (Path(repo) / filename).resolve(strict=True)
        return Path(hf_hub_download(repo, filename))


def snapshot(repo: str, *, offline: bool = False) -> Path:
    """Return the folder of a model's weights and configs, downloading what the cache lacks."""
    from huggingface_hub import snapshot_download

    others = [name for name in SHIPPED_NEEDS.get(repo, ()) if not name.endswith(".json")]
    with hub_errors(repo):
        found = snapshot_download(
            repo, allow_patterns=_MODEL_FILES + others, local_files_only=offline
        )
        _require_whole(Path(found, _WEIGHTS))
    return Path(found)


def cached_snapshot(repo: str) -> Path:
    """Return the folder of one of `SHIPPED_NEEDS`. A complete copy needs no network."""
    return whole_copy(repo) or snapshot(repo)


def whole_copy(repo: str) -> Path | None:
    """Return the cached folder of one of `SHIPPED_NEEDS`, or None if a file of it is missing."""
    with suppress(CheckpointError):
        folder = snapshot(repo, offline=True)
        if all((folder / name).is_file() for name in SHIPPED_NEEDS[repo]):
            return folder
    return None


def require_reachable(repo: str) -> None:
    """Raise a `CheckpointError` unless the hub has this model now. Nothing is downloaded."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with hub_errors(repo):
        get_hf_file_metadata(hf_hub_url(repo, "config.json"), timeout=_PATIENCE_SECONDS)


def _require_whole(weights: Path) -> None:
    from safetensors import safe_open

    with safe_open(weights, "numpy") as opened:  # compares the header with the file's length
        opened.keys()


def adopt_snapshot(repo: str, caches: Sequence[Path]) -> Path:
    """Import a model from a copy of another machine's hub cache, and return its folder."""
    from huggingface_hub import constants

    name = f"models--{repo.replace('/', '--')}"
    copies = (path for cache in caches for path in (cache / name, cache / "hub" / name, cache))
    copy = next((path for path in copies if path.name == name and path.is_dir()), None)
    if copy is None:
        raise CheckpointError(
            f"{caches[0]}: holds no {name}. Run `sgg fetch` on a machine with a network, "
            "and copy that folder from its hub cache, usually ~/.cache/huggingface/hub."
        )
    with hub_errors(repo):
        for weights in copy.glob(f"snapshots/*/{_WEIGHTS}"):
            _require_whole(weights)
        for part in ("snapshots", "refs"):  # links are followed, so the blobs come along
            shutil.copytree(
                copy / part, Path(constants.HF_HUB_CACHE, name, part), dirs_exist_ok=True
            )
    return snapshot(repo, offline=True)
