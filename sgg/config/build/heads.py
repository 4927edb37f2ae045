"""Building a relation head from the config."""

from typing import Any

import sgg.models.heads  # noqa: F401
from sgg.config.build.options import read_options
from sgg.config.load import Config, Section
from sgg.config.schema import HEAD, OPTIONS, Settings, flatten
from sgg.models.relation.head import HEADS, HeadSetup, RelationHead
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary

_CAUSAL = "CausalAnalysisPredictor"
# For each of the original's heads, the key below MODEL.ROI_RELATION_HEAD that sets each option.
_CONTEXT = {
    "embed_dim": "EMBED_DIM",
    "hidden_dim": "CONTEXT_HIDDEN_DIM",
    "object_layers": "CONTEXT_OBJ_LAYER",
    "edge_layers": "CONTEXT_REL_LAYER",
    "dropout": "CONTEXT_DROPOUT_RATE",
}
_CONTEXTUAL = {
    **_CONTEXT,
    "pair_dim": "CONTEXT_POOLING_DIM",
    "use_vision": "PREDICT_USE_VISION",
    "use_frequency": "PREDICT_USE_BIAS",
}
_OPTION_KEYS = {
    "IMPPredictor": {"pair_dim": "CONTEXT_POOLING_DIM"},
    "MotifPredictor": _CONTEXTUAL,
    "VCTreePredictor": _CONTEXTUAL,
    "TransformerPredictor": {
        **_CONTEXTUAL,
        "object_layers": "TRANSFORMER.OBJ_LAYER",
        "edge_layers": "TRANSFORMER.REL_LAYER",
        "attention_heads": "TRANSFORMER.NUM_HEAD",
        "key_dim": "TRANSFORMER.KEY_DIM",
        "value_dim": "TRANSFORMER.VAL_DIM",
        "inner_dim": "TRANSFORMER.INNER_DIM",
        "dropout": "TRANSFORMER.DROPOUT_RATE",
    },
    _CAUSAL: {
        **_CONTEXT,
        "context": "CAUSAL.CONTEXT_LAYER",
        "fusion": "CAUSAL.FUSION_TYPE",
        "effect": "CAUSAL.EFFECT_TYPE",
        "use_geometry": "CAUSAL.SPATIAL_FOR_VISION",
        "separate_layout": "CAUSAL.SEPARATE_SPATIAL",
    },
}
_REQUIRED_BRANCHES = {
    "IMPPredictor": ["PREDICT_USE_VISION"],
    "PENetPredictor": ["PREDICT_USE_VISION"],
    _CAUSAL: ["PREDICT_USE_VISION", "PREDICT_USE_BIAS"],
}


def protocol_of(config: Config) -> Protocol | None:
    """Return the protocol that the config asks for, or None for a detector alone."""
    head = config.MODEL.ROI_RELATION_HEAD
    if not config.MODEL.RELATION_ON:
        return None
    if head.USE_GT_BOX:
        return Protocol.PREDCLS if head.USE_GT_OBJECT_LABEL else Protocol.SGCLS
    if head.USE_GT_OBJECT_LABEL:
        raise ConfigError(
            f"{HEAD}.USE_GT_OBJECT_LABEL is True while USE_GT_BOX is False, but ground-truth "
            "labels need ground-truth boxes. Set both True for PredCls, or both False for SGDet."
        )
    return Protocol.SGDET


def protocol_settings(protocol: Protocol) -> Settings:
    """Return the settings that choose a protocol. It is the inverse of `protocol_of`."""
    return {
        "MODEL.RELATION_ON": True,
        f"{HEAD}.USE_GT_BOX": protocol.gives_boxes,
        f"{HEAD}.USE_GT_OBJECT_LABEL": protocol.gives_labels,
    }


def build_head(config: Config, vocabulary: Vocabulary, protocol: Protocol) -> RelationHead[Any]:
    """Return the head that the config names, with new weights."""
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
    options_type, is_causal = HEADS[head.PREDICTOR].Options, head.PREDICTOR == _CAUSAL
    if not is_causal:
        for key, off in (("EFFECT_TYPE", "none"), ("SEPARATE_SPATIAL", False)):
            if head.CAUSAL[key] != off:
                raise ConfigError(
                    f"{HEAD}.CAUSAL.{key} is {head.CAUSAL[key]}, which {head.PREDICTOR} does not "
                    f"support. Set it to {off}, or use the PREDICTOR {_CAUSAL}."
                )
    inherited = _inherited_options(config.MODEL)
    options = read_options(
        options_type, head.OPTIONS, key=OPTIONS, owner=head.PREDICTOR, inherited=inherited
    )
    if is_causal and options.as_original is not None and options.context != "vctree":
        raise ConfigError(
            f"{OPTIONS}.as_original is for the context vctree, not {options.context}. Remove it."
        )
    return options


def unread_head_keys(config: Config) -> frozenset[str]:
    """Return the keys that are other heads' options, or that this head's OPTIONS replace."""
    head = config.MODEL.ROI_RELATION_HEAD
    replaced = {name.lower() for name in head.OPTIONS}
    own = {k for name, k in _OPTION_KEYS.get(head.PREDICTOR, {}).items() if name not in replaced}
    # Any head accepts the effect none, and a branch that it cannot do without.
    own.update(["CAUSAL.EFFECT_TYPE"], _REQUIRED_BRANCHES.get(head.PREDICTOR, ()))
    every = {key for keys in _OPTION_KEYS.values() for key in keys.values()}
    return frozenset(f"{HEAD}.{key}" for key in every - own)


def _inherited_options(model: Section) -> dict[str, Any]:
    """Return the options that the original's heads take from the original's config keys."""
    head, attributes = model.ROI_RELATION_HEAD, model.ROI_ATTRIBUTE_HEAD
    for key in _REQUIRED_BRANCHES.get(head.PREDICTOR, ()):
        if not head[key]:
            raise ConfigError(
                f"{HEAD}.{key} is False, but {head.PREDICTOR} needs that branch. "
                "Set it True, or use the PREDICTOR MotifPredictor."
            )
    values = dict(flatten(head))
    options = {name: values[key] for name, key in _OPTION_KEYS.get(head.PREDICTOR, {}).items()}
    if head.PREDICTOR == "MotifPredictor":
        is_sampled = attributes.ATTRIBUTE_BGFG_SAMPLE
        options["attribute_negatives"] = attributes.ATTRIBUTE_BGFG_RATIO if is_sampled else None
    return options
