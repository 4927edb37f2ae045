"""The config keys, their defaults, and the values that each may take."""

import ast
import math
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sgg.config.yaml_file import parse_shipped_yaml
from sgg.structures.errors import suggest

Settings = dict[str, Any]  # by dotted key
HEAD = "MODEL.ROI_RELATION_HEAD"
PREDICTOR, OPTIONS = f"{HEAD}.PREDICTOR", f"{HEAD}.OPTIONS"
METHOD, METHOD_OPTIONS = f"{HEAD}.DEBIAS.METHOD", f"{HEAD}.DEBIAS.OPTIONS"
EFFECT = f"{HEAD}.CAUSAL.EFFECT_TYPE"
SMALLEST_DETECTOR_SIZE = 32
RESNET_DEPTHS = (10, 18, 34, 50, 101, 152)  # not imported from the backbone, which loads torch
# Any key may lie below these nodes. Each holds the options of the head, method or detector that
# the other key names.
OPEN_NODES = {
    OPTIONS: PREDICTOR,
    METHOD_OPTIONS: METHOD,
    "MODEL.DETECTOR.OPTIONS": "MODEL.DETECTOR.NAME",
    "MODEL.DETECTOR.RENAME": "MODEL.DETECTOR.NAME",
}


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of a nested mapping, with its dotted key."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def literal(value: Any) -> Any:
    """Return text as a Python literal where it is one, as in yacs, and lists as tuples."""
    if isinstance(value, str):
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        try:
            parsed = ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return value
        value = parsed if isinstance(parsed, str | int | float | tuple | list | None) else value
    if isinstance(value, list | tuple):
        return tuple(item if isinstance(item, str) else literal(item) for item in value)
    return value


DEFAULTS_TEXT = Path(__file__).with_name("defaults.yaml").read_text(encoding="utf-8")
DEFAULTS: Settings = {
    key: tuple(value) if isinstance(value, list) else value
    for key, value in flatten(parse_shipped_yaml(DEFAULTS_TEXT))
}

CHOICES: dict[str, tuple[str | None, ...]] = {
    "DTYPE": ("float32", "float16", "bfloat16"),
    "DATASETS.DECIMAL": (None, ".", ","),
    "DATASETS.TO_TEST": (None, "train", "val", "test"),
    "MODEL.BACKBONE.CONV_BODY": (*(f"R-{depth}-FPN" for depth in RESNET_DEPTHS), "VGG-16"),
    "MODEL.BACKBONE.NORM": ("frozen", "group"),
    f"{HEAD}.CAUSAL.CONTEXT_LAYER": ("motifs", "vctree", "vtranse"),
    f"{HEAD}.CAUSAL.FUSION_TYPE": ("sum", "gate"),
    EFFECT: ("none", "TDE", "NIE", "TE"),
    "REID.CLASSIFIER": ("linear", "partial_fc"),
    "RETRIEVAL.LOSS": ("triplet", "contrastive"),
    "RETRIEVAL.RANK_BY": ("both", "model", "search"),
    "SOLVER.OPTIMIZER": ("SGD", "AdamW"),
    "SOLVER.WARMUP_METHOD": ("linear", "constant"),
    "SOLVER.SCHEDULE.TYPE": ("WarmupMultiStepLR", "WarmupReduceLROnPlateau", "WarmupCosineLR"),
}

# A key takes the bounds of the first row that has a matching pattern.
# Other numbers may not be negative.
_BOUNDS: list[tuple[float, float, str]] = [
    (-math.inf, math.inf, "*.PIXEL_MEAN *.STRADDLE_THRESH *_AT *_PER_IMG *_TOPN"),
    (0, 0.5, "INPUT.HUE"),
    (0, 0.99, "DATASETS.HOLD_OUT *DROPOUT_RATE SOLVER.MOMENTUM"),
    (0, 1, "*_FRACTION *_PROB_TRAIN *_THRESH *_THRES *IOU_THRESHOLD *.NMS"),
    (0, 1, "PREDICT.*_SCORE PREDICT.SHOW_FROM"),
    (0, 1, "REID.LABEL_SMOOTHING *.SAMPLE_RATE"),
    (1, 2, "REID.LAST_STRIDE"),
    (1, math.inf, "REID.CROP*"),
    (1e-9, math.inf, "REID.*.SCALE REID.*.TEMPERATURE"),
    (0, 1, "RETRIEVAL.*_SCORE"),
    (1, math.inf, "RETRIEVAL.TEST_IMAGES RETRIEVAL.GALLERY_SIZES"),
    (SMALLEST_DETECTOR_SIZE, math.inf, "PREDICT.DETECTOR_SIZE"),
    (1, math.inf, "*_PER_BATCH *_PER_IMAGE *_PERIOD *_DIM *_CHANNEL* *_LAYER *GROUP *GROUPS"),
    (1, math.inf, "INPUT.M*_SIZE_* *.PRE_NMS_* *.FPN_POST_* *_RESOLUTION *_CHUNK *_STEPS *_HEAD"),
    (1e-9, math.inf, "*.PIXEL_STD *_RATIOS *_SCALES *_SIZES *_REG_WEIGHTS *_MINUTES"),
]
_NUMBERS_OR_NULL = {
    "PREDICT.DETECTOR_SIZE": int,
    "PREDICT.MAX_PARTS": int,
    "PREDICT.MIN_OBJECT_SCORE": float,
    "RETRIEVAL.MIN_RELATION_SCORE": float,
}
_LENGTHS = {"INPUT.PIXEL_MEAN": 3, "INPUT.PIXEL_STD": 3, "MODEL.ROI_HEADS.BBOX_REG_WEIGHTS": 4}


def convert(key: str, given: Any) -> Any:
    """Return `given` as the type of `key`, or raise a ValueError that says what is allowed."""
    default = DEFAULTS[key]
    # Most of a checkpoint's values are defaults. Unlike ==, repr tells 1 from True.
    if repr(given) == repr(default):
        return default
    value = literal(given)
    if key in CHOICES:
        if value not in CHOICES[key]:
            choices = [str(choice) for choice in CHOICES[key]]
            raise ValueError(f"must be one of {', '.join(choices)}.{suggest(str(given), choices)}")
        return value
    if key in _NUMBERS_OR_NULL:
        return None if value in (None, "null") else _number(key, value, _NUMBERS_OR_NULL[key])
    if isinstance(default, bool):
        if not isinstance(value, bool):
            raise ValueError("must be True or False.")
        return value
    if isinstance(default, str):
        return _text(value if isinstance(value, str) else given)
    if not isinstance(default, tuple):
        return _number(key, value, type(default))
    items = value if isinstance(value, tuple) else () if value in (None, "") else (value,)
    if key.startswith(("DATASETS.", "PREDICT.")):
        return tuple(_text(item) for item in items)
    if len(items) != _LENGTHS.get(key, len(items)) or (not items and key != "SOLVER.STEPS"):
        raise ValueError(f"must be a list of {_LENGTHS.get(key, 'one or more')} numbers.")
    return tuple(_list_entry(key, item, type(default[0])) for item in items)


def _text(value: Any) -> str:
    if isinstance(value, list | tuple | bool):
        raise ValueError("must be text.")
    return "" if value is None else str(value)


def _list_entry(key: str, item: Any, cls: type) -> Any:
    if key == "MODEL.RPN.ANCHOR_SIZES" and isinstance(item, tuple) and item:
        return tuple(_number(key, size, cls) for size in item)
    return _number(key, literal(item), cls)


def _number(key: str, value: Any, cls: type) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError("must be a number.")
    if cls(value) != value:
        raise ValueError("must be a whole number.")
    for low, high, patterns in [*_BOUNDS, (0, math.inf, "*")]:
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            if low <= value <= high:
                break
            limits = f"from {low:g} to {high:g}" if high < math.inf else f"at least {low:g}"
            raise ValueError(f"must be {limits}.")
    return cls(value)
