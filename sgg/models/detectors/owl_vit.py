"""Frozen OWL-ViT (Minderer et al., 2022): a box and an embedding for each patch of a photo."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.io.hub import hub_errors, hub_file
from sgg.models.detectors.owl_vit_fast import Calibration, FastImageTower
from sgg.models.detectors.owl_vit_towers import ImageTower, OwlViTConfig, TextTower
from sgg.models.optimize import optimize_for_cpu
from sgg.models.pretrained import hub_config, mapped_weights, quiet_transformers
from sgg.structures.batch import TensorFields
from sgg.structures.errors import CheckpointError, ConfigError, list_some

if TYPE_CHECKING:
    from tokenizers import Tokenizer

EXTRA_CHANNELS = 6  # of the feature map, after the embedding: shift, scale and box
_NAMES_AT_ONCE = 256
_START, _END, _PADDING = "<|startoftext|>", "<|endoftext|>", "!"
_WORD = r"'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"  # what CLIP splits a text into
# The levels of the hub's tensor names that the towers do not have.
_NESTING = re.compile(
    r"owlvit\.|(vision|text)_model\.|embeddings\.|encoder\.|self_attn\.|mlp\."
    r"|(?<=position_embedding)\.weight|(?<=token_embedding)\.weight"
)

Tower = TypeVar("Tower", ImageTower, TextTower)


@dataclass(frozen=True, eq=False)
class Tokens(TensorFields):
    """What OWL-ViT gives for T patches of one photo."""

    embeddings: Tensor  # (T, D) unit vectors
    shifts: Tensor  # (T, 1)
    scales: Tensor  # (T, 1)
    boxes: Tensor  # (T, 4) x1 y1 x2 y2, as shares of the photo

    @classmethod
    def of_map(cls, features: Tensor) -> Self:
        """Split one photo's (D + 6, H, W) feature map."""
        return cls.of_rows(features.flatten(1).t().float())

    @classmethod
    def of_rows(cls, rows: Tensor) -> Self:
        """Split the (T, D + 6) output of an `ImageTower`."""
        return cls(*rows.split([rows.shape[1] - EXTRA_CHANNELS, 1, 1, 4], 1))

    def __getitem__(self, rows: Tensor) -> Self:
        return self.map_tensors(lambda column: column[rows])

    def logits(self, queries: Tensor) -> Tensor:
        """Return (T, Q) OWL-ViT's own logits for (Q, D) text embeddings."""
        return (self.embeddings @ queries.t()).add_(self.shifts).mul_(self.scales)


class OwlViT:
    """The network of a hub id or folder. Each of its towers loads when it is first used.

    It is not a module, so that it is neither saved in checkpoints nor put into training mode.
    """

    def __init__(self, repo: str, width: int) -> None:
        self.repo, self._width = repo, width
        self._device = torch.device("cpu")  # of the last photo
        self.calibration: Calibration | None = None  # in the fast setting
        self.low_precision = False

    def use_calibration(self, calibration: Calibration, *, low_precision: bool) -> None:
        """Run a `FastImageTower` from the next photo on."""
        self.calibration, self.low_precision = calibration, low_precision
        vars(self).pop("network", None)

    @torch.no_grad()
    def feature_map(self, photo: Tensor) -> Tensor:
        """Return the (D + 6, H, W) map of a (3, h, w) RGB photo from 0 to 1; see `Tokens`.

        The fast setting's tokens lie on no grid, so its map is one row.
        """
        network, self._device = self.network, photo.device
        if next(network.parameters()).device != photo.device:
            network.to(photo.device)
        size = (network.side, network.side)
        with torch.autocast(photo.device.type, enabled=False):
            square = F.interpolate(photo[None], size, mode="bicubic", antialias=True)
        height = network.grid if isinstance(network, ImageTower) else 1
        return network(square[0]).t().unflatten(1, (height, -1))

    @torch.no_grad()
    def embed_names(self, names: Sequence[str]) -> Tensor:
        """Return a unit vector for each name, on the CPU. Bare names find more than prompts do."""
        texts, vectors = self._token_ids(names), []
        tower = self._text_tower.to(self._device)
        for start in range(0, len(texts), _NAMES_AT_ONCE):
            rows = [torch.tensor(ids) for ids in texts[start : start + _NAMES_AT_ONCE]]
            padded = nn.utils.rnn.pad_sequence(rows, batch_first=True)
            with torch.autocast(self._device.type, enabled=False):
                vectors.append(tower(padded.to(self._device)))
        return torch.cat(vectors).cpu()

    def check_names(self, names: Sequence[str]) -> None:
        """Raise a `ConfigError` for a name with more tokens than the text model reads."""
        self._token_ids(names)

    @cached_property
    def network(self) -> ImageTower | FastImageTower:
        tower = self._load(ImageTower, without="owlvit.text_model.")
        if self.calibration is None:
            return tower
        fast = FastImageTower(tower, self.calibration, low_precision=self.low_precision)
        optimize_for_cpu(fast.scorers)
        return fast.eval().requires_grad_(False)

    @cached_property
    def _text_tower(self) -> TextTower:
        return self._load(TextTower, without="owlvit.vision_model.")

    def _load(self, cls: type[Tower], without: str) -> Tower:
        """Return a tower whose weights are those of the file, mapped rather than copied."""
        config = self._config
        stored = {
            _NESTING.sub("", name).replace("_head.", "_"): tensor
            for name, tensor in mapped_weights(self.repo).items()
            if not name.startswith(without)
        }
        with hub_errors(self.repo), torch.device("meta"):
            tower = cls(config)
        wanted = tower.state_dict()
        if missing := sorted(wanted.keys() - stored.keys()):
            raise CheckpointError(
                f"{self.repo}: has no weights for {list_some(missing)}. Name a trained detector."
            )
        # The convolution over patches that do not overlap is a linear layer here.
        weights = {n: (stored[n].flatten(1) if stored[n].ndim > 2 else stored[n]) for n in wanted}
        with hub_errors(self.repo):
            tower.load_state_dict({n: each.float() for n, each in weights.items()}, assign=True)
        optimize_for_cpu(tower)
        return tower.eval().requires_grad_(False)

    def _token_ids(self, names: Sequence[str]) -> list[list[int]]:
        limit = self._config.text_config.max_position_embeddings
        texts = [self._tokenizer.encode(name.replace("_", " ")).ids for name in names]
        _require_short(dict(zip(names, map(len, texts), strict=True)), limit, self.repo)
        return texts

    @cached_property
    def _config(self) -> OwlViTConfig:
        stored = hub_config(self.repo)
        with hub_errors(self.repo):
            kind = stored["model_type"]
            config = msgspec.convert(stored, OwlViTConfig) if kind == "owlvit" else None
        if config is None:
            raise ConfigError(f"{self.repo}: is a {kind}. Name an OWL-ViT model.")
        if (width := config.text_config.hidden_size) != self._width:
            raise ConfigError(
                f"{self.repo}: has embeddings of {width} numbers, and the detector takes "
                f"{self._width}. Set MODEL.DETECTOR.OPTIONS.width to {width}."
            )
        return config

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        from tokenizers import Tokenizer

        try:
            files = [str(hub_file(self.repo, name)) for name in ("vocab.json", "merges.txt")]
        except CheckpointError:  # `save_pretrained` writes one file in their place
            files = [str(hub_file(self.repo, "tokenizer.json"))]
        with hub_errors(self.repo):
            tokenizer = _clip_tokenizer(*files) if files[1:] else Tokenizer.from_file(*files)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer


def _clip_tokenizer(vocabulary: str, merges: str) -> "Tokenizer":
    """Return CLIP's byte-pair encoding of lower-case words, from its two files."""
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

    pairs = models.BPE.from_file(vocabulary, merges, end_of_word_suffix="</w>", unk_token=_END)
    tokenizer = Tokenizer(pairs)
    tokenizer.add_special_tokens([_START, _END, _PADDING])
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    words = pre_tokenizers.Split(Regex(_WORD), "removed", invert=True)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    ends = [(token, tokenizer.token_to_id(token)) for token in (_START, _END)]
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{_START} $A {_END}", special_tokens=ends
    )
    return tokenizer


def require_short_names(texts: Mapping[str, str], tokenizer: Any, limit: int, repo: str) -> None:
    """Raise a `ConfigError` for a name whose text has more than `limit` tokens, with its ends."""
    with quiet_transformers():
        counts = map(len, tokenizer(list(texts.values()))["input_ids"])
    _require_short(dict(zip(texts, counts, strict=True)), limit, repo)


def _require_short(counts: Mapping[str, int], limit: int, repo: str) -> None:
    for name, count in counts.items():
        if count > limit:
            raise ConfigError(
                f"The name {name[:60]!r}{'...' * (len(name) > 60)} has {count - 2} tokens, and "
                f"{repo} reads at most {limit - 2}. Shorten it to a few words."
            )
