"""The retrieval model, which embeds an image's graph and its captions' graph as nearby codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from sgg.structures.batch import TensorFields
from sgg.structures.vocabulary import Vocabulary

_ROUNDS = 2
_DROPOUT = 0.2
_MARGIN = 1.0
_BETA = 1 / 9  # of the smooth L1 distance
_TEMPERATURE = 0.1


class LabelGraph(NamedTuple):
    """A graph of names alone, with no boxes and no scores."""

    entities: list[str]
    relations: list[tuple[int, int, str]]  # subject and object as rows of `entities`, predicate


@dataclass(frozen=True, eq=False)
class GraphBatch(TensorFields):
    """G graphs, with N entities and R relations in all. A name that is not known is 0."""

    size: int  # G
    entities: Tensor  # (N,) names
    owners: Tensor  # (N,) the graph of each entity
    pairs: Tensor  # (R, 2) subject then object, as rows of `entities`
    predicates: Tensor  # (R,) names

    @classmethod
    def of(cls, graphs: Sequence[LabelGraph], vocabulary: Vocabulary) -> Self:
        entities: list[tuple[int, int]] = []
        relations: list[tuple[int, int, int]] = []
        for owner, graph in enumerate(graphs):
            first = len(entities)
            entities += [(vocabulary.object_ids.get(name, 0), owner) for name in graph.entities]
            relations += [
                (first + subject, first + target, vocabulary.predicate_ids.get(name, 0))
                for subject, target, name in graph.relations
            ]
        nodes = torch.tensor(entities, dtype=torch.int64).view(-1, 2)
        edges = torch.tensor(relations, dtype=torch.int64).view(-1, 3)
        columns = (nodes[:, 0], nodes[:, 1], edges[:, :2], edges[:, 2])
        return cls(len(graphs), *(column.contiguous() for column in columns))


class BilinearAttention(nn.Module):
    """One round, which adds to every entity a summary of its graph's relations and their ends."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.relation, self.entity, self.update = (
            _affine(inputs, width) for inputs in (3 * width, width, width)
        )

    def forward(self, entities: Tensor, relations: Tensor, graphs: GraphBatch) -> Tensor:
        # A relation touches its own two ends, so the normalised incidence is their mean.
        ends = self.entity(entities).relu()[graphs.pairs].mean(1)
        products = self.relation(relations).relu() * ends
        summaries = _sum_by_graph(products, graphs.owners[graphs.pairs[:, 0]], graphs.size)
        return entities + self.update(summaries)[graphs.owners]


class RetrievalModel(nn.Module):
    """The encoder of image graphs and caption graphs (Tang et al., CVPR 2020).

    Args:
        vocabulary: the prefixed names of image and caption graphs, which share no embedding.
        width: the width of the name embeddings. A graph's code is twice as wide.
        loss: "triplet" or "contrastive".
    """

    def __init__(self, vocabulary: Vocabulary, width: int, loss: str = "triplet") -> None:
        super().__init__()
        self.vocabulary, self._loss = vocabulary, loss
        self.entity, self.subject, self.object, self.predicate = (
            nn.Embedding(rows, width, padding_idx=0)
            for rows in (*[len(vocabulary.objects) + 1] * 3, vocabulary.num_predicates)
        )
        self.rounds = nn.ModuleList(BilinearAttention(width) for _ in range(_ROUNDS))
        self.output = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2 * width), nn.ReLU()
        )

    def encode(self, graphs: GraphBatch) -> Tensor:
        """Return the (G, 2 × width) codes."""
        subjects, objects = graphs.entities[graphs.pairs].unbind(1)
        parts = self.subject(subjects), self.object(objects), self.predicate(graphs.predicates)
        entities, relations = self.entity(graphs.entities), torch.cat(parts, 1)
        for attention in self.rounds:
            entities = attention(entities, relations, graphs)
        return self.output(_sum_by_graph(entities, graphs.owners, graphs.size)).float()

    def forward(self, batch: GraphBatch) -> dict[str, Tensor]:
        """Return the loss of B image graphs, which are followed by their B caption graphs."""
        loss = triplet_loss if self._loss == "triplet" else contrastive_loss
        return {f"loss_{self._loss}": loss(*self.encode(batch).chunk(2))}


def triplet_loss(images: Tensor, captions: Tensor) -> Tensor:
    """Return the margin loss of (B, D) codes, with every other sample as a negative.

    This is the expectation of the published loss, whose two terms draw one negative at random.
    """
    rows, columns = torch.broadcast_tensors(images[:, None], captions[None])
    distances = F.smooth_l1_loss(rows, columns, reduction="none", beta=_BETA).mean(2)
    hinges = (_MARGIN + distances.diagonal()[:, None] - distances).relu()
    count = len(images)
    return 2 * (hinges.sum() - hinges.diagonal().sum()) / (count * (count - 1))


def contrastive_loss(images: Tensor, captions: Tensor) -> Tensor:
    """Return the cross-entropy of each caption's choice among the images, by cosine (InfoNCE)."""
    logits = F.normalize(captions) @ F.normalize(images).T / _TEMPERATURE
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def _affine(inputs: int, outputs: int) -> nn.Module:
    """Return a linear layer behind dropout, whose whole weight has one learnt norm."""
    layer = weight_norm(nn.Linear(inputs, outputs), dim=None)  # type: ignore[arg-type]
    return nn.Sequential(nn.Dropout(_DROPOUT), layer)


def _sum_by_graph(rows: Tensor, owners: Tensor, graphs: int) -> Tensor:
    rows = rows.float()  # a sum over thousands of relations overflows in half precision
    return rows.new_zeros(graphs, rows.shape[1]).index_add(0, owners, rows)
