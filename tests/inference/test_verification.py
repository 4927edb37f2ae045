from dataclasses import replace

import numpy as np
import pytest

import sgg
from sgg.inference.verification import Verifier
from tests.inference.stand_ins import content
from tests.inference.test_open_vocab import PHOTO
from tests.inference.test_starter import FRAME, RIDER


@pytest.fixture
def looked_at(monkeypatch):
    """SigLIP's stand-in sees only feeding, and lists the pairs that it is shown."""
    pairs = []

    def logits(self, graph, pair, verbs, photo):
        pairs.append(tuple(graph.labels[pair]))
        return np.array([20.0 * (verb == "feeding") for verb in verbs], np.float32)

    monkeypatch.setattr(Verifier, "__init__", lambda self, _, k: setattr(self, "budget", k))
    monkeypatch.setattr(Verifier, "logits", logits)
    return pairs


def verified(probabilities, budget=9):
    graph = sgg.load().predict(FRAME, RIDER, ["man", "horse"])
    predicates = ("on", "riding", "feeding")
    probabilities = np.array(probabilities, np.float32)
    best = np.array(predicates, object)[probabilities.argmax(1)]
    graph = replace(graph, predicates=best, relation_scores=probabilities.max(1))
    return Verifier(None, budget)(graph, np.arange(2), probabilities, predicates, FRAME)


def test_the_photo_moves_probability_among_the_verbs_alone(looked_at):
    graph = verified([[0.2, 0.3, 0.1], [0.6, 0.2, 0.1]])
    assert graph.predicates.tolist() == ["feeding", "on"] and len(looked_at) == 1
    assert graph.relation_scores.tolist() == pytest.approx([0.4, 0.6], abs=1e-3)


def test_the_budget_goes_to_the_most_doubtful_pair(looked_at):
    graph = verified([[0, 0.8, 0.1], [0, 0.4, 0.3]], budget=1)
    assert graph.predicates.tolist() == ["riding", "feeding"] and len(looked_at) == 1


def test_a_verb_beyond_doubt_costs_nothing(looked_at):
    assert verified([[0, 0.9, 0.001]] * 2).predicates.tolist() == ["riding"] * 2 and not looked_at


def test_a_photo_gets_no_more_than_its_budget(looked_at):
    model = sgg.load(predicates=["riding", "feeding", "watching"], verify=True, verify_budget=2)
    model.predict(FRAME, RIDER * 3, ["man", "horse"] * 3)
    assert len(looked_at) == 2
    lone = (FRAME, RIDER[:1], ["man"])
    assert content(model.predict(*lone)) == content(sgg.load().predict(*lone))


@pytest.mark.slow
def test_siglip_sees_what_is_done():
    model = sgg.load(verify=True)
    graph = model.predict(PHOTO, [[0, 20, 511, 599], [150, 20, 370, 170]], ["woman", "hat"])
    verbs = ["throwing", "wearing", "eating"]
    photo = sgg.io.images.open_photo(PHOTO)
    assert model.pipeline.verifier.logits(graph, np.array([0, 1]), verbs, photo).argmax() == 1
    assert graph.triplets(1) == [("woman", "wearing", "hat")]
