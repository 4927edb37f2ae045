"""The settings of an evaluation: the rule sets, and `Setup`."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from sgg.evaluation.zero_shot import ZeroShot
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary

DEFAULT_KS = (20, 50, 100)
OPEN_IMAGES_K = 50  # of the recall in its weighted score
LARGEST_K = 10**9
DETECTION = "detection"  # the protocol that scores objects alone
TRACKING = "tracking"  # the protocol for videos


class UnknownNames(StrEnum):
    """What a predicted name outside a given or declared vocabulary counts as."""

    ERROR = "error"
    WRONG = "wrong"


class Rules(StrEnum):
    """The published ways to match triplets and average recall."""

    VG150 = "vg150"
    STRICT = "strict"
    VRD = "vrd"
    OPENIMAGES = "openimages"

    @property
    def pooled(self) -> bool:
        """Whether recall is taken over all relations at once, not image by image."""
        return self in (Rules.VRD, Rules.OPENIMAGES)

    @property
    def summary(self) -> str:
        return {
            Rules.VG150: "Scene-Graph-Benchmark's: many-to-many hits, mean over images",
            Rules.STRICT: "fair-psgg's: objects matched one to one, mean over images",
            Rules.VRD: "Lu et al.'s: triplets matched one to one, pooled over images",
            Rules.OPENIMAGES: "Open Images': two predicates a pair, pooled over images",
        }[self]


@dataclass(frozen=True)
class Setup:
    """The settings of an evaluation, which every metric is given.

    Args:
        vocabulary: the class names.
        protocol: "predcls", "sgcls" or "sgdet"; None when only objects are scored.
        rules: the matching rules.
        ks: the values of K, ascending.
        iou_threshold: the minimum IoU of a match.
        zero_shot: which triplets are zero-shot, if that is known.
        train_counts: each predicate's number of training relations, if that is known.

    Raises:
        ConfigError: a K or the threshold is out of range.
    """

    vocabulary: Vocabulary
    protocol: Protocol | None
    rules: Rules = Rules.VG150
    ks: tuple[int, ...] = DEFAULT_KS
    iou_threshold: float = 0.5
    zero_shot: ZeroShot | None = None
    train_counts: Mapping[str, int] | None = None

    def __post_init__(self) -> None:
        if not self.ks or not all(1 <= k <= LARGEST_K for k in self.ks):
            raise ConfigError(f"K is {list(self.ks)}. Give whole numbers from 1 to {LARGEST_K:,}.")
        if not 0 < self.iou_threshold <= 1:
            raise ConfigError(
                f"The IoU threshold is {self.iou_threshold}. Give a fraction above 0 and at most 1."
            )

    @property
    def gives_boxes(self) -> bool:
        """Whether the model was given the ground-truth boxes."""
        return self.protocol is not None and self.protocol.gives_boxes
