"""The frequency baseline (Zellers et al., 2018): predicates guessed from the two labels alone."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sgg.models.features.frequency import FrequencyBias
from sgg.models.outputs import Objects
from sgg.models.relation.head import HEADS, Encoding, HeadSetup, Pairs, PairScores, RelationHead


@dataclass(frozen=True, eq=False)
class _Labels(Encoding):
    labels: Tensor


@HEADS.register("FrequencyPredictor")
class FrequencyHead(RelationHead[_Labels]):
    """A head whose table is computed from the training set. It has no trainable parameters."""

    exportable = True

    def __init__(self, setup: HeadSetup, options: Any) -> None:
        super().__init__(setup, options)
        vocabulary = setup.vocabulary
        self.frequency_bias = FrequencyBias(vocabulary.num_classes, vocabulary.num_predicates)
        self.requires_grad_(False)

    def encode(self, objects: Objects, appearance: Tensor | None) -> _Labels:
        return _Labels(None, objects.best_labels(self.setup.late_nms_threshold))

    def forward(self, objects: Objects, encoding: _Labels, pairs: Pairs) -> PairScores:
        return PairScores(self.frequency_bias(encoding.labels, pairs.rows))
