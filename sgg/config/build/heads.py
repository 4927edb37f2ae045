"""Settings to a relation head."""

from collections.abc import Callable
from typing import Any

import sgg.models.heads  # noqa: F401
from sgg.config.build.options import read_options
from sgg.config.load import Config, Section
from sgg.config.schema import HEAD, OPTIONS
from sgg.models.relation.head import HEADS, HeadSetup, RelationHead
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary

_CAUSAL = "CausalAnalysisPredictor"


def protocol_of(config: Config) -> Protocol | None:
    """Return None for a detector alone."""
    head = config.MODEL.ROI_RELATION_HEAD
    if not config.MODEL.RELATION_ON:
        return None
    if head.USE_GT_BOX:
        return Protocol.PREDCLS if head.USE_GT_OBJECT_LABEL else Protocol.SGCLS
    if head.USE_GT_OBJECT_LABEL:
        raise ConfigError(
            f"{HEAD}.USE_GT_OBJECT_LABEL is True while USE_GT_BOX is False, but true labels need "
            "true boxes. Set both True for PredCls, or both False for SGDet."
        )
    return Protocol.SGDET


def build_head(config: Config, vocabulary: Vocabulary, protocol: Protocol) -> RelationHead[Any]:
    setup = HeadSetup(
        vocabulary,
        protocol,
        feature_dim=config.MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM,
        late_nms_threshold=config.TEST.RELATION.LATER_NMS_PREDICTION_THRES,
    )
    return HEADS[config.MODEL.ROI_RELATION_HEAD.PREDICTOR](setup, head_options(config))


def head_options(config: Config) -> Any:
    """Return the head's checked `Options`."""
    head = config.MODEL.ROI_RELATION_HEAD
    options_type = HEADS[head.PREDICTOR].Options
    if head.PREDICTOR != _CAUSAL:
        for key, off in (("EFFECT_TYPE", "none"), ("SEPARATE_SPATIAL", False)):
            if head.CAUSAL[key] != off:
                raise ConfigError(
                    f"{HEAD}.CAUSAL.{key} is {head.CAUSAL[key]}, which {head.PREDICTOR} does not "
                    f"support. Set it to {off}, or use the PREDICTOR {_CAUSAL}."
                )
    inherited = _FROM_ORIGINAL_KEYS.get(head.PREDICTOR, lambda _: {})(config.MODEL)
    options = read_options(
        options_type, head.OPTIONS, key=OPTIONS, owner=head.PREDICTOR, inherited=inherited
    )
    if (
        head.PREDICTOR == _CAUSAL
        and options.as_original is not None
        and options.context != "vctree"
    ):
        raise ConfigError(
            f"{OPTIONS}.as_original is for the context vctree, not {options.context}. Remove it."
        )
    return options


def _context(head: Section) -> dict[str, Any]:
    return {
        "embed_dim": head.EMBED_DIM,
        "hidden_dim": head.CONTEXT_HIDDEN_DIM,
        "object_layers": head.CONTEXT_OBJ_LAYER,
        "edge_layers": head.CONTEXT_REL_LAYER,
        "dropout": head.CONTEXT_DROPOUT_RATE,
    }


def _contextual(model: Section) -> dict[str, Any]:
    head = model.ROI_RELATION_HEAD
    return _context(head) | {
        "pair_dim": head.CONTEXT_POOLING_DIM,
        "use_vision": head.PREDICT_USE_VISION,
        "use_frequency": head.PREDICT_USE_BIAS,
    }


def _motifs(model: Section) -> dict[str, Any]:
    attributes = model.ROI_ATTRIBUTE_HEAD
    ratio = attributes.ATTRIBUTE_BGFG_RATIO if attributes.ATTRIBUTE_BGFG_SAMPLE else None
    return _contextual(model) | {"attribute_negatives": ratio}


def _transformer(model: Section) -> dict[str, Any]:
    own = model.ROI_RELATION_HEAD.TRANSFORMER
    return _contextual(model) | {
        "object_layers": own.OBJ_LAYER,
        "edge_layers": own.REL_LAYER,
        "attention_heads": own.NUM_HEAD,
        "key_dim": own.KEY_DIM,
        "value_dim": own.VAL_DIM,
        "inner_dim": own.INNER_DIM,
        "dropout": own.DROPOUT_RATE,
    }


def _imp(model: Section) -> dict[str, Any]:
    _require_branches(model.ROI_RELATION_HEAD, "PREDICT_USE_VISION")
    return {"pair_dim": model.ROI_RELATION_HEAD.CONTEXT_POOLING_DIM}


def _penet(model: Section) -> dict[str, Any]:
    _require_branches(model.ROI_RELATION_HEAD, "PREDICT_USE_VISION")
    return {}


def _causal(model: Section) -> dict[str, Any]:
    head = model.ROI_RELATION_HEAD
    _require_branches(head, "PREDICT_USE_VISION", "PREDICT_USE_BIAS")
    return _context(head) | {
        "context": head.CAUSAL.CONTEXT_LAYER,
        "fusion": head.CAUSAL.FUSION_TYPE,
        "effect": head.CAUSAL.EFFECT_TYPE,
        "use_geometry": head.CAUSAL.SPATIAL_FOR_VISION,
        "separate_layout": head.CAUSAL.SEPARATE_SPATIAL,
    }


def _require_branches(head: Section, *keys: str) -> None:
    for key in keys:
        if not head[key]:
            raise ConfigError(
                f"{HEAD}.{key} is False, but {head.PREDICTOR} needs that branch. "
                "Set it True, or use the PREDICTOR MotifPredictor."
            )


# The original's heads keep the keys that they have there.
_FROM_ORIGINAL_KEYS: dict[str, Callable[[Section], dict[str, Any]]] = {
    "IMPPredictor": _imp,
    "MotifPredictor": _motifs,
    "PENetPredictor": _penet,
    "TransformerPredictor": _transformer,
    "VCTreePredictor": _contextual,
    _CAUSAL: _causal,
}
