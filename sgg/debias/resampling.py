"""Bi-level resampling (Li et al., 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor

from sgg.models.relation.debias import DEBIAS_METHODS, Debias, DebiasSetup
from sgg.models.relation.pairs import IGNORED, TrainingImage
from sgg.ops.permutation import seeded


@DEBIAS_METHODS.register("resampling")
class BilevelResampling(Debias):
    """A method that repeats images with rare predicates, and drops some of their common ones."""

    @dataclass(frozen=True)
    class Options:
        threshold: Annotated[float, Meta(ge=0, le=1)] = 0.1  # rarer predicates are repeated
        drop_rate: Annotated[float, Meta(ge=0, le=1e6)] = 0.9  # 0 only repeats images
        dropped: Literal["ignored", "background"] = "ignored"  # what a dropped pair becomes

    class_repeats: Tensor

    def __init__(self, setup: DebiasSetup, options: Options) -> None:
        super().__init__(setup, options)
        counts = setup.predicate_counts[1:].double().clamp(min=1)
        repeats = (options.threshold * counts.sum() / counts).sqrt().clamp(min=1)
        # Rounded at random once a run, and alike in all processes.
        repeats += torch.rand(len(repeats), generator=seeded(setup.seed))
        self.register_buffer("class_repeats", F.pad(repeats.long(), (1, 0), value=1))

    def repeats(self, images: Sequence[Sequence[int]]) -> Sequence[int]:
        of_class = self.class_repeats.tolist()
        return [max((of_class[each] for each in predicates), default=1) for predicates in images]

    def sample_pairs(self, image: TrainingImage) -> Tensor:
        relations = image.truth.relations.clone()
        repeats = self.class_repeats[relations[:, 2]]
        of_image = F.pad(repeats, (1, 0), value=1).max()
        draws = torch.rand(len(relations), generator=image.generator, device="cpu")
        dropped = draws.to(relations.device) < self.options.drop_rate * (1 - repeats / of_image)
        # The source ignores a dropped pair of detections whatever it does with ground-truth boxes.
        if self.options.dropped == "background" and not image.detected:
            return image.usual_pairs(relations[~dropped])
        relations[:, 2].masked_fill_(dropped, IGNORED)
        return image.usual_pairs(relations)
