"""Frozen OWL-ViT (Minderer et al., 2022): a box and an embedding for each patch of a photo."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.optimize import optimize_for_cpu
from sgg.models.pretrained import load_pretrained, load_trained_detector, quiet_transformers
from sgg.structures.batch import TensorFields
from sgg.structures.errors import ConfigError

EXTRA_CHANNELS = 6  # of the feature map, after the embedding: shift, scale and box
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)  # CLIP's
_NAMES_AT_ONCE = 256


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
        rows = features.flatten(1).t().float()
        return cls(*rows.split([rows.shape[1] - EXTRA_CHANNELS, 1, 1, 4], 1))

    def __getitem__(self, rows: Tensor) -> Self:
        return self.map_tensors(lambda column: column[rows])

    def logits(self, queries: Tensor) -> Tensor:
        """Return (T, Q) OWL-ViT's own logits for (Q, D) text embeddings."""
        return (self.embeddings @ queries.t()).add_(self.shifts).mul_(self.scales)


class OwlViT:
    """The network of a hub id or folder, which loads when it is first used.

    It is not a module, so that it is neither saved in checkpoints nor put into training mode.
    """

    def __init__(self, repo: str, width: int) -> None:
        self.repo, self._width = repo, width

    @torch.no_grad()
    def feature_map(self, photo: Tensor) -> Tensor:
        """Return the (D + 6, H, W) map of a (3, h, w) RGB photo from 0 to 1; see `Tokens`."""
        network = self.network
        if network.box_bias.device != photo.device:
            network.to(photo.device)
        side = network.config.vision_config.image_size
        mean, std = photo.new_tensor([_MEAN, _STD])[..., None, None]
        with torch.autocast(photo.device.type, enabled=False):
            square = F.interpolate(photo[None], (side, side), mode="bicubic", antialias=True)
        grid = network.image_embedder((square.clamp(0, 1) - mean) / std)[0].float()
        # Half precision would move the boxes by pixels.
        with torch.autocast(photo.device.type, enabled=False):
            patches, head = grid.flatten(1, 2), network.class_head
            centres, sides = network.box_predictor(patches, grid).chunk(2, 2)
            columns = [
                F.normalize(head.dense0(patches), dim=2),
                head.logit_shift(patches),
                F.elu(head.logit_scale(patches)) + 1,
                torch.cat([centres - sides / 2, centres + sides / 2], 2).clamp(0, 1),
            ]
        return torch.cat(columns, 2)[0].t().unflatten(1, grid.shape[1:3])

    @torch.no_grad()
    def embed_names(self, names: Sequence[str]) -> Tensor:
        """Return a unit vector for each name, on the CPU. Bare names find more than prompts do."""
        self.check_names(names)
        text, vectors = self.network.owlvit, []
        device = self.network.box_bias.device
        for start in range(0, len(names), _NAMES_AT_ONCE):
            words = _spaced(names[start : start + _NAMES_AT_ONCE])
            tokens = self._tokenizer(words, padding=True, return_tensors="pt").to(device)
            with torch.autocast(device.type, enabled=False):
                vectors.append(text.text_projection(text.text_model(**tokens).pooler_output))
        return F.normalize(torch.cat(vectors), dim=1).cpu()

    def check_names(self, names: Sequence[str]) -> None:
        """Raise a `ConfigError` for a name with more tokens than the text model reads."""
        limit = self._config.text_config.max_position_embeddings
        require_short_names(
            dict(zip(names, _spaced(names), strict=True)), self._tokenizer, limit, self.repo
        )

    @cached_property
    def network(self) -> Any:
        _ = self._config  # refuses a model of another kind or width
        network = load_trained_detector("OwlViTForObjectDetection", self.repo)
        if network.config.vision_config.hidden_act == "quick_gelu":
            for layer in network.owlvit.vision_model.encoder.layers:
                layer.mlp.activation_fn = _InPlaceQuickGELU()
        optimize_for_cpu(network)
        return network.eval().requires_grad_(False)

    @cached_property
    def _config(self) -> Any:
        config = load_pretrained("AutoConfig", self.repo)
        if config.model_type != "owlvit":
            raise ConfigError(f"{self.repo}: is a {config.model_type}. Name an OWL-ViT model.")
        if (width := config.text_config.hidden_size) != self._width:
            raise ConfigError(
                f"{self.repo}: has embeddings of {width} numbers, and the detector takes "
                f"{self._width}. Set MODEL.DETECTOR.OPTIONS.width to {width}."
            )
        return config

    @cached_property
    def _tokenizer(self) -> Any:
        return load_pretrained("AutoTokenizer", self.repo)


class _InPlaceQuickGELU(nn.Module):
    """x * sigmoid(1.702 x) without its three temporaries, which cost a tenth of a photo's time."""

    def forward(self, values: Tensor) -> Tensor:
        return F.silu(values.mul_(1.702), inplace=True).div_(1.702)


def require_short_names(texts: Mapping[str, str], tokenizer: Any, limit: int, repo: str) -> None:
    """Raise a `ConfigError` for a name whose text has more than `limit` tokens, with its ends."""
    with quiet_transformers():
        counts = map(len, tokenizer(list(texts.values()))["input_ids"])
    for name, count in zip(texts, counts, strict=True):
        if count > limit:
            raise ConfigError(
                f"The name {name[:60]!r}{'...' * (len(name) > 60)} has {count - 2} tokens, and "
                f"{repo} reads at most {limit - 2}. Shorten it to a few words."
            )


def _spaced(names: Sequence[str]) -> list[str]:
    return [name.replace("_", " ") for name in names]
