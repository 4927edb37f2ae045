"""The samples of retrieval, each an image's graph with its captions, and their three splits."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from statistics import fmean

import numpy as np

from sgg.config.load import Config
from sgg.data.tools.splitting import hold_out
from sgg.formats.api import read
from sgg.formats.base import Source
from sgg.formats.catalog import is_catalog_name, vg_folder
from sgg.formats.legacy.eval_results import ResultsFile
from sgg.formats.table import GraphTable
from sgg.structures.errors import ConfigError, DataError, list_some
from sgg.structures.graph import SceneGraph
from sgg.structures.vocabulary import Vocabulary
from sgg.tasks.retrieval.captions import ORIGINAL_FILE, Caption, Captions, read_captions
from sgg.tasks.retrieval.model import LabelGraph
from sgg.tasks.retrieval.queries import caption_graph

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Sample:
    """An image: its whole graph for the search, its captions, and the model's input graph."""

    graph: SceneGraph
    captions: list[Caption]
    image: LabelGraph

    @cached_property
    def text(self) -> LabelGraph:
        """The graphs of all captions, side by side."""
        joined = LabelGraph([], [])
        for entities, relations in map(caption_graph, self.captions):
            first = len(joined.entities)
            joined.entities.extend(entities)
            joined.relations.extend((first + s, first + o, name) for s, o, name in relations)
        return _prefixed("text", joined)


@dataclass(frozen=True)
class Splits:
    """The samples that train, validate and are tested on. No image is in two of them."""

    train: list[Sample]
    val: list[Sample]
    test: list[Sample]


def vocabulary_of(samples: Sequence[Sample]) -> Vocabulary:
    """Return the sorted names of both sides."""
    graphs = [graph for sample in samples for graph in (sample.image, sample.text)]
    entities = {name for graph in graphs for name in graph.entities}
    predicates = {name for graph in graphs for _, _, name in graph.relations}
    return Vocabulary(tuple(sorted(entities)), tuple(sorted(predicates)))


def image_graph(graph: SceneGraph, min_object: float, min_relation: float | None) -> LabelGraph:
    """Return the objects that score `min_object`, and each pair's best predicate among them.

    A predicate must score `min_relation` or, without one, more than the background. That is taken
    to have all the probability that the pair's listed predicates leave.
    """
    if graph.object_scores is not None:
        graph = graph.select_objects(graph.object_scores >= np.float32(min_object))
    if (scores := graph.relation_scores) is not None:
        _, pairs = np.unique(graph.pairs @ (len(graph.labels), 1), return_inverse=True)
        best = np.zeros(len(scores), np.float32)
        np.maximum.at(best, pairs, scores)
        if min_relation is None:
            is_real = scores > 1 - np.bincount(pairs, scores)[pairs]
        else:
            is_real = scores >= np.float32(min_relation)
        graph = graph.select_relations(is_real & (scores == best[pairs]))
    relations = zip(*graph.pairs.T.tolist(), graph.predicates.tolist(), strict=True)
    return LabelGraph(graph.labels.tolist(), list(dict.fromkeys(relations)))


def _prefixed(side: str, graph: LabelGraph) -> LabelGraph:
    """Prefix the names with their side, since images and captions have separate embeddings."""
    relations = [(s, o, f"{side}/{name}") for s, o, name in graph.relations]
    return LabelGraph([f"{side}/{name}" for name in graph.entities], relations)


class SampleReader:
    """Reads the graphs that DATASETS names, and joins them to their captions."""

    def __init__(self, config: Config) -> None:
        self._named, self._rules = config.DATASETS, config.RETRIEVAL
        self._read: dict[tuple[str, str], list[Sample]] = {}

    def splits(self, *, only_test: bool = False) -> Splits:
        """Return the splits. With `only_test`, the other two may be incomplete.

        The first test images are tested on, the next ones validate, and everything else trains.
        DATASETS.VAL validates only if no test image is left for that.
        """
        named, rules = self._named, self._rules
        tested = self._listed("test")
        if not named.TEST and named.HOLD_OUT:
            pool = self._listed("train")
            held = hold_out(GraphTable.of_graphs(each.graph for each in pool), named.HOLD_OUT, 0)[1]
            tested = _without(pool, _ids(pool) - set(held.ids))
        test, spare = tested[: rules.TEST_IMAGES], tested[rules.TEST_IMAGES :]
        if only_test:
            return Splits([], [], test)
        val = spare[: rules.VAL_IMAGES] or _without(self._listed("val"), _ids(test))
        others = chain(self._listed("train"), self._listed("val"), spare)
        return Splits(_without(list(others), _ids(test) | _ids(val)), val, test)

    @cached_property
    def captions(self) -> Captions:
        path = Path(self._named.CAPTIONS or vg_folder() / ORIGINAL_FILE).expanduser()
        if not self._named.CAPTIONS and not path.exists():
            raise ConfigError(
                f"Retrieval needs captions, and there is no {path}. Put the original's file there, "
                "or name a file of ids and texts: DATASETS.CAPTIONS my/captions.tsv"
            )
        return read_captions(path, self._named.ENCODING)

    def _listed(self, split: str) -> list[Sample]:
        """Return the samples of one list of DATASETS. Of an id that repeats, the first stays."""
        samples = [each for name in self._named[split.upper()] for each in self._of(name, split)]
        return _without(samples, set())

    def _of(self, source: str, split: str) -> list[Sample]:
        if (source, split) in self._read:
            return self._read[source, split]
        captions, samples, lacking = self.captions, [], []
        graphs, min_relation = self._graphs(source, split)
        for graph in graphs:
            if not (own := captions.of(graph)):
                lacking.append(graph.id)
                continue
            if unwanted := self._named.WITHOUT_PREDICATES:
                graph = graph.without_predicates(unwanted)
            entities, relations = image_graph(graph, self._rules.MIN_OBJECT_SCORE, min_relation)
            relations = [(s, o, captions.renamed.get(name, name)) for s, o, name in relations]
            samples.append(Sample(graph, own, _prefixed("image", LabelGraph(entities, relations))))
        if not samples:
            raise DataError(
                f"{source}: no image has a caption in {captions.path}. The graphs' ids are "
                f"{list_some(lacking, 3) or 'none'}, and the captions' are "
                f"{list_some([*captions.by_id], 3) or 'none'}. Give both the same ids."
            )
        self._describe(source, samples, len(lacking))
        self._read[source, split] = samples
        return samples

    def _graphs(self, source: str, split: str) -> tuple[Iterator[SceneGraph], float | None]:
        """Return a source's graphs, and the minimum score of their relations."""
        named, min_relation = self._named, self._rules.MIN_RELATION_SCORE
        opened = read(
            source,
            split=split,
            val_images=named.VG_VAL_IMAGES,
            images=named.IMAGES or None,
            encoding=named.ENCODING,
            decimal=named.DECIMAL,
        )
        if min_relation is None and opened.format_name == "eval-results":
            # This file has the background's probability, so nothing need be estimated.
            return ResultsFile(Source(opened.path, opened.options)).predictions(keep=None), 0.0
        return iter(opened), min_relation

    def _describe(self, source: str, samples: list[Sample], lacking: int) -> None:
        logger.info(
            "%s: %s images have captions, and %s without are left out. The model sees %.1f objects "
            "and %.1f relations an image.",
            *(source, f"{len(samples):,}", f"{lacking:,}"),
            fmean(len(each.image.entities) for each in samples),
            fmean(len(each.image.relations) for each in samples),
        )
        if is_catalog_name(source):
            logger.warning(
                "%s: holds ground-truth graphs. To test a model, name its predictions.", source
            )
        emptied = sum(len(each.graph.pairs) > 0 and not each.image.relations for each in samples)
        if 2 * emptied > len(samples) and self._rules.RANK_BY != "search":
            logger.warning(
                "%s: in %s images, no relation scores enough for the model to see it. Set a lower "
                "RETRIEVAL.MIN_RELATION_SCORE or RETRIEVAL.MIN_OBJECT_SCORE, such as 0.",
                *(source, f"{emptied:,}"),
            )


def _ids(samples: Sequence[Sample]) -> set[str]:
    return {sample.graph.id for sample in samples}


def _without(samples: Sequence[Sample], ids: set[str]) -> list[Sample]:
    """Return the first sample of each id that is not among `ids`."""
    kept: dict[str, Sample] = {}
    for sample in samples:
        if sample.graph.id not in ids:
            kept.setdefault(sample.graph.id, sample)
    return list(kept.values())
