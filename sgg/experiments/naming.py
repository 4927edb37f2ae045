"""The folders of a cell's training and of its test, named by all that each depends on."""

import re
from importlib.metadata import version
from typing import NamedTuple

from sgg.config.debias import METHOD
from sgg.config.loading import make_config
from sgg.experiments.cells import EFFECT, PREDICTOR, Trial
from sgg.experiments.data import Benchmark
from sgg.experiments.identity import settings_digest, weights_digest
from sgg.models.relation.debias import NO_METHOD
from sgg.structures.protocol import Protocol

_VALIDATION_KEYS = "TEST.* INPUT.*_TEST SOLVER.VAL_PERIOD SOLVER.PRE_VAL"


class Names(NamedTuple):
    run: str
    run_digest: str
    test: str


def names_of(cell: Trial, benchmark: Benchmark) -> Names:
    unused = "" if cell.protocol is Protocol.SGDET else "DATASETS.DETECTIONS"
    data = [benchmark.test_digest]
    if cell.checkpoint and cell.testing[METHOD] != NO_METHOD:  # it may hold no counts of its own
        data += (dataset.table.digest() for dataset in benchmark.train)
    tested = settings_digest(cell.testing, *data, version("sgg"), without=f"{unused} GLOVE_DIR")
    test = _slug(cell.testing[EFFECT], cell.testing[METHOD], tested)
    if cell.checkpoint:
        return Names(f"checkpoint-{cell.protocol}", weights_digest(cell.checkpoint), test)

    settings = cell.training or {}
    config, more = make_config(settings), [benchmark.training_digest]
    unused += " TEST.ZERO_SHOT_TRIPLETS"
    if "Plateau" in config.SOLVER.SCHEDULE.TYPE and config.SOLVER.TO_VAL and benchmark.val:
        more.append(benchmark.val_digest)
    else:  # validation only watches
        unused += f" {_VALIDATION_KEYS}"
    if cell.protocol is Protocol.SGDET:  # some heads name their objects by it in training too
        more.append(str(config.TEST.RELATION.LATER_NMS_PREDICTION_THRES))
    run = _slug(settings[PREDICTOR], settings.get(METHOD), cell.protocol, cell.seed)
    return Names(run, settings_digest(settings, *more, without=unused), test)


def _slug(*words: object) -> str:
    named = (str(word)[:40] for word in words if word not in (None, "none"))
    return re.sub(r"[^\w-]", "_", "-".join(named), flags=re.ASCII)
