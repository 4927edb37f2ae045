"""Files from the Hugging Face hub."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import shorten

from sgg.io.diagnosis import explain_content
from sgg.io.guard import note_input
from sgg.structures.errors import CheckpointError, hint_for

STARTER_DETECTOR = "facebook/detr-resnet-50"
STARTER_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
OPEN_VOCAB_DETECTOR = "google/owlvit-base-patch32"
VERIFIER = "google/siglip-base-patch16-224"

_WEIGHTS = "model.safetensors"
_PATIENCE_SECONDS = 5
_CAUSE_CHARACTERS = 600
_MODEL_FILES = [_WEIGHTS, "*.json", "vocab.txt"]  # no pickles, and no exports to other runtimes
_READ_FILES = ("*.safetensors", "*.bin", "*.json", "*.txt", "*.model")  # of a model's folder
_WHOLE_CACHE = "the whole hub cache, usually ~/.cache/huggingface/hub"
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
        raise CheckpointError(f"{repo}: cannot be loaded{_explain(repo, error)}") from error


def _explain(repo: str, error: BaseException) -> str:
    """Return the rest of the message: where from, the library's own words, and the cure."""
    cause = shorten(str(error), _CAUSE_CHARACTERS, placeholder=" ...") or type(error).__name__
    chain = [error]
    while (inner := chain[-1].__cause__) and inner not in chain:
        chain.append(inner)
    statuses = {getattr(getattr(each, "response", None), "status_code", None) for each in chain}
    if os.path.isdir(repo):  # noqa: PTH112 - pathlib raises on a long name
        for file in sorted(Path(repo).glob("*.*")):
            if file.suffix in (".safetensors", ".bin") and (content := explain_content(file)):
                return f": its {file.name} {content}"
        return f" ({cause}). Name a folder that holds the whole model."
    if statuses & {401, 403}:
        cure = (
            f"If the name is right, the model is gated or private: get access at "
            f"https://huggingface.co/{repo}, and log in with `hf auth login` or HF_TOKEN."
        )
    else:
        cure = (
            "Check the name and the network, or download the model elsewhere and give its folder "
            "in place of the name."
        )
    for each in chain:
        cure = hint_for(each, cure) if isinstance(each, OSError) else cure
    return f" from the Hugging Face hub ({cause}). {cure}"


def hub_file(repo: str, filename: str) -> Path:
    """Return a file of a hub repository, or of a local folder that stands for one."""
    with hub_errors(repo):
        if Path(repo).is_dir():
            return (Path(repo) / filename).resolve(strict=True)
        if filename in SHIPPED_NEEDS.get(repo, ()) and (folder := whole_copy(repo)):
            return folder / filename
        from huggingface_hub import hf_hub_download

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
    """Return the cached folder of one of `SHIPPED_NEEDS`, or None if a file of it is missing.

    It follows the cache's documented layout, since the hub's own look-up imports its HTTP client.
    """
    from huggingface_hub import constants

    model = Path(constants.HF_HUB_CACHE, _cache_name(repo)).expanduser()
    with suppress(CheckpointError), hub_errors(repo):
        folder = model / "snapshots" / (model / "refs" / "main").read_text("ascii").strip()
        _require_whole(folder / _WEIGHTS)
        if all((folder / name).is_file() for name in SHIPPED_NEEDS[repo]):
            return folder
    return None


def _cache_name(repo: str) -> str:
    return f"models--{repo.replace('/', '--')}"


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

    name = _cache_name(repo)
    copies = (path for cache in caches for path in (cache / name, cache / "hub" / name, cache))
    copy = next((path for path in copies if path.name == name and path.is_dir()), None)
    if copy is None:
        raise CheckpointError(
            f"{caches[0]}: holds no {name}. Run `sgg fetch` on a machine with a network, "
            f"and copy {_WHOLE_CACHE}."
        )
    if dead := [path for path in copy.glob("snapshots/*/*") if not path.exists()]:
        raise CheckpointError(
            f"{dead[0]}: is a link to a file that was not copied with it, as the models of a hub "
            f"cache can share their files. Copy {_WHOLE_CACHE}."
        )
    with hub_errors(repo):
        for weights in copy.glob(f"snapshots/*/{_WEIGHTS}"):
            _require_whole(weights)
        for part in ("snapshots", "refs"):  # links are followed, so the blobs come along
            shutil.copytree(
                copy / part, Path(constants.HF_HUB_CACHE, name, part), dirs_exist_ok=True
            )
    return snapshot(repo, offline=True)
