"""How often each predicate joins two classes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def log_prior(counts: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return the log shares of the predicates for each pair of classes, from (C, C, K) counts.

    `smoothing` adds that many imaginary pairs, which follow what the subject's class and the
    object's class do with any partner. Small data sets never show most pairs of classes.
    """
    counts = counts.to(torch.float32, copy=True)
    if smoothing:
        counts[..., 0] -= 1  # the one pair that keeps an unsmoothed row from being empty
        overall = _shares(counts.sum((0, 1)) + 1e-9)
        as_subject = _shares(counts.sum(1) + smoothing * overall)
        as_object = _shares(counts.sum(0) + smoothing * overall)
        counts += smoothing / 2 * as_subject[:, None]
        counts += smoothing / 2 * as_object
    return counts.div_(counts.sum(-1, keepdim=True)).add_(1e-3).log_()


def _shares(counts: Tensor) -> Tensor:
    return counts / counts.sum(-1, keepdim=True)


class FrequencyBias(nn.Module):
    """A table of predicate logits for each pair of classes, initialised from the training set.

    Row a × C + b is for a subject of class a with an object of class b.

    Args:
        classes: C, the number of classes, with the background.
        predicates: K, the number of predicates, with "no relation".
    """

    def __init__(self, classes: int, predicates: int) -> None:
        super().__init__()
        self.classes = classes
        self.table = nn.Parameter(torch.zeros(classes * classes, predicates))

    @torch.no_grad()
    def start_from(self, prior: Tensor) -> None:
        self.table.copy_(prior.flatten(0, 1))

    def forward(self, labels: Tensor, pairs: Tensor) -> Tensor:
        """Return the table's row for each pair.

        Args:
            labels: (N,) the class id of each object.
            pairs: (M, 2) subject and object, as rows of `labels`.

        Returns:
            (M, K) logits.
        """
        return F.embedding(labels[pairs[:, 0]] * self.classes + labels[pairs[:, 1]], self.table)

    def as_subjects(self, probabilities: Tensor) -> Tensor:
        """Return (N, C, K): the table averaged over each object's (N, C) class probabilities."""
        return (probabilities @ self.table.view(self.classes, -1)).unflatten(1, (self.classes, -1))

    def expected(self, logits: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function like `forward`, averaged over each object's (N, C) class logits."""
        with torch.autocast(logits.device.type, enabled=False):
            probabilities = logits.float().softmax(1)
            as_subjects = self.as_subjects(probabilities)

        def of_pairs(pairs: Tensor) -> Tensor:
            with torch.autocast(pairs.device.type, enabled=False):
                return (probabilities[pairs[:, 1], None] @ as_subjects[pairs[:, 0]])[:, 0]

        return of_pairs
