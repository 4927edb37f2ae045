import io
import itertools
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageColor

from sgg.structures.errors import ConfigError, OutputError
from sgg.visualize import raster
from sgg.visualize.drawing import draw, draw_svg
from sgg.visualize.shapes import family_with, text_width
from tests.visualize.scenes import AWKWARD_NAMES, corners, drawn, scene, texts


def tags(svg, name):
    """Return the colour and corners of a name's patches: on the photo, then in the graph."""
    return [
        (parent[0].get("fill"), corners(parent[0], offset))
        for element, parent, offset in drawn(svg, "text")
        if element.text == name
    ]


def outlines(svg, colour):
    return [corners(r, at) for r, _, at in drawn(svg, "rect") if r.get("stroke") == colour]


def distance(point, box):
    return np.linalg.norm(point - np.clip(point, box[:2], box[2:]))


def assert_apart_and_on_the_sheet(boxes, width, height):
    assert (np.array(boxes) >= 0).all()
    assert (np.array(boxes) <= [width, height] * 2).all()
    for first, second in itertools.combinations(np.array(boxes), 2):
        assert (np.minimum(first[2:], second[2:]) <= np.maximum(first[:2], second[:2])).any()


def test_each_object_has_one_name_and_one_colour_in_both_halves():
    svg = draw_svg(scene())
    colours = set()
    for name in ("man#1", "horse#2", "man#3"):
        (colour, on_photo), (node_colour, _) = tags(svg, name)
        (box,) = outlines(svg, colour)
        assert colour == node_colour
        assert (np.maximum(box[:2], on_photo[:2]) <= np.minimum(box[2:], on_photo[2:]) + 1).all()
        colours.add(colour)
    assert len(colours) == 3


@pytest.mark.parametrize(
    "pairs", [[(0, 1)], [(1, 0)], [(0, 1), (1, 0)], [(0, 1), (1, 2), (2, 0)], [(0, 0), (0, 1)]]
)
def test_arrows_run_from_subject_to_object(pairs):
    graph = scene(relations=[(subject, "near", target) for subject, target in pairs])
    svg = draw_svg(graph)
    colours, nodes = zip(*(tags(svg, name)[1] for name in graph.object_names()), strict=True)
    found = []
    for head, _, offset in drawn(svg, "polygon"):
        tip, *base = np.array([p.split(",") for p in head.get("points").split()], float) + offset
        (target,) = [i for i, node in enumerate(nodes) if distance(tip, node) < 3]
        assert distance(np.mean(base, axis=0), nodes[target]) > distance(tip, nodes[target])
        found.append((colours.index(head.get("fill")), target))
    assert sorted(found) == sorted(pairs)


def test_top_keeps_the_best_triplets_and_says_what_is_left_out():
    graph = scene(relation_scores=np.float32([0.1, 0.9]))
    assert set(texts(draw_svg(graph, top=1))) == {
        *("man#3", "near", "man#1"),
        "scene: 2 of 3 objects, 1 of 2 relations",
    }


def test_too_many_triplets_are_refused():
    assert draw_svg(scene(), top=1000) == draw_svg(scene())
    with pytest.raises(ConfigError, match="at most 300 triplets, and top is 1000"):
        draw_svg(scene(relations=[(0, "on", 1)] * 301), top=1000)


def test_objects_without_relations_are_shown_best_first():
    graph = scene(relations=[], object_scores=np.float32([0.2, 0.9, 0.5]))
    assert sorted(texts(draw_svg(graph, top=2))[:-1]) == ["horse#2"] * 2 + ["man#3"] * 2


@pytest.mark.parametrize("size", [200, None])
def test_an_empty_graph(tmp_path, size):
    graph = scene([], [], width=size, height=size)
    assert texts(draw_svg(graph)) == ["scene: no objects, no relations"]
    draw(graph, tmp_path / "empty.png")
    assert Image.open(tmp_path / "empty.png").width > 500


@pytest.mark.parametrize("size", [(8, 8), (160, 160), (6000, 400), (300, 900)])
def test_the_box_lies_on_its_object_at_any_size(tmp_path, size):
    width, height = size
    photo = Image.new("RGB", size, "black")
    photo.paste("yellow", (width // 2, height // 4, width * 3 // 4, height // 2))
    photo.save(tmp_path / "photo.png")
    box = np.float32([[width // 2, height // 4, width * 3 // 4 - 1, height // 2 - 1]])
    graph = scene(["sun"], [], boxes=box, image=tmp_path / "photo.png", width=None, height=None)
    svg = draw_svg(graph)
    ((image, _, offset),) = drawn(svg, "image")
    frame = corners(image, offset)
    sides = frame[2:] - frame[:2]
    (outline,) = outlines(svg, tags(svg, "sun#1")[0][0])
    expected = np.tile(frame[:2], 2) + np.tile(sides, 2) * [0.5, 0.25, 0.75, 0.5]
    np.testing.assert_allclose(outline, expected, atol=0.5)
    assert 560 <= sides.max() <= 1120

    draw(graph, tmp_path / "drawn.png")
    pixels = np.asarray(Image.open(tmp_path / "drawn.png"))
    rows, columns = np.nonzero((pixels == ImageColor.getrgb("yellow")).all(axis=2))
    yellow = np.array([columns.min(), rows.min(), columns.max(), rows.max()]) / raster.DENSITY
    np.testing.assert_allclose(yellow, expected, atol=6)


def test_a_given_or_shrunk_photo_keeps_the_boxes_in_place(caplog):
    colour = tags(draw_svg(scene()), "man#1")[0][0]
    svg = draw_svg(scene(), photo=np.zeros((50, 100, 3), np.uint8))
    assert len(drawn(svg, "image")) == 1
    np.testing.assert_array_equal(outlines(svg, colour), outlines(draw_svg(scene()), colour))
    assert not caplog.text


def test_a_missing_photo_is_said_in_the_picture_and_the_log(tmp_path, caplog):
    assert "gone.jpg: no such photo" in texts(draw_svg(scene(image=tmp_path / "gone.jpg")))[-2]
    assert "gone.jpg: no such photo" in caplog.text


def test_a_photo_of_another_shape_is_said(caplog):
    svg = draw_svg(scene(), photo=Image.new("RGB", (100, 200)))
    assert "100 × 200, but the graph says 200 × 100" in texts(svg)[-2]
    assert "boxes may be off" in caplog.text


def test_a_large_photo_is_embedded_small():
    noise = np.random.default_rng(0).integers(0, 256, (1500, 3000, 3), dtype=np.uint8)
    assert len(draw_svg(scene(), photo=noise)) < 150_000


def test_the_suffix_chooses_the_format(tmp_path):
    draw(scene(), tmp_path / "new" / "a.SVG")
    assert (tmp_path / "new" / "a.SVG").read_text(encoding="utf-8") == draw_svg(scene())
    with pytest.raises(OutputError, match=r"a\.pdf.*\.png or \.svg"):
        draw(scene(), tmp_path / "a.pdf")


def test_a_png_warns_once_of_letters_that_no_font_has(tmp_path, caplog, recwarn):
    raster._warn_of_missing_font.cache_clear()
    graph = scene(["\u0378", "\u0379", "$\\bad$"])  # unassigned in Unicode
    draw_svg(graph)
    assert not caplog.records
    draw(graph, tmp_path / "a.png")
    assert ["No installed font" in record.message for record in caplog.records] == [True]
    assert not recwarn.list


def test_another_font_supplies_what_the_usual_one_lacks():
    assert family_with("a") == "DejaVu Sans"
    assert family_with("\N{SCRIPT SMALL G}") not in (None, "DejaVu Sans")


def test_a_long_name_is_shortened_but_keeps_its_number():
    name = texts(draw_svg(scene(["very " * 50 + "long"], [])))[0]
    assert len(name) == 40
    assert name.endswith("long#1")


@st.composite
def crowded_scenes(draw_one):
    name = st.text(max_size=12)
    labels = draw_one(st.lists(name, min_size=1, max_size=20))
    index = st.integers(0, len(labels) - 1)
    relations = draw_one(st.lists(st.tuples(index, name, index), max_size=14))
    box = st.tuples(*[st.sampled_from([-30, 0, 1, 50, 55, 400])] * 4)
    boxes = np.float32([draw_one(box) for _ in labels])
    side = st.sampled_from([None, 8, 100, 5000])
    return scene(labels, relations, boxes=boxes, width=draw_one(side), height=draw_one(side))


@settings(max_examples=30)
@given(crowded_scenes())
def test_labels_never_collide(graph):
    svg = draw_svg(graph)
    boxes = []
    for text, _, offset in drawn(svg, "text"):
        size = float(text.get("font-size"))
        half = text_width(text.text or "", size) / 2
        x, y = offset + np.array([text.get("x"), text.get("y")], float)
        boxes.append([x - half, y - 0.9 * size, x + half, y + 0.25 * size])
    sheet = ElementTree.fromstring(svg)
    assert_apart_and_on_the_sheet(boxes, int(sheet.get("width")), int(sheet.get("height")))


def test_in_a_browser_text_stays_text_and_the_png_looks_the_same(tmp_path, open_page):
    photo = Image.linear_gradient("L").resize((200, 100))
    awkward = scene(
        AWKWARD_NAMES, [(0, name, i) for i, name in enumerate(AWKWARD_NAMES)], id='"<i>'
    )
    drawings = draw_svg(scene(), photo=photo) + draw_svg(awkward) * 2
    style = "<style>body { margin: 0 } svg { display: block }</style>"
    (tmp_path / "a.html").write_text(f'<meta charset="utf-8">{style}{drawings}', encoding="utf-8")
    with open_page(tmp_path / "a.html") as page:
        assert page.locator("script, img, i, [id]").count() == 0
        words = page.locator("svg").nth(2).locator("text")
        assert {*AWKWARD_NAMES, *awkward.object_names()} < set(words.all_text_contents())
        boxes = words.evaluate_all(
            "all => all.map(t => t.getBoundingClientRect())"
            ".map(r => [r.left, r.top, r.right, r.bottom])"
        )
        assert_apart_and_on_the_sheet(boxes, 1280, np.inf)
        shown = Image.open(io.BytesIO(page.locator("svg").first.screenshot())).convert("RGB")
    draw(scene(), tmp_path / "a.png", photo=photo)
    painted = Image.open(tmp_path / "a.png").resize(shown.size, Image.Resampling.BOX)
    assert np.abs(np.int16(shown.reduce(8)) - np.int16(painted.reduce(8))).max() < 48
