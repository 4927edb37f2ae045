"""How often each predicate joins two classes."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.ops.replaceable import replaceable

MAX_VALUES = 2**25  # of a new table: 134 MB. Visual Genome's has 1.2 million.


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
    return _log_shares(counts)


def _shares(counts: Tensor) -> Tensor:
    return counts / counts.sum(-1, keepdim=True)


def _log_shares(counts: Tensor) -> Tensor:
    return counts.div_(counts.sum(-1, keepdim=True)).add_(1e-3).log_()


def is_too_large(classes: int, predicates: int) -> bool:
    """Return whether a new table of this size is sparse."""
    return classes * classes * predicates > MAX_VALUES


class FrequencyBias(nn.Module):
    """A table of predicate logits for each pair of classes, initialised from the training set.

    Row a × C + b is for a subject of class a with an object of class b.

    Past `MAX_VALUES` the table is sparse. It then has C rows for the subject's class, C for the
    object's, and one for each of the `listed` pairs. A pair's logits are the sum of its rows.

    Args:
        classes: C, the number of classes, with the background.
        predicates: K, the number of predicates, with "no relation".
    """

    listed: Tensor | None  # a × C + b, ascending from 0; None in a dense table

    def __init__(self, classes: int, predicates: int) -> None:
        super().__init__()
        self.classes = classes
        sparse = self._starts_sparse(predicates)
        self.register_buffer("listed", torch.zeros(1, dtype=torch.int64) if sparse else None)
        self.table = nn.Parameter(torch.empty(self._rows(self.listed), predicates))
        nn.init.zeros_(self.table)

    def _starts_sparse(self, predicates: int) -> bool:
        return is_too_large(self.classes, predicates)

    def _rows(self, listed: Tensor | None) -> int:
        return self.classes**2 if listed is None else 2 * self.classes + len(listed)

    def lay_out_for(self, table: Tensor, listed: Tensor | None) -> None:
        """Take the layout of these values, if they are of as many classes and predicates.

        A table that changes its layout holds nothing useful until it is filled.
        """
        if table.shape != (self._rows(listed), self.table.shape[1]):
            return
        self.listed = None if listed is None else listed.to(self.table.device, copy=True)
        if table.shape != self.table.shape:
            self.table = nn.Parameter(self.table.new_empty(table.shape), self.table.requires_grad)

    @torch.no_grad()
    def _fill(self, table: Tensor, listed: Tensor | None = None) -> None:
        self.lay_out_for(table, listed)
        self.table.copy_(table)

    def start_from(self, prior: Tensor) -> None:
        self._fill(prior.flatten(0, 1))

    def start_from_counts(self, counts: Tensor, smoothing: float) -> None:
        """Fill the table from sparse (C, C, K) counts, whose slot 0 is the unrelated pairs."""
        if is_too_large(*counts.shape[1:]):
            self._start_from_sparse(*_sparse_prior(counts, smoothing))
        else:
            counts = counts.to_dense()
            counts[..., 0] += 1
            self.start_from(log_prior(counts, smoothing))

    def _start_from_sparse(self, table: Tensor, listed: Tensor) -> None:
        self._fill(table, listed)

    def forward(self, labels: Tensor, pairs: Tensor) -> Tensor:
        """Return the table's row for each pair.

        Args:
            labels: (N,) the class id of each object.
            pairs: (M, 2) subject and object, as rows of `labels`.

        Returns:
            (M, K) logits.
        """
        subjects, objects = labels[pairs[:, 0]], labels[pairs[:, 1]]
        keys = subjects * self.classes + objects
        if self.listed is None:
            return F.embedding(keys, self.table)
        nearest = torch.searchsorted(self.listed, keys, right=True) - 1
        rows = torch.stack([subjects, self.classes + objects, 2 * self.classes + nearest])
        of_subject, of_object, of_pair = F.embedding(rows, self.table)
        return of_subject + of_object + of_pair * (self.listed[nearest] == keys)[:, None]

    def as_subjects(self, probabilities: Tensor) -> Tensor:
        """Return (N, C, K): the table averaged over each object's (N, C) class probabilities."""
        if self.listed is None:
            averaged = probabilities @ self.table.view(self.classes, -1)
            return averaged.unflatten(1, (self.classes, -1))
        averaged = self.table.new_empty(len(probabilities), self.classes, self.table.shape[1])
        as_subject = self._sparse_averager(self.listed)
        for row, shares in enumerate(probabilities):
            averaged[row] = as_subject(shares)
        return averaged

    def expected(self, logits: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function like `forward`, averaged over each object's (N, C) class logits."""
        with torch.autocast(logits.device.type, enabled=False):
            probabilities = logits.float().softmax(1)
            if self.listed is not None:
                return self._sparse_expected(self.listed, probabilities)
            as_subjects = self.as_subjects(probabilities)

        def of_pairs(pairs: Tensor) -> Tensor:
            with torch.autocast(pairs.device.type, enabled=False):
                return (probabilities[pairs[:, 1], None] @ as_subjects[pairs[:, 0]])[:, 0]

        return of_pairs

    @replaceable
    def _sparse_expected(self, listed: Tensor, probabilities: Tensor) -> Callable[[Tensor], Tensor]:
        return partial(self._expected_by_subject, self._sparse_averager(listed), probabilities)

    def _expected_by_subject(
        self, as_subject: Callable[[Tensor], Tensor], probabilities: Tensor, pairs: Tensor
    ) -> Tensor:
        """Average one subject at a time, as (C, K) values for each pair would take gigabytes."""
        logits = probabilities.new_empty(len(pairs), self.table.shape[1])
        with torch.autocast(pairs.device.type, enabled=False):
            for subject in pairs[:, 0].unique().tolist():
                own = pairs[:, 0] == subject
                logits[own] = probabilities[pairs[own, 1]] @ as_subject(probabilities[subject])
        return logits

    def _sparse_averager(self, listed: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function from a subject's (C,) class probabilities to its (C, K) table."""
        classes = self.classes
        of_subjects, of_objects, of_pairs = self.table.split([classes, classes, len(listed)])
        objects, order = (listed % classes).sort(stable=True)
        starts = torch.searchsorted(objects, torch.arange(classes, device=listed.device))
        subjects = listed[order] // classes

        def as_subject(shares: Tensor) -> Tensor:
            weights = shares[subjects]
            paired = F.embedding_bag(
                order, of_pairs, starts, mode="sum", per_sample_weights=weights
            )
            return paired + shares @ of_subjects + shares.sum() * of_objects

        return as_subject


def _sparse_prior(counts: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """Return the rows of a sparse table, and its listed pairs: those with the most relations.

    A listed pair gets what `log_prior` gives it. Any other gets the mean of two such values: for
    the average unlisted pair with its subject's class, and for that with its object's.
    """
    classes, _, predicates = counts.shape
    (subjects, objects, slots), values = counts.indices(), counts.values().float()
    keys, pair_of = (subjects * classes + objects).unique(return_inverse=True)
    relations = torch.bincount(pair_of, values * (slots > 0), len(keys))
    room = max(0, MAX_VALUES // predicates - 2 * classes - 1)
    commonest = relations.argsort(descending=True, stable=True)[:room]
    listed = F.pad(keys[commonest[relations[commonest] > 0]], (1, 0)).unique()
    is_listed = torch.isin(keys, listed)[pair_of]

    def summed(rows: Tensor, size: int, weights: Tensor) -> Tensor:
        cells = torch.bincount(rows * predicates + slots, weights, size * predicates)
        return cells.view(size, predicates).float()

    overall = _shares(summed(torch.zeros_like(slots), 1, values) + 1e-9)
    imagined, halves = [], []
    for ends in (subjects, objects):
        if smoothing:
            imagined.append(
                smoothing * _shares(summed(ends, classes, values) + smoothing * overall)
            )
        else:
            imagined.append(torch.eye(1, predicates).expand(classes, -1))
        average = summed(ends, classes, values * ~is_listed) / classes
        halves.append(_log_shares(average + imagined[-1]) / 2)
    rows = torch.searchsorted(listed, keys, right=True)[pair_of] - 1
    own = summed(rows, len(listed), values * is_listed)
    both = listed // classes, listed % classes
    for added, ends in zip(imagined, both, strict=True):
        own.add_(added[ends], alpha=0.5)
    own = _log_shares(own)
    for half, ends in zip(halves, both, strict=True):
        own -= half[ends]
    return torch.cat([*halves, own]), listed
