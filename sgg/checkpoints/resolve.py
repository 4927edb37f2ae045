"""Resolving a model's name, a path, a run folder, a URL or a hub id to a checkpoint file."""

import re
from pathlib import Path, PureWindowsPath

from sgg.io.diagnosis import require_accessible
from sgg.io.guard import reading_outputs
from sgg.io.hub import hub_errors
from sgg.io.text import read_text
from sgg.structures.errors import CheckpointError

POINTER = "last_checkpoint"
FINAL = "model_final.pth"
STARTER = "starter"
OPEN_VOCAB = "open-vocab"
_MODELS = Path(__file__).parents[1] / "models"
SHIPPED_WEIGHTS = {STARTER: _MODELS / "starter.pth", OPEN_VOCAB: _MODELS / "open_vocab.pth"}

_PUBLISHED = re.compile(r"pretrained_faster_rcnn|upload_causal_motif_(sgdet|sgcls|predcls)")
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*(?<!\.pth)", re.ASCII)


def numbered_checkpoints(folder: Path) -> list[Path]:
    """Return a run folder's periodic checkpoints, oldest first."""
    return sorted(folder.glob(f"model_{'[0-9]' * 7}.pth"))


def pointed_checkpoint(folder: Path) -> Path | None:
    """Return the file that the folder's `last_checkpoint` names, whether or not it exists."""
    pointer = folder / POINTER
    with reading_outputs():
        named = read_text(pointer).strip() if pointer.is_file() else ""
    if not named:
        return None
    # The path is often another machine's, or that of the folder which this one was copied from.
    beside = folder / PureWindowsPath(named).name
    return Path(named) if Path(named).is_file() and not beside.is_file() else beside


def run_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoints that a run can resume from, in the order to try them.

    The first is the one that `last_checkpoint` names, whether or not it exists.
    """
    pointed = pointed_checkpoint(folder)
    saved = filter(Path.is_file, (*numbered_checkpoints(folder)[::-1], folder / FINAL))
    return list(dict.fromkeys([pointed, *saved] if pointed else saved))


def resolve_checkpoint(source: str | Path) -> Path:
    """Return the checkpoint file that a user names, downloading it if need be.

    Args:
        source: a shipped model's name, a file, a run folder, a URL or a hub id. A run folder
            gives the file that its `last_checkpoint` names, or else its final or newest one.

    Returns:
        The path of a file on this machine.

    Raises:
        CheckpointError: if there is no such checkpoint.
    """
    if isinstance(source, str) and source in SHIPPED_WEIGHTS:
        return SHIPPED_WEIGHTS[source]
    if str(source).startswith(("http://", "https://")):
        from sgg.io.download import download  # slow to import

        return download(str(source))
    path = Path(source).expanduser()
    require_accessible(path, CheckpointError)
    if path.is_file():
        return path
    is_hub_id = isinstance(source, str) and _HUB_ID.fullmatch(source) and not path.parent.exists()
    if is_hub_id and not (path.parts[0] == "checkpoints" and where_published(path)):
        return _hub_checkpoint(str(source))
    if not path.is_dir():
        hint = where_published(path) or " Check the path."
        raise CheckpointError(f"{path}: there is no such checkpoint or run folder.{hint}")
    if not pointed_checkpoint(path) and (path / FINAL).is_file():
        return path / FINAL
    if not (candidates := run_checkpoints(path)):
        raise CheckpointError(
            f"{path}: holds no {POINTER} and no {FINAL}. Name a run folder or a checkpoint file."
            + where_published(path)
        )
    if not candidates[0].is_file():
        raise CheckpointError(
            f"{path / POINTER}: names {candidates[0].name}, which is not in that folder. "
            "Put it there, or name a checkpoint file itself."
        )
    return candidates[0]


def where_published(path: Path) -> str:
    """Return a sentence on getting one of the original's checkpoints, if `path` names one."""
    if not any(map(_PUBLISHED.fullmatch, path.parts)):
        return ""
    return (
        " This is a published checkpoint. Download it by the link in the README of "
        "https://github.com/KaihuaTang/Scene-Graph-Benchmark.pytorch, and unpack it there."
    )


def _hub_checkpoint(repo: str) -> Path:
    """Download the checkpoint of a repository that is a run folder, or holds just one."""
    from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> Path:
        try:
            with hub_errors(repo):
                return Path(snapshot_download(repo, allow_patterns=list(patterns)))
        except CheckpointError as error:
            raise CheckpointError(f"{error} There is no such path here either.") from error

    folder = fetch(POINTER, "config.yml", "labels.json", "*_statistics.cache")
    pointed = pointed_checkpoint(folder)
    for pattern in (pointed.name if pointed else FINAL, "*.pth"):
        found = sorted(fetch(pattern).glob(pattern))
        if len(found) == 1:
            return found[0]
    raise CheckpointError(
        f"{repo}: holds {len(found)} .pth files, and no {FINAL}. Name a repository with one "
        "checkpoint. A detector alone goes after `sgg predict --detector`."
    )
