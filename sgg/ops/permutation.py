"""The one source of random orders."""

import numpy as np
import torch
from torch import Tensor

from sgg.structures.batch import to_device


def permutation(
    count: int, generator: torch.Generator, device: torch.device, weights: Tensor | None = None
) -> Tensor:
    """Return the numbers below `count` in random order, on `device`.

    The order is uniform or, with `weights`, that of weighted draws without replacement.
    """
    # Always drawn on the CPU and then moved. On CUDA, `torch.randperm` has returned indices far
    # out of range for counts as large as an image's anchors, which ends a run in a device-side
    # assert. A CPU draw also gives the same sample on every device, which exact resume needs.
    if weights is None:
        order = torch.randperm(count, generator=generator, device="cpu")
    else:
        waits = torch.empty(count, device="cpu").exponential_(generator=generator)
        order = (waits / weights.cpu()).argsort(stable=True)
    return to_device(order, device)


def take_at_random(rows: Tensor, max_count: int, generator: torch.Generator) -> Tensor:
    """Return `max_count` of the rows, or all if there are fewer, in random order."""
    return rows[permutation(len(rows), generator, rows.device)[:max_count]]


def seeded(seed: int) -> torch.Generator:
    """Return a CPU generator with this seed."""
    return torch.Generator(device="cpu").manual_seed(seed)


def derive_seed(*parts: int) -> int:
    """Mix numbers such as (run seed, step, image) into one seed."""
    # The length goes in too, because SeedSequence takes (1, 2) and (1, 2, 0) for the same.
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1, np.uint64)[0] >> 1)
