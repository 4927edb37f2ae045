import pytest
import torch

from sgg.models.relation import predicate_map
from sgg.models.relation.predicate_map import PredicateMap
from sgg.query.predicates import is_verb

TRAINED = ("behind", "covered by", "covering", "holding", "looking at", "near", "on", "on top of")
TRAINED += ("at", "riding", "sitting on", "wearing")


@pytest.fixture
def no_text_model(monkeypatch):
    monkeypatch.setattr(predicate_map, "encode_names", lambda *_: pytest.fail("it was loaded"))


def sources(wanted):
    """Return the trained predicates that each wanted one takes in full."""
    weights = PredicateMap(TRAINED, wanted).weights
    return {
        w: {TRAINED[k] for k in (weights[:, u] == 1).nonzero()[:, 0]} for u, w in enumerate(wanted)
    }


def test_the_trained_predicates_map_to_themselves(no_text_model):
    probabilities = torch.rand(5, len(TRAINED) + 1).softmax(1)
    mapping = PredicateMap(TRAINED, TRAINED)
    torch.testing.assert_close(mapping(probabilities), probabilities)
    assert not mapping.by_meaning


@pytest.mark.parametrize(
    ("wording", "trained"),
    [
        ("ride", "riding"),
        ("Rides", "riding"),
        ("is wearing", "wearing"),
        ("sit_on", "sitting on"),
        ("cover", "covering"),
        ("on the top of", "on top of"),
    ],
)
def test_another_form_is_the_same_predicate(no_text_model, wording, trained):
    others = [name for name in TRAINED if name != trained]
    assert sources([wording, *others])[wording] == {trained}
    assert not PredicateMap(TRAINED, [wording]).by_meaning


def test_synonyms_combine_and_are_reported(no_text_model):
    mapping = PredicateMap(TRAINED, ["seated upon", "dressed in", "close to", "holding"])
    assert mapping.by_meaning == {
        "seated upon": "sitting on",
        "dressed in": "wearing",
        "close to": "near",
    }


def test_a_narrower_predicate_counts_for_the_broader_one_and_not_the_reverse(no_text_model):
    assert sources(["on"])["on"] == {"on", "on top of", "sitting on"}
    assert sources(["sitting on"])["sitting on"] == {"sitting on"}
    assert sources(["at"])["at"] == {"at"}


def test_what_is_not_wanted_becomes_no_relation(no_text_model):
    probabilities = torch.zeros(1, len(TRAINED) + 1)
    probabilities[0, [0, 1 + TRAINED.index("behind"), 1 + TRAINED.index("riding")]] = 1 / 3
    assert PredicateMap(TRAINED, ["ride"])(probabilities)[0].tolist() == pytest.approx(
        [2 / 3, 1 / 3]
    )


def test_an_unlisted_wording_takes_the_nearest_meaning_and_scores_less():
    mapping = PredicateMap(TRAINED, ["horseback riding", "wearing"])
    assert mapping.by_meaning == {"horseback riding": "riding"}
    assert 0.1 < mapping.weights[TRAINED.index("riding"), 0] < 1


def test_verbs_are_told_from_prepositions():
    assert all(map(is_verb, ["riding", "sit on", "is holding", "parked next to"]))
    assert not any(map(is_verb, ["on", "next to", "is in front of", "Beneath", "part of", "has"]))
