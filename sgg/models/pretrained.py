"""What loading any model from the hub has in common."""

import json
import re
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from sgg.io.cache import cache_folder
from sgg.io.hashing import file_digest, json_digest, stamp, text_digest
from sgg.io.hub import SHIPPED_NEEDS, cached_snapshot, hub_errors, hub_file
from sgg.io.text import read_start
from sgg.io.torch_files import load_torch_file
from sgg.structures.errors import CheckpointError, list_some

# In the order in which `transformers` looks for them. An index lists shards.
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_QUICKLY_HASHED_BYTES = 1 << 24


class HubWeights(nn.Module):
    """A checkpoint's stand-in for the weights of the hub model `repo`, if one is named.

    It holds their SHA-256, and refuses to load the hash of other weights.
    """

    digest: Tensor

    def __init__(self, repo: str) -> None:
        super().__init__()
        self._repo = repo
        self.register_buffer("digest", weights_hash(repo))
        self.register_load_state_dict_pre_hook(HubWeights._compare)

    def _compare(self, tensors: MutableMapping[str, Tensor], prefix: str, *_: object) -> None:
        if self._repo:
            require_same_weights(self._repo, self.digest, tensors.get(f"{prefix}digest"))
        tensors[f"{prefix}digest"] = self.digest


def weights_hash(repo: str) -> Tensor:
    """Return the SHA-256 of a hub model's weights as 32 bytes, or zeros if none is named."""
    digests = [*map(_remembered_digest, weight_files(repo))] if repo else ["00" * 32]
    digest = json_digest(digests) if digests[1:] else digests[0]
    return torch.tensor(list(bytes.fromhex(digest)), dtype=torch.uint8)


def _remembered_digest(path: Path) -> str:
    """Return `file_digest`. That of a large file is kept in the cache until the file changes."""
    before = stamp(path)
    if before is None or before[0] < _QUICKLY_HASHED_BYTES:
        return file_digest(path)
    note = cache_folder() / "digests-1" / text_digest(ascii((str(path.resolve()), before)))
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", digest := note.read_text("ascii")):
            return digest
    digest = file_digest(path)
    with suppress(OSError):  # without a cache, the next start is only slower
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest, "ascii")
    return digest


def mapped_weights(repo: str) -> dict[str, Tensor]:
    """Return a hub model's tensors, which are read from the disk only as they are used."""
    tensors: dict[str, Tensor] = {}
    for path in weight_files(repo):
        with hub_errors(repo):
            is_safetensors = read_start(path, 9).endswith(b"{")  # a cached file has no suffix
            tensors |= load_file(path) if is_safetensors else load_torch_file(path)
    return tensors


def weight_files(repo: str) -> list[Path]:
    """Return the file of a hub model's weights, or its shards."""
    source, errors = pretrained_source(repo), []
    for name in _WEIGHTS:
        try:
            path = hub_file(source, name)
        except CheckpointError as error:
            errors.append(error)
            continue
        if not name.endswith(".json"):
            return [path]
        with hub_errors(repo):
            shards = sorted({*json.loads(path.read_bytes())["weight_map"].values()})
        return [hub_file(source, shard) for shard in shards]
    raise errors[0]


def hub_config(repo: str) -> dict[str, Any]:
    """Return the config.json of a hub model."""
    with hub_errors(repo):
        return json.loads(hub_file(repo, "config.json").read_bytes())


def require_same_weights(repo: str, found: Tensor, stored: Tensor | None) -> None:
    """Raise a `CheckpointError` if a checkpoint `stored` the hash of other weights."""
    if stored is not None and stored.any() and not torch.equal(stored.cpu(), found.cpu()):
        raise CheckpointError(
            f"{repo}: is not the model that this checkpoint was trained on, whose "
            f"weights have the SHA-256 {bytes(stored.tolist()).hex()}. Download that "
            "revision, and name its folder in MODEL.DETECTOR.OPTIONS."
        )


def load_pretrained(cls: str, repo: str, **options: Any) -> Any:
    """Return `transformers.<cls>.from_pretrained(repo, **options)`, which runs no remote code.

    Raises:
        CheckpointError: if it cannot be loaded.
    """
    source = pretrained_source(repo)
    import transformers

    # Loading may draw random numbers, and whether it happens must not change a seeded run.
    with hub_errors(repo), quiet_transformers(), torch.random.fork_rng(devices=[]):
        loader = getattr(transformers, cls)
        return loader.from_pretrained(source, trust_remote_code=False, **options)


def load_trained_detector(cls: str, repo: str) -> Any:
    """Return `load_pretrained` in float32, or raise a `CheckpointError` if it lacks any weights."""
    model, report = load_pretrained(cls, repo, output_loading_info=True, dtype=torch.float32)
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(
            f"{repo}: has no weights for {list_some(missing)}. Name a trained detector."
        )
    return model


def pretrained_source(repo: str) -> str:
    """Return what `from_pretrained` takes: a folder, for the models that `sgg fetch` downloads.

    Given a name and no network, it keeps retrying each optional file that the cache lacks.
    """
    return str(cached_snapshot(repo)) if repo in SHIPPED_NEEDS else repo


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide the bar and the table of tensors that come with every load."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda make, args, keys: make(*args, **keys | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
