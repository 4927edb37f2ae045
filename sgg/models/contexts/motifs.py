"""The MOTIFS context (Zellers et al., 2018): LSTMs over objects, and its label decoder."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.contexts.base import dropped_position
from sgg.models.contexts.recurrent import ContextOptions, Decoded, RecurrentContext
from sgg.models.contexts.sequences import SequenceEncoder, Sequences
from sgg.models.features.words import WordEmbedding, shares
from sgg.models.layers.common import OriginalMark, PerClassLinear, linear_terms
from sgg.models.outputs import Objects
from sgg.models.relation.head import HeadSetup
from sgg.ops.replaceable import replaceable
from sgg.structures.vocabulary import BACKGROUND, Vocabulary


class LabelDecoder(nn.Module):
    """A highway LSTM that is told the previous object's label at each step."""

    def __init__(self, vocabulary: Vocabulary, inputs: int, options: ContextOptions) -> None:
        super().__init__()
        self.dropout, width = options.dropout, options.hidden_dim
        self.embed = WordEmbedding(["start", BACKGROUND, *vocabulary.objects], options.embed_dim)
        self.from_input = nn.Linear(inputs + options.embed_dim, 6 * width)
        self.from_state = nn.Linear(width, 5 * width)
        self.classify = PerClassLinear(width, vocabulary.num_classes, "objects")
        nn.init.zeros_(self.from_input.bias)
        nn.init.zeros_(self.from_state.bias)

    def forward(self, rows: Tensor, sequences: Sequences, targets: Tensor | None = None) -> Decoded:
        """Return the logits. Foreground `targets` replace its guesses as the previous label."""
        # Only the recurrence is serial: the products with rows and labels are made up front.
        inputs, label_inputs = linear_terms(self.from_input, rows, self.embed.weight)
        return Decoded(self._recur(inputs, label_inputs, sequences, targets)[0])

    @replaceable
    def _recur(
        self,
        inputs: Tensor,
        label_inputs: Tensor,
        sequences: Sequences,
        targets: Tensor | None,
        feedback: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return logits and states. `feedback` turns a state into a term of the next input."""
        # On a GPU the host's time goes into launching this loop's ops, so each one counts.
        forced = None if targets is None else sequences.pad(targets) - 1
        images, width = len(sequences.lengths), self.from_state.in_features
        state = memory = inputs.new_zeros(images, width)
        keep = F.dropout(torch.ones_like(state), self.dropout, self.training)  # one mask an image
        from_state = self.from_state.weight.to(inputs.dtype).t()
        inputs = inputs + F.pad(self.from_state.bias.to(inputs.dtype), (0, width))
        told, foreground_inputs = label_inputs[0], label_inputs[2:]
        cell = _LSTMCell(memory)
        logits, states = [], []
        for step, step_input in enumerate(sequences.pad(inputs).unbind()):
            step_input = step_input + told
            if feedback is not None and step:
                step_input = step_input + feedback(state)
            gates, bypass = step_input.split([5 * width, width], dim=1)
            gates, highway = gates.addmm(state, from_state).split([4 * width, width], dim=1)
            output, memory = cell(gates, memory)
            state = bypass.lerp(output, highway.sigmoid())
            if self.training:
                state = state * keep
            states.append(state)
            logits.append(self.classify(state))
            labels = logits[-1][:, 1:].argmax(1)
            if forced is not None:
                labels = torch.where(forced[step] >= 0, forced[step], labels)
            told = F.embedding(labels, foreground_inputs)
        return sequences.unpad(torch.stack(logits)).float(), sequences.unpad(torch.stack(states))


class _LSTMCell:
    """An LSTM's update, from the logits of its gates in torch's order to its output and memory."""

    def __init__(self, memory: Tensor) -> None:
        fuses = memory.is_cuda and not torch.is_grad_enabled()
        self._zeros = memory.new_zeros(memory.shape[0], 4 * memory.shape[1]) if fuses else None

    def __call__(self, gates: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        if self._zeros is not None:
            # The one CUDA kernel behind `nn.LSTMCell`, which takes the gates as two terms.
            return torch.ops.aten._thnn_fused_lstm_cell(gates, self._zeros, memory)[:2]
        input_gate, forget_gate, content, output_gate = gates.chunk(4, dim=1)
        memory = torch.addcmul(forget_gate.sigmoid() * memory, input_gate.sigmoid(), content.tanh())
        return output_gate.sigmoid() * memory.tanh(), memory


class AttributeDecoder(LabelDecoder):
    """A decoder of attributes too. It is told the previous object's, unless `as_original`."""

    def __init__(self, vocabulary: Vocabulary, inputs: int, options: ContextOptions) -> None:
        super().__init__(vocabulary, inputs + options.embed_dim, options)
        attributes = (BACKGROUND, *vocabulary.attributes)
        self.embed_attributes = WordEmbedding(attributes, options.embed_dim, "attributes")
        self.describe = PerClassLinear(options.hidden_dim, len(attributes), "attributes")
        self.as_original = OriginalMark()

    def forward(self, rows: Tensor, sequences: Sequences, targets: Tensor | None = None) -> Decoded:
        inputs, label_inputs, attribute_inputs = linear_terms(
            self.from_input, rows, self.embed.weight, self.embed_attributes.weight
        )
        at_start = attribute_inputs[0]

        def feedback(state: Tensor) -> Tensor:
            return shares(self.describe(state).sigmoid()) @ attribute_inputs - at_start

        used = None if self.as_original.is_set else feedback
        logits, states = self._recur(inputs + at_start, label_inputs, sequences, targets, used)
        return Decoded(logits, self.describe(states).float())


_ORIGINAL_ATTRIBUTE_NMS = 0.3  # whatever its config says


class MotifsContext(RecurrentContext[Sequences]):
    """The context of MOTIFS: LSTMs over an image's objects, from right to left."""

    encoder_type, decoder_type = SequenceEncoder, LabelDecoder

    def __init__(self, setup: HeadSetup, options: ContextOptions, keep_means: bool = False) -> None:
        super().__init__(setup, options, keep_means)
        self.input_order = OriginalMark()

    def _arrange(self, objects: Objects, appearance: Tensor, words: Tensor) -> Sequences:
        return Sequences(objects, input_order=self.input_order.is_set)

    def _decide_labels(self, objects: Objects, logits: Tensor) -> Tensor:
        labels, targets = objects.decide_labels(logits, self.nms_threshold), objects.targets
        return labels if targets is None else torch.where(targets > 0, targets, labels)


class AttributeMotifsContext(MotifsContext):
    """A MOTIFS context that reads and predicts attributes wherever it does labels."""

    decoder: AttributeDecoder
    decoder_type = AttributeDecoder
    make_position = staticmethod(dropped_position)
    words_per_object = 2

    def __init__(self, setup: HeadSetup, options: ContextOptions) -> None:
        super().__init__(setup, options)
        attributes = (BACKGROUND, *setup.vocabulary.attributes)
        self.embed_input_attributes = WordEmbedding(attributes, options.embed_dim, "attributes")
        self.embed_attributes = WordEmbedding(attributes, options.embed_dim, "attributes")

    def _decide_labels(self, objects: Objects, logits: Tensor) -> Tensor:
        if objects.targets is None and self.decoder.as_original.is_set:
            return objects.decide_labels(logits, _ORIGINAL_ATTRIBUTE_NMS)
        return super()._decide_labels(objects, logits)

    def _input_words(self, objects: Objects) -> Tensor:
        described = self.embed_input_attributes.average(_known_attributes(objects))
        return torch.cat([super()._input_words(objects), described], 1)

    def _edge_words(
        self, objects: Objects, labels: Tensor, attribute_logits: Tensor | None
    ) -> Tensor:
        if attribute_logits is not None:
            weights = attribute_logits.sigmoid()
        else:
            weights = _known_attributes(objects)
            if objects.attribute_logits is None and self.decoder.as_original.is_set:
                weights = weights.sigmoid()  # it takes the given 0 and 1 for logits
        return torch.cat([self.embed_label(labels), self.embed_attributes.average(weights)], 1)


def _known_attributes(objects: Objects) -> Tensor:
    if objects.attribute_logits is not None:
        return objects.attribute_logits.float().sigmoid()
    assert objects.attributes is not None
    return objects.attributes
