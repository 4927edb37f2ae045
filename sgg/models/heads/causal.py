"""The causal predictor of "Unbiased Scene Graph Generation" (Tang et al., 2020).

Its answer Y(q, f) fuses three branches: the pair's context q, a frequency term f, and the union's
appearance. An effect is the difference between two answers, where q' and f' are what mean objects
would give:

    TDE = Y(q, f) - Y(q', f)      NIE = Y(q', f) - Y(q', f')      TE = Y(q, f) - Y(q', f')
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from sgg.models.contexts.base import Context, PairContext
from sgg.models.contexts.motifs import MotifsContext
from sgg.models.contexts.vctree import TreeOptions, VCTreeContext
from sgg.models.contexts.vtranse import Translation, VTransEContext
from sgg.models.features.frequency import FrequencyBias
from sgg.models.features.geometry import PAIR_CODE_WIDTH, pair_code
from sgg.models.layers.common import (
    PairLinear,
    PerClassLinear,
    RunningMean,
    mean_cross_entropy,
    xavier_init,
)
from sgg.models.outputs import Objects
from sgg.models.relation.head import (
    HEADS,
    Encoding,
    Feature,
    HeadSetup,
    Pairs,
    PairScores,
    RelationHead,
)
from sgg.ops.cpu_fast.dense import linear
from sgg.structures.errors import CheckpointError


@dataclass(frozen=True)
class CausalOptions(TreeOptions):
    context: Literal["motifs", "vctree", "vtranse"] = "motifs"
    fusion: Literal["sum", "gate"] = "sum"
    effect: Literal["none", "TDE", "NIE", "TE"] = "none"  # at test time
    use_geometry: bool = True
    separate_layout: bool = False


@dataclass(frozen=True, eq=False)
class _World:
    """The objects as they are, or as they would be with mean features."""

    ends: Tensor
    frequency: Callable[[Tensor], Tensor]  # gives the frequency term of (M, 2) pairs


@dataclass(frozen=True, eq=False)
class _CausalEncoding(Encoding):
    context: Context
    factual: _World
    counterfactual: _World | None


@HEADS.register("CausalAnalysisPredictor")
class CausalHead(RelationHead[_CausalEncoding]):
    """The causal predictor, which at test time can rank by an effect such as TDE."""

    Options = CausalOptions
    options: CausalOptions
    features = Feature.APPEARANCE | Feature.UNION
    exportable = True
    context: MotifsContext | VCTreeContext | VTransEContext
    pair_context: PairContext | Translation

    def __init__(self, setup: HeadSetup, options: CausalOptions) -> None:
        super().__init__(setup, options)
        width, predicates = setup.feature_dim, setup.vocabulary.num_predicates
        classifier = partial(PerClassLinear, width, predicates, "predicates")
        if options.context == "vtranse":
            self.context = VTransEContext(setup, options)
            self.pair_context = Translation(options.hidden_dim, width)
            self.classify_context = classifier(bias=False)
            self.ranks_by_own_labels = True
        else:
            recurrent = VCTreeContext if options.context == "vctree" else MotifsContext
            self.context = recurrent(setup, options, keep_means=True)
            self.pair_context = PairContext(options.hidden_dim, width)
            self.classify_context = xavier_init(classifier())
        if options.context == "vctree":
            self.features |= Feature.RELATED
            self.exportable = False
        self.classify_union = xavier_init(classifier())
        self.frequency_bias = FrequencyBias(setup.vocabulary.num_classes, predicates)
        if options.fusion == "gate":
            self.gate = xavier_init(classifier())
        if options.use_geometry:
            self.geometry_mean = RunningMean(PAIR_CODE_WIDTH)
            self.geometry = nn.Sequential(
                xavier_init(nn.Linear(PAIR_CODE_WIDTH, options.hidden_dim)),
                nn.ReLU(),
                xavier_init(nn.Linear(options.hidden_dim, width)),
                nn.ReLU(inplace=True),
            )
        if options.separate_layout:
            self.layout_mean = RunningMean(width)
            self.features |= Feature.LAYOUT

    def needs(self, training: bool) -> Feature:
        cancels = not training and self.options.effect != "none" and self.options.fusion == "sum"
        return self.features & ~Feature.UNION if cancels else self.features

    def check_ready(self) -> None:
        # With given labels no decoder runs, and the original's VCTree leaves its mean at zero.
        unread = "context.decoder_mean" if self.setup.protocol.gives_labels else None
        means = [
            m for name, m in self.named_modules() if isinstance(m, RunningMean) and name != unread
        ]
        if self.options.effect != "none" and not all(m.updates and m.total.any() for m in means):
            raise CheckpointError(
                f"The effect {self.options.effect} needs the mean features of a training run, and "
                "these weights hold none. Test with the effect 'none', or train the model again."
            )

    def encode(self, objects: Objects, appearance: Tensor | None) -> _CausalEncoding:
        context = self.context(objects, appearance)
        ends = self.pair_context(context.edges)
        frequency: Callable[[Tensor], Tensor] = partial(self.frequency_bias, context.labels)
        if self.training or self.options.effect == "none":
            return _CausalEncoding(context.logits, context, _World(ends, frequency), None)

        mean_frequency, is_tde = frequency, self.options.effect == "TDE"
        cancels = is_tde and self.options.fusion == "sum"
        if context.logits is not None and not cancels:
            frequency = mean_frequency = self.frequency_bias.expected(context.logits)
            if not is_tde:
                mean_logits = self.context.counterfactual_logits(context)
                mean_frequency = self.frequency_bias.expected(mean_logits)
        mean_ends = self.pair_context(self.context.counterfactual_edges(context))
        worlds = _World(ends, frequency), _World(mean_ends, mean_frequency)
        return _CausalEncoding(context.logits, context, *worlds)

    def forward(self, objects: Objects, encoding: _CausalEncoding, pairs: Pairs) -> PairScores:
        code = pair_code(objects, pairs.rows) if self.options.use_geometry else None
        if self.training and code is not None:
            self.geometry_mean.update(code)
        if self.training and pairs.layout is not None:
            self.layout_mean.update(pairs.layout)
        context = self._context(encoding.factual, pairs.rows, code, pairs.layout)
        frequency = encoding.factual.frequency(pairs.rows)
        if encoding.counterfactual is not None:
            effect = self._effect(context, frequency, encoding.counterfactual, pairs)
            return PairScores(effect, features=context)

        branches = {
            "ctx": self.classify_context(context),
            "vis": self.classify_union(pairs.union),
            "frq": frequency,
        }
        losses = self.context.losses(encoding.context, pairs)
        if pairs.targets is not None:
            for name in branches if self.options.fusion == "sum" else ["ctx"]:
                losses[f"auxiliary_{name}"] = mean_cross_entropy(branches[name], pairs.targets)
        others = branches["vis"] + frequency
        return PairScores(self._fuse(context, branches["ctx"], others), losses, context)

    def _effect(self, context: Tensor, frequency: Tensor, mean: _World, pairs: Pairs) -> Tensor:
        mean_code = self.geometry_mean.mean if self.options.use_geometry else None
        mean_layout = self.layout_mean.mean if self.options.separate_layout else None
        mean_context = self._context(mean, pairs.rows, mean_code, mean_layout)
        if self.options.effect == "NIE":
            context = mean_context
        mean_frequency = mean.frequency(pairs.rows)  # under TDE, the factual one
        # A difference of near-equal numbers: half precision would leave little of it.
        with torch.autocast(context.device.type, enabled=False):
            context, mean_context = context.float(), mean_context.float()
            if self.options.fusion == "sum":
                direct = linear(context - mean_context, self.classify_context.weight)
                return direct + (frequency - mean_frequency)
            assert pairs.union is not None
            visual = self.classify_union(pairs.union.float())
            answer = self._fuse(context, self.classify_context(context), visual + frequency)
            mean_logits = self.classify_context(mean_context)
            return answer - self._fuse(mean_context, mean_logits, visual + mean_frequency)

    def _fuse(self, context: Tensor, context_logits: Tensor, other_logits: Tensor) -> Tensor:
        if self.options.fusion == "sum":
            return context_logits + other_logits
        return context_logits * (other_logits + self.gate(context)).sigmoid()

    def _context(
        self, world: _World, rows: Tensor, code: Tensor | None, layout: Tensor | None
    ) -> Tensor:
        context = PairLinear.join(world.ends, rows)
        if self.options.context != "vtranse":
            context = context.relu_()
        if layout is not None:
            context = context * layout
        return context if code is None else context * self.geometry(code)
