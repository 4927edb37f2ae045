"""The one detector under all of a table's heads."""

import logging
from functools import cached_property
from pathlib import Path

import torch

from sgg.config.loading import make_config, settings_of
from sgg.config.model import build_model
from sgg.config.schema import HEAD, Settings
from sgg.engine.checkpoint import Checkpoint, write_checkpoint
from sgg.engine.datasets import Datasets
from sgg.engine.locating import FINAL
from sgg.engine.starting import initialise, resolve_init_weights
from sgg.engine.training_run import run_training
from sgg.experiments.cells import DETECTOR, only, without
from sgg.experiments.data import Benchmark
from sgg.experiments.identity import content_digest, settings_digest
from sgg.experiments.plan import Plan

logger = logging.getLogger(__name__)


class SharedDetector:
    """It is given, or trained, or a backbone whose fresh layers are drawn once for all rows."""

    def __init__(self, plan: Plan, benchmark: Benchmark) -> None:
        self._plan, self._benchmark = plan, benchmark

    @cached_property
    def folder(self) -> Path | None:
        """None for one that is given."""
        plan = self._plan
        if not any(cell.trains_on_detector for cell in plan.cells):
            return None
        data, unused = [self._benchmark.training_digest], "TEST.* GLOVE_DIR DATASETS.DETECTIONS"
        if plan.detector is not None:
            # It also learns from the images that have no relation.
            train = Datasets(config := make_config(self._own)).train
            self._benchmark.refuse_training_on_test(train)
            data += map(content_digest, train)
            if "Plateau" in config.SOLVER.SCHEDULE.TYPE:
                data.append(self._benchmark.val_digest)
        elif plan.starts_from_backbone:
            unused += " SOLVER.* INPUT.*_TEST"
        else:
            return None
        kind = "backbone" if plan.detector is None else "detector"
        return plan.out / "runs" / f"{kind}-{settings_digest(self._own, *data, without=unused)}"

    @property
    def is_ready(self) -> bool:
        return self.folder is None or (self.folder / FINAL).is_file()

    @property
    def settings(self) -> Settings:
        """What makes a relation run use it."""
        return {DETECTOR: str(self.folder / FINAL), "MODEL.WEIGHT": ""} if self.folder else {}

    def make(self) -> None:
        if self.is_ready:
            return
        assert self.folder is not None
        config = make_config(self._own, {"OUTPUT_DIR": str(self.folder)})
        if self._plan.detector is not None:
            logger.info("Training the detector that all rows share.")
            run_training(config, {}, test=False, tested_later=True)
            return
        torch.manual_seed(config.SEED)
        start = resolve_init_weights(config, {}, needs_detector=True)
        model = build_model(start.config, self._benchmark.vocabulary)
        initialise(model, start, Datasets(config))
        tensors, settings = dict(model.state_dict()), settings_of(start.config)
        write_checkpoint(Checkpoint(self.folder / FINAL, tensors, settings, model.vocabulary, ()))

    @cached_property
    def _own(self) -> Settings:
        settings = self._plan.detector or self._plan.base | {"MODEL.RELATION_ON": False}
        return without(settings, f"{HEAD}.* CACHE.*") | only(settings, f"{HEAD}.ADD_GTBOX_*")
