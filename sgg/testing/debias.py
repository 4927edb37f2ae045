"""The contract of a debiasing method, checked on synthetic counts, images and logits."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sgg.config.build.options import read_options
from sgg.debias import DEBIAS_METHODS, Debias, DebiasSetup, TrainingImage
from sgg.models.detectors.faster_rcnn.balanced_sampler import BalancedSampler
from sgg.models.relation.pairs import PairSampler
from sgg.ops.permutation import seeded
from sgg.structures.batch import Annotation
from sgg.structures.vocabulary import Vocabulary
from sgg.testing.harness import require

_COUNTS = {"on": 5000.0, "near": 300.0, "riding": 12.0, "eating": 1.0, "never seen": 0.0}
_VOCABULARY = Vocabulary(("man", "horse"), tuple(_COUNTS))
_PREDICATES = _VOCABULARY.num_predicates
_IMAGES: list[list[int]] = [[], [1], [1, 1, 2], [1, 3], [4, 2, 1]]
_SAMPLER = PairSampler(BalancedSampler(32, 0.5), 2, 0.5, overlapping_negatives=False)


def check_debias(name: str, options: Mapping[str, Any] | None = None) -> None:
    """Check that a registered debiasing method keeps the contract of `Debias`.

    The method runs on synthetic predicate counts, images and logits. The check covers:

    - the shapes and ranges that `repeats`, `sample_pairs`, `loss` and `adjust` return, also for
      an image with no pair and a predicate with no training example;
    - finite losses and gradients under autocast;
    - results that depend neither on torch's global generator nor on how pairs are chunked;
    - tensors being buffers or parameters, so that they reach the GPU and the checkpoint.

    Args:
        name: the method's registered name.
        options: values for the fields of its `Options`.

    Raises:
        AssertionError: if the method breaks the contract. The message says how.
        SggError: if the name or an option is wrong.
    """
    cls = DEBIAS_METHODS[name]
    chosen = read_options(cls.Options, options or {}, key="options", owner=name)

    def build(seed: int = 0) -> Debias:
        torch.manual_seed(seed)
        counts = torch.tensor([0, *_COUNTS.values()])
        return cls(DebiasSetup(_VOCABULARY, counts, seed=seed), chosen)

    with torch.random.fork_rng(devices=[]):
        _check_declaration(build())
        _check_repeats(build())
        _check_pairs(build())
        _check_loss(build())
        _check_adjustment(build().eval())
        _check_state(build)


def _check_declaration(method: Debias) -> None:
    if not method.acts_in_training:
        for hook in ("repeats", "sample_pairs", "loss"):
            require(
                getattr(type(method), hook) is getattr(Debias, hook),
                f"`{hook}` is never called, because acts_in_training is False.",
            )
        require(not list(method.parameters()), "Only a method that acts in training can learn.")
    for module in method.modules():
        for name, value in vars(module).items():
            require(
                not isinstance(value, Tensor),
                f"`{name}` would stay behind on the CPU. Keep it with register_buffer.",
            )


def _check_repeats(method: Debias) -> None:
    repeats = torch.as_tensor(method.repeats(_IMAGES))
    require(
        repeats.shape == (len(_IMAGES),) and not repeats.is_floating_point(),
        "`repeats` must return a whole number for each image.",
    )
    require(repeats.min() >= 0 and repeats.any(), "`repeats` must be 0 or more, and not all 0.")


def _check_pairs(method: Debias) -> None:
    for count, detected in [(n, detected) for n in (0, 1, 12) for detected in (False, True)]:
        image = _image(count, detected)
        rows = method.sample_pairs(image)
        require(
            rows.dtype is torch.int64 and rows.shape[1:] == (3,),
            "`sample_pairs` must return (m, 3) integers, also for an image with no pair.",
        )
        limits = torch.tensor([len(image.boxes), len(image.boxes), _PREDICATES])
        require(
            ((rows >= 0) & (rows < limits)).all() and (rows[:, 0] != rows[:, 1]).all(),
            "`sample_pairs` must join different rows of `image.boxes` by a predicate's id, or 0.",
        )
        require(
            torch.equal(image.truth.relations, _image(count, detected).truth.relations),
            "`sample_pairs` must not change `image.truth`.",
        )


def _check_loss(method: Debias) -> None:
    for targets in (torch.arange(_PREDICATES), torch.zeros(3).long(), torch.zeros(0).long()):
        method.zero_grad()
        logits = _logits(len(targets)).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            loss = method.loss(logits, targets)
        case = f"the targets {targets.tolist()}"
        require(loss.shape == () and loss.isfinite(), f"`loss` is no finite scalar for {case}.")
        require(loss.requires_grad, f"`loss` does not depend on the logits for {case}.")
        loss.backward()
        for name, tensor in [("logits", logits), *method.named_parameters()]:
            require(
                not tensor.requires_grad
                or (tensor.grad is not None and tensor.grad.isfinite().all()),
                f"`{name}` gets no finite gradient for {case}.",
            )


def _check_adjustment(method: Debias) -> None:
    whole = method.adjust(_logits(7))
    require(
        whole.shape == (7, _PREDICATES) and whole.softmax(1).isfinite().all(),
        "`adjust` must return logits of the same shape, whose softmax is finite.",
    )
    parts = [method.adjust(part) for part in _logits(7).split([0, 1, 6])]
    require(
        torch.allclose(torch.cat(parts), whole, atol=1e-5),
        "`adjust` must treat each row alone, because pairs come in chunks of any size.",
    )


def _check_state(build: Callable[[int], Debias]) -> None:
    method = build(0)
    require(
        _behaviour(method, 1) == _behaviour(build(0), 2),
        "`repeats`, `sample_pairs` and `adjust` must not use torch's own generator. "
        "Draw from `image.generator`, or from one seeded with `setup.seed`.",
    )
    moved = build(0)
    moved.setup = replace(moved.setup, predicate_counts=torch.full([_PREDICATES], torch.nan))
    require(
        _behaviour(moved, 1) == _behaviour(build(0), 1),
        "`setup.predicate_counts` stays on the CPU. Read it in __init__, into a buffer.",
    )
    if method.acts_in_training:
        resumed = build(0)
        resumed.load_state_dict(method.state_dict())
        require(
            _behaviour(resumed, 1) == _behaviour(method, 1),
            "What the method learns must be in its buffers or parameters, or resuming loses it.",
        )


def _behaviour(method: Debias, torch_seed: int) -> list[Any]:
    """Return each hook's output. Only `loss` may use torch's generator, which steps reseed."""
    torch.manual_seed(0)
    loss = method.train().loss(_logits(_PREDICATES), torch.arange(_PREDICATES))
    torch.manual_seed(torch_seed)
    pairs = [method.sample_pairs(_image(12, detected)) for detected in (False, True)]
    answers = (loss, *pairs, method.repeats(_IMAGES), method.eval().adjust(_logits(3)))
    return [torch.as_tensor(answer).tolist() for answer in answers]


def _logits(rows: int) -> Tensor:
    return 3 * torch.randn(rows, _PREDICATES, generator=seeded(rows))


def _image(count: int, detected: bool) -> TrainingImage:
    """Return a row of objects, each related to the next. A detector finds each of them twice."""
    rows = torch.arange(count)
    boxes = rows[:, None] * torch.tensor([20.0, 0, 20, 0]) + torch.tensor([0, 0, 15, 15])
    labels = 1 + rows % 2
    relations = torch.stack([rows[:-1], rows[1:], 1 + rows[:-1] % 4], 1)
    truth = Annotation(boxes, labels, relations)
    if detected:
        boxes, labels = torch.cat([boxes + 1, boxes]), labels.repeat(2)
    return TrainingImage(boxes, labels, truth, detected, seeded(count), _SAMPLER)
