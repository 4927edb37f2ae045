"""OWL-ViT's two transformers and its heads (Minderer et al., 2022), for inference alone.

They are plain modules, which `torch.export` traces. Building them through `transformers` would
take several times as long as a photo does.
"""

from typing import Literal

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.ops.cpu_fast.attention import attention

QUICK_GELU = 1.702  # quick GELU is x * sigmoid(1.702 x)
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)  # CLIP's


class TextConfig(msgspec.Struct, frozen=True):
    """The `text_config` of a config.json, which may leave out those of the base model."""

    hidden_size: int = 512
    intermediate_size: int = 2048
    num_attention_heads: int = 8
    num_hidden_layers: int = 12
    hidden_act: Literal["quick_gelu", "gelu"] = "quick_gelu"
    layer_norm_eps: float = 1e-5
    max_position_embeddings: int = 16
    vocab_size: int = 49408


class VisionConfig(msgspec.Struct, frozen=True):
    """The same for `vision_config`."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_attention_heads: int = 12
    num_hidden_layers: int = 12
    hidden_act: Literal["quick_gelu", "gelu"] = "quick_gelu"
    layer_norm_eps: float = 1e-5
    image_size: int = 768
    patch_size: int = 32


class OwlViTConfig(msgspec.Struct, frozen=True):
    text_config: TextConfig = TextConfig()
    vision_config: VisionConfig = VisionConfig()
    projection_dim: int = 512


class Block(nn.Module):
    """A pre-norm transformer layer over (T, C) or (B, T, C) tokens."""

    def __init__(self, config: TextConfig | VisionConfig) -> None:
        super().__init__()
        width, hidden = config.hidden_size, config.intermediate_size
        self.heads, self.activation = config.num_attention_heads, config.hidden_act
        self.layer_norm1, self.layer_norm2 = _norm(config), _norm(config)
        self.q_proj, self.k_proj = nn.Linear(width, width), nn.Linear(width, width)
        self.v_proj, self.out_proj = nn.Linear(width, width), nn.Linear(width, width)
        self.fc1, self.fc2 = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(
        self, tokens: Tensor, is_causal: bool = False, bias: Tensor | None = None
    ) -> Tensor:
        """Return the next tokens. A (T,) `bias` is added to the attention logits of each key."""
        normed = self.layer_norm1(tokens)
        queries, keys, values = (
            layer(normed).unflatten(-1, (self.heads, -1))
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        attended = attention(queries, keys, values, bias, is_causal=is_causal)
        tokens = tokens + self.out_proj(attended.flatten(-2))
        return tokens + self.fc2(self._activate(self.fc1(self.layer_norm2(tokens))))

    def _activate(self, hidden: Tensor) -> Tensor:
        if self.activation == "gelu":
            return F.gelu(hidden)
        if torch.compiler.is_compiling():  # the form that other runtimes fuse
            return hidden * (QUICK_GELU * hidden).sigmoid()
        # In place, as three temporaries cost a tenth of a photo's time.
        return F.silu(hidden.mul_(QUICK_GELU), inplace=True).div_(QUICK_GELU)


class ImageTower(nn.Module):
    """The vision transformer with the box and class heads."""

    def __init__(self, config: OwlViTConfig) -> None:
        super().__init__()
        vision, width = config.vision_config, config.vision_config.hidden_size
        self.side, self.patch = vision.image_size, vision.patch_size
        self.grid = self.side // self.patch
        self.patch_embedding = nn.Linear(3 * self.patch**2, width, bias=False)
        self.class_embedding = nn.Parameter(torch.empty(width))
        self.position_embedding = nn.Parameter(torch.empty(1 + self.grid**2, width))
        self.pre_layernorm, self.post_layernorm = _norm(vision), _norm(vision)
        self.layers = nn.ModuleList(Block(vision) for _ in range(vision.num_hidden_layers))
        self.layer_norm = _norm(vision)
        self.box_dense0, self.box_dense1 = nn.Linear(width, width), nn.Linear(width, width)
        self.box_dense2 = nn.Linear(width, 4)
        self.class_dense0 = nn.Linear(width, config.text_config.hidden_size)
        self.class_logit_shift, self.class_logit_scale = nn.Linear(width, 1), nn.Linear(width, 1)
        self.box_prior: Tensor
        self.register_buffer("box_prior", box_prior(self.grid), persistent=False)

    def forward(self, square: Tensor) -> Tensor:
        """Return the (T, D + 6) rows of `Tokens` for a (3, side, side) RGB photo from 0 to 1."""
        tokens = self.embed(square)
        for layer in self.layers:
            tokens = layer(tokens)
        return self.predict(tokens, self.box_prior)

    def embed(self, square: Tensor) -> Tensor:
        """Return the first layer's (1 + T, C) input: the class token, then patches by rows."""
        mean, std = square.new_tensor([_MEAN, _STD])[..., None, None]
        grid, patch = self.grid, self.patch
        pixels = square[:, : grid * patch, : grid * patch].clamp(0, 1).sub_(mean).div_(std)
        patches = pixels.reshape(3, grid, patch, grid, patch).permute(1, 3, 0, 2, 4)
        embedded = self.patch_embedding(patches.reshape(grid * grid, -1)).float()
        tokens = torch.cat([self.class_embedding[None], embedded]) + self.position_embedding
        return self.pre_layernorm(tokens)

    def predict(self, tokens: Tensor, box_prior: Tensor) -> Tensor:
        """Return `forward`'s rows from the last layer's output and its patches' (T, 4) priors."""
        # Half precision would move the boxes by pixels.
        with torch.autocast(tokens.device.type, enabled=False):
            normed = self.post_layernorm(tokens.float())
            patches = self.layer_norm(normed[1:] * normed[:1])
            hidden = F.gelu(self.box_dense1(F.gelu(self.box_dense0(patches))))
            centres, sides = (self.box_dense2(hidden) + box_prior).sigmoid().chunk(2, 1)
            columns = [
                F.normalize(self.class_dense0(patches), dim=1),
                self.class_logit_shift(patches),
                F.elu(self.class_logit_scale(patches)) + 1,
                torch.cat([centres - sides / 2, centres + sides / 2], 1).clamp(0, 1),
            ]
        return torch.cat(columns, 1)


class TextTower(nn.Module):
    """CLIP's causal text transformer."""

    def __init__(self, config: OwlViTConfig) -> None:
        super().__init__()
        text, width = config.text_config, config.text_config.hidden_size
        self.token_embedding = nn.Parameter(torch.empty(text.vocab_size, width))
        self.position_embedding = nn.Parameter(torch.empty(text.max_position_embeddings, width))
        self.layers = nn.ModuleList(Block(text) for _ in range(text.num_hidden_layers))
        self.final_layer_norm = _norm(text)
        self.text_projection = nn.Linear(width, config.projection_dim, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        """Return (B, D) unit vectors for (B, L) token ids, padded with zeros on the right."""
        tokens = F.embedding(ids, self.token_embedding) + self.position_embedding[: ids.shape[1]]
        for layer in self.layers:
            tokens = layer(tokens, is_causal=True)  # so no word sees the padding
        ends = ids.argmax(1)  # the end of a text has the highest id
        last = tokens[torch.arange(len(ids), device=ids.device), ends]
        return F.normalize(self.text_projection(self.final_layer_norm(last)), dim=1)


def _norm(config: TextConfig | VisionConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.layer_norm_eps)


def box_prior(grid: int) -> Tensor:
    """Return (T, 4) logits of boxes of one patch's size, centred on its lower right corner."""
    steps = torch.arange(1, grid + 1, dtype=torch.float32, device="cpu") / grid
    centres = torch.cartesian_prod(steps, steps).flip(1)
    shares = torch.cat([centres, torch.full_like(centres, 1 / grid)], 1)
    return (shares + 1e-4).log() - (1e-4 - shares).log1p()
