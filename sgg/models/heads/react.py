"""REACT (Neau et al., 2024): PE-Net made small. It trusts the detector and pools no union box."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sgg.models.features.pooling import BlockMLP
from sgg.models.features.union import MaskLayout
from sgg.models.layers.common import PairLinear, Share, Width
from sgg.models.layers.prototypes import PrototypeEncoding, PrototypeNetwork
from sgg.models.outputs import Objects
from sgg.models.relation.head import HEADS, Feature, HeadSetup, Pairs, PairScores, RelationHead

_LAYOUT_RESOLUTION = 7


@dataclass(frozen=True)
class ReactOptions:
    width: Width | None = None  # by default MLP_HEAD_DIM, up to the paper's 512
    embed_dim: Width = 200
    dropout: Share = 0.2
    use_vision: bool = True  # the appearance of each object
    use_layout: bool = True  # each pair's two boxes, drawn as masks


@HEADS.register("REACTPredictor")
class ReactHead(RelationHead[PrototypeEncoding]):
    """The REACT head."""

    Options = ReactOptions
    options: ReactOptions
    features = Feature.APPEARANCE
    exportable = True

    def __init__(self, setup: HeadSetup, options: ReactOptions) -> None:
        super().__init__(setup, options)
        width = options.width or min(setup.feature_dim, 512)
        self.network = PrototypeNetwork(
            setup,
            width,
            options.embed_dim,
            options.dropout,
            sees_objects=options.use_vision,
            sees_pairs=options.use_layout,
        )
        self.fuse = PairLinear(2 * width, width)
        if options.use_layout:
            channels = max(width * 3 // 8, 2)  # the paper has 192 at a width of 512
            self.masks = MaskLayout(channels, _LAYOUT_RESOLUTION)
            self.layout = BlockMLP(channels * _LAYOUT_RESOLUTION**2, width, width)

    def needs(self, training: bool) -> Feature:
        return self.features if self.options.use_vision else Feature.NONE

    def encode(self, objects: Objects, appearance: Tensor | None) -> PrototypeEncoding:
        roles = self.network.roles(objects.best_labels(self.setup.late_nms_threshold), appearance)
        ends = self.fuse.ends(torch.cat(roles.unbind(), 1))
        return PrototypeEncoding(None, ends, self.network.prototypes())

    def forward(self, objects: Objects, encoding: PrototypeEncoding, pairs: Pairs) -> PairScores:
        fused = PairLinear.join(encoding.roles, pairs.rows).relu()
        layout = self.layout(self.masks(objects, pairs.rows)) if self.options.use_layout else None
        return self.network(fused, layout, encoding.prototypes, pairs.targets)
