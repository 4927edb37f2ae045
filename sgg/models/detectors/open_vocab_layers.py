"""The open-vocabulary detector's layers that hold names: its labels, and its attribute head."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.models.detectors.rescorer import Names
from sgg.models.layers.common import PerClassLinear
from sgg.ops.roi_align import roi_align
from sgg.structures.batch import constant, to_device

Embed = Callable[[Sequence[str]], Tensor]  # names to unit vectors

# A name that a user asks for is taken to be at least this common, in objects per image.
_ASKED_FREQUENCY = math.log(0.02)
_USUAL_RELATEDNESS = 0.6  # relations per object
_GRID = 12  # pixels along each side of a box that its colours are read from
_COLOURS = 24  # bins of the learned histogram
_HIDDEN = 128
_CONTRADICTIONS = (
    ("standing", "sitting", "walking", "running", "lying"),
    ("large", "small"),
    ("long", "short"),
    ("tall", "short"),
    ("old", "young"),
    ("open", "closed"),
    ("clear", "cloudy"),
    ("dark", "light", "bright"),
)


class NameTable(nn.Module):
    """Each label's text embedding and training statistics, by class id less 1.

    Those of the `trained` labels are saved with the weights. A label that is added later is
    embedded only when a photo is searched for it.
    """

    statistics: Tensor
    added: Tensor

    def __init__(self, trained: Sequence[str], width: int) -> None:
        super().__init__()
        self.trained = tuple(trained)
        self.queries = nn.Parameter(torch.zeros(len(trained), width))
        self.register_buffer("statistics", torch.zeros(len(trained), 2))
        self.register_buffer("added", torch.zeros(0, width), persistent=False)
        self._unembedded: dict[str, int] = {}  # rows of `added`

    @torch.no_grad()
    def start(self, embed: Embed, objects: Tensor, relations: Tensor, images: int) -> None:
        self.queries.copy_(embed(self.trained))
        shares = [(objects + 0.5) / images, (relations + _USUAL_RELATEDNESS) / (objects + 1)]
        self.statistics.copy_(torch.stack(shares, 1).log())

    def add(self, labels: Sequence[str]) -> None:
        self._unembedded |= {label: row for row, label in enumerate(labels, len(self.added))}
        self.added = F.pad(self.added, (0, 0, 0, len(labels)))

    def without_queries(self, labels: Iterable[str]) -> list[str]:
        return [label for label in dict.fromkeys(labels) if label in self._unembedded]

    def embed(self, labels: Iterable[str], embed: Embed) -> None:
        """Make sure that these labels have their queries."""
        if new := self.without_queries(labels):
            vectors = embed(new).to(self.added)
            self.added[[self._unembedded.pop(label) for label in new]] = vectors

    def of(self, ids: Tensor, *, asked_for: bool = False) -> Names:
        rows, trained = ids - 1, len(self.trained)
        known = rows.clamp(max=trained - 1)
        queries, statistics = F.embedding(known, self.queries), self.statistics[known]
        if len(self.added):
            is_added = (rows >= trained)[:, None]
            queries = torch.where(is_added, self.added[(rows - trained).clamp(min=0)], queries)
            usual = constant([_ASKED_FREQUENCY, math.log(_USUAL_RELATEDNESS)], statistics)
            statistics = torch.where(is_added, usual, statistics)
        frequency, relatedness = statistics.unbind(1)
        frequency = frequency.clamp(min=_ASKED_FREQUENCY) if asked_for else frequency
        return Names(F.normalize(queries, dim=1), frequency, relatedness)


class AttributeHead(nn.Module):
    """Attribute logits from an object's embedding, its label and a histogram of its colours.

    The cosine with each attribute's own text embedding is added, so rare ones need few examples.
    """

    queries: Tensor

    def __init__(self, attributes: Sequence[str], width: int, dropout: float) -> None:
        super().__init__()
        self._attributes = tuple(attributes)
        self.register_buffer("queries", torch.zeros(len(attributes), width))
        self.colour_bins = nn.Sequential(nn.Linear(7, 32), nn.GELU(), nn.Linear(32, _COLOURS))
        self.from_colours = nn.Linear(3 * _COLOURS, _HIDDEN)
        self.from_embeddings = nn.Sequential(nn.Dropout(dropout), nn.Linear(2 * width, _HIDDEN))
        self.mlp = nn.Sequential(nn.GELU(), nn.Dropout(dropout))
        self.classify = PerClassLinear(_HIDDEN, len(attributes) + 1, "attributes")
        nn.init.constant_(self.classify.bias, -4)
        self.text_weight = nn.Parameter(torch.ones(()))

    @torch.no_grad()
    def start(self, embed: Embed) -> None:
        self.queries.copy_(embed(self._attributes))

    def forward(self, embeddings: Tensor, labels: Tensor, rgb: Tensor, boxes: Tensor) -> Tensor:
        """Return (N, A) logits, given two (N, D) embeddings and boxes in a (3, h, w) photo."""
        hidden = self.from_embeddings(6 * torch.cat([embeddings, labels], 1))
        hidden = self.mlp(hidden + self.from_colours(self._histograms(rgb, boxes)))
        cosines = embeddings @ self.queries.t()
        by_text = 30 * self.text_weight * (cosines - cosines.mean(1, keepdim=True))
        return self.classify(hidden) + F.pad(by_text, (1, 0))

    def scores(self, logits: Tensor) -> Tensor:
        """Return probabilities, with 0 for an attribute that a likelier one contradicts."""
        scores = logits.sigmoid()
        for group in _CONTRADICTIONS:
            if ids := [i for i, name in enumerate(self._attributes, 1) if name in group]:
                columns = to_device(torch.tensor(ids), scores.device)
                rivals = scores[:, columns]
                scores[:, columns] = rivals * (rivals == rivals.amax(1, keepdim=True))
        return scores

    def _histograms(self, rgb: Tensor, boxes: Tensor) -> Tensor:
        """Return those of each box's middle, of the ring around that, and of its rim."""
        images = boxes.new_zeros(boxes.shape[0], dtype=torch.int64)
        pooled = roi_align(
            [rgb[None]], boxes, images, images, scales=[1.0], resolution=_GRID, sampling_ratio=1
        )
        pixels = pooled.flatten(2).transpose(1, 2)
        chroma = pixels - pixels.mean(2, keepdim=True)
        codes = torch.cat([4 * pixels - 2, 12 * chroma, 12 * chroma.norm(dim=2, keepdim=True)], 2)
        bins = (2 * self.colour_bins(codes)).softmax(2)
        steps = torch.linspace(-1, 1, _GRID, device=boxes.device).square()
        radii = (steps[:, None] + steps).sqrt().flatten()
        regions = torch.stack([radii < 0.5, (radii >= 0.5) & (radii < 0.95), radii >= 0.95]).float()
        return 4 * ((F.normalize(regions, 1) @ bins).flatten(1) + 1e-3).sqrt()
