"""Class names: finding a checkpoint's, and moving its rows by name to another class list."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sgg.checkpoints.file import Checkpoint
from sgg.compat.tensor_names import PREDICATE_LAYERS, by_canonical_name, original_name
from sgg.config.load import Config
from sgg.formats.api import read
from sgg.formats.vocabulary_file import read_vocabulary, vg150
from sgg.io.text import read_json
from sgg.io.torch_files import load_torch_file
from sgg.models.detectors.base import Detector
from sgg.models.detectors.open_vocab_layers import AttributeHead, NameTable
from sgg.models.features.frequency import FrequencyBias
from sgg.models.features.words import OpenWords, WordEmbedding
from sgg.models.layers.common import NameKind, PerClassLinear
from sgg.models.relation.head import RelationHead
from sgg.structures.errors import CheckpointError, DataError
from sgg.structures.vocabulary import BACKGROUND, Vocabulary

logger = logging.getLogger(__name__)

_CLASSIFIER = original_name("detector.box_head.classify.weight")
_DECLARED = (FrequencyBias, OpenWords, PerClassLinear, WordEmbedding)  # `rows_by_name` knows these


def vocabulary_of(checkpoint: Checkpoint, config: Config) -> Vocabulary:
    """Return a checkpoint's class names.

    The original's checkpoints hold none, so they take the first known list of the right length.

    Raises:
        CheckpointError: if no list has that length.
    """
    if checkpoint.vocabulary is not None:
        return checkpoint.vocabulary
    counts = _class_counts(checkpoint)
    for source, vocabulary in _candidates(checkpoint.path.parent, config):
        lengths = (vocabulary.num_classes, vocabulary.num_predicates, vocabulary.num_attributes)
        if all(count in (None, length) for count, length in zip(counts, lengths, strict=True)):
            logger.info("The checkpoint's class names are those of %s.", source)
            return vocabulary
    classes, predicates, attributes = counts
    also = f", its attribute head has {attributes}" if attributes else ""
    raise CheckpointError(
        f"{checkpoint.path}: {_CLASSIFIER} and its relation head have {classes} and {predicates} "
        f"classes with the background{also}, and no known list of names has those lengths. "
        "Give the list as DATASETS.VOCABULARY."
    )


def _class_counts(checkpoint: Checkpoint) -> list[int | None]:
    """Return the numbers of object, predicate and attribute classes of its classifiers."""
    stored = by_canonical_name(checkpoint.tensors)

    def rows(*layers: str) -> int | None:
        weights = (original_name(f"{layer}.weight") for layer in layers)
        return next((len(stored[name]) for name in weights if name in stored), None)

    return [
        rows("detector.box_head.classify"),
        rows(*PREDICATE_LAYERS),
        rows("detector.attribute_head.classify"),
    ]


def _candidates(folder: Path, config: Config) -> Iterator[tuple[object, Vocabulary]]:
    """Yield each available list of names with its source, the most trusted first."""
    from sgg.config.build.datasets import is_vg150  # slow to import, and seldom needed

    datasets = config.DATASETS
    if datasets.VOCABULARY:
        yield datasets.VOCABULARY, read_vocabulary(datasets.VOCABULARY)
        return
    for cache in sorted(folder.glob("*_statistics.cache")):
        lists = load_torch_file(cache)
        kinds = ("obj_classes", "rel_classes", "att_classes")
        yield cache, Vocabulary(*(tuple(lists.get(kind, ())[1:]) for kind in kinds))
    for source in (*datasets.TEST, *datasets.TRAIN):
        try:
            declared = read(source).vocabulary if is_vg150(source) else None
        except DataError:
            continue  # predicting needs no data set, and testing reports a missing one itself
        if declared is not None:
            yield source, declared
    if (labels := folder / "labels.json").is_file():
        objects = tuple(name for _, name in sorted(read_json(labels, dict[int, str]).items()))[1:]
        if objects != vg150().objects:
            yield labels, Vocabulary(objects, ())
    yield "VG150", vg150()


def rows_by_name(
    model: nn.Module,
    tensors: Mapping[str, Tensor],
    old: Vocabulary,
    new: Vocabulary,
    reworded: Mapping[str, str] | None = None,
) -> dict[str, Tensor]:
    """Return `tensors` with each class's rows where `new` has it. New classes keep the model's.

    `reworded` maps a new predicate to an old synonym, whose classifier row it then takes.
    """
    moved, own = dict(tensors), model.state_dict()
    for prefix, module in model.named_modules():
        if isinstance(module, FrequencyBias):
            for name in ("table", "listed"):  # they are counted from the new data
                moved.pop(f"{prefix}.{name}", None)
            continue
        if isinstance(module, OpenWords):
            moved[f"{prefix}.stored"] = module.stored  # it was encoded for the new names
            continue
        if isinstance(module, NameTable):
            moved[f"{prefix}.statistics"] = module.statistics  # they are those of the new data
            before, after = old.objects, new.objects
        elif isinstance(module, AttributeHead):
            moved[f"{prefix}.queries"] = module.queries
            continue
        elif isinstance(module, PerClassLinear):
            before, after = ((BACKGROUND, *getattr(each, module.kind)) for each in (old, new))
            if reworded and module.kind == "predicates":
                after = tuple(reworded.get(name, name) for name in after)
        elif isinstance(module, WordEmbedding):
            after = module.words
            before = (*after[: -len(getattr(new, module.kind))], *getattr(old, module.kind))
        else:
            continue
        for name, _ in module.named_parameters(prefix):
            if name in moved:
                moved[name] = _move_rows(moved[name], before, own[name], after)
    return moved


def undeclared_tensors(
    part: RelationHead[Any] | Detector, kind: NameKind, *, by_size: bool = False
) -> list[str]:
    """Return the tensors whose shape follows a list of classes, but whose rows have no names.

    They are found by building `part` again with one more class. With `by_size`, so is any tensor
    with an axis as long as the list, in case that length is written into the code.
    """
    vocabulary, own = part.setup.vocabulary, part.state_dict()
    names = getattr(vocabulary, kind)
    found = {name for name, tensor in own.items() if by_size and len(names) + 1 in tensor.shape}
    longer = replace(vocabulary, **{kind: (*names, "one more class")})
    # A plug-in may refuse any other list, in any way. Building must not change a seeded run.
    with suppress(Exception), torch.random.fork_rng(devices=[]):
        build: Any = type(part)
        twin = build(replace(part.setup, vocabulary=longer), part.options).state_dict()
        found |= {name for name in own.keys() & twin.keys() if own[name].shape != twin[name].shape}
    layers = tuple(f"{n}." for n, module in part.named_modules() if isinstance(module, _DECLARED))
    return sorted(name for name in found if not name.startswith(layers))


def _move_rows(stored: Tensor, before: Sequence[str], own: Tensor, after: Sequence[str]) -> Tensor:
    rows = own.clone().view(len(after), -1)
    if stored.numel() != len(before) * rows.shape[1]:
        return stored  # another width: the caller reports its shape
    # Later rows win, so a class named like the decoder's start word keeps its own row.
    old_rows = {name: row for row, name in enumerate(before)}
    for row, name in enumerate(after):
        if name in old_rows:
            source = 0 if (row, name) == (0, before[0]) else old_rows[name]
            rows[row] = stored.reshape(len(before), -1)[source]
    return rows.view_as(own)
