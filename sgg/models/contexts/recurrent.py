"""What MOTIFS and VCTree share: an encoder, a label decoder and a second encoder, in a row."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from sgg.models.contexts.base import POSITION_WIDTH, Context, ObjectContext, normed_position
from sgg.models.features.geometry import box_code
from sgg.models.layers.common import RunningMean, Share, Width
from sgg.models.outputs import Objects
from sgg.models.relation.head import HeadSetup

Layout = TypeVar("Layout")  # how each image's objects are linked


@dataclass(frozen=True)
class ContextOptions:
    embed_dim: Width = 200
    hidden_dim: Width = 512
    object_layers: Width = 1
    edge_layers: Width = 1
    dropout: Share = 0.2


class Decoded(NamedTuple):
    logits: Tensor  # (N, C)
    attribute_logits: Tensor | None = None  # (N, A)


@dataclass(frozen=True, eq=False)
class Recurrence(Context, Generic[Layout]):
    encoded: Tensor  # (N, hidden) the object encoder's output
    layout: Layout


class RecurrentContext(ObjectContext, Generic[Layout]):
    """Base of the MOTIFS and VCTree contexts. A subclass names the layers to use.

    With `keep_means`, training records the mean inputs that the counterfactuals read.
    """

    encoder_type: ClassVar[type[nn.Module]]
    decoder_type: ClassVar[type[nn.Module]]
    make_position = staticmethod(normed_position)
    words_per_object = 1

    def __init__(self, setup: HeadSetup, options: ContextOptions, keep_means: bool = False) -> None:
        super().__init__(setup, options.embed_dim)
        hidden, dropout, encoder = options.hidden_dim, options.dropout, self.encoder_type
        edge_width = self.words_per_object * options.embed_dim + setup.feature_dim
        object_width = edge_width + POSITION_WIDTH
        self.keep_means = keep_means

        self.position = self.make_position()
        self.object_encoder = encoder(object_width, hidden, options.object_layers, dropout)
        self.decoder = self.decoder_type(setup.vocabulary, object_width + hidden, options)
        self.decoder.requires_grad_(not setup.protocol.gives_labels)
        self.edge_encoder = encoder(edge_width + hidden, hidden, options.edge_layers, dropout)
        if keep_means:
            self.decoder_mean = RunningMean(object_width + hidden)
            self.edge_mean = RunningMean(edge_width)

    def forward(self, objects: Objects, appearance: Tensor) -> Recurrence[Layout]:
        words = self._input_words(objects)
        layout = self._arrange(objects, appearance, words)
        inputs = torch.cat([appearance, words, self.position(box_code(objects))], 1)
        encoded = self.object_encoder(inputs, layout)
        decoder_inputs = torch.cat([inputs, encoded], 1)

        logits, attribute_logits, labels = None, None, objects.labels
        if labels is None:
            logits, attribute_logits = self.decoder(decoder_inputs, layout, objects.targets)
            labels = self._decide_labels(objects, logits)

        edge_words = self._edge_words(objects, labels, attribute_logits)
        edge_inputs = torch.cat([edge_words, appearance], 1)
        if self.training and self.keep_means:
            self.decoder_mean.update(decoder_inputs)
            self.edge_mean.update(edge_inputs)
        edges = self.edge_encoder(torch.cat([edge_inputs, encoded], 1), layout)
        return Recurrence(logits, labels, edges, encoded, layout, attribute_logits=attribute_logits)

    def counterfactual_edges(self, context: Recurrence[Layout]) -> Tensor:
        """Return the edge context of objects that all had the mean label and appearance."""
        mean = self.edge_mean.mean.expand(context.labels.shape[0], -1)
        return self.edge_encoder(torch.cat([mean, context.encoded], 1), context.layout)

    def counterfactual_logits(self, context: Recurrence[Layout]) -> Tensor:
        """Return the class logits of objects that all had the mean input."""
        mean = self.decoder_mean.mean.expand(context.labels.shape[0], -1)
        return self.decoder(mean, context.layout).logits

    @abstractmethod
    def _arrange(self, objects: Objects, appearance: Tensor, words: Tensor) -> Layout: ...

    @abstractmethod
    def _decide_labels(self, objects: Objects, logits: Tensor) -> Tensor:
        """Return the labels that the edge encoder is told."""

    def _input_words(self, objects: Objects) -> Tensor:
        return self.embed_input.of_objects(objects)

    def _edge_words(
        self, objects: Objects, labels: Tensor, attribute_logits: Tensor | None
    ) -> Tensor:
        return self.embed_label(labels)
