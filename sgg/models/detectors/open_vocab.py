"""The detector of the `open-vocab` model: frozen OWL-ViT, a rescorer and an attribute head."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor

from sgg.io.hub import OPEN_VOCAB_DETECTOR
from sgg.models.detectors.base import DETECTORS, Detector, DetectorSetup
from sgg.models.detectors.open_vocab_layers import AttributeHead, NameTable
from sgg.models.detectors.owl_vit import OwlViT, Tokens
from sgg.models.detectors.owl_vit_fast import FILE_NAME, SHIPPED, Calibration
from sgg.models.detectors.rescorer import Candidates, Names, Rescorer
from sgg.models.layers.common import Share, Width
from sgg.models.outputs import Objects
from sgg.models.pretrained import require_same_weights, weights_hash
from sgg.ops.boxes import iou_matrix
from sgg.ops.replaceable import replaceable
from sgg.structures.batch import Annotation, Batch, Size, constant
from sgg.structures.errors import ConfigError, list_some
from sgg.structures.protocol import Protocol

_ONE_BOX = 0.85  # the IoU from which two boxes are one object, whatever they show
_ONE_THING = 0.5  # the same for boxes with one label; for similar ones it is only likely
_SAME_LOOK = 0.85  # the cosine from which two tokens are similar
_PIECE = 0.85  # a box with this share of it in another of its kind may be a piece of that one
_PIECE_OF_STUFF = 0.5  # the same for stuff, whose boxes have no outline to agree on
_POOLED = (0.5, 0.7)  # the IoUs from which two tokens pool their scores in part, and in full
_DUPLICATE_SCORE = 0.15  # the most that a likely duplicate scores: under the default threshold
_UNRELATED_WEIGHT, _RELATED_WEIGHT = 0.25, 1.75  # of a true object in the loss
_BLANK_CONTRAST = 0.04  # as a share of the range from black to white
_BLANK_CELLS = 12  # along each side of the photo, whose mean colours are compared
_OBJECTS = 20  # in a typical photo; scales the losses to about 1

Columns = dict[str, Tensor]  # fields of `Objects`, for one image


@dataclass(frozen=True)
class OpenVocabOptions:
    model: str = OPEN_VOCAB_DETECTOR  # an OWL-ViT of the hub, or its folder
    width: Width = 512  # of its embeddings
    names: tuple[str, ...] = ()  # the labels that it looks for by default; empty is all
    # A general name, with the labels that it stands for when those are not looked for.
    aliases: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Groups of labels that may name one thing or a piece of it, as "uniform" and "jersey" may.
    similar: dict[str, tuple[str, ...]] = field(default_factory=dict)
    stuff: tuple[str, ...] = ()  # labels of regions and surfaces, such as "sky" and "table"
    references: Width = 1024
    hidden_dim: Width = 64
    rank: Width = 16  # of the rescorer's views of the two embeddings
    dropout: Share = 0.3
    trainable: bool = True  # False freezes it under the relation head, as other detectors are
    lr_factor: Annotated[float, Meta(gt=0)] = 1.0  # times the head's learning rate
    query_lr_factor: Annotated[float, Meta(ge=0)] = 0.0  # the same for the labels' embeddings
    other_names_rate: Share = 0.0  # of training images on which it looks for another list of names
    true_box_rate: Share = 0.0  # of training images whose true boxes go to the head instead


@DETECTORS.register("OpenVocab")
class OpenVocabDetector(Detector):
    """Finds any names, with one label a box and calibrated scores, in one pass of OWL-ViT.

    OWL-ViT loads at the first photo, so labelled boxes need no download. Its weights stay out of
    the checkpoint, which holds their hash instead.
    """

    Options = OpenVocabOptions
    options: OpenVocabOptions
    has_fixed_classes = False
    classifies_boxes = True
    sees_padding = False
    digest: Tensor

    def __init__(self, setup: DetectorSetup, options: OpenVocabOptions) -> None:
        super().__init__(setup, options)
        if setup.precomputed is not None or setup.external.relabel:
            raise ConfigError(
                f"The detector {setup.name} finds and labels its own objects. Leave out "
                "DATASETS.DETECTIONS and MODEL.DETECTOR.RELABEL, or choose another detector."
            )
        vocabulary, width = setup.vocabulary, options.width
        if unknown := [name for name in options.names if name not in vocabulary.object_ids]:
            raise ConfigError(
                f"MODEL.DETECTOR.OPTIONS.names has labels that the model lacks: "
                f"{list_some(unknown)}. Remove them, or set it to [] for all of the model's."
            )
        self.trains_with_head = options.trainable and setup.detects
        self.owl_vit = OwlViT(options.model, width)
        self.register_buffer("digest", weights_hash(""))
        self.names = NameTable(vocabulary.objects, width)
        self.names.queries.requires_grad_(options.query_lr_factor > 0)
        self.rescorer = Rescorer(
            width, options.references, options.hidden_dim, options.rank, options.dropout
        )
        self.attribute_head = (
            AttributeHead(vocabulary.attributes, width, options.dropout)
            if vocabulary.attributes
            else None
        )
        self.labels = options.names or vocabulary.objects
        self._is_users_list = False
        self._wanted: Tensor | None = None  # the class ids of `labels`, once they are needed
        self._kinds: tuple[Tensor, Tensor] | None = None
        self.frozen_features: Callable[[Batch, Tensor], Tensor] = self._run_owl_vit  # or a cache

    @torch.no_grad()
    def start(self, objects: Tensor, relations: Tensor, images: int) -> None:
        """Initialise the layers that are not learned: embeddings of the names, and statistics.

        Args:
            objects: (C - 1,) the training objects of each label.
            relations: (C - 1,) the training relations that each label is an end of.
            images: the number of training images.
        """
        self.digest.copy_(self._found_digest)
        self.names.start(self.owl_vit.embed_names, objects, relations, images)
        self.rescorer.start_from(self.names.of(torch.arange(1, len(objects) + 1)))
        if self.attribute_head is not None:
            self.attribute_head.start(self.owl_vit.embed_names)

    def add_labels(self, labels: Sequence[str]) -> None:
        super().add_labels(labels)
        self.names.add(labels)
        self._kinds = None

    def look_for(self, labels: Sequence[str]) -> None:
        if new := self.names.without_queries(labels):
            self.owl_vit.check_names(new)
        self.labels, self._is_users_list, self._wanted = tuple(labels), True, None

    def lr_factor(self, parameter: str) -> float:
        is_query = parameter.endswith("names.queries")
        return self.options.query_lr_factor if is_query else self.options.lr_factor

    def run_identity(self) -> str:
        """Return the hash of the frozen network, which is all that `frozen_features` depends on."""
        return bytes(self._found_digest.tolist()).hex()

    def load(self) -> None:
        """Load OWL-ViT now, downloading it if need be, rather than at the first photo."""
        require_same_weights(self.options.model, self._found_digest, self.digest)
        _ = self.owl_vit.network

    def use_fast_setting(self, *, low_precision: bool = True) -> None:
        """Trade a little recall for speed in prediction. This loads no network.

        Args:
            low_precision: False keeps float32, as an export does, and only merges tokens.

        Raises:
            ConfigError: if there is no calibration of this detector's OWL-ViT.
        """
        own = Path(self.options.model, FILE_NAME)
        path = own if own.is_file() else SHIPPED
        calibration = Calibration.read(path)
        digest = self.digest if self.digest.any() else self._found_digest
        if calibration.digest != bytes(digest.tolist()).hex():
            raise ConfigError(
                f"{path}: calibrates the fast setting for another OWL-ViT than "
                f"{self.options.model}. Use the full setting, or write a {FILE_NAME} into "
                "that model's folder with tools/calibrate_fast.py."
            )
        self.owl_vit.use_calibration(calibration, low_precision=low_precision)

    def prepare_search(self) -> None:
        """Load OWL-ViT and embed the names, so that `objects_of` computes only on tensors."""
        self.load()
        self._wanted_ids()
        self._kinds_by_id()

    @property
    def predicts_attributes(self) -> bool:
        return self.attribute_head is not None

    def detect(self, batch: Batch, protocol: Protocol) -> tuple[Objects, list[Tensor]]:
        """Return the objects, and no maps. In PredCls, a label of 0 is predicted too."""
        if batch.pixels is None:
            given = _joined([_given(truth) for truth in batch.annotations], batch, {})
            return given, []
        require_same_weights(self.options.model, self._found_digest, self.digest)
        images, losses = [], []
        for image, rgb in enumerate(self.setup.pixel_format.rgb(batch)):
            tokens = Tokens.of_map(self.frozen_features(batch.of_image(image), rgb))
            # These layers are tiny, and a score of 0.01 must not round to its neighbours'.
            with torch.autocast(rgb.device.type, enabled=False):
                truth = batch.annotations[image]
                if self.training and self.trains_with_head and not protocol.gives_boxes:
                    columns, own_losses = self._train_on(tokens, truth, batch.sizes[image], rgb)
                    losses.append(own_losses)
                else:
                    columns = self.objects_of(tokens, rgb, truth, protocol)
                if self.training:
                    columns["targets"] = self._targets(columns, truth, protocol)
            images.append(columns)
        names_of_losses = losses[0] if losses else ()
        means = {n: torch.stack([each[n] for each in losses]).mean() for n in names_of_losses}
        return _joined(images, batch, means), []

    def objects_of(
        self, tokens: Tokens, rgb: Tensor, truth: Annotation | None, protocol: Protocol
    ) -> Columns:
        """Return the objects of one (3, h, w) photo, given its tokens."""
        size = (rgb.shape[2], rgb.shape[1])
        if protocol.gives_boxes:
            assert truth is not None
            columns = self._on_given_boxes(tokens, truth, size, protocol)
        else:
            ids = self._wanted_ids()
            found = self.rescorer(tokens, self.names.of(ids, asked_for=self._is_users_list))
            # OWL-ViT takes a blank photo for the sky.
            columns = self._detections(found, ids, size, _is_blank(rgb))
        if self.attribute_head is not None and not self.training:
            columns["attributes"] = self.attribute_head.scores(self._attribute_logits(columns, rgb))
        return columns

    def _kinds_by_id(self) -> tuple[Tensor, Tensor]:
        """Return the kind of each class id, and whether that kind is stuff.

        Labels share a kind if they may name one thing, as "man" and "boy" may.
        """
        if self._kinds is None or self._kinds[0].device != self.digest.device:
            options, numbers = self.options, dict[str, int]()
            groups = _group_of(options.aliases) | _group_of(options.similar)
            stuff = {groups.get(name, name) for name in options.stuff}
            names = [groups.get(name, name) for name in ("", *self.setup.vocabulary.objects)]
            kinds = [numbers.setdefault(name, len(numbers)) for name in names]
            columns = torch.tensor([kinds, [name in stuff for name in names]])
            self._kinds = columns[0].to(self.digest.device), columns[1].to(self.digest.device) > 0
        return self._kinds

    def _run_owl_vit(self, photo: Batch, rgb: Tensor) -> Tensor:
        return self.owl_vit.feature_map(rgb)

    @cached_property
    def _found_digest(self) -> Tensor:
        return weights_hash(self.options.model)

    def _wanted_ids(self) -> Tensor:
        if self._wanted is None or self._wanted.device != self.digest.device:
            self.names.embed(self.labels, self.owl_vit.embed_names)
            ids = self.setup.vocabulary.object_ids
            self._wanted = torch.tensor([ids[n] for n in self.labels], device=self.digest.device)
        return self._wanted

    @torch.no_grad()
    def _detections(
        self, candidates: Candidates, ids: Tensor, size: Size, is_blank: Tensor | None = None
    ) -> Columns:
        """Return the strongest boxes with one label each. Likely duplicates get a low score."""
        tokens, overlaps, external = candidates.tokens, candidates.overlaps, self.setup.external
        labels, scores = ids[candidates.names], _pooled_scores(candidates, len(ids))
        best = labels.gather(1, scores.argmax(1, keepdim=True))[:, 0]
        kinds, is_stuff = (column[best] for column in self._kinds_by_id())
        is_akin = kinds[:, None] == kinds
        looks_alike = tokens.embeddings @ tokens.embeddings.t() > _SAME_LOOK
        shared = torch.maximum(overlaps.inside, overlaps.inside.t())
        is_piece = is_akin & (shared > torch.where(is_stuff, _PIECE_OF_STUFF, _PIECE))
        is_duplicate = is_piece | ((is_akin | looks_alike) & (overlaps.iou > _ONE_THING))
        scores = scores if is_blank is None else scores.masked_fill(is_blank, -1)
        limit = external.max_count if external.max_count > 0 else len(scores)
        ceilings = _ceilings(scores, overlaps.iou, is_duplicate)
        places, values = soft_nms(scores, labels, ceilings, max(external.min_score, 0), limit)
        rows = places // scores.shape[1]
        return {
            "boxes": _in_pixels(tokens.boxes[rows], size),
            "labels": labels.flatten()[places],
            "scores": values,
            "embeddings": tokens.embeddings[rows],
        }

    def _on_given_boxes(
        self, tokens: Tokens, truth: Annotation, size: Size, protocol: Protocol
    ) -> Columns:
        columns = _given(truth)
        if not protocol.gives_labels:
            columns["labels"], confidence = self._classify(tokens, truth.boxes, size)
            columns["scores"] = columns["scores"] * confidence
        else:
            self._embed(truth.labels)
            if (is_missing := truth.labels == 0).any():
                labels, confidence = self._classify(tokens, truth.boxes[is_missing], size)
                columns["labels"] = columns["labels"].masked_scatter(is_missing, labels)
                weighed = columns["scores"][is_missing] * confidence
                columns["scores"] = columns["scores"].masked_scatter(is_missing, weighed)
        return columns | {"embeddings": self._embeddings_at(tokens, columns, size)}

    def _classify(self, tokens: Tokens, boxes: Tensor, size: Size) -> tuple[Tensor, Tensor]:
        """Return each box's label and its probability, by a vote of the tokens that lie on it."""
        ids = self._wanted_ids()
        rows = iou_matrix(boxes, _in_pixels(tokens.boxes, size)).argmax(1)
        nearest = rows.new_zeros(len(tokens.boxes), dtype=torch.bool).scatter(0, rows, True)
        found = self.rescorer(tokens, self.names.of(ids, asked_for=self._is_users_list), nearest)
        opinions = found.logits.new_zeros(found.names.shape[0], len(ids))
        opinions.scatter_(1, found.names, found.logits.sigmoid())
        fits = iou_matrix(boxes, _in_pixels(found.tokens.boxes, size)) + 1e-3
        confidence, best = F.normalize(fits**4 @ opinions, 1, eps=1e-30).max(1)
        return ids[best], confidence

    def _embed(self, labels: Tensor) -> None:
        known = self.setup.vocabulary.objects
        self.names.embed([known[i - 1] for i in labels.tolist() if i], self.owl_vit.embed_names)

    @torch.no_grad()
    def _embeddings_at(self, tokens: Tokens, given: Columns, size: Size) -> Tensor:
        """Return the mean embedding of the tokens that fit each box and its label best."""
        fits = iou_matrix(given["boxes"], _in_pixels(tokens.boxes, size)) + 1e-3
        logits = 6 * fits.log() + tokens.logits(self.names.of(given["labels"]).queries).t()
        return F.normalize(logits.softmax(1) @ tokens.embeddings, dim=1)

    def _attribute_logits(self, objects: Columns, rgb: Tensor) -> Tensor:
        assert self.attribute_head is not None
        queries = self.names.of(objects["labels"]).queries.detach()
        return self.attribute_head(objects["embeddings"], queries, rgb, objects["boxes"])

    def _train_on(
        self, tokens: Tokens, truth: Annotation, size: Size, rgb: Tensor
    ) -> tuple[Columns, dict[str, Tensor]]:
        """Return the objects that the head is to learn from, and the detector's own losses."""
        ids, is_other_list = self._training_names()
        names = self.names.of(ids, asked_for=is_other_list)
        found = self.rescorer(tokens, names)
        losses = {"loss_rescore": self._rescoring_loss(tokens, found, names, ids, truth, size)}
        true = _given(truth)
        true["embeddings"] = self._embeddings_at(tokens, true, size)
        if truth.attributes is not None and self.attribute_head is not None:
            # Most objects list no attribute at all, which does not say that they have none.
            is_described = truth.attributes.any(1)
            logits = self._attribute_logits({n: c[is_described] for n, c in true.items()}, rgb)
            losses["loss_attribute"] = _summed_bce(logits, truth.attributes[is_described])
        shows_truth = torch.rand(()) < self.options.true_box_rate
        return true if shows_truth else self._detections(found, ids, size), losses

    def _training_names(self) -> tuple[Tensor, bool]:
        """Return the ids to look for in one image, and whether they imitate a user's list."""
        ids = self._wanted_ids()
        if torch.rand(()) >= self.options.other_names_rate:
            return ids, False
        general = self._alias_ids.unique()[1:].to(ids.device)
        if len(general) and torch.rand(()) < 0.2:
            return general, True
        ids = torch.arange(1, len(self._alias_ids), device=ids.device)
        count = round(math.exp(np.interp(float(torch.rand(())), (0, 1), (2, math.log(1000)))))
        # Common names are asked for more often, as in the top 50 or 200 of some data set.
        ranking = self.names.of(ids).frequency + torch.randn(len(ids)).to(ids.device) * 0.5
        return ids[ranking.topk(min(count, len(ids))).indices], True

    def _rescoring_loss(
        self,
        tokens: Tokens,
        found: Candidates,
        names: Names,
        ids: Tensor,
        truth: Annotation,
        size: Size,
    ) -> Tensor:
        """Each true object has one positive candidate, so that duplicates learn to score low."""
        is_wanted = torch.isin(truth.labels, ids)
        aliases = self._alias_ids.to(ids.device)[truth.labels]
        labels = torch.where(is_wanted, truth.labels, aliases)
        threshold, logits = self.setup.external.match_threshold, found.logits.flatten()
        fits = iou_matrix(truth.boxes, _in_pixels(found.tokens.boxes, size))
        fits = (fits * (fits >= threshold))[..., None] * (labels[:, None, None] == ids[found.names])
        quality, positives = (fits.flatten(1) * logits.detach().sigmoid()).max(1)
        is_found = quality > 0

        # The objects that matter in a graph are those that have a relation.
        rows = torch.arange(len(labels), device=ids.device)
        is_related = torch.isin(rows, truth.relations[:, :2].flatten())
        worth = torch.where(is_related, _RELATED_WEIGHT, _UNRELATED_WEIGHT)
        mass = torch.zeros_like(logits).scatter_reduce(0, positives, worth * is_found, "amax")
        loss = _summed_bce(logits, (mass > 0).float(), torch.where(mass > 0, mass, 1))
        if not self.names.queries.requires_grad:
            return loss
        # A label that is never among the candidates would otherwise never learn to be.
        lies_on = iou_matrix(truth.boxes, _in_pixels(tokens.boxes, size)) >= threshold
        is_missed = ~is_found & is_wanted & lies_on.any(1)
        raw = tokens.logits(self.names.of(labels[is_missed]).queries).t()
        best = raw.masked_fill(~lies_on[is_missed], -torch.inf).amax(1)
        return loss + _summed_bce(best, torch.ones_like(best), worth[is_missed] / 2)

    def _targets(self, objects: Columns, truth: Annotation, protocol: Protocol) -> Tensor:
        if protocol.gives_boxes:
            return truth.labels
        fits = iou_matrix(objects["boxes"], truth.boxes) >= self.setup.external.match_threshold
        return objects["labels"] * (fits & (objects["labels"][:, None] == truth.labels)).any(1)

    @cached_property
    def _alias_ids(self) -> Tensor:
        """(C,) the id of each trained label's general name, or 0 if it has none."""
        ids = self.setup.vocabulary.object_ids
        general = {label: ids.get(n, 0) for label, n in _group_of(self.options.aliases).items()}
        return torch.tensor([0, *(general.get(label, 0) for label in self.names.trained)])


def _group_of(groups: dict[str, tuple[str, ...]]) -> dict[str, str]:
    return {label: name for name, members in groups.items() for label in (name, *members)}


def _pooled_scores(candidates: Candidates, names: int) -> Tensor:
    """Return the (K, C) probabilities that each box shows each of its candidate names.

    Training makes the tokens on one object share its probability, so they pool it again.
    """
    logits, columns, (low, high) = candidates.logits, candidates.names, _POOLED
    absent = logits.new_zeros(len(logits), names).scatter(1, columns, F.logsigmoid(-logits))
    weights = ((_with_itself(candidates.overlaps.iou) - low) / (high - low)).clamp(0, 1)
    # One product for all, so that tokens which pool the same scores tie exactly.
    return -(weights @ absent).gather(1, columns).expm1()


def _with_itself(iou: Tensor) -> Tensor:
    return iou + torch.eye(len(iou), device=iou.device)


def _ceilings(scores: Tensor, iou: Tensor, is_duplicate: Tensor) -> Tensor:
    """Return (K, 2, K, C): once a box is kept, the most for each score of another label or its own.

    A kept box removes the boxes that are all but itself, and its label from those that overlap
    it. Its likely duplicates stay, under their next label, with less than `_DUPLICATE_SCORE`.
    """
    weak, iou = _DUPLICATE_SCORE * (scores / _DUPLICATE_SCORE).tanh(), _with_itself(iou)
    is_removed = torch.stack([iou > _ONE_BOX, iou > _ONE_THING], 1)
    lowered = torch.where(is_duplicate[:, None, :, None], weak, 1.0)
    return torch.where(is_removed[..., None], -1.0, lowered)


@replaceable
def soft_nms(
    scores: Tensor, labels: Tensor, ceilings: Tensor, min_score: float, max_count: int
) -> tuple[Tensor, Tensor]:
    """Return the flat places and final values of the (K, C) `scores` that are kept, best first."""
    left, names, limits = (each.cpu().numpy() for each in (scores, labels, ceilings))
    places, kept = list[int](), list[float]()
    while len(places) < max_count and left.flat[best := int(left.argmax())] >= min_score:
        places.append(best)
        kept.append(float(left.flat[best]))
        of_other, of_same = limits[best // left.shape[1]]
        left = np.minimum(left, np.where(names == names.flat[best], of_same, of_other))
    return constant(places, labels), constant(kept, scores)


def _is_blank(rgb: Tensor) -> Tensor:
    """Return whether a (3, h, w) image has one colour all over, noise aside."""
    # This is adaptive average pooling, which ONNX lacks.
    cells, means = torch.arange(_BLANK_CELLS, device=rgb.device)[:, None], []
    for side in rgb.shape[1:]:
        edges = torch.arange(side, device=rgb.device) * _BLANK_CELLS
        is_in = (edges + _BLANK_CELLS > cells * side) & (edges < (cells + 1) * side)
        means.append(F.normalize(is_in.float(), 1))
    colours = means[1] @ (means[0] @ rgb.permute(1, 2, 0).flatten(1)).unflatten(1, (-1, 3))
    return (colours.amax((0, 1)) - colours.amin((0, 1))).amax(0) < _BLANK_CONTRAST


def _given(truth: Annotation) -> Columns:
    scores = truth.boxes.new_ones(len(truth.boxes)) if truth.scores is None else truth.scores
    return {"boxes": truth.boxes, "labels": truth.labels, "scores": scores}


def _joined(images: Sequence[Columns], batch: Batch, losses: dict[str, Tensor]) -> Objects:
    return replace(Objects.concatenate(images, batch.sizes), losses=losses)


def _in_pixels(shares: Tensor, size: Size) -> Tensor:
    return shares * (constant(size * 2, shares) - 1)


def _summed_bce(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum") / _OBJECTS
