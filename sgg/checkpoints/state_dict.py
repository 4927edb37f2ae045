"""Strict loading: matching a checkpoint's tensors to a model's by name and shape."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sgg.checkpoints.file import Checkpoint
from sgg.compat.tensor_names import NEVER_READ, by_canonical_name, canonical_name, original_name
from sgg.config.load import Config
from sgg.models.base import Model
from sgg.models.features.frequency import FrequencyBias
from sgg.models.layers.common import RunningMean
from sgg.structures.errors import CheckpointError, list_some

logger = logging.getLogger(__name__)

_ORDER_MARK = "head.context.input_order.flag"


@dataclass(frozen=True, eq=False)
class MatchedTensors:
    """A checkpoint's tensors under the names of a model."""

    checkpoint: Checkpoint
    tensors: dict[str, Tensor]
    extra: list[str]  # the file's names that the model has no place for

    def stored_name(self, name: str) -> str:
        return original_name(name) if self.checkpoint.is_original else name

    def fitting(self, wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors that have a name and a shape of `wanted`."""
        return {n: t for n, t in self.tensors.items() if n in wanted and t.shape == wanted[n].shape}

    def require(self, wanted: Mapping[str, Tensor], *, extra: list[str], hint: str) -> None:
        """Raise one `CheckpointError` that lists the missing, misshapen and `extra` tensors."""
        missing = [self.stored_name(name) for name in wanted if name not in self.tensors]
        misshapen = [
            f"{self.stored_name(name)} is {list(found.shape)} where the model has {list(own.shape)}"
            for name, own in wanted.items()
            if (found := self.tensors.get(name)) is not None and found.shape != own.shape
        ]
        problems = [
            f"\n  {len(names)} {kind}: {list_some(names, 4, '; ')}"
            for kind, names in (("missing", missing), ("extra", extra), ("misshapen", misshapen))
            if names
        ]
        if problems:
            raise CheckpointError(
                f"{self.checkpoint.path}: does not fit this model.{''.join(problems)}\n{hint}"
            )


def match_tensors(model: nn.Module, checkpoint: Checkpoint) -> MatchedTensors:
    """Return a checkpoint's tensors under the model's names, translating the original's.

    The model's frequency tables take the layout of the checkpoint's, dense or sparse.
    """
    _lay_out_frequency_tables(model, checkpoint)
    names = model.state_dict().keys()
    if not checkpoint.is_original:
        found = {name: tensor for name, tensor in checkpoint.tensors.items() if name in names}
        if _ORDER_MARK in names and "head.context.object_encoder.project.weight" in found:
            found.setdefault(_ORDER_MARK, torch.tensor(1))  # older MOTIFS kept the input order
        extra = [name for name in checkpoint.tensors if name not in names]
        return MatchedTensors(checkpoint, found, extra)

    stored = by_canonical_name(checkpoint.tensors)
    wanted = {canonical_name(original_name(name)): name for name in names}
    found = {name: stored[theirs] for theirs, name in wanted.items() if theirs in stored}
    for prefix in running_means(model):
        if f"{prefix}.total" in found:  # the original keeps no count; its runs are long
            found[f"{prefix}.updates"] = torch.tensor(RunningMean.CONVERGED)
    known = wanted.keys() | NEVER_READ | _unread_by(model, stored)
    return MatchedTensors(checkpoint, found, [name for name in stored if name not in known])


def _lay_out_frequency_tables(model: nn.Module, checkpoint: Checkpoint) -> None:
    stored = by_canonical_name(checkpoint.tensors) if checkpoint.is_original else checkpoint.tensors
    for prefix, module in model.named_modules():
        if isinstance(module, FrequencyBias):
            name = f"{prefix}.table"
            name = canonical_name(original_name(name)) if checkpoint.is_original else name
            if name in stored:
                module.lay_out_for(stored[name], stored.get(f"{prefix}.listed"))


def load_weights(
    model: Model, config: Config, checkpoint: Checkpoint, *, ignore_head: bool = False
) -> None:
    """Fill every tensor of `model` from a checkpoint.

    The checkpoint may also hold a detector that the model does not run and, with `ignore_head`,
    a relation head.

    Raises:
        CheckpointError: if any other tensor is missing, left over or of the wrong shape.
    """
    matched = match_tensors(model, checkpoint)
    own = model.state_dict()
    needs_means = config.MODEL.ROI_RELATION_HEAD.CAUSAL.EFFECT_ANALYSIS
    for prefix in running_means(model) if checkpoint.is_original and not needs_means else ():
        for name in (f"{prefix}.total", f"{prefix}.updates"):
            matched.tensors.setdefault(name, own[name])
    # The original's files have no update counts, so only a total can be called missing.
    wanted = {name: own[name] for name in own if not name.endswith("_mean.updates")}

    def is_unexpected(name: str) -> bool:
        return model.needs_pixels if checkpoint.is_detector_tensor(name) else not ignore_head

    matched.require(
        wanted if checkpoint.is_original else own,
        extra=[name for name in matched.extra if is_unexpected(name)],
        hint="Use the config that these weights were trained with: its PREDICTOR, fusion, backbone "
        "and widths.",
    )
    load_tensors(model, matched.tensors)


def load_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load these tensors into `model`. A model on the meta device takes them without a copy."""
    own = model.state_dict()
    cast = {name: tensor.to(own[name].dtype) for name, tensor in tensors.items()}
    anchors = [name for name in cast if ".anchors." in name]
    if any(not torch.equal(cast[name], own[name].cpu()) for name in anchors):
        logger.warning(
            "The checkpoint's anchors are not those of MODEL.RPN.ANCHOR_SIZES and ASPECT_RATIOS. "
            "Its own are used."
        )
    on_meta = any(tensor.is_meta for tensor in own.values())
    model.load_state_dict(cast, strict=False, assign=on_meta)


def running_means(model: nn.Module) -> list[str]:
    """Return the names of the model's `RunningMean` layers."""
    return [name for name, module in model.named_modules() if isinstance(module, RunningMean)]


def _unread_by(model: nn.Module, stored: Mapping[str, Tensor]) -> set[str]:
    """Return the channel reduction that the original stores, but never applies with one level."""
    union = getattr(model, "union_features", None)
    if union is None or len(union.pooler.scales) > 1:
        return set()
    return {name for name in stored if ".reduce_channel." in name}
