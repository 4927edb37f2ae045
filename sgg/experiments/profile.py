"""What a table says of a model besides its scores."""

import hashlib
import time
from itertools import pairwise
from statistics import median

import msgspec
import torch
from yacs.config import CfgNode

from sgg.config.loading import make_config, settings_of
from sgg.engine.checkpoint import Checkpoint
from sgg.engine.datasets import Dataset
from sgg.engine.devices import Precision, resolve_device
from sgg.engine.distributed import DistContext
from sgg.engine.loading import load_model
from sgg.engine.results import caveats
from sgg.engine.testing import EvalLoop
from sgg.models.model import Model
from sgg.models.relation.model import RelationModel

TIMED_IMAGES = 20
_ONE_AT_A_TIME = {
    "CACHE.DIR": "",
    "CACHE.MAPS_GB": 0.0,
    "DATALOADER.NUM_WORKERS": 0,
    "TEST.IMS_PER_BATCH": 1,
}


class Profile(msgspec.Struct, frozen=True):
    parameters: int  # without the detector's
    seconds: float  # the median, from a photo's file to its ranked pairs
    device: str
    detector: str | None  # a digest of its weights, if the model has any
    debiasing: str  # as it is really applied
    caveats: list[str]


def profile_model(config: CfgNode, checkpoint: Checkpoint, dataset: Dataset) -> Profile:
    config = make_config(settings_of(config), _ONE_AT_A_TIME)
    precision = Precision.resolve(config.DTYPE, resolve_device(config.MODEL.DEVICE))
    model = load_model(config, checkpoint, precision.device)
    assert isinstance(model, RelationModel)
    eval_loop = EvalLoop(config, model, precision, DistContext())
    eval_loop.check(dataset)
    # The first image goes through twice, and the first time only warms up.
    graphs = [dataset.table[row] for row in (0, *range(min(TIMED_IMAGES, len(dataset.table))))]
    ends = [time.perf_counter() for _ in eval_loop.predict(graphs, as_original=dataset.as_original)]
    return Profile(
        _count(model) - _count(model.detector),
        median(end - start for start, end in pairwise(ends)),
        _describe(precision),
        _detector_digest(model),
        model.debiasing.describe(),
        caveats(eval_loop),
    )


def _count(module: torch.nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.parameters())


def _describe(precision: Precision) -> str:
    device, dtype = precision.device, str(precision.dtype).removeprefix("torch.")
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} in {dtype}"
    threads = torch.get_num_threads()
    return f"{device.type} ({threads} thread{'s' * (threads > 1)}) in {dtype}"


def _detector_digest(model: Model) -> str | None:
    digest, tensors = hashlib.sha256(), list(model.detector.parameters())
    for tensor in tensors:
        digest.update(tensor.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:12] if tensors else None
