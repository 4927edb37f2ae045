"""The retrieval task: training the model, and ranking a gallery by it and by the search."""

import json
import logging
import math
from collections.abc import Callable, Generator, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from tabulate import tabulate

from sgg.checkpoints.file import Checkpoint, open_checkpoint
from sgg.compat.imagenet import is_imagenet_source
from sgg.config.load import Config, Section
from sgg.config.roles import only, select_keys
from sgg.config.schema import DEFAULTS
from sgg.data.samplers import training_batches
from sgg.engine.logger import Heartbeat, log_file_only
from sgg.engine.solver import weight_copies
from sgg.engine.task import TASKS, Report, StepInput, Task
from sgg.io.atomic import atomic_path, remove, write_text
from sgg.io.hashing import json_digest
from sgg.runtime.memory import build_to_fit
from sgg.structures.errors import CheckpointError, ConfigError, DataError
from sgg.structures.vocabulary import Vocabulary
from sgg.tasks.retrieval.data import Sample, SampleReader, Splits, vocabulary_of
from sgg.tasks.retrieval.metrics import KS, own_ranks, rank_metrics, recalls_by_threshold
from sgg.tasks.retrieval.model import GraphBatch, LabelGraph, RetrievalModel
from sgg.tasks.retrieval.queries import search_scores

logger = logging.getLogger(__name__)

RETRIEVAL = "retrieval"
_IN_EPOCHS = ("MAX_ITER", "WARMUP_ITERS", "VAL_PERIOD", "CHECKPOINT_PERIOD")
_WIDTH, _SIZES = "RETRIEVAL.EMBED_DIM", "RETRIEVAL.GALLERY_SIZES"
_ENCODED_AT_ONCE = 64
_TITLES = {"model": "trained model", "search": "sgg search"}

Matrix = NDArray[np.floating]


@TASKS.register(RETRIEVAL)
class RetrievalTask(Task[GraphBatch]):
    """Sentence-to-graph retrieval, in which an image's captions must find its graph."""

    best_metric = "R@20"
    loss_spans_batch = True
    memory_hint = "Lower SOLVER.IMS_PER_BATCH, or raise RETRIEVAL.MIN_RELATION_SCORE."
    model: RetrievalModel | None = None

    def __init__(self, config: Config, *, test: bool = True) -> None:
        if "MODEL.PRETRAINED_DETECTOR_CKPT" in config.overrides:  # the original's name for them
            weights = {"MODEL.WEIGHT": config.MODEL.PRETRAINED_DETECTOR_CKPT}
            if (
                "MODEL.WEIGHT" in config.overrides
                and weights["MODEL.WEIGHT"] != config.MODEL.WEIGHT
            ):
                raise ConfigError(
                    "MODEL.WEIGHT and MODEL.PRETRAINED_DETECTOR_CKPT both name the retrieval "
                    "model's weights. Remove one."
                )
            config = Config(config.settings | weights, config.overrides | weights.keys())
        super().__init__(config, test=test)
        self.needs_checkpoint = config.RETRIEVAL.RANK_BY != "search"
        self._trains = False  # the engine asks for `data_digests` first, and only to train
        self._trained_on: set[str] = set()

    @cached_property
    def _reader(self) -> SampleReader:
        return SampleReader(self.config)

    @cached_property
    def _splits(self) -> Splits:
        return self._reader.splits(only_test=not self._trains and self._tested == "test")

    @property
    def _tested(self) -> str:
        return (not self._trains and self.config.DATASETS.TO_TEST) or "test"

    @property
    def _epoch(self) -> int:
        """The steps of one pass over the training images."""
        return math.ceil(len(self._splits.train) / self.config.SOLVER.IMS_PER_BATCH)

    @property
    def solver(self) -> Section:
        """The `SOLVER` settings in steps. As in the original, the config gives them in epochs."""
        given = self.config.SOLVER
        lengths = {key: given[key] * self._epoch for key in _IN_EPOCHS}
        milestones = tuple(epoch * self._epoch for epoch in given.STEPS)
        return Section(given | lengths | {"STEPS": milestones})

    def data_digests(self) -> dict[str, str]:
        self._trains = True
        self._check_training_data()
        samples = [(each.graph.id, each.image, each.text) for each in self._splits.train]
        return {"the training images and their captions": json_digest(samples)}

    def _check_training_data(self) -> None:
        splits, batch = self._splits, self.config.SOLVER.IMS_PER_BATCH
        if batch < 2 * self.world.size:
            raise ConfigError(
                f"SOLVER.IMS_PER_BATCH is {batch}, but each process needs two images to compare. "
                f"Make it at least {2 * self.world.size}."
            )
        if len(splits.train) < batch:
            raise DataError(
                f"{len(splits.train):,} images with captions are left to train on, after "
                f"{len(splits.test):,} for the test and {len(splits.val):,} for validation, and a "
                f"batch has {batch}. Name more in DATASETS.TRAIN, or lower RETRIEVAL.TEST_IMAGES, "
                "RETRIEVAL.VAL_IMAGES or SOLVER.IMS_PER_BATCH."
            )
        if self.runs_test:
            self._galleries()
        self.val_images = len(splits.val) if self.config.SOLVER.TO_VAL else 0
        self._trained_on = {each.graph.id for each in splits.train}

    def build_model(self) -> RetrievalModel:
        named = self.config.MODEL
        weights = "" if is_imagenet_source(named.WEIGHT) else named.WEIGHT
        if not (source := weights or named.PRETRAINED_DETECTOR_CKPT):
            return self._new_model(vocabulary_of(self._splits.train))
        model = self.restore_model(open_checkpoint(source))
        names = vocabulary_of(self._splits.train)
        if model.vocabulary.union(names) != model.vocabulary:
            logger.warning("%s: lacks some of the data's names, which stay unknown.", source)
        return model

    def restore_model(self, checkpoint: Checkpoint) -> RetrievalModel:
        if RETRIEVAL not in checkpoint.tasks or checkpoint.vocabulary is None:
            raise CheckpointError(
                f"{checkpoint.path}: holds no retrieval model of sgg's. Give one, or train "
                "without it. The original's cannot be used, as their class names are not known."
            )
        width = (checkpoint.settings or {})[_WIDTH]
        if self._is_chosen(_WIDTH) and width != self.config.RETRIEVAL.EMBED_DIM:
            raise ConfigError(f"{checkpoint.path}: was trained with {_WIDTH} {width}. Set it so.")
        self.config = self.config.updated({_WIDTH: width})
        model = self._new_model(checkpoint.vocabulary)
        model.load_state_dict(checkpoint.tensors)
        self._trained_on |= set(checkpoint.training.get("images", ()))
        return model

    def _is_chosen(self, key: str) -> bool:
        return key in self.config.overrides or self.config.settings[key] != DEFAULTS[key]

    def _new_model(self, vocabulary: Vocabulary) -> RetrievalModel:
        chosen, device = self.config.RETRIEVAL, self.precision.device
        self.model = build_to_fit(
            partial(RetrievalModel, vocabulary, chosen.EMBED_DIM, chosen.LOSS),
            device,
            copies=weight_copies(self.config.SOLVER),
            hint=f"Lower {_WIDTH}.",
        ).to(device)
        return self.model

    def metadata(self) -> dict[str, Any]:
        assert self.model is not None
        training = {"images": sorted(self._trained_on)}
        return {"tasks": (RETRIEVAL,), "vocabulary": self.model.vocabulary, "training": training}

    def describe(self) -> None:
        splits = self._splits
        logger.info(
            "Training retrieval for %s epochs, or %s steps, on %s images. %s validate, and %s are "
            "kept for the test.",
            *(f"{n:,}" for n in (self.config.SOLVER.MAX_ITER, self.solver.MAX_ITER)),
            *(f"{n:,}" for n in (len(splits.train), self.val_images, len(splits.test))),
        )
        _warn_of_unparsed(splits.train)

    def batches(self, done: int) -> Generator[StepInput[GraphBatch], None, None]:
        assert self.model is not None
        samples, size = self._splits.train, self.config.SOLVER.IMS_PER_BATCH
        order = training_batches(np.zeros(len(samples), bool), size, self.config.SEED)
        for rows in islice(order, done, None):
            own = [samples[row] for row in rows[self.world.rank :: self.world.size]]
            graphs = [each.image for each in own] + [each.text for each in own]
            batch = GraphBatch.of(graphs, self.model.vocabulary)
            yield StepInput([samples[row].graph.id for row in rows], [batch])

    def validate(
        self, step: int, should_stop: Callable[[], bool], heartbeat: Heartbeat
    ) -> dict[str, float]:
        captions, images = self._codes(self._splits.val)
        metrics = self.world.gather(rank_metrics(own_ranks(captions @ images.T)))[0]
        logger.info(
            "Validation after epoch %d, in a gallery of %s: R@20 %.1f%%, median rank %g.",
            *(step // self._epoch, f"{len(images):,}"),
            *(100 * metrics["R@20"], metrics["median_rank"]),
        )
        return {name: value for name, value in metrics.items() if name.startswith("R@")}

    def _codes(self, samples: Sequence[Sample]) -> tuple[Matrix, Matrix]:
        """Return the unit codes of the samples' captions, and those of their graphs."""
        texts, images = [each.text for each in samples], [each.image for each in samples]
        return self._encode(texts), self._encode(images)

    @torch.no_grad()
    def _encode(self, graphs: Sequence[LabelGraph]) -> Matrix:
        assert self.model is not None
        model, parts = self.model.eval(), []
        for start in range(0, len(graphs), _ENCODED_AT_ONCE):
            batch = GraphBatch.of(graphs[start : start + _ENCODED_AT_ONCE], model.vocabulary)
            with self.precision.autocast():
                parts.append(model.encode(batch.to(self.precision.device)).cpu())
        if not (codes := torch.cat(parts)).isfinite().all():
            raise CheckpointError(
                "The retrieval model's codes are not finite. Its weights have diverged, or "
                "overflow in half precision. Use an earlier checkpoint, or DTYPE float32."
            )
        return F.normalize(codes).numpy()

    def test_checkpoint(self, checkpoint: Checkpoint) -> list[Report]:
        # With the run's own split sizes and thresholds, the gallery is the one that it held out.
        stored = only(checkpoint.settings or {}, select_keys("RETRIEVAL.*", "DATASETS.CAPTIONS"))
        stored.pop("RETRIEVAL.RANK_BY", None)
        self.config = self.config.updated({k: stored[k] for k in stored if not self._is_chosen(k)})
        self.restore_model(checkpoint)
        logger.info("Loaded %s.", checkpoint.path)
        return self.test()

    def _galleries(self) -> tuple[list[Sample], list[int]]:
        """Return the largest gallery, and the sizes of all. Each is a prefix of the largest."""
        samples, asked = getattr(self._splits, self._tested), self.config.RETRIEVAL.GALLERY_SIZES
        if not samples:
            key = f"DATASETS.{self._tested.upper()}"
            raise ConfigError(f"No image is left to test on. Add, for example: {key} graphs.jsonl")
        if _SIZES in self.config.overrides and max(asked) > len(samples):
            raise ConfigError(
                f"A gallery of {max(asked):,} is asked for, but the {self._tested} split has "
                f"{len(samples):,} images with captions. Ask for fewer, or give more with DATASETS "
                "and RETRIEVAL.TEST_IMAGES."
            )
        sizes = sorted({min(size, len(samples)) for size in asked})
        return samples[: sizes[-1]], sizes

    def test(self) -> list[Report]:
        samples, sizes = self._galleries()
        if not self.world.is_main:
            return [Report({}, "")]
        ids, method = [each.graph.id for each in samples], self.config.RETRIEVAL.RANK_BY
        if self._tested != "train" and (seen := self._trained_on.intersection(ids)):
            logger.warning("The model was trained on %s of the gallery's images.", f"{len(seen):,}")
        _warn_of_unparsed(samples)
        scores: dict[str, Matrix] = {}
        codes: dict[str, Any] = {}
        if method != "search":
            captions, images = self._codes(samples)
            scores["model"], codes = captions @ images.T, {"captions": captions, "graphs": images}
        if method != "model":
            graphs = [each.graph for each in samples]
            scores["search"] = search_scores([each.captions for each in samples], graphs)

        results, ranks = [], []
        for size in sizes:
            own = {name: own_ranks(scores[name][:size, :size]) for name in scores}
            for name in own:
                results.append({"method": name, "gallery": size, **rank_metrics(own[name])})
                if name == "model":
                    similarities = scores[name].diagonal()[:size]
                    results[-1]["by_threshold"] = recalls_by_threshold(own[name], similarities)
            ranks += [
                {"id": ids[row], "gallery": size} | {name: int(own[name][row]) for name in own}
                for row in range(size)
            ]
        metrics = {"format_version": 1, "task": RETRIEVAL, "split": self._tested}
        metrics["results"] = results
        self._write(metrics, ranks, codes and {"ids": np.array(ids), **codes})
        text = _report(results, self._tested)
        log_file_only.info("%s", text)
        return [Report(metrics, text)]

    def _write(
        self, metrics: dict[str, Any], ranks: list[dict[str, Any]], codes: dict[str, Any]
    ) -> None:
        folder = Path(self.config.OUTPUT_DIR, "inference", f"{RETRIEVAL}_{self._tested}")
        write_text(folder / "metrics.json", json.dumps(metrics, indent=1) + "\n")
        write_text(folder / "ranks.jsonl", "".join(json.dumps(row) + "\n" for row in ranks))
        if codes and self.config.TEST.SAVE_PREDICTIONS:
            with atomic_path(folder / "codes.npz") as path, path.open("wb") as file:
                np.savez(file, format_version=1, **codes)
        else:
            remove(folder / "codes.npz")  # an earlier test's would be taken for this one's
        logger.info("Wrote %s.", folder / "metrics.json")


def _warn_of_unparsed(samples: Sequence[Sample]) -> None:
    if unparsed := [each.graph.id for each in samples if not each.text.entities]:
        logger.warning(
            "Image %s: no object was understood in its captions, but it still counts (images like "
            "this: %s).",
            *(unparsed[0], f"{len(unparsed):,}"),
        )


def _report(results: Sequence[dict[str, Any]], split: str) -> str:
    """Return the table of results, with a row of chance below each gallery's."""
    rows = []
    for size in dict.fromkeys(result["gallery"] for result in results):
        own = {_TITLES[each["method"]]: each for each in results if each["gallery"] == size}
        for title, row in (own | {"chance": rank_metrics(np.arange(1, size + 1))}).items():
            recalls = (100 * row[f"R@{k}"] for k in KS)
            rows.append([size, title, *recalls, row["median_rank"], row["mean_rank"]])
    header = ["Gallery", "Ranked by", *(f"R@{k}" for k in KS), "Median rank", "Mean rank"]
    table = tabulate(rows, header, floatfmt=".1f", intfmt=",")
    return f"Sentence-to-graph retrieval on the {split} split (R@K in percent)\n{table}"
