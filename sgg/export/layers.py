"""The ONNX forms of the layers that loop in Python or pack sequences, for one image."""

from collections.abc import Callable

import torch
from torch import Tensor

from sgg.export.tracing import loop, onnx_form
from sgg.models.contexts.motifs import LabelDecoder
from sgg.models.contexts.sequences import SequenceEncoder, Sequences
from sgg.models.features.frequency import FrequencyBias
from sgg.models.layers.common import highway_state
from sgg.models.outputs import best_foreground


@onnx_form(SequenceEncoder.forward)
def _encode(encoder: SequenceEncoder, rows: Tensor, sequences: Sequences) -> Tensor:
    lstm, states = encoder.lstm, sequences.pad(rows)
    width = lstm.hidden_size
    # ONNX has the output gate second, and torch has it last.
    gates = torch.arange(4 * width).view(4, width)[[0, 3, 1, 2]].flatten()
    for forward, backward in zip(lstm.all_weights[::2], lstm.all_weights[1::2], strict=True):
        *weights, first_bias, second_bias = (
            torch.stack(both).index_select(1, gates) for both in zip(forward, backward, strict=True)
        )
        outputs = torch.onnx.ops.symbolic(
            "LSTM",
            [states, *weights, torch.cat([first_bias, second_bias], 1)],
            {"direction": "bidirectional", "hidden_size": width},
            dtype=states.dtype,
            shape=(states.shape[0], 2, 1, width),
        )
        states = outputs.flatten(1)[:, None]
    return encoder.project(sequences.unpad(states))


@onnx_form(LabelDecoder._recur)
def _decode(
    decoder: LabelDecoder,
    inputs: Tensor,
    label_inputs: Tensor,
    sequences: Sequences,
    targets: None,
    feedback: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    inputs, width = sequences.pad(inputs)[:, 0], decoder.from_state.in_features

    def step(index: Tensor, *before: Tensor) -> tuple[Tensor, ...]:
        state, memory, told, states = before
        row = index[None]
        gates, bypass = (inputs[row] + told).split([5 * width, width], dim=1)
        gates = gates + decoder.from_state(state)
        input_gate, forget_gate, content, output_gate, highway = gates.chunk(5, dim=1)
        memory = input_gate.sigmoid() * content.tanh() + forget_gate.sigmoid() * memory
        state = highway_state(memory, output_gate, highway, bypass)
        told = label_inputs[best_foreground(decoder.classify(state)) + 1]
        if feedback is not None:
            told = told + feedback(state)
        return state, memory, told, states.index_put((row,), state)

    count, zeros = inputs.shape[0], inputs.new_zeros(1, width)
    *_, states = loop(step, (zeros, zeros, label_inputs[:1], inputs.new_zeros(count, width)), count)
    states = sequences.unpad(states[:, None])
    return decoder.classify(states), states


@onnx_form(FrequencyBias._sparse_expected)
def _expected_frequency(
    bias: FrequencyBias, listed: Tensor, probabilities: Tensor
) -> Callable[[Tensor], Tensor]:
    classes = bias.classes
    by_subject = probabilities @ bias.table[:classes]
    by_object = probabilities @ bias.table[classes : 2 * classes]
    as_subject, as_object = probabilities[:, listed // classes], probabilities[:, listed % classes]

    def of_pairs(pairs: Tensor) -> Tensor:
        subjects, objects = pairs.unbind(1)
        by_pair = (as_subject[subjects] * as_object[objects]) @ bias.table[2 * classes :]
        return by_subject[subjects] + by_object[objects] + by_pair

    return of_pairs
