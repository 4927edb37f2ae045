"""Each image's objects as one sequence."""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from sgg.models.outputs import Objects
from sgg.ops.replaceable import replaceable
from sgg.structures.batch import constant, to_device


class Sequences:
    """A batch's objects as sequences. It moves rows between (N, D) and (steps, images, D).

    Boxes with one centre go by their corners, or else keep their `input_order`.
    """

    def __init__(self, objects: Objects, *, input_order: bool = False) -> None:
        rows = torch.arange(objects.boxes.shape[0], device=objects.boxes.device)
        by_image = [objects.images] if len(objects.counts) > 1 else []
        for key in () if input_order else (*objects.boxes.unbind(1), *by_image):
            rows = rows[key[rows].argsort(stable=True)]
        ordered = objects.boxes[rows].split(objects.counts)
        steps = torch.cat([_steps(boxes) for boxes in ordered])[rows.argsort()]
        self._slots = steps * len(objects.counts) + objects.images
        # An empty image gets one step that nobody reads, so every layer still has a gradient.
        self.lengths = [max(count, 1) for count in objects.counts]

    @cached_property
    def filled(self) -> Tensor:
        """(images, steps) which steps belong to a sequence."""
        lengths = constant(self.lengths, self._slots)
        return torch.arange(max(self.lengths), device=lengths.device) < lengths[:, None]

    def pad(self, rows: Tensor) -> Tensor:
        shape = (max(self.lengths), len(self.lengths))
        padded = rows.new_zeros(shape[0] * shape[1], *rows.shape[1:])
        return padded.index_copy(0, self._slots, rows).unflatten(0, shape)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._slots)

    def pack(self, rows: Tensor) -> PackedSequence:
        """Return the rows as an LSTM takes them. `pack_padded_sequence` would wait for a GPU."""
        places, batch_sizes = self._packing
        packed = rows.new_zeros(sum(self.lengths), *rows.shape[1:])
        return PackedSequence(packed.index_copy(0, places, rows), batch_sizes)

    def unpack(self, packed: PackedSequence) -> Tensor:
        return packed.data.index_select(0, self._packing[0])

    @cached_property
    def _packing(self) -> tuple[Tensor, Tensor]:
        """Each row's place among the packed rows, and the number of images at each step."""
        lengths, images = torch.tensor(self.lengths, device="cpu").sort(
            descending=True, stable=True
        )
        batch_sizes = (torch.arange(max(self.lengths), device="cpu")[:, None] < lengths).sum(1)
        places = (batch_sizes.cumsum(0) - batch_sizes)[:, None] + images.argsort()
        return to_device(places.flatten(), self._slots.device)[self._slots], batch_sizes


def _steps(boxes: Tensor) -> Tensor:
    """Return each box's place when reading from right to left, as the published weights do."""
    if not boxes.shape[0]:
        return boxes.new_zeros(0, dtype=torch.int64)
    centres = (boxes[:, 0] + boxes[:, 2]) / 2
    # The offset only rounds, so that centres within a hair tie just where the original's do.
    keys = centres / (centres.max() + 1) + 4 * boxes.shape[0]
    return keys.argsort(descending=True, stable=True).argsort()


class SequenceEncoder(nn.Module):
    """A bidirectional LSTM over each image, projected back to `width`."""

    def __init__(self, inputs: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        between_layers = dropout if layers > 1 else 0.0
        self.lstm = nn.LSTM(inputs, width, layers, dropout=between_layers, bidirectional=True)
        self.project = nn.Linear(2 * width, width)

    @replaceable
    def forward(self, rows: Tensor, sequences: Sequences) -> Tensor:
        # Autocast covers recurrent layers differently on each backend; they are cheap in float32.
        with torch.autocast(rows.device.type, enabled=False):
            states = sequences.unpack(self.lstm(sequences.pack(rows.float()))[0])
        return self.project(states)
