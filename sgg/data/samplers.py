"""The samplers of training batches, whose order depends on the seed and the step alone."""

from collections import Counter
from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from sgg.ops.permutation import derive_seed, permutation, seeded


def training_batches(
    groups: NDArray[np.bool_], size: int, seed: int, repeats: ArrayLike = 1
) -> Iterator[list[int]]:
    """Yield batches of `size` images without end, each from one of two groups.

    An epoch lists each image `repeats` times, and is shuffled afresh. Images left over from one
    epoch start the next one's batches.
    """
    listed = np.repeat(np.arange(len(groups)), np.asarray(repeats, np.int64))
    waiting: dict[bool, list[int]] = {False: [], True: []}
    for epoch in count():
        order = permutation(len(listed), seeded(derive_seed(seed, epoch)), torch.device("cpu"))
        images = listed[order.numpy()]
        for image, group in zip(images.tolist(), groups[images].tolist(), strict=True):
            waiting[group].append(image)
            if len(waiting[group]) == size:
                yield waiting[group]
                waiting[group] = []


def identity_batches(
    identities: NDArray[np.int64], groups: int, size: int, seed: int
) -> Iterator[list[int]]:
    """Yield batches of `groups` identities × `size` crops without end.

    An epoch shuffles each identity's crops, and cuts them into the nearest whole number of groups.
    A group is passed over if its identity is in the batch already, unless there are too few others.

    Args:
        identities: each crop's identity, numbered from 0 with no gap.
        groups, size: P and K.
        seed: seeds the order of every epoch.
    """
    counts = np.bincount(identities)
    cuts = np.maximum((counts + size // 2) // size, 1)
    owners = np.repeat(np.arange(len(counts)), cuts)
    numbers = np.arange(len(owners)) - (cuts.cumsum() - cuts)[owners]  # among its owner's groups
    offsets = (numbers[:, None] * size + np.arange(size)) % counts[owners, None]
    positions = (counts.cumsum() - counts)[owners, None] + offsets
    max_repeats = -(-groups // len(counts))
    batch: list[int] = []
    taken: Counter[int] = Counter()
    for epoch in count():
        random = np.random.default_rng(derive_seed(seed, epoch))
        crops = np.lexsort((random.random(len(identities)), identities))
        # An identity's groups are spread over the epoch, so they seldom meet in a batch.
        times = (numbers + random.random(len(owners))) / cuts[owners]
        for group in times.argsort(kind="stable"):
            if taken[owners[group]] < max_repeats:
                taken[owners[group]] += 1
                batch += crops[positions[group]].tolist()
            if len(batch) == groups * size:
                yield batch
                batch, taken = [], Counter()
