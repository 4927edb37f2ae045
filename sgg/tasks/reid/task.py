"""Training and testing an embedder that tells identities apart."""

import json
import logging
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn

from sgg.checkpoints.embedder import load_embedder_weights, with_embedder_settings
from sgg.checkpoints.file import Checkpoint
from sgg.checkpoints.finetune import read_init_weights
from sgg.checkpoints.load_model import merge_checkpoint_config
from sgg.checkpoints.state_dict import MatchedTensors
from sgg.config.build.reid import REID, build_embedder, build_reid_model, crop_size
from sgg.config.build.unused import warn_of_unused_settings
from sgg.config.load import Config
from sgg.data.crops import Crops
from sgg.data.loader import load_ahead
from sgg.engine.logger import Heartbeat, counting_images, log_file_only
from sgg.engine.solver import build_optimizer, weight_copies
from sgg.engine.task import TASKS, Report, StepInput, Task
from sgg.evaluation.reid import reid_metrics
from sgg.io.atomic import write_text
from sgg.models.backbones.resnet import torchvision_name
from sgg.models.reid.embedder import Embedder
from sgg.models.reid.model import CropBatch, ReidModel
from sgg.models.reid.partial_fc import PartialFC
from sgg.runtime.devices import friendly_oom
from sgg.runtime.distributed import sharded_state
from sgg.runtime.memory import build_to_fit
from sgg.structures.batch import Size
from sgg.structures.errors import CheckpointError, ConfigError
from sgg.tasks.reid.datasets import CropDatasets, ScoredCrops
from sgg.tasks.reid.train_loader import CropLoader

logger = logging.getLogger(__name__)


@TASKS.register(REID)
class ReidTask(Task[CropBatch]):
    """Re-identification, by identity and triplet losses, an exemplar memory, or both."""

    best_metric, loss_spans_batch = "mAP", True
    memory_hint = (
        "Lower SOLVER.IMS_PER_BATCH. With very many identities, set REID.CLASSIFIER partial_fc, "
        "lower REID.PARTIAL_FC.SAMPLE_RATE, or start more processes."
    )
    _embedder: Embedder

    def __init__(self, config: Config, *, test: bool = True) -> None:
        warn_of_unused_settings(config)
        super().__init__(config, test=test)
        self.datasets = CropDatasets(config)

    def data_digests(self) -> dict[str, str]:
        return self.datasets.digests()

    def build_model(self) -> ReidModel:
        self._open_data()
        if not (source := self.config.MODEL.WEIGHT):
            logger.warning(
                "The backbone starts from random weights. For better results set MODEL.WEIGHT "
                "hf://timm/resnet18.a1_in1k."
            )
            return self._new_model()
        start, expected = read_init_weights(source, self.config)
        if REID in start.tasks:
            self.config = with_embedder_settings(self.config, start)
            load_embedder_weights((model := self._new_model()).embedder, start)
            logger.info("The embedder starts from %s; all else starts fresh.", start.path)
        else:
            self.config = merge_checkpoint_config(self.config, expected, start.path)
            _load_backbone((model := self._new_model()).embedder.body, start)
            logger.info("The backbone starts from %s; all other layers start fresh.", start.path)
        return model

    def restore_model(self, checkpoint: Checkpoint) -> ReidModel:
        self._open_data()
        self.config = with_embedder_settings(self.config, checkpoint)
        model = self._new_model()
        model.load_state_dict(sharded_state(model) | checkpoint.tensors)
        return model

    def _open_data(self) -> None:
        """Read and check all the data, before any weights are fetched."""
        datasets = self.datasets
        self._loader = CropLoader(self.config, datasets.labelled, datasets.unlabelled, self.world)
        self._val = datasets.scored("val") if self.config.SOLVER.TO_VAL else []
        self._tested = datasets.scored("test") if self.runs_test or self._val else []
        self.val_images = sum(len(each.crops) for each in self._val)
        tested = {(each.source, each.split) for each in self._tested}
        self.validates_on_test_set = any((e.source, e.split) in tested for e in self._val)

    def _new_model(self) -> ReidModel:
        counts = self.datasets.labelled.count, self.datasets.unlabelled.count
        model = build_to_fit(
            partial(build_reid_model, self.config, *counts, self.world),
            self.precision.device,
            copies=weight_copies(self.config.SOLVER),
            hint="Set REID.CLASSIFIER partial_fc and start more processes, which then share the "
            "classifier, or narrow it with REID.PROJECTION.",
        )
        self._embedder = model.embedder
        return model.to(self.precision.device)

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        def lr_factor(name: str) -> float:
            return 1.0 if name.startswith("embedder.body.") else self.config.REID.HEAD_LR_FACTOR

        optimizer = build_optimizer(model, self.config.SOLVER, lr_factor)
        if isinstance(model.classifier, PartialFC):
            model.classifier.update_sampled_only(optimizer)
        return optimizer

    def describe(self) -> None:
        labelled, unlabelled = self.datasets.labelled, self.datasets.unlabelled
        if labelled.count:
            logger.info(
                "Training on %d crops of %d identities, %d x %d in a batch.",
                *(len(labelled.crops), labelled.count),
                *(self._loader.groups, self.config.REID.CROPS_PER_IDENTITY),
            )
        if unlabelled.count:
            logger.info(
                "Training a memory of %d rows on %d crops with no identity, %d in a batch.",
                *(unlabelled.count, len(unlabelled.crops), self._loader.exemplars),
            )
        solver, crops = self.config.SOLVER, len(labelled.crops) + len(unlabelled.crops)
        logger.info(
            "%d steps are %.1f epochs. %d x %s in %s.",
            *(solver.MAX_ITER, solver.MAX_ITER * solver.IMS_PER_BATCH / crops, self.world.size),
            *(self.precision.device, str(self.precision.dtype).removeprefix("torch.")),
        )

    def batches(self, done: int) -> Generator[StepInput[CropBatch], None, None]:
        return self._loader.steps(done, self.config.SOLVER.MAX_ITER)

    def validate(
        self, step: int, should_stop: Callable[[], bool], heartbeat: Heartbeat
    ) -> dict[str, float] | None:
        """Return the mean of each metric over the validation sets."""
        results = []
        for scored in self._val:
            if (metrics := self._score(scored.crops, should_stop, heartbeat)) is None:
                return None
            logger.info("Validation on %s after step %d: %s.", scored.name, step, _listed(metrics))
            results.append(metrics)
        return {name: fmean(each[name] for each in results) for name in results[0]}

    def test(self) -> list[Report]:
        return [self._test_on(scored) for scored in self._tested]

    def test_checkpoint(self, checkpoint: Checkpoint) -> list[Report]:
        split = self.config.DATASETS.TO_TEST or "test"
        self._tested = self.datasets.scored(split)
        if not self._tested:
            key = f"DATASETS.{split.upper()}"
            raise ConfigError(f"{key} names no data. Add, for example: {key} market1501")
        self.config = with_embedder_settings(self.config, checkpoint)
        self._embedder = build_embedder(self.config).to(self.precision.device)
        load_embedder_weights(self._embedder, checkpoint)
        return self.test()

    def _test_on(self, scored: ScoredCrops) -> Report:
        """Score one data set, and write the results to `inference/<its name>`."""
        crops = scored.crops
        logger.info("Testing on %s (%d crops).", scored.source, len(crops))
        metrics = self._score(crops, lambda: False, Heartbeat())
        assert metrics is not None  # nothing stops a test
        if not self.world.is_main:
            return Report(metrics, "")
        counts = {
            "queries": scored.queries,
            "queries_without_match": int(crops.is_query.sum()) - scored.queries,
            "gallery": int(crops.in_gallery.sum()),
            "identities": len(crops.identity_names),
        }
        path = Path(self.config.OUTPUT_DIR, "inference", scored.name, "metrics.json")
        record = {"format_version": 1, "task": REID, **metrics, **counts}
        write_text(path, json.dumps(record, indent=1) + "\n")
        share = "the held-out identities of " * (scored.split == "held_out")
        text = (
            f"{_listed(metrics)}\nGround truth: {share}{scored.source}. {scored.queries} queries "
            f"of {counts['identities']} identities, and {counts['gallery']} crops in the gallery."
        )
        if unmatched := counts["queries_without_match"]:
            text += f" {unmatched} more queries have no match, and are not scored."
        log_file_only.info("%s", text)
        logger.info("Wrote %s.", path)
        return Report(metrics, text)

    def _score(
        self, crops: Crops, should_stop: Callable[[], bool], heartbeat: Heartbeat
    ) -> dict[str, float] | None:
        """Return the same metrics in every process, or None in all if one is to stop."""
        world, size = self.world, self.config.TEST.IMS_PER_BATCH
        # The batches are the same on any number of processes, so the rounding is too.
        batches = [range(at, min(at + size, len(crops))) for at in range(0, len(crops), size)]
        own, embedded = batches[world.rank :: world.size], []
        load = partial(_load_crops, crops, crop_size(self.config))
        self._embedder.eval()
        with (
            friendly_oom("Lower TEST.IMS_PER_BATCH."),
            closing(load_ahead(load, own, self.config.DATALOADER.NUM_WORKERS)) as loaded,
            counting_images(sum(map(len, own)), heartbeat, shown=world.is_main) as advance,
            self.precision.autocast(),
        ):
            for pixels in loaded:
                if should_stop():
                    break
                embedded.append(self._embedder.embed(pixels).numpy())
                advance(len(pixels))
        shares = world.gather(embedded)
        if sum(map(len, shares)) < len(batches):
            return None
        ordered = [shares[n % world.size][n // world.size] for n in range(len(batches))]
        if not np.isfinite(embeddings := np.concatenate(ordered)).all():
            raise CheckpointError("The model's embeddings are not finite, so it cannot be scored.")
        roles = crops.is_query, crops.in_gallery
        return reid_metrics(embeddings, crops.identities, crops.cameras, *roles)


def _load_crops(crops: Crops, size: Size, rows: range) -> Tensor:
    return torch.from_numpy(np.stack([np.asarray(crops.open(row, size)) for row in rows]))


def _load_backbone(body: nn.Module, weights: Checkpoint) -> None:
    """Load all of a ResNet's body from tensors that have torchvision's names."""
    state = body.state_dict()
    ours = {torchvision_name(name): name for name in state if "num_batches" not in name}
    of_a_body = (n for n in weights.tensors if n.startswith("layer") and "num_batches" not in n)
    MatchedTensors(weights, weights.tensors, []).require(
        {theirs: state[name] for theirs, name in ours.items()},
        extra=[name for name in of_a_body if name not in ours],
        hint="Give MODEL.WEIGHT a re-identification run, or the ImageNet weights of the ResNet "
        "that MODEL.BACKBONE and MODEL.RESNETS describe.",
    )
    body.load_state_dict(state | {name: weights.tensors[theirs] for theirs, name in ours.items()})


def _listed(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
