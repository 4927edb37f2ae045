"""What the relation model asks of a head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from sgg.models.layers.common import Configurable, OriginalMark
from sgg.models.outputs import Objects
from sgg.structures.protocol import Protocol
from sgg.structures.registry import Registry
from sgg.structures.vocabulary import Vocabulary


class Feature(Flag):
    """The costly features that a head may ask for. Boxes and labels are always available."""

    NONE = 0
    APPEARANCE = auto()  # of each object
    UNION = auto()  # the appearance of the box around each pair
    LAYOUT = auto()  # each pair's masks alone; without it they are part of UNION
    RELATED = auto()  # in training, which objects are truly related, sampled or not


@dataclass(frozen=True)
class HeadSetup:
    """What a relation head is told of its model."""

    vocabulary: Vocabulary
    protocol: Protocol  # the protocol that the head is trained for
    feature_dim: int  # the width of every `Feature`
    late_nms_threshold: float  # the IoU from which two detections get different classes


@dataclass(frozen=True, eq=False)
class Pairs:
    """M ordered pairs, with the features that the head asked for."""

    rows: Tensor  # (M, 2) subject then object, rows of `Objects`
    union: Tensor | None = None  # (M, feature_dim)
    layout: Tensor | None = None  # (M, feature_dim)
    targets: Tensor | None = None  # (M,) in training; 0 is no relation
    related: tuple[Tensor, ...] | None = None  # (n, n) for each image, true in both directions


@dataclass(frozen=True, eq=False)
class Encoding:
    """Base of what a head computes once for each object.

    A head adds its own fields in a subclass, which must be a `@dataclass(frozen=True)` too.
    """

    object_logits: Tensor | None  # (N, C); None leaves the labels to the detector
    features: Tensor | None = field(default=None, kw_only=True)  # (N, any) for `--features`
    attribute_logits: Tensor | None = field(default=None, kw_only=True)  # (N, A)


@dataclass(frozen=True, eq=False)
class PairScores:
    """A head's output for M pairs."""

    logits: Tensor  # (M, K)
    losses: dict[str, Tensor] = field(default_factory=dict)  # the head's own, in training
    features: Tensor | None = None  # (M, any) what the logits were read from, for `--features`
    object_logits: Tensor | None = None  # (N, C) from a head whose `pairs_interact`


HeadEncoding = TypeVar("HeadEncoding", bound=Encoding)


class RelationHead(Configurable, ABC, Generic[HeadEncoding]):
    """Base of the relation heads, which encode the objects once and then score their pairs.

    Args:
        setup: a `HeadSetup`.
        options: an instance of the class's `Options`.
    """

    setup: HeadSetup
    features = Feature.NONE  # the `Feature`s whose layers are built and saved with the head
    takes_any_label: ClassVar[bool] = False  # set it if the head implements `add_labels`
    # The hub detector that predictions use if it takes any label and its model reads no pixels.
    default_detector: ClassVar[str | None] = None
    predicts_attributes: ClassVar[bool] = False
    # Set it if a pair's score depends on other pairs. One call then gets all pairs of an image.
    pairs_interact: ClassVar[bool] = False
    # Set it if `torch.export` can trace the head for any number of objects. `sgg export` needs it.
    # It is not inherited, since a subclass has code of its own.
    exportable: bool = False
    feature_lr_factor: ClassVar[float] = 1.0  # scales its extractors' learning rate
    ranks_by_own_labels = False  # its object scores order the pairs even where labels are given

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.exportable = vars(cls).get("exportable", False)

    def needs(self, training: bool) -> Feature:
        """Return which of `features` to compute."""
        return self.features

    def add_labels(self, labels: Sequence[str]) -> None:
        """Give the next ids to labels that the head was not trained on."""
        raise NotImplementedError

    def check_ready(self) -> None:
        """Raise an `SggError` if the loaded weights do not suit this head's options."""

    def notes(self) -> list[str]:
        """Return what a reader of its scores must know. The test report prints it."""
        marks = (module for module in self.modules() if isinstance(module, OriginalMark))
        return [mark.note for mark in marks if mark.is_set and mark.note]

    @abstractmethod
    def encode(self, objects: Objects, appearance: Tensor | None) -> HeadEncoding:
        """Return what the head computes once for each of a batch's N objects.

        Args:
            objects: the boxes, with given labels or a detector's logits.
            appearance: (N, feature_dim), or None without `Feature.APPEARANCE`.

        Returns:
            The head's own subclass of `Encoding`.
        """

    @abstractmethod
    def forward(self, objects: Objects, encoding: HeadEncoding, pairs: Pairs) -> PairScores:
        """Return the scores of M pairs. A test calls this with several chunks of pairs.

        Args:
            objects: as for `encode`.
            encoding: what `encode` returned.
            pairs: rows of `objects`, with their features and, in training, their targets.

        Returns:
            (M, K) logits, and in training any named losses of the head's own.
        """


HEADS: Registry[type[RelationHead[Any]]] = Registry("relation head")
