"""`sgg.search`, its index, and `sgg search`."""

import itertools
import json
import random
from dataclasses import replace

import numpy as np
import pytest

import sgg
from sgg.cli.main import main
from sgg.query import index as indexing
from sgg.query.parser import Query, QueryObject, QueryRelation, parse
from sgg.query.ranking import _best_first, ranked, scores
from tests import manual


def graph(image_id, labels, *relations, **columns):
    """Return a graph from "red:hat man" and relations such as (1, "wearing", 0, 0.9)."""
    objects = [entry.replace("_", " ").split(":") for entry in labels.split()]
    return sgg.SceneGraph(
        id=image_id,
        labels=[entry[-1] for entry in objects],
        attributes=[entry[:-1] for entry in objects],
        boxes=[[0, 0, 9, 9]] * len(objects),
        pairs=[(r[0], r[2]) for r in relations],
        predicates=[r[1] for r in relations],
        relation_scores=[(*r, 1)[3] for r in relations],
        **columns,
    )


GRAPHS = [
    graph("weak", "man horse", (0, "riding", 1, 0.2)),
    graph("strong", "horse man", (1, "riding", 0, 0.9)),
    graph("on", "man horse", (0, "sitting on", 1)),
    graph("apart", "man horse"),
    graph("cyclist", "woman red:bicycle", (0, "rides", 1)),
    graph("one", "man hat racket", (0, "wearing", 1, 0.5), (0, "holding", 2, 0.5)),
    graph("two", "man man hat racket", (0, "wearing", 2), (1, "holding", 3)),
    graph("hats", "boy red:hat blue:hat", (0, "wearing", 2)),
    graph("cat", "tail cat tennis_ball", (0, "of", 1), (2, "pushed by", 1), (1, "near", 1)),
]


@pytest.fixture(scope="module")
def index():
    return sgg.open_index(GRAPHS)


def ids(hits):
    return [hit["id"] for hit in hits]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("a man riding a horse", "strong weak"),
        ("a horse ridden by a man", "strong weak"),
        ("a horse riding a man", ""),
        ("a person on a bike", ""),
        ("a person riding a red bike", "cyclist"),
        ("a person riding a blue bike", ""),
        ("a man riding a bike", ""),
        ("a man wearing a hat and holding a racket", "one"),
        ("a man wearing a hat and another man holding a racket", "two"),
        ("two men", "two"),
        ("a man and a man", "two"),
        ("two men wearing hats", ""),
        ("a boy wearing a blue hat", "hats"),
        ("a boy wearing a red hat", ""),
        ("the cat's tail", "cat"),
        ("an animal pushing a tennis ball", "cat"),
        ("a cat near a cat", ""),
        ("a woman riding something red", "cyclist"),
        ("wearing a hat", "two hats one"),
        ("a unicorn", ""),
    ],
)
def test_exact_hits(index, query, expected):
    assert ids(sgg.search(index, query, exact=True)) == expected.split()
    assert [hit["id"] for hit in sgg.search(index, query) if hit["exact"]] == expected.split()


def test_close_relations_come_before_mere_objects(index):
    hits = sgg.search(index, "a man riding a horse", top=4)
    assert ids(hits) == ["strong", "weak", "on", "apart"]
    assert [hit["score"] for hit in hits[:2]] == pytest.approx([0.95, 0.6])
    assert 0.5 > hits[2]["score"] > hits[3]["score"] > 0
    edge = {"subject": 1, "predicate": "riding", "object": 0, "relation": 0}
    assert hits[0]["matches"] == [{"text": "man#2 riding horse#1", "score": 0.9, **edge}]
    assert [match["text"] for match in hits[3]["matches"]] == ["man#1", "horse#2"]
    assert sgg.search(index, "a cat pushing a ball")[0]["matches"][0]["relation"] == 1


def test_the_opposite_is_no_hit_at_all(index):
    assert not {"strong", "weak"} & {*ids(sgg.search(index, "a horse riding a man"))}


def test_a_score_of_zero_still_matches():
    (hit,) = sgg.search([graph("a", "man horse", (0, "riding", 1, 0))], "man riding horse")
    assert (hit["exact"], hit["score"]) == (True, 0.5)


def test_no_graphs_and_bad_arguments(index):
    assert sgg.search([], "a man") == sgg.search([sgg.SceneGraph.empty("a")], "a man") == []
    with pytest.raises(sgg.SggError, match="top is -1"):
        sgg.search(index, "a man", top=-1)


def brute_force(each, query):
    """Return the best mean score over all ways to give the query's objects to the graph's."""
    edges = [*zip(each.pairs.tolist(), each.predicates, each.triplet_scores(), strict=True)]
    totals = [-np.inf]
    for rows in itertools.permutations(range(len(each.labels)), len(query.objects)):
        if [*each.labels[[*rows]]] == [wanted.label for wanted in query.objects]:
            best = (
                max([-np.inf] + [v for *edge, v in edges if edge == [[rows[s], rows[o]], name]])
                for s, name, o in query.relations
            )
            totals.append(sum(best))
    return max(totals) / len(query.relations)


def test_the_ranking_is_that_of_a_brute_force_search(monkeypatch):
    monkeypatch.setattr(indexing, "MAX_BUFFERED_POSTINGS", 200)
    draw, labels, predicates = random.Random(0), ["cup", "box"], ["on", "behind"]

    def relation():
        subject, target = draw.sample(range(4), 2)
        return subject, draw.choice(predicates), target, draw.choice([1, draw.random()])

    graphs = [
        graph(str(n), " ".join(draw.choices(labels, k=4)), *(relation() for _ in range(8)))
        for n in range(150)
    ]
    index = sgg.open_index(graphs)
    for ends in ([(0, 1)], [(0, 1), (0, 2)], [(0, 1), (1, 2)], [(0, 1), (1, 2), (2, 0)]):
        query = Query(
            [QueryObject(draw.choice(labels)) for _ in range(np.max(ends) + 1)],
            [QueryRelation(s, draw.choice(predicates), o) for s, o in ends],
        )
        expected = {n: (1 + brute_force(each, query)) / 2 for n, each in enumerate(graphs)}
        hits = list(ranked(index, index.names.pattern(query)))
        found = {hit.number: hit.score for hit in hits if hit.exact}
        assert found and found == pytest.approx({n: v for n, v in expected.items() if v > 0})
        values = scores(index, query)
        assert [hit.score for hit in hits] == sorted(values[values > 0], reverse=True)


@pytest.mark.parametrize("levels", [2, 40, 10**6])
def test_lazy_sorting_is_a_stable_sort(levels):
    values = np.random.default_rng(0).integers(0, levels, 9000).astype(np.float32)
    assert [*_best_first(values)] == [*np.argsort(-values, kind="stable")[: (values > 0).sum()]]


def test_a_crowd_of_look_alikes_ends():
    crowd = graph("a", "man " * 30, object_scores=np.linspace(0.1, 1, 30))
    assert sgg.search([crowd], " and ".join(["a man"] * 15))[0]["exact"]
    assert not sgg.search(
        [crowd.select_objects(slice(14))], " and ".join(["a man"] * 15), exact=True
    )


def clip(name, holding):
    return [
        graph(f"{name}/{n}", "man cup", *[(0, "holding", 1, 0.5 + n / 100)] * (mark == "x"))
        for n, mark in enumerate(holding)
    ]


@pytest.fixture
def frames():
    return [
        replace(each, video=name, frame=5 * n, time=n / 2)
        for name, holding in (("a.mp4", ".xxx.xx..x"), ("b.mp4", "xx"))
        for n, each in enumerate(clip(name, holding))
    ]


def spans(hits):
    return [(hit["video"], hit["start"], hit["end"]) for hit in hits]


def test_a_videos_hits_are_time_spans(frames):
    expected = [("a.mp4", 4.5, 4.5), ("a.mp4", 2.5, 3), ("a.mp4", 0.5, 1.5), ("b.mp4", 0, 0.5)]
    for graphs in (frames, frames[::-1]):
        hits = sgg.search(graphs, "a man holding a cup", exact=True)
        assert spans(hits) == expected
    assert (hits[2]["id"], hits[2]["first_frame"], hits[2]["last_frame"]) == ("a.mp4/3", 5, 15)
    joined = sgg.search(frames, "a man holding a cup", gap=1)
    assert spans(joined[:3]) == [expected[0], ("a.mp4", 0.5, 3), expected[3]]
    assert spans(joined[3:]) == [("a.mp4", 0, 0), ("a.mp4", 3.5, 4)]


def test_spans_are_printed_in_seconds_or_else_in_frames(frames, tmp_path, capsys):
    untimed = [replace(each, time=None) for each in frames[-2:]]
    sgg.write(path := tmp_path / "g.jsonl", [*frames[:-2], *untimed, graph("photo", "man")])
    assert main(["search", str(path), "a man holding a cup"]) == 0
    out = capsys.readouterr().out
    assert "a.mp4 0.50 to 1.50 s" in out and "b.mp4 frames 0 to 5" in out and "photo" in out


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A graph file that counts as large."""
    monkeypatch.setattr(indexing, "MIN_BYTES", 0)
    monkeypatch.setenv("SGG_CACHE_DIR", str(tmp_path / "cache"))
    sgg.write(tmp_path / "g.jsonl", GRAPHS)
    return tmp_path / "g.jsonl"


def test_an_index_is_kept_until_its_file_changes(stored, tmp_path, index):
    query = "a person riding a horse"
    assert sgg.search(stored, query) == sgg.search(index, query)
    (file,) = tmp_path.glob("cache/search/*")
    made = file.stat().st_mtime_ns
    assert sgg.search(str(stored), query) == sgg.search(index, query)
    assert file.stat().st_mtime_ns == made
    stored.write_text(stored.read_text().replace("strong", "STRONG"))
    assert sgg.search(stored, query)[0]["id"] == "STRONG"
    assert [*tmp_path.glob("cache/search/*")] == [file]


@pytest.mark.parametrize("kept", [0, 100, 40_000])
def test_a_cut_index_is_made_again(stored, tmp_path, kept):
    expected = sgg.search(stored, "a man")
    (file,) = tmp_path.glob("cache/search/*")
    file.write_bytes(file.read_bytes()[:kept])
    assert sgg.search(stored, "a man") == expected


def test_a_cache_that_cannot_be_written_costs_a_warning(stored, monkeypatch, caplog):
    monkeypatch.setenv("SGG_CACHE_DIR", str(stored / "cache"))
    assert ids(sgg.search(stored, "a cat")) == ["cat"]
    assert "SGG_CACHE_DIR" in caplog.text


def test_a_malformed_file_leaves_no_index(stored, tmp_path):
    stored.write_text(stored.read_text() + '{"id": "cut", "objects": [')
    with pytest.raises(sgg.SggError, match="line 10"):
        sgg.search(stored, "a man")
    assert not [*tmp_path.glob("cache/search/*")]


def test_the_index_gives_back_whole_graphs(index):
    assert [index.graph(n).to_dict() for n in range(len(index))] == [g.to_dict() for g in GRAPHS]


def test_the_command(stored, capsys, index):
    assert main(["search", str(stored), "men", "ride", "horses", "--top", "1"]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines() == [
        "Understood as: man#1 -[ride]-> horse#2",
        "0.95  exact    strong  man#2 riding horse#1",
    ]
    assert "Raise --top" in err
    assert main(["search", str(stored), "a man riding a hrose", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out) == sgg.search(index, "a man riding a hrose")
    assert "Understood as" in err and "Did you mean 'horse'?" in err
    assert main(["search", str(stored), "qwer asdf"]) == 0
    assert "Write something like" in capsys.readouterr().err
    assert main(["search", str(stored), "a man without a hat"]) == 2
    assert "Write something like" in capsys.readouterr().err


def test_the_hits_are_drawn(tmp_path, capsys):
    data = manual.write_scenes(tmp_path / "g.jsonl", range(3))
    query = " ".join(next(iter(sgg.read(data))).triplets()[0])
    assert len(parse(query, sgg.open_index(data).tagger).relations) == 1
    arguments = ["--top", "1", "--json", "--draw", str(tmp_path / "out")]
    assert main(["search", str(data), query, *arguments]) == 0
    (hit,) = json.loads(capsys.readouterr().out)
    assert hit["exact"] and (tmp_path / "out/index.html").exists()
    assert [path.name.split(".")[0] for path in tmp_path.glob("out/*.png")] == [
        hit["id"].split(".")[0]
    ]
