"""The role of each config key, and the sets of keys that follow from the roles.

Checkpoints, resuming, the detector cache, `sgg table` and `sgg predict` each ask here which keys
concern them. Every exception to a role is listed below, with its reason.
"""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sgg.config.schema import DEFAULTS_TEXT, HEAD, OPEN_NODES, Settings

Keys = frozenset[str]  # of defaults.yaml; an open node stands for every key below it

ROLES = {
    "runtime": "where, how verbosely and in how much memory a command runs",
    "data": "which annotations, images and detections are read",
    "detector": "the detector's output for an image",
    "model": "the rest of the model, in training and in testing",
    "training": "training only",
    "testing": "validation and testing",
    "predict": "the defaults of `sgg predict` and `sgg.load`",
}
_LINE = re.compile(r"^( *)(\w+):(?: (\S.*?))?(?:  # (?:\[(\w+)\] )?(.*))?$", re.MULTILINE)


class Declaration(NamedTuple):
    """A key's line in defaults.yaml: `KEY: default  # [role] meaning`."""

    key: str
    default: str
    role: str
    meaning: str


def declarations() -> Iterator[Declaration]:
    """Yield the declaration of each key, in the file's order."""
    path: list[str] = []
    for indent, name, default, role, meaning in _LINE.findall(DEFAULTS_TEXT):
        path[len(indent) // 2 :] = [name]
        if default:
            yield Declaration(".".join(path), default, role, meaning)


_ROLE_OF = {each.key: each.role for each in declarations()}


def select_keys(*patterns: str) -> Keys:
    """Return the keys that have one of these roles, or match one of these shell patterns.

    Raises:
        KeyError: if a pattern selects nothing, as it would once its key is renamed.
    """
    selected: set[str] = set()
    for pattern in patterns:
        found = [key for key, role in _ROLE_OF.items() if role == pattern]
        found = found or fnmatch.filter(_ROLE_OF, pattern)
        if not found:
            raise KeyError(f"{pattern} is no role, and matches no config key")
        selected.update(found)
    return frozenset(selected)


def only(settings: Mapping[str, Any], keys: Keys) -> Settings:
    """Return the settings that are among `keys`."""
    return {key: value for key, value in settings.items() if _declared_key(key) in keys}


def without(settings: Mapping[str, Any], keys: Keys) -> Settings:
    """Return the settings that are not among `keys`."""
    return {key: value for key, value in settings.items() if _declared_key(key) not in keys}


def _declared_key(key: str) -> str:
    if key in _ROLE_OF:
        return key
    return next((node for node in OPEN_NODES if key.startswith(f"{node}.")), key)


INIT_WEIGHTS = select_keys("MODEL.WEIGHT", "MODEL.PRETRAINED_DETECTOR_CKPT")
# A testing key that heads are built with, so that one may read it in SGDet training too.
LATE_NMS = "TEST.RELATION.LATER_NMS_PREDICTION_THRES"
NEW_SOLVER = "SOLVER.UPDATE_SCHEDULE_DURING_LOAD"

# Never taken from a checkpoint, as they belong to the machine or the command that wrote it.
LOCAL = INIT_WEIGHTS | select_keys(
    "*_DIR", "CACHE.*", "MODEL.DEVICE", "DTYPE", "TEST.CUSTUM_*", "DATASETS.TO_TEST"
)

# Always taken from a checkpoint: the detector keys that its weights depend on. Few of them show in
# the tensors' shapes.
FIXED_BY_WEIGHTS = select_keys(
    *("INPUT.PIXEL_*", "INPUT.TO_BGR255", "MODEL.DETECTOR.NAME", "MODEL.ATTRIBUTE_ON"),
    *("*.CONV_BODY", "*.BACKBONE.NORM", "*.RESNETS.*", "*.VGG.*", "*.GROUP_NORM.*", "*.FPN.*"),
    *("*.ANCHOR_STRIDE", "*.POOLER_*", "*.BBOX_REG_WEIGHTS", "*.USE_BINARY_LOSS"),
    *("REID.LAST_STRIDE", "REID.PROJECTION"),
)

# The detector keys that an external detector reads too. The others are Faster R-CNN's alone.
EXTERNAL_DETECTOR = select_keys("detector") & select_keys(
    "INPUT.*", "MODEL.DETECTOR.*", "MODEL.ROI_HEADS.*", "MODEL.ATTRIBUTE_ON", f"{HEAD}.*"
)

# Not part of the name of a table's run.
NOT_IN_TABLE_RUN = select_keys("runtime", "predict")

# Not part of the identity of a `sgg predict` run, which holds the detector and thresholds in
# effect. Stored identities have two runtime keys and the training keys outside SOLVER, but no TASK.
NOT_IN_PREDICT_RUN = select_keys("runtime", "data", "predict", "SOLVER.*", "GLOVE_DIR", "TASK") - {
    "TEST.SAVE_PREDICTIONS",
    "TEST.RELATION.PAIRS_PER_CHUNK",
}
NOT_IN_PREDICT_RUN |= select_keys("REID.*", "RETRIEVAL.*")


def resumable_keys(settings: Settings) -> Keys:
    """Return the keys that may change when a run resumes with these settings.

    The `data` keys are among them because the annotations and detections are compared by digest.
    """
    keys = select_keys("runtime", "data", "testing", "predict")
    # Also the precision, the length of the run, when to validate, and what only a new run reads.
    keys |= select_keys("DTYPE", "*.MAX_ITER", "*_VAL", "*.VAL_PERIOD", "GLOVE_DIR", NEW_SOLVER)
    if settings[NEW_SOLVER]:
        keys |= select_keys("SOLVER.*") - {"SOLVER.OPTIMIZER"}
    is_sgdet = settings["MODEL.RELATION_ON"] and not settings[f"{HEAD}.USE_GT_BOX"]
    return keys - {LATE_NMS} if is_sgdet else keys
