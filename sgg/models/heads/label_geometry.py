"""A small head over labels and boxes alone, which takes any label. Both shipped models use it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from sgg.io.hub import STARTER_DETECTOR, STARTER_TEXT_MODEL
from sgg.models.features.geometry import (
    ARRANGEMENT_WIDTH,
    BOX_CODE_WIDTH,
    RIVALRY_WIDTH,
    Neighbours,
    arrangement,
    box_code,
)
from sgg.models.features.words import OpenWords
from sgg.models.layers.common import PairLinear, PerClassLinear, Share, Width
from sgg.models.outputs import Objects
from sgg.models.relation.head import HEADS, Encoding, HeadSetup, Pairs, PairScores, RelationHead
from sgg.ops.boxes import sides
from sgg.structures.vocabulary import BACKGROUND


@dataclass(frozen=True)
class LabelGeometryOptions:
    text_model: str = STARTER_TEXT_MODEL
    word_dim: Width = 384  # of the text model
    hidden_dim: Width = 256
    dropout: Share = 0.2
    jitter: Annotated[float, Meta(ge=0, lt=0.5)] = 0.0  # of edges in training, in sides
    # A detector's name, with the training labels that it covers.
    aliases: dict[str, tuple[str, ...]] = field(default_factory=dict)
    alias_rate: Share = 0.4  # of training images that are shown with the detector's names
    rival_score: Share = 0.0  # a weaker detection has no say in the relations of the others


@dataclass(frozen=True, eq=False)
class _LabelGeometryEncoding(Encoding):
    objects: Objects  # jittered, in training
    ends: Tensor
    neighbours: Neighbours


@HEADS.register("LabelGeometryPredictor")
class LabelGeometryHead(RelationHead[_LabelGeometryEncoding]):
    """A head over the word vectors of labels and the geometry of boxes."""

    Options = LabelGeometryOptions
    options: LabelGeometryOptions
    takes_any_label = True
    exportable = True
    default_detector = STARTER_DETECTOR
    word_rows: Tensor
    alias_rows: Tensor

    def __init__(self, setup: HeadSetup, options: LabelGeometryOptions) -> None:
        super().__init__(setup, options)
        labels, width = (BACKGROUND, *setup.vocabulary.objects), options.hidden_dim
        self.words = OpenWords([*labels, *options.aliases], options.text_model, options.word_dim)
        aliases = {label: name for name, covered in options.aliases.items() for label in covered}
        renamed = [aliases.get(label, label) for label in labels]
        self.register_buffer("word_rows", self.words.rows(labels), persistent=False)
        self.register_buffer("alias_rows", self.words.rows(renamed), persistent=False)

        self.from_word = nn.Linear(options.word_dim, width)
        self.from_box = nn.Linear(BOX_CODE_WIDTH + 2, width)
        self.roles = PairLinear(2 * width, width)
        self.geometry = nn.Linear(ARRANGEMENT_WIDTH + RIVALRY_WIDTH, 2 * width)
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())
        self.refine = nn.Sequential(nn.Linear(width, width), nn.GELU())
        self.related = nn.Linear(width, 1)
        self.classify = PerClassLinear(width, setup.vocabulary.num_predicates, "predicates")

    def add_labels(self, labels: Sequence[str]) -> None:
        self.word_rows = torch.cat([self.word_rows, self.words.rows(labels)])

    def encode(self, objects: Objects, appearance: Tensor | None) -> _LabelGeometryEncoding:
        objects = self._jittered(objects) if self.training else objects
        words = self.words(self._word_rows(objects))
        shape = (sides(objects.boxes) / objects.image_sizes).log() + 2
        boxes = torch.cat([4 * box_code(objects) - 2, shape], 1)
        spread = self.options.word_dim**0.5  # brings a unit vector's entries to about 1
        nodes = F.gelu(self.from_word(self._dropped(words * spread)) + self.from_box(boxes))
        ends = self.roles.ends(self._dropped(nodes).repeat(1, 2))
        neighbours = Neighbours.of(objects, words, self.options.rival_score)
        return _LabelGeometryEncoding(None, objects, ends, neighbours, features=nodes)

    def forward(
        self, objects: Objects, encoding: _LabelGeometryEncoding, pairs: Pairs
    ) -> PairScores:
        rows = pairs.rows
        layout = [arrangement(encoding.objects, rows), encoding.neighbours.rivalry(rows)]
        gain, shift = self.geometry(torch.cat(layout, 1)).chunk(2, dim=1)
        mixed = self.mix(F.gelu(PairLinear.join(encoding.ends, rows) * (1 + gain) + shift))
        joint = mixed + self.refine(mixed)
        # Whether and how are learnt apart, so that unrelated pairs teach nothing about how.
        related = self.related(joint).float()
        how = self.classify(joint)[:, 1:].float().log_softmax(1)
        logits = torch.cat([F.logsigmoid(-related), F.logsigmoid(related) + how], 1)
        return PairScores(logits, features=joint)

    def _word_rows(self, objects: Objects) -> Tensor:
        labels = objects.best_labels(self.setup.late_nms_threshold)
        if not self.training:
            return self.word_rows[labels]
        renamed = torch.rand(len(objects.counts), device=labels.device) < self.options.alias_rate
        return torch.where(renamed[objects.images], self.alias_rows[labels], self.word_rows[labels])

    def _jittered(self, objects: Objects) -> Objects:
        """Return the objects with shifted corners, as exact ones would let the head overfit."""
        boxes = objects.boxes
        shifts = (2 * torch.rand_like(boxes) - 1) * self.options.jitter
        return replace(objects, boxes=boxes + shifts * sides(boxes).repeat(1, 2))

    def _dropped(self, values: Tensor) -> Tensor:
        return F.dropout(values, self.options.dropout, self.training)
