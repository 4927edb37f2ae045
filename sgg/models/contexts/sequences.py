"""Each image's objects as one sequence."""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from sgg.models.outputs import Objects


class Sequences:
    """A batch's objects as sequences. It moves rows between (N, D) and (steps, images, D).

    Boxes with one centre go by their corners, or else keep their `input_order`.
    """

    def __init__(self, objects: Objects, *, input_order: bool = False) -> None:
        rows = torch.arange(len(objects.boxes), device=objects.boxes.device)
        for key in () if input_order else (*objects.boxes.unbind(1), objects.images):
            rows = rows[key[rows].argsort(stable=True)]
        ordered = objects.boxes[rows].split(objects.counts)
        steps = torch.cat([_steps(boxes) for boxes in ordered])[rows.argsort()]
        self._slots = steps * len(objects.counts) + objects.images
        # An empty image gets one step that nobody reads, so every layer still has a gradient.
        self.lengths = [max(count, 1) for count in objects.counts]

    @cached_property
    def filled(self) -> Tensor:
        """(images, steps) which steps belong to a sequence."""
        lengths = self._slots.new_tensor(self.lengths)
        return torch.arange(max(self.lengths), device=lengths.device) < lengths[:, None]

    def pad(self, rows: Tensor) -> Tensor:
        shape = (max(self.lengths), len(self.lengths))
        padded = rows.new_zeros(shape[0] * shape[1], *rows.shape[1:])
        return padded.index_copy(0, self._slots, rows).unflatten(0, shape)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._slots)


def _steps(boxes: Tensor) -> Tensor:
    """Return each box's place when reading from right to left, as the published weights do."""
    if not len(boxes):
        return boxes.new_zeros(0, dtype=torch.int64)
    centres = (boxes[:, 0] + boxes[:, 2]) / 2
    # The offset only rounds, so that centres within a hair tie just where the original's do.
    keys = centres / (centres.max() + 1) + 4 * len(boxes)
    return keys.argsort(descending=True, stable=True).argsort()


class SequenceEncoder(nn.Module):
    """A bidirectional LSTM over each image, projected back to `width`."""

    def __init__(self, inputs: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        between_layers = dropout if layers > 1 else 0.0
        self.lstm = nn.LSTM(inputs, width, layers, dropout=between_layers, bidirectional=True)
        self.project = nn.Linear(2 * width, width)

    def forward(self, rows: Tensor, sequences: Sequences) -> Tensor:
        lengths = torch.tensor(sequences.lengths, device="cpu")
        # Autocast covers recurrent layers differently on each backend; they are cheap in float32.
        with torch.autocast(rows.device.type, enabled=False):
            packed = pack_padded_sequence(
                sequences.pad(rows.float()), lengths, enforce_sorted=False
            )
            states, _ = pad_packed_sequence(self.lstm(packed)[0])
        return self.project(sequences.unpad(states))
