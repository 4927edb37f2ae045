"""An export predicts what the torch model does, from the objects onward."""

from dataclasses import dataclass

import pytest
import torch

from sgg.config.schema import HEAD
from sgg.debias.logit_adjustment import LogitAdjustment
from sgg.export import api
from sgg.export.onnx_graphs import exportable_protocols
from sgg.models.features.frequency import FrequencyBias
from sgg.models.relation.debias import DebiasSetup
from sgg.models.relation.head import HEADS, Encoding, Feature, PairScores, RelationHead
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol
from sgg.testing import check_head, heads
from sgg.testing.export import exported_and_expected
from sgg.testing.harness import VOCABULARY, HeadHarness, backward

CAUSAL = "CausalAnalysisPredictor"
EFFECT, CONTEXT = f"{HEAD}.CAUSAL.EFFECT_TYPE", f"{HEAD}.CAUSAL.CONTEXT_LAYER"
ATTRIBUTES = {"MODEL.ATTRIBUTE_ON": True}
# An export takes 10 seconds, so each head is tried in one protocol.
MODELS = {
    "imp": ("IMPPredictor", "sgdet", {"hidden_dim": 16}, {}),
    "label geometry": ("LabelGeometryPredictor", "predcls", {"hidden_dim": 16}, {}),
    "penet": ("PENetPredictor", "sgdet", {}, {}),
    "react": ("REACTPredictor", "predcls", {}, {}),
    "transformer": ("TransformerPredictor", "sgdet", {}, {}),
    "motifs with given attributes": ("MotifPredictor", "predcls", {}, ATTRIBUTES),
}


@pytest.fixture
def register(monkeypatch):
    def add(head):
        monkeypatch.setitem(HEADS._entries, head.__name__, head)
        return head.__name__

    return add


def test_every_head_but_vctree_is_exportable_and_tried():
    shipped = {name for name in HEADS if HEADS[name].__module__.startswith("sgg.models.")}
    tried = {name for name, *_ in MODELS.values()} | {"FrequencyPredictor", CAUSAL}  # these below
    assert tried == shipped - {"VCTreePredictor"}
    assert {name for name in shipped if not HEADS[name].exportable} == {"VCTreePredictor"}


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_a_head_gives_torchs_scores(model):
    name, protocol, options, settings = MODELS[model]
    heads.run_check(heads.exports, HeadHarness(name, Protocol(protocol), options, settings))


def make_sparse(model):
    (bias,) = (module for module in model.modules() if isinstance(module, FrequencyBias))
    listed = torch.tensor([0, 7, 8, 13, 15, 22, 23, 29, 35])
    rows = 2 * VOCABULARY.num_classes + len(listed)
    bias._fill(torch.randn(rows, VOCABULARY.num_predicates), listed)


def compare(model, batches):
    """Yield torch's predictions, once the export has given the same triplets in the same order."""
    for found, expected in exported_and_expected(model, batches):
        assert found.pairs.tolist() == expected.pairs.tolist()
        assert (found.choices is None) == (expected.choices is None)
        assert found.choices is None or found.choices.tolist() == expected.choices.tolist()
        torch.testing.assert_close(found.probabilities, expected.probabilities, atol=1e-4, rtol=0)
        yield expected


def test_a_sparse_table_debiasing_other_predicates_and_relation_nms():
    settings = {"TEST.RELATION.NMS": 0.05}
    harness = HeadHarness("FrequencyPredictor", Protocol.PREDCLS, {}, settings)
    model = harness.model()
    make_sparse(model)
    counts = DebiasSetup(VOCABULARY, 1000 * torch.rand(VOCABULARY.num_predicates) ** 4)
    model.debiasing.on_top = LogitAdjustment(counts, LogitAdjustment.Options())
    model.use_predicates(VOCABULARY.predicates[3:6])
    # Pairs with the same labels tie, and the last batch needs several chunks.
    *_, crowded = compare(model, [harness.batch([count]) for count in (0, 1, 2, 7, 40)])
    assert crowded.probabilities.shape == (40 * 39, 4)
    assert set(crowded.choices.tolist()) == {0, 1, 2, 3}


@pytest.mark.slow
def test_a_gated_total_effect_averages_a_sparse_table():
    options = {"fusion": "gate", "separate_layout": True}
    harness = HeadHarness(CAUSAL, Protocol.SGDET, options, {EFFECT: "TE"})
    model = harness.model()
    backward(model, harness.batch([5, 4]))
    make_sparse(model)
    *_, last = compare(model, [harness.batch([count]) for count in (0, 1, 4)])
    assert len(last.pairs) == 12


@pytest.mark.slow
def test_vtranse_ranks_by_its_own_labels():
    harness = HeadHarness(CAUSAL, Protocol.PREDCLS, {}, {CONTEXT: "vtranse", EFFECT: "TE"})
    model = harness.model()
    backward(model, harness.batch([5, 4]))
    *_, last = compare(model, [harness.batch([count]) for count in (0, 1, 4)])
    assert last.choices is not None


@pytest.mark.parametrize(
    ("name", "settings"), [("VCTreePredictor", {}), (CAUSAL, {CONTEXT: "vctree"})]
)
def test_vctree_is_refused_by_name(name, settings):
    model = HeadHarness(name, Protocol.PREDCLS, {}, settings).model()
    with pytest.raises(ConfigError, match=f"{name} cannot be exported, because its VCTree"):
        exportable_protocols(model, list(Protocol))


@dataclass(frozen=True, eq=False)
class Shares(Encoding):
    rows: torch.Tensor


class Undeclared(RelationHead):
    features = Feature.NONE

    def encode(self, objects, appearance):
        return Shares(None, objects.class_shares(VOCABULARY.num_predicates))

    def forward(self, objects, encoding, pairs):
        return PairScores(self.change(encoding.rows[pairs.rows[:, 0]]))

    def change(self, logits):
        return logits


class CountsInPython(Undeclared):
    exportable = True

    def change(self, logits):
        return logits + torch.zeros(len(logits), 1)


class DiffersWhenExported(Undeclared):
    exportable = True

    def change(self, logits):
        return 2 * logits if torch.compiler.is_exporting() else logits


class Inherits(CountsInPython):
    pass


@pytest.mark.parametrize("head", [Undeclared, Inherits])
def test_a_plug_in_must_declare_itself(head, register):
    model = HeadHarness(register(head), Protocol.PREDCLS).model()
    with pytest.raises(ConfigError, match=rf"{head.__name__} does not declare.*exportable = True"):
        exportable_protocols(model, list(Protocol))


@pytest.mark.parametrize(
    ("head", "complaint"),
    [
        (CountsInPython, r"test_heads.py:\d+, `return logits \+ torch.zeros\(len"),
        (DiffersWhenExported, "With 5 objects, exporting moved a predicate's probability"),
    ],
)
def test_the_contract_check_catches_a_false_declaration(head, complaint, register, monkeypatch):
    monkeypatch.setattr(heads, "CHECKS", ())
    with pytest.raises(AssertionError, match=complaint):
        check_head(register(head))


def test_the_contract_check_names_a_missing_extra(register, monkeypatch):
    monkeypatch.setattr(heads, "CHECKS", ())
    monkeypatch.setattr(api, "find_spec", lambda name: name != "onnxscript")
    with pytest.warns(UserWarning, match=r"not checked.*needs onnxscript.*\[export\]"):
        check_head(register(CountsInPython))
