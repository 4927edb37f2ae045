"""VCTree (Tang et al., 2019)."""

from dataclasses import dataclass

from sgg.models.contexts.vctree import TreeOptions, VCTreeContext
from sgg.models.heads.contextual import ContextualHead, PairOptions
from sgg.models.relation.head import HEADS, Feature, HeadSetup


@dataclass(frozen=True)
class VCTreeOptions(PairOptions, TreeOptions):
    pass


@HEADS.register("VCTreePredictor")
class VCTreeHead(ContextualHead):
    """The VCTree head."""

    Options = VCTreeOptions
    features = ContextualHead.features | Feature.RELATED
    rectified = True

    def __init__(self, setup: HeadSetup, options: VCTreeOptions) -> None:
        super().__init__(setup, options, VCTreeContext(setup, options))
