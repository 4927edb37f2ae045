"""Self-attention among each image's objects."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.contexts.sequences import Sequences
from sgg.models.layers.common import Share, Width

_WEIGHT_DROPOUT = 0.1  # the original has no key for it


@dataclass(frozen=True)
class AttentionOptions:
    hidden_dim: Width = 512
    attention_heads: Width = 8
    key_dim: Width = 64
    value_dim: Width = 64
    inner_dim: Width = 2048
    dropout: Share = 0.1


class _AttentionLayer(nn.Module):
    def __init__(self, options: AttentionOptions) -> None:
        super().__init__()
        width, self.heads = options.hidden_dim, options.attention_heads
        self.query, self.key = (self._projection(width, options.key_dim) for _ in range(2))
        self.value = self._projection(width, options.value_dim)
        self.merge = nn.Linear(self.heads * options.value_dim, width)
        nn.init.xavier_normal_(self.merge.weight)
        self.attention_norm = nn.LayerNorm(width)
        self.widen = nn.Linear(width, options.inner_dim)
        self.narrow = nn.Linear(options.inner_dim, width)
        self.output_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(options.dropout)

    def forward(self, rows: Tensor, sequences: Sequences) -> Tensor:
        query, key, value = (
            sequences.pad(layer(rows)).unflatten(2, (self.heads, -1)).permute(1, 2, 0, 3)
            for layer in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(
            query, key, value, sequences.filled[:, None, None], _WEIGHT_DROPOUT * self.training
        )
        attended = sequences.unpad(attended.permute(2, 0, 1, 3).flatten(2))
        rows = self.attention_norm(rows + self.dropout(self.merge(attended)))
        return self.output_norm(rows + self.dropout(self.narrow(self.widen(rows).relu_())))

    def _projection(self, width: int, per_head: int) -> nn.Linear:
        layer = nn.Linear(width, self.heads * per_head)
        nn.init.normal_(layer.weight, std=math.sqrt(2 / (width + per_head)))
        return layer


class AttentionEncoder(nn.Module):
    """Post-norm attention layers. They have no positional code, so object order plays no part."""

    def __init__(self, inputs: int, layers: int, options: AttentionOptions) -> None:
        super().__init__()
        self.from_input = nn.Linear(inputs, options.hidden_dim)
        self.layers = nn.ModuleList(_AttentionLayer(options) for _ in range(layers))

    def forward(self, parts: list[Tensor], sequences: Sequences) -> Tensor:
        rows = self.from_input(torch.cat(parts, 1))
        for layer in self.layers:
            rows = layer(rows, sequences)
        return rows
