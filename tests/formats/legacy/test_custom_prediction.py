import json

import numpy as np
import pytest
from PIL import Image

import sgg
from sgg.cli.main import main
from sgg.formats.vocabulary_file import vg150
from sgg.structures.errors import DataError
from tests.evaluation.simulation import World
from tests.formats.original_outputs import write_custom

PHOTOS = ["/elsewhere/a/7.jpg", "/elsewhere/b/8.jpg"]


@pytest.fixture
def graphs():
    world = World(vg150(), seed=3)
    truths = [world.truth(7), world.truth(8)]
    return truths, [world.prediction(truth, triplets=30) for truth in truths]


def edit(path, change):
    entries = json.loads(path.read_text())
    change(entries)
    path.write_text(json.dumps(entries))


@pytest.mark.parametrize("test_size", [(600, 1000), (800, 900), (0, 0)])
def test_the_ground_truth_gives_the_ids_and_sizes(tmp_path, graphs, test_size):
    path = write_custom(tmp_path, graphs[1], PHOTOS, test_size)
    expected = sgg.score(*graphs, "sgdet").metrics
    assert sgg.score(graphs[0], path, "sgdet", test_size=test_size).metrics == expected
    assert expected["R@100"] > 0


def test_another_test_size_draws_a_warning(tmp_path, graphs, caplog):
    sgg.score(graphs[0], write_custom(tmp_path, graphs[1], PHOTOS, (1000, 2000)), "sgdet")
    assert "resized frame" in caplog.text


def test_read_alone_it_takes_sizes_from_the_photos(tmp_path, graphs):
    path = write_custom(tmp_path, graphs[1], PHOTOS)
    with pytest.raises(DataError, match=r'entry "0": its boxes are in a resized frame.*--images'):
        list(sgg.read(path))
    for name in ("7.jpg", "8.jpg"):
        Image.new("RGB", (500, 375)).save(tmp_path / name)
    first, second = sgg.read(tmp_path, images=tmp_path)
    assert (first.id, second.id, second.width, second.height) == ("a/7.jpg", "b/8.jpg", 500, 375)
    np.testing.assert_allclose(second.boxes, graphs[1][1].boxes, atol=1e-3)
    assert second.triplets(5) == graphs[1][1].triplets(5)


def test_sizes_in_the_file_need_no_photo(tmp_path, graphs):
    path = write_custom(tmp_path, graphs[1][:1], PHOTOS)
    edit(path, lambda entries: entries["0"].update(resized_size=[800, 600], image_size=[500, 375]))
    [graph] = sgg.read(path)
    np.testing.assert_allclose(graph.boxes, graphs[1][0].boxes, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entries: entries["1"].pop("rel_all_scores"), 'entry "1": has no rel_all_scores'),
        (lambda entries: entries["1"]["bbox"][0].pop(), 'entry "1": bbox is missing, or is not'),
        (lambda entries: entries.update({"2": entries["1"]}), 'entry "2": .* lists no such photo'),
        (lambda entries: entries["1"].update(bbox_scores=[np.nan]), "NaN"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, graphs, change, message):
    path = write_custom(tmp_path, graphs[1], PHOTOS)
    edit(path, change)
    with pytest.raises(DataError, match=message):
        sgg.score(graphs[0], path, "sgdet")


def test_a_photo_that_the_ground_truth_lacks_is_an_unknown_id(tmp_path, graphs):
    path = write_custom(tmp_path, graphs[1], ["7.jpg", "9.jpg"])
    with pytest.raises(DataError, match=r"9\.jpg.*has no image with this id"):
        sgg.score(graphs[0], path, "sgdet")


def test_the_names_file_is_needed(tmp_path, graphs):
    path = write_custom(tmp_path, graphs[1], PHOTOS)
    (tmp_path / "custom_data_info.json").unlink()
    with pytest.raises(DataError, match=r"custom_data_info\.json.* is not beside it"):
        list(sgg.read(path))


def with_photos(folder):
    for name in ("7.jpg", "8.jpg"):
        Image.new("RGB", (500, 375)).save(folder / name)
    return ["--images", str(folder)]


def test_every_command_takes_the_test_size(tmp_path, graphs, capsys):
    path = str(write_custom(tmp_path, graphs[1], PHOTOS, (900, 1500)))
    images, out = with_photos(tmp_path), str(tmp_path / "out.jsonl")
    assert main(["data", "convert", path, out, *images]) == 0
    assert "do not fit a photo of 800 by 600" in capsys.readouterr().err
    sized = [*images, "--test-size", "900", "1500"]
    assert main(["data", "convert", path, out, *sized]) == 0
    assert main(["data", "stats", path, *sized]) == 0
    assert main(["draw", path, "--out", str(tmp_path / "drawn"), "--format", "svg", *sized]) == 0
    assert "warning" not in capsys.readouterr().err
    for source in (sgg.read(out), sgg.read(path, images=tmp_path, test_size=(900, 1500))):
        np.testing.assert_allclose(list(source)[1].boxes, graphs[1][1].boxes, atol=1e-3)
    assert main(["data", "stats", out, *sized]) == 0
    assert "--test-size has no effect" in capsys.readouterr().err


def test_many_boxes_that_all_stay_clear_of_the_edges_draw_a_warning(tmp_path, graphs, caplog):
    many = [graph.select_objects([0] * 250) for graph in graphs[1]]
    with_photos(tmp_path)
    list(sgg.read(write_custom(tmp_path, many, PHOTOS, (300, 500)), images=tmp_path))
    assert "all may be too small" in caplog.text
