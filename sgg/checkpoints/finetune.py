"""The weights that a new training run starts from."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from sgg.compat import imagenet
from sgg.compat.names import is_backbone_body
from sgg.config.detector import head_protocol, is_outside
from sgg.config.faster_rcnn import VGG
from sgg.config.model import needs_detectors_attributes
from sgg.config.schema import HEAD, Settings
from sgg.engine.checkpoint import DETECTION, Checkpoint, read_checkpoint
from sgg.engine.class_names import vocabulary_of
from sgg.engine.datasets import Datasets
from sgg.engine.loading import check_attributes, merge_checkpoint_config
from sgg.engine.locating import locate_checkpoint
from sgg.engine.priors import start_detector, start_frequencies, start_word_vectors
from sgg.engine.transfer import (
    backbone_tensors,
    trained_tensors,
    with_new_names,
    without_attributes,
)
from sgg.engine.weights import load_tensors, match_tensors
from sgg.models.model import Model
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol

logger = logging.getLogger(__name__)

_ATTRIBUTE_ON = "MODEL.ATTRIBUTE_ON"


@dataclass(frozen=True)
class InitWeights:
    """No checkpoint means random weights."""

    config: CfgNode
    checkpoint: Checkpoint | None = None

    @property
    def is_backbone_only(self) -> bool:
        checkpoint = self.checkpoint
        return checkpoint is not None and checkpoint.tasks == ()

    def tasks(self) -> tuple[str, ...]:
        """Return what the model can do once it is trained."""
        protocol = head_protocol(self.config)
        if protocol is None:
            return (DETECTION,)
        trained = self.checkpoint is not None and DETECTION in self.checkpoint.tasks
        detects = trained or is_outside(self.config)
        protocols = [Protocol.PREDCLS]
        if not protocol.gives_labels:
            protocols += [Protocol.SGCLS, Protocol.SGDET] if detects else [Protocol.SGCLS]
        return (*([DETECTION] if detects else []), *map(str, protocols))


def resolve_init_weights(
    config: CfgNode,
    overrides: Mapping[str, Any],
    *,
    needs_detector: bool,
    has_attributes: bool = False,
) -> InitWeights:
    """Read, and if need be download, the weights that `config` names.

    Weights with attributes switch them on where the data `has_attributes`, unless `overrides` says no.
    """
    model = config.MODEL
    source = (model.RELATION_ON and model.PRETRAINED_DETECTOR_CKPT) or model.WEIGHT
    if source != model.WEIGHT and model.WEIGHT and not imagenet.is_imagenet_source(model.WEIGHT):
        logger.warning("MODEL.WEIGHT is not read, because PRETRAINED_DETECTOR_CKPT is given.")
    has_backbone = needs_detector and not is_outside(config)
    if not has_backbone and imagenet.is_imagenet_source(source):
        if needs_detector:
            logger.info("MODEL.WEIGHT is not read: %s brings its own.", model.DETECTOR.NAME)
        source = ""
    if not source or imagenet.is_imagenet_source(source):
        _check_untrained_detector(config)
    if not source:
        if has_backbone:
            _warn_of_random_backbone(model)
        return InitWeights(config)

    checkpoint, expected = _read(source, overrides)
    if expected and not model.ATTRIBUTE_ON and (_ATTRIBUTE_ON in overrides or not has_attributes):
        expected = expected | {_ATTRIBUTE_ON: False}
    start = InitWeights(
        merge_checkpoint_config(config, expected, checkpoint.path, overrides), checkpoint
    )
    if DETECTION not in checkpoint.tasks:
        _check_untrained_detector(start.config)
    if model.ATTRIBUTE_ON and not start.is_backbone_only:
        check_attributes(start.config, checkpoint)
    return start


def initialise(model: Model, start: InitWeights, datasets: Datasets) -> None:
    for dataset in datasets.train:
        model.detector.check_images(dataset.table.ids)
    if start.checkpoint is None:
        _start_priors(model, start, datasets, given=())
        return
    matched = match_tensors(model, start.checkpoint)
    if start.checkpoint.has_attributes and not model.vocabulary.attributes:
        matched = without_attributes(matched)
    if start.is_backbone_only:
        tensors = backbone_tensors(model, matched)
        _start_priors(model, start, datasets, tensors)
        load_tensors(model, tensors)
        return

    old, new = vocabulary_of(start.checkpoint, start.config), model.vocabulary
    old = old if new.attributes else replace(old, attributes=())
    _start_priors(model, start, datasets, matched.fitting(model.state_dict()) if old == new else ())
    if old != new:
        matched = with_new_names(model, matched, old)
    load_tensors(model, trained_tensors(model, matched))


def _start_priors(
    model: Model, start: InitWeights, datasets: Datasets, given: Collection[str]
) -> None:
    start_word_vectors(model, start.config, given)
    start_frequencies(model, start.config, datasets, given)
    start_detector(model, datasets, given)


def _read(source: str, overrides: Mapping[str, Any]) -> tuple[Checkpoint, Settings | None]:
    """Return the weights, and the settings that they expect."""
    if source.startswith(imagenet.HUB):
        repo = source.removeprefix(imagenet.HUB)
        settings = imagenet.timm_settings(repo)
        return Checkpoint(Path(repo), imagenet.timm_tensors(repo), tasks=()), settings
    in_catalog = source.startswith(imagenet.CATALOG)
    path = imagenet.catalog_file(source) if in_catalog else locate_checkpoint(source)
    if source != imagenet.VGG_WEIGHTS and (in_catalog or source.endswith(".pkl")):
        return Checkpoint(path, imagenet.caffe2_tensors(path), tasks=()), None
    checkpoint = read_checkpoint(path)
    tensors = checkpoint.tensors
    if "bn1.running_var" in tensors:  # a ResNet in torchvision's and timm's spelling
        # A convention, which the file does not state, so the command line may overrule it.
        usual = {k: v for k, v in imagenet.TORCH_RESNET_SETTINGS.items() if k not in overrides}
        return Checkpoint(path, imagenet.with_epsilon(tensors), tasks=()), usual
    if "features.0.weight" in tensors or all(map(is_backbone_body, tensors)):
        return Checkpoint(path, tensors, tasks=()), None
    return checkpoint, checkpoint.settings


def _warn_of_random_backbone(model: CfgNode) -> None:
    if model.BACKBONE.CONV_BODY == VGG:
        logger.warning(
            "The backbone starts from random weights. For those that the original starts from, "
            "set MODEL.WEIGHT %s.",
            imagenet.VGG_WEIGHTS,
        )
    elif model.RELATION_ON or model.BACKBONE.NORM == "frozen":
        logger.warning(
            "The backbone starts from random weights, and %s. For better results set "
            "MODEL.WEIGHT %stimm/resnet50.a1_in1k.",
            "stays so" if model.RELATION_ON else "needs MODEL.BACKBONE.NORM group for that",
            imagenet.HUB,
        )


def _check_untrained_detector(config: CfgNode) -> None:
    """Refuse the runs that would read a frozen layer which nothing has trained."""
    cure = "Give one as MODEL.PRETRAINED_DETECTOR_CKPT (tools/detector_pretrain_net.py makes one)"
    if head_protocol(config) is Protocol.SGDET:
        raise ConfigError(
            f"SGDet training needs a trained detector. {cure}, or use MODEL.DETECTOR.NAME Hub or "
            f"DATASETS.DETECTIONS, or set {HEAD}.USE_GT_BOX True."
        )
    if config.MODEL.RELATION_ON and not is_outside(config) and needs_detectors_attributes(config):
        raise ConfigError(
            f"This head predicts no attributes, so they need a trained detector. {cure}, or use "
            f"the {HEAD}.PREDICTOR MotifPredictor in SGCls."
        )
