"""What the contract checks run on: a tiny model, synthetic batches, and an assertion."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from sgg.config.build.model import build_model
from sgg.config.load import Config, check_settings, make_config, read_shipped_config
from sgg.config.schema import HEAD, OPTIONS, Settings
from sgg.models.base import Model
from sgg.models.detectors.base import Detector
from sgg.models.features.frequency import FrequencyBias, log_prior
from sgg.models.features.words import OpenWords
from sgg.models.outputs import Objects, Prediction
from sgg.models.relation.model import RelationModel
from sgg.ops.permutation import seeded
from sgg.structures.batch import Annotation, Batch, Size
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary


def require(holds: object, message: str) -> None:
    """Raise an `AssertionError` with `message` unless the condition holds, also under `-O`."""
    if not holds:
        raise AssertionError(message)


# Laid over scenes_small.yaml.
TINY: Settings = {
    "MODEL.DEVICE": "cpu",
    "INPUT.MIN_SIZE_TRAIN": 80,
    "INPUT.MIN_SIZE_TEST": 80,
    "MODEL.GROUP_NORM.NUM_GROUPS": 2,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 8,
    "MODEL.RPN.RPN_MID_CHANNEL": 8,
    "MODEL.ROI_HEADS.SCORE_THRESH": 0.05,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 3,
    "MODEL.ROI_BOX_HEAD.POOLER_SCALES": (0.25, 0.125),
    "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 16,
    f"{HEAD}.CONTEXT_POOLING_DIM": 24,
    f"{HEAD}.CONTEXT_HIDDEN_DIM": 8,
    f"{HEAD}.EMBED_DIM": 4,
    f"{HEAD}.TRANSFORMER.OBJ_LAYER": 2,
    f"{HEAD}.TRANSFORMER.REL_LAYER": 1,
    f"{HEAD}.TRANSFORMER.NUM_HEAD": 2,
    f"{HEAD}.TRANSFORMER.KEY_DIM": 4,
    f"{HEAD}.TRANSFORMER.VAL_DIM": 6,
    f"{HEAD}.TRANSFORMER.INNER_DIM": 16,
}
PROTOCOLS: dict[str, Settings] = {
    "predcls": {f"{HEAD}.USE_GT_BOX": True, f"{HEAD}.USE_GT_OBJECT_LABEL": True},
    "sgcls": {f"{HEAD}.USE_GT_BOX": True, f"{HEAD}.USE_GT_OBJECT_LABEL": False},
    "sgdet": {f"{HEAD}.USE_GT_BOX": False, f"{HEAD}.USE_GT_OBJECT_LABEL": False},
}


def random_batch(
    counts: Sequence[int], seed: int = 0, size: Size = (96, 64), *, attributes: int = 0
) -> Batch:
    """Return random images with `counts` boxes each, whose neighbours in the list are related.

    Labels run from 1 to 5 and predicates from 1 to 3. Each box has one of the `attributes`.
    """
    generator, annotations = seeded(seed), []
    for count in counts:
        corners = torch.rand(count, 2, generator=generator) * (torch.tensor(size) - 30)
        ends = corners + 8 + 20 * torch.rand(count, 2, generator=generator)
        rows = torch.arange(count)
        relations = torch.stack([rows[:-1], rows[1:], 1 + rows[:-1] % 3], 1)
        described = torch.eye(1 + attributes)[1 + rows % attributes] if attributes else None
        annotations.append(
            Annotation(torch.cat([corners, ends], 1), 1 + rows % 5, relations, described)
        )
    pixels = torch.randn(len(counts), 3, size[1], size[0], generator=generator)
    colours = (pixels.sigmoid() * 255).byte().permute(0, 2, 3, 1).numpy()
    photos, seeds = tuple(map(Image.fromarray, colours)), tuple(range(len(counts)))
    return Batch(pixels, (size,) * len(counts), tuple(annotations), seeds, photos=photos)


VOCABULARY = Vocabulary(
    tuple(f"object {n}" for n in range(5)),
    tuple(f"predicate {n}" for n in range(50)),
    tuple(f"attribute {n}" for n in range(3)),
)


@dataclass(frozen=True)
class HeadHarness:
    """A head in a tiny model for one protocol, with synthetic batches."""

    head: str
    protocol: Protocol
    options: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def config(self) -> Config:
        chosen = TINY | PROTOCOLS[self.protocol] | {f"{HEAD}.PREDICTOR": self.head}
        chosen |= {f"{OPTIONS}.{name}": value for name, value in self.options.items()}
        given = check_settings(chosen | dict(self.settings), "The settings")
        return make_config(read_shipped_config("scenes_small.yaml"), given)

    def model(self) -> RelationModel:
        """Return a new model, always the same, with synthetic counts and word vectors."""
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
        """Return the model, with stand-ins for its untrained backbone and detector."""
        assert isinstance(model, RelationModel)
        model.detector.feature_maps = partial(_raw_maps, model.detector)  # type: ignore[method-assign]
        model.detect = partial(_detect, model.detector)
        return model

    def batch(self, counts: Sequence[int], seed: int = 0) -> Batch:
        attributes = len(VOCABULARY.attributes) if self.config.MODEL.ATTRIBUTE_ON else 0
        return random_batch(counts, seed, attributes=attributes)


def backward(model: Model, batch: Batch) -> dict[str, Tensor]:
    """Return the losses of a training pass, having computed their gradients."""
    model.train().zero_grad()
    losses = model(batch)
    if (total := torch.stack([loss.float() for loss in losses.values()]).sum()).requires_grad:
        total.backward()
    return losses


@torch.no_grad()
def predict(model: Model, batch: Batch) -> list[Prediction]:
    """Return the predictions of the model in eval mode."""
    return model.eval().predict(batch)


def _raw_maps(detector: Detector, batch: Batch) -> list[Tensor]:
    """Return pixels as maps: they tell boxes apart better than an untrained backbone does."""
    assert batch.pixels is not None
    shifted = torch.cat([batch.pixels.roll(n, 3) for n in range(detector.channels // 3 + 1)], 1)
    return [
        shifted[:, : detector.channels, ::step, ::step].contiguous() for step in detector.strides
    ]


def _detect(detector: Detector, batch: Batch, protocol: Protocol) -> tuple[Objects, list[Tensor]]:
    """Return the ground-truth boxes, classified from pixels. An untrained detector finds none."""
    if protocol.gives_labels:
        return detector.detect(batch, protocol)
    objects, maps = detector.detect(batch, Protocol.SGCLS)
    assert objects.logits is not None
    objects = replace(objects, logits=30 * objects.logits)  # as decided as a trained one's
    if protocol is Protocol.SGDET:
        shifts = torch.arange(VOCABULARY.num_classes, device=objects.boxes.device)[:, None] / 10
        objects = replace(objects, boxes_per_class=objects.boxes[:, None] + shifts)
    return objects, maps
