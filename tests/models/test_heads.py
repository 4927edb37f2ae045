"""What is particular to MOTIFS, its attributes, IMP and VTransE."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from sgg.config.build.model import validate_config
from sgg.engine.solver import build_optimizer
from sgg.models.contexts.sequences import Sequences
from sgg.models.heads.motifs import attribute_loss
from sgg.models.outputs import Objects
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol
from sgg.testing.harness import VOCABULARY, HeadHarness, backward, predict
from tests import tiny
from tests.tiny import HEAD

IMP = HeadHarness("IMPPredictor", Protocol.SGCLS, {"hidden_dim": 8})


def with_attributes(protocol):
    return HeadHarness("MotifPredictor", protocol, settings={"MODEL.ATTRIBUTE_ON": True})


def test_boxes_with_one_centre_go_by_their_corners_or_by_their_input_order():
    boxes = torch.tensor([[0.0, 9, 4, 12], [1, 0, 3, 5], [7, 0, 9, 5], [1, 6, 3, 8], [1, 0, 3, 5]])
    objects, rows = Objects(boxes, (4, 1), ((20, 20),) * 2), torch.arange(5)
    assert Sequences(objects).pad(rows)[:, 0].tolist() == [2, 1, 3, 0]
    assert Sequences(objects, input_order=True).pad(rows)[:, 0].tolist() == [2, 0, 1, 3]


def test_imp_exports_the_features_that_its_scores_were_read_from():
    model, batch = IMP.model().eval(), IMP.batch([4, 3])
    scenes = model.encode_objects(batch, Protocol.SGCLS)
    found = model.predict_relations(scenes)[1]
    _, features = model.pair_outputs(scenes, found.pairs[:2] + 4)
    torch.testing.assert_close(
        model.head.classify_edges(features).softmax(1), found.probabilities[:2]
    )


def test_imp_trains_its_extractors_at_a_tenth_of_the_rate():
    model = IMP.model()
    groups = build_optimizer(model, IMP.config.SOLVER, model.lr_factor).param_groups
    rates = {tensor: group["lr_factor"] for group in groups for tensor in group["params"]}
    slow = {n.rpartition(".")[0] for n, t in model.named_parameters() if rates.get(t) == 0.1}
    layers = {f"{owner}_features.mlp.fc{n}" for owner in ("object", "union") for n in (6, 7)}
    assert slow == layers | {"union_features.reduce"}


def test_vtranse_keeps_given_labels_and_ranks_by_its_own_guesses_at_them():
    trial = HeadHarness("CausalAnalysisPredictor", Protocol.PREDCLS, {"context": "vtranse"})
    model, batch = trial.model(), trial.batch([6])
    assert backward(model, batch)["loss_refine_obj"] > 0
    (found,) = predict(model, batch)
    graph = found.to_graph("a", VOCABULARY, top=5)

    assert torch.equal(found.labels, batch.annotations[0].labels) and (found.scores == 1).all()
    own = (
        model.encode_objects(batch, trial.protocol).encoding.object_logits.softmax(1)[:, 1:].amax(1)
    )
    best = found.probabilities[:, 1:].amax(1)
    assert ((best * own[found.pairs].prod(1)).diff() <= 0).all() and (best.diff() > 0).any()
    assert graph.ranks[:5].tolist() == [0, 1, 2, 3, 4] and (graph.ranks[5:] == -1).all()
    assert graph.pairs[:5].tolist() == found.pairs[:5].tolist()
    unconstrained = found.probabilities[:, 1:].flatten().topk(5).values.tolist()
    assert sorted(graph.relation_scores, reverse=True)[:5] == unconstrained


def test_the_attribute_loss_is_the_mean_over_all_samples_of_negatives():
    logits = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    targets = torch.tensor([[0.0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1]])
    errors = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    kept = errors[[0, 2]]
    present, absent = kept[targets[[0, 2]] == 1], kept[targets[[0, 2]] == 0]
    samples = [(present.sum() + sum(drawn)) / 5 for drawn in itertools.combinations(absent, 3)]

    assert attribute_loss(logits, targets, 1.7) == pytest.approx(sum(samples) / len(samples))
    assert attribute_loss(logits, targets, 99) == pytest.approx(kept.mean())
    assert attribute_loss(logits, targets, None) == pytest.approx(kept.mean() * 4 / 20)
    assert attribute_loss(logits, 0 * targets, 3) == pytest.approx(F.softplus(logits[0]).mean())


def test_attributes_are_learnt_and_reach_the_graph():
    trial = with_attributes(Protocol.SGCLS)
    model, batch = trial.model(), trial.batch([4])
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        backward(model, batch)
        optimizer.step()
    graph = predict(model, batch)[0].to_graph("a", VOCABULARY, top=1)
    assert graph.attributes == tuple((f"attribute {n}",) for n in (0, 1, 2, 0))


def test_given_attributes_are_read_and_come_back_as_they_are():
    trial = with_attributes(Protocol.PREDCLS)
    model, batch = trial.model(), trial.batch([4])
    (truth,) = batch.annotations
    bare = replace(batch, annotations=(replace(truth, attributes=0 * truth.attributes),))
    found, without = predict(model, batch)[0], predict(model, bare)[0]
    assert torch.equal(found.attributes, truth.attributes)
    assert not torch.allclose(found.probabilities, without.probabilities)


@pytest.mark.parametrize("as_original", [False, True])
def test_only_the_new_decoder_hears_the_previous_objects_attributes(as_original):
    trial = with_attributes(Protocol.SGCLS)
    model, batch = trial.model(), trial.batch([4])
    decoder = model.head.context.decoder
    decoder.as_original.load_state_dict({"flag": torch.tensor(int(as_original))})
    before = predict(model, batch)[0].scores
    decoder.describe.bias.data[1] += 9
    assert torch.equal(before, predict(model, batch)[0].scores) == as_original


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"PREDICTOR": "IMPPredictor", "PREDICT_USE_VISION": False}, "needs that branch"),
        ({"PREDICTOR": "PENetPredictor", "PREDICT_USE_VISION": False}, "needs that branch"),
        ({"PREDICTOR": "VCTreePredictor", "CAUSAL.EFFECT_TYPE": "TDE"}, "does not support"),
        ({"PREDICTOR": "TransformerPredictor", "OPTIONS.key_dim": 0}, "key_dim"),
        ({"OPTIONS.as_original": True}, "is for the context vctree"),
    ],
)
def test_settings_that_a_head_cannot_honour_are_refused(settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        validate_config(tiny.config({f"{HEAD}.{key}": value for key, value in settings.items()}))
