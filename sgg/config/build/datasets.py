"""Building the data sets that DATASETS.TRAIN, VAL and TEST name."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path

import numpy as np

from sgg.config.build.heads import protocol_of
from sgg.config.load import Config
from sgg.data.checks import quick_check
from sgg.data.statistics import (
    TripletCounts,
    count_triplets,
    count_vg150_triplets,
    predicate_counts,
)
from sgg.data.tools.splitting import hold_out
from sgg.evaluation.zero_shot import ZeroShot, read_zero_shot
from sgg.formats.api import read
from sgg.formats.base import Source
from sgg.formats.builtin.vg150 import Vg150
from sgg.formats.catalog import is_catalog_name, zero_shot_file
from sgg.formats.table import GraphTable, declared_vocabulary
from sgg.formats.vocabulary_file import read_vocabulary
from sgg.io.text import stem_of
from sgg.structures.errors import ConfigError, DataError, list_some, suggest
from sgg.structures.graph import SceneGraph
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def is_vg150(source: str | Path) -> bool:
    """Return whether `source` is a catalog name, or is in the original's VG150 files."""
    return is_catalog_name(source) or Vg150().recognises(Source(read(source).path))


@dataclass(frozen=True, eq=False)
class Dataset:
    """The graphs of one source and split."""

    source: str  # as the config names it
    name: str  # usable as a folder's name
    table: GraphTable
    as_original: bool  # whether it is in Visual Genome's files
    is_held_out: bool = False  # whether it is the share of a training set that is tested on
    declared: Vocabulary | None = None  # the classes that its files declare, if they do

    def check(self, *, need_photos: bool) -> None:
        """Raise a `DataError` if the data cannot be trained or tested on."""
        self.require_images()
        quick_check(self.table, name=self.source, need_photos=need_photos)

    def require_images(self) -> None:
        if self.is_held_out and not len(self.table):
            raise DataError(
                f"{self.source}: is so small that no image is held out for the test. Add images, "
                "or raise DATASETS.HOLD_OUT."
            )
        if not len(self.table):
            hint = "Lower DATASETS.VG_VAL_IMAGES." if self.as_original else "Give another file."
            raise DataError(f"{self.source}: this split has no usable image. {hint}")


class Datasets:
    """The training, validation and test sets of a config. Each list is read on first use."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._section = config.DATASETS
        self._holds_out = self._section.HOLD_OUT > 0 and not self._section.TEST

    @cached_property
    def train(self) -> list[Dataset]:
        return self._training_and_held_out[0]

    @cached_property
    def val(self) -> list[Dataset]:
        return self._open("val")

    @cached_property
    def test(self) -> list[Dataset]:
        return self._training_and_held_out[1] if self._holds_out else self._open("test")

    def vocabulary(self, *others: Dataset) -> Vocabulary:
        """Return the training set's names, then those that only `others` have."""
        if self._declared is not None:
            for dataset in self.train:
                require_known_names(dataset, self._declared, owner=self._section.VOCABULARY)
            return self._declared
        vocabularies = (dataset.table.vocabulary for dataset in (*self.train, *others))
        vocabulary = reduce(Vocabulary.union, vocabularies, Vocabulary((), ()))
        if not vocabulary.objects or (self._config.MODEL.RELATION_ON and not vocabulary.predicates):
            lacking = "relations" if vocabulary.objects else "objects"
            raise DataError(f"{self.train[0].source}: has no {lacking} to learn. Annotate some.")
        return vocabulary

    def triplet_counts(self, vocabulary: Vocabulary) -> TripletCounts:
        """Return the counts of all training sets, from which a frequency table starts."""
        counts = TripletCounts(vocabulary)
        for dataset in self.train:
            if dataset.as_original and not self._holds_out:
                count_vg150_triplets(
                    counts,
                    dataset.source,
                    vocabulary,
                    self._section.VG_VAL_IMAGES,
                    without=self._section.WITHOUT_PREDICATES,
                    declared=dataset.declared,
                    encoding=self._section.ENCODING,
                )
            else:
                count_triplets(counts, dataset.table, vocabulary)
        return counts

    def predicate_counts(self, vocabulary: Vocabulary) -> tuple[float, ...] | None:
        """Return the number of training pairs with each predicate, or None for a detector."""
        if not self._config.MODEL.RELATION_ON:
            return None
        counts = np.sum([predicate_counts(each.table, vocabulary) for each in self.train], axis=0)
        return tuple(counts[1:].tolist())

    @property
    def has_training_files(self) -> bool:
        sources = self._section.TRAIN
        return bool(sources) and all(is_catalog_name(s) or Path(s).exists() for s in sources)

    def zero_shot(self, dataset: Dataset, vocabulary: Vocabulary) -> ZeroShot | None:
        """Return the zero-shot triplets of a test set, or None if they cannot be known."""
        if not self._config.MODEL.RELATION_ON:
            return None
        if listed := self._config.TEST.ZERO_SHOT_TRIPLETS or zero_shot_file(dataset.source):
            # The list has the data's class ids. A model may order its names otherwise.
            left_out = self._section.WITHOUT_PREDICATES
            if dataset.declared and (dataset.as_original or left_out):
                vocabulary = dataset.declared.union(vocabulary)
            return read_zero_shot(
                listed, vocabulary.union(Vocabulary((), tuple(dict.fromkeys(left_out))))
            )
        return self._unseen_in_training

    @cached_property
    def _unseen_in_training(self) -> ZeroShot | None:
        if not self.has_training_files:
            logger.warning(
                "Zero-shot recall is left out: it needs the files of DATASETS.TRAIN, or a list in "
                "TEST.ZERO_SHOT_TRIPLETS."
            )
            return None
        # The overlap filter is a choice of training; it makes no triplet unseen.
        train = self.train if self._holds_out else self._open("train")
        seen = set().union(*(dataset.table.triplets() for dataset in train))
        return ZeroShot.unseen_in(seen, f"the training images of {', '.join(self._section.TRAIN)}")

    @cached_property
    def _declared(self) -> Vocabulary | None:
        return read_vocabulary(self._section.VOCABULARY) if self._section.VOCABULARY else None

    @cached_property
    def _training_and_held_out(self) -> tuple[list[Dataset], list[Dataset]]:
        if not self._section.TRAIN:
            raise ConfigError(
                "DATASETS.TRAIN names no data. Add, for example: DATASETS.TRAIN my/graphs.jsonl"
            )
        overlap = self._config.MODEL.ROI_RELATION_HEAD.REQUIRE_BOX_OVERLAP
        filters = overlap and protocol_of(self._config) is Protocol.SGDET
        trainable = self._open("train", filters)
        if not self._holds_out:
            return trainable, []
        # The split ignores SEED and the overlap filter, so that all runs share one test set.
        is_filtered = filters and any(each.as_original for each in trainable)
        wholes = self._open("train") if is_filtered else trainable
        kept, held_out = [], []
        for each, whole in zip(trainable, wholes, strict=True):
            held = hold_out(whole.table, self._section.HOLD_OUT, 0)[1]
            kept.append(replace(each, table=each.table.select(~np.isin(each.table.ids, held.ids))))
            held_out.append(
                replace(each, name=f"{each.name}_held_out", table=held, is_held_out=True)
            )
        return kept, held_out

    def _open(self, split: str, overlapping_only: bool = False) -> list[Dataset]:
        datasets: list[Dataset] = []
        for source in self._section[split.upper()]:
            as_original = is_vg150(source)
            table = read(
                source,
                split=split,
                relations=self._config.MODEL.RELATION_ON,
                overlapping_only=overlapping_only,
                val_images=self._section.VG_VAL_IMAGES,
                images=Path(self._section.IMAGES) if self._section.IMAGES else None,
                vocabulary=self._declared if split == "train" or as_original else None,
                encoding=self._section.ENCODING,
                decimal=self._section.DECIMAL,
            ).table(sized=True)
            declared = declared_vocabulary(table)
            table = _without_predicates(table, self._section.WITHOUT_PREDICATES)
            if self._section.ALLOW_INVERTED_BOXES:
                table = GraphTable.of_graphs(map(_with_empty_boxes, table), table.vocabulary)
            name = stem_of(Path(source))
            if any(name == earlier.name for earlier in datasets):
                name += f"_{len(datasets) + 1}"
            datasets.append(Dataset(source, name, table, as_original, declared=declared))
        return datasets


def _without_predicates(table: GraphTable, unwanted: tuple[str, ...]) -> GraphTable:
    kept = tuple(name for name in table.vocabulary.predicates if name not in unwanted)
    for name in unwanted:
        if name not in table.vocabulary.predicates:
            nearest = suggest(name, kept)
            level = logging.WARNING if nearest or "," in name else logging.INFO
            logger.log(level, "DATASETS.WITHOUT_PREDICATES: the data has no %r.%s", name, nearest)
    if kept == table.vocabulary.predicates:
        return table
    graphs = (graph.without_predicates(unwanted) for graph in table)
    return GraphTable.of_graphs(graphs, replace(table.vocabulary, predicates=kept))


def _with_empty_boxes(graph: SceneGraph) -> SceneGraph:
    """Return the graph with empty boxes in place of inverted ones."""
    return replace(graph, boxes=np.maximum(graph.boxes, np.tile(graph.boxes[:, :2], 2)))


def require_known_names(
    dataset: Dataset, vocabulary: Vocabulary, *, owner: str, predicates: bool = True
) -> None:
    """Raise a `DataError` if `dataset` uses a name outside `vocabulary`, which is `owner`'s."""
    declared = vocabulary.union(dataset.table.vocabulary)
    if (declared.objects, declared.predicates) == (vocabulary.objects, vocabulary.predicates):
        return
    unknown: dict[str, str] = {}
    for graph in dataset.table:
        names = [name for name in graph.labels if name not in vocabulary.object_ids]
        if predicates:
            names += [name for name in graph.predicates if name not in vocabulary.predicate_ids]
        for name in names:
            unknown.setdefault(name, f"{name!r} (image {graph.id})")
    if unknown:
        raise DataError(
            f"{dataset.source}: has {len(unknown)} names that {owner} does not know: "
            f"{list_some([*unknown.values()])}. Rename or remove them with `sgg data convert`, or "
            "train with a vocabulary that has them."
        )
