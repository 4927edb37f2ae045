"""One head in one protocol, in a tiny model over a stand-in for a trained detector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from yacs.config import CfgNode

from sgg.config.loading import check_settings, make_config, read_config_file
from sgg.config.model import build_model
from sgg.config.schema import HEAD, OPTIONS
from sgg.models.detectors.base import Detector
from sgg.models.features.frequency import FrequencyBias, log_prior
from sgg.models.features.open_words import OpenWords
from sgg.models.model import Model
from sgg.models.objects import Objects
from sgg.models.prediction import Prediction
from sgg.models.relation.model import RelationModel
from sgg.structures.batch import Batch
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary
from sgg.testing.tiny import PROTOCOLS, TINY, random_batch

VOCABULARY = Vocabulary(
    tuple(f"object {n}" for n in range(5)),
    tuple(f"predicate {n}" for n in range(50)),
    tuple(f"attribute {n}" for n in range(3)),
)


@dataclass(frozen=True)
class HeadHarness:
    head: str
    protocol: Protocol
    options: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def config(self) -> CfgNode:
        chosen = TINY | PROTOCOLS[self.protocol] | {f"{HEAD}.PREDICTOR": self.head}
        chosen |= {f"{OPTIONS}.{name}": value for name, value in self.options.items()}
        given = check_settings(chosen | dict(self.settings), "The settings")
        return make_config(read_config_file("configs/scenes_small.yaml"), given)

    def model(self) -> RelationModel:
        """Return a new model, always the same, with made-up counts and word vectors."""
        torch.manual_seed(0)
        model = self.adopt(build_model(self.config, VOCABULARY))
        shape = (VOCABULARY.num_classes, VOCABULARY.num_classes, VOCABULARY.num_predicates)
        prior = log_prior(1e-3 + torch.rand(shape) ** 30)  # a long tail, as real counts have
        for module in model.modules():
            if isinstance(module, FrequencyBias):
                module.start_from(prior)
            elif isinstance(module, OpenWords):
                module.stored.normal_(std=module.stored.shape[1] ** -0.5)
        return model

    def adopt(self, model: Model) -> RelationModel:
        assert isinstance(model, RelationModel)
        model.detector.feature_maps = partial(_raw_maps, model.detector)  # type: ignore[method-assign]
        model.detect = partial(_detect, model.detector)
        return model

    def batch(self, counts: Sequence[int], seed: int = 0) -> Batch:
        attributes = len(VOCABULARY.attributes) if self.config.MODEL.ATTRIBUTE_ON else 0
        return random_batch(counts, seed, attributes=attributes)


def backward(model: Model, batch: Batch) -> dict[str, Tensor]:
    model.train().zero_grad()
    losses = model(batch)
    if (total := torch.stack([loss.float() for loss in losses.values()]).sum()).requires_grad:
        total.backward()
    return losses


@torch.no_grad()
def predict(model: Model, batch: Batch) -> list[Prediction]:
    return model.eval().predict(batch)


def _raw_maps(detector: Detector, batch: Batch) -> list[Tensor]:
    """Pixels tell boxes apart better than an untrained backbone does, and cost nothing."""
    assert batch.pixels is not None
    shifted = torch.cat([batch.pixels.roll(n, 3) for n in range(detector.channels // 3 + 1)], 1)
    return [
        shifted[:, : detector.channels, ::step, ::step].contiguous() for step in detector.strides
    ]


def _detect(detector: Detector, batch: Batch, protocol: Protocol) -> tuple[Objects, list[Tensor]]:
    """An untrained detector finds nothing. This finds the true boxes, and guesses from pixels."""
    if protocol.gives_labels:
        return detector.detect(batch, protocol)
    objects, maps = detector.detect(batch, Protocol.SGCLS)
    assert objects.logits is not None
    objects = replace(objects, logits=30 * objects.logits)  # as decided as a trained one's
    if protocol is Protocol.SGDET:
        shifts = torch.arange(VOCABULARY.num_classes, device=objects.boxes.device)[:, None] / 10
        objects = replace(objects, boxes_per_class=objects.boxes[:, None] + shifts)
    return objects, maps
