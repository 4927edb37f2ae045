"""Building the re-identification model from the config."""

from torch import nn

from sgg.config.build.faster_rcnn import VGG, resnet_shape
from sgg.config.load import Config
from sgg.models.reid.embedder import Embedder
from sgg.models.reid.memory import ExemplarMemory
from sgg.models.reid.model import LinearClassifier, ReidModel
from sgg.models.reid.partial_fc import PartialFC
from sgg.runtime.world import DistContext
from sgg.structures.batch import Size
from sgg.structures.errors import ConfigError

REID = "reid"  # the task's name


def crop_size(config: Config) -> Size:
    """Return the width and the height that crops are resized to."""
    return config.REID.CROP_WIDTH, config.REID.CROP_HEIGHT


def build_embedder(config: Config) -> Embedder:
    """Return an embedder with random weights."""
    if config.MODEL.BACKBONE.CONV_BODY == VGG:
        raise ConfigError(
            "MODEL.BACKBONE.CONV_BODY is VGG-16, but re-identification takes a ResNet. Set "
            "MODEL.WEIGHT hf://timm/resnet18.a1_in1k, or another such one."
        )
    return Embedder(
        resnet_shape(config.MODEL),
        last_stride=config.REID.LAST_STRIDE,
        projection=config.REID.PROJECTION,
        mean=config.INPUT.PIXEL_MEAN,
        std=config.INPUT.PIXEL_STD,
        bgr255=config.INPUT.TO_BGR255,
    )


def build_reid_model(
    config: Config, identities: int, exemplars: int, world: DistContext
) -> ReidModel:
    """Return a model with random weights, for that many identities and rows of the memory."""
    embedder, reid = build_embedder(config), config.REID
    memory = ExemplarMemory(
        exemplars,
        embedder.width,
        world,
        temperature=reid.MEMORY.TEMPERATURE,
        momentum_per_epoch=reid.MEMORY.MOMENTUM_PER_EPOCH,
        neighbours=reid.MEMORY.NEIGHBOURS,
        neighbours_from=reid.MEMORY.NEIGHBOURS_FROM_EPOCH,
    )
    return ReidModel(
        embedder,
        _classifier(config, identities, embedder.width, world) if identities else None,
        memory if exemplars else None,
        world,
        triplet_margin=reid.TRIPLET_MARGIN,
        triplet_weight=reid.TRIPLET_WEIGHT,
        triplet_normalised=reid.TRIPLET_NORMALISED,
        memory_weight=reid.MEMORY.LOSS_FRACTION,
    )


def _classifier(config: Config, identities: int, width: int, world: DistContext) -> nn.Module:
    reid = config.REID
    if reid.CLASSIFIER == "linear":
        return LinearClassifier(identities, width, smoothing=reid.LABEL_SMOOTHING)
    return PartialFC(
        identities,
        width,
        world,
        seed=config.SEED,
        sample_rate=reid.PARTIAL_FC.SAMPLE_RATE,
        scale=reid.PARTIAL_FC.SCALE,
        margin=reid.PARTIAL_FC.MARGIN,
        angular=reid.PARTIAL_FC.ANGULAR,
    )
