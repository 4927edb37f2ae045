"""Iterative message passing (Xu et al., 2017): GRUs on objects and pairs that inform each other."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.layers.common import PerClassLinear, Width, linear_terms, uniform_init, widening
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

_ROUNDS = 3


@dataclass(frozen=True)
class IMPOptions:
    hidden_dim: Width = 512  # as in the original, CONTEXT_HIDDEN_DIM does not set it
    pair_dim: Width = 4096


@dataclass(frozen=True, eq=False)
class _Nodes(Encoding):
    states: Tensor


class _GRU(nn.GRUCell):
    """A GRU cell in two steps, so that an input which many rows share is projected once."""

    def project(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight_ih)

    def step(self, projected: Tensor, state: Tensor | None = None) -> Tensor:
        """Return the next state. No `state` stands for zeros."""
        held = self.bias_hh if state is None else linear(state, self.weight_hh, self.bias_hh)
        reset, update, content = (projected + self.bias_ih).chunk(3, dim=-1)
        held_reset, held_update, held_content = held.chunk(3, dim=-1)
        fresh = (content + (reset + held_reset).sigmoid() * held_content).tanh()
        update = (update + held_update).sigmoid()
        return (1 - update) * fresh + (0 if state is None else update * state)


@HEADS.register("IMPPredictor")
class IMPHead(RelationHead[_Nodes]):
    """The iterative message passing head."""

    Options = IMPOptions
    features = Feature.APPEARANCE | Feature.UNION
    pairs_interact = True
    exportable = True
    feature_lr_factor = 0.1

    def __init__(self, setup: HeadSetup, options: IMPOptions) -> None:
        super().__init__(setup, options)
        width, names = options.hidden_dim, setup.vocabulary
        self.widen_union = widening(setup.feature_dim, options.pair_dim)
        self.to_nodes = uniform_init(nn.Linear(setup.feature_dim, width))
        self.to_edges = uniform_init(nn.Linear(options.pair_dim, width))
        self.node_cell, self.edge_cell = _GRU(width, width), _GRU(width, width)
        # Gates on [node; edge], one for the subject and one for the object.
        self.from_ends = nn.ModuleList(nn.Linear(2 * width, 1) for _ in range(2))
        self.to_ends = nn.ModuleList(nn.Linear(2 * width, 1) for _ in range(2))
        self.classify_edges = uniform_init(
            PerClassLinear(width, names.num_predicates, "predicates")
        )
        self.classify_nodes = uniform_init(PerClassLinear(width, names.num_classes, "objects"))
        self.classify_nodes.requires_grad_(not setup.protocol.gives_labels)

    def encode(self, objects: Objects, appearance: Tensor | None) -> _Nodes:
        return _Nodes(None, self.node_cell.step(self.node_cell.project(self.to_nodes(appearance))))

    def forward(self, objects: Objects, encoding: _Nodes, pairs: Pairs) -> PairScores:
        assert pairs.union is not None
        nodes, ends = encoding.states, pairs.rows.unbind(1)
        edges = self.to_edges(self.widen_union(pairs.union)).relu_()
        edges = self.edge_cell.step(self.edge_cell.project(edges))
        for _ in range(_ROUNDS):
            projected = self.edge_cell.project(nodes)
            for_edges, for_nodes = edges.new_zeros(()), torch.zeros_like(nodes)
            for end, inward, outward in zip(ends, self.from_ends, self.to_ends, strict=True):
                message = _gate(inward, nodes, end, edges) * F.embedding(end, projected)
                for_edges = for_edges + message
                for_nodes = for_nodes.index_add(0, end, _gate(outward, nodes, end, edges) * edges)
            edges = self.edge_cell.step(for_edges, edges)
            nodes = self.node_cell.step(self.node_cell.project(for_nodes), nodes)
        object_logits = self.classify_nodes(nodes) if objects.labels is None else None
        return PairScores(self.classify_edges(edges), features=edges, object_logits=object_logits)


def _gate(layer: nn.Module, nodes: Tensor, end: Tensor, edges: Tensor) -> Tensor:
    assert isinstance(layer, nn.Linear)
    of_nodes, of_edges = linear_terms(layer, nodes, edges)
    return (F.embedding(end, of_nodes) + of_edges).sigmoid()
