"""An experiment's data set: its settings, synthetic scenes, digests and scorer."""

import logging
from collections.abc import Iterable
from functools import partial, reduce
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from sgg.config.build.datasets import Dataset, Datasets
from sgg.config.load import Config, make_config
from sgg.config.schema import Settings
from sgg.data.synthetic import write_scenes
from sgg.evaluation.api import Scorer
from sgg.experiments.run_ids import content_digest, digest
from sgg.experiments.spec import Data, ScenesSpec, as_list, resolve_relative
from sgg.formats.api import read
from sgg.formats.base import SPLITS
from sgg.formats.catalog import is_catalog_name
from sgg.io.atomic import write_text
from sgg.structures.errors import ConfigError, DataError, list_some
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_HOLD_OUT = 0.2
_SCENES_FILE = "VG-SGG-with-attri.h5"


class SyntheticData:
    """Synthetic scenes to generate, in a folder below `out` that a digest of their spec names."""

    def __init__(self, scenes: ScenesSpec, config: Config, out: Path) -> None:
        train = scenes.train + config.DATASETS.VG_VAL_IMAGES
        self._arguments = msgspec.structs.asdict(scenes) | {"train": train}
        self.folder = out / "data" / f"scenes-{digest(self._arguments)}"
        file = str(self.folder / _SCENES_FILE)
        self.settings = {f"DATASETS.{split.upper()}": (file,) for split in SPLITS}

    def generate(self) -> None:
        if not (done := self.folder / "finished").exists():
            logger.info("Generating synthetic scenes in %s.", self.folder)
            write_scenes(self.folder, **self._arguments)
            write_text(done, "")


def dataset_settings(data: str | Data, file: Path, shared: Settings, *, trains: bool) -> Settings:
    """Return the DATASETS keys of an experiment's `data`. With no test set, a share is held out."""
    resolve = partial(resolve_relative, file)
    if isinstance(data, str):
        data = _splits_of(resolve(data), shared, trains=trains)
    settings: Settings = {"DATASETS.IMAGES": resolve(data.images)} if data.images else {}
    for split in SPLITS if data.train or data.val or data.test else ():
        settings[f"DATASETS.{split.upper()}"] = tuple(map(resolve, as_list(getattr(data, split))))
    if data.train and not data.test:
        settings["DATASETS.HOLD_OUT"] = shared.get("DATASETS.HOLD_OUT") or _HOLD_OUT
    return settings


def _splits_of(source: str, shared: Settings, *, trains: bool) -> Data:
    if is_catalog_name(source) and trains:
        raise ConfigError(f"{source} is one split. Give `data` a train, a val and a test.")
    encoding = make_config(shared).DATASETS.ENCODING
    own = () if is_catalog_name(source) else read(source, encoding=encoding).splits
    named: dict[str, Any] = dict.fromkeys(own or ["train" if trains else "test"], source)
    return Data(**named)


class Benchmark:
    """The data that all rows are trained, tested and scored on.

    Args:
        config: names the data sets.
        trains: whether any row is trained.
        validates: whether any row is validated during training.
        others: the vocabularies of the checkpoints that are given.
    """

    def __init__(
        self, config: Config, *, trains: bool, validates: bool, others: Iterable[Vocabulary]
    ) -> None:
        self._config, self._datasets = config, Datasets(config)
        datasets = self._datasets
        if (trains and not config.DATASETS.TRAIN) or len(datasets.test) != 1:
            raise ConfigError(
                f"The experiment needs {'training data and ' * trains}one test set. Name them with "
                "--data DATA, or as `data` in its file."
            )
        self.test = datasets.test[0]
        self.train = datasets.train if trains or datasets.has_training_files else []
        self.val = datasets.val if validates else []
        learnt = self.train if trains else []
        self._used = [*learnt, *self.val, self.test]
        self.refuse_training_on_test(self.train)
        trained = datasets.vocabulary(*self.val, self.test) if trains else Vocabulary((), ())
        self.training_digest = digest([trained, *map(content_digest, learnt)])
        self.val_digest = digest([*map(content_digest, self.val)])
        self.test_digest = content_digest(self.test)
        self.vocabulary = reduce(Vocabulary.union, (trained, *others, self.test.table.vocabulary))

    def check(self, *, need_photos: bool) -> None:
        for dataset in self._used:
            dataset.check(need_photos=need_photos)

    def describe(self) -> str:
        tested = f"{len(self.test.table):,} test images"
        trained = sum(len(dataset.table) for dataset in self.train)
        return f"{trained:,} training and {tested}" if trained else tested

    def scorer(self, protocol: Protocol, rules: str) -> Scorer:
        return Scorer(
            self.test.table,
            protocol,
            rules=rules,
            train=chain.from_iterable(each.table for each in self.train) if self.train else None,
            zero_shot=self._datasets.zero_shot(self.test, self.vocabulary),
            vocabulary=self.vocabulary,
            iou_threshold=self._config.TEST.RELATION.IOU_THRESHOLD,
        )

    def refuse_training_on_test(self, train: Iterable[Dataset]) -> None:
        trained = {graph.image for dataset in train for graph in dataset.table} - {None}
        if shared := [graph.id for graph in self.test.table if graph.image in trained]:
            raise DataError(
                f"{self.test.source}: {len(shared):,} of its images are also trained on "
                f"({list_some(shared)}). Give a test set of other images."
            )
