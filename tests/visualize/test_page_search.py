"""The page's scripts read and match a query as `sgg search` does."""

import random

import pytest

import sgg
from sgg.query.parser import parse
from sgg.query.words import english, phrases
from sgg.structures.errors import ConfigError
from tests.visualize.scenes import scene, write_page

LABELS = "man men woman Girl bike bicycle horse shirt hat traffic_light herd glass 7 男人 __proto__"
PREDICATES = "wearing wears riding riding_on of has on pulled_by to_the_left_of taking_care_of 骑"
ATTRIBUTES = "white grey gray black_and_white light_blue standing wooden corroded"
MORE_LABELS, MORE_PREDICATES = "person animal clothes thing", "is_wearing ridden_by pulls left_of"
WORDINGS = [
    "{l}",
    "two {l}",
    "{a} {l}",
    "the {l} is {a}",
    "{l} {p} {l}",
    "a {a} {l} {p} a {l}",
    "two {l} {p} a {l}",
    "the {l}'s {l}",
    "a {l} and a {l}",
    "a {l} {p} a {l} and {p} a {l}",
    "a {l} {p} a {l} that is {p} the {l}",
    "{l} {p} each other",
]


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    pick = random.Random(0)

    def graph(number):
        labels = pick.choices(phrases(LABELS), k=6)
        ends = [pick.choices(range(6), k=2) for _ in range(20)]
        return scene(
            labels,
            [(s, pick.choice(phrases(PREDICATES)), o) for s, o in ends],
            id=str(number),
            attributes=[pick.sample(phrases(ATTRIBUTES), pick.randrange(3)) for _ in labels],
            relation_scores=[pick.choice([0, 0.25, 0.5, 1]) for _ in ends],
        )

    graphs = [*map(graph, range(40))]
    return sgg.open_index(graphs), write_page(tmp_path_factory.mktemp("gallery"), graphs)


def test_both_read_any_text_alike(collection, open_page):
    index, path = collection
    pick, data = random.Random(0), english()
    lists = [*data["tags"].values(), *data["kinds"].values(), LABELS, PREDICATES, ATTRIBUTES]
    lists += [text for text in data.values() if isinstance(text, str) and "|" not in text]
    lists += [" ".join(data[name]) for name in ("counts", "irregular_nouns", "irregular_verbs")]
    lists += ["a the is and with of on it 's man dog hat"] * 20 + ["İ ΟΔΟΣ e\u0301 𠀀 $& a.b? ’s"]
    words = [*map(phrases, lists)]
    endings = [""] * 12 + ["s", "es", "ing", "ed"]

    def word():
        return pick.choice(pick.choice(words)) + pick.choice(endings)

    def read(text):
        try:
            return str(parse(text, index.tagger))
        except ConfigError:
            return None

    texts = [" ".join(word() for _ in range(pick.randint(1, 12))) for _ in range(1500)]
    expected = [*map(read, texts)]
    assert sum("->" in (text or "") for text in expected) > 250
    with open_page(path) as page:
        script = "texts => texts.map(text => searchGraphs(text, []).reading)"
        for text, theirs, ours in zip(texts, page.evaluate(script, texts), expected, strict=True):
            assert theirs == f"Understood as: {ours}" if ours else "Write some" in theirs, text


def test_both_find_the_same_graphs(collection, open_page):
    index, path = collection
    pick = random.Random(0)
    names = {
        "l": phrases(f"{LABELS} {MORE_LABELS}"),
        "p": phrases(f"{PREDICATES} {MORE_PREDICATES}"),
        "a": phrases(ATTRIBUTES),
    }

    class Picker(dict):
        def __missing__(self, kind):
            return pick.choice(names[kind])

    texts = [wording.format_map(Picker()) for wording in WORDINGS * 40]
    with open_page(path) as page:
        script = "texts => texts.map(t => searchGraphs(t, graphs).hits.map(hit => hit.graph.id))"
        found = page.evaluate(script, texts)
    assert sum(map(bool, found)) > 200
    for text, ids in zip(texts, found, strict=True):
        assert ids == [hit["id"] for hit in sgg.search(index, text, top=None, exact=True)], text
