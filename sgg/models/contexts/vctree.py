"""The VCTree context (Tang et al., 2019): learnt trees of objects, and TreeLSTMs over them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from sgg.models.contexts.base import Context
from sgg.models.contexts.recurrent import ContextOptions, Decoded, Recurrence, RecurrentContext
from sgg.models.features.frequency import FrequencyBias
from sgg.models.features.geometry import BOX_CODE_WIDTH, OVERLAP_CODE_WIDTH, box_code, overlap_code
from sgg.models.features.words import WordEmbedding
from sgg.models.layers.common import (
    OriginalMark,
    PerClassLinear,
    highway_state,
    linear_terms,
    xavier_init,
)
from sgg.models.layers.norms import BatchNorm
from sgg.models.outputs import Objects, best_foreground
from sgg.models.relation.head import HeadSetup, Pairs
from sgg.structures.vocabulary import BACKGROUND, Vocabulary


@dataclass(frozen=True)
class TreeOptions(ContextOptions):
    # True has the original's saturated scorer and reads boxes in their input order; false orders
    # them by geometry. By default, only weights that descend from the original's keep its order.
    as_original: bool | None = None


class Forest:
    """A batch's trees. It moves rows between box order and levels: all nodes of one depth.

    A link is a place, from 1, in the level above or below; 0 is no node.
    """

    def __init__(self, objects: Objects, scores: Sequence[Tensor], *, input_order: bool) -> None:
        """Grow the trees from (n, n) `scores` an image. Ties go by geometry or `input_order`."""
        # Growing a tree is serial and tiny, so all go to the host in one copy and back in another.
        parts = [objects.boxes, *scores]
        copied = torch.cat([part.detach().flatten() for part in parts]).nan_to_num().cpu()
        boxes, *tables = (
            flat.view(part.shape).numpy()
            for flat, part in zip(copied.split([p.numel() for p in parts]), parts, strict=True)
        )
        depths = np.zeros(len(boxes), np.int64)
        links = np.full((len(boxes), 3), -1)  # parent, left child and right child
        for span, table in zip(objects.spans, tables, strict=True):
            order = np.arange(len(table)) if input_order else np.lexsort(boxes[span].T[::-1])
            for parent, side, child in binary_edges(table[np.ix_(order, order)]):
                parent, child = span.start + order[parent], span.start + order[child]
                links[child, 0], links[parent, 1 + side] = parent, child
                depths[child] = depths[parent] + 1

        rows = np.argsort(depths, kind="stable")
        back = np.argsort(rows)
        places = np.append(back - np.searchsorted(depths[rows], depths) + 1, 0)  # row -1 is none
        columns = torch.from_numpy(np.column_stack([rows, back, places[links[rows]]]))
        columns = columns.to(objects.boxes.device)
        # With no object there is one empty level, so that every layer still has a gradient.
        self._sizes = np.bincount(depths, minlength=1).tolist()
        self._rows, self._back = columns[:, 0], columns[:, 1]
        self._images, self._count = objects.images, len(objects.counts)
        self.parents = columns[:, 2:3].split(self._sizes)
        self.children = columns[:, 3:].split(self._sizes)

    def to_levels(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.index_select(0, self._rows).split(self._sizes)

    def to_rows(self, levels: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(levels)).index_select(0, self._back)

    def dropout_masks(self, like: Tensor, width: int, dropout: float) -> Sequence[Tensor]:
        """Return, by level, one mask for each tree."""
        masks = F.dropout(like.new_ones(self._count, width), dropout)
        return self.to_levels(masks[self._images])


def binary_edges(scores: NDArray[np.float32]) -> Iterator[tuple[int, int, int]]:
    """Yield parent, side and child. Left, 0, is a first child, and right, 1, a next sibling."""
    latest_child: dict[int, int] = {}
    for parent, child in _spanning_edges(scores):
        yield (latest_child[parent], 1, child) if parent in latest_child else (parent, 0, child)
        latest_child[parent] = child


def _spanning_edges(scores: NDArray[np.float32]) -> Iterator[tuple[int, int]]:
    """Yield parent and child by Prim's algorithm.

    Among equals, the parent that joined first takes its lowest child.
    """
    if not len(scores):
        return
    joined = [int(scores.mean(1).argmax())]
    outside = np.delete(np.arange(len(scores)), joined)
    best, offered_by = scores[joined[0]].copy(), np.zeros(len(scores), np.int64)
    while len(outside):
        child = int(outside[np.lexsort((offered_by[outside], -best[outside]))[0]])
        yield joined[offered_by[child]], child
        offered_by[scores[child] > best] = len(joined)
        best = np.maximum(best, scores[child])
        joined.append(child)
        outside = outside[outside != child]


class TreeCell(nn.Module):
    """A highway TreeLSTM cell with one source, the parent, or two, the children."""

    def __init__(self, inputs: int, width: int, sources: int) -> None:
        super().__init__()
        self.width = width
        gates = 4 + sources  # input, output, one forget gate a source, content, highway
        self.from_input = _orthogonal(inputs, width, gates)
        self.bypass = _orthogonal(inputs, width, 1)
        self.from_states = nn.ModuleList()
        for _ in range(sources):
            self.from_states.append(layer := _orthogonal(width, width, gates))
            nn.init.constant_(layer.bias[2 * width : -2 * width], 1 / sources)

    def input_terms(self, *parts: Tensor) -> list[Tensor]:
        """Return `linear_terms` of what `forward` takes as its inputs."""
        gates, bypass = linear_terms(self.from_input, *parts), linear_terms(self.bypass, *parts)
        return [torch.cat(terms, 1) for terms in zip(gates, bypass, strict=True)]

    def forward(self, inputs: Tensor, previous: Tensor, links: Tensor, keep: Tensor) -> Tensor:
        """Return a level's [state; memory], given that of the level which `links` point into."""
        gates, bypass = inputs[:, : -self.width], inputs[:, -self.width :]
        states, memories = F.embedding(links, F.pad(previous, (0, 0, 1, 0))).chunk(2, dim=2)
        for layer, state in zip(self.from_states, states.unbind(1), strict=True):
            gates = gates + layer(state)
        input_gate, output_gate, *forget_gates, content, highway = gates.split(self.width, dim=1)
        memory = input_gate.sigmoid() * content.tanh()
        for gate, earlier in zip(forget_gates, memories.unbind(1), strict=True):
            memory = memory + gate.sigmoid() * earlier
        return torch.cat([highway_state(memory, output_gate, highway, bypass) * keep, memory], 1)

    def sweep(self, rows: Tensor, forest: Forest, dropout: float) -> Tensor:
        """Return the (N, width) states of one pass through the trees."""
        (inputs,) = self.input_terms(rows)
        links, way = (forest.children, -1) if len(self.from_states) == 2 else (forest.parents, 1)
        keeps = forest.dropout_masks(inputs, self.width, dropout)
        levels = [inputs.new_zeros(0, 2 * self.width)]
        for own, linked, keep in [*zip(forest.to_levels(inputs), links, keeps, strict=True)][::way]:
            levels.append(self(own, levels[-1], linked, keep))
        return forest.to_rows(levels[1:][::way])[:, : self.width]


class _TreeLayer(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.up = TreeCell(inputs, width // 2, sources=2)
        self.down = TreeCell(inputs, width - width // 2, sources=1)

    def forward(self, rows: Tensor, forest: Forest, dropout: float) -> Tensor:
        return torch.cat([cell.sweep(rows, forest, dropout) for cell in (self.up, self.down)], 1)


class TreeEncoder(nn.Module):
    """Layers that each go up and down the trees."""

    def __init__(self, inputs: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout if layers > 1 else 0.0
        self.layers = nn.ModuleList(
            _TreeLayer(width if n else inputs, width) for n in range(layers)
        )

    def forward(self, rows: Tensor, forest: Forest) -> Tensor:
        for layer in self.layers:
            rows = layer(rows, forest, self.dropout * self.training)
        return rows


class TreeDecoder(nn.Module):
    """A TreeLSTM that classifies objects from the root down. Each is told its parent's label."""

    def __init__(self, vocabulary: Vocabulary, inputs: int, options: ContextOptions) -> None:
        super().__init__()
        self.dropout = options.dropout
        self.embed = WordEmbedding(["start", BACKGROUND, *vocabulary.objects], options.embed_dim)
        self.cell = TreeCell(inputs + options.embed_dim, options.hidden_dim, sources=1)
        self.classify = PerClassLinear(options.hidden_dim, vocabulary.num_classes, "objects")

    def forward(self, rows: Tensor, forest: Forest, targets: Tensor | None = None) -> Decoded:
        """Return the logits. It ignores `targets`: in training it passes on a sampled label."""
        inputs, label_inputs = self.cell.input_terms(rows, self.embed.weight)
        width = self.cell.width
        keeps = forest.dropout_masks(inputs, width, self.dropout * self.training)
        level, words = inputs.new_zeros(0, 2 * width), inputs.new_zeros(0, dtype=torch.int64)
        logits = []
        for own, links, keep in zip(forest.to_levels(inputs), forest.parents, keeps, strict=True):
            label_term = F.embedding(F.pad(words, (1, 0))[links[:, 0]], label_inputs)
            level = self.cell(own + label_term, level, links, keep)
            logits.append(self.classify(level[:, :width]).float())
            words = best_foreground(_with_gumbel(logits[-1]) if self.training else logits[-1]) + 1
        return Decoded(forest.to_rows(logits))


def _with_gumbel(logits: Tensor) -> Tensor:
    """Return logits whose argmax is a sample of the softmax, without waiting for the device."""
    return logits.detach() - torch.empty_like(logits).exponential_().log()


def _orthogonal(inputs: int, width: int, blocks: int) -> nn.Linear:
    layer = nn.Linear(inputs, blocks * width)
    for block in layer.weight.detach().split(width):
        nn.init.orthogonal_(block)
    nn.init.zeros_(layer.bias)
    return layer


_PART_WIDTH = 128
_INPUT_ORDER_NOTE = (
    "This VCTree keeps the original's input order of boxes. In SGCls that order can reveal the "
    "ground-truth labels and inflate the scores. To order boxes by geometry, set "
    "MODEL.ROI_RELATION_HEAD.OPTIONS.as_original False."
)


class _Relatedness(FrequencyBias):
    """One logit for each pair of classes, which starts from their predicates' log shares."""

    def __init__(self, classes: int, *, saturated: bool) -> None:
        super().__init__(classes, 1)
        self.saturated = saturated

    def _starts_sparse(self, predicates: int) -> bool:
        return False

    def start_from(self, prior: Tensor) -> None:
        self._start_from_halves(self._halves(prior))

    def _start_from_sparse(self, table: Tensor, listed: Tensor) -> None:
        sizes = [self.classes, self.classes, len(listed)]
        of_subjects, of_objects, of_pairs = self._halves(table).split(sizes)
        halves = of_subjects[:, None] + of_objects
        halves.view(-1)[listed] += of_pairs
        self._start_from_halves(halves)

    def _halves(self, prior: Tensor) -> Tensor:
        # The original's sum of logarithms is about -680 on Visual Genome. No gradient passes the
        # sigmoids there, so all scores tie and the tree is a chain of the boxes as they come.
        # Their mean is above -7, where a gate that is half open gives the usual few percent.
        return prior.sum(-1) if self.saturated else prior.mean(-1) / 2

    def _start_from_halves(self, halves: Tensor) -> None:
        super().start_from((halves + halves.t())[..., None])


class TreeScorer(nn.Module):
    """A prior of the two labels, through a gate on the two objects' features."""

    def __init__(self, setup: HeadSetup, options: TreeOptions) -> None:
        super().__init__()
        classes, width = setup.vocabulary.num_classes, options.hidden_dim
        self.as_original = OriginalMark(options.as_original, _INPUT_ORDER_NOTE)
        self.prior = _Relatedness(classes, saturated=bool(options.as_original))
        self.from_appearance = xavier_init(nn.Linear(setup.feature_dim, _PART_WIDTH))
        self.from_words = xavier_init(nn.Linear(options.embed_dim, _PART_WIDTH))
        self.from_box = _normed(BOX_CODE_WIDTH)
        self.from_overlaps = _normed(OVERLAP_CODE_WIDTH)
        self.mix = xavier_init(nn.Linear(4 * _PART_WIDTH, width))
        self.as_child = xavier_init(nn.Linear(width, width))
        self.as_parent = xavier_init(nn.Linear(width, width))
        self.gate = nn.Linear(3 * width + 1, 1)

    def forward(self, objects: Objects, appearance: Tensor, words: Tensor) -> list[Tensor]:
        """Return (n, n) logits for each image: a row for each parent, a column for each child."""
        # In half precision many scores would tie, and ties decide the tree.
        with torch.autocast(appearance.device.type, enabled=False):
            parts = [
                self.from_appearance(appearance.detach().float()),
                self.from_words(words.detach().float()),
                self.from_box(box_code(objects)),
                self.from_overlaps(overlap_code(objects)),
            ]
            mixed = self.mix(torch.cat(parts, 1)).relu()
            children, parents = self.as_child(mixed).relu(), self.as_parent(mixed).relu()
            shares = objects.class_shares(self.prior.classes)
            as_parents = self.prior.as_subjects(shares)[..., 0]
            return [
                self._gated(as_parents[own] @ shares[own].t(), parents[own], children[own])
                for own in objects.spans
            ]

    def _gated(self, prior: Tensor, parents: Tensor, children: Tensor) -> Tensor:
        """Return the prior, gated on [child × parent; child; parent; prior] without building it."""
        for_product, for_child, for_parent, for_prior = self.gate.weight[0].split(parents.shape[1])
        gate = (parents * for_product + for_child) @ children.t()
        gate = gate + F.linear(parents, for_parent[None], self.gate.bias) + for_prior * prior
        return prior * gate.sigmoid()


def _normed(inputs: int) -> nn.Module:
    norm = BatchNorm(_PART_WIDTH, momentum=0.001)
    return nn.Sequential(nn.Linear(inputs, _PART_WIDTH), norm, nn.ReLU())


class _ScoredForest(Forest):
    def __init__(self, objects: Objects, logits: list[Tensor], *, input_order: bool) -> None:
        # Not the logits themselves: the original's trees rest on the ties of a saturated sigmoid.
        super().__init__(objects, [table.sigmoid() for table in logits], input_order=input_order)
        self.logits = logits


class VCTreeContext(RecurrentContext[_ScoredForest]):
    """The context of VCTree: TreeLSTMs over a learnt tree of each image's objects."""

    encoder_type, decoder_type = TreeEncoder, TreeDecoder

    def __init__(self, setup: HeadSetup, options: TreeOptions, keep_means: bool = False) -> None:
        super().__init__(setup, options, keep_means)
        self.scorer = TreeScorer(setup, options)

    def losses(self, context: Context, pairs: Pairs) -> dict[str, Tensor]:
        if pairs.related is None:
            return {}
        tables = cast(Recurrence[_ScoredForest], context).layout.logits
        of_images = [
            F.binary_cross_entropy_with_logits(logits, related.float(), reduction="sum")
            / max(logits.numel(), 1)
            for logits, related in zip(tables, pairs.related, strict=True)
        ]
        filled = sum(len(logits) > 0 for logits in tables)
        return {"binary_loss": torch.stack(of_images).sum() / max(filled, 1)}

    def _arrange(self, objects: Objects, appearance: Tensor, words: Tensor) -> _ScoredForest:
        logits = self.scorer(objects, appearance, words)
        return _ScoredForest(objects, logits, input_order=self.scorer.as_original.is_set)

    def _decide_labels(self, objects: Objects, logits: Tensor) -> Tensor:
        return best_foreground(logits)
