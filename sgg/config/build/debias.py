"""Building a model's debiasing methods from the config."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from sgg.config.build.options import read_options
from sgg.config.load import Config
from sgg.config.schema import EFFECT, METHOD, METHOD_OPTIONS, Settings
from sgg.debias import DEBIAS_METHODS, Debias, DebiasSetup
from sgg.models.relation.debias import NO_METHOD, Debiasing
from sgg.models.relation.head import RelationHead
from sgg.structures.errors import ConfigError

EFFECTS = ("TDE", "NIE", "TE")  # of the causal head
_LABEL_SMOOTHING = 0.01


@dataclass(frozen=True)
class _Choice:
    """A method's name, with the options that the config gives it."""

    name: str
    given: dict[str, Any]

    @property
    def acts_in_training(self) -> bool:
        return DEBIAS_METHODS[self.name].acts_in_training

    def options(self, inherited: dict[str, Any] | None = None) -> Any:
        cls, owner = DEBIAS_METHODS[self.name].Options, f"the METHOD {self.name}"
        return read_options(cls, self.given, key=METHOD_OPTIONS, owner=owner, inherited=inherited)

    def build(self, setup: DebiasSetup) -> Debias:
        return DEBIAS_METHODS[self.name](setup, self.options())


_NONE = _Choice(NO_METHOD, {})


def debias_options(config: Config) -> Any:
    """Return the debiasing method's checked `Options`."""
    return _asked(config).options()


def debiases_at_test_time(config: Config) -> bool:
    """Return whether the config asks for a method that needs no training."""
    asked = _asked(config)
    return asked.name != NO_METHOD and not asked.acts_in_training


def label_smoothing(config: Config) -> float:
    """Return the label smoothing of the predicate loss."""
    return _LABEL_SMOOTHING if config.MODEL.ROI_RELATION_HEAD.LABEL_SMOOTHING_LOSS else 0.0


def build_debiasing(
    config: Config,
    head: RelationHead[Any],
    counts: Sequence[float] | None,
    trained_with: Settings | None = None,
) -> Debiasing:
    """Return the method that `head` is trained with, and the one applied on top at test time.

    Args:
        config: the settings.
        head: the relation head.
        counts: the number of training pairs with each predicate, if it is known.
        trained_with: the settings of the checkpoint to test, or None for a model to train.
    """
    asked, vocabulary = _asked(config), head.setup.vocabulary
    trained = asked if trained_with is None else _asked(Config(trained_with))
    trained = trained if trained.acts_in_training else _NONE
    if asked.acts_in_training:
        _require_trained(asked, trained, head)
    if counts is None and asked != _NONE:
        raise ConfigError(
            f"{METHOD} {asked.name} needs to know how often each predicate occurred in training, "
            "and this checkpoint does not say. Name the training data as DATASETS.TRAIN."
        )
    by_id = torch.tensor([0, *(counts or [0] * len(vocabulary.predicates))], dtype=torch.float32)
    setup = DebiasSetup(vocabulary, by_id, label_smoothing(config), config.SEED)
    on_top = _NONE if asked.acts_in_training else asked
    return Debiasing(trained.build(setup), on_top.build(setup))


def _asked(config: Config) -> _Choice:
    node = config.MODEL.ROI_RELATION_HEAD.DEBIAS
    if node.METHOD in EFFECTS and node.METHOD not in DEBIAS_METHODS:
        raise ConfigError(
            f"{METHOD} is {node.METHOD}, which is an effect of the causal head. "
            f"Set {EFFECT} to it instead."
        )
    return _Choice(node.METHOD, dict(node.OPTIONS))


def _require_trained(asked: _Choice, trained: _Choice, head: RelationHead[Any]) -> None:
    """Raise a `ConfigError` unless the head is, or was, trained with the method asked for."""
    after_training = [name for name in DEBIAS_METHODS if not DEBIAS_METHODS[name].acts_in_training]
    choices = f"The methods that need no training are {', '.join(after_training)}."
    if not any(tensor.requires_grad for tensor in head.parameters()):
        raise ConfigError(
            f"{METHOD} is {asked.name}, which acts in training, but this head has no trainable "
            f"parameters. {choices}"
        )
    if asked.name != trained.name:
        raise ConfigError(
            f"{METHOD} is {asked.name}, which acts in training, but this checkpoint was trained "
            f"with {trained.name}. Train a model with it. {choices}"
        )
    used, wanted = asdict(trained.options()), asdict(asked.options(inherited=trained.given))
    for name in (name for name in used if used[name] != wanted[name]):
        raise ConfigError(
            f"{METHOD_OPTIONS}.{name} is {wanted[name]}, but this checkpoint was trained with "
            f"{used[name]}. Leave that setting out, or train a model with it."
        )
