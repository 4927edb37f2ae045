from collections import Counter

import numpy as np
import pytest
from PIL import Image

import sgg
from sgg.data.synthetic import draw_scene, write_scenes


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    return [draw_scene(folder / f"{n}.jpg", np.random.default_rng(n)) for n in range(120)]


def test_scenes_are_busy_and_predicates_have_a_long_tail(graphs):
    assert min(len(graph.boxes) for graph in graphs) >= 10
    counts = sorted(Counter(name for graph in graphs for name in graph.predicates).values())
    assert len(counts) >= 8 and counts[-1] > 8 * counts[0]


def test_a_rope_shows_in_the_pixels_between_boxes_that_are_alike(graphs):
    seen = set()
    for graph in graphs:
        for (small, large), predicate in zip(
            graph.boxes[graph.pairs], graph.predicates, strict=True
        ):
            if predicate in ("near", "tied to"):
                left, right = sorted([small, large], key=lambda box: box[0])
                assert 6 <= right[0] - left[2] - 1 <= 8
                between = ((left[2] + right[0]) // 2, (large[1] + large[3] + 1) // 2)
                dark = Image.open(graph.image).convert("L").getpixel(between) < 170
                assert dark == (predicate == "tied to")
                seen.add(predicate)
    assert len(seen) == 2


def test_vague_scenes_differ_only_in_calling_precise_predicates_by_common_names(graphs, tmp_path):
    changes, kept = Counter(), Counter()
    for n, plain in enumerate(graphs[:60]):
        vague = draw_scene(tmp_path / "vague.jpg", np.random.default_rng(n), vague=True)
        assert vague.image.read_bytes() == plain.image.read_bytes()
        assert np.array_equal(vague.pairs, plain.pairs)
        for before, after in zip(plain.predicates, vague.predicates, strict=True):
            (kept if before == after else changes)[before] += 1
            assert after in (before, "on", "near", "next to")
    assert changes.keys() == {"inside", "tied to", "behind", "glued to"}
    share = changes.total() / (changes.total() + sum(kept[name] for name in changes))
    assert share == pytest.approx(0.6, abs=0.12)


def test_the_data_set_is_in_visual_genomes_layout_and_repeats(tmp_path, monkeypatch):
    for name in ("a", "b"):
        write_scenes(tmp_path / name / "vg", train=4, test=3)
    monkeypatch.setenv("SGG_DATA_DIR", str(tmp_path / "a"))
    first = sgg.read("VG_stanford_filtered_with_attribute_test").table()
    second = sgg.read(tmp_path / "b/vg/VG-SGG-with-attri.h5", split="test").table()
    assert len(first) == 3 and first.digest() == second.digest()
    assert first[0].image.read_bytes() == second[0].image.read_bytes()
