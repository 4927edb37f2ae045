"""What MOTIFS, VCTree and the Transformer do with their context."""

from dataclasses import dataclass

from torch import Tensor, nn

from sgg.models.contexts.base import Context, ObjectContext, PairContext
from sgg.models.features.frequency import FrequencyBias
from sgg.models.layers.common import PairLinear, PerClassLinear, Width, widening, xavier_init
from sgg.models.outputs import Objects
from sgg.models.relation.head import Encoding, Feature, HeadSetup, Pairs, PairScores, RelationHead


@dataclass(frozen=True)
class PairOptions:
    hidden_dim: Width = 512
    pair_dim: Width = 4096
    use_vision: bool = True
    use_frequency: bool = True


@dataclass(frozen=True, eq=False)
class ContextEncoding(Encoding):
    context: Context
    ends: Tensor


class ContextualHead(RelationHead[ContextEncoding]):
    """Base of the heads that classify context times union appearance, plus a frequency term."""

    options: PairOptions
    features = Feature.APPEARANCE | Feature.UNION
    rectified = False  # see `PairContext`

    def __init__(self, setup: HeadSetup, options: PairOptions, context: ObjectContext) -> None:
        super().__init__(setup, options)
        classes, predicates = setup.vocabulary.num_classes, setup.vocabulary.num_predicates
        self.context = context
        self.pair_context = PairContext(options.hidden_dim, options.pair_dim, self.rectified)
        self.widen_union: nn.Module = widening(setup.feature_dim, options.pair_dim)
        self.widen_union.requires_grad_(options.use_vision)
        self.classify = xavier_init(PerClassLinear(options.pair_dim, predicates, "predicates"))
        self.frequency_bias = FrequencyBias(classes, predicates) if options.use_frequency else None

    def needs(self, training: bool) -> Feature:
        return self.features if self.options.use_vision else self.features & ~Feature.UNION

    def encode(self, objects: Objects, appearance: Tensor | None) -> ContextEncoding:
        context = self.context(objects, appearance)
        ends = self.pair_context(context.edges)
        return ContextEncoding(
            context.logits, context, ends, attribute_logits=context.attribute_logits
        )

    def forward(self, objects: Objects, encoding: ContextEncoding, pairs: Pairs) -> PairScores:
        joint = PairLinear.join(encoding.ends, pairs.rows)
        if pairs.union is not None:
            joint = joint * self.widen_union(pairs.union)
        logits = self.classify(joint)
        if self.frequency_bias is not None:
            logits = logits + self.frequency_bias(encoding.context.labels, pairs.rows)
        return PairScores(logits, self.context.losses(encoding.context, pairs), joint)
