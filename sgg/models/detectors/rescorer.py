"""A small network that turns OWL-ViT's raw logits into calibrated detection scores.

Raw scores are low, and uneven from name to name. The rescorer estimates whether a person who
labelled the photo would have put a box with this name here, and no better box of it exists.
"""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.detectors.owl_vit import Tokens

_TOKENS = 160  # of a photo that are rescored
_NAMES = 5  # of each token
_PRIOR = 0.35  # the weight of a name's log frequency in choosing those
_FEATURES = 30


@dataclass(frozen=True, eq=False)
class Names:
    """Q names to look for."""

    queries: Tensor  # (Q, D) unit text embeddings
    frequency: Tensor  # (Q,) the log of a name's objects per training image
    relatedness: Tensor  # (Q,) the log of its relations per object


@dataclass(frozen=True, eq=False)
class Overlaps:
    """How K boxes overlap. The diagonals are 0."""

    iou: Tensor  # (K, K)
    inside: Tensor  # (K, K) the share of the row's box that lies in the column's

    @classmethod
    def of(cls, boxes: Tensor) -> Self:
        low = torch.maximum(boxes[:, None, :2], boxes[:, :2])
        high = torch.minimum(boxes[:, None, 2:], boxes[:, 2:])
        rows = torch.arange(boxes.shape[0], device=boxes.device)
        shared = (high - low).clamp(min=0).prod(2) * (rows[:, None] != rows)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1) + 1e-8
        return cls(shared / (areas[:, None] + areas - shared), shared / areas[:, None])


@dataclass(frozen=True, eq=False)
class Candidates:
    """The likeliest K tokens of a photo, each with its likeliest C names."""

    tokens: Tokens
    names: Tensor  # (K, C) rows of `Names`
    logits: Tensor  # (K, C) rescored
    overlaps: Overlaps


class Rescorer(nn.Module):
    """Adds a learned residual to each candidate's logit. No weight belongs to any one name.

    A candidate is also compared with `references`, the commonest names of the first training set.
    So a horse is not called a dog just because "horse" is not among the names that are asked for.
    """

    references: Tensor
    reference_frequency: Tensor

    def __init__(self, width: int, references: int, hidden: int, rank: int, dropout: float) -> None:
        super().__init__()
        self._dropout = dropout
        self.register_buffer("references", torch.zeros(references, width, dtype=torch.float16))
        self.register_buffer("reference_frequency", torch.zeros(references))
        self.from_features = nn.Linear(_FEATURES, hidden)
        self.from_token = nn.Linear(width, rank)
        self.from_name = nn.Linear(width, rank)
        self.from_both = nn.Linear(3 * rank, hidden)
        self.mlp = nn.Sequential(nn.GELU(), nn.Linear(hidden, hidden), nn.GELU())
        self.residual = nn.Linear(hidden, 1)
        nn.init.zeros_(self.residual.weight)

    @torch.no_grad()
    def start_from(self, names: Names) -> None:
        """Take the commonest `names` as the references, repeating them if there are too few."""
        order = names.frequency.argsort(descending=True, stable=True)
        rows = order[torch.arange(len(self.references)) % len(order)]
        self.references.copy_(names.queries[rows])
        self.reference_frequency.copy_(names.frequency[rows])

    def forward(self, tokens: Tokens, names: Names, also: Tensor | None = None) -> Candidates:
        """Rescore the photo's likeliest tokens, and those that the (T,) mask `also` marks."""
        with torch.no_grad():
            logits = tokens.logits(names.queries)
            ranking = (logits + _PRIOR * names.frequency).amax(1)
            if also is None:
                kept = ranking.topk(min(_TOKENS, len(ranking))).indices
            else:
                others = ranking.masked_fill(also, -torch.inf).topk(min(_TOKENS, len(ranking)))
                kept = also.scatter(0, others.indices, True).nonzero()[:, 0]
                if torch.compiler.is_compiling():  # which cannot tell that there are any
                    torch._check(kept.shape[0] >= len(others.indices))
            tokens, overlaps = tokens[kept], Overlaps.of(tokens.boxes[kept])
            chosen, features = self._features(tokens, logits[kept], names, overlaps)

        queries = F.embedding(chosen, names.queries)
        # Computed again, so that a gradient reaches the queries.
        raw = ((queries @ tokens.embeddings[..., None])[..., 0] + tokens.shifts) * tokens.scales
        token = self.from_token(self._dropped(20 * tokens.embeddings))
        centred = queries.detach() - self.references.float().mean(0)
        name = self.from_name(self._dropped(30 * centred))
        both = torch.cat([token[:, None].expand_as(name), name, token[:, None] * name], 2)
        hidden = self.mlp(self.from_features(features) + 0.3 * self.from_both(both))
        return Candidates(tokens, chosen, raw + self.residual(hidden)[..., 0], overlaps)

    def _features(
        self, tokens: Tokens, logits: Tensor, names: Names, overlaps: Overlaps
    ) -> tuple[Tensor, Tensor]:
        """Return (K, C) names and their (K, C, F) features, each scaled to about unit spread."""
        weighted = logits + _PRIOR * names.frequency
        weighted_own, chosen = weighted.topk(min(_NAMES, logits.shape[1]), dim=1)
        own = logits.gather(1, chosen)
        references = self.references.float()
        rivals = tokens.logits(references)
        best, best_reference = rivals.max(1)
        weighted_best = (rivals + _PRIOR * self.reference_frequency).amax(1)

        # Against the other tokens under the same name, as (K, C, K).
        same_name = logits.t()[chosen]
        beats, scores = (same_name > own[..., None]).float(), same_name.sigmoid()
        iou, inside, around = (
            each[:, None] for each in (overlaps.iou, overlaps.inside, overlaps.inside.t())
        )
        of_candidate = [
            own + 4,
            own - best[:, None] + 1,
            weighted_own - weighted_own[:, :1],
            weighted_own - weighted_best[:, None],
            weighted_own - weighted.logsumexp(1, keepdim=True) + 1,
            own - same_name.amax(2) + 1,
            beats.sum(2).log1p(),
            3 * (beats * iou).amax(2),
            2 * (beats * inside).amax(2),
            2 * (beats * around).amax(2),
            *(((scores * each).sum(2) + 1e-3).log() / 2 + 2 for each in (iou, around)),
            (scores.sum(2) + 1e-3).log() / 2,
            5 * (names.queries[chosen] @ references[best_reference, :, None])[..., 0] - 4,
            names.frequency[chosen] / 2 + 2,
            names.relatedness[chosen],
        ]

        boxes, with_better = tokens.boxes, overlaps.iou * (best > best[:, None])
        likeness = (tokens.embeddings @ tokens.embeddings.t()).clamp(min=0) ** 4
        of_token = [
            best + 3,
            weighted_best + 4,
            rivals.logsumexp(1) - best,
            best - best.max() + 2,
            5 * tokens.shifts[:, 0],
            tokens.scales[:, 0].log() - 3,
            *((boxes[:, 2:] - boxes[:, :2] + 1e-3).log() + 2).t(),
            2 * (boxes[:, 1] + boxes[:, 3] - 1),
            2 * (boxes[:, 0] + boxes[:, 2] - 1).abs(),
            (torch.minimum(boxes[:, :2], 1 - boxes[:, 2:]).amin(1) + 0.01).log() / 2 + 1,
            3 * with_better.amax(1),
            3 * (with_better * likeness).amax(1),
            (overlaps.iou > 0.5).sum(1).float().log1p(),
        ]
        columns = [*of_candidate, *(column[:, None].expand_as(own) for column in of_token)]
        return chosen, torch.stack(columns, 2)

    def _dropped(self, vectors: Tensor) -> Tensor:
        """One mask for a whole photo, since its tokens are near copies of one another."""
        mask = F.dropout(vectors.new_ones(vectors.shape[-1]), self._dropout, self.training)
        return vectors * mask
