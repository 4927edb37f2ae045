"""The jobs of the speed benchmark, on the published X-101 causal MOTIFS with made-up weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import sgg
from sgg.checkpoints.load_model import load_model
from sgg.config.build.transforms import build_augmentation, build_preprocessing
from sgg.config.load import make_config, read_config_file, read_overrides
from sgg.config.schema import HEAD
from sgg.data.samples import SampleMaker, collate
from sgg.engine.solver import build_optimizer
from sgg.engine.step import TrainStep
from sgg.formats.vocabulary_file import vg150
from sgg.io.images import sample_photo_path
from sgg.models.relation.pair_pruning import TopKPruner
from sgg.runtime.world import DistContext
from sgg.structures.graph import SceneGraph, names
from sgg.tasks.scene_graph.detector_cache import with_cache_keys
from sgg.tasks.scene_graph.eval_loop import EvalLoop
from tests.reference.recorded import CONFIG, HERE, made_up_weights

SIZE = (1000, 600)
GIVEN_OBJECTS = 12
SGDET = {f"{HEAD}.USE_GT_BOX": False, f"{HEAD}.USE_GT_OBJECT_LABEL": False}
PREDCLS = {f"{HEAD}.USE_GT_BOX": True, f"{HEAD}.USE_GT_OBJECT_LABEL": True}
TDE = {f"{HEAD}.CAUSAL.EFFECT_TYPE": "TDE"}
BATCHES = {"TEST.IMS_PER_BATCH": 16, "DATALOADER.NUM_WORKERS": 4}

Stages = dict[str, list[tuple[object, str]]]  # the methods that make up each stage


@dataclass(frozen=True)
class Job:
    run: Callable[[], str]  # returns a word on what it did
    stages: Stages = field(default_factory=dict)
    photos: int = 1


def write_inputs(folder: Path) -> Path:
    if (folder / "small.jpg").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    weights = made_up_weights("manifests/full_causal_motifs_sum.json")
    torch.save({"model": weights}, folder / "weights.pth")
    for number in (0, 1):
        photo = Image.open(HERE / f"data/VG_100K/{1600 + number}.jpg")
        photo.resize(SIZE).save(folder / f"{number}.jpg", quality=90)
    Image.open(sample_photo_path()).resize((640, 480)).save(folder / "small.jpg", quality=90)
    return folder


def testing(settings: dict, folder: Path, device: torch.device, dtype: str, photos: int = 1) -> Job:
    """From the photo's file to its ranked triplets."""
    eval_loop = _eval_loop({"TEST.IMS_PER_BATCH": 1} | settings, folder, device, dtype)
    graphs = [annotated(folder, number % 2) for number in range(photos)]
    wanted = None if eval_loop.model.protocol.gives_boxes else TopKPruner(100)

    def run() -> str:
        *_, (_, last) = eval_loop.predict(graphs, as_original=False, wanted=wanted)
        return f"{len(last.boxes)} objects, {len(last.pairs):,} pairs scored"

    return Job(run, _stages(eval_loop.model), photos)


def training(folder: Path, device: torch.device, dtype: str, *, cached: bool) -> Job:
    """One step. The photos are decoded beforehand, as the loader's workers do."""
    cache = {"CACHE.DIR": folder / "cache", "CACHE.MAPS_GB": 1} if cached else {}
    eval_loop = _eval_loop(PREDCLS | cache, folder, device, dtype)
    config, model = eval_loop.config, eval_loop.model.train()
    maker = SampleMaker(model.vocabulary, build_preprocessing(config, training=True))
    samples = [
        maker.for_training(annotated(folder, number), build_augmentation(config), number)
        for number in (0, 1)
    ]
    batch = collate(samples, maker.preprocessing)
    batch = (with_cache_keys(batch) if cached else batch).to(device)
    optimizer = build_optimizer(model, config.SOLVER)
    step = TrainStep(
        model, optimizer, eval_loop.precision, DistContext(), config.SOLVER.GRAD_NORM_CLIP
    )

    def run() -> str:
        if faults := step([batch], 1e-6).non_finite:
            raise SystemExit(f"The step was skipped, as {faults[0]} is not finite.")
        return f"{2 * GIVEN_OBJECTS * (GIVEN_OBJECTS - 1)} pairs"

    stages = _stages(model) | {
        "backward": [(torch.Tensor, "backward")],
        "update": [(optimizer, "step"), (nn.utils, "get_total_norm")],
    }
    if cached:
        stages = {"cache": [(model, "detect")], **stages}
    return Job(run, stages)


def starter(folder: Path, device: torch.device, dtype: str) -> Job:
    model = sgg.load("starter", device=device, settings={"DTYPE": dtype})
    network = model.pipeline.detector.model

    def run() -> str:
        return f"{len(model.predict(folder / 'small.jpg').boxes)} objects"

    stages = {
        "backbone": [(network.model.backbone, "forward")],
        "transformer": [(network.model.encoder, "forward"), (network.model.decoder, "forward")],
        "head": [
            (model.pipeline.model, "encode_objects"),
            (model.pipeline.model, "predict_relations"),
        ],
    }
    return Job(run, stages)


def open_vocab(
    folder: Path, device: torch.device, dtype: str, *, times: int = 1, fast: bool = False
) -> Job:
    """With `times` as many names as it looks for by default; the others are made up."""
    usual = sgg.load("open-vocab", device="cpu").pipeline.model.detector.labels
    kinds = ("", "small ", "large ", "old ", "new ", "red ", "blue ", "toy ", "broken ", "wet ")
    wanted = list(dict.fromkeys(kind + name for kind in kinds[:times] for name in usual))
    model = sgg.load(
        "open-vocab", device=device, names=wanted, fast=fast, settings={"DTYPE": dtype}
    )
    network = model.pipeline.model

    def run() -> str:
        return f"{len(wanted):,} names, {len(model.predict(folder / 'small.jpg').boxes)} objects"

    stages = {
        "backbone": [(network.detector.owl_vit, "feature_map")],
        "box head": [(network.detector.rescorer, "forward")],
        "head": [(network.head, "encode"), (network, "predict_relations")],
    }
    return Job(run, stages)


@dataclass(frozen=True)
class Workload:
    title: str
    start: Callable[[Path, torch.device, str], Job]
    halved: bool = False  # in half precision
    original: float | None = None  # recorded, in yardsticks on the CPU
    target: float | None = None


WORKLOADS = {
    "tde": Workload("SGDet, TDE", partial(testing, SGDET | TDE), False, 8.3, 1.0),
    "tde-half": Workload("SGDet, TDE", partial(testing, SGDET | TDE), True, None, 0.5),
    "best-100": Workload("SGDet, no effect, best 100", partial(testing, SGDET), False, 9, 2.0),
    "predcls": Workload("PredCls test", partial(testing, PREDCLS), False, 1.4, 0.8),
    "step": Workload("PredCls training step", partial(training, cached=False), False, 3.5, 2.0),
    "cached-step": Workload("The same from a cache", partial(training, cached=True), target=0.6),
    "starter": Workload("starter, file to graph", starter, True, None, 0.12),
    "open-vocab": Workload("open-vocab, file to graph", open_vocab, target=0.2),
    "open-vocab-fast": Workload(
        "open-vocab with --fast, int8", partial(open_vocab, fast=True), target=0.09
    ),
    "more-names": Workload("open-vocab with ten times the names", partial(open_vocab, times=10)),
    "batches": Workload(
        "SGDet, TDE, batches of 16", partial(testing, SGDET | TDE | BATCHES, photos=256), True
    ),
}


def _eval_loop(settings: dict, folder: Path, device: torch.device, dtype: str) -> EvalLoop:
    settings = {"DTYPE": dtype, "MODEL.DEVICE": device, "DATALOADER.NUM_WORKERS": 0} | settings
    words = [str(word) for setting in settings.items() for word in setting]
    config = make_config(read_config_file(CONFIG), read_overrides(words))
    return EvalLoop(*load_model(folder / "weights.pth", config), DistContext())


def annotated(folder: Path, number: int, objects: int = GIVEN_OBJECTS) -> SceneGraph:
    random, known = np.random.default_rng(number), vg150()
    corners = np.sort(random.random((objects, 2, 2)), axis=1) * (np.array(SIZE) - 20)
    return replace(
        SceneGraph.empty(str(number), (folder / f"{number}.jpg").absolute()),
        boxes=(corners.reshape(-1, 4) + np.array([0, 0, 16, 16])).astype(np.float32),
        labels=_draw(known.objects, objects, random),
        pairs=np.arange(objects).reshape(-1, 2),
        predicates=_draw(known.predicates, objects // 2, random),
    )


def _draw(known: Sequence[str], count: int, random: np.random.Generator) -> np.ndarray:
    return names(known[index] for index in random.integers(len(known), size=count))


def _stages(model: nn.Module) -> Stages:
    detector = model.detector
    return {
        "backbone": [(detector.backbone, "forward")],
        "RPN": [(detector.rpn, "forward")],
        "box head": [(detector.box_head, "forward")],
        "objects": [(model.object_features, "forward")],
        "unions": [(model.union_features, "forward")],
        "head": [(model.head, "encode"), (model.head, "forward")],
    }
