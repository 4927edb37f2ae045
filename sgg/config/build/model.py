"""Validating a config, and building a whole model from it."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from sgg.config.build.debias import build_debiasing, debias_options, label_smoothing
from sgg.config.build.detector import build_detector, detector_options, head_protocol
from sgg.config.build.faster_rcnn import build_pooler, build_sampler
from sgg.config.build.heads import build_head, head_options, protocol_of
from sgg.config.load import Config, Section
from sgg.config.schema import HEAD, Settings
from sgg.models.base import DetectorModel, Model
from sgg.models.detectors.base import Detector
from sgg.models.features.pooling import BoxFeatures, Pooler
from sgg.models.features.union import UnionFeatures
from sgg.models.layers.common import without_weights
from sgg.models.relation.head import HEADS, Feature
from sgg.models.relation.model import RelationModel, RelationRules
from sgg.models.relation.pairs import PairSampler
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def validate_config(config: Config) -> None:
    """Check the settings of the head, the debiasing method and the detector, reading no data.

    Raises:
        ConfigError: if one of them is unknown, or does not accept its options or other settings.
    """
    if config.TASK:
        raise ConfigError(
            f"TASK is {config.TASK}, and this command is for scene graphs. Use `sgg train`."
        )
    if protocol := protocol_of(config):
        head_options(config)
        causal = config.MODEL.ROI_RELATION_HEAD.CAUSAL
        is_nie = causal.EFFECT_TYPE == "NIE" and causal.CONTEXT_LAYER != "vtranse"
        if is_nie and protocol.gives_labels:
            logger.warning("In PredCls the NIE is exactly zero, so all predicates tie. Use TDE.")
    debias_options(config)
    detector_options(config)


def build_model(
    config: Config,
    vocabulary: Vocabulary,
    *,
    on_meta: bool = False,
    predicate_counts: Sequence[float] | None = None,
    trained_with: Settings | None = None,
) -> Model:
    """Return a relation model with new weights, or a detector if MODEL.RELATION_ON is False.

    Args:
        config: the settings.
        vocabulary: the model's classes.
        on_meta: build the large modules on the meta device, for a checkpoint to fill.
        predicate_counts: the number of training pairs with each predicate, for debiasing.
        trained_with: the settings of the checkpoint to test, or None for a model to train.

    Raises:
        ConfigError: if the settings contradict one another or the vocabulary.
    """
    model, task = config.MODEL, head_protocol(config)
    if not model.ATTRIBUTE_ON:
        vocabulary = replace(vocabulary, attributes=())
    if task is None:
        detector = build_detector(config, vocabulary, on_meta=on_meta)
        _check_attributes(config, detector)
        return DetectorModel(detector, vocabulary, protocol=None)

    head = build_head(config, vocabulary, task)
    debiasing = build_debiasing(config, head, predicate_counts, trained_with)
    detector = build_detector(config, vocabulary, on_meta=on_meta)
    _check_attributes(config, detector)
    width, twin = model.ROI_BOX_HEAD.MLP_HEAD_DIM, detector.predicts_attributes
    object_features = union_features = None
    with without_weights() if on_meta else nullcontext():
        if Feature.APPEARANCE in head.features:
            pooler = _pooler(model, detector)
            object_features = BoxFeatures(pooler, detector.channels, width, twin=twin)
        if Feature.UNION in head.features:
            union_features = UnionFeatures(
                _pooler(model, detector),
                detector.channels,
                width,
                all_levels=model.ROI_RELATION_HEAD.POOLING_ALL_LEVELS,
                separate_layout=Feature.LAYOUT in head.features,
                twin=twin,
            )
    features = object_features, union_features
    return RelationModel(detector, *features, head, _rules(config), debiasing, protocol_of(config))


def head_predicts_attributes(config: Config) -> bool:
    """Return whether the head predicts attributes. In PredCls they are given, with the labels."""
    if not config.MODEL.ATTRIBUTE_ON or head_protocol(config) in (None, Protocol.PREDCLS):
        return False
    return HEADS[config.MODEL.ROI_RELATION_HEAD.PREDICTOR].predicts_attributes


def needs_detector_attributes(config: Config) -> bool:
    """Return whether attributes must come from the detector."""
    are_given = protocol_of(config) is Protocol.PREDCLS
    return config.MODEL.ATTRIBUTE_ON and not are_given and not head_predicts_attributes(config)


def _check_attributes(config: Config, detector: Detector) -> None:
    model = config.MODEL
    if not model.ATTRIBUTE_ON:
        return
    if not detector.setup.vocabulary.attributes:
        raise ConfigError(
            "MODEL.ATTRIBUTE_ON is True, but the model's vocabulary, which comes from its training "
            "data, has no attributes. Set it False, or train on objects that have 'attributes'."
        )
    if model.ROI_BOX_HEAD.MLP_HEAD_DIM % 2:
        raise ConfigError(
            "With MODEL.ATTRIBUTE_ON, MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM is halved. Make it even."
        )
    if not detector.predicts_attributes and needs_detector_attributes(config):
        raise ConfigError(
            f"MODEL.ATTRIBUTE_ON is True, but the detector {detector.setup.name} predicts no "
            f"attributes, so the head must: set {HEAD}.PREDICTOR MotifPredictor and, for SGDet, "
            "MODEL.DETECTOR.RELABEL True. Or set MODEL.ATTRIBUTE_ON False."
        )


def _pooler(model: Section, detector: Detector) -> Pooler:
    if not detector.is_external:
        return build_pooler(model, detector.strides)
    head, scales = model.ROI_BOX_HEAD, tuple(1 / stride for stride in detector.strides)
    return Pooler(scales, head.POOLER_RESOLUTION, head.POOLER_SAMPLING_RATIO)


def _rules(config: Config) -> RelationRules:
    head = config.MODEL.ROI_RELATION_HEAD
    return RelationRules(
        sampler=PairSampler(
            build_sampler(head),
            per_relation=head.NUM_SAMPLE_PER_GT_REL,
            match_threshold=config.MODEL.ROI_HEADS.FG_IOU_THRESHOLD,
            overlapping_negatives=head.REQUIRE_BOX_OVERLAP,
        ),
        label_smoothing=label_smoothing(config),
        test_overlapping_only=config.TEST.RELATION.REQUIRE_OVERLAP,
        pairs_per_chunk=config.TEST.RELATION.PAIRS_PER_CHUNK,
        nms_threshold=config.TEST.RELATION.NMS,
    )
