"""The folder of pictures, and the limits of its page."""

import dataclasses
import tracemalloc

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from sgg.cli.main import main
from sgg.io.image_paths import find_photos
from sgg.visualize import gallery
from sgg.visualize.gallery import open_gallery, picture_name
from tests.evaluation.scenes import write_lines
from tests.visualize.browser import PHONE, assert_legible, settle
from tests.visualize.scenes import AWKWARD_NAMES, found, scene


def fill(folder, graphs, **options):
    with open_gallery(folder, format="svg", **options) as pictures:
        for graph in graphs:
            pictures.add(graph)
    return folder / "index.html"


def test_names_and_ids_stay_text(tmp_path, open_page):
    relations = [(0, name, row + 1) for row, name in enumerate(AWKWARD_NAMES[1:])]
    attributes = [[name] for name in AWKWARD_NAMES]
    awkward = scene(AWKWARD_NAMES, relations, id=AWKWARD_NAMES[0] + "&q=#%", attributes=attributes)
    long = scene(["x" * 300, "constructor"], [(0, "y" * 300, 1)], id="z" * 300)
    graphs = [awkward, long, scene(id="farm/IMG_0042.JPG"), scene([], [], id="\udc80")]
    with open_page(fill(tmp_path, graphs, query=AWKWARD_NAMES[1]), screen=PHONE) as page:
        assert AWKWARD_NAMES[1] in page.inner_text("#reading")
        assert page.locator("article").first.locator("li").all_text_contents() == (
            awkward.to_text().splitlines()
        )
        assert_legible(page, "main")
        assert found(page, "猫") == [awkward.id]
        page.click("article a")
        page.reload()
        assert page.text_content("#title") == awkward.id
        assert f"猫#9 ({AWKWARD_NAMES[8]})" in page.inner_text("#objects")
        assert_legible(page, "dialog")
        page.click("summary")
        assert AWKWARD_NAMES[1] in page.locator(".diagram text").all_text_contents()
        assert page.locator("img, main script, dialog script").count() == 0
        page.click("#close")
        assert found(page, "constructor") == [long.id]
        assert found(page, "0042") == found(page, "id: FARM/") == ["farm/IMG_0042.JPG"]
        assert found(page, AWKWARD_NAMES[1]) == [awkward.id]


def test_past_its_limits_the_page_uses_the_files_and_says_so(
    tmp_path, monkeypatch, caplog, open_page
):
    for limit, value in {"MAX_LARGE": 1, "MAX_EMBEDDED": 2, "MAX_LISTED": 3}.items():
        monkeypatch.setattr(gallery, limit, value)
    Image.new("RGB", (2000, 1000), "tan").save(photo := tmp_path / "photo.jpg")
    path = fill(tmp_path, [scene(id=f"猫 #{number}?", image=photo) for number in range(4)])
    assert len(list(tmp_path.glob("*.svg"))) == 4
    assert "only the first 3 of 4" in caplog.text
    assert list(find_photos([tmp_path]).photos.values()) == [photo]
    (copy,) = tmp_path.glob("*.graph.jpg")
    with open_page(path, may_load=[copy]) as page:
        assert "first 3 of 4 graphs" in page.inner_text("main")
        assert "move the whole folder" in page.inner_text("main")
        page.wait_for_function("[...document.images].every(image => image.naturalWidth)")
        assert page.evaluate("[...document.images].map(i => i.naturalWidth)") == [960, 420, 960]
        copy.unlink()
        page.reload()
        assert "is not here" in page.inner_text("article:last-child figcaption")
        assert "man#1" in page.locator("article:last-child text").all_text_contents()


def test_a_page_stops_short_of_the_size_that_a_browser_refuses(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(gallery, "MAX_BYTES", 1)
    text = fill(tmp_path, [scene(id="first"), scene(id="second")]).read_text(encoding="utf-8")
    assert '"id":"first"' in text and '"id":"second"' not in text
    assert "only the first 1 of 2" in caplog.text


def test_the_hits_of_sgg_search_are_marked(tmp_path, open_page):
    relations = [*((0, f"near{n}", 1) for n in range(11)), (2, "riding", 1)]
    records = [
        scene(relations=relations, id="late").to_dict(),
        scene(["man"], [], id="part").to_dict(),
    ]
    graphs = write_lines(tmp_path / "graphs.jsonl", records)
    assert main(["search", graphs, "a man riding a horse", "--draw", str(tmp_path)]) == 0
    with open_page(tmp_path / "index.html") as page:
        settle(page)
        assert page.locator("article h2").all_text_contents() == ["late", "part"]
        assert page.locator("mark").all_text_contents() == ["man#3 riding horse#2"]
        assert page.locator(".predicate.marked").all_text_contents() == ["riding"]
        page.click("article a")
        assert "riding" in page.locator(".diagram text").all_text_contents()


def test_a_resumed_run_ends_like_one_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "MAX_LARGE", 1)
    monkeypatch.setattr(gallery, "MAX_EMBEDDED", 2)
    Image.new("RGB", (200, 100), "tan").save(photo := tmp_path / "photo.jpg")
    graphs = [scene(id=name, image=photo) for name in "abcde"]
    fill(tmp_path / "whole", graphs)

    def interrupted():
        yield from graphs[:3]
        raise KeyboardInterrupt

    folder = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        fill(folder, interrupted())
    before = {path: path.stat().st_ino for path in folder.iterdir()}
    with open_gallery(folder, format="svg") as pictures:
        for graph in graphs:
            pictures.add(graph, redraw=graph.id == "e")
    assert len(before) == 4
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
def test_a_hundred_thousand_graphs(tmp_path, monkeypatch, open_page):
    monkeypatch.setattr(gallery, "MAX_LARGE", 0)
    monkeypatch.setattr(gallery, "picture_name", lambda _, format: f"shared.{format}")
    graph = scene(list("abcdefghijk"), [(i, "standing next to", i + 1) for i in range(10)])
    with open_gallery(tmp_path) as pictures:
        for number in range(100_000):
            if number == 95_000:  # tracing all of them takes minutes
                tracemalloc.start()
            pictures.add(dataclasses.replace(graph, id=f"photo{number}"), redraw=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "index.html").stat().st_size / 20
    with open_page(tmp_path / "index.html") as page:
        assert page.inner_text("#count") == "100,000 graphs"
        page.fill("#search", "photo99999")
        page.wait_for_selector("#count:text-is('1 of 100,000 graphs')")
        page.fill("#search", "b is standing next to c")
        page.wait_for_selector("#count:text-is('100,000 of 100,000 graphs')")
