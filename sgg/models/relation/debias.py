"""What the relation model and the training loop ask of a debiasing method."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import ClassVar

from torch import Tensor, nn

from sgg.models.layers.common import Configurable, mean_cross_entropy
from sgg.models.relation.pairs import TrainingImage
from sgg.structures.registry import Registry
from sgg.structures.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class DebiasSetup:
    """What a debiasing method is told of its run."""

    vocabulary: Vocabulary
    # (K,) the training pairs of each predicate, by id. Entry 0, "no relation", is 0.
    predicate_counts: Tensor
    label_smoothing: float = 0.0  # of the usual loss
    seed: int = 0  # the run's, which is the same in all processes


class Debias(Configurable):
    """Base of the debiasing methods, which train or decode any head. Its hooks change nothing.

    Keep tensors in buffers or parameters: they follow the model to its device and its checkpoint.

    Args:
        setup: a `DebiasSetup`.
        options: an instance of the class's `Options`.
    """

    setup: DebiasSetup
    # If False, only `adjust` is called, nothing is saved, and any trained model can take it.
    acts_in_training: ClassVar[bool] = True

    def repeats(self, images: Sequence[Sequence[int]]) -> Sequence[int]:
        """Return how often an epoch lists each training image.

        Args:
            images: the predicate ids of each image's ground-truth relations.

        Returns:
            A whole number of 0 or more for each image.
        """
        return [1] * len(images)

    def sample_pairs(self, image: TrainingImage) -> Tensor:
        """Return the pairs of one image to train on.

        Args:
            image: its objects and ground truth. Draw from its `generator`.

        Returns:
            (m, 3) subject, object and predicate, with 0 for no relation.
        """
        return image.usual_pairs(image.truth.relations)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the predicate loss of M pairs. M may be 0.

        Args:
            logits: (M, K) float32.
            targets: (M,) predicate ids, with 0 for no relation.

        Returns:
            A scalar.
        """
        return mean_cross_entropy(logits, targets, self.setup.label_smoothing)

    def adjust(self, logits: Tensor) -> Tensor:
        """Return the logits that are ranked at test time.

        Args:
            logits: (M, K) float32. Pairs come in chunks of any size, so treat each row alone.

        Returns:
            (M, K) float32.
        """
        return logits


DEBIAS_METHODS: Registry[type[Debias]] = Registry("debiasing method")
NO_METHOD = "none"


@DEBIAS_METHODS.register(NO_METHOD)
class NoDebias(Debias):
    acts_in_training = False


class Debiasing(nn.Module):
    """A model's methods: the one that it is trained with, and one on top at test time."""

    def __init__(self, trained: Debias, on_top: Debias) -> None:
        super().__init__()
        self.trained = trained
        self.on_top = on_top
        # It is made anew from the counts at each load, with whatever options are asked for then.
        for module in on_top.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, buffer, persistent=False)

    def adjust(self, logits: Tensor) -> Tensor:
        return self.on_top.adjust(self.trained.adjust(logits.float()))

    def describe(self) -> str:
        """Return what is applied, such as "logit_adjustment (tau 0.3) at test time"."""
        stages = ((self.trained, "in training"), (self.on_top, "at test time"))
        applied = [f"{_spelled(m)} {when}" for m, when in stages if not isinstance(m, NoDebias)]
        return " and ".join(applied) or NO_METHOD


def _spelled(method: Debias) -> str:
    name = next(name for name in DEBIAS_METHODS if DEBIAS_METHODS[name] is type(method))
    options = ", ".join(f"{key} {value}" for key, value in asdict(method.options).items())
    return f"{name} ({options})" if options else name
