"""Word embeddings of labels, for a fixed vocabulary or for labels not known in advance."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.io.guard import note_input
from sgg.models.layers.common import NameKind
from sgg.models.outputs import Objects
from sgg.models.pretrained import load_pretrained
from sgg.ops.permutation import seeded
from sgg.structures.errors import ConfigError, DataError

_GLOVE_SPREAD = 0.4  # about the standard deviation of GloVe's entries


class WordEmbedding(nn.Embedding):
    """A trained embedding that starts from word vectors. Fine-tuning matches its rows by name.

    Args:
        words: one for each row. They end with the vocabulary's names of that `kind`.
        width: the size of each vector.
        kind: "objects", "predicates" or "attributes".
    """

    def __init__(self, words: Sequence[str], width: int, kind: NameKind = "objects") -> None:
        super().__init__(len(words), width)
        self.words = tuple(words)
        self.kind = kind

    @torch.no_grad()
    def start_from(self, vectors: Mapping[str, Tensor]) -> None:
        self.weight.copy_(torch.stack([vectors[word] for word in self.words]))

    def of_objects(self, objects: Objects) -> Tensor:
        """Return each given label's row, or the rows averaged by the detector's probabilities."""
        if objects.logits is None:
            return self(objects.labels)
        return objects.logits.softmax(1) @ self.weight

    def average(self, weights: Tensor) -> Tensor:
        """Return the rows averaged by (N, words) `weights`; zeros where those are all zero."""
        return shares(weights) @ self.weight


def shares(weights: Tensor) -> Tensor:
    """Return each row divided by its sum; zeros stay zeros."""
    return weights / (weights.float().sum(1, keepdim=True) + 1e-12)


def glove_vectors(path: Path, names: Sequence[str], width: int) -> dict[str, Tensor]:
    """Return a vector for each name that the file has, whole or by its longest word."""
    longest = {name: max(name.split(" "), key=len) for name in names}
    wanted = {word.encode() for word in (*names, *longest.values())}
    found = {}
    note_input(path)
    with path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            word, _, entries = line.partition(b" ")
            if word in wanted:
                try:
                    found[word.decode()] = torch.tensor([*map(float, entries.split())]).view(width)
                except (ValueError, RuntimeError) as error:
                    raise DataError(
                        f"{path}: line {number} is not a word and {width} numbers. "
                        "Download the file again."
                    ) from error
    keys = {name: name if name in found else longest[name] for name in names}
    return {name: found[key] for name, key in keys.items() if key in found}


@torch.no_grad()
def encode_names(model_id: str, names: Sequence[str]) -> Tensor:
    """Return a unit vector for each name: the mean of its tokens under a hub text model."""
    tokenizer, encoder = _text_model(model_id)
    tokens = tokenizer(list(names), padding=True, truncation=True, return_tensors="pt")
    states = encoder(**tokens).last_hidden_state.float()
    return F.normalize((states * tokens["attention_mask"][..., None]).sum(1), dim=1)


@lru_cache(maxsize=1)
def _text_model(model_id: str) -> tuple[Any, Any]:
    return load_pretrained("AutoTokenizer", model_id), load_pretrained("AutoModel", model_id).eval()


def text_model_vectors(model_id: str, names: Sequence[str], width: int) -> dict[str, Tensor]:
    """Return `encode_names`, brought to `width` by a random projection, which keeps angles."""
    encoded = encode_names(model_id, names)
    projection = torch.randn(encoded.shape[1], width, generator=seeded(0)) * _GLOVE_SPREAD
    return dict(zip(names, F.normalize(encoded - encoded.mean(0)) @ projection, strict=True))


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
        # images go one at a time. A long list is the user's, and the same in every run.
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
