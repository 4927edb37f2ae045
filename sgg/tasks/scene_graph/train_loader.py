"""The training data loader."""

from collections.abc import Generator, Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from sgg.config.build.datasets import Dataset
from sgg.config.build.transforms import build_augmentation, build_preprocessing, build_sample_maker
from sgg.config.load import Config
from sgg.data.loader import load_ahead
from sgg.data.samplers import training_batches
from sgg.data.samples import collate_bytes
from sgg.data.statistics import predicates_by_image
from sgg.engine.task import StepInput
from sgg.models.base import Model
from sgg.models.relation.model import RelationModel
from sgg.ops.permutation import derive_seed
from sgg.runtime.world import DistContext
from sgg.structures.batch import Batch
from sgg.structures.errors import ConfigError
from sgg.tasks.scene_graph.detector_cache import with_cache_keys


class TrainLoader:
    """Loads this process's share of each training batch.

    A step's input depends on the seed and the step, not on the workers or on what ran before.
    """

    def __init__(
        self, config: Config, datasets: Sequence[Dataset], model: Model, world: DistContext
    ) -> None:
        preprocessing = build_preprocessing(config, training=True)
        self._augmentation = build_augmentation(config)
        self._tables = [dataset.table for dataset in datasets]
        self._makers = [build_sample_maker(model, preprocessing, d.as_original) for d in datasets]
        self._starts = np.cumsum([0, *map(len, self._tables)])
        self._repeats = _repeats(model, datasets)
        self._cached = bool(config.CACHE.DIR)
        self._seed, self._size = config.SEED, config.SOLVER.IMS_PER_BATCH
        self._grouped = config.DATALOADER.ASPECT_RATIO_GROUPING and model.needs_pixels
        self._workers = config.DATALOADER.NUM_WORKERS
        positions = np.arange(self._size).reshape(world.size, config.SOLVER.ACCUMULATION_STEPS, -1)
        self._positions = positions[world.rank].tolist()

    def steps(self, done: int, last: int) -> Generator[StepInput[Batch], None, None]:
        """Yield the inputs of the steps after `done`, up to `last`."""
        return load_ahead(self._load, islice(self._plan(), done, max(done, last)), self._workers)

    def _plan(self) -> Iterator[tuple[int, list[int]]]:
        widths, heights = np.concatenate([table.sizes for table in self._tables]).T
        groups = (widths > heights) & self._grouped
        return enumerate(training_batches(groups, self._size, self._seed, self._repeats), start=1)

    def _load(self, planned: tuple[int, list[int]]) -> StepInput[Batch]:
        step, images = planned
        sources = np.searchsorted(self._starts, images, side="right") - 1
        rows = (images - self._starts[sources]).tolist()
        parts = []
        for positions in self._positions:
            samples = [
                self._makers[sources[at]].for_training(
                    self._tables[sources[at]][rows[at]],
                    self._augmentation,
                    derive_seed(self._seed, step, at, images[at]),
                )
                for at in positions
            ]
            batch = collate_bytes(samples, self._makers[0].preprocessing)
            parts.append(with_cache_keys(batch) if self._cached else batch)
        ids = [self._tables[source].ids[row] for source, row in zip(sources, rows, strict=True)]
        return StepInput(ids, parts)


def _repeats(model: Model, datasets: Sequence[Dataset]) -> NDArray[np.int64] | int:
    """Return how often each image occurs in an epoch."""
    if not isinstance(model, RelationModel):
        return 1
    images = [ids for d in datasets for ids in predicates_by_image(d.table, model.vocabulary)]
    repeats = np.asarray(model.debiasing.trained.repeats(images))
    whole = repeats.shape == (len(images),) and repeats.dtype.kind in "iub"
    if not whole or repeats.min() < 0 or not repeats.any():
        raise ConfigError(
            f"{type(model.debiasing.trained).__name__}.repeats must return a whole number from 0 "
            f"for each of the {len(images)} training images, and not 0 for all. Correct it."
        )
    return repeats
