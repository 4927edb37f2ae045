"""Sentences, and the graphs that they are read as."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgg.query.parser import parse
from sgg.query.tagger import Tagger
from sgg.query.words import attribute_key, label_key, label_keys, predicate_key, singular
from sgg.structures.errors import ConfigError


def read(text, tagger=None, **options):
    return str(parse(text, tagger, **options)).replace(" -[", " ").replace("]-> ", " ")


@pytest.mark.parametrize(
    "text",
    [
        "man riding horse",
        "A man is riding a horse.",
        "men ride horses",
        "(man, riding, horse)",
        "'man -> riding -> horse'",
        "man ride horse",
        "the man rode the horse",
        "a man has been riding a horse",
        "a man has ridden a horse",
        "a man will ride a horse",
        "there is a man who rides a horse",
        "show me photos of a man riding a horse",
        "a man is about to ride a horse",
        "  MAN   riding_horse!",
    ],
)
def test_wordings_of_one_triplet(text):
    assert read(text) == "man#1 ride horse#2"


@pytest.mark.parametrize(
    ("text", "graph"),
    [
        ("a horse ridden by a man", "man#2 ride horse#1"),
        ("a car parked by a tree", "car#1 park by tree#2"),
        ("a white shirt", "shirt#1 is white"),
        ("the shirt is black and white", "shirt#1 is black; shirt#1 is white"),
        ("a light blue car", "car#1 is light blue"),
        ("a man is standing", "man#1 is standing"),
        ("a smiling man", "man#1 is smiling"),
        ("an orange", "orange#1"),
        ("an orange cat", "cat#1 is orange"),
        ("a dog and a cat", "dog#1; cat#2"),
        ("the cat is black and the dog is white", "cat#1 is black; dog#2 is white"),
        ("a woman holding her phone", "woman#1 hold phone#2"),
        ("a man on a beach with a kite", "man#1 on beach#2; man#1 with kite#3"),
        ("a man wearing a shirt with a logo", "man#1 wear shirt#2; shirt#2 with logo#3"),
        ("two dogs facing each other", "dog#1 face dog#2"),
        ("riding a horse", "something#1 ride horse#2"),
        ("a kite flown by a boy", "boy#2 fly kite#1"),
        ("the dogs' tails", "dog#1 have tail#2"),
        ("a train leaves a station", "train#1 leave station#2"),
        ("two zebras", "2 or more of zebra#1"),
        ("a group of people on a beach", "person#1 on beach#2"),
        ("the tail of a cat", "cat#2 have tail#1"),
        ("a glass of wine", "glass#1 of wine#2"),
        ("a bell on the cow's neck", "cow#2 have neck#3; bell#1 on neck#3"),
        ("a table with a cup on it", "cup#2 on table#1"),
        ("a man with a hat on", "man#1 wear hat#2"),
        ("a stop sign on the side of a road", "stop sign#1 on side of road#2"),
        ("a cat sitting next to a tv stand", "cat#1 sit next to tv stand#2"),
        ("a man skis down a hill", "man#1 ski down hill#2"),
        ("skis on snow", "ski#1 on snow#2"),
        ("a man painting a building", "man#1 paint building#2"),
        ("a man wearing a hat and holding a racket", "man#1 wear hat#2; man#1 hold racket#3"),
        ("a man wears a hat and holds a racket", "man#1 wear hat#2; man#1 hold racket#3"),
        ("a man wearing a hat, holding a racket", "man#1 wear hat#2; man#1 hold racket#3"),
        ("a man wears a hat and he holds a racket", "man#1 wear hat#2; man#1 hold racket#3"),
        ("a man wears a hat and the man holds a cup", "man#1 wear hat#2; man#1 hold cup#3"),
        ("a man wearing a hat and a tie", "man#1 wear hat#2; man#1 wear tie#3"),
        ("a man wearing a hat and a cup on a table", "man#1 wear hat#2; cup#3 on table#4"),
        ("a man and a woman on a bench", "man#1 on bench#3; woman#2 on bench#3"),
        ("a man in a shirt riding a horse", "man#1 in shirt#2; man#1 ride horse#3"),
        ("a dog near a man wearing a hat", "dog#1 near man#2; man#2 wear hat#3"),
        ("a cat on a box that is under a bed", "cat#1 on box#2; box#2 under bed#3"),
        ("the man behind the man", "man#1 behind man#2"),
    ],
)
def test_sentences(text, graph):
    assert read(text) == graph


@pytest.mark.parametrize(
    ("text", "graph"),
    [
        ("a robot welds a drill press", "robot#1 weld drill press#2"),
        ("robot weld drill press", "robot#1 weld drill press#2"),
        ("a corroded on switch", "on switch#1 is corroded"),
        ("a robot takes care of a robot", "robot#1 take care of robot#2"),
        ("a robot is taller than a robot", "robot#1 taller than robot#2"),
        ("a robot abuts a robot", "robot#1 abut robot#2"),
        ("男人 骑 马", "男人#1 骑 马#2"),
    ],
)
def test_the_graphs_own_names_are_known(text, graph):
    labels = ["robot", "drill_press", "On Switch", "男人", "马"]
    predicates = ["welding", "taking care of", "is taller than", "abuts", "骑"]
    assert read(text, Tagger(labels, predicates, ["corroded"])) == graph


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no object"),
        ("is on the", "names no object"),
        ("?!", "names no object"),
        ("a man without a hat", "'without'"),
        ("a man who isn't riding a horse", "isn't"),
        ("a cat or a dog", "'or'"),
        ("a cat and " * 30, "limit of 60 words"),
    ],
)
def test_what_cannot_be_read_gets_an_example(text, cause):
    with pytest.raises(ConfigError, match=f"{cause}.*a man wearing a hat"):
        parse(text)


def test_a_caption_is_read_as_far_as_it_can_be():
    assert read("a man with no hat, riding a horse", strict=False) == "man#1 ride horse#2"
    assert read("a cat or a dog", strict=False) == "cat#1; dog#2"
    assert read("?", strict=False) == ""


WORDS = """a the his her it he man two red is has and , . 's that to on of by riding held skis not 7
    each other"""


@settings(max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(WORDS.split()) | st.text(max_size=3), max_size=9))
def test_any_text_gives_a_well_formed_graph(words):
    query = parse(" ".join(words), strict=False)
    assert all(each.label for each in query.objects)
    for subject, predicate, target in query.relations:
        assert predicate and subject != target and max(subject, target) < len(query.objects)


def test_base_forms():
    forms = (
        "buses boxes knives leaves cookies puppies women people skis shoes tomatoes grass glasses"
    )
    bases = "bus box knife leaf cookie puppy woman person ski shoe tomato grass glasses"
    assert [*map(singular, forms.split())] == bases.split()


def test_keys_join_wordings_and_nothing_else():
    assert label_key("Bikes") == label_key("bicycle") and label_key("t shirt") == label_key(
        "T-shirt"
    )
    assert "person" in label_keys("girls") and "man" not in label_keys("woman")
    assert label_key("dog") not in label_keys("hot dog")
    assert attribute_key("wooden") == attribute_key("wood") != attribute_key("woolen")
    for one, other in [
        ("lying on", "lay upon"),
        ("nudging", "nudges"),
        ("is_left_of", "on the left of"),
    ]:
        assert predicate_key(one) == predicate_key(other)
    assert predicate_key("pulled by") == (predicate_key("pulls")[0], True)
    assert predicate_key("sitting on") != predicate_key("on")
