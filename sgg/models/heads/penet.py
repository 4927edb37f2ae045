"""PE-Net (Zheng et al., 2023): each pair is matched with a prototype of each predicate."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sgg.models.contexts.base import POSITION_WIDTH, normed_position
from sgg.models.features.geometry import box_code
from sgg.models.features.words import WordEmbedding
from sgg.models.layers.common import PerClassLinear, Share, Width
from sgg.models.layers.prototypes import MLP, PrototypeEncoding, PrototypeNetwork
from sgg.models.outputs import Objects
from sgg.models.relation.head import HEADS, Feature, HeadSetup, Pairs, PairScores, RelationHead
from sgg.structures.vocabulary import BACKGROUND


@dataclass(frozen=True)
class PENetOptions:
    width: Width | None = None  # by default half of MLP_HEAD_DIM, as in the paper
    embed_dim: Width = 300
    dropout: Share = 0.2


class _Labeller(nn.Module):
    """A classifier that refines the detector's label of each object, from that object alone."""

    def __init__(self, setup: HeadSetup, embed_dim: int, hidden: int) -> None:
        super().__init__()
        self.words = WordEmbedding((BACKGROUND, *setup.vocabulary.objects), embed_dim)
        self.position = normed_position()
        self.narrow = nn.Linear(setup.feature_dim + embed_dim + POSITION_WIDTH, hidden)
        self.classify = PerClassLinear(hidden, setup.vocabulary.num_classes, "objects")

    def forward(self, objects: Objects, appearance: Tensor) -> Tensor:
        codes = [appearance, self.words.of_objects(objects), self.position(box_code(objects))]
        return self.classify(self.narrow(torch.cat(codes, 1)))


@HEADS.register("PENetPredictor")
class PENetHead(RelationHead[PrototypeEncoding]):
    """The PE-Net head."""

    Options = PENetOptions
    features = Feature.APPEARANCE | Feature.UNION
    exportable = True

    def __init__(self, setup: HeadSetup, options: PENetOptions) -> None:
        super().__init__(setup, options)
        width = options.width or max(setup.feature_dim // 2, 1)
        self.labeller = _Labeller(setup, options.embed_dim, hidden=min(width, 512))
        self.labeller.requires_grad_(not setup.protocol.gives_labels)
        self.narrow_union = MLP(setup.feature_dim, width, width)
        self.network = PrototypeNetwork(setup, width, options.embed_dim, options.dropout)

    def encode(self, objects: Objects, appearance: Tensor | None) -> PrototypeEncoding:
        logits, labels = None, objects.labels
        if labels is None:
            logits = self.labeller(objects, appearance)
            labels = objects.decide_labels(logits, self.setup.late_nms_threshold)
        roles = self.network.roles(labels, appearance)
        return PrototypeEncoding(logits, roles, self.network.prototypes())

    def forward(self, objects: Objects, encoding: PrototypeEncoding, pairs: Pairs) -> PairScores:
        first, second = (encoding.roles[end].index_select(0, pairs.rows[:, end]) for end in (0, 1))
        fused = (first + second).relu() - (first - second).square()
        union = self.narrow_union(pairs.union)
        return self.network(fused, union, encoding.prototypes, pairs.targets)
