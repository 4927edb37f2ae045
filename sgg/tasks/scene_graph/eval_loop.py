"""The evaluation loop: each process scores its share of a data set, and the states are merged."""

import csv
import logging
import shlex
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from sgg.config.build.datasets import Dataset, require_known_names
from sgg.config.build.transforms import build_preprocessing, build_sample_maker
from sgg.config.load import Config
from sgg.data.loader import load_ahead
from sgg.data.samples import Sample, SampleMaker, collate_bytes
from sgg.engine.logger import Heartbeat, counting_images
from sgg.evaluation.evaluator import Evaluator, Scores
from sgg.evaluation.plugin_options import plugin_arguments
from sgg.evaluation.rules import DEFAULT_KS
from sgg.evaluation.zero_shot import ZeroShot
from sgg.formats.api import write
from sgg.formats.builtin.graph_file import encode_line
from sgg.formats.vocabulary_file import write_vocabulary
from sgg.io.atomic import atomic_path
from sgg.models.base import Model
from sgg.models.detectors.precomputed import check_dataset
from sgg.models.optimize import frozen_weights
from sgg.models.outputs import Prediction, require_finite
from sgg.models.relation.model import RelationModel
from sgg.models.relation.pair_pruning import PairPruner, TopKPruner
from sgg.runtime.devices import Precision, friendly_oom, prefetch_to_device
from sgg.runtime.world import DistContext, joined_by_rank
from sgg.structures.batch import Batch, Size
from sgg.structures.graph import SceneGraph
from sgg.tasks.scene_graph.detector_cache import attach_cache, with_cache_keys

logger = logging.getLogger(__name__)

_MEMORY_HINT = "Lower TEST.IMS_PER_BATCH, TEST.RELATION.PAIRS_PER_CHUNK or INPUT.MIN_SIZE_TEST."
_CPU_BATCH_PIXELS = 1 << 20  # a larger batch is no faster there, and takes gigabytes
_GPU_BATCHES_AHEAD = 8  # how far to look for images of one size

Numbered = list[tuple[int, Sample]]


@dataclass(frozen=True)
class EvalLoop:
    """Runs a model over a data set. Making one attaches the detector cache to the model."""

    config: Config
    model: Model
    precision: Precision
    world: DistContext

    def __post_init__(self) -> None:
        attach_cache(self.model, self.config, self.precision)

    def check(self, dataset: Dataset) -> None:
        """Raise an `SggError` if the model cannot be scored on `dataset`."""
        dataset.check(need_photos=self.model.needs_pixels)
        check_dataset(self.model.detector, dataset.table, dataset.source)
        if self.model.protocol and self.model.protocol.gives_labels:
            self.model.extend_vocabulary(dataset.table.vocabulary.objects)
            require_known_names(dataset, self.model.vocabulary, owner="the model", predicates=False)

    def use_names_of(self, dataset: Dataset) -> None:
        """Have an open-vocabulary model predict the data set's own labels and predicates.

        A model that was fine-tuned on some labels keeps them, and gains the labels that it lacks.
        """
        model, vocabulary = self.model, dataset.table.vocabulary
        if not isinstance(model, RelationModel) or not model.detector.takes_names:
            return
        is_general = bool(model.detector.options.names)
        unknown = {*vocabulary.objects} - {*model.vocabulary.objects}
        if (
            (is_general or unknown)
            and vocabulary.objects
            and not model.extend_vocabulary(vocabulary.objects)
        ):
            model.detector.look_for(vocabulary.objects if is_general else model.vocabulary.objects)
        if is_general and vocabulary.predicates:
            model.use_predicates(vocabulary.predicates)
            logger.info(
                "Predicting the %d labels and %d predicates of %s.",
                *(len(vocabulary.objects), len(vocabulary.predicates), dataset.source),
            )

    def score(
        self,
        dataset: Dataset,
        zero_shot: ZeroShot | None,
        *,
        out: Path | None = None,
        should_stop: Callable[[], bool] = lambda: False,
        heartbeat: Heartbeat | None = None,
    ) -> Scores | None:
        """Return the whole data set's scores in every process, or None if one saw `should_stop()`.

        All processes' predicted graphs are written to `out`, if it is given.
        """
        evaluator = Evaluator(
            self.model.vocabulary.union(dataset.table.vocabulary),
            self.model.protocol,
            zero_shot=zero_shot,
            iou_threshold=self.config.TEST.RELATION.IOU_THRESHOLD,
        )
        writing = joined_by_rank(out, self.world) if out else nullcontext()
        with writing as file, closing(self.predict_graphs(dataset, heartbeat)) as graphs:
            for truth, graph in graphs:
                evaluator.update(truth, graph)
                if out and file:
                    file.write(encode_line(graph, out.parent))
                if should_stop():
                    break
        evaluators, stops = zip(*self.world.gather((evaluator, should_stop())), strict=True)
        for other in evaluators[1:]:
            evaluators[0].merge(other)
        return None if any(stops) else evaluators[0].compute()

    def predict_graphs(
        self, dataset: Dataset, heartbeat: Heartbeat | None = None
    ) -> Generator[tuple[SceneGraph, SceneGraph], None, None]:
        """Yield the ground truth and the predicted graph of each of this process's images."""
        model, top = self.model, max(DEFAULT_KS)
        boxes_given = model.protocol is not None and model.protocol.gives_boxes
        # With given boxes, pair accuracy reads the annotated pairs whatever their rank.
        pruner = None if boxes_given else TopKPruner(top)
        predictions = self.predict(
            dataset.table, as_original=dataset.as_original, wanted=pruner, heartbeat=heartbeat
        )
        with closing(predictions):
            for sample, prediction in predictions:
                truth = sample.graph
                pairs = truth.pairs if boxes_given else None
                graph = prediction.to_graph(truth.id, model.vocabulary, top=top, also_pairs=pairs)
                yield truth, sample.restore(graph, boxes_given=boxes_given)

    def predict(
        self,
        graphs: Sequence[SceneGraph],
        *,
        as_original: bool,
        wanted: PairPruner | None = None,
        heartbeat: Heartbeat | None = None,
    ) -> Generator[tuple[Sample, Prediction], None, None]:
        """Yield this process's predictions, in order. The shares follow one another by rank."""
        model, world = self.model.eval(), self.world
        maker = build_sample_maker(model, build_preprocessing(self.config), as_original)
        share = range(*(len(graphs) * r // world.size for r in (world.rank, world.rank + 1)))
        workers = self.config.DATALOADER.NUM_WORKERS if model.needs_pixels else 0
        with (
            closing(load_ahead(partial(_test_sample, maker, graphs), share, workers)) as samples,
            counting_images(len(share), heartbeat or Heartbeat(), shown=world.is_main) as advance,
            frozen_weights(model),
        ):
            done: dict[int, tuple[Sample, Prediction]] = {}
            due = 0
            batches = prefetch_to_device(self._batches(samples, maker), self.precision.device)
            for group, (batch,) in batches:
                with torch.no_grad(), self.precision.autocast(), friendly_oom(_MEMORY_HINT):
                    predictions = model.predict(batch, pruner=wanted)
                for (number, sample), prediction in zip(group, predictions, strict=True):
                    require_finite(prediction, sample.graph.id)
                    done[number] = sample, prediction
                advance(len(group))
                while due in done:
                    yield done.pop(due)
                    due += 1

    def _batches(
        self, samples: Iterable[Sample], maker: SampleMaker
    ) -> Iterator[tuple[Numbered, list[Batch]]]:
        """Yield batches of images of one padded size, since padding changes the features."""
        size = max(1, self.config.TEST.IMS_PER_BATCH // self.world.size)
        on_cpu = self.precision.device.type == "cpu"
        # A worker's tensors lie in shared memory, where each would hold a file open while it waits.
        numbered = enumerate(map(Sample.copy, samples))
        while window := list(islice(numbered, size if on_cpu else size * _GPU_BATCHES_AHEAD)):
            alike: dict[Size, Numbered] = defaultdict(list)
            for number, sample in window:
                alike[maker.preprocessing.padded(sample.size)].append((number, sample))
            for (width, height), images in alike.items():
                fitting = _CPU_BATCH_PIXELS // (width * height) if on_cpu else size
                step = max(1, min(size, fitting)) if maker.needs_pixels else size
                for group in (images[at : at + step] for at in range(0, len(images), step)):
                    batch = collate_bytes([sample for _, sample in group], maker.preprocessing)
                    yield group, [with_cache_keys(batch) if self.config.CACHE.DIR else batch]


def _test_sample(maker: SampleMaker, graphs: Sequence[SceneGraph], row: int) -> Sample:
    return maker.for_test(graphs[row])


def write_rescoring_files(folder: Path, dataset: Dataset, scores: Scores) -> str:
    """Write what `sgg score` needs beside the predictions, and return that command."""
    setup = scores.setup
    write(folder / "truth.jsonl", dataset.table)
    write_vocabulary(folder / "vocabulary.json", setup.vocabulary)
    words = ["sgg", "score", folder / "truth.jsonl", folder / "predictions.jsonl"]
    words += ["--protocol", scores["protocol"], "--vocabulary", folder / "vocabulary.json"]
    if setup.zero_shot is not None:
        unseen = sorted(each for each in dataset.table.triplets() if each in setup.zero_shot)
        path = folder / "zero_shot.csv"
        with atomic_path(path) as new, new.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("subject", "predicate", "object"), *unseen])
        words += ["--zero-shot", path]
    if setup.iou_threshold != 0.5:
        words += ["--iou", setup.iou_threshold]
    return shlex.join([*map(str, words), *plugin_arguments(), "--json"])
