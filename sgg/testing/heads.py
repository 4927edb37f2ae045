"""What every relation head promises, in every protocol."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgg.checkpoints.file import Checkpoint, write_checkpoint
from sgg.checkpoints.load_model import load_model
from sgg.checkpoints.remap import undeclared_tensors
from sgg.config.build.model import validate_config
from sgg.models.layers.common import NameKind
from sgg.models.outputs import Prediction
from sgg.models.relation.model import RelationModel
from sgg.ops.permutation import permutation, seeded
from sgg.structures.batch import Annotation, Batch
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol
from sgg.testing.harness import VOCABULARY, HeadHarness, backward, predict, require

_CPU = torch.device("cpu")
_ROUNDING = 1e-4  # of a probability, where only the order of sums differs
_MAX_STEPS = 400


def check_head(
    name: str, options: Mapping[str, Any] | None = None, settings: Mapping[str, Any] | None = None
) -> None:
    """Check that a registered relation head keeps its contract, in a tiny model in each protocol.

    A layer that fine-tuning on other classes cannot keep is only a warning. A head that is
    `exportable` is also exported and run on ONNX Runtime. Without the extra `export`, that is left
    out with a warning.

    Args:
        name: its registered name.
        options: values for its `Options`.
        settings: config keys with their values.

    Raises:
        AssertionError: if it breaks the contract. The message says how.
        SggError: if the name, an option or a setting is wrong.
    """
    unnamed: set[str] = set()
    harnesses = {p: HeadHarness(name, p, options or {}, settings or {}) for p in Protocol}
    for harness in harnesses.values():
        validate_config(harness.config)  # a wrong name or option is the caller's fault
        for check in CHECKS:
            run_check(check, harness)
        unnamed.update(unnamed_tensors(harness))
    with torch.random.fork_rng(devices=[]):
        is_exportable = harnesses[Protocol.PREDCLS].model().head.exportable
    if is_exportable:
        _check_export(harnesses)
    if unnamed:
        warnings.warn(
            f"{name}: {', '.join(sorted(unnamed))} have an axis of classes, but no names for it, "
            "so fine-tuning on other classes starts them fresh. Make such a layer a PerClassLinear "
            "or a WordEmbedding.",
            stacklevel=2,
        )


def unnamed_tensors(harness: HeadHarness) -> list[str]:
    """Return the head's tensors whose rows cannot follow their class names in fine-tuning."""
    with torch.random.fork_rng(devices=[]):
        head = harness.model().head
    # Of the harness's class counts, only the predicates' is too odd to be some layer's width.
    return [
        name
        for kind in get_args(NameKind)
        if getattr(head.setup.vocabulary, kind)
        for name in undeclared_tensors(head, kind, by_size=kind == "predicates")
    ]


def run_check(check: Callable[[HeadHarness], None], harness: HeadHarness) -> None:
    """Run one of `CHECKS`, and turn any failure into an `AssertionError` with its promise."""
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            check(harness)
    except Exception as error:
        promise = (check.__doc__ or check.__name__).splitlines()[0]
        raise AssertionError(f"{harness.head} in {harness.protocol}: {promise}\n{error}") from error


def takes_any_number(harness: HeadHarness) -> None:
    """A head must score every pair of 0, 1 or 80 objects, alone or among other images."""
    model = harness.model()
    for counts in ([0], [1], [80], [0, 3, 1]):
        for count, found in zip(counts, predict(model, harness.batch(counts)), strict=True):
            shape = (count * (count - 1), VOCABULARY.num_predicates)
            require(
                len(found.labels) == count and found.probabilities.shape == shape,
                f"{count} objects gave {len(found.labels)} labels, and scores of the shape "
                f"{tuple(found.probabilities.shape)} instead of {shape}.",
            )
            require(found.is_finite(), f"{count} objects gave a score that is not finite.")


def trains_every_parameter(harness: HeadHarness) -> None:
    """Each trained parameter needs a finite gradient at every step, or DDP waits for it."""
    model = harness.model()
    for counts in ([4, 6], [0], [1], [0, 80, 1]):
        _require_sound_step(model, backward(model, harness.batch(counts)), f"{counts} objects")


def ignores_batch_and_chunks(harness: HeadHarness) -> None:
    """Neither the other images of a batch nor the chunks of pairs may change a prediction."""
    model, batch = _lightly_trained(harness), harness.batch([6, 0, 1, 4])
    together = predict(model, batch)
    for image, expected in enumerate(together):
        _require_same(predict(model, batch.of_image(image))[0], expected, "An image by itself")
    model.rules = replace(model.rules, pairs_per_chunk=4)
    for chunked, expected in zip(predict(model, batch), together, strict=True):
        _require_same(chunked, expected, "Scoring 4 pairs at a time")


def is_blind_to_truth_and_order(harness: HeadHarness) -> None:
    """The order of boxes can reveal their labels. Neither it nor the truth may change a graph."""
    model = _lightly_trained(harness)
    for seed in range(3):
        batch = harness.batch([9], seed)
        (truth,), order = batch.annotations, permutation(9, seeded(seed), _CPU)
        truth.boxes[:4, ::2] = truth.boxes[0, ::2].clone()  # stacked boxes tie in a sort by x
        # Given labels go with their boxes. Hidden ones do not, and nor do relations.
        moved = order if harness.protocol.gives_labels else order.roll(1)
        attributes = None if truth.attributes is None else truth.attributes[moved]
        scrambled = Annotation(truth.boxes[order], truth.labels[moved], truth.relations, attributes)
        (found,) = predict(model, replace(batch, annotations=(scrambled,)))
        _require_same(_renumbered(found, order), predict(model, batch)[0], "Shuffling the boxes")


def reloads(harness: HeadHarness) -> None:
    """A checkpoint must restore a head. Keep its tensors in parameters or buffers."""
    model, batch = _lightly_trained(harness), harness.batch([5, 3])
    with TemporaryDirectory() as folder:
        path, settings = Path(folder) / "model.pth", harness.config.settings
        write_checkpoint(Checkpoint(path, model.state_dict(), settings, model.vocabulary))
        on_cpu = harness.config.updated({"MODEL.DEVICE": "cpu"})
        loaded = harness.adopt(load_model(path, on_cpu).model)
        for found, expected in zip(predict(loaded, batch), predict(model, batch), strict=True):
            _require_same(found, expected, "Saving and loading")


def runs_in_bfloat16(harness: HeadHarness) -> None:
    """A head must train and predict under autocast."""
    model, batch = harness.model(), harness.batch([5, 0, 1, 4])
    with torch.autocast("cpu", torch.bfloat16):
        _require_sound_step(model, backward(model, batch), "bfloat16")
        require(all(p.is_finite() for p in predict(model, batch)), "A score is not finite.")


def overfits(harness: HeadHarness) -> None:
    """A head with trainable parameters must overfit three small images."""
    model, batch = harness.model(), harness.batch([3, 4, 2])
    if not (trained := [tensor for tensor in model.parameters() if tensor.requires_grad]):
        return
    _detect_once(model, batch)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 0.5  # its statistics must keep up with so short a run
        elif isinstance(module, nn.Dropout):
            module.p = 0.0
    # Narrow layers need long steps, and wide ones diverge with them.
    by_width = groupby(sorted(trained, key=_fan_in), _fan_in)
    groups = [{"params": list(own), "lr": min(0.03, 0.05 / n**0.5)} for n, own in by_width]
    optimizer = torch.optim.Adam(groups, fused=True)
    for step in range(1, _MAX_STEPS + 1):
        backward(model, batch)
        nn.utils.clip_grad_norm_(trained, 5)
        optimizer.step()
        if step % 10 == 0 and not (wrong := _count_errors(model, batch)):
            return
    raise AssertionError(f"After {_MAX_STEPS} steps it still has {wrong} answers wrong.")


def exports(harness: HeadHarness) -> None:
    """An `exportable` head must give the same graph on ONNX Runtime, for any number of objects."""
    from sgg.testing.export import exported_and_expected

    model, counts = _lightly_trained(harness), (5, 0, 1, 2, 23)
    model.rules = replace(model.rules, pairs_per_chunk=50)
    results = exported_and_expected(model, [harness.batch([count], count) for count in counts])
    for count, (found, expected) in zip(counts, results, strict=True):
        change = f"With {count} objects, exporting"
        require(found.pairs.shape == expected.pairs.shape, f"{change} changed the pairs.")
        require(torch.allclose(found.boxes, expected.boxes), f"{change} moved the boxes.")
        if expected.attributes is not None:
            expected.attributes[:, 0] = 0  # an export has no column for the background
        _require_same(found, expected, change)


def _check_export(harnesses: Mapping[Protocol, HeadHarness]) -> None:
    from sgg.export.api import require_exporter

    try:
        require_exporter()
    except ConfigError as error:
        name = harnesses[Protocol.PREDCLS].head
        warnings.warn(f"{name} is `exportable`, which was not checked. {error}", stacklevel=3)
        return
    # An export takes many seconds, and SGDet runs all of a head's code that SGCls does.
    for protocol in (Protocol.PREDCLS, Protocol.SGDET):
        run_check(exports, harnesses[protocol])


CHECKS = (
    takes_any_number,
    trains_every_parameter,
    reloads,
    ignores_batch_and_chunks,
    is_blind_to_truth_and_order,
    runs_in_bfloat16,
    overfits,
)


def _require_sound_step(model: RelationModel, losses: Mapping[str, Tensor], case: str) -> None:
    for name, tensor in [*losses.items(), *model.head.named_buffers()]:
        require(tensor.isfinite().all(), f"With {case}, `{name}` is not finite.")
    for name, tensor in model.named_parameters():
        require(
            not tensor.requires_grad or (tensor.grad is not None and tensor.grad.isfinite().all()),
            f"With {case}, `{name}` has none. Freeze what this protocol never runs, with "
            "requires_grad_(False), and run all other layers even on no rows.",
        )


def _require_same(found: Prediction, expected: Prediction, change: str) -> None:
    require(torch.equal(found.labels, expected.labels), f"{change} changed the labels.")
    for kind, (first, second) in {
        "an object's score": (found.scores, expected.scores),
        "an attribute's score": (found.attributes, expected.attributes),
        "a predicate's probability": (_by_pair(found), _by_pair(expected)),
    }.items():
        if first is not None and second is not None and first.numel():
            gap = (first - second).abs().max()
            require(gap <= _ROUNDING, f"{change} moved {kind} by {gap:.2g}.")


def _by_pair(found: Prediction) -> Tensor:
    """Return (n, n, K) probabilities."""
    table = found.probabilities.new_zeros(*[len(found.boxes)] * 2, found.probabilities.shape[1])
    return table.index_put(tuple(found.pairs.t()), found.probabilities)


def _renumbered(found: Prediction, order: Tensor) -> Prediction:
    """Undo `boxes[order]`."""
    back = order.argsort()
    return replace(
        found,
        labels=found.labels[back],
        scores=found.scores[back],
        attributes=None if found.attributes is None else found.attributes[back],
        pairs=order[found.pairs],
    )


def _lightly_trained(harness: HeadHarness) -> RelationModel:
    """Return the model after one step, which fills running means and moves layers from zero."""
    model = harness.model()
    backward(model, harness.batch([5, 4], seed=9))
    if parameters := list(model.parameters()):
        torch.optim.Adam(parameters, 1e-3).step()
    return model


def _fan_in(parameter: Tensor) -> int:
    return parameter.shape[1:].numel()


def _detect_once(model: RelationModel, batch: Batch) -> None:
    """Fix the detections, so that they tell the classes apart but give each another's label."""
    answers = {}
    for training in (True, False):
        with torch.no_grad():
            objects, maps = model.train(training).detect(batch, model.protocol)
        if objects.logits is not None:
            labels = torch.cat([truth.labels for truth in batch.annotations])
            wrong = F.one_hot(labels % len(VOCABULARY.objects) + 1, VOCABULARY.num_classes)
            objects = replace(objects, logits=5.0 * wrong)
        answers[training] = objects, maps
    model.detect = lambda batch, protocol: answers[model.training]


def _count_errors(model: RelationModel, batch: Batch) -> int:
    labels_objects = "loss_refine_obj" in backward(model, batch)
    wrong = 0
    for found, truth in zip(predict(model, batch), batch.annotations, strict=True):
        expected = torch.zeros([len(truth.boxes)] * 2, dtype=torch.int64)
        expected[truth.relations[:, 0], truth.relations[:, 1]] = truth.relations[:, 2]
        wrong += int((_by_pair(found).argmax(2) != expected).sum())
        wrong += int((found.labels != truth.labels).sum()) if labels_objects else 0
    return wrong
