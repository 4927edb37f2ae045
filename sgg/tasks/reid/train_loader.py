"""The training batches of re-identification."""

from collections.abc import Generator, Iterator
from itertools import count, islice, repeat

import numpy as np
import torch

from sgg.config.build.reid import crop_size
from sgg.config.build.transforms import build_augmentation
from sgg.config.load import Config
from sgg.data.loader import load_ahead
from sgg.data.samplers import identity_batches, training_batches
from sgg.data.transforms import CropAugmentation
from sgg.engine.task import StepInput
from sgg.models.reid.model import CropBatch
from sgg.ops.permutation import derive_seed
from sgg.runtime.world import DistContext
from sgg.structures.errors import ConfigError
from sgg.tasks.reid.datasets import Targets


class CropLoader:
    """Loads this process's share of each batch: P identities × K crops, then unlabelled crops.

    Their proportion in a batch is that in the data. A batch depends on the seed and the step,
    and not on the number of processes.

    Raises:
        ConfigError: if the batch is too small, or is not made of whole groups of K.
    """

    def __init__(
        self, config: Config, labelled: Targets, unlabelled: Targets, world: DistContext
    ) -> None:
        self._labelled, self._unlabelled, self._seed = labelled, unlabelled, config.SEED
        size, self._group = config.SOLVER.IMS_PER_BATCH, config.REID.CROPS_PER_IDENTITY
        self.groups = 0
        if labelled.count:
            groups, is_mixed = size // self._group, unlabelled.count > 0
            if size % self._group or groups < 2 + is_mixed:
                raise ConfigError(
                    f"SOLVER.IMS_PER_BATCH is {size}, and REID.CROPS_PER_IDENTITY is "
                    f"{self._group}. Make the first a multiple of the second, and at least "
                    f"{(2 + is_mixed) * self._group}."
                )
            share = len(labelled.crops) / (len(labelled.crops) + len(unlabelled.crops))
            self.groups = min(max(round(share * groups), 2), groups - is_mixed)
        self.exemplars = size - self.groups * self._group
        self._positions = np.arange(size).reshape(world.size, -1)[world.rank].tolist()
        self._size, self._workers = crop_size(config), config.DATALOADER.NUM_WORKERS
        self._augment = CropAugmentation(
            build_augmentation(config), config.REID.MAX_SHIFT, config.REID.ERASE_PROB_TRAIN
        )

    def steps(self, done: int, last: int) -> Generator[StepInput[CropBatch], None, None]:
        """Yield the inputs of the steps after `done`, up to `last`."""
        return load_ahead(self._load, islice(self._plan(), done, max(done, last)), self._workers)

    def _plan(self) -> Iterator[tuple[int, list[int], list[int]]]:
        labelled: Iterator[list[int]] = repeat([])
        unlabelled: Iterator[list[int]] = repeat([])
        if self.groups:
            numbers = self._labelled.numbers
            labelled = identity_batches(numbers, self.groups, self._group, self._seed)
        if self.exemplars:
            one_group = np.zeros(len(self._unlabelled.crops), bool)
            unlabelled = training_batches(one_group, self.exemplars, self._seed)
        return zip(count(1), labelled, unlabelled)

    def _load(self, planned: tuple[int, list[int], list[int]]) -> StepInput[CropBatch]:
        step, labelled, unlabelled = planned
        chosen = [(self._labelled.crops, row) for row in labelled]
        chosen += [(self._unlabelled.crops, row) for row in unlabelled]
        pixels = []
        for position in self._positions:
            crops, row = chosen[position]
            random = np.random.default_rng(derive_seed(self._seed, step, position))
            pixels.append(self._augment(crops.open(row, self._size), random))
        batch = CropBatch(
            torch.from_numpy(np.stack(pixels)),
            torch.from_numpy(self._labelled.numbers[labelled]),
            torch.from_numpy(self._unlabelled.numbers[unlabelled]),
            epoch=(step - 1) * self.exemplars // max(len(self._unlabelled.crops), 1),
        )
        return StepInput([crops.ids[row] for crops, row in chosen], [batch])
