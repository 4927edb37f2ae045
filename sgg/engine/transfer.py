"""Which of a checkpoint's tensors a new model takes over."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from sgg.compat.names import is_attribute_head, is_backbone_body
from sgg.engine.checkpoint import DETECTION
from sgg.engine.class_names import rows_by_name, undeclared_tensors
from sgg.engine.loading import is_detector_tensor
from sgg.engine.weights import Matched, running_means
from sgg.models.layers import NameKind
from sgg.models.model import Model
from sgg.models.relation.model import RelationModel
from sgg.structures.errors import list_some
from sgg.structures.plugins import is_plugged_in
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_BODY = "detector.backbone.body."
_BOX_HEAD = "detector.box_head."
_COPIED_FROM = {
    f"{extractor}.{mlp}.": f"detector.{head}.features.mlp."
    for extractor in ("object_features", "union_features")
    for mlp, head in (("mlp", "box_head"), ("attribute_mlp", "attribute_head"))
}


def backbone_tensors(model: Model, matched: Matched) -> dict[str, Tensor]:
    matched.require(
        {name: own for name, own in model.state_dict().items() if name.startswith(_BODY)},
        extra=[n for n in matched.extra if is_backbone_body(n) and "num_batches_tracked" not in n],
        cure="Set MODEL.BACKBONE and MODEL.RESNETS to the network that these weights are for.",
    )
    path = matched.checkpoint.path
    logger.info("The backbone starts from %s; all other layers start fresh.", path)
    return matched.tensors


def trained_tensors(model: Model, matched: Matched) -> dict[str, Tensor]:
    """The detector must fit whole. Of a relation head, what fits is used, and the log says so."""
    own, checkpoint = model.state_dict(), matched.checkpoint
    matched.require(
        {name: tensor for name, tensor in own.items() if name.startswith("detector.")},
        extra=[
            n for n in matched.extra if model.needs_pixels and is_detector_tensor(checkpoint, n)
        ],
        cure="Use the backbone, RPN and MODEL.ROI_BOX_HEAD settings that this detector was "
        "trained with; MLP_HEAD_DIM is the one that most often differs.",
    )
    # Mean features and a method's state are those of the new data, from its first step.
    of_the_data = ("debiasing.", *(f"{prefix}." for prefix in running_means(model)))
    own = {name: tensor for name, tensor in own.items() if not name.startswith(of_the_data)}
    fitting = matched.fitting(own)
    if any(name.startswith("head.") for name in fitting):
        fresh = sorted({name.rpartition(".")[0] for name in own.keys() - fitting.keys()})
        logger.info(
            "The detector and the relation head start from %s. Layers that start fresh: %s.",
            *(checkpoint.path, list_some(fresh, 20) or "none"),
        )
    else:
        logger.info("The detector starts from %s.", checkpoint.path)
    return _copies(fitting, own) | fitting if DETECTION in checkpoint.tasks else fitting


def without_attributes(matched: Matched) -> Matched:
    """Beside an attribute head, the box head has half the width. It gets the other half back.

    That half is a copy which its last layers give no weight, so the detections stay the same.
    """
    logger.info(
        "%s was trained with attributes. This run has none, so their layers are left out.",
        matched.checkpoint.path,
    )
    tensors = dict(matched.tensors)
    for name, tensor in matched.tensors.items():
        if name.startswith(f"{_BOX_HEAD}features.mlp.fc7."):
            tensors[name] = torch.cat([tensor, tensor])
        elif name in (f"{_BOX_HEAD}classify.weight", f"{_BOX_HEAD}regress.weight"):
            tensors[name] = F.pad(tensor, (0, tensor.shape[1]))
    extra = [name for name in matched.extra if not is_attribute_head(name)]
    return replace(matched, tensors=tensors, extra=extra)


def with_new_names(model: Model, matched: Matched, old: Vocabulary) -> Matched:
    """Give each class that `old` has too its own rows, and report the others."""
    tensors = rows_by_name(model, matched.tensors, old, model.vocabulary)
    has_head = any(name.startswith("head.") for name in tensors)
    is_own = model.detector.outside_source is None
    for kind in get_args(NameKind):
        names = getattr(model.vocabulary, kind)
        if not names or (kind == "predicates" and not has_head):
            continue
        new = [name for name in names if name not in getattr(old, kind)]
        logger.info(
            "%d of %d %s keep the checkpoint's weights, by name. New: %s.",
            *(len(names) - len(new), len(names), kind, list_some(new, 20) or "none"),
        )
        if unnamed := sorted(_unnamed(model, kind, old) & tensors.keys()):
            logger.warning(
                "The %s differ from the checkpoint's, so these tensors are not copied: %s. They "
                "have an axis of classes, but no names for it. Make such a layer a PerClassLinear "
                "or a WordEmbedding, whose rows follow their names.",
                *(kind, list_some(unnamed, 20)),
            )
            # The detector must be whole, so it keeps what it was built with.
            built = model.detector.state_dict(prefix="detector.")
            tensors = {name: tensor for name, tensor in tensors.items() if name not in unnamed}
            tensors |= {name: built[name] for name in unnamed if name in built}
        if new and kind == "objects" and model.protocol is Protocol.SGDET and is_own:
            logger.warning(
                "The frozen detector cannot find the %d new classes. Train it on this data first.",
                len(new),
            )
    return replace(matched, tensors=tensors)


def _unnamed(model: Model, kind: NameKind, old: Vocabulary) -> set[str]:
    """Return the plug-ins' tensors that would give classes one another's weights."""
    before, after = getattr(old, kind), getattr(model.vocabulary, kind)
    found: set[str] = set()
    if before != after and is_plugged_in(type(model.detector)):
        found |= {f"detector.{name}" for name in undeclared_tensors(model.detector, kind)}
    if before != after and isinstance(model, RelationModel) and is_plugged_in(type(model.head)):
        names = undeclared_tensors(model.head, kind, by_size=len(before) == len(after))
        found |= {f"head.{name}" for name in names}
    return found


def _copies(tensors: Mapping[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
    """The relation head's own features start as copies of the detector's."""
    return {
        name: tensors[source].clone()
        for name in wanted
        for prefix, original in _COPIED_FROM.items()
        if name.startswith(prefix) and (source := original + name.removeprefix(prefix)) in tensors
    }
