import json

import pytest
from PIL import Image

from sgg.cli.main import main
from tests.evaluation.scenes import HAT, HORSE, MAN, line, rider, write_lines
from tests.visualize.browser import (
    assert_focus_in_view,
    assert_legible,
    both_widths,
    phone_and_slowly_desktop,
    settle,
)

ODD = "<i>$x^$</i> & 乗る"


def report(folder, truth, predictions, *options):
    files = (
        write_lines(folder / "truth.jsonl", truth),
        write_lines(folder / "a&b.jsonl", predictions),
    )
    page = folder / "out" / "report.html"
    assert main(["score", *files, "--protocol", "sgdet", "--report", str(page), *options]) == 0
    return page


def cells(page, table):
    rows = page.locator(f"#{table} tbody tr")
    return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.textContent))")


def test_the_page_in_a_browser(tmp_path, capsys, open_page):
    Image.new("RGB", (400, 300), "tan").save(tmp_path / "photo.jpg")
    size = {"width": 400, "height": 300}
    both = (0, ODD, 1), (0, "has", 2)
    truth = [
        rider("good", *both),
        rider("half", *both, image="missing.jpg", **size),
        rider("<b>bad</b>", *both, image="photo.jpg", **size),
        rider("unanswered", *both),
    ]
    predictions = [
        truth[0],
        rider("half", (0, "has", 1), both[1]),
        rider("<b>bad</b>", (0, "has", 1)),
    ]
    train = write_lines(tmp_path / "train.jsonl", [rider("1", both[0], both[0], both[1])])
    path = report(tmp_path, truth, predictions, "--train", train, "--json")
    assert json.loads(capsys.readouterr().out)["R@100"] == 0.375

    with open_page(path) as page:
        assert page.title().endswith("a&b.jsonl")
        assert cells(page, "scores")[0][:4] == ["R@20/50/100", "37.50", "37.50", "37.50"]
        assert "Rules: vg150" in page.locator("#notes").inner_text()
        settle(page)
        assert {ODD, "has"} <= set(page.locator("#plot text").all_text_contents())
        assert "relations in training" in page.inner_text("#by-predicate figcaption")
        assert not page.locator("#predicates").is_visible()
        page.click("#by-predicate summary")
        assert cells(page, "predicates")[0][:5] == [ODD, "head", "2", "4", "25.00"]
        assert cells(page, "confusions") == [[ODD, "has", "2", "50.00"]]
        assert ["wrong predicate", "2", "25.00"] in cells(page, "misses")

        assert page.locator("article h3").all_inner_texts() == [
            "<b>bad</b>: 0 of 2 found",
            "half: 1 of 2 found",
        ]
        assert page.locator("article ul li").last.inner_text() == (
            f"man#1 {ODD} horse#2 (wrong predicate: the model said “has”)"
        )
        assert page.locator("article .picture").count() == 4
        assert page.locator("article img").count() == 2
        assert page.locator("b, i, section script").count() == 0


@pytest.fixture(scope="module")
def large_report(tmp_path_factory):
    """Of 2,000 images, away from its folder and its photo.

    In each hundred, 70 images have one relation, which is found. The others have three, which are
    missed: in 20 for two predicates outside the vocabulary, and in 10 for wrong labels.
    """
    folder = tmp_path_factory.mktemp("report")
    Image.new("RGB", (400, 300), "tan").save(folder / "photo.jpg")
    three = (0, "riding", 1), (0, "wearing", 2), (2, "above", 1)
    truth, predictions = [], []
    for number in range(2000):
        relations = three if number % 100 < 30 else [(0, f"p{number % 7}", 1)]
        truth.append(rider(str(number), *relations, image="photo.jpg", width=400, height=300))
        objects = [("man", MAN), ("horse", HORSE), ("hat", HAT)]
        if number % 100 < 10:
            objects[:2] = ("woman", MAN), ("cow", HORSE)
            objects.insert(0, ("boy", [10, 20, 109, 180]))  # which covers the man less well
        elif number % 100 < 30:
            relations = [(0, "astride", 1), (0, "sporting", 2)]
        predictions.append(line(str(number), objects, relations))
    moved = report(folder, truth, predictions).rename(tmp_path_factory.mktemp("sent") / "r.html")
    (folder / "photo.jpg").unlink()
    return moved


@both_widths
def test_the_mistakes_are_explained(large_report, open_page, screen):
    with open_page(large_report, screen=screen) as page:
        assert page.locator("article").first.locator("ul li").all_inner_texts() == [
            "man#1 riding horse#2 (wrong label: the model called the subject “woman” and the "
            "object “cow”)",
            "man#1 wearing hat#3 (wrong label: the model called the subject “woman”)",
            "hat#3 above horse#2 (wrong label: the model called the object “cow”)",
        ]
        assert cells(page, "labels") == [["horse", "cow", "0", "400"], ["man", "woman", "400", "0"]]
        assert cells(page, "confusions") == [
            ["riding", "astride (outside the vocabulary)", "400", "66.67"],
            ["wearing", "sporting (outside the vocabulary)", "400", "66.67"],
        ]
        outcomes = [f"{name}:" for name, _, _ in cells(page, "misses")]
        assert page.locator("#outcomes dt").all_inner_texts() == outcomes
        assert ["found", "1,400", "43.75"] in cells(page, "misses")
        explained = page.inner_text("#found-and-recall")
        assert "“Found” (43.75%)" in explained and "R@100 (70.00%)" in explained
        assert page.locator("#misses th").all_inner_texts() == ["outcome", "relations", "share (%)"]
        assert not any("percent" in text for text in page.locator("caption").all_text_contents())

        page.click("#by-predicate summary")
        assert_legible(page)
        page.locator("img").first.scroll_into_view_if_needed()
        page.wait_for_function("document.images[0].naturalWidth === 400")
        assert "cow#3" in page.locator(".prediction .picture text").all_text_contents()


@phone_and_slowly_desktop
def test_predicates_are_sorted_and_dots_are_named(large_report, open_page, screen):
    with open_page(large_report, screen=screen) as page:
        page.click("#by-predicate summary")
        names = sorted(row[0] for row in cells(page, "predicates"))
        for column, expected in ("predicate", names), ("predicate", names[::-1]):
            page.get_by_role("button", name=column).click()
            assert [row[0] for row in cells(page, "predicates")] == expected
        page.locator("#predicates button", has_text="R@100").first.press("Enter")
        assert_focus_in_view(page)
        assert [row[5] for row in cells(page, "predicates")] == ["100.00"] * 7 + ["0.00"] * 3
        assert page.locator("[aria-sort=descending]").all_inner_texts() == ["R@100 (%)"]

        page.locator("#plot circle", has_text="wearing").hover(force=True)
        assert page.inner_text("#dot") == "above, riding, wearing: 600 relations, recall 0.00%"
        page.locator("#plot").press("ArrowRight")
        assert page.inner_text("#dot").endswith("recall 100.00%")


def test_a_perfect_model_has_no_worst_image(tmp_path):
    truth = [rider("1", (0, "on", 1))]
    text = report(tmp_path, truth, truth, "--rules", "openimages").read_text(encoding="utf-8")
    assert "<article>" not in text and "No relation was missed" in text and "openimages" in text
