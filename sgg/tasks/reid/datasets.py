"""The crops that a re-identification config trains, validates and tests on."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from sgg.config.build.reid import crop_size
from sgg.config.load import Config
from sgg.data.crops import Crops, has_split_folders, read_crop_folder, split_folder
from sgg.data.tools.splitting import in_seeded_order
from sgg.data.track_crops import read_track_crops
from sgg.evaluation.reid import count_matches
from sgg.formats.api import read
from sgg.io.text import stem_of
from sgg.structures.errors import ConfigError, DataError
from sgg.structures.graph import Integers

logger = logging.getLogger(__name__)

_DEFAULT_HOLD_OUT = 0.2  # for a source that is named both for training and for scoring


@dataclass(frozen=True, eq=False)
class Targets:
    """Training crops, each with its identity or its row of the memory, from 0 with no gap."""

    crops: Crops
    numbers: Integers

    @classmethod
    def joined(cls, parts: list[tuple[Crops, Integers]]) -> "Targets":
        """Return the crops of several sources, no two of which share a number."""
        crops, numbers, count = [Crops.of([])], [np.zeros(0, np.int64)], 0
        for own, targets in parts:
            distinct, dense = np.unique(targets, return_inverse=True)
            crops.append(own)
            numbers.append(count + dense)
            count += len(distinct)
        return cls(Crops.joined(crops), np.concatenate(numbers))

    @property
    def count(self) -> int:
        return int(self.numbers.max(initial=-1)) + 1


@dataclass(frozen=True, eq=False)
class ScoredCrops:
    """The queries and the gallery of one source."""

    source: Path
    name: str  # usable as a folder's name
    split: str  # train, val, test or held_out
    crops: Crops
    queries: int  # the number of queries that have a match


class CropDatasets:
    """The data of a config. Each source is read once, on first use."""

    def __init__(self, config: Config) -> None:
        self._config, self._section = config, config.DATASETS
        self._trained = [*map(_path, (*self._section.TRAIN, *self._section.UNLABELLED))]
        self._read_already: dict[tuple[Path, str], Crops] = {}

    def digests(self) -> dict[str, str]:
        """Return a digest of each training source, which says how its identities are used."""
        if not self._trained:
            raise ConfigError(
                "DATASETS.TRAIN names no data. Add, for example: DATASETS.TRAIN market1501"
            )
        return {
            source: f"{kind} {self._training_crops(_path(source)).digest()}"
            for kind in ("TRAIN", "UNLABELLED")
            for source in self._section[kind]
        }

    @cached_property
    def labelled(self) -> Targets:
        sources = [self._training_crops(_path(source)) for source in self._section.TRAIN]
        named = [crops.select(crops.identities >= 0) for crops in sources]
        targets = Targets.joined([(crops, crops.identities) for crops in named])
        if targets.count == 1:
            raise DataError(
                f"{', '.join(self._section.TRAIN)}: has one identity to train on, "
                f"{targets.crops.names[0]!r}, and needs two or more. Give a folder or a track for "
                "each identity, or name it as DATASETS.UNLABELLED."
            )
        return targets

    @cached_property
    def unlabelled(self) -> Targets:
        """The crops of the memory, which has a row for each track, or else for each crop."""
        parts = []
        for position, source in enumerate(self._trained):
            crops = self._training_crops(source)
            if position < len(self._section.TRAIN):
                crops = crops.select(crops.identities < 0)
            is_tracked = (crops.identities >= 0) & (not source.is_dir())
            own_rows = len(crops) + np.arange(len(crops))
            parts.append((crops, np.where(is_tracked, crops.identities, own_rows)))
        return Targets.joined(parts)

    def scored(self, split: str) -> list[ScoredCrops]:
        """Return the sets of DATASETS.TRAIN, VAL or TEST, each of which has a query to score."""
        sources = [*map(_path, self._section[split.upper()])]
        if split == "test" and not sources and self._section.HOLD_OUT:
            return [self._scored(source, "held_out", n) for n, source in enumerate(self._trained)]
        return [self._scored(s, self._split_of(s, split), n) for n, s in enumerate(sources)]

    def _split_of(self, source: Path, asked: str) -> str:
        if asked != "train" and source in self._trained and not has_split_folders(source):
            return "held_out"
        return "test" if asked == "val" and not split_folder(source, "val") else asked

    def _scored(self, source: Path, split: str, position: int) -> ScoredCrops:
        if split == "held_out":
            crops = self._read(source, "train").select(self._is_held_out(source))
        else:
            crops = self._training_crops(source) if split == "train" else self._read(source, split)
        matches = count_matches(crops.identities, crops.cameras, crops.is_query, crops.in_gallery)
        if not matches.any():
            raise DataError(
                f"{source}: no {split.replace('_', '-')} crop has a match, which is a crop of its "
                "identity from another camera or frame. Give a folder for each identity, names "
                "such as 0002_c1s1_000451_03.jpg, or objects with ids, or score other data."
            )
        name = source.name if source.is_dir() else stem_of(source)
        name += "_held_out" * (split == "held_out") + f"_{position + 1}" * bool(position)
        return ScoredCrops(source, name, split, crops, int(np.count_nonzero(matches)))

    def _training_crops(self, source: Path) -> Crops:
        crops = self._read(source, "train").select(~self._is_held_out(source))
        if not len(crops):
            raise DataError(
                f"{source}: has no crop left to train on. Give more identities, or name other "
                "data in DATASETS.TEST."
            )
        return crops

    def _is_held_out(self, source: Path) -> np.ndarray:
        """Return which crops have one of the identities that are scored, and not trained on."""
        section, crops = self._section, self._read(source, "train")
        is_scored = source in map(_path, (*section.VAL, *section.TEST)) and not has_split_folders(
            source
        )
        if not is_scored and (section.TEST or not section.HOLD_OUT):
            return np.zeros(len(crops), bool)
        names = in_seeded_order(crops.identity_names, self._config.SEED)
        # With one identity, every query would be answered correctly.
        held = set(names[: max(2, round((section.HOLD_OUT or _DEFAULT_HOLD_OUT) * len(names)))])
        return np.fromiter((name in held for name in crops.names), bool)

    def _read(self, source: Path, split: str) -> Crops:
        if (source, split) not in self._read_already:
            if source.is_dir():
                crops = read_crop_folder(source, split)
            else:
                section = self._section
                options = {"encoding": section.ENCODING, "decimal": section.DECIMAL}
                graphs = read(source, images=section.IMAGES or None, relations=False, **options)
                crops = read_track_crops(
                    graphs, crop_size(self._config), self._config.REID.TIME_WINDOW
                )
            self._read_already[source, split] = crops
        return self._read_already[source, split]


def _path(source: str) -> Path:
    """Return one spelling of a source, so that it is recognised under another."""
    path = Path(source).expanduser()
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name
