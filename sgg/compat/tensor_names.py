"""Mapping our tensor names to those of the original's checkpoints."""

import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from sgg.models.backbones.resnet import torchvision_name

BODY = "backbone.body."
VGG_BODY = f"{BODY}conv_body."
ATTRIBUTE = "roi_heads.attribute."
RELATION = "roi_heads.relation."
_UNION = f"{RELATION}union_feature_extractor."
_OUR_BODY = r"detector\.backbone\.body\."
_BLOCK_LAYER = r"stages\.\d\.\d+\.(convs\.\d|shortcut)"

_DETECTOR_PATTERNS: dict[str, Callable[[re.Match[str]], str]] = {
    rf"{_OUR_BODY}(stem\.(conv|norm)\.\w+)": lambda m: f"{BODY}stem.{torchvision_name(m[1])}",
    rf"{_OUR_BODY}({_BLOCK_LAYER}\.(conv|norm)\.\w+)": lambda m: BODY + torchvision_name(m[1]),
    rf"{_OUR_BODY}(?=\d)": lambda m: VGG_BODY,
    r"detector\.backbone\.lateral\.(\d)": lambda m: f"backbone.fpn.fpn_inner{int(m[1]) + 1}",
    r"detector\.backbone\.output\.(\d)": lambda m: f"backbone.fpn.fpn_layer{int(m[1]) + 1}",
}

# The first prefix that fits is replaced.
_DETECTOR_PREFIXES = {
    "detector.rpn.anchors.cell_": "rpn.anchor_generator.cell_anchors.",
    "detector.rpn.conv.": "rpn.head.conv.",
    "detector.rpn.objectness.": "rpn.head.cls_logits.",
    "detector.rpn.regress.": "rpn.head.bbox_pred.",
    "detector.box_head.features.mlp.": "roi_heads.box.feature_extractor.",
    "detector.box_head.classify.": "roi_heads.box.predictor.cls_score.",
    "detector.box_head.regress.": "roi_heads.box.predictor.bbox_pred.",
    "detector.attribute_head.features.mlp.": f"{ATTRIBUTE}feature_extractor.",
    "detector.attribute_head.classify.": f"{ATTRIBUTE}predictor.att_score.",
    "object_features.attribute_mlp.": f"{RELATION}att_feature_extractor.",
    "object_features.mlp.": f"{RELATION}box_feature_extractor.",
    "union_features.reduce.": f"{_UNION}feature_extractor.pooler.reduce_channel.0.",
    "union_features.mlp.": f"{_UNION}feature_extractor.",
    "union_features.attribute_reduce.": f"{_UNION}att_feature_extractor.pooler.reduce_channel.0.",
    "union_features.attribute_mlp.": f"{_UNION}att_feature_extractor.",
    "union_features.masks.conv1.": f"{_UNION}rect_conv.0.",
    "union_features.masks.norm1.": f"{_UNION}rect_conv.2.",
    "union_features.masks.conv2.": f"{_UNION}rect_conv.4.",
    "union_features.masks.norm2.": f"{_UNION}rect_conv.6.",
    "union_features.layout_mlp.fc6.": f"{_UNION}spatial_fc.0.",
    "union_features.layout_mlp.fc7.": f"{_UNION}spatial_fc.2.",
}

# The original wraps these layers in a Sequential under some settings only.
_WRAPPED = re.compile(r"(fpn_(?:inner|layer)\d)\.0\.")


_PREDICTOR = f"{RELATION}predictor."
_CONTEXT = f"{_PREDICTOR}context_layer."
_DECODER = f"{_CONTEXT}decoder_rnn."

_STACK = r"head\.context\.(object|edge)_encoder\.layers\.(\d+)\."
_SIDE = {"object": "obj", "edge": "edge"}
_UP_CELL = {
    "bypass": "px",
    "from_input": "ioffux",
    "from_states.0": "ioffuh_left",
    "from_states.1": "ioffuh_right",
}
_DOWN_CELL = {"bypass": "px", "from_input": "iofux", "from_states.0": "iofuh"}
_ATTENTION_LAYER = {
    "query": "slf_attn.w_qs",
    "key": "slf_attn.w_ks",
    "value": "slf_attn.w_vs",
    "merge": "slf_attn.fc",
    "attention_norm": "slf_attn.layer_norm",
    "widen": "pos_ffn.w_1",
    "narrow": "pos_ffn.w_2",
    "output_norm": "pos_ffn.layer_norm",
}


def _tree_cell(match: re.Match[str]) -> str:
    side, layer, direction, part = match.groups()
    cell, parts = ("foreward", _UP_CELL) if direction == "up" else ("backward", _DOWN_CELL)
    stack = f"{_CONTEXT}{_SIDE[side]}_ctx_rnn.multi_layer_lstm.{layer}"
    return f"{stack}.treeLSTM_{cell}.treeLSTM.{parts[part]}"


def _attention_layer(match: re.Match[str]) -> str:
    side, layer, part = match.groups()
    return f"{_CONTEXT}context_{_SIDE[side]}.layer_stack.{layer}.{_ATTENTION_LAYER[part]}"


_HEAD_PATTERNS: dict[str, Callable[[re.Match[str]], str]] = {
    rf"{_STACK}(up|down)\.({'|'.join(_UP_CELL)})": _tree_cell,
    rf"{_STACK}({'|'.join(_ATTENTION_LAYER)})": _attention_layer,
}

_HEAD_PREFIXES = {
    "head.context.embed_input.": f"{_CONTEXT}obj_embed1.",
    "head.context.embed_label.": f"{_CONTEXT}obj_embed2.",
    "head.context.position.": f"{_CONTEXT}pos_embed.",
    "head.context.object_mean.total": f"{_CONTEXT}untreated_obj_feat",
    "head.context.decoder_mean.total": f"{_CONTEXT}untreated_dcd_feat",
    "head.context.edge_mean.total": f"{_CONTEXT}untreated_edg_feat",
    "head.pair_context.roles.": f"{_PREDICTOR}post_emb.",
    "head.pair_context.combine.": f"{_PREDICTOR}post_cat.",
    "head.widen_union.": f"{_PREDICTOR}up_dim.",
    "head.classify.": f"{_PREDICTOR}rel_compress.",
    "head.classify_context.": f"{_PREDICTOR}ctx_compress.",
    "head.frequency_bias.table": f"{_PREDICTOR}freq_bias.obj_baseline.weight",
    # MOTIFS
    "head.context.object_encoder.lstm.": f"{_CONTEXT}obj_ctx_rnn.",
    "head.context.object_encoder.project.": f"{_CONTEXT}lin_obj_h.",
    "head.context.edge_encoder.lstm.": f"{_CONTEXT}edge_ctx_rnn.",
    "head.context.edge_encoder.project.": f"{_CONTEXT}lin_edge_h.",
    "head.context.decoder.embed.": f"{_DECODER}obj_embed.",
    "head.context.decoder.from_input.": f"{_DECODER}input_linearity.",
    "head.context.decoder.from_state.": f"{_DECODER}state_linearity.",
    "head.context.decoder.classify.": f"{_DECODER}out_obj.",
    "head.context.embed_input_attributes.": f"{_CONTEXT}att_embed1.",
    "head.context.embed_attributes.": f"{_CONTEXT}att_embed2.",
    "head.context.decoder.embed_attributes.": f"{_DECODER}att_embed.",
    "head.context.decoder.describe.": f"{_DECODER}out_att.",
    # VCTree
    "head.context.scorer.prior.table": f"{_CONTEXT}bi_freq_prior.weight",
    "head.context.scorer.from_appearance.": f"{_CONTEXT}obj_reduce.",
    "head.context.scorer.from_words.": f"{_CONTEXT}emb_reduce.",
    "head.context.scorer.from_box.": f"{_CONTEXT}box_embed.",
    "head.context.scorer.from_overlaps.": f"{_CONTEXT}overlap_embed.",
    "head.context.scorer.mix.": f"{_CONTEXT}score_pre.",
    "head.context.scorer.as_child.": f"{_CONTEXT}score_sub.",
    "head.context.scorer.as_parent.": f"{_CONTEXT}score_obj.",
    "head.context.scorer.gate.": f"{_CONTEXT}vision_prior.",
    **{
        f"head.context.decoder.cell.{ours}.": f"{_DECODER}decoderLSTM.{theirs}."
        for ours, theirs in _DOWN_CELL.items()
    },
    # Transformer
    "head.context.object_encoder.from_input.": f"{_CONTEXT}lin_obj.",
    "head.context.edge_encoder.from_input.": f"{_CONTEXT}lin_edge.",
    "head.context.classify.": f"{_CONTEXT}out_obj.",
    # VTransE
    "head.context.to_logits.": f"{_CONTEXT}pred_layer.",
    "head.context.to_edges.": f"{_CONTEXT}fc_layer.",
    # The causal predictor
    "head.classify_union.": f"{_PREDICTOR}vis_compress.",
    "head.gate.": f"{_PREDICTOR}ctx_gate_fc.",
    "head.geometry.": f"{_PREDICTOR}spt_emb.",
    "head.geometry_mean.total": f"{_PREDICTOR}untreated_spt",
    "head.layout_mean.total": f"{_PREDICTOR}untreated_conv_spt",
    # IMP
    "head.to_nodes.": f"{_CONTEXT}obj_unary.",
    "head.to_edges.": f"{_CONTEXT}edge_unary.",
    "head.node_cell.": f"{_CONTEXT}node_gru.",
    "head.edge_cell.": f"{_CONTEXT}edge_gru.",
    "head.from_ends.0.": f"{_CONTEXT}sub_vert_w_fc.0.",
    "head.from_ends.1.": f"{_CONTEXT}obj_vert_w_fc.0.",
    "head.to_ends.0.": f"{_CONTEXT}out_edge_w_fc.0.",
    "head.to_ends.1.": f"{_CONTEXT}in_edge_w_fc.0.",
    "head.classify_nodes.": f"{_CONTEXT}obj_fc.",
    "head.classify_edges.": f"{_CONTEXT}rel_fc.",
}

# A checkpoint holds one or more of these, each with a row for every predicate.
PREDICATE_LAYERS = ("head.classify", "head.classify_union", "head.classify_edges")

# Each `OriginalMark`, with the tensor that shows that a file of the original's fills its module.
_MARKS = {
    "head.context.input_order.flag": f"{_CONTEXT}obj_ctx_rnn.weight_ih_l0",
    "head.context.scorer.as_original.flag": f"{_CONTEXT}bi_freq_prior.weight",
    "head.context.decoder.as_original.flag": f"{_DECODER}att_embed.weight",
}

# Running means that the original stores even where nothing reads them, and second names.
NEVER_READ = frozenset(
    [f"{_PREDICTOR}{name}" for name in ("avg_post_ctx", "untreated_feat")]
    + [f"{_PREDICTOR}untreated_{name}" for name in ("spt", "conv_spt")]
    + [f"{_CONTEXT}untreated_{name}_feat" for name in ("dcd", "obj", "edg")]
    + [f"{_DECODER}decoderLSTM.embed_layer.weight"]
    + [f"{_DECODER}decoderLSTM.embed_out_layer.{kind}" for kind in ("weight", "bias")]
    + list(_MARKS)
)

# Layers that some of the original's heads spell differently from MOTIFS.
_SYNONYMS = {
    f"{_PREDICTOR}post_cat.0.": f"{_PREDICTOR}post_cat.",
    f"{_CONTEXT}bbox_embed.": f"{_CONTEXT}pos_embed.",
    f"{_DECODER}out.": f"{_DECODER}out_obj.",
}


def by_canonical_name(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the original's tensors by `canonical_name`, in our shapes and with their marks."""
    stored = {canonical_name(name): tensor for name, tensor in given.items()}
    # The plain VCTree head gives its one classifier the name of the causal context branch's.
    others = {f"{_PREDICTOR}{name}_compress.weight" for name in ("rel", "vis")}
    one_classifier = others.isdisjoint(stored)
    tensors = {}
    for name, tensor in stored.items():
        if ".pos_ffn.w_" in name:  # convolutions of width 1
            tensor = tensor.flatten(min(1, tensor.ndim - 1))
        elif ".bi_freq_prior." in name:
            tensor = tensor.reshape(-1, 1)
        tensors[name.replace("ctx_compress", "rel_compress") if one_classifier else name] = tensor
    marks = [mark for mark, witness in _MARKS.items() if witness in stored]
    return tensors | {mark: torch.tensor(1) for mark in marks}


def never_labelled(tensors: Mapping[str, Tensor]) -> bool:
    """Return whether the object classifier still has its initial weights, as PredCls leaves it."""
    stored = by_canonical_name(tensors)
    if (weight := stored.get(f"{_CONTEXT}out_obj.weight")) is not None:
        # These start uniform within a bound, which thousands of draws all but reach.
        return bool(0.99 < weight.abs().max() * weight.shape[-1] ** 0.5 < 1.00001)
    from_zero = (f"{_DECODER}state_linearity", f"{_DECODER}decoderLSTM.iofux", f"{_CONTEXT}obj_fc")
    biases = (stored.get(f"{layer}.bias") for layer in from_zero)
    return any(bias is not None and not bias.any() for bias in biases)


_PATTERNS = _DETECTOR_PATTERNS | _HEAD_PATTERNS
_PREFIXES = _DETECTOR_PREFIXES | _HEAD_PREFIXES


def original_name(name: str) -> str:
    """Return the original's name for one of our tensors, or ours if it has none."""
    for pattern, rename in _PATTERNS.items():
        if match := re.match(pattern, name):
            return rename(match) + name[match.end() :]
    for ours, theirs in _PREFIXES.items():
        if name.startswith(ours):
            return theirs + name.removeprefix(ours)
    return name


def canonical_name(stored: str) -> str:
    """Return a name in a file as `original_name` would give it.

    A bare ResNet's or VGG's names, such as torchvision's and timm's, go under the backbone.
    """
    name = _WRAPPED.sub(r"\1.", stored.removeprefix("module."))
    for synonym, usual in _SYNONYMS.items():
        name = name.replace(synonym, usual)
    if re.match(r"(conv|bn)1\.", name):
        return f"{BODY}stem.{name}"
    if match := re.match(r"(features|conv_body)\.(?=\d+\.(weight|bias)$)", name):
        return VGG_BODY + name[match.end() :]
    if re.match(r"stem\.|layer\d\.", name):
        return BODY + name
    return f"backbone.{name}" if re.match(r"body\.|fpn\.", name) else name


def is_backbone_body(stored: str) -> bool:
    """Return whether a name in a file is that of a tensor of the ResNet or VGG."""
    return canonical_name(stored).startswith(BODY)


def is_attribute_head(name: str) -> bool:
    """Return whether a name, ours or the original's, is that of the attribute head's tensor."""
    return canonical_name(original_name(name)).startswith(ATTRIBUTE)


def is_relation_tensor(stored: str) -> bool:
    """Return whether a name in a file of the original's is that of a relation head's tensor."""
    return canonical_name(stored).startswith(RELATION)
