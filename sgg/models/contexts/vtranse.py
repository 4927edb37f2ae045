"""The VTransE context (Zhang et al., 2017): each object alone, and a pair as a difference."""

import math

import torch
from torch import Tensor, nn

from sgg.models.contexts.base import POSITION_WIDTH, Context, ObjectContext, normed_position
from sgg.models.contexts.recurrent import ContextOptions
from sgg.models.features.geometry import box_code
from sgg.models.layers.common import PerClassLinear, RunningMean, normal_init, uniform_init
from sgg.models.outputs import Objects
from sgg.models.relation.head import HeadSetup


class VTransEContext(ObjectContext):
    """The context of VTransE, which reads each object alone.

    As in the original, it classifies objects even where labels are given, and may say background.
    """

    def __init__(self, setup: HeadSetup, options: ContextOptions) -> None:
        super().__init__(setup, options.embed_dim)
        width = setup.feature_dim + options.embed_dim + POSITION_WIDTH
        self.position = normed_position()
        self.to_logits = uniform_init(PerClassLinear(width, len(self.classes), "objects"))
        self.to_edges = uniform_init(nn.Linear(width, options.hidden_dim))
        self.object_mean = RunningMean(width)
        self.edge_mean = RunningMean(setup.feature_dim + POSITION_WIDTH)

    def forward(self, objects: Objects, appearance: Tensor) -> Context:
        position = self.position(box_code(objects))
        inputs = torch.cat([appearance, self.embed_input.of_objects(objects), position], 1)
        placed = torch.cat([appearance, position], 1)
        if self.training:
            self.object_mean.update(inputs)
            self.edge_mean.update(placed)
        logits = self.to_logits(inputs).float()
        labels = logits.argmax(1)
        return Context(logits, labels, self._edges(placed, self.embed_label(labels)))

    def counterfactual_edges(self, context: Context) -> Tensor:
        words = self._mean_logits().softmax(1) @ self.embed_label.weight
        return self._edges(self.edge_mean.mean[None], words).expand(context.labels.shape[0], -1)

    def counterfactual_logits(self, context: Context) -> Tensor:
        return self._mean_logits().expand(context.labels.shape[0], -1)

    def _mean_logits(self) -> Tensor:
        return self.to_logits(self.object_mean.mean[None]).float()

    def _edges(self, placed: Tensor, words: Tensor) -> Tensor:
        return self.to_edges(torch.cat([placed, words], 1)).relu_()


class Translation(nn.Module):
    """VTransE's replacement for `PairContext`: a pair is its subject minus its object."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.roles = normal_init(nn.Linear(hidden, 2 * width), std=10 / math.sqrt(hidden))

    def forward(self, edges: Tensor) -> Tensor:
        as_subject, as_object = self.roles(edges).chunk(2, dim=1)
        return torch.stack([as_subject, -as_object])
