"""What all contexts share: their inputs, their outputs, and the context of a pair."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from torch import Tensor, nn

from sgg.models.features.geometry import BOX_CODE_WIDTH
from sgg.models.features.words import WordEmbedding
from sgg.models.layers.common import PairLinear, normal_init, xavier_init
from sgg.models.layers.norms import BatchNorm
from sgg.models.outputs import Objects
from sgg.models.relation.head import HeadSetup, Pairs
from sgg.structures.vocabulary import BACKGROUND

POSITION_WIDTH = 128


@dataclass(frozen=True, eq=False)
class Context:
    """The output of an `ObjectContext` for N objects."""

    logits: Tensor | None  # (N, C); None where labels are given
    labels: Tensor  # (N,) the labels that the edge context was told
    edges: Tensor  # (N, hidden) what each object brings to its pairs
    attribute_logits: Tensor | None = field(default=None, kw_only=True)  # (N, A)


class ObjectContext(nn.Module, ABC):
    """Base of the contexts, which classify the objects and encode each for its pairs."""

    def __init__(self, setup: HeadSetup, embed_dim: int) -> None:
        super().__init__()
        self.classes = (BACKGROUND, *setup.vocabulary.objects)
        self.nms_threshold = setup.late_nms_threshold
        self.embed_input = WordEmbedding(self.classes, embed_dim)
        self.embed_label = WordEmbedding(self.classes, embed_dim)

    @abstractmethod
    def forward(self, objects: Objects, appearance: Tensor) -> Context: ...

    def losses(self, context: Context, pairs: Pairs) -> dict[str, Tensor]:
        return {}


def normed_position() -> nn.Module:
    """Return an embedding of `box_code`."""
    return nn.Sequential(
        nn.Linear(BOX_CODE_WIDTH, 32),
        BatchNorm(32, momentum=0.001),
        nn.Linear(32, POSITION_WIDTH),
        nn.ReLU(),
    )


def dropped_position() -> nn.Module:
    """Return an embedding of `box_code` with dropout in place of the norm."""
    return nn.Sequential(
        *(nn.Linear(BOX_CODE_WIDTH, 32), nn.ReLU(), nn.Dropout(0.1)),
        *(nn.Linear(32, POSITION_WIDTH), nn.ReLU(), nn.Dropout(0.1)),
    )


class PairContext(nn.Module):
    """Two linear layers from objects' contexts to pairs'. `rectified` puts a ReLU between them."""

    def __init__(self, hidden: int, width: int, rectified: bool = False) -> None:
        super().__init__()
        self.rectified = rectified
        self.roles = normal_init(nn.Linear(hidden, 2 * hidden), std=10 / math.sqrt(hidden))
        self.combine = xavier_init(PairLinear(2 * hidden, width))

    def forward(self, edges: Tensor) -> Tensor:
        """Return the (2, N, width) terms that `PairLinear.join` adds up for each pair."""
        roles = self.roles(edges)
        return self.combine.ends(roles.relu_() if self.rectified else roles)
