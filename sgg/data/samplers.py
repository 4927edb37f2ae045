"""The sampler of training batches, whose order depends on the seed and the step alone."""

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
