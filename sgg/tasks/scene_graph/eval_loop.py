"""The test loop: each process scores its share of a data set, and the states are merged."""

import logging
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch

from sgg.config.build.datasets import Dataset, require_known_names
from sgg.config.build.transforms import build_preprocessing
from sgg.config.load import Config
from sgg.data.loader import load_ahead
from sgg.data.samples import Sample, SampleMaker, collate
from sgg.engine.logger import Heartbeat, counting_images
from sgg.evaluation.evaluator import Evaluator, Scores
from sgg.evaluation.rules import DEFAULT_KS
from sgg.evaluation.zero_shot import ZeroShot
from sgg.models.base import Model
from sgg.models.optimize import frozen_weights
from sgg.models.outputs import Prediction, require_finite
from sgg.models.relation.model import RelationModel
from sgg.models.relation.pair_pruning import PairPruner, TopKPruner
from sgg.runtime.cuda_prefetch import uploading
from sgg.runtime.devices import Precision, friendly_oom
from sgg.runtime.distributed import DistContext
from sgg.structures.batch import Batch, Size
from sgg.structures.graph import SceneGraph
from sgg.tasks.scene_graph.detector_cache import attach_cache, with_cache_keys

logger = logging.getLogger(__name__)

_MEMORY_CURE = "Lower TEST.IMS_PER_BATCH, TEST.RELATION.PAIRS_PER_CHUNK or INPUT.MIN_SIZE_TEST."
_CPU_BATCH_PIXELS = 1 << 20  # a larger batch is no faster there, and takes gigabytes
_GPU_BATCHES_AHEAD = 8  # how far to look for photos of one size

Numbered = list[tuple[int, Sample]]


@dataclass(frozen=True)
class EvalLoop:
    config: Config
    model: Model
    precision: Precision
    world: DistContext

    def __post_init__(self) -> None:
        attach_cache(self.model, self.config, self.precision)

    def check(self, dataset: Dataset) -> None:
        dataset.check(need_photos=self.model.needs_pixels)
        self.model.detector.check_images(dataset.table.ids)
        if self.model.protocol and self.model.protocol.gives_labels:
            self.model.extend_vocabulary(dataset.table.vocabulary.objects)
            require_known_names(dataset, self.model.vocabulary, owner="the model", predicates=False)

    def use_names_of(self, dataset: Dataset) -> None:
        """Have an open-vocabulary model predict the data set's own labels and predicates.

        A model that was fitted to some labels keeps them, and gains the labels that it lacks.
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
        keep: Callable[[SceneGraph], object] = lambda graph: None,
        interrupted: Callable[[], bool] = lambda: False,
        heartbeat: Heartbeat | None = None,
    ) -> Scores | None:
        """Return the whole data set's scores in every process, or None if one was interrupted."""
        model = self.model
        evaluator = Evaluator(
            model.vocabulary.union(dataset.table.vocabulary),
            model.protocol,
            zero_shot=zero_shot,
            iou_threshold=self.config.TEST.RELATION.IOU_THRESHOLD,
        )
        boxes_given = model.protocol is not None and model.protocol.gives_boxes
        # With given boxes, pair accuracy reads the annotated pairs whatever their rank.
        pruner = None if boxes_given else TopKPruner(max(DEFAULT_KS))
        predictions = self.predict(
            dataset.table, as_original=dataset.as_original, wanted=pruner, heartbeat=heartbeat
        )
        with closing(predictions):
            for sample, prediction in predictions:
                truth = sample.graph
                graph = prediction.to_graph(
                    truth.id,
                    model.vocabulary,
                    top=max(DEFAULT_KS),
                    also_pairs=truth.pairs if boxes_given else None,
                )
                graph = sample.restore(graph, boxes_given=boxes_given)
                evaluator.update(truth, graph)
                keep(graph)
                if interrupted():
                    break
        evaluators, interruptions = zip(*self.world.gather((evaluator, interrupted())), strict=True)
        for other in evaluators[1:]:
            evaluators[0].merge(other)
        return None if any(interruptions) else evaluators[0].compute()

    def predict(
        self,
        graphs: Sequence[SceneGraph],
        *,
        as_original: bool,
        wanted: PairPruner | None = None,
        heartbeat: Heartbeat | None = None,
    ) -> Generator[tuple[Sample, Prediction], None, None]:
        """Yield this process's share, in order. The shares follow one another by rank."""
        model, world = self.model.eval(), self.world
        preprocessing = build_preprocessing(self.config)
        maker = SampleMaker(
            model.vocabulary,
            preprocessing,
            model.needs_pixels,
            as_original,
            model.detector.needs_photos,
        )
        share = range(*(len(graphs) * r // world.size for r in (world.rank, world.rank + 1)))
        workers = self.config.DATALOADER.NUM_WORKERS if model.needs_pixels else 0
        with (
            closing(load_ahead(partial(_test_sample, maker, graphs), share, workers)) as samples,
            counting_images(len(share), heartbeat or Heartbeat(), shown=world.is_main) as advance,
            frozen_weights(model),
        ):
            done: dict[int, tuple[Sample, Prediction]] = {}
            due = 0
            for group, (batch,) in uploading(self._batches(samples, maker), self.precision.device):
                with torch.no_grad(), self.precision.autocast(), friendly_oom(_MEMORY_CURE):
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
        """Padding changes features, so only photos of one padded size share a batch."""
        size = max(1, self.config.TEST.IMS_PER_BATCH // self.world.size)
        on_cpu = self.precision.device.type == "cpu"
        numbered = enumerate(samples)
        while window := list(islice(numbered, size if on_cpu else size * _GPU_BATCHES_AHEAD)):
            alike: dict[Size, Numbered] = defaultdict(list)
            for number, sample in window:
                alike[maker.preprocessing.padded(sample.size)].append((number, sample))
            for (width, height), photos in alike.items():
                fitting = _CPU_BATCH_PIXELS // (width * height) if on_cpu else size
                step = max(1, min(size, fitting)) if maker.needs_pixels else size
                for group in (photos[at : at + step] for at in range(0, len(photos), step)):
                    batch = collate([sample for _, sample in group], maker.preprocessing)
                    yield group, [with_cache_keys(batch) if self.config.CACHE.DIR else batch]


def _test_sample(maker: SampleMaker, graphs: Sequence[SceneGraph], row: int) -> Sample:
    return maker.for_test(graphs[row])
