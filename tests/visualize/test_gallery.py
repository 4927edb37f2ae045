import dataclasses
import tracemalloc

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sgg.visualize import gallery
from sgg.visualize.gallery import open_gallery, picture_name
from tests.visualize.browser import open_page
from tests.visualize.scenes import AWKWARD_NAMES, scene


def fill(folder, graphs, **options):
    with open_gallery(folder, format="svg", **options) as pictures:
        for graph in graphs:
            pictures.add(graph)
    return folder / "index.html"


def found(page, query):
    page.fill("#search", query)
    return page.locator("h2").all_text_contents()


def test_the_page_alone_shows_and_searches_the_graphs(tmp_path):
    graphs = [
        scene(["horse", "man"], [(0, "near", 1), (0, "riding", 1)], id="reversed"),
        scene(id="farm/IMG_0042.JPG"),
        scene(["woman", "Traffic Light", "黒猫"], [(0, "carrying", 2)], id="street"),
        scene(["car", "tree"], [(0, "by", 1), (1, "over", 0), (0, "under", 1)], id="road"),
        scene(AWKWARD_NAMES, [(0, AWKWARD_NAMES[1], 1)], id=AWKWARD_NAMES[0]),
    ]
    alone = fill(tmp_path / "out", graphs, top=2).rename(tmp_path / "moved.html")
    with open_page(alone) as page:
        assert found(page, "") == [graph.id for graph in graphs]
        assert page.locator("figure svg").count() == 5
        assert page.locator("li").last.text_content() == graphs[-1].to_text()
        assert found(page, "man") == ["reversed", "farm/IMG_0042.JPG"]
        assert page.inner_text("#count") == "2 of 5 graphs"
        assert set(page.locator("mark").all_text_contents()) == {"man", "man#1", "man#2", "man#3"}
        assert found(page, "man riding horse") == ["farm/IMG_0042.JPG", "reversed"]
        assert found(page, "car") == found(page, "under") == ["road"]
        for query in ("carr", "TRAFFIC light", "carrying, woman"):
            assert found(page, query) == ["street"]
        assert set(found(page, "猫")) == {"street", AWKWARD_NAMES[0]}
        assert found(page, "0042") == ["farm/IMG_0042.JPG"]
        assert found(page, "$x^2$") == [AWKWARD_NAMES[0]]
        assert found(page, "oman") == []


def test_past_its_limits_the_page_uses_the_files_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(gallery, "MAX_EMBEDDED", 2)
    monkeypatch.setattr(gallery, "MAX_LISTED", 22)
    path = fill(tmp_path, [scene([], [], id=f"猫 #{number}?") for number in range(23)])
    assert len(list(tmp_path.glob("*.svg"))) == 23
    assert "only the first 22 of 23" in caplog.text
    with open_page(path, may_load=tmp_path.glob("*.svg")) as page:
        assert "first 22 of 23 graphs" in page.inner_text("main")
        assert (page.locator("figure svg").count(), page.locator("figure img").count()) == (2, 18)
        page.click("#more")
        assert page.locator("article").count() == 22
        assert page.locator("#more").is_hidden()
        page.locator("img").last.scroll_into_view_if_needed()
        page.wait_for_function("[...document.images].at(-1).naturalWidth > 0")


def test_a_resumed_run_ends_like_one_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "MAX_EMBEDDED", 1)
    graphs = [scene(id=name) for name in "abcd"]
    fill(tmp_path / "whole", graphs)

    def interrupted():
        yield from graphs[:2]
        raise KeyboardInterrupt

    folder = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        fill(folder, interrupted())
    before = {path: path.stat().st_ino for path in folder.iterdir()}
    with open_gallery(folder, format="svg") as pictures:
        for graph in graphs:
            pictures.add(graph, redraw=graph.id == "d")
    assert len(before) == 2
    assert all(path.stat().st_ino == inode for path, inode in before.items())
    contents = [{p.name: p.read_bytes() for p in f.iterdir()} for f in (folder, tmp_path / "whole")]
    assert contents[0] == contents[1]


def test_a_new_run_replaces_old_pictures(tmp_path):
    fill(tmp_path, [scene()])
    fill(tmp_path, [scene(["zebra"], [])])
    assert "zebra#1" in (tmp_path / "scene.graph.svg").read_text(encoding="utf-8")


@given(st.sets(st.text("aA/\\._~: 猫\0", max_size=4) | st.text(), max_size=30))
@example({"", ".", "..", "../a", "/a", "a", "A", "a\n", "a/b", "a_b", "C:\\a", "\udc80"})
@example({"𠀀" * 300, "𠀀" * 301, "a" * 300, "\u00e9", "e\u0301"})
def test_every_id_gets_a_plain_file_name_of_its_own(ids):
    file_names = [picture_name(graph_id, "png") for graph_id in ids]
    assert len({name.casefold() for name in file_names}) == len(ids)
    for name in file_names:
        assert not set(name) & set('/\\:*?"<>|\0\n')
        assert not name.startswith((".", "-"))
        assert len(name.encode()) < 220


@pytest.mark.slow
def test_a_hundred_thousand_graphs(tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "MAX_EMBEDDED", 0)
    monkeypatch.setattr(gallery, "picture_name", lambda *_: "shared.svg")
    graph = scene(list("abcdefghijk"), [(i, "standing next to", i + 1) for i in range(10)])
    with open_gallery(tmp_path) as pictures:
        for number in range(100_000):
            if number == 95_000:  # tracing all of them takes minutes
                tracemalloc.start()
            pictures.add(dataclasses.replace(graph, id=f"photo{number}"), redraw=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "index.html").stat().st_size / 20
    with open_page(tmp_path / "index.html", may_load=[tmp_path / "shared.svg"]) as page:
        assert page.inner_text("#count") == "100,000 graphs"
        assert found(page, "photo99999") == ["photo99999"]
