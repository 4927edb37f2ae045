"""A relation head plug-in."""

from dataclasses import dataclass

from torch import Tensor, nn

from sgg.plugins import (
    HEADS,
    PAIR_CODE_WIDTH,
    Encoding,
    Feature,
    FrequencyBias,
    PairScores,
    RelationHead,
    pair_code,
)


@dataclass(frozen=True, eq=False)
class Ends(Encoding):
    labels: Tensor
    embeddings: Tensor


@HEADS.register("ReleaseHead")
class ReleaseHead(RelationHead):
    @dataclass(frozen=True)
    class Options:
        width: int = 64

    features = Feature.APPEARANCE | Feature.UNION

    def __init__(self, setup, options):
        super().__init__(setup, options)
        vocabulary = setup.vocabulary
        self.embed = nn.Linear(setup.feature_dim, options.width)
        self.union = nn.Linear(setup.feature_dim, options.width)
        self.geometry = nn.Linear(PAIR_CODE_WIDTH, options.width)
        self.classify = nn.Linear(options.width, vocabulary.num_predicates)
        self.prior = FrequencyBias(vocabulary.num_classes, vocabulary.num_predicates)

    def encode(self, objects, appearance):
        labels = objects.best_labels(self.setup.late_nms_threshold)
        return Ends(None, labels, self.embed(appearance))

    def forward(self, objects, encoding, pairs):
        ends = encoding.embeddings[pairs.rows[:, 0]] - encoding.embeddings[pairs.rows[:, 1]]
        hidden = ends + self.union(pairs.union) + self.geometry(pair_code(objects, pairs.rows))
        return PairScores(self.classify(hidden.relu()) + self.prior(encoding.labels, pairs.rows))
