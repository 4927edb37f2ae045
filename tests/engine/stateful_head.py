"""A plug-in head with torch's batch norm, running statistics of its own, and a constant."""

import torch
from torch import nn

from sgg.plugins import (
    HEADS,
    PAIR_CODE_WIDTH,
    Encoding,
    Feature,
    PairScores,
    RelationHead,
    pair_code,
)


@HEADS.register("StatefulHead")
class StatefulHead(RelationHead):
    features = Feature.UNION

    def __init__(self, setup, options):
        super().__init__(setup, options)
        self.norm = nn.BatchNorm1d(setup.feature_dim)
        self.classify = nn.Linear(
            setup.feature_dim + PAIR_CODE_WIDTH, setup.vocabulary.num_predicates
        )
        self.register_buffer("average", torch.zeros(1, setup.feature_dim))
        self.register_buffer("pairs_seen", torch.tensor(0))
        self.register_buffer("constant", torch.tensor([0.1, -torch.inf]))

    def encode(self, objects, appearance):
        return Encoding(None)

    def forward(self, objects, encoding, pairs):
        if self.training:
            self.average = self.average.lerp(pairs.union.detach().mean(0), 0.1)  # a new tensor
            self.pairs_seen.data += len(pairs.rows)
        rows = torch.cat([self.norm(pairs.union), pair_code(objects, pairs.rows)], 1)
        return PairScores(self.classify(rows))
