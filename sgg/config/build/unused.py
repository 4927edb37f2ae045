"""Warning of settings that the user gave, and that the chosen head or detector never reads."""

import logging
from collections.abc import Iterator

from sgg.config.build.detector import is_external
from sgg.config.build.heads import protocol_of, unread_head_keys
from sgg.config.build.reid import REID
from sgg.config.load import Config
from sgg.config.roles import Keys, select_keys
from sgg.config.schema import DEFAULTS, HEAD
from sgg.structures.protocol import Protocol

logger = logging.getLogger(__name__)

_FASTER_RCNN_KEYS = select_keys(
    *("MODEL.BACKBONE.*", "MODEL.RESNETS.*", "MODEL.VGG.*", "MODEL.FPN.*", "MODEL.RPN.*")
)
_REID_KEYS = select_keys("REID.*", "DATASETS.UNLABELLED")
_SCENE_GRAPH_KEYS = select_keys(
    *("MODEL.R[OP]*", "MODEL.DETECTOR.*", "*_DETECTOR_CKPT", "INPUT.M*_SIZE_*", "CACHE.*"),
    *("*.BACKBONE.NORM", "*.FREEZE_CONV_BODY_AT", "TEST.RELATION.*", "TEST.CUSTUM_*"),
)
# A config file sets keys for every head, so only these choices count as a request in one.
_CHOICES = select_keys(f"{HEAD}.CAUSAL.FUSION_TYPE", f"{HEAD}.CAUSAL.CONTEXT_LAYER")


def warn_of_unused_settings(config: Config) -> None:
    """Log a warning for each cause that leaves some of the user's settings without effect."""
    settings = config.settings
    given = config.overrides | {key for key in _CHOICES if settings[key] != DEFAULTS[key]}
    for keys, cause in _unused(config):
        if listed := sorted(keys & given):
            logger.warning("%s: no effect, since %s.", ", ".join(listed), cause)


def _unused(config: Config) -> Iterator[tuple[Keys, str]]:
    if config.TASK == REID:
        yield _SCENE_GRAPH_KEYS, "the task is re-identification"
        if config.REID.CLASSIFIER == "linear":
            yield select_keys("REID.PARTIAL_FC.*"), "REID.CLASSIFIER is linear"
        return
    yield _REID_KEYS, "TASK is not reid"
    protocol, head = protocol_of(config), config.MODEL.ROI_RELATION_HEAD.PREDICTOR
    if protocol:
        yield unread_head_keys(config), f"the head {head} does not read that"
    if is_external(config):
        yield _FASTER_RCNN_KEYS, f"the detector is {config.MODEL.DETECTOR.NAME}, not FasterRCNN"
    if protocol not in (None, Protocol.SGDET) and config.DATASETS.DETECTIONS:
        yield select_keys("DATASETS.DETECTIONS"), f"{protocol} takes the ground truth's boxes"
