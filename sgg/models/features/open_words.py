"""Word vectors for labels that need not be known in advance."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sgg.models.features.words import encode_names
from sgg.structures.errors import ConfigError

_FEW, _AT_ONCE = 100, 512  # words


class OpenWords(nn.Module):
    """A text model's own vectors, never trained, so that a new word lands among the others.

    Those of `words` are saved with the weights, so the text model loads only for another word.
    """

    stored: Tensor
    added: Tensor

    def __init__(self, words: Sequence[str], text_model: str, width: int) -> None:
        super().__init__()
        self._text_model = text_model
        self._rows = {word: row for row, word in enumerate(dict.fromkeys(words))}
        self.register_buffer("stored", torch.zeros(len(self._rows), width, dtype=torch.float16))
        self.register_buffer("added", self.stored.new_zeros(0, width), persistent=False)

    def start(self) -> None:
        self.stored.copy_(self._encode(list(self._rows)))

    def rows(self, words: Sequence[str]) -> Tensor:
        """Return where each of `words` lies, having added those that are new."""
        new = [word for word in dict.fromkeys(words) if word not in self._rows]
        # Padding for its neighbours changes a word's last bits, so those that trickle in with the
        # photos go one at a time. A long list is the user's, and the same in every run.
        step = 1 if len(new) <= _FEW else _AT_ONCE
        for batch in (new[start : start + step] for start in range(0, len(new), step)):
            self.added = torch.cat([self.added, self._encode(batch).to(self.added)])
            self._rows |= {word: row for row, word in enumerate(batch, len(self._rows))}
        return self.stored.new_tensor([self._rows[word] for word in words], dtype=torch.int64)

    def forward(self, rows: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):  # bfloat16's refuses float16
            table = torch.cat([self.stored, self.added]) if len(self.added) else self.stored
        return table[rows].float()

    def _encode(self, words: list[str]) -> Tensor:
        vectors = encode_names(self._text_model, [word.replace("_", " ") for word in words])
        if vectors.shape[1] != self.stored.shape[1]:
            raise ConfigError(
                f"{self._text_model}: gives vectors of {vectors.shape[1]} numbers, and the head "
                f"takes {self.stored.shape[1]}. Set its option word_dim to {vectors.shape[1]}."
            )
        return vectors
