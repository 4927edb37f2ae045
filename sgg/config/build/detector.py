"""Building a detector of any kind from the config."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import sgg.models.detectors.hub
import sgg.models.detectors.open_vocab  # noqa: F401
from sgg.config.build.faster_rcnn import build_faster_rcnn
from sgg.config.build.heads import protocol_of
from sgg.config.build.options import read_options
from sgg.config.load import Config
from sgg.config.schema import HEAD, flatten
from sgg.formats.given_objects import LabelMap
from sgg.formats.records import clean_name
from sgg.models.detectors.base import (
    DETECTORS,
    Detector,
    DetectorSetup,
    GivenBoxes,
    PixelFormat,
    finds_nothing,
)
from sgg.models.detectors.external import ExternalDetections
from sgg.models.detectors.faster_rcnn.model import FasterRCNN
from sgg.models.detectors.precomputed import PrecomputedDetections
from sgg.models.layers.common import without_weights
from sgg.models.relation.head import HEADS
from sgg.structures.errors import ConfigError, suggest
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary

DETECTOR = "MODEL.DETECTOR"
DETECTOR_CKPT = "MODEL.PRETRAINED_DETECTOR_CKPT"
_RENAME_HINT = (
    "Map them to the model's names with MODEL.DETECTOR.RENAME.old new, or let the head classify "
    "the boxes with MODEL.DETECTOR.RELABEL True."
)


def is_external(config: Config) -> bool:
    """Return whether the detector is external: one that brings its own weights."""
    return DETECTORS[config.MODEL.DETECTOR.NAME].is_external


def head_protocol(config: Config) -> Protocol | None:
    """Return the protocol that the head runs in. It treats external detections as given boxes."""
    protocol = protocol_of(config)
    if protocol and _classifies_boxes(config):
        return Protocol.PREDCLS
    if protocol is Protocol.SGDET and (config.DATASETS.DETECTIONS or is_external(config)):
        return Protocol.SGCLS if config.MODEL.DETECTOR.RELABEL else Protocol.PREDCLS
    return protocol


def needs_detector(config: Config) -> bool:
    """Return whether the model needs a detector, and so images.

    A head that reads no appearance needs neither, once labels are given.
    """
    protocol = protocol_of(config)
    if protocol is Protocol.PREDCLS and _classifies_boxes(config):
        return _reads_appearance(config)
    if head_protocol(config) is not Protocol.PREDCLS or config.MODEL.ATTRIBUTE_ON:
        return True
    return _reads_appearance(config) or not (
        protocol is Protocol.PREDCLS or _is_precomputed(config)
    )


def detector_options(config: Config) -> Any:
    """Return the detector's checked `Options`."""
    model, chosen = config.MODEL, config.MODEL.DETECTOR
    cls = DETECTORS[chosen.NAME]
    options = read_options(
        cls.Options, chosen.OPTIONS, key=f"{DETECTOR}.OPTIONS", owner=chosen.NAME
    )
    if chosen.RELABEL and model.RELATION_ON and not _reads_appearance(config):
        raise ConfigError(
            f"{DETECTOR}.RELABEL is True, but {model.ROI_RELATION_HEAD.PREDICTOR} reads no "
            f"appearance, so it cannot classify a box. Set it False, or choose another head."
        )
    return options


def build_detector(config: Config, vocabulary: Vocabulary, *, on_meta: bool = False) -> Detector:
    """Return the detector that the config names, or a stand-in if the model needs none."""
    options = detector_options(config)
    cls, setup = DETECTORS[config.MODEL.DETECTOR.NAME], _setup(config, vocabulary)
    if not needs_detector(config):
        return GivenBoxes(setup, GivenBoxes.Options())
    if cls is FasterRCNN:
        with without_weights() if on_meta else nullcontext():
            return build_faster_rcnn(config.MODEL, setup)
    detector = cls(setup, options)
    _check_abilities(config, detector)
    return detector


def _check_abilities(config: Config, detector: Detector) -> None:
    setup, head = detector.setup, config.MODEL.ROI_RELATION_HEAD.PREDICTOR
    if setup.detects and setup.precomputed is None and not detector.finds_objects:
        raise finds_nothing(setup.name)
    if config.MODEL.RELATION_ON and _reads_appearance(config) and not detector.channels:
        raise ConfigError(
            f"{head} reads appearance, and the detector {setup.name} gives no feature maps as it "
            "is set up. Give it a backbone, or use a head that reads only boxes and labels, such "
            "as LabelGeometryPredictor."
        )
    if protocol_of(config) is Protocol.SGCLS and not (setup.needs_maps or detector.finds_objects):
        raise ConfigError(
            f"Neither {head} nor the detector {setup.name} can classify a box, as SGCls asks. "
            f"Choose another {HEAD}.PREDICTOR."
        )


def _setup(config: Config, vocabulary: Vocabulary) -> DetectorSetup:
    model, pixels, datasets = config.MODEL, config.INPUT, config.DATASETS
    setup = DetectorSetup(
        name=model.DETECTOR.NAME,
        vocabulary=vocabulary,
        pixel_format=PixelFormat(pixels.TO_BGR255, pixels.PIXEL_MEAN, pixels.PIXEL_STD),
        external=ExternalDetections(
            vocabulary,
            LabelMap(_renames(config, vocabulary), _RENAME_HINT),
            relabel=model.DETECTOR.RELABEL and model.RELATION_ON,
            min_score=model.ROI_HEADS.SCORE_THRESH,
            max_count=model.ROI_HEADS.DETECTIONS_PER_IMG,
            match_threshold=model.ROI_HEADS.FG_IOU_THRESHOLD,
            add_true_boxes=model.ROI_RELATION_HEAD.ADD_GTBOX_TO_PROPOSAL_IN_TRAIN,
        ),
        needs_maps=not is_external(config) or (model.RELATION_ON and _reads_appearance(config)),
        detects=_detects(config),
    )
    if not _is_precomputed(config):
        return setup
    precomputed = PrecomputedDetections(
        setup, datasets.DETECTIONS, datasets.ENCODING, datasets.DECIMAL
    )
    return replace(setup, precomputed=precomputed)


def _renames(config: Config, vocabulary: Vocabulary) -> dict[str, str]:
    given = flatten(config.MODEL.DETECTOR.RENAME)
    renames = {clean_name(old): clean_name(str(new)) for old, new in given}
    for old, new in renames.items():
        if new not in vocabulary.object_ids:
            raise ConfigError(
                f"{DETECTOR}.RENAME.{old} is {new!r}, which is not one of the model's classes."
                f"{suggest(new, vocabulary.objects)} Give a name that the data has."
            )
    return renames


def _classifies_boxes(config: Config) -> bool:
    return DETECTORS[config.MODEL.DETECTOR.NAME].classifies_boxes


def _detects(config: Config) -> bool:
    return protocol_of(config) in (None, Protocol.SGDET)


def _is_precomputed(config: Config) -> bool:
    return bool(config.DATASETS.DETECTIONS) and _detects(config)


def _reads_appearance(config: Config) -> bool:
    return bool(HEADS[config.MODEL.ROI_RELATION_HEAD.PREDICTOR].features)
