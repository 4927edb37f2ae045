"""A relation head: `--plugin examples/product_head.py`, with the PREDICTOR ProductHead."""

from dataclasses import dataclass

from torch import Tensor, nn

from sgg import plugins
from sgg.plugins import Encoding, Feature, HeadSetup, Objects, Pairs, PairScores, PerClassLinear


@dataclass(frozen=True, eq=False)
class Roles(Encoding):
    as_subject: Tensor  # (N, width)
    as_object: Tensor


@plugins.HEADS.register("ProductHead")
class ProductHead(plugins.RelationHead[Roles]):
    """Scores a pair from the product of its two ends, and the look of the box around both."""

    @dataclass(frozen=True)
    class Options:
        width: int = 128  # MODEL.ROI_RELATION_HEAD.OPTIONS.width

    features = Feature.APPEARANCE | Feature.UNION  # only these are computed
    exportable = True  # `sgg export` takes it, and `check_head` tests that

    def __init__(self, setup: HeadSetup, options: Options) -> None:
        super().__init__(setup, options)
        self.roles = nn.Linear(setup.feature_dim, 2 * options.width)
        self.union = nn.Linear(setup.feature_dim, options.width)
        # Unlike those of nn.Linear, its rows follow their names in fine-tuning.
        self.classify = PerClassLinear(options.width, setup.vocabulary.num_predicates, "predicates")

    def encode(self, objects: Objects, appearance: Tensor | None) -> Roles:
        """Runs once for all objects. With no object logits, their labels are the detector's."""
        return Roles(None, *self.roles(appearance).chunk(2, dim=1))

    def forward(self, objects: Objects, encoding: Roles, pairs: Pairs) -> PairScores:
        """Runs for some of the pairs at a time. Logit 0 is "no relation"."""
        first, second = pairs.rows.unbind(dim=1)
        product = encoding.as_subject[first] * encoding.as_object[second]
        return PairScores(self.classify((product + self.union(pairs.union)).relu()))
