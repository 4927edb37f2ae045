"""Every registered head keeps the contract, and the contract catches those that do not."""

from dataclasses import dataclass, replace
from itertools import product

import pytest
import torch
from torch import nn

import sgg.models.heads  # noqa: F401
from sgg.config.schema import HEAD
from sgg.models.relation.head import HEADS, Encoding, Feature, PairScores, RelationHead
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol
from sgg.testing import check_head, heads
from sgg.testing.harness import HeadHarness, backward, predict
from tests.models.test_waiting import Waits

CAUSAL = "CausalAnalysisPredictor"
EFFECT, CONTEXT = f"{HEAD}.CAUSAL.EFFECT_TYPE", f"{HEAD}.CAUSAL.CONTEXT_LAYER"
REGISTERED = {name: (name, {}, {}) for name in HEADS} | {
    name: (name, {"hidden_dim": 64}, {})  # at which these are done soonest
    for name in ("IMPPredictor", "LabelGeometryPredictor", "TransformerPredictor")
}
VARIANTS = {
    "motifs with attributes": ("MotifPredictor", {}, {"MODEL.ATTRIBUTE_ON": True}),
    "causal vctree": (CAUSAL, {}, {CONTEXT: "vctree"}),
    "causal vtranse": (CAUSAL, {}, {CONTEXT: "vtranse"}),
}
# An effect is not what was trained, so these need not overfit.
OTHER_SETTINGS = {
    "deep blind motifs": ("MotifPredictor", {"object_layers": 2, "use_vision": False}, {}),
    "gated TE": (CAUSAL, {"fusion": "gate", "separate_layout": True}, {EFFECT: "TE"}),
    "deep vctree TE": (CAUSAL, {"edge_layers": 2}, {CONTEXT: "vctree", EFFECT: "TE"}),
    "vtranse TE": (CAUSAL, {}, {CONTEXT: "vtranse", EFFECT: "TE"}),
}
MODELS = REGISTERED | VARIANTS | OTHER_SETTINGS


def trial_of(model, protocol):
    name, options, settings = MODELS[model]
    return HeadHarness(name, Protocol(protocol), options, settings)


@pytest.mark.parametrize(
    ("model", "protocol"),
    [*product(REGISTERED | VARIANTS, Protocol), *product(OTHER_SETTINGS, ["sgcls"])],
)
def test_contract(model, protocol):
    trial = trial_of(model, protocol)
    for check in heads.CHECKS:
        if check is not heads.overfits or model not in OTHER_SETTINGS:
            heads.run_check(check, trial)


@pytest.mark.parametrize("model", REGISTERED | VARIANTS)
def test_every_axis_of_classes_has_names(model):
    assert heads.unnamed_tensors(trial_of(model, "sgcls")) == []


@pytest.mark.parametrize("model", REGISTERED | VARIANTS)
def test_waits_do_not_grow_with_the_objects(model):
    trial, counted = trial_of(model, "sgcls"), []
    network = trial.model()
    for batch in (trial.batch([3, 2]), trial.batch([30, 9])):
        with Waits() as waits:
            backward(network, batch)
            predict(network, batch)
        counted.append(waits.counts.total())
    assert 0 < counted[1] <= counted[0]


@pytest.mark.parametrize("protocol", ["sgcls", "sgdet"])
def test_the_originals_vctree_depends_on_the_order_of_boxes(protocol):
    trial = HeadHarness("VCTreePredictor", Protocol(protocol), {"as_original": True})
    with pytest.raises(AssertionError, match="Shuffling the boxes"):
        heads.run_check(heads.is_blind_to_truth_and_order, trial)


@dataclass(frozen=True, eq=False)
class Nodes(Encoding):
    rows: torch.Tensor


class Sound(RelationHead):
    features = Feature.APPEARANCE

    def __init__(self, setup, options):
        super().__init__(setup, options)
        self.embed = nn.Linear(setup.feature_dim + setup.vocabulary.num_classes, 32)
        self.classify = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 51))

    def encode(self, objects, appearance):
        shares = objects.class_shares(self.setup.vocabulary.num_classes)
        return Nodes(None, self.change(self.embed(torch.cat([appearance, shares], 1)), objects))

    def forward(self, objects, encoding, pairs):
        return PairScores(self.classify(encoding.rows[pairs.rows].flatten(1)))

    def change(self, rows, objects):
        return rows


class FailsOnNothing(Sound):
    def change(self, rows, objects):
        return rows + 0 * rows.max()


class HoldsFifty(Sound):
    def change(self, rows, objects):
        return rows + torch.zeros(50, 1)[: len(rows)]


class Unused(Sound):
    def __init__(self, setup, options):
        super().__init__(setup, options)
        self.spare = nn.Linear(2, 2)


class SkipsEmpty(Sound):
    def change(self, rows, objects):
        return rows if len(rows) else rows.detach()


class Forgetful(Sound):
    def __init__(self, setup, options):
        super().__init__(setup, options)
        self.offset = torch.randn(32)

    def change(self, rows, objects):
        return rows + self.offset


class MixesImages(Sound):
    def change(self, rows, objects):
        return rows + rows.sum(0)


class MixesPairs(Sound):
    def forward(self, objects, encoding, pairs):
        scores = super().forward(objects, encoding, pairs)
        own_image = objects.images[pairs.rows[:, :1]] == objects.images[pairs.rows[:, 0]]
        return replace(scores, logits=scores.logits + own_image.float() @ scores.logits / 10)


class ReadsOrder(Sound):
    def change(self, rows, objects):
        return rows + torch.cat([torch.arange(count) for count in objects.counts])[:, None]


class Float32Only(Sound):
    def change(self, rows, objects):
        return torch.zeros(rows.shape).index_add(0, torch.arange(len(rows)), rows)


class CannotLearn(Sound):
    def change(self, rows, objects):
        return 0 * rows


@pytest.fixture
def register(monkeypatch):
    def add(head):
        monkeypatch.setitem(HEADS._entries, head.__name__, head)
        return head.__name__

    return add


def test_a_sound_head_passes_and_the_callers_generator_is_left_alone(register):
    before = torch.get_rng_state()
    with pytest.warns(UserWarning, match=r"classify.2.bias, classify.2.weight, embed.weight have"):
        check_head(register(Sound))
    assert torch.equal(before, torch.get_rng_state())


def test_a_wrong_name_is_not_blamed_on_a_head():
    with pytest.raises(ConfigError, match="no relation head named 'Motif'"):
        check_head("Motif")


@pytest.mark.parametrize(
    ("head", "complaint"),
    [
        (FailsOnNothing, "0, 1 or 80 objects"),
        (HoldsFifty, "0, 1 or 80 objects"),
        (Unused, "`head.spare.weight` has none"),
        (SkipsEmpty, r"With \[0\] objects"),
        (Forgetful, "Saving and loading moved"),
        (MixesImages, "An image by itself moved"),
        (MixesPairs, "4 pairs at a time moved"),
        (ReadsOrder, "Shuffling the boxes moved"),
        (Float32Only, "under autocast"),
        (CannotLearn, "answers wrong"),
    ],
)
def test_a_broken_head_is_caught(head, complaint, register):
    with pytest.raises(AssertionError, match=complaint) as caught:
        check_head(register(head))
    assert str(caught.value).startswith(f"{head.__name__} in predcls: ")
