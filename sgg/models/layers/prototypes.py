"""The layers that PE-Net and REACT share: pairs and predicates meet in one space."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.features.words import WordEmbedding
from sgg.models.relation.head import Encoding, HeadSetup, PairScores
from sgg.structures.vocabulary import BACKGROUND

_FIRST_TEMPERATURE = 0.07
_PROTOTYPE_SPACING = 7.0  # squared
_PAIR_MARGIN = 1.0
_NEGATIVES = 10


@dataclass(frozen=True, eq=False)
class PrototypeEncoding(Encoding):
    roles: Tensor  # (2, N, any) each object as a subject, then as an object
    prototypes: Tensor  # (K, 2 × width)


class MLP(nn.Module):
    """Two linear layers, with a ReLU and dropout between them."""

    def __init__(self, inputs: int, hidden: int, outputs: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, hidden)
        self.dropout = nn.Dropout(dropout)
        self.second = nn.Linear(hidden, outputs)

    def forward(self, rows: Tensor) -> Tensor:
        return self.second(self.dropout(self.first(rows).relu_()))


class _Refiner(nn.Module):
    """Gated fusion of visual features into a word embedding, followed by a residual layer."""

    def __init__(self, width: int, dropout: float, *, gated: bool, sign: int = 1) -> None:
        super().__init__()
        self.gate = nn.Linear(2 * width, width) if gated else None
        self.sign = sign
        self.residual = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width)

    def forward(self, meaning: Tensor, seen: Tensor | None) -> Tensor:
        if self.gate is not None and seen is not None:
            share = self.gate(torch.cat([meaning, seen], 1)).sigmoid()
            meaning = meaning + self.sign * share * seen
        return self.norm(meaning + self.dropout(self.residual(meaning).relu_()))


class PrototypeNetwork(nn.Module):
    """The layers of PE-Net and REACT that match a pair with each predicate's prototype."""

    def __init__(
        self,
        setup: HeadSetup,
        width: int,
        embed_dim: int,
        dropout: float,
        *,
        sees_objects: bool = True,
        sees_pairs: bool = True,
    ) -> None:
        super().__init__()
        names = setup.vocabulary
        self.object_words = WordEmbedding((BACKGROUND, *names.objects), embed_dim)
        self.predicate_words = WordEmbedding(
            (BACKGROUND, *names.predicates), embed_dim, "predicates"
        )
        self.lift_subject, self.lift_object, self.lift_predicate = (
            MLP(embed_dim, math.ceil(width / 2), width) for _ in range(3)
        )
        self.views = nn.Linear(setup.feature_dim, 2 * width) if sees_objects else None
        self.translate = (
            MLP(width, 2 * width, width, dropout) if sees_objects or sees_pairs else nn.Identity()
        )
        self.refine_subject = _Refiner(width, dropout, gated=sees_objects)
        self.refine_object = _Refiner(width, dropout, gated=sees_objects)
        self.refine_pair = _Refiner(width, dropout, gated=sees_pairs, sign=-1)
        self.project = nn.Sequential(nn.ReLU(), nn.Dropout(dropout), MLP(width, width, 2 * width))
        self.log_scale = nn.Parameter(torch.tensor(-math.log(_FIRST_TEMPERATURE)))

    def roles(self, labels: Tensor, appearance: Tensor | None) -> Tensor:
        """Return (2, N, width). Neither role depends on a partner, so neither is made per pair."""
        as_subject = as_object = None
        if self.views is not None:
            as_object, as_subject = map(self.translate, self.views(appearance).chunk(2, dim=1))
        words = self.object_words(labels)
        subjects = self.refine_subject(self.lift_subject(words), as_subject)
        return torch.stack([subjects, self.refine_object(self.lift_object(words), as_object)])

    def prototypes(self) -> Tensor:
        return self.project(self.lift_predicate(self.predicate_words.weight))

    def forward(
        self, fused: Tensor, seen: Tensor | None, prototypes: Tensor, targets: Tensor | None
    ) -> PairScores:
        """Score (M, width) pairs, of which `seen` is the (M, width) appearance or layout."""
        seen = None if seen is None else self.translate(seen)
        pairs, prototypes = self.project(self.refine_pair(fused, seen)).float(), prototypes.float()
        # Distances come from differences of squares, which half precision would lose.
        with torch.autocast(pairs.device.type, enabled=False):
            logits = self.log_scale.exp() * F.linear(F.normalize(pairs), F.normalize(prototypes))
            losses = {} if targets is None else prototype_losses(pairs, prototypes, targets)
        return PairScores(logits, losses, features=pairs)


def prototype_losses(pairs: Tensor, prototypes: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return the losses that keep prototypes apart, and each pair nearest to its own."""
    count, directions = len(prototypes), F.normalize(prototypes)
    similarity = F.linear(directions, directions.detach()).norm(dim=1).sum() / count**2

    itself = torch.eye(count, dtype=torch.bool, device=prototypes.device)
    gaps = _squared_distances(prototypes, prototypes.detach()).masked_fill(itself, math.inf)
    spacing = (_PROTOTYPE_SPACING - gaps.amin(1)).relu().mean()

    distances, is_own = _squared_distances(pairs, prototypes), itself[targets]
    others = distances.masked_fill(is_own, math.inf).topk(min(_NEGATIVES, count - 1), largest=False)
    excess = _PAIR_MARGIN + (distances * is_own).sum(1) - others.values.mean(1)
    margin = excess.relu().sum() / max(len(pairs), 1)
    return {"loss_similarity": similarity, "loss_spacing": spacing, "loss_margin": margin}


def _squared_distances(first: Tensor, second: Tensor) -> Tensor:
    lengths = first.square().sum(1)[:, None] + second.square().sum(1)
    return lengths - 2 * F.linear(first, second)
