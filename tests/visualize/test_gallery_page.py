"""A page of 2,000 graphs in a browser, after it was moved away from its folder and its photos."""

import numpy as np
import pytest
from PIL import Image

from tests.visualize.browser import (
    assert_focus_in_view,
    assert_legible,
    both_widths,
    phone_and_slowly_desktop,
    settle,
)
from tests.visualize.scenes import found, scene, write_page

LATE = "photo1999"
LATE_RELATIONS = [*((0, f"near{n}", 1) for n in range(12)), (2, "feeding", 1), (3, "on", 2)]


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """Every hundredth graph has a man who wears a white shirt, and a woman who wears a hat."""
    folder = tmp_path_factory.mktemp("gallery")
    Image.new("RGB", (40, 20), "tan").save(photo := folder / "photo.jpg")
    dressed = ["man", "shirt", "woman", "hat"], [(0, "wearing", 1), (2, "wearing", 3)]
    graphs = [
        scene(id=f"photo{n}", image=photo)
        if n % 100
        else scene(*dressed, id=f"photo{n}", image=photo, attributes=[[], ["white"], [], []])
        for n in range(1999)
    ]
    scores = np.linspace(0.9, 0.25, 14)
    labels = ["tree", "goat", "girl", "cap"]
    graphs.append(scene(labels, LATE_RELATIONS, id=LATE, image=photo, relation_scores=scores))
    page = write_page(folder, graphs).rename(tmp_path_factory.mktemp("sent") / "moved.html")
    photo.unlink()
    return page


def listed(page):
    return page.locator("#relations li").all_text_contents()


@both_widths
def test_searching(moved, open_page, screen):
    dressed = [f"photo{n}" for n in range(0, 2000, 100)]
    with open_page(moved, screen=screen) as page:
        assert page.inner_text("#count") == "2,000 graphs"
        assert_legible(page, "main")
        for query in "woman wearing shirt", "shirt wearing man", "a man wearing a shirt and a hat":
            assert found(page, query) == []
            assert page.inner_text("#hint") == "No graph matches."
        for query in "man wearing a shirt", "People wear white shirts.", "white shirt":
            assert found(page, query) == dressed
        assert page.inner_text("#count") == "20 of 2,000 graphs"
        assert page.inner_text("#reading") == "Understood as: shirt#1 is white"
        assert set(page.locator("mark").all_text_contents()) == {"shirt#2 (white)"}
        assert found(page, "a man without a hat") == []
        assert "Write something like" in page.inner_text("#reading")

        assert found(page, "feeding") == []
        assert page.inner_text("#hint a") == "something feeding something"
        assert found(page, "a girl feeding a go") == []
        page.click("#hint a")
        assert page.input_value("#search") == "a girl feeding a goat"
        assert page.locator("article h2").all_text_contents() == [LATE]
        assert page.locator("article li").first.text_content() == "girl#3 feeding goat#20.300"
        assert page.locator("mark").all_text_contents() == ["girl#3 feeding goat#2"]
        assert_legible(page, "main")
        marked = page.locator(".marked:is(.tag, .predicate)").all_text_contents()
        assert sorted(marked) == ["feeding", "girl#3", "goat#2"]
        page.wait_for_function("document.images[0].naturalWidth === 40")


@both_widths
def test_the_large_view_and_its_address(moved, open_page, screen):
    with open_page(moved, screen=screen) as page:
        found(page, "goat")
        page.click("article .picture", position={"x": 2, "y": 2})
        assert page.inner_text("#title") == LATE
        assert len(listed(page)) == 14 and listed(page)[-1] == "cap#4 on girl#30.250"
        assert page.locator("#stage .picture").bounding_box()["width"] > 0.6 * screen["width"]
        assert_legible(page, "dialog")
        page.locator("#relations button").last.click()
        assert page.locator("#stage .predicate").all_text_contents() == ["on"]

        page.click("#stage .tag:has-text('girl#3')")
        assert listed(page) == ["girl#3 feeding goat#20.300", "cap#4 on girl#30.250"]
        page.fill("#least", "0.3")
        for _ in range(2):
            settle(page)
            assert page.inner_text("#listed") == "1 of 2 relations of girl#3"
            assert page.locator("#stage .predicate").all_text_contents() == ["feeding"]
            assert (page.input_value("#search"), page.input_value("#least")) == ("goat", "0.3")
            page.reload()
        address = page.url
        page.click("#all")
        assert page.inner_text("#listed") == "13 of 14 relations"

        page.go_back()
        page.wait_for_selector("dialog", state="hidden")
        assert page.inner_text("#count") == "1 of 2,000 graphs"
        page.go_back()
        page.wait_for_selector("#count:text-is('2,000 graphs')")
        assert page.input_value("#search") == ""

        page.goto("about:blank")
        page.goto(address)
        assert page.inner_text("#listed") == "1 of 2 relations of girl#3"
        page.click("#close")
        assert page.locator("article h2").all_text_contents() == [LATE]
        page.click("article .tag")
        assert page.inner_text("#listed") == "13 relations of goat#2"
        page.goto(address.replace(LATE, "lost"))
        page.wait_for_selector("#hint:has-text('no photo “lost”')")


@phone_and_slowly_desktop
def test_the_keyboard_alone(moved, open_page, screen):
    with open_page(moved, screen=screen) as page:

        def press(key, times=1):
            for _ in range(times):
                page.keyboard.press(key)
                assert_focus_in_view(page)
            return page.evaluate("document.activeElement.textContent")

        page.wait_for_selector("#search:focus")
        steps = page.evaluate("history.length")
        page.keyboard.type("horse")
        assert page.evaluate("history.length") < steps + 5
        assert press("Tab") == "photo1"
        page.focus("#more")
        assert press("Enter") == "photo25"
        assert press("Shift+Tab", 6) == "photo19"
        assert press("Enter") == "Close"
        press("ArrowRight", 4)
        assert page.inner_text("#title") == "photo23"
        assert press("Tab", 4).strip() == "horse#2"
        assert press("Enter") == "Show all relations"
        assert listed(page) == ["man#1 riding horse#2"]
        press("Enter")
        page.keyboard.press("Escape")
        page.wait_for_selector("article a:focus:text-is('photo23')")
        settle(page)
        assert_focus_in_view(page)
