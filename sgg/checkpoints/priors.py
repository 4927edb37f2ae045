"""What a relation model knows without training: word vectors and predicate counts."""

import logging
from collections.abc import Collection
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from sgg.checkpoints.file import Checkpoint
from sgg.config.build.datasets import Datasets
from sgg.config.build.debias import debiases_at_test_time
from sgg.config.load import Config
from sgg.config.schema import HEAD
from sgg.data.statistics import label_counts
from sgg.models.base import Model
from sgg.models.detectors.open_vocab import OpenVocabDetector
from sgg.models.features.frequency import FrequencyBias, log_prior
from sgg.models.features.words import OpenWords, WordEmbedding, glove_vectors, text_model_vectors
from sgg.structures.vocabulary import BACKGROUND, Vocabulary

logger = logging.getLogger(__name__)


def start_frequencies(
    model: Model, config: Config, datasets: Datasets, given: Collection[str]
) -> None:
    """`given` names the tensors that a checkpoint is about to fill."""
    for name, module in model.named_modules():
        if isinstance(module, FrequencyBias) and f"{name}.table" not in given:
            counts = torch.from_numpy(datasets.frequency_counts(model.vocabulary))
            module.start_from(log_prior(counts, config.MODEL.ROI_RELATION_HEAD.FREQUENCY_SMOOTHING))


def start_detector(model: Model, datasets: Datasets, given: Collection[str]) -> None:
    """Give an open-vocabulary detector its labels' embeddings and training counts."""
    if isinstance(model.detector, OpenVocabDetector) and "detector.digest" not in given:
        tables = [dataset.table for dataset in datasets.train]
        counts = [torch.from_numpy(label_counts(table, model.vocabulary)) for table in tables]
        objects, relations = torch.stack(counts).sum(0)
        model.detector.start(objects, relations, sum(map(len, tables)))


def predicate_counts_of(
    checkpoint: Checkpoint, config: Config, vocabulary: Vocabulary
) -> tuple[float, ...] | None:
    """Where a checkpoint holds no counts and a method wants them, they come from its data."""
    datasets, wanted = Datasets(config), debiases_at_test_time(config)
    if checkpoint.predicate_counts or not wanted or not datasets.has_training_files:
        return checkpoint.predicate_counts
    logger.info(
        "%s holds no predicate counts, so debiasing takes those of %s.",
        *(checkpoint.path, ", ".join(config.DATASETS.TRAIN)),
    )
    return datasets.predicate_counts(vocabulary)


def start_word_vectors(model: Model, config: Config, given: Collection[str]) -> None:
    for name, module in model.named_modules():
        if isinstance(module, OpenWords) and f"{name}.stored" not in given:
            module.start()
    tables = [
        module
        for name, module in model.named_modules()
        if isinstance(module, WordEmbedding) and f"{name}.weight" not in given
    ]
    for width in sorted({table.embedding_dim for table in tables}):
        of_width = [table for table in tables if table.embedding_dim == width]
        words = list(dict.fromkeys(word for table in of_width for word in table.words))
        predicates = {word for t in of_width if t.kind == "predicates" for word in t.words}
        vectors = dict(zip(words, torch.randn(len(words), width), strict=True))
        named = [word for word in words if word != BACKGROUND]
        vectors |= _known_vectors(named, predicates, width, config)
        for table in of_width:
            table.start_from(vectors)


def _known_vectors(
    words: list[str], predicates: Collection[str], width: int, config: Config
) -> dict[str, Tensor]:
    glove = Path(config.GLOVE_DIR).expanduser() / f"glove.6B.{width}d.txt"
    if glove.is_file():
        # The longest word would make "standing on" and "standing in" one, so these take the mean.
        phrases = {name: name.split(" ") for name in words if name in predicates}
        found = glove_vectors(glove, [*words, *chain(*phrases.values())], width)
        vectors = {name: found[name] for name in words if name in found}
        for name, parts in phrases.items():
            if known := [found[part] for part in parts if part in found]:
                vectors[name] = torch.stack(known).mean(0)
        logger.info(
            "Word vectors come from %s; the %d words that it lacks start at random.",
            *(glove, len(words) - len(vectors)),
        )
        return vectors
    if text_model := config.MODEL.ROI_RELATION_HEAD.TEXT_MODEL:
        logger.info("Word vectors come from the text model %s.", text_model)
        return text_model_vectors(text_model, words, width)
    logger.log(
        logging.INFO if config.GLOVE_DIR == "." else logging.WARNING,
        "Word vectors start at random: there is no %s, and %s.TEXT_MODEL names no hub model.",
        *(glove, HEAD),
    )
    return {}
