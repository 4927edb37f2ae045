"""What is joined by an id or a name agrees, or draws a warning."""

import json
import shutil
import unicodedata

import pytest

import sgg
from sgg.cli.main import main
from sgg.formats.vocabulary_file import write_vocabulary
from sgg.inference.inputs import boxes_of
from sgg.structures.errors import DataError
from sgg.structures.vocabulary import Vocabulary
from tests.formats.samples import coco_boxes, record, save_json, save_lines, save_photo

PAIR = [("cup", [10, 10, 40, 40]), ("table", [5, 30, 90, 70])]
NAMES = Vocabulary(("cup", "table", "lamp"), ("on", "under"))
COMPOSED, APART = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scene(image_id, **more):
    return record(image_id, PAIR, [(0, "on", 1)], **more)


def run(command):
    return main(command.split())


@pytest.fixture
def days(tmp_path):
    for shade, day in enumerate(("day1", "day2")):
        save_photo(tmp_path / day / "1.jpg", (100, 80), shade=90 * shade)


@pytest.mark.parametrize(
    ("named", "is_suspect"),
    [
        (["day1/1.jpg", "gone/1.jpg"], True),
        (["day2/1.jpg"], True),
        (["day1/1.jpg"], False),
        (["C:\\elsewhere\\1.jpg"], False),
        (["copy/1.jpg"], False),
    ],
)
def test_a_photo_found_by_the_end_of_its_path(named, is_suspect, days, tmp_path, capsys):
    shutil.copytree("day1", "copy")
    save_lines(tmp_path / "g.jsonl", [scene(n, image=name) for n, name in enumerate(named)])
    assert run("data convert g.jsonl out.jsonl --images day1") == 0
    assert ("under --images it becomes" in capsys.readouterr().err) == is_suspect
    run("data check g.jsonl --images day1 --json")
    warnings = json.loads(capsys.readouterr().out)["warnings"]
    assert [each["kind"] for each in warnings] == ["other-photo"] * is_suspect


@pytest.mark.parametrize(
    ("true", "predicted", "is_suspect"),
    [
        (["day1/1.jpg"], ["day2/1.jpg"], True),
        (["a/1.jpg", "b/1.jpg"], ["/far/b/1.jpg", "/far/a/1.jpg"], True),
        (["a/1.jpg"], ["a/2.jpg"], True),
        (["a/1.jpg", "b/1.jpg"], ["/far/a/1.jpg", "D:\\b\\1.jpg"], False),
        (["day1/1.jpg"], ["renamed.jpg"], False),
        (["a/1.PNG"], ["VG_100K/1.PNG.jpg"], False),
        (["a/1.jpg"], [None], False),
    ],
)
def test_predictions_name_the_ground_truths_photos(
    true, predicted, is_suspect, days, tmp_path, caplog
):
    shutil.copy("day1/1.jpg", "renamed.jpg")
    files = [
        save_lines(tmp_path / name, [scene(n, image=photo) for n, photo in enumerate(photos)])
        for name, photos in (("truth.jsonl", true), ("model.jsonl", predicted))
    ]
    assert sgg.score(*files, "sgdet")["R@20"] == 1
    assert ("image 0: its photo is" in caplog.text) == is_suspect


def test_another_size_is_noticed_in_the_last_of_many_images(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("sgg.evaluation.fast_reader.BATCH_ROWS", 40)
    truth = save_lines(tmp_path / "truth.jsonl", map(scene, range(150)))
    lines = [*map(scene, range(149)), scene(149, size=(80, 100))]
    sgg.score(truth, save_lines(tmp_path / "model.jsonl", lines), "sgdet")
    assert "image 149 is 80 by 100 here, and 100 by 80" in caplog.text


def test_given_boxes_name_the_photo_that_they_are_joined_to(days, tmp_path, caplog):
    boxes = sgg.read(save_lines(tmp_path / "g.jsonl", [scene("1", image="day1/1.jpg")])).table()
    assert boxes_of({"1.jpg": tmp_path / "day1/1.jpg"}, boxes).ids == ["1"] and not caplog.text
    assert boxes_of({"1.jpg": tmp_path / "day2/1.jpg"}, boxes).ids == ["1"]
    assert "image 1.jpg: its photo is" in caplog.text


@pytest.mark.parametrize(("one", "other"), [(COMPOSED, APART), (APART, COMPOSED)])
def test_ids_and_photos_join_in_either_unicode_form(one, other, tmp_path, caplog):
    photo = save_photo(tmp_path / one / f"{other}.jpg", (100, 80))
    truth = save_lines(tmp_path / "truth.jsonl", [scene(one, image=f"{other}/{one}.jpg")])
    model = save_lines(tmp_path / "model.jsonl", [scene(other)])
    assert sgg.score(truth, model, "sgdet")["R@20"] == 1
    (graph,) = sgg.read(truth)
    assert graph.id == one and graph.image.samefile(photo)
    bare = save_lines(tmp_path / "bare.jsonl", [scene(one)])
    assert sgg.read(bare, images=photo.parent).table()[0].image.samefile(photo)
    assert boxes_of({f"{other}.jpg": photo}, sgg.read(bare).table()).ids == [one]
    assert not caplog.text
    assert run(f"draw truth.jsonl --out drawn --format svg --id {other}") == 0


@pytest.fixture
def numbered_anew(tmp_path):
    """Three COCO splits, each of whose one image has the id 7."""
    for shade, split in enumerate(("train", "valid", "test")):
        boxes = coco_boxes(["7"])
        boxes["images"][0]["file_name"] = "shot.jpg"
        save_json(tmp_path / "data" / split / "_annotations.coco.json", boxes)
        save_photo(tmp_path / "data" / split / "shot.jpg", (256, 128), shade=60 * shade)


def test_splits_may_number_their_images_anew(numbered_anew, tmp_path):
    assert sgg.read("data").table().ids == ["7", "val/7", "test/7"]
    assert run("data check data") == run("data convert data out/") == 0
    (tested,) = sgg.read("out", split="test")
    assert (tested.id, tested.image.parent.name) == ("7", "test")
    assert sgg.read("out/test.jsonl").vocabulary == sgg.read("data").vocabulary
    assert run("data convert data vg --to vg150") == run("data check vg") == 0
    assert len({graph.image.read_bytes() for graph in sgg.read("vg", keep_all=True)}) == 3
    assert run("draw data --out drawn --format svg") == 0
    assert len([*tmp_path.glob("drawn/*.svg")]) == 3


def test_reltrs_splits_may_too(tmp_path):
    for split in ("train", "test"):
        boxes = coco_boxes(["7"])
        boxes["images"][0]["file_name"] = f"{split}.jpg"
        save_json(tmp_path / f"{split}.json", boxes)
    save_json(tmp_path / "rel.json", {"rel_categories": ["on"], "train": {}, "test": {}})
    assert sgg.read("rel.json").table().ids == ["7", "test/7"]


def test_one_photo_in_two_splits_stays_a_repeated_id(tmp_path):
    for split in ("train", "test"):
        save_lines(tmp_path / f"{split}.jsonl", [scene("1", image="1.jpg")])
    with pytest.raises(DataError, match="an earlier image has the same id"):
        sgg.read(tmp_path).table()


@pytest.fixture
def shop(tmp_path):
    write_vocabulary(tmp_path / "shop.vocabulary.json", NAMES)
    return save_lines(tmp_path / "shop.jsonl", map(scene, range(4)))


@pytest.mark.parametrize(
    ("arguments", "written"),
    [
        ("out.jsonl.gz", "out.jsonl.gz"),
        ("out --test-fraction 0.5", "out/test.jsonl"),
        ("out --to vg150", "out"),
        ("out.csv", "out.csv"),
        ("out.json --to coco", "out.json"),
    ],
)
def test_a_declared_vocabulary_goes_with_its_graphs(arguments, written, shop):
    assert run(f"data convert shop.jsonl {arguments}") == 0
    assert sgg.read(written).vocabulary == NAMES


def test_a_given_vocabulary_goes_with_them_too(shop):
    sgg.write("bare.jsonl", list(sgg.read(shop)))
    sgg.write("a.jsonl", sgg.read(shop))
    sgg.write("b.jsonl", list(sgg.read(shop)), vocabulary=NAMES)
    sgg.write("c.jsonl", sgg.read("bare.jsonl", vocabulary=NAMES))
    assert run("data convert bare.jsonl d.jsonl --vocabulary shop.vocabulary.json") == 0
    recalls = [sgg.score(f"{name}.jsonl", shop, "sgdet")["mR@20"] for name in ("bare", *"abcd")]
    assert recalls == [1, 0.5, 0.5, 0.5, 0.5]


def test_an_earlier_vocabulary_beside_new_graphs_draws_a_warning(shop, caplog):
    sgg.write(shop, list(sgg.read(shop)))
    assert "shop.vocabulary.json: was there before" in caplog.text


def test_one_splits_vocabulary_survives_a_split_without_one(tmp_path):
    save_lines(tmp_path / "data/train.jsonl", [scene("1")])
    write_vocabulary(tmp_path / "data/train.vocabulary.json", NAMES)
    save_lines(tmp_path / "data/test.jsonl", [record("2", [("dog", [1, 1, 9, 9])])])
    assert sgg.read("data").vocabulary == NAMES.union(Vocabulary(("dog",), ()))


@pytest.mark.parametrize("option", ["--split test", "--val-images 3"])
def test_a_reading_option_without_effect_draws_a_warning(option, shop, capsys):
    assert run(f"score shop.jsonl shop.jsonl --protocol sgdet {option}") == 0
    assert f"warning: {option.split()[0]} " in capsys.readouterr().err
