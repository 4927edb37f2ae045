"""The Transformer head of Scene-Graph-Benchmark.pytorch: MOTIFS with attention for its LSTMs."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sgg.models.contexts.attention import AttentionEncoder, AttentionOptions
from sgg.models.contexts.base import POSITION_WIDTH, Context, ObjectContext, dropped_position
from sgg.models.contexts.sequences import Sequences
from sgg.models.features.geometry import box_code
from sgg.models.heads.contextual import ContextEncoding, ContextualHead, PairOptions
from sgg.models.layers.common import PairLinear, PerClassLinear, Width, linear_terms, xavier_init
from sgg.models.outputs import Objects
from sgg.models.relation.head import HEADS, HeadSetup, Pairs, PairScores


@dataclass(frozen=True)
class TransformerOptions(PairOptions, AttentionOptions):
    embed_dim: Width = 200
    object_layers: Width = 4
    edge_layers: Width = 2


class _TransformerContext(ObjectContext):
    def __init__(self, setup: HeadSetup, options: TransformerOptions) -> None:
        super().__init__(setup, options.embed_dim)
        width, hidden = setup.feature_dim + options.embed_dim, options.hidden_dim
        self.position = dropped_position()
        self.object_encoder = AttentionEncoder(
            width + POSITION_WIDTH, options.object_layers, options
        )
        self.classify = PerClassLinear(hidden, len(self.classes), "objects")
        self.classify.requires_grad_(not setup.protocol.gives_labels)
        self.edge_encoder = AttentionEncoder(width + hidden, options.edge_layers, options)

    def forward(self, objects: Objects, appearance: Tensor) -> Context:
        sequences, words = Sequences(objects), self.embed_input.of_objects(objects)
        inputs = [appearance, words, self.position(box_code(objects))]
        encoded = self.object_encoder(inputs, sequences)
        logits, labels = None, objects.labels
        if labels is None:
            logits = self.classify(encoded).float()
            labels = objects.decide_labels(logits, self.nms_threshold)
        edges = self.edge_encoder([appearance, encoded, self.embed_label(labels)], sequences)
        return Context(logits, labels, edges)


@dataclass(frozen=True, eq=False)
class _TransformerEncoding(ContextEncoding):
    context_logits: Tensor  # (2, N, K) terms of the branch that does not see the union


@HEADS.register("TransformerPredictor")
class TransformerHead(ContextualHead):
    """The Transformer head, which adds a classifier of the context alone."""

    Options = TransformerOptions
    exportable = True

    def __init__(self, setup: HeadSetup, options: TransformerOptions) -> None:
        super().__init__(setup, options, _TransformerContext(setup, options))
        self.classify_context = xavier_init(
            PerClassLinear(2 * options.hidden_dim, setup.vocabulary.num_predicates, "predicates")
        )

    def encode(self, objects: Objects, appearance: Tensor | None) -> _TransformerEncoding:
        context = self.context(objects, appearance)
        roles = self.pair_context.roles(context.edges)
        terms = torch.stack(linear_terms(self.classify_context, *roles.chunk(2, dim=1)))
        ends = self.pair_context.combine.ends(roles)
        return _TransformerEncoding(context.logits, context, ends, terms)

    def forward(self, objects: Objects, encoding: ContextEncoding, pairs: Pairs) -> PairScores:
        assert isinstance(encoding, _TransformerEncoding)
        scores = super().forward(objects, encoding, pairs)
        context_logits = PairLinear.join(encoding.context_logits, pairs.rows)
        return replace(scores, logits=scores.logits + context_logits)
